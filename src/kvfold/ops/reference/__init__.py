"""The operations in plain PyTorch: the definition of each kernel, and the back end for any device."""

from .attention import attend_block, step
from .store import store
from .unpack import unpack

__all__ = ["attend_block", "step", "store", "unpack"]
