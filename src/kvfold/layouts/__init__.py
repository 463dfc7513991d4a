"""Layouts: which slot a token takes, and which tokens a query sees."""

from .allocator import Allocator
from .contiguous import Growable, Ring, Static
from .layout import Geometry, Layout, require_layout
from .paged import Paged, Pool
from .patterns import window_pattern

# By the names that files use. A paged layer is saved as a growable one.
SAVED: dict[str, type[Layout]] = {kind.__name__.lower(): kind for kind in (Growable, Ring, Static)}

__all__ = [
    "SAVED",
    "Allocator",
    "Geometry",
    "Growable",
    "Layout",
    "Paged",
    "Pool",
    "Ring",
    "Static",
    "require_layout",
    "window_pattern",
]
