"""The constants among the quantization statistics: fixed random signs, and what RoPE does to each channel."""

import hashlib
from functools import lru_cache

import torch
from torch import Tensor

from ..errors import CacheError
from ..ops.state import GAIN, KEEPS_MEAN, PARTNER, SIGN
from .rotary import Rotary

# Radians a token. A faster channel turns away from the mean measured on a prompt, so it keeps only a share.
SLOW = 1 / 4000
_SIGN_BITS = int.from_bytes(b"".join(hashlib.sha256(seed).digest() for seed in (b"kvfold", b"wider")), "little")


@lru_cache(maxsize=64)
def neutral_stats(key_dim: int, value_dim: int, rotary: Rotary | None, device: torch.device) -> Tensor:
    """[6, widest dim]: a head's statistics before anything is measured. Callers copy it."""
    width = max(key_dim, value_dim)
    stats = torch.zeros(6, width, dtype=torch.float32, device="cpu")
    stats[SIGN] = stats[GAIN] = stats.new_tensor([1 - 2 * (_SIGN_BITS >> i & 1) for i in range(width)])
    stats[PARTNER], stats[KEEPS_MEAN] = stats.new_tensor(range(width)), 1
    if rotary is not None:
        pairs = len(rotary.frequencies)
        if 2 * pairs > key_dim:
            raise CacheError(f"rotary has {pairs} frequencies, but keys of size {key_dim} have {key_dim // 2} pairs.")
        for i, frequency in enumerate(rotary.frequencies):
            a, b = (2 * i, 2 * i + 1) if rotary.interleaved else (i, i + pairs)
            stats[PARTNER, a], stats[PARTNER, b] = b, a
            stats[KEEPS_MEAN, a] = stats[KEEPS_MEAN, b] = abs(frequency) < SLOW
    return stats.to(device)
