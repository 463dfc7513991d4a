"""A stretch of attention over any cache: a tile of keys is decoded once, and serves as the values too."""

# Triton compiles only a subset of Python.
# ruff: noqa: RUF005

import triton
import triton.language as tl

from ...ops.triton.common import LOWEST, T, padded, product
from ...ops.triton.online import weigh
from .numbers import rounded
from .pool import decode, load_latent, load_rope, within
from .stretch import look_up, masked, slots_of


@triton.jit
def attend_decoded(
    q: T, out: T, exists: T, pool: T, table: T, stretch: T, scale: T,
    SHAPE: tl.constexpr, MODE: tl.constexpr, PLAN: tl.constexpr,
) -> T:  # fmt: skip
    """Stores the output, and returns the softmax's maximum and sum. Vectors are tuples of their tiles, then rope."""
    TILES: tl.constexpr = SHAPE.tiles
    BLOCK: tl.constexpr = PLAN.block
    ROWS: tl.constexpr = PLAN.rows
    dtype: tl.constexpr = q.dtype.element_ty
    rotary = tl.arange(0, padded(SHAPE.rope))[None, :]
    queries = load_queries(q, exists, SHAPE)
    sums = zero_sums(queries, SHAPE)
    row_max, row_sum = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)

    # Eight codes a thread become 16 bytes of shared memory, which are written without bank conflicts.
    narrow = tl.max_contiguous(tl.arange(0, padded(SHAPE.tile)), 8)[None, :]
    entries = look_up(table, stretch, stretch.start, MODE, BLOCK)
    for key in range(stretch.start, stretch.stop, BLOCK):
        slots, live = slots_of(entries, stretch, key, MODE, BLOCK)
        loaded: T = ()
        for tile in tl.static_range(TILES):
            loaded = loaded + (load_latent(pool, slots, live, tile, narrow, SHAPE),)
        loaded = loaded + ((load_rope(pool, slots, live, rotary, SHAPE),),)
        entries = look_up(table, stretch, key + BLOCK, MODE, BLOCK)
        keys: T = ()
        for tile in tl.static_range(len(loaded)):
            keys = keys + (rounded(decode(loaded[tile]), dtype),)

        logits = tl.zeros((ROWS, BLOCK), tl.float32)
        for tile in tl.static_range(len(keys)):
            logits = product(queries[tile], tl.trans(keys[tile]), logits)
            # Never taken. When Triton sees one product feed another it splits the first among the warps by rows
            # only, and with 64 rows half of them would repeat the work of the others.
            if PLAN.warps > 4:  # noqa: SIM102
                if key < 0:
                    logits *= scale
        weights, decay, row_max, row_sum = weigh(
            masked(tl.trans(logits) * scale, live, stretch, key, MODE), row_max, row_sum
        )
        weights = tl.trans(rounded(weights, dtype))
        updated: T = ()
        for tile in tl.static_range(len(sums)):
            updated = updated + (product(weights, keys[tile], sums[tile] * decay[:, None]),)
        sums = updated
    store_sums(out, exists, sums, row_sum, SHAPE)
    return row_max, row_sum


@triton.jit
def load_queries(q: T, exists: T, SHAPE: tl.constexpr) -> T:
    TILES: tl.constexpr = SHAPE.tiles
    channels, rotary = tl.arange(0, padded(SHAPE.tile))[None, :], tl.arange(0, padded(SHAPE.rope))[None, :]
    queries: T = ()
    for tile in tl.static_range(TILES):
        queries = queries + (tl.load(q + tile * SHAPE.tile + channels, within(exists, tile, channels, SHAPE), 0.0),)
    return queries + (tl.load(q + SHAPE.latent + rotary, exists & (rotary < SHAPE.rope), 0.0),)


@triton.jit
def zero_sums(queries: T, SHAPE: tl.constexpr) -> T:
    TILES: tl.constexpr = SHAPE.tiles
    sums: T = ()
    for tile in tl.static_range(len(queries) if SHAPE.planar else TILES):
        sums = sums + (tl.zeros(queries[tile].shape, tl.float32),)
    return sums


@triton.jit
def store_sums(out: T, exists: T, sums: T, row_sum: T, SHAPE: tl.constexpr) -> None:
    TILES: tl.constexpr = SHAPE.tiles
    channels, rotary = tl.arange(0, padded(SHAPE.tile))[None, :], tl.arange(0, padded(SHAPE.rope))[None, :]
    inverse = tl.where(row_sum == 0, 0.0, 1.0 / row_sum)[:, None]
    for tile in tl.static_range(len(sums)):
        x = rounded(sums[tile] * inverse, out.dtype.element_ty)
        if tile < TILES:
            tl.store(out + tile * SHAPE.tile + channels, x, within(exists, tile, channels, SHAPE))
        else:
            tl.store(out + SHAPE.latent + rotary, x, exists & (rotary < SHAPE.rope))
