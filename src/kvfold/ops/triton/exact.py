"""A decode step's attention over the sinks, the recent tokens and the chunk's own."""

import triton
import triton.language as tl

from .common import LOG2E, LOWEST, T, capped, exact_pointers, load_vectors, padded, position_in, product, visible
from .online import store_part, weigh
from .queries import load_queries


@triton.jit
def attend_exact(
    state: T, queries: T, k: T, v: T, parts: T, stride: T, head: T, length: T, floor: T, start: T, stop: T,
    with_chunk: T, scale: T, softcap: T, SPEC: tl.constexpr, GROUP: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Write one part, for these slots of the exact buffer."""
    rows: tl.constexpr = PLAN.rows
    width: tl.constexpr = padded(SPEC.v.dim)
    count, first = queries.real, queries.first
    q, indices, exists, positions = load_queries(queries, head, SPEC, GROUP, rows, padded(SPEC.k.dim))
    top = tl.full((rows,), LOWEST, tl.float32)
    mass = tl.zeros((rows,), tl.float32)
    out = tl.zeros((width, rows), tl.float32)
    q, index = tl.trans(q), tl.arange(0, 16)
    if k is not None:
        if with_chunk:
            row, real = head // SPEC.heads, index < count
            new_keys = load_vectors(k, row, head % SPEC.heads, index, real, SPEC.k.dim, q.shape[0])
            new_values = tl.trans(load_vectors(v, row, head % SPEC.heads, index, real, SPEC.v.dim, width))
            top, mass, out = _add(
                q, new_keys, new_values, positions, length + index, top, mass, out, scale, softcap, SPEC
            )
    slots: tl.constexpr = SPEC.sinks + SPEC.recent
    if slots > 0:
        for tile in range(start, tl.minimum(stop, slots), 16):
            held = position_in(tile + index, length, SPEC.sinks, slots)
            live = (held >= 0) & ((held < SPEC.sinks) | (held >= floor))
            if SPEC.window > 0:
                live = live & ((first - held < SPEC.window) | (held < SPEC.pinned))
            key_pointers, key_mask = exact_pointers(state.k, head, tile + index, SPEC, SPEC.k.dim)
            value_pointers, value_mask = exact_pointers(state.v, head, tile + index, SPEC, SPEC.v.dim)
            keys = tl.load(key_pointers, live[:, None] & key_mask, 0.0)
            values = tl.load(tl.trans(value_pointers), tl.trans(live[:, None] & value_mask), 0.0)
            top, mass, out = _add(
                q, keys, values, positions, tl.where(live, held, -1), top, mass, out, scale, softcap, SPEC
            )
    store_part(parts + indices * stride, exists, out, top, mass, SPEC.v.dim)


@triton.jit
def _add(
    q: T, keys: T, values: T, positions: T, held: T, top: T, mass: T, out: T, scale: T, softcap: T, SPEC: tl.constexpr
) -> T:
    logits = capped(product(keys, q, tl.zeros((keys.shape[0], q.shape[1]), tl.float32)) * scale, softcap) * LOG2E
    weights, decay, top, mass = weigh(
        tl.where(visible(positions[None, :], held[:, None], SPEC), logits, -float("inf")), top, mass
    )
    return top, mass, product(values, weights.to(values.dtype), out * decay[None, :])
