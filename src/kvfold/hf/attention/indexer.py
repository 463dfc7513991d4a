"""Attention with a trained indexer, which picks the few tokens that each query attends.

Hooks give the attention module a `Step` in place of the cache, and run the model's own indexer on blocks of queries.
"""

import functools
import threading
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...compat.torch import forward_hooks, remove_hooks
from ...compat.transformers import attention_name
from ...errors import CacheError
from ..cache import cache_in
from ..cache.masks import PREFIX
from ..model import indexers, inputs
from . import fallback
from .indexer_latent import LatentStep
from .indexer_pooled import PooledStep
from .indexer_step import Step

# Older versions of transformers call `expand_kv` before they touch the cache, so only the hook can tell whose it is.
_thread = threading.local()


def install(module: Any) -> None:
    """Prepare an attention module that has an indexer, or takes an earlier layer's picks."""
    if hasattr(module, "expand_kv"):
        module.expand_kv = functools.partial(_expand, module)
    if _before_attention not in forward_hooks(module)[0].values():
        module.register_forward_pre_hook(_before_attention, with_kwargs=True)
        if module.indexer is not None:
            module.indexer.register_forward_pre_hook(_before_indexer, with_kwargs=True)
            module.indexer.register_forward_hook(_after_indexer, with_kwargs=True)


def restore(module: nn.Module) -> None:
    """Undo `install`. Call it for each module of a model."""
    remove_hooks(module, lambda hook: getattr(hook, "__module__", None) == __name__)
    if getattr(vars(module).get("expand_kv"), "func", None) is _expand:
        del vars(module)["expand_kv"]


def attend(module: Any, q: Tensor, step: Step, options: dict[str, Any]) -> Any:
    """Store the step's tokens, and attend each query's picks. Return what the model's attention function would."""
    shared = options.pop("indices", None)  # an earlier layer's positions, if this one has no indexer
    if (positions := shared if step.positions is None else step.positions) is None:
        raise CacheError("The model does not give its indexer's picks to its attention function. Use the stock cache.")
    q, positions = q.to(step.k.dtype), positions.to(q.device)
    if not (reason := fallback.unknown_argument(options) or step.obstacle(module, options)):
        return step.attend(module, q, positions, options), None
    keys, values = step.update_decoded(module, q, reason)
    counts = step.layer.state.real(len(q), q.device, keys.shape[2]).cumsum(1)
    columns = torch.searchsorted(counts, positions.flatten(1), right=True).view_as(positions)
    mask = _only_picks(q.new_zeros(1, 1, 1, keys.shape[2]), columns.masked_fill(positions < 0, -1))
    return fallback.call_model_attention("eager", module, q, keys, values, mask, options)


def stock_mask(previous: str, mask: Tensor, picks: Tensor) -> Tensor | None:
    """Return the mask that the model would give its `previous` implementation. It goes by the name, which is ours."""
    if "flash" in previous:  # which reads the picks
        return None
    return _only_picks(mask, picks) if previous in ("eager", "sdpa") else mask


def _only_picks(mask: Tensor, picks: Tensor) -> Tensor:
    """Hide from a mask [batch, 1, tokens, keys] all keys but the `picks` [batch, tokens, topk]. -1 picks none."""
    is_picked = torch.zeros(*picks.shape[:2], mask.shape[3] + 1, dtype=torch.bool, device=picks.device)
    is_picked = is_picked.scatter_(2, picks.long() + 1, True)[:, None, :, 1:]
    return mask & is_picked if mask.dtype == torch.bool else torch.where(is_picked, mask, torch.finfo(mask.dtype).min)


def _expand(module: Any, latent: Any, rope: Any) -> Any:
    if not torch.compiler.is_compiling() and vars(_thread).pop("is_ours", False):
        return latent, rope
    return type(module).expand_kv(module, latent, rope)


@torch.compiler.disable  # a compiler takes a traced `raise` as a cue to run that one frame eagerly
def _refuse_compiling() -> None:
    raise CacheError("kvfold cannot compile or export a model with an indexer. Run it eagerly, or in a CUDA graph.")


def _before_attention(module: Any, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    if not torch.compiler.is_compiling():
        _thread.is_ours = False
    if (cache := cache_in(options)) is None:
        return None
    hidden_states = args[0] if args else options["hidden_states"]
    if torch.compiler.is_compiling():
        _refuse_compiling()
    layer = cache.layers[module.layer_idx]
    if not (attention_name(module.config).startswith(PREFIX) and getattr(layer, "is_indexed", False)):
        raise CacheError("A model with an indexer needs kvfold's attention function and its own cache. Call for_model.")
    step = (LatentStep if layer.is_latent else PooledStep)(layer, hidden_states, options["attention_mask"])
    positions = options.get("position_ids")
    if layer.index == 0 and positions is not None and not ops.is_recording(hidden_states.device):
        layer.state.require_continuation(positions)
    _thread.is_ours = layer.is_latent
    # The module only passes its mask on, to the indexer and the attention function, and neither will read it.
    own = {name: step for name in inputs.CACHE_NAMES if options.get(name) is cache}
    return args, options | own | {"attention_mask": hidden_states.new_empty(0, 1, 0, 0)}


def _before_indexer(module: Any, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """Run every block of queries but the last, which is left for the call itself."""
    if (step := _step_in(args, options)) is None:
        return None
    arguments = dict(zip(indexers.parameters_of(type(module).forward), args, strict=False)) | options
    size = step.block_size(len(step.counts) * (step.history + step.tokens) * indexers.heads_of(module))
    *firsts, last = range(0, step.tokens, size)
    for first in firsts:
        step.end_block(module.forward(**step.begin_block(arguments, first, first + size)))
    return (), step.begin_block(arguments, last, step.tokens)


def _after_indexer(module: Any, args: Any, options: dict[str, Any], picks: Tensor) -> Tensor | None:
    if (step := _step_in(args, options)) is None:
        return None
    step.end_block(picks)
    return step.end_indexer()


def _step_in(args: Any, options: dict[str, Any]) -> Step | None:
    return next((x for x in (*args, *options.values()) if isinstance(x, Step)), None)
