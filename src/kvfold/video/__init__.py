"""A cache of fixed size for video that is denoised a chunk at a time."""

from .cache import ChunkCache
from .layer import ChunkLayer
from .policies import Compress, Roll
from .wan import run_wan

__all__ = ["ChunkCache", "ChunkLayer", "Compress", "Roll", "run_wan"]
