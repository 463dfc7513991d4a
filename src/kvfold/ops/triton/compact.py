"""Move packed tokens to the front of their sequences."""

import triton
import triton.language as tl
from torch import Tensor

from ..state import Sequences, Storage
from .addresses import CODES, KEYS, SCALES, VALUES, ZEROS, describe, offset_of, place_of
from .codecs import words_of
from .common import AFFINE, EXACT, T, padded


def compact(target: Storage, targets: Sequences, source: Storage, sources: Sequences, picks: Tensor) -> None:
    batch, heads, count = picks.shape
    (new, new_spec, capacity), (old, old_spec, old_capacity) = describe(target, targets), describe(source, sources)
    tile = 64 if max(new_spec.k.dim, new_spec.v.dim) <= 256 else 16
    compact_kernel[(batch * heads, 2)](
        new, old, picks.int().contiguous(), count, capacity, old_capacity, new_spec, old_spec, tile, num_warps=4
    )


@triton.jit(do_not_specialize=["count", "capacity", "old_capacity"])
def compact_kernel(
    target: T, source: T, picks: T, count: T, capacity: T, old_capacity: T,
    NEW: tl.constexpr, OLD: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A token never moves back, so one program can walk a head's slots in order, and needs no second buffer."""
    head = tl.program_id(0)
    for start in tl.range(0, count, TILE, num_stages=1):
        slots = start + tl.arange(0, TILE)
        picked = tl.load(picks + head.to(tl.int64) * count + slots, slots < count, -1)
        old, new = place_of(source, head, picked, old_capacity, OLD), place_of(target, head, slots, capacity, NEW)
        if tl.program_id(1) == 0:
            _move_side(target.k, source.k, new, old, picked >= 0, KEYS, NEW.k.kind, NEW.k.bits, NEW.k.dim, NEW, OLD)
        else:
            _move_side(target.v, source.v, new, old, picked >= 0, VALUES, NEW.v.kind, NEW.v.bits, NEW.v.dim, NEW, OLD)


@triton.jit
def _move_side(
    target: T, source: T, new: T, old: T, real: T, SIDE: tl.constexpr,
    KIND: tl.constexpr, BITS: tl.constexpr, DIM: tl.constexpr, NEW: tl.constexpr, OLD: tl.constexpr,
) -> None:  # fmt: skip
    if KIND == EXACT:
        _move(target.codes, source.codes, new, old, real, SIDE + CODES, DIM, NEW, OLD)
    else:
        words: tl.constexpr = tl.pointer_type(tl.int16)
        pairs: tl.constexpr = tl.pointer_type(tl.int32)
        count: tl.constexpr = words_of(DIM, BITS)
        _move(target.codes.to(words), source.codes.to(words), new, old, real, SIDE + CODES, count, NEW, OLD)
        _move(target.scales.to(pairs), source.scales.to(pairs), new, old, real, SIDE + SCALES, 1, NEW, OLD)
        if KIND == AFFINE:
            _move(target.zeros, source.zeros, new, old, real, SIDE + ZEROS, 1, NEW, OLD)


@triton.jit
def _move(
    target: T, source: T, new: T, old: T, real: T,
    FIELD: tl.constexpr, WIDTH: tl.constexpr, NEW: tl.constexpr, OLD: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, padded(WIDTH, 1))[None, :]
    mask = real[:, None] & (columns < WIDTH)
    x = tl.load(source + offset_of(old, FIELD, OLD)[:, None] + columns, mask)
    tl.debug_barrier()  # every warp has read its tokens, whose slots others are about to take
    tl.store(target + offset_of(new, FIELD, NEW)[:, None] + columns, x, mask)
