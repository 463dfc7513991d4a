"""Pack tokens into slots, and read them back. A program takes several whole tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...ops.triton.common import FUSED, T, padded
from .. import record as names
from ..record import Fields, Record
from . import plans
from .numbers import rounded, to_fp8
from .pool import decode, describe, load_latent, load_rope, starts, within

LEAST_SCALE, LEAST_POWER = tl.constexpr(names.LEAST_SCALE), tl.constexpr(names.LEAST_POWER)


def store(pool: Fields, record: Record, latent: Tensor, rope: Tensor, slots: Tensor | None, power_of_two: bool) -> None:
    latent, rope = (x if x.stride(1) == 1 else x.contiguous() for x in (latent, rope))
    target, shape = describe(pool, record)
    tokens, (block, warps) = len(latent), plans.plan_copy()
    store_kernel[(-(-tokens // block),)](
        target, latent, latent.stride(0), rope, rope.stride(0), None if slots is None else slots.contiguous(),
        tokens, pool.slots, shape, power_of_two, block, num_warps=warps, **FUSED,
    )  # fmt: skip


def dequantize(pool: Fields, record: Record, slots: Tensor | None) -> Tensor:
    source, shape = describe(pool, record)
    tokens, (block, warps) = pool.slots if slots is None else len(slots), plans.plan_copy()
    out = torch.empty(tokens, record.width, dtype=pool.rope.dtype, device=pool.rope.device)
    dequantize_kernel[(-(-tokens // block),)](
        source,
        out,
        None if slots is None else slots.contiguous(),
        tokens,
        pool.slots,
        shape,
        block,
        num_warps=warps,
        **FUSED,
    )
    return out


@triton.jit
def _slots_of(listed: T, tokens: T, size: T, BLOCK: tl.constexpr) -> T:
    """This program's tokens and their slots, as [BLOCK, 1], and whether each slot exists."""
    index = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    slots = index if listed is None else tl.load(listed + index, index < tokens, -1)
    return index.to(tl.int64), slots, (slots >= 0) & (slots < size) & (index < tokens)


@triton.jit(do_not_specialize=["tokens", "size"])
def store_kernel(
    pool: T, latent: T, latent_stride: T, rope: T, rope_stride: T, listed: T, tokens: T, size: T,
    SHAPE: tl.constexpr, POWER_OF_TWO: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index, slots, live = _slots_of(listed, tokens, size, BLOCK)
    count: tl.constexpr = padded(SHAPE.tiles, 8 if SHAPE.planar else 1)
    tiles, channels = tl.arange(0, count)[None, :, None], tl.arange(0, padded(SHAPE.tile))[None, None, :]
    columns, rotary = tiles * SHAPE.tile + channels, tl.arange(0, padded(SHAPE.rope))[None, :]
    is_tile = live[:, :, None] & (tiles < SHAPE.tiles)
    mask, is_rope = within(is_tile, tiles, channels, SHAPE), live & (rotary < SHAPE.rope)
    x = tl.load(latent + index[:, :, None] * latent_stride + columns, mask, 0.0)
    turned = tl.load(rope + index * rope_stride + rotary, is_rope)

    if pool.scales is None:
        codes = rounded(x, pool.codes.data.dtype.element_ty)
    else:
        x = rounded(x, tl.float32)
        bits = _scale_bits(x, POWER_OF_TWO)
        codes = to_fp8(tl.div_rn(x, bits.to(tl.float32, bitcast=True)))
        scales = starts(pool.scales, slots[:, :, None], SHAPE) + tiles
        if SHAPE.planar:
            tl.store(scales, tl.where(tiles < SHAPE.tiles, bits >> 23, 0).to(tl.uint8), live[:, :, None])
        else:
            tl.store(scales, bits.to(tl.float32, bitcast=True), is_tile)
    tl.store(starts(pool.codes, slots[:, :, None], SHAPE) + columns, codes, mask)
    tl.store(starts(pool.rope, slots, SHAPE) + rotary, rounded(turned, pool.rope.data.dtype.element_ty), is_rope)


@triton.jit
def _scale_bits(x: T, POWER_OF_TWO: tl.constexpr) -> T:
    """Sizes are compared as integers, where a NaN is the largest of all; a float maximum would skip it."""
    peak = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2, keep_dims=True)
    scale = tl.div_rn(peak.to(tl.float32, bitcast=True), 448.0)
    bits = tl.maximum(scale, LEAST_POWER if POWER_OF_TWO else LEAST_SCALE).to(tl.int32, bitcast=True)
    if POWER_OF_TWO:
        bits = (bits + 0x7FFFFF) & 0x7F800000
    return tl.where(peak < 0x7F800000, bits, 0x7FC00000)


@triton.jit(do_not_specialize=["tokens", "size"])
def dequantize_kernel(pool: T, out: T, listed: T, tokens: T, size: T, SHAPE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    index, slots, live = _slots_of(listed, tokens, size, BLOCK)
    tiles = tl.arange(0, padded(SHAPE.tiles, 1))[None, :, None]
    channels, rotary = tl.arange(0, padded(SHAPE.tile))[None, None, :], tl.arange(0, padded(SHAPE.rope))[None, :]
    latent = load_latent(pool, slots[:, :, None], live[:, :, None], tiles, channels, SHAPE)
    rope = load_rope(pool, slots, live, rotary, SHAPE)
    out += index * (SHAPE.latent + SHAPE.rope)
    mask = within((index < tokens)[:, :, None] & (tiles < SHAPE.tiles), tiles, channels, SHAPE)
    tl.store(out[:, :, None] + (tiles * SHAPE.tile + channels), decode(latent), mask)
    tl.store(out + SHAPE.latent + rotary, rope, (index < tokens) & (rotary < SHAPE.rope))
