"""The prefix store: the state of earlier calls, from which a later call with the same beginning goes on."""

from .states import State
from .store import PrefixStore
from .visit import Visit

__all__ = ["PrefixStore", "State", "Visit"]
