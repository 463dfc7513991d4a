"""The keys that one program attends: their slots, and which queries see them."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...ops.triton.common import T


class Mode(NamedTuple):
    sparse: bool
    causal: bool
    page_size: int  # of the block table, if there is one


class Stretch(NamedTuple):
    group: T  # the row of the table
    start: T
    stop: T
    last: T  # the last key that each query sees, if causal
    capacity: T  # keys in a row of the table
    size: T  # slots in the pool


@triton.jit
def look_up(table: T, stretch: T, key: T, MODE: tl.constexpr, BLOCK: tl.constexpr) -> T:
    """The table's entries for the tile of keys from `key` on. Loops do this a tile ahead, so as not to wait."""
    keys, row = key + tl.arange(0, BLOCK)[:, None], stretch.group.to(tl.int64)
    if MODE.sparse:
        return tl.load(table + row * stretch.capacity + keys, keys < stretch.stop, -1)
    elif table is None:
        return stretch.group
    else:
        if MODE.page_size % BLOCK == 0:
            keys = key
        table += row * (stretch.capacity // MODE.page_size)
        return tl.load(table + keys // MODE.page_size, keys < stretch.stop, -1)


@triton.jit
def slots_of(entries: T, stretch: T, key: T, MODE: tl.constexpr, BLOCK: tl.constexpr) -> T:
    """A tile's slots, as [BLOCK, 1], and whether each is to be read."""
    steps = tl.arange(0, BLOCK)[:, None]
    if MODE.sparse:
        return entries, (entries >= 0) & (entries < stretch.size)
    else:
        if MODE.page_size == 0:
            page_size, offsets = stretch.capacity, key + steps
        elif MODE.page_size % BLOCK == 0:
            page_size, offsets = MODE.page_size, key % MODE.page_size + steps.to(tl.int64)
        else:
            page_size, offsets = MODE.page_size, (key + steps) % MODE.page_size
        # It is the page that is checked, since a huge one would wrap round to a slot in the pool.
        live = (entries >= 0) & (entries < stretch.size // page_size) & (steps < stretch.stop - key)
        return entries.to(tl.int64) * page_size + offsets.to(tl.int64), live


@triton.jit
def masked(logits: T, live: T, stretch: T, key: T, MODE: tl.constexpr) -> T:
    """[keys, queries] logits, with -inf where the query does not see the key."""
    if MODE.causal:
        live = live & (key + tl.arange(0, logits.shape[0])[:, None] <= stretch.last[None, :])
    return tl.where(live, logits, -float("inf"))
