"""What the kernels need to know of the CPU that they are compiled for."""

from typing import NamedTuple

from numba.core.registry import cpu_target


class Target(NamedTuple):
    lanes: int  # floats in a vector
    has_vnni: bool  # AVX-512's dot products of bytes


def target_of(features: str) -> Target:
    """For LLVM's list, as in "+avx2,-avx512f". Eight lanes are also right for NEON and SSE, as two registers."""
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if {"avx512f", "avx512bw"} <= present:
        return Target(16, "avx512vnni" in present)
    return Target(8, False)  # with 16 registers, the integer loops are no faster than fp32


# Numba's own list follows NUMBA_CPU_NAME and NUMBA_CPU_FEATURES, and is part of the key of its disk cache.
TARGET = target_of(cpu_target.target_context.codegen().magic_tuple()[2])
