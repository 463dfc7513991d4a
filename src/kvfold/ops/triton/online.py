"""The online softmax of the decode kernels, over logits that are [keys, queries] and in base 2."""

import triton
import triton.language as tl

from .common import T

# Queries and weights are scaled to peak here before they become fp16, which then neither overflows nor
# loses small ones, whatever the size of the inputs.
PEAK = tl.constexpr(2.0**14)


@triton.jit
def exponentiate(logits: T, row_max: T) -> T:
    """The weights, what earlier sums shrink by, and the new maximum."""
    new_max = tl.maximum(row_max, tl.max(logits, 0))
    return tl.exp2(logits - new_max[None, :]), tl.exp2(row_max - new_max), new_max


@triton.jit
def weigh(logits: T, row_max: T, row_sum: T) -> T:
    """`exponentiate`, and the new total weight."""
    weights, decay, row_max = exponentiate(logits, row_max)
    return weights, decay, row_max, row_sum * decay + tl.sum(weights, 0)


@triton.jit
def add_partials(x: T, lse: T, total: T, row_max: T, row_sum: T) -> T:
    """Add one query's [partials, channels] to its running [1, channels] sum, maximum and total weight."""
    new_max = tl.maximum(row_max, tl.max(lse))
    weights, decay = tl.exp2(lse - new_max), tl.exp2(row_max - new_max)
    return total * decay + tl.sum(x * weights[:, None], 0, keep_dims=True), new_max, row_sum * decay + tl.sum(weights)


@triton.jit
def store_partial(partials: T, exists: T, out: T, row_max: T, row_sum: T, DIM: tl.constexpr) -> None:
    """A query's partial is its normalized output and then its log-sum-exp. `out` is [channels, queries]."""
    channels = tl.arange(0, out.shape[0])[:, None]
    out *= tl.where(row_sum == 0, 0.0, 1.0 / row_sum)[None, :]
    tl.store(partials[None, :] + channels, out, exists[None, :] & (channels < DIM))
    tl.store(partials + DIM, row_max + tl.log2(row_sum), exists)
