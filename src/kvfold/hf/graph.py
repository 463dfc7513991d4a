"""Capture a model's decode step in a CUDA graph, and replay it."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .arguments import GENERATE_ONLY
from .cache import ModelCache
from .columns import changing_unless_refused
from .identity import adapter_settings, foreign_hooks
from .masks import PREFIX

_told: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def say_once(model: nn.Module, reason: str) -> None:
    if reason not in _told.setdefault(model, set()):
        _told[model].add(reason)
        warnings.warn(f"kvfold runs this model without a CUDA graph, because {reason}.", stacklevel=3)


@dataclass
class Recording:
    """Lives on the cache, and so must not refer to it: its memory would wait for the garbage collector."""

    key: object  # the weights' addresses, the adapters, the hooks and the step's arguments
    inputs: dict[str, Tensor]
    graph: torch.cuda.CUDAGraph | None = None
    epochs: list[int] = field(default_factory=list)
    output_type: Any = None
    outputs: dict[str, Any] = field(default_factory=dict)
    cache_field: str = ""


class Replayer:
    """Runs the decode steps of one `generate()` call. The first step of a kind is a warm-up, run eagerly."""

    def __init__(self, model: Any, cache: ModelCache, heeds_hooks: bool) -> None:
        """A replay calls no Python. With `heeds_hooks`, a model that has hooks runs eagerly instead."""
        self.model, self.cache, self.heeds_hooks = model, cache, heeds_hooks
        self.weights: list[int] = []
        self.adapters: list[object] = []
        self.is_off = self.has_begun = False

    def _inspect(self) -> None:
        """Walking the model takes milliseconds, which the first token need not wait for."""
        model, cache, parameters = self.model, self.cache, list(self.model.parameters())
        self.weights = [x.data_ptr() for x in (*parameters, *model.buffers())]
        self.adapters = [*adapter_settings(model), hooks := foreign_hooks(model)]
        if len({x.device for x in parameters}) > 1 or (getattr(model, "_tp_size", None) or 1) > 1:
            self._give_up("it spans several devices")
        elif cache._stock:
            self._give_up("it has recurrent layers")
        elif not cache._config._attn_implementation.startswith(PREFIX):
            self._give_up("it does its own attention")
        elif model.training:
            self._give_up("it is in training mode")
        elif hooks and self.heeds_hooks:
            self._give_up("it has forward hooks")

    def is_decode_step(self, inputs: dict[str, Any]) -> bool:
        """After the prompt, `generate()` adds only real tokens, so a step needs no mask."""
        has_begun, self.has_begun = self.has_begun, True
        if has_begun and not self.weights:
            self._inspect()
        ids = inputs.get("input_ids")
        return has_begun and not self.is_off and ids is not None and ids.shape[1] == 1

    def step(self, inputs: dict[str, Any]) -> Any:
        if inputs.get("position_ids") is None and self.cache._columns.mask is not None:
            self._give_up("it takes its positions from the padding mask")
            return self.model.forward(**inputs)
        maskless = {name: x for name, x in inputs.items() if name not in ("attention_mask", *GENERATE_ONLY)}
        tensors = {name: x for name, x in maskless.items() if isinstance(x, Tensor)}
        options = {name: x for name, x in maskless.items() if not isinstance(x, Tensor) and x is not self.cache}
        if not all(isinstance(x, bool | int | float | str | None) for x in options.values()):
            self._give_up("its steps take arguments that are not tensors")
            return self.model.forward(**inputs)
        shapes = {name: (x.shape, x.dtype) for name, x in tensors.items()}
        key = (self.weights, self.adapters, shapes, options, torch.is_autocast_enabled("cuda"))

        with torch.cuda.device(self.model.device):
            recording = self.cache._graph
            if recording is None or recording.key != key:
                with torch.inference_mode(False):
                    self.cache._graph = Recording(key, {name: x.clone() for name, x in tensors.items()})
                return self._warm_up(maskless)
            for name, x in tensors.items():
                recording.inputs[name].copy_(x)
            # `prepare` counts the token that only the replay writes.
            with changing_unless_refused(self.cache._columns.outer_mark):
                self.cache.prepare(1)
                epochs = [layer.store.epoch for layer in self.cache._columns.layers]
                if recording.epochs != epochs:
                    self._capture(recording, maskless | recording.inputs)
                    recording.epochs = epochs
                recording.graph.replay()
        self.cache.replays += 1
        outputs = tree_map_only(Tensor, Tensor.clone, recording.outputs)
        return recording.output_type(**outputs, **{recording.cache_field: self.cache})

    def _warm_up(self, inputs: dict[str, Any]) -> Any:
        """A real step that compiles the kernels, and shows what a capture could not survive."""
        columns, recording, self.cache._graph = self.cache._columns, self.cache._graph, None
        delegated, mode = columns.delegated, torch.cuda.get_sync_debug_mode()
        self.cache._publish_length()
        with _side_stream(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                self.cache._is_warming_up = True
                torch.cuda.set_sync_debug_mode("warn")
                output = self.model.forward(**inputs)
            finally:
                self.cache._is_warming_up = False
                torch.cuda.set_sync_debug_mode(mode)
        if columns.delegated != delegated:
            self._give_up("its steps go to the model's own attention")
        elif any("called a synchronizing" in str(warning.message) for warning in caught):
            self._give_up("its forward pass reads values from the GPU")
        else:
            self.cache._graph = recording
        return output

    def _capture(self, recording: Recording, inputs: dict[str, Any]) -> None:
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator at each capture.
        with _side_stream():
            graph.capture_begin(recording.graph.pool() if recording.graph else None, "thread_local")
            try:
                output = self.model.forward(**inputs)
            finally:
                graph.capture_end()
        recording.graph, recording.output_type = graph, type(output)
        recording.cache_field = next(name for name, x in output.items() if x is self.cache)
        recording.outputs = {name: x for name, x in output.items() if x is not self.cache}
        self.cache.captures += 1

    def _give_up(self, reason: str) -> None:
        self.is_off = True
        say_once(self.model, reason)


@cache
def _stream(device: int) -> torch.cuda.Stream:
    """One for each device, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _side_stream() -> Iterator[None]:
    main, side = torch.cuda.current_stream(), _stream(torch.cuda.current_device())
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)
