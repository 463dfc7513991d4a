"""Write tokens to slots in place, dropping some, without reading anything on the host."""

import torch
from torch import Tensor

from ..addresses import take
from ..update_cache import update_cache


def scatter(targets: list[Tensor], sources: list[Tensor], slots: Tensor, token_major: bool) -> None:
    """target[b, :, slots[b, i]] = source[b, :, i] for each pair, wherever the slot is not negative."""
    rows = torch.arange(slots.shape[0], device=slots.device)[:, None]
    tokens = torch.arange(slots.shape[1], device=slots.device)
    # A dropped token repeats the row's last kept write. With none, it writes slot 0 back as it is.
    last = torch.where(slots >= 0, tokens, 0).amax(1, keepdim=True)
    picks = torch.where(slots >= 0, tokens, last)
    slots = slots.gather(1, picks)
    writes, slots = (slots >= 0)[:, :, None, None], slots.clamp(min=0)
    for target, source in zip(targets, sources, strict=True):
        values = torch.where(writes, take(source, picks).transpose(1, 2), target[:, :, :1].transpose(1, 2))
        if token_major:
            update_cache(target.transpose(1, 2), values, slots)
        else:
            heads = torch.arange(target.shape[1], device=slots.device)
            target.index_put_((rows[:, :, None], heads, slots[:, :, None]), values)
