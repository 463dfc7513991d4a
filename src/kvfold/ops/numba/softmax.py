"""The state of four queries, a quad, and a step of its online softmax.

A quad is four fp32 rows of sums, four of queries, three rows' worth of the queries' digits, and its fields. Logits and
weights lie as [tokens, 4 queries], so a vector holds two or four tokens. `row` is the bytes of a row.
"""

import math

from .emitter import F32, I32, Emitter, Value

QUERIES, DIGITS, ROWS = 4, 8, 11
# Each field is four floats, one for a query. These are their offsets in bytes, and their size together.
ROW_MAX, ROW_SUM, SHIFT, QUERY_SUM, QUERY_SCALE, DECAY, BIAS = range(0, 112, 16)
FIELDS = 128


def scale_logits(e: Emitter, quad: Value, row: Value, logits: Value, used: Value, scales: Value, bits: Value) -> None:
    """From products with codes to products with keys. `scales` has each token's bf16 scale and offset."""
    shift, query_sum = (e.broadcast(quad + row * ROWS + field, 4) for field in (SHIFT, QUERY_SUM))
    for i in e.loop(0, used, e.lanes // 4):
        scale, offset = _scale_and_offset(e, scales + i * 4, middle_code(e, bits).to_float())
        e.store(logits + i * 16, e.load(logits + i * 16).fma(scale, offset.fma(query_sum, shift)))


def shift_logits(e: Emitter, quad: Value, row: Value, logits: Value, used: Value) -> None:
    shift = e.broadcast(quad + row * ROWS + SHIFT, 4)
    for i in e.loop(0, used, e.lanes // 4):
        e.store(logits + i * 16, e.load(logits + i * 16) + shift)


def bias_logits(e: Emitter, logits: Value, used: Value, biases: Value) -> None:
    """Add a float for each token."""
    for i in e.loop(0, used, e.lanes // 4):
        bias = e.load(biases + i * 4, lanes=e.lanes // 4).pick(lane // 4 for lane in range(e.lanes))
        e.store(logits + i * 16, e.load(logits + i * 16) + bias)


def weigh(e: Emitter, quad: Value, row: Value, logits: Value, used: Value) -> None:
    """Logits become weights. DECAY is then the factor for the sums so far, and BIAS, which is added to them, is 0."""
    fields = quad + row * ROWS
    before = e.load(fields + ROW_MAX, lanes=4)
    row_max = largest(e, logits, used, before.repeat(e.lanes))
    total = [e.full(0.0)]
    for i in e.loop(0, used, e.lanes // 4, total):
        weights = _exp2(e.load(logits + i * 16) - row_max.repeat(e.lanes))
        e.store(logits + i * 16, weights)
        total[0] += weights
    decay = _exp2(before - row_max)
    e.store(fields + ROW_MAX, row_max)
    e.store(fields + ROW_SUM, e.load(fields + ROW_SUM, lanes=4).fma(decay, total[0].fold(Value.__add__, 4)))
    e.store(fields + DECAY, decay)
    e.store(fields + BIAS, decay.like(0.0))


def scale_weights(e: Emitter, quad: Value, row: Value, weights: Value, used: Value, scales: Value, bits: Value) -> None:
    """From weights of values to weights of their codes. The offsets go to BIAS."""
    bias = [e.full(0.0)]
    for i in e.loop(0, used, e.lanes // 4, bias):
        weight, (scale, offset) = (
            e.load(weights + i * 16),
            _scale_and_offset(e, scales + i * 4, middle_code(e, bits).to_float()),
        )
        e.store(weights + i * 16, weight * scale)
        bias[0] = weight.fma(offset, bias[0])
    e.store(quad + row * ROWS + BIAS, bias[0].fold(Value.__add__, 4))


def middle_code(e: Emitter, bits: Value) -> Value:
    """Products are taken with codes less this one, so that no large terms are left to cancel in fp32."""
    return (bits.like(1) << bits - 1).convert("trunc", I32).view(I32).repeat(e.lanes)


def largest(e: Emitter, numbers: Value, used: Value, least: Value) -> Value:
    """For each of the four queries. NaNs are passed over."""
    found = [least]
    for i in e.loop(0, used, e.lanes // 4, found):
        found[0] = e.load(numbers + i * 16).at_least(found[0])
    return found[0].fold(Value.at_least, 4)


def _scale_and_offset(e: Emitter, address: Value, middle: Value) -> tuple[Value, Value]:
    pairs = e.load(address, I32, e.lanes // 4).pick(lane // 4 for lane in range(e.lanes))
    scale = (pairs << 16).view(F32)
    return scale, scale.fma(middle, (pairs & -0x10000).view(F32))


def _exp2(x: Value) -> Value:
    """For x up to 0. The whole part goes into the exponent's bits, and a series gives the rest to fp32's precision."""
    rounder = 1.5 * 2**23
    whole = x + rounder
    series, *terms = (x.like(math.log(2) ** power / math.factorial(power)) for power in reversed(range(8)))
    rest = x - (whole - rounder)
    for term in terms:
        series = series.fma(rest, term)
    return x.where("<", -100.0, 0.0, series * ((whole.view(I32) + 127) << 23).view(F32))
