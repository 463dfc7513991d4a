"""Write tokens to slots in place, dropping some, without reading anything on the host."""

import torch
from torch import Tensor


def scatter(targets: list[Tensor], sources: list[Tensor], slots: Tensor) -> None:
    """target[b, :, slots[b, i]] = source[b, :, i] for each pair, wherever the slot is not negative."""
    rows = torch.arange(slots.shape[0], device=slots.device)[:, None]
    tokens = torch.arange(slots.shape[1], device=slots.device)
    # A dropped token repeats the row's last kept write. With none, it writes slot 0 back as it is.
    last = torch.where(slots >= 0, tokens, 0).amax(1, keepdim=True)
    picks = torch.where(slots >= 0, tokens, last)
    slots = slots.gather(1, picks)
    writes, slots = (slots >= 0)[:, :, None, None], slots.clamp(min=0)
    for target, source in zip(targets, sources, strict=True):
        target, source = target.transpose(1, 2), source.transpose(1, 2)
        target.index_put_((rows, slots), torch.where(writes, source[rows, picks], target[:, :1]))
