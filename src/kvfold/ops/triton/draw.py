"""Choose the slots of a sparse step in two launches: `sample` finds each head's threshold, and `scan` draws."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .. import sketch as names
from ..sketch import Draw, Sketch
from ..state import Bounds, Chunk, Sequences, Softmax, Storage
from . import plans
from .addresses import describe, page_of, position_in, read_lengths, residual_pointers
from .common import LOG2E, LOWEST, T, capped, count_of, let_next_start, padded, product, strided, wait_for_previous
from .estimates import estimate, load_group, sketch_queries, sketch_width
from .launching import Launcher
from .online import weigh
from .picks import CERTAIN, GOLDEN, LEVEL_BITS, chance_of, level_of, store_scattered, uniform

TAIL, LEAST_GAIN, ROUNDS = map(tl.constexpr, (names.TAIL, names.LEAST_GAIN, names.ROUNDS))
SAMPLE, RUN = map(tl.constexpr, (names.SAMPLE, names.RUN))
SAMPLE_EVERY, MOST_SAMPLES = map(tl.constexpr, (names.SAMPLE_EVERY, names.MOST_SAMPLES))
first_drawn = triton.constexpr_function(names.first_drawn)


class Head(NamedTuple):
    """One head's sketches and lengths, inside a kernel."""

    index: T
    codes: T
    scales: T
    stats: T
    length: T
    end: T  # of its packed slots
    span: T  # the slots that it draws from
    budget: T
    capacity: T
    # For sketches in pages: the strides from one to the next. `codes` and `scales` are then those of page 0.
    code_page: T
    scale_page: T


def draw(
    storage: Storage, sequences: Sequences, sketch: Sketch, chunk: Chunk, softmax: Softmax, bounds: Bounds
) -> Draw:
    assert chunk.q is not None
    (state, constants, _), (batch, heads, slots, nbytes) = describe(storage, sequences), sketch.codes.shape
    group = chunk.q.shape[1] // heads
    plan = plans.plan_draw(4 * nbytes, batch * heads, group, chunk.q.device)
    # By the capacity, since a replay that was not prepared takes a length past the host's bounds.
    room = -(-slots // (plan.lists * plan.tile)) * plan.tile
    offsets = chunk.q.new_empty((batch * heads, names.MOST_SAMPLES, 1 << (group - 1).bit_length()), dtype=torch.float32)
    levels = chunk.q.new_empty((batch, heads, plan.lists, room), dtype=torch.int8)
    drawn = Draw(torch.empty_like(levels, dtype=torch.int32), levels.new_empty(levels.shape[:3], dtype=torch.int32))

    sizes = slots // 16, sketch.budget, sketch.shift
    launch = Launcher(state, sketch[:4], strided(chunk.q), chunk.counts, offsets, *sizes, *softmax[:2])
    budget = sketch.budget + max((slots >> sketch.shift) - 1, 0)  # no shorter head needs more samples than this gives
    samples = min(-(-slots // (names.SAMPLE_EVERY * budget)), names.MOST_SAMPLES)
    launch(
        sample_kernel, (batch * heads, samples, 1), (), (constants, group, plan),
        num_warps=plan.sample_warps, launch_pdl=plan.overlaps,
    )  # fmt: skip
    launch(
        scan_kernel, (batch * heads, plan.lists, 1), (levels, *drawn, room // plan.tile, sketch.seed),
        (constants, group, plan), num_warps=plan.warps, launch_pdl=plan.overlaps,
    )  # fmt: skip
    return drawn


@triton.jit
def span_of(sketched: T, length: T, end: T, budget: T, shift: T, SPEC: tl.constexpr) -> T:
    """How many slots a head draws from, or 0 if it reads them all; and its budget."""
    span = tl.minimum(tl.minimum(sketched, length - TAIL), end) - first_drawn(SPEC.sinks)
    budget += tl.maximum(span, 0) >> shift
    return tl.where(span > LEAST_GAIN * budget, span, 0), budget


@triton.jit
def samples_of(span: T, budget: T) -> T:
    return tl.minimum(tl.cdiv(span, SAMPLE_EVERY * budget), MOST_SAMPLES)


@triton.jit
def tiles_of(stop: T, start: T, step: T, PLAN: tl.constexpr) -> T:
    """How many of the tiles `start`, `start + step`, ... begin before slot `stop`."""
    return tl.cdiv(tl.maximum(stop - start * PLAN.tile, 0), step * PLAN.tile)


@triton.jit
def _locate(state: T, sketch: T, counts: T, head: T, sixteens: T, budget: T, shift: T, SPEC: tl.constexpr) -> T:
    width: tl.constexpr = sketch_width(SPEC.k.dim)
    length, end = read_lengths(state, head, SPEC)
    end = tl.where(count_of(counts, head // SPEC.heads, 1) > 0, end, 0)
    span, budget = span_of(tl.load(sketch[3] + head), length, end, budget, shift, SPEC)
    origin = head.to(tl.int64) * sixteens * 16
    codes, stats = (
        sketch[0].to(tl.pointer_type(tl.int8)) + origin * (width // 4),
        sketch[2] + head.to(tl.int64) * 2 * width,
    )
    return Head(head, codes, sketch[1] + origin, stats, length, end, span, budget, 0, 0, 0)


@triton.jit
def _in_pages(head: T, pages: T, rows: T, SPEC: tl.constexpr, PLAN: tl.constexpr) -> T:
    """`estimate`'s first arguments, for rows in these pages."""
    pages = pages.to(tl.int64)
    return head.codes + pages * head.code_page, head.scales + pages * head.scale_page, rows % (SPEC.page // PLAN.pack)


@triton.jit(do_not_specialize=["sixteens", "budget", "shift"])
def sample_kernel(
    state: T, sketch: T, q: T, counts: T, offsets: T, sixteens: T, budget: T, shift: T, scale: T, softcap: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(PLAN.overlaps)
    let_next_start(PLAN.overlaps)
    head, sample = _locate(state, sketch, counts, tl.program_id(0), sixteens, budget, shift, SPEC), tl.program_id(1)
    if sample * SAMPLE_EVERY * head.budget < head.span:
        queries = sketch_queries(head.stats, q, head.index, scale, SPEC, GROUP, PLAN.pack)
        fit_sample(state, head, q, queries, offsets, sample, scale, softcap, SPEC, GROUP, PLAN)


@triton.jit
def fit_sample(
    state: T, head: T, q: T, queries: T, offsets: T, sample: T, scale: T, softcap: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """From one sample of one head, write each query's offset; see `ops.reference.draw`."""
    pack: tl.constexpr = PLAN.pack
    group: tl.constexpr = padded(GROUP, 1)
    # Wide sketches would not fit in the registers all at once.
    parts: tl.constexpr = max(sketch_width(SPEC.k.dim) // 128, 1)
    size: tl.constexpr = SAMPLE // pack // parts
    row_max, row_sum = _weigh_residual(state, q, head.index, head.length, head.end, scale, softcap, SPEC, GROUP)
    members, stands_for = tl.arange(0, group), head.span * (1 / SAMPLE)
    padding = tl.where(tl.arange(0, pack * group) % group < GROUP, 0.0, -float("inf"))
    logits: T = ()
    for part in tl.static_range(parts):
        index = sample * SAMPLE + (part * size + tl.arange(0, size)) * pack
        runs = tl.umulhi((index // RUN).to(tl.uint32) * GOLDEN, (head.span // RUN).to(tl.uint32)).to(tl.int32)
        codes, scales, rows = head.codes, head.scales, (first_drawn(SPEC.sinks) + runs * RUN + index % RUN) // pack
        if PLAN.is_paged:
            pages = page_of(state, head.index, rows * pack, head.capacity, SPEC)
            codes, scales, rows = _in_pages(head, pages[:, None], rows, SPEC, PLAN)
        x = estimate(codes, scales, rows, tl.full((size,), True, tl.int1), queries, padding, softcap, SPEC, GROUP, pack)
        top = tl.maximum(row_max, tl.max(tl.max(x, 0), 0))
        more = tl.sum(tl.sum(tl.exp2(x - top[None, None, :]), 0), 0)
        logits, row_max, row_sum = logits + (x,), top, row_sum * tl.exp2(row_max - top) + more * stands_for
    lse = tl.where(members < GROUP, row_max + tl.log2(row_sum), 0.0)
    weights: T = ()
    for part in tl.static_range(parts):
        weights = weights + (tl.sum(tl.exp2(logits[part] - lse[None, None, :]), 2),)
    factor = _solve(weights, head.budget / stands_for)
    tl.store(offsets + (head.index * MOST_SAMPLES + sample) * group + members, tl.log2(factor) - lse)


@triton.jit
def _solve(weights: T, wanted: T) -> T:
    """The factor at which min(1, factor * weight) adds up to `wanted`."""
    factor = 0.0
    for _ in tl.range(ROUNDS, num_stages=1):
        both = tl.zeros((weights[0].shape[0], weights[0].shape[1], 2), tl.float32)
        for part in tl.static_range(len(weights)):
            is_heavy = weights[part] * factor >= 1.0
            both += tl.join(tl.where(is_heavy, 1.0, 0.0), tl.where(is_heavy, 0.0, weights[part]))
        heavy, light = tl.split(tl.sum(tl.sum(both, 0), 0))
        factor = tl.maximum(factor, (wanted - heavy) / tl.maximum(light, 1e-30))
    return factor


@triton.jit
def _weigh_residual(
    state: T, q: T, head: T, length: T, end: T, scale: T, softcap: T, SPEC: tl.constexpr, GROUP: tl.constexpr
) -> T:
    """Each query's largest logit among the residual tokens, and their total weight."""
    group: tl.constexpr = padded(GROUP, 1)
    slots: tl.constexpr = SPEC.sinks + SPEC.recent
    row_max, row_sum = tl.full((group,), LOWEST, tl.float32), tl.zeros((group,), tl.float32)
    if slots > 0:
        x = tl.trans(load_group(q, head, tl.arange(0, group), SPEC, GROUP))
        tile: tl.constexpr = 16 if x.dtype == tl.float32 else min(2**14 // x.shape[0], 128)
        for start in tl.range(0, slots, tile, num_stages=1):
            index = start + tl.arange(0, tile)
            held = position_in(index, length, SPEC.sinks, slots)
            live = (held >= 0) & ((held < SPEC.sinks) | (held >= end))
            pointers, real = residual_pointers(state, state.k, head, index, SPEC, SPEC.k.dim)
            logits = product(tl.load(pointers, live[:, None] & real, 0.0), x, tl.zeros((tile, group), tl.float32))
            logits = tl.where(live[:, None], capped(logits * scale, softcap) * LOG2E, -float("inf"))
            row_max, row_sum = weigh(logits, row_max, row_sum)[2:]
    return row_max, row_sum


@triton.jit(do_not_specialize=["sixteens", "budget", "shift", "room", "seed"])
def scan_kernel(
    state: T, sketch: T, q: T, counts: T, offsets: T, sixteens: T, budget: T, shift: T, scale: T, softcap: T,
    levels: T, picks: T, drawn: T, room: T, seed: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """One list of one head, with `room` for so many tiles. The lists take tiles in turn, since picks come in crowds."""
    own, lists = tl.program_id(1), tl.num_programs(1)
    head = _locate(state, sketch, counts, tl.program_id(0), sixteens, budget, shift, SPEC)
    queries = sketch_queries(head.stats, q, head.index, scale, SPEC, GROUP, PLAN.pack)
    wait_for_previous(PLAN.overlaps)  # the sample began only when the queries and lengths were ready
    offset, listed = mean_offset(offsets, head, GROUP, PLAN), head.index * lists + own
    origin = listed.to(tl.int64) * room * PLAN.tile
    note_levels(state, head, queries, offset, levels + origin, own, lists, None, softcap, SPEC, GROUP, PLAN)
    tiles = tiles_of(head.end, own, lists, PLAN)
    tl.store(
        drawn + listed, list_picks(head, levels + origin, picks + origin, 0, None, own, lists, tiles, seed, SPEC, PLAN)
    )


@triton.jit
def mean_offset(offsets: T, head: T, GROUP: tl.constexpr, PLAN: tl.constexpr) -> T:
    """Over a head's samples, for each of `estimate`'s columns."""
    group: tl.constexpr = padded(GROUP, 1)
    samples, members = samples_of(head.span, head.budget), tl.arange(0, PLAN.pack * group) % group
    index = tl.arange(0, MOST_SAMPLES)[:, None]
    fitted = tl.load(offsets + (head.index * MOST_SAMPLES + index) * group + members[None, :], index < samples, 0.0)
    return tl.where(members < GROUP, tl.sum(fitted, 0) / tl.maximum(samples, 1), -float("inf"))


@triton.jit
def note_levels(
    state: T, head: T, queries: T, offset: T, levels: T, start: T, step: T, most: T, softcap: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Write the level of each slot's chance, in up to `most` of the tiles `start`, `start + step`, ...

    It only notes a byte for each slot: a running count would stall its loads.
    """
    TILE: tl.constexpr = PLAN.tile
    pack: tl.constexpr = PLAN.pack
    within = tl.arange(0, TILE // pack)
    places = within[:, None] * pack + tl.arange(0, pack)[None, :]
    stop = tl.where(head.span > 0, first_drawn(SPEC.sinks) + head.span, 0)
    tiles = tiles_of(stop, start, step, PLAN)
    if PLAN.is_paged:
        pages = _pages_of(state, head, start, SPEC, PLAN)
    for tile in tl.range(tiles if most is None else tl.minimum(tiles, most), num_stages=PLAN.stages):
        codes, scales, rows = head.codes, head.scales, (tile * step + start) * (TILE // pack) + within
        mask = rows < tl.cdiv(stop, pack)
        if PLAN.is_paged:
            page = pages[0]
            for later in tl.static_range(1, len(pages)):
                page = tl.where(within[:, None] >= later * SPEC.page // pack, pages[later], page)
            codes, scales, rows = _in_pages(head, page, within if SPEC.page <= TILE else rows, SPEC, PLAN)
            # Looking up the next tile's pages now keeps that load out of the codes' pipeline.
            pages = _pages_of(state, head, (tile + 1) * step + start, SPEC, PLAN)
        logits = estimate(codes, scales, rows, mask, queries, offset, softcap, SPEC, GROUP, pack)
        tl.store(levels + tile * TILE + places, level_of(tl.sum(tl.exp2(logits), 2)).to(tl.int8))
    tl.debug_barrier()  # every warp has written its levels


@triton.jit
def _pages_of(state: T, head: T, tile: T, SPEC: tl.constexpr, PLAN: tl.constexpr) -> T:
    pages: T = ()
    count: tl.constexpr = max(PLAN.tile // SPEC.page, 1)
    for index in tl.static_range(count):
        pages = pages + (page_of(state, head.index, tile * PLAN.tile + index * SPEC.page, head.capacity, SPEC),)
    return pages


@triton.jit
def list_picks(
    head: T, levels: T, picks: T, total: T, room: T, start: T, step: T, tiles: T, seed: T,
    SPEC: tl.constexpr, PLAN: tl.constexpr,
) -> T:  # fmt: skip
    """Add those tiles' picks to a list of `total`, as far as it has `room`. Returns the new total, which counts all."""
    TILE: tl.constexpr = PLAN.tile
    first: tl.constexpr = first_drawn(SPEC.sinks)
    total = tl.cast(total, tl.int32)
    for begin in tl.range(0, tiles, 4, num_stages=2):
        # Laid out so that a thread's neighbouring slots share their arithmetic.
        runs = tl.arange(0, TILE // 4)[:, None]
        turn, run = begin + runs // (TILE // 16), runs % (TILE // 16) * 16
        slots = (turn * step + start) * TILE + run + tl.arange(0, 16)[None, :]
        level = tl.load(levels + turn * TILE + run + tl.arange(0, 16)[None, :], turn < tiles, 0).to(tl.int32)
        level = tl.where((slots - first).to(tl.uint32) < head.span.to(tl.uint32), level, CERTAIN)
        is_packed = (slots - SPEC.sinks).to(tl.uint32) < tl.maximum(head.end - SPEC.sinks, 0).to(tl.uint32)
        is_read = is_packed & (uniform(slots, seed * SPEC.heads + head.index % SPEC.heads) < chance_of(level))
        found = tl.sum(is_read.to(tl.int32), 1)
        earlier = total + tl.cumsum(found) - found
        if room is not None:  # a run that would not fit overwrites others, in a list whose result goes unused
            earlier = tl.minimum(earlier, room - found)
        before = (earlier - 1)[:, None] + tl.cumsum(is_read.to(tl.int32), 1)
        store_scattered(picks + before, (slots << LEVEL_BITS) | level, is_read)
        total += tl.sum(found)
    return total
