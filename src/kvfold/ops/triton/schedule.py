"""The split-KV schedule: share a decode step's work evenly among programs, whatever the lengths.

A row is `LEAD` units of residual tokens and then a unit for each tile of its slots. The rows' units lie end to end, and
each program takes an equal range of them, which may cross rows:

    row      | 0                          | 1     | 2                  |
    units    | e e . . . . . . . . . . .  | e e . | e e . . . . . . .  |
    program  | 0          | 1          | 2            | 3              |

For each row that it touches, a program writes a partial for the residual units and a partial for the others.

In general a row is one head of one sequence. If heads are even it is a sequence, and the same schedule runs in `LANES`
copies, one for each KV head: a program then has fewer lengths to read before it can begin.
"""

import triton
import triton.language as tl

from .addresses import ENDS, LENGTHS, counter
from .common import T, count_of

# The residual tokens of a row are cut into this many units at the most.
MOST_LEAD = tl.constexpr(8)


@triton.constexpr_function
def residual_unit(slots: int) -> int:
    """The residual slots in one unit. One unit is left for the chunk's own tokens."""
    return 16 * max(-(-slots // (16 * (MOST_LEAD.value - 1))), 1)


@triton.constexpr_function
def lead_of(slots: int, has_chunk: bool) -> int:
    return max(-(-slots // residual_unit(slots)) + has_chunk, 1)


@triton.jit
def sequence_of(row: T, SPEC: tl.constexpr, LANES: tl.constexpr) -> T:
    return row // (SPEC.heads // LANES)


@triton.jit
def slots_to_read(state: T, head: T, count: T, capacity: T, mask: T, SPEC: tl.constexpr) -> T:
    length = tl.load(counter(state.lengths, head, LENGTHS, SPEC), mask, 0)
    if SPEC.window > 0:
        end = capacity
    elif state.quantized_end is None:
        end = tl.maximum(length - SPEC.recent, 0)
    else:
        end = tl.maximum(tl.load(counter(state.quantized_end, head, ENDS, SPEC), mask, 0), length - SPEC.recent)
    return tl.where(count > 0, tl.minimum(end, length), 0)


@triton.jit
def find_kv_range(
    state: T, counts: T, lane: T, program: T, programs: T, rows: T, tokens: T, capacity: T,
    SPEC: tl.constexpr, LANES: tl.constexpr, PLAN: tl.constexpr, LEAD: tl.constexpr,
) -> T:  # fmt: skip
    """The units in a range, the rows that this program's touches, and the first of those rows' first unit."""
    total = 0
    for first in tl.range(0, 1 if PLAN.scan == 1 else rows, PLAN.scan, num_stages=1):
        total += tl.sum(_units(state, counts, lane, first, rows, tokens, capacity, SPEC, LANES, PLAN, LEAD))
    size = tl.maximum(tl.cdiv(total, programs), PLAN.least)
    begin, end, origin, passed = 0, 0, 0, 0
    if PLAN.scan == 1:
        end = (program * size < total).to(tl.int32)
    else:
        for first in tl.range(0, rows, PLAN.scan, num_stages=1):
            units = _units(state, counts, lane, first, rows, tokens, capacity, SPEC, LANES, PLAN, LEAD)
            ends = passed + tl.cumsum(units) - program * size
            begin += tl.sum((ends <= 0).to(tl.int32))
            end += tl.sum(((ends - units < size) & (units > 0)).to(tl.int32))
            origin += tl.sum(tl.where(ends <= 0, units, 0))
            passed += tl.sum(units)
    return size, begin, end, origin


@triton.jit
def _units(
    state: T, counts: T, lane: T, first: T, rows: T, tokens: T, capacity: T,
    SPEC: tl.constexpr, LANES: tl.constexpr, PLAN: tl.constexpr, LEAD: tl.constexpr,
) -> T:  # fmt: skip
    scan: tl.constexpr = PLAN.scan
    index = first + tl.arange(0, scan)
    count = count_of(counts, sequence_of(tl.minimum(index, rows - 1), SPEC, LANES), tokens)
    end = slots_to_read(state, index * LANES + lane, count, capacity, index < rows, SPEC)
    return tl.where(index < rows, LEAD + tl.cdiv(end, PLAN.block), 0)


@triton.jit
def partial_of(program: T, row: T, IS_PACKED: tl.constexpr) -> T:
    """No two partials get the same index, since a later row never has an earlier program."""
    return program + 2 * row + IS_PACKED


@triton.jit
def publish(spans: T, row: T, origin: T, units: T, size: T, LEAD: tl.constexpr) -> None:
    """Tell the merge where a row's residual partials begin and end, and then its others."""
    begin = partial_of((origin + LEAD) // size, row, 1)
    tl.store(spans + row * 4, partial_of(origin // size, row, 0))
    tl.store(spans + row * 4 + 1, partial_of((origin + LEAD - 1) // size, row, 0) + 1)
    tl.store(spans + row * 4 + 2, begin)
    tl.store(spans + row * 4 + 3, tl.where(units > LEAD, partial_of((origin + units - 1) // size, row, 1) + 1, begin))
