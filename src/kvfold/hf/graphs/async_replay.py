"""Launch the next replay before the host reads this step's stop flag, so that the GPU never waits for Python.

`generate()` keeps its own loop, and so its sampling, streaming and stopping. The launch comes from its stopping
criteria, which see the new token first. If generation has ended, a flag on the device masks the extra step, so it
stores nothing.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList
from transformers.generation.configuration_utils import GenerationMode

from ...compat.transformers import STOPPING_CRITERIA
from ...errors import CacheError
from ...layer import changing, is_ready
from .runner import GraphRunner, Recording

# Arguments of `generate()` with which it may ask its criteria about tokens that it has not chosen.
OTHER_LOOPS = ("assistant_model", "custom_generate")


class AsyncReplay:
    """Launches the replays of one `generate()` call one step ahead, on inputs that it guesses."""

    def __init__(self, runner: GraphRunner) -> None:
        self.runner, self.cache, self.state = runner, runner.cache, runner.cache.state
        self.finished: Tensor | None = None  # for each sequence
        self.guessed: Recording | None = None  # whose inputs are those that the next step should have
        self.is_launched = self.is_off = False
        self.is_trusted = False  # a model may make its inputs in another way, so the first guess is only checked

    def stopping_criteria(self, *args: Any, **kwargs: Any) -> StoppingCriteriaList:
        criteria: StoppingCriteriaList = getattr(self.runner.model, STOPPING_CRITERIA)(*args, **kwargs)
        if self.state.call.config.get_generation_mode() not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            return criteria
        return _LaunchingCriteria(criteria, self)

    def launch_next(self, ids: Tensor, done: Tensor, max_length: int | None) -> None:
        """Guess the next step's inputs, and launch it. `ids` end with the new token, and `done` is the stop flag."""
        self.finished = done if self.finished is None else self.finished | done
        recording, self.runner.replayed = self.runner.replayed, None
        if recording is None or recording.valid is None or self.is_off or ids.shape[1] == max_length:
            return
        if ids[:, -1:].shape != recording.inputs["input_ids"].shape:
            return
        for name, x in recording.inputs.items():
            if name == "input_ids":
                x.copy_(ids[:, -1:])
            elif name.endswith(("position_ids", "cache_position")):
                x.add_(1)
        self.guessed = recording
        if not self.is_trusted or not self._is_routine(recording):
            return
        if self.cache.recurrent_layers and self.finished.all():  # they take no mask, so they wait for the flag
            return
        self.cache.publish_length()
        changing(self.state.ahead_mark).__enter__()
        torch.logical_not(self.finished.all().expand_as(recording.valid), out=recording.valid)
        self.runner.launch(recording)
        self.is_launched = True

    def claim(self, inputs: dict[str, Any]) -> Any:
        """Return the output of the step with these inputs, if it is under way already, and otherwise None."""
        if (recording := self.guessed) is None:
            return None
        _, tensors, key = self.runner.split_inputs(inputs)
        # These wait for the last step's token, and not for the replay.
        self.is_trusted = key == recording.key and all(torch.equal(x, recording.inputs[n]) for n, x in tensors.items())
        self.is_off = not self.is_trusted
        if not self._count_launched():
            return None
        if self.is_trusted:
            return self.runner.output_of(recording)
        under_way, self.state.open = self.state.open, None  # a crop takes an open pass for one that was cut short
        try:
            self.cache.crop(-1)
        finally:
            self.state.open = under_way
        return None

    def finish(self) -> None:
        """Take back a step that an error left running ahead. A cache that cannot drop its token keeps it."""
        recording = self.guessed
        self.runner.join()  # an interrupt may have come between a launch and its join
        if self.is_launched and recording is not None and self._count_launched():
            with changing(self.state.mark):
                self.state.history.write(self.state.padded_length - 1, recording.inputs["input_ids"])
            with suppress(CacheError):
                self.cache.crop(-1)

    def _count_launched(self) -> bool:
        """Count the token of the step ahead. Return whether there was one, and it was stored."""
        recording, is_launched, self.guessed, self.is_launched = self.guessed, self.is_launched, None, False
        if not is_launched or recording is None or recording.valid is None:
            return False
        is_stored = bool(recording.valid[0, 0])
        self.runner.join()
        if is_stored:
            self.cache.prepare(1)
        else:
            recording.valid.fill_(True)
        changing(self.state.ahead_mark).__exit__(None)
        return is_stored

    def _is_routine(self, recording: Recording) -> bool:
        """Tell whether the step needs nothing from the host: no growth, page, eviction or refusal."""
        state = self.state
        has_room = all(most is None or state.padded_length < most for most in (state.max_tokens, state.reach))
        return has_room and all(map(is_ready, state.layers)) and recording.epochs == state.epochs


class _LaunchingCriteria(StoppingCriteriaList):
    def __init__(self, criteria: StoppingCriteriaList, replay: AsyncReplay) -> None:
        super().__init__(criteria)
        self.replay = replay

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        done = super().__call__(input_ids, scores, **kwargs)
        self.replay.launch_next(input_ids, done, self.max_length)
        return done
