"""Launch a kernel without Triton's inspection of every argument, which takes longer than a short kernel runs."""

from typing import Any

import torch

from ..state import State
from .common import INTERPRETED, Strided

_compiled: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any, grid: tuple[int, int, int], arguments: tuple[Any, ...], constants: tuple[Any, ...], **options: int
) -> None:
    """`kernel[grid](*arguments, *constants, **options)`. Its int arguments must be in `do_not_specialize`."""
    key = (kernel.fn, constants, *map(_signature, arguments), *options.values())
    if (compiled := _compiled.get(key)) is not None:
        compiled[grid](*arguments, *constants)
        return
    compiled = kernel[grid](*arguments, *constants, **options)
    if not INTERPRETED:
        _compiled[key] = compiled


def _signature(x: Any) -> object:
    """All that Triton specializes a kernel on."""
    kind = type(x)
    if kind is int:
        return x < 2**31
    if kind is Strided:
        return _signature(x.data), *[(n == 1, n % 16 == 0, n < 2**31) for n in x[1:]]
    if kind is State:  # its tensors are whole allocations, and their dtypes follow from the spec and these
        codes, exact = x.k.codes, x.k.exact
        return codes.get_device(), codes.dtype, None if exact is None else exact.dtype, x.paging is None
    return (x.dtype, x.data_ptr() % 16 == 0) if isinstance(x, torch.Tensor) else kind
