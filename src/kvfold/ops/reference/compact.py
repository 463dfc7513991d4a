"""Move packed tokens to the front of their sequences."""

import torch
from torch import Tensor

from ..addresses import locate
from ..state import Sequences, Storage
from .scatter import scatter
from .unpack import packed_at


def compact(target: Storage, targets: Sequences, source: Storage, sources: Sequences, picks: Tensor) -> None:
    place = locate(torch.where(picks >= 0, torch.arange(picks.shape[2], device=picks.device), -1), target, targets)
    for new, old in ((target.k, source.k), (target.v, source.v)):
        scatter(new[:3], packed_at(source, sources, old, picks.clamp(min=0)), *place)
