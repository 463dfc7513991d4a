"""A stretch of attention for few queries, straight on the codes: decoding them would take longer than reading them.

As in `ops.triton.slots`, scales multiply the logits and the weights, and codes are read as 16-bit words, whose low
and high bytes form two planes. Words can be transposed on their way out of shared memory; bytes cannot.
"""

# Triton compiles only a subset of Python.
# ruff: noqa: RUF005

import triton
import triton.language as tl

from ...ops.triton.common import LOWEST, T, padded, product
from ...ops.triton.online import PEAK
from .numbers import from_fp8, has_fp8, rounded
from .pool import load_rope, starts
from .stretch import look_up, masked, slots_of


@triton.jit
def attend_coded(
    q: T, out: T, exists: T, pool: T, table: T, stretch: T, scale: T,
    SHAPE: tl.constexpr, MODE: tl.constexpr, PLAN: tl.constexpr,
) -> T:  # fmt: skip
    """As `attend_decoded`, for records whose tiles are whole and a power of two wide."""
    TILES: tl.constexpr = SHAPE.tiles
    BLOCK: tl.constexpr = PLAN.block
    ROWS: tl.constexpr = PLAN.rows
    WORDS: tl.constexpr = SHAPE.tile // 2
    columns, rotary = tl.arange(0, WORDS)[None, :], tl.arange(0, padded(SHAPE.rope))[None, :]
    q_planes, q_rope, q_unit = _query_planes(q, exists, rotary, SHAPE)
    scale *= q_unit
    sums: T = ()
    for _ in tl.static_range(2 * TILES):
        sums = sums + (tl.zeros((ROWS, WORDS), tl.float32),)
    row_max, row_sum = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)

    entries = look_up(table, stretch, stretch.start, MODE, BLOCK)
    for key in range(stretch.start, stretch.stop, BLOCK):
        slots, live = slots_of(entries, stretch, key, MODE, BLOCK)
        entries = look_up(table, stretch, key + BLOCK, MODE, BLOCK)
        codes = starts(pool.codes, slots, SHAPE).to(tl.pointer_type(tl.int16)) + columns
        rope = rounded(load_rope(pool, slots, live, rotary, SHAPE), q_rope.dtype)
        logits = product(rope, q_rope, tl.zeros((BLOCK, ROWS), tl.float32))
        widest = tl.full((BLOCK, 1), 2.0**-60, tl.float32)
        words: T = ()
        scales: T = ()
        for tile in tl.static_range(TILES):
            words = words + (tl.load(codes + tile * WORDS, live, 0),)
            scales = scales + (tl.load(starts(pool.scales, slots, SHAPE) + tile, live, 0.0),)
            x = tl.dot(_plane(words[tile], 0, "key"), q_planes[2 * tile])
            logits += tl.dot(_plane(words[tile], 1, "key"), q_planes[2 * tile + 1], x) * scales[tile]
            widest = tl.maximum(widest, scales[tile])
        logits = masked(logits * scale, live, stretch, key, MODE)

        # Any row_max serves a softmax. This one makes the scaled weights peak near PEAK, where fp16 suits them.
        shift = (((widest * (1 / PEAK)).to(tl.int32, bitcast=True) >> 23) - 127).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(logits + shift, 0))
        weights, decay = tl.exp2(logits - new_max[None, :]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 0)
        updated: T = ()
        for tile in tl.static_range(TILES):
            scaled = tl.trans((weights * scales[tile]).to(tl.float16))
            for plane in tl.static_range(2):
                values = _plane(words[tile], plane, "value")
                updated = updated + (tl.dot(scaled, values, sums[2 * tile + plane] * decay[:, None]),)
        sums = updated

    inverse = tl.where(row_sum == 0, 0.0, 1.0 / row_sum)[:, None]
    for tile in tl.static_range(TILES):
        y = rounded(tl.interleave(sums[2 * tile], sums[2 * tile + 1]) * inverse, out.dtype.element_ty)
        tl.store(out + tile * SHAPE.tile + tl.arange(0, 2 * WORDS)[None, :], y, exists)
    return row_max, row_sum


@triton.jit
def _query_planes(q: T, exists: T, rotary: T, SHAPE: tl.constexpr) -> T:
    """fp16 [words, queries] for each plane, the rope, and their unit: a power of two, so that no digit is lost."""
    TILES: tl.constexpr = SHAPE.tiles
    pairs: T = ()
    rope = tl.load(q + SHAPE.latent + rotary, exists & (rotary < SHAPE.rope), 0.0)
    peak = tl.maximum(tl.max(tl.abs(rope.to(tl.float32)), 1, keep_dims=True), 2.0**-100)
    for tile in tl.static_range(TILES):
        x = tl.load(q + tile * SHAPE.tile + tl.arange(0, SHAPE.tile)[None, :], exists, 0.0).to(tl.float32)
        pairs = pairs + (tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)),)
        peak = tl.maximum(peak, tl.max(tl.abs(x), 1, keep_dims=True))
    unit = (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * (1 / PEAK)
    planes: T = ()
    for tile in tl.static_range(TILES):
        low, high = tl.split((pairs[tile] / unit[:, :, None]).to(tl.float16))
        planes = planes + (tl.trans(low), tl.trans(high))
    return planes, tl.trans(rounded(rope.to(tl.float32) / unit, rope.dtype)), tl.trans(unit)


@triton.constexpr_function
def _plane_ptx(plane: int, use: str) -> str:
    """Naming the use keeps the two conversions apart. Merged, the values would fill the registers from the start."""
    gather = f".reg .b32 {use}; .reg .b16 b0, b1; prmt.b32 {use}, $1, 0, 0x3120; mov.b32 {{b0, b1}}, {use};"
    return f"{{ {gather} cvt.rn.f16x2.e4m3x2 $0, b{plane}; }}"


@triton.jit
def _plane(words: T, PLANE: tl.constexpr, USE: tl.constexpr) -> T:
    if has_fp8():
        return tl.inline_asm_elementwise(_plane_ptx(PLANE, USE), "=r,r", [words], tl.float16, True, 2)
    else:
        return from_fp8((words >> 8 * PLANE).to(tl.uint8)).to(tl.float16)
