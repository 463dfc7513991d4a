"""Keep the newest queries in a ring, for the next eviction."""

import triton
import triton.language as tl

from ..ledger import Ledger
from ..state import Bounds, Chunk, State
from .common import T, count_of, load_vectors, padded, strided
from .launching import launch


def remember(state: State, ledger: Ledger, chunk: Chunk, bounds: Bounds) -> None:
    """Call it before the chunk is stored. A row that would pass the limit is left as it is."""
    assert chunk.q is not None and ledger.queries is not None
    batch, heads, ring, dim = ledger.queries.shape
    tokens = chunk.q.shape[2]
    launch(
        remember_kernel, (batch, min(tokens, ring), -(-heads // 16)),
        (state.counters, ledger.evicted, ledger.queries, ledger.query_ends, strided(chunk.q), chunk.counts,
         tokens, ring, state.counters.stride(0), bounds.limit),
        (heads, dim), num_warps=4,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "ring", "stride", "limit"])
def remember_kernel(
    counters: T, evicted: T, queries: T, ends: T, q: T, counts: T, tokens: T, ring: T, stride: T, limit: T,
    HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    length, count = tl.load(counters + row * stride), count_of(counts, row, tokens)
    token = count - 1 - tl.program_id(1)
    if token >= 0 and count <= limit - length:
        position = length + tl.load(evicted + row) + token
        heads, channels = tl.program_id(2) * 16 + tl.arange(0, 16), tl.arange(0, padded(DIM))[None, :]
        x = load_vectors(q, row, heads, token, heads < HEADS, DIM, padded(DIM))
        slots = (row.to(tl.int64) * HEADS + heads) * ring + position % ring
        tl.store(queries + slots[:, None] * DIM + channels, x, (heads < HEADS)[:, None] & (channels < DIM))
        tl.store(ends + row * ring + position % ring, position + 1)
