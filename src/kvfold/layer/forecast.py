"""Fit a format's statistics to a whole prompt, of which only the first chunk has come.

The first write fixes them. RoPE then turns the slow channels away from that chunk's mean, which can double the error of
4-bit keys on a long prompt. So the chunk's keys are measured as they would be if spread over the whole prompt.
"""

import torch

from ..ops.addresses import take
from ..ops.backend import Backend
from ..ops.state import HORIZON, Bounds, Chunk
from .stores.base import Store

SAMPLED = 1024  # tokens of the chunk


def store_forecasting(store: Store, backend: Backend, chunk: Chunk, bounds: Bounds, tokens_after: int) -> None:
    """Store a chunk that so many tokens of a prompt will follow."""
    (storage, sequences), rotary, (q, k, v, counts, _) = store.view(), store.rotary, chunk
    spec = storage.spec
    is_first = bounds.longest == 0 and spec.calibrated and min(chunk.tokens, SAMPLED) > spec.sinks + spec.recent
    if is_first and tokens_after >= HORIZON and rotary is not None and rotary.frequencies:
        assert k is not None and v is not None
        size, steps = min(chunk.tokens, SAMPLED), torch.arange(min(chunk.tokens, SAMPLED), device=k.device)
        # An even sample of each sequence's real tokens, which begins with its sinks.
        real = chunk.tokens if counts is None else counts.clamp(min=size)[:, None, None]
        index = torch.where(steps < spec.sinks, steps, steps * real // size).expand(len(k), 1, -1)
        keys = rotary.apply(take(k.detach(), None, index), steps * tokens_after // size)
        queries = None if q is None else take(q.detach(), None, index)
        # Storing the sample measures it in two launches. The chunk then takes its slots.
        sample = Chunk(queries, keys, v[:, :, :size], None if counts is None else counts.clamp(max=size))
        backend.store(storage, sequences, sample, bounds)
        sequences.lengths.zero_()
        storage = storage._replace(spec=spec._replace(fixed_stats=True))
    backend.store(storage, sequences, chunk, bounds)
