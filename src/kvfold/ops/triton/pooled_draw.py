"""`draw`'s two launches for a pool of lists; see `ops.pooled`.

Each launch is one wave of programs that loop over the work, so a batch of short sequences pays for no idle ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pooled
from ..pooled import PagedSketch, PooledDraw, most_picks
from ..state import Chunk, Sequences, Softmax, Storage
from . import plans
from .addresses import describe, read_lengths
from .common import T, count_of, padded, strided, wait_for_previous
from .draw import MOST_SAMPLES, Head, fit_sample, list_picks, mean_offset, note_levels, samples_of, span_of, tiles_of
from .estimates import load_saved, prepared_words, save_queries, sketch_queries
from .launching import Launcher
from .sketching import head_in_pages, paged

NOTED = tl.constexpr(pooled.NOTED)


def draw_pooled(
    storage: Storage, sequences: Sequences, sketch: PagedSketch, chunk: Chunk, softmax: Softmax, may_draw: Tensor
) -> PooledDraw:
    assert chunk.q is not None and sequences.even_heads and not storage.spec.window
    (state, constants, capacity), rows, heads = describe(storage, sequences), len(may_draw), storage.spec.heads
    group, room = chunk.q.shape[1] // heads, most_picks(sketch.budget, sketch.shift, capacity)
    plan, samplers, registers = plans.plan_pooled_draw(sketch.stats.shape[2], heads, group, chunk.q.device)
    lists, new = plan.lists + rows, may_draw.new_empty
    drawn = PooledDraw(new(heads, lists, room), new(heads, lists), new(rows + 1), new(rows))
    offsets = new((rows * heads, MOST_SAMPLES.value, padded(group, 1)), dtype=torch.float32)
    prepared = new(rows * heads, prepared_words(storage.spec.k.dim, group, plan.pack))
    launch = Launcher(
        state, paged(sketch), drawn, offsets, prepared, new(rows, heads), rows, capacity, sketch.budget, sketch.shift,
        softmax.softcap,
    )  # fmt: skip
    launch(
        pooled_sample_kernel, (heads, samplers, 1),
        (strided(chunk.q, chunk.ragged), chunk.counts, may_draw, chunk.tokens, softmax.scale),
        (constants, group, plan, padded(rows, 256)), num_warps=plan.sample_warps, launch_pdl=plan.overlaps,
        maxnreg=registers,
    )  # fmt: skip
    launch(
        pooled_scan_kernel, (heads, plan.lists, 1),
        (new((heads * plan.lists, pooled.NOTED), dtype=torch.int8), room, sketch.seed), (constants, group, plan),
        num_warps=plan.warps, launch_pdl=plan.overlaps, maxnreg=plans.SCAN_REGISTERS,
    )  # fmt: skip
    return drawn


@triton.jit
def owner_of(starts: T, rows: T, listed: T) -> T:
    """The sequence that has a list."""
    row = 0
    for first in tl.range(0, rows, 128, num_stages=1):
        index = first + tl.arange(0, 128)
        row += tl.sum((tl.load(starts + 1 + index, index < rows, listed + 1) <= listed).to(tl.int32))
    return row


@triton.jit
def _locate(state: T, sketch: T, head: T, capacity: T, budget: T, shift: T, SPEC: tl.constexpr) -> T:
    length, end = read_lengths(state, head, SPEC)
    span, budget = span_of(length, length, end, budget, shift, SPEC)
    codes, scales, stats = head_in_pages(sketch, head, SPEC)
    return Head(head, codes, scales, stats, length, end, span, budget, capacity, sketch.code_page, sketch.scale_page)


@triton.jit(do_not_specialize=["rows", "capacity", "budget", "shift", "tokens"])
def pooled_sample_kernel(
    state: T, sketch: T, drawn: T, offsets: T, prepared: T, totals: T, rows: T, capacity: T, budget: T, shift: T,
    softcap: T, q: T, counts: T, may_draw: T, tokens: T, scale: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, PLAN: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The programs of a KV head take its samples in turn. The last one also shares out the lists."""
    wait_for_previous(PLAN.overlaps)
    lane, program, programs = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    index = tl.arange(0, ROWS)
    row, is_real = tl.minimum(index, rows - 1), index < rows
    length, end = read_lengths(state, row * SPEC.heads, SPEC)
    count = count_of(counts, row, tokens)
    sketched = tl.where(is_real & (count == 1) & (tl.load(may_draw + row) > 0), length, 0)
    spans, budgets = span_of(sketched, length, end, budget, shift, SPEC)
    if program == programs - 1:
        tl.store(totals + index * SPEC.heads + lane, 0, is_real)
        if lane == 0:
            sizes = tl.cdiv(spans, PLAN.tile)
            lists = tl.minimum(tl.maximum(sizes * PLAN.lists // tl.maximum(tl.sum(sizes), 1), 1), sizes)
            tl.store(drawn.starts, 0)
            tl.store(drawn.starts + 1 + index, tl.cumsum(lists), is_real)
            tl.store(drawn.whole + index, tl.where(spans > 0, 0, count), is_real)
    samples = samples_of(spans, budgets)
    for job in tl.range(program, tl.sum(samples), programs, num_stages=1, disable_licm=True):
        is_earlier = tl.cumsum(samples) <= job
        owner = tl.sum(is_earlier.to(tl.int32))
        head = _locate(state, sketch, owner * SPEC.heads + lane, capacity, budget, shift, SPEC)
        sample = job - tl.sum(tl.where(is_earlier, samples, 0))
        queries = sketch_queries(head.stats, q, head.index, scale, SPEC, GROUP, PLAN.pack)
        if sample == 0:  # which spares the scan a few microseconds before its first load
            save_queries(prepared, head.index, queries, SPEC, GROUP, PLAN.pack)
        fit_sample(state, head, q, queries, offsets, sample, scale, softcap, SPEC, GROUP, PLAN)


@triton.jit(do_not_specialize=["rows", "capacity", "budget", "shift", "room", "seed"])
def pooled_scan_kernel(
    state: T, sketch: T, drawn: T, offsets: T, prepared: T, totals: T, rows: T, capacity: T, budget: T, shift: T,
    softcap: T, levels: T, room: T, seed: T, SPEC: tl.constexpr, GROUP: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """The programs of a KV head take its lists in turn."""
    wait_for_previous(PLAN.overlaps)
    lane, program = tl.program_id(0), tl.program_id(1)
    levels += (lane * PLAN.lists + program) * NOTED
    for listed in tl.range(program, tl.load(drawn.starts + rows), PLAN.lists, num_stages=1, disable_licm=True):
        row = owner_of(drawn.starts, rows, listed)
        head = _locate(state, sketch, row * SPEC.heads + lane, capacity, budget, shift, SPEC)
        first = tl.load(drawn.starts + row)
        own, lists = listed - first, tl.load(drawn.starts + row + 1) - first
        queries = load_saved(prepared, head.index, SPEC, GROUP, PLAN.pack)
        offset, place, total = mean_offset(offsets, head, GROUP, PLAN), lane * (PLAN.lists + rows) + listed, 0
        tiles, picks = tiles_of(head.end, own, lists, PLAN), drawn.picks + place.to(tl.int64) * room
        for begin in tl.range(0, tiles, NOTED // PLAN.tile, num_stages=1, disable_licm=True):
            start, count = begin * lists + own, tl.minimum(tiles - begin, NOTED // PLAN.tile)
            note_levels(state, head, queries, offset, levels, start, lists, count, softcap, SPEC, GROUP, PLAN)
            total = list_picks(head, levels, picks, total, room, start, lists, count, seed, SPEC, PLAN)
            tl.debug_barrier()  # every warp has read the levels
        tl.store(drawn.counts + place, total)
        if tl.atomic_add(totals + head.index, total, sem="relaxed") + total > room:
            tl.store(drawn.whole + row, 1)
