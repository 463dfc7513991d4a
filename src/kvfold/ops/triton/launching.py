"""Launch a kernel without Triton's inspection of every argument, which takes longer than a short kernel runs."""

from typing import Any

import torch
import triton

from .common import FUSED, INTERPRETED

_compiled: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any, grid: tuple[int, int, int], arguments: tuple[Any, ...], constants: tuple[Any, ...], **options: int
) -> None:
    """`kernel[grid](*arguments, *constants, **options)`. Its int arguments must be in `do_not_specialize`."""
    if INTERPRETED:
        kernel[grid](*arguments, *constants, **options)
        return
    device = triton.runtime.driver.active.get_current_device()
    key = (kernel.fn, device, constants, _signature(arguments, False), *options.values())
    if (compiled := _compiled.get(key)) is not None:
        compiled[grid](*arguments, *constants)
    else:
        _compiled[key] = kernel[grid](*arguments, *constants, **options, **FUSED)


def _signature(arguments: tuple[Any, ...], is_nested: bool) -> tuple[Any, ...]:
    """All that Triton specializes a kernel on. `do_not_specialize` does not reach into a tuple."""
    facts: list[Any] = []
    for x in arguments:
        if x is None:
            facts.append(None)
        elif type(x) is int:
            facts.append((x == 1, x % 16 == 0, x < 2**31) if is_nested else x < 2**31)
        elif isinstance(x, torch.Tensor):
            facts.append((x.dtype, x.data_ptr() % 16 == 0))
        else:
            facts.append(_signature(x, True) if isinstance(x, tuple) else type(x))
    return tuple(facts)
