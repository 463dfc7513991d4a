"""Measure a head's quantization statistics. The twins are `settle_stats` and `measure` in `ops.reference`."""

import math

from numpy import float32 as f32

from ..state import GAIN, HORIZON, KEEPS_MEAN, MEAN, MIN_CALIBRATION, PARTNER, POWER_FLOOR, QUERY_POWER, SIGN
from .codecs import WIDEST, decode_one, stats_row
from .memory import Layer, Tokens, Vectors, index_of, indexed, read_lengths
from .simd import LANES, add, floats, fma, inner, load, save, splat, stack, subtract

LOG_FLOOR = math.log(POWER_FLOOR)
# Vectors are summed this many at a time, and then those sums, so that a long prompt's fp32 sums stay precise.
BATCH = 256


@inner
def settle_head(layer: Layer, q: Tokens, k: Tokens, group: int, count: int, head: int) -> bool:
    """Before `count` tokens are written; `group` is 0 if they have no queries. True if this fixed the statistics."""
    (length, quantized_end), dim = read_lengths(layer, head), k.vectors.dim
    sequence, own_head, first = head // layer.heads, head % layer.heads, max(layer.sinks - length, 0)
    query_power = floats(stats_row(layer, head, QUERY_POWER))
    for i in range(dim if length <= layer.sinks else 0):
        query_power[i] = 0
    if quantized_end != layer.sinks:
        return False
    sums, centre = stack(WIDEST), stack(WIDEST)
    _clear(sums, dim)
    _clear(centre, dim)
    for query_head in range(own_head * group, (own_head + 1) * group):
        _add_powers(q.vectors, index_of(q, sequence, query_head, first), q.token_step, count - first, centre, 2, sums)
    for i in range(dim):
        query_power[i] += floats(sums)[i]
    if length + count <= layer.sinks + layer.recent:
        return False

    # The residual ring has not wrapped yet, so a position is its own slot.
    held = indexed(layer.residual_index, layer, head) * (layer.sinks + layer.recent) + layer.sinks
    keys, keeps_mean = length + count - layer.sinks, floats(stats_row(layer, head, KEEPS_MEAN))
    for order in range(1, 3):
        _clear(sums, dim)
        _add_powers(k.vectors, index_of(k, sequence, own_head, first), k.token_step, count - first, centre, order, sums)
        _add_powers(layer.k.residual, held, 1, length - layer.sinks, centre, order, sums)
        for i in range(dim if order == 1 else 0):
            floats(centre)[i] = floats(sums)[i] / (keys if keeps_mean[i] > 0 else keys + HORIZON)
    _fix(layer, head, centre, sums, keys)
    return True


@inner
def _fix(layer: Layer, head: int, mean: int, key_power: int, keys: int) -> None:
    dim, key_level, query_level = layer.k.packed.dim, stack(WIDEST), stack(WIDEST)
    partners, sign = stats_row(layer, head, PARTNER), floats(stats_row(layer, head, SIGN))
    key_total = _level(key_power, partners, dim, key_level)
    query_total = _level(stats_row(layer, head, QUERY_POWER), partners, dim, query_level)
    is_usable = keys >= MIN_CALIBRATION and key_total < math.inf
    for i in range(dim):
        spread = math.exp((floats(key_level)[i] - floats(query_level)[i]) * f32(0.25))
        floats(stats_row(layer, head, MEAN))[i] = floats(mean)[i] if is_usable else f32(0)
        floats(stats_row(layer, head, GAIN))[i] = sign[i] * (spread if is_usable and 0 < query_total < math.inf else 1)


@inner
def _level(power: int, partners: int, dim: int, out: int) -> f32:
    """The log of each rotary pair's power over the typical pair's. Returns the total power."""
    x, y, total, most, logs = floats(power), floats(out), f32(0), f32(0), 0.0
    for i in range(dim):
        partner = int(floats(partners)[i])
        y[i] = x[i] + x[partner if 0 <= partner < dim else i]  # it may come from a file
        total, most = total + x[i], max(most, y[i])
    for i in range(dim):
        y[i] = math.log(y[i] + most * f32(1e-12) + f32(1e-30))
        logs += y[i]
    for i in range(dim):
        y[i] = max(y[i] - logs / dim, LOG_FLOOR)
    return total


@inner
def _add_powers(x: Vectors, index: int, step: int, count: int, centre: int, order: int, sums: int) -> None:
    """Add (x - centre) ** order, for `count` vectors from `index` on. The order is 1 or 2."""
    vector, batch, places = stack(WIDEST), stack(WIDEST), range(0, 4 * x.dim, 4 * LANES)
    for start in range(0, count, BATCH):
        _clear(batch, x.dim)
        for token in range(start, min(start + BATCH, count)):
            decode_one(x, index + token * step, vector)
            for at in places:
                off = subtract(load(vector + at), load(centre + at))
                save(batch + at, fma(off, off if order == 2 else splat(1.0), load(batch + at)))
        for at in places:
            save(sums + at, add(load(sums + at), load(batch + at)))


@inner
def _clear(vector: int, dim: int) -> None:
    for at in range(0, 4 * dim, 4 * LANES):
        save(vector + at, splat(0.0))
