"""The host's half of a layer: it allocates, counts, grows, evicts and refuses. `layer` adds the attention."""

import copy
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import ModuleType
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from . import buffers, checks, ops
from .errors import CacheError, require_int
from .eviction import Eviction
from .formats import Format, Rotary
from .layouts import Growable, Layout
from .ops import reference
from .ops.addresses import exact_floor, oldest_held
from .ops.ledger import Ledger
from .ops.state import NO_LIMIT, Bounds, Chunk, Spec, State
from .policies import Policy
from .schedule import Schedule


class Held(NamedTuple):
    """What the first write, or `allocate`, fixes."""

    spec: Spec
    batch: int
    dtype: torch.dtype
    device: torch.device


# An exported program writes to these layers' tensors without telling them.
_exported: weakref.WeakSet["Storage"] = weakref.WeakSet()


class Storage(nn.Module):
    def __init__(
        self,
        format: str | Format,
        layout: Layout | None,
        policy: Policy | None,
        rotary: Rotary | None,
        backend: str | None,
    ) -> None:
        super().__init__()
        if layout is not None and not isinstance(layout, Layout):
            raise CacheError(f"layout must be Growable(), Static(capacity) or Ring(window), not {layout!r}.")
        if rotary is not None and not isinstance(rotary, Rotary):
            raise CacheError(f"rotary must be a kvfold.Rotary, not {type(rotary).__name__}.")
        if backend is not None and backend not in ops.BACKENDS:
            raise CacheError(f"Unknown backend {backend!r}. The back ends are {', '.join(ops.BACKENDS)}.")
        self._rotary, self._backend = rotary, backend
        self._configure(format if isinstance(format, Format) else Format(format), layout or Growable(), policy)
        # In a list, because setting a module's attribute is slow beside a decode step.
        self._range = [0, 0]  # no row holds fewer tokens than the first, or more than the second
        self._held: Held | None = None
        self._epoch = 0  # counts the times that the tensors have moved

    def _configure(self, format: Format, layout: Layout, policy: Policy | None) -> None:
        self._schedule = Schedule.fitting(policy, format, layout, self._rotary)
        self._format, self._layout = format, layout
        self._stored_as, self._shape = format, layout._shape
        if self._schedule is not None:
            self._stored_as, self._shape = self._schedule.format, layout._shape._replace(most=self._schedule.slots)

    @property
    def format(self) -> Format:
        return self._format

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def policy(self) -> Policy | None:
        """None also where a policy has no work: in a ring, or with a capacity within its budget."""
        return None if self._schedule is None else self._schedule.policy

    @property
    def backend(self) -> str | None:
        """`"triton"` or `"reference"`: what runs this layer. None until it has a device."""
        return self._backend if self._held is None else ops.choose(self._backend, self._held.device)

    @property
    def nbytes(self) -> int:
        """All memory held: codes, scales, exact tokens, counters, what a policy records, and spare slots."""
        return sum(x.nbytes for x in self._tensors.values())

    @property
    def capacity(self) -> int:
        """Slots allocated for each row."""
        return 0 if self._held is None else self._tensors["key_codes"].shape[1 if self._layout.token_major else 2]

    @property
    def lengths(self) -> list[int]:
        """The real tokens that each row has seen, evicted or not. Reading it waits for the device."""
        return [] if self._held is None else (self._state.lengths[:, 0] + self._tensors.get("evicted", 0)).tolist()

    def extra_repr(self) -> str:
        return ", ".join(str(x) for x in (self._format, self._layout, self.policy) if x is not None)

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
        num_query_heads: int | None = None,
    ) -> None:
        """Allocate now, as a capture or an export needs. A growable layer gets room for `tokens`.

        A policy that keeps queries needs `num_query_heads` too.
        """
        if num_query_heads is not None:
            require_int("num_query_heads", num_query_heads, 1)
        value_dim = head_dim if value_dim is None else value_dim
        for name, size in zip(
            ("batch", "num_kv_heads", "head_dim", "value_dim", "tokens"),
            (batch, num_kv_heads, head_dim, value_dim, tokens),
            strict=True,
        ):
            require_int(name, size, 1)
        like = torch.empty(0, dtype=dtype, device=device)
        held = self._fit(batch, num_kv_heads, head_dim, value_dim, like)
        self._make_room(held, tokens)
        if num_query_heads is not None:
            self._make_room_for_queries(held, num_query_heads)

    def prepare(self, tokens: int = 1) -> bool:
        """Count the tokens that graph replays are about to write, and grow, evict or refuse.

        Returns True if the storage moved, in which case the graph must be captured again.
        """
        require_int("tokens", tokens, 0)
        return self._plan_prepare(tokens)()

    def reset(self) -> None:
        """Forget every token. A growable layer frees its memory; the others keep their addresses."""
        self._range[:] = 0, 0
        if self._schedule is not None:
            self._schedule.reset()
        if self._shape.grows:
            self._install(None, {})
        for name in self._tensors.keys() & buffers.COUNTING:
            self._tensors[name].zero_()

    def crop(self, tokens: int) -> None:
        """`crop(-n)` drops the newest n tokens of each row. It is refused if that needs tokens that are gone."""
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

    @property
    def _counts(self) -> list[int]:
        """`lengths`, less the evicted tokens."""
        return [] if self._held is None else self._state.lengths[:, 0].tolist()

    @property
    def _ledger(self) -> Ledger:
        assert self._held is not None
        return buffers.as_ledger(self._tensors, self._held.spec)

    @property
    def _ops(self) -> ModuleType:
        # Kernels cannot be exported.
        return reference if torch.compiler.is_exporting() else ops.load(self.backend)

    def _describe(self, held: Held, slots: int) -> buffers.Description:
        sizes = (held.spec, held.batch, slots, held.dtype)
        return buffers.describe(*sizes) | buffers.describe_ledger(self.policy, *sizes)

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
        spec = buffers.make_spec(self._stored_as, self._layout, heads, key_dim, value_dim)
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
        needed, shape = self._range[1] + tokens, self._shape
        full_at = None if shape.window or self._schedule else shape.most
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
        if held == self._held and (needed <= self.capacity or self.capacity == self._shape.most):
            return
        slots = min(self._layout._slots_for(needed), self._shape.most or NO_LIMIT)
        if needed > slots and not held.spec.window and not self._schedule:
            raise CacheError(f"The cache has a capacity of {slots} tokens, not {needed}.")
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            if held == self._held:
                self._install(held, buffers.widened(self._tensors, held.spec, slots))
            else:
                self._install(held, buffers.allocate(self._describe(held, slots), held.spec, held.device, self._rotary))
                self._range[:] = 0, 0

    def _make_room_for_queries(self, held: Held, query_heads: int) -> None:
        if self.policy is None or not self.policy.queries:
            return
        if (kept := self._tensors.get("queries")) is not None and kept.shape[1] == query_heads:
            return
        if kept is not None and self._range[1]:
            raise CacheError(f"The policy has kept queries of {kept.shape[1]} heads, but these have {query_heads}.")
        if ops.is_recording(held.device):
            raise CacheError("This policy keeps queries. Before a capture, pass num_query_heads to allocate().")
        description = buffers.describe_queries(self.policy, held.spec, held.batch, query_heads, held.dtype)
        with torch.inference_mode(False):
            self._install(held, self._tensors | buffers.allocate(description, held.spec, held.device, None))

    def _evict_if_due(self, tokens: int) -> None:
        """Evict if these steps would use up the spare slots."""
        if self._schedule is not None and self._schedule.is_due(tokens):
            self._evict(self._tensors, self._range[1], None)

    def _evict(self, source: dict[str, Tensor], longest: int, chunk: Chunk | None) -> None:
        """Bring every row of `source` within the budget, into the layer's own tensors."""
        held, schedule = self._held, self._schedule
        assert held is not None and schedule is not None
        if longest > schedule.policy.budget:
            with ops.running_on(held.device):
                eviction = Eviction(self._ops, held.spec, held.dtype, schedule.policy, self._rotary, schedule.scale)
                eviction.run(self._tensors, source, longest, chunk)
        added = 0 if chunk is None or chunk.counts is not None else longest - self._range[1]
        self._range[:] = min(self._range[0] + added, schedule.policy.budget), min(longest, schedule.policy.budget)
        schedule.steps = 0

    def _bounds(self) -> Bounds:
        assert self._held is not None
        capacity = self.capacity
        limit = NO_LIMIT if self._held.spec.window and capacity == self._shape.most else capacity
        shortest, longest = (0, NO_LIMIT) if ops.is_recording(self._held.device) else self._range
        return Bounds(shortest, longest, limit)

    def _wrote(self, tokens: int, counts: Tensor | None) -> None:
        assert self._held is not None
        if ops.is_recording(self._held.device):
            return
        self._range[1] += tokens
        if self._schedule is not None:
            self._schedule.steps = self._schedule.steps + tokens if self._schedule.is_step(tokens) else 0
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
        lengths = self._counts
        self._range[:] = min(lengths, default=0), max(lengths, default=0)
        return lengths

    def _plan_prepare(self, tokens: int) -> Callable[[], bool]:
        """Check a `prepare`, and return the function that makes it."""
        held, needed, epoch = self._require_held("prepare"), self._needed(tokens), self._epoch
        if self._schedule is not None:
            self._schedule.require_spare(self._range[1], tokens)

        def commit() -> bool:
            self._evict_if_due(tokens)
            self._make_room(held, needed)
            if self._schedule is not None:
                self._schedule.steps += tokens
            self._range[1] += tokens  # only the upper bound, since the replay may never come
            return self._epoch != epoch

        return commit

    def _plan_crop(self, counts: Sequence[int]) -> Callable[[], None]:
        """Check a crop of `counts[row]` tokens, and return the function that makes it."""
        if self._held is None or not any(counts):
            return lambda: None
        state, spec = self._state, self._held.spec
        marks = torch.cat([state.lengths, exact_floor(state, spec), oldest_held(state, spec)], 1).tolist()
        if self._schedule is not None:
            self._schedule.require_unbroken([mark[0] for mark in marks], self._ledger.evicted.tolist(), counts)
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
            if self._schedule is not None:
                self._schedule.steps = max(self._schedule.steps - min(counts), 0)
                if (ends := self._ledger.query_ends) is not None:
                    ends.masked_fill_(ends > state.lengths + self._ledger.evicted[:, None], 0)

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
