"""`Storage` and `Sequences` as a kernel takes them, and where it finds a head's lengths, slots and residual tokens.

In a kernel, `head` counts across the sequences: it is sequence * heads + KV head.
"""

from functools import lru_cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..state import EXACT, Coding, Sequences, Side, Spec, Storage
from .common import T, padded

# Where `Constants.strides` has a field's three, by page, head and slot. The unit is what the kernels load: a 16-bit
# word of codes or an exact number, a scale with its offset, a zero point.
KEYS, VALUES = tl.constexpr(0), tl.constexpr(9)
CODES, SCALES, ZEROS = map(tl.constexpr, (0, 3, 6))
# Likewise for two, by sequence and head.
LENGTHS, ENDS, LIMITS = map(tl.constexpr, (18, 20, 22))


class Table(NamedTuple):
    """Strides are in bytes: a stride of 1 would become a constant, which Triton loses in a nested tuple."""

    data: Tensor
    sequence: int
    head: int


class State(NamedTuple):
    table: Table | None
    k: Side
    v: Side
    quant_stats: Tensor | None
    lengths: Tensor
    quantized_end: Tensor | None
    limits: Tensor | None
    residual_index: Tensor | None
    stats_index: Tensor | None


class Constants(NamedTuple):
    """A `Spec`, and what else of the addressing a kernel is compiled for. Triton cannot pass on a part of it."""

    k: Coding
    v: Coding
    heads: int
    sinks: int
    recent: int
    calibrated: bool
    window: int
    pinned: int
    token_major: bool
    chunked: bool
    measures: bool  # whether a write takes the statistics
    page: int  # slots in one; 0 without a table
    advances: bool
    strides: tuple[int, ...]


def describe(storage: Storage, sequences: Sequences) -> tuple[State, Constants, int]:
    """The last is the capacity of a head."""
    spec, k, v, quant_stats = storage
    lengths, table, ends, residual_index, stats_index, limits, advances, _ = sequences
    counting = lengths.stride(), None if ends is None else ends.stride(), None if limits is None else limits.stride()
    size = k.codes.shape[2]
    if table is None:
        pages, constants, capacity = None, _constants(spec, 0, advances, counting, None), size
    else:
        fields = tuple(x if x is None else (x.shape[1], x.stride(), x.element_size()) for x in k[:3] + v[:3])
        pages, capacity = Table(table, 4 * table.stride(0), 4 * table.stride(1)), size * table.shape[2]
        constants = _constants(spec, size, advances, counting, fields)
    return State(pages, k, v, quant_stats, lengths, ends, limits, residual_index, stats_index), constants, capacity


@lru_cache(maxsize=256)
def _constants(spec: Spec, page: int, advances: bool, counting: tuple, fields: tuple | None) -> Constants:
    strides: list[int] = []
    for index in range(6):
        coding, field = spec.v if index >= 3 else spec.k, index % 3
        if fields is None:  # `place_of` has the capacity in its slot, which leaves constants here
            width = 1 if field else coding.words or coding.dim
            strides += (0, width, spec.heads * width) if spec.token_major else (0, 0, width)
        elif fields[index] is None:
            strides += (0, 0, 0)
        else:
            heads, steps, size = fields[index]
            unit = (size if coding.kind == EXACT else 2, 4, 1)[field]
            strides += (steps[0] * size // unit, steps[1] * size // unit * (heads > 1), steps[2] * size // unit)
    strides += (step for pair in counting for step in pair or (0, 0))
    measures = spec.calibrated and not spec.fixed_stats
    return Constants(*spec[:9], spec.chunked, measures, page, advances, tuple(strides))  # type: ignore[call-arg,arg-type]


@triton.jit
def counter(x: T, head: T, WHICH: tl.constexpr, SPEC: tl.constexpr) -> T:
    """The pointer to a head's entry of the lengths, the quantized ends or the limits."""
    if SPEC.strides[WHICH] == SPEC.heads * SPEC.strides[WHICH + 1]:
        return x + head * SPEC.strides[WHICH + 1]
    else:
        return x + (head // SPEC.heads * SPEC.strides[WHICH] + head % SPEC.heads * SPEC.strides[WHICH + 1])


@triton.jit
def read_lengths(state: T, head: T, SPEC: tl.constexpr) -> T:
    """The head's length, and the position up to which its tokens are read from their codes."""
    length = tl.load(counter(state.lengths, head, LENGTHS, SPEC))
    end = length - SPEC.recent
    if state.quantized_end is not None:
        end = tl.maximum(tl.load(counter(state.quantized_end, head, ENDS, SPEC)), end)
    return length, tl.maximum(end, SPEC.sinks)


@triton.jit
def entry_of(index: T, head: T, SPEC: tl.constexpr) -> T:
    """The head's place among all of the residual tokens, or of the statistics."""
    if index is None:
        return head.to(tl.int64)
    else:
        return tl.load(index + head // SPEC.heads).to(tl.int64) * SPEC.heads + head % SPEC.heads


@triton.jit
def residual_pointers(state: T, side: T, head: T, slots: T, SPEC: tl.constexpr, DIM: tl.constexpr) -> T:
    """Pointers to residual slots, and the mask of the channels that exist."""
    channels = tl.arange(0, padded(DIM))[None, :]
    starts = (entry_of(state.residual_index, head, SPEC) * (SPEC.sinks + SPEC.recent) + slots) * DIM
    return side.residual + starts[:, None] + channels, channels < DIM


@triton.jit
def place_of(state: T, head: T, slots: T, capacity: T, SPEC: tl.constexpr) -> T:
    """What the strides by page, head and slot multiply."""
    if SPEC.page > 0:
        return place_in_page(head, page_of(state, head, slots, capacity, SPEC), slots, SPEC)
    elif SPEC.token_major:
        return 0, (head % SPEC.heads).to(tl.int64), (head // SPEC.heads).to(tl.int64) * capacity + slots
    else:
        return 0, 0, head.to(tl.int64) * capacity + slots


@triton.jit
def page_of(state: T, head: T, slots: T, capacity: T, SPEC: tl.constexpr) -> T:
    table = state.table
    pages = (
        table.data + (head // SPEC.heads).to(tl.int64) * (table.sequence >> 2) + head % SPEC.heads * (table.head >> 2)
    )
    return tl.load(pages + slots // SPEC.page, (slots >= 0) & (slots < capacity), 0)


@triton.jit
def place_in_page(head: T, page: T, slots: T, SPEC: tl.constexpr) -> T:
    return page.to(tl.int64), (head % SPEC.heads).to(tl.int64), tl.cast(slots % SPEC.page, tl.int64)


@triton.jit
def offset_of(place: T, FIELD: tl.constexpr, SPEC: tl.constexpr) -> T:
    """FIELD is such as `KEYS + SCALES`."""
    offset = place[2] * SPEC.strides[FIELD + 2]
    if SPEC.strides[FIELD] != 0:
        offset += place[0] * SPEC.strides[FIELD]
    if SPEC.strides[FIELD + 1] != 0:
        offset += place[1] * SPEC.strides[FIELD + 1]
    return offset


@triton.jit
def slot_of(positions: T, PINNED: tl.constexpr, slots: T) -> T:
    return tl.where(positions < PINNED, positions, PINNED + (positions - PINNED) % tl.maximum(slots - PINNED, 1))


@triton.jit
def position_in(slot: T, length: T, PINNED: tl.constexpr, slots: T) -> T:
    """As in `ops.addresses`, with one division for the head in place of one for each slot."""
    ring = tl.maximum(slots - PINNED, 1)
    lapped = slot + tl.maximum(length - PINNED, 0) // ring * ring
    position = tl.where(slot < PINNED, slot, tl.where(lapped < length, lapped, lapped - ring))
    return tl.where((slot < length) & (slot < slots), position, -1)
