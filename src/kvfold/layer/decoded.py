"""Decoded keys and values, for callers that do their own attention or want to look."""

from types import ModuleType

import torch
from torch import Tensor

from ..ops.addresses import (
    chunk_positions,
    history_positions,
    if_held,
    is_viewable,
    oldest_held,
    position_in,
    slot_of,
    visible,
)
from ..ops.state import Bounds, Spec, State


def held_positions(state: State, spec: Spec) -> Tensor:
    """[batch, held] in time order, with -1 at the end of shorter rows."""
    gap = oldest_held(state, spec) - spec.pinned
    counts = (state.lengths - gap)[:, 0]
    index = chunk_positions(torch.zeros_like(gap), int(counts.max()), counts)
    return torch.where(index < spec.pinned, index, index + gap)


def slot_positions(state: State, spec: Spec) -> Tensor:
    """[batch, capacity], with -1 for empty slots."""
    slots = torch.arange(state.capacity, device=state.counters.device)
    return if_held(position_in(slots, state.lengths, spec.pinned, state.capacity), state, spec)


def with_history(
    backend: ModuleType, state: State, spec: Spec, k: Tensor, v: Tensor, valid: Tensor | None, bounds: Bounds,
    is_ring: bool, may_view: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Keys and values for a chunk that is about to be stored, its own as they came, and the additive mask."""
    batch, _, tokens, _ = k.shape
    new = chunk_positions(state.lengths, tokens, None)
    if valid is not None:
        new = torch.where(valid, state.lengths + valid.cumsum(1) - 1, -1)
    end, capacity = bounds.longest + tokens, state.capacity
    # A recording has loose bounds, so it always takes the last, general way.
    is_even = valid is None and bounds.shortest == bounds.longest

    if may_view and is_even and end <= capacity and is_viewable(spec) and not (k.requires_grad or v.requires_grad):
        # Views, which show the chunk once it is stored.
        keys, values = state.k.codes[:, :, :end], state.v.codes[:, :, :end]
        positions = torch.arange(end, device=k.device).expand(batch, end)
    elif is_even and is_ring and tokens <= capacity - spec.pinned - spec.window + 1:
        # The chunk overwrites nothing that it needs, so the ring keeps its slot order.
        slots = torch.arange(min(end, capacity), device=k.device)
        positions = position_in(slots, state.lengths + tokens, spec.pinned, capacity)
        keys, values = backend.unpack(state, spec, if_held(positions, state, spec), k.dtype)
        own = slot_of(new[0], spec.pinned, capacity)
        keys, values = keys.index_copy_(2, own, k), values.index_copy_(2, own, v)
    else:
        held = history_positions(state, spec, bounds)
        keys, values = backend.unpack(state, spec, held, k.dtype)
        if valid is not None:
            k, v = (torch.where(valid[:, None, :, None], x, 0) for x in (k, v))
        keys, values, positions = torch.cat([keys, k], 2), torch.cat([values, v], 2), torch.cat([held, new], 1)
    # Finite, so that a padding query, which sees nothing, gives no NaN.
    mask = torch.where(visible(new, positions, spec), k.new_zeros(()), torch.finfo(k.dtype).min)
    return keys, values, mask[:, None]
