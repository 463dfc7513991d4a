"""Latent attention whose indexer has a key for each token, as in DeepSeek-V3.2. Its picks go to `decode_sparse`.

The layer stores those keys after its rope values, so they follow whatever is done to it.
"""

from typing import Any

import torch
from torch import Tensor

from ...errors import CacheError
from ...mla.layer import attend_picks, read_field
from . import fallback, mla
from .indexer_step import Step, put_at


class LatentStep(Step):
    """Its `k` are the latents, and its `v` the rope values."""

    def update_indexer(self, keys: Tensor, layer_idx: int) -> Tensor:
        """Add a block's keys, and return those of all tokens so far."""
        return self._add_keys(keys, self.places())

    def update_compressed_states(
        self, keys: Tensor, layer_idx: int, counts: Tensor, tokens: int, *grouping: Any, **options: Any
    ) -> Tensor:
        """Do the same for newer versions, which have moved a block's real keys to its front."""
        if grouping or options:
            raise CacheError("kvfold cannot follow a latent model's indexer that pools its keys. Use the stock cache.")
        return self._add_keys(keys, self.counts[:, self.first, None] + torch.arange(tokens, device=keys.device))

    def _add_keys(self, keys: Tensor, places: Tensor) -> Tensor:
        put_at(every := self.start_keys(keys, keys.shape[2]), places, keys)
        return every[:, : self.history + self.last]

    def read_keys(self, target: Tensor) -> None:
        target.copy_(read_field(self.layer.layer, self.history, "rope", self.v.shape[3]))

    def _values(self) -> Tensor:
        """Return what the layer stores beside the latents: the rope values, and the indexer's keys if it has any."""
        return self.v if self.index_keys is None else torch.cat([self.v, self.new_keys()], 3)

    def obstacle(self, module: Any, options: dict[str, Any]) -> str | None:
        return None if mla.can_absorb(module, self.k) and options.get("softcap") is None else fallback.NOT_ABSORBED

    def attend(self, module: Any, q: Tensor, positions: Tensor, options: dict[str, Any]) -> Tensor:
        self.layer.append(self.k, self._values(), self.padding)
        layer, weight, rope_dim, outs = self.layer.layer, mla.up_projection(module, self.k), self.v.shape[3], []
        gathered = 0 if layer.backend == "triton" else positions.shape[2]  # the kernel reads picked tokens in place
        size = self.block_size(len(q) * (gathered + q.shape[1]) * (self.k.shape[3] + rope_dim))
        for queries, own in zip(q.split(size, 2), positions.split(size, 1), strict=True):
            absorbed, scale, projection = mla.absorb(weight, queries, rope_dim, options["scaling"])
            out = attend_picks(layer, absorbed.to(q.dtype).transpose(1, 2), own, scale, options.get("s_aux"))
            outs.append(torch.einsum("bthc,hvc->bthv", out, projection))
        return torch.cat(outs, 1)

    def update_decoded(self, module: Any, q: Tensor, reason: str) -> tuple[Tensor, Tensor]:
        latent, values = self.layer.update_decoded(None, self.k, self._values(), self.padding, True, reason)
        return type(module).expand_kv(module, latent, values[..., : self.v.shape[3]])
