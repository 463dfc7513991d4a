"""A quad's products with 8-bit codes, as integer dot products: the codes are never converted to floats.

Queries and weights are rounded to 24 bits, as many as an fp32 has, and split into three signed bytes, their digits.
Each digit has its own int32 sums, which are exact. That takes three instructions where fp32 takes four and a conversion.
Sums start from minus their product with the middle code, so that no large terms are left to cancel in fp32.
"""

from .emitter import I8, I32, Emitter, Value, join, sum_fours
from .products import Block, add_to_row, prefetch_tokens, share_ahead
from .softmax import DIGITS, QUERIES, QUERY_SCALE, ROWS, largest

# The most tokens in a block. Up to 256, their sums would fit an int32.
BLOCK = 64
# A little under the largest number that three signed digits can hold.
_TOP = float(0x7F7F00)
# With a smaller maximum, the scale would be subnormal.
_LEAST = 2.0**-103


def split_queries(e: Emitter, quad: Value, row: Value, dim: Value) -> None:
    """The digits lie as [dim / 16, 3 digits, 4 queries, 16 channels]."""
    for query in e.loop(0, dim.like(4), 1):
        source = quad + row * (query + QUERIES)
        found = [e.full(_LEAST).repeat(16)]
        for channel in e.loop(0, dim, 16, found):
            found[0] = e.load(source + channel * 4, lanes=16).call("llvm.fabs.v16f32").at_least(found[0])
        scale = found[0].fold(Value.at_least, 1) / _TOP
        for channel in e.loop(0, dim, 16):
            digits = _digits(e.load(source + channel * 4, lanes=16) / scale.repeat(16))
            for digit in range(3):
                target = quad + row * DIGITS + channel * 12 + query * 16 + 64 * digit
                e.store(target, digits.pick(range(digit, 64, 4)))
        e.store(quad + row * ROWS + QUERY_SCALE + query * 4, scale)


def middle_code(e: Emitter, bits: Value) -> Value:
    return (bits.like(1) << bits - 1).convert("trunc", I32).view(I32).repeat(e.lanes)


def multiply_keys(e: Emitter, quad: Value, row: Value, logits: Value, used: Value, keys: Block) -> None:
    """Each 128 bits of a vector are one query's, and all get the same 16 channels of a key."""
    scale = e.load(quad + row * ROWS + QUERY_SCALE, lanes=4).repeat(16)
    starts = _starts(e, quad + row * DIGITS, keys.dim * 12, 192, keys.bits)
    for i in e.loop(0, used, 4):
        prefetch_tokens(e, keys, i, 4)
        by_query = []
        for first in range(0, 64, 4 * e.lanes):
            sums = [e.load(starts + (64 * digit + first), I32) for digit in range(3)] * 4
            for channel in e.loop(0, keys.dim, 16, sums):
                at = quad + row * DIGITS + channel * 12 + first
                digits = [e.load(at + 64 * digit, I32) for digit in range(3)]
                for token in range(4):
                    codes = e.broadcast(keys.at + (i + token) * keys.step + channel, 4, I32)
                    for digit in range(3):
                        sums[3 * token + digit] = _dot(sums[3 * token + digit], codes, digits[digit])
            by_query.append(sum_fours([_number(*sums[3 * token : 3 * token + 3]) for token in range(4)]))
        e.store(logits + i * 16, join(by_query).pick(lane % 4 * 4 + lane // 4 for lane in range(16)) * scale)


def add_values(e: Emitter, quad: Value, row: Value, weights: Value, used: Value, values: Block) -> None:
    """Each lane is a channel, and holds its codes of four tokens. Channels past `dim` land in the rows' padding."""
    scale = _split_weights(e, weights, used)
    starts = _starts(e, weights, used * 16, 64, values.bits)
    vectors = e.lanes // 8  # AVX-512 has the registers for 24 sums
    count = vectors * e.lanes
    for channel in e.loop(0, values.dim, count):
        sums = [e.broadcast(starts + 4 * index, 1, I32) for index in range(12)] * vectors
        ahead = [share_ahead(values, channel + 16 * line, 4) for line in range(vectors)]
        for i in e.loop(0, used, 4, sums):
            for line in ahead:
                e.prefetch(line + i * values.stride)
            rows = join([e.load(values.at + (i + token) * values.step + channel, I8, count) for token in range(4)])
            codes = [
                rows.pick(byte % 4 * count + byte // 4 + first for byte in range(4 * e.lanes)).view(I32)
                for first in range(0, count, e.lanes)
            ]
            for index in range(12):
                digit = e.broadcast(weights + i * 16 + 4 * index, 1, I32)
                for n in range(vectors):
                    sums[12 * n + index] = _dot(sums[12 * n + index], codes[n], digit)
        for index in range(4 * vectors):
            total = _number(*sums[3 * index : 3 * index + 3]) * scale.pick([index % 4] * e.lanes)
            add_to_row(e, quad, row, index % 4, channel + index // 4 * e.lanes, total)


def _split_weights(e: Emitter, weights: Value, used: Value) -> Value:
    """In place, to [used / 4, 4 queries, 3 digits, 4 tokens] and 16 spare bytes each. Returns the queries' scales."""
    scale = largest(e, weights, used, e.full(_LEAST)) / _TOP
    inverse = (scale.like(1.0) / scale).repeat(16)
    order = [16 * token + 4 * query + digit for query in range(4) for digit in range(3) for token in range(4)]
    for i in e.loop(0, used, 4):
        e.store(weights + i * 16, _digits(e.load(weights + i * 16, lanes=16) * inverse).pick(order + order[:16]))
    return scale


def _starts(e: Emitter, digits: Value, size: Value, step: int, bits: Value) -> Value:
    """The address of `step` bytes of sums: minus the middle code's products with `size` bytes of digits."""
    starts, middle, offsets = e.stack(step), middle_code(e, bits) * 0x01010101, range(0, step, 4 * e.lanes)
    sums = [e.full(0, I32) for _ in offsets]
    for at in e.loop(0, size, step, sums):
        sums[:] = [_dot(x, middle, e.load(digits + at + offset, I32)) for x, offset in zip(sums, offsets, strict=True)]
    for x, offset in zip(sums, offsets, strict=True):
        e.store(starts + offset, x * -1)
    return starts


def _digits(x: Value) -> Value:
    """The first three bytes of each lane, from the lowest. Adding 128 to each makes the carries that signs need.

    A NaN gets any digits: it reaches the output through QUERY_SUM or BIAS.
    """
    whole = x.at_least(-2 * _TOP).call("llvm.rint.v16f32").convert("fptosi", I32)
    return (whole + 0x808080 ^ 0x808080).view(I8)


def _number(low: Value, middle: Value, high: Value) -> Value:
    return ((high << 8) + middle).to_float().fma(256.0, low.to_float())


def _dot(total: Value, codes: Value, digits: Value) -> Value:
    return total.call(f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", codes, digits)
