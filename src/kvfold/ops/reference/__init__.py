"""The operations in plain PyTorch: the definition of each kernel, and the back end for any device."""

from .attention import attend_segment, step, step_drawn, step_pooled
from .blocks import attend_blocks, draw_blocks, probe_blocks
from .compact import compact
from .digest import digest
from .draw import draw
from .fetch import fetch
from .fit import misfit
from .pooled import draw_pooled, store_sketched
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
    "draw_pooled",
    "encode_sketch",
    "fetch",
    "last_similar",
    "misfit",
    "peak_weights",
    "probe_blocks",
    "received",
    "remember",
    "step",
    "step_drawn",
    "step_pooled",
    "store",
    "store_sketched",
    "unpack",
    "unpack_flat",
    "unpack_side",
]
