"""Read tokens back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..state import Spec, State
from .codecs import decode
from .common import EXACT, T, exact_pointers, read_counters, record_of, slot_of
from .frame import leave
from .plans import plan_copy


def unpack(state: State, spec: Spec, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Keys and values [batch, heads, tokens, dim] at [batch, tokens] held positions; zeros at -1."""
    k, v = (_empty(spec, positions, coding.dim, dtype) for coding in (spec.k, spec.v))
    _fill(state, spec, positions, k, v, dtype)
    return k, v


def unpack_side(state: State, spec: Spec, positions: Tensor, dtype: torch.dtype, is_key: bool) -> Tensor:
    x = _empty(spec, positions, spec.k.dim if is_key else spec.v.dim, dtype)
    _fill(state, spec, positions, x if is_key else None, None if is_key else x, dtype)
    return x


def _empty(spec: Spec, positions: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return positions.new_empty((positions.shape[0], spec.heads, positions.shape[1], dim), dtype=dtype)


def _fill(state: State, spec: Spec, positions: Tensor, k: Tensor | None, v: Tensor | None, dtype: torch.dtype) -> None:
    (batch, tokens), (tile, warps) = positions.shape, plan_copy(spec)
    if tokens:
        unpack_kernel[(-(-tokens // tile) * batch * spec.heads,)](
            state, positions.int().contiguous(), k, v, tokens, state.capacity, torch.finfo(dtype).max, spec, tile,
            num_warps=warps,
        )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "capacity"])
def unpack_kernel(
    state: T, positions: T, k: T, v: T, tokens: T, capacity: T, largest: T, SPEC: tl.constexpr, TILE: tl.constexpr
) -> None:
    tiles = tl.cdiv(tokens, TILE)
    head = tl.program_id(0) // tiles
    index = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    wanted = tl.load(positions + (head // SPEC.heads).to(tl.int64) * tokens + index, index < tokens, -1)
    targets = head.to(tl.int64) * tokens + index
    if k is not None:
        _read_side(state, k, head, wanted, targets, index < tokens, capacity, largest, True, SPEC)
    if v is not None:
        _read_side(state, v, head, wanted, targets, index < tokens, capacity, largest, False, SPEC)


@triton.jit
def _read_side(
    state: T, out: T, head: T, positions: T, targets: T, mask: T, capacity: T, largest: T,
    IS_KEY: tl.constexpr, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    side = state.k if IS_KEY else state.v
    kind: tl.constexpr = SPEC.k.kind if IS_KEY else SPEC.v.kind
    bits: tl.constexpr = SPEC.k.bits if IS_KEY else SPEC.v.bits
    dim: tl.constexpr = SPEC.k.dim if IS_KEY else SPEC.v.dim
    _, floor = read_counters(state, head, SPEC)
    is_packed = (positions >= SPEC.sinks) & (positions < floor)
    records = record_of(state, head, slot_of(positions, SPEC.pinned, capacity), capacity, SPEC)
    x = decode(side, records, is_packed, kind, bits, dim)
    if kind != EXACT:
        x = leave(x, state, head, IS_KEY, SPEC)
        x = tl.where(is_packed[:, None], tl.where(x > largest, largest, tl.where(x < -largest, -largest, x)), 0.0)
    is_exact = (positions >= 0) & ~is_packed & (SPEC.sinks + SPEC.recent > 0)
    channels = tl.arange(0, x.shape[1])[None, :]
    tl.store(out + targets[:, None] * dim + channels, x, (mask & ~is_exact)[:, None] & (channels < dim))
    if SPEC.sinks + SPEC.recent > 0:
        slots = slot_of(positions, SPEC.sinks, SPEC.sinks + SPEC.recent)
        pointers, real = exact_pointers(side, head, slots, SPEC, dim)
        copied = is_exact[:, None] & real
        tl.store(out + targets[:, None] * dim + tl.arange(0, real.shape[1])[None, :], tl.load(pointers, copied), copied)
