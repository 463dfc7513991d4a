"""`Step`: what an attention module with an indexer is given in place of the cache, for one call."""

from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import causal_mask_function

from ... import ops
from ...errors import CacheError
from ..cache.cache_layer import ModelLayer
from ..cache.masks import LazyMask
from ..cache.step_state import reach_of

# A pass's queries go in blocks, whose fp32 scores, or picked tokens, take about this much.
BLOCK_BYTES = 2**27
# Or, in a long pass, so many times its hidden states. Launches set the pace of small blocks.
BLOCK_SHARE = 4


class Step(ABC):
    """Stands for the cache, and then for the keys and values that it returns.

    The indexer is shown each row's keys at their positions in the layer, which leave padding out. Only the device knows
    how many a row has, so a CUDA graph can replay the step. `counts` [batch, tokens + 1] are a row's real tokens before
    each new one, and after the last.
    """

    shape = torch.Size((0, 0, 0, 0))  # from which newer versions size a dense mask that nothing reads
    spare = 1  # slots of `index_keys` after the new tokens'. Padding goes to the last

    def __init__(self, layer: ModelLayer, hidden_states: Tensor, mask: Any) -> None:
        (batch, tokens, _), device, state = hidden_states.shape, hidden_states.device, layer.state
        store, is_recording = layer.layer.store, ops.is_recording(device)
        self.layer, self.tokens, self.takes_counts = layer, tokens, isinstance(mask, Tensor)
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
            self.counts = self.counts + store.view()[1].lengths[:, :1]
        self.block_bytes = max(BLOCK_BYTES, BLOCK_SHARE * hidden_states.nbytes)
        self.index_keys: Tensor | None = None  # [batch, history + tokens + spare, width]
        self.first = self.last = 0  # the block of queries under way
        self.picks: list[Tensor] = []  # of the blocks before it
        self.positions: Tensor | None = None  # that each query attends, [batch, tokens, topk], with -1 for none

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Self, Self]:
        self.k, self.v = k.to(v.dtype) if torch.is_autocast_enabled(k.device.type) else k, v
        return self, self

    def block_size(self, numbers_per_query: int) -> int:
        return max(self.block_bytes // (4 * numbers_per_query), 1)

    def begin_block(self, arguments: dict[str, Any], first: int, last: int) -> dict[str, Any]:
        """Return the indexer's arguments for the pass's queries from `first` to `last`."""

        def cut(x: Any) -> Any:
            if isinstance(x, tuple):
                return tuple(map(cut, x))
            return x[:, first:last] if isinstance(x, Tensor) and x.shape[1:2] == (self.tokens,) else x

        self.first, self.last = first, last
        if self.takes_counts:
            mask = self._running_counts(last)
        else:
            places = torch.arange(self.history + last, device=self.counts.device)
            mask = places < self.counts[:, first + 1 : last + 1, None]
        return {name: cut(x) for name, x in arguments.items()} | {"attention_mask": mask}

    def end_block(self, picks: Tensor) -> None:
        self.picks.append(picks)

    def end_indexer(self) -> Tensor:
        """Join the blocks' picks as `positions`. Return what the attention module is to get from its indexer."""
        (*blocks, picks), self.picks = self.picks, []
        if blocks:  # an early one may have fewer keys than the indexer can pick
            most = max(x.shape[2] for x in (*blocks, picks))
            picks = torch.cat([pad(x, (0, most - x.shape[2]), value=-1) for x in (*blocks, picks)], 1)
        if self.takes_counts:  # whose indexer gives columns of the mask
            found = self._running_counts(self.tokens).gather(1, picks.flatten(1).long().clamp(min=0)).view_as(picks)
            picks = found.to(picks.dtype).masked_fill_(picks < 0, -1)
        self.positions = picks.masked_fill(picks >= self.counts[:, 1:, None], -1)
        return self.positions

    def _running_counts(self, tokens: int) -> Tensor:
        """Return the newer versions' mask, as if each row's history were padded on its right."""
        earlier = torch.arange(self.history, device=self.counts.device).minimum(self.counts[:, :1])
        return torch.cat([earlier, self.counts[:, : tokens + 1]], 1)

    def places(self) -> Tensor:
        """Return the slots of the block's tokens in `index_keys`."""
        counts = self.counts[:, self.first : self.last + 1]
        if self.padding is None:
            return counts[:, :-1]
        return counts[:, :-1].masked_fill(counts.diff() == 0, self.history + self.tokens + self.spare - 1)

    def start_keys(self, like: Tensor, width: int) -> Tensor:
        """Return `index_keys`, which the first call fills with the stored ones."""
        if self.index_keys is None:
            self.index_keys = like.new_empty(len(self.counts), self.history + self.tokens + self.spare, width)
            self.index_keys[:, self.history :] = 0
            if self.history:
                self.read_keys(self.index_keys[:, : self.history])
        return self.index_keys

    def new_keys(self) -> Tensor:
        """Return the new tokens' `index_keys`, as one head."""
        assert self.index_keys is not None
        return take_at(self.index_keys, self.counts[:, :-1])[:, None].to(self.v.dtype)

    @abstractmethod
    def read_keys(self, target: Tensor) -> None:
        """Copy the indexer's stored keys to `target` [batch, history, width]."""

    @abstractmethod
    def obstacle(self, module: Any, options: dict[str, Any]) -> str | None:
        """Return why `attend` cannot serve the call, if it cannot."""

    @abstractmethod
    def attend(self, module: Any, q: Tensor, positions: Tensor, options: dict[str, Any]) -> Tensor:
        """Store the step's tokens, and attend each query's `positions`. Return [batch, tokens, heads, dim]."""

    @abstractmethod
    def update_decoded(self, module: Any, q: Tensor, reason: str) -> tuple[Tensor, Tensor]:
        """Store the step's tokens, and return all keys and values for the model's own attention."""


def put_at(target: Tensor, places: Tensor, x: Tensor) -> None:
    """Write `x` [batch, tokens, width] to the slots `places` [batch, tokens] of `target`."""
    target.scatter_(1, places[..., None].expand(-1, -1, x.shape[2]), x.detach().to(target.dtype))


def take_at(source: Tensor, places: Tensor) -> Tensor:
    return source.gather(1, places[..., None].expand(-1, -1, source.shape[2]))


def _padding_in(mask: Any) -> Tensor | None:
    """Return which tokens are real, from a causal mask, or from the running count that newer versions pass instead."""
    if isinstance(mask, LazyMask) and mask.arguments["mask_function"] is causal_mask_function:
        return mask.padding
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.dtype == torch.int64:
        return mask.diff(dim=1) > 0
    raise CacheError("With an indexer, kvfold takes only a [batch, tokens] padding mask. Use the stock cache.")
