"""A quad's products with 8-bit codes, as integer dot products: the codes are never converted to floats.

Queries and weights are rounded to 24 bits, as many as an fp32 has, and split into three signed bytes, their digits.
Each digit has its own int32 sums, which are exact. That takes three instructions where fp32 takes four and a conversion.
"""

from .emitter import F32, F64, I8, I32, Emitter, Value, join, sum_fours
from .products import Block, add_to_row, prefetch_tokens, share_ahead
from .softmax import BIAS, DIGITS, QUERIES, QUERY_SCALE, QUERY_SUM, ROWS, largest

# The most tokens in a block. Up to 256, their sums would fit an int32.
BLOCK = 64
# A little under the largest number that three signed digits can hold.
_TOP = float(0x7F7F00)
# With a smaller maximum, the scale would be subnormal.
_LEAST = 2.0**-103


def split_queries(e: Emitter, quad: Value, row: Value, dim: Value) -> None:
    """The digits lie as [dim / 16, 3 digits, 4 queries, 16 channels]."""
    for query in e.loop(0, dim.like(4), 1):
        source, fields = quad + row * (query + QUERIES), quad + row * ROWS + query * 4
        found = [e.full(_LEAST).repeat(16)]
        for channel in e.loop(0, dim, 16, found):
            found[0] = e.load(source + channel * 4, lanes=16).call("llvm.fabs.v16f32").at_least(found[0])
        scale = found[0].fold(Value.at_least, 1) / _TOP
        total = [e.full(0.0, F64).repeat(16)]
        for channel in e.loop(0, dim, 16, total):
            rounded = _round(e.load(source + channel * 4, lanes=16) / scale.repeat(16))
            total[0] += rounded.convert("fpext", F64)
            for digit in range(3):
                target = quad + row * DIGITS + channel * 12 + query * 16 + 64 * digit
                e.store(target, _digits(rounded).pick(range(digit, 64, 4)))
        e.store(fields + QUERY_SCALE, scale)
        # A key's offset must meet the same rounded query as its codes. The old sum passes a NaN on.
        query_sum = total[0].fold(Value.__add__, 1).convert("fptrunc", F32) * scale
        e.store(fields + QUERY_SUM, query_sum + e.load(fields + QUERY_SUM, lanes=1) * 0.0)


def multiply_keys(e: Emitter, quad: Value, row: Value, logits: Value, used: Value, keys: Block) -> None:
    """Each 128 bits of a vector are one query's, and all get the same 16 channels of a key."""
    scale = e.load(quad + row * ROWS + QUERY_SCALE, lanes=4).repeat(16)
    for i in e.loop(0, used, 4):
        prefetch_tokens(e, keys, i, 4)
        by_query = []
        for first in range(0, 64, 4 * e.lanes):
            sums = [e.full(0, I32)] * 12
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
    scale = _split_weights(e, quad, row, weights, used, values.bits)
    vectors = e.lanes // 8  # AVX-512 has the registers for 24 sums
    count = vectors * e.lanes
    for channel in e.loop(0, values.dim, count):
        sums = [e.full(0, I32)] * (12 * vectors)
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


def _split_weights(e: Emitter, quad: Value, row: Value, weights: Value, used: Value, bits: Value) -> Value:
    """In place, to [used / 4, 4 queries, 3 digits, 4 tokens] and 16 spare bytes each. Returns the queries' scales."""
    scale = largest(e, weights, used, e.full(_LEAST)) / _TOP
    inverse, lost = (scale.like(1.0) / scale).repeat(16), [e.full(0.0).repeat(16)]
    order = [16 * token + 4 * query + digit for query in range(4) for digit in range(3) for token in range(4)]
    for i in e.loop(0, used, 4, lost):
        weight = e.load(weights + i * 16, lanes=16)
        rounded = _round(weight * inverse)
        lost[0] += rounded.fma((scale * -1.0).repeat(16), weight)
        e.store(weights + i * 16, _digits(rounded).pick(order + order[:16]))
    # Codes are all positive, so what rounding took from the weights is given back, at the middle code.
    middle, bias = (bits.like(1) << bits - 1).to_float().view(F32).repeat(4), quad + row * ROWS + BIAS
    e.store(bias, lost[0].fold(Value.__add__, 4).fma(middle, e.load(bias, lanes=4)))
    return scale


def _round(x: Value) -> Value:
    """A NaN has no integer, so it gets any."""
    return x.at_least(-2 * _TOP).call("llvm.rint.v16f32")


def _digits(rounded: Value) -> Value:
    """The first three bytes of each lane, from the lowest. Adding 128 to each makes the carries that signs need."""
    return (rounded.convert("fptosi", I32) + 0x808080 ^ 0x808080).view(I8)


def _number(low: Value, middle: Value, high: Value) -> Value:
    return ((high << 8) + middle).to_float().fma(256.0, low.to_float())


def _dot(total: Value, codes: Value, digits: Value) -> Value:
    return total.call(f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", codes, digits)
