"""`kvfold plan`: what each setting would take, or how many tokens it would hold, from a model's config."""

import json
import math
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from ..errors import CacheError
from ..hf import Profile, profiles
from ..hf.chooser import CHUNKS, LEAST_CHUNK
from ..hf.model import recurrent
from ..hf.model.config import ModelInfo
from ..hf.planner import LEAST_OFFLOADED, Setting, Sizer, sparse_for, usual_settings
from . import weights
from .inputs import ProfileSource
from .models import adapter_of, without_weights
from .report import print_table

NONE_STORED = (
    "Auto is sized with equal heads, since no profile of this model is stored yet. "
    "With the one that eviction makes, a head takes up to about 64 tokens more."
)
NO_PROFILE = "Without a profile, facts from the evicted text will be lost, and the model may invent others."
COMPRESSES = "A limit of {} on the cache compresses a long prompt in int4 instead, which loses fewer facts."
Row = dict[str, Any]


class Planner:
    def __init__(
        self, name: str, batch: int, memory: int | None, given: int | None, dtype: str | None, source: ProfileSource,
        may_offload: bool,
    ) -> None:  # fmt: skip
        """`given` is the size of the weights, if the user knows it."""
        self.name, self.batch, self.memory, self.source, self.may_offload = name, batch, memory, source, may_offload
        self.info = info = ModelInfo(without_weights(name, dtype))
        self.weights, self.notes = weights.count(info) if given is None else (given, [])
        if given is None and (adapter := adapter_of(name)):
            self.weights += adapter.nbytes
        self.room = (memory or 0) - self.weights
        path, profile = _profile(info, source) or (None, None)
        self.path: Path | None = path
        options = {"shares": profile and profiles.shares_of(profile)}
        self.sizer = Sizer(info, info.decoder.dtype, batch, 1, options, state_bytes=self._state_bytes())
        self.context = info.context
        if memory is not None and self.room <= 0:
            self.notes.append(f"The weights alone do not fit in {decimal(memory)}.")

    def _state_bytes(self) -> int:
        """Return the bytes of one sequence's recurrent state, and say whether the rows count them."""
        if not any(map(recurrent.is_recurrent, self.info.layers)):
            return 0
        try:
            size = recurrent.measure_state(self.info.decoder)
        except Exception:  # a model without weights cannot route to experts, or run kernels of its own
            self.notes.append("The state of the recurrent layers, which does not grow with the tokens, is not counted.")
            return 0
        self.notes.append(f"The cache includes {decimal(size)} of recurrent state for each sequence.")
        return size

    def show(self, tokens: int | None, as_json: bool) -> None:
        best, rows = self._lengths() if tokens is None else self._sizes(tokens)
        dtype = str(self.info.model.dtype).removeprefix("torch.")
        if as_json:
            about = {"model": self.name, "dtype": dtype, "tokens": tokens, "batch": self.batch, "weights": self.weights}
            choice = {"memory": self.memory, "best": best and str(best), "profile": self.path and str(self.path)}
            print(json.dumps(about | choice | {"settings": rows, "notes": self.notes}, indent=1))
            return
        asked = (
            f"{self.batch} x {tokens:,} tokens" if tokens else f"a batch of {self.batch} in {decimal(self.memory or 0)}"
        )
        title = f"{self.name} in {dtype}: {asked}, and {decimal(self.weights)} of weights"
        print_table(title, [self._for_reading(row, rows) for row in rows], self.notes)

    def _sizes(self, tokens: int) -> tuple[Setting | None, list[Row]]:
        sizer, sparse = self.sizer.at(tokens), sparse_for(self.info, tokens)
        settings = usual_settings(self.info, (tokens // 2, tokens // 4, tokens // 8), sparse, self.may_offload)
        if tokens > (self.context or tokens):
            self.notes.append(f"That is beyond the model's context of {self.context:,} tokens.")
        if (best := self._best(sizer, "The most faithful that fits")) is not None:
            settings += [best] * (best not in settings)
        self._note_profile(settings)
        rows = [_row(sizer, setting) for setting in settings]
        return best, [row | {"fits": self.memory and row["bytes"] <= self.room} for row in rows]

    def _lengths(self) -> tuple[Setting | None, list[Row]]:
        whole = "For the model's whole context of {:,} tokens, the most faithful that fits"
        best = self._best(self.sizer.at(self.context), whole.format(self.context)) if self.context else None
        self._note_profile([best] if best else [])
        sizer, settings, rows = self.sizer, usual_settings(self.info), []
        if self.may_offload and (self.context or math.inf) >= LEAST_OFFLOADED:
            settings += [Setting("int4", None, x, True) for x in [sparse_for(self.info, LEAST_OFFLOADED)] if x]
        for setting in settings:
            tokens, row = sizer.most_tokens(setting, self.room), {"setting": str(setting), "bytes": 0, "host_bytes": 0}
            row = row if tokens == 0 else _row(sizer.at(tokens or sizer.endless), setting)
            rows.append(row | {"tokens": tokens, "fits": tokens != 0})
        if any(row["host_bytes"] for row in rows) and not (best and best.offload):
            self.notes.append("Offloading takes an NVIDIA GPU and the host's memory. --no-offload plans without.")
        return best, rows

    def _best(self, sizer: Sizer, lead: str) -> Setting | None:
        if self.room <= 0:
            return None
        try:
            best = sizer.most_faithful(self.room, host=math.inf if self.may_offload else 0)
        except CacheError as error:
            self.notes.append(str(error))
            return None
        self.notes.append(f"{lead} is {best}. Activations need room too.")
        is_lossy = (best.policy or best.format == "k4v2") and self.info.can_evict and self.source is True
        if is_lossy and sizer.at(CHUNKS * LEAST_CHUNK).total(Setting("int4")) <= self.room:
            self.notes.append(COMPRESSES.format(decimal(self.room)))
        if best.offload:
            host = decimal(sizer.host_nbytes(best))
            self.notes.append(f"That takes an NVIDIA GPU and {host} of the host's memory. --no-offload plans without.")
        return best

    def _note_profile(self, settings: list[Setting]) -> None:
        if any(setting.policy for setting in settings):
            without = NONE_STORED if self.source else NO_PROFILE
            self.notes.append(f"Auto is sized with the profile {self.path}." if self.path else without)

    def _for_reading(self, row: Row, rows: list[Row]) -> Row:
        size, line = row["bytes"], {"setting": row["setting"]}
        if "tokens" in row:
            line["tokens that fit"] = "any number" if row["tokens"] is None else f"{row['tokens']:,}"
        else:
            line |= {"cache": decimal(size), "of_exact": f"{size / rows[0]['bytes']:.0%}"}
            line["with_weights"] = decimal(size + self.weights)
        if any(x["host_bytes"] for x in rows):
            line["on_host"] = decimal(row["host_bytes"]) if row["host_bytes"] else ""
        if self.memory is not None and "tokens" not in row:
            line[f"fits {decimal(self.memory)}"] = "yes" if row["fits"] else "no"
        return line


def _row(sizer: Sizer, setting: Setting) -> Row:
    return {"setting": str(setting), "bytes": sizer.total(setting), "host_bytes": sizer.host_nbytes(setting)}


def _profile(info: ModelInfo, source: ProfileSource) -> tuple[Path, Profile] | None:
    """Making one would take the weights and minutes, and change the bytes by little."""
    if not isinstance(source, Path):
        return profiles.newest_stored(info) if source else None
    profiles.checked(profile := Profile.load(source), info)
    return source, profile
