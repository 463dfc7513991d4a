"""Recognize attention with a trained indexer, and say what its keys take."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers.cache_utils import CacheLayerMixin

# The cache layer of attention with an indexer, in older and newer versions.
_INDEXED_LAYERS = ("DynamicIndexedLayer", "DynamicCompressedLayer")
# How the parameters of each kind of indexer begin, and the attributes that it has.
_LATENT = ("hidden_states", "q_resid", "position_embeddings", "attention_mask"), ("n_heads", "head_dim")
_POOLING = (
    ("hidden_states", "position_embeddings", "attention_mask"),
    ("index_n_heads", "index_head_dim", "compress_ratio"),
)


def find(layers: Sequence[Any], decoder: nn.Module, config: Any) -> list[Any]:
    """Return the attention modules, if each has an indexer that kvfold can follow, or takes an earlier one's picks.

    A latent model's indexer must pick single tokens, and any other's must pool its keys.
    """
    attending = [index for index, x in enumerate(layers) if isinstance(x, CacheLayerMixin)]
    if any(type(layers[index]).__name__ not in _INDEXED_LAYERS for index in attending):
        return []
    modules = modules_in(decoder)
    if getattr(config, "kv_lora_rank", None):
        fits = getattr(config, "index_group_size", 1) == 1
        fits &= all(x.indexer is None or _can_follow(x.indexer, _LATENT) for x in modules)
    else:
        fits = all(_can_follow(x.indexer, _POOLING) for x in modules)
    return modules if fits and [x.layer_idx for x in modules] == attending else []


def modules_in(decoder: nn.Module) -> list[Any]:
    return [x for x in decoder.modules() if hasattr(x, "indexer") and hasattr(x, "layer_idx")]


def pools_once(config: Any) -> bool:
    """Tell whether this version of transformers caches pooled keys, or pools them all again at each step."""
    return hasattr(config, "index_group_size")


def heads_of(indexer: Any) -> int:
    return getattr(indexer, "n_heads", 0) or indexer.index_n_heads


@functools.cache
def parameters_of(forward: Any) -> tuple[str, ...]:
    """Name the parameters of a class's method, after `self`."""
    return tuple(inspect.signature(forward).parameters)[1:]


def _can_follow(indexer: Any, kind: tuple[tuple[str, ...], tuple[str, ...]]) -> bool:
    parameters, attributes = kind
    has_attributes = all(hasattr(indexer, name) for name in attributes)
    return has_attributes and parameters_of(type(indexer).forward)[: len(parameters)] == parameters
