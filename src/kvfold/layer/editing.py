"""Reset, crop, reorder, join and move a layer's sequences.

Each `plan_` function makes every refusal and returns the change, so that several layers change together or not at all.
"""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import ops
from ..errors import CacheError
from ..ops.addresses import lengths_of, quantized_end, run_of
from ..ops.reference.store import keep_residual
from . import buffers, reading, store_factory, validation, writing
from .buffers import QUANTIZED_END
from .stores.contiguous import contiguous_copy
from .stores.offloaded import require_join, require_reorder
from .transaction import changing
from .writing import Parts

# Makes a change that has been checked. Call it within `changing(layer.mark)`.
Commit = Callable[[], None]


def _nothing() -> None:
    pass


def reset(*layers: Parts, keeps_memory: bool = False) -> None:
    """Forget every token. With `keeps_memory`, a growable layer keeps its addresses too."""
    with changing(*(layer.mark for layer in layers), from_scratch=True):
        for layer in layers:
            may_keep = keeps_memory and layer.store.spec is not None and layer.mark.depth == 1
            (layer.store.rewind if may_keep and not layer.store.geometry.page else layer.store.clear)()
            if store_factory.shares_pages(layer) or layer.is_compressed:
                store_factory.adopt(layer, store_factory.make_store(layer.store.settings, None), None)
            elif layer.evictor is not None:
                layer.evictor.reset()


def plan_crop(layer: Parts, counts: Sequence[int]) -> Commit:
    """Drop the newest `counts[i]` tokens of sequence i."""
    store, evictor = layer.store, layer.evictor
    store.mark.require_clear()
    if store.spec is None or not any(counts):
        return _nothing
    kv, sequences = store.spec.kv, store.view()[1]
    if evictor is not None:
        evictor.require_unbroken(sequences.lengths, counts)
    old = torch.cat([lengths_of(sequences), quantized_end(kv, sequences), reading.oldest_held(store)], 2).cpu()
    (lengths, _, oldest), dropped = old.unbind(2), old.new_tensor(counts)[:, None]
    left = (lengths - dropped).clamp(min=0)
    for row, head in ((left > kv.pinned) & (oldest > (left - kv.window).clamp(min=kv.pinned))).nonzero().tolist():
        length, first = int(lengths[row, head]), int(oldest[row, head])
        raise CacheError(
            f"Cannot drop {counts[row]} of {length} tokens: those before position {first} are gone, so at most "
            f"{length - kv.window - first} can be dropped. Use a Ring with more slack, or fork() earlier."
        )
    # Statistics that came mostly from the dropped tokens are taken again, if all that is left can be residual.
    is_stale = (dropped > left) & (left <= kv.sinks + kv.recent) & (oldest.minimum(left) <= kv.pinned) & kv.calibrated
    if evictor is not None:
        is_stale &= evictor.state.evicted.cpu().amax(1, keepdim=True) == 0
    stale = is_stale.all(1).nonzero()[:, 0].tolist()

    def commit() -> None:
        kept = _decode_first(layer, left, stale) if stale and kv.sinks + kv.recent else None
        counters = store.tensors["counters"]
        counters.copy_(old.minimum(left[..., None]))
        if stale:
            if kept is not None:
                keep_residual(*store.view(), *kept, lengths_of(sequences))
            counters[stale, :, QUANTIZED_END] = 0
            store.forget_stats(stale)
        store.shortest, store.longest = int(left.min()), int(left.max())
        store.release_spare()
        store.cropped()
        if evictor is not None:
            evictor.cropped(sequences.lengths, min(counts))

    return commit


def _decode_first(layer: Parts, counts: Tensor, rows: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the keys, values and positions of these sequences' first `counts` tokens."""
    spec, wanted = layer.store.require_spec("crop"), torch.zeros_like(counts)
    wanted[rows] = counts[rows]
    wanted = wanted[..., None].to(spec.device)
    positions = run_of(torch.zeros_like(wanted), spec.kv.sinks + spec.kv.recent, wanted)
    with ops.running_on(spec.device):
        return *layer.operations.unpack(*layer.store.view(), positions, spec.dtype), positions


def plan_reorder(layer: Parts, rows: Tensor) -> Commit:
    """Make sequence i a copy of old sequence `rows[i]`, from `validation.row_indices`."""
    layer.mark.require_clear()
    require_reorder([layer.store], len(rows))
    return _nothing if layer.store.spec is None else lambda: layer.store.pick_rows(rows)


def plan_join(layer: Parts, other: Parts) -> Commit:
    if type(other) is not type(layer):
        raise CacheError(f"join takes another {type(layer).__name__}, not {type(other).__name__}.")
    for name in ("format", "layout", "policy", "head_budgets", "rotary", "sparse", "offload", "prefill"):
        if (ours := getattr(layer, name)) != (theirs := getattr(other, name)):
            raise CacheError(f"Rows can join only with the same {name}: {theirs} is not {ours}.")
    for x in (layer, other):
        x.mark.require_clear()
    keeps_own = any(layer.store.held())
    if not any(other.store.held()):
        return _nothing
    is_unlike = other.is_compressed != layer.is_compressed
    if is_unlike and keeps_own:
        raise CacheError("Compressed rows can join only compressed ones. Compress the others too, if only with keep=1.")
    sides = [layer, other] if keeps_own else [other]
    first, last = (x.store.require_spec("join")._replace(batch=0) for x in (sides[0], other))
    if first != last:
        raise CacheError(validation.mismatch(first, last))
    heads = {x.store.tensors["queries"].shape[1] for x in sides if "queries" in x.store.tensors}
    if len(heads) > 1:
        raise CacheError(f"Rows can join only with the same number of query heads, not {sorted(heads)}.")
    require_join([(layer.store, other.store)])

    def commit() -> None:
        if store_factory.shares_pages(layer):
            store_factory.adopt(layer, store_factory.unshared(layer), None)
        if is_unlike:
            evictor = copy.copy(other.evictor) if other.is_compressed else None
            store_factory.adopt(layer, store_factory.make_store(layer.store.settings, evictor), evictor)
        for x in sides if heads else ():
            writing.make_room(x, x.store.require_spec("join"), 0, *heads)
        layer.store.add_rows(store_factory.unshared(other), keeps_own)
        layer.store.recount()
        if layer.evictor is not None:
            evictors = [x.evictor for x in sides if x.evictor is not None]
            layer.evictor.steps, layer.evictor.scale = max(x.steps for x in evictors), evictors[0].scale
            layer.evictor.ring_full_at = 0

    return commit


def move(layer: Parts, like: Tensor) -> None:
    """Move a layer to the dtype and device of `like`. Scales and statistics keep their dtypes."""
    store, spec = layer.store, layer.store.require_spec("to")
    store.mark.require_clear()
    if store.layout.geometry.page:
        raise CacheError("A paged layer cannot leave its pool. kvfold.convert it to Growable() first.")
    validation.supported_dtype(like.dtype)
    if store.settings.offload and like.device != spec.device:
        raise CacheError("An offloaded layer stays with its GPU. To move it, save it and load it there.")
    if store_factory.shares_pages(layer):
        store_factory.adopt(layer, store := store_factory.unshared(layer), None)
    store.forget_sketch()  # exact keys are rounded anew
    source = contiguous_copy(store, max(store.longest, 1), with_evictor=True) if store.geometry.page else store
    with torch.inference_mode(False):
        moved = {
            name: x.to(like.device, like.dtype if buffers.follows_dtype(name, spec.kv) else None)
            for name, x in source.tensors.items()
        }
    source.install(spec._replace(dtype=like.dtype, device=like.device), moved)
    if source is not store:
        store_factory.adopt(layer, store_factory.paged_from(source, store.settings, layer.evictor), layer.evictor)
