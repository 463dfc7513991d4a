"""One attention layer of a vLLM model."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from vllm.compilation import backends
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionImpl

from .. import ops
from ..formats import Format
from ..ops.state import Chunk, Softmax
from . import prefill, refusals, sparse_steps
from .batch import Batch
from .memory import LayerMemory, spec_of
from .plugin import FORMATS
from .prefill import Exact
from .rows import Part
from .settings import read_settings
from .slots import Slots
from .statistics import set_key_stats

# vLLM prints only the loggers under its own name.
logger = init_logger("vllm.kvfold")


class KvfoldAttention(AttentionImpl):
    # These are set once the weights are loaded.
    memory: LayerMemory
    backend: ops.Backend
    prefill_method: prefill.Method
    slots: Slots

    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, alibi_slopes: list[float] | None,
        sliding_window: int | None, kv_cache_dtype: str, logits_soft_cap: float | None, attn_type: str,
        kv_sharing_target_layer_name: str | None, sinks: Tensor | None = None, **others: object,
    ) -> None:  # fmt: skip
        self.config = get_current_vllm_config()
        refusals.check_layer(alibi_slopes, others)
        self.num_heads, self.head_size, self.scale, self.kv_cache_dtype = num_heads, head_size, scale, kv_cache_dtype
        self.spec = spec_of(Format(FORMATS[kv_cache_dtype]), num_kv_heads, head_size, sliding_window or 0)
        self.softmax = Softmax(scale, logits_soft_cap or None, sinks, returns_lse=False)
        # The layer whose keys and values this one reads. It keeps a step's exact ones until its last reader has run.
        self.source = self.last_reader = self
        self.kept: list[Exact] = []
        if kv_sharing_target_layer_name is not None:
            self.source = self.config.compilation_config.static_forward_context[
                kv_sharing_target_layer_name
            ].impl.source
            refusals.check_sharing(self.spec, self.source.spec)
            self.source.last_reader = self

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        if not hasattr(self, "memory"):
            _set_up(self.config, act_dtype)

    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, kv_cache: Tensor, attn_metadata: Batch | None,
        output: Tensor, output_scale: Tensor | None = None, output_block_scale: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Store, then attend: vLLM lets a request hit blocks that another one fills in the same step."""
        if attn_metadata is None:  # vLLM is measuring the peak of memory
            if self.source is self:
                self.kept = [Exact(key.clone(), value.clone(), self.memory.residual[:, : len(query)].clone())]
            query.new_empty(self._scratch_bytes(query), dtype=torch.uint8)
            if not kv_cache.numel():  # later such passes capture graphs
                prefill.rehearse_sparse(self, len(query))
            output.zero_()
        else:
            if self.source is self:
                self.kept = self._store(attn_metadata, key, value, kv_cache)
            for part, exact in zip(attn_metadata.prefills, self.source.kept, strict=True):
                prefill.attend(self, part, query, exact, kv_cache, output)
            if decodes := attn_metadata.decodes:
                output[decodes.tokens] = self._decode(decodes, attn_metadata.may_draw, query, kv_cache)
        if self.source.last_reader is self:
            self.source.kept = []
        return output

    def _store(self, batch: Batch, key: Tensor, value: Tensor, kv_cache: Tensor) -> list[Exact]:
        """Write the step's tokens, and copy sinks between slots and blocks."""
        (decodes, prefills, saves, restores, _), memory = batch, self.memory
        if decodes:
            memory.store(self.backend, kv_cache, decodes.written, _decode_chunk(decodes, None, key, value))
        kept = [prefill.store(self, part, key, value, kv_cache, self.last_reader is not self) for part in prefills]
        memory.hand_over(kv_cache, saves, restores)
        if restores:
            prefill.update_sinks(memory, prefills, kept)
        return kept

    def _decode(self, part: Part, may_draw: Tensor | None, query: Tensor, kv_cache: Tensor) -> Tensor:
        """Attend decode steps. A layer with sketches launches the same for any lengths, as a CUDA graph needs."""
        chunk, storage = _decode_chunk(part, query, None, None), self.memory.storage(kv_cache)
        if (sketch := self.memory.sketch(kv_cache)) is None:
            out, _ = self.backend.step(storage, part.read, chunk, self.softmax, part.bounds, write_kv=False)
        else:
            assert may_draw is not None
            drawn = self.backend.draw_pooled(storage, part.read, sketch, chunk, self.softmax, may_draw)
            out, _ = self.backend.step_pooled(storage, part.read, chunk, self.softmax, drawn)
        return out[:, :, 0] if chunk.ragged is None else out[0].transpose(0, 1)

    def _scratch_bytes(self, query: Tensor) -> int:
        """Return about the most that a step takes: its prefills' scratch, or its decode steps' sums and picks."""
        rows = min(self.config.scheduler_config.max_num_seqs, len(query))
        partials = 2 * rows * (1 + self.config.num_speculative_tokens) * self.num_heads * self.head_size * 4
        picks = sparse_steps.scratch_bytes(self.memory, rows, self.config.model_config.max_model_len)
        return max(prefill.scratch_bytes(self, query), 2 * query.nbytes + partials + picks)


def _decode_chunk(part: Part, q: Tensor | None, k: Tensor | None, v: Tensor | None) -> Chunk:
    """Steps without drafts form a rectangle, whose output takes no launch to clear."""
    if part.ragged.most == 1:
        q, k, v = (None if x is None else x[part.tokens, :, None] for x in (q, k, v))
        return Chunk(q, k, v, part.ragged.counts)
    q, k, v = (None if x is None else x[part.tokens] for x in (q, k, v))
    return Chunk.flat(q, k, v, part.ragged)


def layers_of(config: VllmConfig) -> dict[str, Any]:
    """Return those of this rank's layers that kvfold serves, by name."""
    found = config.compilation_config.static_forward_context
    return {name: x for name, x in found.items() if isinstance(getattr(x, "impl", None), KvfoldAttention)}


def _set_up(config: VllmConfig, dtype: torch.dtype) -> None:
    """Give memory to the layers that have just loaded. vLLM counts it with the weights, and its blocks get the rest."""
    slots, device = config.scheduler_config.max_num_seqs, config.device_config.device
    layers = {name: x.impl for name, x in layers_of(config).items() if not hasattr(x.impl, "memory")}
    settings, is_drafter = read_settings(config.additional_config), backends.model_tag == "eagle_head"  # MTP's too
    if settings.sparse is not None and not is_drafter:
        sparse_steps.check_layers(config, layers.values())
    for name, layer in layers.items():
        is_own = layer.source is layer
        layer.memory = LayerMemory(layer.spec, slots, dtype, device, settings.sparse) if is_own else layer.source.memory
        backend = ops.choose(None, layer.memory.residual.device)
        layer.backend = ops.load(backend)
        layer.prefill_method = prefill.choose_method(name, layer)
    memories = {name: layer.memory for name, layer in layers.items() if layer.source is layer}
    logger.info(
        "kvfold: %s on the %s back end. The exact tokens of %d requests (--max-num-seqs) take %.1f MiB.",
        FORMATS[layer.kv_cache_dtype], backend, slots, sum(x.nbytes for x in memories.values()) / 2**20,
    )  # fmt: skip
    for method, count in Counter(str(x.prefill_method) for x in layers.values()).items():
        logger.info("kvfold: %d layers prefill with %s.", count, method)
    if is_drafter:
        logger.info("kvfold: that was the drafter, which has no profile.")
    elif (path := settings.profile) is not None:
        checked = set_key_stats(path, config, memories)
        logger.info("kvfold: key statistics from %s, which fits the model's %s.", path, checked)
        if settings.sparse is not None:
            logger.info("kvfold: %s", sparse_steps.summary(config, settings.sparse))
    else:
        logger.warning(
            "kvfold: no profile, so keys are only rotated, which is less accurate. `kvfold serve` makes one."
        )
