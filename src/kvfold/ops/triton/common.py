"""Addressing and small helpers that the kernels share."""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from .. import state as names

# A value inside a kernel: a scalar, a block, a pointer, or a tuple of them.
T: TypeAlias = tl.tensor

EXACT, UNIFORM, FP8, AFFINE = map(tl.constexpr, (names.EXACT, names.UNIFORM, names.FP8, names.AFFINE))
LOG2E = tl.constexpr(1.4426950408889634)
# Stands for the maximum of no logits. It is finite, so that differences of it are not NaN.
LOWEST = tl.constexpr(-1e38)
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


class Strided(NamedTuple):
    """A [batch, heads, tokens, dim] tensor whose last axis is dense."""

    data: Tensor
    batch: int
    head: int
    token: int


def strided(x: Tensor | None) -> Strided | None:
    if x is None:
        return None
    if x.stride(3) != 1:
        x = x.contiguous()
    return Strided(x, *x.stride()[:3])


@triton.constexpr_function
def padded(dim: int, least: int = 16) -> int:
    """The block width for `dim` channels. A matrix product needs 16."""
    return max(1 << (dim - 1).bit_length(), least)


@triton.jit
def wait_for_previous(OVERLAPS: tl.constexpr) -> None:
    """A launch that overlaps may begin before the one before it has ended. After this, that one's writes show."""
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()


@triton.jit
def let_next_start(OVERLAPS: tl.constexpr) -> None:
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def load_vectors(x: T, row: T, heads: T, tokens: T, mask: T, DIM: tl.constexpr, WIDTH: tl.constexpr) -> T:
    """[len(tokens), WIDTH] from a `Strided`; `heads` is one head, or one for each token."""
    channels = tl.arange(0, WIDTH)[None, :]
    starts = row.to(tl.int64) * x.batch + heads.to(tl.int64) * x.head + tokens.to(tl.int64) * x.token
    return tl.load(x.data + starts[:, None] + channels, mask[:, None] & (channels < DIM), 0.0)


@triton.jit
def exact_pointers(side: T, head: T, slots: T, SPEC: tl.constexpr, DIM: tl.constexpr) -> T:
    """Pointers to slots of the exact buffer, and the mask of the channels that exist."""
    channels = tl.arange(0, padded(DIM))[None, :]
    starts = (head.to(tl.int64) * (SPEC.sinks + SPEC.recent) + slots) * DIM
    return side.exact + starts[:, None] + channels, channels < DIM


@triton.jit
def record_of(state: T, head: T, slots: T, capacity: T, SPEC: tl.constexpr) -> T:
    """The index of a slot among all of the layer's, or the pool's, vectors. `head` counts across the batch."""
    if state.paging is None:
        return _record(head, slots, capacity, SPEC)
    else:
        return record_in_page(state, head, page_of(state, head, slots, capacity, SPEC), slots, SPEC)


@triton.jit
def table_row(state: T, head: T, capacity: T, SPEC: tl.constexpr) -> T:
    return state.paging.table + (head // SPEC.heads).to(tl.int64) * (1 + capacity // SPEC.page)


@triton.jit
def page_of(state: T, head: T, slots: T, capacity: T, SPEC: tl.constexpr) -> T:
    return tl.load(
        table_row(state, head, capacity, SPEC) + 1 + slots // SPEC.page, (slots >= 0) & (slots < capacity), 0
    )


@triton.jit
def record_in_page(state: T, head: T, page: T, slots: T, SPEC: tl.constexpr) -> T:
    return _record(head % SPEC.heads, page * SPEC.page + slots % SPEC.page, state.paging.slots, SPEC)


@triton.jit
def _record(head: T, slots: T, capacity: T, SPEC: tl.constexpr) -> T:
    head = head.to(tl.int64)
    if SPEC.token_major:
        return (head // SPEC.heads * capacity + slots) * SPEC.heads + head % SPEC.heads
    else:
        return head * capacity + slots


@triton.jit
def slot_of(positions: T, PINNED: tl.constexpr, slots: T) -> T:
    return tl.where(positions < PINNED, positions, PINNED + (positions - PINNED) % tl.maximum(slots - PINNED, 1))


@triton.jit
def position_in(slot: T, length: T, PINNED: tl.constexpr, slots: T) -> T:
    """As in `ops.addresses`, with one division for the row in place of one for each slot."""
    ring = tl.maximum(slots - PINNED, 1)
    lapped = slot + tl.maximum(length - PINNED, 0) // ring * ring
    position = tl.where(slot < PINNED, slot, tl.where(lapped < length, lapped, lapped - ring))
    return tl.where((slot < length) & (slot < slots), position, -1)


@triton.jit
def read_counters(state: T, head: T, SPEC: tl.constexpr) -> T:
    """The row's length, and the position up to which its tokens are read from their codes."""
    length = tl.load(state.counters + head * 3)
    floor = tl.load(state.counters + head * 3 + 1)
    return length, tl.maximum(tl.maximum(floor, length - SPEC.recent), SPEC.sinks)


@triton.jit
def count_of(counts: T, row: T, tokens: T) -> T:
    if counts is None:
        return tokens
    else:
        return tl.load(counts + row).to(tl.int32)


@triton.jit
def visible(queries: T, keys: T, SPEC: tl.constexpr) -> T:
    """From positions that broadcast against each other."""
    seen = (keys >= 0) & (keys <= queries)
    if SPEC.window > 0:
        seen = seen & ((queries - keys < SPEC.window) | (keys < SPEC.pinned))
    return seen


@triton.jit
def capped(logits: T, softcap: T) -> T:
    """softcap * tanh(logits / softcap). Near zero the exponential form cancels, so a series stands in."""
    if softcap is not None:
        x = logits / softcap
        square = x * x
        series = x * (1.0 + square * (-1.0 / 3 + square * (2.0 / 15 + square * (-17.0 / 315))))
        decay = tl.exp(-2.0 * tl.abs(x))
        far = (1.0 - decay) / (1.0 + decay)
        logits = softcap * tl.where(square < 0.04, series, tl.where(x < 0, -far, far))
    return logits


@triton.jit
def product(a: T, b: T, total: T) -> T:
    """total + a @ b, at full precision for fp32."""
    if INTERPRETED and a.dtype == tl.bfloat16:  # the interpreter cannot multiply bf16
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="ieee")
    else:
        return tl.dot(a, b, total)
