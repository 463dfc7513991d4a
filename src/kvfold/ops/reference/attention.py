"""Attention in fp32, a block of keys at a time, merged by log-sum-exp."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..addresses import chunk_positions, exact_floor, exact_positions, first_query, position_in, visible
from ..state import Bounds, Chunk, Partial, Side, Softmax, Spec, State
from . import codecs, frame
from .codecs import Vectors
from .store import store
from .unpack import packed_at

# Elements in one block of logits, or of decoded keys.
BLOCK_ELEMENTS = 2**20


def step(state: State, spec: Spec, chunk: Chunk, softmax: Softmax, bounds: Bounds, write_kv: bool) -> Tensor:
    """Attention of a few queries over what is held and the chunk. With `write_kv`, the chunk is then stored."""
    q, k, v, counts = chunk
    assert q is not None
    batch, _, tokens, _ = q.shape
    first = first_query(state, tokens, counts, stored=k is None)
    positions = chunk_positions(first, tokens, counts)
    queries = _fold(q.float() * softmax.scale, spec)
    floor = exact_floor(state, spec)

    # The queries go to the keys' frame, so that no key has to come back from it.
    turned, shift = frame.enter_queries(queries, state.frame, spec.k)
    total = _empty(queries, spec)
    size = max(BLOCK_ELEMENTS // (batch * spec.heads * spec.k.dim), 64)
    for slots in slices(min(bounds.longest, state.capacity), size):
        held = position_in(_arange(slots, q), state.lengths, spec.pinned, state.capacity)
        seen = visible(positions, torch.where((held >= spec.sinks) & (held < floor), held, -1), spec)
        keys = codecs.factor(_slice(state, spec, state.k, slots), spec.k)
        values = codecs.factor(_slice(state, spec, state.v, slots), spec.v)
        total = _merge(total, _attend(turned, keys, values, seen, softmax, shift))
    total = Partial(frame.leave(total.out, state.frame, spec.v, is_key=False), total.lse)

    exact = [] if k is None or v is None else [(k, v, positions)]
    if state.k.exact is not None and state.v.exact is not None:
        exact.append((state.k.exact, state.v.exact, exact_positions(state, spec)))
    if exact:
        k, v, held = (torch.cat(x, axis) for x, axis in zip(zip(*exact, strict=True), (2, 2, 1), strict=True))
        seen = visible(positions, held, spec)
        total = _merge(total, _attend(queries, Vectors(k.float()), Vectors(v.float()), seen, softmax))

    total = _unfold(total, tokens)
    if softmax.sink_logits is not None:
        total = _merge(total, Partial(q.new_zeros(()), softmax.sink_logits.float()[:, None]))
    if write_kv:
        store(state, spec, chunk, bounds)
    return total.out.to(q.dtype)


def attend_block(
    spec: Spec, q: Tensor, k: Tensor, v: Tensor, spans: Tensor, softmax: Softmax, total: Partial
) -> Partial:
    """Add a block of exact keys to `total`.

    `spans` is [batch, 3]: the position of the first query, of the first key, and past the last real key.
    """
    batch, heads, tokens, _ = q.shape
    key_positions = chunk_positions(spans[:, 1:2], k.shape[2], spans[:, 2] - spans[:, 1])
    # Queries and keys are both cut, so a block of logits has a fixed size whatever the lengths.
    size = max(int((BLOCK_ELEMENTS / (batch * heads)) ** 0.5), 16)
    parts = []
    for rows in slices(tokens, size):
        queries = _fold(q[:, :, rows].float() * softmax.scale, spec)
        part = Partial(total.out[:, :, rows], total.lse[:, :, rows])
        for columns in slices(k.shape[2], size):
            seen = visible(spans[:, :1] + _arange(rows, q), key_positions[:, columns], spec)
            if seen.is_cpu and not seen.any():
                continue
            more = _attend(queries, Vectors(k[:, :, columns].float()), Vectors(v[:, :, columns].float()), seen, softmax)
            part = _merge(part, _unfold(more, rows.stop - rows.start))
        parts.append(part)
    return Partial(torch.cat([p.out for p in parts], 2), torch.cat([p.lse for p in parts], 2))


def _attend(q: Tensor, k: Vectors, v: Vectors, seen: Tensor, softmax: Softmax, shift: Tensor | float = 0.0) -> Partial:
    live = seen.any(1)[:, None, :, None]
    if q.requires_grad:  # autograd keeps the keys, which may be views of slots that are about to be written
        k = Vectors._make(x if x is None else torch.where(live, x, 0) for x in k)
    logits = q @ k.codes.mT
    logits = logits + shift if k.scale is None else logits * k.scale.mT + shift
    if k.offset is not None:
        logits = logits + q.sum(-1, keepdim=True) * k.offset.mT
    if softmax.softcap is not None:
        logits = (logits / softmax.softcap).tanh() * softmax.softcap
    logits = torch.where(seen[:, None, None], logits.unflatten(2, (-1, seen.shape[1])), -torch.inf).flatten(2, 3)
    top = logits.detach().amax(-1, keepdim=True).nan_to_num(neginf=0)
    weights = (logits - top).exp()
    mass = weights.sum(-1, keepdim=True)
    # A dead slot may hold NaN, which a weight of zero would not hide.
    if v.scale is None:
        out = weights @ torch.where(live, v.codes, 0)
    else:
        out = (weights * torch.where(live, v.scale, 0).mT) @ v.codes
    if v.offset is not None:
        out = out + weights @ torch.where(live, v.offset, 0)
    lse = torch.where(mass == 0, -torch.inf, top + mass.clamp(min=1).log())
    return Partial(out / mass.clamp(min=1), lse[..., 0])


def _merge(a: Partial, b: Partial) -> Partial:
    top = torch.maximum(a.lse, b.lse).detach().nan_to_num(neginf=0)
    left, right = (a.lse - top).exp(), (b.lse - top).exp()
    mass = left + right
    out = (a.out * left[..., None] + b.out * right[..., None]) / mass.clamp(min=1)[..., None]
    return Partial(out, torch.where(mass == 0, -torch.inf, top + mass.clamp(min=1).log()))


def _empty(queries: Tensor, spec: Spec) -> Partial:
    rows = queries.shape[:3]
    return Partial(queries.new_zeros(*rows, spec.v.dim), queries.new_full(rows, -torch.inf))


def _fold(q: Tensor, spec: Spec) -> Tensor:
    """Stack a group's query heads along the tokens, so that each key is read once."""
    return q.reshape(q.shape[0], spec.heads, -1, q.shape[3])


def _unfold(part: Partial, tokens: int) -> Partial:
    batch, _, _, dim = part.out.shape
    return Partial(part.out.reshape(batch, -1, tokens, dim), part.lse.reshape(batch, -1, tokens))


def _slice(state: State, spec: Spec, side: Side, slots: slice) -> codecs.Packed:
    if state.paging is not None:
        return packed_at(state, spec, side, _arange(slots, side.codes).expand(len(state.counters), -1))
    scales, zeros = (None if x is None else x[:, :, slots] for x in (side.scales, side.zeros))
    return side.codes[:, :, slots], scales, zeros


def _arange(span: slice, like: Tensor) -> Tensor:
    return torch.arange(span.start, span.stop, device=like.device)


def slices(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
