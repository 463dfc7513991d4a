"""A model's rotary position embedding."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor


@dataclass(frozen=True, init=False)
class Rotary:
    """A model's RoPE. With it, statistics from a short prompt stay good for a long answer.

    `frequencies` is in radians a token, one for each pair of the leading channels (`inv_freq` in
    transformers). Channel i pairs with i + len(frequencies), or with its neighbour if `interleaved`.
    """

    frequencies: tuple[float, ...]
    interleaved: bool

    def __init__(self, frequencies: Iterable[float] | Tensor, interleaved: bool = False) -> None:
        values = frequencies.tolist() if isinstance(frequencies, Tensor) else frequencies
        object.__setattr__(self, "frequencies", tuple(map(float, values)))
        object.__setattr__(self, "interleaved", interleaved)

    def apply(self, x: Tensor, shifts: Tensor) -> Tensor:
        """Keys or queries [..., dim] as they would be `shifts` [...] positions later."""
        pairs = len(self.frequencies)
        first, second = slice(pairs), slice(pairs, 2 * pairs)
        if self.interleaved:
            first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        angles = shifts[..., None] * _frequencies(self, x.device)
        cos, sin, moved = angles.cos(), angles.sin(), x.clone()
        moved[..., first] = x[..., first] * cos - x[..., second] * sin
        moved[..., second] = x[..., second] * cos + x[..., first] * sin
        return moved


@lru_cache(maxsize=64)
def _frequencies(rotary: Rotary, device: torch.device) -> Tensor:
    """Kept on the device, because a copy from the host would wait for it."""
    return torch.tensor(rotary.frequencies, dtype=torch.float32, device=device)
