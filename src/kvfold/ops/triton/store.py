"""Rotate, pack and store a chunk."""

import torch
import triton
import triton.language as tl

from ..state import FEW, Bounds, Chunk, Spec, State
from . import calibrate
from .codecs import encode
from .common import EXACT, T, count_of, exact_pointers, load_vectors, padded, read_counters, record_of, slot_of, strided
from .frame import enter



def store(state: State, spec: Spec, chunk: Chunk, bounds: Bounds) -> None:
    """Append the chunk's real tokens. A row that would pass the limit is left as it is."""
    assert chunk.k is not None
    batch, heads, tokens, _ = chunk.k.shape
    q, k, v = strided(chunk.q if spec.calibrated else None), strided(chunk.k), strided(chunk.v)
    group = 1 if q is None else q.data.shape[1] // heads
    if tokens <= FEW:
        store_few_kernel[(batch * heads,)](
            state, q, k, v, chunk.counts, tokens, state.capacity, bounds.limit, spec, group, few_tile(tokens)
        )
        return
    # Many programs share a head, so its frame and length are settled before they start.
    spans = torch.empty((batch * heads, 2), dtype=torch.int32, device=chunk.k.device)
    tile = min(2**15 // ((1 << (spec.k.dim - 1).bit_length()) * chunk.k.element_size()), 128)  # 32 KB in flight
    claim_kernel[(batch * heads,)](
        state, q, k, chunk.counts, spans, tokens, state.capacity, bounds.limit, spec, group, tile, num_warps=8
    )
    store_many_kernel[(-(-tokens // FEW) * batch * heads,)](state, k, v, spans, tokens, state.capacity, spec, FEW)


def few_tile(tokens: int) -> int:
    return 1 if tokens == 1 else FEW


@triton.jit(do_not_specialize=["tokens", "capacity", "limit"])
def store_few_kernel(
    state: T, q: T, k: T, v: T, counts: T, tokens: T, capacity: T, limit: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    store_head(state, q, k, v, counts, tl.program_id(0), tokens, capacity, limit, SPEC, GROUP, TILE)


@triton.jit(do_not_specialize=["tokens", "capacity", "limit"])
def claim_kernel(
    state: T, q: T, k: T, counts: T, spans: T, tokens: T, capacity: T, limit: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    length, count = _claim(state, q, k, counts, head, tokens, capacity, limit, SPEC, GROUP, TILE)
    tl.store(spans + 2 * head, length)
    tl.store(spans + 2 * head + 1, count)


@triton.jit(do_not_specialize=["tokens", "capacity"])
def store_many_kernel(
    state: T, k: T, v: T, spans: T, tokens: T, capacity: T, SPEC: tl.constexpr, TILE: tl.constexpr
) -> None:
    tiles = tl.cdiv(tokens, TILE)
    head = tl.program_id(0) // tiles
    length, count = tl.load(spans + 2 * head), tl.load(spans + 2 * head + 1)
    _write(state, k, v, head, tl.program_id(0) % tiles * TILE + tl.arange(0, TILE), length, count, capacity, SPEC)


@triton.jit
def store_head(
    state: T, q: T, k: T, v: T, counts: T, head: T, tokens: T, capacity: T, limit: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    length, count = _claim(state, q, k, counts, head, tokens, capacity, limit, SPEC, GROUP, 4)
    _write(state, k, v, head, tl.arange(0, TILE), length, count, capacity, SPEC)


@triton.jit
def _claim(
    state: T, q: T, k: T, counts: T, head: T, tokens: T, capacity: T, limit: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
) -> T:  # fmt: skip
    """Advance the head's length, calibrating first if it is time. Returns the old length and the count."""
    length, floor = read_counters(state, head, SPEC)
    count = count_of(counts, head // SPEC.heads, tokens)
    count = tl.where(count <= limit - length, count, 0)
    if SPEC.calibrated:
        if floor == SPEC.sinks:
            power = calibrate.add_queries(state, q, head, length, count, SPEC, GROUP, TILE)
            if length + count > SPEC.sinks + SPEC.recent:
                calibrate.measure(state, k, head, length, count, power, SPEC, TILE)
                tl.debug_barrier()  # the frame is in memory for every warp
                _pack_held_keys(state, head, length, capacity, SPEC, 16 if TILE > 16 else TILE)
    tl.debug_barrier()  # every warp has read the old length
    tl.store(state.counters + head * 3, length + count)
    return length, count


@triton.jit
def _pack_held_keys(state: T, head: T, length: T, capacity: T, SPEC: tl.constexpr, TILE: tl.constexpr) -> None:
    """The codes of the exact keys were made before there was a frame, and have never been read."""
    if SPEC.recent > 0:
        for start in range(SPEC.sinks, length, TILE):
            positions = start + tl.arange(0, TILE)
            pointers, real = exact_pointers(state.k, head, positions, SPEC, SPEC.k.dim)
            x = tl.load(pointers, (positions < length)[:, None] & real, 0.0).to(tl.float32)
            records = record_of(head, slot_of(positions, SPEC.pinned, capacity), capacity, SPEC)
            x = enter(x, state, head, True, SPEC)
            encode(state.k, records, positions < length, x, SPEC.k.kind, SPEC.k.bits, SPEC.k.dim)


@triton.jit
def _write(state: T, k: T, v: T, head: T, tokens: T, length: T, count: T, capacity: T, SPEC: tl.constexpr) -> None:
    row, real = head // SPEC.heads, tokens < count
    keys = load_vectors(k, row, head % SPEC.heads, tokens, real, SPEC.k.dim, padded(SPEC.k.dim))
    values = load_vectors(v, row, head % SPEC.heads, tokens, real, SPEC.v.dim, padded(SPEC.v.dim))
    _write_side(state, keys, head, length + tokens, length + count, capacity, True, SPEC)
    _write_side(state, values, head, length + tokens, length + count, capacity, False, SPEC)


@triton.jit
def _write_side(
    state: T, x: T, head: T, positions: T, end: T, capacity: T, IS_KEY: tl.constexpr, SPEC: tl.constexpr
) -> None:
    side = state.k if IS_KEY else state.v
    kind: tl.constexpr = SPEC.k.kind if IS_KEY else SPEC.v.kind
    bits: tl.constexpr = SPEC.k.bits if IS_KEY else SPEC.v.bits
    dim: tl.constexpr = SPEC.k.dim if IS_KEY else SPEC.v.dim
    records = record_of(head, slot_of(positions, SPEC.pinned, capacity), capacity, SPEC)
    kept = _survives(positions, end, SPEC.pinned, capacity)
    if kind == EXACT:
        channels = tl.arange(0, x.shape[1])[None, :]
        tl.store(side.codes + records[:, None] * dim + channels, x, kept[:, None] & (channels < dim))
    else:
        encode(side, records, kept, enter(x.to(tl.float32), state, head, IS_KEY, SPEC), kind, bits, dim)
    slots: tl.constexpr = SPEC.sinks + SPEC.recent
    if slots > 0:
        pointers, real = exact_pointers(side, head, slot_of(positions, SPEC.sinks, slots), SPEC, dim)
        tl.store(pointers, x, _survives(positions, end, SPEC.sinks, slots)[:, None] & real)


@triton.jit
def _survives(positions: T, end: T, PINNED: tl.constexpr, slots: T) -> T:
    """False for padding, and for a token that its own chunk would overwrite."""
    return (positions < end) & ((positions < PINNED) | (positions >= end - (slots - PINNED)))
