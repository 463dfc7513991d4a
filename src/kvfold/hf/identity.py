"""Enough about a model to tell its saved caches from another's, without reading all of its weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import CacheError
from ..formats import Rotary

MATRICES, VALUES = 16, 16
# Settings that change the keys and values while the weights stay the same.
_SETTINGS = (
    "num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act", "hidden_activation", "rms_norm_eps",
    "layer_norm_eps", "attn_logit_softcapping", "query_pre_attn_scalar",
)  # fmt: skip


class Origin(NamedTuple):
    facts: dict[str, Any]
    dtype: str
    weights: dict[str, Tensor]  # a sample


def origin_of(model: nn.Module, decoder: Any, facts: dict[str, Any]) -> Origin:
    return Origin(facts, str(decoder.dtype), sample_weights(decoder))


def settings(config: Any) -> dict[str, Any]:
    return {name: value for name in _SETTINGS if isinstance(value := vars(config).get(name), int | float | str)}


def sample_weights(decoder: nn.Module, names: list[str] | None = None) -> dict[str, Tensor]:
    """The first few values of a spread of weight matrices, or of those named."""
    matrices = {
        name: x for name, x in decoder.named_parameters() if x.ndim == 2 and x.is_floating_point() and not x.is_meta
    }
    if names is None:
        names = list(matrices)[:: max(len(matrices) // MATRICES, 1)]
    # Under tensor parallelism this is the rank's own shard, as is its cache.
    local = {
        name: getattr(matrices[name].detach(), "_local_tensor", matrices[name].detach())
        for name in names
        if name in matrices
    }
    return {name: x[-1, :VALUES].to(torch.float32, copy=True) for name, x in local.items()}


def require_same(
    facts: dict[str, Any], saved_facts: dict[str, Any], decoder: nn.Module, sample: dict[str, Tensor]
) -> None:
    for name, value in saved_facts.items():
        if facts.get(name, value) != value:
            raise CacheError(
                f"It was saved from another model: its {name} is {value}, and this model's is {facts[name]}."
            )
    for name, ours in sample_weights(decoder, list(sample)).items():
        if ours.shape != sample[name].shape or not _is_close(ours.cpu(), sample[name]):
            raise CacheError(f"It was saved from another model: the weights of {name} differ.")


def require_same_rotary(rotary: Rotary | None, saved: Rotary | None) -> None:
    ours, theirs = (torch.tensor(x.frequencies if x else ()) for x in (rotary, saved))
    if ours.shape == theirs.shape and not _is_close(ours, theirs):
        raise CacheError("It was saved from another model: the rotary frequencies differ.")


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    """The same model may have been loaded in another precision."""
    return torch.allclose(ours, theirs, rtol=2**-7, atol=1e-7)
