"""Attend drawn blocks on Hopper, with the pipeline of FlashAttention-3.

One program stays on each processor, and takes tile after tile from a shared counter. One of its warps, the producer,
copies queries, keys and values into rings in shared memory. Two groups of four warps, the consumers, attend half of
the tile's queries each, two blocks a turn. A turn's softmax runs while the tensor cores weigh the last turn's values.

Plain Triton cannot express that, so this is Gluon, its explicit dialect, which has no interpreter.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..blocks import Segment, Tiles
from ..sketch import Draw
from ..state import Partial
from . import plans
from .block_lists import LARGEST_SUM, add_to_total, merge_sums, own_slots, picks_within, place
from .block_loads import BLOCK, TILE, aligned
from .common import FUSED, LOG2E, LOWEST, T, fast_log2, strided
from .picks import CERTAIN, LEVEL_BITS, chance_of

DIM, ROWS, STAGES = gl.constexpr(plans.PIPELINED_DIM), gl.constexpr(TILE.value // 2), gl.constexpr(3)
LOGITS, OUT = (gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, n.value, 16])) for n in (BLOCK, DIM))
SHARED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier  # Triton 3.7 renamed it


class Ring(NamedTuple):
    """Each stage has two blocks, a barrier that says they have come, and one that says both consumers are done."""

    blocks: T
    full: T
    empty: T


def attend_pipelined(tiles: Tiles, segment: Segment, drawn: Draw, scale: float, total: Partial) -> Tensor | None:
    """Add a segment to `total`. In bf16, return a mask of the queries that passed LARGEST_SUM and were left out."""
    (q, spans, _), (k, v, start), jobs = tiles, segment, drawn.counts.numel()
    assert v is not None
    factor = max(scale * LOG2E.value, 1e-30)  # zero times a masked logit would be NaN
    missed = torch.empty_like(total.lse, dtype=torch.bool) if q.dtype == torch.bfloat16 else None
    pipeline_kernel[(min(jobs, plans.processors(q.device)),)](
        *map(_source, (q, k, v)), spans, *drawn, strided(total.out), total.lse, missed, spans.new_zeros(1), jobs,
        start, k.shape[2], q.shape[2], drawn.picks.shape[3], factor, k.shape[1], q.shape[1] // k.shape[1],
        num_warps=4, maxnreg=168, **FUSED,
    )  # fmt: skip
    return missed


def _source(x: Tensor) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(aligned(x), [1, 1, BLOCK.value, DIM.value], SHARED)


@gluon.jit(do_not_specialize=["jobs", "origin", "slots", "tokens", "room"])
def pipeline_kernel(
    q: T, k: T, v: T, spans: T, picks: T, drawn: T, total: T, total_lse: T, missed: T, taken: T, jobs: T, origin: T,
    slots: T, tokens: T, room: T, factor: T, HEADS: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    """A job is one tile of one query head. The segment has `slots` slots from `origin` on."""
    rings = _ring(q, 1), _ring(k, STAGES), _ring(v, STAGES)
    # It goes with the queries: their head or -1 at the end, their tile, and where their picks begin and end.
    note = gl.allocate_shared_memory(gl.int32, [4, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    hopper.fence_async_shared()
    lists = spans, picks, origin, slots, tokens, room
    gl.warp_specialize(
        [
            (_consume, (rings, note, lists, total, total_lse, missed, factor, gl.constexpr(0), HEADS, GROUP)),
            (_consume, (rings, note, lists, total, total_lse, missed, factor, gl.constexpr(1), HEADS, GROUP)),
            (_produce, (rings, note, lists, q, k, v, drawn, taken, jobs, HEADS, GROUP)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


@gluon.jit
def _ring(source: T, SIZE: gl.constexpr) -> Ring:
    full = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(SIZE):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), 2)
    return Ring(gl.allocate_shared_memory(source.dtype, [2 * SIZE, 1, 1, BLOCK, DIM], source.layout), full, empty)


@gluon.jit
def _wait(barriers: T, turn: T) -> None:
    mbarrier.wait(barriers.index(turn % barriers.shape[0]), turn // barriers.shape[0] & 1)


@gluon.jit
def _wait_for_room(ring: Ring, turn: T) -> None:
    _wait(ring.empty, turn + ring.empty.shape[0])  # a new barrier counts as having passed an odd phase


@gluon.jit
def _fill(ring: Ring, turn: T, source: T, sequence: T, head: T, starts: T) -> None:
    stage = turn % ring.full.shape[0]
    full = ring.full.index(stage)
    _wait_for_room(ring, turn)
    mbarrier.expect(full, 2 * source.block_type.nbytes)
    for i in gl.static_range(2):
        tma.async_copy_global_to_shared(source, [sequence, head, starts[i], 0], full, ring.blocks.index(2 * stage + i))


@gluon.jit
def _block(ring: Ring, turn: T, i: T) -> T:
    return ring.blocks.index(turn % ring.full.shape[0] * 2 + i).reshape([BLOCK, DIM])


@gluon.jit
def _release(ring: Ring, turn: T) -> None:
    sync_warps()  # one thread arrives for the whole consumer
    mbarrier.arrive(ring.empty.index(turn % ring.empty.shape[0]))


@gluon.jit
def _route(lists: T, head: T, tile: T, low: T, high: T, GROUP: gl.constexpr) -> T:
    """Return a tile's route, which is its own blocks and then its picks, and its first query's slot."""
    spans, picks, origin, slots, tokens, room = lists
    first, count = gl.load(spans + head // GROUP * 3), gl.load(spans + head // GROUP * 3 + 1)
    near, end = own_slots(first - origin, count, tile * TILE, slots, TILE)
    own = gl.cdiv(gl.maximum(end - near, 0), BLOCK)
    picks += (head * gl.cdiv(tokens, TILE) + tile).to(gl.int64) * room + low - own
    return (picks, (origin + near) // BLOCK, own, own + high - low), first + tile * TILE


@gluon.jit
def _pick(route: T, step: T) -> T:
    """Past the route's end the pick is -1, whose block is out of bounds and so all zeros."""
    picks, near, own, steps = route
    unlisted = gl.where(step < own, ((near + step) << LEVEL_BITS) | CERTAIN, -1)
    return gl.load(picks + step, (step >= own) & (step < steps), unlisted)


@gluon.jit
def _slot(pick: T) -> T:
    return (pick >> LEVEL_BITS) * BLOCK


@gluon.jit
def _produce(
    rings: T, note: T, lists: T, q: T, k: T, v: T, drawn: T, taken: T, jobs: T, HEADS: gl.constexpr, GROUP: gl.constexpr
) -> None:
    WARP: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    queries, keys, values = rings
    _, picks, origin, slots, tokens, room = lists
    tiles, job, done, turn = gl.cdiv(tokens, TILE), gl.program_id(0), 0, 0
    while job < jobs:
        head, tile = place(job, jobs, tiles, GROUP)
        sequence, query_head, row = head // (HEADS * GROUP), head % (HEADS * GROUP), head * tiles + tile
        lanes = gl.arange(0, 256, WARP)
        low, high = picks_within(picks + row.to(gl.int64) * room, gl.load(drawn + row), origin, slots, lanes)
        route, fields = _route(lists, head, tile, low, high, GROUP)[0], (head, tile, low, high)
        _wait_for_room(queries, done)
        for i in gl.static_range(4):
            note.index(i).store(gl.full([1], fields[i], gl.int32, WARP))
        _fill(queries, done, q, sequence, query_head, (tile * TILE, tile * TILE + ROWS))
        for step in range(0, gl.maximum(route[3], 1), 2):
            starts = _slot(_pick(route, step)) - origin, _slot(_pick(route, step + 1)) - origin
            _fill(keys, turn, k, sequence, query_head // GROUP, starts)
            _fill(values, turn, v, sequence, query_head // GROUP, starts)
            turn += 1
        job, done = gl.num_programs(0) + gl.atomic_add(taken, 1, sem="relaxed"), done + 1
    _wait_for_room(queries, done)
    note.index(0).store(gl.full([1], -1, gl.int32, WARP))
    mbarrier.arrive(queries.full.index(0))


@gluon.jit
def _read(note: T, i: T) -> T:
    return gl.max(note.index(i).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _consume(
    rings: T, note: T, lists: T, total: T, total_lse: T, missed: T, factor: T,
    HALF: gl.constexpr, HEADS: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    queries, keys, values = rings
    origin, tokens, done, turn = lists[2], lists[4], 0, 0
    rows = HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LOGITS))
    _wait(queries.full, done)
    while _read(note, 0) >= 0:
        head, tile = _read(note, 0), _read(note, 1)
        route, first = _route(lists, head, tile, _read(note, 2), _read(note, 3), GROUP)
        index = tile * TILE + rows
        at, is_stored = head.to(gl.int64) * tokens + index, index < tokens
        earlier = gl.load(total_lse + at, is_stored, 0.0)
        q = _block(queries, done, HALF).load(gl.DotOperandLayout(0, LOGITS, 2))
        picks = _pick(route, 0), _pick(route, 1)
        logits = hopper.warpgroup_mma_wait(0, _start_logits(q, keys, turn))
        _release(queries, done)
        _release(keys, turn)
        row_max = gl.full_like(earlier, LOWEST)
        weights, row_max, row_sum, _ = _softmax(logits, picks, first + rows, factor, row_max, 0.0, True, True)
        weights = [_paired(x, q.dtype) for x in weights]
        state = weights, row_max, row_sum, gl.zeros([ROWS, DIM], gl.float32, OUT), turn
        work = q, keys, values, route, first + rows, factor
        # The tile's own blocks need the mask. The maximum also covers the first pick, which holds the attention sinks.
        careful = gl.maximum(gl.cdiv(gl.minimum(route[2] + 1, route[3]), 2), 1) * 2
        for step in range(2, careful, 2):
            state = _turn(state, work, step, True, True)
        for step in range(careful, route[3], 2):
            state = _turn(state, work, step, False, missed is None)

        weights, row_max, row_sum, out, turn = state
        pending = _start_values([_unpaired(x, q.dtype) for x in weights], values, turn, out)
        merged, share, kept = merge_sums(earlier, row_max, row_sum)
        if missed is not None:
            gl.store(missed + at, row_sum > LARGEST_SUM, is_stored)
            is_stored &= ~(row_sum > LARGEST_SUM)  # a NaN is stored
        gl.store(total_lse + at, merged, is_stored)
        out = hopper.warpgroup_mma_wait(0, (pending,)) * _by_row(share)[:, None]
        _release(values, turn)
        add_to_total(
            total, head // (HEADS * GROUP), head % (HEADS * GROUP), _by_row(index),
            gl.arange(0, DIM, gl.SliceLayout(0, OUT))[None, :], _by_row(is_stored)[:, None], out, _by_row(kept), origin,
        )  # fmt: skip
        done, turn = done + 1, turn + 1
        _wait(queries.full, done)


@gluon.jit
def _turn(state: T, work: T, step: T, IS_CAUSAL: gl.constexpr, RESCALES: gl.constexpr) -> T:
    """Weigh the keys of the next turn, and meanwhile add the values of this one.

    ptxas serializes all products if an operand is written while one runs, so the weights are converted outside them.
    """
    weights, row_max, row_sum, out, turn = state
    q, keys, values, route, positions, factor = work
    picks = _pick(route, step), _pick(route, step + 1)
    weights = [_unpaired(x, q.dtype) for x in weights]
    logits = _start_logits(q, keys, turn + 1)
    pending = _start_values(weights, values, turn, out)
    logits = hopper.warpgroup_mma_wait(2, logits)
    _release(keys, turn + 1)
    weights, row_max, row_sum, decay = _softmax(logits, picks, positions, factor, row_max, row_sum, IS_CAUSAL, RESCALES)
    _wait(values.full, turn)  # it has passed, but its branch keeps ptxas from moving the next wait above the softmax
    out = hopper.warpgroup_mma_wait(0, (pending,))
    _release(values, turn)
    return [_paired(x, q.dtype) for x in weights], row_max, row_sum, out * _by_row(decay)[:, None], turn + 1


@gluon.jit
def _start_logits(q: T, keys: Ring, turn: T) -> T:
    _wait(keys.full, turn)
    zeros = gl.zeros([ROWS, BLOCK], gl.float32, LOGITS)
    return (
        hopper.warpgroup_mma(q, _block(keys, turn, 0).permute((1, 0)), zeros, use_acc=False, is_async=True),
        hopper.warpgroup_mma(q, _block(keys, turn, 1).permute((1, 0)), zeros, use_acc=False, is_async=True),
    )


@gluon.jit
def _start_values(weights: T, values: Ring, turn: T, out: T) -> T:
    _wait(values.full, turn)
    for i in gl.static_range(2):
        out = hopper.warpgroup_mma(weights[i], _block(values, turn, i), out, is_async=True)
    return out


@gluon.jit
def _softmax(
    logits: T, picks: T, positions: T, factor: T, row_max: T, row_sum: T,
    IS_CAUSAL: gl.constexpr, RESCALES: gl.constexpr,
) -> T:  # fmt: skip
    """Take a step of the online softmax over two blocks. Return their weights, and the decay of all before them."""
    a, a_bias = _seen(logits[0], picks[0], positions, IS_CAUSAL)
    b, b_bias = _seen(logits[1], picks[1], positions, IS_CAUSAL)
    higher, decay = row_max, gl.full_like(row_max, 1.0)
    if RESCALES:
        higher = gl.maximum(row_max, gl.maximum(gl.max(a, 1) * factor + a_bias, gl.max(b, 1) * factor + b_bias))
        decay = gl.exp2(row_max - higher)
    a, b = gl.exp2(a * factor + (a_bias - higher)[:, None]), gl.exp2(b * factor + (b_bias - higher)[:, None])
    return (a, b), higher, row_sum * decay + gl.sum(a + b, 1), decay


@gluon.jit
def _seen(logits: T, pick: T, positions: T, IS_CAUSAL: gl.constexpr) -> T:
    """Return a block's visible logits, and the base-2 logarithm of the times that it counts."""
    if IS_CAUSAL:
        columns = gl.arange(0, BLOCK, gl.SliceLayout(0, LOGITS))[None, :]
        logits = gl.where(columns <= (positions - _slot(pick))[:, None], logits, -float("inf"))
    return logits, gl.where(pick < 0, -float("inf"), -fast_log2(chance_of(pick)))


@gluon.jit
def _paired(weights: T, DTYPE: gl.constexpr) -> T:
    """Round weights, two to an int32. As 16-bit numbers, they would be split and joined again between turns."""
    ptx: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(ptx, "=r,r,r", gl.split(weights.reshape([ROWS, BLOCK // 2, 2])), gl.int32, True, 1)


@gluon.jit
def _unpaired(pairs: T, DTYPE: gl.constexpr) -> T:
    """View `_paired` weights as a product's operand. It takes no instruction."""
    twice = gl.join(pairs, pairs).reshape([ROWS, BLOCK])
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [twice], DTYPE.value, True, 2)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, OUT, 2), assert_trivial=True)


@gluon.jit
def _by_row(x: T) -> T:
    return gl.convert_layout(x, gl.SliceLayout(1, OUT), assert_trivial=True)
