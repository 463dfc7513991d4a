"""Conversions between fp8, bf16 and fp32 that give the same bits on every GPU, and in the interpreter."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ...ops.triton.codecs import fp8_bits
from ...ops.triton.common import INTERPRETED, T


@triton.constexpr_function
def has_fp8() -> bool:
    return not INTERPRETED and cuda_capability_geq(8, 9)


@triton.jit
def from_fp8(codes: T) -> T:
    if has_fp8():
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        bits = codes.to(tl.int16)
        size = tl.where(bits & 0x7F == 0x7F, 0x7E00, (bits & 0x7F) << 7)
        return (size | (bits & 0x80) << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def to_fp8(x: T) -> T:
    """Saturating, and 0x7F for a NaN."""
    if has_fp8():
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        return tl.where(x == x, fp8_bits(x), 0x7F).to(tl.uint8)


@triton.jit
def rounded(x: T, DTYPE: tl.constexpr) -> T:
    """x.to(DTYPE). The interpreter truncates to bf16, and loses its subnormal numbers."""
    if INTERPRETED and x.dtype != DTYPE:
        if x.dtype == tl.bfloat16:
            x = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
        if tl.bfloat16 == DTYPE:
            bits = x.to(tl.float32).to(tl.int32, bitcast=True)
            bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
            x = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)
