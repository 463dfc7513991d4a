"""The verbs that change a layer's rows without writing tokens."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor

from .. import ops
from ..errors import CacheError
from ..layouts import Growable, Paged
from ..ops import reference
from ..ops.addresses import exact_floor, oldest_held
from ..ops.reference.refill import refill
from . import buffers, checks, decoded
from .pages import Pages
from .planning import Planning


class Editing(Planning):
    def reset(self) -> None:
        """Forget every token. A growable or paged layer gives back its memory; the others keep their addresses."""
        self.mark.depth = 0
        self._range[:] = 0, 0
        if self._schedule is not None:
            self._schedule.reset()
        if self._shape.grows:
            self._install(None, {})
            self._pages = None
        for name in self._tensors.keys() & buffers.COUNTING:
            self._tensors[name].zero_()

    def crop(self, tokens: int) -> None:
        """`crop(-n)` drops the newest n tokens of each row. It is refused if that needs tokens that are gone."""
        self._plan_crop(checks.crop_count(tokens, self.lengths))()

    def reorder(self, rows: Tensor | Sequence[int]) -> None:
        """Row i becomes a copy of old row `rows[i]`. Addresses stay if the number of rows does."""
        if self._held is not None:
            self._reorder(checks.row_indices(rows, self._held.batch))

    def join(self, other: Self) -> None:
        """Add copies of `other`'s rows after these. It must have the same settings; its pages are shared."""
        self._plan_join(other)()

    def fork(self) -> Self:
        """An independent copy. Pages are shared until one of the two writes to them."""
        return copy.deepcopy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        self._settle_pages()
        twin = memo[id(self)] = object.__new__(type(self))
        with torch.inference_mode(False):
            twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()`, `.half()` and the like. Scales and statistics must keep their dtypes."""
        if (held := self._held) is not None:
            like = fn(torch.empty(0, dtype=held.dtype, device=held.device))
            if (like.dtype, like.device) != (held.dtype, held.device):
                if self._pages is not None:
                    raise CacheError("A paged layer cannot leave its pool. kvfold.convert it to Growable() first.")
                checks.supported_dtype(like.dtype)
                ops.choose(self._backend, like.device)
                with torch.inference_mode(False):
                    moved = {
                        name: x.to(like.device, like.dtype if buffers.follows_dtype(name, held.spec) else None)
                        for name, x in self._tensors.items()
                    }
                self._install(held._replace(dtype=like.dtype, device=like.device), moved)
        return self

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
            self._settle_pages()
            if self._schedule is not None:
                self._schedule.steps = max(self._schedule.steps - min(counts), 0)
                if (ends := self._ledger.query_ends) is not None:
                    ends.masked_fill_(ends > state.lengths + self._ledger.evicted[:, None], 0)

        return commit

    def _reorder(self, rows: Tensor) -> None:
        assert self._held is not None
        if (pages := self._pages) is not None:
            self._settle_pages()
            order = rows.tolist()
            self._pages = Pages(pages.pool, (pages.rows[i] for i in order), (pages.lengths[i] for i in order))
        rows = rows.to(self._held.device)
        if len(rows) == self._held.batch:
            live = min(self._range[1], self.capacity)
            for x in buffers.first_slots(self._tensors, self._held.spec, live).values():
                x.copy_(x.index_select(0, rows))
        else:
            with torch.inference_mode(False):
                picked = {name: x.index_select(0, rows) for name, x in self._tensors.items()}
            self._install(self._held._replace(batch=len(rows)), picked)

    def _plan_join(self, other: Self) -> Callable[[], None]:
        """Check a `join`, and return the function that makes it."""
        if type(other) is not type(self):
            raise CacheError(f"join takes another {type(self).__name__}, not {type(other).__name__}.")
        for name in ("format", "layout", "policy", "rotary"):
            if (ours := getattr(self, name)) != (theirs := getattr(other, name)):
                raise CacheError(f"Rows can join only with the same {name.lstrip('_')}: {theirs} is not {ours}.")
        parts = [(x, x._held) for x in (self, other) if x._held is not None and any(x.lengths)]
        if not parts:
            return lambda: None
        first, last = parts[0][1], parts[-1][1]
        if first._replace(batch=0) != last._replace(batch=0):
            raise CacheError(checks.mismatch(first._replace(batch=0), last._replace(batch=0)))
        heads = {x._tensors["queries"].shape[1] for x, _ in parts if "queries" in x._tensors}
        if len(heads) > 1:
            raise CacheError(f"Rows can join only with the same number of query heads, not {sorted(heads)}.")

        def commit() -> None:
            slots, schedules = max(x.capacity for x, _ in parts), [x._schedule for x, _ in parts if x._schedule]
            for x, held in parts:
                x._settle_pages()
                for count in heads:
                    x._make_room_for_queries(held, count)
            with torch.inference_mode(False):
                wide = [buffers.widened(x._tensors, held.spec, slots) for x, held in parts]
                tensors = {name: torch.cat([part[name] for part in wide]) for name in wide[0]}
            if isinstance(self._layout, Paged):
                rows = [row for x, _ in parts if x._pages is not None for row in x._pages.rows]
                self._pages = Pages(self._layout.pool, rows, [])
            if self._schedule is not None:
                self._schedule.steps, self._schedule.scale = max(x.steps for x in schedules), schedules[0].scale
            self._install(first._replace(batch=len(tensors["counters"])), tensors)
            self._recount()

        return commit

    def _require_convertible(self) -> None:
        """A layer that `convert` must not change refuses here, before any other has changed."""

    def _copy_tokens_to(self, new: Self) -> None:
        """Fill an allocated, empty layer of another format or layout."""
        held, state, new_spec = self._require_held("convert"), self._state, new._require_held("convert").spec
        spec, oldest = held.spec, oldest_held(state, held.spec)
        # Positions from `spec.pinned` up to `oldest` are gone.
        has_gap = oldest > spec.pinned
        needed = (
            (state.lengths - new_spec.window).clamp(min=new_spec.pinned)
            if new_spec.window
            else torch.zeros_like(oldest)
        )
        if (has_gap & ((oldest > needed) | (new_spec.pinned > spec.pinned))).any():
            raise CacheError(
                f"Cannot convert to {new.layout}: it needs tokens from position {spec.pinned} to "
                f"{int(oldest.max()) - 1} that are gone. Choose a window and sinks that the held tokens cover."
            )
        start = torch.maximum(oldest * has_gap, state.lengths - (new.capacity - new_spec.pinned))
        positions = decoded.held_positions(state, spec)
        positions = torch.where((positions < new_spec.pinned) | (positions >= start), positions, -1)
        if positions.shape[1]:
            k, v = reference.unpack(state, spec, positions, held.dtype)
            refill(new._state, new_spec, state, spec, k, v, positions, start)

    def _become(self, other: Self) -> None:
        """Take the settings and the very tensors of a layer that is then thrown away."""
        self._configure(other._format, other._layout, other.policy, other._schedule)
        self._pages = other._pages
        self._install(other._held, other._tensors)
        self._recount()

    def _leave_pool(self) -> Self:
        """Become a growable layer with the same contents."""
        layout = Growable(token_major=self._layout.token_major)
        self._configure(self._format, layout, self.policy, self._schedule)
        if (held := self._held) is not None:
            slots = self._slots_for(max(self._recount()))
            with torch.inference_mode(False):
                self._install(held._replace(spec=held.spec._replace(page=0)), self._copied(slots))
        self._pages = None
        return self

    def _enter_pool(self, layout: Paged) -> None:
        """The way back. A refusal leaves the layer unusable, so it is for one that is being made."""
        held, tensors, lengths = self._held, dict(self._tensors), self._counts
        self._configure(self._format, layout, self.policy, self._schedule)
        self._install(None, {})
        if held is not None:
            held = held._replace(spec=held.spec._replace(page=layout.pool.page_size))
            self._make_room(held, max(lengths))
            pages, spans = cast(Pages, self._pages), {row: (0, length) for row, length in enumerate(lengths)}
            layout.pool._require(pages.wanted(spans))
            pages.claim(self._tensors["table"], held.spec, spans)
            pages.scatter(tensors, held.spec, max(lengths))
            own = {name: x for name, x in tensors.items() if name not in buffers.POOLED}
            with torch.inference_mode(False):
                self._install(held, self._tensors | buffers.widened(own, held.spec, self.capacity))
            self._recount()


# Makes a change that has been checked. Call it within `changing(layer.mark)`.
Commit = Callable[[], None]


def plan_crop(layer: Editing, counts: Sequence[int]) -> Commit:
    layer.mark.require_clear()
    return layer._plan_crop(counts)


def plan_reorder(layer: Editing, rows: Tensor) -> Commit:
    layer.mark.require_clear()
    return lambda: None if layer._held is None else layer._reorder(rows)


def plan_join(layer: Editing, other: Editing) -> Commit:
    layer.mark.require_clear()
    return layer._plan_join(other)


def plan_prepare(layer: Editing, tokens: int) -> Callable[[], bool]:
    """Its commit marks for itself, since a policy's score may fail in it and must leave the layer usable."""
    layer.mark.require_clear()
    return layer._plan_prepare(tokens)
