"""Capture a model's decode step in a CUDA graph, and replay it. On a CPU, a compiled step stands in for the graph."""

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ...compat.peft import adapter_settings
from ...compat.torch import tree_map_only
from ...compat.transformers import attention_name, is_tensor_parallel
from ...errors import CacheError
from ...ops.state import MAX_DECODE_TOKENS
from ..cache.masks import PREFIX
from ..cache.model_cache import ModelCache
from ..cache.step_state import changing_unless_refused
from ..hooks.generate_methods import is_maskless_step
from ..model import recurrent
from ..model.inputs import GENERATE_ONLY
from .guards import SyncWatch, attributes_of, hooks_of
from .piecewise import CannotCompile, Program, take_apart
from .tracer import Tracer

GRAPH, COMPILING = "a CUDA graph", "compiling it"
DELEGATES = "its steps go to the model's own attention"
MOST_WARM_UPS = 3  # in one call, for steps of one length
MOST_PROGRAMS = 8  # of a model: one for each batch size and kind of step that it ran lately
# PyTorch notes for the whole process that a tracer is on, and two at once leave that set. Threads also compile once.
_tracing = threading.RLock()
_told: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
# None is for a step that could not be compiled.
_programs: weakref.WeakKeyDictionary[nn.Module, list[tuple[object, Program | None]]] = weakref.WeakKeyDictionary()


def warn_once(model: nn.Module, reason: str, *without: str) -> None:
    """Warn, once for each model and reason, that it runs `without` a graph or compiling."""
    message = f"kvfold runs this model without {' or '.join(without)}, because {reason.rstrip('.')}."
    if without and message not in _told.setdefault(model, set()):
        _told[model].add(message)
        warnings.warn(message, stacklevel=3)


def forget(model: nn.Module) -> None:
    _programs.pop(model, None)


@dataclass
class Recording:
    """One kind of decode step: its CUDA graph or compiled program, and the tensors that they read and write.

    The cache holds it, so it must not refer to the cache, whose memory would then wait for the garbage collector.
    """

    key: object  # the weights' addresses, the attributes, the adapters, the hooks and the step's arguments
    inputs: dict[str, Tensor]
    states: list[Tensor]  # of the recurrent layers
    valid: Tensor | None  # false makes a replay's token padding, which changes nothing
    program: Program | None = None
    graph: Any = None
    epochs: list[int | None] = field(default_factory=list)
    output_type: Any = None
    outputs: dict[str, Any] = field(default_factory=dict)
    cache_field: str = ""


class GraphRunner:
    """Runs the decode steps of one `generate()` call. The first step of a kind is a warm-up, run eagerly."""

    def __init__(self, model: Any, cache: ModelCache, heeds_hooks: bool, compiles: bool) -> None:
        """A replay calls no Python. With `heeds_hooks`, a model that has hooks runs eagerly instead."""
        self.model, self.cache, self.heeds_hooks, self.compiles = model, cache, heeds_hooks, compiles
        self.device: torch.device = next(model.parameters()).device
        self.is_cuda = self.device.type == "cuda"
        self.weights: list[Tensor] = []
        self.attributes: list[object] = []
        self.settings: list[object] = []
        self.is_off = self.has_begun = self.has_tried_mask = False
        self.warm_ups: Counter[int] = Counter()  # by the tokens of a step
        self.replayed: Recording | None = None  # by the last step

    def _inspect(self) -> None:
        """Note what a graph freezes of the model, or give up. It is slow, so the first token goes before it."""
        model, cache, parameters = self.model, self.cache, list(self.model.parameters())
        self.weights, hooks = [*parameters, *model.buffers()], hooks_of(model)
        self.attributes = attributes_of(model)
        self.settings = [[x.data_ptr() for x in self.weights], self.attributes, adapter_settings(model), hooks]
        if len({x.device for x in parameters}) > 1 or is_tensor_parallel(model):
            self.give_up("it spans several devices")
        elif any(layer.record_past for layer in cache.recurrent_layers):
            self.give_up("its recurrent layers keep their past for drafts")
        elif not attention_name(cache.state.config).startswith(PREFIX):
            self.give_up("it does its own attention")
        elif model.training:
            self.give_up("it is in training mode")
        elif hooks and (self.heeds_hooks or self.compiles):
            self.give_up("it has forward hooks")
        elif self.compiles and cache.attention_layers[0].is_indexed:
            warn_once(model, "its indexer reads more keys as the cache grows", COMPILING)
            self.compiles, self.is_off = False, not self.is_cuda
        elif self.compiles:  # a program outlives the cache, and so must notice more
            self.settings.append([(x.shape, x.dtype) for x in self.weights])

    def is_decode_step(self, inputs: dict[str, Any]) -> bool:
        """Tell whether `step` can run this pass. After the prompt, `generate()` adds only real tokens or drafts."""
        has_begun, self.has_begun, self.replayed = self.has_begun, True, None
        if has_begun and not self.weights:
            self._inspect()
        if not has_begun or self.is_off or (ids := inputs.get("input_ids")) is None:
            return False
        if (tokens := ids.shape[1]) == 1:
            return True
        evictors = [x.evictor for x in self.cache.core if x.evictor is not None]
        return (
            self.is_cuda
            and tokens <= MAX_DECODE_TOKENS
            and not self.cache.recurrent_layers
            and all(x.is_step(tokens) for x in evictors)
        )

    def step(self, inputs: dict[str, Any]) -> Any:
        """Run a decode step: warm up, or capture if the storage has moved, and replay. Return the model's output."""
        if inputs.get("position_ids") is None and self.cache.state.mask is not None:
            self.give_up("it takes its positions from the padding mask")
            return self.model.forward(**inputs)
        maskless, tensors, key = self.split_inputs(inputs)
        if key is None:
            self.give_up("its steps take arguments that are not tensors")
            return self.model.forward(**inputs)
        tokens = tensors["input_ids"].shape[1]
        with torch.cuda.device(self.device) if self.is_cuda else nullcontext():
            recording = self.cache.recordings.get(tokens)
            if recording is None or recording.key != key:
                self.warm_ups[tokens] += 1
                if self.warm_ups[tokens] > MOST_WARM_UPS:
                    self.give_up("its arguments change shape from step to step")
                    return self.model.forward(**inputs)
                return self._warm_up_or_mask(key, inputs, maskless, tensors)
            recording.key = key  # the same objects compare at once, where equal ones take as long as a short step
            for name, x in tensors.items():
                recording.inputs[name].copy_(x)
            recurrent.move_into(self.cache.recurrent_layers, recording.states)
            if not self.is_cuda:
                return self._run_eagerly(recording, maskless)
            # `prepare` counts the tokens that only the replay writes.
            with changing_unless_refused(self.cache.state.outer_mark):
                self.cache.prepare(tokens)
                if recording.epochs != (epochs := self.cache.state.epochs):
                    self._capture(recording, maskless)
                    recording.epochs = epochs
                if recording.valid is not None:  # an interrupt may have left it false
                    recording.valid.fill_(True)
                self.launch(recording)
                self.join()
        return self.output_of(recording)

    def split_inputs(self, inputs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor], object]:
        """Return a step's arguments without the mask, the tensors among them, and its recording's key or None."""
        maskless = {name: x for name, x in inputs.items() if name not in ("attention_mask", *GENERATE_ONLY)}
        # Qwen-VL and its kin pass the whole text's token types, which serve only to work out these positions.
        types, positions = inputs.get("mm_token_type_ids"), inputs.get("position_ids")
        if types is not None and positions is not None and positions.ndim == 3:
            maskless["mm_token_type_ids"] = types[:, -positions.shape[2] :]
        tensors = {name: x for name, x in maskless.items() if isinstance(x, Tensor)}
        options = {name: x for name, x in maskless.items() if not isinstance(x, Tensor) and x is not self.cache}
        if not all(isinstance(x, bool | int | float | str | None) for x in options.values()):
            return maskless, tensors, None
        shapes = [(name, x.shape, x.dtype) for name, x in tensors.items()]
        autocast = torch.is_autocast_enabled(self.device.type) and torch.get_autocast_dtype(self.device.type)
        return maskless, tensors, (self.settings, shapes, options, autocast)

    def launch(self, recording: Recording) -> None:
        """Replay on a stream of its own, so that the host can still read what came before."""
        stream = _stream(self.device, "replay")
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            recording.graph.replay()

    def join(self) -> None:
        torch.cuda.current_stream(self.device).wait_stream(_stream(self.device, "replay"))

    def output_of(self, recording: Recording) -> Any:
        """Return the output of a replay that the cache has counted."""
        self.replayed = recording
        self.cache.replays += 1
        self.cache.compiled_steps += recording.program is not None
        outputs = tree_map_only(Tensor, Tensor.clone, recording.outputs)
        return recording.output_type(**outputs, **{recording.cache_field: self.cache})

    def _warm_up_or_mask(
        self, key: object, inputs: dict[str, Any], maskless: dict[str, Any], tensors: dict[str, Tensor]
    ) -> Any:
        """Warm up, unless the step needs the mask: the model's own attention does, and some models invent one."""
        state = self.cache.state
        length, delegated = state.padded_length, state.delegated
        if state.mask is not None and delegated and not self.has_tried_mask:  # often only the prompt is delegated
            self.has_tried_mask, output = True, self.model.forward(**inputs)
            if state.delegated != delegated:
                self.give_up(DELEGATES)
            return output
        try:
            with _tracing if self.compiles else nullcontext():
                return self._warm_up(key, maskless, tensors)
        except CacheError:
            if state.padded_length != length or state.mark.depth or self.cache.recurrent_layers:
                raise
        output = self.model.forward(**inputs)  # any other refusal comes again
        self.give_up("its steps need the padding mask")
        return output

    def _warm_up(self, key: object, inputs: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
        """Run a real step, which compiles the kernels and shows what a capture could not survive."""
        cache, state, (batch, tokens) = self.cache, self.cache.state, tensors["input_ids"].shape
        cache.recordings.pop(tokens, None)
        with torch.inference_mode(False):
            own = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
            valid = own["input_ids"].new_ones(batch, 1, dtype=torch.bool) if self.is_cuda and tokens == 1 else None
            recording = Recording(key, own, [x.clone() for x in recurrent.tensors(cache.recurrent_layers)], valid)
        recurrent.move_into(cache.recurrent_layers, recording.states)
        cache.publish_length()
        known = [program for other, program in _programs.get(self.model, ()) if other == key]
        recording.program = known[0] if known else None
        is_new = self.compiles and tokens == 1 and not known
        tracer = Tracer(self._read_only(recording), recording.states) if is_new else None
        delegated = state.delegated
        with self._recording(recording), SyncWatch(self.is_cuda) as watch:
            state.warm_up = (watch,) if tracer is None else (watch, tracer)
            with tracer.watching() if tracer else nullcontext():
                output = self._run_eagerly(recording, inputs)
        if state.delegated != delegated:
            self.give_up(DELEGATES)
        elif watch.has_synchronized:
            self.give_up("its forward pass reads values from the GPU")
        elif not recurrent.are_in(cache.recurrent_layers, recording.states):
            self.give_up("it replaces its recurrent state at each step")
        elif attributes_of(self.model) != self.attributes:
            self.give_up("its forward pass changes the model's own attributes")
        else:
            if tracer is not None:
                self._compile(recording, tracer, output)
            self.is_off = not self.is_cuda and recording.program is None
            if not self.is_off:
                cache.recordings[tokens] = recording
        return output

    def _compile(self, recording: Recording, tracer: Tracer, output: Any) -> None:
        has_attributes = tracer.has_attributes  # not those that the output only passes on, such as `rope_deltas`
        try:
            recording.program = Program(tracer, output, recording.states, self.cache, self.device)
        except CannotCompile as reason:
            warn_once(self.model, str(reason), COMPILING)
        if recording.program is None or not has_attributes:
            _programs[self.model] = [(recording.key, recording.program), *_programs.get(self.model, ())][:MOST_PROGRAMS]

    def _run_eagerly(self, recording: Recording, inputs: dict[str, Any]) -> Any:
        """Run one step without a CUDA graph, and update the cache's length."""
        if recording.program is None:
            return self.model.forward(**inputs | recording.inputs)
        state = self.cache.state
        self.cache.publish_length()
        if recording.states:
            state.open_recurrence(recording.inputs["input_ids"].shape, None)
        output = self._run_program(recording.program, recording)
        if recording.states:
            state.close_recurrence()
        self.cache.compiled_steps += 1
        return output

    def _run_program(self, program: Program, recording: Recording) -> Any:
        def attend(layer: int, *arguments: Any) -> Tensor:
            return self.cache.attention_layers[layer].attend_eagerly(*arguments)

        return program.step([*self._read_only(recording), *recording.states], attend, self.cache)

    def _read_only(self, recording: Recording) -> list[Any]:
        return [*self.weights, *recording.inputs.values(), self.cache.length_on_device]

    def _capture(self, recording: Recording, inputs: dict[str, Any]) -> None:
        """Capture the step in a new CUDA graph."""
        graph, program = torch.cuda.CUDAGraph(), recording.program
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator at each capture.
        with self._recording(recording):
            graph.capture_begin(recording.graph.pool() if recording.graph else None, "thread_local")
            try:
                inputs = inputs | recording.inputs
                output = self.model.forward(**inputs) if program is None else self._run_program(program, recording)
            finally:
                graph.capture_end()
        recording.graph = graph
        recording.output_type, recording.cache_field, recording.outputs = take_apart(output, self.cache)
        self.cache.captures += 1

    @contextmanager
    def _recording(self, recording: Recording) -> Iterator[None]:
        """Set up a warm-up or a capture. Autocast's cached copies of the weights would be freed under the graph."""
        state, was_caching = self.cache.state, torch.is_autocast_cache_enabled()
        with _side_stream(self.device) if self.is_cuda else nullcontext():
            try:
                torch.set_autocast_cache_enabled(False)
                is_maskless_step.set(True)
                state.replay_valid = recording.valid
                yield
            finally:
                torch.set_autocast_cache_enabled(was_caching)
                is_maskless_step.set(False)
                state.warm_up, state.replay_valid = (), None

    def give_up(self, reason: str) -> None:
        self.is_off = True
        warn_once(self.model, reason, *[GRAPH] * self.is_cuda, *[COMPILING] * self.compiles)


@cache
def _stream(device: torch.device, use: str) -> torch.cuda.Stream:
    """Return one stream for each device and use, because cuBLAS keeps a workspace for each that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _side_stream(device: torch.device) -> Iterator[None]:
    main, side = torch.cuda.current_stream(), _stream(device, "capture")
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)
