"""Notice when kernels compile, so that a command can say so and a clock can leave it out."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch


class StepClock:
    """Times the steps between its ticks, but for those in which a kernel was compiled or read from disk."""

    def __init__(self, on_compile: Callable[[], None] = lambda: None) -> None:
        self.on_compile, self.builds = on_compile, 0
        self.ticks: list[tuple[float, int]] = []

    def tick(self) -> None:
        self.ticks.append((time.perf_counter(), self.builds))

    @property
    def steps_per_second(self) -> float | None:
        """None if no step was free of compiling."""
        steps = [end - start for (start, before), (end, after) in itertools.pairwise(self.ticks) if before == after]
        return len(steps) / sum(steps) if steps else None

    @contextmanager
    def watching(self, device: torch.device) -> Iterator[None]:
        compiler, listening = ("triton", _triton) if device.type == "cuda" else ("numba", _numba)
        if find_spec(compiler) is None:
            yield
        else:
            with listening(self._note):
                yield

    def _note(self, is_compiled: bool) -> None:
        self.builds += 1
        if is_compiled:
            self.on_compile()


@contextmanager
def _numba(note: Callable[[bool], None]) -> Iterator[None]:
    from numba.core import event

    class Listener(event.Listener):
        def on_start(self, started: Any) -> None:
            note(started.kind == "numba:compile")

        def on_end(self, ended: Any) -> None:
            pass

    # Reading a kernel from the disk cache takes only the lock.
    with event.install_listener("numba:compile", Listener()), event.install_listener("numba:compiler_lock", Listener()):
        yield


@contextmanager
def _triton(note: Callable[[bool], None]) -> Iterator[None]:
    from triton import knobs

    outer = knobs.compilation.listener

    def listener(**facts: Any) -> None:
        note(not facts["cache_hit"])
        if outer is not None:
            outer(**facts)

    knobs.compilation.listener = listener
    try:
        yield
    finally:
        knobs.compilation.listener = outer
