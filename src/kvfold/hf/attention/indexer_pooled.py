"""Ordinary attention whose indexer pools its keys in groups, as in Qwen4. Its picks are read from the packed layer.

An exact layer of its own keeps each token's key for the indexer, and the RoPE that the token's group may get:

    | key | cos | sin |

Newer versions of transformers pool a group once. Its result then takes the place of the last key, which no crop needs.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from ...errors import CacheError
from ...layer import read_at
from ...mla.layer import read_field
from ...ops.gradients import tracked, without_backward
from ..cache.cache_layer import ModelLayer
from .indexer_step import Step, put_at, take_at


class PooledStep(Step):
    def __init__(self, layer: ModelLayer, hidden_states: Tensor, mask: Any) -> None:
        super().__init__(layer, hidden_states, mask)
        assert layer.index_layer is not None
        self.index_layer, self.group = layer.index_layer, getattr(layer.state.config, "index_group_size", 1)
        _, self.key_dim, rope_width = layer.state.shapes[self.index_layer.index]
        self.spare = 2 * self.group
        self.every = self.start_keys(hidden_states, self.key_dim + rope_width)

    def read_keys(self, target: Tensor) -> None:
        # The two layers hold the same tokens, but a loaded pair may differ in their spare slots.
        layer = self.index_layer.layer
        held = min(self.history, layer.capacity)
        target[:, :held, : self.key_dim] = read_field(layer, held, "codes")
        target[:, :held, self.key_dim :] = read_field(layer, held, "rope")

    def begin_block(self, arguments: dict[str, Any], first: int, last: int) -> dict[str, Any]:
        own, stored = super().begin_block(arguments, first, last), self.every[..., self.key_dim :]
        angles = torch.cat(own["position_embeddings"], 2).expand(len(stored), -1, -1)
        if angles.shape[2] != stored.shape[2]:
            raise CacheError("The model's indexer has a RoPE of another size than its layers. Use the stock cache.")
        if self.takes_counts:
            return own
        # Older versions take the RoPE of every token, and the last rows of it for the queries.
        put_at(stored, self.places(), angles)
        angles = torch.cat([stored[:, : self.history + last], angles], 1)
        return own | {"position_embeddings": angles.chunk(2, 2), "attention_mask": own["attention_mask"][:, None]}

    def update_indexer(self, keys: Tensor, layer_idx: int) -> Tensor:
        """Add a block's keys, and return those of all tokens so far."""
        put_at(self.every[..., : self.key_dim], self.places(), keys)
        return self.every[:, : self.history + self.last, : self.key_dim].to(keys.dtype)

    def get_compression_tail(self, layer_idx: int) -> Tensor:
        """For newer versions, return each row's unfinished group, with zeros for the tokens that it lacks."""
        places = self._from_open_group(self.group)
        return take_at(self.every, places).masked_fill_((places >= self.counts[:, self.first, None])[..., None], 0)

    def update_compressed_states(
        self, pooled: Tensor, layer_idx: int, counts: Tensor, tokens: int, group_size: int, tail: Tensor, groups: Tensor
    ) -> Tensor:
        """Add the `groups` [batch, count, size, width] from the unfinished one on, and return every pooled key."""
        window = torch.cat([groups, tail[:, None]], 1).detach()
        window[:, :-1, -1, : self.key_dim] = pooled.detach()
        put_at(self.every, self._from_open_group(window.shape[1] * self.group), window.flatten(1, 2))
        end = self.history + self.last + self.group - 1
        return self.every[:, self.group - 1 : end : self.group, : self.key_dim].to(pooled.dtype)

    def _from_open_group(self, tokens: int) -> Tensor:
        start = self.counts[:, self.first, None] // self.group * self.group
        return start + torch.arange(tokens, device=start.device)

    def end_block(self, picks: Tensor) -> None:
        if not self.takes_counts:  # older versions give a mask, [batch, 1, tokens, keys]
            is_picked, places = picks[:, 0].to(torch.uint8).topk(max(int(picks.sum(3).max()), 1))
            picks = places.int().masked_fill_(is_picked == 0, -1)
        super().end_block(picks)

    def end_indexer(self) -> Tensor:
        positions = super().end_indexer()
        return positions if self.takes_counts else self.every.new_empty(0, 1, 0, 0)  # to add to the mask

    def obstacle(self, module: Any, options: dict[str, Any]) -> str | None:
        is_plain = options.get("softcap") is None and options.get("s_aux") is None
        return None if is_plain else "an indexer's picks under a softcap or sink logits"

    def attend(self, module: Any, q: Tensor, positions: Tensor, options: dict[str, Any]) -> Tensor:
        self.layer.append(self.k, self.v, self.padding, q)
        self._store_keys()
        (batch, heads, _, dim), outs = self.k.shape, []
        size = self.block_size(batch * heads * positions.shape[2] * (dim + self.v.shape[3]))
        for queries, own in zip(q.split(size, 2), positions.split(size, 1), strict=True):
            # Each token's picks are a batch of their own, which a KV head's queries share.
            picked = read_at(self.layer.layer, own.flatten(1).long())
            k, v = (x.reshape(batch * heads, *own.shape[1:], -1) for x in picked)
            mask = torch.where(own >= 0, q.new_zeros(()), torch.finfo(q.dtype).min).repeat_interleave(heads, 0)
            queries = queries.reshape(batch * heads, -1, own.shape[1], dim).transpose(1, 2)
            out = sdpa(queries, k, v, mask[:, :, None], scale=options.get("scaling"))
            outs.append(out.unflatten(0, (batch, heads)).transpose(1, 2).flatten(2, 3))
        out, needs_grad = torch.cat(outs, 1), tracked(self.k, self.v)  # which were read back from the layer
        return without_backward(out, needs_grad) if needs_grad else out

    def update_decoded(self, module: Any, q: Tensor, reason: str) -> tuple[Tensor, Tensor]:
        keys, values = self.layer.update_decoded(q, self.k, self.v, self.padding, True, reason)
        self._store_keys()
        return keys, values

    def _store_keys(self) -> None:
        keys = self.new_keys()
        self.index_layer.append(keys[..., : self.key_dim], keys[..., self.key_dim :], self.padding)
