"""One attention layer's cache: a `KVLayer` owns a store and, if it has a policy, an evictor."""

from .changes import Mark, changing
from .conversion import convert
from .editing import Commit, plan_crop, plan_join, plan_reorder
from .kind import LayerKind, LayerSpec
from .layer import KVLayer, read_at, require_fit
from .offloaded import require_host, require_join, require_reorder
from .sparsity import Sparse
from .writing import is_ready, plan_prepare, require_pages

__all__ = [
    "Commit",
    "KVLayer",
    "LayerKind",
    "LayerSpec",
    "Mark",
    "Sparse",
    "changing",
    "convert",
    "is_ready",
    "plan_crop",
    "plan_join",
    "plan_prepare",
    "plan_reorder",
    "read_at",
    "require_fit",
    "require_host",
    "require_join",
    "require_pages",
    "require_reorder",
]
