"""Flash attention of a tile of queries over its drawn blocks of keys, and then causally over its own."""

import triton
import triton.language as tl

from .. import blocks as names
from ..blocks import Segment, Tiles
from ..sketch import Draw
from ..state import Partial, Softmax
from . import plans
from .block_lists import LARGEST_SUM, add_to_total, merge_sums, own_slots, picks_within, place
from .block_loads import BLOCK, TILE, block_logits, block_source, load_block
from .block_pipeline import attend_pipelined
from .common import FUSED, LOWEST, T, fast_log2, load_vectors, padded, product, strided
from .picks import LEVEL_BITS, chance_of


def attend_blocks(tiles: Tiles, segment: Segment, drawn: Draw, softmax: Softmax, total: Partial) -> Partial:
    """`total` changes in place."""
    (q, spans, _), (k, v, start) = tiles, segment
    assert v is not None
    missed = None
    if softmax.softcap is None and plans.is_pipelined(k.shape[3], v.shape[3], q.dtype, q.device):
        missed = attend_pipelined(tiles, segment, drawn, softmax.scale, total)
        if missed is None:
            return total
    plan = plans.plan_blocks(max(k.shape[3], v.shape[3]), q.dtype, q.device)
    blocks_kernel[(drawn.counts.numel() * names.TILE // plan.rows,)](
        strided(q), block_source(k, plan), block_source(v, plan), spans, *drawn, strided(total.out), total.lse,
        missed, start, k.shape[2], q.shape[2], drawn.picks.shape[3], softmax.scale, softmax.softcap,
        k.shape[1], q.shape[1] // k.shape[1], k.shape[3], v.shape[3], plan,
        num_warps=plan.warps, num_stages=plan.stages, maxnreg=plan.registers, **FUSED,
    )  # fmt: skip
    return total


@triton.jit(do_not_specialize=["origin", "slots", "tokens", "room"])
def blocks_kernel(
    q: T, k: T, v: T, spans: T, picks: T, drawn: T, total: T, total_lse: T, missed: T, origin: T, slots: T,
    tokens: T, room: T, scale: T, softcap: T,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Attend all queries, or only those that the pipeline `missed`, if it has run.

    The segment has `slots` slots from `origin` on. Wide heads take a tile, and a block, in several parts.
    """
    ROWS: tl.constexpr = PLAN.rows
    sharing: tl.constexpr = TILE // ROWS
    tiles = tl.cdiv(tokens, TILE)
    head, tile = place(tl.program_id(0) // sharing, tl.num_programs(0) // sharing, tiles, GROUP)
    sequence, query_head = head // (HEADS * GROUP), head % (HEADS * GROUP)
    kv_head, start = query_head // GROUP, tile * TILE + tl.program_id(0) % sharing * ROWS
    first, count = tl.load(spans + head // GROUP * 3) - origin, tl.load(spans + head // GROUP * 3 + 1)
    index = start + tl.arange(0, ROWS)
    is_stored = index < tokens
    if missed is not None:
        is_stored = tl.load(missed + head.to(tl.int64) * tokens + index, is_stored, False)
        if tl.max(is_stored.to(tl.int32)) == 0:
            return
    queries = load_vectors(q, sequence, query_head, index, index < count, DIM, padded(DIM))

    picks += (head * tiles + tile).to(tl.int64) * room
    low, high = picks_within(picks, tl.load(drawn + head * tiles + tile), origin, slots, tl.arange(0, 256))
    near, end = own_slots(first, count, start, slots, ROWS)
    work = queries, k, v, sequence, kv_head, first + index, near, end, picks, low, high, origin
    is_lazy: tl.constexpr = queries.dtype == tl.bfloat16 and missed is None  # see LARGEST_SUM
    row_max, row_sum, out = _attend(work, scale, softcap, DIM, VALUE_DIM, PLAN.block, PLAN.stages, is_lazy)
    if is_lazy:
        if tl.max((row_sum > LARGEST_SUM).to(tl.int32)) > 0:
            row_max, row_sum, out = _attend(work, scale, softcap, DIM, VALUE_DIM, PLAN.block, 1, False)

    total_lse += head.to(tl.int64) * tokens + index
    merged, share, kept = merge_sums(tl.load(total_lse, is_stored, 0.0), row_max, row_sum)
    channels = tl.arange(0, padded(VALUE_DIM))[None, :]
    mask = is_stored[:, None] & (channels < VALUE_DIM)
    add_to_total(total, sequence, query_head, index, channels, mask, out * share[:, None], kept, origin)
    tl.store(total_lse, merged, is_stored)


@triton.jit
def _attend(
    work: T, scale: T, softcap: T, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, SLOTS: tl.constexpr,
    STAGES: tl.constexpr, IS_LAZY: tl.constexpr,
) -> T:  # fmt: skip
    """Attend the slots from `near` to `end` causally, and then the picks from `low` to `high`."""
    queries, k, v, sequence, kv_head, positions, near, end, picks, low, high, origin = work
    parts: tl.constexpr = BLOCK.value // SLOTS
    row_max = tl.full(positions.shape, LOWEST, tl.float32)
    row_sum = tl.zeros(positions.shape, tl.float32)
    out = tl.zeros((positions.shape[0], padded(VALUE_DIM)), tl.float32)
    for slot in tl.range(near, end, SLOTS, num_stages=1):
        logits, factor = block_logits(queries, k, sequence, kv_head, slot, scale, softcap, DIM, SLOTS)
        values = load_block(v, sequence, kv_head, slot, VALUE_DIM, SLOTS)
        masked = tl.where((tl.arange(0, SLOTS) + slot)[None, :] <= positions[:, None], logits * factor, -float("inf"))
        row_max, row_sum, out = _accumulate(masked, 1.0, 0.0, values, row_max, row_sum, out, True)
    for phase in tl.static_range(2 if IS_LAZY else 1):
        stop = tl.minimum(low + 1, high) if IS_LAZY and phase == 0 else high
        if low * parts < stop * parts:  # if the loop itself could be skipped, ptxas would serialize every product
            pick = tl.load(picks + low)
            for turn in tl.range(low * parts, stop * parts, num_stages=1 if IS_LAZY and phase == 0 else STAGES):
                at = (pick >> LEVEL_BITS) * BLOCK + turn % parts * SLOTS - origin
                logits, factor = block_logits(queries, k, sequence, kv_head, at, scale, softcap, DIM, SLOTS)
                values, bias = load_block(v, sequence, kv_head, at, VALUE_DIM, SLOTS), -fast_log2(chance_of(pick))
                row_max, row_sum, out = _accumulate(logits, factor, bias, values, row_max, row_sum, out, phase == 0)
                # Fetching the next pick a turn early keeps that load out of the blocks' pipeline.
                pick = tl.load(picks + (turn + 1) // parts, turn + 1 < stop * parts, 0)
        low = stop
    return row_max, row_sum, out


@triton.jit
def _accumulate(logits: T, factor: T, bias: T, v: T, row_max: T, row_sum: T, out: T, RESCALES: tl.constexpr) -> T:
    """Take one step of the online softmax over logits * factor + bias. Both are scalars, and cost nothing extra."""
    if RESCALES:
        higher = tl.maximum(row_max, tl.max(logits, 1) * factor + bias)
        decay = tl.exp2(row_max - higher)
        row_max, row_sum, out = higher, row_sum * decay, out * decay[:, None]
    weights = tl.exp2(logits * factor + (bias - row_max)[:, None])
    return row_max, row_sum + tl.sum(weights, 1), product(weights.to(v.dtype), v, out)
