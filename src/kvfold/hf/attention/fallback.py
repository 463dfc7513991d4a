"""Delegate the calls that kvfold's kernels do not cover to the model's own attention, on decoded keys and values."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...errors import CacheError
from ..cache.cache_layer import Handle
from ..cache.masks import LazyMask
from ..model.inputs import GENERATE_ONLY
from . import mla

# Arguments that we honour, that repeat the mask, or that pass through on their way elsewhere.
_KNOWN = frozenset({
    "scaling", "softcap", "s_aux", "sliding_window", "position_ids", "cache_position", "use_cache", "return_dict",
    "output_hidden_states", "output_router_logits", "logits_to_keep", "num_items_in_batch", "labels", "shift_labels",
    "token_type_ids", "mm_token_type_ids", "special_tokens_mask", "offset_mapping", "length", *GENERATE_ONLY,
})  # fmt: skip
# A processor's outputs, which the model has already turned into embeddings and masks.
_MEDIA = ("pixel_", "image_", "video_", "audio_", "input_features")
NOT_ABSORBED = "latent attention whose up-projection cannot be absorbed"


def reason_for(module: nn.Module, handle: Handle, mask: Any, options: dict[str, Any]) -> str | None:
    """Return what the kernels do not cover in this call, or None if they cover it."""
    layer = handle.layer
    if reason := unknown_argument(options):
        return reason
    if not (isinstance(mask, LazyMask) and mask.is_causal and mask.window == layer.window):
        return "a mask that is not plainly causal"
    if layer.is_chunked and layer.layer.layout.geometry.window not in (0, layer.window):
        return "attention in chunks"
    if layer.is_latent and not (mla.can_absorb(module, handle.k) and _is_plain_softmax(options) and layer.uses == 1):
        return NOT_ABSORBED
    return None


def attend_decoded(
    previous: str, module: nn.Module, q: Tensor, handle: Handle, mask: Any, options: dict[str, Any],
    reason: str | None, device: torch.device,
) -> Any:  # fmt: skip
    """Store the handle's tokens, and attend on `device` over decoded keys and values."""
    layer, k, v = handle.layer, handle.k, handle.v
    seen, first = layer.get_seq_length(), 0
    # Only a call shows that the model has such a bias. A cache that holds tokens goes on, so that none are lost.
    if not seen and options.get("position_bias") is not None and any(x.prefill for x in layer.state.layers):
        raise CacheError("The model adds a bias to each query and key, so it reads every token. Leave prefill out.")
    if layer.window and isinstance(mask, LazyMask) and mask.window is None:
        first = max(seen - layer.window + 1, 0)  # the model leaves its window to the cache, as Moshi does
        mask = mask.starting_at(first)
        if seen + k.shape[2] >= layer.window:
            layer.state.history.limit_reuse(0, "the model keeps a window only between passes")
    elif layer.window and getattr(mask, "window", None) != layer.window and 0 < seen > layer.window - k.shape[2]:
        raise CacheError(f"This layer keeps a window of {layer.window} tokens, which {reason} may reach past.")
    padding = mask.padding if isinstance(mask, LazyMask) else None
    keys, values = layer.update_decoded(None if layer.is_latent else q, k, v, padding, handle.uses == 0, reason)
    keys, values = keys[:, :, first:], values[:, :, first:]
    if layer.is_latent:
        keys, values = module.expand_kv(keys, values)  # type: ignore[operator]
    if (k.shape[2] > 1 or not seen) and not (isinstance(mask, LazyMask) and mask.is_causal):
        later, known = _sees_later(mask, k.shape[2]), layer.state.sees_later
        layer.state.sees_later = later if known is None else later | known.to(later.device)
    # Only the model's eager attention is sure to honour everything: SDPA drops softcap, for one.
    is_simple = previous == "sdpa" and _is_plain_softmax(options) and unknown_argument(options) is None
    if isinstance(mask, Tensor) and mask.dtype == torch.bool and not is_simple:
        mask = torch.where(mask, q.new_zeros(()), torch.finfo(q.dtype).min)
    q, keys, values = q.to(device), keys.to(device), values.to(device)
    return call_model_attention("sdpa" if is_simple else "eager", module, q, keys, values, mask, options)


def _sees_later(mask: Any, tokens: int) -> Tensor:
    """Return which of a pass's tokens see a later one, as [batch or 1, tokens]. Without a mask to read, all may."""
    mask = mask.build("sdpa") if isinstance(mask, LazyMask) else mask
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[2] != tokens:
        return torch.ones(1, tokens, dtype=torch.bool)
    own = mask[..., -tokens:]
    return (own if own.dtype == torch.bool else own > -1e4).any(1).triu(1).any(2)


def call_model_attention(
    implementation: str, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
) -> Any:
    if isinstance(mask, LazyMask):
        mask = mask.build(implementation)
        mask = mask.to(q.device) if isinstance(mask, Tensor) else mask
    attention = _eager(type(module)) if implementation == "eager" else ALL_ATTENTION_FUNCTIONS[implementation]
    return attention(module, q, k, v, mask, **options)


def _eager(attention_class: type[nn.Module]) -> Callable[..., Any]:
    """Find the eager attention function in the model's own file, since none is registered."""
    for base in attention_class.__mro__:
        if function := getattr(inspect.getmodule(base), "eager_attention_forward", None):
            return function  # type: ignore[no-any-return]
    raise CacheError(f"{attention_class.__name__} has no eager_attention_forward for kvfold to hand this call to.")


def unknown_argument(options: dict[str, Any]) -> str | None:
    """Name an argument that the kernels would not honour, as a reason to delegate."""
    for name, value in options.items():
        if (
            name not in _KNOWN
            and value is not None
            and not (type(value) in (bool, int, float) and bool(value) == (name == "is_causal"))
            and not name.startswith(_MEDIA)
        ):
            return f"the attention argument {name}"
    return None


def _is_plain_softmax(options: dict[str, Any]) -> bool:
    return options.get("softcap") is None and options.get("s_aux") is None
