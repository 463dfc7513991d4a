"""What the operations of a serving engine's sparse step are given. They draw as `ops.sketch` says.

An engine's sequences share pages, and one CUDA graph serves all their lengths. So the sketches lie in the pages, under
fixed statistics, and the lists of picks are a pool that the device shares out by length:

    sequence | 0: long               | 1: short | 2: half as long |
    list     | 0   | 1   | 2   | 3   |          | 4      | 5      | unused ...

A sequence with no list is read whole, by the dense step's schedule. Heads must be even, and have no window.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .pages import Fields
from .sketch import sketch_width

# The most programs that scan, and the slots whose chances each of them notes before it lists its picks.
MOST_SCANS, NOTED = 1024, 2**15


class PagedSketch(NamedTuple):
    """A `Sketch` of every stored key, in the storage's pages. Within a page, the codes and the scales are dense."""

    codes: Tensor  # uint8 [pages, heads, page_size, width / 4]
    scales: Tensor  # bf16 [pages, heads, page_size, 1]
    stats: Tensor  # dense fp32 [heads, 2, width], for all sequences
    budget: int
    shift: int
    seed: int


class PooledDraw(NamedTuple):
    """The packed slots that a step reads. All tensors are dense, and int32."""

    picks: Tensor  # [heads, lists, room]
    counts: Tensor  # [heads, lists]
    starts: Tensor  # [sequences + 1]: a sequence has the lists from its entry up to the next
    whole: Tensor  # [sequences]: the queries of one that reads every slot, whatever its lists say; otherwise 0


def sketch_fields(dim: int) -> Fields:
    """Return what a sketch adds to a token's record."""
    return {"sketch_codes": (sketch_width(dim) // 4, torch.uint8), "sketch_scales": (1, torch.bfloat16)}


def most_picks(budget: int, shift: int, capacity: int) -> int:
    """Return the room of a list. If a head draws more than this, as for a NaN query, its sequence is read whole."""
    return min(2 * (budget + (capacity >> shift)) + 2048, capacity)


def draw_bytes(heads: int, room: int) -> int:
    """Return the most memory that a kernel's draw takes, for so many heads of all sequences."""
    return (heads + MOST_SCANS) * 4 * room + MOST_SCANS * NOTED
