"""Copy a layer's tokens out as named tensors, and back in. Saved files and stored prefixes both go through here."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ...eviction.state import EvictionState
from ...ops.addresses import quantized_end, residual_positions
from .. import buffers, reading, store_factory, writing
from ..buffers import LENGTH, QUANTIZED_END
from ..layer import KVLayer
from ..spec import LayerSpec
from ..stores.base import Store
from ..transaction import changing

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
# Which residual slots are dead, by all that decides it.
Masks = dict[object, Tensor]


class LayerState(NamedTuple):
    """What some sequences of a layer hold, without the layer's settings.

    The tensors have the names, and the axes, that a contiguous store gives them. Where heads differ in length, the
    slots are instead [sum of the lengths, width], one head after another, since most would be padding.

    The description is JSON: `shape` (batch, KV heads, key size, value size); `dtype`; `slots`, those of the longest
    head; the evictor's `steps` and `scale`; and `compressed`, which is None or the protected `sinks` and `recent`.
    """

    description: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors.values())

    @property
    def has_slots(self) -> bool:
        return "key_codes" in self.tensors

    @property
    def calibration_length(self) -> int:
        """The length up to which a write or a crop may measure the statistics again, and so change the codes."""
        return self.tensors["key_exact"].shape[2] if {"key_exact", "frame"} <= self.tensors.keys() else 0

    def copy(self, device: torch.device | str | None = None) -> Self:
        """Copy the tensors, to `device` if one is given, so that they share nothing with the layer."""
        own = {
            name: x.to(device or x.device, copy=True, memory_format=torch.contiguous_format)
            for name, x in self.tensors.items()
        }
        return self._replace(tensors=own)


def state_dict(layer: KVLayer, rows: slice = slice(None), with_slots: bool = True) -> LayerState:
    """Return the state of a layer's `rows`. Its tensors may be views of the layer's, so `copy` it to keep it.

    An append-only layer's slots never change. So a caller may leave them out, and keep or share them by itself, from
    `Store.span`. Nothing then waits for the device.
    """
    store, evictor, spec = layer.store, layer.evictor, layer.store.require_spec("This")
    names = buffers.describe_sequences(spec).keys() | (() if evictor is None else EvictionState._fields)
    tensors = {name: x[rows] for name, x in store.tensors.items() if name in names}
    lengths, slots = tensors["counters"][..., LENGTH], 0
    if with_slots:
        held = store.span(rows, 0, slots := min(int(lengths.max()), store.capacity))
        if store.even_heads:
            tensors |= buffers.heads_first(held, spec.kv)
        else:
            is_held = _is_held(lengths, slots)
            tensors |= {name: x[is_held] for name, x in held.items()}
    description = {
        "shape": [len(lengths), spec.kv.heads, spec.kv.k.dim, spec.kv.v.dim],
        "dtype": str(spec.dtype).removeprefix("torch."),
        "slots": slots,
        "steps": 0 if evictor is None else evictor.steps,
        "scale": evictor and evictor.scale,
        "compressed": evictor and evictor.protected,
    }
    return LayerState(description, tensors)


def load_state_dict(
    layer: KVLayer, state: LayerState, device: torch.device | str | None = None, tokens: int = 0
) -> None:
    """Copy a state, from any device, into an empty layer that has the settings of its source. It is not checked.

    The layer ends on `device`, by default the state's. If it is contiguous and has the room, it keeps its addresses.

    A state without slots gives the layer its first `tokens` tokens, whose slots the caller then fills through
    `Store.span`. Both must happen within one `store_factory.filling`.
    """
    about, tensors = state
    if about["compressed"] and layer.evictor is None:
        store_factory.make_compressed(layer, **about["compressed"])
    with changing(layer.mark), store_factory.filling(layer):
        store, spec = layer.store, spec_of(layer, about, device or tensors["counters"].device)
        query_heads = tensors["queries"].shape[1] if "queries" in tensors else None
        writing.make_room(layer, spec, about["slots"] or tokens, query_heads)
        store.forget_sketch()
        for name in tensors.keys() - buffers.SLOTTED:
            x = _upload(tensors[name], spec.device)
            own = store.tensors[name]
            if own.shape != x.shape:  # the survivors' positions, and the ring of queries, widen as a layer grows
                x = buffers.padded(x, tuple(map(max, own.shape, x.shape)))
            if own.shape == x.shape:
                own.copy_(x)
            else:
                store.install(spec, store.tensors | {name: x})
        counters, sequences = store.tensors["counters"], store.view()[1]
        if not state.has_slots:
            counters[..., QUANTIZED_END, None] = quantized_end(spec.kv, sequences)
            counters.clamp_(max=tokens)
            store.shortest = store.longest = tokens
            return
        held = slice(None) if store.even_heads else _is_held(sequences.lengths, about["slots"])
        for name, slots in store.span(slice(None), 0, about["slots"]).items():
            x = _upload(tensors[name], spec.device)
            slots[held] = x.transpose(1, 2) if store.even_heads and spec.kv.token_major else x
        store.recount()
        if layer.evictor is not None:
            layer.evictor.resume(sequences.lengths, about["steps"], about["scale"])


def spec_of(layer: KVLayer, description: dict[str, Any], device: torch.device | str) -> LayerSpec:
    """Return the spec that a described state would give the layer, or refuse a shape that it cannot take."""
    batch, heads, key_dim, value_dim = description["shape"]
    like = torch.empty(0, dtype=_DTYPES[description["dtype"]], device=device)
    return layer.fit_spec(batch, heads, key_dim, value_dim, like)


def scrubbed(
    state: LayerState, store: Store, rows: slice = slice(None), device: torch.device | str = "cpu",
    masks: Masks | None = None,
) -> LayerState:  # fmt: skip
    """Copy a state that was just taken, and zero its dead entries, so that no dropped text goes to disk.

    Layers that are copied together may share `masks`, which saves most of the time where only residual tokens are.
    """
    (about, tensors), kv, masks = state.copy(device), store.require_spec("This").kv, {} if masks is None else masks
    if state.has_slots and store.even_heads:
        dead = (reading.slot_positions(store) < 0)[rows, :, : about["slots"]].to(device)
        for name in tensors.keys() & buffers.SLOTTED:
            x = tensors[name]
            (x.transpose(1, 2) if kv.token_major else x).masked_fill_(dead[..., None], 0)
    if "key_exact" in tensors:
        key = kv, device, store.capacity, store.geometry.pinned, store.even_heads, str(tensors["counters"].tolist())
        if key not in masks:
            dead = reading.if_held(residual_positions(kv, store.view()[1]), store)[rows] < 0
            masks[key] = dead.expand(tensors["key_exact"].shape[:3]).to(device).nonzero()
        for name in ("key_exact", "value_exact") if len(masks[key]) else ():
            tensors[name][masks[key].unbind(1)] = 0
    if "evicted" in tensors:
        EvictionState.among(tensors).scrub()
    return LayerState(about, tensors)


def is_append_only(layer: KVLayer) -> bool:
    """Tell whether every token stays in the slot of its position."""
    return layer.evictor is None and not layer.store.geometry.window


def shortest_crop(layer: KVLayer, row: int, length: int) -> int:
    """Return the fewest tokens that a sequence which has seen `length` can be cropped to."""
    if is_append_only(layer):
        return 0
    store = layer.store
    if layer.evictor is not None:
        return max(length - int(layer.evictor.unbroken(store.view()[1].lengths)[row]), 0)
    oldest = int(reading.oldest_held(store)[row].max())
    return min(oldest + store.geometry.window, length) if oldest > store.geometry.pinned else 0


def _is_held(lengths: Tensor, slots: int) -> Tensor:
    return torch.arange(slots, device=lengths.device) < lengths[..., None]


def _upload(x: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda" and x.is_cpu and not x.is_pinned():
        # All of torch's threads then read a mapped file, where the driver would use one.
        x = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True).copy_(x)
    return x.to(device, non_blocking=device.type == "cuda")
