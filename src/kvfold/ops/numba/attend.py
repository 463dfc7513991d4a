"""Decode attention. A plain tile of codes is read in place; any other is decoded into the L1 cache first."""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from ..state import GAIN, MEAN
from .codecs import WIDEST, change_frame, decode, decode_one, frame_row, rotate
from .memory import Layer, Tokens, Vectors, index_of, position_in, read_counters, record_of
from .products import MARKS, MASS, QUERY_SUM, SHIFT, TOP, accumulate, can_read_in_place, make_logits
from .simd import floats, inner, ints, longs, prefetch, save, splat, stack

# Its keys and values take half of an L1 cache, and it lies within any page.
TILE = 16
TILE_FLOATS, TILE_LONGS, TILE_LOGITS = TILE * WIDEST, 2 * TILE, 4 * TILE
LOG2E = 1 / math.log(2)


class Call(NamedTuple):
    q: Tokens
    k: Tokens
    v: Tokens
    has_own: int  # whether the queries come with keys and values, or theirs are stored
    counts: int
    tokens: int
    group: int
    splits: int
    width: int  # of a row in a part: the wider head size, rounded up to 16
    parts: int  # for each job and each four queries, `quad_floats` floats
    sink_logits: int
    out: int
    scale: float
    softcap: float  # 0 for none


def quad_floats(width: int) -> int:
    return 8 * width + MARKS // 4


_quad_floats = inner(quad_floats)


@inner
def _quad(call: Call, job: int, quad: int) -> int:
    return call.parts + 4 * (job * ((call.tokens * call.group + 3) // 4) + quad) * _quad_floats(call.width)


@inner
def attend_job(layer: Layer, call: Call, job: int) -> None:
    """One stretch of one head's slots. The first stretch also takes the exact tokens and the chunk's own."""
    head, split = job // call.splits, job % call.splits
    row, own_head = head // layer.heads, head % layer.heads
    length, floor = read_counters(layer, head)
    count = ints(call.counts)[row] + 0 if call.counts else call.tokens
    first = length if call.has_own else length - count
    tile, records, held = stack(TILE_FLOATS), stack(TILE_LONGS), stack(TILE_LONGS)

    slots, end = layer.sinks + layer.recent, min(length, layer.capacity if layer.window else floor)
    size = (end + call.splits * TILE - 1) // (call.splits * TILE) * TILE
    # With more queries, decoding once costs less than converting for each four.
    in_place = can_read_in_place(layer.k.packed) and can_read_in_place(layer.v.packed)
    in_place &= call.tokens * call.group <= 8 and not call.softcap
    for source in range(3 if split == 0 else 1):
        _load_queries(layer, call, job, source)
        if source == 0:
            keys, values, begin, stop = layer.k.packed, layer.v.packed, split * size, min(split * size + size, end)
        elif source == 1:
            keys, values, begin, stop = layer.k.exact, layer.v.exact, 0, min(slots, length)
        else:
            keys, values, begin, stop = call.k.vectors, call.v.vectors, 0, count * call.has_own
        for start in range(begin, stop, TILE):
            used, is_plain = min(TILE, stop - start), source != 2 and call.tokens == 1
            # Most tiles are a run of packed tokens that every query sees.
            is_run = source == 0 and not layer.window and start >= layer.sinks and start + used <= first
            if is_run and in_place and used == TILE:
                _attend_in_place(layer, call, job, record_of(layer, row, own_head, start))
                continue
            if is_run:
                record, is_plain = record_of(layer, row, own_head, start), True
                for i in range(used):
                    longs(held)[i], longs(records)[i] = start + i, record + i * layer.slot_step
            for i in range(0 if is_run else used):
                slot = start + i
                if source == 0:
                    position = position_in(slot, length, layer.pinned, layer.capacity)
                    is_live, record = layer.sinks <= position < floor, record_of(layer, row, own_head, slot)
                elif source == 1:
                    position = position_in(slot, length, layer.sinks, slots)
                    is_live, record = position < layer.sinks or position >= floor, head * slots + slot
                else:
                    position, is_live, record = length + slot, True, index_of(call.k, row, own_head, slot)
                is_live &= not layer.window or first - position < layer.window or position < layer.pinned
                longs(held)[i], longs(records)[i] = (position, record) if is_live else (-1, -1)
                is_plain &= is_live
            if used % 2:
                longs(held)[used], longs(records)[used], used, is_plain = -1, -1, used + 1, False
            _attend_tile(layer, call, job, keys, values, source == 2, tile, records, held, used, first, is_plain)
        if source == 0:
            for query in range(call.tokens * call.group):
                change_frame(layer, head, _quad(call, job, query // 4) + 4 * (query % 4) * call.width, False, False)


@inner
def _load_queries(layer: Layer, call: Call, job: int, source: int) -> None:
    """In base 2, and for packed keys in their frame. The first source also starts the sums."""
    head, dim, width = job // call.splits, layer.k.packed.dim, call.width
    for query in range((call.tokens * call.group + 3) // 4 * 4 if source < 2 else 0):
        quad, lane = _quad(call, job, query // 4), query % 4
        if source == 0 and lane == 0:
            for at in range(0, 4 * _quad_floats(width), 32):
                save(quad + at, splat(0.0))
            save(quad + 32 * width + TOP, splat(-1e38))
        vector, shift, total = quad + 4 * (4 + lane) * width, f32(0), 0.0
        if query < call.tokens * call.group:
            query_head = head % layer.heads * call.group + query % call.group
            decode_one(call.q.vectors, index_of(call.q, head // layer.heads, query_head, query // call.group), vector)
            x = floats(vector)
            for i in range(dim):
                x[i] *= f32(call.scale * LOG2E)
            if source == 0 and layer.frame:
                for i in range(dim):
                    shift += x[i] * floats(frame_row(layer, head, MEAN))[i]
                    x[i] *= floats(frame_row(layer, head, GAIN))[i]
                rotate(vector, dim, layer.k.block)
                for i in range(dim):
                    total += x[i]
        shifts, totals = floats(quad + 32 * width + SHIFT), floats(quad + 32 * width + QUERY_SUM)
        shifts[lane] = shifts[lane + 4] = shift
        totals[lane] = totals[lane + 4] = total


@inner
def _attend_in_place(layer: Layer, call: Call, job: int, record: int) -> None:
    """A whole tile of codes that every query sees."""
    logits, row, step = stack(TILE_LOGITS), 4 * call.width, layer.slot_step
    for x in (layer.k.packed, layer.v.packed):
        for at in range(0, TILE * x.step, 64):
            prefetch(x.codes + (record + 2 * TILE) * x.step + at)
    for index in range((call.tokens * call.group + 3) // 4):
        make_logits(layer.k.packed, 0, record, step, TILE, _quad(call, job, index), row, logits)
        accumulate(layer.v.packed, 0, record, step, TILE, _quad(call, job, index), row, logits)


@inner
def _attend_tile(
    layer: Layer, call: Call, job: int, keys: Vectors, values: Vectors, is_own: bool,
    tile: int, records: int, held: int, used: int, first: int, is_plain: bool,
) -> None:  # fmt: skip
    width, value_tile, logits = call.width, stack(TILE_FLOATS), stack(TILE_LOGITS)
    decode(keys, records, used, tile, width)
    if is_own:  # the values may have other strides
        head = job // call.splits
        for i in range(used):
            if longs(records)[i] >= 0:
                longs(records)[i] = index_of(call.v, head // layer.heads, head % layer.heads, longs(held)[i] - first)
    decode(values, records, used, value_tile, width)
    for index in range((call.tokens * call.group + 3) // 4):
        quad = _quad(call, job, index)
        make_logits(keys, tile, 0, 0, used, quad, 4 * width, logits)
        x = floats(logits)
        if call.softcap:
            for i in range(4 * used):
                x[i] = call.softcap * LOG2E * math.tanh(x[i] / (call.softcap * LOG2E))
        if not is_plain:
            for lane in range(4):
                query = first + (4 * index + lane) // call.group
                for i in range(used):
                    key = longs(held)[i]
                    if not 0 <= key <= query or (layer.window and query - key >= layer.window and key >= layer.pinned):
                        x[4 * i + lane] = -np.inf
        accumulate(values, value_tile, 0, 0, used, quad, 4 * width, logits)


@inner
def merge_head(layer: Layer, call: Call, head: int) -> None:
    """Writes fp32 [batch, tokens, query heads, dim]."""
    row, dim, width = head // layer.heads, layer.v.packed.dim, call.width
    count = ints(call.counts)[row] + 0 if call.counts else call.tokens
    jobs = range(head * call.splits, head * call.splits + call.splits)
    for query in range(call.tokens * call.group):
        token, query_head, lane = query // call.group, head % layer.heads * call.group + query % call.group, query % 4
        out = floats(call.out + 4 * ((row * call.tokens + token) * layer.heads * call.group + query_head) * dim)
        top = sink = floats(call.sink_logits)[query_head] * LOG2E if call.sink_logits else -np.inf
        for job in jobs:
            top = max(top, floats(_quad(call, job, query // 4))[8 * width + TOP // 4 + lane])
        mass = math.exp((sink - top) / LOG2E)
        for i in range(dim):
            out[i] = 0
        for job in jobs:
            part = floats(_quad(call, job, query // 4))
            weight = f32(math.exp((part[8 * width + TOP // 4 + lane] - top) / LOG2E))
            mass += weight * (part[8 * width + MASS // 4 + lane] + part[8 * width + MASS // 4 + 4 + lane])
            for i in range(dim):
                out[i] += weight * part[lane * width + i]
        for i in range(dim):
            out[i] = out[i] / f32(mass) if mass != 0 and token < count else f32(0)
