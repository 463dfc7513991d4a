"""Fit a format's statistics to a whole prompt, of which only the first chunk has come.

The first write fixes them. RoPE then turns the slow channels away from that chunk's mean, which can double the error of
4-bit keys on a long prompt. So the chunk's keys are measured as they would be if spread over the whole prompt.
"""

import torch

from ..ops import Backend, constant
from ..ops.state import HORIZON, Bounds, Chunk, Turn
from .stores.base import Store

SAMPLED = 1024  # tokens of the chunk


def turn_over(store: Store, tokens_after: int) -> Turn | None:
    """Say how RoPE turns a chunk's keys over the rest of its prompt, or return None if that is short or has no RoPE."""
    if tokens_after < HORIZON or (rotary := store.rotary) is None or not rotary.frequencies:
        return None
    frequencies = constant(rotary.frequencies, torch.float32, store.require_spec("Turning keys").device)
    return Turn(tokens_after, frequencies, rotary.interleaved)


def store_forecasting(store: Store, backend: Backend, chunk: Chunk, bounds: Bounds, tokens_after: int) -> None:
    """Store a chunk that so many tokens of a prompt will follow."""
    (storage, sequences), (q, k, v, counts, _), size = store.view(), chunk, min(chunk.tokens, SAMPLED)
    spec = storage.spec
    is_first = bounds.longest == 0 and spec.calibrated and size > spec.sinks + spec.recent
    if is_first and (turn := turn_over(store, tokens_after)) is not None:
        assert k is not None and v is not None
        # An even sample of each sequence's real tokens. Its first ones stand in for the sinks, and do not count.
        steps = torch.arange(size, device=k.device)
        real = chunk.tokens if counts is None else counts.clamp(min=size)[:, None]
        index = (steps * real // size).view(-1, 1, size, 1)
        queries, keys = (x if x is None else x.detach().gather(2, index.expand_as(x[:, :, :size])) for x in (q, k))
        assert keys is not None
        shifts = (steps * tokens_after // size).expand(keys.shape[:3])
        keys = backend.apply_rope(keys, shifts, turn.frequencies, turn.interleaved)
        # Storing the sample measures it in two launches. The chunk then takes its slots.
        sample = Chunk(queries, keys, v[:, :, :size], None if counts is None else counts.clamp(max=size))
        backend.store(storage, sequences, sample, bounds)
        sequences.lengths.zero_()
        storage = storage._replace(spec=spec._replace(fixed_stats=True))
    backend.store(storage, sequences, chunk, bounds)
