"""Convert between positions, slots and pages, in PyTorch.

A head's slots are `pinned` fixed ones followed by a ring. Every layout is this shape: one that never fills its ring
keeps position j in slot j. So is the buffer of residual tokens.

Positions and slots are [sequences, heads, tokens], with -1 for no token. The head axis is 1 where heads are even.
"""

import torch
from torch import Tensor

from .state import EXACT, Bounds, Chunk, Sequences, Side, Spec, Storage


def by_head(x: Tensor, sequences: Sequences) -> Tensor:
    """Reshape [sequences, heads] to a column that broadcasts against tokens."""
    return x[:, :1, None] if sequences.even_heads else x[:, :, None]


def lengths_of(sequences: Sequences) -> Tensor:
    return by_head(sequences.lengths, sequences)


def capacity_of(storage: Storage, sequences: Sequences) -> int:
    return storage.k.codes.shape[2] * (1 if sequences.table is None else sequences.table.shape[2])


def slot_of(positions: Tensor, pinned: int, slots: int) -> Tensor:
    if slots == pinned:
        return positions
    return torch.where(positions < pinned, positions, pinned + (positions - pinned) % (slots - pinned))


def position_in(slot: Tensor, lengths: Tensor, pinned: int, slots: int) -> Tensor:
    """Return the newest position below `lengths` that lives in each slot, or -1."""
    age = (lengths - 1 - slot) % max(slots - pinned, 1)
    return torch.where(slot < lengths, torch.where(slot < pinned, slot, lengths - 1 - age), -1)


def quantized_end(spec: Spec, sequences: Sequences) -> Tensor:
    """Return the position up to which tokens after the sinks are read from their codes."""
    end = (lengths_of(sequences) - spec.recent).clamp(min=spec.sinks)
    return end if sequences.quantized_end is None else end.maximum(by_head(sequences.quantized_end, sequences))


def residual_positions(spec: Spec, sequences: Sequences) -> Tensor:
    """Return the position in each of the sinks + recent residual slots, or -1."""
    slots = spec.sinks + spec.recent
    held = position_in(torch.arange(slots, device=sequences.lengths.device), lengths_of(sequences), spec.sinks, slots)
    return torch.where((held < spec.sinks) | (held >= quantized_end(spec, sequences)), held, -1)


def visible(queries: Tensor, keys: Tensor, spec: Spec) -> Tensor:
    """Return which keys each query sees, [sequences, heads, queries, keys], from the positions of both."""
    queries, keys = queries[..., None], keys[..., None, :]
    seen = (keys >= 0) & (keys <= queries)
    if not spec.window:
        return seen
    reach = queries % spec.window if spec.chunked else spec.window - 1
    return seen & ((queries - keys <= reach) | (keys < spec.pinned))


def run_of(first: Tensor, tokens: int, counts: Tensor | None) -> Tensor:
    """Return `tokens` positions from `first` on, with -1 after the first `counts`."""
    offsets = torch.arange(tokens, device=first.device)
    positions = first + offsets
    return positions if counts is None else torch.where(offsets < counts, positions, -1)


def counts_of(chunk: Chunk) -> Tensor | None:
    return None if chunk.counts is None else chunk.counts[:, None, None].int()


def first_query(sequences: Sequences, chunk: Chunk) -> Tensor:
    """Return the position of a chunk's first query: after the history, unless its tokens are stored already."""
    if chunk.k is not None:
        return lengths_of(sequences)
    counts = counts_of(chunk)
    return lengths_of(sequences) - (chunk.tokens if counts is None else counts)


def history_ranges(
    storage: Storage, sequences: Sequences, bounds: Bounds, first: Tensor, reach: int
) -> list[tuple[Tensor, Tensor, int]]:
    """Return the held ranges that queries from `first` on can see: each head's start and end, and the most tokens.

    `reach` is how many of the queries' own tokens are held.
    """
    spec, lengths = storage.spec, lengths_of(sequences)
    zero, held = torch.zeros_like(first), min(bounds.longest, capacity_of(storage, sequences))
    if not spec.window:
        return [(zero, lengths, held)]
    sinks = (zero, lengths.clamp(max=spec.pinned), min(held, spec.pinned))
    start = (first - spec.window + 1).clamp(min=spec.pinned)
    return [sinks, (start, lengths, max(min(held - spec.pinned, spec.window - 1 + reach), 0))]


def history_positions(storage: Storage, sequences: Sequences, bounds: Bounds) -> Tensor:
    """Return the positions that the next query can see, in time order."""
    ranges = history_ranges(storage, sequences, bounds, lengths_of(sequences), 0)
    return torch.cat([run_of(start, most, end - start) for start, end, most in ranges], 2)


def is_viewable(storage: Storage, sequences: Sequences) -> bool:
    """Tell whether a sequence's slots are its keys and values, unpacked and contiguous."""
    return storage.spec.k.kind == EXACT and sequences.table is None


def taken(sequences: Sequences, chunk: Chunk, bounds: Bounds) -> Tensor:
    """Return how many of a chunk's tokens each head stores: none, if they would take it past its limit."""
    lengths, counts = lengths_of(sequences), counts_of(chunk)
    counts = torch.full_like(lengths, chunk.tokens) if counts is None else counts
    limit = bounds.limit if sequences.limits is None else by_head(sequences.limits, sequences).clamp(max=bounds.limit)
    return torch.where(counts <= limit - lengths, counts, 0)


def locate(slots: Tensor, storage: Storage, sequences: Sequences) -> tuple[Tensor | None, Tensor]:
    """Return each slot's page, or None without a block table, and its place in that page. -1 stays -1."""
    if (table := sequences.table) is None:
        return None, slots
    size, slots = storage.k.codes.shape[2], slots.expand(-1, table.shape[1], -1)
    pages = table.gather(2, (slots.long() // size).clamp(0, table.shape[2] - 1))
    # An entry past a head's own pages may be anything.
    return pages.clamp(0, len(storage.k.codes) - 1), torch.where(slots < 0, -1, slots % size)


def residual_entries(sequences: Sequences) -> Tensor | None:
    """Return the index of each sequence's residual tokens, shaped as `locate`'s pages are."""
    return None if sequences.residual_index is None else sequences.residual_index[:, None, None]


def take(x: Tensor, pages: Tensor | None, slots: Tensor) -> Tensor:
    """Gather [sequences, heads, tokens, width] from `x`, at the pages and slots that `locate` gives."""
    if pages is None:
        pages = torch.arange(slots.shape[0], device=x.device)[:, None, None]
    return x[pages, torch.arange(x.shape[1], device=x.device)[:, None], slots]


def entries(x: Tensor, index: Tensor | None) -> Tensor:
    """Select each sequence's residual tokens or statistics. With an index, they are copies."""
    return x if index is None else x[index]


def narrowed(storage: Storage, sequences: Sequences, span: slice) -> tuple[Storage, Sequences]:
    """Return views of a storage and its addressing for the sequences in `span`."""

    def own(x: Tensor | None, index: Tensor | None) -> Tensor | None:
        return x if x is None or index is not None else x[span]

    k, v = (
        Side._make([*(own(x, sequences.table) for x in side[:3]), own(side.residual, sequences.residual_index)])
        for side in (storage.k, storage.v)
    )
    some = Sequences._make(x[span] if isinstance(x, Tensor) else x for x in sequences)
    return Storage(storage.spec, k, v, own(storage.quant_stats, sequences.stats_index)), some
