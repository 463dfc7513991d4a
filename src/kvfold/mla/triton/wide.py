"""A stretch of attention for 64 queries over records, on Hopper's warpgroup products.

The sums take half of the registers, and two warpgroups share each tile of logits. So all that a tile costs beside its
products is kept small: a thread reads only one record, and the softmax's maximum is that of the first tile.
"""

# Triton compiles only a subset of Python.
# ruff: noqa: RUF005

import triton
import triton.language as tl

from ...ops.triton.common import LOWEST, T, product
from .decoded import load_queries, store_sums, zero_sums
from .numbers import rounded
from .pool import decode, load_latent, load_rope, prefetch
from .stretch import look_up, masked, slots_of

# A larger total weight makes a program start again, with a running maximum.
MOST_WEIGHT = tl.constexpr(2.0**60)


@triton.jit
def attend_wide(
    q: T, out: T, exists: T, pool: T, table: T, stretch: T, scale: T,
    SHAPE: tl.constexpr, MODE: tl.constexpr, PLAN: tl.constexpr,
) -> T:  # fmt: skip
    """As `attend_decoded`, for records with tiles of 64 or 128, and 64 rope values."""
    queries = load_queries(q, exists, SHAPE)
    is_fixed: tl.constexpr = q.dtype.element_ty == tl.bfloat16  # fp16 lacks the range
    sums, row_max, row_sum = _attend(queries, pool, table, stretch, scale, is_fixed, SHAPE, MODE, PLAN)
    store_sums(out, exists, sums, row_sum, SHAPE)
    if is_fixed:  # noqa: SIM102
        if tl.min((row_sum < MOST_WEIGHT).to(tl.int32)) == 0:
            tl.debug_barrier()  # the first results must land before the second
            sums, row_max, row_sum = _attend(queries, pool, table, stretch, scale, False, SHAPE, MODE, PLAN)
            store_sums(out, exists, sums, row_sum, SHAPE)
    return row_max, row_sum


@triton.jit
def _attend(
    queries: T, pool: T, table: T, stretch: T, scale: T,
    FIXED: tl.constexpr, SHAPE: tl.constexpr, MODE: tl.constexpr, PLAN: tl.constexpr,
) -> T:  # fmt: skip
    BLOCK: tl.constexpr = PLAN.block
    ROWS: tl.constexpr = PLAN.rows
    dtype: tl.constexpr = queries[0].dtype
    sums, row_max = zero_sums(queries, SHAPE), tl.full((ROWS,), LOWEST, tl.float32)
    shares = tl.zeros((2, 8, ROWS), tl.float32)  # of the total weight, which stay with their threads until the end
    entries = look_up(table, stretch, stretch.start, MODE, BLOCK)
    later = look_up(table, stretch, stretch.start + BLOCK, MODE, BLOCK)
    for key in range(stretch.start, stretch.stop, BLOCK):
        slots, live = slots_of(entries, stretch, key, MODE, BLOCK)
        keys = _keys(pool, slots[:, :, None], live[:, :, None], dtype, SHAPE)
        coming, is_coming = slots_of(later, stretch, key + BLOCK, MODE, BLOCK)
        prefetch(pool, coming, is_coming, SHAPE)  # into L2: shared memory has no room for a second tile
        entries, later = later, look_up(table, stretch, key + 2 * BLOCK, MODE, BLOCK)
        # The logits have a layout of their own, in which the entries would take many registers from tile to tile.
        _, live = slots_of(look_up(table, stretch, key, MODE, BLOCK), stretch, key, MODE, BLOCK)

        logits = tl.zeros((ROWS, BLOCK), tl.float32)
        for tile in tl.static_range(len(keys)):
            logits = product(queries[tile], tl.trans(keys[tile]), logits)
            if key < 0:  # never taken; `attend_decoded` says why it is here
                logits *= scale
        x = masked(tl.trans(logits) * scale, live, stretch, key, MODE)
        if not FIXED:
            new_max = tl.maximum(row_max, tl.max(x, 0))
            decay, row_max = tl.exp2(row_max - new_max), new_max
            shares *= decay[None, None, :]
        elif key == stretch.start:
            row_max = tl.maximum(row_max, tl.max(x, 0))
        weights = tl.exp2(x - row_max[None, :])
        shares += tl.sum(tl.reshape(weights, (2, BLOCK // 16, 8, ROWS)), 1)
        weights = tl.trans(rounded(weights, dtype))
        updated: T = ()
        for tile in tl.static_range(len(sums)):
            updated = updated + (product(weights, keys[tile], sums[tile] if FIXED else sums[tile] * decay[:, None]),)
        sums = updated
    return sums, row_max, tl.sum(tl.sum(shares, 0), 0)


@triton.jit
def _keys(pool: T, slots: T, live: T, DTYPE: tl.constexpr, SHAPE: tl.constexpr) -> T:
    """The decoded tiles, and then the rope. Loads of 64 bytes a row give each record to four threads of its own."""
    TILES: tl.constexpr = SHAPE.tiles
    loaded: T = ()
    for tile in tl.static_range(TILES):
        loaded = loaded + (load_latent(pool, slots, live, tile, _in_runs(SHAPE.tile, 64), SHAPE),)
    loaded = loaded + ((load_rope(pool, slots, live, _in_runs(SHAPE.rope, 32), SHAPE),),)
    keys: T = ()
    for tile in tl.static_range(len(loaded)):
        x = rounded(decode(loaded[tile]), DTYPE)
        keys = keys + (tl.reshape(x, (x.shape[0], x.shape[1] * x.shape[2])),)
    return keys


@triton.jit
def _in_runs(COUNT: tl.constexpr, RUN: tl.constexpr) -> T:
    return tl.arange(0, COUNT // RUN)[None, :, None] * RUN + tl.arange(0, RUN)[None, None, :]
