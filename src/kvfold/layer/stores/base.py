"""The base class of the stores, which own a layer's memory and keep the host's bounds on its lengths."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import ops
from ...errors import CacheError
from ...eviction.evictor import Description
from ...eviction.moving import View
from ...formats import Format, Rotary
from ...formats.stats import neutral_stats
from ...layouts import Geometry, Layout
from ...ops.sketch import Buffer, first_drawn
from ...ops.state import NO_LIMIT, Bounds
from .. import buffers, validation
from ..buffers import LENGTH
from ..out_of_memory import explaining_out_of_memory
from ..sparse_config import Sparse, completed, describe_sketch
from ..spec import LayerKind, LayerSpec
from ..transaction import DirtyFlag, changing

# An exported program writes to these stores' tensors without telling them.
_exported: weakref.WeakSet["Store"] = weakref.WeakSet()


class Settings(NamedTuple):
    kind: LayerKind
    format: Format  # with as few residual tokens as the policy allows
    layout: Layout
    geometry: Geometry  # the layout's, within the policy's slots
    rotary: Rotary | None
    sparse: Sparse | None = None
    offload: bool = False


class Write(NamedTuple):
    """A coming write, described so that a pool can count the pages that it needs."""

    tokens: int
    added: Sequence[int]  # each sequence's real tokens, or a bound
    is_step: bool
    # For all heads or for each, if it evicts: before the write, for a step, and otherwise after it.
    budget: int | np.ndarray | None


class Store(ABC):
    """Holds a layer's tokens. `tensors` is the layer's own dict of buffers, in which its evictor keeps some too."""

    def __init__(self, settings: Settings, tensors: dict[str, Tensor], mark: DirtyFlag) -> None:
        self.settings, self.tensors, self.mark = settings, tensors, mark
        self.kind, self.format, self.layout, self.geometry, self.rotary, self.sparse, _ = settings
        self.spec: LayerSpec | None = None
        self.capacity = 0  # slots that a head can name
        self.shortest = self.longest = 0  # no head holds fewer tokens than the first, or more than the second
        self.even_heads = True
        self.refits = 0  # counts the times that stored keys were packed again, under other statistics
        self.planned_slots = NO_LIMIT  # growth takes no spare slots beyond these, since a memory limit counts on that
        self.epoch = 0  # counts the times that the tensors have moved
        # For `sketching`: the tokens ever written, or a bound; that count when the sketch last caught up, or None if no
        # head has one; and the count at which a head may need new statistics.
        self.added, self.refit_at = 0, 0
        self.sketched_at: int | None = None
        self.draws = False  # whether an automatic sparse step pays at these lengths
        self._view: tuple[Tensor, View] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_view": None}

    @property
    def nbytes(self) -> int:
        return sum(x.untyped_storage().nbytes() for x in self.tensors.values())

    @property
    def host_nbytes(self) -> int:
        """The part of `nbytes` that is offloaded."""
        return 0

    @property
    def buffer(self) -> Buffer | None:
        return None

    def require_spec(self, action: str) -> LayerSpec:
        if self.spec is None:
            raise CacheError(f"{action} needs storage, and the layer is empty. Call allocate(), or write to it, first.")
        return self.spec

    def view(self) -> View:
        """Describe the store as the operations take it."""
        counters = self.tensors["counters"]
        if self._view is not None and self._view[0] is counters:  # an export puts other tensors in their place
            return self._view[1]
        view = self._make_view()
        if not (torch.compiler.is_exporting() or ops.is_transformed()):
            self._view = counters, view
        return view

    def bounds(self, is_recording: bool = False) -> Bounds:
        """Return the host's bounds on the lengths. A recording runs again at other lengths, so it gets none."""
        wraps = self.geometry.window and self.capacity == self.geometry.max_slots
        limit = NO_LIMIT if wraps else self.capacity
        return Bounds(0, NO_LIMIT, limit) if is_recording else Bounds(self.shortest, self.longest, limit)

    def begin_call(self) -> None:
        if self.mark.depth:
            self.mark.require_clear()
        if torch.compiler.is_exporting():
            _exported.add(self)
        elif _exported and self in _exported and self.spec is not None and not ops.is_recording(self.spec.device):
            self.recount()

    def fit(self, batch: int, heads: int, key_dim: int, value_dim: int, like: Tensor) -> LayerSpec:
        """Return the spec for a write of this shape, or refuse it. Only an empty store may change its spec."""
        if (own := self.spec) is not None:
            kv, given = own.kv, (batch, heads, key_dim, value_dim, like.dtype, like.device)
            if given == (own.batch, kv.heads, kv.k.dim, kv.v.dim, own.dtype, own.device):
                return own
        self.kind.require_shape(batch, heads, key_dim, value_dim)
        validation.supported_dtype(like.dtype)
        kv = self.kind.spec(self.format, self.geometry, self.layout.token_major, heads, key_dim, value_dim)
        wanted = LayerSpec(kv, batch, like.dtype, like.device)
        if own is not None and (ops.is_recording(like.device) or any(self.held())):
            raise CacheError(validation.mismatch(own, wanted))
        self._require_fit(wanted)
        return wanted

    def held(self) -> list[int]:
        """Return the length of each sequence's longest head. It waits for the device."""
        return [] if self.spec is None else self.tensors["counters"][..., LENGTH].amax(1).tolist()

    def recount(self) -> list[int]:
        """Read the lengths from the device to make the host's bounds exact. Return `held`."""
        held = self.held()
        lengths = held if self.even_heads or not held else [int(self.tensors["counters"][..., LENGTH].min())]
        self.shortest, self.longest = min(lengths, default=0), max(held, default=0)
        return held

    def needed(self, tokens: int, counts: Tensor | None = None, may_wait: bool = False) -> int:
        """Return the length of the longest head after a write, or a bound on it. Refuse a write that cannot fit."""
        needed, geometry = self.longest + tokens, self.geometry
        if geometry.evicts:  # an eviction goes by the bound, and it is never full
            return needed
        full_at = None if geometry.window else geometry.max_slots
        # A loose bound is made exact before it refuses anything, or makes a long write grow the layer.
        is_loose = counts is not None or self.shortest != self.longest
        if is_loose and needed > (full_at or (self.capacity if geometry.grows and may_wait else NO_LIMIT)):
            lengths = self.recount()
            added = [tokens] * len(lengths) if counts is None else counts.tolist()
            needed = max(map(sum, zip(lengths, added, strict=False))) if any(lengths) else max(added)
        if full_at is not None and needed > full_at:
            raise CacheError(
                f"The cache has a capacity of {full_at} tokens, and this write needs {needed}. "
                "Give it a larger capacity, or use a growable or ring layout."
            )
        return needed

    def slots_for(self, tokens: int) -> int:
        slots = min(self.layout.slots_for(tokens), self.geometry.max_slots or NO_LIMIT)
        return min(slots, self.planned_slots) if self.geometry.grows and tokens <= self.planned_slots else slots

    def describe(self, spec: LayerSpec, slots: int) -> Description:
        """Return the shapes and dtypes of the store's own tensors, at a capacity of `slots`."""
        return buffers.describe_sequences(spec) | self.describe_slots(spec, slots)

    def make_room(self, spec: LayerSpec, needed: int) -> None:
        """Allocate, or grow, for heads of `needed` tokens."""
        max_slots = self.geometry.max_slots or NO_LIMIT
        if spec == self.spec and min(needed, max_slots) <= self.capacity:
            return
        slots = self.slots_for(needed)
        if needed > slots and not self.geometry.window and not self.geometry.evicts:
            raise CacheError(f"The cache has a capacity of {slots} tokens, not {needed}.")
        with explaining_out_of_memory(lambda: self._memory_advice(spec, slots)):
            (self._grow if spec == self.spec else self._allocate)(spec, slots)

    def install(self, spec: LayerSpec | None, tensors: dict[str, Tensor]) -> None:
        """Replace all the tensors. A CUDA graph must then be captured again."""
        tensors = self._with_sketch(spec, tensors)
        with changing(self.mark):
            self.tensors.clear()
            self.tensors.update(tensors)
            self.spec, self._view, self.epoch = spec, None, self.epoch + 1
            self.capacity, self.refit_at = 0 if spec is None else self._count_slots(tensors), 0

    def wrote(self, tokens: int, counts: Tensor | None) -> None:
        self.expect(tokens)
        if counts is None:
            self.shortest += tokens
        elif counts.is_cpu:
            self.recount()

    def expect(self, tokens: int) -> None:
        """Count tokens only in the upper bound, since a replay may never come."""
        self.longest, self.added = self.longest + tokens, self.added + tokens

    def limit_to(self, budget: int | np.ndarray) -> None:
        """Lower the host's bounds after an eviction."""
        self.shortest, self.longest = min(self.shortest, int(np.min(budget))), min(self.longest, int(np.max(budget)))
        self.forget_sketch()

    def forget_sketch(self) -> None:
        """The slots hold other tokens now."""
        if self.sparse is not None and self.spec is not None:
            self.refit_at = 0
            self.tensors["sketch_lengths"].zero_()
            self.tensors["sketch_fitted"].zero_()

    def cropped(self) -> None:
        """After the counters have been cut back. A sketch whose statistics saw dropped tokens goes too."""
        if self.sparse is not None:
            sketched, fitted = self.tensors["sketch_lengths"], self.tensors["sketch_fitted"]
            lengths, self.refit_at = self.view()[1].lengths, 0
            kv = self.require_spec("crop").kv
            # With only residual tokens left, the keys may be packed anew.
            fitted *= (fitted + first_drawn(kv.sinks) <= lengths) & (lengths > kv.sinks + kv.recent)
            sketched.copy_(sketched.minimum(lengths) * (fitted > 0))

    def clear(self) -> None:
        """Forget every token. A store that grows gives back its memory; the others keep their addresses."""
        self.shortest = self.longest = 0
        if self.geometry.grows or self.spec is None or self.mark.depth > 1:  # after an interrupt, nothing is trusted
            self.install(None, {})
        else:
            self.rewind()

    def rewind(self) -> None:
        """Forget every token, and keep the memory. Only a store without pages can."""
        self.shortest = self.longest = 0
        self.tensors["counters"].zero_()
        self.forget_stats(None)
        self.forget_sketch()

    def forget_stats(self, rows: Sequence[int] | None) -> None:
        if (stats := self.tensors.get("frame")) is not None and self.spec is not None:
            neutral = neutral_stats(self.spec.kv.k.dim, self.spec.kv.v.dim, self.rotary, self.spec.device)
            stats[slice(None) if rows is None else list(rows)] = neutral

    def pick_rows(self, rows: Tensor) -> None:
        """Make sequence i a copy of old sequence `rows[i]`. Addresses stay if their number does."""
        spec = self.require_spec("reorder")
        rows = rows.to(spec.device)
        if len(rows) == spec.batch:
            for x in buffers.first_slots(self.tensors, spec.kv, min(self.longest, self.capacity)).values():
                x.copy_(x.index_select(0, rows))
        else:
            with torch.inference_mode(False):
                picked = {name: x.index_select(0, rows) for name, x in self.tensors.items()}
            self.install(spec._replace(batch=len(rows)), picked)

    def add_rows(self, other: "Store", keeps_own: bool) -> None:
        """Copy the other store's sequences, after these if `keeps_own`, and otherwise in their place."""
        spec, theirs = other.require_spec("join"), other.tensors
        if keeps_own:
            # What follows a view of offloaded records is not spare.
            own = {name: x.clone() for name, x in self.tensors.items()} if self.settings.offload else self.tensors
            tensors = {name: buffers.appended(x, theirs[name]) for name, x in own.items()}
        else:
            tensors = {name: buffers.padded(x, x.shape) for name, x in theirs.items()}
        self.install(spec._replace(batch=len(tensors["counters"])), tensors)

    def wanted(self, write: Write) -> int:
        """Count the free pages that `claim` would take."""
        return 0

    def preallocate(self, tokens: int) -> None:  # noqa: B027
        """Take now any further memory that heads of so many tokens would need."""

    def claim(self, write: Write) -> None:  # noqa: B027
        """Take the pages that a write will change, and copy those that are shared."""

    def own_slots(self, heads: Tensor) -> bool:
        """Make every slot of the heads in a [batch, heads] mask this store's to write to. Tell whether it could."""
        return True

    def release_spare(self) -> None:  # noqa: B027
        """Give back the pages that are claimed and not used. Call it before any sharing, and after a crop."""

    def copy_into(self, memo: dict[int, Any]) -> None:  # noqa: B027
        """Give `copy.deepcopy` the copies that it would not make well."""

    def _memory_advice(self, spec: LayerSpec, slots: int) -> str:
        return (
            f"There is no memory for a layer of {spec.batch} x {slots:,} tokens in {self.format.name}. "
            'Use fewer bits or fewer tokens; in a model, max_bytes="auto" chooses a setting that fits.'
        )

    def _grow(self, spec: LayerSpec, slots: int) -> None:
        description = self.describe_slots(spec, slots)
        wider = {name: buffers.padded(self.tensors[name], shape) for name, (shape, _) in description.items()}
        self.install(spec, self.tensors | wider)

    def _allocate(self, spec: LayerSpec, slots: int) -> None:
        self._start(spec, self._with_sketch(spec, buffers.allocate(self.describe(spec, slots), spec, self.rotary)))

    def _with_sketch(self, spec: LayerSpec | None, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.sparse is None or spec is None:
            return tensors
        return completed(tensors, describe_sketch(spec, self._count_slots(tensors)), spec)

    def _require_fit(self, spec: LayerSpec) -> None:  # noqa: B027
        """Refuse a new spec that this kind of store cannot hold."""

    def _start(self, spec: LayerSpec, tensors: dict[str, Tensor]) -> None:
        """Install the tensors of empty sequences."""
        with changing(self.mark):
            self.install(spec, tensors)
            self.shortest = self.longest = 0

    @abstractmethod
    def describe_slots(self, spec: LayerSpec, slots: int) -> Description:
        """Describe the tensors that grow with the capacity."""

    @abstractmethod
    def span(self, rows: int | slice, start: int, stop: int) -> dict[str, Tensor]:
        """Return each field of some slots, [rows, heads, slots, width]: views, or copies out of pages."""

    @abstractmethod
    def _count_slots(self, tensors: Mapping[str, Tensor]) -> int: ...

    @abstractmethod
    def _make_view(self) -> View: ...
