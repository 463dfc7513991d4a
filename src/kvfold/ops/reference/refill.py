"""Fill an empty state from another, at the same positions."""

import torch
from torch import Tensor

from ..addresses import exact_floor, slot_of, take
from ..state import FLOOR, GAIN, LENGTH, MEAN, OLDEST, QUERY_POWER, Spec, State
from . import frame
from .scatter import scatter
from .store import blocks, slots_for, write


def refill(
    state: State, spec: Spec, old: State, old_spec: Spec, k: Tensor, v: Tensor, positions: Tensor, start: Tensor
) -> None:
    """`k` and `v` are the old state's tokens at `positions`. After the pinned ones, none precedes `start`."""
    # A row that is still wholly exact has no frame yet, and its codes mean nothing.
    is_settled = (exact_floor(old, old_spec) > old_spec.sinks) | (not old_spec.calibrated)
    if state.frame is not None:
        stats = state.frame[..., : spec.k.dim]
        if old.frame is not None:
            stats[:, :, QUERY_POWER] = old.frame[:, :, QUERY_POWER, : spec.k.dim]
        stats[:, :, MEAN], stats[:, :, GAIN] = frame.measure(blocks(k, positions >= spec.sinks), stats)
        if old.frame is not None:
            state.frame.copy_(torch.where(is_settled[:, :, None, None], old.frame, state.frame))
    write(state, spec, k, v, positions, old.lengths)

    if (spec.k, spec.v) == (old_spec.k, old_spec.v):  # a token is rounded once: its bytes only move
        sources = slot_of(positions, old_spec.pinned, old.capacity).clamp(min=0)
        is_moved = is_settled & (positions >= old_spec.sinks)
        slots = slots_for(torch.where(is_moved, positions, -1), old.lengths, spec.pinned, state.capacity)
        for target, source in zip((*state.k[:3], *state.v[:3]), (*old.k[:3], *old.v[:3]), strict=True):
            if target is not None and source is not None:
                scatter([target], [take(source, sources)], slots, spec.token_major)
    state.counters[:, :, LENGTH] = old.lengths
    state.counters[:, :, FLOOR] = state.counters[:, :, OLDEST] = torch.where(start > spec.pinned, start, 0)
