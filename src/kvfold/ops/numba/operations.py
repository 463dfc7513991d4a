"""Tensors to addresses and back. Each function has a twin of the same name in `ops.reference`."""

import torch
from torch import Tensor

from .. import reference
from ..reference.store import settle_frame
from ..state import EXACT, Bounds, Chunk, Softmax, Spec, State
from . import launching
from .attend import Call, quad_floats
from .launching import launch, threads_for
from .memory import Layer, address, describe_layer, describe_tokens

# Rough nanoseconds for one channel: attended by four queries, and packed or unpacked.
ATTENDING, PACKING = 0.2, 10


def step(state: State, spec: Spec, chunk: Chunk, softmax: Softmax, bounds: Bounds, write_kv: bool) -> Tensor:
    q, k, v, counts = chunk = _dense(chunk)
    assert q is not None
    batch, query_heads, tokens, _ = q.shape
    heads, group, layer = batch * spec.heads, query_heads // spec.heads, describe_layer(state, spec, bounds.limit)
    quads, width = -(-group * tokens // 4), -(-max(spec.k.dim, spec.v.dim) // 16) * 16
    threads = threads_for(int(heads * min(bounds.longest, layer.capacity) * quads * 2 * width * ATTENDING))
    splits = 1 if heads % threads == 0 else -(-4 * threads // heads)
    parts = torch.empty(heads * splits * quads * quad_floats(width), dtype=torch.float32, device="cpu")
    out = parts.new_empty(batch, tokens, query_heads, spec.v.dim)
    sink_logits = None if softmax.sink_logits is None else softmax.sink_logits.float()
    call = Call(
        describe_tokens(q), describe_tokens(q if k is None else k), describe_tokens(q if v is None else v),
        int(k is not None), address(counts), tokens, group, splits, width, parts.data_ptr(), address(sink_logits),
        out.data_ptr(), softmax.scale, softmax.softcap or 0.0,
    )  # fmt: skip
    launch(launching.attend, heads * splits, threads, layer, call)
    launch(launching.merge, heads, 1, layer, call)
    if write_kv:
        _store(state, spec, chunk, bounds, layer)
    return out.to(q.dtype).transpose(1, 2)


def store(state: State, spec: Spec, chunk: Chunk, bounds: Bounds) -> None:
    _store(state, spec, _dense(chunk), bounds, describe_layer(state, spec, bounds.limit))


def _store(state: State, spec: Spec, chunk: Chunk, bounds: Bounds, layer: Layer) -> None:
    _, k, v, counts = chunk
    assert k is not None and v is not None
    settle_frame(state, spec, chunk, bounds)  # only for a row's first tokens
    batch, heads, tokens, dim = k.shape
    threads = threads_for(batch * heads * tokens * 2 * dim * PACKING)
    launch(
        launching.store, batch * heads, threads, layer, describe_tokens(k), describe_tokens(v), address(counts), tokens
    )


def unpack(state: State, spec: Spec, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return unpack_side(state, spec, positions, dtype, True), unpack_side(state, spec, positions, dtype, False)


def unpack_side(state: State, spec: Spec, positions: Tensor, dtype: torch.dtype, is_key: bool) -> Tensor:
    if spec.k.kind == EXACT:  # a plain gather
        return reference.unpack_side(state, spec, positions, dtype, is_key)
    (batch, tokens), positions = positions.shape, positions.int().contiguous()
    out = positions.new_empty((batch, spec.heads, tokens, spec.k.dim if is_key else spec.v.dim), dtype=torch.float32)
    launch(
        launching.unpack, batch * spec.heads, threads_for(out.numel() * PACKING), describe_layer(state, spec, 0),
        positions.data_ptr(), tokens, is_key, torch.finfo(dtype).max, out.data_ptr(),
    )  # fmt: skip
    return out.to(dtype)


def _dense(chunk: Chunk) -> Chunk:
    q, k, v = (x if x is None or x.stride(3) == 1 else x.contiguous() for x in chunk[:3])
    return Chunk(q, k, v, None if chunk.counts is None else chunk.counts.int().contiguous())
