"""What kvfold cannot serve, beyond what vLLM itself asks a back end about."""

from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from ..errors import CacheError
from ..ops.blocks import TILE
from ..ops.state import MAX_DECODE_TOKENS, Spec
from .chunks import chunk_tokens
from .plugin import FORMATS, SPARSE_PREFILL, require_version
from .settings import read_settings

# Those with no attention, and those whose batches have the target's rows.
SPECULATORS = ("NgramGPUSpeculator", "EagleSpeculator", "MTPSpeculator")
# These move whole blocks as they are. A block is not laid out by head or by token, as its shape suggests.
CONNECTORS = ("OffloadingConnector", "NixlConnector", "ExampleConnector")
# One cuts blocks up by head, with one a foreign block would be read before it is checked, and one sends partial blocks.
CONNECTOR_OPTIONS = ("canonical_layout", "sync_load_budget_bytes", "bidirectional_kv_xfer")


def check_engine(config: VllmConfig) -> None:
    if read_settings(config.additional_config).prefill is not None:
        _check_sparse_prefill(config)
    model, cache = config.model_config, config.cache_config
    features = {
        "dual-batch overlap": config.parallel_config.use_ubatching,
        "an encoder-decoder model": model.is_encoder_decoder,
        "chunked local attention": model.attention_chunk_size is not None,
        "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
    }
    if (drafter := config.speculative_config) is not None:
        speculator = str(drafter.speculator_config.speculator_class).rpartition(".")[2]
        features |= {
            f"speculative decoding by {drafter.method} ({speculator})": speculator not in SPECULATORS,
            f"more than {MAX_DECODE_TOKENS - 1} speculative tokens": config.num_speculative_tokens >= MAX_DECODE_TOKENS,
            "adaptive verification": drafter.enable_adaptive_verification,
            "a drafter with another cache type": drafter.kv_cache_dtype not in (None, cache.cache_dtype),
        }
    if (transfer := config.kv_transfer_config) is not None and transfer.is_kv_transfer_instance:
        features[f"the KV connector {transfer.kv_connector}"] = transfer.kv_connector not in CONNECTORS
        features |= {f"the connector's {x}": transfer.get_from_extra_config(x, None) for x in CONNECTOR_OPTIONS}
        features["the connector's enable_permute_local_kv"] = transfer.enable_permute_local_kv
        # Its copies to the GPU may still be under way when a block is checked.
        is_staged = transfer.kv_buffer_device != config.device_config.device_type
        features["NIXL through a buffer in host memory"] = transfer.kv_connector == "NixlConnector" and is_staged
        if require_version() == "0.35":  # it tries a failed load again for ever, and may miss one that a step reads
            features["ExampleConnector before version 0.36"] = transfer.kv_connector == "ExampleConnector"
            features["recomputing a failed load before version 0.36"] = transfer.kv_load_failure_policy != "fail"
    refuse(features)


def _check_sparse_prefill(config: VllmConfig) -> None:
    scheduler = config.scheduler_config
    if config.model_config.runner_type != "generate":
        raise CacheError(f"A pooling model may use every token's output, so leave {SPARSE_PREFILL} out.")
    if scheduler.enable_chunked_prefill and not chunk_tokens(config):
        raise CacheError(
            f"{SPARSE_PREFILL} needs chunks of at least {TILE} tokens beside the decode steps. "
            "Raise --max-num-batched-tokens, or any --long-prefill-token-threshold."
        )


def check_layer(alibi_slopes: object, others: Mapping[str, object]) -> None:
    refuse(
        {"ALiBi": alibi_slopes is not None}
        | {f"the attention option {name}": value is not None for name, value in others.items()}
    )


def check_sharing(reader: Spec, source: Spec) -> None:
    refuse({"layers that share keys and values but not their window or heads": reader != source})


def check_model(config: VllmConfig, model_state: Any) -> None:
    """Check the loaded model. A layer that names its own back end never asks kvfold's."""
    layers = config.compilation_config.static_forward_context.values()
    backends = {x.get_attn_backend().get_name() for x in layers if getattr(x, "kv_cache_dtype", None) in FORMATS}
    windows = [x.sliding_window for x in layers if getattr(x, "kv_cache_dtype", None) in FORMATS]
    is_whole = config.parallel_config.pipeline_parallel_size == 1
    if read_settings(config.additional_config).prefill is not None and is_whole and all(windows):
        raise CacheError(f"Every attention layer of this model has a window, so leave {SPARSE_PREFILL} out.")
    own_batches = f"a model that lays out its own batches ({type(model_state).__name__})"
    refuse(
        {f"a model that picks its own attention back end ({name})": name != "CUSTOM" for name in sorted(backends)}
        | {own_batches: not isinstance(model_state, DefaultModelState)}
    )


def refuse(features: Mapping[str, object]) -> None:
    if used := [name for name, is_used in features.items() if is_used]:
        raise CacheError(f"kvfold does not support {' or '.join(used)} in vLLM. Use one of vLLM's own cache types.")
