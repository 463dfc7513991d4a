"""Decode attention. Codes that every query sees are multiplied as they are; other tokens are decoded into L1 first."""

import math
from typing import NamedTuple

import numpy as np
from numba import types
from numpy import float32 as f32

from ..state import GAIN, MEAN
from . import blocks
from .codecs import WIDEST, apply_stats, decode, decode_one, rotate, stats_row
from .memory import Layer, Tokens, Vectors, index_of, indexed, packed_from, position_in, read_lengths
from .runs import PADDED, attend_run, has_plain_codes
from .simd import INT, LANES, floats, inner, ints, longs, operation, save, splat, stack
from .softmax import FIELDS, QUERIES, QUERY_SUM, ROW_MAX, ROW_SUM, ROWS, SHIFT
from .target import TARGET

# At size 256 its decoded keys and values take half of an L1 cache, and it lies within any page.
TILE = 16
TILE_FLOATS, TILE_LONGS, TILE_LOGITS = TILE * WIDEST, 2 * TILE, 4 * TILE
# With more queries, decoding once costs less than converting codes to floats for each four.
MOST_QUERIES = 2**31 if TARGET.has_vnni else 8
LOG2E = 1 / math.log(2)

make_logits, accumulate = map(operation(types.void(*[INT] * 6)), (blocks.make_logits, blocks.accumulate))


class Call(NamedTuple):
    q: Tokens
    k: Tokens
    v: Tokens
    has_own: int  # whether the queries come with keys and values, or theirs are stored
    counts: int
    tokens: int
    group: int
    heads: int  # of all sequences
    # A store has no use for the rest.
    splits: int = 0
    width: int = 0  # of a row in a partial: the wider head size, rounded up to PADDED
    partials: int = 0  # for each job and each four queries, `quad_floats` floats
    sink_logits: int = 0
    out: int = 0
    lse: int = 0
    scale: float = 0.0
    softcap: float = 0.0  # 0 for none


def quad_floats(width: int) -> int:
    return ROWS * width + FIELDS // 4


_quad_floats = inner(quad_floats)


@inner
def _quad(call: Call, job: int, quad: int) -> int:
    return call.partials + 4 * (job * ((call.tokens * call.group + 3) // 4) + quad) * _quad_floats(call.width)


@inner
def _window_start(layer: Layer, query: int) -> int:
    """The oldest position in a query's window."""
    return query - (query % layer.window if layer.chunked else layer.window - 1) if layer.window else 0


@inner
def attend_job(layer: Layer, call: Call, job: int) -> None:
    """One range of one head's slots. The first range also takes the residual tokens and the chunk's own."""
    head, split = job % call.heads, job // call.heads
    sequence, own_head = head // layer.heads, head % layer.heads
    length, quantized_end = read_lengths(layer, head)
    count = ints(call.counts)[sequence] + 0 if call.counts else call.tokens
    first = length if call.has_own else length - count
    oldest, oldest_for_all = _window_start(layer, first), _window_start(layer, first + count - 1)
    tile, records, held = stack(TILE_FLOATS), stack(TILE_LONGS), stack(TILE_LONGS)

    slots, end = layer.sinks + layer.recent, min(length, layer.capacity if layer.window else quantized_end)
    size = (end + call.splits * TILE - 1) // (call.splits * TILE) * TILE
    in_place = has_plain_codes(layer.k.packed) and has_plain_codes(layer.v.packed)
    in_place &= count * call.group <= MOST_QUERIES and not call.softcap
    has_codes = quantized_end > layer.sinks
    if not has_codes:
        _start_sums(call, job, count)
    for source in range(0 if has_codes else 1, 3 if split == 0 else 1):
        _load_queries(layer, call, job, count, source)
        if source == 0:
            keys, values, begin, stop = layer.k.packed, layer.v.packed, split * size, min(split * size + size, end)
        elif source == 1:
            keys, values, begin, stop = layer.k.residual, layer.v.residual, 0, min(slots, length)
        else:
            keys, values, begin, stop = call.k.vectors, call.v.vectors, 0, count * call.has_own
        done = begin
        for start in range(begin, stop if count else begin, TILE):
            if start < done:
                continue
            used, is_plain = min(TILE, stop - start), source != 2 and count == 1
            if source == 0:
                keys, values = packed_from(layer, layer.k, head, start), packed_from(layer, layer.v, head, start)
            # Most tiles are in a run of packed tokens that every query sees.
            position = position_in(start, length, layer.pinned, layer.capacity) if source == 0 else -1
            run = min(stop - start, min(first, quantized_end) - position)
            is_run = position >= layer.sinks and run >= used
            is_run &= not layer.window or (start >= layer.pinned and position >= oldest_for_all)
            if is_run and in_place and used == TILE:
                done, quads = start + run // TILE * TILE, (count * call.group + 3) // 4
                attend_run(layer, head, _quad(call, job, 0), quads, 4 * call.width, start, done)
                continue
            if is_run:
                is_plain = True
                for i in range(used):
                    longs(held)[i], longs(records)[i] = position + i, i
            for i in range(0 if is_run else used):
                slot = start + i
                if source == 0:
                    position = position_in(slot, length, layer.pinned, layer.capacity)
                    is_live, record = layer.sinks <= position < quantized_end, i
                elif source == 1:
                    position = position_in(slot, length, layer.sinks, slots)
                    is_live = position < layer.sinks or position >= quantized_end
                    record = indexed(layer.residual_index, layer, head) * slots + slot
                else:
                    position, is_live, record = length + slot, True, index_of(call.k, sequence, own_head, slot)
                is_live &= not layer.window or position >= oldest or position < layer.pinned
                longs(held)[i], longs(records)[i] = (position, record) if is_live else (-1, -1)
                is_plain &= is_live
            while used % 4:
                longs(held)[used], longs(records)[used], used, is_plain = -1, -1, used + 1, False
            _attend_tile(layer, call, job, count, keys, values, source == 2, tile, records, held, used, first, is_plain)
        if source == 0:
            for query in range(count * call.group):
                apply_stats(layer, head, _quad(call, job, query // 4) + 4 * (query % 4) * call.width, False, False)


@inner
def _start_sums(call: Call, job: int, count: int) -> None:
    for index in range((count * call.group + 3) // 4):
        quad = _quad(call, job, index)
        for at in range(0, 4 * _quad_floats(call.width), 4 * LANES):
            save(quad + at, splat(0.0))
        for lane in range(4):
            floats(quad + 4 * ROWS * call.width + ROW_MAX)[lane] = -1e38


@inner
def _load_queries(layer: Layer, call: Call, job: int, count: int, source: int) -> None:
    """In base 2, and for packed keys rotated as they were. The first source also starts the sums."""
    if source == 0:
        _start_sums(call, job, count)
    head, dim, width = job % call.heads, layer.k.packed.dim, call.width
    for query in range((count * call.group + 3) // 4 * 4 if source < 2 else 0):
        quad, lane = _quad(call, job, query // 4), query % 4
        fields = floats(quad + 4 * (ROWS * width + lane))
        vector, shift, total = quad + 4 * (QUERIES + lane) * width, f32(0), 0.0
        if query < count * call.group:
            query_head = head % layer.heads * call.group + query % call.group
            decode_one(call.q.vectors, index_of(call.q, head // layer.heads, query_head, query // call.group), vector)
            x = floats(vector)
            for i in range(dim):
                x[i] *= f32(call.scale * LOG2E)
            if source == 0 and layer.quant_stats:
                for i in range(dim):
                    shift += x[i] * floats(stats_row(layer, head, MEAN))[i]
                    x[i] *= floats(stats_row(layer, head, GAIN))[i]
                rotate(vector, dim, layer.k.block)
                for i in range(dim):
                    total += x[i]
        fields[SHIFT // 4], fields[QUERY_SUM // 4] = shift, total


@inner
def _attend_tile(
    layer: Layer, call: Call, job: int, count: int, keys: Vectors, values: Vectors, is_own: bool,
    tile: int, records: int, held: int, used: int, first: int, is_plain: bool,
) -> None:  # fmt: skip
    width, value_tile, logits = call.width, stack(TILE_FLOATS), stack(TILE_LOGITS)
    decode(keys, records, used, tile, width)
    if is_own:  # the values may have other strides
        head = job % call.heads
        for i in range(used):
            if longs(records)[i] >= 0:
                longs(records)[i] = index_of(call.v, head // layer.heads, head % layer.heads, longs(held)[i] - first)
    for i in range(used if values.dim % PADDED else 0):  # what the stack held might be subnormal, and so slow
        save(value_tile + 4 * (i * width + values.dim // PADDED * PADDED + LANES), splat(0.0))
    decode(values, records, used, value_tile, width)
    for index in range((count * call.group + 3) // 4):
        quad = _quad(call, job, index)
        make_logits(quad, 4 * width, logits, used, tile, keys.dim)
        x = floats(logits)
        if call.softcap:
            for i in range(4 * used):
                x[i] = call.softcap * LOG2E * math.tanh(x[i] / (call.softcap * LOG2E))
        if not is_plain:
            for lane in range(4):
                query = first + (4 * index + lane) // call.group
                oldest = _window_start(layer, query)
                for i in range(used):
                    key = longs(held)[i]
                    if not 0 <= key <= query or layer.pinned <= key < oldest:
                        x[4 * i + lane] = -np.inf
        accumulate(quad, 4 * width, logits, used, value_tile, values.dim)


@inner
def merge_head(layer: Layer, call: Call, head: int) -> None:
    """Writes fp32 [sequences, tokens, query heads, dim], or its flat form."""
    sequence, dim, width = head // layer.heads, layer.v.packed.dim, call.width
    count = ints(call.counts)[sequence] + 0 if call.counts else call.tokens
    first = ints(call.q.starts)[sequence] + 0 if call.q.starts else sequence * call.tokens
    for query in range((count if call.q.starts else call.tokens) * call.group):
        token, query_head, lane = query // call.group, head % layer.heads * call.group + query % call.group, query % 4
        target = (first + token) * layer.heads * call.group + query_head
        out = floats(call.out + 4 * target * dim)
        jobs = range(head, call.heads * call.splits if token < count else 0, call.heads)
        sink = floats(call.sink_logits)[query_head] * LOG2E if call.sink_logits else -np.inf
        row_max, fields = max(sink, -1e38), ROWS * width + lane
        for job in jobs:
            row_max = max(row_max, floats(_quad(call, job, query // 4))[fields + ROW_MAX // 4])
        row_sum = math.exp((sink - row_max) / LOG2E)
        for i in range(dim):
            out[i] = 0
        for job in jobs:
            partial = floats(_quad(call, job, query // 4))
            weight = f32(math.exp((partial[fields + ROW_MAX // 4] - row_max) / LOG2E))
            row_sum += weight * partial[fields + ROW_SUM // 4]
            for i in range(dim):
                out[i] += weight * partial[lane * width + i]
        for i in range(dim):
            out[i] = out[i] / f32(row_sum) if row_sum != 0 else f32(0)
        if call.lse:
            floats(call.lse)[target] = row_max / LOG2E + np.log(row_sum)
