"""Keep the newest queries in a ring, for the next eviction."""

import torch

from ..addresses import position_in, taken
from ..ledger import Ledger
from ..state import Bounds, Chunk, State


def remember(state: State, ledger: Ledger, chunk: Chunk, bounds: Bounds) -> None:
    """Call it before the chunk is stored. A row that would pass the limit is left as it is."""
    assert chunk.q is not None and ledger.queries is not None and ledger.query_ends is not None
    tokens, ring = chunk.q.shape[2], ledger.queries.shape[2]
    counts = taken(state, chunk, tokens, bounds)
    seen = state.lengths + ledger.evicted[:, None]
    positions = position_in(torch.arange(ring, device=seen.device), seen + counts, 0, ring)
    newest = chunk.q.detach().take_along_dim((positions - seen).clamp(min=0)[:, None, :, None], 2)
    ledger.queries.copy_(torch.where((positions >= seen)[:, None, :, None], newest, ledger.queries))
    ledger.query_ends.copy_(torch.where(positions >= seen, positions + 1, ledger.query_ends))
