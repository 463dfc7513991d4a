"""Put layers together as a model's cache, and prepare the model for it."""

import copy
from collections.abc import Sequence

from ..layer import KVLayer
from ..ops.blocks import depth_of
from .attention import indexer, mla, patching
from .cache.cache_layer import ModelLayer
from .cache.encoder_decoder import EncoderDecoderModelCache
from .cache.hybrid_layer import HybridLayer
from .cache.model_cache import ModelCache
from .cache.step_state import StepState
from .hooks import forward_pass
from .model import fingerprint, recurrent
from .model.config import ModelInfo


def make_cache(info: ModelInfo, layers: Sequence[KVLayer], max_tokens: int | None = None) -> ModelCache:
    """Put `KVLayer`s in the places of the model's attention layers. The model does not change."""
    origin, all_layers = fingerprint.Origin(info.model, info.decoder, info.facts), copy.deepcopy(info.layers)
    state = StepState(layers, info.windows, info.shapes, info.decoder.config, origin, max_tokens)
    for place, (index, window) in enumerate(zip(info.attention, info.windows, strict=True)):
        is_chunked = window is not None and window == getattr(info.text, "attention_chunk_size", None)
        stock, own = all_layers[index], (state, place, window, info.uses(index), is_chunked)
        is_hybrid = recurrent.is_recurrent(stock)
        all_layers[index] = HybridLayer(stock.number_of_states, *own) if is_hybrid else ModelLayer(*own)
        all_layers[index].is_indexed, all_layers[index].depth = info.is_indexed, depth_of(index, len(info.types))
    if count := info.index_layers:
        for index, keys_index in zip(info.attention[:count], info.attention[count:], strict=True):
            all_layers[index].index_layer = all_layers[keys_index]
    return ModelCache(all_layers, state)


def attach(info: ModelInfo, cache: ModelCache) -> ModelCache | EncoderDecoderModelCache:
    """Install the hooks and the attention function, and return the cache that the model takes. Call it last."""
    forward_pass.watch(info.model, info.decoder, [i for i, x in enumerate(cache.layers) if recurrent.is_recurrent(x)])
    patching.switch_attention(info.model, info.decoder)
    for module in info.indexed_modules or info.latent_modules:
        (indexer.install if info.is_indexed else mla.let_handles_through)(module)
    return EncoderDecoderModelCache(cache) if info.config.is_encoder_decoder else cache
