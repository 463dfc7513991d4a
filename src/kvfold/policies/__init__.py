"""Eviction policies: a score for each token. `eviction.selection` and `eviction` do the rest."""

from .auto import Auto
from .keydiff import KeyDiff
from .policy import Policy
from .rkv import RKV
from .snapkv import SnapKV
from .streaming import Streaming
from .tokens import Tokens

# By the names that files and the command line use.
BUILT_IN: dict[str, type[Policy]] = {kind.__name__.lower(): kind for kind in (Auto, RKV, SnapKV, KeyDiff, Streaming)}

__all__ = ["BUILT_IN", "RKV", "Auto", "KeyDiff", "Policy", "SnapKV", "Streaming", "Tokens"]
