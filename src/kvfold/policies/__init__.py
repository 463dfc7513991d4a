"""Eviction policies: a score for each token. `eviction` does the rest."""

from .auto import Auto
from .keydiff import KeyDiff
from .policy import Policy, require_policy
from .rkv import RKV
from .snapkv import SnapKV
from .streaming import Streaming
from .tokens import Queries, Tokens

# By the names that files and the command line use.
BUILT_IN: dict[str, type[Policy]] = {kind.__name__.lower(): kind for kind in (Auto, RKV, SnapKV, KeyDiff, Streaming)}

__all__ = ["BUILT_IN", "RKV", "Auto", "KeyDiff", "Policy", "Queries", "SnapKV", "Streaming", "Tokens", "require_policy"]
