"""A layer and a chunk as addresses and sizes, and where a token lies among them."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..state import AFFINE, EXACT, FP8, Coding, Spec, State
from .simd import inner, ints

# How the numbers of a vector are stored.
FP32, FP16, BF16, E4M3, INT8, UINT8, UINT4, UINT2 = range(8)
_FLOATS = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16}
_UNSIGNED = {8: UINT8, 4: UINT4, 2: UINT2}


class Vectors(NamedTuple):
    """Vector i has `size` bytes, at `codes + i * step`. An address of 0 stands for no tensor."""

    element: int
    dim: int
    size: int
    step: int
    codes: int
    scales: int
    zeros: int


class Half(NamedTuple):
    """The keys, or the values."""

    packed: Vectors
    exact: Vectors
    block: int


class Layer(NamedTuple):
    k: Half
    v: Half
    counters: int
    frame: int
    heads: int
    sinks: int
    recent: int
    window: int
    pinned: int
    capacity: int
    limit: int
    head_step: int  # in vectors
    slot_step: int
    table: int
    page_bits: int


class Tokens(NamedTuple):
    """[batch, heads, tokens, dim], whose vectors are counted in elements, so that any strides will do."""

    vectors: Vectors
    row_step: int
    head_step: int
    token_step: int


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def describe_layer(state: State, spec: Spec, limit: int) -> Layer:
    k, v, counters, frame, paging = state
    addresses = [0 if x is None else x.data_ptr() for x in (*k, *v, counters, frame, paging and paging.table)]
    dtype = (k.codes if k.exact is None else k.exact).dtype
    return _layer(spec, dtype, k.codes.shape[2], state.capacity, limit, *addresses)


@lru_cache(maxsize=1024)  # beside a short step, even building these tuples is slow
def _layer(spec: Spec, dtype: torch.dtype, slots: int, capacity: int, limit: int, *addresses: int) -> Layer:
    (counters, frame, table), steps = addresses[8:], (1, spec.heads) if spec.token_major else (slots, 1)
    return Layer(
        _half(spec.k, dtype, *addresses[:4]), _half(spec.v, dtype, *addresses[4:8]), counters, frame, spec.heads,
        spec.sinks, spec.recent, spec.window, spec.pinned, capacity, limit, *steps, table, spec.page.bit_length() - 1,
    )  # fmt: skip


def _half(coding: Coding, dtype: torch.dtype, codes: int, scales: int, zeros: int, exact: int) -> Half:
    def plain(at: int) -> Vectors:
        return Vectors(_FLOATS[dtype], coding.dim, coding.dim * dtype.itemsize, coding.dim * dtype.itemsize, at, 0, 0)

    if coding.kind == EXACT:
        return Half(plain(codes), plain(codes), coding.block)
    element = E4M3 if coding.kind == FP8 else INT8 if coding.kind == AFFINE else _UNSIGNED[coding.bits]
    packed = Vectors(element, coding.dim, 2 * coding.words, 2 * coding.words, codes, scales, zeros)
    return Half(packed, plain(exact) if exact else packed, coding.block)


def describe_tokens(x: Tensor) -> Tokens:
    """Its last axis must be dense, and it must outlive the kernel."""
    return _tokens(x.dtype, x.shape[3], x.data_ptr(), x.stride())


@lru_cache(maxsize=256)
def _tokens(dtype: torch.dtype, dim: int, at: int, strides: tuple[int, ...]) -> Tokens:
    return Tokens(Vectors(_FLOATS[dtype], dim, dim * dtype.itemsize, dtype.itemsize, at, 0, 0), *strides[:3])


@inner
def index_of(x: Tokens, row: int, head: int, token: int) -> int:
    return row * x.row_step + head * x.head_step + token * x.token_step


@inner
def table_row(layer: Layer, row: int) -> int:
    return layer.table + 4 * row * (1 + (layer.capacity >> layer.page_bits))


@inner
def record_of(layer: Layer, row: int, head: int, slot: int) -> int:
    if layer.table:
        page = ints(table_row(layer, row))[1 + (slot >> layer.page_bits)]
        slot, row = (page << layer.page_bits) + (slot & ((1 << layer.page_bits) - 1)), 0
    return row * layer.heads * layer.capacity + head * layer.head_step + slot * layer.slot_step


@inner
def slot_of(position: int, pinned: int, slots: int) -> int:
    return position if position < slots else pinned + (position - pinned) % max(slots - pinned, 1)


@inner
def position_in(slot: int, length: int, pinned: int, slots: int) -> int:
    """For a slot below both `length` and `slots`."""
    return slot if slot < pinned or length <= slots else length - 1 - (length - 1 - slot) % (slots - pinned)


@inner
def read_counters(layer: Layer, head: int) -> tuple[int, int]:
    """The row's length, and the position up to which its tokens are read from their codes."""
    counters = ints(layer.counters + 12 * head)
    return counters[0] + 0, max(counters[1] + 0, counters[0] - layer.recent, layer.sinks)
