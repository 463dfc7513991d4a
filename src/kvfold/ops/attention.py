"""Choose how a write attends, and run that on a back end. `KVLayer` and the plugin for vLLM both call `attend`."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from . import reference, sparse_prefill
from .addresses import (
    capacity_of,
    counts_of,
    first_query,
    history_positions,
    history_ranges,
    is_viewable,
    lengths_of,
    narrowed,
    run_of,
    visible,
)
from .backend import Backend
from .blocks import Prefill
from .flash import Flash, attend_flat
from .gradients import tracked, without_backward
from .segments import segment_tokens, views_of
from .sketch import Buffer, Sketch
from .state import EXACT, MAX_DECODE_TOKENS, Attended, Bounds, Chunk, Partial, Ragged, Sequences, Softmax, Spec, Storage

# The largest mask that is built for SDPA.
MASK_ELEMENTS = 2**23


class Sparsity(NamedTuple):
    """What a call may skip, and where offloaded records are."""

    sketch: Sketch | None = None  # for a decode step of one token, which then reads only drawn tokens
    prefill: Prefill | None = None  # for part of a prompt, whose queries then read only drawn blocks
    buffer: Buffer | None = None  # if the storage is in host memory


DENSE = Sparsity()


def attend(
    backend: Backend, storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, bounds: Bounds,
    write_kv: bool, sparsity: Sparsity = DENSE, flash: Flash | None = None,
) -> Attended:  # fmt: skip
    """Attend the history and the chunk's own tokens, which are seen exact. With `write_kv`, then store them.

    `ops.state` describes the arguments. docs/architecture.md has a table of the ways that this chooses between. A
    `flash` serves a flat chunk of long writes, and gives no log-sum-exp.
    """
    (q, k, v, counts, ragged), (sketch, prefill, buffer) = chunk, sparsity
    assert q is not None
    needs_grad = torch.is_grad_enabled() and tracked(q, k, v, softmax.sink_logits)
    if needs_grad and backend is not reference:
        with torch.no_grad():
            out, lse = attend(backend, storage, sequences, chunk, softmax, bounds, write_kv, sparsity, flash)
        return Attended(without_backward(out, needs_grad), lse)
    if sketch is not None:
        drawn = backend.draw(storage, sequences, sketch, chunk, softmax, bounds)
        fetched = None if buffer is None else backend.fetch(buffer, drawn)
        return backend.step_drawn(storage, sequences, chunk, softmax, bounds, write_kv, drawn, fetched)
    if torch.compiler.is_exporting():  # the one way that has no branch on the number of tokens
        return backend.step(storage, sequences, chunk, softmax, bounds, write_kv)

    spec, tokens = storage.spec, q.shape[2] if ragged is None else ragged.most
    if tokens == 1 and spec.k.kind != EXACT:
        return backend.step(storage, sequences, chunk, softmax, bounds, write_kv)
    may_use_sdpa = k is not None and ragged is None and (backend.PREFERS_SDPA or tokens > MAX_DECODE_TOKENS)
    fits_sdpa, end, lse = may_use_sdpa and _suits_sdpa(q, spec, softmax), bounds.longest + tokens, None
    sees_all = not spec.window or end <= spec.window
    is_plain_step = tokens == 1 and write_kv and sees_all and bounds.shortest == bounds.longest and counts is None
    if prefill is not None and sparse_prefill.gains(prefill, tokens, bounds):
        out, lse = sparse_prefill.attend_sparsely(backend, storage, sequences, chunk, softmax, bounds, prefill, buffer)
    elif flash is not None:
        out = attend_flat(backend, storage, sequences, chunk, softmax, flash)
    elif fits_sdpa and sees_all and bounds.longest == 0 and tokens > 1:
        assert k is not None and v is not None
        out = sdpa(q, k, v, is_causal=True, scale=softmax.scale, enable_gqa=True)
    elif fits_sdpa and is_plain_step and not needs_grad and is_viewable(storage, sequences):
        # The very call that a full cache makes, so that the result has the same bits.
        backend.store(storage, sequences, chunk, bounds)
        keys, values = storage.k.codes[:, :, :end], storage.v.codes[:, :, :end]
        return Attended(sdpa(q, keys, values, scale=softmax.scale, enable_gqa=True), None)
    elif tokens <= MAX_DECODE_TOKENS:
        return backend.step(storage, sequences, chunk, softmax, bounds, write_kv)
    elif ragged is not None and ragged.steps[1]:
        return _steps_apart(backend, storage, sequences, chunk, softmax, bounds, write_kv)
    elif fits_sdpa and backend.PREFERS_SDPA and _fits_one_mask(q, storage, sequences, bounds):
        out = _masked_sdpa(backend, storage, sequences, chunk, softmax, bounds)
    else:
        out, lse = _in_segments(backend, storage, sequences, chunk, softmax, bounds, buffer)
    if write_kv:
        backend.store(storage, sequences, chunk, bounds)
    return Attended(out, lse if softmax.returns_lse else None)


def _suits_sdpa(q: Tensor, spec: Spec, softmax: Softmax) -> bool:
    """Tell whether SDPA has a fused kernel for the call. Its other kernel builds all the logits."""
    is_plain = softmax.softcap is None and softmax.sink_logits is None and not softmax.returns_lse
    is_fused = q.is_cpu or (q.is_cuda and q.dtype != torch.float32 and spec.k.dim <= 256)
    return is_plain and is_fused and spec.k.dim == spec.v.dim and q.stride(3) == 1


def _fits_one_mask(q: Tensor, storage: Storage, sequences: Sequences, bounds: Bounds) -> bool:
    held = min(bounds.longest, capacity_of(storage, sequences))
    is_small = held <= segment_tokens(q, storage.spec, sequences)
    is_small &= q.shape[0] * q.shape[2] * (held + q.shape[2]) <= MASK_ELEMENTS
    return q.is_cpu and sequences.even_heads and is_small


def _masked_sdpa(
    backend: Backend, storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, bounds: Bounds
) -> Tensor:
    q, k, v = chunk[:3]
    assert q is not None and k is not None and v is not None
    held, new = history_positions(storage, sequences, bounds), run_of(lengths_of(sequences), q.shape[2], None)
    keys, values = backend.unpack(storage, sequences, held, q.dtype)
    mask = visible(new, torch.cat([held, new], 2), storage.spec)
    return sdpa(q, torch.cat([keys, k], 2), torch.cat([values, v], 2), mask, scale=softmax.scale, enable_gqa=True)


def _in_segments(
    backend: Backend, storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, bounds: Bounds,
    buffer: Buffer | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Decode the history a segment at a time. With many queries, that costs little beside the products."""
    q, spec, tokens = chunk.q, storage.spec, chunk.tokens
    assert q is not None
    first, counts = first_query(sequences, chunk), counts_of(chunk)
    lse = q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
    if softmax.sink_logits is not None:
        lse = softmax.sink_logits.float()[:, None].expand_as(lse).contiguous()
    total = Partial(lse.new_zeros(*lse.shape, spec.v.dim), lse)

    size = segment_tokens(q, spec, sequences)
    for start, end, most in history_ranges(storage, sequences, bounds, first, tokens if chunk.k is None else 0):
        for offset, view in zip(range(0, most, size), views_of(storage, sequences, buffer, size, most), strict=True):
            # Few operations, since their launches set the pace of a short write.
            width, begin = min(size, most - offset), start + offset if offset else start
            stop = end.clamp(begin, begin + width)
            positions = begin + torch.arange(width, dtype=begin.dtype, device=q.device)
            spans = torch.cat([first, begin, stop], 2)
            segment = backend.unpack(*view, positions.masked_fill_(positions >= stop, -1), q.dtype)
            total = backend.attend_segment(spec, chunk, segment, spans, softmax, total)
            del segment  # before the next one is decoded
    if chunk.k is not None:
        spans = torch.cat([first, first, first + (tokens if counts is None else counts)], 2)
        total = backend.attend_segment(spec, chunk, None, spans, softmax, total)
    return total.out.to(q.dtype), total.lse


def _steps_apart(
    backend: Backend, storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, bounds: Bounds,
    write_kv: bool,
) -> Attended:  # fmt: skip
    """Split a mixed batch in two, so that only the long writes' history is decoded, and not the decode steps'."""
    assert chunk.ragged is not None
    starts, counts, most, (steps, tokens, step_most) = chunk.ragged
    halves = (
        (slice(steps), slice(tokens), Ragged(starts[:steps], counts[:steps], step_most)),
        (slice(steps, None), slice(tokens, None), Ragged(starts[steps:] - tokens, counts[steps:], most)),
    )
    results = []
    for span, columns, ragged in halves:
        q, k, v = (None if x is None else x[:, :, columns] for x in chunk[:3])
        half = Chunk(q, k, v, ragged.counts, ragged)
        results.append(attend(backend, *narrowed(storage, sequences, span), half, softmax, bounds, write_kv))
    outs, lses = zip(*results, strict=True)
    return Attended(torch.cat(outs, 2), torch.cat(lses, 2) if softmax.returns_lse else None)
