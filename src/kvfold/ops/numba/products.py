"""A quad's products with keys and with values, in fp32. Tokens are `step` bytes apart, and are floats or signed bytes.

A loop over codes also prefetches the next block, a little in each turn, so that memory is never idle.
"""

from typing import Any, NamedTuple

from .emitter import F32, I8, I16, I32, Emitter, Value, add_pairs, sum_fours
from .softmax import BIAS, DECAY, QUERIES, ROWS


class Block(NamedTuple):
    """Keys or values. In a kernel, the fields are ints."""

    at: Any
    step: Any
    dim: Any
    bits: Any  # of a code as it was stored
    per_byte: Any  # codes in a byte at `at`
    scales: Any
    ahead: Any  # the next block, as it is stored
    stride: Any  # and its step


def multiply_keys(e: Emitter, quad: Value, row: Value, logits: Value, used: Value, keys: Block, element: Any) -> None:
    tokens, size = e.lanes // 4, 4 if element is F32 else 1
    for i in e.loop(0, used, tokens):
        if element is I8:
            prefetch_tokens(e, keys, i, tokens)
        sums = [e.full(0.0)] * (4 * tokens)
        for channel in e.loop(0, keys.dim, e.lanes, sums):
            queries = [e.load(quad + row * (QUERIES + query) + channel * 4) for query in range(4)]
            for token in range(tokens):
                key = _read(e, keys.at + (i + token) * keys.step + channel * size, element)
                for query in range(4):
                    sums[4 * token + query] = queries[query].fma(key, sums[4 * token + query])
        by_token = [sum_fours(sums[first : first + 4]) for first in range(0, len(sums), 4)]
        e.store(logits + i * 16, add_pairs(by_token, [lane for lane in range(2 * e.lanes) if lane % 8 < 4], 4))


def add_values(e: Emitter, quad: Value, row: Value, weights: Value, used: Value, values: Block, element: Any) -> None:
    """Two vectors of channels at a time. Those past `dim` are read too, and land in the rows' padding."""
    size = 4 if element is F32 else 1
    for channel in e.loop(0, values.dim, 2 * e.lanes):
        sums = [e.full(0.0)] * 8
        for i in e.loop(0, used, 2, sums):
            if element is I8:
                e.prefetch(share_ahead(values, channel, 2) + i * values.stride)
            for token in (i, i + 1):
                at = values.at + token * values.step + channel * size
                pair = [_read(e, at + half * e.lanes * size, element) for half in range(2)]
                for query in range(4):
                    weight = e.broadcast(weights + token * 16 + 4 * query)
                    for half in range(2):
                        sums[2 * query + half] = weight.fma(pair[half], sums[2 * query + half])
        for index, total in enumerate(sums):
            add_to_row(e, quad, row, index // 2, channel + index % 2 * e.lanes, total)


def add_to_row(e: Emitter, quad: Value, row: Value, query: int, channel: Value, total: Value) -> None:
    decay, bias = (e.broadcast(quad + row * ROWS + (field + 4 * query)) for field in (DECAY, BIAS))
    target = quad + row * query + channel * 4
    e.store(target, e.load(target).fma(decay, total + bias))


def prefetch_tokens(e: Emitter, block: Block, first: Value, tokens: int) -> None:
    for at in e.loop(0, block.dim * block.bits >> 3, 64):
        for token in range(tokens):
            e.prefetch(block.ahead + (first + token) * block.stride + at)


def share_ahead(block: Block, channel: Value, tokens: int) -> Value:
    """A pass over some channels prefetches a like share of the bytes of each few `tokens`. This is where it starts."""
    at = channel * tokens
    return block.ahead + at // block.dim * block.stride + (at % block.dim * block.bits >> 3)


def widen(e: Emitter, out: Value, used: Value, codes: Block, bits: int) -> None:
    """Give each code a byte, in rows of `dim`, which is a multiple of 16. For fp32, the bytes are signed."""
    most = 8 * e.lanes
    whole = codes.dim & -most
    for i in e.loop(0, used, 1):
        source, target = codes.at + i * codes.step, out + i * codes.dim
        for start, stop, count in ((0, whole, most), (whole, codes.dim, 16)):
            for channel in e.loop(start, stop, count):
                x = e.load(source + channel // (8 // bits), I8, count * bits // 8)
                if bits == 4:
                    x = x.convert("zext", I16)
                    x = (x | x << 4) & 0x0F0F
                elif bits == 2:
                    x = x.convert("zext", I32)
                    x = x | x << 12
                    x = (x | x << 6) & 0x03030303
                e.store(target + channel, x if e.has_vnni else x.view(I8) + -(2 ** (bits - 1)))


def _read(e: Emitter, address: Value, element: Any) -> Value:
    x = e.load(address, element)
    return x if element is F32 else x.convert("sext", I32).to_float()
