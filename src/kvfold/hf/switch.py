"""`enable` and `disable`: make one model's own `generate()` use kvfold, whoever calls it."""

import copy
import functools
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Self

from torch import nn
from transformers import PreTrainedModel

from ..compat.peft import uses_prompt_learning
from ..compat.transformers import is_tensor_parallel
from ..errors import CacheError, require_flag, require_int
from ..io.sizes import byte_count
from ..policies import Policy
from . import generation
from .attention import indexer, mla, patching
from .cache.encoder_decoder import EncoderDecoderModelCache
from .cache.model_cache import ModelCache, cache_in
from .cache.step_state import Call
from .factory import for_model
from .graphs import runner
from .hooks import forward_pass, running
from .model import validation
from .model.description import config_values
from .model.inputs import CACHE, given_cache
from .planner import FormatChoice
from .prefix_cache import PrefixCache, PrefixRequest, seed
from .prefix_cache.seeding import warn_of_missed

_switches: weakref.WeakSet["Switch"] = weakref.WeakSet()
AnyCache = ModelCache | EncoderDecoderModelCache


def enable(
    model: nn.Module,
    format: FormatChoice | None = None,
    policy: Policy | list[Policy | None] | None = None,
    *args: Any,
    prefix_cache: PrefixCache | int | str | None = None,
    prefill_chunk_size: int | None = None,
    compile: bool = False,
    **options: Any,
) -> "Switch":
    """Make `model.generate` use a packed cache and CUDA graphs, whoever calls it. It takes `for_model`'s arguments.

    ```python
    switch = kvfold.enable(model, "int4", prefix_cache="2GB")
    for _ in range(2):
        model.generate(ids, max_new_tokens=2)
    assert switch.last.reused_tokens == 299  # all of the prompt but its last token
    ```

    This changes one model, until `kvfold.disable(model)` or the end of a `with` block on the `Switch` that it returns.
    A caller's own cache, or `use_cache=False`, is respected.

    With `prefix_cache`, each call starts from the longest prefix of its prompt that an earlier call computed. It is a
    `PrefixCache`; or the limit of one on the model's device alone, in bytes or as a size.
    `prefill_chunk_size` serves the calls that give none; by default a prompt is cut only if one pass would not fit.
    `compile` is as in `kvfold.generate`.
    """
    store = prefix_cache if isinstance(prefix_cache, PrefixCache | None) else byte_count("prefix_cache", prefix_cache)
    require_flag("compile", compile)
    if prefill_chunk_size is not None:
        require_int("prefill_chunk_size", prefill_chunk_size, 1)
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner: Any = next((x for x in modules if isinstance(x, PreTrainedModel) and hasattr(type(x), "generate")), None)
    if inner is None:
        raise CacheError(f"enable takes a transformers model that has generate(), not {type(model).__name__}.")
    if store is not None and inner.config.is_encoder_decoder:
        raise CacheError("An encoder-decoder has no prefix to reuse: its encoder reads the whole prompt at once.")
    if isinstance(store, PrefixCache) and store.path is not None and is_tensor_parallel(inner):
        raise CacheError(
            "Under tensor parallelism every rank must reuse the same tokens, and a folder may lose one rank's alone. "
            "Leave disk and path out."
        )
    if store is not None:  # max_bytes="auto" must leave its room free. On a CPU, the host is the device.
        tiers = ("device", "host") if inner.device.type == "cpu" else ("device",)
        stored = store if isinstance(store, int) else sum(store.limits.get(name, 0) for name in tiers)
        reserved = options.get("reserved_bytes")
        options["reserved_bytes"] = stored + (byte_count("reserved_bytes", reserved) if reserved else 0)
    was_patched = forward_pass.is_watched(inner)
    switch = Switch(inner, ((format, policy, *args), options), store, compile, prefill_chunk_size)
    switch._empty_cache(inner)
    switch._outer = None if was_patched else weakref.ref(model)
    if isinstance(previous := vars(inner).get("generate"), _Generate):
        previous.switch._set_last(None)
        previous.switch._release_store()
        if not previous.switch._is_entered:  # no block will end and bring back the switches under it
            previous.previous = generation.without_switch(previous.previous)
    vars(inner)["generate"] = _Generate(switch, previous)
    return switch


def disable(model: nn.Module) -> None:
    """Undo `enable` and `for_model`, and leave no trace on the model. A model that has neither stays as it is.

    Calls that other threads are making finish first with their caches, but this does not wait for them.

    ```python
    kvfold.enable(model)
    kvfold.disable(model)
    ```
    """
    if not isinstance(model, nn.Module):
        raise CacheError(f"disable takes the model that was given to enable or for_model, not {type(model).__name__}.")
    for module in model.modules():
        for switch in [x for x in _switches if x._model() is module]:
            switch._turn_off()
    running.when_idle(model, functools.partial(_unpatch, model))


def _unpatch(model: nn.Module) -> None:
    for module in model.modules():
        forward_pass.unwatch(module)
        runner.forget(module)
        mla.restore(module)
        indexer.restore(module)
    patching.restore_attention(model)


class Switch:
    """What `enable` returns. As a context manager, it puts the model back as it was."""

    def __init__(
        self, model: Any, settings: tuple[tuple[Any, ...], dict[str, Any]], store: PrefixCache | int | None,
        compiles: bool, chunk_size: int | None,
    ) -> None:  # fmt: skip
        # With a cycle, a deleted model's memory would wait for the garbage collector.
        self._model, self._settings, self._compiles = weakref.ref(model), settings, compiles
        self._chunk_size = chunk_size
        self._given_store, self._store = store, PrefixCache(store) if isinstance(store, int) else store
        self._outer: weakref.ref[nn.Module] | None = None  # to disable at the end of a block
        self._empty: AnyCache | None = None  # each call's cache is a fork of it
        self._config: dict[str, Any] = {}  # of the text decoder, when that was made
        self._last: AnyCache | None = None
        self._is_reusable, self._is_on, self._lock = False, True, threading.Lock()
        self._is_entered = False
        self._seeds: tuple[bytes, ...] = ()  # their ids
        _switches.add(self)

    def __getstate__(self) -> tuple[Any, ...]:
        """Leave out the caches: a copy of the model starts with none, and with no prefixes in memory."""
        return self._is_on, self._model(), self._settings, self._given_store, self._compiles, self._chunk_size

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Switch.__init__(self, *state[1:])
        self._is_on = state[0]

    def __enter__(self) -> Self:
        self._is_entered = True
        return self

    def __exit__(self, *error: object) -> None:
        self._turn_off()
        if self._outer is not None and (model := self._outer()) is not None:
            disable(model)

    @property
    def last(self) -> ModelCache | EncoderDecoderModelCache | None:
        """The cache of the last call; None before the first, and after one that ran without kvfold."""
        with self._lock:
            return self._last

    @property
    def nbytes(self) -> int:
        """The memory of the stored prefixes, on the device and the host. It never passes their limits."""
        return 0 if self._store is None else self._store.nbytes

    def seed(self, cache: ModelCache) -> None:
        """Store a copy of a cache's tokens, so that every call whose prompt begins with them goes on from there.

        ```python
        document = kvfold.for_model(model, "int4")  # or from kvfold.load, compressed or not
        model(ids[:, :250], past_key_values=document)
        switch = kvfold.enable(model, "int4", prefix_cache="2GB")
        switch.seed(document)
        model.generate(ids, max_new_tokens=2)
        assert switch.last.reused_tokens == 250
        ```

        The cache must hold one sequence of this model, in the switch's format and with its policy.
        """
        if self._store is None or not self._is_on or (model := self._model()) is None:
            raise CacheError("seed needs a switch that is on, and was given a prefix_cache.")
        with generation.one_at_a_time:
            empty = self._empty_cache(model)
            assert isinstance(empty, ModelCache)  # `enable` gives an encoder-decoder no store
            self._seeds += (seed(self._store, empty, cache),)

    def flush(self) -> None:
        """Wait until the stored prefixes are on the disk. A normal exit does so too."""
        if self._store is not None:
            self._store.flush()

    def clear(self, disk: bool = True) -> dict[str, int]:
        """Free the last call's cache, and remove every stored prefix from memory and, with `disk`, from the folder.

        That includes the prefixes of other models and processes that share them. Return the bytes removed from each
        tier, such as `{"device": 1024, "disk": 4096}`.
        """
        self._set_last(None)
        self._seeds = ()
        return {} if self._store is None else self._store.clear(disk)

    def _release_store(self) -> None:
        """Finish its writes, and empty a store that only this switch has. A user's may serve another."""
        self.flush()
        if self._store is not None and self._store is not self._given_store:
            self._store.clear()

    def _empty_cache(self, model: Any) -> AnyCache:
        """Return the cache that each call's is a fork of. It is made anew if the model's config has changed."""
        if self._empty is None or config_values(self._empty.state.config) != self._config:
            self._set_last(None)
            self._empty = for_model(model, *self._settings[0], **self._settings[1])
            self._config = copy.deepcopy(config_values(self._empty.state.config))
        return self._empty

    def _turn_off(self) -> None:
        """Take our `generate` off the model. If someone has wrapped it since, it stays, and only passes calls on."""
        self._is_on, model = False, self._model()
        self._release_store()
        while isinstance(own := vars(model).get("generate") if model else None, _Generate) and not own.switch._is_on:
            del vars(model)["generate"]
            if own.previous is not None:
                vars(model)["generate"] = own.previous

    def _generate(self, previous: Callable[..., Any] | None, args: Any, kwargs: dict[str, Any]) -> Any:
        model: Any = self._model()
        if model is None:
            raise CacheError(
                "The model has been freed: after enable, its generate does not keep it alive. "
                "Keep the model in a variable for as long as you call it."
            )
        with running.on(model):
            return self._call(model, previous, args, kwargs)

    def _call(self, model: Any, previous: Callable[..., Any] | None, args: Any, kwargs: dict[str, Any]) -> Any:
        require_flag("compile", compiles := kwargs.pop("compile", False))
        given, compiles = cache_in(kwargs), compiles or self._compiles
        is_passing = not self._is_on or (given is not None and given.state.call.is_running)
        if is_passing or _has_other_cache(model, args, kwargs) or not _can_serve(model, given):
            if not is_passing:
                self._set_last(None)
            return (previous or type(model).generate.__get__(model))(*args, **kwargs)
        empty = self._empty_cache(model)
        with generation.taking_turns(model, (empty if given is None else given).core):
            if given is not None:
                self._set_last(given_cache(kwargs))
                call = Call(chunk_size=self._chunk_size)
                return generation.run(model, previous, args, kwargs, given, call, True, compiles)
            whole = self._lend(empty)
            cache = whole if isinstance(whole, ModelCache) else whole.self_attention_cache
            request = None if self._store is None else PrefixRequest(self._store, cache)
            call = Call(may_drop=True, is_lent=True, prefixes=request, chunk_size=self._chunk_size)
            output = generation.run(model, previous, args, kwargs | {CACHE: whole}, cache, call, True, compiles)
            self._set_last(whole, is_reusable=whole is cache)
            warn_of_missed(self._seeds, cache)
            return output

    def _lend(self, empty: AnyCache) -> AnyCache:
        """Return an empty cache. It has the memory and the graph of the last one, unless someone still holds that."""
        with self._lock:
            spare, last = (copy.copy(self._last), weakref.ref(self._last)) if self._is_reusable else (None, None)
            self._last, self._is_reusable = None, False  # which frees the last cache, if nobody else holds it
            if isinstance(spare, ModelCache) and last is not None and last() is None and _is_spare(spare, empty):
                spare.rewind()
                self._last = spare
            else:
                self._last = empty.fork()
            return self._last

    def _set_last(self, cache: AnyCache | None, is_reusable: bool = False) -> None:
        with self._lock:
            self._last, self._is_reusable = cache, is_reusable


class _Generate(generation.SwitchedGenerate):
    """Replaces `generate` on one model instance."""

    __name__ = "generate"

    def __init__(self, switch: Switch, previous: Callable[..., Any] | None) -> None:
        self.switch, self.previous = switch, previous

    @property
    def __wrapped__(self) -> Any:
        """The method that was replaced, whose signature callers read."""
        model: Any = self.switch._model()
        return self.previous or type(model).generate.__get__(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        previous = generation.without_switch(self.previous) if self.switch._is_on else self.previous
        return self.switch._generate(previous, args, kwargs)


def _is_spare(cache: ModelCache, empty: AnyCache) -> bool:
    """Tell whether nobody holds a part of a cache, such as `core`: none has more references than in the empty one."""

    def references(x: Any) -> list[int]:
        return [sys.getrefcount(part) for part in (x.core, x.state, x.layers, *x.core, *x.attention_layers)]

    return _is_like(cache, empty) and references(cache) == references(empty)


def _is_like(cache: ModelCache, empty: AnyCache) -> bool:
    """Tell whether a cache still has its settings. Whoever held it may have given it to `kvfold.convert`."""
    if cache.state.chooser is not None and cache.state.chooser.grows:  # it checks the layers itself
        return True
    return all((x.format, x.layout) == (y.format, y.layout) for x, y in zip(cache.core, empty.core, strict=True))


def _has_other_cache(model: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Tell whether the caller chose another cache, or none. What a pipeline copies from the config is no choice."""
    if given_cache(kwargs) is not None:
        return cache_in(kwargs) is None
    if kwargs.get("custom_generate") is not None:  # it may make its own, or count on an empty one
        return True
    config = args[1] if len(args) > 1 else kwargs.get("generation_config")

    def chosen(name: str) -> Any:
        given = getattr(config, name, None)
        return kwargs.get(name, None if given == getattr(model.generation_config, name, None) else given)

    return chosen("use_cache") is False or chosen("cache_implementation") is not None


def _can_serve(model: Any, given: ModelCache | None) -> bool:
    if uses_prompt_learning(model):
        reason = "PEFT's prompt learning adds tokens or a cache of its own"
    elif model.training and any(getattr(x, "gradient_checkpointing", False) for x in model.modules()):
        reason = "a model that trains with gradient checkpointing writes to no cache. Call model.eval() first"
    elif given is None and validation.has_own_loop(model):
        reason = f"{type(model).__name__} generates in a way of its own. Enable the text model inside it, if it has one"
    else:
        return True
    warnings.warn(f"generate() runs without kvfold, because {reason}.", stacklevel=5)
    return False
