"""Layouts: which slot a token takes, and which tokens a query sees."""

from .allocator import Allocator
from .contiguous import Growable, Ring, Static
from .layout import Geometry, Layout, require_layout
from .paged import PAGE_SIZES, Paged, Pool
from .patterns import by_layer, window_pattern

# By the names that files use. A paged layer is saved as a growable one.
SAVED: dict[str, type[Layout]] = {kind.__name__.lower(): kind for kind in (Growable, Ring, Static)}

__all__ = [
    "PAGE_SIZES",
    "SAVED",
    "Allocator",
    "Geometry",
    "Growable",
    "Layout",
    "Paged",
    "Pool",
    "Ring",
    "Static",
    "by_layer",
    "require_layout",
    "window_pattern",
]
