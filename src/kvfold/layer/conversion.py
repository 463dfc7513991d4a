"""Change the format or the layout of layers, keeping what they hold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from .. import ops
from ..errors import CacheError
from ..formats import Format
from ..layouts import Growable, Layout, Paged, Ring, require_layout, window_pattern
from ..ops.ledger import Ledger
from . import buffers
from .layer import KVLayer


def convert(
    target: Any, format: str | Format | None = None, layout: Layout | None = None, windows: Sequence[int] | None = None
) -> None:
    """Convert, in place, a `KVLayer`, a `Cache`, or every `KVLayer` inside a module: all of them or none.

    Contents, positions, policy, dtype and device stay. `windows` is a pattern that repeats over the layers: [0, 8]
    makes every second one a `Ring(8)`, and leaves the others their layout. A cache from `for_model` takes
    only a `format`, since its model decides the rest.
    """
    if not isinstance(target, nn.Module) and hasattr(target, "core"):  # `hf` cannot be imported from here
        if layout is not None or windows is not None:
            raise CacheError("A cache from for_model can change only its format. Pass layout or window to for_model.")
        target = target.core
    layers = [x for x in target.modules() if isinstance(x, KVLayer)] if isinstance(target, nn.Module) else []
    if not layers:
        raise CacheError(f"There is no KVLayer to convert in this {type(target).__name__}.")
    for layer in layers:
        layer._require_convertible()
    if layout is not None:
        require_layout(layout)
    results = [
        _converted(layer, layer.format if format is None else format, _with_window(layout or layer.layout, window))
        for layer, window in zip(layers, window_pattern(windows, len(layers)), strict=True)
    ]
    for layer, result in zip(layers, results, strict=True):
        layer._become(result)


def _with_window(layout: Layout, window: int) -> Layout:
    if not window:
        return layout
    return replace(layout, window=window) if isinstance(layout, Ring) else Ring(window, token_major=layout.token_major)


def _converted(old: KVLayer, format: str | Format, layout: Layout) -> KVLayer:
    # Pages are taken last, when it is known how many the rows need.
    flat = Growable(token_major=layout.token_major) if isinstance(layout, Paged) else layout
    new = type(old)(format, flat, None if flat.geometry.window else old.policy, rotary=old.rotary, backend=old._backend)
    if old._held is not None:
        with ops.running_on(old._held.device):
            _copy(old, new)
    if isinstance(layout, Paged):
        new._enter_pool(layout)
    return new


def _copy(old: KVLayer, new: KVLayer) -> None:
    held = old._require_held("convert")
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
    old._copy_tokens_to(new)
    if new._schedule is not None and old._schedule is not None:
        new._schedule.resume(old._schedule)
        _copy_ledger(old, new, longest)


def _copy_ledger(old: KVLayer, new: KVLayer, slots: int) -> None:
    def ledger(layer: KVLayer) -> Ledger:
        spec = layer._require_held("convert").spec
        return buffers.as_ledger(buffers.first_slots(layer._tensors, spec, slots), spec)

    for target, source in zip(ledger(new), ledger(old), strict=True):
        if target is not None and source is not None:
            target.copy_(source)
