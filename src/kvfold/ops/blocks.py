"""The arguments and constants of sparse prefill's operations, beside those of `ops.state`.

A prompt's queries go in tiles, and its keys in blocks. A few queries of each tile probe all keys, which gives every
block its share of the tile's attention. A block is then read with a chance in proportion to its share, and counts
1 / chance times, as a token does in a sparse step (`ops.sketch`). Each query head draws for itself.

Weight that one probe alone gives to a block shows that the tile's other queries have blocks of their own too, which no
probe saw. As in the Good-Turing estimate, it measures that unseen weight. So all blocks' chances rise by a multiple of
it, as far as the budget allows.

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
# A probe's weight on a block is lone as far as it passes LONE times the other probes' mean. It counts UNSEEN times.
LONE, UNSEEN = 8.0, 4.0
# A tile's queries overlap so many blocks at the most, wherever it begins.
DIAGONAL = TILE // BLOCK + 1


class Prefill(NamedTuple):
    """Asks for a write to be attended sparsely."""

    budget: int  # about the most older keys that a query reads
    seed: int  # with the query head and the tile's position, it fixes the draw
    tokens_after: int = 0  # of the prompt, which later writes bring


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


def longest_dense(budget: int) -> int:
    """Return the length of the longest prompt that is read whole, since drawing would skip too little to pay."""
    return budget * 3 // 2 + WINDOW + DENSE_TAIL
