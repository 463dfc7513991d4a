"""Fill empty, contiguous storage from another, at the same positions."""

import torch
from torch import Tensor

from ..addresses import capacity_of, lengths_of, quantized_end, slot_of
from ..state import GAIN, MEAN, QUERY_POWER, Sequences, Storage
from . import stats
from .scatter import scatter
from .store import blocks, keep_residual, pack, slots_for
from .unpack import packed_at


def refill(
    new: Storage, targets: Sequences, old: Storage, sources: Sequences, k: Tensor, v: Tensor, positions: Tensor
) -> None:
    """`k` and `v` are the old storage's tokens at `positions`. Neither side's residual tokens have an index."""
    spec, lengths = new.spec, lengths_of(sources)
    # A head whose tokens are all residual has no statistics yet, and its codes mean nothing.
    is_settled = (quantized_end(old.spec, sources) > old.spec.sinks) | (not old.spec.calibrated)
    if new.quant_stats is not None:
        own = new.quant_stats[..., : spec.k.dim]
        if old.quant_stats is not None:
            own[:, :, QUERY_POWER] = old.quant_stats[:, :, QUERY_POWER, : spec.k.dim]
        own[:, :, MEAN], own[:, :, GAIN] = stats.measure(blocks(k, positions >= spec.sinks), own)
        if old.quant_stats is not None:
            new.quant_stats.copy_(torch.where(is_settled[..., None], old.quant_stats, new.quant_stats))
    keep_residual(new, targets, k, v, positions, lengths)

    # A token is rounded once, so with the same codings its bytes only move. Sinks and unsettled heads have none to
    # move, and lie in the first columns.
    is_same = (spec.k, spec.v) == (old.spec.k, old.spec.v)
    fresh = slice(max(old.spec.sinks + old.spec.recent, 1) if is_same else None)
    pack(new, targets, k[:, :, fresh], v[:, :, fresh], positions[:, :, fresh], lengths)
    if is_same:
        origins = slot_of(positions, old.spec.pinned, capacity_of(old, sources)).clamp(min=0)
        is_moved = is_settled & (positions >= old.spec.sinks)
        slots = slots_for(torch.where(is_moved, positions, -1), lengths, spec.pinned, capacity_of(new, targets))
        for side, old_side in ((new.k, old.k), (new.v, old.v)):
            scatter(side[:3], packed_at(old, sources, old_side, origins), None, slots, spec.token_major)
