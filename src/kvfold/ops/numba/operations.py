"""Tensors to addresses and back. Each function has a twin of the same name in `ops.reference`."""

import math

import torch
from torch import Tensor

from .. import reference
from ..state import EXACT, Attended, Bounds, Chunk, Sequences, Softmax, Storage
from . import launching
from .attend import Call, quad_floats
from .launching import ATTEND, MERGE, STORE, launch, threads_for
from .memory import address, describe_layer, describe_tokens
from .records import record_of
from .runs import PADDED

# Rough nanoseconds for one channel: attended by four queries, and packed or unpacked.
ATTENDING, PACKING = 0.2, 3
_CPU = torch.device("cpu")


def step(
    storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, bounds: Bounds, write_kv: bool
) -> Attended:
    q, k, v, counts, ragged = chunk = _dense(chunk)
    assert q is not None
    spec, (outer, query_heads, columns, _) = storage.spec, q.shape
    tokens, dim = columns if ragged is None else ragged.most, spec.v.dim
    heads, group = sequences.lengths.shape[0] * spec.heads, query_heads // spec.heads
    layer = record_of(storage, sequences, bounds.limit)
    quads, width = -(-group * tokens // 4), -(-max(spec.k.dim, dim) // PADDED) * PADDED
    threads = threads_for(int(heads * min(bounds.longest, layer.capacity) * quads * 2 * width * ATTENDING))
    # Uneven heads give every thread a range of every head. Even ones are cut until the threads get about as many.
    splits = min(threads // math.gcd(heads, threads), -(-4 * threads // heads)) if sequences.even_heads else threads
    partials = torch.empty(heads * splits * quads * quad_floats(width), dtype=torch.float32, device=_CPU)
    # Tokens lie before heads. A view of that would be one more of torch's operations, each slow beside a short step.
    strides = columns * query_heads * dim, dim, query_heads * dim, 1
    out = torch.empty_strided((outer, query_heads, columns, dim), strides, dtype=torch.float32, device=_CPU)
    lse = out.new_zeros(outer, columns, query_heads).transpose(1, 2) if softmax.returns_lse else None
    if ragged is not None:
        out.zero_()
    sink_logits = None if softmax.sink_logits is None else softmax.sink_logits.float()
    call = Call(
        describe_tokens(q, ragged), describe_tokens(q if k is None else k, ragged),
        describe_tokens(q if v is None else v, ragged), int(k is not None), address(counts), tokens, group, heads,
        splits, width, partials.data_ptr(), address(sink_logits), out.data_ptr(), address(lse), softmax.scale,
        softmax.softcap or 0.0,
    )  # fmt: skip
    if threads == 1:
        launch(launching.step, heads, 1, layer.at, call, ATTEND | MERGE | STORE * write_kv)
    else:
        launch(launching.step, heads * splits, threads, layer.at, call, ATTEND)
        launch(launching.step, heads, threads, layer.at, call, MERGE | STORE * write_kv)
    return Attended(out if q.dtype is torch.float32 else out.to(q.dtype), lse)


def store(storage: Storage, sequences: Sequences, chunk: Chunk, bounds: Bounds) -> None:
    layer = record_of(storage, sequences, bounds.limit)
    q, k, v, counts, ragged = chunk = _dense(chunk if layer.measures else Chunk(None, *chunk[1:]))
    assert k is not None and v is not None
    heads, group = len(sequences.lengths) * k.shape[1], 0 if q is None else q.shape[1] // k.shape[1]
    queries, keys, values = (describe_tokens(x, ragged) for x in (k if q is None else q, k, v))
    call = Call(queries, keys, values, 1, address(counts), chunk.tokens, group, heads)
    launch(launching.step, heads, threads_for(2 * k.numel() * PACKING), layer.at, call, STORE)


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
    q, k, v, counts, ragged = chunk
    if (
        counts is None
        and (q is None or q.stride(3) == 1)
        and (k is None or v is None or k.stride(3) == v.stride(3) == 1)
    ):
        return chunk
    q, k, v = (x if x is None or x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    return Chunk(q, k, v, None if counts is None else counts.int().contiguous(), ragged)
