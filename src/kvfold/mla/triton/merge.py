"""Join the parts of each query's attention by their log-sum-exp."""

import triton
import triton.language as tl
from torch import Tensor

from ...ops.triton.common import FUSED, LOG2E, LOWEST, T, padded
from ...ops.triton.online import add_partials
from .numbers import rounded


def merge(parts: Tensor, part_lse: Tensor, sink_logits: Tensor | None, out: Tensor, lse: Tensor) -> None:
    """From [queries, parts, width] and its base-2 log-sum-exp, into `out` and `lse`."""
    queries, count, width = parts.shape
    sinks = None if sink_logits is None else sink_logits.contiguous()
    block = 4 if count <= 8 else 32
    merge_kernel[(queries,)](parts, part_lse, sinks, out, lse, count, out.shape[1], out.shape[2], width, block, **FUSED)


@triton.jit
def final_lse(query: T, tokens: T, heads: T, row_max: T, row_sum: T) -> T:
    """A query's place in [batch, heads, tokens], and what goes there: FlashMLA has +inf for no keys."""
    place = (query // (tokens * heads) * heads + query % heads) * tokens + query // heads % tokens
    return place, tl.where(row_sum == 0, float("inf"), (row_max + tl.log2(row_sum)) * (1 / LOG2E))


@triton.jit(do_not_specialize=["count", "tokens", "heads"])
def merge_kernel(
    parts: T, part_lse: T, sink_logits: T, out: T, lse: T, count: T, tokens: T, heads: T,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    query, channels = tl.program_id(0), tl.arange(0, padded(WIDTH))[None, :]
    row_max, row_sum = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    total = tl.zeros((1, padded(WIDTH)), tl.float32)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        part = query.to(tl.int64) * count + index
        logs = tl.load(part_lse + part, index < count, -float("inf"))
        x = tl.load(parts + part[:, None] * WIDTH + channels, (index < count)[:, None] & (channels < WIDTH), 0.0)
        total, row_max, row_sum = add_partials(x, logs, total, row_max, row_sum)
    place, value = final_lse(query, tokens, heads, row_max, row_sum)
    tl.store(lse + place, value)
    divisor = row_sum
    if sink_logits is not None:
        divisor += tl.exp2(tl.load(sink_logits + query % heads).to(tl.float32) * LOG2E - row_max)
    result = rounded(total * tl.where(row_sum == 0, 0.0, 1.0 / divisor), out.dtype.element_ty)
    tl.store(out + query.to(tl.int64) * WIDTH + channels, result, channels < WIDTH)
