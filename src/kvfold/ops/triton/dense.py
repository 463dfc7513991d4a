"""Flash attention of many queries over a block of exact keys, with windows, sinks and softcap."""

import triton
import triton.language as tl
from torch import Tensor

from ..state import Partial, Softmax, Spec
from .common import LOG2E, LOWEST, T, capped, load_vectors, padded, product, strided, visible
from .plans import plan_block


def attend_block(
    spec: Spec, q: Tensor, k: Tensor, v: Tensor, spans: Tensor, softmax: Softmax, total: Partial
) -> Partial:
    """Add a block of exact keys to `total`, in place.

    `spans` is [batch, 3]: the position of the first query, of the first key, and past the last real key.
    """
    batch, heads, tokens, _ = q.shape
    plan = plan_block(spec, q.dtype, q.device)
    dense_kernel[(-(-tokens // plan.rows) * batch * heads,)](
        strided(q), strided(k), strided(v), spans, total.out, total.lse, tokens, softmax.scale, softmax.softcap,
        spec, heads // spec.heads, plan.rows, plan.block, num_warps=plan.warps, num_stages=plan.stages,
    )  # fmt: skip
    return total


@triton.jit(do_not_specialize=["tokens"])
def dense_kernel(
    q: T, k: T, v: T, spans: T, total: T, total_lse: T, tokens: T, scale: T, softcap: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(tokens, ROWS)
    head = tl.program_id(0) // tiles
    start = (tiles - 1 - tl.program_id(0) % tiles) * ROWS  # the longest causal rows go first
    row, query_head = head // (SPEC.heads * GROUP), head % (SPEC.heads * GROUP)
    index = start + tl.arange(0, ROWS)
    queries = load_vectors(q, row, query_head, index, index < tokens, SPEC.k.dim, padded(SPEC.k.dim))
    first_query, first_key = tl.load(spans + 3 * row), tl.load(spans + 3 * row + 1)
    count = tl.load(spans + 3 * row + 2) - first_key

    # In tiles of keys: [low, high) holds all that a query here sees, and every query sees [inner, outer).
    own = first_query + start - first_key
    high = tl.cdiv(tl.maximum(tl.minimum(own + ROWS, count), 0), BLOCK)
    outer = tl.maximum(tl.minimum(own + 1, count), 0) // BLOCK
    low, inner, pinned = 0, 0, 0
    if SPEC.window > 0:
        low = tl.minimum(tl.maximum(own - SPEC.window + 1, 0) // BLOCK, outer)
        inner = tl.minimum(tl.cdiv(tl.maximum(own + ROWS - SPEC.window, 0), BLOCK), outer)
        pinned = tl.minimum(tl.cdiv(tl.maximum(SPEC.pinned - first_key, 0), BLOCK), low)

    channels = tl.arange(0, padded(SPEC.v.dim))[None, :]
    targets = head.to(tl.int64) * tokens + index
    pointers = total + targets[:, None] * SPEC.v.dim + channels
    mask = (index < tokens)[:, None] & (channels < SPEC.v.dim)
    top = tl.full((ROWS,), LOWEST, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, padded(SPEC.v.dim)), tl.float32)

    for tile in range(inner, outer):
        logits, values = _tile(queries, k, v, row, query_head // GROUP, tile * BLOCK, None, scale, softcap, SPEC, BLOCK)
        top, mass, out = _accumulate(logits, values, top, mass, out)
    # The tiles that need a mask: the sinks, the window's edge, and the diagonal.
    before = pinned + inner - low
    for i in range(0, before + high - outer):
        edge = tl.where(i < pinned, i, tl.where(i < before, low + i - pinned, outer + i - before)) * BLOCK
        logits, values = _tile(queries, k, v, row, query_head // GROUP, edge, count, scale, softcap, SPEC, BLOCK)
        columns = edge + tl.arange(0, BLOCK)
        held = tl.where(columns < count, first_key + columns, -1)
        logits = tl.where(visible((first_query + index)[:, None], held[None, :], SPEC), logits, -float("inf"))
        top, mass, out = _accumulate(logits, values, top, mass, out)

    earlier = tl.load(total_lse + targets, index < tokens, 0.0) * LOG2E
    new_top = tl.maximum(top, earlier)
    decay, weight = tl.exp2(top - new_top), tl.exp2(earlier - new_top)
    mass = mass * decay + weight
    share = tl.where(mass == 0, 0.0, 1.0 / mass)
    tl.store(pointers, out * (decay * share)[:, None] + tl.load(pointers, mask) * (weight * share)[:, None], mask)
    tl.store(total_lse + targets, (new_top + tl.log2(mass)) / LOG2E, index < tokens)


@triton.jit
def _tile(
    q: T, k: T, v: T, row: T, head: T, start: T, count: T, scale: T, softcap: T,
    SPEC: tl.constexpr, BLOCK: tl.constexpr,
) -> T:  # fmt: skip
    """Base-2 logits and values of one tile. Without a `count`, all of its keys are real."""
    keys = load_tile(k, row, head, start, count, SPEC.k.dim, BLOCK)
    logits = product(q, tl.trans(keys), tl.zeros((q.shape[0], BLOCK), tl.float32))
    logits = logits * (scale * LOG2E) if softcap is None else capped(logits * scale, softcap) * LOG2E
    return logits, load_tile(v, row, head, start, count, SPEC.v.dim, BLOCK)


@triton.jit
def load_tile(x: T, row: T, head: T, start: T, count: T, DIM: tl.constexpr, BLOCK: tl.constexpr) -> T:
    """Like `load_vectors`, but with 32-bit offsets inside the tile, which the inner loop needs for speed."""
    index, channels = tl.arange(0, BLOCK)[:, None], tl.arange(0, padded(DIM))[None, :]
    base = x.data + row.to(tl.int64) * x.batch + head.to(tl.int64) * x.head + tl.cast(start, tl.int64) * x.token
    mask = channels < DIM if count is None else (channels < DIM) & (start + index < count)
    return tl.load(base + (index * x.token + channels), mask, 0.0)


@triton.jit
def _accumulate(logits: T, v: T, top: T, mass: T, out: T) -> T:
    """One step of the online softmax, over base-2 logits [rows, tokens] and exact values."""
    new_top = tl.maximum(top, tl.max(logits, 1))
    weights = tl.exp2(logits - new_top[:, None])
    decay = tl.exp2(top - new_top)
    return new_top, mass * decay + tl.sum(weights, 1), product(weights.to(v.dtype), v, out * decay[:, None])
