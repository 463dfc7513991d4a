"""What vLLM asks of an attention back end before it builds one."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from ..formats import Format
from ..ops.state import MAX_DIM
from . import refusals
from .attention import KvfoldAttention
from .batch import BatchBuilder
from .memory import BLOCK_SIZE, token_bytes
from .plugin import FORMATS
from .settings import read_settings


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
        """Those in which a layer's block is one run of bytes. vLLM cannot split a larger block of the second."""
        if get_current_vllm_config().cache_config.block_size > BLOCK_SIZE:
            return (KVCacheLayout.LBHNC,)
        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        config = get_current_vllm_config()
        format, sparse = (
            Format(FORMATS[config.cache_config.cache_dtype]),
            read_settings(config.additional_config).sparse,
        )
        size = token_bytes(format, spec.head_size, config.model_config.dtype, sparse)
        # One more byte is the least room that a connector's stamp can get.
        return replace(spec, state_content_bytes=size + (config.kv_transfer_config is not None))

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        """A model that got a no would pick another back end."""
        refusals.refuse({"keys and values of different sizes": head_size != head_size_v})
        return True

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
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, block_size: int | None, *others: object
    ) -> str | None:
        """vLLM's own words for these do not say what would work."""
        cache = get_current_vllm_config().cache_config
        if kv_cache_dtype not in FORMATS and cache.cache_dtype in FORMATS and not cache.kv_cache_dtype_skip_layers:
            return "kvfold cannot serve this model, because vLLM's code for it ignores --kv-cache-dtype"
        if kv_cache_dtype not in FORMATS:
            return f"kvfold needs a --kv-cache-dtype of {', '.join(FORMATS)} in every layer, not {kv_cache_dtype}"
        if block_size and block_size % BLOCK_SIZE:
            return f"kvfold needs a --block-size that is a multiple of {BLOCK_SIZE}, not {block_size}"
        return None
