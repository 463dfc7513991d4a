"""Pointers, and vectors of as many floats as the target's registers hold, for Numba.

Kernels take addresses, not arrays: one compiled version then serves every format and dtype.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from .emitter import F32, I8, I16, I32, I64, Emitter, Value
from .target import TARGET

LANES = TARGET.lanes
# No Python wrapper and no exceptions, which would only lengthen the first compilation.
inner = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy", _nrt=False)


class _Vector(types.Type):
    pass


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.VectorType(F32, LANES))


V, INT = _Vector("vector"), types.int64


def operation(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function of an `Emitter` and `Value`s, or named tuples of them, into one that kernels can call."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            def wrap(kind: Any, x: Any) -> Any:
                if isinstance(kind, types.BaseNamedTuple):
                    return kind.instance_class(*map(wrap, kind, cgutils.unpack_tuple(builder, x)))
                return Value(builder, x)

            result = emit(Emitter(builder, TARGET), *map(wrap, signature.args, arguments))
            return getattr(result, "raw", result)

        typed = signature, lower
        # Numba reads the number of arguments from the function.
        forms: dict[int, Any] = {
            1: lambda _, a: typed,
            2: lambda _, a, b: typed,
            3: lambda _, a, b, c: typed,
            4: lambda _, a, b, c, d: typed,
            5: lambda _, a, b, c, d, e: typed,
            6: lambda _, a, b, c, d, e, f: typed,
        }
        return intrinsic(forms[len(signature.args)])

    return define


def _pointer(kind: Any, element: Any) -> Any:
    return operation(types.CPointer(kind)(INT))(lambda e, at: e.builder.inttoptr(at.raw, element.as_pointer()))


floats, ints = _pointer(types.float32, F32), _pointer(types.int32, I32)
bytes_, longs = _pointer(types.uint8, I8), _pointer(types.int64, I64)
to_bits = operation(types.int32(types.float32))(lambda e, x: x.convert("bitcast", I32))
from_bits = operation(types.float32(types.int32))(lambda e, x: x.convert("bitcast", F32))


@intrinsic(prefer_literal=True)
def stack(context: Any, count: Any) -> Any:
    """The address of a constant number of floats, in the calling function's frame."""
    return INT(count), lambda context, builder, *_: Emitter(builder, TARGET).stack(4 * count.literal_value).raw


@operation(types.void(INT, INT, INT))
def copy(e: Emitter, target: Value, source: Value, size: Value) -> None:
    cgutils.raw_memcpy(
        e.builder, *(e.builder.inttoptr(x.raw, cgutils.voidptr_t) for x in (target, source)), size.raw, 1
    )


prefetch = operation(types.void(INT))(Emitter.prefetch)
load, save = operation(V(INT))(Emitter.load), operation(types.void(INT, V))(Emitter.store)
splat = operation(V(types.float32))(lambda e, x: x.view(F32).repeat(LANES))
add = operation(V(V, V))(lambda e, x, y: x + y)
subtract = operation(V(V, V))(lambda e, x, y: x - y)
multiply = operation(V(V, V))(lambda e, x, y: x * y)
fma = operation(V(V, V, V))(lambda e, x, y, z: x.fma(y, z))


def _codes(bits: int) -> Any:
    def emit(e: Emitter, address: Value) -> Value:
        width = min(bits * LANES, 32)
        words = e.load(address, ir.IntType(width), bits * LANES // width).convert("zext", I32)
        shifts = Value(e.builder, ir.Constant(ir.VectorType(I32, LANES), [i * bits % 32 for i in range(LANES)]))
        return (words.pick(i * bits // 32 for i in range(LANES)) >> shifts & 2**bits - 1).to_float()

    return operation(V(INT))(emit)


def _small_float(e: Emitter, address: Value, element: Any, exponent: int) -> Value:
    """Move the sign, exponent and mantissa to fp32's places, and correct the bias."""
    wide = e.load(address, element).convert("sext", I32) << 24 + exponent - element.width
    return (wide & -(2**31) + 2 ** (23 + exponent) - 1).view(F32) * 2.0 ** (128 - 2 ** (exponent - 1))


@operation(V(INT))
def load_fp16(e: Emitter, address: Value) -> Value:
    x = _small_float(e, address, I16, 5)
    return (x * x).where("<", 2.0**32, x, (x.view(I32) | 0x7F800000).view(F32))


load_fp8 = operation(V(INT))(lambda e, at: _small_float(e, at, I8, 4))
load_bf16 = operation(V(INT))(lambda e, at: (e.load(at, I16).convert("zext", I32) << 16).view(F32))
load_uint8 = operation(V(INT))(lambda e, at: e.load(at, I8).convert("zext", I32).to_float())
load_int8 = operation(V(INT))(lambda e, at: e.load(at, I8).convert("sext", I32).to_float())
load_uint4, load_uint2 = _codes(4), _codes(2)
