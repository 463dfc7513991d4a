"""`kvfold.generate`: the model's own `generate()`, over a forward pass that replays its decode steps."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..errors import CacheError, require_int
from .arguments import CACHE
from .cache import ModelCache
from .graph import Replayer, say_once
from .identity import rope_limit
from .inputs import CACHE_NAMES, cache_in


def generate(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`model.generate(...)`, with the same arguments and results, replaying decode steps from a CUDA graph.

    The cache keeps what it shares with the start of the prompt, and drops the rest. Without a cache from
    `for_model` this is plain `generate()`. A model that cannot be captured runs eagerly, with one warning.
    """
    if (cache := cache_in(kwargs)) is None:
        return model.generate(*args, **kwargs)  # type: ignore[operator]
    given = [kwargs.pop(name, None) for name in CACHE_NAMES]
    kwargs[CACHE] = next(x for x in given if x is not None)  # under the name that this transformers prefers
    path, inner = next(((n, x) for n, x in model.named_modules() if isinstance(x, PreTrainedModel)), ("", model))
    is_decoder_only = kwargs[CACHE] is cache
    is_cuda = next(model.parameters()).is_cuda
    if is_cuda and (path or not is_decoder_only):
        say_once(model, "it is wrapped" if is_decoder_only else "it is an encoder-decoder")
    stand_in: Any = model
    if is_decoder_only:
        replayer = Replayer(inner, cache) if is_cuda and not path else None
        stand_in = _with_forward(model, path, _forward(inner, cache, replayer, _take_chunk_size(model, kwargs)))
    try:
        cache._call.may_drop = True
        output = stand_in.generate(*args, **kwargs)
    finally:
        cache._call.may_drop = False
    if not cache.get_seq_length():
        raise CacheError("The model's generate() did not use the cache that it was given. Use the stock cache.")
    return output


def _forward(model: Any, cache: ModelCache, replayer: Replayer | None, chunk_size: int | None) -> Callable[..., Any]:
    @functools.wraps(model.forward)
    def forward(*positional: Any, **inputs: Any) -> Any:
        # A logits processor may call the model too, with a cache of its own.
        if positional or not any(value is cache for value in inputs.values()):
            return model.forward(*positional, **inputs)
        if replayer is not None and replayer.is_decode_step(inputs):
            return replayer.step(inputs)
        if chunk_size is None:
            return model.forward(**_without_cached(inputs, cache))
        return _in_chunks(model.forward, _without_cached(inputs, cache), chunk_size, cache)

    return forward


def _with_forward(model: nn.Module, path: str, forward: Callable[..., Any]) -> Any:
    """A shallow copy whose module at `path` has this `forward`. The user's model stays as it is for other threads."""
    name, _, rest = path.partition(".")
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), _compiled_call_impl=None)
    if path:
        vars(twin)["_modules"] = model._modules | {name: _with_forward(model.get_submodule(name), rest, forward)}
    else:
        vars(twin)["forward"] = forward
    return twin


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
    """`generate()` feeds cached tokens again in assisted decoding."""
    ids, mask, positions = (inputs.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
    if ids is None or not 0 < cache.get_seq_length() < ids.shape[1]:
        return inputs
    if not (mask.shape == ids.shape if mask is not None else positions is not None and not positions[..., 0].any()):
        return inputs
    per_token = ("input_ids", "position_ids", "token_type_ids", "mm_token_type_ids")
    return inputs | {
        name: inputs[name][..., cache.get_seq_length() :] for name in per_token if inputs.get(name) is not None
    }


def _in_chunks(forward: Callable[..., Any], inputs: dict[str, Any], size: int, cache: ModelCache) -> Any:
    tensors = {name for name, value in inputs.items() if isinstance(value, Tensor | dict)}
    name = "input_ids" if "input_ids" in tensors else "inputs_embeds"
    # Images belong to particular tokens, and a caller who wants every token's outputs needs one pass.
    is_text = tensors <= {name, "position_ids", "attention_mask"}
    wants_all = (
        inputs.get("logits_to_keep") != 1 or inputs.get("output_hidden_states") or inputs.get("output_attentions")
    )
    if not is_text or wants_all:
        return forward(**inputs)
    tokens, mask, positions = inputs[name].shape[1], inputs.get("attention_mask"), inputs.get("position_ids")
    # A pass that stops short of a model's rotary limit would give its keys the frequencies of a short text.
    within = (rope_limit(cache._config) or 0) - cache.get_seq_length()
    first = max(size, within + 1) if tokens > within else size
    for start, stop in itertools.pairwise([0, *range(first, tokens, size), tokens]):
        part = {name: inputs[name][:, start:stop]}
        if mask is not None:
            part["attention_mask"] = mask[:, : mask.shape[1] - tokens + stop]
        if positions is not None:
            part["position_ids"] = positions[..., start:stop]
        output = forward(**inputs | part)
    return output
