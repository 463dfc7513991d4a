"""Keep the newest queries in a ring, for the next eviction."""

import triton
import triton.language as tl

from ..state import Bounds, Chunk, QueryRing, Sequences
from .common import T, count_of, load_vectors, padded, strided
from .launching import launch


def remember(ring: QueryRing, sequences: Sequences, chunk: Chunk, bounds: Bounds) -> None:
    batch, heads, size, dim = ring.vectors.shape
    tokens, limits = chunk.tokens, sequences.limits
    # Every head has seen the same tokens, so the first speaks for all.
    strides = sequences.lengths.stride(0), ring.evicted.stride(0), 0 if limits is None else limits.stride(0)
    launch(
        remember_kernel, (batch, min(tokens, size), -(-heads // 16)),
        (sequences.lengths, limits, *ring, strided(chunk.q, chunk.ragged), chunk.counts, tokens, size, bounds.limit),
        (heads, dim, *strides), num_warps=4,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "size", "limit"])
def remember_kernel(
    lengths: T, limits: T, vectors: T, ends: T, evicted: T, q: T, counts: T, tokens: T, size: T, limit: T,
    HEADS: tl.constexpr, DIM: tl.constexpr, LENGTHS: tl.constexpr, EVICTED: tl.constexpr, LIMITS: tl.constexpr,
) -> None:  # fmt: skip
    sequence = tl.program_id(0)
    length, count = tl.load(lengths + sequence * LENGTHS), count_of(counts, sequence, tokens)
    if limits is not None:
        limit = tl.minimum(limit, tl.load(limits + sequence * LIMITS))
    token = count - 1 - tl.program_id(1)
    if token >= 0 and count <= limit - length:
        position = length + tl.load(evicted + sequence * EVICTED) + token
        heads, channels = tl.program_id(2) * 16 + tl.arange(0, 16), tl.arange(0, padded(DIM))[None, :]
        x = load_vectors(q, sequence, heads, token, heads < HEADS, DIM, padded(DIM))
        slots = (sequence.to(tl.int64) * HEADS + heads) * size + position % size
        tl.store(vectors + slots[:, None] * DIM + channels, x, (heads < HEADS)[:, None] & (channels < DIM))
        tl.store(ends + sequence * size + position % size, position + 1)
