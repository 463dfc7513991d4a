"""Move packed tokens to the front of their rows."""

import triton
import triton.language as tl
from torch import Tensor

from ..state import Spec, State
from .codecs import words_of
from .common import AFFINE, EXACT, UNIFORM, T, padded, record_of


def compact(target: State, source: State, spec: Spec, picks: Tensor) -> None:
    """Slot i of each head takes the bytes of slot `picks[row, head, i]`. Picks rise; the states may be the same."""
    batch, heads, count = picks.shape
    sizes = (count, target.capacity, source.capacity)
    compact_kernel[(batch * heads, 2)](target, source, picks.int().contiguous(), *sizes, spec, 64, num_warps=4)


@triton.jit(do_not_specialize=["count", "capacity", "old_capacity"])
def compact_kernel(
    target: T, source: T, picks: T, count: T, capacity: T, old_capacity: T, SPEC: tl.constexpr, TILE: tl.constexpr
) -> None:
    """A token never moves back, so one program can walk a head's slots in order, and needs no second buffer."""
    head = tl.program_id(0)
    for start in tl.range(0, count, TILE, num_stages=1):
        slots = start + tl.arange(0, TILE)
        real = slots < count
        old = record_of(source, head, tl.load(picks + head.to(tl.int64) * count + slots, real, 0), old_capacity, SPEC)
        new = record_of(target, head, slots, capacity, SPEC)
        if tl.program_id(1) == 0:
            _move_side(target.k, source.k, new, old, real, SPEC.k.kind, SPEC.k.bits, SPEC.k.dim)
        else:
            _move_side(target.v, source.v, new, old, real, SPEC.v.kind, SPEC.v.bits, SPEC.v.dim)


@triton.jit
def _move_side(
    target: T, source: T, new: T, old: T, real: T, KIND: tl.constexpr, BITS: tl.constexpr, DIM: tl.constexpr
) -> None:
    if KIND == EXACT:
        _move(target.codes, source.codes, new, old, real, DIM)
    else:
        _move(target.codes, source.codes, new, old, real, 2 * words_of(DIM, BITS))
        _move(target.scales, source.scales, new, old, real, 2 if KIND == UNIFORM else 1)
        if KIND == AFFINE:
            _move(target.zeros, source.zeros, new, old, real, 1)


@triton.jit
def _move(target: T, source: T, new: T, old: T, real: T, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, padded(WIDTH, 1))[None, :]
    mask = real[:, None] & (columns < WIDTH)
    x = tl.load(source + old[:, None] * WIDTH + columns, mask)
    tl.debug_barrier()  # every warp has read its tokens, whose slots others are about to take
    tl.store(target + new[:, None] * WIDTH + columns, x, mask)
