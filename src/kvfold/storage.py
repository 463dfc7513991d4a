"""The host's half of a layer: it allocates, counts, grows and refuses. `layer` adds the attention."""

import copy
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from . import buffers, checks, ops
from .errors import CacheError, require_int
from .formats import Format, Rotary
from .layouts import Growable, Layout
from .ops.addresses import exact_floor, oldest_held
from .ops.state import NO_LIMIT, Bounds, Spec, State


class Held(NamedTuple):
    """What the first write, or `allocate`, fixes."""

    spec: Spec
    batch: int
    dtype: torch.dtype
    device: torch.device


# An exported program writes to these layers' tensors without telling them.
_exported: weakref.WeakSet["Storage"] = weakref.WeakSet()


class Storage(nn.Module):
    def __init__(self, format: str | Format, layout: Layout | None, rotary: Rotary | None, backend: str | None) -> None:
        super().__init__()
        if layout is not None and not isinstance(layout, Layout):
            raise CacheError(f"layout must be Growable(), Static(capacity) or Ring(window), not {layout!r}.")
        if rotary is not None and not isinstance(rotary, Rotary):
            raise CacheError(f"rotary must be a kvfold.Rotary, not {type(rotary).__name__}.")
        if backend is not None and backend not in ops.BACKENDS:
            raise CacheError(f"Unknown backend {backend!r}. The back ends are {', '.join(ops.BACKENDS)}.")
        self._format = format if isinstance(format, Format) else Format(format)
        self._layout = layout or Growable()
        self._rotary, self._backend = rotary, backend
        # In a list, because setting a module's attribute is slow beside a decode step.
        self._range = [0, 0]  # no row is shorter than the first, or longer than the second
        self._held: Held | None = None
        self._epoch = 0  # counts the times that the tensors have moved

    @property
    def format(self) -> Format:
        return self._format

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def backend(self) -> str | None:
        """`"triton"` or `"reference"`: what runs this layer. None until it has a device."""
        return self._backend if self._held is None else ops.choose(self._backend, self._held.device)

    @property
    def nbytes(self) -> int:
        """All memory held: codes, scales, exact tokens, counters and spare slots."""
        return sum(x.nbytes for x in self._tensors.values())

    @property
    def capacity(self) -> int:
        """Slots allocated for each row."""
        return 0 if self._held is None else self._tensors["key_codes"].shape[1 if self._layout.token_major else 2]

    @property
    def lengths(self) -> list[int]:
        """The real tokens that each row has seen. Reading it waits for the device."""
        return [] if self._held is None else self._state.lengths[:, 0].tolist()

    def extra_repr(self) -> str:
        return f"{self._format}, {self._layout}"

    def allocate(
        self,
        batch: int,
        num_kv_heads: int,
        head_dim: int,
        value_dim: int | None = None,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        tokens: int = 1,
    ) -> None:
        """Allocate now, as a capture or an export needs. A growable layer gets room for `tokens`."""
        value_dim = head_dim if value_dim is None else value_dim
        for name, size in zip(
            ("batch", "num_kv_heads", "head_dim", "value_dim", "tokens"),
            (batch, num_kv_heads, head_dim, value_dim, tokens),
            strict=True,
        ):
            require_int(name, size, 1)
        like = torch.empty(0, dtype=dtype, device=device)
        self._make_room(self._fit(batch, num_kv_heads, head_dim, value_dim, like), tokens)

    def prepare(self, tokens: int = 1) -> bool:
        """Count the tokens that graph replays are about to write, and grow or refuse.

        Returns True if the storage moved, in which case the graph must be captured again.
        """
        require_int("tokens", tokens, 0)
        return self._plan_prepare(tokens)()

    def reset(self) -> None:
        """Forget every token. A growable layer frees its memory; the others keep their addresses."""
        self._range[:] = 0, 0
        if self._layout._shape.grows:
            self._install(None, {})
        elif self._held is not None:
            self._tensors["counters"].zero_()

    def crop(self, tokens: int) -> None:
        """`crop(-n)` drops the newest n tokens of each row. It is refused if a window would lack older ones."""
        self._plan_crop(checks.crop_count(tokens, self.lengths))()

    def reorder(self, rows: Tensor | Sequence[int]) -> None:
        """Row i becomes a copy of old row `rows[i]`. Addresses stay if the number of rows does."""
        if self._held is not None:
            self._reorder(checks.row_indices(rows, self._held.batch))

    def fork(self) -> Self:
        """An independent copy."""
        return copy.deepcopy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        with torch.inference_mode(False):
            twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()`, `.half()` and the like. Scales and statistics must keep their dtypes."""
        if (held := self._held) is not None:
            like = fn(torch.empty(0, dtype=held.dtype, device=held.device))
            if (like.dtype, like.device) != (held.dtype, held.device):
                checks.supported_dtype(like.dtype)
                ops.choose(self._backend, like.device)
                with torch.inference_mode(False):
                    moved = {
                        name: x.to(like.device, like.dtype if buffers.follows_dtype(name, held.spec) else None)
                        for name, x in self._tensors.items()
                    }
                self._install(held._replace(dtype=like.dtype, device=like.device), moved)
        return self

    @property
    def _tensors(self) -> dict[str, Tensor]:
        return cast(dict[str, Tensor], self._buffers)

    @property
    def _state(self) -> State:
        assert self._held is not None
        return buffers.as_state(self._tensors, self._held.spec)

    def _require_held(self, action: str) -> Held:
        if self._held is None:
            raise CacheError(f"{action} needs storage, and the layer is empty. Call allocate(), or write to it, first.")
        return self._held

    def _install(self, held: Held | None, tensors: dict[str, Tensor]) -> None:
        self._buffers.clear()
        self._buffers.update(tensors)
        self._non_persistent_buffers_set.update(tensors)  # a cache is no part of a model's weights
        self.__dict__.update(_held=held, _epoch=self._epoch + 1)

    def _fit(self, batch: int, heads: int, key_dim: int, value_dim: int, like: Tensor) -> Held:
        """What a write of this shape asks for. Only an empty layer may change it."""
        spec = buffers.make_spec(self._format, self._layout, heads, key_dim, value_dim)
        wanted = Held(spec, batch, like.dtype, like.device)
        if wanted != self._held:
            checks.supported_shape(batch, heads, key_dim, value_dim)
            checks.supported_dtype(like.dtype)
            if self._held is not None and (ops.is_recording(like.device) or any(self.lengths)):
                raise CacheError(checks.mismatch(self._held, wanted))
            ops.choose(self._backend, like.device)
        return wanted

    def _needed(self, tokens: int, counts: Tensor | None = None, may_wait: bool = False) -> int:
        """The longest row after a write, or a bound on it. Refuses a write that cannot fit."""
        needed, shape = self._range[1] + tokens, self._layout._shape
        full_at = None if shape.window else shape.most
        # A loose bound is made exact before it refuses anything, or makes a long write grow the layer.
        is_loose = counts is not None or self._range[0] != self._range[1]
        if is_loose and needed > (full_at or (self.capacity if shape.grows and may_wait else NO_LIMIT)):
            lengths = self._recount()
            added = [tokens] * len(lengths) if counts is None else counts.tolist()
            needed = max(map(sum, zip(lengths, added, strict=False))) if any(lengths) else max(added)
        if full_at is not None and needed > full_at:
            raise CacheError(
                f"The cache has a capacity of {full_at} tokens, and this write needs {needed}. "
                "Give it a larger capacity, or use a growable or ring layout."
            )
        return needed

    def _make_room(self, held: Held, needed: int) -> None:
        if held == self._held and (needed <= self.capacity or self.capacity == self._layout._shape.most):
            return
        slots = self._layout._slots_for(needed)
        if needed > slots and not held.spec.window:
            raise CacheError(f"The cache has a capacity of {slots} tokens, not {needed}.")
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            if held == self._held:
                self._install(held, buffers.widened(self._tensors, held.spec, slots))
            else:
                self._install(
                    held, buffers.allocate(held.spec, held.batch, slots, held.dtype, held.device, self._rotary)
                )
                self._range[:] = 0, 0

    def _bounds(self) -> Bounds:
        assert self._held is not None
        capacity = self.capacity
        limit = NO_LIMIT if self._held.spec.window and capacity == self._layout._shape.most else capacity
        shortest, longest = (0, NO_LIMIT) if ops.is_recording(self._held.device) else self._range
        return Bounds(shortest, longest, limit)

    def _wrote(self, tokens: int, counts: Tensor | None) -> None:
        assert self._held is not None
        if ops.is_recording(self._held.device):
            return
        self._range[1] += tokens
        if counts is None:
            self._range[0] += tokens
        elif counts.is_cpu:
            self._recount()

    def _catch_up(self) -> None:
        if torch.compiler.is_exporting():
            _exported.add(self)
        elif _exported and self in _exported and self._held is not None and not ops.is_recording(self._held.device):
            self._recount()

    def _recount(self) -> list[int]:
        lengths = self.lengths
        self._range[:] = min(lengths, default=0), max(lengths, default=0)
        return lengths

    def _plan_prepare(self, tokens: int) -> Callable[[], bool]:
        """Check a `prepare`, and return the function that makes it."""
        held, needed, epoch = self._require_held("prepare"), self._needed(tokens), self._epoch

        def commit() -> bool:
            self._make_room(held, needed)
            self._range[1] += tokens  # only the upper bound, since the replay may never come
            return self._epoch != epoch

        return commit

    def _plan_crop(self, counts: Sequence[int]) -> Callable[[], None]:
        """Check a crop of `counts[row]` tokens, and return the function that makes it."""
        if self._held is None or not any(counts):
            return lambda: None
        state, spec = self._state, self._held.spec
        marks = torch.cat([state.lengths, exact_floor(state, spec), oldest_held(state, spec)], 1).tolist()
        counters = []
        for (length, floor, oldest), count in zip(marks, counts, strict=True):
            left = max(length - count, 0)
            if left > spec.pinned and oldest > max(left - spec.window, spec.pinned):
                raise CacheError(
                    f"Cannot drop {count} of {length} tokens: those before position {oldest} are gone, so at most "
                    f"{length - spec.window - oldest} can be dropped. Use a Ring with more slack, or fork() earlier."
                )
            counters.append((left, min(floor, left), min(oldest, left)))

        def commit() -> None:
            state.counters.copy_(state.counters.new_tensor(counters)[:, None])
            self._range[:] = min(counters)[0], max(counters)[0]

        return commit

    def _reorder(self, rows: Tensor) -> None:
        assert self._held is not None
        rows = rows.to(self._held.device)
        if len(rows) == self._held.batch:
            live = min(self._range[1], self.capacity)
            for x in buffers.first_slots(self._tensors, self._held.spec, live).values():
                x.copy_(x.index_select(0, rows))
        else:
            with torch.inference_mode(False):
                picked = {name: x.index_select(0, rows) for name, x in self._tensors.items()}
            self._install(self._held._replace(batch=len(rows)), picked)
