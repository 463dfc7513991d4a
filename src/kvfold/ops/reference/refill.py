"""Fill an empty, contiguous state from another, at the same positions."""

import torch
from torch import Tensor

from ..addresses import exact_floor, slot_of
from ..state import FLOOR, GAIN, LENGTH, MEAN, OLDEST, QUERY_POWER, Spec, State
from . import frame
from .scatter import scatter
from .store import blocks, keep_exact, pack, slots_for
from .unpack import packed_at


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
    keep_exact(state, spec, k, v, positions, old.lengths)

    # A token is rounded once, so with the same codings its bytes only move. Sinks and unsettled rows have none to
    # move, and lie in the first columns.
    is_same = (spec.k, spec.v) == (old_spec.k, old_spec.v)
    fresh = slice(max(old_spec.sinks + old_spec.recent, 1) if is_same else None)
    sides = [(state.k, spec.k, k[:, :, fresh]), (state.v, spec.v, v[:, :, fresh])]
    pack(state, spec, sides, positions[:, fresh], old.lengths)
    if is_same:
        sources = slot_of(positions, old_spec.pinned, old.capacity).clamp(min=0)
        is_moved = is_settled & (positions >= old_spec.sinks)
        slots = slots_for(torch.where(is_moved, positions, -1), old.lengths, spec.pinned, state.capacity)
        for side, old_side in ((state.k, old.k), (state.v, old.v)):
            moved = [x for x in packed_at(old, old_spec, old_side, sources) if x is not None]
            scatter([x for x in side[:3] if x is not None], moved, slots, spec.token_major)
    state.counters[:, :, LENGTH] = old.lengths
    state.counters[:, :, FLOOR] = state.counters[:, :, OLDEST] = torch.where(start > spec.pinned, start, 0)
