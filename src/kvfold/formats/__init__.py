"""Formats: how a vector becomes bytes."""

from .format import NAMES, Format
from .rotary import Rotary

__all__ = ["NAMES", "Format", "Rotary"]
