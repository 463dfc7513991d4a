"""Keep the newest queries in a ring, for the next eviction."""

import torch

from ..addresses import position_in, taken
from ..state import Bounds, Chunk, QueryRing, Sequences
from .ragged import rectangular


def remember(ring: QueryRing, sequences: Sequences, chunk: Chunk, bounds: Bounds) -> None:
    q, size = rectangular(chunk).q, ring.ends.shape[1]
    assert q is not None
    # Every head has seen the same tokens, so the first speaks for all.
    seen, counts = sequences.lengths[:, :1] + ring.evicted[:, :1], taken(sequences, chunk, bounds)[:, 0]
    positions = position_in(torch.arange(size, device=seen.device), seen + counts, 0, size)
    newest = q.detach().take_along_dim((positions - seen).clamp(min=0)[:, None, :, None], 2)
    ring.vectors.copy_(torch.where((positions >= seen)[:, None, :, None], newest, ring.vectors))
    ring.ends.copy_(torch.where(positions >= seen, positions + 1, ring.ends))
