"""The adapter to transformers."""

from .calibration import calibrate
from .compression import compress
from .generation import generate
from .model import for_model
from .profile import Profile

__all__ = ["Profile", "calibrate", "compress", "for_model", "generate"]
