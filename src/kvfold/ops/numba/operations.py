"""Tensors to addresses and back. Each function has a twin of the same name in `ops.reference`."""

import math

import torch
from torch import Tensor

from .. import reference
from ..state import EXACT, Attended, Bounds, Chunk, Sequences, Softmax, Storage
from . import launching
from .attend import Call
from .launching import ATTEND, MERGE, STORE, launch, threads_for
from .memory import describe_layer, tokens_like
from .plans import plan_of, scratch
from .records import record, record_layer

# Rough nanoseconds to pack or unpack one channel.
PACKING = 3
_CPU = torch.device("cpu")


def step(
    storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, bounds: Bounds, write_kv: bool
) -> Attended:
    q, k, v, counts, ragged = chunk = chunk if chunk.counts is None else _dense(chunk)
    assert q is not None
    spec, layer = storage.spec, record_layer(storage, sequences, bounds.limit)
    is_dense, call, heads, floats, nanoseconds, shape, strides = plan_of(
        (q.dtype, q.shape, q.stride()), None if k is None else (k.dtype, k.shape, k.stride()),
        None if v is None else (v.dtype, v.shape, v.stride()), sequences.lengths.shape[0], spec.heads, spec.v.dim,
        None if ragged is None else ragged.most, softmax.scale, softmax.softcap,
    )  # fmt: skip
    if not is_dense:
        return step(storage, sequences, _dense(chunk), softmax, bounds, write_kv)
    threads = splits = threads_for(nanoseconds * min(bounds.longest, layer.fields.capacity))
    # Uneven heads give every thread a range of every head. Even ones are cut until the threads get about as many.
    if threads > 1 and sequences.even_heads:
        splits = min(threads // math.gcd(heads, threads), -(-4 * threads // heads))
    partials, out = scratch(splits * floats), torch.empty_strided(shape, strides, dtype=torch.float32, device=_CPU)
    lse = out.new_zeros(shape[0], shape[2], shape[1]).transpose(1, 2) if softmax.returns_lse else None
    if ragged is not None:  # no job writes the columns that belong to no sequence
        out.zero_()
    sink_logits = None if softmax.sink_logits is None else softmax.sink_logits.float()
    starts = None if ragged is None else ragged.starts
    places = _places(q, k, v, starts, counts, partials, sink_logits, out, lse)
    if threads == 1:
        launch(launching.step, heads, 1, layer.at, call.at, 1, places, ATTEND | MERGE | STORE * write_kv)
    else:
        launch(launching.step, heads * splits, threads, layer.at, call.at, splits, places, ATTEND)
        threads = threads_for(out.numel() * PACKING)
        launch(launching.step, heads, threads, layer.at, call.at, splits, places, MERGE | STORE * write_kv)
    return Attended(out if q.dtype is torch.float32 else out.to(q.dtype), lse)


def store(storage: Storage, sequences: Sequences, chunk: Chunk, bounds: Bounds) -> None:
    layer, kv_heads = record_layer(storage, sequences, bounds.limit), storage.spec.heads
    q, k, v, counts, ragged = chunk = _dense(chunk if layer.fields.measures else Chunk(None, *chunk[1:]))
    assert k is not None and v is not None
    heads, group = len(sequences.lengths) * kv_heads, 0 if q is None else q.shape[1] // kv_heads
    queries, keys, values = (tokens_like(x.dtype, x.shape[3], 0, x.stride(), 0) for x in (k if q is None else q, k, v))
    call = record(Call(queries, keys, values, 1, 0, chunk.tokens, group, heads))
    places = _places(q, k, v, None if ragged is None else ragged.starts, counts, None, None, None, None)
    launch(launching.step, heads, threads_for(2 * k.numel() * PACKING), layer.at, call.at, 0, places, STORE)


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


def _places(*tensors: Tensor | None) -> tuple[int, ...]:
    """In the order that `call_at` reads them."""
    return tuple([0 if x is None else x.data_ptr() for x in tensors])


def _dense(chunk: Chunk) -> Chunk:
    q, k, v = (x if x is None or x.stride(3) == 1 else x.contiguous() for x in chunk[:3])
    return Chunk(q, k, v, None if chunk.counts is None else chunk.counts.int().contiguous(), chunk.ragged)
