"""Decode a whole packed history, with the Hadamard transform on the tensor cores. Its twin is `unpack`.

Every denoising step decodes every token, so `unpack`'s butterflies and table of positions add up. Here the codes
themselves are multiplied by the matrix of signs, which loses nothing, and are scaled afterwards.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops.state import Spec, State
from ..ops.triton.codecs import load_scales, load_words, plane_of, plane_unit, planes_of, words_of
from ..ops.triton.common import T, padded, record_of, slot_of
from ..ops.triton.frame import GAIN, MEAN, SIGN, load_row

# Tokens in a tile, warps, and the most programs: one wave on an H100, since each program builds the matrix anew.
PLAN = (64, 4, 264)


def decode(state: State, spec: Spec, count: int, gap: int, k: Tensor, v: Tensor) -> None:
    """Fill the first `count` tokens of contiguous `k` and `v`. After the pinned tokens, `gap` positions are skipped."""
    (tile, warps, programs), heads = PLAN, k.shape[0] * k.shape[1]
    shares = max(min(programs // (2 * heads), -(-count // tile)), 1)
    decode_kernel[(heads, shares, 2)](
        state, k, v, count, gap, k.shape[2], state.capacity, torch.finfo(k.dtype).max, spec, tile, num_warps=warps
    )


@triton.jit(do_not_specialize=["count", "gap", "tokens", "capacity"])
def decode_kernel(
    state: T, k: T, v: T, count: T, gap: T, tokens: T, capacity: T, largest: T, SPEC: tl.constexpr, TILE: tl.constexpr
) -> None:
    if tl.program_id(2) == 0:
        _decode_side(state, k, count, gap, tokens, capacity, largest, True, SPEC, TILE)
    else:
        _decode_side(state, v, count, gap, tokens, capacity, largest, False, SPEC, TILE)


@triton.jit
def _decode_side(
    state: T, out: T, count: T, gap: T, tokens: T, capacity: T, largest: T,
    IS_KEY: tl.constexpr, SPEC: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    side = state.k if IS_KEY else state.v
    kind: tl.constexpr = SPEC.k.kind if IS_KEY else SPEC.v.kind
    bits: tl.constexpr = SPEC.k.bits if IS_KEY else SPEC.v.bits
    dim: tl.constexpr = SPEC.k.dim if IS_KEY else SPEC.v.dim
    block: tl.constexpr = SPEC.k.block if IS_KEY else SPEC.v.block
    head, channels = tl.program_id(0), tl.arange(0, padded(dim))[None, :]
    signs: T = ()
    for plane in tl.static_range(planes_of(bits)):
        signs = signs + (_signs(plane, kind, bits, dim, block),)  # noqa: RUF005
    gain = load_row(state, head, GAIN if IS_KEY else SIGN, SPEC, padded(dim)) * block**-0.5
    mean = load_row(state, head, MEAN, SPEC, padded(dim))
    # An offset is the same in every channel, so the transform moves it all to the first of each block.
    lands = tl.where(channels % block == 0, 1.0 * block, 0.0)
    out += head.to(tl.int64) * tokens * dim
    for start in range(tl.program_id(1) * TILE, count, tl.num_programs(1) * TILE):
        index = start + tl.arange(0, TILE)
        slots = slot_of(tl.where(index < SPEC.pinned, index, index + gap), SPEC.pinned, capacity)
        records = record_of(state, head, slots, capacity, SPEC)
        words = load_words(side, 0, records, index < count, kind, bits, dim, False)
        scale, offset = load_scales(side, 0, records, index < count, kind)
        x = tl.zeros((TILE, padded(dim)), tl.float32)
        for plane in tl.static_range(planes_of(bits)):
            x = tl.dot(plane_of(words, plane, kind, bits, True), signs[plane], x)
        x = (x * plane_unit(kind, bits, 0) * scale[:, None] + offset[:, None] * lands) * gain
        if IS_KEY:
            x += mean
        x = tl.clamp(x, -largest, largest, tl.PropagateNan.ALL)
        tl.store(out + index[:, None].to(tl.int64) * dim + channels, x, (index < count)[:, None] & (channels < dim))


@triton.jit
def _signs(PLANE: tl.constexpr, KIND: tl.constexpr, BITS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr) -> T:
    """fp16 [words, channels]: the rows of the Hadamard matrix for one plane's channels, in the first plane's unit."""
    rows = tl.arange(0, padded(words_of(DIM, BITS)))[:, None] * planes_of(BITS) + PLANE
    columns = tl.arange(0, padded(DIM))[None, :]
    parity = rows & columns & (BLOCK - 1)
    for shift in tl.static_range(3):
        parity ^= parity >> (4 >> shift)
    unit: tl.constexpr = plane_unit(KIND, BITS, PLANE) / plane_unit(KIND, BITS, 0)
    is_linked = (rows // BLOCK == columns // BLOCK) & (rows < DIM)
    return tl.where(is_linked, tl.where((parity & 1) == 0, unit, -unit), 0.0).to(tl.float16)
