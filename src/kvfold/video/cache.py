"""The video layers of one model, changed together."""

import copy
from collections.abc import Iterable, Iterator
from typing import Self

from torch import nn

from ..errors import CacheError
from ..saving import File, write
from .layer import ChunkLayer


class ChunkCache(nn.Module):
    """A list of `ChunkLayer`s. A refusal by any layer leaves all of them as they were."""

    def __init__(self, layers: Iterable[ChunkLayer]) -> None:
        super().__init__()
        self._layers = list(layers)
        if strangers := [type(layer).__name__ for layer in self._layers if not isinstance(layer, ChunkLayer)]:
            raise CacheError(f"A ChunkCache is made of ChunkLayers, not {strangers[0]}.")
        if len(set(self._layers)) < len(self._layers):
            raise CacheError("The same ChunkLayer is in the list twice. Make one for each attention layer.")
        for index, layer in enumerate(self._layers):
            self.add_module(str(index), layer)

    def __getitem__(self, index: int) -> ChunkLayer:
        return self._layers[index]

    def __iter__(self) -> Iterator[ChunkLayer]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    @property
    def nbytes(self) -> int:
        """All memory that the layers hold."""
        return sum(layer.nbytes for layer in self)

    def finish(self, chunk: int) -> None:
        """The chunk becomes clean, in every layer or in none."""
        for layer in self:
            layer._timeline.index_to_finish(chunk)
        for layer in self:
            layer.finish(chunk)

    def reset(self) -> None:
        """Forget the video."""
        for layer in self:
            layer.reset()

    def fork(self) -> Self:
        """An independent copy."""
        return copy.deepcopy(self)

    def save(self, path: File) -> None:
        """Write the cache to a file, atomically, active chunks included. `kvfold.load(path)` opens it."""
        from .saving import snapshot

        write(path, snapshot(self))
