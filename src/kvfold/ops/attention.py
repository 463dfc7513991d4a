"""Attention of one call: pick the way that suits its length, and run it on a back end."""

from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from . import reference
from .addresses import chunk_positions, first_query, history_positions, history_ranges, is_viewable, visible
from .gradients import tracked, without_backward
from .state import FEW, Bounds, Chunk, Partial, Softmax, Spec, State

# The most history that is decoded at once.
BLOCK_BYTES = 2**26
# The largest mask that is built for SDPA.
MASK_ELEMENTS = 2**23


def attend(
    backend: ModuleType, state: State, spec: Spec, chunk: Chunk, softmax: Softmax, bounds: Bounds, write_kv: bool
) -> Tensor:
    """Attend the history and the chunk's own tokens; then, with `write_kv`, store them."""
    q, k, v, counts = chunk
    assert q is not None
    needs_grad = tracked(q, k, v, softmax.sink_logits)
    if needs_grad and backend is not reference:
        with torch.no_grad():
            out = attend(backend, state, spec, chunk, softmax, bounds, write_kv)
        return without_backward(out, needs_grad)
    if torch.compiler.is_exporting():  # the one way that has no branch on the number of tokens
        return backend.step(state, spec, chunk, softmax, bounds, write_kv)

    tokens, end = q.shape[2], bounds.longest + q.shape[2]
    prefers_sdpa = not backend.__name__.endswith("triton")
    fits_sdpa = k is not None and (prefers_sdpa or tokens > FEW) and _suits_sdpa(q, spec, softmax)
    sees_all = not spec.window or end <= spec.window
    is_dense = sees_all and bounds.shortest == bounds.longest and counts is None
    if fits_sdpa and sees_all and bounds.longest == 0 and tokens > 1:
        assert k is not None and v is not None
        out = sdpa(q, k, v, is_causal=True, scale=softmax.scale, enable_gqa=True)
    elif fits_sdpa and is_dense and tokens == 1 and is_viewable(spec) and write_kv and not needs_grad:
        # The very call that a full cache makes, so that the result has the same bits.
        backend.store(state, spec, chunk, bounds)
        keys, values = state.k.codes[:, :, :end], state.v.codes[:, :, :end]
        return sdpa(q, keys, values, scale=softmax.scale, enable_gqa=True)
    elif tokens <= FEW:
        return backend.step(state, spec, chunk, softmax, bounds, write_kv)
    elif fits_sdpa and prefers_sdpa and _fits_one_mask(q, state, spec, bounds):
        out = _masked_sdpa(backend, state, spec, chunk, softmax, bounds)
    else:
        out = _in_blocks(backend, state, spec, chunk, softmax, bounds)
    if write_kv:
        backend.store(state, spec, chunk, bounds)
    return out


def _suits_sdpa(q: Tensor, spec: Spec, softmax: Softmax) -> bool:
    """Whether SDPA has a fused kernel for the call. Its other kernel builds all the logits."""
    is_plain = softmax.softcap is None and softmax.sink_logits is None and spec.k.dim == spec.v.dim
    return is_plain and q.stride(3) == 1 and (q.is_cpu or (q.is_cuda and q.dtype != torch.float32))


def _block_tokens(q: Tensor, spec: Spec) -> int:
    return max(BLOCK_BYTES // (q.shape[0] * spec.heads * (spec.k.dim + spec.v.dim) * q.element_size()), 256)


def _fits_one_mask(q: Tensor, state: State, spec: Spec, bounds: Bounds) -> bool:
    held = min(bounds.longest, state.capacity)
    return (
        q.is_cpu and held <= _block_tokens(q, spec) and q.shape[0] * q.shape[2] * (held + q.shape[2]) <= MASK_ELEMENTS
    )


def _masked_sdpa(
    backend: ModuleType, state: State, spec: Spec, chunk: Chunk, softmax: Softmax, bounds: Bounds
) -> Tensor:
    q, k, v, _ = chunk
    assert q is not None and k is not None and v is not None
    held, new = history_positions(state, spec, bounds), chunk_positions(state.lengths, q.shape[2], None)
    keys, values = backend.unpack(state, spec, held, q.dtype)
    mask = visible(new, torch.cat([held, new], 1), spec)[:, None]
    return sdpa(q, torch.cat([keys, k], 2), torch.cat([values, v], 2), mask, scale=softmax.scale, enable_gqa=True)


def _in_blocks(backend: ModuleType, state: State, spec: Spec, chunk: Chunk, softmax: Softmax, bounds: Bounds) -> Tensor:
    """Decode the history a block at a time. With many queries, that costs little beside the products."""
    q, k, v, counts = chunk
    assert q is not None
    rows, tokens = q.shape[:3], q.shape[2]
    first = first_query(state, tokens, counts, stored=k is None)
    lse = q.new_full(rows, -torch.inf, dtype=torch.float32)
    if softmax.sink_logits is not None:
        lse = softmax.sink_logits.float()[:, None].expand(rows).contiguous()
    total = Partial(lse.new_zeros(*rows, spec.v.dim), lse)

    size = _block_tokens(q, spec)
    for start, end, most in history_ranges(state, spec, bounds, first, tokens if k is None else 0):
        for offset in range(0, most, size):
            count = (end - start - offset).clamp(0, min(size, most - offset))
            positions = chunk_positions(start + offset, min(size, most - offset), count[:, 0])
            spans = torch.cat([first, start + offset, start + offset + count], 1)
            keys, values = backend.unpack(state, spec, positions, q.dtype)
            total = backend.attend_block(spec, q, keys, values, spans, softmax, total)
            del keys, values  # before the next block is decoded
    if k is not None:
        spans = torch.cat([first, first, first + (tokens if counts is None else counts[:, None])], 1)
        total = backend.attend_block(spec, q, k, v, spans, softmax, total)
    return total.out.to(q.dtype)
