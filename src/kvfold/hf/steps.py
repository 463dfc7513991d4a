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
            module.register_forward_hook(after, with_kwargs=True)


def _our_cache(options: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        return None
    cache = options.get("past_key_values", options.get("cache"))
    cache = getattr(cache, "self_attention_cache", cache)
    return cache if hasattr(cache, "_columns") else None


def _before(module: nn.Module, args: Any, options: dict[str, Any]) -> None:
    if (cache := _our_cache(options)) is not None:
        cache._columns.require_whole()
        if options.get("use_cache") is False:
            raise CacheError(
                "With use_cache=False, generate() feeds every token again at each step. Pass use_cache=True."
            )
        cache._columns.step_began_at = cache._columns.seen


def _after(module: nn.Module, args: Any, options: dict[str, Any], output: Any) -> None:
    if (cache := _our_cache(options)) is not None:
        cache._columns.step_began_at = None


def _before_recurrent(module: nn.Module, args: Any, options: dict[str, Any]) -> None:
    """Recurrent layers change before any attention layer could refuse, so the usual refusals come here."""
    if (cache := _our_cache(options)) is not None:
        columns = cache._columns
        columns.require_whole(during_step=True)
        given = (*args[:1], options.get("input_ids"), options.get("inputs_embeds"))
        if (tokens := next((x for x in given if x is not None), None)) is not None:
            mask = options.get("attention_mask")
            columns.require_step(*tokens.shape[:2], mask if getattr(mask, "ndim", 0) == 2 else None)
        for layer in cache._stock:
            stock.leave_inference_mode(layer)
        columns.is_recurring = True


def _after_recurrent(module: nn.Module, args: Any, options: dict[str, Any], output: Any) -> None:
    if (cache := _our_cache(options)) is not None:
        cache._columns.is_recurring = False
