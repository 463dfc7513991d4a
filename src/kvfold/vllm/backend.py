"""What vLLM asks of an attention back end before it builds one."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from ..ops.state import MAX_DIM
from .attention import KvfoldAttention
from .batch import BatchBuilder
from .memory import BLOCK_SIZE, token_bytes
from .plugin import FORMATS


class KvfoldBackend(AttentionBackend):
    """vLLM refuses by name whatever is not claimed here, such as latent attention. `refusals.py` has the rest."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = list(FORMATS)
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[KvfoldAttention]:
        return KvfoldAttention

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[int]:
        return [BLOCK_SIZE]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Those in which a layer's block is one run of bytes."""
        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        format, dtype = KvfoldAttention.newest
        return replace(spec, state_content_bytes=token_bytes(format, spec.head_size, dtype))

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_DIM

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, block_size: int | None, *others: object
    ) -> str | None:
        """vLLM's own words for these two do not say what would work."""
        if kv_cache_dtype not in FORMATS:
            return f"kvfold needs a --kv-cache-dtype of {', '.join(FORMATS)} in every layer, not {kv_cache_dtype}"
        if block_size and block_size % BLOCK_SIZE:
            return f"kvfold needs a --block-size that is a multiple of {BLOCK_SIZE}, not {block_size}"
        return None
