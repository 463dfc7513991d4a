"""`for_model`: read from the config what each layer needs, and build it."""

from typing import Any

from torch import nn
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from ..errors import CacheError, require_int
from ..formats import Format
from ..layer import KVLayer
from ..layouts import Growable, Layout, Ring, Static
from . import attention, stock
from .cache import ModelCache
from .columns import Columns
from .encoder_decoder import EncoderDecoderModelCache
from .layer import ModelLayer
from .masks import PREFIX
from .rotary import find_rotaries

WINDOW_SINKS = 4


def for_model(
    model: nn.Module,
    format: str | Format = "int8",
    policy: None = None,
    max_tokens: int | None = None,
    window: int | None = None,
    layout: Layout | None = None,
    *,
    backend: str | None = None,
) -> ModelCache | EncoderDecoderModelCache:
    """A cache to pass as `past_key_values` to the model, its `generate`, or `kvfold.generate`.

    Each layer gets what the config asks for: a ring if it slides, and otherwise a growable layout.
    `max_tokens` preallocates that many and refuses more. `window` makes every layer a ring with 4 sinks,
    unless its own window is no larger. `layout` replaces that of the full layers.

    The model is switched to kvfold's attention function, which serves other caches as before.
    """
    for name, value in (("max_tokens", max_tokens), ("window", window)):
        if value is not None:
            require_int(name, value, 1)
    if window is not None and layout is not None:
        raise CacheError("window and layout both set the layout of the full layers. Pass one of them.")
    config, decoder = _decoder_of(model)
    text = config.get_text_config(decoder=True)
    layers = list(DynamicCache(config=text).layers)
    ours = _attention_layers(layers, text)
    types = getattr(text, "layer_types", None) or [""] * max(text.num_hidden_layers, len(layers))
    rotaries = find_rotaries(decoder)

    windows = [getattr(layers[index], "sliding_window", None) for index in ours]
    kv_layers = [
        KVLayer(
            format,
            _layout(own, text, max_tokens, window, layout),
            policy,
            rotary=rotaries.get(types[index], rotaries.get("")),
            backend=backend,
        )
        for index, own in zip(ours, windows, strict=True)
    ]
    columns = Columns(kv_layers, max_tokens)
    for place, (index, own) in enumerate(zip(ours, windows, strict=True)):
        # Layers past the last cached one share the tokens of the last cached layer of their type.
        is_source = types[index] not in types[index + 1 : len(layers)]
        uses = 1 + (types[len(layers) :].count(types[index]) if is_source else 0)
        is_chunked = own is not None and own == getattr(text, "attention_chunk_size", None)
        layers[index] = ModelLayer(columns, place, decoder.config, own, uses, is_chunked)

    if len(ours) < len(layers):
        stock.watch_steps(decoder)
    _switch_attention(model, decoder)
    cache = ModelCache(layers, columns, decoder.config)
    return EncoderDecoderModelCache(cache) if config.is_encoder_decoder else cache


def _decoder_of(model: object) -> tuple[Any, Any]:
    """The model's config, and the innermost model that has the text decoder's."""
    found = [m for m in model.modules() if isinstance(m, PreTrainedModel)] if isinstance(model, nn.Module) else []
    if not found:
        raise CacheError(f"for_model takes a transformers model, not {type(model).__name__}. Use KVLayer in your own.")
    kind = type(found[0].config.get_text_config(decoder=True))
    return found[0].config, next((m for m in reversed(found) if type(m.config) is kind), found[0])


def _attention_layers(layers: list[Any], config: Any) -> list[int]:
    if getattr(config, "kv_lora_rank", None):
        raise CacheError("kvfold does not support latent attention (the config has kv_lora_rank). Use the stock cache.")
    ours = [index for index, layer in enumerate(layers) if isinstance(layer, CacheLayerMixin)]
    for index in ours:
        if type(layers[index]) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise CacheError(f"kvfold cannot stand in for layer {index}, a {type(layers[index]).__name__}. Use the stock cache.")
    if not ours:
        raise CacheError("The model has no attention layer with a KV cache, so kvfold has nothing to hold.")
    return ours


def _layout(own: int | None, config: Any, max_tokens: int | None, window: int | None, layout: Layout | None) -> Layout:
    if window is not None and (own is None or window < own):
        return Ring(window, sinks=WINDOW_SINKS)
    if own is None:
        return layout or (Static(max_tokens) if max_tokens else Growable())
    if max_tokens is not None and max_tokens <= own:  # the window can never close
        return Static(max_tokens)
    # Some configs give a window as long as the context, which must not be allocated for a short prompt.
    if max_tokens is None and own >= getattr(config, "max_position_embeddings", own + 1):
        return Growable(own)
    return Ring(own)


def _switch_attention(model: nn.Module, decoder: Any) -> None:
    """Only the text model is switched. One that does its own attention gets decoded tensors instead."""
    previous = decoder.config._attn_implementation or "eager"
    if previous.startswith(PREFIX) or not decoder._can_set_attn_implementation():
        return
    for module in model.modules():
        if type(config := getattr(module, "config", None)) is type(decoder.config):
            config._attn_implementation_internal = attention.register(previous)
