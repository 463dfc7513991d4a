"""The adapter to transformers."""

from .calibration import calibrate
from .compression import compress
from .evaluation import evaluate
from .generation import generate
from .model import for_model
from .packing import pack
from .profile import Profile
from .switch import disable, enable

__all__ = ["Profile", "calibrate", "compress", "disable", "enable", "evaluate", "for_model", "generate", "pack"]
