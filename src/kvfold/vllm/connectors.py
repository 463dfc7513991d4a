"""Make a KV connector safe for packed blocks.

Codes mean something only under the format and the key statistics that packed them, and no connector knows of those.
So a worker stamps each block that it fills with their digest, and checks each block that a connector loads. A foreign
one is a failed load, which vLLM's `kv_load_failure_policy` then deals with.
"""

import json
import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1
from vllm.utils.torch_utils import async_tensor_h2d

from .attention import layers_of, logger
from .memory import BLOCK_SIZE, RECENT
from .settings import read_settings

# Block numbers, in a list for each of vLLM's groups of layers.
Blocks = list[list[int]]


class Work(NamedTuple):
    """What the scheduler tells the workers of a step, beside the connector's own metadata."""

    fresh: Blocks  # which requests are about to fill
    loads: dict[str, Blocks]  # by request, which waits until its load has finished
    immediate: list[Blocks]  # loads that this very step reads


class Stamp:
    """The last bytes of each of a group's blocks, in one of its layers. A connector moves the layers together."""

    def __init__(self, layers: list[Any], block_size: int, config: VllmConfig) -> None:
        self.layer, self.pages = layers[0], block_size // BLOCK_SIZE
        settings = [config.cache_config.cache_dtype, str(config.model_config.dtype), block_size]
        settings += [config.parallel_config.tensor_parallel_size, get_tensor_model_parallel_rank()]
        if (sparse := read_settings(config.additional_config).prefill) is not None:  # it changes later layers' keys
            settings.append(repr(sparse))
        digest = xxhash.xxh3_128(json.dumps(settings).encode())
        for layer in layers:
            digest.update(layer.impl.memory.quant_stats.cpu().numpy().tobytes())
            if layer.impl.memory.sparse is not None:  # its blocks are laid out otherwise
                digest.update(b"sketches")
        self.digest = torch.tensor(list(digest.digest()), dtype=torch.uint8, device=self.layer.kv_cache.device)

    def write(self, blocks: list[int]) -> None:
        if blocks:
            self._places()[self._index(blocks)] = self.digest

    def is_on(self, blocks: list[int]) -> bool:
        """Tell whether all of the blocks have it. This waits for the current stream."""
        return not blocks or bool((self._places()[self._index(blocks)] == self.digest).all())

    def _places(self) -> Tensor:
        cache = self.layer.kv_cache
        return cache.view(len(cache), -1)[:: self.pages, -len(self.digest) :]

    def _index(self, blocks: list[int]) -> Tensor:
        return async_tensor_h2d(blocks, device=self.digest.device, dtype=torch.int64)


class CheckedConnector(KVConnectorBase_V1):
    """A mix-in for both of a connector's roles. It goes before the connector's own class."""

    can_cut_loads = True  # whether the connector can load only the first part of what it offers

    def begin_checks(self, config: VllmConfig, kv_cache_config: Any) -> None:
        self._engine_config, self._groups = config, kv_cache_config.kv_cache_groups
        # The scheduler's: this step's loads, as the request, its blocks and the number of tokens.
        self._planned: list[tuple[Any, Any, int]] = []
        # A worker's.
        self._stamps: dict[int, Stamp] = {}
        self._loading: dict[str, Blocks] = {}
        self._loaded: list[Blocks] = []

    # In the scheduler.

    def longest_load(self, tokens: int, held: int = 0) -> int:
        """Return the most of a request's tokens to load after `held`. Like any hit, it leaves the recent ones."""
        size = math.lcm(BLOCK_SIZE, *(group.block_size for group in self._groups if group.prefix_cacheable))
        return max((tokens - RECENT) // size * size - held, 0)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        count, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        if not count:
            return count, is_async
        if count > (most := self.longest_load(request.num_tokens, num_computed_tokens)):
            count = most if self.can_cut_loads else 0
        return count, is_async and count > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        if num_external_tokens > 0:
            self._planned.append((request, blocks.get_block_ids(), num_external_tokens))

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        metadata, work = super().build_connector_meta(scheduler_output), Work([[] for _ in self._groups], {}, [])
        arrivals = (self._between(x.block_ids, x.num_computed_tokens) for x in scheduler_output.scheduled_new_reqs)
        for blocks in (*arrivals, *filter(None, scheduler_output.scheduled_cached_reqs.new_block_ids)):
            for fresh, ids in zip(work.fresh, blocks, strict=True):
                fresh += filter(None, ids)
        for request, blocks, count in self._planned:
            loaded = self._between(blocks, request.num_computed_tokens - count, request.num_computed_tokens)
            if request.request_id in scheduler_output.num_scheduled_tokens:
                work.immediate.append(loaded)
            else:
                work.loads[request.request_id] = loaded
        metadata.kvfold, self._planned = work, []
        return metadata

    def _between(self, blocks: Blocks, start: int, end: int | None = None) -> Blocks:
        """Select a request's blocks that begin from `start` up to `end`. Block 0 stands for none."""
        selected = []
        for ids, group in zip(blocks, self._groups, strict=True):
            first, last = (None if x is None else -(-x // group.block_size) for x in (start, end))
            selected.append([x for x in ids[first:last] if x])
        return selected

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        super().register_kv_caches(kv_caches)
        ours = layers_of(self._engine_config)
        for index, group in enumerate(self._groups):
            if layers := [x for name, x in ours.items() if name in group.layer_names]:
                self._stamps[index] = Stamp(layers, group.block_size, self._engine_config)
        # A finished load is checked on a stream of its own, so that the host does not wait for the running step.
        self._stream = torch.cuda.Stream() if any(x.digest.is_cuda for x in self._stamps.values()) else None

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        work: Work = connector_metadata.kvfold
        for index, stamp in self._stamps.items():
            stamp.write(work.fresh[index])
        self._loading |= work.loads
        self._loaded += work.immediate

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        for name in results.finished_recving & self._loading.keys():
            blocks = self._loading.pop(name)
            with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
                if name not in results.failed_recving and not self._are_ours(blocks):
                    results.failed_recving.add(name)
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        loaded, self._loaded = self._loaded, []
        foreign = {block for blocks in loaded if not self._are_ours(blocks) for ids in blocks for block in ids}
        return foreign | super().get_block_ids_with_load_errors()

    def _are_ours(self, blocks: Blocks) -> bool:
        if all(stamp.is_on(blocks[index]) for index, stamp in self._stamps.items()):
            return True
        logger.error(
            "kvfold: the KV connector loaded blocks of another profile, cache type, block size, sparse setting or "
            "split among GPUs. "
            'Give all engines the same, or set "kv_load_failure_policy": "recompute" to compute such blocks again.'
        )
        return False
