"""What every back end works on: a layer's tensors, and the constants that say how to read them.

These are named tuples so that Triton takes them as kernel arguments as they are. Triton reserves the
field names `value`, `values` and `type`.
"""

from typing import NamedTuple

from torch import Tensor

# How a vector is coded.
EXACT, UNIFORM, FP8, AFFINE = range(4)
# Columns of `State.counters`.
LENGTH, FLOOR, OLDEST = range(3)
# Rows of `State.frame`. The first three are measured, the others are constants.
MEAN, GAIN, QUERY_POWER, SIGN, PARTNER, KEEPS_MEAN = range(6)

# A chunk of up to this many tokens is a decode step: one program can take all of a head's.
FEW = 16
NO_LIMIT = 2**31 - 1
# With fewer keys than this a spread is noise, and the frame stays neutral.
MIN_CALIBRATION = 8
# A fast rotary channel's mean fits the n keys measured and none of those to come. Supposing this many more,
# the best single value for all of them is n / (n + HORIZON) of it.
HORIZON = 1024
# How far, in steps, each end of a grid of under 8 bits is tried inside the vector's extreme.
INSETS = (0.1, 0.6)
# No channel's power counts as less than this share of the typical channel's.
POWER_FLOOR = 1e-4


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
    """All that is fixed about a layer once its first tensors are seen. Kernels compile per spec."""

    k: Coding
    v: Coding
    heads: int
    sinks: int  # the first tokens, which are also kept exact
    recent: int  # the newest tokens, likewise
    calibrated: bool
    window: int  # 0 for none
    pinned: int  # the first tokens, which stay visible outside the window
    token_major: bool
    page: int = 0  # slots in a page, for a state with `Paging`


class Side(NamedTuple):
    """The keys, or the values. Each tensor is [batch, heads, slots, width]."""

    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    exact: Tensor | None  # sinks + recent slots


class Paging(NamedTuple):
    """The codes, scales and zeros are then a pool's: one row of `slots` slots, which all rows share."""

    table: Tensor  # int32 [batch, 1 + capacity / page]: the length that a row may reach, and then its pages
    capacity: int
    slots: int


class State(NamedTuple):
    k: Side
    v: Side
    # int32 [batch, heads, 3]. Each head has its own copy, so that one program both reads and advances it.
    # A step changes only LENGTH; the two marks record what a crop cannot bring back.
    counters: Tensor
    frame: Tensor | None  # fp32 [batch, heads, 6, widest dim]
    paging: Paging | None = None

    @property
    def capacity(self) -> int:
        return self.k.codes.shape[2] if self.paging is None else self.paging.capacity

    @property
    def lengths(self) -> Tensor:
        """[batch, 1], to broadcast against slots or tokens."""
        return self.counters[:, :1, LENGTH]


class Chunk(NamedTuple):
    """The tensors of one call, [batch, heads, tokens, dim], with each row's real tokens first."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    counts: Tensor | None  # [batch] real tokens; None when all are real


class Bounds(NamedTuple):
    """What the host knows of the rows' lengths before a call, without asking the device."""

    shortest: int  # no row is shorter
    longest: int  # no row is longer
    limit: int  # a write that would take a row past this is dropped


class Softmax(NamedTuple):
    scale: float
    softcap: float | None
    sink_logits: Tensor | None  # [query heads]


class Partial(NamedTuple):
    """Attention over some of the keys: its normalized output, and the log of its total weight."""

    out: Tensor
    lse: Tensor
