"""Find a model's rotary frequencies. They refine the key statistics, and no result depends on finding them."""

import inspect

import torch
from torch import Tensor, nn

from ..formats import Rotary


def find_rotaries(decoder: nn.Module) -> dict[str, Rotary]:
    """By layer type; the key is "" for frequencies that all layers share."""
    found: dict[str, Rotary] = {}
    for module in decoder.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name.endswith("inv_freq") and "original" not in name and buffer.ndim == 1 and not buffer.is_meta:
                found.setdefault(name.removesuffix("inv_freq").rstrip("_"), Rotary(buffer, _is_interleaved(module)))
    return found


def _is_interleaved(module: nn.Module) -> bool:
    """Ask the model's own `rotate_half` which channel it pairs with the first."""
    rotate_half = getattr(inspect.getmodule(type(module)), "rotate_half", None)
    if rotate_half is None:
        return False
    turned: Tensor = rotate_half(torch.arange(8.0, device="cpu").view(1, 1, 1, 8))
    return bool(turned.flatten()[0].abs() == 1)
