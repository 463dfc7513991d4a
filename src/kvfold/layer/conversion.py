"""Change the format or the layout of layers, keeping what they hold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from .. import ops
from ..errors import CacheError
from ..formats import Format
from ..layouts import Growable, Layout, Paged, Ring, require_layout, window_pattern
from ..ops import reference
from ..ops.addresses import lengths_of
from ..ops.reference.refill import refill
from . import buffers, decoded
from .changes import changing
from .layer import KVLayer
from .paged import PagedStore
from .store import Store

Layer = TypeVar("Layer", bound=KVLayer)


def convert(
    target: Any, format: str | Format | None = None, layout: Layout | None = None, windows: Sequence[int] | None = None
) -> None:
    """Convert, in place, a `KVLayer`, a `Cache`, or every `KVLayer` inside a module: all of them or none.

    Contents, positions, policy, dtype and device stay. `windows` is a pattern that repeats over the layers: [0, 8]
    makes every second one a `Ring(8)`, and leaves the others their layout. A cache from `for_model` takes
    only a `format`, since its model decides the rest.
    """
    owners = [target]
    if not isinstance(target, nn.Module) and hasattr(target, "core"):  # `hf` cannot be imported from here
        if layout is not None or windows is not None:
            raise CacheError("A cache from for_model can change only its format. Pass layout or window to for_model.")
        target = target.core
    owners += target.modules() if isinstance(target, nn.Module) else []
    layers = [x for x in owners[1:] if isinstance(x, KVLayer)]
    if not layers:
        raise CacheError(f"There is no KVLayer to convert in this {type(target).__name__}.")
    for owner in owners:
        if hasattr(owner, "require_convertible"):  # it has promised something about its layers
            owner.require_convertible(format)
    if layout is not None:
        require_layout(layout)
    results = [
        _converted(layer, layer.format if format is None else format, _with_window(layout or layer.layout, window))
        for layer, window in zip(layers, window_pattern(windows, len(layers)), strict=True)
    ]
    with changing(*(layer.mark for layer in layers)):
        for layer, result in zip(layers, results, strict=True):
            become(layer, result)


def become(layer: KVLayer, other: KVLayer) -> None:
    """Take the settings and the very parts of a layer that is then thrown away."""
    with changing(layer.mark):
        store, evictor, tensors, own = other.store, other.evictor, dict(other.store.tensors), layer.store.tensors
        store.tensors, store.mark, store.epoch = own, layer.mark, layer.store.epoch
        if evictor is not None:
            evictor.tensors = own
        layer.store, layer.evictor, layer._format, layer._policy = store, evictor, other.format, other._policy
        store.install(store.spec, tensors)


def into_pool(old: Layer, layout: Paged) -> Layer:
    """A paged layer with the contents of a growable one, which is then thrown away."""
    new = _like(old, old.format, layout)
    if old.store.spec is not None:
        assert isinstance(new.store, PagedStore)
        new.store.fill_from(old.store)
    _resume(new, old)
    return new


def _with_window(layout: Layout, window: int) -> Layout:
    if not window:
        return layout
    return replace(layout, window=window) if isinstance(layout, Ring) else Ring(window, token_major=layout.token_major)


def _like(old: Layer, format: str | Format, layout: Layout) -> Layer:
    """An empty layer. It keeps a policy that has no work now, since a later layout may give it some."""
    policy = None if layout.geometry.window else old._policy
    new = type(old)(
        format, layout, policy, token_axis=old.token_axis, rotary=old.rotary, backend=old._backend, index=old.index
    )
    new._policy = old._policy
    return new


def _resume(new: KVLayer, old: KVLayer) -> None:
    if new.evictor is not None:
        new.evictor.steps = max(new.store.longest - new.evictor.budget, old.evictor.steps if old.evictor else 0)
        new.evictor.scale = old.evictor.scale if old.evictor else None


def _converted(old: KVLayer, format: str | Format, layout: Layout) -> KVLayer:
    old.mark.require_clear()
    # Pages are taken last, when it is known how many the heads need.
    new = _like(old, format, Growable(token_major=layout.token_major) if isinstance(layout, Paged) else layout)
    if old.store.spec is not None:
        with ops.running_on(old.store.spec.device):
            _copy(old, new)
    return into_pool(new, layout) if isinstance(layout, Paged) else new


def _copy(old: KVLayer, new: KVLayer) -> None:
    (kv, batch, dtype, device), longest = old.store.require_spec("convert"), max(old.store.held())
    if new.evictor is None and old.evictor is not None and old.evictor.state.evicted.any():
        raise CacheError(
            f"Cannot convert to {new.layout}: it takes no policy, and tokens are already evicted and gone."
        )
    if new.evictor is not None and longest > new.evictor.slots:
        raise CacheError(f"Cannot convert to {new.layout}: the layer holds {longest} tokens.")
    new.store.even_heads = old.store.even_heads
    new.allocate(batch, kv.heads, kv.k.dim, kv.v.dim, dtype=dtype, device=device, tokens=max(longest, 1))
    if old.kind.has_vectors:
        _copy_tokens(old.store, new.store)
    else:  # there are no statistics to carry over, and no gaps
        k, v, positions = old.read()
        new.append(k, v, positions[:, 0] >= 0)
    if new.evictor is not None and old.evictor is not None:
        state = {name: buffers.padded(x, x.shape) for name, x in old.evictor.state._asdict().items() if x is not None}
        new.store.install(new.store.spec, new.store.tensors | state)
    new.store.recount()
    _resume(new, old)


def _copy_tokens(old: Store, new: Store) -> None:
    pinned, oldest, lengths = old.geometry.pinned, decoded.oldest_held(old), lengths_of(old.view()[1])
    # Positions from `pinned` up to `oldest` are gone.
    has_gap, window, new_pinned = oldest > pinned, new.geometry.window, new.geometry.pinned
    needed = (lengths - window).clamp(min=new_pinned) if window else torch.zeros_like(oldest)
    if (has_gap & ((oldest > needed) | (new_pinned > pinned))).any():
        raise CacheError(
            f"Cannot convert to {new.layout}: it needs tokens from position {pinned} to "
            f"{int(oldest.max()) - 1} that are gone. Choose a window and sinks that the held tokens cover."
        )
    start, positions = (oldest * has_gap).maximum(lengths - (new.capacity - new_pinned)), decoded.held_positions(old)
    positions = torch.where((positions < new_pinned) | (positions >= start), positions, -1)
    if positions.shape[2]:
        k, v = reference.unpack(*old.view(), positions, old.require_spec("convert").dtype)
        refill(*new.view(), *old.view(), k, v, positions)
        gone = torch.where(start > new_pinned, start, 0)
        new.tensors["counters"].copy_(torch.cat([lengths, gone, gone], 2))
