"""Sort a step's prefills into groups that one call attends, and describe each."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from ..ops import sparse_prefill
from ..ops.blocks import Prefill
from ..ops.flash import FLASH_BYTES
from ..ops.segments import SEGMENT_BYTES
from ..ops.state import MAX_DECODE_TOKENS, Bounds, FlatKeys, Ragged, Sequences
from .flash import Varlen
from .rows import Rows, columns_shape, describe, on_device
from .settings import read_settings
from .slots import Slots

# A group is as slow as if each row had its longest history. That is at most this multiple of what it has, unless one
# segment would hold it all.
MOST_PADDING = 1.25


class Group(NamedTuple):
    tokens: slice | Tensor
    ragged: Ragged
    written: Sequences  # for the store
    read: Sequences  # for the attention that follows it, from a copy of the slots
    bounds: Bounds
    varlen: Varlen
    sparse: Prefill | None  # for a lone request, with no layer's seed or depth yet


class PrefillBuilder:
    def __init__(self, spec: AttentionSpec, config: VllmConfig, slots: Slots, window: int | None) -> None:
        self.heads, self.slots, self.window = spec.num_kv_heads, slots, window
        self.token_bytes = 2 * self.heads * spec.head_size * config.model_config.dtype.itemsize  # decoded
        self.setting = None if window else read_settings(config.additional_config).prefill

    def build(self, rows: Rows, first: int, common: CommonAttentionMetadata) -> list[Group]:
        """Describe the rows from `first` on. They have no drafts, so the host's lengths are the device's."""
        if first == len(rows.counts):
            return []
        if not (is_real := self.slots.step is not None):
            rows = rows._replace(lengths=np.zeros_like(rows.lengths))
        starts, table, numbers = (
            common.query_start_loc_cpu.numpy(), common.block_table_tensor, range(first, len(rows.counts))
        )  # fmt: skip
        sparse = {x: found for x in numbers if (found := self._sparse(rows, x))} if is_real and self.setting else {}
        dense = np.array([x for x in numbers if x not in sparse], int)
        groups = []
        for members in [*(dense[x] for x in self._like_histories(rows.pick(dense))), *map(np.atleast_1d, sparse)]:
            own = rows.pick(members)
            which, tokens = _places(members, starts[members], own.counts, table.device)
            groups.append(group_of(own, tokens, table[which], self.heads, self.window, is_real, sparse.get(members[0])))
        return groups

    def _sparse(self, rows: Rows, row: int) -> Prefill | None:
        """Say how a row is attended sparsely, if it is. After a preemption, what follows the prompt stays dense."""
        assert self.setting is not None
        length, count, end = int(rows.lengths[row]), int(rows.counts[row]), int(self.slots.sparse_ends[rows.slots[row]])
        prefill = Prefill(self.setting.budget, 0, end - length - count)
        return prefill if sparse_prefill.gains(prefill, count, Bounds(length, length)) else None

    def _like_histories(self, rows: Rows) -> list[np.ndarray]:
        """Group rows so that a long history slows no others, and their decoded keys stay within FLASH_BYTES."""
        visible, groups = _visible(rows.lengths, self.window), []
        order = np.argsort(-visible, kind="stable")
        while len(order):
            held, longest = visible[order].cumsum(), visible[order[0]].item()
            padded = longest * np.arange(1, len(order) + 1)
            fits = padded <= np.maximum(held * MOST_PADDING, SEGMENT_BYTES // self.token_bytes)
            if longest:
                fits &= held + rows.counts[order].cumsum() <= FLASH_BYTES // self.token_bytes
            group, order = np.split(order, [max(int(np.argmin(np.append(fits, False))), 1)])
            groups.append(np.sort(group))
        return groups


def group_of(
    rows: Rows, tokens: slice | Tensor, table: Tensor, heads: int, window: int | None, is_real: bool,
    sparse: Prefill | None,
) -> Group:  # fmt: skip
    """Describe rows whose pages `table` lists. Unless they are real, no kernel reads or writes a block for them."""
    # Every request would wait while Triton compiled more variants: for each alignment of the table, and of the decode
    # kernels for each size of a short chunk.
    table, device = pad(table, (0, -table.shape[1] % 4)), table.device
    columns = torch.empty(columns_shape(len(table)), dtype=torch.int32, device=device)
    written, ragged, _, numbers = describe(rows, table, heads, columns, is_real, None)
    ragged = ragged._replace(most=max(ragged.most, MAX_DECODE_TOKENS + 1))

    keys, count = _visible(rows.lengths, window) + rows.counts, len(table)
    sizes = np.zeros((2, columns_shape(count + 1)[1]), np.int32)
    sizes[:, 1 : count + 1] = rows.counts, keys
    query_starts, key_starts = on_device(sizes.cumsum(1), device, torch.int32)[:, : count + 1]
    varlen = Varlen(query_starts, int(rows.counts.max()), FlatKeys(key_starts, int(keys.sum()), int(keys.max())))
    bounds = Bounds(int(rows.lengths.min()), int(rows.lengths.max()))
    return Group(tokens, ragged, written, written._replace(residual_index=numbers), bounds, varlen, sparse)


def _visible(lengths: np.ndarray, window: int | None) -> np.ndarray:
    return lengths.clip(max=window - 1) if window else lengths


def _places(
    members: np.ndarray, starts: np.ndarray, counts: np.ndarray, device: torch.device
) -> tuple[slice | Tensor, slice | Tensor]:
    """Return a group's rows and its tokens. Those of neighbours are slices, which need no copy."""
    if members[-1] - members[0] < len(members):
        return slice(members[0], members[-1] + 1), slice(starts[0], starts[-1] + counts[-1])
    return on_device(members, device), on_device(np.concatenate(list(map(np.arange, starts, starts + counts))), device)
