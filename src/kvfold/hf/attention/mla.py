"""Latent attention (MLA). A model expands its cache into keys and values; kvfold folds that into q and the output."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...compat.torch import forward_hooks
from ...layer import custom_ops
from ...ops.state import MAX_DECODE_TOKENS
from ..cache.cache_layer import Handle

# How far a linear module may be from its matrix, as shares of its output. fp8 inputs give a noise of about 0.03.
MOST_NOISE, MOST_GAIN = 0.06, 0.005
_is_linear: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def let_handles_through(module: Any) -> None:
    """Make the module's `expand_kv` pass kvfold's handles on, unexpanded."""
    module.expand_kv = functools.partial(_expand, module)


def restore(module: nn.Module) -> None:
    if getattr(vars(module).get("expand_kv"), "func", None) is _expand:
        del vars(module)["expand_kv"]


def _expand(module: Any, latent: Any, rope: Any) -> Any:
    return (latent, rope) if isinstance(latent, Handle) else type(module).expand_kv(module, latent, rope)


def can_absorb(module: Any, like: Tensor) -> bool:
    """Tell whether the up-projection is a linear map: a plain weight, or a quantized, adapted or offloaded one.

    `like` is a step's latents.
    """
    projection = module.kv_b_proj
    if _is_plain(projection):
        return True
    if torch.compiler.is_compiling() or not all(map(_may_be_linear, projection.modules())):
        return False
    if projection not in _is_linear and not ops.is_recording(like.device):
        _is_linear[projection] = _acts_linearly(projection, like)
    return _is_linear.get(projection, False)


def _is_plain(projection: Any) -> bool:
    if type(projection) is not nn.Linear or type(weight := projection.weight) is not nn.Parameter:
        return False
    is_stored = weight.is_floating_point() and weight.itemsize > 1 and not weight.is_meta
    return is_stored and projection.bias is None and not any(forward_hooks(projection))


def _may_be_linear(part: nn.Module) -> bool:
    """Tell whether a module inside a projection is a product with no bias, only holds others, or does nothing."""
    if any(forward_hooks(part)) or getattr(part, "bias", None) is not None:
        return False
    if isinstance(part, nn.Dropout):
        return not (part.training and part.p)
    containers = nn.Identity, nn.Sequential, nn.ModuleDict, nn.ParameterDict
    return hasattr(part, "in_features") or isinstance(part, containers)


@torch.no_grad()
def _acts_linearly(projection: nn.Module, like: Tensor) -> bool:
    """Compare a projection with its matrix on random latents. Rounding them to 8 bits gives noise, but no gain."""
    x = torch.randn(64, like.shape[-1], generator=torch.Generator().manual_seed(0), device="cpu").to(like)
    found, wanted = projection(x).float(), x.float() @ _matrix_of(projection, like).float().T
    power = wanted.square().sum()
    noise, gain = ((found - wanted).square().sum() / power).sqrt(), (found * wanted).sum() / power
    return bool(noise < MOST_NOISE and (gain - 1).abs() < MOST_GAIN)


def _matrix_of(projection: nn.Module, like: Tensor) -> Tensor:
    """Return a linear module's weight, as its outputs for the unit vectors. No copy is kept, so none goes stale."""
    # A kernel that quantizes its inputs would divide by zero in a block of zeros.
    units = like.new_full((like.shape[-1],) * 2, 2.0**-24).fill_diagonal_(1)
    return projection(units).T


def is_long_prompt(handle: Handle) -> bool:
    """Tell whether to expand instead. With nothing cached, that takes under a third of the arithmetic."""
    is_eager = not (custom_ops.is_traced() or ops.is_recording(handle.k.device))
    return is_eager and handle.k.shape[2] > MAX_DECODE_TOKENS and not handle.layer.get_seq_length()


def up_projection(module: Any, like: Tensor) -> Tensor:
    """Return the weight of an up-projection that `can_absorb` accepts."""
    projection = module.kv_b_proj
    return projection.weight if _is_plain(projection) else _matrix_of(projection, like)


def absorb(weight: Tensor, q: Tensor, rope_dim: int, scale: float | None) -> tuple[Tensor, float, Tensor]:
    """Fold the keys' up-projection into the queries. Return them, their scale, and the values' up-projection."""
    nope_dim, weight = q.shape[3] - rope_dim, weight.to(q.dtype).unflatten(0, (q.shape[1], -1))
    absorbed = torch.einsum("bhtn,hnc->bhtc", q[..., :nope_dim], weight[:, :nope_dim])
    scale = q.shape[3] ** -0.5 if scale is None else scale  # the model's includes YaRN's
    return torch.cat([absorbed, q[..., nope_dim:]], 3), scale, weight[:, nope_dim:]
