"""Dense and sparse decode: each program attends one stretch of the keys that a tile of queries shares."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...ops.triton.common import FUSED, LOG2E, T, count_of
from ...ops.triton.plans import processors
from ..record import Record, Selection
from . import plans
from .coded import attend_coded
from .decoded import attend_decoded
from .merge import final_lse, merge
from .pool import describe
from .stretch import Mode, Stretch
from .wide import attend_wide


def attend(
    q: Tensor, record: Record, selections: Sequence[Selection], scale: float, sink_logits: Tensor | None
) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _ = q.shape
    # A group is the queries that share their keys.
    groups, queries = (batch * tokens, heads) if selections[0].is_sparse else (batch, tokens * heads)
    plan = plans.plan_attention(record, selections[0].pool.scales is not None, queries, q.dtype, q.device)
    programs = groups * -(-queries // plan.rows)
    most = max(processors(q.device) * plan.resident // programs, 1)
    splits = [min(most, -(-x.capacity // plan.block)) for x in selections]
    total = sum(splits)

    out = parts = q.new_empty((batch, tokens, heads, record.value_width))
    lse = part_lse = q.new_empty((batch, heads, tokens), dtype=torch.float32)
    is_final = total == 1 and sink_logits is None
    if not is_final:
        parts = lse.new_empty((groups * queries, total, record.value_width))
        part_lse = lse.new_empty((groups * queries, total))
    q, first = q.contiguous(), 0
    for selection, count in zip(selections, splits, strict=True):
        pool, shape = describe(selection.pool, record)
        table, lengths, counts = (
            None if x is None else x.contiguous() for x in (selection.table, selection.lengths, selection.counts)
        )
        page_size = 0 if table is None or selection.is_sparse else selection.pool.codes.shape[1]
        mode = Mode(selection.is_sparse, selection.is_causal, page_size)
        attention_kernel[(programs, count)](
            q, pool, table, lengths, counts, parts, part_lse, tokens, heads, selection.capacity, selection.pool.slots,
            first, total, scale, shape, mode, is_final, plan, num_warps=plan.warps, num_stages=plan.stages, **FUSED,
        )  # fmt: skip
        first += count
    if not is_final:
        merge(parts, part_lse, sink_logits, out, lse)
    return out, lse


@triton.jit(do_not_specialize=["tokens", "heads", "capacity", "size", "first", "total"])
def attention_kernel(
    q: T, pool: T, table: T, lengths: T, counts: T, out: T, lse: T,
    tokens: T, heads: T, capacity: T, size: T, first: T, total: T, scale: T,
    SHAPE: tl.constexpr, MODE: tl.constexpr, FINAL: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Writes part `first + split` of `total` for each query; with `FINAL`, the results themselves."""
    queries = heads if MODE.sparse else tokens * heads
    group = tl.program_id(0) // tl.cdiv(queries, PLAN.rows)
    rows = tl.program_id(0) % tl.cdiv(queries, PLAN.rows) * PLAN.rows + tl.arange(0, PLAN.rows)
    query, exists = group.to(tl.int64) * queries + rows, rows < queries
    length = capacity if lengths is None else tl.load(lengths + (group // tokens if MODE.sparse else group))
    length = tl.minimum(tl.maximum(length, 0), 2**31 - 1).to(tl.int32)
    count = count_of(counts, group, tokens)
    last = tl.where(rows // heads < count, length - count + rows // heads, -1)
    # The stretch follows the row's own length, so a short row in a large cache costs little.
    length = tl.minimum(length, capacity)
    keys = tl.cdiv(tl.cdiv(length, tl.num_programs(1)), PLAN.block) * PLAN.block
    start = tl.program_id(1) * keys
    stretch = Stretch(group, start, tl.minimum(start + keys, length), last, capacity, size)

    part = query * total + first + tl.program_id(1)
    q += query[:, None] * (SHAPE.latent + SHAPE.rope)
    out += part[:, None] * (SHAPE.latent + SHAPE.rope * SHAPE.planar)
    if PLAN.coded:
        row_max, row_sum = attend_coded(q, out, exists[:, None], pool, table, stretch, scale * LOG2E, SHAPE, MODE, PLAN)
    elif PLAN.wide:
        row_max, row_sum = attend_wide(q, out, exists[:, None], pool, table, stretch, scale * LOG2E, SHAPE, MODE, PLAN)
    else:
        row_max, row_sum = attend_decoded(
            q, out, exists[:, None], pool, table, stretch, scale * LOG2E, SHAPE, MODE, PLAN
        )
    if FINAL:
        place, result = final_lse(query, tokens, heads, row_max, row_sum)
        tl.store(lse + place, result, exists)
    else:
        tl.store(lse + part, row_max + tl.log2(row_sum), exists)
