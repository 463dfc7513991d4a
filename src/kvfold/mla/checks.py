"""Refusals of bad arguments to the public functions, which take only the published layouts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import CacheError
from .record import V3, V4, Record

PAGE_SIZE = 64
BF16 = (torch.bfloat16,)
HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, *HALVES)
BYTES = (torch.uint8, torch.int8, torch.float8_e4m3fn)
INTEGERS = (torch.int32, torch.int64)


def tensor(name: str, x: object, dtypes: Sequence[torch.dtype], like: Tensor | None = None) -> None:
    if not isinstance(x, Tensor):
        raise CacheError(f"{name} must be a tensor, not {type(x).__name__}.")
    if x.dtype not in dtypes:
        raise CacheError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, not {x.dtype}.")
    if like is not None and x.device != like.device:
        raise CacheError(f"{name} is on device {x.device}, but the other tensors are on {like.device}.")


def shape(name: str, x: Tensor, **axes: int | None) -> None:
    """An axis of None may have any size."""
    if x.ndim != len(axes) or any(n is not None and n != size for n, size in zip(axes.values(), x.shape, strict=True)):
        wanted = ", ".join(axis if n is None else f"{axis}={n}" for axis, n in axes.items())
        raise CacheError(f"{name} must have shape [{wanted}], not {list(x.shape)}.")


def width(name: str, x: Tensor, *widths: int) -> None:
    if not x.ndim or x.shape[-1] not in widths:
        raise CacheError(f"{name} must have width {' or '.join(map(str, widths))}, but its shape is {list(x.shape)}.")


def integers(name: str, x: Tensor, like: Tensor, **axes: int | None) -> None:
    tensor(name, x, INTEGERS, like)
    shape(name, x, **axes)


def scales(record: Record, power_of_two: bool) -> None:
    if record.planar and not power_of_two:
        raise CacheError(
            f"Tokens of width {V4.width} take the {V4.nbytes}-byte layout, which needs power_of_two=True. "
            f"The {V3.nbytes}-byte layout takes width {V3.width}."
        )


def has_head_axis(x: Tensor) -> bool:
    return x.ndim > 2 and x.shape[-2] == 1


def pages(name: str, x: Tensor, record: Record) -> Tensor:
    """`x` as [pages, page_size, width], without a copy if it has at most those axes and one for the head."""
    if record.planar and (x.ndim != 4 or x.shape[2] != 1):
        raise CacheError(
            f"{name} has width {x.shape[-1]}, so it is in the {V4.nbytes}-byte layout, which needs whole pages of "
            f"shape [pages, page_size, 1, {x.shape[-1]}], not {list(x.shape)}."
        )
    if has_head_axis(x):
        x = x.squeeze(-2)
    while x.ndim < 3:
        x = x[None]
    return x.flatten(0, -3)


def records(name: str, x: Tensor, like: Tensor | None = None) -> tuple[Tensor, Record]:
    """The pages of a tensor of records, and their layout."""
    tensor(name, x, BYTES, like)
    width(name, x, V3.nbytes, V4.nbytes)
    record = V3 if x.shape[-1] == V3.nbytes else V4
    return pages(name, x, record), record


def pool(name: str, x: Tensor, like: Tensor | None = None) -> tuple[Tensor, Record]:
    """Records that slots refer to."""
    found = records(name, x, like)
    if x.ndim > 3 + has_head_axis(x):
        raise CacheError(f"{name} must be a pool of shape [pages, page_size, 1, {x.shape[-1]}], not {list(x.shape)}.")
    return found
