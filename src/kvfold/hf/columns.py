"""transformers counts columns, padding included; layers count real tokens. This keeps the two in step."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import CacheError
from ..layer import KVLayer, require_pages

_STOPPED = "A step stopped partway, after the cache had begun to change. It is unusable until reset()."
_WAY_ON = (
    "To go on, pass the ids and mask of the whole conversation to kvfold.generate, which skips what is cached; "
    "or reset() the cache."
)


class Columns:
    """Shared by the attention layers of one cache."""

    def __init__(self, layers: Sequence[KVLayer], max_tokens: int | None, most_rows: int | None) -> None:
        self.layers, self.max_tokens, self.most_rows = layers, max_tokens, most_rows
        self.counts = [0] * len(layers)
        self.mask: Tensor | None = None  # of the first columns; any after them are real
        self.valid: Tensor | None = None  # of the newest step's tokens
        self.valid_at: int | None = None  # the column at which that step began; None until there is one
        self._open_at: int | None = None  # likewise for the model's forward pass, until it ends
        self._is_recurring = False  # recurrent layers are under way, and the counts do not show how far
        self.delegations: list[str] = []  # the reasons given so far
        self.delegated = 0

    @property
    def seen(self) -> int:
        return self.counts[0]

    def reset(self) -> None:
        self.counts, self._is_recurring = [0] * len(self.layers), False
        self.mask = self.valid = self.valid_at = self._open_at = None

    def require_even(self) -> None:
        """Holds during a forward pass too, until its first attention layer writes."""
        if self.counts.count(self.seen) != len(self.counts):
            raise CacheError(_STOPPED)

    def require_whole(self) -> None:
        """Holds between forward passes."""
        self.require_even()
        if self._is_recurring or self._open_at not in (None, self.seen):
            raise CacheError(_STOPPED)
        self._open_at = None  # a pass that was interrupted before it wrote does not count

    def open_pass(self) -> None:
        self.require_whole()
        self._open_at = self.seen

    def close_pass(self, has_failed: bool) -> None:
        """A pass that failed after writing stays open. One that wrote nothing must not be blamed for later writes."""
        if not has_failed or self._open_at == self.seen:
            self._open_at = None

    def open_recurrence(self, shape: Sequence[int] | None, mask: Tensor | None) -> None:
        """Recurrent layers change before any attention layer could refuse, so a step's refusals come here too."""
        self.require_even()
        if self._is_recurring:
            raise CacheError(_STOPPED)
        if shape is not None:
            self._require_step(shape[0], shape[1], mask)
        self._is_recurring = True

    def close_recurrence(self) -> None:
        self._is_recurring = False

    def require_room(self, tokens: int) -> None:
        if self.max_tokens is not None and self.seen + tokens > self.max_tokens:
            raise CacheError(
                f"The cache has a capacity of max_tokens={self.max_tokens}, and this step needs "
                f"{self.seen + tokens}. Raise max_tokens, or leave it out so that the cache grows."
            )

    def require_rows(self, batch: int) -> None:
        if self.most_rows is not None and batch > self.most_rows:
            raise CacheError(f"max_bytes holds {self.most_rows} rows of this setting, not {batch}. Pass batch={batch}.")

    def _require_step(self, batch: int, tokens: int, mask: Tensor | None) -> None:
        self.require_room(tokens)
        self.require_rows(batch)
        spec = self.layers[0].store.spec
        if self.seen and spec is not None and batch != spec.batch:
            raise CacheError(f"The cache holds batch size {spec.batch}, but these tokens have batch size {batch}.")
        if mask is not None and mask.shape != (batch, self.seen + tokens):
            raise CacheError(
                f"attention_mask has shape {list(mask.shape)}, but {batch} rows of {self.seen} cached and {tokens} "
                f"new tokens need {[batch, self.seen + tokens]}. {_WAY_ON}"
            )
        if any(layer.layout.geometry.page for layer in self.layers):
            require_pages(self.layers, batch, tokens, None if mask is None else mask[:, self.seen :].sum(1))

    def require_continuation(self, positions: Tensor) -> None:
        """Without padding there may be no mask, and only the positions show that cached tokens come again."""
        if (
            self.seen
            and self.mask is None
            and positions.shape[-1] > 1
            and not positions[..., 0].any()
            and positions[..., 1].all()
        ):
            raise CacheError(f"These tokens start at position 0, but the cache holds {self.seen} already. {_WAY_ON}")

    def begin(self, k: Tensor, mask: Tensor | None) -> None:
        """Make every refusal of a step before its first layer writes. `mask` covers all columns."""
        tokens, valid = k.shape[2], None
        self.require_even()
        self.move(0)  # a refused step may have left its mask
        self._require_step(k.shape[0], tokens, mask)
        if mask is not None:
            mask, valid = self._split(mask.to(k.device), tokens)
        for layer in self.layers:
            if not (layer.layout.geometry.grows or layer.layout.geometry.window or layer.policy):
                layer.store.needed(tokens, None if valid is None else valid.sum(1))
                break
        self.valid, self.valid_at = valid, self.seen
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
        if self.mask is not None and columns <= 0:
            self.mask = self.mask[:, : self.seen] if self.seen else None

    def join(self, batch: int, other: "Columns", other_batch: int, device: torch.device) -> None:
        """The rows that have seen fewer columns get padding on their left."""
        seen = max(self.seen, other.seen)
        parts = [x.real(rows, device) for x, rows in ((self, batch), (other, other_batch)) if x.seen]
        self.mask = torch.cat([torch.nn.functional.pad(part, (seen - part.shape[1], 0)) for part in parts])
        self.counts = [seen] * len(self.layers)

    def may_have_evicted(self, columns: int) -> bool:
        return any(layer.policy is not None and layer.policy.budget < columns for layer in self.layers)

    def delegate(self, reason: str) -> None:
        self.delegated += 1
        if reason not in self.delegations:
            self.delegations.append(reason)
            warnings.warn(
                f"kvfold's kernels do not cover {reason}, so such calls go to the model's own attention, "
                "on decoded keys and values. That is slower.",
                stacklevel=2,
            )
