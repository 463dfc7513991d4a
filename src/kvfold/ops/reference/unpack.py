"""Read tokens back."""

import torch
from torch import Tensor

from ..addresses import exact_floor, slot_of
from ..state import Spec, State
from . import codecs, frame


def unpack(state: State, spec: Spec, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Keys and values [batch, heads, tokens, dim] at [batch, tokens] held positions; zeros at -1."""
    return unpack_side(state, spec, positions, dtype, True), unpack_side(state, spec, positions, dtype, False)


def unpack_side(state: State, spec: Spec, positions: Tensor, dtype: torch.dtype, is_key: bool) -> Tensor:
    side, coding = (state.k, spec.k) if is_key else (state.v, spec.v)
    rows = torch.arange(positions.shape[0], device=positions.device)[:, None]

    def take(x: Tensor, pinned: int) -> Tensor:
        slots = slot_of(positions, pinned, x.shape[2]).clamp(0, x.shape[2] - 1)
        return x.transpose(1, 2)[rows, slots].transpose(1, 2)

    x = take(side.codes, spec.pinned)
    if side.scales is not None:
        zeros = None if side.zeros is None else take(side.zeros, spec.pinned)
        x = codecs.decode((x, take(side.scales, spec.pinned), zeros), coding)
        x = frame.leave(x, state.frame, coding, is_key).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    if side.exact is not None:
        is_packed = (positions >= spec.sinks) & (positions < exact_floor(state, spec))
        x = torch.where(is_packed[:, None, :, None], x, take(side.exact, spec.sinks))
    return torch.where((positions >= 0)[:, None, :, None], x.to(dtype), 0)
