"""A decode step in two launches: attend in splits; then merge them, while other programs store the chunk."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..state import Bounds, Chunk, Softmax, Spec, State
from .common import LOG2E, LOWEST, T, padded, strided
from .frame import leave
from .plans import plan_step
from .split import split_kernel
from .store import few_tile, store_head


def step(state: State, spec: Spec, chunk: Chunk, softmax: Softmax, bounds: Bounds, keep: bool) -> Tensor:
    """Attention of a few queries over what is held and the chunk. With `keep`, the chunk is then stored."""
    assert chunk.q is not None
    batch, query_heads, tokens, _ = chunk.q.shape
    heads, group, capacity = batch * spec.heads, query_heads // spec.heads, state.capacity
    plan, most = plan_step(spec, chunk.q.dtype, heads, group * tokens, chunk.q.device)
    splits = max(min(most, -(-min(bounds.longest, capacity) // plan.least)), 1)
    limit = bounds.limit if keep else None
    queries = heads * group * tokens
    q, k, v = strided(chunk.q), strided(chunk.k), strided(chunk.v)

    # A part is an output and its log-sum-exp, padded so that the next one stays aligned.
    parts = chunk.q.new_empty((queries, splits + 1, spec.v.dim + 4), dtype=torch.float32)
    split_kernel[(heads, splits + 1, -(-group * tokens // plan.rows))](
        state, q, k, v, chunk.counts, parts, tokens, capacity, splits, softmax.scale, softmax.softcap,
        spec, group, tokens == 1, plan, num_warps=plan.warps, num_stages=plan.stages,
    )  # fmt: skip
    # Tokens before heads, which is the order that the output projection wants.
    out = chunk.q.new_empty((batch, tokens, query_heads, spec.v.dim))
    merge_kernel[(queries if limit is None else queries + heads,)](
        state, q, k, v, chunk.counts, parts, softmax.sink_logits, out, tokens, capacity, splits, heads, limit,
        spec, group, few_tile(tokens), 16 if most <= 16 else 64,
    )  # fmt: skip
    return out.transpose(1, 2)


@triton.jit(do_not_specialize=["tokens", "capacity", "splits", "heads", "limit"])
def merge_kernel(
    state: T, q: T, k: T, v: T, counts: T, parts: T, sink_logits: T, out: T,
    tokens: T, capacity: T, splits: T, heads: T, limit: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """A merge reads nothing that a store writes, so the two run side by side."""
    program = tl.program_id(0)
    if limit is None:
        _merge(state, parts, sink_logits, out, program, tokens, splits, SPEC, GROUP, SPLITS)
    elif program < heads:
        store_head(state, q, k, v, counts, program, tokens, capacity, limit, SPEC, GROUP, TILE)
    else:
        _merge(state, parts, sink_logits, out, program - heads, tokens, splits, SPEC, GROUP, SPLITS)


@triton.jit
def _merge(
    state: T, parts: T, sink_logits: T, out: T, query: T, tokens: T, splits: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    dim: tl.constexpr = SPEC.v.dim
    head, token = query // (tokens * GROUP), query // GROUP % tokens
    query_head = head % SPEC.heads * GROUP + query % GROUP
    channels = tl.arange(0, padded(dim))[None, :]
    parts += query.to(tl.int64) * (splits + 1) * (dim + 4)
    exact = tl.load(parts + splits * (dim + 4) + channels, channels < dim, 0.0)
    exact_lse = tl.load(parts + splits * (dim + 4) + dim)

    top = tl.maximum(exact_lse, LOWEST)
    if sink_logits is not None:
        sink = tl.load(sink_logits + query_head).to(tl.float32) * LOG2E
        top = tl.maximum(top, sink)
    mass = tl.zeros((), tl.float32)
    packed = tl.zeros((1, padded(dim)), tl.float32)
    for start in range(0, splits, SPLITS):
        index = start + tl.arange(0, SPLITS)
        lse = tl.load(parts + index * (dim + 4) + dim, index < splits, -float("inf"))
        x = tl.load(parts + index[:, None] * (dim + 4) + channels, (index < splits)[:, None] & (channels < dim), 0.0)
        new_top = tl.maximum(top, tl.max(lse))
        weights, decay = tl.exp2(lse - new_top), tl.exp2(top - new_top)
        # An empty split wrote no output.
        x = tl.where((lse == -float("inf"))[:, None], 0.0, x)
        packed = packed * decay + tl.sum(x * weights[:, None], 0, keep_dims=True)
        top, mass = new_top, mass * decay + tl.sum(weights)

    weight = tl.exp2(exact_lse - top)
    mass += weight
    if sink_logits is not None:
        mass += tl.exp2(sink - top)
    result = (leave(packed, state, head, False, SPEC) + exact * weight) * tl.where(mass == 0, 0.0, 1.0 / mass)
    target = (((head // SPEC.heads).to(tl.int64) * tokens + token) * SPEC.heads * GROUP + query_head) * dim
    tl.store(out + target + channels, result, channels < dim)
