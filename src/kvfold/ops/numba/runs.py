"""Attention over a run of codes that every query sees, which is most of a long sequence. Nothing is decoded."""

from numba import types

from . import blocks
from .codecs import WIDEST
from .memory import UINT4, UINT8, Layer, Vectors, packed_from
from .products import Block
from .simd import INT, LANES, inner, ints, operation, prefetch, stack
from .softmax import FIELDS, ROWS
from .target import TARGET

BLOCK, HAS_VNNI = blocks.BLOCK, TARGET.has_vnni
BLOCK_FLOATS = BLOCK * WIDEST // 4
# Values are summed two vectors at a time, so rows are padded to this many floats.
PADDED = 2 * LANES

_BLOCK = types.NamedUniTuple(INT, len(Block._fields), Block)
_prepare_queries = operation(types.void(INT, INT, INT, INT))(blocks.prepare_queries)
_widen = operation(types.void(INT, INT, _BLOCK))(blocks.widen)
_attend_codes = operation(types.void(INT, INT, INT, _BLOCK, _BLOCK))(blocks.attend_codes)


@inner
def has_plain_codes(x: Vectors) -> bool:
    return x.element >= UINT8 and x.dim % 16 == 0


@inner
def attend_run(layer: Layer, head: int, first_quad: int, count: int, row: int, start: int, stop: int) -> None:
    """For `count` quads, and the slots from `start` to `stop`, which are multiples of 16."""
    quads = range(first_quad, first_quad + count * (ROWS * row + FIELDS), ROWS * row + FIELDS)
    key_room, value_room, key_scales, value_scales = (
        stack(BLOCK_FLOATS),
        stack(BLOCK_FLOATS),
        stack(BLOCK),
        stack(BLOCK),
    )
    size = min(BLOCK, 1 << layer.page_bits) if layer.table.at else BLOCK
    k, v = packed_from(layer, layer.k, head, start), packed_from(layer, layer.v, head, start)
    for quad in quads:
        _prepare_queries(quad, row, k.dim, max(_per_byte(k), 1))
    while start < stop:
        end = min((start & -size) + size, stop)
        slot = min(end, stop - 1)  # past the run, there may be no page
        next_k, next_v = packed_from(layer, layer.k, head, slot), packed_from(layer, layer.v, head, slot)
        for at in range(0, 4 * size, 64):
            prefetch(next_k.scales + at)
            prefetch(next_v.scales + at)
        keys = _block(k, end - start, next_k.codes, key_room, key_scales)
        values = _block(v, end - start, next_v.codes, value_room, value_scales)
        for quad in quads:
            _attend_codes(quad, row, end - start, keys, values)
        start, k, v = end, next_k, next_v


@inner
def _per_byte(x: Vectors) -> int:
    """How many codes the products take from a stored byte; 0 if they need a widened copy."""
    is_direct = HAS_VNNI and x.element <= UINT4 and x.dim % PADDED == 0  # or the last load would pass the end
    return 1 << (x.element - UINT8) if is_direct else 0


@inner
def _block(x: Vectors, used: int, ahead: int, room: int, scales: int) -> Block:
    """Codes and dense scales for the products, copied to the stack if they are not stored so."""
    bits, per_byte = 8 >> (x.element - UINT8), _per_byte(x)
    for i in range(0 if x.scale_step == 4 else used):
        ints(scales)[i] = ints(x.scales + i * x.scale_step)[0]
    block = Block(x.codes, x.step, x.dim, bits, per_byte, x.scales if x.scale_step == 4 else scales, ahead, x.step)
    if per_byte:
        return block
    _widen(room, used, block)
    return Block(room, x.dim, x.dim, bits, 1, block.scales, ahead, x.step)
