"""What a layer with a policy records beside its tokens.

After an eviction the survivors fill the first slots, and the layer's length is the number held. Attention needs
only their order, so its kernels know nothing of all this.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .state import NO_LIMIT, State


class Ledger(NamedTuple):
    """Only the ring of queries changes during a step."""

    evicted: Tensor  # int32 [batch]
    positions: Tensor  # int32 [batch, heads, slots, 1], for the slots that the last eviction chose by score
    scores: Tensor | None  # fp32, likewise: what that eviction gave them
    sink_keys: Tensor | None  # [batch, heads, sinks, dim], as they were before any renumbering
    queries: Tensor | None  # [batch, query heads, ring, dim]
    query_ends: Tensor | None  # int32 [batch, ring]: each query's position plus 1, or 0 for none


def true_positions(state: State, ledger: Ledger, chosen: int, tokens: int) -> Tensor:
    """[batch, heads, tokens] for the first slots, with -1 for empty ones. From slot `chosen` on, none are missing."""
    slots = torch.arange(tokens, device=ledger.evicted.device, dtype=torch.int32)
    evicted = ledger.evicted[:, None, None]
    positions = torch.where((evicted > 0) & (slots < chosen), ledger.positions[:, :, :tokens, 0], slots + evicted)
    return torch.where(slots < state.lengths[:, :, None], positions, -1)


def slots_of(wanted: Tensor, positions: Tensor) -> Tensor:
    """[batch, heads, tokens]: where in `true_positions` each of the [batch, tokens] is, or -1."""
    rising = torch.nn.functional.pad(torch.where(positions < 0, NO_LIMIT, positions), (0, 1), value=NO_LIMIT)
    wanted = wanted[:, None].repeat(1, positions.shape[1], 1)
    slots = torch.searchsorted(rising, wanted)
    return torch.where(rising.gather(2, slots) == wanted, slots, -1)
