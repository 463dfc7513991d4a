"""Position <-> slot, for `pinned` fixed slots followed by a ring.

Every layout is this shape: one that never fills its ring keeps position j in slot j. So is the exact buffer.
"""

import torch
from torch import Tensor

from .state import EXACT, FLOOR, OLDEST, Bounds, Chunk, Spec, State


def slot_of(positions: Tensor, pinned: int, slots: int) -> Tensor:
    if slots == pinned:
        return positions
    return torch.where(positions < pinned, positions, pinned + (positions - pinned) % (slots - pinned))


def position_in(slot: Tensor, lengths: Tensor, pinned: int, slots: int) -> Tensor:
    """The newest position below `lengths` that lives in each slot, or -1."""
    age = (lengths - 1 - slot) % max(slots - pinned, 1)
    return torch.where(slot < lengths, torch.where(slot < pinned, slot, lengths - 1 - age), -1)


def exact_floor(state: State, spec: Spec) -> Tensor:
    """[batch, 1]. Positions from `spec.sinks` up to this one are read from their codes."""
    return torch.maximum(state.counters[:, :1, FLOOR], state.lengths - spec.recent).clamp(min=spec.sinks)


def exact_positions(state: State, spec: Spec) -> Tensor:
    """[batch, sinks + recent]: what each slot of the exact buffer holds, or -1."""
    slots = spec.sinks + spec.recent
    held = position_in(torch.arange(slots, device=state.counters.device), state.lengths, spec.sinks, slots)
    return torch.where((held < spec.sinks) | (held >= exact_floor(state, spec)), held, -1)


def oldest_held(state: State, spec: Spec) -> Tensor:
    """[batch, 1]. Positions from `spec.pinned` up to this one have been overwritten."""
    overwritten = state.lengths - (state.capacity - spec.pinned)
    return torch.maximum(state.counters[:, :1, OLDEST], overwritten).clamp(min=spec.pinned)


def if_held(positions: Tensor, state: State, spec: Spec) -> Tensor:
    """The positions, with -1 for those that are overwritten or still to come."""
    is_held = (positions < state.lengths) & ((positions < spec.pinned) | (positions >= oldest_held(state, spec)))
    return torch.where(is_held, positions, -1)


def visible(queries: Tensor, keys: Tensor, spec: Spec) -> Tensor:
    """[batch, queries, keys] from the positions of both, where -1 stands for no token."""
    queries, keys = queries[:, :, None], keys[:, None, :]
    seen = (keys >= 0) & (keys <= queries)
    return seen & ((queries - keys < spec.window) | (keys < spec.pinned)) if spec.window else seen


def chunk_positions(first: Tensor, tokens: int, counts: Tensor | None) -> Tensor:
    """[batch, tokens] positions of a chunk that starts at `first`, with -1 for its padding."""
    offsets = torch.arange(tokens, device=first.device)
    positions = first + offsets
    return positions if counts is None else torch.where(offsets < counts[:, None], positions, -1)


def first_query(state: State, tokens: int, counts: Tensor | None, stored: bool) -> Tensor:
    """[batch, 1]. Queries follow the history, unless their own tokens are `stored` already."""
    if not stored:
        return state.lengths
    return state.lengths - (tokens if counts is None else counts[:, None].int())


def history_ranges(
    state: State, spec: Spec, bounds: Bounds, first: Tensor, reach: int
) -> list[tuple[Tensor, Tensor, int]]:
    """The held positions that queries from `first` on can see: each row's start and end, and the most tokens.

    `reach` is how many of the queries' own tokens are held.
    """
    zero, held = torch.zeros_like(first), min(bounds.longest, state.capacity)
    if not spec.window:
        return [(zero, state.lengths, held)]
    sinks = (zero, state.lengths.clamp(max=spec.pinned), min(held, spec.pinned))
    start = (first - spec.window + 1).clamp(min=spec.pinned)
    return [sinks, (start, state.lengths, max(min(held - spec.pinned, spec.window - 1 + reach), 0))]


def history_positions(state: State, spec: Spec, bounds: Bounds) -> Tensor:
    """[batch, tokens]: in time order, what the next query can see; -1 where a row has fewer."""
    ranges = history_ranges(state, spec, bounds, state.lengths, 0)
    return torch.cat([chunk_positions(start, most, (end - start)[:, 0]) for start, end, most in ranges], 1)


def is_viewable(spec: Spec) -> bool:
    """Whether a row's slots are its keys and values, as they came and side by side."""
    return spec.k.kind == EXACT and not spec.page


def taken(state: State, chunk: Chunk, tokens: int, bounds: Bounds) -> Tensor:
    """[batch, 1]: the tokens that each row takes, which is none if they would take it past its limit."""
    counts = torch.full_like(state.lengths, tokens) if chunk.counts is None else chunk.counts[:, None].int()
    limit = bounds.limit if state.paging is None else state.paging.table[:, :1].clamp(max=bounds.limit)
    return torch.where(counts <= limit - state.lengths, counts, 0)


def in_pool(slots: Tensor, state: State, spec: Spec) -> Tensor:
    """Where a paged state has each row's [batch, tokens] slots. -1 stays."""
    assert state.paging is not None
    pages = state.paging.table.gather(1, 1 + slots.clamp(0, state.capacity - 1).long() // spec.page)
    return torch.where(slots < 0, -1, pages * spec.page + slots % spec.page)


def take(x: Tensor, slots: Tensor) -> Tensor:
    """[batch, heads, tokens, width] of `x` at [batch, tokens] slots. A pool's one row serves the whole batch."""
    rows = torch.arange(x.shape[0], device=x.device)[:, None]
    return x.transpose(1, 2)[rows, slots].transpose(1, 2)
