"""An entry of the prefix store: all that a model's cache holds for one sequence. Take one out, or put one back."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ...io.files import Saved
from ...layer import KVLayer, plan_crop, store_factory
from ...layer.state import state_dict
from ..cache import ModelCache
from ..cache.checkpoints import Checkpoint, RowState
from ..cache.token_history import Media
from ..model import recurrent
from ..model.config import layer_devices
from . import blocks
from .blocks import PAGE
from .index import ID
from .transfer import Move, Reader, packed


@dataclass(eq=False)
class Entry:
    """It never changes once it is stored. Its pages belong to a tier, and it has only their names."""

    key: bytes  # 32 bytes that stand for all that it depends on, beside its ids
    ids: bytes  # if it was cut, fewer than the layers have seen
    layers: list[state_dict.LayerState]
    shortest: int = 0  # the fewest tokens that it can be cropped to
    recurrent: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    media: list[Media] = field(default_factory=list)
    per_sequence: dict[str, Tensor] = field(default_factory=dict)
    token_bytes: int = 0  # in its pages
    pages: Sequence[str] = ()

    @property
    def length(self) -> int:
        return len(self.ids) // ID.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes without the pages, which entries share."""
        states = [x for own in self.recurrent.values() for x in own.values()]
        return sum(x.nbytes for x in self.layers) + sum(x.nbytes for x in states)

    @property
    def calibration_length(self) -> int:
        """The length up to which the codes in its pages may still change."""
        return max((x.calibration_length for x in self.layers if not x.has_slots), default=0)

    @property
    def is_append_only(self) -> bool:
        return not self.recurrent and not any(x.has_slots for x in self.layers)

    def sharing(self, pages: Sequence[str]) -> Self:
        """Return it with these first pages, and new names for the others."""
        count = -(-self.length // PAGE) if self.token_bytes else 0
        return replace(self, pages=[*pages, *(blocks.new_name() for _ in range(len(pages), count))])

    def cut(self, tokens: int) -> Self:
        """Return an append-only entry's start."""
        return replace(self, ids=self.ids[: tokens * ID.itemsize]).sharing(self.pages[: tokens // PAGE])

    def within(self, nbytes: int) -> Self | None:
        """Return as much of it as fits in `nbytes` with its pages, or None."""
        room = nbytes - self.nbytes
        if room >= self.length * self.token_bytes:
            return self
        return self.cut(room // self.token_bytes) if self.is_append_only and room >= self.token_bytes else None

    def copy(self, move: Move | None = None) -> Self:
        """Copy the tensors, and `move` the copies."""
        layers = [x._replace(tensors=packed(x.tensors, move)) for x in self.layers]
        states = {index: packed(x, move) for index, x in self.recurrent.items()}
        return replace(self, layers=layers, recurrent=states, per_sequence=packed(self.per_sequence, move))

    def to_file(self) -> Saved:
        tensors = {f"layers.{i}.{name}": x for i, layer in enumerate(self.layers) for name, x in layer.tensors.items()}
        tensors |= {f"recurrent.{i}.{name}": x for i, own in self.recurrent.items() for name, x in own.items()}
        tensors |= {f"sequences.{name}": x for name, x in self.per_sequence.items()}
        about = {
            "key": self.key.hex(),
            "layers": [x.description for x in self.layers],
            "shortest": self.shortest,
            "recurrent": list(self.recurrent),
            "media": self.media,
            "token_bytes": self.token_bytes,
            "pages": self.pages,
        }
        return Saved({"prefix": about}, tensors | {"ids": torch.from_numpy(np.frombuffer(self.ids, ID).copy())})

    @classmethod
    def from_file(cls, saved: Saved) -> Self:
        about = saved.description["prefix"]
        return cls(
            bytes.fromhex(about["key"]),
            saved.tensors["ids"].numpy().tobytes(),
            [state_dict.LayerState(x, saved.under(f"layers.{i}.")) for i, x in enumerate(about["layers"])],
            about["shortest"],
            {index: saved.under(f"recurrent.{index}.") for index in about["recurrent"]},
            [Media(*x) for x in about["media"]],
            saved.under("sequences."),
            about["token_bytes"],
            about["pages"],
        )


class Source(NamedTuple):
    """The sequence of a cache that a new entry was taken from. The tiers copy what they lack from it."""

    cache: ModelCache
    row: int
    copied: Collection[int] = ()  # the layers whose state is a checkpoint's, and so no longer theirs

    def pages(self, entry: Entry, first: int) -> Iterator[Tensor]:
        """Yield copies of the entry's pages, from the one at `first` on."""
        return blocks.gather(append_only(self.cache), self.row, first * PAGE, entry.length)

    def scrubbed(self, entry: Entry, move: Move) -> Entry:
        """Copy the entry as `Entry.copy` does, without what earlier calls left in the cache's memory."""
        own, masks, layers = slice(self.row, self.row + 1), state_dict.Masks(), []
        for index, (state, layer) in enumerate(zip(entry.layers, self.cache.core, strict=True)):
            if index not in self.copied:
                state = state_dict.scrubbed(state, layer.store, own, layer.store.require_spec("This").device, masks)
            layers.append(state._replace(tensors=packed(state.tensors, move)))
        return replace(replace(entry, layers=[]).copy(move), layers=layers)


Pages = Callable[[Entry, int], Iterator[Tensor]]  # as `Source.pages`


def append_only(cache: ModelCache) -> list[KVLayer]:
    return [layer for layer in cache.core if state_dict.is_append_only(layer)]


def take(cache: ModelCache, row: int, key: bytes, ids: bytes, checkpoint: Checkpoint | None = None) -> Entry:
    """Return the entry of one row, now or at a checkpoint. It may have views of the cache, and has no pages yet."""
    history, own, length = cache.state.history, slice(row, row + 1), len(ids) // ID.itemsize

    def state_of(index: int, layer: KVLayer) -> RowState:
        if checkpoint is not None and index in checkpoint.layers:
            return checkpoint.layers[index][row]
        state = state_dict.state_dict(layer, own, with_slots=not state_dict.is_append_only(layer))
        return RowState(state, state_dict.shortest_crop(layer, row, length))

    layers = [state_of(index, layer) for index, layer in enumerate(cache.core)]
    states = recurrent.states(cache.layers) | ({} if checkpoint is None else checkpoint.recurrent)
    return Entry(
        key,
        ids,
        [x.state for x in layers],
        length if cache.recurrent_layers else max(x.shortest for x in layers),
        {index: {name: x[own] for name, x in state.items()} for index, state in states.items()},
        list(history.media),
        {name: x[own] for name, x in history.per_sequence.items()},
        blocks.token_bytes(append_only(cache)),
    )


def is_whole(cache: ModelCache, checkpoint: Checkpoint) -> bool:
    """Tell whether a checkpoint has the state of every layer that cannot go back."""
    has_layers = len(checkpoint.layers) + len(append_only(cache)) == len(cache.core)
    return has_layers and all(i in checkpoint.recurrent for i, x in recurrent.states(cache.layers).items() if x)


def restore(cache: ModelCache, entry: Entry, pages: Sequence[Tensor | Reader], tokens: int) -> bool:
    """Fill an empty cache with one sequence: the entry's first `tokens`. If pages are missing, leave it empty."""
    # A crop that leaves only residual tokens takes the statistics again, if it drops more than it leaves.
    residual = max(x.calibration_length for x in entry.layers)
    count = tokens if tokens > residual else min(entry.length, 2 * residual + 1)
    devices = layer_devices(cache.state.origin.modules[1], len(cache.layers))
    attention = [x for x, layer in zip(devices, cache.layers, strict=True) if layer in cache.attention_layers]
    if any(x.description["compressed"] for x in entry.layers):  # its layers get other stores
        cache.note_new_stores()
    paged = [device for saved, device in zip(entry.layers, attention, strict=True) if not saved.has_slots]
    scatter = blocks.Scatter(pages, (entry.length, entry.token_bytes), count, paged[0]) if paged else None
    with cache.transaction(), ExitStack() as stack:
        for layer, saved, device in zip(cache.core, entry.layers, attention, strict=True):
            # Offloaded layers take the pages in their pinned memory, or the GPU would have to hold them all.
            if not saved.has_slots and not layer.offload:
                stack.enter_context(store_factory.filling(layer))
            state_dict.load_state_dict(layer, saved, device, count)
        is_whole = scatter is None or scatter.fill(append_only(cache))
        for index, own in entry.recurrent.items():
            recurrent.restore(cache.layers[index], own, devices[index])
        cache.count_written(tokens)
    if not is_whole:
        cache.reset()
        return False
    history = cache.state.history
    history.write(0, torch.from_numpy(np.frombuffer(entry.ids, ID, tokens).astype(np.int64))[None])
    history.media = list(entry.media)
    history.per_sequence = {name: x.to(devices[0], copy=True) for name, x in entry.per_sequence.items()}
    history.crop(tokens)
    held = [count if state_dict.is_append_only(layer) else entry.length for layer in cache.core]
    commits = [plan_crop(layer, [own - tokens]) for layer, own in zip(cache.core, held, strict=True)]
    with cache.transaction():
        cache.core.commit(commits)
    return True
