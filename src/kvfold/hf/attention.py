"""The attention function. It serves our caches, and hands any other call to the one that it replaced."""

import inspect
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import compiled, ops
from ..errors import CacheError
from ..mla.layer import LatentLayer
from ..ops.state import FEW
from . import latent
from .layer import Handle
from .masks import PREFIX, LazyMask, make_mask

# Arguments that we honour, that repeat the mask, or that pass through on their way elsewhere.
_KNOWN = frozenset({
    "scaling", "softcap", "s_aux", "sliding_window", "position_ids", "cache_position", "use_cache", "return_dict",
    "output_hidden_states", "output_router_logits", "logits_to_keep", "num_items_in_batch", "labels",
})  # fmt: skip


@cache
def register(previous: str) -> str:
    """The name of our attention implementation over `previous`."""

    def attention(module: nn.Module, query: Tensor, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
        if isinstance(key, Handle):
            out, weights = _attend(previous, module, _all_queries(query, key), key, attention_mask, options)
            return (out if out.shape[1] == query.shape[2] else out[:, -query.shape[2] :]), weights
        return _delegate(previous, module, query, key, value, attention_mask, options)

    def mask(**arguments: Any) -> Any:
        return make_mask(previous, arguments)

    # In capitals, because transformers looks for "sdpa" and "flash" anywhere in a name.
    name = PREFIX + re.sub(r"\W", "_", previous).upper()
    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, mask)
    return name


def _all_queries(q: Tensor, handle: Handle) -> Tensor:
    """A layer that shares keys may bring only its last queries. The first layer's fill in, and are cut off after."""
    if handle.first_q is None:
        handle.first_q = q
    missing = handle.k.shape[2] - q.shape[2]
    return torch.cat([handle.first_q[:, :, :missing].to(q.device), q], 2) if missing > 0 else q


def _attend(previous: str, module: nn.Module, q: Tensor, handle: Handle, mask: Any, options: dict[str, Any]) -> Any:
    entry, k, v = handle.entry, handle.k, handle.v
    handle.uses -= 1
    if handle.uses < 0:
        raise CacheError("The model attends one layer's keys more often than its config says; kvfold cannot follow it.")
    keep, device = handle.uses == 0, q.device
    q = q.to(k.device, k.dtype if torch.is_autocast_enabled(device.type) else None)
    padding = mask.padding if isinstance(mask, LazyMask) else None
    scale, softcap, sink_logits = options.get("scaling"), options.get("softcap"), options.get("s_aux")

    positions = options.get("position_ids")
    if (
        entry.index == 0
        and padding is None
        and positions is not None
        and not torch.compiler.is_compiling()
        and not ops.is_recording(device)
    ):
        entry.columns.require_continuation(positions)

    argument = _unknown_argument(options)
    reason = f"the attention argument {argument}" if argument else None
    reason = reason or (None if _is_plain(mask, handle) else "a mask that is not plainly causal")
    is_latent = isinstance(entry.layer, LatentLayer)
    if is_latent and not (latent.can_absorb(module) and softcap is None and sink_logits is None and entry.uses == 1):
        reason = reason or "latent attention whose up-projection cannot be absorbed"
    if reason is None and not (is_latent and _is_long_prompt(handle)):
        if is_latent:
            out = latent.attend(module, q, handle, padding, scale)
        else:
            out = compiled.attend(entry, q, k, v, padding, scale, softcap, sink_logits, keep)
        return out.transpose(1, 2).to(device).contiguous(), None

    has_window = isinstance(mask, LazyMask) and mask.window == entry.window
    if entry.window and not has_window and 0 < entry.get_seq_length() > entry.window - k.shape[2]:
        raise CacheError(f"This layer keeps a window of {entry.window} tokens, which {reason} may reach past.")
    keys, values = entry.decoded(None if is_latent else q, k, v, padding, keep, reason)
    if is_latent:
        keys, values = module.expand_kv(keys, values)  # type: ignore[operator]
    # Only the model's eager attention is sure to honour everything: SDPA drops softcap, for one.
    is_simple = argument is None and softcap is None and sink_logits is None and previous == "sdpa"
    if isinstance(mask, Tensor) and mask.dtype == torch.bool and not is_simple:
        mask = torch.where(mask, q.new_zeros(()), torch.finfo(q.dtype).min)
    return _delegate(
        "sdpa" if is_simple else "eager", module, q.to(device), keys.to(device), values.to(device), mask, options
    )


def _is_long_prompt(handle: Handle) -> bool:
    """With nothing cached, expanding takes under a third of the arithmetic of absorbing."""
    is_eager = not (compiled.is_traced() or ops.is_recording(handle.k.device))
    return is_eager and handle.k.shape[2] > FEW and not handle.entry.get_seq_length()


def _unknown_argument(options: dict[str, Any]) -> str | None:
    for name, value in options.items():
        if (
            name not in _KNOWN
            and value is not None
            and not (type(value) in (bool, int, float) and bool(value) == (name == "is_causal"))
        ):
            return name
    return None


def _is_plain(mask: Any, handle: Handle) -> bool:
    entry = handle.entry
    return isinstance(mask, LazyMask) and mask.is_causal and mask.window == entry.window and not entry.is_chunked


def _delegate(
    implementation: str, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
) -> Any:
    if isinstance(mask, LazyMask):
        mask = mask.build(implementation)
        mask = mask.to(q.device) if isinstance(mask, Tensor) else mask
    attention = _eager(type(module)) if implementation == "eager" else ALL_ATTENTION_FUNCTIONS[implementation]
    return attention(module, q, k, v, mask, **options)


def _eager(attention_class: type[nn.Module]) -> Callable[..., Any]:
    """Each model's file has its own, and none is registered."""
    for base in attention_class.__mro__:
        if function := getattr(inspect.getmodule(base), "eager_attention_forward", None):
            return function  # type: ignore[no-any-return]
    raise CacheError(f"{attention_class.__name__} has no eager_attention_forward for kvfold to hand this call to.")
