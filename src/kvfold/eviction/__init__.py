"""Eviction: when it is due, what it records, which tokens survive, and moving them."""

from .evictor import Evictor

__all__ = ["Evictor"]
