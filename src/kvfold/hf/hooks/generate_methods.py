"""Wrappers of the methods that `generate()` calls. They show a cache the whole prompt, which no forward pass sees.

Each replaces a method on one model instance. With another kind of cache, it only calls that method.
"""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from ...compat import transformers as private
from ...errors import CacheError, require_int
from ...layouts import Growable
from .. import prefill
from ..attention import interface, patching
from ..cache import ModelCache, cache_in
from ..model import inputs, rope
from ..model.description import NEED_ONE_PASS
from . import chunks, prompt_match

DEFAULT_ANSWER = 20  # the tokens that `generate()` adds if it is given no length
is_maskless_step = ContextVar("is_maskless_step", default=False)


class _Override:
    """One wrapped method. It can be pickled with its model."""

    def __init__(self, model: Any, decoder: Any, name: str, previous: Callable[..., Any] | None) -> None:
        # With a cycle, a deleted model's memory would wait for the garbage collector.
        self.model: Callable[[], Any] = weakref.ref(model)
        self.decoder: Callable[[], Any] = weakref.ref(decoder)
        self.name, self.previous = name, previous

    @property
    def __wrapped__(self) -> Any:
        """The method that was replaced, whose signature transformers reads."""
        model = self.model()
        return self.previous or getattr(type(model), self.name).__get__(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _OVERRIDES[self.name](self, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model(), self.decoder(), self.name, self.previous)


def install(model: nn.Module, decoder: nn.Module) -> None:
    for name in _OVERRIDES:
        if hasattr(type(model), name) and not isinstance(previous := vars(model).get(name), _Override):
            vars(model)[name] = _Override(model, decoder, name, previous)


def uninstall(module: nn.Module) -> None:
    """Remove the wrappers from one module, under any name: PEFT keeps a model's methods under its own."""
    for name, override in list(vars(module).items()):
        if isinstance(override, _Override):
            vars(module)[name] = override.__wrapped__
            if override.model() is module and override.previous is None:
                del vars(module)[name]


def _generation_config(override: _Override, /, *args: Any, **kwargs: Any) -> Any:
    """Note the call's settings. A cache that is passed outranks what a checkpoint's config says about caches."""
    config, arguments = override.__wrapped__(*args, **kwargs)
    if (cache := cache_in(kwargs)) is not None:
        model, call = override.model(), cache.state.call
        if "cache_implementation" not in kwargs:
            config.cache_implementation = None
        if "use_cache" not in kwargs:
            config.use_cache = True
        # Some versions of `generate()` feed cached tokens again when they chunk, so `kvfold.generate` does it instead.
        if call.is_running and config.prefill_chunk_size is not None and not model.config.is_encoder_decoder:
            require_int("prefill_chunk_size", config.prefill_chunk_size, 1)
            call.chunk_size, config.prefill_chunk_size = config.prefill_chunk_size, None
        call.config, call.copies = config, max(config.num_beams or 1, config.num_return_sequences or 1)
    return config, arguments


def _model_inputs(override: _Override, /, *args: Any, **kwargs: Any) -> Any:
    """Fit the cache to the prompt, before the model works out positions from the cache's length."""
    model, (tokens, name, arguments) = override.model(), override.__wrapped__(*args, **kwargs)
    if (cache := cache_in(arguments)) is not None and not model.config.is_encoder_decoder:
        prompt = tokens if name in ("input_ids", "inputs_embeds") else arguments.get("input_ids")
        current = prompt_match.fingerprint_of(model, override.decoder(), cache, prompt, arguments)
        state, call = cache.state, cache.state.call
        call.media_digest = inputs.digest_media(arguments)
        # Given only the new tokens, `generate()` still has a mask of them all.
        given = [x for x in (prompt, arguments.get("attention_mask")) if isinstance(x, Tensor) and x.ndim > 1]
        if not given:
            prompt_match.fit_to_prompt(model, cache, prompt, arguments, current)
            return tokens, name, arguments
        rows, end = len(given[0]) * call.copies, max(x.shape[1] for x in given)
        longest, was_empty = _longest(call.config, given[0].shape[1], end), not state.padded_length
        call.longest, whole = longest, prompt if prompt is not None and prompt.shape[1] == end else None
        if call.is_lent and any(isinstance(x.layout, Growable) and x.capacity > 2 * longest for x in cache.core):
            cache.reset()  # which frees the memory of a much longer call
        if was_empty:
            cache.make_room(rows, longest, whole, is_new_call=True)
        elif state.chooser is not None:
            state.chooser.require_fit(state, rows, longest)  # before any cached token is dropped
        if call.is_lent and call.prefixes is not None and prompt is not None:
            if state.padded_length:  # the command line's cache goes on from turn to turn
                prompt_match.fit_to_prompt(model, cache, prompt, arguments, current)
            prompt_match.adopt(cache, current)
            call.prefixes.restore(model, prompt, arguments)
        call.is_lent = False
        prompt_match.fit_to_prompt(model, cache, prompt, arguments, current)
        if not was_empty or state.room[1] < longest:
            cache.make_room(rows, longest, whole, is_new_call=True)
        state.prompt_end = call.prompt_length = end
        _choose_chunks(cache, rows, name, arguments)
    return tokens, name, arguments


def _longest(config: Any, given: int, end: int) -> int:
    """Return the most tokens that a call can come to hold. It is `given` the last of a prompt's `end` tokens."""
    # `max_length` counts the given tokens, unless it is transformers' default.
    answer = config.max_new_tokens or max((config.max_length or 0) - given, DEFAULT_ANSWER)
    return int(end + answer + (config.prompt_lookup_num_tokens or 0))


def _choose_chunks(cache: ModelCache, rows: int, name: str, arguments: dict[str, Any]) -> None:
    """Cut a prompt that one pass would not fit, unless the caller wants every token's outputs."""
    state, call, config = cache.state, cache.state.call, cache.state.call.config
    wants_all = config.output_hidden_states or config.output_attentions or arguments.get("logits_to_keep", 1) != 1
    if not call.is_running:  # the model's own `generate()` has one `Call` for all its calls
        call.chunk_size = None
    if wants_all:
        return
    if not NEED_ONE_PASS.isdisjoint(state.origin.fingerprint.conditions):
        return
    tensors = {key for key, x in arguments.items() if isinstance(x, Tensor | dict)}
    is_text = name == "input_ids" and tensors <= {"attention_mask"}
    if call.is_running:
        call.chunk_size = prefill.chunk_size(cache, rows, state.prompt_end, call.chunk_size)
    elif is_text and not state.padded_length and rope.length_limit(state.config) is None:  # `generate()` can cut that
        config.prefill_chunk_size = prefill.chunk_size(cache, rows, state.prompt_end, config.prefill_chunk_size)
    elif is_text and config.prefill_chunk_size is None:  # `_last_chunk` cuts it
        call.chunk_size = prefill.chunk_size(cache, rows, state.prompt_end)


def _decoder_inputs(override: _Override, /, *args: Any, **kwargs: Any) -> Any:
    """Reset an encoder-decoder's cache unless the call continues it. Whisper decodes many times in one call."""
    ids, arguments = override.__wrapped__(*args, **kwargs)
    if (cache := cache_in(arguments)) is not None:
        current = prompt_match.fingerprint_of(override.model(), override.decoder(), cache, ids, arguments)
        if not prompt_match.continues_decoder(override.decoder(), cache, ids, arguments, current):
            inputs.given_cache(arguments).reset()  # the cross-attention too
        prompt_match.adopt(cache, current)
        cache.reused_tokens = cache.state.padded_length
    return ids, arguments


def _step_inputs(override: _Override, /, *args: Any, **kwargs: Any) -> Any:
    """Keep the cache, emptied, where Phi-3 and its kin drop it to compute every key again for a longer context."""
    prepared = override.__wrapped__(*args, **kwargs)
    if (cache := cache_in(kwargs)) is None:
        return prepared
    if cache_in(prepared) is cache:
        call = cache.state.call
        is_cut_here = call.is_wrapped if call.is_running else call.chunk_size is not None
        return _last_chunk(override.model(), prepared, cache) if is_cut_here else prepared
    name = next(name for name in inputs.CACHE_NAMES if kwargs.get(name) is not None)
    if cache.get_seq_length():
        ids, per_token = args[0] if args else kwargs["input_ids"], ("attention_mask", "position_ids")
        is_whole = all(kwargs[x].shape[-1] == ids.shape[1] for x in per_token if kwargs.get(x) is not None)
        if not is_whole or kwargs.get("inputs_embeds") is not None or cache.state.history.media:
            raise CacheError(
                f"The model drops its cache after {cache.get_seq_length()} tokens, to compute them again, and "
                "generate() no longer has them all. reset() the cache, and pass the whole conversation."
            )
        kwargs[name].reset()
        cache.state.call.shift = None  # no cached tokens are left for the padding to follow
        prepared = override.__wrapped__(*args, **kwargs | {"next_sequence_length": None})
    return {key: x for key, x in prepared.items() if key not in inputs.CACHE_NAMES} | {name: kwargs[name]}


def _last_chunk(model: Any, prepared: dict[str, Any], cache: ModelCache) -> dict[str, Any]:
    """Run all new chunks but the last, for a call that does not go through `kvfold.generate`'s forward pass."""
    prepared = prompt_match.without_cached(prepared, cache)
    *parts, last = chunks.split(model.config, prepared, cache) if cache.state.call.shift is None else [prepared]
    for part in parts:
        model(**part)
    return last


def _padding_warning(override: _Override, /, *args: Any, **kwargs: Any) -> None:
    """Skip the search of GPT-2 and others for padding in ids without a mask, which would wait for the GPU."""
    if not is_maskless_step.get():
        override.__wrapped__(*args, **kwargs)


def _continuous_batching(override: _Override, /, *args: Any, **kwargs: Any) -> Any:
    """Give the model its own attention while `generate_batch` runs, which takes only names that it knows."""
    model, decoder = override.model(), override.decoder()
    if (ours := private.attention_name(decoder.config)) not in interface.REPLACED:
        return override.__wrapped__(*args, **kwargs)
    patching.set_implementation(model, decoder, interface.REPLACED[ours])
    try:
        manager = override.__wrapped__(*args, **kwargs)
    except BaseException:
        patching.set_implementation(model, decoder, ours)
        raise
    private.set_attention_after(manager, ours)
    return manager


_OVERRIDES: dict[str, Callable[..., Any]] = {
    private.GENERATION_CONFIG: _generation_config,
    private.MODEL_INPUTS: _model_inputs,
    private.DECODER_INPUTS: _decoder_inputs,
    "prepare_inputs_for_generation": _step_inputs,
    "warn_if_padding_and_no_attention_mask": _padding_warning,
    "init_continuous_batching": _continuous_batching,
}
