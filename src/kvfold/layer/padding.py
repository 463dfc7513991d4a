"""Take padding out of a chunk, so that nothing below the layer knows where it was."""

import torch
from torch import Tensor

from ..ops.addresses import take
from ..ops.state import Chunk


def compact(q: Tensor | None, k: Tensor | None, v: Tensor | None, valid: Tensor | None) -> Chunk:
    """Move each row's real tokens to its front."""
    if valid is None:
        return Chunk(q, k, v, None)
    if not torch.compiler.is_exporting() and valid.shape[1] == 1:
        return Chunk(q, k, v, valid[:, 0].contiguous())
    counts = valid.sum(1, dtype=torch.int32)
    tokens = torch.arange(valid.shape[1], device=valid.device).expand_as(valid)
    targets = torch.where(valid, valid.cumsum(1) - 1, counts[:, None] + (~valid).cumsum(1) - 1)
    order, real = torch.zeros_like(targets).scatter(1, targets, tokens), tokens < counts[:, None]
    q, k, v = (None if x is None else _take(x, order, real) for x in (q, k, v))
    return Chunk(q, k, v, counts)


def spread(out: Tensor, valid: Tensor | None) -> Tensor:
    """Put the outputs of a compacted chunk back in their columns, with zeros for padding."""
    if valid is None or (not torch.compiler.is_exporting() and valid.shape[1] == 1):
        return out
    return _take(out, (valid.cumsum(1) - 1).clamp(min=0), valid)


def _take(x: Tensor, order: Tensor, real: Tensor) -> Tensor:
    # Padding may hold anything, NaN included.
    return take(x, None, order[:, None]).masked_fill_(~real[:, None, :, None], 0)
