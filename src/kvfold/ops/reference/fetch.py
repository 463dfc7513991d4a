"""Bring the drawn records of an offloaded layer into its buffer."""

import torch

from ..addresses import take
from ..sketch import WAYS, Buffer, Draw, Fetched
from .draw import slots_of
from .scatter import scatter


def fetch(buffer: Buffer, drawn: Draw) -> Fetched:
    slots, sets = slots_of(drawn).flatten(2).long(), buffer.tags.shape[2]
    tags, stamps, now = buffer.tags.flatten(2), buffer.stamps.flatten(2), buffer.clock.add_(1)[:, None, None]
    first = slots % sets * WAYS

    def use(lines: torch.Tensor) -> None:
        scatter([stamps[..., None]], [now.expand_as(lines)[..., None]], None, lines)

    is_hit, ways = (take(buffer.tags, None, slots % sets) == slots[..., None] + 1).max(3)
    lines = torch.where(is_hit & (slots >= 0), first + ways, -1)
    use(lines)
    buffer.tally.add_(torch.stack([slots >= 0, (slots >= 0) & (lines < 0)], 2).sum(3))
    for _ in range(WAYS):  # each time, one of the slots that want a set takes its oldest line
        ages, ways = (now[..., None] - take(buffer.stamps, None, slots % sets)).max(3)
        wants = torch.where((slots >= 0) & (lines < 0) & (ages > 0), slots, -1)
        winners = torch.full_like(tags, -1, dtype=torch.int64).scatter_reduce_(2, first, wants, "amax")
        taken = torch.where((wants >= 0) & (winners.gather(2, first) == wants), first + ways, -1)
        records = take(buffer.source, None, slots.clamp(min=0))
        scatter([buffer.records, tags[..., None]], [records, slots.int()[..., None] + 1], None, taken)
        use(taken)
        lines = lines.maximum(taken)
    return Fetched(buffer, lines.int().view_as(drawn.picks))
