"""Attention in fp32, a block of keys at a time, merged by log-sum-exp."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..addresses import (
    capacity_of,
    counts_of,
    entries,
    first_query,
    lengths_of,
    position_in,
    quantized_end,
    residual_positions,
    run_of,
    take,
    visible,
)
from ..pooled import PooledDraw
from ..sketch import Draw, Fetched
from ..state import Attended, Bounds, Chunk, Partial, Sequences, Side, Softmax, Spec, Storage
from . import codecs, stats
from .codecs import Vectors
from .draw import chance_of, slots_of
from .pooled import chances_of
from .ragged import rectangular, to_flat, to_rows
from .store import store
from .unpack import packed_at

# Elements in one block of logits, or of decoded keys.
BLOCK_ELEMENTS = 2**20


class _Block(NamedTuple):
    """Some packed tokens."""

    keys: codecs.Packed
    values: codecs.Packed
    positions: Tensor
    bias: Tensor | None = None  # added to their logits


def step(
    storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, bounds: Bounds, write_kv: bool
) -> Attended:
    return _step(storage, sequences, chunk, softmax, bounds, write_kv, _all_slots(storage, sequences, bounds))


def step_drawn(
    storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, bounds: Bounds, write_kv: bool,
    drawn: Draw, fetched: Fetched | None,
) -> Attended:  # fmt: skip
    blocks = _drawn_slots(storage, sequences, drawn, fetched)
    return _step(storage, sequences, chunk, softmax, bounds, write_kv, blocks)


def step_pooled(storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, drawn: PooledDraw) -> Attended:
    blocks = _all_slots(storage, sequences, Bounds(), chances_of(drawn, capacity_of(storage, sequences)))
    return _step(storage, sequences, chunk, softmax, Bounds(), False, blocks)


def _all_slots(
    storage: Storage, sequences: Sequences, bounds: Bounds, chances: Tensor | None = None
) -> Iterator[_Block]:
    spec, end, capacity = storage.spec, quantized_end(storage.spec, sequences), capacity_of(storage, sequences)
    for slots in slices(min(bounds.longest, capacity), _block_size(spec, sequences)):
        held = position_in(_arange(slots, end), lengths_of(sequences), spec.pinned, capacity)
        keys, values = (_slice(storage, sequences, side, slots) for side in (storage.k, storage.v))
        held = torch.where((held >= spec.sinks) & (held < end), held, -1)
        if chances is None:
            yield _Block(keys, values, held)
        else:
            yield _Block(
                keys, values, torch.where(chances[..., slots] > 0, held, -1), -chances[:, :, None, slots].log()
            )


def _drawn_slots(storage: Storage, sequences: Sequences, drawn: Draw, fetched: Fetched | None) -> Iterator[_Block]:
    slots, bias = slots_of(drawn).flatten(2), -chance_of(drawn.picks).flatten(2).log()
    for part in slices(slots.shape[2], _block_size(storage.spec, sequences)):
        own = slots[:, :, part]
        if own.is_cpu and own.max() < 0:
            continue
        sides = [packed_at(storage, sequences, side, own.clamp(min=0)) for side in (storage.k, storage.v)]
        if fetched is not None:
            lines = torch.where(own < 0, -1, fetched.lines.flatten(2)[:, :, part])
            sides = [_buffered(x, side, lines) for x, side in zip(sides, fetched.buffer[2:4], strict=True)]
        yield _Block(sides[0], sides[1], own, bias[:, :, None, part])


def _buffered(packed: codecs.Packed, copies: Side, lines: Tensor) -> codecs.Packed:
    def either(x: Tensor | None, copy: Tensor | None) -> Any:
        return None if x is None or copy is None else torch.where(lines[..., None] < 0, x, take(copy, None, lines))

    return either(packed[0], copies.codes), either(packed[1], copies.scales), either(packed[2], copies.zeros)


def _block_size(spec: Spec, sequences: Sequences) -> int:
    return max(BLOCK_ELEMENTS // (sequences.lengths.shape[0] * spec.heads * spec.k.dim), 64)


def _step(
    storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, bounds: Bounds, write_kv: bool,
    blocks: Iterator[_Block],
) -> Attended:  # fmt: skip
    spec, given, chunk = storage.spec, chunk, rectangular(chunk)
    q, k, v = chunk[:3]
    assert q is not None and given.q is not None
    tokens = q.shape[2]
    positions = run_of(first_query(sequences, chunk), tokens, counts_of(chunk))
    queries, measured = _fold(q.float() * softmax.scale, spec), stats.of(storage, sequences)

    # The queries are rotated as the keys were, so that no key has to be rotated back.
    rotated, shift = stats.enter_queries(queries, measured, spec.k)
    total = _empty(queries, spec)
    for block in blocks:
        keys, values = codecs.factor(block.keys, spec.k), codecs.factor(block.values, spec.v)
        seen = visible(positions, block.positions, spec)
        total = merge(total, _attend(rotated, keys, values, seen, softmax, shift, block.bias))
    total = Partial(stats.leave(total.out, measured, spec.v, is_key=False), total.lse)

    exact = [] if k is None or v is None else [(k, v, positions)]
    if storage.k.residual is not None and storage.v.residual is not None:
        k, v = (entries(x, sequences.residual_index) for x in (storage.k.residual, storage.v.residual))
        exact.append((k, v, residual_positions(spec, sequences)))
    if exact:
        k, v, held = (torch.cat(x, 2) for x in zip(*exact, strict=True))
        seen = visible(positions, held, spec)
        total = merge(total, _attend(queries, Vectors(k.float()), Vectors(v.float()), seen, softmax))

    total = _unfold(total, tokens)
    if softmax.sink_logits is not None:
        total = merge(total, Partial(q.new_zeros(()), softmax.sink_logits.float()[:, None]))
    if write_kv:
        store(storage, sequences, chunk, bounds)
    out, lse = (to_flat(x, given.ragged, given.q.shape[2]) for x in total)
    return Attended(out.to(q.dtype), lse if softmax.returns_lse else None)


def attend_segment(
    spec: Spec, chunk: Chunk, segment: tuple[Tensor, Tensor] | None, spans: Tensor, softmax: Softmax, total: Partial
) -> Partial:
    ragged, flat_tokens, chunk = chunk.ragged, total.lse.shape[2], rectangular(chunk)
    q, (k, v), total = chunk.q, segment or chunk[1:3], Partial._make(to_rows(x, ragged) for x in total)
    assert q is not None and k is not None and v is not None
    batch, heads, tokens, _ = q.shape
    first_query, first_key, end = spans.split(1, 2)
    query_positions, key_positions = (
        run_of(first_query, tokens, counts_of(chunk)),
        run_of(first_key, k.shape[2], end - first_key),
    )
    # Queries and keys are both cut, so a block of logits has a fixed size whatever the lengths.
    size = max(int((BLOCK_ELEMENTS / (batch * heads)) ** 0.5), 16)
    parts = []
    for rows in slices(tokens, size):
        queries = _fold(q[:, :, rows].float() * softmax.scale, spec)
        part = Partial(total.out[:, :, rows], total.lse[:, :, rows])
        for columns in slices(k.shape[2], size) if segment else _own_columns(rows, spec, size):
            seen = visible(query_positions[:, :, rows], key_positions[:, :, columns], spec)
            if seen.is_cpu and not seen.any():
                continue
            more = _attend(queries, Vectors(k[:, :, columns].float()), Vectors(v[:, :, columns].float()), seen, softmax)
            part = merge(part, _unfold(more, rows.stop - rows.start))
        parts.append(part)
    return Partial._make(to_flat(torch.cat(x, 2), ragged, flat_tokens) for x in zip(*parts, strict=True))


def _own_columns(rows: slice, spec: Spec, size: int) -> Iterator[slice]:
    """Those of a chunk's own keys that these queries may see, so that a window makes the time linear."""
    start = max(rows.start - spec.window + 1, 0) if spec.window else 0
    yield from slices(min(spec.pinned, start), size)
    yield from slices(rows.stop, size, start)


def _attend(
    q: Tensor, k: Vectors, v: Vectors, seen: Tensor, softmax: Softmax, shift: Tensor | float = 0.0,
    bias: Tensor | None = None,
) -> Partial:  # fmt: skip
    live = seen.any(2)[..., None]
    if q.requires_grad:  # autograd keeps the keys, which may be views of slots that are about to be written
        k = Vectors._make(x if x is None else torch.where(live, x, 0) for x in k)
    logits = q @ k.codes.mT
    logits = logits + shift if k.scale is None else logits * k.scale.mT + shift
    if k.offset is not None:
        logits = logits + q.sum(-1, keepdim=True) * k.offset.mT
    if softmax.softcap is not None:
        logits = (logits / softmax.softcap).tanh() * softmax.softcap
    if bias is not None:
        logits = logits + bias
    logits = torch.where(seen[:, :, None], logits.unflatten(2, (-1, seen.shape[2])), -torch.inf).flatten(2, 3)
    row_max = logits.detach().amax(-1, keepdim=True).nan_to_num(neginf=0)
    weights = (logits - row_max).exp()
    row_sum = weights.sum(-1, keepdim=True)
    # A dead slot may hold NaN, which a weight of zero would not hide.
    if v.scale is None:
        out = weights @ torch.where(live, v.codes, 0)
    else:
        out = (weights * torch.where(live, v.scale, 0).mT) @ v.codes
    if v.offset is not None:
        out = out + weights @ torch.where(live, v.offset, 0)
    lse = torch.where(row_sum == 0, -torch.inf, row_max + row_sum.clamp(min=1).log())
    return Partial(out / row_sum.clamp(min=1), lse[..., 0])


def merge(a: Partial, b: Partial) -> Partial:
    row_max = torch.maximum(a.lse, b.lse).detach().nan_to_num(neginf=0)
    left, right = (a.lse - row_max).exp(), (b.lse - row_max).exp()
    row_sum = left + right
    out = (a.out * left[..., None] + b.out * right[..., None]) / row_sum.clamp(min=1)[..., None]
    return Partial(out, torch.where(row_sum == 0, -torch.inf, row_max + row_sum.clamp(min=1).log()))


def _empty(queries: Tensor, spec: Spec) -> Partial:
    rows = queries.shape[:3]
    return Partial(queries.new_zeros(*rows, spec.v.dim), queries.new_full(rows, -torch.inf))


def _fold(q: Tensor, spec: Spec) -> Tensor:
    """Stack a group's query heads along the tokens, so that each key is read once."""
    return q.reshape(q.shape[0], spec.heads, -1, q.shape[3])


def _unfold(part: Partial, tokens: int) -> Partial:
    batch, _, _, dim = part.out.shape
    return Partial(part.out.reshape(batch, -1, tokens, dim), part.lse.reshape(batch, -1, tokens))


def _slice(storage: Storage, sequences: Sequences, side: Side, slots: slice) -> codecs.Packed:
    if sequences.table is not None:
        return packed_at(storage, sequences, side, _arange(slots, side.codes).expand(len(sequences.table), 1, -1))
    scales, zeros = (None if x is None else x[:, :, slots] for x in (side.scales, side.zeros))
    return side.codes[:, :, slots], scales, zeros


def _arange(span: slice, like: Tensor) -> Tensor:
    return torch.arange(span.start, span.stop, device=like.device)


def slices(stop: int, size: int, start: int = 0) -> Iterator[slice]:
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))
