"""Measure a head's frame inside the store kernel, so that a replayed graph needs no help from the host."""

import math

import triton
import triton.language as tl

from .. import state as names
from .common import T, exact_pointers, load_vectors, padded
from .frame import GAIN, KEEPS_MEAN, MEAN, PARTNER, QUERY_POWER, SIGN, frame_row, load_row

MIN_CALIBRATION = tl.constexpr(names.MIN_CALIBRATION)
LOG_FLOOR = tl.constexpr(math.log(names.POWER_FLOOR))


@triton.jit
def add_queries(
    state: T, q: T, head: T, length: T, count: T, SPEC: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr
) -> T:
    """Add the chunk's queries to the head's sum of squares, and return the sum, [1, width]."""
    width: tl.constexpr = padded(SPEC.k.dim)
    power = tl.where(length > SPEC.sinks, load_row(state, head, QUERY_POWER, SPEC, width), 0.0)
    if q is not None:
        squares = tl.zeros((TILE, width), tl.float32)
        for start in tl.range(tl.maximum(SPEC.sinks - length, 0) * GROUP, count * GROUP, TILE, num_stages=3):
            rows = start + tl.arange(0, TILE)
            heads = head % SPEC.heads * GROUP + rows % GROUP
            x = load_vectors(q, head // SPEC.heads, heads, rows // GROUP, rows < count * GROUP, SPEC.k.dim, width)
            squares += x.to(tl.float32) * x.to(tl.float32)
        power += tl.sum(squares, 0, keep_dims=True)
    tl.debug_barrier()  # every warp has read the old sum
    _store_row(state, head, QUERY_POWER, power, SPEC)
    return power


@triton.jit
def measure(
    state: T, k: T, head: T, length: T, count: T, query_power: T, SPEC: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Set the mean and gain from the keys after the sinks: those held exact, and the chunk's."""
    width: tl.constexpr = padded(SPEC.k.dim)
    keys = length + count - SPEC.sinks
    mean = _moment(state, k, head, length, count, tl.zeros((1, width), tl.float32), False, SPEC, TILE) / keys
    mean *= load_row(state, head, KEEPS_MEAN, SPEC, width)
    key_power = _moment(state, k, head, length, count, mean, True, SPEC, TILE)
    partner = load_row(state, head, PARTNER, SPEC, width).to(tl.int32)
    spread = tl.exp((_level(key_power, partner, SPEC) - _level(query_power, partner, SPEC)) * 0.25)
    usable = (keys >= MIN_CALIBRATION) & (tl.sum(key_power) < float("inf"))
    total = tl.sum(query_power)
    spread = tl.where(usable & (total > 0) & (total < float("inf")), spread, 1.0)
    channels = tl.arange(0, width)[None, :]
    sign = tl.load(frame_row(state, head, SIGN, SPEC) + channels, channels < SPEC.k.dim, 1.0)
    _store_row(state, head, MEAN, tl.where(usable, mean, 0.0), SPEC)
    _store_row(state, head, GAIN, spread * sign, SPEC)


@triton.jit
def _moment(
    state: T, k: T, head: T, length: T, count: T, mean: T, SQUARE: tl.constexpr, SPEC: tl.constexpr, TILE: tl.constexpr
) -> T:
    total = tl.zeros((TILE, mean.shape[1]), tl.float32)
    if SPEC.recent > 0:
        # The exact buffer has not wrapped yet, so a position is its own slot.
        for start in range(SPEC.sinks, length, TILE):
            slots = start + tl.arange(0, TILE)
            pointers, real = exact_pointers(state.k, head, slots, SPEC, SPEC.k.dim)
            x = tl.load(pointers, (slots < length)[:, None] & real, 0.0).to(tl.float32) - mean
            total += tl.where((slots < length)[:, None], x * x if SQUARE else x, 0.0)
    for start in tl.range(tl.maximum(SPEC.sinks - length, 0), count, TILE, num_stages=3):
        tokens = start + tl.arange(0, TILE)
        new = load_vectors(k, head // SPEC.heads, head % SPEC.heads, tokens, tokens < count, SPEC.k.dim, mean.shape[1])
        y = new.to(tl.float32) - mean
        total += tl.where((tokens < count)[:, None], y * y if SQUARE else y, 0.0)
    return tl.sum(total, 0, keep_dims=True)


@triton.jit
def _level(power: T, partner: T, SPEC: tl.constexpr) -> T:
    real = tl.arange(0, power.shape[1])[None, :] < SPEC.k.dim
    power = tl.where(real, power + tl.gather(power, partner, 1), 0.0)
    log = tl.log(power + tl.max(power) * 1e-12 + 1e-30)
    return tl.maximum(log - tl.sum(tl.where(real, log, 0.0)) / SPEC.k.dim, LOG_FLOOR)


@triton.jit
def _store_row(state: T, head: T, ROW: tl.constexpr, x: T, SPEC: tl.constexpr) -> None:
    channels = tl.arange(0, x.shape[1])[None, :]
    tl.store(frame_row(state, head, ROW, SPEC) + channels, x, channels < SPEC.k.dim)
