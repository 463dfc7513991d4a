"""Tokens into a head's slots, and out again."""

from numpy import float32 as f32

from .codecs import WIDEST, change_frame, decode_one, encode
from .memory import Layer, Tokens, index_of, read_counters, record_of, slot_of, table_row
from .simd import copy, floats, inner, ints, stack


@inner
def store_head(layer: Layer, k: Tokens, v: Tokens, counts: int, tokens: int, head: int) -> None:
    """Rotate, pack and store in one pass, and then advance the length."""
    row, own_head, vector = head // layer.heads, head % layer.heads, stack(WIDEST)
    length, slots = read_counters(layer, head)[0], layer.sinks + layer.recent
    end = length + (ints(counts)[row] + 0 if counts else tokens)
    if end > (min(layer.limit, ints(table_row(layer, row))[0] + 0) if layer.table else layer.limit):
        return
    for position in range(length, end):
        for is_key in (True, False):
            half, x = (layer.k, k) if is_key else (layer.v, v)
            index = index_of(x, row, own_head, position - length)
            source = x.vectors.codes + index * x.vectors.step
            # A token that its own chunk would overwrite is left out.
            if position < layer.pinned or position >= end - (layer.capacity - layer.pinned):
                record = record_of(layer, row, own_head, slot_of(position, layer.pinned, layer.capacity))
                if half.packed.scales:
                    decode_one(x.vectors, index, vector)
                    change_frame(layer, head, vector, is_key, True)
                    encode(half.packed, record, vector)
                else:
                    copy(half.packed.codes + record * half.packed.step, source, half.packed.size)
            if position < layer.sinks or position >= end - layer.recent:
                slot = head * slots + slot_of(position, layer.sinks, slots)
                copy(half.exact.codes + slot * half.exact.step, source, half.exact.size)
    ints(layer.counters)[3 * head] = end


@inner
def unpack_head(layer: Layer, positions: int, tokens: int, is_key: bool, largest: f32, out: int, head: int) -> None:
    """Fills a head of fp32 [batch, heads, tokens, dim] from int32 [batch, tokens] positions; zeros at -1."""
    row, half, vector = head // layer.heads, layer.k if is_key else layer.v, stack(WIDEST)
    floor, slots, dim, x = read_counters(layer, head)[1], layer.sinks + layer.recent, half.packed.dim, floats(vector)
    for token in range(tokens):
        position = ints(positions)[row * tokens + token] + 0
        if layer.sinks <= position < floor:
            slot = slot_of(position, layer.pinned, layer.capacity)
            decode_one(half.packed, record_of(layer, row, head % layer.heads, min(slot, layer.capacity - 1)), vector)
            change_frame(layer, head, vector, is_key, False)
            for i in range(dim):
                x[i] = largest if x[i] > largest else -largest if x[i] < -largest else x[i]
        else:
            slot = min(slot_of(position, layer.sinks, slots), slots - 1)
            decode_one(half.exact, head * slots + slot if position >= 0 and slots else -1, vector)
        copy(out + 4 * (head * tokens + token) * dim, vector, 4 * dim)
