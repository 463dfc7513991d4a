"""Copy the packed tokens of all append-only layers to and from pages, which never change, and which entries share.

A page is uint8 [tokens, bytes of a token], so that one copy moves it between tiers. See `docs/file-format.md`.
"""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...layer import KVLayer
from ...ops import pages
from . import transfer

PAGE = 128
# Pages are copied so many at a time, which bounds the scratch and keeps the launches few.
TOKENS_PER_COPY = 128 * PAGE


def new_name() -> str:
    """Return a name that stands for one page's bytes, in every tier and process."""
    return secrets.token_hex(16)


def token_bytes(layers: Sequence[KVLayer]) -> int:
    specs = [(layer.kind, layer.store.require_spec("This")) for layer in layers]
    return sum(spec.kv.heads * pages.token_bytes(kind.fields(spec)) for kind, spec in specs)


def gather(layers: Sequence[KVLayer], row: int, start: int, stop: int) -> Iterator[Tensor]:
    """Yield pages with copies of one sequence's slots, on the first layer's device."""
    size = max(TOKENS_PER_COPY // 4, PAGE)  # this way needs more scratch
    for first in range(start, stop if layers else 0, size):
        last, device = min(first + size, stop), layers[0].store.require_spec("This").device
        fields = [
            torch.stack([x.to(device) for x in group]).permute(2, 0, 1, 3).reshape(-1).view(torch.uint8)
            for group in _groups(layers, row, first, last)
        ]
        yield from torch.ops.aten.split_copy(torch.cat([x.view(last - first, -1) for x in fields], 1), PAGE)


class Scatter:
    """Copies the first `stop` tokens of some pages, which have `shape` together, into layers.

    The first pages begin to go to the `device` at once, so the caller can make room in the layers meanwhile.
    """

    def __init__(
        self, pages: Sequence[Tensor | transfer.Reader], shape: tuple[int, int], stop: int, device: torch.device
    ) -> None:
        self._pages, self._shape, self._stop, self._device = pages, shape, stop, device
        self._first: transfer.Upload | None = self._upload(0)

    def fill(self, layers: Sequence[KVLayer]) -> bool:
        """Fill the slots of contiguous layers that have one sequence. Return False if a page cannot be read."""
        for first in range(0, self._stop, TOKENS_PER_COPY):
            upload, self._first = self._first or self._upload(first), None
            groups = _groups(layers, 0, first, min(first + TOKENS_PER_COPY, self._stop))
            if not upload.wait():
                return False
            _scatter(upload.block, groups)
            del upload  # so that the next block takes its memory
        return True

    def _upload(self, first: int) -> transfer.Upload:
        pages = self._pages[first // PAGE : -(-min(first + TOKENS_PER_COPY, self._stop) // PAGE)]
        shape = min(len(pages) * PAGE, self._shape[0] - first), self._shape[1]
        return transfer.Upload(pages, torch.empty(shape, dtype=torch.uint8, device=self._device), PAGE)


def _scatter(block: Tensor, groups: list[list[Tensor]]) -> None:
    start = 0
    for group in groups:
        (heads, count, width), dtype = group[0].shape, group[0].dtype
        part = block[:count, start : start + len(group) * heads * width * dtype.itemsize]
        if (start | block.shape[1]) % dtype.itemsize:  # a view needs its elements aligned
            part = part.clone(memory_format=torch.contiguous_format)
        for slots, x in zip(group, part.view(dtype).unflatten(1, (-1, heads, width)).movedim(0, 2), strict=True):
            slots.copy_(x)
        start += part.shape[1]


def _groups(layers: Sequence[KVLayer], row: int, start: int, stop: int) -> list[list[Tensor]]:
    """Return the layers' [heads, tokens, width] slots, with those of one field, shape and dtype together."""
    groups = defaultdict(list)
    for layer in layers:
        for name, x in sorted(layer.store.span(row, start, stop).items()):
            if x.numel():
                groups[name, x.shape, x.dtype].append(x)
    return list(groups.values())
