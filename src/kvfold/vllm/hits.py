"""End a prefix hit early enough that its request computes all of its recent tokens, which are then exact.

Blocks hold only codes. A request that hit all but its last token, as one does that was preempted at a block's edge,
would take its next steps with about ten times the KL. The price is at most one more block of prefill.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

from ..formats import Format
from .plugin import FORMATS

RECENT = max(Format(name).recent for name in FORMATS.values())


class LeavesRecent:
    @classmethod
    def find_longest_cache_hit(cls, *, max_length: int, num_request_tokens: int | None = None, **others: Any) -> Any:
        if num_request_tokens is not None:
            max_length = min(max_length, max(num_request_tokens - RECENT, 0))
        find = super().find_longest_cache_hit  # type: ignore[misc]
        return find(max_length=max_length, num_request_tokens=num_request_tokens, **others)


class FullManager(LeavesRecent, FullAttentionManager):
    pass


class SlidingManager(LeavesRecent, SlidingWindowManager):
    def cache_blocks(self, request: Any, *arguments: Any, replay_boundaries: Sequence[int], **options: Any) -> None:
        """vLLM keeps a window's blocks only where it expects a hit to end."""
        earlier = max(request.num_prompt_tokens - RECENT, 0)
        super().cache_blocks(request, *arguments, replay_boundaries=(*replay_boundaries, earlier), **options)


MANAGERS = {FullAttentionManager: FullManager, SlidingWindowManager: SlidingManager}


def shorten_hits(layer: Any) -> None:
    """A layer names the manager of its blocks, and vLLM gives the back end no say in that."""
    own_config = layer.get_kv_cache_config

    def with_our_manager(config: VllmConfig) -> KVCacheLayerConfig:
        own = own_config(config)
        # Without the hybrid manager, vLLM gives sliding layers its own full one, and wants the others' to be the same.
        if own.manager_cls not in MANAGERS or config.scheduler_config.disable_hybrid_kv_cache_manager:
            return own
        return replace(own, manager_config=replace(own.manager_config, manager_cls=MANAGERS[own.manager_cls]))

    layer.get_kv_cache_config = with_our_manager
