"""`Folder`: entries and pages as files, with an SQLite index, shared by processes. See `docs/file-format.md`.

Writers take turns under one lock. Readers take none, and check all that they read. So a file is never synced to the
disk, and the index may name one that is gone: both cost only a miss.
"""

import json
import os
import re
import shutil
import sqlite3
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock
from safetensors.torch import save_file
from torch import Tensor

from ...errors import CacheError
from ...io import checksum, files, header
from . import blocks
from .entry import Entry
from .index import ID, Found, common_length

# The number is the format's version, so that releases with different ones can share the user's folder.
NAME = "kvfold-prefixes-1"
# Bounds on what a page's header, a tensor's line in a header, and the index's tables take.
HEADER_BYTES, TENSOR_BYTES, INDEX_BYTES = 512, 192, 40 * 1024
# In seconds. A writer gives up on one that is stopped, and a reader on a commit.
WRITER_WAIT, READER_WAIT = 120, 2
_FILE = re.compile(r"[0-9a-f]{32}\.kvfold\.safetensors")
_SCHEMA = """
    CREATE TABLE files (name TEXT PRIMARY KEY, parent TEXT, nbytes INTEGER NOT NULL, used REAL) WITHOUT ROWID;
    CREATE INDEX files_by_parent ON files (parent);
    CREATE INDEX files_by_use ON files (used) WHERE used IS NOT NULL;
    CREATE TABLE entries (name TEXT UNIQUE NOT NULL, shortest INTEGER NOT NULL, ids BLOB NOT NULL, start BLOB);
    CREATE INDEX entries_by_ids ON entries (ids, shortest);
    CREATE INDEX entries_by_start ON entries (start) WHERE start IS NOT NULL;
"""
# What SQLite says of a sound index that cannot be reached just now.
_PASSING = {
    sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_NOMEM, sqlite3.SQLITE_PERM,
}  # fmt: skip


def is_damaged_index(error: BaseException) -> bool:
    return isinstance(error, sqlite3.Error) and getattr(error, "sqlite_errorcode", 0) & 0xFF not in _PASSING


def file_bytes(entry: Entry) -> int:
    """Return a bound on what an entry's own file takes."""
    about, tensors = entry.to_file()
    return HEADER_BYTES + len(json.dumps(json.dumps(about))) + sum(x.nbytes + TENSOR_BYTES for x in tensors.values())


def overhead(entry: Entry) -> int:
    """Return a bound on what an entry adds to a folder, beside the bytes of its tensors."""
    return file_bytes(entry) - entry.nbytes + len(entry.pages) * HEADER_BYTES + _index_bytes(entry)


def _index_bytes(entry: Entry) -> int:
    return 5 * len(entry.ids) + 256 * len(entry.pages) + INDEX_BYTES


class Folder:
    """The files form trees: a page's parent is the page before it, and an entry's is its last page."""

    def __init__(self, path: Path, limit: int) -> None:
        self.path, self.limit = path / NAME, limit
        self._index, self._drafts = self.path / "index.sqlite", self.path / "drafts"
        self._wait = WRITER_WAIT

    def make(self) -> None:
        """Make the folder unless it is there, and see that only its owner can enter it."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        found = self.path.lstat()
        if stat.S_ISLNK(found.st_mode):  # the files that it leads to may be anyone's
            raise PermissionError(f"{self.path} is a link. Give the folder that it leads to as the path")
        if hasattr(os, "getuid") and found.st_uid != os.getuid():
            raise PermissionError(f"{self.path} belongs to another user")
        if stat.S_IMODE(found.st_mode) & 0o077:
            self.path.chmod(0o700)

    def nbytes(self) -> int:
        """Return a close bound on the bytes of its files, the index included."""
        if not self._index.exists():
            return 0
        with self._connected() as db:
            return self._total(db)

    def find(self, key: bytes, ids: bytes) -> Found:
        """Search the two sorted indices, in which a sequence's neighbours are those that share the most with it."""
        if not self._index.exists():
            return Found(b"", 0, 0)
        wanted, skipped = key + ids, len(key) // ID.itemsize
        with self._connected() as db:
            db.execute("BEGIN")
            rows = self._neighbours(db, wanted)
            # A neighbour may not go back far enough. One that does has a `start` that the prompt begins with.
            search, rest = "SELECT name, shortest, ids, start FROM entries WHERE start <= ? ORDER BY start DESC", wanted
            while (row := db.execute(f"{search} LIMIT 1", [rest]).fetchone()) and row[3].startswith(key):
                if rest.startswith(row[3]):
                    rows.append(row[:3])
                    break
                rest = rest[: min(common_length(row[3], rest) * ID.itemsize, len(rest) - 1)]
        found = [(own[len(key) :], least, common_length(own, wanted) - skipped) for _, least, own in rows]
        return Found.best(found)

    def count_held(self, names: Sequence[str]) -> int:
        """Count the first of an entry's pages that are there."""
        if not self._index.exists():
            return 0
        with self._connected() as db:
            return self._count_held(db, names)

    def name_of(self, key: bytes, ids: bytes) -> str | None:
        with self._connected() as db:
            row = db.execute("SELECT name FROM entries WHERE ids = ? ORDER BY shortest", [key + ids]).fetchone()
        return row and row[0]

    def file(self, name: str) -> Path:
        if not _FILE.fullmatch(own := f"{name}.kvfold.safetensors"):
            raise sqlite3.DatabaseError("the index names a file that kvfold did not write")
        return self.path / own

    def read_entry(self, name: str, key: bytes, ids: bytes) -> Entry:
        with files.reading(self.file(name)) as saved:
            entry = Entry.from_file(saved)
            if (entry.key, entry.ids) != (key, ids):
                raise CacheError("It is not the prefix that the index says.")
            return entry

    def read_page(self, name: str, page: memoryview) -> None:
        """Read a page into memory of its shape. safetensors would map the file, and hold the GIL to copy it."""
        flat = page.cast("B")
        with open(path := self.file(name), "rb", buffering=0) as file:
            # The file is the header's length in 8 bytes, the header, and the one tensor.
            start = file.read(HEADER_BYTES)
            end = 8 + int.from_bytes(start[:8], "little")
            first = start[end : end + len(flat)]
            flat[: len(first)] = first
            is_whole = len(first) + file.readinto(flat[len(first) :]) == len(flat)
        try:
            metadata = dict(json.loads(start[8:end])["__metadata__"])
        except (ValueError, LookupError, TypeError):
            metadata = {}
        stated = metadata.pop(header.CHECKSUM, None)
        is_whole &= stated == checksum.of_bytes(metadata, [["tokens", "uint8", page.shape]], [flat], threads=1)
        if not is_whole or header.decode(metadata) != {"page": name}:
            raise CacheError(f"{path} is damaged: its contents do not match its checksum.")

    def write(self, entry: Entry, pages: Mapping[str, Tensor]) -> None:
        """Add an entry, and drop the least recently used to make room. `pages` has those that were not there."""
        ids = entry.key + entry.ids
        with self._writing() as db:
            near = self._neighbours(db, ids)
            for name, shortest, own in near:
                if own.startswith(ids) and shortest <= entry.shortest:  # it can be cropped to this one
                    db.execute("UPDATE files SET used = ? WHERE name = ?", [time.time(), name])
                    return
            held, name = self._count_held(db, entry.pages), blocks.new_name()
            if not pages.keys() >= set(new := entry.pages[held:]):  # they were dropped while this waited
                return
            parents = [None, *entry.pages]
            rows = [(x, parents[i], pages[x].nbytes + HEADER_BYTES, None) for i, x in enumerate(new, held)]
            db.executemany("INSERT INTO files VALUES (?, ?, ?, ?)", [*rows, (name, parents[-1], file_bytes(entry), 0)])
            self._make_room(db, _index_bytes(entry))
            db.commit()  # with its time of use at 0, the next writer removes the entry if this one dies
            try:
                for page in new:
                    self._write_file(page, files.Saved({"page": page}, {"tokens": pages[page]}))
                self._write_file(name, entry.to_file())
            except Exception:
                self._remove(db, name)
                db.commit()
                raise
            start = ids[: len(entry.key) + entry.shortest * ID.itemsize] if entry.shortest else None
            db.execute("INSERT INTO entries VALUES (?, ?, ?, ?)", [name, entry.shortest, ids, start])
            db.execute("UPDATE files SET used = ? WHERE name = ?", [time.time(), name])
            db.commit()
            for other, shortest, own in near:
                is_covered = ids.startswith(own) and shortest >= entry.shortest
                if is_covered and db.execute("SELECT 1 FROM entries WHERE name = ?", [other]).fetchone():
                    self._remove(db, other)

    def touch(self, key: bytes, ids: bytes) -> None:
        """Note that an entry was used just now."""
        with self._writing() as db:
            update = "UPDATE files SET used = ? WHERE name IN (SELECT name FROM entries WHERE ids = ?)"
            db.execute(update, [time.time(), key + ids])

    def discard(self, name: str) -> None:
        """Remove a file that cannot be read, and every entry that needs it."""
        below = """
            WITH RECURSIVE below (name, used) AS (
                SELECT name, used FROM files WHERE name = ?
                UNION SELECT files.name, files.used FROM files JOIN below ON files.parent = below.name
            ) SELECT name FROM below WHERE used IS NOT NULL
        """
        with self._writing() as db:
            for (entry,) in db.execute(below, [name]).fetchall():
                self._remove(db, entry)

    def clear(self) -> None:
        """Delete the index, and every file that has a name as kvfold gives them."""
        with self._locked():
            self._delete_all()

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        """Open the index for one operation, so that threads, forks and a replaced index need no care."""
        with closing(sqlite3.connect(f"{self._index.as_uri()}?mode=rw", READER_WAIT, uri=True)) as db, db:
            db.execute("PRAGMA synchronous = OFF")
            db.execute("PRAGMA secure_delete = ON")  # the ids are the users' text
            yield db

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.make()
        # After one wait in vain there is none until the lock is free, or a stopped writer would hold up every write.
        wait, self._wait = self._wait, 0
        with FileLock(self.path / "lock", wait, mode=0o600):
            self._wait = WRITER_WAIT
            shutil.rmtree(self._drafts, ignore_errors=True)  # what a killed writer left
            self._drafts.mkdir(0o700)
            try:
                yield
            finally:
                shutil.rmtree(self._drafts, ignore_errors=True)

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._locked():
            if not self._index.exists():
                self._delete_all()  # nothing would ever find them
                with closing(sqlite3.connect(draft := self._drafts / self._index.name)) as db:
                    db.executescript(f"PRAGMA synchronous = OFF; PRAGMA auto_vacuum = FULL; {_SCHEMA}")
                draft.chmod(0o600)
                draft.replace(self._index)
            with self._connected() as db:
                for (name,) in db.execute("SELECT name FROM files WHERE used = 0").fetchall():
                    self._remove(db, name)
                yield db

    def _write_file(self, name: str, saved: files.Saved) -> None:
        metadata, tensors = files.encode(saved, threads=1)  # other threads are the model's, and none starts at exit
        save_file(tensors, draft := self._drafts / name, metadata)
        draft.chmod(0o600)
        draft.replace(self.file(name))

    def _delete_all(self) -> None:
        for path in (self._index, self._index.with_name(f"{self._index.name}-journal")):
            path.unlink(missing_ok=True)
        for name in filter(_FILE.fullmatch, os.listdir(self.path)):
            (self.path / name).unlink(missing_ok=True)

    def _make_room(self, db: sqlite3.Connection, reserved: int) -> None:
        oldest = "SELECT name FROM files WHERE used > 0 ORDER BY used LIMIT 1"
        excess = self._total(db) + reserved - self.limit
        while excess > 0 and (row := db.execute(oldest).fetchone()):
            before = self._index_size(db)
            excess -= self._remove(db, row[0]) + before - self._index_size(db)

    def _remove(self, db: sqlite3.Connection, name: str) -> int:
        """Delete an entry, and the pages that no other needs. Return the bytes of the files."""
        freed = 0
        db.execute("DELETE FROM entries WHERE name = ?", [name])
        while True:
            self.file(name).unlink(missing_ok=True)
            row = db.execute("SELECT parent, nbytes FROM files WHERE name = ?", [name]).fetchone()
            if row is None:
                raise sqlite3.DatabaseError("the index contradicts itself")
            db.execute("DELETE FROM files WHERE name = ?", [name])
            name, freed = row[0], freed + row[1]
            if name is None or db.execute("SELECT 1 FROM files WHERE parent = ?", [name]).fetchone():
                return freed

    def _total(self, db: sqlite3.Connection) -> int:
        return int(db.execute("SELECT total(nbytes) FROM files").fetchone()[0]) + self._index_size(db)

    def _index_size(self, db: sqlite3.Connection) -> int:
        names = ("page_count", "freelist_count", "page_size")
        count, free, size = (db.execute(f"PRAGMA {name}").fetchone()[0] for name in names)
        return int((count - free) * size)

    def _count_held(self, db: sqlite3.Connection, names: Sequence[str]) -> int:
        search = "SELECT count(*) FROM files WHERE name IN (SELECT value FROM json_each(?))"
        return int(db.execute(search, [json.dumps(names)]).fetchone()[0])

    def _neighbours(self, db: sqlite3.Connection, ids: bytes) -> list[tuple[str, int, bytes]]:
        """Return the name, `shortest`, and key and ids of the entries that sort just before and after these."""
        searches = ("ids <= ? ORDER BY ids DESC, shortest DESC", "ids > ? ORDER BY ids, shortest")
        rows = [db.execute(f"SELECT name, shortest, ids FROM entries WHERE {x} LIMIT 1", [ids]) for x in searches]
        return [row for cursor in rows for row in cursor]
