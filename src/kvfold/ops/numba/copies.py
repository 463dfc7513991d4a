"""Tokens into a head's slots, and out again."""

from numpy import float32 as f32

from .codecs import WIDEST, apply_stats, decode_one, encode
from .memory import Layer, Tokens, entry, index_of, indexed, packed_from, read_lengths, slot_of
from .simd import copy, floats, inner, ints, stack


@inner
def store_head(layer: Layer, k: Tokens, v: Tokens, counts: int, tokens: int, head: int) -> None:
    """Rotate, pack and store in one pass, and then advance the length."""
    sequence, own_head, vector = head // layer.heads, head % layer.heads, stack(WIDEST)
    length, slots = read_lengths(layer, head)[0], layer.sinks + layer.recent
    end = length + (ints(counts)[sequence] + 0 if counts else tokens)
    if end > (min(layer.limit, ints(entry(layer.limits, layer, head))[0] + 0) if layer.limits.at else layer.limit):
        return
    for position in range(length, end):
        for is_key in (True, False):
            half, x = (layer.k, k) if is_key else (layer.v, v)
            index = index_of(x, sequence, own_head, position - length)
            source = x.vectors.codes + index * x.vectors.step
            # A token that its own chunk would overwrite is left out.
            if position < layer.pinned or position >= end - (layer.capacity - layer.pinned):
                target = packed_from(layer, half, head, slot_of(position, layer.pinned, layer.capacity))
                if half.packed.scales:
                    decode_one(x.vectors, index, vector)
                    apply_stats(layer, head, vector, is_key, True)
                    encode(target, vector)
                else:
                    copy(target.codes, source, target.size)
            if position < layer.sinks or position >= end - layer.recent:
                slot = indexed(layer.residual_index, layer, head) * slots + slot_of(position, layer.sinks, slots)
                copy(half.residual.codes + slot * half.residual.size, source, half.residual.size)
    if layer.advances:
        ints(entry(layer.lengths, layer, head))[0] = end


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
