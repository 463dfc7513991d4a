"""Where a token's bytes lie. The back ends see only `Fields`, so one kernel serves every layout.

a record        | codes | fp32 scales | bf16 rope |
a planar page   | codes | rope | codes | rope | ... | exponents | exponents | ... |
an exact token  | latent | rope |
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import CacheError

# The least plain scale, and the least number that is rounded up to a power-of-two scale.
LEAST_SCALE, LEAST_POWER = 2.0**-126, 1e-4


class Record(NamedTuple):
    """A token's shape. A cache of uint8 holds it packed, and one of a float dtype holds it as it is."""

    latent: int
    rope: int
    tile: int = 128  # channels that share a scale; the last tile may be short
    planar: bool = False  # DeepSeek-V4: scales are exponent bytes at the end of the page, and the value includes rope

    @property
    def width(self) -> int:
        return self.latent + self.rope

    @property
    def value_width(self) -> int:
        return self.width if self.planar else self.latent

    @property
    def tiles(self) -> int:
        return -(-self.latent // self.tile)

    @property
    def nbytes(self) -> int:
        if self.planar:
            return self.latent + 2 * self.rope + _round_up(self.tiles, 8)
        return _round_up(self.latent, 4) + 4 * self.tiles + _round_up(2 * self.rope, 4)


V3 = Record(512, 64)
V4 = Record(448, 64, 64, planar=True)


class Fields(NamedTuple):
    """[pages, page_size, ...] views of a cache. An exact one has its latents as `codes`, and no scales."""

    codes: Tensor
    scales: Tensor | None
    rope: Tensor

    @property
    def slots(self) -> int:
        return self.codes.shape[0] * self.codes.shape[1]


class Selection(NamedTuple):
    """The keys that queries see in one cache: their row's, or with `is_sparse` a list for each query."""

    pool: Fields
    table: Tensor | None  # [batch, tokens, topk] slots; a [batch, pages] block table; or None: row b is page b
    lengths: Tensor | None
    is_sparse: bool = False
    is_causal: bool = False
    counts: Tensor | None = None  # the real queries of each row; the rest are padding

    @property
    def capacity(self) -> int:
        """The most keys that a query can see."""
        page_size = self.pool.codes.shape[1]
        if self.table is None:
            return page_size
        return self.table.shape[-1] * (1 if self.is_sparse else page_size)


def fields(cache: Tensor, record: Record) -> Fields:
    """Cut up a cache of [pages, page_size, bytes or channels]."""
    if cache.stride(2) != 1:
        raise CacheError(f"The cache's last axis has stride {cache.stride(2)}, not 1. Make it contiguous.")
    if cache.element_size() > 1:
        return Fields(cache[..., : record.latent], None, cache[..., record.latent :])
    cache = cache.view(torch.uint8)  # only here: a compiler would copy a cache that is written through this view
    if any(n % 4 for n in (cache.storage_offset(), *cache.stride()[:2])):
        raise CacheError(
            f"Records must be aligned to 4 bytes, but these have offset {cache.storage_offset()} and strides "
            f"{list(cache.stride())}. Make a contiguous copy."
        )
    if record.planar:
        return _planar_fields(cache, record)
    rope = _round_up(record.latent, 4) + 4 * record.tiles
    return separate_fields(cache[..., :rope], cache[..., rope : rope + 2 * record.rope], record)


def separate_fields(packed: Tensor, rope: Tensor, record: Record) -> Fields:
    scales = packed[..., -4 * record.tiles :].view(torch.float32)
    return Fields(packed[..., : record.latent], scales, rope.view(torch.bfloat16))


def _planar_fields(cache: Tensor, record: Record) -> Fields:
    pages, page_size, nbytes = cache.shape
    body = record.latent + 2 * record.rope
    if page_size > 1 and cache.stride(1) != nbytes:
        raise CacheError(
            f"A page of {nbytes}-byte records must be whole, but its tokens have stride {cache.stride(1)}."
        )
    page = cache.view(pages, page_size * nbytes)
    tokens = page[:, : page_size * body].view(pages, page_size, body)
    exponents = page[:, page_size * body :].view(pages, page_size, nbytes - body)
    return Fields(tokens[..., : record.latent], exponents, tokens[..., record.latent :].view(torch.bfloat16))


def empty_pages(pages: int, page_size: int, record: Record, device: torch.device) -> Tensor:
    """Room for packed tokens. A planar page starts at a multiple of a token's codes and rope, as FlashMLA needs."""
    size = page_size * record.nbytes
    stride = _round_up(size, record.latent + 2 * record.rope) if record.planar else size
    room = torch.empty(pages, stride, dtype=torch.uint8, device=device)
    return room[:, :size].view(pages, page_size, record.nbytes)


def _round_up(n: int, unit: int) -> int:
    return (n + unit - 1) // unit * unit
