"""Layouts: which slot a token takes, and which tokens a query sees."""

from .contiguous import Growable, Layout, Ring, Static
from .paged import Paged, Pool
from .patterns import window_pattern

__all__ = ["Growable", "Layout", "Paged", "Pool", "Ring", "Static", "window_pattern"]
