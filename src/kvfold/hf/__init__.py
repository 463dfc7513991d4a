"""The adapter to transformers."""

from .generation import generate
from .model import for_model

__all__ = ["for_model", "generate"]
