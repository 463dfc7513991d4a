"""transformers counts columns, padding included; layers count real tokens. This keeps the two in step."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import CacheError
from ..layer import KVLayer


class Columns:
    """Shared by the attention layers of one cache."""

    def __init__(self, layers: Sequence[KVLayer], max_tokens: int | None) -> None:
        self.layers, self.max_tokens = layers, max_tokens
        self.counts = [0] * len(layers)
        self.mask: Tensor | None = None  # of the first columns; any after them are real
        self.valid: Tensor | None = None  # of the step under way
        self.in_step = False  # for models with recurrent layers, whose progress the counts do not show
        self.delegations: list[str] = []  # the reasons given so far
        self.delegated = 0

    @property
    def seen(self) -> int:
        return self.counts[0]

    def reset(self) -> None:
        self.counts, self.mask, self.valid, self.in_step = [0] * len(self.layers), None, None, False

    def require_whole(self, during_step: bool = False) -> None:
        if self.counts.count(self.seen) != len(self.counts) or (self.in_step and not during_step):
            raise CacheError(
                "A step stopped partway, so some layers have its tokens and others do not. "
                "The cache is unusable until reset()."
            )

    def require_room(self, tokens: int) -> None:
        if self.max_tokens is not None and self.seen + tokens > self.max_tokens:
            raise CacheError(
                f"The cache has a capacity of max_tokens={self.max_tokens}, and this step needs "
                f"{self.seen + tokens}. Raise max_tokens, or leave it out so that the cache grows."
            )

    def begin(self, k: Tensor, mask: Tensor | None) -> None:
        """Make every refusal of a step before its first layer writes. `mask` covers all columns."""
        tokens, valid = k.shape[2], None
        self.require_whole(during_step=True)
        self.require_room(tokens)
        if self.seen:
            self.layers[0]._fit(k.shape[0], k.shape[1], k.shape[3], self.layers[0]._value_dim(), k)
        if mask is not None:
            if mask.shape != (k.shape[0], self.seen + tokens):
                raise CacheError(
                    f"attention_mask has shape {list(mask.shape)}, but {k.shape[0]} rows of {self.seen} cached and "
                    f"{tokens} new tokens need {[k.shape[0], self.seen + tokens]}. Pass the mask, and for generate() "
                    "the ids, of the whole conversation; or reset() the cache."
                )
            mask, valid = self._split(mask.to(k.device), tokens)
        for layer in self.layers:
            if not layer.layout._shape.grows and not layer.layout._shape.window:
                layer._needed(tokens, None if valid is None else valid.sum(1))
                break
        self.valid = valid
        if valid is not None:
            self.mask = mask

    def _split(self, mask: Tensor, tokens: int) -> tuple[Tensor, Tensor | None]:
        """The mask, and the validity of the new columns if any may be padding."""
        valid = mask[:, self.seen :]
        if tokens == 1 and not mask.is_cpu:  # a decode step does not wait for the device
            return mask, valid
        changed = (mask[:, : self.seen] != self.real(len(mask), mask.device)).any()
        is_changed, all_real = torch.stack([changed, valid.all()]).tolist()
        if is_changed:
            raise CacheError(
                "attention_mask differs, on tokens already cached, from the mask they were written with. Padding is "
                "not stored and stored tokens cannot be hidden: pass the earlier mask again, or reset() the cache."
            )
        return mask.clone(), None if all_real else valid

    def real(self, batch: int, device: torch.device, columns: int | None = None) -> Tensor:
        """[batch, columns]: false for padding."""
        real = torch.ones(batch, self.seen if columns is None else columns, dtype=torch.bool, device=device)
        if self.mask is not None:
            known = min(self.mask.shape[1], real.shape[1])
            real[:, :known] = self.mask[:, :known]
        return real

    def real_among_last(self, columns: int, batch: int) -> list[int]:
        if self.mask is None:
            return [columns] * batch
        return self.real(batch, self.mask.device)[:, self.seen - columns :].sum(1).tolist()

    def move(self, columns: int) -> None:
        """Count columns that every layer gains or loses."""
        self.counts = [self.seen + columns] * len(self.layers)
        if self.mask is not None and columns < 0:
            self.mask = self.mask[:, : self.seen]

    def delegate(self, reason: str) -> None:
        self.delegated += 1
        if reason not in self.delegations:
            self.delegations.append(reason)
            warnings.warn(
                f"kvfold's kernels do not cover {reason}, so such calls go to the model's own attention, "
                "on decoded keys and values. That is slower.",
                stacklevel=2,
            )
