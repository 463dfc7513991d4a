"""Write tokens to slots in place, dropping some, without reading anything on the host.

A dropped token repeats the last kept write. With none, it writes its slot back as it is.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..addresses import take
from ..update_cache import update_cache


def scatter(
    targets: Sequence[Tensor | None], sources: Sequence[Tensor | None], pages: Tensor | None, slots: Tensor,
    token_major: bool = False,
) -> None:  # fmt: skip
    """The inverse of `take` for each pair that exists, wherever the slot is not negative."""
    pairs = [(x, y) for x, y in zip(targets, sources, strict=True) if x is not None and y is not None]
    if pages is not None:
        _to_pages(pairs, pages, slots)
        return
    rows = torch.arange(slots.shape[0], device=slots.device)[:, None, None]
    tokens = torch.arange(slots.shape[2], device=slots.device)
    picks = torch.where(slots >= 0, tokens, torch.where(slots >= 0, tokens, 0).amax(2, keepdim=True))
    slots = slots.gather(2, picks)
    writes, slots = (slots >= 0)[..., None], slots.clamp(min=0)
    for target, source in pairs:
        values = torch.where(writes, take(source, None, picks), target[:, :, :1])
        if token_major and slots.shape[1] == 1:
            update_cache(target.transpose(1, 2), values.transpose(1, 2), slots[:, 0].long())
        else:
            target.index_put_((rows, torch.arange(target.shape[1], device=slots.device)[:, None], slots), values)


def _to_pages(pairs: list[tuple[Tensor, Tensor]], pages: Tensor, slots: Tensor) -> None:
    """Any two sequences may name the same page, so the last kept write is the whole batch's."""
    heads = torch.arange(pairs[0][0].shape[1], device=slots.device)[:, None]
    pages, heads, slots = (x.expand(pairs[0][1].shape[:3]).flatten() for x in (pages, heads, slots))
    order = torch.arange(len(slots), device=slots.device)
    picks = torch.where(slots >= 0, order, torch.where(slots >= 0, order, 0).amax())
    places, writes = (pages[picks], heads[picks], slots[picks].clamp(min=0)), (slots[picks] >= 0)[:, None]
    for target, source in pairs:
        target.index_put_(places, torch.where(writes, source.flatten(0, 2)[picks], target[places]))
