"""`DiskTier`: write a `Folder` in the background, and turn all that goes wrong into a miss."""

import errno
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ...errors import CacheError
from . import folder
from .entry import Entry, Pages, Source
from .index import Found, common_length
from .transfer import Download, Reader

# A call that ends waits for the disk if more than this has yet to be written.
MOST_WAITING_BYTES, MOST_WAITING_ENTRIES = 2**31, 32


class Write(NamedTuple):
    """It holds only copies, in ordinary host memory. So a slow disk holds no GPU memory, and no cache."""

    entry: Entry
    pages: dict[str, Tensor]


class DiskTier:
    name = "disk"

    def __init__(self, path: Path, limit: int) -> None:
        self.folder, self.limit, self._has_warned = folder.Folder(path, limit), limit, False
        self._waiting: list[Write] = []  # they serve look-ups too
        self._last: threading.Thread | None = None
        self._lock = threading.Lock()
        try:
            self.folder.make()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # a full disk may have room later
                raise CacheError(f"Cannot keep prefixes in {path}: {error.strerror or error}.") from error

    @property
    def nbytes(self) -> int:
        with self._tolerating():
            return self.folder.nbytes()
        return 0

    def find(self, key: bytes, ids: bytes) -> Found:
        entries = [x.entry for x in list(self._waiting) if x.entry.key == key]
        found = Found.best([(x.ids, x.shortest, common_length(x.ids, ids)) for x in entries])
        with self._tolerating():
            found = found.or_better(self.folder.find(key, ids))
        return found

    def use(self, key: bytes, ids: bytes) -> Entry | None:
        for entry, _ in list(self._waiting):
            if (entry.key, entry.ids) == (key, ids):
                return entry
        with self._tolerating():
            if (name := self.folder.name_of(key, ids)) is not None:
                with self._reading(name):
                    return self.folder.read_entry(name, key, ids)
        return None

    def touch(self, key: bytes, ids: bytes) -> None:
        """Note that an entry was used just now, from whichever tier."""
        with self._tolerating():
            self._later(lambda: self.folder.touch(key, ids))

    def pages(self, names: Sequence[str]) -> list[Tensor | Reader]:
        """Return each page that has yet to be written, and for the others a reader that any thread may call."""
        waiting = {name: page for write in list(self._waiting) for name, page in write.pages.items()}
        return [waiting[name] if name in waiting else partial(self._read_page, name) for name in names]

    def fitting(self, entry: Entry) -> Entry | None:
        """Return as much of an entry as the limit holds, or None."""
        return entry.within(self.limit - folder.overhead(entry) - folder.INDEX_BYTES)

    def add(self, entry: Entry, source: Source, pages: Pages, download: Download) -> None:
        """Copy an entry, and those of its pages that the folder lacks, to the host. Write them later."""
        waiting = list(self._waiting)
        nbytes = sum(x.entry.nbytes + sum(page.nbytes for page in x.pages.values()) for x in waiting)
        if nbytes > MOST_WAITING_BYTES or len(waiting) >= MOST_WAITING_ENTRIES:
            self.flush()
        names = {name for write in list(self._waiting) for name in write.entry.pages}
        held = sum(name in names for name in entry.pages)
        with self._tolerating():
            held = max(held, self.folder.count_held(entry.pages))
        own = dict(zip(entry.pages[held:], map(download.to_host, pages(entry, held)), strict=True))
        write = Write(source.scrubbed(entry, download.to_host), own)
        download.start()

        def work() -> None:
            try:
                if download.wait(hurries=False):
                    self.folder.write(*write)
            finally:
                with self._lock:
                    self._waiting = [x for x in self._waiting if x is not write]

        with self._tolerating():
            self._later(work, write)

    def flush(self) -> None:
        for _ in range(2):  # a write that finds the index damaged leaves more work
            if (last := self._last) is not None:
                last.join()

    def clear(self) -> None:
        self.flush()
        try:
            self.folder.clear()
        except OSError as error:
            raise CacheError(f"Cannot delete the prefixes in {self.folder.path}: {error}.") from error

    def _read_page(self, name: str, page: memoryview) -> bool:
        with self._tolerating(), self._reading(name):
            self.folder.read_page(name, page)
            return True
        return False

    def _later(self, work: Callable[[], None], write: Write | None = None) -> None:
        """Run `work` after all earlier work. Python waits for such a thread at exit, and a fork starts afresh."""

        def run(earlier: threading.Thread | None) -> None:
            if earlier is not None:
                earlier.join()
            with self._tolerating():
                work()

        with self._lock:
            thread = threading.Thread(target=run, args=[self._last], name="kvfold-prefix-writer", daemon=False)
            thread.start()
            self._last, self._waiting = thread, self._waiting + ([] if write is None else [write])

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """Have a file discarded if it cannot be read. One that is gone needs no warning: others drop files too."""
        try:
            yield
        except Exception:
            is_gone = not self.folder.file(name).exists()
            self._later(lambda: self.folder.discard(name))
            if is_gone:
                raise FileNotFoundError(name) from None
            raise

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        """End a block at any failure, and warn of the first. Nothing on the disk is worth a call."""
        try:
            yield
        except FileNotFoundError:
            pass
        except Exception as error:
            if folder.is_damaged_index(error):
                self._later(self.folder.clear)
            with self._lock:
                has_warned, self._has_warned = self._has_warned, True
            if not has_warned:
                warnings.warn(
                    f"The prefix store cannot use all of {self.folder.path}, so some prompts will be computed again: "
                    f"{error}",
                    stacklevel=3,
                )
