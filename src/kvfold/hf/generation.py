"""`kvfold.generate`: the model's own `generate()`, over a forward pass that replays its decode steps."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..errors import require_int
from .cache import ModelCache
from .encoder_decoder import EncoderDecoderModelCache
from .graph import Replayer, say_once


def generate(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`model.generate(...)`, with the same arguments and results, replaying decode steps from a CUDA graph.

    On a CPU, or without a cache from `for_model`, it is plain `generate()`. So it is for a model that cannot
    be captured, with one warning. `prefill_chunk_size` also works on a cache that already holds tokens.
    """
    cache = kwargs.get("past_key_values", kwargs.get("cache"))
    if not isinstance(cache, ModelCache) or not isinstance(model, PreTrainedModel):
        if isinstance(cache, ModelCache | EncoderDecoderModelCache) and next(model.parameters()).is_cuda:
            say_once(model, "it is an encoder-decoder" if isinstance(model, PreTrainedModel) else "it is wrapped")
        return model.generate(*args, **kwargs)  # type: ignore[operator]

    chunk_size = _take_chunk_size(model, kwargs)
    if (kwargs.get("generation_config") or model.generation_config).use_cache is False:
        kwargs.setdefault("use_cache", True)  # some checkpoints keep this from their training
    replayer = Replayer(model, cache) if model.device.type == "cuda" else None

    @functools.wraps(model.forward)
    def forward(*positional: Any, **inputs: Any) -> Any:
        # A logits processor may call the model too, with a cache of its own.
        if positional or not any(value is cache for value in inputs.values()):
            return model.forward(*positional, **inputs)
        if replayer is not None and replayer.is_decode_step(inputs):
            return replayer.step(inputs)
        return _in_chunks(model.forward, _without_cached(inputs, cache), chunk_size)

    # A shallow copy shares the weights, and leaves the user's model as it is for other threads.
    stand_in = copy.copy(model)
    stand_in.forward = forward
    return stand_in.generate(*args, **kwargs)


def _take_chunk_size(model: Any, kwargs: dict[str, Any]) -> int | None:
    """Some versions of `generate()` feed cached tokens again when they chunk, so the chunking is done here."""
    config = kwargs.get("generation_config")
    size: int | None = kwargs.pop("prefill_chunk_size", None) or (config or model.generation_config).prefill_chunk_size
    if size is not None:
        require_int("prefill_chunk_size", size, 1)
        if config is None:
            kwargs["prefill_chunk_size"] = None
        else:
            kwargs["generation_config"] = copy.copy(config)
            kwargs["generation_config"].prefill_chunk_size = None
    return size


def _without_cached(inputs: dict[str, Any], cache: ModelCache) -> dict[str, Any]:
    """`generate()` feeds cached tokens again in assisted decoding, and when the whole prompt is cached."""
    ids, mask, positions = (inputs.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
    if ids is None or not 0 < cache.get_seq_length() <= ids.shape[1]:
        return inputs
    if not (mask.shape == ids.shape if mask is not None else positions is not None and not positions[..., 0].any()):
        return inputs
    if cache.get_seq_length() == ids.shape[1]:
        cache.crop(-1)  # the last token runs again, for its logits
    per_token = ("input_ids", "position_ids", "token_type_ids", "mm_token_type_ids")
    return inputs | {
        name: inputs[name][..., cache.get_seq_length() :] for name in per_token if inputs.get(name) is not None
    }


def _in_chunks(forward: Callable[..., Any], inputs: dict[str, Any], size: int | None) -> Any:
    tensors = {name for name, value in inputs.items() if isinstance(value, Tensor | dict)}
    name = "input_ids" if "input_ids" in tensors else "inputs_embeds"
    # Images belong to particular tokens, and a caller who wants every token's outputs needs one pass.
    is_text = tensors <= {name, "position_ids", "attention_mask"}
    wants_all = (
        inputs.get("logits_to_keep") != 1 or inputs.get("output_hidden_states") or inputs.get("output_attentions")
    )
    if size is None or not is_text or wants_all:
        return forward(**inputs)
    tokens, mask, positions = inputs[name].shape[1], inputs.get("attention_mask"), inputs.get("position_ids")
    for start in range(0, tokens, size):
        stop = min(start + size, tokens)
        part = {name: inputs[name][:, start:stop]}
        if mask is not None:
            part["attention_mask"] = mask[:, : mask.shape[1] - tokens + stop]
        if positions is not None:
            part["position_ids"] = positions[..., start:stop]
        output = forward(**inputs | part)
    return output
