"""How a call reaches a back end: the choice of one, and the opaque operator that a compiler sees."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar, cast

import torch

from .. import ops
from ..errors import CacheError

F = TypeVar("F", bound=Callable[..., Any])


def require_backend(name: str | None) -> None:
    """Latents have no Numba kernels: their attention is one large matrix product."""
    if name not in (None, "triton", "reference"):
        raise CacheError(f'Unknown backend {name!r} for a latent cache, which has "triton" and "reference".')


def choose(backend: str | None, device: torch.device) -> str:
    return ops.choose(backend or ("reference" if device.type == "cpu" else None), device)


def run(name: str, backend: str | None, device: torch.device, *arguments: Any) -> Any:
    with ops.running_on(device):
        return getattr(_load(choose(backend, device)), name)(*arguments)


@cache
def _load(name: str) -> ModuleType:
    return import_module(f"{__package__}.{name}")


def operator(fake: Callable[..., Any], *mutated: str) -> Callable[[F], F]:
    """Register an operator. Eager calls go round it, since its dispatch takes longer than these kernels run."""

    def register(function: F) -> F:
        opaque = torch.library.custom_op(f"kvfold::mla{function.__name__}", function, mutates_args=mutated)
        opaque.register_fake(fake)
        return cast(F, lambda *arguments: (opaque if torch.compiler.is_compiling() else function)(*arguments))

    return register
