"""Change the format or the layout of layers, keeping what they hold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from . import buffers, decoded, ops
from .errors import CacheError
from .formats import Format
from .layer import KVLayer
from .layouts import Growable, Layout, Paged, Ring, window_pattern
from .mla.layer import LatentLayer
from .ops import reference
from .ops.addresses import oldest_held
from .ops.reference.refill import refill


def convert(
    target: Any, format: str | Format | None = None, layout: Layout | None = None, windows: Sequence[int] | None = None
) -> None:
    """Convert, in place, a `KVLayer`, a `Cache`, or every `KVLayer` inside a module: all of them or none.

    Contents, positions, policy, dtype and device stay. `windows` is a pattern that repeats over the layers: [0, 8]
    makes every second one a `Ring(8)`, and leaves the others their layout. A cache from `for_model` takes
    only a `format`, since its model decides the rest.
    """
    if not isinstance(target, nn.Module):
        target = getattr(getattr(target, "self_attention_cache", target), "_core", target)
        if isinstance(target, nn.Module) and (layout is not None or windows is not None):
            raise CacheError("A cache from for_model can change only its format. Pass layout or window to for_model.")
    layers = [x for x in target.modules() if isinstance(x, KVLayer)] if isinstance(target, nn.Module) else []
    if not layers:
        raise CacheError(f"There is no KVLayer to convert in this {type(target).__name__}.")
    results = []
    for layer, window in zip(layers, window_pattern(windows, len(layers)), strict=True):
        chosen = layer.layout if layout is None else layout
        if window:
            chosen = (
                replace(chosen, window=window)
                if isinstance(chosen, Ring)
                else Ring(window, token_major=chosen.token_major)
            )
        policy = None if isinstance(chosen, Layout) and chosen._shape.window else layer.policy
        # Tokens are converted between contiguous layouts, on either side of which there may be a pool.
        flat = Growable(token_major=chosen.token_major) if isinstance(chosen, Paged) else chosen
        result = type(layer)(
            layer.format if format is None else format, flat, policy, rotary=layer._rotary, backend=layer._backend
        )
        if layer._held is not None:
            with ops.running_on(layer._held.device):
                _copy(layer if layer._pages is None else layer.fork()._leave_pool(), result)
        if isinstance(chosen, Paged):
            result._enter_pool(chosen)
        results.append(result)
    for layer, result in zip(layers, results, strict=True):
        layer._configure(result.format, result.layout, result.policy, result._schedule)
        layer._pages = result._pages
        layer._install(result._held, result._tensors)
        layer._recount()


def _copy(old: KVLayer, new: KVLayer) -> None:
    held, state = old._require_held("convert"), old._state
    spec, longest = held.spec, max(old._counts)
    if new.policy is None and old.policy is not None and old._ledger.evicted.any():
        raise CacheError(
            f"Cannot convert to {new.layout}: it takes no policy, and tokens are already evicted and gone."
        )
    if new._schedule is not None and longest > new._schedule.slots:
        raise CacheError(f"Cannot convert to {new.layout}: the layer holds {longest} tokens.")
    new.allocate(
        held.batch,
        spec.heads,
        spec.k.dim,
        spec.v.dim,
        dtype=held.dtype,
        device=held.device,
        tokens=max(longest, 1),
        num_query_heads=old._tensors["queries"].shape[1] if "queries" in old._tensors else None,
    )
    if isinstance(old, LatentLayer):  # it has no statistics and no gaps
        k, v, held_at = old.read()
        new.append(k, v, held_at[:, 0] >= 0)
        return
    new_spec, oldest = new._require_held("convert").spec, oldest_held(state, spec)
    # Positions from `spec.pinned` up to `oldest` are gone.
    has_gap = oldest > spec.pinned
    needed = (
        (state.lengths - new_spec.window).clamp(min=new_spec.pinned) if new_spec.window else torch.zeros_like(oldest)
    )
    if (has_gap & ((oldest > needed) | (new_spec.pinned > spec.pinned))).any():
        raise CacheError(
            f"Cannot convert to {new.layout}: it needs tokens from position {spec.pinned} to {int(oldest.max()) - 1} "
            "that are gone. Choose a window and sinks that the held tokens cover."
        )
    start = torch.maximum(oldest * has_gap, state.lengths - (new.capacity - new_spec.pinned))
    positions: Tensor = decoded.held_positions(state, spec)
    positions = torch.where((positions < new_spec.pinned) | (positions >= start), positions, -1)
    if positions.shape[1]:
        k, v = reference.unpack(state, spec, positions, held.dtype)
        refill(new._state, new_spec, state, spec, k, v, positions, start)
    if new._schedule is not None and old._schedule is not None:
        new._schedule.resume(old._schedule)
        targets, sources = (
            buffers.as_ledger(buffers.first_slots(x._tensors, x_spec, longest), x_spec)
            for x, x_spec in ((new, new_spec), (old, spec))
        )
        for target, source in zip(targets, sources, strict=True):
            if target is not None and source is not None:
                target.copy_(source)
