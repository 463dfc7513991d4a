"""The inner loops of attention, for four queries and an even number of tokens.

A vector of logits is two tokens of four queries. Tokens are fp32 rows of a tile, or codes read in place, whose scales
and offsets are then applied to the logits and the weights.
"""

from typing import Any

from .memory import UINT4, UINT8, Vectors
from .simd import (
    add,
    exp2,
    floats,
    fma,
    from_bits,
    halves,
    inner,
    ints,
    load,
    load_uint4,
    load_uint8,
    maximum,
    multiply,
    save,
    splat,
    stack,
    subtract,
    sums,
    swap_halves,
)  # fmt: skip

# A quad of queries has four rows of sums, four of queries, and then these vectors. Offsets are in bytes.
ROW_MAX, ROW_SUM, SHIFT, QUERY_SUM, DECAY, MARKS = range(0, 192, 32)


def _loops(read: Any, size: int) -> tuple[Any, Any]:
    """For tokens whose eight channels `read` takes from `size` bytes."""

    @inner
    def multiply_keys(keys: int, step: int, used: int, dim: int, q: int, row: int, logits: int) -> None:
        for i in range(0, used, 2):
            a = b = c = d = e = f = g = h = splat(0.0)
            for n in range((dim + 7) // 8):
                even, odd, at = read(keys + i * step + n * size), read(keys + i * step + step + n * size), q + 32 * n
                w, x, y, z = load(at), load(at + row), load(at + 2 * row), load(at + 3 * row)
                a, b, c, d = fma(w, even, a), fma(x, even, b), fma(y, even, c), fma(z, even, d)
                e, f, g, h = fma(w, odd, e), fma(x, odd, f), fma(y, odd, g), fma(z, odd, h)
            save(logits + 16 * i, sums((a, b, c, d, e, f, g, h)))

    @inner
    def add_values(values: int, step: int, used: int, dim: int, out: int, row: int, weights: int, bias: int) -> None:
        decay, start = floats(out + 8 * row + DECAY), floats(bias)
        for n in range((dim + 15) // 16):
            a, c, e, g = splat(start[0]), splat(start[1]), splat(start[2]), splat(start[3])
            b, d, f, h = a, c, e, g
            for i in range(used):
                at, p = values + i * step + 2 * n * size, floats(weights + 16 * i)
                low, high, w, x, y, z = read(at), read(at + size), splat(p[0]), splat(p[1]), splat(p[2]), splat(p[3])
                a, b, c, d = fma(w, low, a), fma(w, high, b), fma(x, low, c), fma(x, high, d)
                e, f, g, h = fma(y, low, e), fma(y, high, f), fma(z, low, g), fma(z, high, h)
            added = (a, b, c, d, e, f, g, h)
            for j in range(8):
                target = out + j // 2 * row + 64 * n + j % 2 * 32
                save(target, fma(load(target), splat(decay[j // 2]), added[j]))

    return multiply_keys, add_values


_keys_32, _values_32 = _loops(load, 32)
_keys_8, _values_8 = _loops(load_uint8, 8)
_keys_4, _values_4 = _loops(load_uint4, 4)


@inner
def can_read_in_place(x: Vectors) -> bool:
    return x.element in (UINT8, UINT4) and x.dim % 16 == 0


@inner
def _grids(x: Vectors, first: int) -> Any:
    """The scales, and the offsets, of two tokens."""
    even, odd = ints(x.scales + first * x.scale_step)[0], ints(x.scales + (first + 1) * x.scale_step)[0]
    return halves(from_bits(even << 16), from_bits(odd << 16)), halves(
        from_bits(even & -0x10000), from_bits(odd & -0x10000)
    )


@inner
def make_logits(keys: Vectors, tile: int, used: int, quad: int, row: int, logits: int) -> None:
    """From the `tile`, or if that is 0, from the first codes of `keys`."""
    q, shift, source = quad + 4 * row, load(quad + 8 * row + SHIFT), keys.codes
    if tile:
        _keys_32(tile, row, used, keys.dim, q, row, logits)
    elif keys.element == UINT8:
        _keys_8(source, keys.step, used, keys.dim, q, row, logits)
    else:
        _keys_4(source, keys.step, used, keys.dim, q, row, logits)
    for i in range(0, used, 2):
        if tile:
            save(logits + 16 * i, add(load(logits + 16 * i), shift))
        else:
            scale, offset = _grids(keys, i)
            save(
                logits + 16 * i, fma(load(logits + 16 * i), scale, fma(offset, load(quad + 8 * row + QUERY_SUM), shift))
            )


@inner
def accumulate(values: Vectors, tile: int, used: int, quad: int, row: int, logits: int) -> None:
    """One step of the online softmax. Each half of a vector has the weight of every other token."""
    marks, bias, source = quad + 8 * row, stack(8), values.codes
    row_max = load(marks + ROW_MAX)
    for at in range(0, 16 * used, 32):
        row_max = maximum(load(logits + at), row_max)
    row_max = maximum(row_max, swap_halves(row_max))
    decay, offsets = exp2(subtract(load(marks + ROW_MAX), row_max)), splat(0.0)
    row_sum = multiply(load(marks + ROW_SUM), decay)
    for i in range(0, used, 2):
        weights = exp2(subtract(load(logits + 16 * i), row_max))
        row_sum = add(row_sum, weights)
        if not tile:
            scale, offset = _grids(values, i)
            weights, offsets = multiply(weights, scale), fma(weights, offset, offsets)
        save(logits + 16 * i, weights)
    save(marks + ROW_MAX, row_max)
    save(marks + ROW_SUM, row_sum)
    save(marks + DECAY, decay)
    save(bias, add(offsets, swap_halves(offsets)))
    if tile:
        _values_32(tile, row, used, values.dim, quad, row, logits, bias)
    elif values.element == UINT8:
        _values_8(source, values.step, used, values.dim, quad, row, logits, bias)
    else:
        _values_4(source, values.step, used, values.dim, quad, row, logits, bias)
