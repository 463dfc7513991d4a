"""Keep a layer's sketch up to date, and decide whether an automatic sparse step pays.

What a step draws depends only on a head's codes and length. Its statistics are those of its first tokens, up to the
last milestone, and its newest TAIL are read whether or not they are sketched yet. So a sequence draws the same alone,
in a batch, after a crop and after a load.
"""

from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import ops
from ..formats.stats import neutral_stats
from ..ops.addresses import narrowed, run_of
from ..ops.pages import token_bytes
from ..ops.reference.sketching import fit_sketch
from ..ops.sketch import LEAST_GAIN, TAIL, Sketch, first_drawn, sketch_width
from .stores.base import Store
from .stores.paged import upload

# The keys that statistics are taken from.
FITTED = 1024


class Costs(NamedTuple):
    """The time of a sparse step's parts, in the bytes that a dense step reads in that time."""

    scanned: float  # a byte of a sketch
    drawn: float  # a byte of a drawn token
    head: float
    step: float


# Fitted to int4 steps on an H200, and on an x86 CPU. They err on the side of dense steps.
GPU_COSTS, CPU_COSTS = Costs(1.3, 2.6, 3.4e5, 1.15e8), Costs(2.6, 2.0, 2e5, 2e5)


def sketch_for_step(store: Store, backend: ops.Backend, seed: int, is_recording: bool) -> Sketch | None:
    """Return the sketch for a decode step of one token, or None if the step reads every token."""
    if store.capacity < shortest_drawn(store):
        return None
    if not is_recording:
        refresh(store, backend)
    return sketch_of(store, seed) if store.draws or _always_draws(store) else None


def sketch_of(store: Store, seed: int) -> Sketch:
    assert store.sparse is not None
    codes, scales, stats, lengths = (store.tensors[f"sketch_{name}"] for name in Sketch._fields[:4])
    return Sketch(codes, scales, stats, lengths, store.sparse.budget_at(0), store.sparse.shift, seed)


def budget_in_use(store: Store) -> int | None:
    return None if store.sparse is None or store.sketched_at is None else store.sparse.budget_at(store.longest)


def shortest_drawn(store: Store) -> int:
    """Return the length below which a head is read whole."""
    assert store.sparse is not None
    kv = store.require_spec("This").kv
    return first_drawn(kv.sinks) + LEAST_GAIN * store.sparse.budget_at(0) + max(kv.recent, TAIL) + 1


def _always_draws(store: Store) -> bool:
    """Such a layer's CUDA graph serves every length, since the kernels read a short head whole."""
    return store.sparse is not None and (store.sparse.budget is not None or store.settings.offload)


def _pays(store: Store, lengths: np.ndarray) -> bool:
    """Estimate whether a sparse step is faster than a dense one, for heads of these lengths."""
    assert store.sparse is not None
    spec = store.require_spec("This")
    costs, record = GPU_COSTS if spec.device.type == "cuda" else CPU_COSTS, token_bytes(store.kind.fields(spec))
    reads = np.where(lengths < shortest_drawn(store), lengths, store.sparse.budget_at(lengths))  # type: ignore[arg-type]
    scanned = lengths * (sketch_width(spec.kv.k.dim) // 4 + 2)
    sparse = (scanned * costs.scanned + reads * record * costs.drawn + costs.head).sum() + costs.step
    return bool(sparse < lengths.sum() * record)


def is_due(store: Store) -> bool:
    """Tell whether `refresh` has work to do."""
    return store.added >= store.refit_at or (store.sketched_at is not None and store.added - store.sketched_at > TAIL)


def refresh(store: Store, backend: ops.Backend) -> None:
    """Catch the sketch up before a step. An interrupt leaves a head a good sketch or none, and the work still due."""
    if is_due(store):
        with torch.no_grad(), ops.running_on(store.require_spec("This").device):
            if store.added >= store.refit_at or store.sketched_at is None:
                _refit(store, backend)
            else:
                extend(store, backend, slice(None), store.added - store.sketched_at)
                store.sketched_at = store.added


def _refit(store: Store, backend: ops.Backend) -> None:
    """Sketch each head anew that has grown by up to a quarter, since RoPE moves the keys' centre and spread."""
    (kv, *_), tensors, least = store.require_spec("This"), store.tensors, shortest_drawn(store)
    counters = store.view()[1].lengths, tensors["sketch_lengths"], tensors["sketch_fitted"]
    lengths, sketched, fitted = torch.stack(counters).cpu().long().numpy()  # the one wait
    count = np.maximum(lengths - first_drawn(kv.sinks), 8)
    stride = 1 << np.frexp(count)[1] - 3
    milestones = count // stride * stride
    if not _always_draws(store) and _pays(store, milestones) != store.draws:
        store.epoch, store.draws = store.epoch + 1, not store.draws  # a CUDA graph holds the other kernels
    wanted = np.where(lengths < least, 0, milestones) * (store.draws or _always_draws(store))
    is_stale, start = (wanted != fitted).any(1), 0
    behind = np.where(wanted > 0, lengths - np.where(is_stale[:, None], 0, sketched), 0)
    for needs_fit, run in groupby(is_stale):
        rows = slice(start, start := start + len(list(run)))
        if needs_fit:
            _fit(store, backend, rows, wanted[rows])
        extend(store, backend, rows, int(behind[rows].max()))
    store.sketched_at = store.added if wanted.any() else None
    store.refit_at = store.added + int(np.where(lengths < least, least - lengths, milestones + stride - count).min())


def _fit(store: Store, backend: ops.Backend, rows: slice, counts: np.ndarray) -> None:
    (kv, _, _, device), tensors = store.require_spec("This"), store.tensors
    tensors["sketch_lengths"][rows].zero_()
    tensors["sketch_fitted"][rows].zero_()
    fitted, size = upload(counts, device), max(_block_elements(device) // (kv.heads * FITTED * kv.k.dim), 1)
    neutral = neutral_stats(kv.k.dim, kv.v.dim, store.rotary, device)[None, None]
    for start in range(0, len(counts) if counts.any() else 0, size):
        own = fitted[start : start + size, :, None]
        some = slice(rows.start + start, rows.start + start + len(own))
        slots = first_drawn(kv.sinks) + torch.arange(FITTED, device=device) * own // FITTED
        keys = _keys(store, backend, some, torch.where(own > 0, slots, -1))
        tensors["sketch_stats"][some] = fit_sketch(keys, tensors["frame"][some] if kv.calibrated else neutral)
    tensors["sketch_fitted"][rows] = fitted


def extend(store: Store, backend: ops.Backend, rows: slice, most: int) -> None:
    """Sketch the tokens that these sequences have gained, which are at most so many."""
    sketch = Sketch._make(x[rows] if isinstance(x, Tensor) else x for x in sketch_of(store, 0))
    codes, _, stats, sketched = sketch[:4]
    ends = store.view()[1].lengths[rows] * (store.tensors["sketch_fitted"][rows] > 0)
    size = max(_block_elements(codes.device) // (sketched.numel() * stats.shape[3]), TAIL)
    for done in range(0, most, size):
        count = (ends - sketched).clamp(0, min(size, most - done))
        slots = run_of(sketched[..., None], min(size, most - done), count[..., None])
        backend.encode_sketch(sketch, _keys(store, backend, rows, slots), slots)
        sketched += count


def _keys(store: Store, backend: ops.Backend, rows: slice, slots: Tensor) -> Tensor:
    """Decode keys from their codes, also where there is an exact copy, which a later rebuild would not have."""
    storage, sequences = narrowed(*store.view(), rows)
    sequences = sequences._replace(quantized_end=sequences.lengths, even_heads=False)
    return backend.unpack_side(storage, sequences, slots, torch.float32, True)


def _block_elements(device: torch.device) -> int:
    """The most channels of keys that are decoded at once. A CPU wants them in its cache, and a GPU few launches."""
    return 2**19 if device.type == "cpu" else 2**24
