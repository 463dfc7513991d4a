"""What a model shows, before any step, of why kvfold cannot hold its cache."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from ...compat.transformers import GENERATION_LOOPS, is_stateful, needs_own_cache
from ...errors import CacheError
from ...layer import KVLayer
from ...mla.layer import LatentLayer
from .inputs import CACHE
from .recurrent import HYBRID_LAYERS

# Their own `generate` passes a cache on to one ordinary loop, as the sweep of families checks.
_PASSES_CACHE_ON = frozenset({
    "Blip2ForConditionalGeneration", "GraniteSpeechForConditionalGeneration",
    "GraniteSpeechPlusForConditionalGeneration", "InstructBlipForConditionalGeneration",
    "InstructBlipVideoForConditionalGeneration",
    "Kosmos2ForConditionalGeneration", "Pop2PianoForConditionalGeneration", "SeamlessM4TForTextToText",
    "SeamlessM4Tv2ForTextToText", "WhisperGenerationMixin",
})  # fmt: skip
# The settings from which a cache's layers are made.
_LAYER_SETTINGS = ("num_hidden_layers", "layer_types", "sliding_window", "attention_chunk_size")


def has_own_loop(model: nn.Module) -> bool:
    """Tell whether a model of transformers generates in a way that a cache from outside may change or miss."""
    owners = [x for x in type(model).__mro__ if not vars(x).keys().isdisjoint(GENERATION_LOOPS)]
    return any(x.__module__.startswith("transformers.models.") and x.__name__ not in _PASSES_CACHE_ON for x in owners)


def layer_settings(config: Any) -> dict[str, str]:
    return {name: repr(vars(config).get(name)) for name in _LAYER_SETTINGS}


def stock_layers(config: Any) -> list[Any]:
    try:
        return list(DynamicCache(config=config).layers)
    except (AttributeError, KeyError) as error:
        raise CacheError(f"The model's config does not describe one stack of cached layers ({error}).") from None


def attention_layers(layers: Sequence[Any]) -> list[int]:
    ours = [index for index, layer in enumerate(layers) if isinstance(layer, CacheLayerMixin)]
    for index in ours:
        if type(layers[index]) not in (DynamicLayer, DynamicSlidingWindowLayer, *HYBRID_LAYERS):
            raise CacheError(
                f"kvfold cannot stand in for layer {index}, a {type(layers[index]).__name__}. Use the stock cache."
            )
    if not ours:
        raise CacheError("The model has no attention layer with a KV cache, so kvfold has nothing to hold.")
    return ours


def require_plain_cache(model: nn.Module, decoder: Any, config: Any) -> None:
    """The model must take a transformers cache, keep all of its state there, and write each layer at each step."""
    # A hybrid's class is stateful even where a checkpoint has only attention. Layers that the config lists by type
    # keep whatever state they have in the cache.
    has_state = is_stateful(decoder) and not getattr(config, "layer_types", None)
    if has_state or "recurrent" in (vars(config).get("block_types") or ()):
        raise CacheError("The model keeps recurrent state outside its cache, where kvfold cannot follow it.")
    if any(map(needs_own_cache, model.modules())):
        raise CacheError("The model takes only a cache of its own kind. Let it make its own.")
    if not any(map(_takes_cache, model.modules())):
        raise CacheError("The model has no KV cache: its forward pass takes none.")
    if _is_encoder(model):
        raise CacheError("The model is an encoder, which has no KV cache. To generate, load it with is_decoder=True.")
    if vars(config).get("cross_attention_layers"):
        raise CacheError("The model has cross-attention layers in place of some self-attention. Use the stock cache.")
    if any((vars(config).get(name) or 1) > 1 for name in ("n_recurrent_loops", "loop_num_passes")):
        raise CacheError("The model loops over its layers, and adds layers to its cache for that. Use the stock cache.")


def _is_encoder(model: nn.Module) -> bool:
    """The modules are asked, since many decoders' configs have an `is_decoder` of False that nothing reads."""
    settings = [vars(module) for module in model.modules()]
    return any("is_decoder" in x for x in settings) and not any(
        x.get("is_decoder") or x.get("is_causal") for x in settings
    )


def _takes_cache(module: nn.Module) -> bool:
    return not {CACHE, "past_key_values"}.isdisjoint(inspect.signature(module.forward).parameters)


def require_storable(shapes: Sequence[tuple[int, int, int]], dtype: torch.dtype, is_latent: bool) -> None:
    """A layer on the meta device makes the refusals that the first write would."""
    for shape in set(shapes):
        try:
            (LatentLayer if is_latent else KVLayer)("exact").allocate(1, *shape, dtype=dtype, device="meta", tokens=1)
        except CacheError as error:
            raise CacheError(f"kvfold cannot store this model's keys and values: {error}") from None
