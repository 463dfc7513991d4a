"""The quantization statistics inside a kernel; see `ops.reference.stats`."""

import triton
import triton.language as tl

from .. import state as names
from .addresses import entry_of
from .common import T

MEAN, GAIN, QUERY_POWER = map(tl.constexpr, (names.MEAN, names.GAIN, names.QUERY_POWER))
SIGN, PARTNER, KEEPS_MEAN = map(tl.constexpr, (names.SIGN, names.PARTNER, names.KEEPS_MEAN))


@triton.jit
def stats_row(state: T, head: T, ROW: tl.constexpr, SPEC: tl.constexpr) -> T:
    width: tl.constexpr = SPEC.k.dim if SPEC.k.dim > SPEC.v.dim else SPEC.v.dim
    return state.quant_stats + (entry_of(state.stats_index, head, SPEC) * 6 + ROW) * width


@triton.jit
def load_row(state: T, head: T, ROW: tl.constexpr, SPEC: tl.constexpr, WIDTH: tl.constexpr) -> T:
    """[1, WIDTH], neutral past the last channel."""
    channels = tl.arange(0, WIDTH)[None, :]
    dim: tl.constexpr = SPEC.v.dim if ROW == SIGN else SPEC.k.dim
    return tl.load(stats_row(state, head, ROW, SPEC) + channels, channels < dim, 1.0 if ROW == GAIN else 0.0)


@triton.jit
def _beside(x: T, state: T, head: T, ROW: tl.constexpr, SPEC: tl.constexpr) -> T:
    """`load_row` in the shape of `x`. A single row would be spread over the warps, and `x` along with it."""
    return load_row(state, head + tl.zeros((x.shape[0], 1), tl.int32), ROW, SPEC, x.shape[1])


@triton.jit
def rotate(x: T, BLOCK: tl.constexpr) -> T:
    """The Hadamard transform of each block of channels, by butterflies: it needs no matrix in memory."""
    rows: tl.constexpr = x.shape[0]
    width: tl.constexpr = x.shape[1]
    for stage in tl.static_range(9):
        if (1 << stage) < BLOCK:
            pairs = tl.reshape(x, (rows * width >> (stage + 1), 2, 1 << stage))
            twice_second = tl.arange(0, 2)[None, :, None] * 2.0
            x = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - twice_second * pairs, (rows, width))
    return x * (BLOCK**-0.5)


@triton.jit
def enter(x: T, state: T, head: T, IS_KEY: tl.constexpr, SPEC: tl.constexpr) -> T:
    if SPEC.calibrated:
        if IS_KEY:
            x -= _beside(x, state, head, MEAN, SPEC)
            x = rotate(x / _beside(x, state, head, GAIN, SPEC), SPEC.k.block)
        else:
            x = rotate(x * _beside(x, state, head, SIGN, SPEC), SPEC.v.block)
    return x
