"""The video layers of one model, changed together."""

from ..cache import LayerList
from ..io.files import File, write
from .layer import ChunkLayer


class ChunkCache(LayerList[ChunkLayer]):
    """A list of `ChunkLayer`s. A refusal by any layer leaves all of them as they were."""

    _kind = ChunkLayer

    def finish(self, chunk: int) -> None:
        """The chunk becomes clean, in every layer or in none."""
        for layer in self:
            layer._timeline.index_to_finish(chunk)
        for layer in self:
            layer.finish(chunk)

    def save(self, path: File) -> None:
        """Write the cache to a file, atomically, active chunks included. `kvfold.load(path)` opens it."""
        from .saving import snapshot

        write(path, snapshot(self))
