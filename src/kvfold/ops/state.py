"""The arguments of the operations, which own nothing: the caller passes the memory and the addressing in.

    Storage     where one layer's tokens lie        pages of codes, residual tokens, quantization statistics
    Sequences   which of that memory is whose       lengths, page lists, indices; layers may share one
    Chunk       the new tokens of a call            a rectangle, or flat and ragged

These are named tuples so that Triton takes their parts as kernel arguments. Triton reserves the field names `value`,
`values` and `type`.
"""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

# How a vector is coded.
EXACT, UNIFORM, FP8, AFFINE = range(4)
# Rows of `Storage.quant_stats`. The first three are measured, the others are constants.
MEAN, GAIN, QUERY_POWER, SIGN, PARTNER, KEEPS_MEAN = range(6)

# A chunk of up to this many tokens is a decode step: one program can take all of a head's.
MAX_DECODE_TOKENS = 16
MAX_DIM = 512
NO_LIMIT = 2**31 - 1
# With fewer keys than this a spread is noise, and the statistics stay neutral.
MIN_CALIBRATION = 8
# A fast rotary channel's mean fits the n keys measured and none of those to come. Supposing this many more,
# the best single value for all of them is n / (n + HORIZON) of it.
HORIZON = 1024
# How far, in steps, each end of a grid of under 8 bits is tried inside the vector's extreme.
INSETS = (0.1, 0.6)
# No channel's power counts as less than this share of the typical channel's.
POWER_FLOOR = 1e-4
# The tokens of a write that show whether the statistics fit it.
MISFIT_SAMPLE = 256


class Coding(NamedTuple):
    """How the keys, or the values, of one head are coded."""

    kind: int
    bits: int  # of one code; 0 for EXACT
    dim: int
    block: int  # size of the Hadamard blocks; 1 leaves the vector as it is

    @property
    def words(self) -> int:
        """16-bit words in a packed vector."""
        return -(-self.dim * self.bits // 16)


class Spec(NamedTuple):
    """The coding and geometry of a `Storage`. Kernels compile once for each spec."""

    k: Coding
    v: Coding
    heads: int
    sinks: int  # the first tokens, which are also kept as residual ones
    recent: int  # the newest tokens, likewise
    calibrated: bool  # whether there are quantization statistics
    window: int = 0  # 0 for none
    pinned: int = 0  # the first tokens, which stay visible outside the window
    token_major: bool = False
    # Whether the caller gives the statistics, as it must if sequences share them. If not, `store` measures them.
    fixed_stats: bool = False
    # Whether a query sees only back to the last multiple of `window`, as in Llama 4. What is stored stays the same.
    chunked: bool = False


class Side(NamedTuple):
    """The tensors of the keys, or of the values.

    The first three are [pages, heads, page_size, width], or have a head axis of 1 if a page holds one head. With a
    block table they may have any strides, and `page_size` is a power of two from 16. Without one they are dense, with
    slots before heads if the spec is `token_major`.
    """

    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    residual: Tensor | None  # dense [any, heads, sinks + recent, dim]: the sinks, then a ring


class Storage(NamedTuple):
    spec: Spec
    k: Side
    v: Side
    quant_stats: Tensor | None  # dense fp32 [any, heads, 6, widest dim]


class LastingStorage(Storage):
    """A `Storage` that is passed again and again. A back end may cache in `note` what it derives from it."""

    note: Any = None

    def __getstate__(self) -> None:
        """Leave the note out of a copy."""


def in_chunks(storage: Storage) -> Storage:
    """Return the same memory with a `chunked` spec. A lasting storage gives the same one each time, with its note."""
    kept = getattr(storage, "__dict__", {})
    if "in_chunks" not in kept:
        kept["in_chunks"] = storage._replace(spec=storage.spec._replace(chunked=True))
    return kept["in_chunks"]  # type: ignore[no-any-return]


class Sequences(NamedTuple):
    """Each sequence's lengths and addresses: int32 tensors on the device, whose head axes may be broadcast."""

    lengths: Tensor  # [sequences, heads] tokens stored
    # [sequences, heads, pages]: slot j is in page table[..., j // page_size]. Without it, sequence i has page i.
    table: Tensor | None = None
    # [sequences, heads]. Tokens after the sinks and before this position have no residual copy, as after a crop.
    quantized_end: Tensor | None = None
    residual_index: Tensor | None = None  # [sequences]; without it, sequence i has entry i
    stats_index: Tensor | None = None  # likewise
    limits: Tensor | None = None  # [sequences, heads]: a write that would take a length past this is dropped
    advances: bool = False  # whether a write adds to `lengths`, which then must not be broadcast
    even_heads: bool = False  # a promise that a sequence's heads have the same lengths and ends, which saves work


class Ragged(NamedTuple):
    """Where each sequence's tokens lie in a flat batch."""

    starts: Tensor  # int32 [sequences]
    counts: Tensor  # likewise
    most: int  # no count is larger
    # The leading sequences with at most MAX_DECODE_TOKENS: how many, their tokens, and their largest count. Any
    # order gives the same results, but only these take the decode kernels when others bring more.
    steps: tuple[int, int, int] = (0, 0, 0)

    @classmethod
    def of(cls, counts: Sequence[int], device: torch.device | str) -> Self:
        """Describe sequences of `counts` tokens that lie end to end."""
        leading = list(takewhile(lambda count: count <= MAX_DECODE_TOKENS, counts))
        table = torch.tensor([list(accumulate(counts, initial=0))[:-1], counts], dtype=torch.int32, device=device)
        return cls(table[0], table[1], max(counts), (len(leading), sum(leading), max(leading, default=0)))


class Chunk(NamedTuple):
    """The tensors of one call, [sequences, heads, tokens, dim], with each sequence's real tokens first."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    counts: Tensor | None = None  # [sequences] real tokens; None when all are real
    ragged: Ragged | None = None  # with it, the tensors and the results are one row that holds every sequence

    @classmethod
    def flat(cls, q: Tensor | None, k: Tensor | None, v: Tensor | None, ragged: Ragged) -> Self:
        """Wrap [tokens, heads, dim] tensors as a chunk, with no copy."""
        q, k, v = (None if x is None else x.transpose(0, 1)[None] for x in (q, k, v))
        return cls(q, k, v, ragged.counts, ragged)

    @property
    def tokens(self) -> int:
        """The most tokens that any sequence brings."""
        if self.ragged is not None:
            return self.ragged.most
        return (self.q if self.k is None else self.k).shape[2]  # type: ignore[union-attr]


class FlatKeys(NamedTuple):
    """Where keys lie end to end: for each sequence, the newest of its history and then those of its chunk."""

    starts: Tensor  # int32 [sequences + 1]
    total: int  # the last of those
    most: int  # no sequence has more


class Bounds(NamedTuple):
    """What the host knows of the lengths before a call, without asking the device."""

    shortest: int = 0  # none is shorter
    longest: int = NO_LIMIT  # none is longer
    limit: int = NO_LIMIT  # a write that would take a length past this is dropped


class Softmax(NamedTuple):
    scale: float
    softcap: float | None = None
    sink_logits: Tensor | None = None  # [query heads]
    returns_lse: bool = True  # without it, SDPA may serve a call


class Partial(NamedTuple):
    """Attention over some of the keys: its normalized output, and the natural log of its total weight."""

    out: Tensor
    lse: Tensor


class Attended(NamedTuple):
    """Attention's results, laid out as the queries. Padding, and a query that sees no key, have zeros in `out`."""

    out: Tensor  # [sequences, query heads, tokens, value dim]
    lse: Tensor | None  # fp32 [sequences, query heads, tokens], sink logits included


class Turn(NamedTuple):
    """Lets a sample of keys stand for the `tokens` that follow, by turning it with RoPE to positions among those."""

    tokens: int
    frequencies: Tensor  # fp32 [pairs], at least one
    interleaved: bool


class QueryRing(NamedTuple):
    """The newest queries of each sequence. That of position p is in slot p mod the ring's size."""

    vectors: Tensor  # [sequences, query heads, ring, dim]
    ends: Tensor  # int32 [sequences, ring]: each query's position plus 1, or 0 for none
    evicted: Tensor  # int32 [sequences, heads]: what a position is ahead of its slot
