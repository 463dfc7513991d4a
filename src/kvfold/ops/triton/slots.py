"""A decode step's attention over a range of slots, straight from their codes.

A head's queries share one tile, so its bytes are read once. Keys are the left operand of the products, since a
tensor core wants 16 rows but only 8 columns. No key or value tile is ever scaled: key scales multiply the logits,
value scales the weights, and offsets are sums.
"""

import triton
import triton.language as tl

from .addresses import KEYS, VALUES, page_of, place_in_page, place_of, position_in
from .codecs import load_scales, load_words, plane_of, plane_unit, planes_of, words_of
from .common import EXACT, FP8, LOG2E, LOWEST, T, capped, padded, product, visible, window_start
from .online import PEAK, exponentiate, store_partial
from .picks import LEVEL_BITS, chance_of
from .prefetch import prefetch
from .queries import load_queries, query_planes


@triton.jit
def attend_slots(
    state: T, queries: T, partials: T, stride: T, head: T, length: T, quantized_end: T, start: T, stop: T, capacity: T,
    scale: T, softcap: T, SPEC: tl.constexpr, GROUP: tl.constexpr, SEES_ALL: tl.constexpr, PLAN: tl.constexpr,
    picks: T = None, lines: T = None, buffer: T = None,
) -> None:  # fmt: skip
    """Write one partial, which is rotated as the values are.

    With `picks`, the range is one of that list. With `lines` too, records come from the `buffer` where it has them.
    """
    rows: tl.constexpr = PLAN.rows
    block: tl.constexpr = PLAN.block
    is_packed: tl.constexpr = SPEC.k.kind != EXACT
    key_width: tl.constexpr = padded(words_of(SPEC.k.dim, SPEC.k.bits)) * planes_of(SPEC.k.bits)
    value_planes: tl.constexpr = planes_of(SPEC.v.bits)
    value_words: tl.constexpr = padded(words_of(SPEC.v.dim, SPEC.v.bits))
    if SPEC.page > 0 and picks is None:
        page = page_of(state, head, start, capacity, SPEC)
    if is_packed and picks is None:  # the first tile travels while the queries are rotated
        prefetch(state, place_of(state, head, start, capacity, SPEC), stop - start, SPEC, block)
    q, indices, exists, positions = load_queries(queries, head, SPEC, GROUP, rows, key_width)
    halves: tl.constexpr = q.dtype != tl.float32
    q_planes, q_scale, q_sum, shift = query_planes(state, q, head, scale, SPEC)

    # Sums over keys stay apart for each of the threads that hold them, until the end.
    lanes: tl.constexpr = 8 if PLAN.warps == 1 else min(16 * PLAN.warps, block)
    row_max = tl.full((rows,), LOWEST, tl.float32)
    row_sum = tl.zeros((lanes, rows), tl.float32)
    offsets = tl.zeros((lanes, rows), tl.float32)  # the weighted sum of the values' offsets
    widest = tl.full((), 1e-30, tl.float32)  # the largest value scale so far
    out: T = ()
    for _ in tl.static_range(value_planes):
        out = out + (tl.zeros((value_words, rows), tl.float32),)

    first, index = queries.first, tl.arange(0, block)
    steps = index.to(tl.int64) if picks is None else None
    for tile in tl.range(start, stop, block, num_stages=None if picks is None else PLAN.list_stages):
        if picks is not None:
            live = index < stop - tile
            pick = tl.load(picks + tile + index, live, 0)
            held = pick >> LEVEL_BITS
        elif SPEC.window > 0:
            held = position_in(tile + index, length, SPEC.pinned, capacity)
            live = (held >= window_start(first, SPEC)) | (held < SPEC.pinned)
            live &= (held >= SPEC.sinks) & (held < quantized_end)
        else:
            held = tile + index
            live = (index >= SPEC.sinks - tile) & (index < stop - tile)
        line = None if lines is None else tl.load(lines + tile + index, live, -1)
        if picks is not None:
            place = place_of(state, head, held, capacity, SPEC)
        elif SPEC.page == 0:
            place = place_of(state, head, tile, capacity, SPEC)
        else:
            # A tile lies in one page. Looking up the next one now keeps that load out of the codes' pipeline.
            place = place_in_page(head, page, tile, SPEC)
            page = page_of(state, head, tile + block, capacity, SPEC)
        # Any code is a finite number, so dead ones may be read; it is their scales that must be masked.
        read = index < stop - tile if is_packed else live
        if PLAN.unmasked and picks is None:
            read = tl.full((block,), True, tl.int1)

        words = _words(state, buffer, place, line, steps, read, KEYS, SPEC)
        logits = tl.zeros((block, rows), tl.float32)
        for plane in tl.static_range(planes_of(SPEC.k.bits)):
            keys = plane_of(words, plane, SPEC.k.kind, SPEC.k.bits, halves).to(q_planes[plane].dtype)
            logits = product(keys, q_planes[plane], logits)
        bias = tl.where(live, 0.0 if picks is None else -tl.log2(chance_of(pick)), -float("inf"))[:, None]
        rest = bias if softcap is None else shift[None, :]
        if is_packed:
            key_scale, key_offset = _scales(state, buffer, place, line, steps, live, KEYS, SPEC)
            if SPEC.k.kind != FP8:
                rest += key_offset[:, None] * q_sum[None, :]
            logits = tl.fma(logits, (key_scale * q_scale)[:, None], rest)
        else:
            logits = logits * q_scale + rest
        if softcap is not None:
            logits = capped(logits, softcap * LOG2E) + bias
        if not SEES_ALL:
            seen = visible(positions[None, :], held[:, None], SPEC) if SPEC.window > 0 else held[:, None] <= positions
            logits = tl.where(seen, logits, -float("inf"))
        weights, decay, row_max = exponentiate(logits, row_max)
        row_sum = row_sum * decay[None, :] + _fold(weights, lanes)

        if is_packed:
            value_scale, value_offset = _scales(state, buffer, place, line, steps, live, VALUES, SPEC)
            if SPEC.v.kind != FP8:
                offsets = offsets * decay[None, :] + _fold(weights * value_offset[:, None], lanes)
            wider = tl.maximum(widest, tl.max(value_scale))
            inverse = 1.0 / wider
            weights *= (value_scale * inverse * PEAK)[:, None]
            decay, widest = decay * tl.where(wider == widest, 1.0, widest * inverse), wider
        words = _words(state, buffer, place, line, steps, read, VALUES, SPEC)
        weights = weights.to(q_planes[0].dtype)
        updated: T = ()
        for plane in tl.static_range(value_planes):
            values = plane_of(words, plane, SPEC.v.kind, SPEC.v.bits, halves).to(weights.dtype)
            # Tensor cores round sums toward zero. Codes are all positive, so over many tiles that would add up.
            more = product(values, weights, tl.zeros((value_words, rows), tl.float32))
            updated = updated + (tl.fma(out[plane], decay[None, :], more),)
        out = updated

    if is_packed:
        offset, scaled = tl.sum(offsets, 0, keep_dims=True), out
        out = ()
        for plane in tl.static_range(value_planes):
            out = out + (scaled[plane] * (widest * (plane_unit(SPEC.v.kind, SPEC.v.bits, plane) / PEAK)) + offset,)
    if softcap is None:
        row_max += shift  # the same for every key, so the loop can leave it out
    store_partial(
        partials + indices * stride, exists, _gather(out, 0, 1, value_planes), row_max, tl.sum(row_sum, 0), SPEC.v.dim
    )


@triton.jit
def _words(state: T, buffer: T, place: T, line: T, index: T, mask: T, SIDE: tl.constexpr, SPEC: tl.constexpr) -> T:
    """Values come transposed."""
    side = state.k if SIDE == KEYS else state.v
    if line is None:
        return load_words(side, place, index, mask, SIDE, SPEC, SIDE == VALUES)
    else:
        far = load_words(side, place, None, mask & (line < 0), SIDE, SPEC, SIDE == VALUES)
        copies = buffer.k if SIDE == KEYS else buffer.v
        near = load_words(copies, (0, 0, buffer.first + line), None, line >= 0, SIDE, SPEC, SIDE == VALUES)
        return tl.where(tl.expand_dims(line, 1 if SIDE == KEYS else 0) < 0, far, near)


@triton.jit
def _scales(state: T, buffer: T, place: T, line: T, index: T, mask: T, SIDE: tl.constexpr, SPEC: tl.constexpr) -> T:
    side = state.k if SIDE == KEYS else state.v
    if line is None:
        return load_scales(side, place, index, mask, SIDE, SPEC)
    else:
        far = load_scales(side, place, None, mask & (line < 0), SIDE, SPEC)
        copies = buffer.k if SIDE == KEYS else buffer.v
        near = load_scales(copies, (0, 0, buffer.first + line), None, line >= 0, SIDE, SPEC)
        return tl.where(line < 0, far[0], near[0]), tl.where(line < 0, far[1], near[1])


@triton.jit
def _fold(x: T, LANES: tl.constexpr) -> T:
    return tl.sum(tl.reshape(x, (x.shape[0] // LANES, LANES, x.shape[1])), 0)


@triton.jit
def _gather(planes: T, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr) -> T:
    """[channels, queries] from every STEP-th plane."""
    if STEP == COUNT:
        return planes[FIRST]
    else:
        pairs = tl.join(_gather(planes, FIRST, 2 * STEP, COUNT), _gather(planes, FIRST + STEP, 2 * STEP, COUNT))
        return tl.reshape(tl.permute(pairs, (0, 2, 1)), (2 * pairs.shape[0], pairs.shape[1]))
