"""The operations as Triton kernels. Each has a twin of the same name in `ops.reference`."""

from .common import INTERPRETED
from .dense import attend_block
from .step import step
from .store import store
from .unpack import unpack

__all__ = ["INTERPRETED", "attend_block", "step", "store", "unpack"]
