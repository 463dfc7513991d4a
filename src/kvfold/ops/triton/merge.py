"""The second half of a decode step: some programs merge each query's parts, while others store the chunk."""

import triton
import triton.language as tl

from .common import LOG2E, LOWEST, T, padded, wait_for_previous
from .frame import SIGN, load_row, rotate
from .shares import MOST_LEAD
from .store import store_head


@triton.jit(do_not_specialize=["batch", "tokens", "capacity", "programs", "limit"])
def merge_kernel(
    state: T, q: T, k: T, v: T, counts: T, scratch: T, sink_logits: T, out: T,
    batch: T, tokens: T, capacity: T, programs: T, limit: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """A merge reads nothing that a store writes, so the two run side by side."""
    program, heads = tl.program_id(0), batch * SPEC.heads
    if limit is None:
        _merge(state, scratch, sink_logits, out, program, batch, tokens, programs, SPEC, GROUP, PLAN)
    elif program < heads:
        store_head(state, q, k, v, counts, program, tokens, capacity, limit, SPEC, GROUP, PLAN.warps, PLAN.overlaps)
    else:
        _merge(state, scratch, sink_logits, out, program - heads, batch, tokens, programs, SPEC, GROUP, PLAN)


@triton.jit
def _merge(
    state: T, scratch: T, sink_logits: T, out: T, query: T, batch: T, tokens: T, programs: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    dim: tl.constexpr = SPEC.v.dim
    head, token = query // (tokens * GROUP), query // GROUP % tokens
    row, query_head = head // SPEC.heads, head % SPEC.heads * GROUP + query % GROUP
    own = query % (SPEC.heads * tokens * GROUP)
    parts = scratch + batch * 4 + own.to(tl.int64) * (programs + 2 * batch) * (dim + 4)
    if SPEC.calibrated:
        sign = load_row(state, head, SIGN, SPEC, padded(dim))
    wait_for_previous(PLAN.overlaps)

    span = scratch.to(tl.pointer_type(tl.int32)) + row * 4
    begin, end = tl.load(span + 2), tl.load(span + 3)
    exact, exact_lse = _load_parts(parts, tl.load(span), tl.load(span + 1), dim, MOST_LEAD)
    x, lse = _load_parts(parts, begin, end, dim, PLAN.parts)
    top = tl.maximum(tl.maximum(tl.max(exact_lse), tl.max(lse)), LOWEST)
    if sink_logits is not None:
        sink = tl.load(sink_logits + query_head).to(tl.float32) * LOG2E
        top = tl.maximum(top, sink)

    # These parts are in the values' frame, so they are summed apart and leave it together.
    weights = tl.exp2(lse - top)
    packed, mass = tl.sum(x * weights[:, None], 0, keep_dims=True), tl.sum(weights)
    for start in tl.range(begin + PLAN.parts, end, PLAN.parts, num_stages=1):
        x, lse = _load_parts(parts, start, end, dim, PLAN.parts)
        new_top = tl.maximum(top, tl.max(lse))
        weights, decay = tl.exp2(lse - new_top), tl.exp2(top - new_top)
        packed = packed * decay + tl.sum(x * weights[:, None], 0, keep_dims=True)
        top, mass = new_top, mass * decay + tl.sum(weights)
    if SPEC.calibrated:
        packed = rotate(packed, SPEC.v.block) * sign

    exact_weights = tl.exp2(exact_lse - top)
    mass += tl.sum(exact_weights)
    if sink_logits is not None:
        mass += tl.exp2(sink - top)
    result = packed + tl.sum(exact * exact_weights[:, None], 0, keep_dims=True)
    channels = tl.arange(0, padded(dim))[None, :]
    target = ((row.to(tl.int64) * tokens + token) * SPEC.heads * GROUP + query_head) * dim
    tl.store(out + target + channels, result * tl.where(mass == 0, 0.0, 1.0 / mass), channels < dim)


@triton.jit
def _load_parts(parts: T, start: T, stop: T, DIM: tl.constexpr, COUNT: tl.constexpr) -> T:
    index, channels = start + tl.arange(0, COUNT), tl.arange(0, padded(DIM))[None, :]
    lse = tl.load(parts + index * (DIM + 4) + DIM, index < stop, -float("inf"))
    x = tl.load(parts + index[:, None] * (DIM + 4) + channels, (index < stop)[:, None] & (channels < DIM), 0.0)
    return x, lse
