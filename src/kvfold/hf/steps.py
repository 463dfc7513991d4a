"""Hooks that show a cache where a model's steps begin and end. Its own calls cannot: it sees only attention."""

from typing import Any

import torch
from torch import nn

from ..errors import CacheError
from . import stock


def watch(model: nn.Module, decoder: nn.Module, is_recurrent: bool) -> None:
    hooks = [(model, _before, _after)] + [(decoder, _before_recurrent, _after_recurrent)] * is_recurrent
    for module, before, after in hooks:
        if before not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(before, with_kwargs=True)
            module.register_forward_hook(after, with_kwargs=True, always_call=after is _after)


def _our_cache(options: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        return None
    cache = options.get("past_key_values", options.get("cache"))
    cache = getattr(cache, "self_attention_cache", cache)
    return cache if hasattr(cache, "_columns") else None


def _before(module: nn.Module, args: Any, options: dict[str, Any]) -> None:
    if (cache := _our_cache(options)) is not None:
        if options.get("use_cache") is False:
            raise CacheError(
                "With use_cache=False, generate() feeds every token again at each step. Pass use_cache=True."
            )
        cache._columns.open_pass()


def _after(module: nn.Module, args: Any, options: dict[str, Any], output: Any) -> None:
    """Also called when the pass raises, with no output."""
    if (cache := _our_cache(options)) is not None:
        cache._columns.close_pass(has_failed=output is None)


def _before_recurrent(module: nn.Module, args: Any, options: dict[str, Any]) -> None:
    if (cache := _our_cache(options)) is not None:
        given, mask = (*args[:1], options.get("input_ids"), options.get("inputs_embeds")), options.get("attention_mask")
        shape = next((x.shape for x in given if x is not None), None)
        cache._columns.open_recurrence(shape, mask if getattr(mask, "ndim", 0) == 2 else None)
        for layer in cache._stock:
            stock.leave_inference_mode(layer)


def _after_recurrent(module: nn.Module, args: Any, options: dict[str, Any], output: Any) -> None:
    if (cache := _our_cache(options)) is not None:
        cache._columns.close_recurrence()
