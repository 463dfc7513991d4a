"""The operations for a CPU. Those that are large matrix products or copies are PyTorch's, which is as fast there."""

from ..reference import (
    alignment,
    apply_rope,
    attend_blocks,
    attend_segment,
    compact,
    draw_blocks,
    draw_pooled,
    encode_sketch,
    fetch,
    last_similar,
    misfit,
    peak_weights,
    probe_blocks,
    received,
    remember,
    step_pooled,
    store_sketched,
    unpack_flat,
)
from .digest import digest
from .operations import step, store, unpack, unpack_side
from .sparse import draw, step_drawn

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
