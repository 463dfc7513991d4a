"""A paged layer's rows, on the host: which pages they hold, and which they may write to."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ..layouts import Pool
from ..ops.state import Spec

# The slots that a row is about to write: the first, and past the last.
Span = tuple[int, int]


class Pages:
    """Column 0 of the device's table is the row's limit: no page from its length up to there is shared.

    Sharing sets it to 0, so that a replay without `prepare` writes nothing.
    """

    def __init__(self, pool: Pool, rows: Iterable[Sequence[int]], lengths: Iterable[int]) -> None:
        self.pool, self.rows = pool, [list(row) for row in rows]
        self.lengths = list(lengths)  # upper bounds, and exact while a row's limit is 0
        self.limits = [0] * len(self.rows)
        self.coming = [0] * len(self.rows)  # the tokens that the last claim was for
        for row in self.rows:
            pool._share(row)

    @classmethod
    def empty(cls, pool: Pool, batch: int) -> Self:
        return cls(pool, [[]] * batch, [0] * batch)

    def __del__(self) -> None:
        for row in self.rows:
            self.pool._release(row)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(self.pool, self.rows, self.lengths)

    @property
    def nbytes(self) -> int:
        return len(set().union(*self.rows)) * self.pool.nbytes // self.pool.pages

    def advance(self) -> None:
        self.lengths = [length + added for length, added in zip(self.lengths, self.coming, strict=True)]

    def settle(self, table: Tensor, lengths: Sequence[int]) -> None:
        """Give back the pages past these exact lengths, and write to none until it is claimed again."""
        self.lengths, self.limits = list(lengths), [0] * len(lengths)
        for row, length in zip(self.rows, lengths, strict=True):
            self.pool._release(row[self._count(length) :])
            del row[self._count(length) :]
        table[:, 0] = 0

    def wanted(self, spans: Mapping[int, Span]) -> int:
        """The free pages that `claim` would take. The last user of a shared page keeps it."""
        added, writers = 0, Counter[int]()
        for row, (start, end) in spans.items():
            added += max(self._count(end) - len(self.rows[row]), 0)
            writers.update(self.rows[row][start // self.pool.page_size : self._count(end)])
        return added + sum(min(count, self.pool._users[page] - 1) for page, count in writers.items())

    def claim(self, table: Tensor, spec: Spec, spans: Mapping[int, Span]) -> None:
        """Give each row pages of its own for its span."""
        pool, entries, copies = self.pool, [], []
        for row, (start, end) in spans.items():
            pages = self.rows[row]
            for index in range(min(start // pool.page_size, len(pages)), self._count(end)):
                if index == len(pages):
                    pages.append(pool._take())
                elif pool._users[old := pages[index]] > 1:
                    pages[index] = pool._take()
                    pool._release([old])
                    copies.append((old, pages[index]))
                entries.append((row, 1 + index, pages[index]))
            self.limits[row] = self._count(end) * pool.page_size
            entries.append((row, 0, self.limits[row]))
        if copies:
            sources, targets = _upload(copies, table.device)
            for x in self._by_page(spec).values():
                x[targets] = x[sources]
        if entries:
            rows, columns, values = _upload(entries, table.device)
            table[rows, columns] = values.int()

    def gather(self, table: Tensor, spec: Spec, slots: int) -> dict[str, Tensor]:
        """Each row's first `slots` slots, as a contiguous layout has them."""
        pages = torch.nn.functional.pad(table[:, 1:], (0, self._count(slots) + 1 - table.shape[1]))
        rows = {name: x[pages].flatten(1, 2)[:, :slots] for name, x in self._by_page(spec).items()}
        return {name: (x if spec.token_major else x.transpose(1, 2)).contiguous() for name, x in rows.items()}

    def scatter(self, tensors: Mapping[str, Tensor], spec: Spec, slots: int) -> None:
        """The way back, for the pages that the rows have to themselves. Any that changed was claimed."""
        count, size = self._count(slots), self.pool.page_size
        held = [(i, *entry) for i, row in enumerate(self.rows) for entry in enumerate(row[:count])]
        if not (places := [place for place in held if self.pool._users[place[2]] == 1]):
            return
        rows, indices, pages = _upload(places, tensors["counters"].device)
        for name, target in self._by_page(spec).items():
            x = (tensors[name] if spec.token_major else tensors[name].transpose(1, 2))[:, : count * size]
            x = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, count * size - x.shape[1]))
            target[pages] = x.unflatten(1, (count, size))[rows, indices]

    def _by_page(self, spec: Spec) -> dict[str, Tensor]:
        """[pages, page_size, heads, width] views of the pool."""
        return {
            name: (x[0] if spec.token_major else x[0].transpose(0, 1)).unflatten(0, (self.pool.pages, spec.page))
            for name, x in self.pool._tensors.items()
        }

    def _count(self, slots: int) -> int:
        return -(-slots // self.pool.page_size)


def _upload(entries: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Columns of numbers. From pinned memory, the copy does not wait for the device."""
    return torch.tensor(entries, device="cpu", pin_memory=device.type == "cuda").to(device, non_blocking=True).T
