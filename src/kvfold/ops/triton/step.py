"""A decode step in two launches: `split` attends in parts, and `merge` joins them and stores the chunk."""

import math

import torch
from torch import Tensor

from ..state import Bounds, Chunk, Softmax, Spec, State
from . import plans
from .common import strided
from .launching import launch
from .merge import merge_kernel
from .shares import MOST_LEAD
from .split import split_kernel


def step(state: State, spec: Spec, chunk: Chunk, softmax: Softmax, bounds: Bounds, write_kv: bool) -> Tensor:
    """Attention of a few queries over what is held and the chunk. With `write_kv`, the chunk is then stored."""
    assert chunk.q is not None
    batch, query_heads, tokens, _ = chunk.q.shape
    group, capacity = query_heads // spec.heads, state.capacity
    length, grain = min(bounds.longest, capacity), math.gcd(capacity, plans.LONGEST_TILE)
    plan, most, merge = plans.plan_step(spec, chunk.q.dtype, batch, group, tokens, grain, chunk.q.device)
    programs = min(most, batch * (MOST_LEAD.value + -(-length // plan.block)))  # more would find nothing to do
    q, k, v = strided(chunk.q), strided(chunk.k), strided(chunk.v)

    # A part is an output and its log-sum-exp, padded so that the next one stays aligned.
    parts = query_heads * tokens * (programs + 2 * batch) * (spec.v.dim + 4)
    scratch = chunk.q.new_empty(4 * batch + parts, dtype=torch.float32)
    sees_all = tokens == 1 or (k is not None and not spec.window)  # every query sees the same slots
    launch(
        split_kernel, (spec.heads, -(-group * tokens // plan.rows), programs),
        (state, q, k, v, chunk.counts, scratch, batch, tokens, capacity, softmax.scale, softmax.softcap),
        (spec, group, sees_all, plan), num_warps=plan.warps, num_stages=plan.stages, launch_pdl=plan.overlaps,
        maxnreg=plan.registers,
    )  # fmt: skip
    # Tokens before heads, which is the order that the output projection wants.
    out = chunk.q.new_empty((batch, tokens, query_heads, spec.v.dim))
    limit = bounds.limit if write_kv else None
    launch(
        merge_kernel, (batch * (query_heads * tokens + spec.heads * write_kv), 1, 1),
        (state, q, k, v, chunk.counts, scratch, softmax.sink_logits, out, batch, tokens, capacity, programs, limit),
        (spec, group, merge), num_warps=merge.warps, launch_pdl=merge.overlaps,
    )  # fmt: skip
    return out.transpose(1, 2)
