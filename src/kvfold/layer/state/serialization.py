"""Write a layer's settings and state as a saved file has them, and check and read them. See `docs/file-format.md`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ... import layouts
from ...eviction import saving as eviction
from ...formats import Format, Rotary
from ...io.files import Saved
from ...layouts import Growable, Paged, Pool
from ...ops.state import NO_LIMIT, PARTNER
from ...policies import Policy
from .. import store_factory, validation
from ..buffers import LENGTH
from ..layer import KVLayer
from ..out_of_memory import OutOfMemory
from ..sparse_config import Sparse, SparsePrefill
from ..spec import LayerSpec
from .state_dict import LayerState, load_state_dict, scrubbed, spec_of, state_dict

# A growable layer is loaded with at most this many spare slots beyond what its layout would give it.
MOST_SPARE = 4096


def snapshot(layers: Sequence[KVLayer]) -> Saved:
    """Copy the layers to the host, as the description and the tensors of a file."""
    states = [_save(layer) for layer in layers]
    tensors = {f"layers.{index}.{name}": x for index, (_, own) in enumerate(states) for name, x in own.items()}
    return Saved({"layers": [entry for entry, _ in states]}, tensors)


def _save(layer: KVLayer) -> tuple[dict[str, Any], dict[str, Tensor]]:
    layer.mark.require_clear()
    store, evictor, layout = layer.store, layer.evictor, layer.layout
    if isinstance(layout, Paged):
        layout = Growable(token_major=layout.token_major)
    kind = next(x for x in type(layout).__mro__ if x in layouts.SAVED.values()).__name__.lower()
    policy = None if layer.given_policy is None else eviction.describe_policy(layer.given_policy)
    active = None if layer.policy is None else evictor
    entry = {
        "format": asdict(layer.format),
        "layout": {"kind": kind} | asdict(layout),
        "token_axis": layer.token_axis,
        "rotary": layer.rotary and asdict(layer.rotary),
        "index": layer.index,
        "latent": layer.is_latent,
        "policy": policy and active and policy | {"steps": active.steps, "scale": active.scale},
        "idle_policy": policy if active is None else None,
        "head_budgets": layer.head_budgets,
        "compressed": evictor and evictor.protected,
        "sparse": layer.sparse and asdict(layer.sparse),
        "offload": layer.offload,
        "prefill": layer.prefill and asdict(layer.prefill),
        "held": None,
    }
    if store.spec is None:
        return entry, {}
    (about, tensors), capacity = scrubbed(state_dict(layer), store), store.capacity
    if store.geometry.page:
        capacity = min(Growable().slots_for(about["slots"]), store.geometry.max_slots or NO_LIMIT)
    entry["held"] = {"shape": about["shape"], "dtype": about["dtype"], "capacity": capacity}
    return entry, tensors if evictor is None else eviction.to_file(evictor, store.spec.kv, tensors, about["slots"])


def restore(
    kind: type[KVLayer], saved: Saved, index: int, device: torch.device | str, backend: str | None,
    policy: Policy | None, pool: Pool | None,
) -> KVLayer:  # fmt: skip
    """Make a file's layer `index`, on `device`. It keeps nothing that is mapped from the file."""
    entry = saved.description["layers"][index]
    settings = dict(entry["layout"])
    layout = layouts.SAVED[settings.pop("kind")](**settings)
    # Where there is no GPU to spare, or in a pool, the same tokens are simply not offloaded.
    offload = entry.get("offload", False) and pool is None and torch.device(device).type == "cuda"
    if pool is not None and layout.geometry.max_slots is None:
        layout = Paged(pool, token_major=layout.token_major)
    layer = kind(
        Format(**entry["format"]),
        layout,
        entry["policy"] and eviction.restore_policy(entry["policy"], policy),
        token_axis=entry["token_axis"],
        rotary=entry["rotary"] and Rotary(**entry["rotary"]),
        backend=backend,
        index=entry.get("index"),
        head_budgets=entry["policy"] and entry.get("head_budgets"),
        sparse=entry.get("sparse") and Sparse(**entry["sparse"]),
        offload=offload,
        prefill=entry.get("prefill") and SparsePrefill(**entry["prefill"]),
    )
    if (idle := entry.get("idle_policy")) and not idle["kind"].startswith("custom"):
        layer.given_policy = eviction.restore_policy(idle, None)
        layer.head_budgets = validation.head_budgets(entry["head_budgets"], layer.given_policy)
    if entry.get("compressed"):
        if layer.evictor is not None or layer.is_latent or layer.offload or layout.geometry.window:
            raise ValueError("a layer of its kind cannot be compressed")
        store_factory.make_compressed(layer, **entry["compressed"])
    if entry["held"] is not None:
        with store_factory.filling(layer):
            _load(layer, entry, saved.under(f"layers.{index}."), device)
    return layer


def _load(layer: KVLayer, entry: dict[str, Any], tensors: dict[str, Tensor], device: torch.device | str) -> None:
    store, capacity, spec = layer.store, entry["held"]["capacity"], spec_of(layer, entry["held"], device)
    slots = min(longest := _verify(tensors, layer, spec, capacity), capacity)
    if layer.evictor is not None:
        tensors = eviction.from_file(layer.evictor, spec.kv, tensors, tensors["counters"][..., LENGTH])
    if store.geometry.grows:
        capacity = min(capacity, store.layout.slots_for(longest) + MOST_SPARE)
    # Spare slots are left untouched, but for those between uneven heads, which are copied into pages.
    make, wanted = torch.empty if store.even_heads else torch.zeros, store.describe(spec, capacity)
    try:
        own = {name: make(shape, dtype=dtype, device=spec.device) for name, (shape, dtype) in wanted.items()}
    except RuntimeError as error:
        raise OutOfMemory(f"Its layers have {capacity:,} slots, for which {spec.device} has no memory.") from error
    store.install(spec, own)
    policy = entry["policy"] or {"steps": 0, "scale": None}
    about = {"slots": slots, "steps": int(policy["steps"]), "scale": policy["scale"] and float(policy["scale"])}
    load_state_dict(layer, LayerState(entry["held"] | about | {"compressed": entry.get("compressed")}, tensors), device)


def _verify(tensors: dict[str, Tensor], layer: KVLayer, spec: LayerSpec, capacity: int) -> int:
    """Check a file's shapes, counters and indices, which the kernels trust. Return the longest length."""
    counters, store, geometry = tensors["counters"], layer.store, layer.store.geometry
    lengths = [int(x) for x in counters[..., LENGTH].flatten().tolist()]
    wanted = store.describe(spec, slots := min(longest := max(lengths), capacity))
    if not store.even_heads:
        wanted |= {name: ((sum(lengths), width), dtype) for name, (width, dtype) in layer.kind.fields(spec).items()}
    if layer.evictor is not None:
        wanted |= eviction.describe_file(layer.evictor, *spec[:3], slots, tensors)
    if {name: (tuple(x.shape), x.dtype) for name, x in tensors.items()} != wanted:
        raise ValueError("its tensors do not match its description")
    is_sized = 0 < capacity <= min(geometry.max_slots or NO_LIMIT, NO_LIMIT) and (
        geometry.grows or capacity == geometry.max_slots
    )
    has_room = longest <= capacity or (geometry.window and capacity == geometry.max_slots)
    is_even = (counters == counters[:, :1]) | (not store.even_heads)
    is_ordered = ((counters >= 0) & (counters <= counters[..., :1]) & is_even).all()
    partners = tensors["frame"][:, :, PARTNER] if spec.kv.calibrated else torch.zeros(1)
    if not (is_sized and has_room and is_ordered and ((partners >= 0) & (partners < partners.shape[-1])).all()):
        raise ValueError("its counters are out of range")
    return longest
