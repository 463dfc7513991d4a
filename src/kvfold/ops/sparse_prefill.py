"""Attend a long write sparsely: probe the keys, draw blocks of them, and attend those. `ops.blocks` has the rule."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .addresses import counts_of, lengths_of, take
from .backend import Backend
from .blocks import BLOCK, DENSE_TAIL, TILE, Prefill, Segment, Tiles, longest_dense
from .segments import segment_tokens, views_of
from .sketch import Buffer
from .state import Bounds, Chunk, Partial, Sequences, Softmax, Storage

# A segment holds at least this many chunks' worth of keys, since each segment reads and writes the chunk's output.
SEGMENT_CHUNKS = 8
# A tile has MOST_PROBES up to a length of so many budgets. Past it they would cost more time than they save.
PROBED_BUDGETS, MOST_PROBES, FEWEST_PROBES = 8, 4, 2


def gains(prefill: Prefill, tokens: int, bounds: Bounds) -> bool:
    """Tell whether a write has a whole tile of sparse queries, in a prompt that is long enough."""
    is_long = bounds.longest + tokens + prefill.tokens_after > longest_dense(prefill.budget)
    return is_long and tokens - _dense_tail(prefill) >= TILE


def longest_with_most_probes(prefill: Prefill) -> int:
    """Return the length up to which a tile has MOST_PROBES."""
    return PROBED_BUDGETS * prefill.layer_budget


def attend_sparsely(
    backend: Backend, storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, bounds: Bounds,
    prefill: Prefill, buffer: Buffer | None,
) -> Partial:  # fmt: skip
    """Attend a rectangular chunk over a storage with no window. Nothing is stored."""
    q, spec = chunk.q, storage.spec
    assert q is not None
    (batch, query_heads, tokens, _), end = q.shape, bounds.longest + q.shape[2]
    if softmax.scale < 0:  # the kernels scale a maximum in place of every logit
        q, softmax = -q, softmax._replace(scale=-softmax.scale)
    probes = MOST_PROBES if end <= longest_with_most_probes(prefill) else FEWEST_PROBES
    tiles = Tiles(q, _spans(sequences, chunk, prefill), probes)
    size = -(-max(segment_tokens(q, spec, sequences), SEGMENT_CHUNKS * tokens) // BLOCK) * BLOCK

    def segments(with_values: bool) -> Iterator[Segment]:
        return _segments(backend, storage, sequences, chunk, bounds, buffer, size, with_values)

    # A lone segment is decoded once, for both passes.
    only: Iterable[Segment] = list(segments(True)) if end <= size else ()
    rows = tiles.number * query_heads // spec.heads * probes
    weights = q.new_empty((batch, spec.heads, -(-end // BLOCK), rows), dtype=torch.float32)
    with torch.no_grad():
        for segment in only or segments(False):
            backend.probe_blocks(tiles, segment, softmax, weights)
        drawn = backend.draw_blocks(tiles, weights, prefill.layer_budget, prefill.seed)
    del weights

    # Tokens before heads, which is the order that the output projection wants.
    out = q.new_empty((batch, tokens, query_heads, spec.v.dim), dtype=q.dtype if only else torch.float32)
    lse = q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
    if softmax.sink_logits is not None:
        lse = softmax.sink_logits.float()[:, None].expand_as(lse).contiguous()
    total = Partial(out.transpose(1, 2), lse)
    for segment in only or segments(True):
        total = backend.attend_blocks(tiles, segment, drawn, softmax, total)
    return Partial(total.out.to(q.dtype), total.lse)


def _dense_tail(prefill: Prefill) -> int:
    return max(DENSE_TAIL - prefill.tokens_after, 0)


def _spans(sequences: Sequences, chunk: Chunk, prefill: Prefill) -> Tensor:
    """Work out `Tiles.spans`. A short prompt is dense beside a long one too."""
    first, counts = sequences.lengths[..., None], counts_of(chunk)
    counts = torch.full_like(first, chunk.tokens) if counts is None else counts.expand_as(first)
    is_long = first + counts > longest_dense(prefill.budget) - prefill.tokens_after
    return torch.cat([first, counts, (counts - _dense_tail(prefill)) * is_long], 2)


def _segments(
    backend: Backend, storage: Storage, sequences: Sequences, chunk: Chunk, bounds: Bounds, buffer: Buffer | None,
    size: int, with_values: bool,
) -> Iterator[Segment]:  # fmt: skip
    """Decode the history `size` slots at a time, with the chunk's own tokens in the slots that they will take."""
    _, k, v, _, _ = chunk
    assert k is not None and v is not None
    if not bounds.longest:
        yield Segment(k, v, 0)
        return
    lengths, end = lengths_of(sequences), bounds.longest + k.shape[2]
    views = iter(views_of(storage, sequences, buffer, size, bounds.longest))
    for start in range(0, end, size):
        view, stop = next(views, (storage, sequences)), min(start + size, end)
        slots = torch.arange(start, stop, dtype=torch.int32, device=k.device)
        held = torch.where(slots < lengths, slots, -1)
        sides = (
            backend.unpack(*view, held, k.dtype) if with_values else [backend.unpack_side(*view, held, k.dtype, True)]
        )
        if (first := max(bounds.shortest, start)) < stop:
            for side, new in zip(sides, (k, v), strict=False):
                own = side[:, :, first - start :]
                if bounds.shortest == bounds.longest:
                    own.copy_(new[:, :, first - bounds.longest : stop - bounds.longest])
                else:
                    index = slots[first - start :] - lengths
                    is_new = ((index >= 0) & (index < k.shape[2]))[..., None]
                    own.copy_(torch.where(is_new, take(new, None, index.clamp(0, k.shape[2] - 1)), own))
        yield Segment(sides[0], sides[1] if with_values else None, start)
