"""Estimate logits from the sketches of keys, with integer products on the tensor cores.

A group has fewer queries than a tensor core's 8 columns. So a row holds the sketches of a few slots side by side, and
the queries form a block-diagonal matrix.
"""

import triton
import triton.language as tl

from .. import sketch as names
from .codecs import ROUNDER
from .common import INTERPRETED, LOG2E, T, capped, load_vectors, padded, start_of
from .queries import deal
from .stats import rotate

CENTRE, BALANCE = map(tl.constexpr, (names.CENTRE, names.BALANCE))
QUERY_PEAK = tl.constexpr(names.QUERY_PEAK)
sketch_width = triton.constexpr_function(names.sketch_width)


@triton.jit
def load_group(q: T, head: T, members: T, SPEC: tl.constexpr, GROUP: tl.constexpr) -> T:
    heads = head % SPEC.heads * GROUP + members
    return load_vectors(q, head // SPEC.heads, heads, members * 0, members < GROUP, SPEC.k.dim, padded(SPEC.k.dim))


@triton.jit
def sketch_queries(stats: T, q: T, head: T, scale: T, SPEC: tl.constexpr, GROUP: tl.constexpr, PACK: tl.constexpr) -> T:
    """From the head's own `stats`, what `estimate` takes: the planes, and each column's start, unit and shift."""
    width: tl.constexpr = sketch_width(SPEC.k.dim)
    group: tl.constexpr = padded(GROUP, 1)
    columns, index = tl.arange(0, PACK * group), tl.arange(0, PACK * width)[None, :]
    members, channels = columns % group, index % width
    starts = start_of(q, head // SPEC.heads) + (head % SPEC.heads * GROUP + members).to(tl.int64) * q.head
    is_own = (members < GROUP)[:, None] & (index // width == (columns // group)[:, None]) & (channels < SPEC.k.dim)
    x = tl.load(q.data + starts[:, None] + channels, is_own, 0.0).to(tl.float32) * scale
    stats += channels
    shift = tl.sum(x * tl.load(stats + CENTRE * width), 1) * LOG2E
    x = rotate(x * tl.load(stats + BALANCE * width), width)
    unit = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) * (1 / QUERY_PEAK)
    x = ((x / unit[:, None] + ROUNDER) - ROUNDER).to(tl.int32)

    # The odd planes' codes stay four times too large, so the even planes' queries are made to match.
    cut = deal(x, 4)
    planes: T = ()
    for plane in tl.static_range(4):
        planes = planes + (tl.trans((cut[plane] * (1 if plane % 2 else 4)).to(tl.int8)),)
    return planes, tl.sum(x, 1) * -6, unit * (LOG2E / 4), shift


@triton.constexpr_function
def prepared_words(dim: int, group: int, pack: int) -> int:
    """The int32 words of a head's `sketch_queries`. A column has a word for every four of its rows, and four more."""
    return pack * padded(group, 1) * (pack * sketch_width(dim) // 4 + 4)


@triton.jit
def _saved_at(prepared: T, head: T, SPEC: tl.constexpr, GROUP: tl.constexpr, PACK: tl.constexpr) -> T:
    """Pointers to a head's four planes, and to its columns' starts, units and shifts."""
    size: tl.constexpr = PACK * sketch_width(SPEC.k.dim) // 4
    count: tl.constexpr = PACK * padded(GROUP, 1)
    own, columns = prepared + head * prepared_words(SPEC.k.dim, GROUP, PACK), tl.arange(0, count)
    first = own.to(tl.pointer_type(tl.int8)) + tl.arange(0, size)[:, None] + columns[None, :] * size
    planes: T = ()
    for plane in tl.static_range(4):
        planes = planes + (first + plane * size * count,)
    starts = own + size * count + columns
    floats = starts.to(tl.pointer_type(tl.float32))
    return planes, starts, floats + count, floats + 2 * count


@triton.jit
def save_queries(prepared: T, head: T, queries: T, SPEC: tl.constexpr, GROUP: tl.constexpr, PACK: tl.constexpr) -> None:
    """Keep a result of `sketch_queries` for a later launch."""
    places = _saved_at(prepared, head, SPEC, GROUP, PACK)
    for plane in tl.static_range(4):
        tl.store(places[0][plane], queries[0][plane])
    for part in tl.static_range(1, 4):
        tl.store(places[part], queries[part])


@triton.jit
def load_saved(prepared: T, head: T, SPEC: tl.constexpr, GROUP: tl.constexpr, PACK: tl.constexpr) -> T:
    places = _saved_at(prepared, head, SPEC, GROUP, PACK)
    planes: T = ()
    for plane in tl.static_range(4):
        planes = planes + (tl.load(places[0][plane]),)
    return planes, tl.load(places[1]), tl.load(places[2]), tl.load(places[3])


@triton.jit
def estimate(
    codes: T, scales: T, rows: T, mask: T, queries: T, offsets: T, softcap: T, SPEC: tl.constexpr, GROUP: tl.constexpr,
    PACK: tl.constexpr,
) -> T:  # fmt: skip
    """Return [rows, slots in a row, padded group] logits in base 2, plus each column's offset."""
    size: tl.constexpr = PACK * sketch_width(SPEC.k.dim) // 4
    group: tl.constexpr = padded(GROUP, 1)
    planes, start, unit, shift = queries
    x = tl.load(codes + rows[:, None] * size + tl.arange(0, size)[None, :], mask[:, None], 0)
    sums = tl.broadcast_to(start[None, :], (rows.shape[0], PACK * group))
    for plane in tl.static_range(4):
        sums = tl.dot(_plane(x, plane), planes[plane], sums, out_dtype=tl.int32)
    sizes = tl.load(scales + rows[:, None] * PACK + tl.arange(0, PACK)[None, :], mask[:, None], 0.0).to(tl.float32)
    logits = tl.reshape(sums.to(tl.float32) * unit[None, :], (rows.shape[0], PACK, group)) * sizes[:, :, None]
    if softcap is None:
        return logits + tl.reshape(shift + offsets, (1, PACK, group))
    else:
        logits = capped(logits + tl.reshape(shift, (1, PACK, group)), softcap * LOG2E)
        return logits + tl.reshape(offsets, (1, PACK, group))


@triton.constexpr_function
def _plane_ptx(plane: int) -> str:
    return "{ .reg .b32 t; " + f"shr.u32 t, $1, {plane // 2 * 4}; and.b32 $0, t, {0x03030303 << plane % 2 * 2};" + " }"


@triton.jit
def _plane(x: T, PLANE: tl.constexpr) -> T:
    """Mask one code in each byte, four bytes at a time. LLVM would handle them apart."""
    if INTERPRETED:
        return ((x.to(tl.int32) >> (PLANE // 2 * 4)) & (3 << (PLANE % 2 * 2))).to(tl.int8)
    else:
        return tl.inline_asm_elementwise(_plane_ptx(PLANE), "=r,r", [x], tl.int8, True, 4)
