"""Measure how badly a head's quantization statistics fit a sample of a write.

The error of a logit is about proportional to |(k - mean) / gain| |q gain|. Where statistics fit, the two vectors have
their power in the same channels, which makes the product least. After a start such as a run of zeros, they do not.
"""

import torch
from torch import Tensor

from ..addresses import counts_of, quantized_end
from ..state import GAIN, MAX_DECODE_TOKENS, MEAN, MISFIT_SAMPLE, Chunk, Sequences, Storage, Turn
from . import stats
from .rope import apply_rope


def misfit(storage: Storage, sequences: Sequences, chunk: Chunk, turn: Turn | None) -> Tensor:
    measured, spec = stats.of(storage, sequences), storage.spec
    assert measured is not None
    keys, queries = powers(*sample(chunk, turn), measured[..., : spec.k.dim])
    is_checked = quantized_end(spec, sequences) > spec.sinks
    if (counts := counts_of(chunk)) is not None:
        is_checked = is_checked & (counts > MAX_DECODE_TOKENS)
    return torch.where(is_checked[..., 0], keys.sum(2) * queries.sum(2) / (keys * queries).sqrt().sum(2).square(), 1)


def sample(chunk: Chunk, turn: Turn | None) -> tuple[Tensor, Tensor]:
    """Return fp32 keys [batch, heads, MISFIT_SAMPLE, dim], and their queries' power in each channel."""
    q, k, counts = chunk.q, chunk.k, counts_of(chunk)
    assert q is not None and k is not None
    picks = spread(chunk.tokens if counts is None else counts, k.device).view(-1, 1, MISFIT_SAMPLE, 1)
    k, q = (x.take_along_dim(picks, 2).float() for x in (k, q))
    if turn is not None:
        k = apply_rope(k, spread(turn.tokens, k.device), turn.frequencies, turn.interleaved)
    return k, q.square_().unflatten(1, (k.shape[1], -1)).sum((2, 3))


def spread(counts: Tensor | int, device: torch.device) -> Tensor:
    """Return MISFIT_SAMPLE indices, evenly below a count or below each of [batch, heads, 1] counts."""
    return torch.arange(MISFIT_SAMPLE, device=device) * counts // MISFIT_SAMPLE


def powers(k: Tensor, query_power: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's power in the keys and in the queries, as these statistics scale them."""
    squared_gain = measured[:, :, GAIN].square()
    return (k - measured[:, :, MEAN, None]).square_().sum(2) / squared_gain, query_power * squared_gain
