"""Pointers, and vectors of eight floats, for Numba. LLVM maps them to AVX2, NEON or whatever the CPU has.

Kernels take addresses, not arrays: one compiled version then serves every format and dtype.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 8
# No Python wrapper and no exceptions, which would only lengthen the first compilation.
inner = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy", _nrt=False)

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)


class _Vector(types.Type):
    pass


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


V, ADDRESS = _Vector("vector"), types.int64


def _operation(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function of an IR builder and IR values into one that kernels can call."""

    def define(emit: Callable[..., Any]) -> Any:
        typed = signature, lambda context, builder, signature, values: emit(builder, *values)
        # Numba reads the number of arguments from the function.
        forms: list[Any] = [lambda _, a: typed, lambda _, a, b: typed, lambda _, a, b, c: typed]
        return intrinsic(forms[len(signature.args) - 1])

    return define


def _pointer(kind: Any, element: Any) -> Any:
    return _operation(types.CPointer(kind)(ADDRESS))(lambda b, address: b.inttoptr(address, element.as_pointer()))


floats, ints = _pointer(types.float32, _FLOAT), _pointer(types.int32, _INT)
bytes_, longs = _pointer(types.uint8, ir.IntType(8)), _pointer(types.int64, ir.IntType(64))
to_bits = _operation(types.int32(types.float32))(lambda b, x: b.bitcast(x, _INT))
from_bits = _operation(types.float32(types.int32))(lambda b, x: b.bitcast(x, _FLOAT))


@intrinsic(prefer_literal=True)
def stack(context: Any, count: Any) -> Any:
    """The address of a constant number of floats, in the calling function's frame."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.ArrayType(_FLOAT, count.literal_value))
        room.align = 32
        return builder.ptrtoint(room, ir.IntType(64))

    return ADDRESS(count), emit


@_operation(types.void(ADDRESS, ADDRESS, types.int64))
def copy(b: Any, target: Any, source: Any, size: Any) -> Any:
    cgutils.raw_memcpy(b, b.inttoptr(target, cgutils.voidptr_t), b.inttoptr(source, cgutils.voidptr_t), size, 1)


@_operation(types.void(ADDRESS))
def prefetch(b: Any, address: Any) -> None:
    """Only a hint, so any address will do."""
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
    hint = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
    b.call(hint, [b.inttoptr(address, cgutils.voidptr_t), _INT(0), _INT(2), _INT(1)])


def _read(b: Any, address: Any, kind: Any) -> Any:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1, typ=kind)


def _all(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * LANES)


def _pick(b: Any, x: Any, y: Any, lanes: Sequence[int]) -> Any:
    return b.shuffle_vector(x, y, ir.Constant(_INTS, list(lanes)))


def _spread(b: Any, x: Any) -> Any:
    empty = ir.Constant(ir.VectorType(x.type, LANES), None)
    return _pick(b, b.insert_element(empty, x, _INT(0)), empty, [0] * LANES)


def _fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
    return b.call(cgutils.get_or_insert_function(b.module, kind, "llvm.fmuladd.v8f32"), [x, y, z])


load = _operation(V(ADDRESS))(lambda b, address: _read(b, address, _FLOATS))
splat = _operation(V(types.float32))(_spread)
add = _operation(V(V, V))(lambda b, x, y: b.fadd(x, y))
subtract = _operation(V(V, V))(lambda b, x, y: b.fsub(x, y))
multiply = _operation(V(V, V))(lambda b, x, y: b.fmul(x, y))
fma = _operation(V(V, V, V))(_fma)
maximum = _operation(V(V, V))(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
halves = _operation(V(types.float32, types.float32))(
    lambda b, x, y: _pick(b, _spread(b, x), _spread(b, y), (0, 1, 2, 3, 12, 13, 14, 15))
)
swap_halves = _operation(V(V))(lambda b, x: _pick(b, x, x, (4, 5, 6, 7, 0, 1, 2, 3)))


@_operation(types.void(ADDRESS, V))
def save(b: Any, address: Any, x: Any) -> None:
    b.store(x, b.inttoptr(address, _FLOATS.as_pointer()), align=1)


@_operation(V(types.UniTuple(V, LANES)))
def sums(b: Any, vectors: Any) -> Any:
    """Lane i is the sum of vector i."""
    level = cgutils.unpack_tuple(b, vectors, LANES)
    for lanes, step in [((0, 2, 8, 10, 4, 6, 12, 14), 1)] * 2 + [((0, 1, 2, 3, 8, 9, 10, 11), 4)]:
        others = [lane + step for lane in lanes]
        level = [
            b.fadd(_pick(b, x, y, lanes), _pick(b, x, y, others)) for x, y in zip(level[::2], level[1::2], strict=True)
        ]
    return level[0]


@_operation(V(V))
def exp2(b: Any, x: Any) -> Any:
    """For x up to 0. The whole part goes into the exponent's bits, and a series gives the rest to fp32's precision."""
    rounder = _all(_FLOATS, 1.5 * 2**23)
    whole = b.fadd(x, rounder)
    rest, series = b.fsub(x, b.fsub(whole, rounder)), _all(_FLOATS, 0.0)
    for power in reversed(range(8)):
        series = _fma(b, series, rest, _all(_FLOATS, math.log(2) ** power / math.factorial(power)))
    scale = b.bitcast(b.shl(b.add(b.bitcast(whole, _INTS), _all(_INTS, 127)), _all(_INTS, 23)), _FLOATS)
    return b.select(b.fcmp_ordered("<", x, _all(_FLOATS, -100.0)), _all(_FLOATS, 0.0), b.fmul(series, scale))


def _lanes(b: Any, address: Any, bits: int) -> Any:
    return _read(b, address, ir.VectorType(ir.IntType(bits), LANES))


def _codes(bits: int) -> Any:
    def emit(b: Any, address: Any) -> Any:
        word = _read(b, address, ir.IntType(bits * LANES))
        shifted = b.lshr(_spread(b, b.zext(word, _INT)), ir.Constant(_INTS, list(range(0, bits * LANES, bits))))
        return b.sitofp(b.and_(shifted, _all(_INTS, 2**bits - 1)), _FLOATS)

    return _operation(V(ADDRESS))(emit)


def _small_float(b: Any, address: Any, bits: int, exponent: int) -> Any:
    """Move the sign, exponent and mantissa to fp32's places, and correct the bias."""
    wide = b.shl(b.sext(_lanes(b, address, bits), _INTS), _all(_INTS, 24 + exponent - bits))
    x = b.bitcast(b.and_(wide, _all(_INTS, -(2**31) + 2 ** (23 + exponent) - 1)), _FLOATS)
    return b.fmul(x, _all(_FLOATS, 2.0 ** (128 - 2 ** (exponent - 1))))


@_operation(V(ADDRESS))
def load_fp16(b: Any, address: Any) -> Any:
    x = _small_float(b, address, 16, 5)
    is_finite = b.fcmp_ordered("<", b.fmul(x, x), _all(_FLOATS, 2.0**32))
    return b.select(is_finite, x, b.bitcast(b.or_(b.bitcast(x, _INTS), _all(_INTS, 0x7F800000)), _FLOATS))


load_fp8 = _operation(V(ADDRESS))(lambda b, address: _small_float(b, address, 8, 4))
load_bf16 = _operation(V(ADDRESS))(
    lambda b, address: b.bitcast(b.shl(b.zext(_lanes(b, address, 16), _INTS), _all(_INTS, 16)), _FLOATS)
)
load_uint8 = _operation(V(ADDRESS))(lambda b, address: b.sitofp(b.zext(_lanes(b, address, 8), _INTS), _FLOATS))
load_int8 = _operation(V(ADDRESS))(lambda b, address: b.sitofp(b.sext(_lanes(b, address, 8), _INTS), _FLOATS))
load_uint4, load_uint2 = _codes(4), _codes(2)
