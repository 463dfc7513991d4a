"""Cosines between the keys of one head. `inverse` is 1 / |k|, and 0 where there is no key."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import FUSED, T, load_vectors, padded, product, strided
from .dense import head_of, load_tile
from .plans import plan_scores

TILE = tl.constexpr(32)
# Tiles searched between two checks for an early end.
SEARCHED = tl.constexpr(16)


def alignment(k: Tensor, inverse: Tensor) -> Tensor:
    batch, heads, tokens, dim = k.shape
    grid = (batch * heads, max(min(1024 // (batch * heads), tokens // 256), 1))
    parts, out = inverse.new_empty(*grid, dim), torch.empty_like(inverse)
    direction_kernel[grid](strided(k), inverse, parts, heads, tokens, dim, **FUSED)
    alignment_kernel[grid](strided(k), inverse, parts.sum(1), out, heads, tokens, dim, **FUSED)
    return out


def last_similar(k: Tensor, inverse: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    batch, heads, tokens, dim = k.shape
    plan = plan_scores(dim, k.dtype, tokens)
    partners, cosines = torch.empty_like(inverse, dtype=torch.int32), torch.empty_like(inverse)
    similar_kernel[(batch * heads * -(-tokens // plan.block),)](
        strided(k), inverse, partners, cosines, heads, tokens, float(threshold), dim, plan.block, plan.rows,
        num_warps=plan.warps, num_stages=plan.stages, **FUSED,
    )  # fmt: skip
    return partners, cosines


@triton.jit(do_not_specialize=["heads", "tokens"])
def direction_kernel(k: T, inverse: T, parts: T, heads: T, tokens: T, DIM: tl.constexpr) -> None:
    head, channels = tl.program_id(0), tl.arange(0, padded(DIM))
    total = tl.zeros((TILE, padded(DIM)), tl.float32)
    for start in range(tl.program_id(1) * TILE, tokens, tl.num_programs(1) * TILE):
        total += _units(k, inverse, head, heads, start + tl.arange(0, TILE), tokens, DIM)
    part = head.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tl.store(parts + part * DIM + channels, tl.sum(total, 0), channels < DIM)


@triton.jit(do_not_specialize=["heads", "tokens"])
def alignment_kernel(k: T, inverse: T, totals: T, out: T, heads: T, tokens: T, DIM: tl.constexpr) -> None:
    head, channels = tl.program_id(0), tl.arange(0, padded(DIM))[None, :]
    total = tl.load(totals + head.to(tl.int64) * DIM + channels, channels < DIM, 0.0)
    for start in range(tl.program_id(1) * TILE, tokens, tl.num_programs(1) * TILE):
        slots = start + tl.arange(0, TILE)
        sums = tl.sum(_units(k, inverse, head, heads, slots, tokens, DIM) * total, 1)
        tl.store(out + head.to(tl.int64) * tokens + slots, sums, slots < tokens)


@triton.jit(do_not_specialize=["heads", "tokens"])
def similar_kernel(
    k: T, inverse: T, partners: T, cosines: T, heads: T, tokens: T, threshold: T,
    DIM: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Searches from the newest key back, and stops once each of its own keys has a partner."""
    tiles = tl.cdiv(tokens, ROWS)
    head = tl.program_id(0) // tiles
    slots = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    first = head.to(tl.int64) * tokens
    keys = load_vectors(k, head // heads, head % heads, slots, slots < tokens, DIM, padded(DIM))
    own = tl.load(inverse + first + slots, slots < tokens, 0.0)
    bar = tl.where(own > 0, threshold / own, float("inf"))
    found = tl.zeros((ROWS,), tl.int32)
    end = tl.cdiv(tokens, BLOCK)
    while end > 0:
        begin = tl.maximum(end - SEARCHED, 0)
        for tile in range(begin, end):
            columns = tile * BLOCK + tl.arange(0, BLOCK)
            others = load_tile(head_of(k, head // heads, head % heads), k.token, tile * BLOCK, tokens, DIM, BLOCK)
            x = product(keys, tl.trans(others), tl.zeros((ROWS, BLOCK), tl.float32))
            x *= tl.load(inverse + first + columns, columns < tokens, 0.0)[None, :]
            is_similar = (x > bar[:, None]) & (slots[:, None] != columns[None, :])
            found = tl.maximum(found, tl.max(tl.where(is_similar, columns[None, :], 0), 1))
        end = tl.where(tl.max(tl.where(found == 0, own, 0.0)) > 0, begin, 0)
    cosine = tl.sum(
        _units(k, inverse, head, heads, slots, tokens, DIM) * _units(k, inverse, head, heads, found, tokens, DIM), 1
    )
    tl.store(partners + first + slots, found, slots < tokens)
    tl.store(cosines + first + slots, tl.where(found == slots, 0.0, cosine), slots < tokens)


@triton.jit
def _units(k: T, inverse: T, head: T, heads: T, slots: T, tokens: T, DIM: tl.constexpr) -> T:
    keys = load_vectors(k, head // heads, head % heads, slots, slots < tokens, DIM, padded(DIM))
    return keys.to(tl.float32) * tl.load(inverse + head.to(tl.int64) * tokens + slots, slots < tokens, 0.0)[:, None]
