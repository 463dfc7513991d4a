"""A flat batch as a rectangle, and back. The kernels read it in place."""

import torch
from torch import Tensor

from ..addresses import run_of
from ..state import Chunk, Ragged


def rectangular(chunk: Chunk) -> Chunk:
    if chunk.ragged is None:
        return chunk
    q, k, v = (None if x is None else to_rows(x, chunk.ragged) for x in chunk[:3])
    return Chunk(q, k, v, chunk.counts)


def to_rows(x: Tensor, ragged: Ragged | None) -> Tensor:
    """[1, heads, all tokens, ...] as [sequences, heads, most tokens, ...], with zeros for padding."""
    if ragged is None:
        return x
    index = _index(ragged)
    rows = x[0].transpose(0, 1)[index]
    return rows.masked_fill((index < 0).view(*index.shape, *[1] * (x.ndim - 2)), 0).transpose(1, 2)


def to_flat(x: Tensor, ragged: Ragged | None, tokens: int) -> Tensor:
    if ragged is None:
        return x
    flat = x.new_zeros(tokens + 1, x.shape[1], *x.shape[3:])  # padding lands in the last
    return flat.index_put((_index(ragged),), x.transpose(1, 2))[:tokens].transpose(0, 1)[None]


def _index(ragged: Ragged) -> Tensor:
    return run_of(ragged.starts[:, None], ragged.most, ragged.counts[:, None]).to(torch.int64)
