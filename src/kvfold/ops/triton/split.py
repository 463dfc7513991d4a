"""The first half of a decode step: each program attends its stretch of one KV head's tokens."""

import triton
import triton.language as tl

from .common import T, count_of, let_next_start, read_counters, wait_for_previous
from .exact import attend_exact
from .queries import Queries
from .shares import exact_unit, find_stretch, lead_of, part_of, publish, slots_to_read
from .slots import attend_slots


@triton.jit(do_not_specialize=["batch", "tokens", "capacity"])
def split_kernel(
    state: T, q: T, k: T, v: T, counts: T, scratch: T, batch: T, tokens: T, capacity: T, scale: T, softcap: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, SEES_ALL: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """`scratch` gets each row's spans, and then parts that are [KV head, query, part]."""
    wait_for_previous(PLAN.overlaps)
    let_next_start(PLAN.overlaps)
    unit: tl.constexpr = exact_unit(SPEC.sinks + SPEC.recent)
    lead: tl.constexpr = lead_of(SPEC.sinks + SPEC.recent, k is not None)
    kv_head, program, programs = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    size, first_row, end_row, origin = find_stretch(
        state, counts, kv_head, program, programs, batch, tokens, capacity, SPEC, PLAN, lead
    )
    start = program * size
    # Addresses that were worked out ahead of the loop would not fit in the registers.
    for row in tl.range(first_row, end_row, num_stages=1, disable_licm=True):
        head, count = row * SPEC.heads + kv_head, count_of(counts, row, tokens)
        length, floor = read_counters(state, head, SPEC)
        end = slots_to_read(state, head, count, capacity, True, SPEC)
        units, first = lead + tl.cdiv(end, PLAN.block), length - count if k is None else length
        if (origin >= start) & (kv_head + tl.program_id(1) == 0):
            publish(scratch.to(tl.pointer_type(tl.int32)), row, origin, units, size, lead)

        low, high = tl.maximum(start - origin, 0), tl.minimum(start + size - origin, units)
        parts = scratch + batch * 4 + kv_head.to(tl.int64) * tokens * GROUP * (programs + 2 * batch) * (SPEC.v.dim + 4)
        stride = (programs + 2 * batch).to(tl.int64) * (SPEC.v.dim + 4)
        queries = Queries(q, tl.program_id(1) * PLAN.rows, tokens, count, first)
        if low < lead:
            attend_exact(
                state, queries, k, v, parts + part_of(program, row, 0) * (SPEC.v.dim + 4), stride, head, length, floor,
                low * unit, tl.minimum(high, lead) * unit, high >= lead, scale, softcap, SPEC, GROUP, PLAN,
            )  # fmt: skip
        if high > lead:
            begin, stop = tl.maximum(low - lead, 0) * PLAN.block, tl.minimum((high - lead) * PLAN.block, end)
            attend_slots(
                state, queries, parts + part_of(program, row, 1) * (SPEC.v.dim + 4), stride, head, length, floor,
                begin, stop, capacity, scale, softcap, SPEC, GROUP, SEES_ALL, PLAN,
            )  # fmt: skip
        origin += units
