"""Choose the blocks of a sparse prefill in three launches: `probe` weighs, `tally` sums up, and `choose` draws."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import blocks as names
from ..blocks import Segment, Tiles
from ..sketch import Draw
from ..state import Softmax
from . import plans
from .block_loads import BLOCK, TILE, block_logits, block_source
from .common import FUSED, LOG2E, LOWEST, T, fast_log2, load_vectors, padded, strided
from .picks import CERTAIN, LEVEL_BITS, chance_of, level_of, uniform

WINDOW, LEAST_CHANCE, CHANCE_BITS = map(tl.constexpr, (names.WINDOW, names.LEAST_CHANCE, names.CHANCE_BITS))
LONE, UNSEEN, MOST_UNSEEN = map(tl.constexpr, (names.LONE, names.UNSEEN, names.MOST_UNSEEN))
NEIGHBOURS, MOST_GAIN = map(tl.constexpr, (names.NEIGHBOURS, names.MOST_GAIN))
WHOLE = tl.constexpr(2**names.CHANCE_BITS)
# The blocks that one program of `probe` takes, and that the others take at once.
PROBED, CHOSEN = tl.constexpr(32), tl.constexpr(256)


def probe_blocks(tiles: Tiles, segment: Segment, softmax: Softmax, weights: Tensor) -> None:
    (batch, heads, room, rows), (_, _, slots, dim) = weights.shape, segment.k.shape
    plan, blocks = plans.plan_probe(dim, tiles.q.dtype, tiles.q.device), -(-slots // names.BLOCK)
    probe_kernel[-(-rows // plan.rows), -(-blocks // PROBED.value), batch * heads](
        strided(tiles.q), block_source(segment.k, plan), tiles.spans, weights, segment.start // names.BLOCK, blocks,
        room, rows, softmax.scale, softmax.softcap, heads, tiles.q.shape[1] // heads, dim, tiles.probes, plan,
        num_warps=plan.warps, num_stages=plan.stages, maxnreg=plan.registers, **FUSED,
    )  # fmt: skip


def draw_blocks(tiles: Tiles, weights: Tensor, budget: int, seed: int) -> Draw:
    (batch, heads, room, _), query_heads = weights.shape, tiles.q.shape[1]
    picks = weights.new_empty((batch, query_heads, tiles.number, room), dtype=torch.int32)
    drawn = Draw(picks, picks.new_empty(picks.shape[:3]))
    lists, group = drawn.counts.numel(), query_heads // heads
    offsets, lones = weights.new_empty(lists, tiles.probes), weights.new_empty(lists)
    shared = tiles.spans, weights, offsets, lones, tiles.number, room, budget / names.BLOCK
    tally_kernel[(lists,)](*shared, group, tiles.probes, num_warps=2, **FUSED)
    choose_kernel[(lists,)](*shared, *drawn, seed, heads, group, tiles.probes, num_warps=2, **FUSED)
    return drawn


@triton.jit
def _probe_index(tile: T, probe: T, count: T, PROBES: tl.constexpr) -> T:
    return tl.minimum(tile * TILE + probe * (TILE // PROBES) + TILE // PROBES // 2, tl.maximum(count - 1, 0))


@triton.jit(do_not_specialize=["origin", "blocks", "room", "rows"])
def probe_kernel(
    q: T, k: T, spans: T, weights: T, origin: T, blocks: T, room: T, rows: T, scale: T, softcap: T,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PROBES: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Weigh some blocks for some of a KV head's probes. The segment has `blocks` of them, from block `origin` on."""
    head = tl.program_id(2)
    sequence, own_head = head // HEADS, head % HEADS
    first, count = tl.load(spans + 3 * head), tl.load(spans + 3 * head + 1)
    row = tl.program_id(0) * PLAN.rows + tl.arange(0, PLAN.rows)
    index = _probe_index(row // (GROUP * PROBES), row % PROBES, count, PROBES)
    positions = first + index - origin * BLOCK
    start = tl.program_id(1) * PROBED
    stop = tl.minimum(tl.minimum(start + PROBED, blocks), tl.maximum(tl.max(positions) + BLOCK, 0) // BLOCK)
    if start < stop:
        queries = load_vectors(
            q, sequence, own_head * GROUP + row // PROBES % GROUP, index, row < rows, DIM, padded(DIM)
        )
        weights += (head.to(tl.int64) * room + origin) * rows
        seen_by_all = tl.minimum(tl.maximum(tl.maximum(tl.min(positions), 0) // BLOCK, start), stop)
        for block in range(start, seen_by_all):
            logits, factor = block_logits(queries, k, sequence, own_head, block * BLOCK, scale, softcap, DIM, BLOCK)
            tl.store(weights + tl.cast(block, tl.int64) * rows + row, _log_sum(logits, factor), row < rows)
        for block in tl.range(seen_by_all, stop, num_stages=1):
            logits, factor = block_logits(queries, k, sequence, own_head, block * BLOCK, scale, softcap, DIM, BLOCK)
            is_seen = (tl.arange(0, BLOCK) + block * BLOCK)[None, :] <= positions[:, None]
            masked = tl.where(is_seen, logits * factor, -float("inf"))
            tl.store(weights + tl.cast(block, tl.int64) * rows + row, _log_sum(masked, 1.0), row < rows)


@triton.jit
def _log_sum(logits: T, factor: T) -> T:
    top = tl.maximum(tl.max(logits, 1) * factor, LOWEST)
    return (top + fast_log2(tl.sum(tl.exp2(logits * factor - top[:, None]), 1))) * (1 / LOG2E)


@triton.jit
def _is_sparse(spans: T, tile: T) -> T:
    count, sparse = tl.load(spans + 1), tl.load(spans + 2)
    return (tile >= 0) & (tile * TILE < count) & (tl.minimum(tile * TILE + TILE, count) <= sparse)


@triton.jit
def _own_tile(spans: T, weights: T, tiles: T, room: T, GROUP: tl.constexpr, PROBES: tl.constexpr) -> T:
    """Give a program one tile of one query head: its spans, its probes' weights, and its first certain block."""
    member, tile = tl.program_id(0) % GROUP, tl.program_id(0) // GROUP % tiles
    head, rows = tl.program_id(0) // (GROUP * tiles), (tiles * GROUP * PROBES).to(tl.int64)
    spans += 3 * head
    weights += head.to(tl.int64) * room * rows + (tile * GROUP + member) * PROBES + tl.arange(0, PROBES)[None, :]
    certain = tl.where(_is_sparse(spans, tile), tl.maximum(tl.load(spans) + tile * TILE - WINDOW, 0) // BLOCK, 0)
    return head * GROUP + member, tile, spans, weights, rows, certain


@triton.jit
def _parts(weights: T, block: T, certain: T, rows: T, offset: T) -> T:
    """Return each probe's part of each block's chance, [blocks, probes]. Blocks that are always read get none."""
    is_drawn = ((block > 0) & (block < certain))[:, None]
    return tl.where(is_drawn, tl.exp(tl.load(weights + block[:, None] * rows, is_drawn, 0.0) + offset), 0.0)


@triton.jit(do_not_specialize=["tiles", "room"])
def tally_kernel(
    spans: T, weights: T, offsets: T, lones: T, tiles: T, room: T, wanted: T,
    GROUP: tl.constexpr, PROBES: tl.constexpr,
) -> None:  # fmt: skip
    """Find what turns a tile's weights into about `wanted` chances, and how much of those is lone."""
    head, tile, spans, weights, rows, certain = _own_tile(spans, weights, tiles, room, GROUP, PROBES)
    probes = tl.arange(0, PROBES)[None, :]
    last = (tl.load(spans) + _probe_index(tile, probes, tl.load(spans + 1), PROBES)) // BLOCK
    top = tl.full((1, PROBES), LOWEST, tl.float32)
    total, far = tl.zeros_like(top), tl.zeros_like(top)
    for start in tl.range(0, tl.max(last) + 1, CHOSEN, num_stages=1):
        blocks = start + tl.arange(0, CHOSEN)[:, None]
        x = tl.load(weights + blocks * rows, blocks <= last, -float("inf"))
        higher = tl.maximum(top, tl.max(x, 0, keep_dims=True))
        found, decay, top = tl.exp(x - higher), tl.exp(top - higher), higher
        total = total * decay + tl.sum(found, 0, keep_dims=True)
        far = far * decay + tl.sum(tl.where((blocks > 0) & (blocks < certain), found, 0.0), 0, keep_dims=True)
    offset = tl.log(wanted / (total * tl.maximum(tl.sum(far / total), PROBES / MOST_GAIN))) - top

    lone = 0.0
    for start in tl.range(0, certain, CHOSEN, num_stages=1):
        parts = _parts(weights, start + tl.arange(0, CHOSEN), certain, rows, offset)
        seen = tl.sum(parts, 1)
        lone += tl.sum(tl.maximum(parts - (seen[:, None] - parts) * (LONE / (PROBES - 1)), 0.0))
    listed = head * tiles + tile
    tl.store(offsets + listed * PROBES + probes, offset)
    tl.store(lones + listed, lone)


@triton.jit(do_not_specialize=["tiles", "room", "seed"])
def choose_kernel(
    spans: T, weights: T, offsets: T, lones: T, tiles: T, room: T, wanted: T, picks: T, drawn: T, seed: T,
    HEADS: tl.constexpr, GROUP: tl.constexpr, PROBES: tl.constexpr,
) -> None:  # fmt: skip
    """Draw the blocks of one tile of one query head; see `ops.reference.blocks`."""
    head, tile, spans, weights, rows, certain = _own_tile(spans, weights, tiles, room, GROUP, PROBES)
    listed, around = head * tiles + tile, tile + tl.arange(0, NEIGHBOURS) - NEIGHBOURS // 2
    is_sparse = _is_sparse(spans, around)
    neighbours = tl.maximum(tl.sum(is_sparse.to(tl.int32)), 1)
    lone = tl.sum(tl.load(lones + head * tiles + around, is_sparse, 0.0)) / neighbours
    unseen = tl.minimum(lone * UNSEEN, wanted * MOST_UNSEEN) / tl.maximum(certain - 1, 1)
    offset = tl.load(offsets + listed * PROBES + tl.arange(0, PROBES)[None, :])

    position = tl.load(spans) + tile * TILE
    end = tl.where(tile * TILE < tl.load(spans + 1), position // BLOCK, 0)
    done = (uniform(position, seed * (HEADS * GROUP) + head % (HEADS * GROUP)) * WHOLE).to(tl.int32)
    picks += listed.to(tl.int64) * room
    for start in tl.range(0, end, CHOSEN, num_stages=1):
        block = start + tl.arange(0, CHOSEN)
        chance = tl.sum(_parts(weights, block, certain, rows, offset), 1) + unseen
        level = level_of(tl.where(chance < LEAST_CHANCE, LEAST_CHANCE, chance))
        level = tl.where((block == 0) | (block >= certain), CERTAIN, level)
        steps = tl.where(block < end, (chance_of(level) * WHOLE).to(tl.int32), 0)
        sums = done + tl.cumsum(steps)
        place = (sums - steps) >> CHANCE_BITS
        tl.store(picks + place, (block << LEVEL_BITS) | level, (sums >> CHANCE_BITS) > place)
        done += tl.sum(steps)
    tl.store(drawn + listed, done >> CHANCE_BITS)
