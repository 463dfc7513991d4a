"""`PrefixCache`: keep prefixes in up to three tiers, move them between those, and find a prompt's."""

import os
import threading
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ...errors import CacheError
from ...io import header
from ...io.sizes import byte_count
from ...layer import DirtyFlag, changing
from .disk_tier import DiskTier
from .entry import Entry, Source
from .index import Found
from .memory_tier import MemoryTier
from .transfer import Download, Reader


class Match(NamedTuple):
    key: bytes
    found: Found
    tier: MemoryTier | DiskTier | None  # None for a miss


class PrefixCache:
    """Store the prefixes of `generate()` calls on the model's device, in host memory, and in a folder.

    ```python
    store = kvfold.PrefixCache(device="2GB", host="16GB", disk="100GB", path="prefixes")
    switch = kvfold.enable(model, "int4", prefix_cache=store)
    ```

    `device`, `host` and `disk` are limits, in bytes or as sizes. Leave out the tiers that you do not want. The least
    recently used prefixes move from the device to the host, and one that is used moves back.

    With `disk`, every prefix is also written under `path`, in the background, and serves later processes and those
    that run meanwhile. The files hold the prompts and answers, and only their owner can read them.

    Threads and models may share a store.
    """

    def __init__(
        self, device: int | str | None = None, host: int | str | None = None, disk: int | str | None = None,
        path: str | os.PathLike[str] | None = None,
    ) -> None:  # fmt: skip
        given = {"device": device, "host": host, "disk": disk}
        self.limits = {name: byte_count(name, x) for name, x in given.items() if x is not None}
        if (disk is None) != (path is None) or path == "":
            raise CacheError('disk and path go together, as in PrefixCache(disk="100GB", path="~/.cache/my-agent").')
        if not self.limits:
            raise CacheError('A PrefixCache needs a limit for device, host or disk, as in PrefixCache(device="2GB").')
        if path is not None:
            header.require_name(path)
        self.path = None if path is None else Path(os.path.abspath(os.path.expanduser(path)))
        self._disk = None if self.path is None else DiskTier(self.path, self.limits["disk"])
        self._memory: list[MemoryTier] = []  # the fastest first
        for name in ("host", "device"):
            if name in self.limits:
                self._memory.insert(0, MemoryTier(name, self.limits[name], *self._memory))
        self._lock, self._mark, self._too_small = threading.RLock(), DirtyFlag(), set[str]()
        self._download = Download()  # the last; all others have ended

    def __repr__(self) -> str:
        path = [] if self.path is None else [f"path={str(self.path)!r}"]
        return f"PrefixCache({', '.join([*(f'{name}={x}' for name, x in self.limits.items()), *path])})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same limits and folder, and nothing in memory."""
        return type(self), (*map(self.limits.get, ("device", "host", "disk")), self.path)

    @property
    def nbytes(self) -> int:
        """The memory of the prefixes on the device and on the host."""
        return sum(tier.nbytes for tier in self._memory)

    def usage(self) -> dict[str, int]:
        """Return the bytes that each tier holds, by `"device"`, `"host"` and `"disk"`."""
        return {tier.name: tier.nbytes for tier in (*self._memory, self._disk) if tier is not None}

    def flush(self) -> None:
        """Wait until all prefixes are in the folder. A normal exit does so too."""
        self._download.wait()
        if self._disk is not None:
            self._disk.flush()

    def clear(self, disk: bool = True) -> dict[str, int]:
        """Remove every prefix from memory and, with `disk`, from the folder, whichever model or process stored it.

        Return the bytes removed from each tier, as `usage` names them. Only files that kvfold wrote are deleted.
        """
        with self._lock:
            self._download.wait()
            removed, self._mark = {tier.name: tier.nbytes for tier in self._memory}, DirtyFlag()
            with changing(self._mark):
                for tier in self._memory:
                    tier.clear()
            if disk and self._disk is not None:
                self.flush()
                removed["disk"] = self._disk.nbytes
                self._disk.clear()
            return removed

    # For `PrefixRequest`. The API reference lists none of these.

    def find(self, key: bytes, ids: bytes, on_disk: bool = True) -> Match:
        """Find the entry that gives these ids their longest prefix, in the fastest tier that has one as long."""
        best, where = Found(b"", 0, 0), None
        with self._lock:
            tiers: list[MemoryTier | DiskTier] = [*self._memory_tiers()]
            for tier in [*tiers, self._disk] if self._disk and on_disk else tiers:
                found = tier.find(key, ids)
                best, where = best.or_better(found), tier if found.tokens > best.tokens else where
        return Match(key, best, where)

    def open(self, match: Match) -> tuple[Entry, list[Tensor | Reader]] | None:
        """Return a match's entry and its pages, or None if it is gone. Each page comes from the fastest tier."""
        with self._lock:
            tiers = self._memory_tiers()
            if match.tier is None or (entry := match.tier.use(match.key, match.found.ids)) is None:
                return None
            if match.found.tokens < entry.shortest:  # the folder's index has no checksum, and the entry has
                return None
            pages: list[Tensor | Reader] = [*self._in_memory(entry, tiers)]
            if self._disk is not None:
                pages += self._disk.pages(entry.pages[len(pages) :])
        return entry, pages

    def touch(self, entry: Entry) -> None:
        """Note in the folder that an entry was used just now, from whichever tier."""
        if self._disk is not None:
            self._disk.touch(entry.key, entry.ids)

    def is_on_top(self, match: Match, source: Source) -> bool:
        return match.tier is next(iter(self._tiers_for(source)), match.tier)

    def add(self, entry: Entry, source: Source, to_disk: bool = True) -> None:
        """Copy an entry to the fastest memory that holds it, or else its start to the largest; and to the disk."""
        with self._lock:
            tiers, cache = self._tiers_for(source), source.cache
            # Whoever limits a cache's memory, or offloads it, has none to spare.
            is_tight = cache.state.max_bytes is not None or any(layer.offload for layer in cache.core)
            self._download = download = Download(may_hold=not is_tight)
            for place, tier in enumerate(tiers):
                if (part := entry.within(tier.limit)) is None:
                    self._warn_too_small(tier, entry)
                elif part is entry or all(x.limit <= tier.limit for x in tiers[place + 1 :]):
                    with changing(self._mark):
                        for lower in tiers[place + 1 :]:
                            lower.remove_covered(part)
                        tier.add(part, source.pages, download)
                    break
            if to_disk and self._disk is not None:
                if (part := self._disk.fitting(entry)) is None:
                    self._warn_too_small(self._disk, entry)
                else:
                    self._disk.add(part, source, partial(self._pages_for_disk, source), download)
            download.start()

    def _memory_tiers(self) -> list[MemoryTier]:
        """Return the tiers in memory, once the last download has filled its pages and freed the GPU's."""
        # After a change that was cut short, all that is stored can be computed again.
        if not self._download.wait() or self._mark.depth:
            self.flush()  # which drops a write whose pages were never filled
            self.clear(disk=False)
            self._download = Download()
        return self._memory

    def _tiers_for(self, source: Source) -> list[MemoryTier]:
        """Leave the device out for an offloaded cache, if there is any other place."""
        spares_device = len(self.limits) > 1 and any(layer.offload for layer in source.cache.core)
        return [tier for tier in self._memory_tiers() if not (spares_device and tier.name == "device")]

    def _in_memory(self, entry: Entry, tiers: list[MemoryTier]) -> list[Tensor]:
        """Return the entry's first pages, as far as these tiers have them."""
        held: list[Tensor] = []
        for tier in tiers:
            held += [tier.pages[name] for name in entry.pages[len(held) :] if name in tier.pages]
        return held

    def _pages_for_disk(self, source: Source, entry: Entry, first: int) -> Iterator[Tensor]:
        yield from (held := self._in_memory(entry, self._memory[::-1]))[first:]
        yield from source.pages(entry, max(first, len(held)))

    def _warn_too_small(self, tier: MemoryTier | DiskTier, entry: Entry) -> None:
        if tier.name not in self._too_small:
            self._too_small.add(tier.name)
            warnings.warn(
                f"The prefix store's {tier.name} limit of {tier.limit:,} bytes holds nothing of a prefix of "
                f"{entry.length:,} tokens, which takes {entry.nbytes + entry.length * entry.token_bytes:,}. Raise it.",
                stacklevel=2,
            )
