"""Attention over the drawn slots. Their records are gathered on the stack, then multiplied as a dense step's are."""

import numpy as np
from numba import types

from ..sketch import LEVEL_BITS, LEVEL_ZERO
from . import blocks
from .attend import TILE, TILE_FLOATS, TILE_LOGITS, Call, _load_queries, _quad, accumulate, make_logits
from .codecs import apply_stats, decode_one
from .estimates import capped
from .memory import Layer, Vectors, packed_from
from .runs import _BLOCK, BLOCK, BLOCK_FLOATS, _block, _per_byte, _prepare_queries, has_plain_codes
from .simd import INT, copy, floats, inner, ints, operation, prefetch, stack

# What a pick's level adds to its logit, in base 2.
BIASES = -np.log2((np.arange(2**LEVEL_BITS, dtype=np.int32) + LEVEL_ZERO << 20).view(np.float32))
LEVELS = 2**LEVEL_BITS - 1

_attend_codes = operation(types.void(INT, INT, INT, _BLOCK, _BLOCK, INT))(blocks.attend_codes)


@inner
def attend_picks(layer: Layer, call: Call, job: int, picks: int, count: int) -> None:
    """Writes the job's partial, as `attend_job` would."""
    head = job % call.heads
    _load_queries(layer, call, job, 1, 0)
    if has_plain_codes(layer.k.packed) and has_plain_codes(layer.v.packed) and not call.softcap:
        _as_codes(layer, call, job, picks, count)
    else:
        _decoded(layer, call, job, picks, count)
    for query in range(call.group):
        apply_stats(layer, head, _quad(call, job, query // 4) + 4 * (query % 4) * call.width, False, False)


@inner
def _as_codes(layer: Layer, call: Call, job: int, picks: int, count: int) -> None:
    head, row, quads, k, v = job % call.heads, 4 * call.width, (call.group + 3) // 4, layer.k.packed, layer.v.packed
    keys = Vectors(k.element, k.dim, k.size, stack(BLOCK_FLOATS), k.size, stack(BLOCK), 4, 0, 0)
    values = Vectors(v.element, v.dim, v.size, stack(BLOCK_FLOATS), v.size, stack(BLOCK), 4, 0, 0)
    key_room, value_room, biases = stack(BLOCK_FLOATS), stack(BLOCK_FLOATS), stack(BLOCK)
    for quad in range(quads):
        _prepare_queries(_quad(call, job, quad), row, k.dim, max(_per_byte(k), 1))
    for start in range(0, count, BLOCK):
        used = min(BLOCK, (count - start + 3) // 4 * 4)
        for i in range(used):  # the last pick also fills the block, with no weight
            pick, ahead = ints(picks)[min(start + i, count - 1)], ints(picks)[min(start + i + BLOCK // 2, count - 1)]
            floats(biases)[i] = BIASES[pick & LEVELS] if start + i < count else -np.inf
            for half, own in ((layer.k, keys), (layer.v, values)):
                x, later = (
                    packed_from(layer, half, head, pick >> LEVEL_BITS),
                    packed_from(layer, half, head, ahead >> LEVEL_BITS),
                )
                prefetch(later.scales)
                for at in range(0, x.size, 64):
                    prefetch(later.codes + at)
                copy(own.codes + i * x.size, x.codes, x.size)
                ints(own.scales)[i] = ints(x.scales)[0]
        key_block, value_block = (
            _block(keys, used, keys.codes, key_room, 0),
            _block(values, used, values.codes, value_room, 0),
        )
        for quad in range(quads):
            _attend_codes(_quad(call, job, quad), row, used, key_block, value_block, biases)


@inner
def _decoded(layer: Layer, call: Call, job: int, picks: int, count: int) -> None:
    head, row, keys, values, logits = (
        job % call.heads,
        4 * call.width,
        stack(TILE_FLOATS),
        stack(TILE_FLOATS),
        stack(TILE_LOGITS),
    )
    for i in range(TILE * call.width):  # the rows' padding is multiplied too
        floats(values)[i] = 0
    for start in range(0, count, TILE):
        used = min(TILE, (count - start + 3) // 4 * 4)
        for i in range(used):
            slot = ints(picks)[min(start + i, count - 1)] >> LEVEL_BITS
            decode_one(packed_from(layer, layer.k, head, slot), 0, keys + i * row)
            decode_one(packed_from(layer, layer.v, head, slot), 0, values + i * row)
        for index in range((call.group + 3) // 4):
            quad = _quad(call, job, index)
            make_logits(quad, row, logits, used, keys, layer.k.packed.dim)
            for i in range(4 * used):
                bias = BIASES[ints(picks)[start + i // 4] & LEVELS] if start + i // 4 < count else -np.inf
                floats(logits)[i] = capped(floats(logits)[i], call.softcap) + bias
            accumulate(quad, row, logits, used, values, layer.v.packed.dim)
