"""The attention that each key receives, in two passes: each query's log-sum-exp, then each key's sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import FUSED, LOG2E, LOWEST, T, load_vectors, padded, product, strided
from .online import weigh
from .plans import plan_scores


def received(q: Tensor, k: Tensor, reach: Tensor, scale: float, merged: int, power: int) -> Tensor:
    batch, heads, tokens, dim = k.shape
    group = q.shape[1] // heads
    rows = q.shape[2] * group // merged
    # Each merged head has its own tile of queries in shared memory, so many of them need the narrowest.
    plan = plan_scores(dim, k.dtype, rows if merged <= 4 else 1)
    tiles, blocks = -(-rows // plan.rows), -(-tokens // plan.block)
    splits = max(min(512 // (batch * heads * tiles), blocks // 4), 1)
    inputs = (strided(q), strided(k), reach.int().expand(-1, heads, -1).contiguous())
    sizes, constants = (heads, q.shape[2], rows, tokens, scale), (dim, group, merged, plan)
    options = {"num_warps": plan.warps, "num_stages": min(plan.stages, 2), **FUSED}

    parts = k.new_empty((splits, batch * heads, rows), dtype=torch.float32)
    normalize_kernel[(batch * heads * tiles, splits)](*inputs, parts, *sizes, *constants, **options)
    lse = parts.logsumexp(0) if splits > 1 else parts
    total = k.new_empty((batch, heads, tokens), dtype=torch.float32)
    received_kernel[(batch * heads * blocks,)](*inputs, lse, total, *sizes, float(power), *constants, **options)
    return total


@triton.jit(do_not_specialize=["heads", "queries", "rows", "tokens"])
def normalize_kernel(
    q: T, k: T, reach: T, parts: T, heads: T, queries: T, rows: T, tokens: T, scale: T,
    DIM: tl.constexpr, GROUP: tl.constexpr, MERGED: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(rows, PLAN.rows)
    head, split = tl.program_id(0) // tiles, tl.program_id(1)
    index = tl.program_id(0) % tiles * PLAN.rows + tl.arange(0, PLAN.rows)
    tile, ends = _load_queries(q, reach, head, heads, index, queries, rows, DIM, GROUP, MERGED)
    row_max = tl.full(index.shape, LOWEST, tl.float32)
    row_sum = tl.zeros(index.shape, tl.float32)
    for start in range(split * PLAN.block, tokens, tl.num_programs(1) * PLAN.block):
        slots = start + tl.arange(0, PLAN.block)
        keys = load_vectors(k, head // heads, head % heads, slots, slots < tokens, DIM, padded(DIM))
        logits = _logits(keys, tile, slots, ends, scale, MERGED)
        _, _, row_max, row_sum = weigh(logits, row_max, row_sum)
    first = (split * (tl.num_programs(0) // tiles) + head).to(tl.int64) * rows
    tl.store(parts + first + index, (row_max + tl.log2(row_sum)) / LOG2E, index < rows)


@triton.jit(do_not_specialize=["heads", "queries", "rows", "tokens"])
def received_kernel(
    q: T, k: T, reach: T, lse: T, total: T, heads: T, queries: T, rows: T, tokens: T, scale: T, power: T,
    DIM: tl.constexpr, GROUP: tl.constexpr, MERGED: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(tokens, PLAN.block)
    head = tl.program_id(0) // blocks
    slots = tl.program_id(0) % blocks * PLAN.block + tl.arange(0, PLAN.block)
    keys = load_vectors(k, head // heads, head % heads, slots, slots < tokens, DIM, padded(DIM))
    width: tl.constexpr = PLAN.rows
    sums = tl.zeros((keys.shape[0], width), tl.float32)
    for start in tl.range(0, rows, PLAN.rows, num_stages=1 if MERGED > 1 else 2):
        index = start + tl.arange(0, PLAN.rows)
        tile, ends = _load_queries(q, reach, head, heads, index, queries, rows, DIM, GROUP, MERGED)
        shift = tl.load(lse + head.to(tl.int64) * rows + index, ends > 0, 0.0) * LOG2E
        sums += tl.exp2((_logits(keys, tile, slots, ends, scale, MERGED) - shift[None, :]) * power)
    tl.store(total + head.to(tl.int64) * tokens + slots, tl.sum(sums, 1), slots < tokens)


@triton.jit
def _load_queries(
    q: T, reach: T, head: T, heads: T, index: T, queries: T, rows: T,
    DIM: tl.constexpr, GROUP: tl.constexpr, MERGED: tl.constexpr,
) -> T:  # fmt: skip
    """One [dim, rows] tile for each of the merged heads, and how many keys each row sees."""
    sequence, tokens, real = head // heads, index % queries, index < rows
    first = head % heads * GROUP + index // queries * MERGED
    tile: T = ()
    for member in tl.static_range(MERGED):
        tile = tile + (tl.trans(load_vectors(q, sequence, first + member, tokens, real, DIM, padded(DIM))),)
    return tile, tl.load(reach + head.to(tl.int64) * queries + tokens, real, 0)


@triton.jit
def _logits(keys: T, tile: T, slots: T, ends: T, scale: T, MERGED: tl.constexpr) -> T:
    logits = tl.full((keys.shape[0], ends.shape[0]), -float("inf"), tl.float32)
    for member in tl.static_range(MERGED):
        logits = tl.maximum(logits, product(keys, tile[member], tl.zeros_like(logits)) * (scale * LOG2E))
    return tl.where(slots[:, None] < ends[None, :], logits, -float("inf"))
