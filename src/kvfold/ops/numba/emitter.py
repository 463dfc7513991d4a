"""Write LLVM IR as arithmetic. Python's loops unroll, and those of `Emitter.loop` are the kernel's.

The inner loops are written this way because the number of their accumulators depends on the target.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .target import Target

F32, F64 = ir.FloatType(), ir.DoubleType()
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))


def _operator(on_ints: str, on_floats: str = "") -> Callable[["Value", "Value | float"], "Value"]:
    def apply(x: "Value", y: "Value | float") -> "Value":
        emit = getattr(x.builder, on_ints if isinstance(x.element, ir.IntType) else on_floats)
        return Value(x.builder, emit(x.raw, x.like(y).raw))

    return apply


class Value:
    """A number or a vector. An address is an int64, and a Python number beside a vector fills every lane."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw
        self.lanes, self.element = getattr(raw.type, "count", 0), getattr(raw.type, "element", raw.type)

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __truediv__, __floordiv__, __mod__ = _operator("", "fdiv"), _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")

    def like(self, x: "Value | float") -> "Value":
        if isinstance(x, Value):
            return x
        return Value(self.builder, ir.Constant(self.raw.type, [x] * self.lanes if self.lanes else x))

    def where(self, relation: str, bound: "Value | float", then: "Value | float", otherwise: "Value") -> "Value":
        """For floats. A NaN gives `otherwise`."""
        holds = self.builder.fcmp_ordered(relation, self.raw, self.like(bound).raw)
        return Value(self.builder, self.builder.select(holds, otherwise.like(then).raw, otherwise.raw))

    def at_least(self, bound: "Value | float") -> "Value":
        """A NaN gives `bound`."""
        return self.where(">", bound, self, self.like(bound))

    def fma(self, factor: "Value | float", term: "Value | float") -> "Value":
        return self.call(f"llvm.fmuladd.v{self.lanes}f32", self.like(factor), self.like(term))

    def call(self, name: str, *others: "Value") -> "Value":
        """An intrinsic of LLVM whose result has the type of its first argument."""
        arguments = [x.raw for x in (self, *others)]
        kind = ir.FunctionType(self.raw.type, [x.type for x in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return Value(self.builder, self.builder.call(function, arguments))

    def convert(self, instruction: str, element: Any) -> "Value":
        kind = ir.VectorType(element, self.lanes) if self.lanes else element
        return Value(self.builder, getattr(self.builder, instruction)(self.raw, kind))

    def to_float(self) -> "Value":
        return self.convert("sitofp", F32)

    def view(self, element: Any) -> "Value":
        """The same bits as a vector of other elements."""
        before, after = (getattr(kind, "width", 32) for kind in (self.element, element))
        kind = ir.VectorType(element, max(self.lanes, 1) * before // after)
        return Value(self.builder, self.builder.bitcast(self.raw, kind))

    def pick(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """The lanes of `other` are numbered after these."""
        mask = ir.Constant(ir.VectorType(I32, len(lanes := list(lanes))), lanes)
        return Value(self.builder, self.builder.shuffle_vector(self.raw, (other or self).raw, mask))

    def repeat(self, lanes: int) -> "Value":
        return self.pick(lane % self.lanes for lane in range(lanes))

    def fold(self, combine: Callable[["Value", "Value"], "Value"], lanes: int) -> "Value":
        """Combine the vector's halves until this many lanes are left."""
        x = self
        while (half := x.lanes // 2) >= lanes:
            x = combine(x.pick(range(half)), x.pick(range(half, 2 * half)))
        return x


def join(vectors: Sequence[Value]) -> Value:
    while len(vectors) > 1:
        vectors = [x.pick(range(2 * x.lanes), y) for x, y in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def sum_fours(vectors: Sequence[Value]) -> Value:
    """In each run of four lanes, lane i is the sum of that run of vector i. No lane leaves its 128 bits."""
    lanes = vectors[0].lanes
    evens = [run + lane for run in range(0, lanes, 4) for lane in (0, 2, lanes, lanes + 2)]
    return add_pairs(vectors, evens, 1)


def add_pairs(vectors: Sequence[Value], firsts: Sequence[int], distance: int) -> Value:
    """Two vectors become one, again and again: its lanes are their `firsts`, plus those `distance` further on."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [x.pick(firsts, y) + x.pick([lane + distance for lane in firsts], y) for x, y in pairs]
    return vectors[0]


class Emitter:
    """Memory and loops, at the place where `builder` stands."""

    def __init__(self, builder: Any, target: Target) -> None:
        self.builder, self.lanes, self.has_vnni = builder, *target

    def full(self, x: float, element: Any = F32) -> Value:
        return Value(self.builder, ir.Constant(ir.VectorType(element, self.lanes), [x] * self.lanes))

    def opaque(self, numbers: list[int]) -> Value:
        """A vector of these bytes, which the optimizer cannot see through."""
        kind = ir.VectorType(I8, len(numbers))
        return Value(self.builder, self.builder.asm(ir.FunctionType(kind, [kind]), "", "=v,0", [kind(numbers)], False))

    def load(self, address: Value, element: Any = F32, lanes: int = 0) -> Value:
        kind = ir.VectorType(element, lanes or self.lanes)
        pointer = self.builder.inttoptr(address.raw, kind.as_pointer())
        return Value(self.builder, self.builder.load(pointer, align=1, typ=kind))

    def broadcast(self, address: Value, count: int = 1, element: Any = F32) -> Value:
        """A vector that repeats the `count` numbers there."""
        return self.load(address, element, count).repeat(self.lanes)

    def store(self, address: Value, x: Value) -> None:
        self.builder.store(x.raw, self.builder.inttoptr(address.raw, x.raw.type.as_pointer()), align=1)

    def stack(self, size: int) -> Value:
        """The address of this many bytes in the function's frame. Numba's own helper would clear them at each call."""
        with self.builder.goto_entry_block():
            room = self.builder.alloca(ir.ArrayType(I8, size))
        room.align = 64
        return Value(self.builder, self.builder.ptrtoint(room, I64))

    def prefetch(self, address: Value) -> None:
        """Only a hint, so any address will do."""
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
        hint = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
        self.builder.call(hint, [self.builder.inttoptr(address.raw, cgutils.voidptr_t), I32(0), I32(3), I32(1)])

    def loop(self, start: Value | int, stop: Value, step: int, carried: list[Value] | None = None) -> Iterator[Value]:
        """`for i in range(start, stop, step)`. The body replaces items of `carried`, which keeps the last ones."""
        builder, carried = self.builder, carried or []
        before, (test, body, after) = builder.block, (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        firsts = [stop.like(start), *carried]
        index, *current = phis = [Value(builder, builder.phi(x.raw.type)) for x in firsts]
        builder.cbranch(builder.icmp_signed("<", index.raw, stop.raw), body, after)
        builder.position_at_end(body)
        carried[:] = current
        yield index
        for phi, first, following in zip(phis, firsts, [index + step, *carried], strict=True):
            phi.raw.add_incoming(first.raw, before)
            phi.raw.add_incoming(following.raw, builder.block)
        builder.branch(test).set_metadata("llvm.loop", self._as_written())
        builder.position_at_end(after)
        carried[:] = current

    def cases(self, x: Value, numbers: Iterable[int]) -> Iterator[int]:
        """The body is compiled for each of the numbers, and runs for the one that `x` is."""
        for number in numbers:
            with self.builder.if_then(self.builder.icmp_signed("==", x.raw, x.like(number).raw)):
                yield number

    def _as_written(self) -> Any:
        """LLVM would unroll and vectorize these loops further, which only lengthens the compilation."""
        module = self.builder.module
        hint = module.add_metadata(["llvm.loop.disable_nonforced"])
        node = ir.MDValue(module, [], name=str(len(module.metadata)))
        node.operands = (node, hint)  # a loop's node must name itself first
        return node
