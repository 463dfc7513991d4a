"""The online softmax of the decode kernels, over logits that are [keys, queries] and in base 2."""

import triton
import triton.language as tl

from .common import T

# Queries and weights are scaled to peak here before they become fp16, which then neither overflows nor
# loses small ones, whatever the size of the inputs.
PEAK = tl.constexpr(2.0**14)


@triton.jit
def exponentiate(logits: T, top: T) -> T:
    """The weights, what earlier sums shrink by, and the new top."""
    new_top = tl.maximum(top, tl.max(logits, 0))
    return tl.exp2(logits - new_top[None, :]), tl.exp2(top - new_top), new_top


@triton.jit
def weigh(logits: T, top: T, mass: T) -> T:
    """`exponentiate`, and the new total weight."""
    weights, decay, top = exponentiate(logits, top)
    return weights, decay, top, mass * decay + tl.sum(weights, 0)


@triton.jit
def store_part(parts: T, exists: T, out: T, top: T, mass: T, DIM: tl.constexpr) -> None:
    """A query's part is its normalized output and then its log-sum-exp. `out` is [channels, queries]."""
    channels = tl.arange(0, out.shape[0])[:, None]
    out *= tl.where(mass == 0, 0.0, 1.0 / mass)[None, :]
    tl.store(parts[None, :] + channels, out, exists[None, :] & (channels < DIM))
    tl.store(parts + DIM, top + tl.log2(mass), exists)
