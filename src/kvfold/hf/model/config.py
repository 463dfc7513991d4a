"""`ModelInfo`: what a model's config and modules say about the cache that it needs."""

import copy
from functools import cached_property
from typing import Any, Self

import torch
from torch import nn
from transformers import DynamicLayer, PreTrainedModel

from ...compat import peft
from ...compat.transformers import caches_every_query_head, execution_device, require_model, uses_attention_interface
from ...errors import CacheError
from ...formats import Rotary
from . import indexers, recurrent, sample, validation
from .rope import guess_rotaries, probe_rotaries


class ModelInfo:
    """Describes a model's cache layers, or refuses the model. It changes nothing.

    `layers` are those of transformers' own cache, and `attention` indexes the ones that hold keys and values.
    `shapes`, `windows` and `rotaries` have an entry for each of these. `text` is the text decoder's config.
    The last `index_layers` of both lists are kvfold's own, and hold the keys of indexers that pool them.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.config, self.decoder = _decoder_of(model)
        require_model(model, self.decoder)
        peft.require_model(model)
        self.text = self.config.get_text_config(decoder=True)
        # transformers' own cache has already worked out which layers slide, recur or hold nothing.
        self.layers = validation.stock_layers(self.text)
        # In an encoder-decoder's config, `num_hidden_layers` may be the encoder's.
        if depth := vars(self.text).get("num_decoder_layers") or vars(self.text).get("decoder_layers"):
            self.layers = (self.layers * depth)[:depth]
        self.indexed_modules = indexers.find(self.layers, self.decoder, self.text)
        self.is_indexed = bool(self.indexed_modules)
        self.attention = [x.layer_idx for x in self.indexed_modules] or validation.attention_layers(self.layers)
        validation.require_plain_cache(model, self.decoder, self.text)
        self.latent_modules = _latent_modules(self.decoder) if getattr(self.text, "kv_lora_rank", None) else []
        modules = _attention_modules(self.decoder, self.layers)
        self.shapes = [_kv_shape(modules.get(index), self.text) for index in self.attention]
        for place, module in enumerate(self.indexed_modules if self.latent_modules else ()):
            if module.indexer is not None:  # its keys are stored after the rope values
                self.shapes[place] = (*self.shapes[place][:2], self.shapes[place][2] + module.indexer.head_dim)
        validation.require_storable(self.shapes, self.decoder.dtype, is_latent=bool(self.latent_modules))
        self.context: int | None = getattr(self.text, "max_position_embeddings", None)
        self.types = getattr(self.text, "layer_types", None) or [""] * len(self.layers)
        self.guessed_rotaries = guess_rotaries(self.decoder, [self.types[index] for index in self.attention])
        self.index_layers = 0 if self.latent_modules else len(self.indexed_modules)
        self._add_index_layers()
        self.windows = [getattr(self.layers[index], "sliding_window", None) for index in self.attention]
        self.facts = {
            "model type": self.text.model_type,
            "list of cached layers": self.attention,
            "list of windows": self.windows,
        } | sample.facts(self.text)
        if self.index_layers:
            self.facts["indexer's cache"] = "pooled keys" if indexers.pools_once(self.text) else "single keys"

    def _add_index_layers(self) -> None:
        """Give each pooling indexer a layer after the model's own, for its keys and their RoPE's cos and sin."""
        for module, rotary in zip(self.indexed_modules[: self.index_layers], self.guessed_rotaries, strict=False):
            if rotary is None:
                raise CacheError("kvfold cannot find the RoPE of the model's indexer. Use the stock cache.")
            self.attention.append(len(self.layers))
            self.layers, self.types = [*self.layers, DynamicLayer()], [*self.types, ""]
            self.shapes.append((1, module.indexer.index_head_dim, 4 * len(rotary.frequencies)))
        self.guessed_rotaries += [None] * self.index_layers

    @cached_property
    def rotaries(self) -> list[Rotary | None]:
        """The RoPE that each attention layer applies to its keys. Where the probe cannot tell, the guess stands."""
        if self.is_indexed:  # the probe cannot run an indexer, and may be shown expanded keys
            return self.guessed_rotaries
        probed = probe_rotaries(self.decoder, self.attention)
        return [found or guess for found, guess in zip(probed, self.guessed_rotaries, strict=True)]

    @cached_property
    def always_delegates(self) -> bool:
        """Whether the model's own attention serves every step."""
        return does_own_attention(self.decoder)

    @property
    def can_evict(self) -> bool:
        return not (all(map(self.slides, self.windows)) or self.keeps_every_token)

    @property
    def keeps_every_token(self) -> bool:
        return bool(self.latent_modules) or self.is_indexed or self.always_delegates

    def without_model(self) -> Self:
        """Return a copy for a cache to keep, which must not keep the model alive. Its `decoder` is None."""
        copied: Any = copy.copy(self)
        copied.rotaries, copied.always_delegates = self.rotaries, self.always_delegates
        copied.model, copied.decoder, copied.latent_modules = None, None, [None] * len(self.latent_modules)
        copied.indexed_modules = []
        return copied

    def slides(self, window: int | None) -> bool:
        """Tell whether a window ever closes. Some configs give one as long as the context."""
        return bool(window and window < (self.context or window + 1))

    def uses(self, index: int) -> int:
        """Count the layers that attend this one's keys. Those that share come last, and use the last of their type."""
        first_sharer = len(self.types) - (getattr(self.text, "num_kv_shared_layers", None) or 0)
        is_source = self.types[index] not in self.types[index + 1 : first_sharer]
        return 1 + (self.types[first_sharer:].count(self.types[index]) if is_source else 0)


def does_own_attention(decoder: Any) -> bool:
    """Tell whether a model bypasses transformers' attention interface. One that may use ALiBi builds its own mask."""
    return not uses_attention_interface(decoder) or "alibi" in vars(decoder.config)


def layer_devices(decoder: Any, count: int) -> list[torch.device]:
    """Return the device on which each layer runs."""
    devices = [decoder.device] * count
    for module in decoder.modules():
        index = vars(module).get("layer_idx")  # a missing attribute is slow, and each hit of a prefix comes here
        if isinstance(index, int) and index < count and (weight := next(module.parameters(), None)) is not None:
            # An offloaded layer has no weights of its own between calls.
            devices[index] = execution_device(module) or weight.device
    if count > (vars(decoder.config).get("num_hidden_layers") or count):  # layers for indexers' keys
        sources = [devices[x.layer_idx] for x in indexers.modules_in(decoder)]
        devices[count - len(sources) :] = sources
    return [torch.device("cpu") if torch.device(device).type == "meta" else torch.device(device) for device in devices]


def _attention_modules(decoder: Any, layers: list[Any]) -> dict[int, Any]:
    """Return the modules that have heads, by their layer's index."""
    recurring = [index for index, layer in enumerate(layers) if recurrent.is_recurrent(layer)]
    found = [x for x in decoder.modules() if hasattr(x, "layer_idx") and hasattr(x, "head_dim")]
    return {x.layer_idx: x for x in found if x.layer_idx not in recurring or recurrent.attends(x)}


def _latent_modules(decoder: nn.Module) -> list[nn.Module]:
    found = [module for module in decoder.modules() if hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")]
    if not found:
        raise CacheError("The model's latent attention has no expand_kv for kvfold to absorb. Use the stock cache.")
    return found


def _decoder_of(model: object) -> tuple[Any, Any]:
    """Return the model's config, and the innermost model that has the text decoder's."""
    found = [m for m in model.modules() if isinstance(m, PreTrainedModel)] if isinstance(model, nn.Module) else []
    if not found:
        raise CacheError(f"for_model takes a transformers model, not {type(model).__name__}. Use KVLayer in your own.")
    kind = type(found[0].config.get_text_config(decoder=True))
    return found[0].config, next((m for m in reversed(found) if type(m.config) is kind), found[0])


def _kv_shape(attention: Any, config: Any) -> tuple[int, int, int]:
    """Return a layer's KV heads, key size and value size. Layers may differ, so the module is asked first."""
    if getattr(config, "kv_lora_rank", None):
        return 1, config.kv_lora_rank, config.qk_rope_head_dim
    dim = _first([attention, config], "head_dim") or config.hidden_size // config.num_attention_heads
    if hasattr(attention, "head_dim") and (width := _first([getattr(attention, "k_proj", None)], "out_features")):
        return width // dim, dim, (_first([getattr(attention, "v_proj", None)], "out_features") or width) * dim // width
    if caches_every_query_head(config, attention):
        return config.num_attention_heads, dim, dim
    heads = _first([attention, config], "num_key_value_heads", "num_kv_heads", "kv_heads", "num_heads")
    return heads or config.num_attention_heads, dim, dim


def _first(owners: list[Any], *names: str) -> int | None:
    return next(filter(None, (getattr(owner, name, None) for owner in owners for name in names)), None)
