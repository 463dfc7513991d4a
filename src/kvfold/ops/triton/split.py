"""The first half of a decode step: each program attends one stretch of one head's tokens.

A head's query heads (times its few tokens) share one tile, so its bytes are read once. Keys are
the left operand of the products, since a tensor core wants 16 rows but only 8 columns. No key or value
tile is ever scaled: key scales multiply the logits, value scales the weights, and offsets are sums.
"""

import triton
import triton.language as tl

from .codecs import load_scales, load_words, plane_of, plane_unit, planes_of, words_of
from .common import (
    EXACT,
    FP8,
    LOG2E,
    LOWEST,
    T,
    capped,
    count_of,
    exact_pointers,
    load_vectors,
    padded,
    page_of,
    position_in,
    product,
    read_counters,
    record_in_page,
    record_of,
    visible,
)
from .frame import GAIN, MEAN, load_row, rotate

# Queries and weights are scaled to peak here before they become fp16, which then neither overflows nor
# loses small ones, whatever the size of the inputs.
PEAK = tl.constexpr(2.0**14)


@triton.jit(do_not_specialize=["tokens", "capacity", "splits", "extra"])
def split_kernel(
    state: T, q: T, k: T, v: T, counts: T, parts: T, tokens: T, capacity: T, splits: T, extra: T, scale: T, softcap: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, SINGLE: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `splits` parts for the slots, then `extra` for the exact tokens, for each query."""
    head, split = tl.program_id(0), tl.program_id(1)
    row = head // SPEC.heads
    rows = tl.program_id(2) * PLAN.rows + tl.arange(0, PLAN.rows)
    length, floor = read_counters(state, head, SPEC)
    count = count_of(counts, row, tokens)
    first = length - count if k is None else length
    positions = tl.where(rows < count * GROUP, first + rows // GROUP, -1)
    heads = head % SPEC.heads * GROUP + rows % GROUP
    exists = rows < tokens * GROUP
    part = ((head.to(tl.int64) * tokens * GROUP + rows) * (splits + extra) + split) * (SPEC.v.dim + 4)

    if split >= splits:
        queries = load_vectors(q, row, heads, rows // GROUP, exists, SPEC.k.dim, padded(SPEC.k.dim))
        _attend_exact(
            state,
            queries,
            k,
            v,
            parts + part,
            exists,
            head,
            positions,
            first,
            length,
            floor,
            count,
            split - splits,
            extra,
            scale,
            softcap,
            SPEC,
        )
    else:
        # The stretch follows the row's own length, so a short row in a large cache costs little.
        end = tl.minimum(length, capacity) if SPEC.window > 0 else tl.minimum(floor, length)
        size = tl.maximum(tl.cdiv(tl.cdiv(end, splits), PLAN.block) * PLAN.block, PLAN.least)
        start, stop = split * size, tl.minimum(split * size + size, end)
        if start < stop and count > 0:
            width: tl.constexpr = padded(words_of(SPEC.k.dim, SPEC.k.bits)) * planes_of(SPEC.k.bits)
            wide = load_vectors(q, row, heads, rows // GROUP, exists, SPEC.k.dim, width)
            _attend_slots(
                state, wide, parts + part, exists, head, positions, first, length, floor, start, stop, capacity,
                scale, softcap, SPEC, SINGLE, PLAN.block,
            )  # fmt: skip
        else:
            tl.store(parts + part + SPEC.v.dim, -float("inf"), exists)


@triton.jit
def _attend_slots(
    state: T, q: T, parts: T, exists: T, head: T, positions: T, first: T, length: T, floor: T, start: T, stop: T,
    capacity: T, scale: T, softcap: T, SPEC: tl.constexpr, SINGLE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows: tl.constexpr = q.shape[0]
    is_packed: tl.constexpr = SPEC.k.kind != EXACT
    halves: tl.constexpr = q.dtype != tl.float32
    value_planes: tl.constexpr = planes_of(SPEC.v.bits)
    value_words: tl.constexpr = padded(words_of(SPEC.v.dim, SPEC.v.bits))
    q_planes, q_scale, q_sum, shift = _query_planes(state, q, head, scale, SPEC)

    top = tl.full((rows,), LOWEST, tl.float32)
    mass = tl.zeros((rows,), tl.float32)
    offsets = tl.zeros((rows,), tl.float32)  # the weighted sum of the values' offsets
    widest = tl.full((), 1e-30, tl.float32)  # the largest value scale so far
    out: T = ()
    for _ in tl.static_range(value_planes):
        out = out + (tl.zeros((value_words, rows), tl.float32),)

    index = tl.arange(0, BLOCK)
    steps = index * (SPEC.heads if SPEC.token_major else 1)
    if state.paging is not None:
        page = page_of(state, head, start, capacity, SPEC)
    for tile in range(start, stop, BLOCK):
        if SPEC.window > 0:
            held = position_in(tile + index, length, SPEC.pinned, capacity)
            live = (held >= SPEC.sinks) & (held < floor) & ((first - held < SPEC.window) | (held < SPEC.pinned))
        else:
            held = tile + index
            live = (index >= SPEC.sinks - tile) & (index < stop - tile)
        if state.paging is None:
            record = record_of(state, head, tile, capacity, SPEC)
        else:
            # A tile lies in one page. Looking up the next one now keeps that load out of the codes' pipeline.
            record = record_in_page(state, head, page, tile, SPEC)
            page = page_of(state, head, tile + BLOCK, capacity, SPEC)
        # Any code is a finite number, so dead ones may be read; it is their scales that must be masked.
        read = index < stop - tile if is_packed else live

        words = load_words(state.k, record, steps, read, SPEC.k.kind, SPEC.k.bits, SPEC.k.dim, False)
        logits = tl.zeros((BLOCK, rows), tl.float32)
        for plane in tl.static_range(planes_of(SPEC.k.bits)):
            keys = plane_of(words, plane, SPEC.k.kind, SPEC.k.bits, halves).to(q_planes[plane].dtype)
            logits = product(keys, q_planes[plane], logits)
        if is_packed:
            key_scale, key_offset = load_scales(state.k, record, steps, live, SPEC.k.kind)
            logits *= key_scale[:, None]
            if SPEC.k.kind != FP8:
                logits += key_offset[:, None] * q_sum[None, :]
        logits *= q_scale[None, :]
        if softcap is not None:
            logits = capped(logits + shift[None, :], softcap * LOG2E)
        seen = live[:, None] if SINGLE else live[:, None] & visible(positions[None, :], held[:, None], SPEC)
        weights, decay, top, mass = _weigh(tl.where(seen, logits, -float("inf")), top, mass)

        if is_packed:
            value_scale, value_offset = load_scales(state.v, record, steps, live, SPEC.v.kind)
            if SPEC.v.kind != FP8:
                offsets = offsets * decay + tl.sum(weights * value_offset[:, None], 0)
            wider = tl.maximum(widest, tl.max(value_scale))
            inverse = 1.0 / wider
            weights *= (value_scale * inverse * PEAK)[:, None]
            decay, widest = decay * tl.where(wider == widest, 1.0, widest * inverse), wider
        words = load_words(state.v, record, steps, read, SPEC.v.kind, SPEC.v.bits, SPEC.v.dim, True)
        weights = weights.to(q_planes[0].dtype)
        updated: T = ()
        for plane in tl.static_range(value_planes):
            values = plane_of(words, plane, SPEC.v.kind, SPEC.v.bits, halves).to(weights.dtype)
            updated = updated + (product(values, weights, out[plane] * decay[None, :]),)
        out = updated

    for plane in tl.static_range(value_planes):
        x = out[plane]
        if is_packed:
            x = x * (widest * (plane_unit(SPEC.v.kind, SPEC.v.bits, plane) / PEAK)) + offsets[None, :]
        _store_part(parts, exists, tl.arange(0, value_words) * value_planes + plane, x, mass, SPEC)
    if softcap is None:
        top += shift  # the same for every key, so the loop can leave it out
    tl.store(parts + SPEC.v.dim, top + tl.log2(mass), exists)


@triton.jit
def _weigh(logits: T, top: T, mass: T) -> T:
    """One step of the online softmax: the weights, what earlier sums shrink by, and the new top and mass."""
    new_top = tl.maximum(top, tl.max(logits, 0))
    weights, decay = tl.exp2(logits - new_top[None, :]), tl.exp2(top - new_top)
    return weights, decay, new_top, mass * decay + tl.sum(weights, 0)


@triton.jit
def _store_part(parts: T, exists: T, channels: T, out: T, mass: T, SPEC: tl.constexpr) -> None:
    out *= tl.where(mass == 0, 0.0, 1.0 / mass)[None, :]
    tl.store(parts[None, :] + channels[:, None], out, exists[None, :] & (channels < SPEC.v.dim)[:, None])


@triton.jit
def _query_planes(state: T, q: T, head: T, scale: T, SPEC: tl.constexpr) -> T:
    """Queries cut to match the keys' planes.

    The base-2 logit of a key is (product * its scale + q_sum * its offset) * q_scale + shift.
    """
    rows: tl.constexpr = q.shape[0]
    shift = tl.zeros((rows,), tl.float32)
    if SPEC.k.kind == EXACT:
        return (tl.trans(q),), shift + scale * LOG2E, shift, shift
    else:
        x = q.to(tl.float32) * (scale * LOG2E)
        if SPEC.calibrated:
            shift = tl.sum(x * load_row(state, head, MEAN, SPEC, x.shape[1]), 1)
            x = rotate(x * load_row(state, head, GAIN, SPEC, x.shape[1]), SPEC.k.block)
        size = tl.maximum(tl.max(tl.abs(x), 1), 1e-30)
        x *= (PEAK.value / size)[:, None]
        if q.dtype != tl.float32:
            x = x.to(tl.float16).to(tl.float32)  # the sum must be of the numbers that are multiplied
        count: tl.constexpr = planes_of(SPEC.k.bits)
        unit: tl.constexpr = plane_unit(SPEC.k.kind, SPEC.k.bits, 0)
        by_plane = tl.reshape(x, (rows, x.shape[1] // count, count))
        planes: T = ()
        for plane in tl.static_range(count):
            y = tl.sum(tl.where(tl.arange(0, count)[None, None, :] == plane, by_plane, 0.0), 2)
            y *= plane_unit(SPEC.k.kind, SPEC.k.bits, plane) / unit
            planes = planes + (tl.trans(y if q.dtype == tl.float32 else y.to(tl.float16)),)
        return planes, size * (unit / PEAK), tl.sum(x, 1) / unit, shift


@triton.jit
def _attend_exact(
    state: T, q: T, k: T, v: T, parts: T, exists: T, head: T, positions: T, first: T, length: T, floor: T, count: T,
    share: T, shares: T, scale: T, softcap: T, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    """One of `shares` shares of the sinks and recent tokens. The last share has the chunk's own."""
    rows: tl.constexpr = q.shape[0]
    width: tl.constexpr = padded(SPEC.v.dim)
    top = tl.full((rows,), LOWEST, tl.float32)
    mass = tl.zeros((rows,), tl.float32)
    out = tl.zeros((width, rows), tl.float32)
    q, index = tl.trans(q), tl.arange(0, 16)
    if k is not None:
        if share == shares - 1:
            row, real = head // SPEC.heads, index < count
            new_keys = load_vectors(k, row, head % SPEC.heads, index, real, SPEC.k.dim, q.shape[0])
            new_values = tl.trans(load_vectors(v, row, head % SPEC.heads, index, real, SPEC.v.dim, width))
            top, mass, out = _add(
                q, new_keys, new_values, positions, length + index, top, mass, out, scale, softcap, SPEC
            )
    slots: tl.constexpr = SPEC.sinks + SPEC.recent
    if slots > 0:
        for start in range(share * 16, slots, shares * 16):
            held = position_in(start + index, length, SPEC.sinks, slots)
            live = (held >= 0) & ((held < SPEC.sinks) | (held >= floor))
            if SPEC.window > 0:
                live = live & ((first - held < SPEC.window) | (held < SPEC.pinned))
            key_pointers, key_mask = exact_pointers(state.k, head, start + index, SPEC, SPEC.k.dim)
            value_pointers, value_mask = exact_pointers(state.v, head, start + index, SPEC, SPEC.v.dim)
            keys = tl.load(key_pointers, live[:, None] & key_mask, 0.0)
            values = tl.load(tl.trans(value_pointers), tl.trans(live[:, None] & value_mask), 0.0)
            top, mass, out = _add(
                q, keys, values, positions, tl.where(live, held, -1), top, mass, out, scale, softcap, SPEC
            )
    _store_part(parts, exists, tl.arange(0, width), out, mass, SPEC)
    tl.store(parts + SPEC.v.dim, top + tl.log2(mass), exists)


@triton.jit
def _add(
    q: T, keys: T, values: T, positions: T, held: T, top: T, mass: T, out: T, scale: T, softcap: T, SPEC: tl.constexpr
) -> T:
    logits = capped(product(keys, q, tl.zeros((keys.shape[0], q.shape[1]), tl.float32)) * scale, softcap) * LOG2E
    weights, decay, top, mass = _weigh(
        tl.where(visible(positions[None, :], held[:, None], SPEC), logits, -float("inf")), top, mass
    )
    return top, mass, product(values, weights.to(values.dtype), out * decay[None, :])
