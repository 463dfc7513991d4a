"""Pack a chunk and put it in its slots."""

import torch
from torch import Tensor

from ..addresses import (
    capacity_of,
    entries,
    lengths_of,
    locate,
    quantized_end,
    residual_entries,
    residual_positions,
    run_of,
    slot_of,
    taken,
)
from ..state import EXACT, GAIN, MEAN, NO_LIMIT, QUERY_POWER, Bounds, Chunk, Sequences, Spec, Storage
from . import codecs, stats
from .ragged import rectangular
from .scatter import scatter

# Tokens packed at once, which bounds the fp32 copies.
BLOCK = 1024


def store(storage: Storage, sequences: Sequences, chunk: Chunk, bounds: Bounds) -> None:
    chunk = rectangular(chunk)
    assert chunk.k is not None and chunk.v is not None
    settle_stats(storage, sequences, chunk, bounds)
    counts, lengths = taken(sequences, chunk, bounds), lengths_of(sequences)
    positions, k, v = run_of(lengths, chunk.tokens, counts), chunk.k.detach(), chunk.v.detach()
    pack(storage, sequences, k, v, positions, lengths + counts)
    keep_residual(storage, sequences, k, v, positions, lengths + counts)
    if sequences.advances:
        sequences.lengths.add_(counts[:, :, 0])


def settle_stats(storage: Storage, sequences: Sequences, chunk: Chunk, bounds: Bounds) -> None:
    """Measure the heads whose tokens are all still residual ones, before the chunk is written."""
    spec = storage.spec
    if storage.quant_stats is None or spec.fixed_stats or bounds.shortest > spec.sinks + spec.recent:
        return
    chunk, measured = rectangular(chunk), entries(storage.quant_stats, sequences.stats_index)
    assert chunk.k is not None
    counts, lengths, own = taken(sequences, chunk, bounds), lengths_of(sequences), measured[..., : spec.k.dim]
    positions, is_open = run_of(lengths, chunk.tokens, counts), quantized_end(spec, sequences) == spec.sinks
    power = torch.where(lengths > spec.sinks, own[:, :, QUERY_POWER], 0)
    if chunk.q is not None:
        power = _add_queries(power, chunk.q.detach(), is_open & (positions >= spec.sinks))
    own[:, :, QUERY_POWER] = power

    may_close = bounds.longest == NO_LIMIT or bounds.longest + chunk.tokens > spec.sinks + spec.recent
    held_keys = storage.k.residual if bounds.longest > spec.sinks else None  # a first prompt finds none
    residual = None if held_keys is None else entries(held_keys, sequences.residual_index)
    if may_close:
        closes = is_open & (lengths + counts > spec.sinks + spec.recent)
        held = _closing_positions(spec, sequences, closes)
        keys = blocks(chunk.k.detach(), positions >= spec.sinks) + ([] if residual is None else [(residual, held >= 0)])
        for row, value in zip((MEAN, GAIN), stats.measure(keys, own), strict=True):
            own[:, :, row] = torch.where(closes, value, own[:, :, row])
    if sequences.stats_index is not None:
        storage.quant_stats[sequences.stats_index] = measured
    # The codes of these keys were made before there were statistics, and have never been read.
    if may_close and residual is not None:
        pack(storage, sequences, residual, None, held, lengths)


def _add_queries(power: Tensor, q: Tensor, counted: Tensor) -> Tensor:
    """Add the squares of each query channel."""
    for block, real in blocks(q, counted):
        grouped = block.float().unflatten(1, (power.shape[1], -1))
        power = power + torch.where(real[:, :, None, :, None], grouped, 0).square().sum(3).sum(2)
    return power


def _closing_positions(spec: Spec, sequences: Sequences, closes: Tensor) -> Tensor:
    held = residual_positions(spec, sequences)
    return torch.where(closes & (held >= spec.sinks), held, -1)


def keep_residual(
    storage: Storage, sequences: Sequences, k: Tensor, v: Tensor, positions: Tensor, ends: Tensor
) -> None:
    """Copy the sinks and the newest, in heads whose lengths are about to be `ends`."""
    if storage.k.residual is not None:
        slots = slots_for(positions, ends, storage.spec.sinks, storage.k.residual.shape[2])
        scatter([storage.k.residual, storage.v.residual], [k, v], residual_entries(sequences), slots)


def slots_for(positions: Tensor, ends: Tensor, pinned: int, slots: int) -> Tensor:
    """Where each token goes; -1 for padding, and for a token that its own chunk would overwrite."""
    kept = (positions >= 0) & ((positions < pinned) | (positions >= ends - (slots - pinned)))
    return torch.where(kept, slot_of(positions, pinned, slots), -1)


def pack(storage: Storage, sequences: Sequences, k: Tensor, v: Tensor | None, positions: Tensor, ends: Tensor) -> None:
    spec, measured = storage.spec, stats.of(storage, sequences)
    slots = slots_for(positions, ends, spec.pinned, capacity_of(storage, sequences))
    for side, coding, x, is_key in ((storage.k, spec.k, k, True), (storage.v, spec.v, v, False)):
        for block, where in () if x is None else blocks(x, slots):
            packed: codecs.Packed = (block, None, None)
            if coding.kind != EXACT:
                packed = codecs.encode(stats.enter(block.float(), measured, coding, is_key), coding)
            scatter(side[:3], packed, *locate(where, storage, sequences), spec.token_major)


def blocks(x: Tensor, per_token: Tensor) -> list[tuple[Tensor, Tensor]]:
    if torch.compiler.is_exporting():  # the number of blocks would fix the length
        return [(x, per_token)]
    return list(zip(x.split(BLOCK, 2), per_token.split(BLOCK, 2), strict=True))
