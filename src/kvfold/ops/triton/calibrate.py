"""Measure a head's statistics inside the store kernel, so that a replayed graph needs no help from the host."""

import math

import triton
import triton.language as tl

from .. import state as names
from .addresses import residual_pointers
from .common import T, load_vectors, padded
from .stats import GAIN, KEEPS_MEAN, MEAN, PARTNER, QUERY_POWER, SIGN, load_row, stats_row

MIN_CALIBRATION = tl.constexpr(names.MIN_CALIBRATION)
HORIZON = tl.constexpr(float(names.HORIZON))
LOG_FLOOR = tl.constexpr(math.log(names.POWER_FLOOR))


@triton.jit
def sums(
    state: T, q: T, k: T, head: T, length: T, count: T, share: T, shares: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
) -> T:  # fmt: skip
    """One of `shares` shares of the sums over tokens after the sinks: query squares, keys and key squares.

    Keys count only in the write that fixes them, and then the first share has the residual ones too.
    """
    width: tl.constexpr = padded(SPEC.k.dim)
    sequence, first = head // SPEC.heads, tl.maximum(SPEC.sinks - length, 0)
    query_squares = tl.zeros((TILE, width), tl.float32)
    if q is not None:
        for start in tl.range(first * GROUP + share * TILE, count * GROUP, shares * TILE, num_stages=3):
            rows = start + tl.arange(0, TILE)
            heads = head % SPEC.heads * GROUP + rows % GROUP
            x = load_vectors(q, sequence, heads, rows // GROUP, rows < count * GROUP, SPEC.k.dim, width).to(tl.float32)
            query_squares += x * x
    query_sum = tl.sum(query_squares, 0, keep_dims=True)

    keys, squares = tl.zeros((TILE, width), tl.float32), tl.zeros((TILE, width), tl.float32)
    if closes(length, count, SPEC):
        pivot = _pivot(state, k, head, length, SPEC)
        if SPEC.recent > 0:
            # The residual ring has not wrapped yet, so a position is its own slot.
            for start in range(SPEC.sinks, tl.where(share == 0, length, 0), TILE):
                slots = start + tl.arange(0, TILE)
                pointers, real = residual_pointers(state, state.k, head, slots, SPEC, SPEC.k.dim)
                held = tl.load(pointers, (slots < length)[:, None] & real, 0.0).to(tl.float32)
                held = tl.where((slots < length)[:, None], held - pivot, 0.0)
                keys, squares = keys + held, squares + held * held
        for start in tl.range(first + share * TILE, count, shares * TILE, num_stages=3):
            tokens = start + tl.arange(0, TILE)
            new = load_vectors(k, sequence, head % SPEC.heads, tokens, tokens < count, SPEC.k.dim, width).to(tl.float32)
            new = tl.where((tokens < count)[:, None], new - pivot, 0.0)
            keys, squares = keys + new, squares + new * new
    return query_sum, tl.sum(keys, 0, keep_dims=True), tl.sum(squares, 0, keep_dims=True)


@triton.jit
def closes(length: T, count: T, SPEC: tl.constexpr) -> T:
    """Whether this write leaves a head that has no statistics yet with a token that is no longer residual."""
    return length + count > SPEC.sinks + SPEC.recent


@triton.jit
def settle(
    state: T, k: T, head: T, length: T, count: T, query_power: T, key_sum: T, key_squares: T, SPEC: tl.constexpr
) -> None:
    """Record the whole `sums`; and if it is time, set the mean and gain from them."""
    width: tl.constexpr = padded(SPEC.k.dim)
    query_power += tl.where(length > SPEC.sinks, load_row(state, head, QUERY_POWER, SPEC, width), 0.0)
    tl.debug_barrier()  # every warp has read the old sum
    _store_row(state, head, QUERY_POWER, query_power, SPEC)
    if closes(length, count, SPEC):
        keys = length + count - SPEC.sinks
        true_mean = _pivot(state, k, head, length, SPEC) + key_sum / keys
        mean = true_mean * tl.where(load_row(state, head, KEEPS_MEAN, SPEC, width) > 0, 1.0, keys / (keys + HORIZON))
        key_power = tl.abs(key_squares - key_sum * key_sum / keys) + (true_mean - mean) * (true_mean - mean) * keys
        partner = load_row(state, head, PARTNER, SPEC, width).to(tl.int32)
        spread = tl.exp((_level(key_power, partner, SPEC) - _level(query_power, partner, SPEC)) * 0.25)
        usable = (keys >= MIN_CALIBRATION) & (tl.sum(key_power) < float("inf"))
        total = tl.sum(query_power)
        spread = tl.where(usable & (total > 0) & (total < float("inf")), spread, 1.0)
        channels = tl.arange(0, width)[None, :]
        sign = tl.load(stats_row(state, head, SIGN, SPEC) + channels, channels < SPEC.k.dim, 1.0)
        _store_row(state, head, MEAN, tl.where(usable, mean, 0.0), SPEC)
        _store_row(state, head, GAIN, spread * sign, SPEC)


@triton.jit
def _pivot(state: T, k: T, head: T, length: T, SPEC: tl.constexpr) -> T:
    """The first key that counts. Sums are of differences from it, or a large offset would drown the spread."""
    one = tl.zeros((1,), tl.int32)
    is_new = one + length <= SPEC.sinks
    pivot = load_vectors(
        k, head // SPEC.heads, head % SPEC.heads, one + SPEC.sinks - length, is_new, SPEC.k.dim, padded(SPEC.k.dim)
    )
    pivot = pivot.to(tl.float32)
    if SPEC.recent > 0:
        pointers, real = residual_pointers(state, state.k, head, one + SPEC.sinks, SPEC, SPEC.k.dim)
        pivot += tl.load(pointers, ~is_new[:, None] & real, 0.0).to(tl.float32)
    return pivot


@triton.jit
def _level(power: T, partner: T, SPEC: tl.constexpr) -> T:
    real = tl.arange(0, power.shape[1])[None, :] < SPEC.k.dim
    power = tl.where(real, power + tl.gather(power, partner, 1), 0.0)
    log = tl.log(power + tl.max(power) * 1e-12 + 1e-30)
    return tl.maximum(log - tl.sum(tl.where(real, log, 0.0)) / SPEC.k.dim, LOG_FLOOR)


@triton.jit
def _store_row(state: T, head: T, ROW: tl.constexpr, x: T, SPEC: tl.constexpr) -> None:
    channels = tl.arange(0, x.shape[1])[None, :]
    tl.store(stats_row(state, head, ROW, SPEC) + channels, x, channels < SPEC.k.dim)
