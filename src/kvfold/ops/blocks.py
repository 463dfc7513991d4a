"""The arguments and constants of sparse prefill's operations, beside those of `ops.state`.

A prompt's queries go in tiles, and its keys in blocks. A few queries of each tile probe all keys, which gives every
block its share of the tile's attention. A block is then read with a chance in proportion to its share, and counts
1 / chance times, as a token does in a sparse step (`ops.sketch`). Each query head draws for itself.

Weight that one probe alone gives to a block shows that the tile's other queries have blocks of their own too, which no
probe saw. As in the Good-Turing estimate, it measures that unseen weight. A tile has few probes, so the measure is a
mean over the tiles around it. All blocks' chances rise by a multiple of it.

    blocks   | first | drawn ......................... | WINDOW, always read | the tile, causally |
"""

from typing import NamedTuple

from torch import Tensor

TILE, BLOCK = 128, 64
# The keys before a tile that it always reads.
WINDOW = 512
# The prompt's last queries, which read every key: they decide the first token, and often hold the question.
DENSE_TAIL = 256
# No block's chance is lower, so none counts more than 128 times. Chances are then whole multiples of 2^-CHANCE_BITS.
LEAST_CHANCE, CHANCE_BITS = 1 / 128, 10
# A probe's weight on a block is lone as far as it passes LONE times the other probes' mean. It counts UNSEEN times,
# up to MOST_UNSEEN budgets. With less room, the few heads in which each query looks up a key of its own lose answers.
LONE, UNSEEN, MOST_UNSEEN = 8.0, 6.0, 2.0
# A tile's unseen weight is the mean of so many tiles, half of them before it.
NEIGHBOURS = 32
# Blocks that are always read need no budget, so the others share theirs, up to this multiple of their own.
MOST_GAIN = 1.25
# The least share of a model's budget that a layer gets.
LEAST_SHARE = 1 / 8
# A tile's queries overlap so many blocks at the most, wherever it begins.
DIAGONAL = TILE // BLOCK + 1


class Prefill(NamedTuple):
    """Asks for a write to be attended sparsely."""

    budget: int  # older keys that a query reads where attention is flat, on average over a model's layers
    seed: int  # with the query head and the tile's position, it fixes the draw
    tokens_after: int = 0  # of the prompt, which later writes bring
    depth: float | None = None  # the layer's `depth_of`, if it is known

    @property
    def layer_budget(self) -> int:
        """Scale the budget by the density of Beta(2, 3) at this layer's depth. Its mean over all depths is 1.

        An error in a prompt's attention reaches the answer only through the keys and values of later layers, and the
        last layers seldom look up a far key. The first layers attend so evenly that a small sample serves them.
        """
        if self.depth is None:
            return self.budget
        return round(self.budget * max(12 * self.depth * (1 - self.depth) ** 2, LEAST_SHARE))


class Tiles(NamedTuple):
    """The queries of one write. Tile t has queries t * TILE and on, and its probes are evenly spaced among them."""

    q: Tensor  # [sequences, query heads, tokens, dim]
    # int32 [sequences, heads, 3]: the slot of the first query, the real queries, and how many of those may be sparse.
    # A tile is dense if it has any other real query.
    spans: Tensor
    probes: int  # of a tile; a power of two

    @property
    def number(self) -> int:
        return -(-self.q.shape[2] // TILE)


class Segment(NamedTuple):
    """Decoded keys and values, [sequences, heads, slots, dim], with zeros past a head's last token."""

    k: Tensor
    v: Tensor | None
    start: int  # the first slot; a multiple of BLOCK


def depth_of(layer: int, layers: int) -> float:
    """Return where a layer lies among a model's `layers`, from 0 to 1. One past them, a drafter's, is at 1."""
    return min((layer + 0.5) / layers, 1)


def longest_dense(budget: int) -> int:
    """Return the length of the longest prompt that is read whole, since drawing would skip too little to pay."""
    return budget * 3 // 2 + WINDOW + DENSE_TAIL
