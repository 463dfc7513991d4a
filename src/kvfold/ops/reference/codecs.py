"""Vector <-> bytes. A vector reads back as code * scale + offset."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..state import AFFINE, FP8, INSETS, UNIFORM, Coding

TINY = 2.0**-126
FP8_MAX = 448.0

Packed = tuple[Tensor, Tensor | None, Tensor | None]  # codes, scales, zero points


def encode(x: Tensor, coding: Coding) -> Packed:
    """Pack fp32 vectors. One that holds a NaN or an infinity gets a NaN scale."""
    poison = (x - x).sum(-1, keepdim=True)
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    if coding.kind == UNIFORM and coding.bits < 8:
        low, high = _narrow(x, low, high, 2**coding.bits - 1)
    x = pad(x, (0, coding.words * 16 // coding.bits - coding.dim))
    if coding.kind == FP8:
        scale = divide(torch.maximum(high, -low), FP8_MAX).clamp(min=TINY)
        codes = (x / scale).clamp(-FP8_MAX, FP8_MAX).nan_to_num().to(torch.float8_e4m3fn)
        return codes.view(torch.uint8), scale + poison, None
    if coding.kind == AFFINE:
        low, high = low.clamp(max=0), high.clamp(min=0)
        scale = divide(high - low, 255).clamp(min=2.0**-23)
        zero = torch.where(low / scale + high / scale > 1, -128 - low / scale, 127 - high / scale)
        zero = zero.clamp(-128, 127).round()
        codes = (x * (1 / scale) + zero).round().clamp(-128, 127)
        return codes.to(torch.int8), scale + poison, zero.to(torch.int8)
    top = 2**coding.bits - 1
    # The grid is rounded to bf16 before the codes are chosen. A fine one is rounded outward, or it would clip
    # by whole steps; a fitted one to the nearest, or every vector would be off in the same direction.
    is_fine = coding.bits == 8
    low = _to_bf16_grid(low, (low < 0) * 0xFFFF if is_fine else 0x8000)
    scale = _to_bf16_grid(divide(high - low, top).clamp(min=TINY), 0xFFFF if is_fine else 0x8000)
    codes = ((x - low) / scale).round().clamp(0, top).to(torch.uint8)
    planes = codes.unflatten(-1, (-1, 8 // coding.bits)).unbind(-1)
    packed = planes[0]
    for index, plane in enumerate(planes[1:], 1):
        packed = packed | (plane << index * coding.bits)
    return packed, torch.cat([scale + poison, low], -1).bfloat16(), None


def _narrow(x: Tensor, low: Tensor, high: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Better ends for a coarse grid than the extremes: the best of four insets, refitted to the codes."""
    step = divide(high - low, top).clamp(min=TINY)
    y = ((x - low) / step)[..., None, :]
    index = torch.arange(4, device=x.device)[:, None]
    below, above = (INSETS[0] + (INSETS[1] - INSETS[0]) * bit.float() for bit in (index // 2, index % 2))
    size = 1 - (below + above) / top
    codes = ((y - below) / size).round().clamp(0, top)
    best = (codes * size + below - y).square().sum(-1, keepdim=True).argmin(-2, keepdim=True)
    codes, y = codes.take_along_dim(best, -2)[..., 0, :], y[..., 0, :]
    centre = codes.mean(-1, keepdim=True)
    middle = y.mean(-1, keepdim=True)
    # Least squares would shrink every vector, and attention averages noise away but not a bias.
    slope = (y - middle).square().sum(-1, keepdim=True) / ((codes - centre) * (y - middle)).sum(-1, keepdim=True).clamp(
        min=1e-6
    )
    low = low + step * (middle - slope * centre)
    return low, low + step * slope * top


class Vectors(NamedTuple):
    """fp32 vectors, as codes * scale + offset. Attention applies the last two to its sums instead."""

    codes: Tensor
    scale: Tensor | None = None
    offset: Tensor | None = None


def factor(packed: Packed, coding: Coding) -> Vectors:
    codes, scales, zeros = packed
    if scales is None:
        return Vectors(codes.float())
    if zeros is not None:
        return Vectors(codes[..., : coding.dim].float() - zeros.float(), scales)
    if coding.kind == FP8:
        return Vectors(fp8_values(codes[..., : coding.dim]), scales * 256)
    # Give each code a byte of its own, by spreading the bits of a wider integer.
    if coding.bits == 4:
        wide = codes.to(torch.int16)
        codes = ((wide | wide << 4) & 0x0F0F).view(torch.uint8)
    elif coding.bits == 2:
        wide = codes.to(torch.int32)
        wide = wide | wide << 12
        codes = ((wide | wide << 6) & 0x03030303).view(torch.uint8)
    return Vectors(codes[..., : coding.dim].float(), *scales.float().split(1, -1))


def decode(packed: Packed, coding: Coding) -> Tensor:
    x, scale, offset = factor(packed, coding)
    x = x if scale is None else x * scale
    return x if offset is None else x + offset


def fp8_values(codes: Tensor) -> Tensor:
    """e4m3 / 256, by moving its bits into an fp16: this needs no fp8 support from the device."""
    bits = codes.view(torch.int8).to(torch.int16) << 7
    return (bits & ~0x4000).view(torch.float16).float()


def divide(x: Tensor, number: float) -> Tensor:
    """On a GPU, x / number multiplies by the reciprocal, and the bytes would depend on the device."""
    return x / torch.full_like(x, number)


def _to_bf16_grid(x: Tensor, carry: Tensor | int) -> Tensor:
    return ((x.view(torch.int32) + carry).int() & ~0xFFFF).view(torch.float32)
