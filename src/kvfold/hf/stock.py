"""Layers that stay as transformers made them: recurrent state and cross-attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from ..errors import CacheError


def is_recurrent(layer: object) -> bool:
    return isinstance(layer, LinearAttentionCacheLayerMixin)


def states(layer: Any) -> dict[str, Tensor]:
    """What a recurrent layer must get back, in terms that do not depend on the version of transformers."""
    conv = {f"conv.{i}": x[..., -layer.conv_kernel_size[i] :] for i, x in layer.conv_states.items() if x is not None}
    return conv | {f"state.{i}": x for i, x in layer.recurrent_states.items() if x is not None}


def restore(layer: Any, saved: dict[str, Tensor]) -> None:
    for name, x in saved.items():
        kind, index = name.split(".")
        (layer.update_conv_state if kind == "conv" else layer.update_recurrent_state)(x, int(index))


def tensors(layer: object) -> dict[str, Tensor]:
    """Every tensor of the layer, by its path."""
    found = {}

    def visit(path: str, value: object) -> None:
        if isinstance(value, Tensor):
            found[path] = value
        elif isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                visit(f"{path}.{key}", item)

    for name, value in vars(layer).items():
        visit(name, value)
    return found


def move(layer: Any, *args: Any, **kwargs: Any) -> None:
    if not isinstance(getattr(layer, "dtype", None), torch.dtype):
        return
    like = torch.empty(0, dtype=layer.dtype, device=layer.device).to(*args, **kwargs)

    def moved(value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value.to(like.device, like.dtype if value.dtype == layer.dtype else None)
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        return [moved(item) for item in value] if isinstance(value, list) else value

    vars(layer).update(moved(vars(layer)), dtype=like.dtype, device=like.device)


def require_croppable(layers: Sequence[Any], count: int) -> None:
    for layer in layers:
        if count and tensors(layer) and not (getattr(layer, "record_past", False) and layer.is_croppable):
            raise CacheError(
                f"Cannot drop {count} tokens: the model's recurrent layers have folded them into their state. "
                "fork() the cache before the tokens that you may take back."
            )


def crop(layers: Sequence[Any], count: int) -> None:
    for layer in layers:
        if getattr(layer, "record_past", False):
            layer.crop(-count)


def watch_steps(decoder: nn.Module) -> None:
    """Recurrent layers do not tell the cache when they run, so only the model can show that a step ended."""
    if _before not in decoder._forward_pre_hooks.values():
        decoder.register_forward_pre_hook(_before, with_kwargs=True)
        decoder.register_forward_hook(_after, with_kwargs=True)


def _columns(options: dict[str, Any]) -> Any:
    return getattr(options.get("past_key_values") or options.get("cache"), "_columns", None)


def _before(module: nn.Module, args: Any, options: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling() and (columns := _columns(options)) is not None:
        columns.require_whole()
        columns.in_step = True


def _after(module: nn.Module, args: Any, options: dict[str, Any], output: Any) -> None:
    if not torch.compiler.is_compiling() and (columns := _columns(options)) is not None:
        columns.in_step = False
