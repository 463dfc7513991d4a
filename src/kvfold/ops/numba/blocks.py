"""A block of tokens for a quad of queries: the inner loops, put together as the target allows."""

from . import products, softmax, vnni
from .emitter import F32, I8, Emitter, Value
from .products import Block

# The most tokens in a block, over which the softmax's fixed costs are spread. It is the default size of a page.
BLOCK = 64


def prepare_queries(e: Emitter, quad: Value, row: Value, dim: Value, per_byte: Value) -> None:
    """Once, before `attend_codes`."""
    if e.has_vnni:
        for count in e.cases(per_byte, (1, 2)):
            vnni.split_queries(e, quad, row, dim, count)


def attend_codes(
    e: Emitter, quad: Value, row: Value, used: Value, keys: Block, values: Block, biases: Value | None = None
) -> None:
    """A multiple of four tokens, up to BLOCK, that every query sees. Without VNNI, they come from `widen`."""
    logits = e.stack(16 * BLOCK)
    state = e, quad, row, logits, used
    if e.has_vnni:
        for count in e.cases(keys.per_byte, (1, 2)):
            vnni.multiply_keys(*state, keys, count)
    else:
        products.multiply_keys(*state, keys, I8)
    softmax.scale_logits(*state, keys.scales, keys.bits)
    if biases is not None:
        softmax.bias_logits(e, logits, used, biases)
    softmax.weigh(*state)
    softmax.scale_weights(*state, values.scales, values.bits)
    if e.has_vnni:
        for count in e.cases(values.per_byte, (1, 2)):
            vnni.add_values(*state, values, count)
    else:
        products.add_values(*state, values, I8)


def make_logits(e: Emitter, quad: Value, row: Value, logits: Value, used: Value, tile: Value, dim: Value) -> None:
    """For a multiple of four decoded keys, which lie a `row` apart."""
    products.multiply_keys(e, quad, row, logits, used, _decoded(tile, row, dim), F32)
    softmax.shift_logits(e, quad, row, logits, used)


def accumulate(e: Emitter, quad: Value, row: Value, logits: Value, used: Value, tile: Value, dim: Value) -> None:
    """Likewise for their values, once the caller has masked the logits."""
    softmax.weigh(e, quad, row, logits, used)
    products.add_values(e, quad, row, logits, used, _decoded(tile, row, dim), F32)


def widen(e: Emitter, out: Value, used: Value, codes: Block) -> None:
    for bits in e.cases(codes.bits, (8, 4, 2)):
        products.widen(e, out, used, codes, bits)


def _decoded(tile: Value, row: Value, dim: Value) -> Block:
    return Block(tile, row, dim, None, None, None, None, None)
