"""Move keys or queries to other positions."""

from torch import Tensor


def apply_rope(x: Tensor, shifts: Tensor, frequencies: Tensor, interleaved: bool) -> Tensor:
    pairs = len(frequencies)
    first, second = slice(pairs), slice(pairs, 2 * pairs)
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    angles = shifts[..., None] * frequencies
    cos, sin, moved = angles.cos(), angles.sin(), x.clone()
    moved[..., first] = x[..., first] * cos - x[..., second] * sin
    moved[..., second] = x[..., second] * cos + x[..., first] * sin
    return moved
