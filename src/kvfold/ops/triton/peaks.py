"""The largest weight that each key receives, in two passes: each query's log-sum-exp, then each key's maximum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..state import Softmax
from .common import LOG2E, LOWEST, T, capped, load_vectors, padded, product, strided
from .launching import Launcher
from .online import weigh
from .plans import plan_scores


def peak_weights(q: Tensor, k: Tensor, held: Tensor, counted: Tensor, softmax: Softmax) -> Tensor:
    (batch, heads, _, dim), (_, query_heads, queries, _), tokens = k.shape, q.shape, held.shape[2]
    plan = plan_scores(dim, k.dtype, queries)
    lse = k.new_empty((batch, query_heads, queries), dtype=torch.float32)
    peaks = k.new_empty((batch, heads, tokens), dtype=torch.float32)
    launch = Launcher(strided(q), strided(k), held.contiguous(), lse, queries, tokens, softmax.scale, softmax.softcap)
    constants = dim, heads, query_heads // heads, heads // held.shape[1], plan
    options = {"num_warps": plan.warps, "num_stages": min(plan.stages, 2)}
    launch(lse_kernel, (batch * query_heads, -(-queries // plan.rows), 1), (), constants, **options)
    own = counted.contiguous(), peaks
    launch(peak_kernel, (batch * heads, -(-tokens // plan.block), 1), own, constants, **options)
    return peaks


@triton.jit(do_not_specialize=["queries", "tokens"])
def lse_kernel(
    q: T, k: T, held: T, lse: T, queries: T, tokens: T, scale: T, softcap: T,
    DIM: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, SHARING: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """In base 2. `SHARING` KV heads have the same row of `held`."""
    head, first = tl.program_id(0), tl.program_id(1) * PLAN.rows
    sequence, index = head // (HEADS * GROUP), first + tl.arange(0, PLAN.rows)
    tile = load_vectors(q, sequence, head % (HEADS * GROUP), index, index < queries, DIM, padded(DIM))
    held += (head // (GROUP * SHARING)).to(tl.int64) * tokens
    row_max = tl.full(index.shape, LOWEST, tl.float32)
    row_sum = tl.zeros(index.shape, tl.float32)
    for start in range(0, tokens + tl.minimum(first + PLAN.rows, queries), PLAN.block):
        slots = start + tl.arange(0, PLAN.block)
        keys = load_vectors(k, sequence, head // GROUP % HEADS, slots, slots < tokens + queries, DIM, padded(DIM))
        seen = (tl.load(held + slots, slots < tokens, 1) != 0)[:, None] & (slots[:, None] - tokens <= index[None, :])
        logits = tl.where(seen, _logits(keys, tile, scale, softcap), -float("inf"))
        _, _, row_max, row_sum = weigh(logits, row_max, row_sum)
    tl.store(lse + head.to(tl.int64) * queries + index, row_max + tl.log2(row_sum), index < queries)


@triton.jit(do_not_specialize=["queries", "tokens"])
def peak_kernel(
    q: T, k: T, held: T, lse: T, queries: T, tokens: T, scale: T, softcap: T, counted: T, peaks: T,
    DIM: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, SHARING: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    head, slots = tl.program_id(0), tl.program_id(1) * PLAN.block + tl.arange(0, PLAN.block)
    sequence, tiles = head // HEADS, tl.cdiv(queries, PLAN.rows)
    keys = load_vectors(k, sequence, head % HEADS, slots, slots < tokens, DIM, padded(DIM))
    best = tl.full(slots.shape, -float("inf"), tl.float32)
    for turn in range(GROUP * tiles):
        query_head, index = head * GROUP + turn // tiles, turn % tiles * PLAN.rows + tl.arange(0, PLAN.rows)
        real = tl.load(counted + sequence.to(tl.int64) * queries + index, index < queries, 0) != 0
        tile = load_vectors(q, sequence, query_head % (HEADS * GROUP), index, real, DIM, padded(DIM))
        shift = tl.load(lse + query_head.to(tl.int64) * queries + index, real, float("inf"))
        best = tl.maximum(best, tl.max(_logits(keys, tile, scale, softcap) - shift[None, :], 1))
    is_held = tl.load(held + (head // SHARING).to(tl.int64) * tokens + slots, slots < tokens, 0) != 0
    tl.store(peaks + head.to(tl.int64) * tokens + slots, tl.where(is_held, best / LOG2E, -float("inf")), slots < tokens)


@triton.jit
def _logits(keys: T, tile: T, scale: T, softcap: T) -> T:
    """[keys, queries], in base 2."""
    logits = product(keys, tl.trans(tile), tl.zeros((keys.shape[0], tile.shape[0]), tl.float32))
    return capped(logits * scale, softcap) * LOG2E
