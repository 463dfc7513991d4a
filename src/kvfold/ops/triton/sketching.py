"""Sketch keys, in a launch of their own or as they are stored; see `ops.reference.sketching`."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .. import sketch as names
from ..pooled import PagedSketch
from ..sketch import Sketch
from .addresses import page_of
from .codecs import ROUNDER
from .common import INTERPRETED, T, load_vectors
from .estimates import BALANCE, CENTRE, sketch_width
from .launching import launch
from .stats import rotate

STEP, KEY_PEAK = map(tl.constexpr, (names.STEP, names.KEY_PEAK))


class Paged(NamedTuple):
    """A `PagedSketch`'s tensors, and their strides from page to page."""

    codes: Tensor
    scales: Tensor
    stats: Tensor
    code_page: int
    scale_page: int


def paged(sketch: PagedSketch) -> Paged:
    return Paged(*sketch[:3], sketch.codes.stride(0), sketch.scales.stride(0))


def encode_sketch(sketch: Sketch, keys: Tensor, slots: Tensor) -> None:
    batch, heads, tokens, dim = keys.shape
    tile = 256 if INTERPRETED else 2**11 // names.sketch_width(dim)
    launch(
        sketch_kernel, (batch * heads * -(-tokens // tile), 1, 1),
        (*sketch[:3], keys.contiguous(), slots.int().contiguous(), tokens, sketch.codes.shape[2]), (dim, tile),
        num_warps=4,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "capacity"])
def sketch_kernel(
    codes: T, scales: T, stats: T, keys: T, slots: T, tokens: T, capacity: T, DIM: tl.constexpr, TILE: tl.constexpr
) -> None:
    width: tl.constexpr = sketch_width(DIM)
    tiles = tl.cdiv(tokens, TILE)
    head, index = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    slot, channels = tl.load(slots + head * tokens + index, index < tokens, -1), tl.arange(0, width)[None, :]
    x = tl.load(
        keys + (head * tokens + index)[:, None] * DIM + channels, (index < tokens)[:, None] & (channels < DIM), 0.0
    )
    place = head * capacity + slot
    _encode(x, stats + head * 2 * width, codes + place * (width // 4), scales + place, slot >= 0)


@triton.jit
def head_in_pages(sketch: T, head: T, SPEC: tl.constexpr) -> T:
    """Where a head's codes and scales lie in page 0, and its statistics."""
    width: tl.constexpr = sketch_width(SPEC.k.dim)
    lane = head % SPEC.heads
    codes = sketch.codes.to(tl.pointer_type(tl.int8)) + lane * (SPEC.page * width // 4)
    return codes, sketch.scales + lane * SPEC.page, sketch.stats + lane * 2 * width


@triton.jit
def sketch_tokens(
    state: T, sketch: T, k: T, head: T, tokens: T, length: T, count: T, capacity: T, SPEC: tl.constexpr
) -> None:
    """Sketch some of a chunk's keys into their pages."""
    width: tl.constexpr = sketch_width(SPEC.k.dim)
    x = load_vectors(k, head // SPEC.heads, head % SPEC.heads, tokens, tokens < count, SPEC.k.dim, width)
    page, slots = page_of(state, head, length + tokens, capacity, SPEC).to(tl.int64), (length + tokens) % SPEC.page
    codes, scales, stats = head_in_pages(sketch, head, SPEC)
    codes, scales = codes + page * sketch.code_page + slots * (width // 4), scales + page * sketch.scale_page + slots
    # Each key has its own copy of the statistics. A single row would be spread over the warps, and `x` along with it.
    _encode(x.to(tl.float32), stats + tl.zeros((x.shape[0], 1), tl.int32), codes, scales, tokens < count)


@triton.jit
def _encode(x: T, stats: T, codes: T, scales: T, mask: T) -> None:
    """Sketch fp32 [tokens, width]. `codes` and `scales` point to each token's."""
    width: tl.constexpr = x.shape[1]
    stats += tl.arange(0, width)[None, :]
    x = (x - tl.load(stats + CENTRE * width)) / tl.load(stats + BALANCE * width)
    poison, unit = tl.sum(x * 0.0, 1), tl.maximum(tl.max(tl.abs(x), 1), 1e-30) * (1 / KEY_PEAK)
    x = (x / unit[:, None] + ROUNDER) - ROUNDER
    y = (rotate(x, width) * width**0.5 + ROUNDER) - ROUNDER
    step = tl.maximum(tl.sum(tl.abs(y), 1), 1.0)[:, None] * (STEP / width)
    code = (y >= -step).to(tl.int32) + (y >= 0).to(tl.int32) + (y >= step).to(tl.int32)
    scale = tl.sum(x * x, 1) / tl.maximum(tl.sum((code - 1.5) * y, 1), 1.0) * unit * width**0.5
    packed = tl.sum(tl.reshape(code, (x.shape[0], width // 4, 4)) << (tl.arange(0, 4) * 2)[None, None, :], 2)
    tl.store(codes[:, None] + tl.arange(0, width // 4)[None, :], packed, mask[:, None])
    # Rounded to bf16 through its bits, which the interpreter would otherwise cut off.
    bits = tl.where(poison == 0, (scale.to(tl.int32, bitcast=True) + 0x8000) >> 16, 0x7FC0)
    tl.store(scales, bits.to(tl.int16).to(tl.bfloat16, bitcast=True), mask)
