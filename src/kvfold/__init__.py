"""A KV cache for PyTorch whose format and layout are independent choices."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cache import Cache
    from .conversion import convert
    from .errors import CacheError
    from .formats import Format, Rotary
    from .hf import for_model, generate
    from .layer import KVLayer
    from .layouts import Growable, Ring, Static
    from .loading import load
    from .ops.update_cache import update_cache

__all__ = [
    "Cache",
    "CacheError",
    "Format",
    "Growable",
    "KVLayer",
    "Ring",
    "Rotary",
    "Static",
    "convert",
    "for_model",
    "generate",
    "load",
    "update_cache",
]

# Names load on first use, so that importing the package, or asking the command for help, needs no torch.
_HOMES = {
    "cache": ("Cache",),
    "conversion": ("convert",),
    "errors": ("CacheError",),
    "formats": ("Format", "Rotary"),
    "hf": ("for_model", "generate"),
    "layer": ("KVLayer",),
    "layouts": ("Growable", "Ring", "Static"),
    "loading": ("load",),
    "ops.update_cache": ("update_cache",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = value = getattr(import_module(f"{__name__}.{home}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
