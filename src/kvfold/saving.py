"""The saved-cache file: safetensors, with a JSON description in its metadata. `docs/files.md` defines it."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from . import buffers, decoded, header, layouts
from .errors import CacheError
from .formats import Format, Rotary
from .layer import KVLayer
from .layouts import Paged, Pool
from .mla.layer import LatentLayer
from .ops.addresses import exact_positions, if_held
from .ops.state import PARTNER, Spec
from .policies import BUILT_IN, Policy
from .storage import Held

File = str | os.PathLike[str]

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Saved(NamedTuple):
    description: dict[str, Any]
    tensors: dict[str, Tensor]

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): x for name, x in self.tensors.items() if name.startswith(prefix)}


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
            "token_axis": layer._token_axis,
            "rotary": layer._rotary and asdict(layer._rotary),
            "latent": isinstance(layer, LatentLayer),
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


def write(path: File, saved: Saved) -> None:
    """Readers see the old file or the whole new one, whatever happens in between."""
    path = Path(path).resolve()
    metadata = header.encode(saved.description)
    tensors = {name: x.detach().cpu().contiguous() for name, x in saved.tensors.items()}
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".kvfold-") as folder:
            draft = Path(folder, path.name)
            save_file(tensors, draft, metadata)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
    except (OSError, SafetensorError) as error:
        raise CacheError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from error


@contextmanager
def reading(path: File) -> Iterator[Saved]:
    """The file's contents. Whatever is found wrong with them, here or by the caller, is a `CacheError`."""
    header.require_file(path)
    try:
        with safe_open(path, "pt") as file, torch.inference_mode(False):
            description = header.decode(file.metadata() or {})
            yield Saved(description, {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except CacheError as error:
        raise CacheError(f"Cannot load {path}. {error}") from None
    except (OSError, SafetensorError, LookupError, TypeError, ValueError) as error:
        raise CacheError(f"Cannot load {path}: it is cut short, damaged or no saved cache ({error}).") from error


def restore(
    saved: Saved, index: int, device: torch.device | str, backend: str | None, policy: Policy | None, pool: Pool | None
) -> KVLayer:
    entry = saved.description["layers"][index]
    settings = dict(entry["layout"])
    layer = (LatentLayer if entry["latent"] else KVLayer)(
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
    if pool is not None and layer.layout._shape.most is None:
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
