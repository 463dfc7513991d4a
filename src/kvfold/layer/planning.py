"""The host's part of a write: it counts tokens, and grows, evicts or refuses."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from .. import ops
from ..errors import CacheError, require_int
from ..ops.state import NO_LIMIT, Bounds, Chunk
from . import buffers
from .evicting import Eviction
from .pooling import Pooling, require_pages
from .storage import Held


class Planning(Pooling):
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

    def _plan_prepare(self, tokens: int) -> Callable[[], bool]:
        """Check a `prepare`, and return the function that makes it."""
        held, epoch, needed = self._require_held("prepare"), self._epoch, self.needed(tokens)
        if self._schedule is not None:
            self._schedule.require_spare(self._range[1], tokens)

        def commit() -> bool:
            self._plan_write(held, needed, tokens, None, is_step=True)
            self._range[1] += tokens  # only the upper bound, since the replay may never come
            if self._pages is not None:
                self._pages.advance()
            if self._schedule is not None:
                self._schedule.steps += tokens
            return self._epoch != epoch

        return commit

    def _plan_write(self, held: Held, needed: int, tokens: int, counts: Tensor | None, is_step: bool) -> None:
        """All that a write needs from the host, once `needed` has let it pass. Refusals come first."""
        added = require_pages([self], held.batch, tokens, counts, is_step) if self._shape.page else []
        self._make_room(held, needed)
        if added:
            self._claim_pages(held, tokens, added, is_step)
        if is_step:
            self._evict_if_due(tokens)

    def needed(self, tokens: int, counts: Tensor | None = None, may_wait: bool = False) -> int:
        """The longest row after a write, or a bound on it. Refuses a write that cannot fit."""
        needed, shape = self._range[1] + tokens, self._shape
        if self._schedule is not None:  # an eviction goes by the bound, and it is never full
            return needed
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
        if held == self._held and (needed <= self.capacity or self.capacity == self._shape.most):
            return
        slots = self._slots_for(needed)
        if needed > slots and not held.spec.window and not self._schedule:
            raise CacheError(f"The cache has a capacity of {slots} tokens, not {needed}.")
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            if held == self._held:
                self._install(held, buffers.widened(self._tensors, held.spec, slots))
            else:
                tensors = buffers.allocate(self._describe(held, slots), held.spec, held.device, self.rotary)
                if held.spec.page:
                    self._bind_pool(held)
                self._install(held, tensors)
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
            self._evict(None, self._range[1], None)

    def _evict(self, draft: dict[str, Tensor] | None, longest: int, chunk: Chunk | None) -> None:
        """Bring every row within the budget. A `draft` is a copy of the layer that has taken `chunk`."""
        held, schedule, pages = self._held, self._schedule, self._pages
        assert held is not None and schedule is not None
        budget = schedule.policy.budget
        if longest > budget:
            with ops.running_on(held.device):
                eviction = Eviction(self._ops, held.spec, held.dtype, schedule.policy, self.rotary, schedule.scale)
                source = draft or (self._tensors if pages is None else self._copied(longest))
                eviction.run(self._tensors if pages is None else source, source, longest, chunk)
            if pages is not None:
                self._copy_back(held, source, budget)
        if pages is not None:
            if chunk is not None:
                pages.advance()
            pages.lengths = [min(length, budget) for length in pages.lengths]
        added = 0 if chunk is None or chunk.counts is not None else longest - self._range[1]
        self._range[:] = min(self._range[0] + added, budget), min(longest, budget)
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
        if self._pages is not None:
            self._pages.advance()
        if self._schedule is not None:
            self._schedule.steps = self._schedule.steps + tokens if self._schedule.is_step(tokens) else 0
        if counts is None:
            self._range[0] += tokens
        elif counts.is_cpu:
            self._recount()
