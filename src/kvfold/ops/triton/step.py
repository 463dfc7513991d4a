"""A decode step in two launches: attend in splits; then merge them, while other programs store the chunk."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..state import Bounds, Chunk, Softmax, Spec, State
from . import plans
from .common import LOG2E, LOWEST, T, padded, strided
from .frame import leave
from .launching import launch
from .split import split_kernel
from .store import store_head

MOST_EXTRA = tl.constexpr(8)


def step(state: State, spec: Spec, chunk: Chunk, softmax: Softmax, bounds: Bounds, keep: bool) -> Tensor:
    """Attention of a few queries over what is held and the chunk. With `keep`, the chunk is then stored."""
    assert chunk.q is not None
    batch, query_heads, tokens, _ = chunk.q.shape
    heads, group, capacity = batch * spec.heads, query_heads // spec.heads, state.capacity
    plan, most = plans.plan_step(spec, chunk.q.dtype, heads, group * tokens, chunk.q.device)
    splits = max(min(most, -(-min(bounds.longest, capacity) // plan.least)), 1)
    # With processors to spare, each tile of exact tokens gets a program, or it would be the last to finish.
    exact_tiles = -(-(spec.sinks + spec.recent) // 16) + (chunk.k is not None)
    extra = min(exact_tiles, MOST_EXTRA.value if most >= 32 else 1)
    queries = heads * group * tokens
    q, k, v = strided(chunk.q), strided(chunk.k), strided(chunk.v)

    # A part is an output and its log-sum-exp, padded so that the next one stays aligned.
    parts = chunk.q.new_empty((queries, splits + extra, spec.v.dim + 4), dtype=torch.float32)
    launch(
        split_kernel, (heads, splits + extra, -(-group * tokens // plan.rows)),
        (state, q, k, v, chunk.counts, parts, tokens, capacity, splits, extra, softmax.scale, softmax.softcap),
        (spec, group, tokens == 1, plan), num_warps=plan.warps, num_stages=plan.stages,
    )  # fmt: skip
    # Tokens before heads, which is the order that the output projection wants.
    out = chunk.q.new_empty((batch, tokens, query_heads, spec.v.dim))
    warps = 1 if most <= 8 and tokens == 1 else 4
    limit = bounds.limit if keep else None
    launch(
        merge_kernel, (queries + heads if keep else queries, 1, 1),
        (state, q, k, v, chunk.counts, parts, softmax.sink_logits, out, tokens, capacity, splits, extra, heads, limit),
        (spec, group, warps, 8 if warps == 1 else 64), num_warps=warps,
    )  # fmt: skip
    return out.transpose(1, 2)


@triton.jit(do_not_specialize=["tokens", "capacity", "splits", "extra", "heads", "limit"])
def merge_kernel(
    state: T, q: T, k: T, v: T, counts: T, parts: T, sink_logits: T, out: T,
    tokens: T, capacity: T, splits: T, extra: T, heads: T, limit: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """A merge reads nothing that a store writes, so the two run side by side."""
    program = tl.program_id(0)
    if limit is None:
        _merge(state, parts, sink_logits, out, program, tokens, splits, extra, SPEC, GROUP, SPLITS)
    elif program < heads:
        store_head(state, q, k, v, counts, program, tokens, capacity, limit, SPEC, GROUP, TILE)
    else:
        _merge(state, parts, sink_logits, out, program - heads, tokens, splits, extra, SPEC, GROUP, SPLITS)


@triton.jit
def _merge(
    state: T, parts: T, sink_logits: T, out: T, query: T, tokens: T, splits: T, extra: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    dim: tl.constexpr = SPEC.v.dim
    head, token = query // (tokens * GROUP), query // GROUP % tokens
    query_head = head % SPEC.heads * GROUP + query % GROUP
    parts += query.to(tl.int64) * (splits + extra) * (dim + 4)
    exact, exact_lse = _load_parts(parts, splits, splits + extra, dim, MOST_EXTRA)
    top = tl.maximum(tl.max(exact_lse), LOWEST)
    if sink_logits is not None:
        sink = tl.load(sink_logits + query_head).to(tl.float32) * LOG2E
        top = tl.maximum(top, sink)

    # These parts are in the values' frame, so they are summed apart and leave it together.
    mass = tl.zeros((), tl.float32)
    packed = tl.zeros((1, padded(dim)), tl.float32)
    for start in range(0, splits, SPLITS):
        x, lse = _load_parts(parts, start, splits, dim, SPLITS)
        new_top = tl.maximum(top, tl.max(lse))
        weights, decay = tl.exp2(lse - new_top), tl.exp2(top - new_top)
        packed = packed * decay + tl.sum(x * weights[:, None], 0, keep_dims=True)
        top, mass = new_top, mass * decay + tl.sum(weights)

    exact_weights = tl.exp2(exact_lse - top)
    mass += tl.sum(exact_weights)
    if sink_logits is not None:
        mass += tl.exp2(sink - top)
    result = leave(packed, state, head, False, SPEC) + tl.sum(exact * exact_weights[:, None], 0, keep_dims=True)
    channels = tl.arange(0, padded(dim))[None, :]
    target = (((head // SPEC.heads).to(tl.int64) * tokens + token) * SPEC.heads * GROUP + query_head) * dim
    tl.store(out + target + channels, result * tl.where(mass == 0, 0.0, 1.0 / mass), channels < dim)


@triton.jit
def _load_parts(parts: T, start: T, stop: T, DIM: tl.constexpr, COUNT: tl.constexpr) -> T:
    index, channels = start + tl.arange(0, COUNT), tl.arange(0, padded(DIM))[None, :]
    lse = tl.load(parts + index * (DIM + 4) + DIM, index < stop, -float("inf"))
    x = tl.load(parts + index[:, None] * (DIM + 4) + channels, (index < stop)[:, None] & (channels < DIM), 0.0)
    return tl.where((lse == -float("inf"))[:, None], 0.0, x), lse  # an empty split wrote no output
