"""Kernels have no backward pass. A forward pass still works in any mode, and a backward one fails aloud."""

from typing import Any

import torch
from torch import Tensor

from ..errors import CacheError


def tracked(*inputs: Tensor | None) -> list[Tensor]:
    """Those that autograd is following."""
    return [x for x in inputs if x is not None and x.requires_grad] if torch.is_grad_enabled() else []


@torch.library.custom_op("kvfold::without_backward", mutates_args=[])
def without_backward(out: Tensor, inputs: list[Tensor]) -> Tensor:
    """`out`, tied to `inputs` so that gradients cannot quietly skip the attention."""
    return out.clone()


@torch.library.custom_op("kvfold::refuse_backward", mutates_args=[])
def _refuse(gradient: Tensor, like: Tensor) -> Tensor:
    # An operator, so that a compiler can trace the backward pass without raising.
    raise CacheError(
        'kvfold\'s kernels have no backward pass. For gradients use backend="reference", without torch.compile. '
        "A latent cache, or a model with an indexer, has none even then: call the model without the cache."
    )


def _save(ctx: Any, inputs: tuple[Tensor, list[Tensor]], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1])


def _backward(ctx: Any, gradient: Tensor) -> tuple[None, list[Tensor]]:
    return None, [_refuse(gradient, x) for x in ctx.saved_tensors]


without_backward.register_fake(lambda out, inputs: torch.empty_like(out))
without_backward.register_autograd(_backward, setup_context=_save)
_refuse.register_fake(lambda gradient, like: torch.empty_like(like))
