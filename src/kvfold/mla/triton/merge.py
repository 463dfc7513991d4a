"""Join the parts of each query's attention by their log-sum-exp."""

import triton
import triton.language as tl
from torch import Tensor

from ...ops.triton.common import LOG2E, LOWEST, T, padded
from .numbers import rounded


def merge(parts: Tensor, part_lse: Tensor, sink_logits: Tensor | None, out: Tensor, lse: Tensor) -> None:
    """From [queries, parts, width] and its base-2 log-sum-exp, into `out` and `lse`."""
    queries, count, width = parts.shape
    sinks = None if sink_logits is None else sink_logits.contiguous()
    block = 4 if count <= 8 else 32
    merge_kernel[(queries,)](parts, part_lse, sinks, out, lse, count, out.shape[1], out.shape[2], width, block)


@triton.jit
def final_lse(query: T, tokens: T, heads: T, top: T, mass: T) -> T:
    """A query's place in [batch, heads, tokens], and what goes there: FlashMLA has +inf for no keys."""
    place = (query // (tokens * heads) * heads + query % heads) * tokens + query // heads % tokens
    return place, tl.where(mass == 0, float("inf"), (top + tl.log2(mass)) * (1 / LOG2E))


@triton.jit(do_not_specialize=["count", "tokens", "heads"])
def merge_kernel(
    parts: T, part_lse: T, sink_logits: T, out: T, lse: T, count: T, tokens: T, heads: T,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    query, channels = tl.program_id(0), tl.arange(0, padded(WIDTH))
    top, mass = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    total = tl.zeros((padded(WIDTH),), tl.float32)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        part = query.to(tl.int64) * count + index
        logs = tl.load(part_lse + part, index < count, -float("inf"))
        x = tl.load(parts + part[:, None] * WIDTH + channels, (index < count)[:, None] & (channels < WIDTH), 0.0)
        new_top = tl.maximum(top, tl.max(logs))
        weights, decay = tl.exp2(logs - new_top), tl.exp2(top - new_top)
        total = total * decay + tl.sum(x * weights[:, None], 0)
        top, mass = new_top, mass * decay + tl.sum(weights)
    place, value = final_lse(query, tokens, heads, top, mass)
    tl.store(lse + place, value)
    divisor = mass
    if sink_logits is not None:
        divisor += tl.exp2(tl.load(sink_logits + query % heads).to(tl.float32) * LOG2E - top)
    result = rounded(total * tl.where(mass == 0, 0.0, 1.0 / divisor), out.dtype.element_ty)
    tl.store(out + query.to(tl.int64) * WIDTH + channels, result, channels < WIDTH)
