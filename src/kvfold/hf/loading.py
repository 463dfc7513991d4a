"""Open a saved cache for the model that it came from."""

from typing import Any

import torch
from torch import nn

from ..cache import restore_layer
from ..errors import CacheError
from ..io import files
from ..layouts import Pool
from ..policies import Policy
from . import identity, stock
from .encoder_decoder import EncoderDecoderModelCache
from .plan import Plan


def restore(saved: files.Saved, model: nn.Module, backend: str | None, policy: Policy | None, pool: Pool | None) -> Any:
    plan, about = Plan(model), saved.description.get("model")
    if about is None:
        raise CacheError("It was saved from a kvfold.Cache, not from a model. Load it without one.")
    identity.require_same(plan.facts, about["facts"], plan.decoder, saved.under("weights."))
    devices = _devices(plan.decoder, len(plan.layers))
    layers = [
        restore_layer(saved, place, devices[index], backend, policy, pool) for place, index in enumerate(plan.attention)
    ]
    for layer, rotary in zip(layers, plan.rotaries, strict=True):
        identity.require_same_rotary(rotary, layer.rotary)
    cache = plan.assemble(layers, about["max_tokens"], about.get("most_rows"))
    cache._columns.move(about["columns"])
    if "mask" in saved.tensors:
        cache._columns.mask = saved.tensors["mask"].to(devices[0], copy=True)
    if "input_ids" in saved.tensors:
        cache.input_ids = saved.tensors["input_ids"].to(devices[0], copy=True)
    for index in cache._blank:
        stock.restore(
            cache.layers[index],
            {n: x.to(devices[index], copy=True) for n, x in saved.under(f"recurrent.{index}.").items()},
        )
    result = plan.finish(cache)
    if isinstance(result, EncoderDecoderModelCache):
        result._restore_cross({name: x.to(devices[0], copy=True) for name, x in saved.under("cross.").items()})
    return result if about["dtype"] == str(plan.decoder.dtype) else result.to(plan.decoder.dtype)


def _devices(decoder: Any, count: int) -> list[torch.device]:
    """Where each layer runs."""
    devices = [decoder.device] * count
    for module in decoder.modules():
        index, weight = getattr(module, "layer_idx", None), next(module.parameters(), None)
        if isinstance(index, int) and index < len(devices) and weight is not None:
            # An offloaded layer has no weights of its own between calls.
            devices[index] = getattr(getattr(module, "_hf_hook", None), "execution_device", None) or weight.device
    return [torch.device("cpu") if torch.device(device).type == "meta" else torch.device(device) for device in devices]
