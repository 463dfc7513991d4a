"""A decode step's attention over the sinks, the recent tokens and the chunk's own."""

import triton
import triton.language as tl

from .addresses import position_in, residual_pointers
from .common import LOG2E, LOWEST, T, capped, load_vectors, padded, product, visible
from .online import store_partial, weigh
from .queries import load_queries


@triton.jit
def attend_residual(
    state: T, queries: T, k: T, v: T, partials: T, stride: T, head: T, length: T, quantized_end: T, start: T, stop: T,
    with_chunk: T, scale: T, softcap: T, SPEC: tl.constexpr, GROUP: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Write one partial, for these residual slots."""
    rows: tl.constexpr = PLAN.rows
    width: tl.constexpr = padded(SPEC.v.dim)
    count, first = queries.real, queries.first
    q, indices, exists, positions = load_queries(queries, head, SPEC, GROUP, rows, padded(SPEC.k.dim))
    row_max = tl.full((rows,), LOWEST, tl.float32)
    row_sum = tl.zeros((rows,), tl.float32)
    out = tl.zeros((width, rows), tl.float32)
    q, index = tl.trans(q), tl.arange(0, 16)
    if k is not None:
        if with_chunk:
            sequence, real = head // SPEC.heads, index < count
            new_keys = load_vectors(k, sequence, head % SPEC.heads, index, real, SPEC.k.dim, q.shape[0])
            new_values = tl.trans(load_vectors(v, sequence, head % SPEC.heads, index, real, SPEC.v.dim, width))
            row_max, row_sum, out = _add(
                q, new_keys, new_values, positions, length + index, row_max, row_sum, out, scale, softcap, SPEC
            )
    slots: tl.constexpr = SPEC.sinks + SPEC.recent
    if slots > 0:
        for tile in range(start, tl.minimum(stop, slots), 16):
            held = position_in(tile + index, length, SPEC.sinks, slots)
            live = (held >= 0) & ((held < SPEC.sinks) | (held >= quantized_end))
            if SPEC.window > 0:
                live = live & ((first - held < SPEC.window) | (held < SPEC.pinned))
            key_pointers, key_mask = residual_pointers(state, state.k, head, tile + index, SPEC, SPEC.k.dim)
            value_pointers, value_mask = residual_pointers(state, state.v, head, tile + index, SPEC, SPEC.v.dim)
            keys = tl.load(key_pointers, live[:, None] & key_mask, 0.0)
            values = tl.load(tl.trans(value_pointers), tl.trans(live[:, None] & value_mask), 0.0)
            row_max, row_sum, out = _add(
                q, keys, values, positions, tl.where(live, held, -1), row_max, row_sum, out, scale, softcap, SPEC
            )
    store_partial(partials + indices * stride, exists, out, row_max, row_sum, SPEC.v.dim)


@triton.jit
def _add(
    q: T,
    keys: T,
    values: T,
    positions: T,
    held: T,
    row_max: T,
    row_sum: T,
    out: T,
    scale: T,
    softcap: T,
    SPEC: tl.constexpr,
) -> T:
    logits = capped(product(keys, q, tl.zeros((keys.shape[0], q.shape[1]), tl.float32)) * scale, softcap) * LOG2E
    weights, decay, row_max, row_sum = weigh(
        tl.where(visible(positions[None, :], held[:, None], SPEC), logits, -float("inf")), row_max, row_sum
    )
    return row_max, row_sum, product(values, weights.to(values.dtype), out * decay[None, :])
