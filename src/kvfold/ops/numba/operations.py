"""Tensors to addresses and back. Each function has a twin of the same name in `ops.reference`."""

import torch
from torch import Tensor

from .. import reference
from ..reference.store import settle_stats
from ..state import EXACT, Attended, Bounds, Chunk, Sequences, Softmax, Storage
from . import launching
from .attend import Call, quad_floats
from .launching import launch, threads_for
from .memory import Layer, address, describe_layer, describe_tokens
from .runs import PADDED

# Rough nanoseconds for one channel: attended by four queries, and packed or unpacked.
ATTENDING, PACKING = 0.2, 10


def step(
    storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, bounds: Bounds, write_kv: bool
) -> Attended:
    q, k, v, counts, ragged = chunk = _dense(chunk)
    assert q is not None
    spec, (outer, query_heads, columns, _), tokens = storage.spec, q.shape, chunk.tokens
    heads, group = len(sequences.lengths) * spec.heads, query_heads // spec.heads
    layer = describe_layer(storage, sequences, bounds.limit)
    quads, width = -(-group * tokens // 4), -(-max(spec.k.dim, spec.v.dim) // PADDED) * PADDED
    threads = threads_for(int(heads * min(bounds.longest, layer.capacity) * quads * 2 * width * ATTENDING))
    # Each thread takes a run of the jobs, so uneven heads give every thread a range of every head.
    splits = threads if not sequences.even_heads else 1 if heads % threads == 0 else -(-4 * threads // heads)
    partials = torch.empty(heads * splits * quads * quad_floats(width), dtype=torch.float32, device="cpu")
    make = partials.new_empty if ragged is None else partials.new_zeros
    out = make(outer, columns, query_heads, spec.v.dim)
    lse = make(outer, columns, query_heads) if softmax.returns_lse else None
    sink_logits = None if softmax.sink_logits is None else softmax.sink_logits.float()
    call = Call(
        describe_tokens(q, ragged), describe_tokens(q if k is None else k, ragged),
        describe_tokens(q if v is None else v, ragged), int(k is not None), address(counts), tokens, group, heads,
        splits, width, partials.data_ptr(), address(sink_logits), out.data_ptr(), address(lse), softmax.scale,
        softmax.softcap or 0.0,
    )  # fmt: skip
    launch(launching.attend, heads * splits, threads, layer, call)
    launch(launching.merge, heads, 1, layer, call)
    if write_kv:
        _store(storage, sequences, chunk, bounds, layer)
    return Attended(out.to(q.dtype).transpose(1, 2), None if lse is None else lse.transpose(1, 2))


def store(storage: Storage, sequences: Sequences, chunk: Chunk, bounds: Bounds) -> None:
    _store(storage, sequences, _dense(chunk), bounds, describe_layer(storage, sequences, bounds.limit))


def _store(storage: Storage, sequences: Sequences, chunk: Chunk, bounds: Bounds, layer: Layer) -> None:
    _, k, v, counts, ragged = chunk
    assert k is not None and v is not None
    settle_stats(storage, sequences, chunk, bounds)  # only for a sequence's first tokens
    launch(
        launching.store, len(sequences.lengths) * layer.heads, threads_for(2 * k.numel() * PACKING), layer,
        describe_tokens(k, ragged), describe_tokens(v, ragged), address(counts), chunk.tokens,
    )  # fmt: skip


def unpack(storage: Storage, sequences: Sequences, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    keys, values = (unpack_side(storage, sequences, positions, dtype, is_key) for is_key in (True, False))
    return keys, values


def unpack_side(storage: Storage, sequences: Sequences, positions: Tensor, dtype: torch.dtype, is_key: bool) -> Tensor:
    spec = storage.spec
    if spec.k.kind == EXACT:  # a plain gather
        return reference.unpack_side(storage, sequences, positions, dtype, is_key)
    (batch, listed, tokens), positions = positions.shape, positions.int().contiguous()
    out = positions.new_empty((batch, spec.heads, tokens, spec.k.dim if is_key else spec.v.dim), dtype=torch.float32)
    launch(
        launching.unpack, batch * spec.heads, threads_for(out.numel() * PACKING), describe_layer(storage, sequences, 0),
        positions.data_ptr(), spec.heads // listed, tokens, is_key, torch.finfo(dtype).max, out.data_ptr(),
    )  # fmt: skip
    return out.to(dtype)


def _dense(chunk: Chunk) -> Chunk:
    q, k, v = (x if x is None or x.stride(3) == 1 else x.contiguous() for x in chunk[:3])
    return Chunk(q, k, v, None if chunk.counts is None else chunk.counts.int().contiguous(), chunk.ragged)
