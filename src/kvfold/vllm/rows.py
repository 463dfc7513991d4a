"""Describe some of a step's requests to the operations. Decode steps and prefills both do it this way."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from ..ops.state import Bounds, Ragged, Sequences


class Part(NamedTuple):
    """The requests of a batch that one call serves."""

    tokens: slice | Tensor
    ragged: Ragged
    written: Sequences  # for the store
    read: Sequences  # for the attention that follows it
    bounds: Bounds


class Rows(NamedTuple):
    """On the host, with an entry for each request."""

    counts: np.ndarray
    lengths: np.ndarray  # before this step; they may still count drafts that the device has rejected
    slots: np.ndarray
    quantized_end: np.ndarray

    def pick(self, which: slice | np.ndarray) -> "Rows":
        return Rows._make(x[which] for x in self)


def describe(
    rows: Rows, table: Tensor, heads: int, columns: Tensor, is_real: bool, true_ends: Tensor | None
) -> tuple[Sequences, Ragged, Tensor, Tensor]:
    """Fill `columns`. Returns the rows before the step, their tokens, their lengths after it, and their numbers.

    With drafts, `true_ends` has the device's lengths after the step, which count none that it has rejected.
    """
    count = len(table)
    on_host = np.zeros(columns.shape, np.int32)  # the last line stays zero, since all share the statistics
    if is_real:  # a dummy's rows stay empty, so that they write nothing
        starts = rows.counts.cumsum() - rows.counts
        on_host[:-1, :count] = (*rows, rows.lengths + rows.counts, starts, np.arange(count))
    async_tensor_h2d(on_host, out=columns)
    counts, lengths, slots, _, ends, starts, numbers, stats_index = columns[:, :count]
    if is_real and true_ends is not None:
        torch.sub(ends.copy_(true_ends), counts, out=lengths)
    _, lengths, _, quantized_end, ends, *_ = columns[:, :count, None].expand(-1, -1, heads)
    written = Sequences(
        lengths, table[:, None].expand(-1, heads, -1), quantized_end, slots, stats_index, even_heads=True
    )
    return written, Ragged(starts, counts, int(rows.counts.max())), ends, numbers


def columns_shape(rows: int) -> tuple[int, int]:
    """Each line starts on 16 bytes, or Triton would compile again for each alignment."""
    return len(Rows._fields) + 4, -(-rows // 4) * 4


def on_device(index: np.ndarray, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    return async_tensor_h2d(index, device=device, dtype=dtype)
