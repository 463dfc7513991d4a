"""Measure the quantization statistics again when a long write's keys do not fit those of the first tokens.

The error of a logit is about proportional to |(k - mean) / gain| |q gain|. Where statistics fit, the two vectors have
their power in the same channels, which makes the product least. After a start such as a run of zeros, they do not.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..ops.addresses import counts_of, lengths_of, quantized_end
from ..ops.reference import stats
from ..ops.reference.store import blocks, pack
from ..ops.state import GAIN, HORIZON, MAX_DECODE_TOKENS, MEAN, QUERY_POWER, Chunk
from . import reading
from .stores.base import Store
from .transaction import changing

SAMPLED = 256  # tokens of a write, and of the history
# Looking waits for the device, so a write is not looked at if the history is this many times as long.
LEAST_SHARE = 64
# In squared error: so many times the least calls for a closer look, and a refit must give so many times less.
SUSPECT, WORTH = 3.0, 2.0


class Inspection(NamedTuple):
    """How well each head's statistics fit a sample of a write."""

    keys: Tensor  # [batch, heads, SAMPLED, dim]
    query_power: Tensor  # [batch, heads, dim]
    error: Tensor  # [batch, heads], as is the next
    is_suspect: Tensor
    any_suspect: Tensor  # on the host, once `copied` has passed
    copied: torch.cuda.Event | None


@torch.no_grad()
def inspect_write(store: Store, chunk: Chunk, tokens_after: int, is_recording: bool) -> Inspection | None:
    """Start to check a write, if it is due. Do so before it attends, so the device has work while `refit` waits."""
    if not _is_due(store, chunk) or is_recording or ops.is_transformed():
        return None
    (storage, sequences), q, k = store.view(), chunk.q, chunk.k
    assert storage.quant_stats is not None and q is not None and k is not None
    kv = storage.spec
    if (counts := counts_of(chunk)) is None:
        picks = _spread_below(chunk.tokens, k.device)
        k, q = (x.index_select(2, picks).float() for x in (k, q))
    else:
        k, q = (x.take_along_dim(_spread(counts[:, :1])[..., None], 2).float() for x in (k, q))
    if tokens_after >= HORIZON and store.rotary is not None:  # as in `forecast`, they stand for the rest of the prompt
        k = store.rotary.apply(k, _spread_below(tokens_after, k.device))
    query_power = q.square_().unflatten(1, (kv.heads, -1)).sum((2, 3))
    keys, queries = _powers(k, query_power, storage.quant_stats[..., : kv.k.dim])
    error = keys.sum(2) * queries.sum(2)
    is_checked = quantized_end(kv, sequences) > kv.sinks
    if counts is not None:
        is_checked = is_checked & (counts > MAX_DECODE_TOKENS)
    is_suspect = is_checked[..., 0] & (error > SUSPECT * (keys * queries).sqrt().sum(2).square())
    any_suspect = is_suspect.any().to("cpu", non_blocking=k.is_cuda)
    copied = torch.cuda.current_stream(k.device).record_event() if k.is_cuda else None
    return Inspection(k, query_power, error, is_suspect, any_suspect, copied)


def _is_due(store: Store, chunk: Chunk) -> bool:
    """Tell whether a write is one to look at. A decode step, or a check of drafts, never is."""
    kv, tokens = store.require_spec("This").kv, chunk.tokens
    if tokens <= MAX_DECODE_TOKENS * (4 if store.geometry.evicts else 1) or chunk.q is None or not kv.calibrated:
        return False
    has_stats = store.longest > kv.sinks + kv.recent or not store.even_heads or store.geometry.evicts
    return bool(has_stats and store.longest and tokens * LEAST_SHARE >= store.shortest and not chunk.q.is_meta)


@torch.no_grad()
def refit(store: Store, backend: ops.Backend, inspection: Inspection) -> None:
    """Where a head's statistics do not fit the write, measure its old and new keys, and pack the old ones again."""
    k, query_power, error, is_suspect, any_suspect, copied = inspection
    if copied is not None:
        copied.synchronize()
    if not any_suspect:
        return

    storage, sequences = store.view()
    assert storage.quant_stats is not None
    kv, lengths, old = storage.spec, lengths_of(sequences), storage.quant_stats[..., : storage.spec.k.dim]
    positions = reading.held_positions(store)
    positions = torch.where(positions >= kv.sinks, positions, -1)
    sampled = positions.gather(2, _spread(positions.argmax(2, keepdim=True) + 1))
    earlier = backend.unpack_side(storage, sequences, sampled, torch.float32, True)
    new_stats = storage.quant_stats.clone()
    new = new_stats[..., : kv.k.dim]
    new[:, :, QUERY_POWER] = sum(_shares(x) for x in (query_power, old[:, :, QUERY_POWER]))
    both = [(earlier, sampled >= 0), (k, torch.ones_like(sampled).bool())]
    new[:, :, MEAN], new[:, :, GAIN] = stats.measure(both, new)
    keys, queries = _powers(k, query_power, new)
    is_better = is_suspect & (error > WORTH * keys.sum(2) * queries.sum(2))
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


def _spread(counts: Tensor) -> Tensor:
    """Return `SAMPLED` indices, evenly below each of the [batch, heads, 1] counts."""
    return torch.arange(SAMPLED, device=counts.device) * counts // SAMPLED


def _spread_below(count: int, device: torch.device) -> Tensor:
    """The same for a count that the host knows, in fewer launches."""
    return torch.arange(0, SAMPLED * count, count, device=device) // SAMPLED


def _powers(k: Tensor, query_power: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's power in the keys and in the queries, as these statistics scale them."""
    squared_gain = measured[:, :, GAIN].square()
    return (k - measured[:, :, MEAN, None]).square_().sum(2) / squared_gain, query_power * squared_gain


def _shares(power: Tensor) -> Tensor:
    return (power / power.sum(2, keepdim=True)).nan_to_num(0)
