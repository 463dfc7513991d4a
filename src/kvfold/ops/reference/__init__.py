"""The operations in plain PyTorch: the definition of each kernel, and the back end for any device."""

from .attention import attend_segment, step, step_drawn
from .blocks import attend_blocks, draw_blocks, probe_blocks
from .compact import compact
from .digest import digest
from .draw import draw
from .fetch import fetch
from .remember import remember
from .rope import apply_rope
from .scores import alignment, last_similar, peak_weights, received
from .sketching import encode_sketch
from .store import store
from .unpack import unpack, unpack_flat, unpack_side

PREFERS_SDPA = True

__all__ = [
    "PREFERS_SDPA",
    "alignment",
    "apply_rope",
    "attend_blocks",
    "attend_segment",
    "compact",
    "digest",
    "draw",
    "draw_blocks",
    "encode_sketch",
    "fetch",
    "last_similar",
    "peak_weights",
    "probe_blocks",
    "received",
    "remember",
    "step",
    "step_drawn",
    "store",
    "unpack",
    "unpack_flat",
    "unpack_side",
]
