"""Launch a kernel without Triton's inspection of every argument, which takes longer than a short kernel runs."""

from typing import Any, NamedTuple

import triton

from .common import FUSED, INTERPRETED

Grid = tuple[int, int, int]
_compiled: dict[tuple[Any, ...], Any] = {}


class Launched(NamedTuple):
    """A launch without its first arguments."""

    kernel: Any  # compiled
    device: int
    grid: Grid
    rest: tuple[Any, ...]

    def run(self, stream: int, *first: Any) -> None:
        """As Inductor launches: with no hooks, and so no metadata for them."""
        kernel, _, grid, rest = self
        kernel.run(*grid, stream, kernel.function, kernel.packed_metadata, None, None, None, *first, *rest)


class Launcher:
    """For kernels that begin with the same arguments, which are then inspected once."""

    def __init__(self, *shared: Any) -> None:
        self.shared = shared
        self.launched: list[Launched] = []  # none in the interpreter
        if not INTERPRETED:
            driver = triton.runtime.driver.active
            self.device, self.facts = driver.get_current_device(), _signature(shared, False)
            self.stream = driver.get_current_stream(self.device)

    def __call__(
        self, kernel: Any, grid: Grid, own: tuple[Any, ...], constants: tuple[Any, ...], **options: int
    ) -> None:
        """`kernel[grid](*shared, *own, *constants, **options)`. Its int arguments must be in `do_not_specialize`."""
        rest = (*own, *constants)
        if INTERPRETED:
            kernel[grid](*self.shared, *rest, **options)
            return
        key = (kernel.fn, self.device, constants, self.facts, _signature(own, False), *options.values())
        if is_new := _compiled.get(key) is None:  # Triton compiles it, and launches it
            _compiled[key] = kernel[grid](*self.shared, *rest, **options, **FUSED)
        self.launched.append(Launched(_compiled[key], self.device, grid, rest))
        if not is_new:
            self.launched[-1].run(self.stream, *self.shared)


def launch(kernel: Any, grid: Grid, arguments: tuple[Any, ...], constants: tuple[Any, ...], **options: int) -> None:
    Launcher()(kernel, grid, arguments, constants, **options)


def _signature(arguments: tuple[Any, ...], is_nested: bool) -> tuple[Any, ...]:
    """All that Triton specializes a kernel on. `do_not_specialize` does not reach into a tuple."""
    facts: list[Any] = []
    for x in arguments:  # `isinstance(x, Tensor)` is slow, so that is what remains
        if x is None:
            facts.append(None)
        elif (kind := type(x)) is int:
            facts.append((x == 1, x % 16 == 0, x < 2**31) if is_nested else x < 2**31)
        elif isinstance(x, tuple):
            facts.append(_signature(x, True))
        else:
            facts.append(kind if isinstance(x, (float, bool)) else (x.dtype, x.data_ptr() % 16 == 0))
    return tuple(facts)
