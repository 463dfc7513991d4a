"""Read tokens back."""

import torch
from torch import Tensor

from ..addresses import exact_floor, in_pool, slot_of, take
from ..state import Side, Spec, State
from . import codecs, frame


def unpack(state: State, spec: Spec, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Keys and values [batch, heads, tokens, dim] at [batch, tokens] held positions; zeros at -1."""
    return unpack_side(state, spec, positions, dtype, True), unpack_side(state, spec, positions, dtype, False)


def unpack_side(state: State, spec: Spec, positions: Tensor, dtype: torch.dtype, is_key: bool) -> Tensor:
    side, coding = (state.k, spec.k) if is_key else (state.v, spec.v)
    slots = slot_of(positions, spec.pinned, state.capacity).clamp(0, state.capacity - 1)
    x, scales, zeros = packed_at(state, spec, side, slots)
    if scales is not None:
        x = codecs.decode((x, scales, zeros), coding)
        x = frame.leave(x, state.frame, coding, is_key).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    if side.exact is not None:
        is_packed = (positions >= spec.sinks) & (positions < exact_floor(state, spec))
        slots = slot_of(positions, spec.sinks, side.exact.shape[2]).clamp(0, side.exact.shape[2] - 1)
        x = torch.where(is_packed[:, None, :, None], x, take(side.exact, slots))
    return torch.where((positions >= 0)[:, None, :, None], x.to(dtype), 0)


def packed_at(state: State, spec: Spec, side: Side, slots: Tensor) -> codecs.Packed:
    slots = slots if state.paging is None else in_pool(slots, state, spec)
    scales, zeros = (None if x is None else take(x, slots) for x in (side.scales, side.zeros))
    return take(side.codes, slots), scales, zeros
