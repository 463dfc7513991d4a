"""The layers of one model, changed together."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar

from torch import Tensor, nn

from . import checks, saving
from .errors import CacheError, require_int
from .layer import KVLayer
from .pooling import require_pages

Layer = TypeVar("Layer", bound=Any)


class LayerList(nn.Module, Generic[Layer]):
    """What `Cache` and the video's `ChunkCache` have in common."""

    _kind: type[Layer]

    def __init__(self, layers: Iterable[Layer]) -> None:
        super().__init__()
        layers, kind = list(layers), self._kind.__name__
        for layer in layers:
            if not isinstance(layer, self._kind):
                raise CacheError(f"A {type(self).__name__} is made of {kind}s, not {type(layer).__name__}.")
        if len(set(layers)) < len(layers):
            raise CacheError(f"The same {kind} is in the list twice. Make one for each attention layer.")
        self.layers = nn.ModuleList(layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)  # type: ignore[arg-type]

    def __getitem__(self, index: int) -> Layer:
        return self.layers[index]  # type: ignore[return-value]

    @property
    def nbytes(self) -> int:
        """All memory that the layers hold."""
        return sum(layer.nbytes for layer in self)

    def reset(self) -> None:
        """Forget every token."""
        for layer in self:
            layer.reset()

    def fork(self) -> Self:
        """An independent copy."""
        return copy.deepcopy(self)


class Cache(LayerList[KVLayer]):
    """A list of `KVLayer`s with the same verbs. A refusal by any layer leaves all of them as they were."""

    _kind = KVLayer

    @property
    def backend(self) -> str | None:
        """What runs the layers, such as `"triton"`. Different ones are joined by `+`."""
        return "+".join(sorted({layer.backend for layer in self if layer.backend})) or None

    def prepare(self, tokens: int = 1) -> bool:
        """`KVLayer.prepare` for every layer. True if a graph must be captured again."""
        require_int("tokens", tokens, 0)
        plans = [layer._plan_prepare(tokens) for layer in self]
        for batch in {layer._require_held("prepare").batch for layer in self if layer._pages is not None}:
            require_pages((x for x in self if x._require_held("prepare").batch == batch), batch, tokens, is_step=True)
        return any([commit() for commit in plans])

    def crop(self, tokens: int) -> None:
        """`crop(-n)` drops the newest n tokens of each row, in every layer or in none."""
        for commit in [layer._plan_crop(checks.crop_count(tokens, layer.lengths)) for layer in self]:
            commit()

    def reorder(self, rows: Tensor | Sequence[int]) -> None:
        """Row i becomes a copy of old row `rows[i]`."""
        batches = {layer: layer._held.batch for layer in self if layer._held is not None}
        if batches:
            indices = checks.row_indices(rows, min(batches.values()))
            for layer in batches:
                layer._reorder(indices)

    def join(self, other: Self) -> None:
        """Add copies of `other`'s rows after these, in every layer or in none."""
        if not isinstance(other, Cache) or len(other) != len(self):
            raise CacheError(f"join takes another Cache of {len(self)} layers.")
        for commit in [ours._plan_join(theirs) for ours, theirs in zip(self, other, strict=True)]:
            commit()

    def save(self, path: saving.File) -> None:
        """Write the cache to a file, atomically. `kvfold.load(path)` opens it."""
        saving.write(path, saving.snapshot(list(self)))
