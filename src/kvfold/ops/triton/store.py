"""Rotate, pack and store a chunk."""

import torch
import triton
import triton.language as tl

from ..pooled import PagedSketch
from ..state import MAX_DECODE_TOKENS, Bounds, Chunk, Sequences, Storage
from . import calibrate
from .addresses import (
    CODES,
    KEYS,
    LENGTHS,
    LIMITS,
    VALUES,
    counter,
    describe,
    offset_of,
    place_of,
    read_lengths,
    residual_pointers,
    slot_of,
)
from .codecs import encode
from .common import EXACT, T, count_of, let_next_start, load_vectors, padded, strided_chunk, wait_for_previous
from .launching import launch
from .plans import can_overlap, plan_copy
from .sketching import Paged, paged, sketch_tokens
from .stats import enter

MOST_SHARES = tl.constexpr(32)


def store(storage: Storage, sequences: Sequences, chunk: Chunk, bounds: Bounds) -> None:
    _store(storage, sequences, None, chunk, bounds)


def store_sketched(storage: Storage, sequences: Sequences, sketch: PagedSketch, chunk: Chunk, bounds: Bounds) -> None:
    assert not sequences.advances  # a step's sketches have programs of their own, which read the old lengths
    _store(storage, sequences, paged(sketch), chunk, bounds)


def _store(storage: Storage, sequences: Sequences, sketch: Paged | None, chunk: Chunk, bounds: Bounds) -> None:
    assert chunk.k is not None
    (state, spec, capacity), (q, k, v), tokens = describe(storage, sequences), strided_chunk(chunk), chunk.tokens
    heads, q = len(sequences.lengths) * spec.heads, q if spec.measures else None
    group = 1 if q is None else q.data.shape[1] // spec.heads
    if tokens <= MAX_DECODE_TOKENS:
        arguments = (state, sketch, q, k, v, chunk.counts, tokens, capacity, bounds.limit)
        # A draw follows a store of sketches. Launching it early saves half a microsecond, though it then waits for
        # the store to end.
        overlaps = sketch is not None and can_overlap(chunk.k.device)
        grid = (heads, 1 if sketch is None else 2, 1)
        launch(store_few_kernel, grid, arguments, (spec, group, overlaps), num_warps=1)
        return
    # Many programs share a head, so its statistics and length are settled before they start.
    width = max(1 << (spec.k.dim - 1).bit_length(), 16)
    may_be_open = spec.measures and bounds.shortest <= spec.sinks + spec.recent
    shares = max(min(tokens // 64, 512 // heads, MOST_SHARES.value), 1) if may_be_open else 1
    # For each head: its old length, its count, a ticket, a spare word, and then each share's sums.
    notes = chunk.k.new_zeros((heads, 4 + shares * 3 * width), dtype=torch.int32)
    sizes = (tokens, capacity, notes.shape[1])
    claiming = (state, q, k, chunk.counts, notes, *sizes, bounds.limit)
    launch(claim_kernel, (heads, shares, 1), claiming, (spec, group), num_warps=8)
    tile, warps = plan_copy(storage.spec)
    grid = (-(-tokens // tile) * heads, 1, 1)
    launch(store_many_kernel, grid, (state, sketch, k, v, notes, *sizes), (spec, tile), num_warps=warps)


@triton.jit(do_not_specialize=["tokens", "capacity", "limit"])
def store_few_kernel(
    state: T, sketch: T, q: T, k: T, v: T, counts: T, tokens: T, capacity: T, limit: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """A head's second program, if it has one, writes its sketches."""
    let_next_start(OVERLAPS)
    head = tl.program_id(0)
    if tl.program_id(1) == 0:
        store_head(state, q, k, v, counts, head, tokens, capacity, limit, SPEC, GROUP, 1, False)
    elif sketch is not None:
        length, count, _ = _claim(state, counts, head, tokens, limit, SPEC)
        for token in tl.range(0, count, num_stages=1):
            sketch_tokens(state, sketch, k, head, token + tl.arange(0, 1), length, count, capacity, SPEC)


@triton.jit(do_not_specialize=["tokens", "capacity", "limit", "stride"])
def claim_kernel(
    state: T, q: T, k: T, counts: T, notes: T, tokens: T, capacity: T, stride: T, limit: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Each program sums a share of the statistics. The last of a head to finish does the rest."""
    head, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    width: tl.constexpr = padded(SPEC.k.dim)
    notes += head.to(tl.int64) * stride
    sums = (notes + 4).to(tl.pointer_type(tl.float32)) + tl.arange(0, width)[None, :]
    length, count, is_open = _claim(state, counts, head, tokens, limit, SPEC)
    if SPEC.measures:
        if is_open:
            own = calibrate.sums(
                state, q, k, head, length, count, share, shares, SPEC, GROUP, 32 if width <= 256 else 8
            )
            for index in tl.static_range(3):
                tl.store(sums + (share * 3 + index) * width, own[index])
    tl.debug_barrier()  # every warp has written its sums, and read the old length
    if tl.atomic_add(notes + 2, 1) == shares - 1:
        if SPEC.measures:
            if is_open:
                others = tl.arange(0, MOST_SHARES)[:, None]
                total: T = ()
                for index in tl.static_range(3):
                    parts = tl.load(sums + (others * 3 + index) * width, others < shares, 0.0, cache_modifier=".cg")
                    total = total + (tl.sum(parts, 0, keep_dims=True),)
                calibrate.settle(state, k, head, length, count, total[0], total[1], total[2], SPEC)
                _pack_held_keys(state, head, length, count, capacity, SPEC, 8)
        _advance(state, head, length + count, SPEC)
        tl.store(notes, length)
        tl.store(notes + 1, count)


@triton.jit(do_not_specialize=["tokens", "capacity", "stride"])
def store_many_kernel(
    state: T, sketch: T, k: T, v: T, notes: T, tokens: T, capacity: T, stride: T,
    SPEC: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(tokens, TILE)
    head = tl.program_id(0) // tiles
    notes += head.to(tl.int64) * stride
    start = tl.program_id(0) % tiles * TILE
    index = start + tl.arange(0, TILE)
    length, count = tl.load(notes), tl.load(notes + 1)
    if start < count:
        _pack(state, k, v, head, index, length, count, capacity, SPEC)
        if sketch is not None:
            sketch_tokens(state, sketch, k, head, index, length, count, capacity, SPEC)
        if (length + start < SPEC.sinks) | (start + TILE > count - SPEC.recent):
            _keep_residual(state, k, v, head, index, length, count, SPEC)


@triton.jit
def store_head(
    state: T, q: T, k: T, v: T, counts: T, head: T, tokens: T, capacity: T, limit: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """All that one head needs for a few tokens, in one program.

    With OVERLAPS the step's attention may still be running. It sees nothing in the slots that these tokens take, so
    the packing need not wait for it.
    """
    if SPEC.window > 0:
        if tokens > 1:  # a later token may take a slot that the first one sees
            wait_for_previous(OVERLAPS)
    length, count, is_open = _claim(state, counts, head, tokens, limit, SPEC)
    if SPEC.measures:
        if is_open:
            if calibrate.closes(length, count, SPEC):  # the statistics are about to change
                wait_for_previous(OVERLAPS)
            query_power, key_sum, key_squares = calibrate.sums(state, q, k, head, length, count, 0, 1, SPEC, GROUP, 4)
            calibrate.settle(state, k, head, length, count, query_power, key_sum, key_squares, SPEC)
            _pack_held_keys(state, head, length, count, capacity, SPEC, TILE)
    for start in tl.range(0, count, TILE, num_stages=1):
        _pack(state, k, v, head, start + tl.arange(0, TILE), length, count, capacity, SPEC)
    wait_for_previous(OVERLAPS)
    tl.debug_barrier()  # every warp has read the old length and the old residual keys
    _advance(state, head, length + count, SPEC)
    for start in tl.range(0, count, TILE, num_stages=1):
        _keep_residual(state, k, v, head, start + tl.arange(0, TILE), length, count, SPEC)


@triton.jit
def _claim(state: T, counts: T, head: T, tokens: T, limit: T, SPEC: tl.constexpr) -> T:
    """The head's length, the tokens that it takes, and whether all that it holds are still residual."""
    length, quantized_end = read_lengths(state, head, SPEC)
    count = count_of(counts, head // SPEC.heads, tokens)
    if state.limits is not None:
        limit = tl.minimum(limit, tl.load(counter(state.limits, head, LIMITS, SPEC)))
    return length, tl.where(count <= limit - length, count, 0), quantized_end == SPEC.sinks


@triton.jit
def _advance(state: T, head: T, length: T, SPEC: tl.constexpr) -> None:
    if SPEC.advances:
        tl.store(counter(state.lengths, head, LENGTHS, SPEC), length)


@triton.jit
def _pack_held_keys(
    state: T, head: T, length: T, count: T, capacity: T, SPEC: tl.constexpr, TILE: tl.constexpr
) -> None:
    """The codes of the residual keys were made before there were statistics, and have never been read."""
    tl.debug_barrier()  # the statistics are in memory for every warp
    if SPEC.recent > 0:
        for start in range(SPEC.sinks, tl.where(calibrate.closes(length, count, SPEC), length, 0), TILE):
            positions = start + tl.arange(0, TILE)
            pointers, real = residual_pointers(state, state.k, head, positions, SPEC, SPEC.k.dim)
            x = tl.load(pointers, (positions < length)[:, None] & real, 0.0).to(tl.float32)
            places = place_of(state, head, slot_of(positions, SPEC.pinned, capacity), capacity, SPEC)
            x = enter(x, state, head, True, SPEC)
            encode(state.k, places, positions < length, x, KEYS, SPEC)


@triton.jit
def _pack(state: T, k: T, v: T, head: T, tokens: T, length: T, count: T, capacity: T, SPEC: tl.constexpr) -> None:
    keys, values = _load_both(k, v, head, tokens, count, SPEC)
    places = place_of(state, head, slot_of(length + tokens, SPEC.pinned, capacity), capacity, SPEC)
    kept = _survives(length + tokens, length + count, SPEC.pinned, capacity)
    _pack_side(state, keys, head, places, kept, True, SPEC)
    _pack_side(state, values, head, places, kept, False, SPEC)


@triton.jit
def _pack_side(state: T, x: T, head: T, places: T, kept: T, IS_KEY: tl.constexpr, SPEC: tl.constexpr) -> None:
    side = state.k if IS_KEY else state.v
    kind: tl.constexpr = SPEC.k.kind if IS_KEY else SPEC.v.kind
    SIDE: tl.constexpr = KEYS if IS_KEY else VALUES
    dim: tl.constexpr = SPEC.k.dim if IS_KEY else SPEC.v.dim
    if kind == EXACT:
        channels = tl.arange(0, x.shape[1])[None, :]
        tl.store(
            side.codes + offset_of(places, SIDE + CODES, SPEC)[:, None] + channels, x, kept[:, None] & (channels < dim)
        )
    else:
        encode(side, places, kept, enter(x.to(tl.float32), state, head, IS_KEY, SPEC), SIDE, SPEC)


@triton.jit
def _keep_residual(state: T, k: T, v: T, head: T, tokens: T, length: T, count: T, SPEC: tl.constexpr) -> None:
    size: tl.constexpr = SPEC.sinks + SPEC.recent
    if size > 0:
        keys, values = _load_both(k, v, head, tokens, count, SPEC)
        slots = slot_of(length + tokens, SPEC.sinks, size)
        kept = _survives(length + tokens, length + count, SPEC.sinks, size)[:, None]
        pointers, real = residual_pointers(state, state.k, head, slots, SPEC, SPEC.k.dim)
        tl.store(pointers, keys, kept & real)
        pointers, real = residual_pointers(state, state.v, head, slots, SPEC, SPEC.v.dim)
        tl.store(pointers, values, kept & real)


@triton.jit
def _load_both(k: T, v: T, head: T, tokens: T, count: T, SPEC: tl.constexpr) -> T:
    sequence, real = head // SPEC.heads, tokens < count
    keys = load_vectors(k, sequence, head % SPEC.heads, tokens, real, SPEC.k.dim, padded(SPEC.k.dim))
    return keys, load_vectors(v, sequence, head % SPEC.heads, tokens, real, SPEC.v.dim, padded(SPEC.v.dim))


@triton.jit
def _survives(positions: T, end: T, PINNED: tl.constexpr, slots: T) -> T:
    """False for padding, and for a token that its own chunk would overwrite."""
    return (positions < end) & ((positions < PINNED) | (positions >= end - (slots - PINNED)))
