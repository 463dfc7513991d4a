"""A cache's fields inside a kernel: their addresses, and loading them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...ops.triton.common import INTERPRETED, T, padded
from ..record import Fields, Record
from .numbers import from_fp8, rounded


class Field(NamedTuple):
    """Strides are in bytes: Triton widens loads only if they are multiples of 16, and 656 / 2 is not."""

    data: Tensor
    page: int
    token: tl.constexpr


class Pool(NamedTuple):
    codes: Field
    rope: Field
    scales: Field | None  # last, since Triton loses track of constants that follow a None


class Shape(NamedTuple):
    """What a kernel is compiled for."""

    latent: int
    rope: int
    tile: int
    tiles: int
    planar: bool
    page_size: int  # 0 if slots are evenly spaced, so that a growing cache keeps its kernels


def describe(fields: Fields, record: Record) -> tuple[Pool, Shape]:
    pages, page_size, _ = fields.codes.shape
    is_even = pages == 1 or all(x is None or x.stride(0) == page_size * x.stride(1) for x in fields)
    pool = Pool(field(fields.codes), field(fields.rope), None if fields.scales is None else field(fields.scales))
    tile = min(record.tile, record.latent)
    return pool, Shape(record.latent, record.rope, tile, record.tiles, record.planar, 0 if is_even else page_size)


def field(x: Tensor) -> Field:
    return Field(x, x.stride(0) * x.element_size(), tl.constexpr(x.stride(1) * x.element_size()))


@triton.jit
def starts(field: T, slots: T, SHAPE: tl.constexpr) -> T:
    """Pointers to the field's first element in each slot."""
    if SHAPE.page_size == 0:
        offsets = slots.to(tl.int64) * field.token
    else:
        pages, rows = slots // SHAPE.page_size, slots % SHAPE.page_size
        offsets = pages.to(tl.int64) * field.page + rows.to(tl.int64) * field.token
    return (field.data.to(tl.pointer_type(tl.uint8)) + offsets).to(field.data.dtype)


@triton.jit
def load_latent(pool: T, slots: T, live: T, tiles: T, channels: T, SHAPE: tl.constexpr) -> T:
    """Channels of tiles of slots, which all broadcast against each other: (codes, scales), or (exact numbers,)."""
    mask = live & (tiles < SHAPE.tiles)
    pointers = starts(pool.codes, slots, SHAPE) + (tiles * SHAPE.tile + channels)
    codes = tl.load(pointers, within(mask, tiles, channels, SHAPE), 0.0)
    if pool.scales is None:
        return (codes,)
    else:
        return codes, tl.load(starts(pool.scales, slots, SHAPE) + tiles, mask, 0.0)


@triton.jit
def decode(loaded: T) -> T:
    """The numbers of `load_latent`. Records read as bf16."""
    if len(loaded) == 1:
        return loaded[0]
    else:
        codes, scales = loaded
        if scales.dtype == tl.uint8:  # the exponent 0 stands for 2^-127, a subnormal number
            scales = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        return rounded(from_fp8(codes) * scales, tl.bfloat16)


@triton.jit
def load_rope(pool: T, slots: T, live: T, channels: T, SHAPE: tl.constexpr) -> T:
    return tl.load(starts(pool.rope, slots, SHAPE) + channels, live & (channels < SHAPE.rope), 0.0)


@triton.jit
def within(mask: T, tiles: T, channels: T, SHAPE: tl.constexpr) -> T:
    """`mask`, less the padding of a tile and the channels past the latent's end."""
    if channels.shape[-1] > SHAPE.tile or SHAPE.latent % SHAPE.tile != 0:
        mask = mask & (channels < SHAPE.tile) & (tiles * SHAPE.tile + channels < SHAPE.latent)
    return mask


@triton.jit
def prefetch(pool: T, slots: T, live: T, SHAPE: tl.constexpr) -> None:
    """Start bringing the records of `slots` [tokens, 1] into the L2 cache, by touching each 128-byte line."""
    if not INTERPRETED:
        size: tl.constexpr = SHAPE.latent + 2 * SHAPE.rope + (0 if SHAPE.planar else 4 * SHAPE.tiles)
        offsets = tl.arange(0, padded(size // 128 + 2, 1))[None, :] * 128
        lines = starts(pool.codes, slots, SHAPE) + tl.minimum(offsets, size - 1)
        ptx: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
        mask = (live & (offsets < size + 128)).to(tl.int32)
        tl.inline_asm_elementwise(ptx, "=r,l,r", [lines.to(tl.int64), mask], tl.int32, False, 1)
