"""The loops over one fp32 vector that packing it takes. They load whole registers, and ignore lanes past `dim`."""

from llvmlite import ir

from ..state import INSETS, MAX_DIM
from .emitter import F32, I8, I16, I32, Emitter, Value


def butterflies(e: Emitter, vector: Value, dim: Value, block: Value) -> None:
    """The Hadamard transform, not yet normalized, for blocks of eight or more."""
    for at in e.loop(0, dim * 4, 32):
        x = e.load(vector + at, lanes=8)
        for span in (1, 2, 4):
            signs = Value(e.builder, x.raw.type([-1.0 if lane & span else 1.0 for lane in range(8)]))
            x = x.fma(signs, x.pick(lane ^ span for lane in range(8)))
        e.store(vector + at, x)
    for level in e.loop(0, (block - 1).call("llvm.ctpop.i64") - 3, 1):
        apart = block.like(32) << level
        for pair in e.loop(0, dim * 2, 32):
            first = vector + pair + (pair & apart * -1)
            x, y = e.load(first, lanes=8), e.load(first + apart, lanes=8)
            e.store(first, x + y)
            e.store(first + apart, x - y)


def find_ends(e: Emitter, vector: Value, dim: Value, out: Value) -> None:
    """Writes the least number, the largest, and 0 if all are finite, or else NaN."""
    first = e.broadcast(vector)
    found = [first, first, e.full(0.0)]
    for i in e.loop(0, dim, e.lanes, found):
        x = _within(e, dim - i, e.load(vector + i * 4), first)
        found[:] = _lesser(x, found[0]), x.at_least(found[1]), found[2] + (x - x)
    for index, combine in enumerate((_lesser, Value.at_least, Value.__add__)):
        e.store(out + 4 * index, found[index].fold(combine, 1))


def try_insets(e: Emitter, vector: Value, dim: Value, low: Value, step: Value, top: Value, out: Value) -> None:
    """In steps from `low`: writes the mean, the sum of squares around it, and three sums for each of the four grids.

    Those are of its squared errors, of its codes, and of their products with the distances from the mean.
    """
    low, step, top, zero, total = *(_splat(e, x) for x in (low, step, top)), e.full(0.0), [e.full(0.0)]
    scaled = e.stack(4 * MAX_DIM)
    for i in e.loop(0, dim, e.lanes, total):
        y = _within(e, dim - i, (e.load(vector + i * 4) - low) / step, zero)
        e.store(scaled + i * 4, y)
        total[0] += y
    middle = total[0].fold(Value.__add__, 1).repeat(e.lanes) / _splat(e, dim.to_float())
    sums = [zero] * 13
    for i in e.loop(0, dim, e.lanes, sums):
        y, real = e.load(scaled + i * 4), _within(e, dim - i, e.full(1.0), zero)
        off = (y - middle) * real
        sums[0] += off * off
        for trial in range(4):
            below, above = e.full(INSETS[trial // 2]), e.full(INSETS[trial % 2])
            size = e.full(1.0) - (below + above) / top
            code = _code((y - below) / size, top)  # 0 past the end
            miss = (code * size + below - y) * real
            for index, term in enumerate((miss * miss, code, (code - top * 0.5) * off), 1 + 3 * trial):
                sums[index] += term
    e.store(out, middle.pick([0]))
    for index, x in enumerate(sums, 1):
        e.store(out + 4 * index, x.fold(Value.__add__, 1))


def write_codes(e: Emitter, vector: Value, dim: Value, low: Value, scale: Value, bits: Value, out: Value) -> None:
    """Each is the nearest point of the grid. Those past `dim` are of zeros."""
    low, scale = _splat(e, low), _splat(e, scale)
    for width in e.cases(bits, (8, 4, 2)):
        for i in e.loop(0, dim, e.lanes):
            x = _within(e, dim - i, e.load(vector + i * 4), e.full(0.0))
            codes = _code((x - low) / scale, e.full(2.0**width - 1)).convert("fptosi", I32).convert("trunc", I8)
            if width == 4:
                codes = (codes.view(I16) | codes.view(I16) >> 4).convert("trunc", I8)
            elif width == 2:
                pairs = codes.view(I32) | codes.view(I32) >> 6
                codes = (pairs | pairs >> 12).convert("trunc", I8)
            e.store(out + i // (8 // width), codes)


def _code(x: Value, top: Value) -> Value:
    """Half to even. NaN gives 0."""
    rounder = 2.0**23
    return _lesser(x.at_least(0.0), top) + rounder - rounder


def _lesser(x: Value, bound: Value) -> Value:
    return x.where("<", bound, x, bound)


def _splat(e: Emitter, x: Value) -> Value:
    return x.view(F32).repeat(e.lanes)


def _within(e: Emitter, count: Value, x: Value, otherwise: Value) -> Value:
    """The first `count` lanes of `x`."""
    lanes = Value(e.builder, ir.VectorType(F32, e.lanes)([float(lane) for lane in range(e.lanes)]))
    return lanes.where("<", _splat(e, count.to_float()), x, otherwise)
