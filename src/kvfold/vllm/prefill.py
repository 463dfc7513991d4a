"""A step's prefills: how they are grouped, stored and attended."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from ..ops import attention
from ..ops.segments import SEGMENT_BYTES
from ..ops.state import MAX_DECODE_TOKENS, Bounds, Chunk
from .memory import LayerMemory
from .rows import Part, Rows, columns_shape, describe, on_device
from .slots import Slots

# The most history that a group of prefills decodes, as a multiple of what it has, unless one segment holds it all.
MOST_PADDING = 1.25


class Exact(NamedTuple):
    """What a group of prefills reads unpacked."""

    k: Tensor  # of their chunks, [tokens, heads, dim]
    v: Tensor
    residual: Tensor | None  # a copy of their slots from before the chunks' store; None if they have no history


class PrefillBuilder:
    def __init__(self, spec: AttentionSpec, config: VllmConfig, slots: Slots, window: int | None) -> None:
        self.heads, self.drafts, self.slots, self.window = (
            spec.num_kv_heads,
            config.num_speculative_tokens,
            slots,
            window,
        )
        self.segment_tokens = SEGMENT_BYTES // (2 * self.heads * spec.head_size * config.model_config.dtype.itemsize)
        self.has_prefilled = False

    def build(self, rows: Rows, first: int, common: CommonAttentionMetadata) -> list[Part]:
        """Describe the rows from `first` on, in groups that one call serves."""
        return [self._prefills(rows, first + x, common) for x in self._groups(rows.lengths[first:])]

    def _groups(self, lengths: np.ndarray) -> list[np.ndarray]:
        """Sort prefills into groups of like histories, since a call decodes the longest one's length for every row."""
        visible, groups = lengths.clip(max=self.window) if self.window else lengths, []
        order = np.argsort(-visible, kind="stable")
        while len(order):
            decoded = visible[order[0]].item() * np.arange(1, len(order) + 1)
            fits = decoded <= np.maximum(visible[order].cumsum() * MOST_PADDING, self.segment_tokens)
            group, order = np.split(order, [np.argmin(np.append(fits, False))])
            groups.append(np.sort(group))
        return groups

    def _prefills(self, batch: Rows, group: np.ndarray, common: CommonAttentionMetadata) -> Part:
        """Describe prefills. Their queries see their own chunk, and a copy of their slots from before its store."""
        rows, starts = batch.pick(group), common.query_start_loc_cpu.numpy()[group]
        device = common.seq_lens.device
        which: slice | Tensor
        tokens: slice | Tensor
        if group[-1] - group[0] < len(group):  # neighbours, whose tokens need no copy
            which, tokens = slice(group[0], group[-1] + 1), slice(starts[0], starts[-1] + rows.counts[-1])
        else:
            which = on_device(group, device)
            tokens = on_device(np.concatenate(list(map(np.arange, starts, starts + rows.counts))), device)
        # Every request would wait while Triton compiled more variants: for a table that is not aligned, as a copy is,
        # and of the decode kernels for each size of a short chunk.
        table, true_ends = common.block_table_tensor[which].clone(), common.seq_lens[which] if self.drafts else None
        columns = torch.empty(columns_shape(len(group)), dtype=torch.int32, device=device)
        written, ragged, _, numbers = describe(rows, table, self.heads, columns, self.slots.step is not None, true_ends)
        ragged = ragged._replace(most=max(ragged.most, MAX_DECODE_TOKENS + 1))
        # The first is vLLM's warm-up, which has no history but must compile its kernels too.
        longest, self.has_prefilled = max(int(rows.lengths.max()), int(not self.has_prefilled)), True
        return Part(tokens, ragged, written, written._replace(residual_index=numbers), Bounds(0, longest))


def store(layer: Any, part: Part, key: Tensor, value: Tensor, kv_cache: Tensor) -> Exact:
    """Write a group's tokens. Returns what its attention reads unpacked."""
    k, v, memory = key[part.tokens], value[part.tokens], layer.memory
    if layer.last_reader is not layer:  # a compiled model uses their memory again before the readers run
        k, v = k.clone(), v.clone()
    exact = Exact(k, v, memory.copy_slots(part.written.residual_index) if part.bounds.longest else None)
    layer.backend.store(memory.storage(kv_cache), part.written, Chunk.flat(None, k, v, part.ragged), part.bounds)
    return exact


def update_sinks(memory: LayerMemory, parts: list[Part], kept: list[Exact]) -> None:
    """Give the copies of the slots the sinks that have just been restored."""
    for part, exact in zip(parts, kept, strict=True):
        if exact.residual is not None:
            memory.copy_sinks(part.written.residual_index, exact.residual)


def attend(layer: Any, part: Part, query: Tensor, exact: Exact, kv_cache: Tensor, output: Tensor) -> None:
    """Write a group's attention into its tokens of `output`."""
    storage = layer.memory.storage(kv_cache, exact.residual)
    chunk = Chunk.flat(query[part.tokens], exact.k, exact.v, part.ragged)
    out, _ = attention.attend(layer.backend, storage, part.read, chunk, layer.softmax, part.bounds, write_kv=False)
    output[part.tokens] = out[0].transpose(0, 1)


def scratch_bytes(layer: Any, query: Tensor) -> int:
    """Return about the most that prefills take: queries, fp32 sums and their copy, and decoded history."""
    rows = min(layer.config.scheduler_config.max_num_seqs, len(query))
    decoded = max(SEGMENT_BYTES, rows * 256 * 2 * layer.spec.heads * layer.head_size * query.itemsize)
    return query.numel() * 4 + 2 * query.nbytes + decoded
