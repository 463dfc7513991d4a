"""A layer in a saved file."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

import torch
from torch import Tensor

from .. import layouts
from ..errors import CacheError
from ..formats import Format, Rotary
from ..io.files import Saved
from ..layouts import Paged, Pool
from ..ops.addresses import exact_positions, if_held
from ..ops.state import PARTNER, Spec
from ..policies import BUILT_IN, Policy
from . import buffers, decoded
from .layer import KVLayer
from .storage import Held

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def snapshot(layers: Sequence[KVLayer]) -> Saved:
    """The layers' settings, and what they hold."""
    entries = []
    tensors: dict[str, Tensor] = {}
    for index, layer in enumerate(layers):
        if isinstance(layer.layout, Paged):
            layer = layer.fork()._leave_pool()
        kind = next(x for x in type(layer.layout).__mro__ if x in layouts.SAVED.values()).__name__.lower()
        entry = {
            "format": asdict(layer.format),
            "layout": {"kind": kind} | asdict(layer.layout),
            "token_axis": layer.token_axis,
            "rotary": layer.rotary and asdict(layer.rotary),
            "latent": layer.is_latent,
            "policy": _describe_policy(layer),
            "held": None,
        }
        if (held := layer._held) is not None:
            entry["held"] = {
                "shape": [held.batch, held.spec.heads, held.spec.k.dim, held.spec.v.dim],
                "dtype": str(held.dtype).removeprefix("torch."),
                "capacity": layer.capacity,
            }
            tensors |= {f"layers.{index}.{name}": x for name, x in _live_tensors(layer, held.spec).items()}
        entries.append(entry)
    return Saved({"layers": entries}, tensors)


def _describe_policy(layer: KVLayer) -> dict[str, Any] | None:
    if (schedule := layer._schedule) is None:
        return None
    kind = type(schedule.policy)
    # A class of the user's is only named, and its own settings may be anything.
    name, known = (kind.__name__.lower(), kind) if kind in BUILT_IN.values() else (f"custom {kind.__name__}", Policy)
    settings = {field.name: getattr(schedule.policy, field.name) for field in fields(known)}
    return {"kind": name, "settings": settings, "steps": schedule.steps, "scale": schedule.scale}


def _live_tensors(layer: KVLayer, spec: Spec) -> dict[str, Tensor]:
    """Copies on the CPU. Dead slots are cleared, so that no cropped or earlier text leaves with the file."""
    used = buffers.first_slots(layer._tensors, spec, min(max(layer._counts), layer.capacity))
    tensors = {name: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in used.items()}
    state, copied = layer._state, buffers.as_state(tensors, spec)
    dead = (decoded.slot_positions(state, spec) < 0)[:, None, : copied.capacity].cpu()
    dead_exact = (if_held(exact_positions(state, spec), state, spec) < 0)[:, None].cpu()
    for side in (copied.k, copied.v):
        for x, mask in zip(side, (dead, dead, dead, dead_exact), strict=True):
            if x is not None:
                x[mask.expand(x.shape[:3])] = 0
    if "sink_keys" in tensors:
        tensors["sink_keys"][tensors["evicted"] == 0] = 0
    if "queries" in tensors:
        tensors["queries"].masked_fill_((tensors["query_ends"] == 0)[:, None, :, None], 0)
    return tensors


def restore(
    kind: type[KVLayer],
    saved: Saved,
    index: int,
    device: torch.device | str,
    backend: str | None,
    policy: Policy | None,
    pool: Pool | None,
) -> KVLayer:
    entry = saved.description["layers"][index]
    settings = dict(entry["layout"])
    layer = kind(
        Format(**entry["format"]),
        layouts.SAVED[settings.pop("kind")](**settings),
        entry["policy"] and _restore_policy(entry["policy"], policy),
        token_axis=entry["token_axis"],
        rotary=entry["rotary"] and Rotary(**entry["rotary"]),
        backend=backend,
    )
    if entry["held"] is not None:
        like = torch.empty(0, dtype=_DTYPES[entry["held"]["dtype"]], device=device)
        batch, heads, key_dim, value_dim = entry["held"]["shape"]
        held, capacity = layer._fit(batch, heads, key_dim, value_dim, like), entry["held"]["capacity"]
        tensors = saved.under(f"layers.{index}.")
        _verify(tensors, layer, held, capacity)
        # Widening copies, so the layer keeps nothing that is mapped from the file.
        moved = {
            name: _upload(x, like.device) if like.is_cuda else x.to(like.device, copy=name not in buffers.SLOTTED)
            for name, x in tensors.items()
        }
        layer._install(held, buffers.widened(moved, held.spec, capacity))
        longest = max(layer._recount())
        if (schedule := layer._schedule) is not None:
            schedule.steps = max(int(entry["policy"]["steps"]), longest - schedule.policy.budget, 0)
            schedule.scale = entry["policy"]["scale"] and float(entry["policy"]["scale"])
    if pool is not None and layer.layout.geometry.most is None:
        layer._enter_pool(Paged(pool, token_major=layer.layout.token_major))
    return layer


def _restore_policy(entry: dict[str, Any], given: Policy | None) -> Policy:
    kind, settings = entry["kind"], entry["settings"]
    if given is None and not kind.startswith("custom"):
        return BUILT_IN[kind](**settings)
    if given is None:
        raise CacheError(f"It was saved with a {kind} policy, and a file holds no code. Pass policy= to load.")
    is_same_kind = kind.startswith("custom") or type(given) is BUILT_IN[kind]
    if not is_same_kind or any(getattr(given, name, None) != value for name, value in settings.items()):
        raise CacheError(f"It was saved with policy {kind} and settings {settings}, not {given}.")
    return given


def _upload(x: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory: all of torch's threads then read the file, where the driver would use one."""
    return torch.empty(x.shape, dtype=x.dtype, pin_memory=True).copy_(x).to(device, non_blocking=True)


def _verify(tensors: dict[str, Tensor], layer: KVLayer, held: Held, capacity: int) -> None:
    """Kernels trust shapes, counters and indices, so a file's are checked."""
    counters, shape = tensors["counters"], layer._shape
    longest = int(counters[..., 0].max())
    found = {name: (tuple(x.shape), x.dtype) for name, x in tensors.items()}
    wanted = layer._describe(held, min(longest, capacity))
    if layer.policy is not None and "queries" in tensors:
        group = max(tensors["queries"].shape[1] // held.spec.heads, 1)
        wanted |= buffers.describe_queries(layer.policy, held.spec, held.batch, group * held.spec.heads, held.dtype)
    if found != wanted:
        raise ValueError("its tensors do not match its description")
    is_sized = 0 < capacity <= (shape.most or capacity) if shape.grows else capacity == shape.most
    has_room = longest <= capacity or (shape.window and capacity == shape.most)
    is_ordered = ((counters >= 0) & (counters <= counters[..., :1]) & (counters == counters[:, :1])).all()
    is_ordered &= (tensors.get("evicted", counters) >= 0).all()
    partners = tensors["frame"][:, :, PARTNER] if held.spec.calibrated else torch.zeros(1)
    if not (is_sized and has_room and is_ordered and ((partners >= 0) & (partners < partners.shape[-1])).all()):
        raise ValueError("its counters are out of range")
