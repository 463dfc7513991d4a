"""The first half of a decode step: each program attends its range of the tokens."""

import triton
import triton.language as tl

from .addresses import read_lengths
from .common import FLAT, T, count_of, let_next_start, wait_for_previous
from .queries import Queries
from .residual import attend_residual
from .schedule import find_kv_range, lead_of, partial_of, publish, residual_unit, sequence_of, slots_to_read
from .slots import attend_slots


@triton.jit(do_not_specialize=["rows", "tokens", "capacity"])
def split_kernel(
    state: T, q: T, k: T, v: T, counts: T, scratch: T, rows: T, tokens: T, capacity: T, scale: T, softcap: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, SEES_ALL: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """`scratch` gets each row's spans, and then partials that are [lane, query, partial]."""
    wait_for_previous(PLAN.overlaps)
    let_next_start(PLAN.overlaps)
    programs = tl.num_programs(2)
    attend_range(
        state, q, k, v, counts, counts, None, scratch, programs, programs + 2 * rows, rows, tokens, capacity, scale,
        softcap, SPEC, GROUP, LANES, SEES_ALL, PLAN,
    )  # fmt: skip


@triton.jit
def attend_range(
    state: T, q: T, k: T, v: T, counts: T, whole: T, lists: T, scratch: T, programs: T, columns: T, rows: T, tokens: T,
    capacity: T, scale: T, softcap: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, SEES_ALL: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Attend this program's range of the schedule. Each query has room for `columns` partials.

    A sequence with a 0 in `whole` has only its residual tokens in the schedule. `lists` are a `PooledDraw`'s `starts`.
    """
    unit: tl.constexpr = residual_unit(SPEC.sinks + SPEC.recent)
    lead: tl.constexpr = lead_of(SPEC.sinks + SPEC.recent, k is not None)
    width: tl.constexpr = SPEC.v.dim + 4
    lane, program = tl.program_id(0), tl.program_id(2)
    size, first_row, end_row, origin = find_kv_range(
        state, whole, lane, program, programs, rows, tokens, capacity, SPEC, LANES, PLAN, lead
    )
    start = program * size
    # Addresses that were worked out ahead of the loop would not fit in the registers.
    for row in tl.range(first_row, end_row, num_stages=1, disable_licm=True):
        head, count = row * LANES + lane, count_of(counts, sequence_of(row, SPEC, LANES), tokens)
        length, quantized_end = read_lengths(state, head, SPEC)
        readers = count if lists is None else tl.load(whole + row)
        end = slots_to_read(state, head, readers, capacity, True, SPEC)
        units, first = lead + tl.cdiv(end, PLAN.block), length - count if k is None else length
        if (origin >= start) & (lane + tl.program_id(1) == 0):
            publish(scratch.to(tl.pointer_type(tl.int32)), row, origin, units, size, lead)
            if lists is not None:
                if readers == 0:  # its other partials are those of its lists
                    for side in tl.static_range(2):
                        partial = programs + 2 * rows + tl.load(lists + row + side)
                        tl.store(scratch.to(tl.pointer_type(tl.int32)) + row * 4 + 2 + side, partial)

        low, high = tl.maximum(start - origin, 0), tl.minimum(start + size - origin, units)
        if len(q) == FLAT:  # a flat batch has no padding, so a tile with no query has nothing to write
            if tl.program_id(1) * PLAN.rows >= count * GROUP:
                low, high = lead, lead
        partials = scratch + rows * 4 + lane.to(tl.int64) * tokens * GROUP * columns * width
        stride = columns.to(tl.int64) * width
        queries = Queries(q, tl.program_id(1) * PLAN.rows, tokens, count, first)
        if low < lead:
            attend_residual(
                state, queries, k, v, partials + partial_of(program, row, 0) * width, stride, head, length,
                quantized_end, low * unit, tl.minimum(high, lead) * unit, high >= lead, scale, softcap,
                SPEC, GROUP, PLAN,
            )  # fmt: skip
        if high > lead:
            begin, stop = tl.maximum(low - lead, 0) * PLAN.block, tl.minimum((high - lead) * PLAN.block, end)
            attend_slots(
                state, queries, partials + partial_of(program, row, 1) * width, stride, head, length, quantized_end,
                begin, stop, capacity, scale, softcap, SPEC, GROUP, SEES_ALL, PLAN,
            )  # fmt: skip
        origin += units
