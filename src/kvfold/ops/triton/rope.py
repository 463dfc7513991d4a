"""Move keys to other positions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import FUSED, T, padded

TILE = tl.constexpr(32)


def apply_rope(x: Tensor, shifts: Tensor, frequencies: Tensor, interleaved: bool) -> Tensor:
    x, pairs, dim = x.contiguous(), len(frequencies), x.shape[3]
    out, count = torch.empty_like(x) if 2 * pairs == dim else x.clone(), x.numel() // dim
    if pairs:
        rope_kernel[(-(-count // TILE.value),)](
            x, shifts.int().contiguous(), frequencies, out, count, dim, pairs, interleaved, **FUSED
        )
    return out


@triton.jit(do_not_specialize=["count"])
def rope_kernel(
    x: T, shifts: T, frequencies: T, out: T, count: T, DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> None:
    tokens, pairs = (
        tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None],
        tl.arange(0, padded(PAIRS, 1))[None, :],
    )
    mask = (tokens < count) & (pairs < PAIRS)
    first = tokens * DIM + pairs * (2 if INTERLEAVED else 1)
    second = first + (1 if INTERLEAVED else PAIRS)
    angles = tl.load(shifts + tokens, tokens < count, 0).to(tl.float32) * tl.load(
        frequencies + pairs, pairs < PAIRS, 0.0
    )
    a, b = tl.load(x + first, mask, 0.0).to(tl.float32), tl.load(x + second, mask, 0.0).to(tl.float32)
    cos, sin = tl.cos(angles), tl.sin(angles)
    tl.store(out + first, a * cos - b * sin, mask)
    tl.store(out + second, b * cos + a * sin, mask)
