"""Flash attention of many queries over a segment of decoded keys, with windows, sinks and softcap."""

import triton
import triton.language as tl
from torch import Tensor

from ..state import Chunk, Partial, Softmax, Spec
from .common import (
    FLAT,
    LOG2E,
    LOWEST,
    T,
    capped,
    count_of,
    load_vectors,
    padded,
    product,
    start_of,
    strided,
    strided_chunk,
    visible,
    window_start,
)
from .launching import launch
from .plans import plan_dense


def attend_segment(
    spec: Spec, chunk: Chunk, segment: tuple[Tensor, Tensor] | None, spans: Tensor, softmax: Softmax, total: Partial
) -> Partial:
    """`total` is dense, and changes in place."""
    assert chunk.q is not None
    (q, k, v), (_, heads, columns, _), (batch, listed, _) = strided_chunk(chunk), chunk.q.shape, spans.shape
    if segment is not None:
        k, v = map(strided, segment)
    plan = plan_dense(max(spec.k.dim, spec.v.dim), chunk.q.dtype, chunk.q.device)
    launch(
        dense_kernel, (-(-chunk.tokens // plan.rows) * batch * heads, 1, 1),
        (q, k, v, chunk.counts, spans, total.out, total.lse, chunk.tokens, columns, softmax.scale, softmax.softcap),
        (spec, heads // spec.heads, heads // listed, plan.rows, plan.block),
        num_warps=plan.warps, num_stages=plan.stages,
    )  # fmt: skip
    return total


@triton.jit(do_not_specialize=["tokens", "columns"])
def dense_kernel(
    q: T, k: T, v: T, counts: T, spans: T, total: T, total_lse: T, tokens: T, columns: T, scale: T, softcap: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, SHARING: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`SHARING` query heads have the same spans."""
    tiles = tl.cdiv(tokens, ROWS)
    head = tl.program_id(0) // tiles
    start = (tiles - 1 - tl.program_id(0) % tiles) * ROWS  # the longest causal rows go first
    sequence, query_head = head // (SPEC.heads * GROUP), head % (SPEC.heads * GROUP)
    index, tokens = start + tl.arange(0, ROWS), count_of(counts, sequence, tokens)
    queries = load_vectors(q, sequence, query_head, index, index < tokens, SPEC.k.dim, padded(SPEC.k.dim))
    spans += 3 * (head // SHARING)
    first_query, first_key = tl.load(spans), tl.load(spans + 1)
    count = tl.where(start < tokens, tl.load(spans + 2) - first_key, 0)
    keys, values = head_of(k, sequence, query_head // GROUP), head_of(v, sequence, query_head // GROUP)

    # In tiles of keys: [low, high) holds all that a query here sees, and every query sees [inner, outer).
    own = first_query + start - first_key
    high = tl.cdiv(tl.maximum(tl.minimum(own + ROWS, count), 0), BLOCK)
    outer = tl.maximum(tl.minimum(own + 1, count), 0) // BLOCK
    low, inner, pinned = 0, 0, 0
    if SPEC.window > 0:
        low = tl.minimum(tl.maximum(window_start(first_query + start, SPEC) - first_key, 0) // BLOCK, outer)
        shared = window_start(first_query + start + ROWS - 1, SPEC) - first_key
        inner = tl.minimum(tl.cdiv(tl.maximum(shared, 0), BLOCK), outer)
        pinned = tl.minimum(tl.cdiv(tl.maximum(SPEC.pinned - first_key, 0), BLOCK), low)

    channels = tl.arange(0, padded(SPEC.v.dim))[None, :]
    if len(q) != FLAT:
        targets = head.to(tl.int64) * columns + index
    else:
        targets = query_head.to(tl.int64) * columns + tl.load(q.starts + sequence) + index
    pointers = total + targets[:, None] * SPEC.v.dim + channels
    mask = (index < tokens)[:, None] & (channels < SPEC.v.dim)
    row_max = tl.full((ROWS,), LOWEST, tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, padded(SPEC.v.dim)), tl.float32)

    for tile in range(inner, outer):
        logits, x = _tile(queries, k, v, keys, values, tile * BLOCK, None, scale, softcap, SPEC, BLOCK)
        row_max, row_sum, out = _accumulate(logits, x, row_max, row_sum, out)
    # The tiles that need a mask: the sinks, the window's edge, and the diagonal.
    before = pinned + inner - low
    for i in range(0, before + high - outer):
        edge = tl.where(i < pinned, i, tl.where(i < before, low + i - pinned, outer + i - before)) * BLOCK
        logits, x = _tile(queries, k, v, keys, values, edge, count, scale, softcap, SPEC, BLOCK)
        slots = edge + tl.arange(0, BLOCK)
        held = tl.where(slots < count, first_key + slots, -1)
        logits = tl.where(visible((first_query + index)[:, None], held[None, :], SPEC), logits, -float("inf"))
        row_max, row_sum, out = _accumulate(logits, x, row_max, row_sum, out)

    earlier = tl.load(total_lse + targets, index < tokens, 0.0) * LOG2E
    new_max = tl.maximum(row_max, earlier)
    decay, weight = tl.exp2(row_max - new_max), tl.exp2(earlier - new_max)
    row_sum = row_sum * decay + weight
    share = tl.where(row_sum == 0, 0.0, 1.0 / row_sum)
    tl.store(pointers, out * (decay * share)[:, None] + tl.load(pointers, mask) * (weight * share)[:, None], mask)
    tl.store(total_lse + targets, (new_max + tl.log2(row_sum)) / LOG2E, index < tokens)


@triton.jit
def _tile(
    q: T, k: T, v: T, keys: T, values: T, start: T, count: T, scale: T, softcap: T,
    SPEC: tl.constexpr, BLOCK: tl.constexpr,
) -> T:  # fmt: skip
    """Base-2 logits and values of one tile. Without a `count`, all of its keys are real."""
    x = load_tile(keys, k.token, start, count, SPEC.k.dim, BLOCK)
    logits = product(q, tl.trans(x), tl.zeros((q.shape[0], BLOCK), tl.float32))
    logits = logits * (scale * LOG2E) if softcap is None else capped(logits * scale, softcap) * LOG2E
    return logits, load_tile(values, v.token, start, count, SPEC.v.dim, BLOCK)


@triton.jit
def head_of(x: T, sequence: T, head: T) -> T:
    return x.data + start_of(x, sequence) + head.to(tl.int64) * x.head


@triton.jit
def load_tile(head: T, stride: T, start: T, count: T, DIM: tl.constexpr, BLOCK: tl.constexpr) -> T:
    """Like `load_vectors`, but with 32-bit offsets inside the tile, which the inner loop needs for speed."""
    index, channels = tl.arange(0, BLOCK)[:, None], tl.arange(0, padded(DIM))[None, :]
    base = head + tl.cast(start, tl.int64) * stride
    mask = channels < DIM if count is None else (channels < DIM) & (start + index < count)
    return tl.load(base + (index * stride + channels), mask, 0.0)


@triton.jit
def _accumulate(logits: T, v: T, row_max: T, row_sum: T, out: T) -> T:
    """One step of the online softmax, over base-2 logits [rows, tokens] and exact values."""
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    weights = tl.exp2(logits - new_max[:, None])
    decay = tl.exp2(row_max - new_max)
    return new_max, row_sum * decay + tl.sum(weights, 1), product(weights.to(v.dtype), v, out * decay[:, None])
