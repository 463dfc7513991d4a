"""A quad's products with 8- or 4-bit codes, as integer dot products: the codes are never converted to floats.

Queries and weights are rounded to 24 bits, as many as an fp32 has, and split into three signed bytes, their digits.
Each digit has its own exact int32 sums. That takes three instructions where fp32 takes four and a conversion.
Codes must be unsigned here, so the sums start from minus their product with the middle code.
"""

from .emitter import I8, I32, Emitter, Value, join, sum_fours
from .products import Block, add_to_row, prefetch_tokens, share_ahead
from .softmax import DIGITS, QUERIES, QUERY_SCALE, ROWS, largest, middle_code

# A little under the largest number that three signed digits can hold.
_TOP = float(0x7F7F00)
# With a smaller maximum, the scale would be subnormal.
_LEAST = 2.0**-103
_TRANSPOSED = [lane % 4 * 4 + lane // 4 for lane in range(16)]


def split_queries(e: Emitter, quad: Value, row: Value, dim: Value, per_byte: int) -> None:
    """The digits lie as [dim / 16, 3 digits, 4 queries, 16 channels], in the order that `_unpack` gives the keys."""
    for query in e.loop(0, dim.like(4), 1):
        source, found = quad + row * (query + QUERIES), [e.full(_LEAST)]
        for channel in e.loop(0, dim, 16, found):
            found[0] = e.load(source + channel * 4).call("llvm.fabs.v16f32").at_least(found[0])
        scale = found[0].fold(Value.at_least, 1) / _TOP
        for channel in e.loop(0, dim, 16 * per_byte):
            x = e.load(source + channel * 4, lanes=16 * per_byte)
            for part in range(per_byte):
                digits = _digits(x.pick(range(part, x.lanes, per_byte)) / scale.repeat(16))
                for digit in range(3):
                    target = quad + row * DIGITS + channel * 12 + query * 16 + 64 * (3 * part + digit)
                    e.store(target, digits.pick(range(digit, 64, 4)))
        e.store(quad + row * ROWS + QUERY_SCALE + query * 4, scale)


def multiply_keys(e: Emitter, quad: Value, row: Value, logits: Value, used: Value, keys: Block, per_byte: int) -> None:
    """Each 128 bits of a vector are one query's, and all get the same 16 bytes of a key."""
    scale = e.broadcast(quad + row * ROWS + QUERY_SCALE, 4)
    starts = _starts(e, quad + row * DIGITS, keys.dim * 12, 3, keys.bits)
    for i in e.loop(0, used, 4):
        prefetch_tokens(e, keys, i, 4)
        sums = starts * 4
        for at in e.loop(0, keys.dim // per_byte, 16, sums):
            digits = [e.load(quad + row * DIGITS + at * (12 * per_byte) + 64 * n, I32) for n in range(3 * per_byte)]
            for token in range(4):
                parts = _unpack(e.broadcast(keys.at + (i + token) * keys.step + at, 4, I32), per_byte)
                for n, digit in enumerate(digits):
                    sums[3 * token + n % 3] = _dot(sums[3 * token + n % 3], parts[n // 3], digit)
        by_query = sum_fours([_number(*sums[3 * token : 3 * token + 3]) for token in range(4)])
        e.store(logits + i * 16, by_query.pick(_TRANSPOSED) * scale)


def add_values(e: Emitter, quad: Value, row: Value, weights: Value, used: Value, values: Block, per_byte: int) -> None:
    """Each lane is a channel, and holds its codes of four tokens. Channels past `dim` land in the rows' padding."""
    scale, starts = _split_weights(e, weights, used), e.stack(64)
    e.store(starts, *_starts(e, weights, used * 16, 1, values.bits))
    order, words = e.opaque(_TRANSPOSED * 4), 8 // per_byte
    for channel in e.loop(0, values.dim, 32):
        sums = [e.broadcast(starts + 4 * index, 1, I32) for index in range(12)] * 2
        ahead = [share_ahead(values, channel + first, 4) for first in range(0, 32, 16 * per_byte)]
        for i in e.loop(0, used, 4, sums):
            for line in ahead:
                e.prefetch(line + i * values.stride)
            at = values.at + channel // per_byte
            rows = join([e.load(at + (i + token) * values.step, I32, words) for token in range(4)])
            runs = (
                rows.pick(lane % 4 * words + lane // 4 + first for lane in range(16)) for first in range(0, words, 4)
            )
            codes = [part for run in runs for part in _unpack(_interleave(run, order), per_byte)]
            for index in range(12):
                digit = e.broadcast(weights + i * 16 + 4 * index, 1, I32)
                for half in range(2):
                    sums[12 * half + index] = _dot(sums[12 * half + index], codes[half], digit)
        for query in range(4):
            both = join([_number(*sums[first : first + 3]) for first in (3 * query, 12 + 3 * query)])
            for first in (0, 16):
                total = both.pick(n % per_byte * 16 + n // per_byte for n in range(first, first + 16))
                add_to_row(e, quad, row, query, channel + first, total * scale.pick([query] * 16))


def _unpack(x: Value, per_byte: int) -> list[Value]:
    """Two codes in a byte become the even channels and the odd ones."""
    return [x] if per_byte == 1 else [x & 0x0F0F0F0F, x >> 4 & 0x0F0F0F0F]


def _interleave(x: Value, order: Value) -> Value:
    """In each 128 bits, four bytes of each of four tokens become four tokens of each byte."""
    # Given a plain shuffle, LLVM merges it with the one before, into twice the instructions on a CPU without VBMI.
    return x.view(I8).call("llvm.x86.avx512.pshuf.b.512", order).view(I32)


def _split_weights(e: Emitter, weights: Value, used: Value) -> Value:
    """In place, to [used / 4, 4 queries, 3 digits, 4 tokens] and 16 spare bytes each. Returns the queries' scales."""
    scale = largest(e, weights, used, e.full(_LEAST)) / _TOP
    inverse = (scale.like(1.0) / scale).repeat(16)
    order = [16 * token + 4 * query + digit for query in range(4) for digit in range(3) for token in range(4)]
    for i in e.loop(0, used, 4):
        e.store(weights + i * 16, _digits(e.load(weights + i * 16) * inverse).pick(order + order[:16]))
    return scale


def _starts(e: Emitter, digits: Value, size: Value, vectors: int, bits: Value) -> list[Value]:
    """Minus the middle code's products with `size` bytes of digits, as sums for each of a few `vectors` in turn."""
    middle, sums = middle_code(e, bits) * 0x01010101, [e.full(0, I32)] * vectors
    for at in e.loop(0, size, 64 * vectors, sums):
        sums[:] = [_dot(x, middle, e.load(digits + at + 64 * index, I32)) for index, x in enumerate(sums)]
    return [x * -1 for x in sums]


def _digits(x: Value) -> Value:
    """The first three bytes of each lane, from the lowest. Adding 128 to each makes the carries that signs need.

    A NaN gets any digits: it reaches the output through QUERY_SUM or BIAS.
    """
    whole = x.at_least(-2 * _TOP).call("llvm.rint.v16f32").convert("fptosi", I32)
    return (whole + 0x808080 ^ 0x808080).view(I8)


def _number(low: Value, middle: Value, high: Value) -> Value:
    return ((high << 8) + middle).to_float().fma(256.0, low.to_float())


def _dot(total: Value, codes: Value, digits: Value) -> Value:
    return total.call("llvm.x86.avx512.vpdpbusd.512", codes, digits)
