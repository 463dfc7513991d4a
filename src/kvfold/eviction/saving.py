"""An evictor, and its policy, in a saved file. `docs/files.md` defines both."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from ..errors import CacheError
from ..ops.state import Spec
from ..policies import BUILT_IN, Policy
from .evictor import Description, Evictor


def describe_policy(policy: Policy) -> dict[str, Any]:
    """A class of the user's is only named, with those of its settings that JSON can hold."""
    kind, values = type(policy), {field.name: getattr(policy, field.name) for field in fields(policy)}
    return {
        "kind": kind.__name__.lower() if kind in BUILT_IN.values() else f"custom {kind.__name__}",
        "settings": {name: x for name, x in values.items() if isinstance(x, bool | int | float | str | None)},
    }


def restore_policy(entry: dict[str, Any], given: Policy | None) -> Policy:
    kind, settings = entry["kind"], entry["settings"]
    if given is None and not kind.startswith("custom"):
        return BUILT_IN[kind](**settings)
    if given is None:
        raise CacheError(f"It was saved with a {kind} policy, and a file holds no code. Pass policy= to load.")
    is_same_kind = kind.startswith("custom") or type(given) is BUILT_IN[kind]
    if not is_same_kind or any(getattr(given, name, None) != value for name, value in settings.items()):
        raise CacheError(f"It was saved with policy {kind} and settings {settings}, not {given}.")
    return given


def saved_state(evictor: Evictor, kv: Spec, slots: int) -> dict[str, Tensor]:
    """What is dead is cleared, so that no cropped or earlier text leaves with the file."""
    state = evictor.state
    if evictor.is_even:
        scored = torch.arange(slots, device=state.scored.device)
        scored = torch.where(scored < state.scored[..., None], scored, -1)
        tensors = {"evicted": state.evicted[:, 0]}
        for name, x in (("positions", state.positions_at(scored)), ("scores", state.scores_at(scored))):
            if x is not None:
                tensors[name] = _in_file_order(torch.where(scored < 0, 0, x)[..., None], kv)
    else:
        is_used = torch.arange(state.positions.shape[1], device=state.scored.device) < state.scored.sum(1, keepdim=True)
        tables = {"positions": state.positions, "scores": state.scores}
        tensors = {name: torch.where(is_used, x, 0) for name, x in tables.items() if x is not None}
        tensors |= {"evicted": state.evicted, "scored": state.scored}
    if state.sink_keys is not None:
        tensors["sink_keys"] = torch.where(state.evicted[..., None, None] > 0, state.sink_keys, 0)
    if (ring := state.ring) is not None:
        tensors |= {"queries": torch.where(ring.ends[:, None, :, None] > 0, ring.vectors, 0), "query_ends": ring.ends}
    return tensors


def describe_saved(
    evictor: Evictor, kv: Spec, batch: int, dtype: torch.dtype, slots: int, saved: dict[str, Tensor],
    query_heads: int | None,
) -> Description:  # fmt: skip
    """What `saved_state` gives, for an evictor that has no tensors yet."""
    wanted = evictor.missing(kv, batch, dtype, 0, query_heads)
    shape: tuple[int, ...] = (batch, saved["positions"].shape[1])
    if evictor.is_even:
        shape = (batch, slots, kv.heads, 1) if kv.token_major else (batch, kv.heads, slots, 1)
        wanted["evicted"] = (batch,), wanted.pop("scored")[1]
    return wanted | {name: (shape, wanted[name][1]) for name in wanted.keys() & ("positions", "scores")}


def restore_state(evictor: Evictor, kv: Spec, saved: dict[str, Tensor], lengths: Tensor) -> None:
    """Into an evictor whose tensors are allocated."""
    state = evictor.state
    saved = {name: x.to(lengths.device, copy=True) for name, x in saved.items() if name in state._fields}
    state.evicted.copy_(saved["evicted"].view(len(lengths), -1))
    scored, seen = saved.get("scored"), lengths.long() + state.evicted
    if scored is None:
        scored = torch.where(state.evicted > 0, evictor.budget - evictor.policy.recent, 0)
    is_wrong = (state.evicted < 0) | (scored < 0) | (scored > lengths) | (seen != seen[:, :1]) | (seen >= 2**31)
    if evictor.is_even and not is_wrong.any() and (most := int(scored.sum(1).max())) > state.positions.shape[1]:
        # A layer that has evicted may be saved with no spare slot, and `missing` then leaves no room for these.
        for name in evictor.tensors.keys() & ("positions", "scores"):
            evictor.tensors[name] = evictor.tensors[name].new_zeros(len(scored), most)
        state = evictor.state
    width = (state.positions if evictor.is_even else saved["positions"]).shape[1]
    if is_wrong.any() or scored.sum(1).max() > width or (lengths.cpu().numpy() > evictor.budgets + evictor.spare).any():
        raise ValueError("its counters are out of range")
    if evictor.is_even:
        positions, scores = (
            _in_file_order(saved[x], kv)[..., 0] if x in saved else None for x in ("positions", "scores")
        )
        assert positions is not None
        state.record(scored, positions, scores)
    else:
        evictor.tensors.update({name: saved[name] for name in saved.keys() & ("scored", "positions", "scores")})
    for name in saved.keys() & ("sink_keys", "queries", "query_ends"):
        evictor.tensors[name].copy_(saved[name])


def _in_file_order(x: Tensor, kv: Spec) -> Tensor:
    return x.transpose(1, 2) if kv.token_major else x
