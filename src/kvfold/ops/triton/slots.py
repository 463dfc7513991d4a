"""A decode step's attention over a range of slots, straight from their codes.

A head's queries share one tile, so its bytes are read once. Keys are the left operand of the products, since a
tensor core wants 16 rows but only 8 columns. No key or value tile is ever scaled: key scales multiply the logits,
value scales the weights, and offsets are sums.
"""

import triton
import triton.language as tl

from .addresses import KEYS, VALUES, page_of, place_in_page, place_of, position_in
from .codecs import load_scales, load_words, plane_of, plane_unit, planes_of, words_of
from .common import EXACT, FP8, LOG2E, LOWEST, T, capped, padded, product, visible
from .online import PEAK, exponentiate, store_partial
from .prefetch import prefetch
from .queries import load_queries, query_planes


@triton.jit
def attend_slots(
    state: T, queries: T, partials: T, stride: T, head: T, length: T, quantized_end: T, start: T, stop: T, capacity: T,
    scale: T, softcap: T, SPEC: tl.constexpr, GROUP: tl.constexpr, SEES_ALL: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Write one partial, which is rotated as the values are."""
    rows: tl.constexpr = PLAN.rows
    block: tl.constexpr = PLAN.block
    is_packed: tl.constexpr = SPEC.k.kind != EXACT
    key_width: tl.constexpr = padded(words_of(SPEC.k.dim, SPEC.k.bits)) * planes_of(SPEC.k.bits)
    value_planes: tl.constexpr = planes_of(SPEC.v.bits)
    value_words: tl.constexpr = padded(words_of(SPEC.v.dim, SPEC.v.bits))
    if SPEC.page > 0:
        page = page_of(state, head, start, capacity, SPEC)
    if is_packed:  # the first tile travels while the queries are rotated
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
    steps = index.to(tl.int64)
    for tile in range(start, stop, block):
        if SPEC.window > 0:
            held = position_in(tile + index, length, SPEC.pinned, capacity)
            live = (held >= SPEC.sinks) & (held < quantized_end) & ((first - held < SPEC.window) | (held < SPEC.pinned))
        else:
            held = tile + index
            live = (index >= SPEC.sinks - tile) & (index < stop - tile)
        if SPEC.page == 0:
            place = place_of(state, head, tile, capacity, SPEC)
        else:
            # A tile lies in one page. Looking up the next one now keeps that load out of the codes' pipeline.
            place = place_in_page(head, page, tile, SPEC)
            page = page_of(state, head, tile + block, capacity, SPEC)
        # Any code is a finite number, so dead ones may be read; it is their scales that must be masked.
        read = index < stop - tile if is_packed else live
        if PLAN.unmasked:
            read = tl.full((block,), True, tl.int1)

        words = load_words(state.k, place, steps, read, KEYS, SPEC, False)
        logits = tl.zeros((block, rows), tl.float32)
        for plane in tl.static_range(planes_of(SPEC.k.bits)):
            keys = plane_of(words, plane, SPEC.k.kind, SPEC.k.bits, halves).to(q_planes[plane].dtype)
            logits = product(keys, q_planes[plane], logits)
        bias = tl.where(live, 0.0, -float("inf"))[:, None]
        rest = bias if softcap is None else shift[None, :]
        if is_packed:
            key_scale, key_offset = load_scales(state.k, place, steps, live, KEYS, SPEC)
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
            value_scale, value_offset = load_scales(state.v, place, steps, live, VALUES, SPEC)
            if SPEC.v.kind != FP8:
                offsets = offsets * decay[None, :] + _fold(weights * value_offset[:, None], lanes)
            wider = tl.maximum(widest, tl.max(value_scale))
            inverse = 1.0 / wider
            weights *= (value_scale * inverse * PEAK)[:, None]
            decay, widest = decay * tl.where(wider == widest, 1.0, widest * inverse), wider
        words = load_words(state.v, place, steps, read, VALUES, SPEC, True)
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
