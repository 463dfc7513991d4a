"""The operations as Triton kernels. Each has a twin of the same name in `mla.reference`."""

from .attention import attend
from .copies import dequantize, store

__all__ = ["attend", "dequantize", "store"]
