"""`kvfold plan`: what each setting would take, from a model's config."""

import json
import math
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

from ..errors import CacheError
from ..hf import Profile, stock
from ..hf.model import make_layers
from ..hf.plan import Plan
from ..hf.profile import require_fit
from ..hf.sizing import Setting, Sizer, usual_settings
from . import profiles
from .inputs import ProfileSource
from .models import without_weights
from .report import table

NONE_STORED = (
    "Auto is sized with equal heads, since no profile of this model is stored yet. "
    "With the one that --budget and eval make, a head takes up to about 64 tokens more."
)


def run(
    name: str, tokens: int, batch: int, memory: int | None, dtype: str | None, source: ProfileSource, as_json: bool,
    may_offload: bool = True,
) -> None:  # fmt: skip
    model = without_weights(name, dtype)
    plan, weights = Plan(model), sum(x.nbytes for x in model.parameters())
    path, profile = _profile(name, plan, source) or (None, None)
    sizer = Sizer(plan, lambda setting: make_layers(plan, setting, tokens, profile=profile), batch, tokens)
    settings = usual_settings(plan, (tokens // 2, tokens // 4, tokens // 8))
    place = sum(not setting.policy for setting in settings)
    for sparse in sizer.sparse_choices[:1]:
        settings[place:place] = [Setting("int4", None, sparse, offload) for offload in (False, True)[: 1 + may_offload]]
    notes, best = _notes(plan, tokens), None
    if memory is not None and memory <= weights:
        notes.append(f"The weights alone do not fit in {decimal(memory)}.")
    elif memory is not None:
        try:
            best = sizer.most_faithful(memory - weights, host=math.inf if may_offload else 0)
        except CacheError as error:
            notes.append(str(error))
        else:
            notes.append(f"The most faithful that fits is {best}. Activations need room too.")
            settings += [best] * (best not in settings)
    if best is not None and best.offload:
        host = decimal(sizer.host_nbytes(best))
        notes.append(f"That takes an NVIDIA GPU and {host} of the host's memory. --no-offload plans without.")
    if any(setting.policy for setting in settings):
        notes.append(
            f"Auto is sized with the profile {path}." if path else NONE_STORED if source else profiles.FACTS_LOST
        )

    sizes = {str(setting): sizer.nbytes(setting) for setting in settings}
    on_host = {str(setting): sizer.host_nbytes(setting) for setting in settings}
    fits = {setting: memory and size + weights <= memory for setting, size in sizes.items()}
    about = {"model": name, "dtype": str(model.dtype).removeprefix("torch."), "tokens": tokens, "batch": batch}
    if as_json:
        rows = [
            {"setting": setting, "bytes": size, "host_bytes": on_host[setting], "fits": fits[setting]}
            for setting, size in sizes.items()
        ]
        choice = {"weights": weights, "memory": memory, "best": best and str(best), "profile": path and str(path)}
        print(json.dumps(about | choice | {"settings": rows, "notes": notes}, indent=1))
        return
    lines: list[Any] = [
        {"setting": setting, "cache": decimal(size), "of_exact": f"{size / sizes['exact']:.0%}"}
        | {"with_weights": decimal(size + weights)}
        | ({"on_host": decimal(on_host[setting]) if on_host[setting] else ""} if any(on_host.values()) else {})
        | ({} if memory is None else {f"fits {decimal(memory)}": "yes" if fits[setting] else "no"})
        for setting, size in sizes.items()
    ]
    title = f"{name} in {about['dtype']}: {batch} x {tokens:,} tokens, and {decimal(weights)} of weights"
    Console().print(Text(title), table(lines), *map(Text, notes), sep="\n")


def _profile(name: str, plan: Plan, source: ProfileSource) -> tuple[Path, Profile] | None:
    """Making one would take the weights and minutes, and change the bytes by little."""
    if not isinstance(source, Path):
        return profiles.newest_stored(name, plan) if source else None
    require_fit(profile := Profile.load(source), plan)
    return source, profile


def _notes(plan: Plan, tokens: int) -> list[str]:
    notes = []
    if tokens > (context := getattr(plan.text, "max_position_embeddings", None) or tokens):
        notes.append(f"That is beyond the model's context of {context:,} tokens.")
    if any(map(stock.is_recurrent, plan.layers)):
        notes.append("The state of the recurrent layers, which does not grow with the tokens, is not counted.")
    if getattr(plan.config, "quantization_config", None):
        notes.append("The weights are counted unquantized.")
    return notes
