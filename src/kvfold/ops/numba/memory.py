"""A layer and a chunk as addresses and sizes, and where a token lies among them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..state import AFFINE, EXACT, FP8, Coding, Side, Spec, State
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
    slots = state.k.codes.shape[2]
    steps = (1, spec.heads) if spec.token_major else (slots, 1)
    table = 0 if state.paging is None else state.paging.table.data_ptr()
    return Layer(
        _half(state.k, spec.k), _half(state.v, spec.v), state.counters.data_ptr(), address(state.frame), spec.heads,
        spec.sinks, spec.recent, spec.window, spec.pinned, state.capacity, limit, *steps, table,
        spec.page.bit_length() - 1,
    )  # fmt: skip


def _half(side: Side, coding: Coding) -> Half:
    if coding.kind == EXACT:
        packed = _plain(side.codes)
    else:
        element = E4M3 if coding.kind == FP8 else INT8 if coding.kind == AFFINE else _UNSIGNED[coding.bits]
        size = 2 * coding.words
        packed = Vectors(
            element, coding.dim, size, size, address(side.codes), address(side.scales), address(side.zeros)
        )
    return Half(packed, packed if side.exact is None else _plain(side.exact), coding.block)


def _plain(x: Tensor, step: int = 0) -> Vectors:
    dim = x.shape[3]
    return Vectors(_FLOATS[x.dtype], dim, dim * x.itemsize, step or dim * x.itemsize, x.data_ptr(), 0, 0)


def describe_tokens(x: Tensor) -> Tokens:
    """Its last axis must be dense, and it must outlive the kernel."""
    return Tokens(_plain(x, x.itemsize), *x.stride()[:3])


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
