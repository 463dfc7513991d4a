"""Storage, sequences and a chunk as addresses and strides, and where a token lies among them.

In a kernel, `head` counts across the sequences: it is sequence * heads + KV head. An address of 0 stands for no tensor.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..addresses import capacity_of
from ..state import AFFINE, EXACT, FP8, Coding, Ragged, Sequences, Spec, Storage
from .simd import inner, ints

# How the numbers of a vector are stored.
FP32, FP16, BF16, E4M3, INT8, UINT8, UINT4, UINT2 = range(8)
_FLOATS = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16}
_UNSIGNED = {8: UINT8, 4: UINT4, 2: UINT2}


class Vectors(NamedTuple):
    """Vector i has `size` bytes, at `codes + i * step`; likewise its scale and its zero point."""

    element: int
    dim: int
    size: int
    codes: int
    step: int
    scales: int = 0
    scale_step: int = 0
    zeros: int = 0
    zero_step: int = 0


class Grid(NamedTuple):
    """An address, and the bytes from one page or sequence to the next and from one head to the next."""

    at: int
    outer: int
    head: int


class Half(NamedTuple):
    """The keys, or the values."""

    packed: Vectors  # of the first head of the first page
    codes: Grid
    scales: Grid
    zeros: Grid
    residual: Vectors
    block: int


class Layer(NamedTuple):
    k: Half
    v: Half
    lengths: Grid
    ends: Grid
    limits: Grid
    table: Grid
    quant_stats: int
    residual_index: int
    stats_index: int
    heads: int
    sinks: int
    recent: int
    window: int
    pinned: int
    chunked: int
    capacity: int
    page_bits: int
    limit: int
    advances: int
    measures: int  # whether a write settles the statistics


class Tokens(NamedTuple):
    """[sequences, heads, tokens, dim], whose vectors are counted in elements, so that any strides will do."""

    vectors: Vectors
    starts: int  # in a flat batch, each sequence's first token
    sequence_step: int
    head_step: int
    token_step: int


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def describe_layer(storage: Storage, sequences: Sequences, limit: int) -> Layer:
    spec, k, v, quant_stats = storage
    lengths, table, ends, residual_index, stats_index, limits, advances, _ = sequences
    tensors = (*k, *v, lengths, ends, limits, table, quant_stats, residual_index, stats_index)
    places = [x if x is None else (x.data_ptr(), x.stride(), x.dtype) for x in tensors]
    return _layer(spec, k.codes.shape[1:3], capacity_of(storage, sequences), limit, advances, *places)


@lru_cache(maxsize=1024)  # beside a short step, even building these tuples is slow
def _layer(spec: Spec, page: tuple[int, int], capacity: int, limit: int, advances: bool, *places: Any) -> Layer:
    heads, size = page
    lengths, ends, limits, table = map(_grid, places[8:12])
    quant_stats, residual_index, stats_index = (x[0] if x else 0 for x in places[12:])
    return Layer(
        _half(spec.k, heads, *places[:4]), _half(spec.v, heads, *places[4:8]), lengths, ends, limits, table,
        quant_stats, residual_index, stats_index, spec.heads, spec.sinks, spec.recent, spec.window, spec.pinned,
        int(spec.chunked), capacity, size.bit_length() - 1, limit, int(advances),
        int(bool(quant_stats) and not spec.fixed_stats),
    )  # fmt: skip


def _grid(place: Any, heads: int = 2) -> Grid:
    if place is None:
        return Grid(0, 0, 0)
    at, strides, dtype = place
    return Grid(at, strides[0] * dtype.itemsize, strides[1] * dtype.itemsize * (heads > 1))


def _half(coding: Coding, heads: int, codes: Any, scales: Any, zeros: Any, residual: Any) -> Half:
    def run(place: Any) -> tuple[int, int]:
        return (place[0], place[1][2] * place[2].itemsize) if place else (0, 0)

    def plain(place: Any) -> Vectors:
        return Vectors(_FLOATS[place[2]], coding.dim, coding.dim * place[2].itemsize, *run(place))

    if coding.kind == EXACT:
        packed = plain(codes)
    else:
        element = E4M3 if coding.kind == FP8 else INT8 if coding.kind == AFFINE else _UNSIGNED[coding.bits]
        packed = Vectors(element, coding.dim, 2 * coding.words, *run(codes), *run(scales), *run(zeros))
    grids = _grid(codes, heads), _grid(scales, heads), _grid(zeros, heads)
    return Half(packed, *grids, plain(residual) if residual else packed, coding.block)


def describe_tokens(x: Tensor, ragged: Ragged | None) -> Tokens:
    """Its last axis must be dense, and it must outlive the kernel."""
    return tokens_like(x.dtype, x.shape[3], x.data_ptr(), x.stride(), 0 if ragged is None else ragged.starts.data_ptr())


@lru_cache(maxsize=256)
def tokens_like(dtype: torch.dtype, dim: int, at: int, strides: tuple[int, ...], starts: int) -> Tokens:
    return Tokens(Vectors(_FLOATS[dtype], dim, dim * dtype.itemsize, at, dtype.itemsize), starts, *strides[:3])


@inner
def index_of(x: Tokens, sequence: int, head: int, token: int) -> int:
    start = ints(x.starts)[sequence] * x.token_step if x.starts else sequence * x.sequence_step
    return start + head * x.head_step + token * x.token_step


@inner
def entry(grid: Grid, layer: Layer, head: int) -> int:
    """The address of a head's length, quantized end, limit or page list."""
    return grid.at + head // layer.heads * grid.outer + head % layer.heads * grid.head


@inner
def indexed(index: int, layer: Layer, head: int) -> int:
    """The head's place among all of the residual tokens, or of the statistics."""
    return ints(index)[head // layer.heads] * layer.heads + head % layer.heads if index else head


@inner
def packed_from(layer: Layer, half: Half, head: int, slot: int) -> Vectors:
    """A head's vectors from this slot on, to the end of its page."""
    page, own, x = head // layer.heads, head % layer.heads, half.packed
    if layer.table.at:
        page = ints(entry(layer.table, layer, head))[slot >> layer.page_bits] + 0
        slot &= (1 << layer.page_bits) - 1
    return Vectors(
        x.element, x.dim, x.size,
        x.codes + page * half.codes.outer + own * half.codes.head + slot * x.step, x.step,
        x.scales + page * half.scales.outer + own * half.scales.head + slot * x.scale_step, x.scale_step,
        x.zeros + page * half.zeros.outer + own * half.zeros.head + slot * x.zero_step, x.zero_step,
    )  # fmt: skip


@inner
def slot_of(position: int, pinned: int, slots: int) -> int:
    return position if position < slots else pinned + (position - pinned) % max(slots - pinned, 1)


@inner
def position_in(slot: int, length: int, pinned: int, slots: int) -> int:
    """For a slot below both `length` and `slots`."""
    return slot if slot < pinned or length <= slots else length - 1 - (length - 1 - slot) % (slots - pinned)


@inner
def read_lengths(layer: Layer, head: int) -> tuple[int, int]:
    """The head's length, and the position up to which its tokens are read from their codes."""
    length = ints(entry(layer.lengths, layer, head))[0] + 0
    end = ints(entry(layer.ends, layer, head))[0] + 0 if layer.ends.at else 0
    return length, max(end, length - layer.recent, layer.sinks)
