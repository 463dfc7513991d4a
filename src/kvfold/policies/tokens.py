"""What a policy is shown."""

from collections.abc import Callable
from functools import cached_property
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import CacheError
from ..formats import Rotary

# Cosines are summed as integers of this unit, since floating-point atomics would add in any order.
_UNIT = 2.0**-24


class Queries(NamedTuple):
    vectors: Tensor  # [batch, query heads, count, dim]
    ages: Tensor  # [batch, count]; -1 for none
    scale: float


class Tokens:
    """All that one layer holds, in time order. Nothing is decoded or computed until it is asked for.

    `positions` and `ages` are [batch, kv_heads, tokens]; a row's newest token has age 0. `real` is false, and
    both are -1, at the end of a shorter row. `counts` is [batch, 1, 1].
    """

    def __init__(
        self, backend: ModuleType, decode: Callable[[bool], Tensor], positions: Tensor,
        queries: Queries | None, earlier: Tensor | None, rotary: Rotary | None,
    ) -> None:  # fmt: skip
        self._backend, self._decode = backend, decode
        self._queries, self._earlier, self.rotary = queries, earlier, rotary
        self.positions, self.real = positions, positions[:, :1] >= 0
        self.counts = self.real.sum(2, keepdim=True)

    @cached_property
    def keys(self) -> Tensor:
        """[batch, kv_heads, tokens, dim], after RoPE, as `read` gives them."""
        return self._decode(True)

    @cached_property
    def values(self) -> Tensor:
        return self._decode(False)

    @cached_property
    def ages(self) -> Tensor:
        return torch.where(self.real, self.positions.amax(2, keepdim=True) - self.positions, -1)

    @cached_property
    def alignment(self) -> Tensor:
        """The sum of each key's cosines with all of its head's keys, itself included."""
        return self._backend.alignment(self.keys, self._inverse)  # type: ignore[no-any-return]

    def similarity(self, forgive: float) -> Tensor:
        """The sum of each key's cosines with the others.

        Every key leaves itself out of one sum: that of the newest key with a cosine above `forgive`, or of key 0.
        """
        partners, cosines = self._backend.last_similar(self.keys, self._inverse, forgive)
        steps = (cosines.nan_to_num() / _UNIT).round().long()
        forgiven = torch.zeros_like(steps).scatter_add_(2, partners.long(), steps) * _UNIT
        return self.alignment - (self._inverse > 0).float() - forgiven

    def attention(self, skip: int = 0, strongest: bool = False) -> Tensor:
        """The mean weight that each token gets from the kept queries, in a causal softmax.

        The newest `skip` tokens take no part. With `strongest`, a KV head's query heads act as one that has
        their largest logit.
        """
        if self._queries is None:
            raise CacheError("This policy's score needs queries. Set `queries` on its class to how many to keep.")
        vectors, ages, _ = self._queries
        reach = self.counts[:, 0] - ages.clamp(min=skip)
        return self._received(vectors, reach, vectors.shape[1] // self.keys.shape[1] if strongest else 1, 1)

    def _received(self, vectors: Tensor, reach: Tensor, merged: int, power: int) -> Tensor:
        assert self._queries is not None
        exists, group = self._queries.ages >= 0, vectors.shape[1] // self.keys.shape[1]
        total: Tensor = self._backend.received(
            vectors, self.keys, torch.where(exists, reach, 0), self._queries.scale, merged, power
        )
        return total / (exists.sum(1).clamp(min=1) * (group // merged))[:, None, None]

    @cached_property
    def _inverse(self) -> Tensor:
        norms = torch.linalg.vector_norm(self.keys, dim=3, dtype=torch.float32)
        return torch.where(norms > 0, 1 / (norms + 1e-8), 0)
