"""Measure the quantization statistics again when a long write's keys do not fit those of the first tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..ops.addresses import lengths_of
from ..ops.reference import fit, stats
from ..ops.reference.store import blocks, pack
from ..ops.state import GAIN, MAX_DECODE_TOKENS, MEAN, QUERY_POWER, Chunk, Turn
from . import reading
from .forecast import turn_over
from .stores.base import Store
from .transaction import changing

# Looking waits for the device, so a write is not looked at if the history is this many times as long.
LEAST_SHARE = 64
# In squared error: so many times the least calls for a closer look, and a refit must give so many times less.
SUSPECT, WORTH = 3.0, 2.0


class Inspection(NamedTuple):
    """How well each head's statistics fit a write."""

    misfit: Tensor  # [batch, heads]; on the host, once `copied` has passed
    copied: torch.cuda.Event | None
    turn: Turn | None


def inspect_write(
    store: Store, backend: ops.Backend, chunk: Chunk, tokens_after: int, is_recording: bool
) -> Inspection | None:
    """Start to check a write, if it is due. Do so before it attends, so the device has work while `refit` waits."""
    if not _is_due(store, chunk) or is_recording or ops.is_transformed():
        return None
    with torch.no_grad():
        misfit = backend.misfit(*store.view(), chunk, turn := turn_over(store, tokens_after))
    on_host = misfit.to("cpu", non_blocking=misfit.is_cuda)
    return Inspection(
        on_host, torch.cuda.current_stream(misfit.device).record_event() if misfit.is_cuda else None, turn
    )


def _is_due(store: Store, chunk: Chunk) -> bool:
    """Tell whether a write is one to look at. A decode step, or a check of drafts, never is."""
    kv, tokens = store.require_spec("This").kv, chunk.tokens
    if tokens <= MAX_DECODE_TOKENS * (4 if store.geometry.evicts else 1) or chunk.q is None or not kv.calibrated:
        return False
    has_stats = store.longest > kv.sinks + kv.recent or not store.even_heads or store.geometry.evicts
    return bool(has_stats and store.longest and tokens * LEAST_SHARE >= store.shortest and not chunk.q.is_meta)


@torch.no_grad()
def refit(store: Store, backend: ops.Backend, chunk: Chunk, inspection: Inspection) -> None:
    """Where a head's statistics do not fit the write, measure its old and new keys, and pack the old ones again."""
    misfit, copied, turn = inspection
    if copied is not None:
        copied.synchronize()
    if not (is_suspect := misfit > SUSPECT).any():
        return

    k, query_power = fit.sample(chunk, turn)
    storage, sequences = store.view()
    assert storage.quant_stats is not None
    kv, lengths, old = storage.spec, lengths_of(sequences), storage.quant_stats[..., : storage.spec.k.dim]
    positions = reading.held_positions(store)
    positions = torch.where(positions >= kv.sinks, positions, -1)
    sampled = positions.gather(2, fit.spread(positions.argmax(2, keepdim=True) + 1, k.device))
    earlier = backend.unpack_side(storage, sequences, sampled, torch.float32, True)
    new_stats = storage.quant_stats.clone()
    new = new_stats[..., : kv.k.dim]
    new[:, :, QUERY_POWER] = sum(_shares(x) for x in (query_power, old[:, :, QUERY_POWER]))
    both = [(earlier, sampled >= 0), (k, torch.ones_like(sampled).bool())]
    new[:, :, MEAN], new[:, :, GAIN] = stats.measure(both, new)
    old_error, new_error = (_error(*fit.powers(k, query_power, x)) for x in (old, new))
    is_better = is_suspect.to(k.device) & (old_error > WORTH * new_error)
    if not is_better.any() or not store.own_slots(is_better):
        return

    storage, sequences = store.view()  # its pages may have moved
    positions = torch.where(is_better[..., None], positions, -1)
    with changing(store.mark):
        for _, block in blocks(positions, positions):
            decoded = backend.unpack_side(storage, sequences, block, torch.float32, True)
            pack(storage._replace(quant_stats=new_stats), sequences, decoded, None, block, lengths)
        store.tensors["frame"].copy_(torch.where(is_better[..., None, None], new_stats, store.tensors["frame"]))
        store.forget_sketch()
        store.refits += 1


def _error(key_power: Tensor, query_power: Tensor) -> Tensor:
    return key_power.sum(2) * query_power.sum(2)


def _shares(power: Tensor) -> Tensor:
    return (power / power.sum(2, keepdim=True)).nan_to_num(0)
