"""vLLM's description of a step, as the operations take it. It is worked out on the host, once for many layers."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from ..errors import CacheError
from ..ops.state import Bounds
from .memory import BLOCK_SIZE, RECENT, Handover
from .prefill_groups import Group, PrefillBuilder
from .rows import Part, Rows, columns_shape, describe, on_device
from .slots import Slots
from .sparse_steps import shortest_drawn


class Batch(NamedTuple):
    decodes: Part | None  # the leading requests that bring one token each, and their drafts
    prefills: list[Group]
    saves: Handover | None
    restores: Handover | None
    may_draw: Tensor | None  # for each of the decodes, if a layer has sparse steps


class BatchBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self.slots: Slots = layers[0].impl.slots
        self.drafts, most = vllm_config.num_speculative_tokens, vllm_config.scheduler_config.max_num_seqs
        windows = [layer.sliding_window for layer in layers]
        self.window = max(windows) if all(windows) else None
        # Drafts reach past a window, and the host's lengths past the device's. Together that is less than RECENT.
        pages = -(-(self.window + (RECENT if self.drafts else 0)) // BLOCK_SIZE) + 1 if self.window else 0
        # A CUDA graph reads these three at the addresses that it was captured with.
        self.columns = torch.zeros(columns_shape(most), dtype=torch.int32, device=device)
        self.ring = torch.zeros(most, pages, dtype=torch.int32, device=device)
        self.may_draw = torch.zeros(most, dtype=torch.int32, device=device)
        drawing = (x.impl.memory for x in layers if x.impl.memory.sketch_stats is not None)
        self.shortest_drawn = next((shortest_drawn(x.sparse) for x in drawing), None)
        self.prefills = PrefillBuilder(kv_cache_spec, vllm_config, self.slots, self.window)

    def build(self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **options: Any) -> Batch:
        common, step = common_attn_metadata, self.slots.step
        if common.causal is not True:
            raise CacheError("kvfold serves only causal attention in vLLM, and this model has another kind.")
        rows = self._rows(common)
        steps = int(np.argmax(np.append(rows.counts > 1 + self.drafts, True)))
        decodes = self._decodes(rows.pick(slice(steps)), common) if steps else None
        prefills = self.prefills.build(rows, steps, common)
        may_draw = self._may_draw(rows.pick(slice(steps)))
        if step is None:
            return Batch(decodes, prefills, None, None, may_draw)
        saves, restores = (self._handover(x, rows, common.block_table_tensor) for x in (step.saves, step.restores))
        return Batch(decodes, prefills, saves, restores, may_draw)

    def _rows(self, common: CommonAttentionMetadata) -> Rows:
        counts, ends = np.diff(common.query_start_loc_cpu.numpy()), common.seq_lens_cpu_upper_bound.numpy()
        slots, quantized_end = np.zeros((2, len(counts)), np.int32)
        if (step := self.slots.step) is not None:
            real = slice(len(step.slots))  # the others pad a CUDA graph's batch
            slots[real], quantized_end[real] = step.slots, step.quantized_end
            self.slots.note_writes(step.slots, ends[real])
        return Rows(counts, ends - counts, slots, quantized_end)

    def _decodes(self, rows: Rows, common: CommonAttentionMetadata) -> Part:
        """Describe decode steps. Their queries follow the store, and so see their own tokens among the recent ones."""
        ends, leading = rows.lengths + rows.counts, slice(len(rows.counts))
        table = common.block_table_tensor[leading]
        if 0 < (pages := self.ring.shape[1]) < table.shape[1]:
            # The decode kernels read a whole table. As a ring of the newest blocks, it is little more than the window.
            newest = (ends[:, None] - 1) // BLOCK_SIZE
            picks = (newest - (newest - np.arange(pages)) % pages).clip(0, table.shape[1] - 1)
            table = torch.gather(table, 1, on_device(picks, self.device), out=self.ring[leading])
        rows = rows._replace(quantized_end=np.maximum(rows.quantized_end, ends - RECENT))
        heads, true_ends = self.kv_cache_spec.num_kv_heads, common.seq_lens[leading] if self.drafts else None
        written, ragged, ends, _ = describe(rows, table, heads, self.columns, self.slots.step is not None, true_ends)
        # A CUDA graph is replayed with any lengths, and has tokens for its rows of padding. All numbers of drafts share
        # the kernels of the greatest.
        most, tokens = (1, len(table)) if rows.counts.max() <= 1 else (1 + self.drafts, int(rows.counts.sum()))
        return Part(slice(tokens), ragged._replace(most=most), written, written._replace(lengths=ends), Bounds())

    def _may_draw(self, rows: Rows) -> Tensor | None:
        """Mark the long requests that generate. A request's neighbours have no say in whether it draws."""
        if self.shortest_drawn is None or not len(rows.lengths):
            return None
        is_long = rows.lengths >= self.shortest_drawn
        if (step := self.slots.step) is not None:  # a prompt's chunk may have one token too
            is_long[: len(step.slots)] &= ~step.in_prompt[: len(is_long)]
        return async_tensor_h2d(is_long.astype(np.int32), out=self.may_draw[: len(is_long)])

    def _handover(self, chosen: np.ndarray, rows: Rows, table: Tensor) -> Handover | None:
        if not len(index := np.flatnonzero(chosen)):
            return None
        numbers, slots = on_device(np.stack([index, rows.slots[index]]), self.device)
        return Handover(slots, table[numbers, 0])
