"""Read tokens back."""

import torch
from torch import Tensor

from ..addresses import capacity_of, lengths_of, locate, quantized_end, residual_entries, run_of, slot_of, take
from ..state import Chunk, FlatKeys, Sequences, Side, Storage
from . import codecs, stats


def unpack(storage: Storage, sequences: Sequences, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    keys, values = (unpack_side(storage, sequences, positions, dtype, is_key) for is_key in (True, False))
    return keys, values


def unpack_side(storage: Storage, sequences: Sequences, positions: Tensor, dtype: torch.dtype, is_key: bool) -> Tensor:
    spec, capacity = storage.spec, capacity_of(storage, sequences)
    side, coding = (storage.k, spec.k) if is_key else (storage.v, spec.v)
    x, scales, zeros = packed_at(
        storage, sequences, side, slot_of(positions, spec.pinned, capacity).clamp(0, capacity - 1)
    )
    if scales is not None:
        x = stats.leave(codecs.decode((x, scales, zeros), coding), stats.of(storage, sequences), coding, is_key)
        x = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    if side.residual is not None:
        is_packed, size = (
            (positions >= spec.sinks) & (positions < quantized_end(spec, sequences)),
            side.residual.shape[2],
        )
        copies = take(
            side.residual, residual_entries(sequences), slot_of(positions, spec.sinks, size).clamp(0, size - 1)
        )
        x = torch.where(is_packed[..., None], x, copies)
    return torch.where((positions >= 0)[..., None], x.to(dtype), 0)


def unpack_flat(
    storage: Storage, sequences: Sequences, chunk: Chunk, keys: FlatKeys, heads: range
) -> tuple[Tensor, Tensor]:
    assert chunk.k is not None and chunk.v is not None and chunk.ragged is not None
    held, index = keys.starts.diff() - chunk.ragged.counts, torch.arange(keys.total, device=chunk.k.device)
    sequence = (index[:, None] >= keys.starts[1:]).sum(1)
    offset = index - keys.starts[sequence]
    positions = run_of(lengths_of(sequences) - held[:, None, None], keys.most, held[:, None, None])
    token = offset - held[sequence]
    column = (chunk.ragged.starts[sequence] + token).clamp(min=0)
    k, v = (
        torch.where(token[:, None] < 0, old[sequence, :, offset].transpose(0, 1), new[0, :, column])
        for old, new in zip(unpack(storage, sequences, positions, chunk.k.dtype), (chunk.k, chunk.v), strict=True)
    )
    return k[heads.start : heads.stop], v[heads.start : heads.stop]


def packed_at(storage: Storage, sequences: Sequences, side: Side, slots: Tensor) -> codecs.Packed:
    place = locate(slots, storage, sequences)
    scales, zeros = (None if x is None else take(x, *place) for x in (side.scales, side.zeros))
    return take(side.codes, *place), scales, zeros
