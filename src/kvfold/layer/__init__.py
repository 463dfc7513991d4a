"""One attention layer's cache."""

from .changes import Mark, changing
from .conversion import convert
from .editing import Commit, plan_crop, plan_join, plan_prepare, plan_reorder
from .layer import KVLayer, read_at, require_fit
from .pooling import require_pages

__all__ = [
    "Commit",
    "KVLayer",
    "Mark",
    "changing",
    "convert",
    "plan_crop",
    "plan_join",
    "plan_prepare",
    "plan_reorder",
    "read_at",
    "require_fit",
    "require_pages",
]
