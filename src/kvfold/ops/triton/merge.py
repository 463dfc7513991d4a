"""The second half of a decode step: some programs merge each query's partials, while others store the chunk."""

import triton
import triton.language as tl

from .common import FLAT, LOG2E, LOWEST, T, count_of, padded, wait_for_previous
from .online import add_partials
from .schedule import MOST_LEAD
from .stats import SIGN, load_row, rotate
from .store import store_head


@triton.jit(do_not_specialize=["rows", "tokens", "capacity", "programs", "limit"])
def merge_kernel(
    state: T, q: T, k: T, v: T, counts: T, scratch: T, sink_logits: T, out: T, lse: T,
    rows: T, tokens: T, capacity: T, programs: T, limit: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """A merge reads nothing that a store writes, so the two run side by side."""
    program, heads = tl.program_id(0), rows * LANES
    if limit is None:
        _merge(
            state, q, counts, scratch, sink_logits, out, lse, program, rows, tokens, programs, SPEC, GROUP, LANES, PLAN
        )
    elif program < heads:
        store_head(state, q, k, v, counts, program, tokens, capacity, limit, SPEC, GROUP, PLAN.warps, PLAN.overlaps)
    else:
        query = program - heads
        _merge(
            state, q, counts, scratch, sink_logits, out, lse, query, rows, tokens, programs, SPEC, GROUP, LANES, PLAN
        )


@triton.jit
def _merge(
    state: T, q: T, counts: T, scratch: T, sink_logits: T, out: T, out_lse: T, query: T, rows: T, tokens: T,
    programs: T, SPEC: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    dim: tl.constexpr = SPEC.v.dim
    head, token = query // (tokens * GROUP), query // GROUP % tokens
    sequence, query_head = head // SPEC.heads, head % SPEC.heads * GROUP + query % GROUP
    own = query % (LANES * tokens * GROUP)
    partials = scratch + rows * 4 + own.to(tl.int64) * (programs + 2 * rows) * (dim + 4)
    if SPEC.calibrated:
        sign = load_row(state, head, SIGN, SPEC, padded(dim))
    wait_for_previous(PLAN.overlaps)

    span = scratch.to(tl.pointer_type(tl.int32)) + head // LANES * 4
    begin, end = tl.load(span + 2), tl.load(span + 3)
    exact, exact_lse = _load_partials(partials, tl.load(span), tl.load(span + 1), dim, MOST_LEAD)
    x, lse = _load_partials(partials, begin, end, dim, PLAN.partials)
    row_max = tl.maximum(tl.maximum(tl.max(exact_lse), tl.max(lse)), LOWEST)
    if sink_logits is not None:
        sink = tl.load(sink_logits + query_head).to(tl.float32) * LOG2E
        row_max = tl.maximum(row_max, sink)

    # These partials are rotated as the values are, so they are summed apart and rotated back together.
    weights = tl.exp2(lse - row_max)
    packed, row_sum = tl.sum(x * weights[:, None], 0, keep_dims=True), tl.sum(weights)
    for start in tl.range(begin + PLAN.partials, end, PLAN.partials, num_stages=1):
        x, lse = _load_partials(partials, start, end, dim, PLAN.partials)
        packed, row_max, row_sum = add_partials(x, lse, packed, row_max, row_sum)
    if SPEC.calibrated:
        packed = rotate(packed, SPEC.v.block) * sign

    exact_weights = tl.exp2(exact_lse - row_max)
    row_sum += tl.sum(exact_weights)
    if sink_logits is not None:
        row_sum += tl.exp2(sink - row_max)
    result = (packed + tl.sum(exact * exact_weights[:, None], 0, keep_dims=True)) * tl.where(
        row_sum == 0, 0.0, 1.0 / row_sum
    )
    channels = tl.arange(0, padded(dim))[None, :]
    if len(q) != FLAT:
        column, is_written = sequence.to(tl.int64) * tokens + token, True
    else:
        column, is_written = (
            tl.load(q.starts + sequence).to(tl.int64) + token,
            token < count_of(counts, sequence, tokens),
        )
    target = column * (SPEC.heads * GROUP) + query_head
    tl.store(out + target * dim + channels, result, (channels < dim) & is_written)
    if out_lse is not None:
        tl.store(out_lse + target, (row_max + tl.log2(row_sum)) * (1 / LOG2E), is_written)


@triton.jit
def _load_partials(partials: T, start: T, stop: T, DIM: tl.constexpr, COUNT: tl.constexpr) -> T:
    index, channels = start + tl.arange(0, COUNT), tl.arange(0, padded(DIM))[None, :]
    lse = tl.load(partials + index * (DIM + 4) + DIM, index < stop, -float("inf"))
    x = tl.load(partials + index[:, None] * (DIM + 4) + channels, (index < stop)[:, None] & (channels < DIM), 0.0)
    return x, lse
