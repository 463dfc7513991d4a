"""The layout whose rows take their slots, a page at a time, from a shared pool."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from torch import Tensor

from ..errors import CacheError, require_int
from .layout import Geometry, Layout

PAGE_SIZES = (16, 32, 64, 128, 256, 512, 1024)


class Pool:
    """`pages` pages, each for `page_size` tokens of one row of one layer.

    The first write allocates all of them, and fixes their format, heads, dtype and device.
    """

    def __init__(self, pages: int, page_size: int = 64) -> None:
        require_int("pages", pages, 1)
        if not isinstance(page_size, int) or page_size not in PAGE_SIZES:
            raise CacheError(f"page_size must be a power of two from 16 to 1024, not {page_size!r}.")
        if pages * page_size >= 2**31:
            raise CacheError(f"A pool has fewer than 2**31 slots, not {pages} pages of {page_size}.")
        self._page_size = page_size
        self._users = [0] * pages
        self._free = list(reversed(range(pages)))
        self._kind: str | None = None
        self._tensors: dict[str, Tensor] = {}

    @property
    def pages(self) -> int:
        return len(self._users)

    @property
    def page_size(self) -> int:
        return self._page_size

    @property
    def free(self) -> int:
        """Pages that no row holds."""
        return len(self._free)

    @property
    def nbytes(self) -> int:
        """The memory of all pages, free or not."""
        return sum(x.nbytes for x in self._tensors.values())

    def __repr__(self) -> str:
        return f"Pool({self.pages}, page_size={self.page_size})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A fork stays in the same pool."""
        return self

    def _require_kind(self, kind: str) -> None:
        if self._kind not in (None, kind):
            raise CacheError(f"The pool's pages hold {self._kind}, not {kind}. Use another Pool.")

    def _bind(self, kind: str, allocate: Callable[[], dict[str, Tensor]]) -> None:
        self._require_kind(kind)
        if self._kind is None:
            self._tensors, self._kind = allocate(), kind

    def _require(self, pages: int) -> None:
        if pages > self.free:
            raise CacheError(
                f"The pool is exhausted: this needs {pages} more pages, and {self.free} of {self.pages} are free. "
                "Drop rows with reorder(), reset() a cache, or use a larger Pool."
            )

    def _take(self) -> int:
        page = self._free.pop()
        self._users[page] = 1
        return page

    def _share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] += 1

    def _release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)


@dataclass(frozen=True)
class Paged(Layout):
    """Rows take pages from `pool` as they grow. Forks and beams share them, and copy one only to write to it."""

    pool: Pool

    def __post_init__(self) -> None:
        if not isinstance(self.pool, Pool):
            raise CacheError(f"Paged takes a kvfold.Pool(pages), not {self.pool!r}.")

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry(None, grows=True, page=self.pool.page_size)

    def _slots_for(self, tokens: int) -> int:
        """Only the block table grows, so it may as well double."""
        return 1 << max(tokens - 1, PAGE_SIZES[-1] - 1).bit_length()
