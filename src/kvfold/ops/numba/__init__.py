"""The operations for a CPU. Those that are large matrix products or copies are PyTorch's, which is as fast there."""

from ..reference import (
    alignment,
    apply_rope,
    attend_blocks,
    attend_segment,
    compact,
    draw_blocks,
    encode_sketch,
    fetch,
    last_similar,
    peak_weights,
    probe_blocks,
    received,
    remember,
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
