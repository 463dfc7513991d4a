"""Move packed tokens to the front of their rows."""

from torch import Tensor

from ..state import Spec, State


def compact(target: State, source: State, spec: Spec, picks: Tensor) -> None:
    """Slot i of each head takes the bytes of slot `picks[row, head, i]`. Picks rise; the states may be the same."""
    index = picks.long()[..., None]
    for new, old in zip((*target.k[:3], *target.v[:3]), (*source.k[:3], *source.v[:3]), strict=True):
        if new is not None and old is not None:
            new[:, :, : picks.shape[2]] = old.take_along_dim(index, 2)
