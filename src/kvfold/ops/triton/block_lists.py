"""What the two kernels that attend drawn blocks share: the order of the tiles, their lists, and their running total."""

import triton
import triton.language as tl

from .. import blocks as names
from .block_loads import BLOCK, TILE
from .common import LOG2E, T, start_of
from .picks import LEVEL_BITS

# The last tiles, which may be dense and so take many times as long as the others.
LONG_TILES = tl.constexpr(names.DENSE_TAIL // names.TILE + 1)
# bf16 weights have fp32's range. So the maximum of a tile's first few blocks can serve all the others, which then need
# no maximum and no rescaling. A query whose weights sum to more than this is attended again, with a running maximum.
LARGEST_SUM = tl.constexpr(2.0**64)


@triton.jit
def place(job: T, jobs: T, tiles: T, GROUP: tl.constexpr) -> T:
    """Give a job its query head and tile. The long tiles go first, then one KV head at a time, for the L2 cache."""
    heads, rest = jobs // tiles, tl.maximum(tiles - LONG_TILES, 1)
    later = job - heads * LONG_TILES
    head = tl.where(later < 0, job % heads, later // (rest * GROUP) * GROUP + later % GROUP)
    return head, tl.where(later < 0, tiles - 1 - job // heads, rest - 1 - later // GROUP % rest)


@triton.jit
def picks_within(picks: T, listed: T, origin: T, slots: T, lanes: T) -> T:
    """Return where a segment's picks begin and end in a list, which is in order. `lanes` is a range from 0."""
    low, high = 0, 0
    for done in tl.range(0, listed, lanes.shape[0], num_stages=1):
        places = done + lanes
        at = (tl.load(picks + places, places < listed, 0) >> LEVEL_BITS) * BLOCK - origin
        low += tl.sum(((places < listed) & (at < 0)).to(tl.int32), 0)
        high += tl.sum(((places < listed) & (at < slots)).to(tl.int32), 0)
    return low, high


@triton.jit
def own_slots(first: T, count: T, start: T, slots: T, ROWS: tl.constexpr) -> T:
    """Return where the slots begin and end that ROWS queries, from `start` on, attend causally."""
    near = tl.maximum(first + start // TILE * TILE, 0) // BLOCK * BLOCK
    return near, tl.where(start < count, tl.minimum(first + tl.minimum(start + ROWS, count), slots), 0)


@triton.jit
def merge_sums(earlier: T, row_max: T, row_sum: T) -> T:
    """Add an online softmax to an earlier log-sum-exp. Return the new one, and the factors of the two outputs."""
    new_max = tl.maximum(row_max, earlier * LOG2E)
    decay, weight = tl.exp2(row_max - new_max), tl.exp2(earlier * LOG2E - new_max)
    row_sum = row_sum * decay + weight
    share = tl.where(row_sum == 0, 0.0, 1.0 / row_sum)
    return (new_max + tl.log2(row_sum)) / LOG2E, decay * share, weight * share


@triton.jit
def add_to_total(total: T, sequence: T, head: T, index: T, channels: T, mask: T, out: T, kept: T, origin: T) -> None:
    """Store `out`, plus `kept` times what earlier segments gave."""
    rows = start_of(total, sequence) + head.to(tl.int64) * total.head + index.to(tl.int64) * total.token
    pointers = total.data + rows[:, None] + channels
    if total.data.dtype.element_ty == tl.float32:  # a sum over several segments is kept in fp32
        out += tl.load(pointers, mask & (origin > 0), 0.0) * kept[:, None]
    tl.store(pointers, out, mask)
