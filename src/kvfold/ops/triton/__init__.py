"""The operations as Triton kernels. Each has a twin of the same name in `ops.reference`."""

from .block_attention import attend_blocks
from .block_draw import draw_blocks, probe_blocks
from .common import INTERPRETED
from .compact import compact
from .dense import attend_segment
from .digest import digest
from .draw import draw
from .drawn import step_drawn
from .fetch import fetch
from .fit import misfit
from .peaks import peak_weights
from .pooled_draw import draw_pooled
from .pooled_step import step_pooled
from .received import received
from .remember import remember
from .rope import apply_rope
from .similarity import alignment, last_similar
from .sketching import encode_sketch
from .step import step
from .store import store, store_sketched
from .unpack import unpack, unpack_flat, unpack_side

PREFERS_SDPA = False

__all__ = [
    "INTERPRETED",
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
