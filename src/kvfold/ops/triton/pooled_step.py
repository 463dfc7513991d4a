"""Attention for a pool of lists; see `ops.pooled`. One launch runs the dense step's schedule beside the lists."""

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
    spec, (state, constants, capacity) = storage.spec, describe(storage, sequences)
    (heads, lists, room), rows, tokens = drawn.picks.shape, len(drawn.whole), chunk.tokens
    group, grain = chunk.q.shape[1] // heads, math.gcd(capacity, plans.LONGEST_TILE)
    plan, dense, merge = plans.plan_step(
        spec, constants.page, chunk.q.dtype, rows, heads, group * tokens, tokens, grain, chunk.q.device
    )
    # Four stages fetch codes a tile ahead, their pages one more, and their picks one more.
    plan = plan._replace(list_stages=min(plan.stages + 1, 4))
    partials = heads * group * tokens * (dense + lists + 2 * rows) * (spec.v.dim + 4)
    scratch = chunk.q.new_empty(4 * rows + partials, dtype=torch.float32)
    launch = Launcher(state, *strided_chunk(chunk), chunk.counts, scratch)
    launch(
        pooled_kernel, (heads, -(-group * tokens // plan.rows), dense + max(lists - rows, 1)),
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
    """The first `dense` programs have the schedule, and the others the lists, whose partials come last."""
    wait_for_previous(PLAN.overlaps)
    let_next_start(PLAN.overlaps)
    width: tl.constexpr = SPEC.v.dim + 4
    lane, program, columns = tl.program_id(0), tl.program_id(2), dense + 2 * rows + lists
    if program < dense:
        attend_range(
            state, q, k, v, counts, drawn.whole, drawn.starts, scratch, dense, columns, rows, tokens, capacity, scale,
            softcap, SPEC, GROUP, SPEC.heads, SEES_ALL, PLAN,
        )  # fmt: skip
    else:
        partials = scratch + rows * 4 + (lane.to(tl.int64) * tokens * GROUP * columns + columns - lists) * width
        used, begin = tl.load(drawn.starts + rows), tl.program_id(1) * PLAN.rows
        if len(q) == FLAT:  # a sequence that draws has one token, and no padding to write
            used = tl.where(begin < GROUP, used, 0)
        for listed in tl.range(program - dense, used, tl.num_programs(2) - dense, num_stages=1, disable_licm=True):
            row, place = owner_of(drawn.starts, rows, listed), lane * lists + listed
            head, count = row * SPEC.heads + lane, tl.minimum(tl.load(drawn.counts + place), room)
            length, quantized_end = read_lengths(state, head, SPEC)
            attend_slots(
                state, Queries(q, begin, tokens, 1, length - 1), partials + listed * width,
                columns.to(tl.int64) * width, head, length, quantized_end, 0, count, capacity, scale, softcap,
                SPEC, GROUP, SEES_ALL, PLAN, drawn.picks + place.to(tl.int64) * room,
            )  # fmt: skip
