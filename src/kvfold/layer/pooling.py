"""What a paged layer asks of its pool. `pages` keeps the books."""

from collections import Counter
from collections.abc import Iterable

from torch import Tensor

from ..layouts import Paged, Pool
from ..ops.state import NO_LIMIT
from . import buffers
from .pages import Pages, Span
from .storage import Held, Storage


class Pooling(Storage):
    def _claim_pages(self, held: Held, tokens: int, added: list[int], is_step: bool) -> None:
        """After `require_pages`, which gives `added`."""
        assert self._pages is not None
        if spans := self._spans(self._pages, tokens, added, is_step):
            self._pages.claim(self._tensors["table"], held.spec, spans)
        self._pages.coming = added

    def _spans(self, pages: Pages, tokens: int, added: list[int], is_step: bool) -> dict[int, Span]:
        """The slots that a write changes, for each row that does not have them to itself yet."""
        schedule, spans = self._schedule, {}
        evicts = schedule is not None and (not is_step or schedule.is_due(tokens))
        budget = schedule.policy.budget if schedule is not None and evicts else NO_LIMIT
        # The write that fixes a row's frame packs its first keys again.
        open_up_to = self._stored_as.sinks + self._stored_as.recent if self._format._calibrated else -1
        for row, (length, limit, count) in enumerate(zip(pages.lengths, pages.limits, added, strict=True)):
            if length + count * (not is_step) > budget:
                spans[row] = 0, budget + count * is_step
            elif count and length + count > limit:
                spans[row] = limit or (0 if length <= open_up_to else length), length + count
        return spans

    def _pages_wanted(self, tokens: int, added: list[int], is_step: bool) -> int:
        assert isinstance(self._layout, Paged)
        pages = self._pages
        if pages is None or len(pages.rows) != len(added):
            pages = Pages.empty(self._layout.pool, len(added))
        spans = self._spans(pages, tokens, added, is_step)
        return pages.wanted(spans) if spans else 0

    def _settle_pages(self) -> None:
        if self._pages is not None:
            self._pages.settle(self._tensors["table"], self._recount())

    def _bind_pool(self, held: Held) -> None:
        """Give the layer empty rows in its pool."""
        assert isinstance(self._layout, Paged)
        pool = self._layout.pool
        everything = self._describe_tokens(held, 1, pool.pages * pool.page_size)
        description = {name: x for name, x in everything.items() if name in buffers.POOLED}
        pool._bind(self._page_kind(held), lambda: buffers.allocate(description, held.spec, held.device, None))
        self._pages = Pages.empty(pool, held.batch)

    def _copy_back(self, held: Held, tensors: dict[str, Tensor], slots: int) -> None:
        """The inverse of `_copied`, for the first `slots` slots. Their pages must be claimed."""
        assert self._pages is not None
        self._pages.scatter(tensors, held.spec, slots)
        own = {name: x for name, x in self._tensors.items() if name != "table"}
        sources = buffers.first_slots(tensors, held.spec, slots)
        for name, x in buffers.first_slots(own, held.spec, slots).items():
            x.copy_(sources[name])


def require_pages(
    layers: Iterable[Pooling], batch: int, tokens: int, counts: Tensor | None = None, is_step: bool | None = None
) -> list[int]:
    """Refuse a write that the layers' pools cannot take from all of them. Returns each row's tokens, or a bound."""
    paged = [(layer, layer.layout.pool) for layer in layers if isinstance(layer.layout, Paged)]
    if not paged:
        return []

    def wanted(added: list[int]) -> Counter[Pool]:
        pages: Counter[Pool] = Counter()
        for layer, pool in paged:
            pages[pool] += layer._pages_wanted(tokens, added, layer._is_step(tokens) if is_step is None else is_step)
        return pages

    # A decode step does not wait to learn which rows are padding, unless it would otherwise be refused.
    added = [tokens] * batch if counts is None or (tokens == 1 and not counts.is_cpu) else counts.int().tolist()
    if any(pages > pool.free for pool, pages in wanted(added).items()):
        for layer, _ in paged:
            layer._settle_pages()
        added = added if counts is None else counts.int().tolist()
        for pool, pages in wanted(added).items():
            pool._require(pages)
    return added
