"""What the host knows of each running request's exact tokens. All layers of a worker share it."""

from typing import NamedTuple

import numpy as np

from .memory import RECENT, SINKS


class Step(NamedTuple):
    """The requests of a step, in the order of its rows."""

    slots: np.ndarray
    quantized_end: np.ndarray  # before the step
    saves: np.ndarray  # the mask of those that may write sinks, which then go to their first block
    restores: np.ndarray  # the mask of those that arrive with a history, and take their sinks from its first block
    in_prompt: np.ndarray  # the mask of those that are still reading their prompt, or reading again after a preemption


class Slots:
    def __init__(self, count: int) -> None:
        # The slot that goes with each of vLLM's request indices. A request keeps its slot if its index changes.
        self.by_index = np.arange(count)
        # By slot. The ring has none of its request's tokens from before `quantized_end`.
        self.quantized_end = np.zeros(count, np.int32)
        self.sinks_to_come = np.zeros(count, np.int32)
        self.lacks_sinks = np.zeros(count, bool)
        # The length of its request's prompt, or 0 if every query must read every key.
        self.sparse_ends = np.zeros(count, np.int32)
        self.step: Step | None = None  # None in a dummy batch

    def add(self, index: int, length: int, old_index: int | None, sparse_end: int = 0) -> None:
        """Admit a request whose blocks hold `length` tokens. Without an `old_index`, its slot has another's tokens."""
        if old_index is None:
            slot = self.by_index[index]
            self.quantized_end[slot], self.lacks_sinks[slot] = length, length > 0
        else:
            self.by_index[[index, old_index]] = self.by_index[[old_index, index]]
        self.sinks_to_come[self.by_index[index]] = max(SINKS - length, 0)
        self.sparse_ends[self.by_index[index]] = sparse_end

    def begin_step(self, indices: np.ndarray, counts: np.ndarray, in_prompt: np.ndarray) -> Step:
        """Start a step for these requests. `counts` are the tokens that each brings, without drafts."""
        slots = self.by_index[indices]
        saves, restores = self.sinks_to_come[slots] > 0, self.lacks_sinks[slots]
        self.step = Step(slots, self.quantized_end[slots], saves, restores, in_prompt)
        self.sinks_to_come[slots] = (self.sinks_to_come[slots] - counts).clip(min=0)
        self.lacks_sinks[slots] = False
        return self.step

    def note_writes(self, slots: np.ndarray, ends: np.ndarray) -> None:
        """Record writes up to `ends`. Even a token that vLLM takes back, as a rejected draft, displaces the oldest."""
        self.quantized_end[slots] = np.maximum(self.quantized_end[slots], ends - RECENT)
