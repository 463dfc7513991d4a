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


def scatter(layers: Sequence[KVLayer], pages: Sequence[Tensor | transfer.Reader], length: int, stop: int) -> bool:
    """Fill the first `stop` slots of contiguous layers that have one sequence, from the pages of `length` tokens.

    Return False if a page is missing.
    """
    chunks = range(0, stop if layers else 0, TOKENS_PER_COPY)
    return all(_scatter_chunk(layers, pages, length, first, min(TOKENS_PER_COPY, stop - first)) for first in chunks)


def _scatter_chunk(
    layers: Sequence[KVLayer], pages: Sequence[Tensor | transfer.Reader], length: int, first: int, count: int
) -> bool:
    device, tokens = layers[0].store.require_spec("This").device, min(-(-count // PAGE) * PAGE, length - first)
    block = torch.empty(tokens, token_bytes(layers), dtype=torch.uint8, device=device)
    if not _join(pages[first // PAGE : -(-(first + count) // PAGE)], block):
        return False
    start = 0
    for group in _groups(layers, 0, first, first + count):
        (heads, _, width), dtype = group[0].shape, group[0].dtype
        part = block[:count, start : start + len(group) * heads * width * dtype.itemsize]
        if (start | block.shape[1]) % dtype.itemsize:  # a view needs its elements aligned
            part = part.clone(memory_format=torch.contiguous_format)
        for slots, x in zip(group, part.view(dtype).unflatten(1, (-1, heads, width)).movedim(0, 2), strict=True):
            slots.copy_(x)
        start += part.shape[1]
    return True


def _join(pages: Sequence[Tensor | transfer.Reader], block: Tensor) -> bool:
    """Copy pages into a block, one after another. Return False if one is missing."""
    if len(pages) * PAGE < len(block):
        return False
    local = [x for x in pages if isinstance(x, Tensor) and x.device == block.device]
    if len(local) < len(pages):
        return transfer.upload(pages, block.split(PAGE))
    torch.cat(local, out=block)
    return True


def _groups(layers: Sequence[KVLayer], row: int, start: int, stop: int) -> list[list[Tensor]]:
    """Return the layers' [heads, tokens, width] slots, with those of one field, shape and dtype together."""
    groups = defaultdict(list)
    for layer in layers:
        for name, x in sorted(layer.store.span(row, start, stop).items()):
            if x.numel():
                groups[name, x.shape, x.dtype].append(x)
    return list(groups.values())
