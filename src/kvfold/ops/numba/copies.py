"""Tokens into a head's slots, and out again."""

from numpy import float32 as f32

from .calibrate import settle_head
from .codecs import WIDEST, apply_stats, decode_one, encode
from .memory import Layer, Tokens, Vectors, entry, index_of, indexed, packed_from, read_lengths, slot_of
from .simd import copy, floats, inner, ints, stack


@inner
def store_head(layer: Layer, q: Tokens, k: Tokens, v: Tokens, counts: int, tokens: int, group: int, head: int) -> None:
    """Settle the statistics, pack and store, and then advance the length. Without queries, `group` is 0."""
    sequence, own_head = head // layer.heads, head % layer.heads
    length, slots = read_lengths(layer, head)[0], layer.sinks + layer.recent
    end = length + (ints(counts)[sequence] + 0 if counts else tokens)
    if end > (min(layer.limit, ints(entry(layer.limits, layer, head))[0] + 0) if layer.limits.at else layer.limit):
        return
    residual = indexed(layer.residual_index, layer, head) * slots
    if layer.measures and settle_head(layer, q, k, group, end - length, head):
        # The codes of these keys were made before there were statistics, and have never been read.
        for position in range(layer.sinks, length):
            _pack(layer, head, True, layer.k.residual, residual + position, position, length)
    for position in range(length, end):
        for is_key in (True, False):
            half, x = (layer.k, k) if is_key else (layer.v, v)
            index = index_of(x, sequence, own_head, position - length)
            _pack(layer, head, is_key, x.vectors, index, position, end)
            if position < layer.sinks or position >= end - layer.recent:
                slot, source = (
                    residual + slot_of(position, layer.sinks, slots),
                    x.vectors.codes + index * x.vectors.step,
                )
                copy(half.residual.codes + slot * half.residual.size, source, half.residual.size)
    if layer.advances:
        ints(entry(layer.lengths, layer, head))[0] = end


@inner
def _pack(layer: Layer, head: int, is_key: bool, x: Vectors, index: int, position: int, end: int) -> None:
    """Vector `index` of `x`, unless the tokens up to `end` would overwrite it."""
    if layer.pinned <= position < end - (layer.capacity - layer.pinned):
        return
    half, vector = layer.k if is_key else layer.v, stack(WIDEST)
    target = packed_from(layer, half, head, slot_of(position, layer.pinned, layer.capacity))
    if half.packed.scales:
        decode_one(x, index, vector)
        apply_stats(layer, head, vector, is_key, True)
        encode(target, vector)
    else:
        copy(target.codes, x.codes + index * x.step, target.size)


@inner
def unpack_head(
    layer: Layer, positions: int, sharing: int, tokens: int, is_key: bool, largest: f32, out: int, head: int
) -> None:
    """Fills a head of fp32 [sequences, heads, tokens, dim]. `sharing` heads have the same int32 positions."""
    half, vector, slots = layer.k if is_key else layer.v, stack(WIDEST), layer.sinks + layer.recent
    quantized_end, dim, x = read_lengths(layer, head)[1], half.packed.dim, floats(vector)
    for token in range(tokens):
        position = ints(positions)[head // sharing * tokens + token] + 0
        if layer.sinks <= position < quantized_end:
            slot = min(slot_of(position, layer.pinned, layer.capacity), layer.capacity - 1)
            decode_one(packed_from(layer, half, head, slot), 0, vector)
            apply_stats(layer, head, vector, is_key, False)
            for i in range(dim):
                x[i] = largest if x[i] > largest else -largest if x[i] < -largest else x[i]
        else:
            slot = min(slot_of(position, layer.sinks, slots), slots - 1)
            slot += indexed(layer.residual_index, layer, head) * slots
            decode_one(half.residual, slot if position >= 0 and slots else -1, vector)
        copy(out + 4 * (head * tokens + token) * dim, vector, 4 * dim)
