"""`MemoryTier`: entries and their pages in the device's or the host's memory, within a limit of bytes."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from .blocks import PAGE
from .entry import Entry, Pages
from .index import Found, Index
from .transfer import Download


class MemoryTier:
    """What it drops moves to the tier `below`, if there is one. `PrefixCache` holds the lock."""

    def __init__(self, name: str, limit: int, below: "MemoryTier | None" = None) -> None:
        self.name, self.limit, self.below = name, limit, below
        self.clear()

    def clear(self) -> None:
        self.entries: OrderedDict[tuple[bytes, bytes], Entry] = OrderedDict()  # by key and ids, the oldest use first
        self.pages: dict[str, Tensor] = {}
        self._users = Counter[str]()
        self._indices: dict[bytes, Index] = {}
        self.nbytes = 0

    def find(self, key: bytes, ids: bytes) -> Found:
        if (index := self._indices.get(key)) is None:
            return Found(b"", 0, 0)
        shared = index.common_lengths(ids)
        usable = np.where(shared >= index.shortest, shared, 0)
        # The shortest has the most of its residual tokens within the prefix.
        best = int(np.where(usable == usable.max(), index.lengths, np.inf).argmin())
        return Found(index.sequences[best], int(usable[best]), int(shared.max()))

    def use(self, key: bytes, ids: bytes) -> Entry | None:
        """Return an entry unless it is gone, and note that it was used just now."""
        if (key, ids) in self.entries:
            self.entries.move_to_end((key, ids))
        return self.entries.get((key, ids))

    def add(self, entry: Entry, pages: Pages, download: Download) -> None:
        """Keep a copy of an entry that is within the limit, after making room. Only its missing `pages` are read."""
        key, index = entry.key, self._indices.get(entry.key) or Index()
        is_covering = (index.common_lengths(entry.ids) == entry.length) & (index.shortest <= entry.shortest)
        for place in np.flatnonzero(is_covering)[:1]:
            self.use(key, index.sequences[place])  # it can be cropped to this one
            return
        held = sum(name in self.pages for name in entry.pages)  # entries share only their first pages
        needed = entry.nbytes + max(entry.length - held * PAGE, 0) * entry.token_bytes
        self._users.update(entry.pages)
        self.remove_covered(entry)
        while self.nbytes + needed > self.limit:
            oldest = next(iter(self.entries.values()))
            if self.below is not None and (part := oldest.within(self.below.limit)):
                self.below.add(part, self._pages_of(oldest), download)
            self._remove(oldest)
        move = download.to_host if self.name == "host" else None
        own = map(move, pages(entry, held)) if move else pages(entry, held)
        self.pages.update(zip(entry.pages[held:], own, strict=True))
        self.entries[key, entry.ids] = entry.copy(move)
        self._indices.setdefault(key, Index()).add(entry.ids, entry.shortest)
        self.nbytes += needed

    def remove_covered(self, entry: Entry) -> None:
        """Drop the entries that this one can be cropped to."""
        if (index := self._indices.get(entry.key)) is not None:
            covered = (index.common_lengths(entry.ids) == index.lengths) & (index.shortest >= entry.shortest)
            for ids in [index.sequences[place] for place in np.flatnonzero(covered)]:
                self._remove(self.entries[entry.key, ids])

    def _pages_of(self, whole: Entry) -> Pages:
        def pages(part: Entry, first: int) -> Iterator[Tensor]:
            for place in range(first, len(part.pages)):
                page = self.pages[whole.pages[place]]
                is_cut = part.pages[place] != whole.pages[place]
                yield page[: part.length - place * PAGE].clone() if is_cut else page

        return pages

    def _remove(self, entry: Entry) -> None:
        index = self._indices[entry.key]
        index.remove(entry.ids)
        if not index.sequences:
            del self._indices[entry.key]
        del self.entries[entry.key, entry.ids]
        self.nbytes -= entry.nbytes
        self._release(entry.pages)

    def _release(self, names: Sequence[str]) -> None:
        for name in names:
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
                self.nbytes -= self.pages.pop(name).nbytes
