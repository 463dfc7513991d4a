"""Store and attend one layer's prefills."""

from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.models.utils import extract_layer_index

from .. import ops
from ..ops import attention
from ..ops.blocks import TILE, Prefill, depth_of, longest_dense
from ..ops.flash import FLASH_BYTES, Flash
from ..ops.segments import SEGMENT_BYTES
from ..ops.sparse_prefill import longest_with_most_probes
from ..ops.state import Chunk, Softmax
from . import flash
from .memory import BLOCK_SIZE, LayerMemory
from .prefill_groups import Group, group_of
from .rows import Rows
from .settings import read_settings


class Method(NamedTuple):
    """How a layer attends its prefills."""

    flash: int | None  # the version of vLLM's FlashAttention; without one, the back end's own kernel serves
    sparse: Prefill | None  # the budget, the seed and the depth, if long prompts are attended sparsely

    def __str__(self) -> str:
        dense = f"vLLM's FlashAttention-{self.flash}" if self.flash else "kvfold's own attention"
        return dense if self.sparse is None else f"{dense}, and long prompts sparsely (budget {self.sparse.budget})"


class Layer(Protocol):
    config: VllmConfig
    memory: LayerMemory
    backend: ops.Backend
    softmax: Softmax
    prefill_method: Method
    num_heads: int


class Exact(NamedTuple):
    """What a group of prefills reads unpacked."""

    k: Tensor  # of their chunks, [tokens, heads, dim]
    v: Tensor
    residual: Tensor | None  # a copy of their slots from before the chunks' store; None if they have no history


def choose_method(name: str, layer: Layer) -> Method:
    spec, residual, sparse = layer.memory.spec, layer.memory.residual, None
    if (setting := read_settings(layer.config.additional_config).prefill) and not spec.window:
        index, ranks = extract_layer_index(name), layer.config.parallel_config.tensor_parallel_size
        seed = index * ranks + get_tensor_model_parallel_rank()  # so that each head draws as it would on one GPU
        depth = depth_of(index, layer.config.model_config.get_total_num_hidden_layers())
        sparse = Prefill(setting.budget, seed, depth=depth)
    return Method(flash.version_for(spec.k.dim, residual.dtype, layer.softmax.sink_logits, residual.device), sparse)


def store(layer: Layer, group: Group, key: Tensor, value: Tensor, kv_cache: Tensor, is_shared: bool) -> Exact:
    """Write a group's tokens. Returns what its attention reads unpacked, which other layers may share."""
    k, v, memory = key[group.tokens], value[group.tokens], layer.memory
    if is_shared:  # a compiled model uses their memory again before the readers run
        k, v = k.clone(), v.clone()
    exact = Exact(k, v, memory.copy_slots(group.written.residual_index) if group.bounds.longest else None)
    memory.store(layer.backend, kv_cache, group.written, Chunk.flat(None, k, v, group.ragged))
    return exact


def update_sinks(memory: LayerMemory, groups: list[Group], kept: list[Exact]) -> None:
    """Give the copies of the slots the sinks that have just been restored."""
    for group, exact in zip(groups, kept, strict=True):
        if exact.residual is not None:
            memory.copy_sinks(group.written.residual_index, exact.residual)


def attend(layer: Layer, group: Group, query: Tensor, exact: Exact, kv_cache: Tensor, output: Tensor) -> None:
    """Write a group's attention into its tokens of `output`."""
    (version, sparse), storage = layer.prefill_method, layer.memory.storage(kv_cache, exact.residual)
    chunk, is_run = Chunk.flat(query[group.tokens], exact.k, exact.v, group.ragged), isinstance(group.tokens, slice)
    sparsity, kernel = attention.DENSE, None
    if sparse is not None and group.sparse is not None:
        chunk = Chunk(*chunk[:3])
        sparsity = attention.Sparsity(prefill=sparse._replace(tokens_after=group.sparse.tokens_after))
    elif version is not None:
        run = partial(flash.attend, version, group.varlen, storage.spec.window)
        kernel = Flash(run, group.varlen.keys, output[group.tokens].transpose(0, 1)[None])
    out, _ = attention.attend(
        layer.backend, storage, group.read, chunk, layer.softmax, group.bounds, False, sparsity, kernel
    )
    if kernel is None or not is_run:
        output[group.tokens] = out[0].transpose(0, 1)


def scratch_bytes(layer: Layer, query: Tensor) -> int:
    """Return about the most that dense prefills take: a gathered group's queries and output, and decoded keys."""
    spec, config = layer.memory.spec, layer.config
    rows, head_bytes = min(config.scheduler_config.max_num_seqs, len(query)), 2 * spec.k.dim * query.itemsize
    if layer.prefill_method.flash is None:  # which keeps its sums in fp32
        return 2 * query.nbytes + query.numel() * 4 + max(SEGMENT_BYTES, rows * 256 * spec.heads * head_bytes)
    longest = config.model_config.max_model_len
    decoded = max(min(FLASH_BYTES, rows * longest * spec.heads * head_bytes), longest * head_bytes)
    return 2 * query.nbytes + decoded + flash.scratch_bytes(spec.k.dim, query.device)


@torch.inference_mode()
def warm_up(layer: Layer, kv_cache: Tensor) -> None:
    """Compile the kernels of every kind of prefill. While Triton compiles, no request is served."""
    group, query, key = _absent_request(layer, 1, 1, None)
    attend(layer, group, query, store(layer, group, key, key, kv_cache, False), kv_cache, torch.empty_like(query))
    rehearse_sparse(layer, TILE, kv_cache)


def rehearse_sparse(layer: Layer, tokens: int, kv_cache: Tensor | None = None) -> None:
    """Attend a sparse chunk of `tokens` at each length where its kernels or its memory change, up to the longest."""
    memory, longest, sparse = layer.memory, layer.config.model_config.max_model_len, layer.prefill_method.sparse
    if sparse is None or longest <= longest_dense(sparse.budget):
        return
    if kv_cache is None:  # a block of unpacked tokens has room enough
        kv_cache = memory.residual.new_zeros(1, 2 * memory.spec.heads * BLOCK_SIZE * memory.spec.k.dim).view(
            torch.uint8
        )
    ends = [longest_with_most_probes(sparse), *(TILE << shift for shift in range(longest.bit_length()))]
    for end in sorted({min(x, longest) for x in ends}):
        count = min(end, tokens)
        group, query, key = _absent_request(layer, end - count, count, sparse._replace(tokens_after=longest))
        attend(layer, group, query, Exact(key, key, None), kv_cache, torch.empty_like(query))


def _absent_request(layer: Layer, length: int, count: int, sparse: Prefill | None) -> tuple[Group, Tensor, Tensor]:
    """Return a group, queries and keys that have these sizes on the host. On the device, the request is empty."""
    spec, like = layer.memory.spec, layer.memory.residual
    table = like.new_zeros(1, -(-(length + count) // BLOCK_SIZE), dtype=torch.int32)
    rows = Rows._make(np.zeros((len(Rows._fields), 1), int))._replace(
        counts=np.array([count]), lengths=np.array([length])
    )
    query, key = (like.new_zeros(count, heads, spec.k.dim) for heads in (layer.num_heads, spec.heads))
    return group_of(rows, slice(count), table, spec.heads, spec.window, False, sparse), query, key
