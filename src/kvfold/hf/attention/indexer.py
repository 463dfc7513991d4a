"""Latent attention with a trained indexer, which picks the few tokens that each query attends.

The model's own indexer runs, on keys that each latent layer stores after its rope values. So they follow whatever is
done to the layer. Hooks give the attention module a `Step` in place of the cache, and its picks go to `decode_sparse`.
"""

import functools
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.masking_utils import causal_mask_function

from ... import ops
from ...compat.torch import forward_hooks, remove_hooks
from ...compat.transformers import attention_name
from ...errors import CacheError
from ...mla.layer import attend_picks, read_rope
from ..cache import cache_in
from ..cache.cache_layer import ModelLayer
from ..cache.masks import PREFIX, LazyMask
from ..cache.step_state import reach_of
from ..model import inputs
from ..model.validation import INDEXER_ARGUMENTS
from . import fallback, mla

# A pass's queries go in blocks, whose fp32 scores, or picked tokens, take about this much.
BLOCK_BYTES = 2**27
# Older versions of transformers call `expand_kv` before they touch the cache, so only the hook can tell whose it is.
_thread = threading.local()


class Step:
    """Stands for the cache in one call of an attention module, and then for the keys and values that it returns.

    The indexer is shown each row's keys at their positions in the layer, which leave padding out. Only the device knows
    how many a row has, so a CUDA graph can replay the step. `counts` [batch, tokens + 1] are a row's real tokens before
    each new one, and after the last.
    """

    shape = torch.Size((0, 0, 0, 0))  # from which newer versions size a dense mask that nothing reads

    def __init__(self, layer: ModelLayer, hidden_states: Tensor, mask: Any) -> None:
        (batch, tokens, _), device, state = hidden_states.shape, hidden_states.device, layer.state
        store, is_recording = layer.layer.store, ops.is_recording(device)
        self.layer, self.takes_counts = layer, isinstance(mask, Tensor)
        # Newer versions make a mask even for a step that has none.
        self.padding = None if state.warm_up or state.replay_valid is not None else _padding_in(mask)
        if not is_recording:
            layer.require_step(batch, tokens, self.padding)
        longest = reach_of(state.padded_length) if is_recording or state.warm_up else store.longest
        self.history = min(longest, store.capacity)  # no row holds more
        if self.padding is None:
            self.counts = torch.arange(tokens + 1, device=device).expand(batch, -1)
        else:
            valid = self.padding[:, -tokens:].to(device)
            self.counts = pad(valid.cumsum(1), (1, 0))
            if tokens == 1 and device.type != "cpu" and layer.index == 0 and not is_recording:
                self.padding = torch.cat([state.real(batch, device), valid], 1)  # the cache takes this on trust
        if self.history:
            self.counts = self.counts + store.view()[1].lengths
        self.index_keys: Tensor | None = None  # [batch, history + tokens + 1, dim]; padding goes to the last
        self.done = 0  # the end of the last block of queries
        self.picks: list[Tensor] = []  # of the blocks so far

    def update(self, latent: Tensor, rope: Tensor, *args: Any, **kwargs: Any) -> tuple["Step", "Step"]:
        if torch.is_autocast_enabled(latent.device.type):
            latent = latent.to(rope.dtype)
        self.latent, self.rope = latent, rope
        return self, self

    def update_indexer(self, keys: Tensor, layer_idx: int) -> Tensor:
        """Add a block's keys, and return those of all tokens so far."""
        counts = self.counts[:, self.done : self.done + keys.shape[1] + 1]
        places = counts[:, :-1]
        if self.padding is not None:
            places = places.masked_fill(counts.diff() == 0, self.history + self.rope.shape[2])
        return self._add_keys(keys, places)

    def update_compressed_states(
        self, keys: Tensor, layer_idx: int, counts: Tensor, tokens: int, *grouping: Any, **options: Any
    ) -> Tensor:
        """Do the same for newer versions, which have moved a block's real keys to its front."""
        if grouping or options:
            raise CacheError("The model's indexer pools its keys, which kvfold cannot follow. Use the stock cache.")
        return self._add_keys(keys, self.counts[:, self.done, None] + torch.arange(tokens, device=keys.device))

    def _add_keys(self, keys: Tensor, places: Tensor) -> Tensor:
        if self.index_keys is None:
            self.index_keys = keys.new_empty(len(keys), self.history + self.rope.shape[2] + 1, keys.shape[2])
            self.index_keys[:, self.history :] = 0
            if self.history:
                self.index_keys[:, : self.history] = read_rope(self.layer.layer, self.history, self.rope.shape[3])
        self.done += keys.shape[1]
        return self.index_keys.scatter_(1, places[..., None].expand_as(keys), keys)[:, : self.history + self.done]

    def block(self, arguments: dict[str, Any], first: int, last: int) -> dict[str, Any]:
        """Return the indexer's arguments for the pass's queries from `first` to `last`."""
        own = {name: arguments[name][:, first:last] for name in INDEXER_ARGUMENTS[:2]}
        if self.takes_counts:
            mask = self._running_counts(last)
        else:
            places = torch.arange(self.history + last, device=self.counts.device)
            mask = places < self.counts[:, first + 1 : last + 1, None]
        angles = tuple(x[:, first:last] for x in arguments["position_embeddings"])
        return arguments | own | {"position_embeddings": angles, "attention_mask": mask}

    def _running_counts(self, tokens: int) -> Tensor:
        """Return the newer versions' mask, as if each row's history were padded on its right."""
        earlier = torch.arange(self.history, device=self.counts.device).minimum(self.counts[:, :1])
        return torch.cat([earlier, self.counts[:, : tokens + 1]], 1)

    def values(self) -> Tensor:
        """Return what the layer stores beside the latents: the rope values, and the indexer's keys if it has any."""
        if (keys := self.index_keys) is None:
            return self.rope
        keys = keys.gather(1, self.counts[:, :-1, None].expand(-1, -1, keys.shape[2]))
        return torch.cat([self.rope, keys[:, None].to(self.rope.dtype)], 3)

    def positions(self, picks: Tensor) -> Tensor:
        """Turn the indexer's `picks` [batch, tokens, topk] into positions, with -1 for any that a query cannot see."""
        if self.takes_counts:  # whose indexer gives columns of the mask
            found = self._running_counts(self.done).gather(1, picks.flatten(1).long().clamp(min=0)).view_as(picks)
            picks = found.to(picks.dtype).masked_fill_(picks < 0, -1)
        return picks.masked_fill(picks >= self.counts[:, 1:, None], -1)


def install(module: Any) -> None:
    """Prepare a latent attention module, which has an indexer or takes an earlier layer's picks."""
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
    if (picks := options.pop("indices", None)) is None:
        raise CacheError("The model does not give its indexer's picks to its attention function. Use the stock cache.")
    layer, positions, rope_dim = step.layer, picks.to(q.device), step.rope.shape[3]
    if reason := fallback.reason_for_picks(module, step.latent, options):
        latent, values = layer.update_decoded(None, step.latent, step.values(), step.padding, True, reason)
        keys, values = type(module).expand_kv(module, latent, values[..., :rope_dim])
        counts = layer.state.real(len(q), q.device, keys.shape[2]).cumsum(1)
        columns = torch.searchsorted(counts, positions.flatten(1), right=True).view_as(positions)
        mask = _only_picks(q.new_zeros(1, 1, 1, keys.shape[2]), columns.masked_fill(positions < 0, -1))
        return fallback.call_model_attention("eager", module, q, keys, values, mask, options)

    layer.append(step.latent, step.values(), step.padding)
    q, outs = q.to(step.latent.dtype), []
    weight = mla.up_projection(module, step.latent)
    gathered = 0 if layer.layer.backend == "triton" else picks.shape[2]  # the kernel reads picked tokens in place
    size = _block_size(len(q) * (gathered + q.shape[1]) * (step.latent.shape[3] + rope_dim))
    for queries, own in zip(q.split(size, 2), positions.split(size, 1), strict=True):
        absorbed, scale, projection = mla.absorb(weight, queries, rope_dim, options["scaling"])
        out = attend_picks(layer.layer, absorbed.to(q.dtype).transpose(1, 2), own, scale, options.get("s_aux"))
        outs.append(torch.einsum("bthc,hvc->bthv", out, projection))
    return torch.cat(outs, 1), None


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


def _block_size(numbers_per_query: int) -> int:
    return max(BLOCK_BYTES // (4 * numbers_per_query), 1)


def _padding_in(mask: Any) -> Tensor | None:
    """Return which tokens are real, from a causal mask, or from the running count that newer versions pass instead."""
    if isinstance(mask, LazyMask) and mask.arguments["mask_function"] is causal_mask_function:
        return mask.padding
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.dtype == torch.int64:
        return mask.diff(dim=1) > 0
    raise CacheError("With an indexer, kvfold takes only a [batch, tokens] padding mask. Use the stock cache.")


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
    step = Step(layer, hidden_states, options["attention_mask"])
    positions = options.get("position_ids")
    if layer.index == 0 and positions is not None and not ops.is_recording(hidden_states.device):
        layer.state.require_continuation(positions)
    _thread.is_ours = True
    # The module only passes its mask on, to the indexer and the attention function, and neither will read it.
    own = {name: step for name in inputs.CACHE_NAMES if options.get(name) is cache}
    return args, options | own | {"attention_mask": hidden_states.new_empty(0, 1, 0, 0)}


def _before_indexer(module: Any, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """Run every block of queries but the last, which is left for the call itself."""
    if not isinstance(step := inputs.given_cache(options), Step):
        return None
    arguments = dict(zip((*INDEXER_ARGUMENTS, "position_ids"), args, strict=False)) | options
    batch, tokens, _ = arguments["hidden_states"].shape
    size = _block_size(batch * (step.history + tokens) * module.n_heads)
    *firsts, last = range(0, tokens, size)
    step.picks = [module.forward(**step.block(arguments, first, first + size)) for first in firsts]
    return (), step.block(arguments, last, tokens)


def _after_indexer(module: Any, args: Any, options: dict[str, Any], picks: Tensor) -> Tensor | None:
    """Join the blocks' picks, as positions. Later layers that have no indexer are given the same."""
    if not isinstance(step := inputs.given_cache(options), Step):
        return None
    if step.picks:  # an early block has fewer keys than the indexer may pick
        blocks, step.picks = [*step.picks, picks], []
        picks = torch.cat([pad(x, (0, picks.shape[2] - x.shape[2]), value=-1) for x in blocks], 1)
    return step.positions(picks)
