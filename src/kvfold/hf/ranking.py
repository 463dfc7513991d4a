"""One threshold over all heads and layers: how many tokens each head has among a sequence's best."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class Ranking:
    """From each layer's [batch, heads, slots] scores, which are +inf for a protected token and -inf for none."""

    def __init__(self, scores: Sequence[Tensor]) -> None:
        device, self.heads = scores[0].device, [x.shape[1] for x in scores]
        starts = np.cumsum([0, *self.heads])
        owners = torch.cat([
            torch.arange(start, start + x.shape[1], dtype=torch.int32, device=device).repeat_interleave(x.shape[2])
            for start, x in zip(starts, scores, strict=False)
        ])  # fmt: skip
        self.ranked, self.protected = [], []  # for each sequence: the head of each token, the best first
        for row in zip(*scores, strict=True):
            flat = torch.cat([x.flatten().to(device) for x in row])
            self.ranked.append(owners[flat.argsort(descending=True, stable=True)[: int((flat > -torch.inf).sum())]])
            self.protected.append(int(flat.isposinf().sum()))

    def counts(self, share: float, lengths: Sequence[int]) -> list[np.ndarray]:
        """Each layer's [batch, heads] tokens, if a sequence keeps this share of those that it has seen."""
        heads, rows = sum(self.heads), []
        for ranked, protected, length in zip(self.ranked, self.protected, lengths, strict=True):
            rows.append(torch.bincount(ranked[: max(int(share * heads * length), protected)], minlength=heads))
        return np.split(torch.stack(rows).cpu().numpy(), np.cumsum(self.heads)[:-1], 1)
