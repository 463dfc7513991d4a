"""Share a decode step's work evenly among programs, whatever the rows' lengths.

A row is `LEAD` units of exact tokens and then a unit for each tile of its slots. The rows' units lie end to end, and
each program takes an equal stretch of them, which may cross rows:

    row      | 0                          | 1     | 2                  |
    units    | e e . . . . . . . . . . .  | e e . | e e . . . . . . .  |
    program  | 0          | 1          | 2            | 3              |

For each row that it touches, a program writes a part for the exact units and a part for the others.
"""

import triton
import triton.language as tl

from .common import T, count_of

# The exact tokens of a row are cut into this many units at the most.
MOST_LEAD = tl.constexpr(8)


@triton.constexpr_function
def exact_unit(slots: int) -> int:
    """The slots of the exact buffer in one unit. One unit is left for the chunk's own tokens."""
    return 16 * max(-(-slots // (16 * (MOST_LEAD.value - 1))), 1)


@triton.constexpr_function
def lead_of(slots: int, has_chunk: bool) -> int:
    return max(-(-slots // exact_unit(slots)) + has_chunk, 1)


@triton.jit
def slots_to_read(state: T, head: T, count: T, capacity: T, mask: T, SPEC: tl.constexpr) -> T:
    length = tl.load(state.counters + head * 3, mask, 0)
    if SPEC.window > 0:
        end = capacity
    else:
        end = tl.maximum(tl.load(state.counters + head * 3 + 1, mask, 0), length - SPEC.recent)
    return tl.where(count > 0, tl.minimum(end, length), 0)


@triton.jit
def find_stretch(
    state: T, counts: T, kv_head: T, program: T, programs: T, batch: T, tokens: T, capacity: T,
    SPEC: tl.constexpr, PLAN: tl.constexpr, LEAD: tl.constexpr,
) -> T:  # fmt: skip
    """The units in a stretch, the rows that this program's touches, and the first of those rows' first unit."""
    total = 0
    for first in tl.range(0, 1 if PLAN.scan == 1 else batch, PLAN.scan, num_stages=1):
        total += tl.sum(_units(state, counts, kv_head, first, batch, tokens, capacity, SPEC, PLAN, LEAD))
    size = tl.maximum(tl.cdiv(total, programs), PLAN.least)
    begin, end, origin, passed = 0, 0, 0, 0
    if PLAN.scan == 1:
        end = (program * size < total).to(tl.int32)
    else:
        for first in tl.range(0, batch, PLAN.scan, num_stages=1):
            units = _units(state, counts, kv_head, first, batch, tokens, capacity, SPEC, PLAN, LEAD)
            ends = passed + tl.cumsum(units) - program * size
            begin += tl.sum((ends <= 0).to(tl.int32))
            end += tl.sum(((ends - units < size) & (units > 0)).to(tl.int32))
            origin += tl.sum(tl.where(ends <= 0, units, 0))
            passed += tl.sum(units)
    return size, begin, end, origin


@triton.jit
def _units(
    state: T, counts: T, kv_head: T, first: T, batch: T, tokens: T, capacity: T,
    SPEC: tl.constexpr, PLAN: tl.constexpr, LEAD: tl.constexpr,
) -> T:  # fmt: skip
    scan: tl.constexpr = PLAN.scan
    rows = first + tl.arange(0, scan)
    count = count_of(counts, tl.minimum(rows, batch - 1), tokens)
    end = slots_to_read(state, rows * SPEC.heads + kv_head, count, capacity, rows < batch, SPEC)
    return tl.where(rows < batch, LEAD + tl.cdiv(end, PLAN.block), 0)


@triton.jit
def part_of(program: T, row: T, IS_PACKED: tl.constexpr) -> T:
    """No two parts get the same index, since a later row never has an earlier program."""
    return program + 2 * row + IS_PACKED


@triton.jit
def publish(spans: T, row: T, origin: T, units: T, size: T, LEAD: tl.constexpr) -> None:
    """Tell the merge where a row's exact parts begin and end, and then its others."""
    begin = part_of((origin + LEAD) // size, row, 1)
    tl.store(spans + row * 4, part_of(origin // size, row, 0))
    tl.store(spans + row * 4 + 1, part_of((origin + LEAD - 1) // size, row, 0) + 1)
    tl.store(spans + row * 4 + 2, begin)
    tl.store(spans + row * 4 + 3, tl.where(units > LEAD, part_of((origin + units - 1) // size, row, 1) + 1, begin))
