"""The one list of tensors that a layer holds. Counting, growing, copying and saving all walk it."""

from collections.abc import Mapping
from functools import cache, lru_cache

import torch
from torch import Tensor

from ..formats import Format, Rotary
from ..formats.frame import neutral_frame
from ..layouts.layout import Geometry
from ..ops.ledger import Ledger
from ..ops.reference.codecs import fields
from ..ops.state import EXACT, Paging, Side, Spec, State
from ..policies import Policy

Description = dict[str, tuple[tuple[int, ...], torch.dtype]]

# What a paged layer keeps in its pool.
POOLED = frozenset(f"{side}_{field}" for side in ("key", "value") for field in ("codes", "scales", "zeros"))
# Every tensor has the batch first. These also have an axis of slots.
SLOTTED = POOLED | {"positions", "scores"}
# What `reset` must clear.
COUNTING = ("counters", "evicted", "query_ends")


@cache  # not by the layout, which would keep its pool alive
def make_spec(format: Format, shape: Geometry, token_major: bool, heads: int, key_dim: int, value_dim: int) -> Spec:
    sinks, recent = format.sinks, format.recent
    if shape.most is not None:  # no more exact tokens than the layout can hold
        sinks = min(sinks, shape.most)
        recent = min(recent, shape.most - (shape.pinned if shape.window else sinks))
    key, value = format._codings(key_dim, value_dim)
    return Spec(
        key, value, heads, sinks, recent, format._calibrated, shape.window, shape.pinned, token_major, shape.page
    )


@lru_cache(maxsize=16)  # a model asks the same for each of its layers
def describe(spec: Spec, batch: int, slots: int, dtype: torch.dtype) -> Description:
    """The shape and dtype of each tensor."""
    records = _records(spec, batch, slots)
    tensors: Description = {"counters": ((batch, spec.heads, 3), torch.int32)}
    for side, coding in (("key", spec.k), ("value", spec.v)):
        for field, (width, kind) in fields(coding, dtype).items():
            tensors[f"{side}_{field}"] = ((*records, width), kind)
        if spec.sinks + spec.recent:
            tensors[f"{side}_exact"] = ((batch, spec.heads, spec.sinks + spec.recent, coding.dim), dtype)
    if spec.calibrated:
        tensors["frame"] = ((batch, spec.heads, 6, max(spec.k.dim, spec.v.dim)), torch.float32)
    return tensors


def describe_ledger(policy: Policy | None, spec: Spec, batch: int, slots: int, dtype: torch.dtype) -> Description:
    """What a policy adds."""
    if policy is None:
        return {}
    per_slot = (*_records(spec, batch, slots), 1)
    tensors: Description = {"evicted": ((batch,), torch.int32), "positions": (per_slot, torch.int32)}
    if policy._KEEPS_SCORES:
        tensors["scores"] = (per_slot, torch.float32)
    if policy.renumbers:
        tensors["sink_keys"] = ((batch, spec.heads, policy.sinks, spec.k.dim), dtype)
    return tensors


def describe_queries(policy: Policy, spec: Spec, batch: int, query_heads: int, dtype: torch.dtype) -> Description:
    """These come with the first queries, which tell their number of heads."""
    ring = policy.queries
    return {"queries": ((batch, query_heads, ring, spec.k.dim), dtype), "query_ends": ((batch, ring), torch.int32)}


def _records(spec: Spec, batch: int, slots: int) -> tuple[int, int, int]:
    return (batch, slots, spec.heads) if spec.token_major else (batch, spec.heads, slots)


def allocate(description: Description, spec: Spec, device: torch.device, rotary: Rotary | None) -> dict[str, Tensor]:
    tensors = {}
    for name, (shape, kind) in description.items():
        if name == "frame":
            tensors[name] = neutral_frame(spec.k.dim, spec.v.dim, rotary, device).expand(shape).clone()
        else:
            # No result depends on a dead slot, and on a GPU the launches that clear them would slow a short prompt.
            make = torch.empty if device.type == "cuda" and name.startswith(("key_", "value_")) else torch.zeros
            tensors[name] = make(shape, dtype=kind, device=device)
    return tensors


def first_slots(tensors: Mapping[str, Tensor], spec: Spec, slots: int) -> dict[str, Tensor]:
    """Views that leave out the slots from `slots` on."""
    axis = 1 if spec.token_major else 2
    return {name: x.narrow(axis, 0, slots) if name in SLOTTED else x for name, x in tensors.items()}


def widened(tensors: Mapping[str, Tensor], spec: Spec, slots: int) -> dict[str, Tensor]:
    """The same contents in `slots` slots."""

    def widen(x: Tensor) -> Tensor:
        before, axis = ((0, 0, 0, 0), 1) if spec.token_major else ((0, 0), 2)
        return torch.nn.functional.pad(x, (*before, 0, slots - x.shape[axis])).contiguous()

    wider = {name: widen(x) if name in SLOTTED else x for name, x in tensors.items()}
    if (table := tensors.get("table")) is not None:
        wider["table"] = torch.nn.functional.pad(table, (0, 1 + slots // spec.page - table.shape[1]))
    return wider


def copied(tensors: Mapping[str, Tensor], spec: Spec, slots: int) -> dict[str, Tensor]:
    """`widened`, sharing no memory."""
    return widened({name: x if name in SLOTTED else x.clone() for name, x in tensors.items()}, spec, slots)


def follows_dtype(name: str, spec: Spec) -> bool:
    """Whether the tensor holds keys or values as they came."""
    return name.endswith(("_exact", "sink_keys", "queries")) or (name.endswith("_codes") and spec.k.kind == EXACT)


def heads_first(tensors: Mapping[str, Tensor], spec: Spec) -> Mapping[str, Tensor]:
    if not spec.token_major:
        return tensors
    return {name: x.transpose(1, 2) if name in SLOTTED else x for name, x in tensors.items()}


def as_ledger(tensors: Mapping[str, Tensor], spec: Spec) -> Ledger:
    return Ledger._make(map(heads_first(tensors, spec).get, Ledger._fields))


def as_state(tensors: Mapping[str, Tensor], spec: Spec) -> State:
    tensors = heads_first(tensors, spec)
    get = tensors.get
    keys = Side(tensors["key_codes"], get("key_scales"), get("key_zeros"), get("key_exact"))
    values = Side(tensors["value_codes"], get("value_scales"), get("value_zeros"), get("value_exact"))
    table = get("table")
    paging = None if table is None else Paging(table, (table.shape[1] - 1) * spec.page, keys.codes.shape[2])
    return State(keys, values, tensors["counters"], get("frame"), paging)
