"""Attention for a pool of lists; see `ops.pooled`. One launch runs the dense step's schedule, and then the lists."""

import math

import torch
import triton
import triton.language as tl

from ..pooled import PooledDraw
from ..state import Attended, Chunk, Sequences, Softmax, Storage
from . import plans
from .addresses import describe, read_lengths
from .common import FLAT, T, let_next_start, strided_chunk, wait_for_previous
from .launching import Launcher
from .pooled_draw import owner_of
from .queries import Queries
from .slots import attend_slots
from .split import attend_range
from .step import finish


def step_pooled(storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, drawn: PooledDraw) -> Attended:
    assert chunk.q is not None and chunk.k is None
    spec, (state, constants, capacity), (heads, lists, room) = (
        storage.spec,
        describe(storage, sequences),
        drawn.picks.shape,
    )
    rows, tokens, group = len(drawn.whole), chunk.tokens, chunk.q.shape[1] // heads
    plan, dense, programs, merge = plans.plan_pooled_step(
        spec, constants.page, chunk.q.dtype, rows, group * tokens, tokens, math.gcd(capacity, plans.LONGEST_TILE),
        lists - rows, chunk.q.device,
    )  # fmt: skip
    partials = heads * group * tokens * (dense + lists + 2 * rows) * (spec.v.dim + 4)
    launch = Launcher(
        state, *strided_chunk(chunk), chunk.counts, chunk.q.new_empty(4 * rows + partials, dtype=torch.float32)
    )
    launch(
        pooled_kernel, (heads, -(-group * tokens // plan.rows), programs),
        (drawn, lists, room, dense, rows, tokens, capacity, *softmax[:2]), (constants, group, tokens == 1, plan),
        num_warps=plan.warps, num_stages=plan.stages, launch_pdl=plan.overlaps, maxnreg=plan.registers,
    )  # fmt: skip
    return finish(launch, chunk, softmax, (rows, tokens, capacity, dense + lists, None), constants, heads, merge)


@triton.jit(do_not_specialize=["lists", "room", "dense", "rows", "tokens", "capacity"])
def pooled_kernel(
    state: T, q: T, k: T, v: T, counts: T, scratch: T, drawn: T, lists: T, room: T, dense: T, rows: T, tokens: T,
    capacity: T, scale: T, softcap: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, SEES_ALL: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """The first `dense` programs have the schedule. Lists go from the last program down, and their partials last."""
    wait_for_previous(PLAN.overlaps)
    let_next_start(PLAN.overlaps)
    width: tl.constexpr = SPEC.v.dim + 4
    lane, programs, used = tl.program_id(0), tl.num_programs(2), tl.load(drawn.starts + rows)
    columns = dense + 2 * rows + lists
    attend_range(
        state, q, k, v, counts, drawn.whole, drawn.starts, scratch, dense, columns, rows, tokens, capacity, scale,
        softcap, SPEC, GROUP, SPEC.heads, SEES_ALL, PLAN,
    )  # fmt: skip
    partials = scratch + rows * 4 + (lane.to(tl.int64) * tokens * GROUP * columns + columns - lists) * width
    if len(q) == FLAT:  # a sequence that draws has one token, and no padding to write
        used = tl.where(tl.program_id(1) * PLAN.rows < GROUP, used, 0)
    for listed in tl.range(programs - 1 - tl.program_id(2), used, programs, num_stages=1, disable_licm=True):
        row, place = owner_of(drawn.starts, rows, listed), lane * lists + listed
        head, count = row * SPEC.heads + lane, tl.minimum(tl.load(drawn.counts + place), room)
        length, quantized_end = read_lengths(state, head, SPEC)
        attend_slots(
            state, Queries(q, tl.program_id(1) * PLAN.rows, tokens, 1, length - 1), partials + listed * width,
            columns.to(tl.int64) * width, head, length, quantized_end, 0, count, capacity, scale, softcap,
            SPEC, GROUP, SEES_ALL, PLAN, drawn.picks + place.to(tl.int64) * room,
        )  # fmt: skip
