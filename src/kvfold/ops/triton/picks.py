"""A pick inside a kernel: a slot, and the chance with which it was drawn; see `ops.sketch`."""

import triton
import triton.language as tl

from .. import sketch as names
from .common import INTERPRETED, T

ONE = tl.constexpr(0x3F800000)  # as the bits of an fp32 number
LEVEL_BITS, LEVEL_ZERO, CERTAIN = map(tl.constexpr, (names.LEVEL_BITS, names.LEVEL_ZERO, names.CERTAIN))
LEVEL_MASK = tl.constexpr(2**names.LEVEL_BITS - 1)
GOLDEN, MIXER, SALT = map(tl.constexpr, (names.GOLDEN, names.MIXER, names.SALT))


@triton.jit
def chance_of(picks: T) -> T:
    return (((picks & LEVEL_MASK) + LEVEL_ZERO) << 20).to(tl.float32, bitcast=True)


@triton.jit
def level_of(chances: T) -> T:
    """The bits of positive numbers are in the numbers' order, and those of a NaN above all: it counts as 1."""
    bits = tl.minimum(chances.to(tl.uint32, bitcast=True), ONE).to(tl.int32)
    return tl.maximum((bits + ((1 << 19) - LEVEL_ZERO * (1 << 20))) >> 20, 1)


@triton.jit
def uniform(slots: T, stream: T) -> T:
    x = slots.to(tl.uint32) * GOLDEN + stream.to(tl.uint32) * SALT * GOLDEN
    return ((((x ^ (x >> 15)) * MIXER) >> 9) | ONE).to(tl.float32, bitcast=True) - 1.0


@triton.jit
def store_scattered(pointers: T, picks: T, mask: T) -> None:
    """`tl.store` would first send all its operands through shared memory, in the hope of merging these few writes."""
    if INTERPRETED:
        tl.store(pointers, picks, mask)
    else:
        ptx: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.b32 [$1], $2; } // $0"
        tl.inline_asm_elementwise(ptx, "=r,l,r,r", [pointers, picks, mask.to(tl.int32)], tl.int32, False, 1)
