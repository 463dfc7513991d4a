"""The attention function that transformers calls. It serves kvfold's caches, and passes on the calls of any other."""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ... import ops
from ...errors import CacheError
from ...layer import custom_ops
from ..cache.cache_layer import Handle
from ..cache.masks import PREFIX, LazyMask, make_mask
from . import fallback, indexer, mla
from .indexer_step import Step

# For each of our names, the implementation that it replaced.
REPLACED: dict[str, str] = {}


@functools.cache
def register(previous: str) -> str:
    """Register an attention implementation that stands in for `previous`, and return its name."""
    # In capitals, because transformers looks for "sdpa" and "flash" anywhere in a name.
    name = PREFIX + re.sub(r"\W", "_", previous).upper()
    REPLACED[name] = previous
    AttentionInterface.register(name, functools.partial(attention_forward, previous))
    AttentionMaskInterface.register(name, functools.partial(make_mask, previous))
    return name


def attention_forward(
    previous: str, /, module: nn.Module, query: Tensor, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Attend and store the tokens that the handle `key` carries. Return [batch, tokens, heads, dim], and no weights."""
    if isinstance(key, Step):
        return indexer.attend(module, query, key, options)
    if not isinstance(key, Handle):
        if (picks := options.get("indices")) is not None and hasattr(module, "indexer"):
            attention_mask = indexer.stock_mask(previous, attention_mask, picks)
        return fallback.call_model_attention(previous, module, query, key, value, attention_mask, options)
    handle, layer, k, v, device = key, key.layer, key.k, key.v, query.device
    handle.uses -= 1
    if handle.uses < 0:
        raise CacheError("The model attends one layer's keys more often than its config says; kvfold cannot follow it.")
    q = query if layer.uses == 1 else _all_queries(query, handle)
    is_near = device == k.device  # even a `to` that does nothing is slow beside a step
    if not is_near or q.dtype != k.dtype:
        q = q.to(k.device, k.dtype if torch.is_autocast_enabled(device.type) else None)
    padding = attention_mask.padding if isinstance(attention_mask, LazyMask) else None
    positions = options.get("position_ids") if layer.index == 0 and padding is None else None
    if positions is not None and not torch.compiler.is_compiling() and not ops.is_recording(device):
        layer.state.require_continuation(positions)

    reason, weights = fallback.reason_for(module, handle, attention_mask, options), None
    if reason is not None or (layer.is_latent and mla.is_long_prompt(handle)):
        out, weights = fallback.attend_decoded(previous, module, q, handle, attention_mask, options, reason, device)
    else:
        scale = options.get("scaling")
        if layer.is_latent:
            q, scale, value_projection = mla.absorb(mla.up_projection(module, k), q, v.shape[3], scale)
        arguments = q, k, v, padding, scale, options.get("softcap"), options.get("s_aux"), handle.uses == 0
        if custom_ops.is_traced():  # an opaque operator makes the same call when the compiled graph runs
            out = custom_ops.attend(layer, *arguments, width=(k if layer.is_latent else v).shape[3])
        else:
            out = layer.attend_eagerly(*arguments)
        if layer.is_latent:
            out = torch.einsum("bhtc,hvc->bhtv", out, value_projection)
        out = (out if is_near else out.to(device)).transpose(1, 2).contiguous()
    if layer.uses > 1 and out.shape[1] != query.shape[2]:
        out = out[:, -query.shape[2] :]
    return out, weights


def _all_queries(q: Tensor, handle: Handle) -> Tensor:
    """Return a query for every new token. A layer that shares keys may bring only its last; the first's fill in."""
    if handle.first_q is None:
        handle.first_q = q
    missing = handle.k.shape[2] - q.shape[2]
    return torch.cat([handle.first_q[:, :, :missing].to(q.device), q], 2) if missing > 0 else q
