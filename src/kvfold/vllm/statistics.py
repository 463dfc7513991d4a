"""Give each layer its own heads' key statistics, from a profile that fits the model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.models.utils import extract_layer_index

from ..errors import CacheError
from .memory import LayerMemory
from .plugin import auto_class


def set_key_stats(path: str, config: VllmConfig, memories: Mapping[str, LayerMemory]) -> str:
    """Returns what of the model the profile was compared with."""
    from ..hf.model.config import ModelInfo
    from ..hf.model.profile import Profile, require_fit

    profile, model = Profile.load(path), _without_weights(config)
    has_weights = _map_weights(model, config)
    require_fit(profile, plan := ModelInfo(model))
    rank, ranks = get_tensor_model_parallel_rank(), config.parallel_config.tensor_parallel_size
    for name, memory in memories.items():
        place, own = plan.attention.index(extract_layer_index(name)), memory.spec.heads
        means, gains = profile.key_means[place], profile.key_gains[place]
        first = 0 if own == len(means) else rank * len(means) // ranks  # with few heads, neighbouring ranks share one
        # With this seed, a head draws the same under any split.
        memory.set_key_stats(
            means[first : first + own], gains[first : first + own], (place * len(means) + first) // own
        )
    return "config and weights" if has_weights else "config; its weights could not be compared"


def _without_weights(config: VllmConfig) -> Any:
    """The model as `calibrate` saw it. vLLM's own has other layers, and only this rank's part of them."""
    name = config.model_config.hf_config_path or config.model_config.model
    try:
        own = transformers.AutoConfig.from_pretrained(
            name, revision=config.model_config.revision, trust_remote_code=False
        )
        with torch.device("meta"):
            return getattr(transformers, auto_class(own)).from_config(own, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise CacheError(f"A profile cannot be checked against {name}, so leave it out: {cause}") from error


def _map_weights(model: Any, config: VllmConfig) -> bool:
    """Give the model its checkpoint's weights, as mapped files. Return whether attention has all of its own."""
    name = config.model_config.model
    if not (folder := Path(name)).is_dir():
        known = (
            try_to_load_from_cache(name, file, config.load_config.download_dir, config.model_config.revision)
            for file in ("model.safetensors", "model.safetensors.index.json")
        )
        if (found := next((x for x in known if isinstance(x, str)), None)) is None:
            return False
        folder = Path(found).parent
    shapes = {key: x.shape for key, x in model.named_parameters()}
    weights = {
        key: x
        for file in folder.glob("model*.safetensors")
        for key, x in load_file(file).items()
        if shapes.get(key) == x.shape and x.is_floating_point() and x.itemsize > 1  # not quantized
    }
    model.load_state_dict(weights, strict=False, assign=True)
    return all(key in weights for key in shapes if "att" in key)
