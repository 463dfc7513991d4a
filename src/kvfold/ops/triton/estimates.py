"""Logits from the sketches of keys.

A sketch is shorter than the 16 words that a tensor core multiplies, and a group has fewer queries than its 8 columns.
So a row holds the sketches of a few slots side by side, and the queries form a block-diagonal matrix.
"""

import triton
import triton.language as tl

from .. import sketch as names
from .codecs import ROUNDER, plane_of, plane_unit
from .common import LOG2E, UNIFORM, T, capped, load_vectors, padded, start_of
from .queries import deal
from .stats import rotate

CENTRE, CHANNEL, BALANCE = map(tl.constexpr, (names.CENTRE, names.CHANNEL, names.BALANCE))
QUERY_PEAK = tl.constexpr(names.QUERY_PEAK)
sketch_width = triton.constexpr_function(names.sketch_width)


@triton.constexpr_function
def slots_in_row(dim: int) -> int:
    return max(128 // sketch_width(dim), 1)


@triton.jit
def load_group(q: T, head: T, members: T, SPEC: tl.constexpr, GROUP: tl.constexpr) -> T:
    heads = head % SPEC.heads * GROUP + members
    return load_vectors(q, head // SPEC.heads, heads, members * 0, members < GROUP, SPEC.k.dim, padded(SPEC.k.dim))


@triton.jit
def sketch_queries(stats: T, q: T, head: T, scale: T, SPEC: tl.constexpr, GROUP: tl.constexpr) -> T:
    """What `estimate` takes: the planes, and for each column the start of its sum, its unit and its shift."""
    dim: tl.constexpr = SPEC.k.dim
    width: tl.constexpr = sketch_width(dim)
    pack: tl.constexpr = slots_in_row(dim)
    group: tl.constexpr = padded(GROUP, 1)
    row: tl.constexpr = dim if dim > width else width
    stats += head.to(tl.int64) * 3 * row
    columns, index = tl.arange(0, pack * group), tl.arange(0, pack * width)[None, :]
    members, own = columns % group, tl.arange(0, padded(dim))[None, :]
    centre = tl.load(stats + CENTRE * row + own, own < dim, 0.0)
    shift = tl.sum(load_group(q, head, members, SPEC, GROUP).to(tl.float32) * centre, 1) * (scale * LOG2E)

    channels = tl.load(stats + CHANNEL * row + index % width).to(tl.int32)
    starts = start_of(q, head // SPEC.heads) + (head % SPEC.heads * GROUP + members).to(tl.int64) * q.head
    is_own = (members < GROUP)[:, None] & (index // width == (columns // group)[:, None])
    x = tl.load(q.data + starts[:, None] + channels, is_own, 0.0).to(tl.float32) * scale
    x = rotate(x * tl.load(stats + BALANCE * row + index % width), width)
    unit = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) * (1 / QUERY_PEAK)
    x = (x / unit[:, None] + ROUNDER) - ROUNDER

    code: tl.constexpr = plane_unit(UNIFORM, 2, 0)
    cut = deal(x, 8)
    planes: T = ()
    for plane in tl.static_range(8):
        planes = planes + (tl.trans((cut[plane] * (plane_unit(UNIFORM, 2, plane) / code)).to(tl.float16)),)
    return planes, tl.sum(x, 1) * (-1.5 / code), unit * (code * LOG2E), shift


@triton.jit
def estimate(
    codes: T, scales: T, rows: T, mask: T, queries: T, offsets: T, softcap: T, SPEC: tl.constexpr, GROUP: tl.constexpr
) -> T:
    """[rows, slots in a row, padded group] logits in base 2, plus each column's offset."""
    pack: tl.constexpr = slots_in_row(SPEC.k.dim)
    words: tl.constexpr = pack * sketch_width(SPEC.k.dim) // 8
    group: tl.constexpr = padded(GROUP, 1)
    planes, start, unit, shift = queries
    x = tl.load(codes + rows[:, None] * words + tl.arange(0, words)[None, :], mask[:, None], 0)
    sums = tl.broadcast_to(start[None, :], (rows.shape[0], pack * group))
    for plane in tl.static_range(8):
        sums = tl.dot(plane_of(x, plane, UNIFORM, 2, True), planes[plane], sums)
    sizes = tl.load(scales + rows[:, None] * pack + tl.arange(0, pack)[None, :], mask[:, None], 0.0).to(tl.float32)
    logits = tl.reshape(sums * unit[None, :], (rows.shape[0], pack, group)) * sizes[:, :, None]
    if softcap is None:
        return logits + tl.reshape(shift + offsets, (1, pack, group))
    else:
        logits = capped(logits + tl.reshape(shift, (1, pack, group)), softcap * LOG2E)
        return logits + tl.reshape(offsets, (1, pack, group))
