"""Vector <-> bytes, and the quantization statistics; see `codecs` and `stats` in `ops.reference`."""

import math

import numpy as np
from numba import types
from numpy import float32 as f32

from ..state import GAIN, MAX_DIM, MEAN, SIGN
from . import packing, simd
from .memory import E4M3, FP16, FP32, INT8, UINT4, UINT8, Layer, Vectors, indexed
from .simd import INT, LANES, bytes_, floats, fma, from_bits, inner, ints, operation, save, splat, stack, to_bits

TINY = f32(2.0**-126)
WIDEST = MAX_DIM
# Keys and values are read in turns, in bursts too short for the CPU to fetch ahead by itself.
AHEAD = 4096

_butterflies, _find_ends = map(operation(types.void(INT, INT, INT)), (packing.butterflies, packing.find_ends))
_try_insets = operation(types.void(INT, INT, types.float32, types.float32, types.float32, INT))(packing.try_insets)
_write_codes = operation(types.void(INT, INT, types.float32, types.float32, INT, INT))(packing.write_codes)


@inner
def decode(x: Vectors, indices: int, count: int, out: int, width: int) -> None:
    """Vectors at `count` int64 indices, as fp32 rows `width` apart. -1 gives zeros, and lanes past `dim` are finite."""
    spare, end = stack(WIDEST), 4 * x.dim
    for i in range(count):
        index, row = simd.longs(indices)[i], out + 4 * width * i
        if index < 0:
            for at in range(0, end, 4 * LANES):
                save(row + at, splat(0.0))
            continue
        source = x.codes + index * x.step
        simd.prefetch(source + AHEAD)
        simd.prefetch(source + AHEAD + 64)
        if x.dim % LANES:  # the last load would reach past the vector
            for at in range(0, end, 4 * LANES):
                save(spare + at, splat(0.0))
            simd.copy(spare, source, x.size)
            source = spare
        if x.element >= UINT8:
            pair = ints(x.scales + index * x.scale_step)[0]
            scale, offset = splat(from_bits(pair << 16)), splat(from_bits(pair & -0x10000))
            if x.element == UINT8:
                for at in range(0, x.dim, LANES):
                    save(row + 4 * at, fma(simd.load_uint8(source + at), scale, offset))
            elif x.element == UINT4:
                for at in range(0, (x.dim + 1) // 2, LANES // 2):
                    save(row + 8 * at, fma(simd.load_uint4(source + at), scale, offset))
            else:
                for at in range(0, (x.dim + 3) // 4, LANES // 4):
                    save(row + 16 * at, fma(simd.load_uint2(source + at), scale, offset))
        elif x.element == INT8:
            scale = splat(floats(x.scales + index * x.scale_step)[0])
            zero = splat(np.int8(bytes_(x.zeros + index * x.zero_step)[0]))
            for at in range(0, x.dim, LANES):
                save(row + 4 * at, simd.multiply(simd.subtract(simd.load_int8(source + at), zero), scale))
        elif x.element == E4M3:
            scale = splat(floats(x.scales + index * x.scale_step)[0])
            for at in range(0, x.dim, LANES):
                save(row + 4 * at, simd.multiply(simd.load_fp8(source + at), scale))
        elif x.element == FP32:
            for at in range(0, end, 4 * LANES):
                save(row + at, simd.load(source + at))
        else:
            for at in range(0, 2 * x.dim, 2 * LANES):
                save(row + 2 * at, simd.load_fp16(source + at) if x.element == FP16 else simd.load_bf16(source + at))


@inner
def decode_one(x: Vectors, index: int, out: int) -> None:
    indices = stack(2)
    simd.longs(indices)[0] = index
    decode(x, indices, 1, out, 0)


@inner
def encode(x: Vectors, vector: int) -> None:
    """Pack the fp32 vector as the first of `x`. One that holds a NaN or an infinity gets a NaN scale."""
    y, out, room = floats(vector), bytes_(x.codes), stack(WIDEST)
    _find_ends(vector, x.dim, room)
    low, high, poison = floats(room)[0], floats(room)[1], floats(room)[2]
    if x.element == E4M3:
        scale = max(max(high, -low) / f32(448), TINY)
        for i in range(x.size):
            out[i] = _fp8_bits(y[i] / scale) if i < x.dim else 0
        floats(x.scales)[0] = scale + poison
    elif x.element == INT8:
        low, high = min(low, f32(0)), max(high, f32(0))
        scale = max((high - low) / f32(255), f32(2.0**-23))
        low, high, inverse = low / scale, high / scale, f32(1) / scale
        zero = _round(f32(-128) - low if low + high > 1 else f32(127) - high, f32(-128), f32(127))
        for i in range(x.size):
            out[i] = np.int32(_round((y[i] if i < x.dim else f32(0)) * inverse + zero, f32(-128), f32(127)))
        floats(x.scales)[0], bytes_(x.zeros)[0] = scale + poison, np.int32(zero)
    else:
        bits = 8 >> (x.element - UINT8)
        top = f32((1 << bits) - 1)
        if bits < 8:
            low, high = _narrow(vector, x.dim, low, high, top)
        low = from_bits((to_bits(low) + (0x8000 if bits < 8 else 0xFFFF * (low < 0))) & -0x10000)
        scale = from_bits((to_bits(max((high - low) / top, TINY)) + (0x8000 if bits < 8 else 0xFFFF)) & -0x10000)
        _write_codes(vector, x.dim, low, scale, bits, room)
        simd.copy(x.codes, room, x.size)
        ints(x.scales)[0] = to_bits(low) | (to_bits(scale) >> 16 if poison == 0 else 0x7FC0)


@inner
def _round(x: f32, low: f32, high: f32) -> f32:
    """Half to even. NaN gives `low`."""
    return np.rint((x if x < high else high) if x > low else low)


@inner
def _fp8_bits(x: f32) -> int:
    size = abs(x) if abs(x) < 448 else f32(448)
    bits = to_bits(size)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    return (np.int64(np.rint(size * f32(512))) if size < 2.0**-6 else normal) | ((to_bits(x) >> 24) & 0x80)


@inner
def _narrow(vector: int, dim: int, low: f32, high: f32, top: f32) -> tuple[f32, f32]:
    step, sums = max((high - low) / top, TINY), stack(14)
    _try_insets(vector, dim, low, step, top, sums)
    middle, spread, least, slope, centre = floats(sums)[0], floats(sums)[1], f32(np.inf), f32(0), f32(0)
    for trial in range(4):
        found = floats(sums + 8 + 12 * trial)
        if found[0] < least:
            least, slope, centre = found[0], spread / max(found[2], f32(1e-6)), found[1] / f32(dim)
    low += step * (middle - slope * centre)
    return low, low + step * slope * top


@inner
def stats_row(layer: Layer, head: int, row: int) -> int:
    width = max(layer.k.packed.dim, layer.v.packed.dim)
    return layer.quant_stats + 4 * (indexed(layer.stats_index, layer, head) * 6 + row) * width


@inner
def rotate(vector: int, dim: int, block: int) -> None:
    x, span = floats(vector), 1
    if block >= 8:
        _butterflies(vector, dim, block)
        span = block
    while span < block:
        for start in range(0, dim, 2 * span):
            for i in range(start, start + span):
                x[i], x[i + span] = x[i] + x[i + span], x[i] - x[i + span]
        span *= 2
    for i in range(dim):
        x[i] *= f32(1 / math.sqrt(block))


@inner
def apply_stats(layer: Layer, head: int, vector: int, is_key: bool, is_entering: bool) -> None:
    if not layer.quant_stats:
        return
    x, half = floats(vector), layer.k if is_key else layer.v
    mean, gain = floats(stats_row(layer, head, MEAN)), floats(stats_row(layer, head, GAIN if is_key else SIGN))
    if is_entering:
        for i in range(half.packed.dim):
            x[i] = (x[i] - (mean[i] if is_key else f32(0))) / gain[i]
    rotate(vector, half.packed.dim, half.block)
    if not is_entering:
        for i in range(half.packed.dim):
            x[i] = x[i] * gain[i] + (mean[i] if is_key else f32(0))
