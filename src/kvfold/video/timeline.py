"""Which chunks have come and which are clean. It lives on the host, so no write asks the device."""

import bisect
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from ..errors import CacheError, require_int
from ..ops.state import NO_LIMIT


@dataclass
class Timeline:
    """Chunks are known by their ids outside, and by their order of arrival inside. The first `clean` are clean."""

    chunk_tokens: int
    max_chunks: int
    max_active: int
    evicts: bool
    ids: list[int] = field(default_factory=list)
    clean: int = 0

    @property
    def active(self) -> list[int]:
        return self.ids[self.clean :]

    @property
    def dropped(self) -> int:
        """Tokens evicted so far: a chunk's worth for each chunk past the capacity."""
        return max(len(self.ids) - self.max_chunks, 0) * self.chunk_tokens

    def held(self, chunks: int) -> int:
        """What is left of the first `chunks` chunks, which must include all clean ones."""
        return chunks * self.chunk_tokens - self.dropped

    def index_of(self, chunk: int) -> int:
        index = bisect.bisect_left(self.ids, chunk := _whole(chunk))
        if self.ids[index : index + 1] != [chunk]:
            newest = f"the newest is {self.ids[-1]}" if self.ids else "the cache is empty"
            raise CacheError(f"Chunk {chunk} has never been written; {newest}. Chunks come in rising order.")
        return index

    def index_to_write(self, chunk: int) -> int:
        """That of an active chunk, or the next one."""
        if not self.ids or _whole(chunk) > self.ids[-1]:
            self.require_room(_whole(chunk), 1)
            return len(self.ids)
        if (index := self.index_of(chunk)) < self.clean:
            raise CacheError(f"Chunk {chunk} is clean, so it cannot be rewritten. Write a later chunk, or reset().")
        return index

    def index_to_finish(self, chunk: int) -> int:
        if (index := self.index_of(chunk)) < self.clean:
            raise CacheError(f"Chunk {chunk} is clean already. Call finish once for each chunk.")
        if index > self.clean:
            raise CacheError(f"Chunks finish in order: finish({self.active[0]}) before chunk {chunk}.")
        return index

    def require_room(self, chunk: int, count: int) -> None:
        """For `count` new chunks from `chunk` on, of which one at a time is active."""
        if len(self.active) == self.max_active:
            raise CacheError(
                f"No room for chunk {chunk}: chunks {self.active} are active, which is all that "
                f"max_active={self.max_active} allows, and only a clean chunk gives up its place. "
                f"Call finish({self.active[0]}) first, or raise max_active."
            )
        if not self.evicts and len(self.ids) + count > self.max_chunks:
            raise CacheError(
                f"The cache has a capacity of {self.max_chunks} chunks, and this write needs {len(self.ids) + count}. "
                "Raise max_chunks, or give it a policy: Compress() or Roll(frame_tokens)."
            )
        if (len(self.ids) + count) * self.chunk_tokens > NO_LIMIT:
            raise CacheError(f"Chunk {chunk} would take the video past {NO_LIMIT} tokens. Call reset().")

    def admit(self, chunk: int) -> None:
        self.ids.append(_whole(chunk))


def _whole(chunk: Any) -> int:
    """NumPy's integers will do. A tensor will not, since reading it could wait for the device."""
    if isinstance(chunk, Integral) and not isinstance(chunk, bool):
        chunk = int(chunk)
    require_int("chunk", chunk, 0)
    return int(chunk)
