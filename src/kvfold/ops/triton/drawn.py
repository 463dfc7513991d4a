"""A sparse step's attention: a program for each list of picks, and then a dense step's merge."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..sketch import Draw, Fetched
from ..state import Attended, Bounds, Chunk, Sequences, Softmax, Storage
from . import plans
from .addresses import describe, read_lengths
from .common import T, count_of, let_next_start, strided_chunk, wait_for_previous
from .launching import Launcher
from .queries import Queries
from .residual import attend_residual
from .slots import attend_slots
from .step import finish


class Copies(NamedTuple):
    """A buffer's keys and values, and a head's first line among all."""

    k: T
    v: T
    first: T


def step_drawn(
    storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, bounds: Bounds, write_kv: bool,
    drawn: Draw, fetched: Fetched | None,
) -> Attended:  # fmt: skip
    assert chunk.q is not None
    spec, (state, constants, capacity) = storage.spec, describe(storage, sequences)
    batch, _, lists, room = drawn.picks.shape
    heads, group = batch * spec.heads, chunk.q.shape[1] // spec.heads
    plan, merge = plans.plan_drawn(spec, chunk.q.dtype, group, lists, fetched is not None, chunk.q.device)
    scratch = chunk.q.new_empty(heads * (4 + group * (lists + 2) * (spec.v.dim + 4)), dtype=torch.float32)
    launch = Launcher(state, *strided_chunk(chunk), chunk.counts, scratch)
    buffered: tuple[Any, ...] = (None, None, None, 0)
    if fetched is not None:
        buffered = (fetched.lines, fetched.buffer.k, fetched.buffer.v, fetched.buffer.records.shape[2])
    launch(
        drawn_kernel, (heads, lists + 1, -(-group // plan.rows)),
        (*drawn, *buffered, room, capacity, softmax.scale, softmax.softcap), (constants, group, plan),
        num_warps=plan.warps, num_stages=plan.stages, launch_pdl=plan.overlaps, maxnreg=plan.registers,
    )  # fmt: skip
    sizes = heads, 1, capacity, heads * lists, bounds.limit if write_kv else None
    return finish(launch, chunk, softmax, sizes, constants, 1, merge)


@triton.jit(do_not_specialize=["buffer_lines", "room", "capacity"])
def drawn_kernel(
    state: T, q: T, k: T, v: T, counts: T, scratch: T, picks: T, drawn: T, lines: T, buffer_k: T, buffer_v: T,
    buffer_lines: T, room: T, capacity: T, scale: T, softcap: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """A head's first program takes its residual tokens. `scratch` is as `split_kernel`'s, with a row a head."""
    wait_for_previous(PLAN.overlaps)
    let_next_start(PLAN.overlaps)
    width: tl.constexpr = SPEC.v.dim + 4
    head, heads, own, lists = tl.program_id(0), tl.num_programs(0), tl.program_id(1), tl.num_programs(1) - 1
    length, quantized_end = read_lengths(state, head, SPEC)
    count = count_of(counts, head // SPEC.heads, 1)
    queries = Queries(q, tl.program_id(2) * PLAN.rows, 1, count, length - count if k is None else length)
    origin, stride = head * (lists + 1), (heads * (lists + 2)).to(tl.int64) * width
    partials = scratch + heads * 4 + (origin + own) * width
    if own == 0:
        index = tl.arange(0, 4)
        spans = origin + tl.where(index == 3, lists + 1, tl.minimum(index, 1))
        tl.store(scratch.to(tl.pointer_type(tl.int32)) + head * 4 + index, spans)
        attend_residual(
            state, queries, k, v, partials, stride, head, length, quantized_end, 0, SPEC.sinks + SPEC.recent, True,
            scale, softcap, SPEC, GROUP, PLAN,
        )  # fmt: skip
    else:
        listed = head * lists + own - 1
        start = listed.to(tl.int64) * room
        attend_slots(
            state, queries, partials, stride, head, length, quantized_end, 0, tl.load(drawn + listed), capacity,
            scale, softcap, SPEC, GROUP, True, PLAN, picks + start, None if lines is None else lines + start,
            None if lines is None else Copies(buffer_k, buffer_v, head.to(tl.int64) * buffer_lines),
        )  # fmt: skip
