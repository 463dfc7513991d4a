"""Vector <-> bytes inside a kernel; see `ops.reference.codecs`.

Codes are read as 16-bit words. The n-th code of every word forms a *plane*, so a 4-bit vector is four
planes. A masked code is already an fp16 number, a subnormal one, and tensor cores take those at full
speed: unpacking is one AND for two codes, with no conversion.
"""

import triton
import triton.language as tl

from ..state import INSETS
from .addresses import CODES, KEYS, SCALES, ZEROS, offset_of
from .common import AFFINE, EXACT, FP8, INTERPRETED, UNIFORM, T, padded

SMALL_INSET, LARGE_INSET = map(tl.constexpr, INSETS)
TINY = tl.constexpr(2.0**-126)
# Adding this to a small fp32 number, and taking it away again, rounds half to even.
ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.constexpr_function
def planes_of(bits: int) -> int:
    return 16 // bits if bits else 1


@triton.constexpr_function
def words_of(dim: int, bits: int) -> int:
    return -(-dim * bits // 16) if bits else dim


@triton.constexpr_function
def plane_unit(kind: int, bits: int, plane: int) -> float:
    """A plane's fp16 numbers times this are its codes."""
    return {EXACT.value: 1.0, FP8.value: 2.0**8}.get(kind, 2.0 ** (24 - plane * bits % 8))


@triton.constexpr_function
def _plane_ptx(kind: int, bits: int, plane: int) -> str:
    """`plane_of` for two words in one register. LLVM would handle the halves apart."""
    if kind == FP8.value:
        # Widening a byte with its sign and shifting it puts the sign, exponent and mantissa where fp16 has them.
        widen = f"prmt.b32 t, $1, 0, {0xB391 if plane else 0xA280};"
        return "{ .reg .b32 t; " + widen + " shl.b32 t, t, 7; and.b32 $0, t, 0xbf80bf80; }"
    if bits == 8:
        return f"prmt.b32 $0, $1, 0, {0x4341 if plane else 0x4240};"
    mask = ((1 << bits) - 1 << plane * bits % 8) * 0x10001
    return "{ .reg .b32 t; " + f"shr.u32 t, $1, {plane * bits // 8 * 8}; and.b32 $0, t, {mask};" + " }"


@triton.jit
def plane_of(words: T, PLANE: tl.constexpr, KIND: tl.constexpr, BITS: tl.constexpr, PTX: tl.constexpr) -> T:
    """One plane of `load_words`, as fp16 in units of `plane_unit`; exact vectors as they are."""
    if KIND == EXACT:
        return words
    elif PTX and not INTERPRETED:
        return tl.inline_asm_elementwise(_plane_ptx(KIND, BITS, PLANE), "=r,r", [words], tl.float16, True, 2)
    else:
        byte = (words.to(tl.int32) >> (PLANE * BITS // 8 * 8)) & 0xFF
        if KIND == FP8:
            bits = ((byte & 0x7F) << 7) | ((byte & 0x80) << 8)
        else:
            bits = byte & (((1 << BITS) - 1) << (PLANE * BITS % 8))
        return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def load_words(
    side: T, place: T, index: T, mask: T, SIDE: tl.constexpr, SPEC: tl.constexpr, TRANSPOSED: tl.constexpr
) -> T:
    """[tokens, padded words] of the slots `index` after a place; or without an index, of a block of places.

    Transposing after the load would send every plane through shared memory again.
    """
    kind: tl.constexpr = SPEC.k.kind if SIDE == KEYS else SPEC.v.kind
    count: tl.constexpr = words_of(SPEC.k.dim, SPEC.k.bits) if SIDE == KEYS else words_of(SPEC.v.dim, SPEC.v.bits)
    across: tl.constexpr = 0 if TRANSPOSED else 1
    columns, mask = tl.expand_dims(tl.arange(0, padded(count)), 1 - across), tl.expand_dims(mask, across)
    if count < padded(count):
        mask = mask & (columns < count)
    codes = side.codes if kind == EXACT else side.codes.to(tl.pointer_type(tl.int16))
    if index is None:
        offsets = offset_of(place, SIDE + CODES, SPEC)
    else:
        codes, offsets = codes + offset_of(place, SIDE + CODES, SPEC), index * SPEC.strides[SIDE + CODES + 2]
    words = tl.load(codes + (tl.expand_dims(offsets, across) + columns), mask, 0.0)
    if kind == AFFINE:
        words = words ^ -0x7F80  # signed bytes to unsigned; `load_scales` makes up for it
    return words


@triton.jit
def load_scales(side: T, place: T, index: T, mask: T, SIDE: tl.constexpr, SPEC: tl.constexpr) -> T:
    """The fp32 scale and offset of each of those slots."""
    kind: tl.constexpr = SPEC.k.kind if SIDE == KEYS else SPEC.v.kind
    if kind == UNIFORM:
        pair = tl.load(_pointers(side.scales.to(tl.pointer_type(tl.int32)), place, index, SIDE + SCALES, SPEC), mask, 0)
        scale, offset = (pair << 16).to(tl.float32, bitcast=True), (pair & -0x10000).to(tl.float32, bitcast=True)
    else:
        scale = tl.load(_pointers(side.scales, place, index, SIDE + SCALES, SPEC), mask, 0.0)
        if kind == AFFINE:
            zero = tl.load(_pointers(side.zeros, place, index, SIDE + ZEROS, SPEC), mask, 0)
            offset = -scale * (zero.to(tl.float32) + 128.0)
        else:
            offset = tl.zeros_like(scale)
    return scale, offset


@triton.jit
def _pointers(field: T, place: T, index: T, FIELD: tl.constexpr, SPEC: tl.constexpr) -> T:
    if index is None:
        return field + offset_of(place, FIELD, SPEC)
    else:
        return field + offset_of(place, FIELD, SPEC) + index * SPEC.strides[FIELD + 2]


@triton.jit
def encode(side: T, places: T, mask: T, x: T, SIDE: tl.constexpr, SPEC: tl.constexpr) -> None:
    """Pack fp32 [tokens, padded dim] into these places."""
    KIND: tl.constexpr = SPEC.k.kind if SIDE == KEYS else SPEC.v.kind
    BITS: tl.constexpr = SPEC.k.bits if SIDE == KEYS else SPEC.v.bits
    DIM: tl.constexpr = SPEC.k.dim if SIDE == KEYS else SPEC.v.dim
    scales = offset_of(places, SIDE + SCALES, SPEC)
    real = tl.arange(0, x.shape[1])[None, :] < DIM
    poison = tl.sum(x * 0.0, 1)
    low, high = tl.min(tl.where(real, x, float("inf")), 1), tl.max(tl.where(real, x, -float("inf")), 1)
    if KIND == FP8:
        scale = tl.maximum(tl.div_rn(tl.maximum(high, -low), 448.0), TINY)
        codes = fp8_bits(tl.div_rn(x, scale[:, None]))
        tl.store(side.scales + scales, scale + poison, mask)
    elif KIND == AFFINE:
        low, high = tl.minimum(low, 0.0), tl.maximum(high, 0.0)
        scale = tl.maximum(tl.div_rn(high - low, 255.0), 2.0**-23)
        low, high = tl.div_rn(low, scale), tl.div_rn(high, scale)
        zero = _round(tl.where(low + high > 1.0, -128.0 - low, 127.0 - high), -128.0, 127.0)
        inverse = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
        codes = _round(x * inverse[:, None] + zero[:, None].to(tl.float32), -128.0, 127.0) & 0xFF
        tl.store(side.scales + scales, scale + poison, mask)
        tl.store(side.zeros + offset_of(places, SIDE + ZEROS, SPEC), zero.to(tl.int8), mask)
    else:
        top: tl.constexpr = (1 << BITS) - 1.0
        if BITS < 8:
            low, high = _narrow(x, low, high, top, DIM)
        low_bits = (low.to(tl.int32, bitcast=True) + (tl.where(low < 0, 0xFFFF, 0) if BITS == 8 else 0x8000)) & -0x10000
        low = low_bits.to(tl.float32, bitcast=True)
        scale_bits = (
            tl.maximum(tl.div_rn(high - low, top), TINY).to(tl.int32, bitcast=True) + (0xFFFF if BITS == 8 else 0x8000)
        ) & -0x10000
        codes = _round(tl.div_rn(x - low[:, None], scale_bits.to(tl.float32, bitcast=True)[:, None]), 0.0, top)
        pair = low_bits | tl.where(poison == 0, scale_bits >> 16, 0x7FC0)
        tl.store(side.scales.to(tl.pointer_type(tl.int32)) + scales, pair, mask)
    planes: tl.constexpr = planes_of(BITS)
    count: tl.constexpr = words_of(DIM, BITS)
    codes = tl.reshape(codes, (x.shape[0], x.shape[1] // planes, planes))
    words = tl.sum(codes << (tl.arange(0, planes) * BITS)[None, None, :], 2)
    columns = tl.arange(0, words.shape[1])[None, :]
    pointers = side.codes.to(tl.pointer_type(tl.int16)) + offset_of(places, SIDE + CODES, SPEC)[:, None] + columns
    tl.store(pointers, words.to(tl.int16), mask[:, None] & (columns < count))


@triton.jit
def _narrow(x: T, low: T, high: T, TOP: tl.constexpr, DIM: tl.constexpr) -> T:
    real = tl.arange(0, x.shape[1])[None, :] < DIM
    step = tl.maximum(tl.div_rn(high - low, TOP), TINY)
    y = tl.where(real, (x - low[:, None]) * (1.0 / step)[:, None], 0.0)
    codes, least = tl.zeros_like(y), tl.full(step.shape, float("inf"), tl.float32)
    for index in tl.static_range(4):
        tried, error = _try_grid(
            y, real, LARGE_INSET if index // 2 else SMALL_INSET, LARGE_INSET if index % 2 else SMALL_INSET, TOP
        )
        codes, least = tl.where((error < least)[:, None], tried, codes), tl.minimum(error, least)
    centre = tl.sum(codes, 1) / DIM  # padding has y = 0, and so code 0
    middle = tl.sum(y, 1) / DIM
    y = tl.where(real, y - middle[:, None], 0.0)
    slope = tl.sum(y * y, 1) / tl.maximum(tl.sum((codes - centre[:, None]) * y, 1), 1e-6)
    low += step * (middle - slope * centre)
    return low, low + step * slope * TOP


@triton.jit
def _try_grid(y: T, real: T, BELOW: tl.constexpr, ABOVE: tl.constexpr, TOP: tl.constexpr) -> T:
    size: tl.constexpr = 1 - (BELOW + ABOVE) / TOP
    codes = (tl.minimum(tl.maximum((y - BELOW) * (1 / size), 0.0), TOP) + ROUNDER) - ROUNDER
    miss = tl.where(real, codes * size + BELOW - y, 0.0)
    return codes, tl.sum(miss * miss, 1)


@triton.jit
def _round(x: T, low: T, high: T) -> T:
    return ((tl.minimum(tl.maximum(x, low), high) + ROUNDER) - ROUNDER).to(tl.int32)


@triton.jit
def fp8_bits(x: T) -> T:
    """Round to e4m3 with integer arithmetic: sm_80 has no instruction for it."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return tl.where(size < 2.0**-6, _round(size * 512.0, 0.0, 8.0), normal) | sign
