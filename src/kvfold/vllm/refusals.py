"""What kvfold cannot serve, beyond what vLLM itself asks a back end about."""

from collections.abc import Mapping

from vllm.config import VllmConfig

from ..errors import CacheError


def check_engine(config: VllmConfig) -> None:
    model = config.model_config
    _refuse(
        {
            "speculative decoding": config.speculative_config is not None,
            "dual-batch overlap": config.parallel_config.use_ubatching,
            "sleep mode": model.enable_sleep_mode,
            "a model with recurrent layers": model.is_hybrid,
            "an encoder-decoder model": model.is_encoder_decoder,
            "chunked local attention": model.attention_chunk_size is not None,
        }
    )


def check_layer(alibi_slopes: object, shares_with: str | None, others: Mapping[str, object]) -> None:
    _refuse(
        {"ALiBi": alibi_slopes is not None, "layers that share keys and values": shares_with is not None}
        | {f"the attention option {name}": value is not None for name, value in others.items()}
    )


def _refuse(features: Mapping[str, bool]) -> None:
    if used := [name for name, is_used in features.items() if is_used]:
        raise CacheError(f"kvfold does not support {' or '.join(used)} in vLLM. Use one of vLLM's own cache types.")
