"""Read tokens back, with the Hadamard transform on the tensor cores.

The codes themselves are multiplied by the matrix of signs, and are scaled afterwards. They are small whole numbers or
fp8, and their sums are fp32, so the fp16 product costs even an fp32 layer no precision.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..state import Chunk, FlatKeys, Sequences, Spec, Storage
from .addresses import KEYS, VALUES, describe, entry_of, place_of, read_lengths, slot_of
from .codecs import load_scales, load_words, plane_of, plane_unit, planes_of, words_of
from .common import EXACT, T, load_vectors, padded, strided_chunk
from .launching import launch
from .plans import plan_unpack
from .stats import GAIN, MEAN, SIGN, stats_row


def unpack(storage: Storage, sequences: Sequences, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    k, v = (_empty(storage.spec, positions, coding.dim, dtype) for coding in (storage.spec.k, storage.spec.v))
    _fill(storage, sequences, positions, k, v, dtype)
    return k, v


def unpack_side(storage: Storage, sequences: Sequences, positions: Tensor, dtype: torch.dtype, is_key: bool) -> Tensor:
    x = _empty(storage.spec, positions, (storage.spec.k if is_key else storage.spec.v).dim, dtype)
    _fill(storage, sequences, positions, x if is_key else None, None if is_key else x, dtype)
    return x


def unpack_flat(
    storage: Storage, sequences: Sequences, chunk: Chunk, keys: FlatKeys, heads: range
) -> tuple[Tensor, Tensor]:
    assert chunk.k is not None
    (state, spec, capacity), like = describe(storage, sequences), chunk.k
    k, v = (like.new_empty(len(heads), keys.total, coding.dim) for coding in (spec.k, spec.v))
    plan, most = plan_unpack(storage.spec, like.dtype, like.device)
    runs, stripes = len(sequences.lengths) * len(heads), sum(-(-x.shape[2] // plan.channels) for x in (k, v))
    shares = max(min(most // (runs * stripes), -(-keys.most // plan.tile)), 1)
    sizes = keys.total, heads.start, len(heads), shares, capacity, torch.finfo(like.dtype).max
    launch(
        unpack_flat_kernel, (runs * shares, stripes, 1),
        (state, *strided_chunk(chunk)[1:], chunk.counts, keys.starts, k, v, *sizes), (spec, plan), num_warps=plan.warps,
    )  # fmt: skip
    return k, v


def _empty(spec: Spec, positions: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return positions.new_empty((positions.shape[0], spec.heads, positions.shape[2], dim), dtype=dtype)


def _fill(
    storage: Storage, sequences: Sequences, positions: Tensor, k: Tensor | None, v: Tensor | None, dtype: torch.dtype
) -> None:
    batch, listed, tokens = positions.shape
    if not tokens:
        return
    state, spec, capacity = describe(storage, sequences)
    (plan, most), heads = plan_unpack(storage.spec, dtype, positions.device), batch * spec.heads
    stripes = sum(-(-x.shape[3] // plan.channels) for x in (k, v) if x is not None)
    shares = max(min(most // (heads * stripes), -(-tokens // plan.tile)), 1)
    launch(
        unpack_kernel, (heads * shares, stripes, 1),
        (state, positions.int().contiguous(), k, v, tokens, shares, capacity, torch.finfo(dtype).max),
        (spec, spec.heads // listed, plan), num_warps=plan.warps,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "shares", "capacity"])
def unpack_kernel(
    state: T, positions: T, k: T, v: T, tokens: T, shares: T, capacity: T, largest: T,
    SPEC: tl.constexpr, SHARING: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes one stripe of channels, the keys' before the values', in one of `shares` of a head's tiles.

    `SHARING` heads have the same positions.
    """
    stripe, head, share = tl.program_id(1), tl.program_id(0) // shares, tl.program_id(0) % shares
    positions += (head // SHARING).to(tl.int64) * tokens
    work = head, head.to(tl.int64) * tokens, tokens, share, shares, capacity, largest
    of_keys: tl.constexpr = 0 if k is None else -(-SPEC.k.dim // PLAN.channels)
    if stripe < of_keys:
        if k is not None:
            _read_side(state, positions, k, stripe, work, True, SPEC, PLAN)
    elif v is not None:
        _read_side(state, positions, v, stripe - of_keys, work, False, SPEC, PLAN)


@triton.jit(do_not_specialize=["total", "first_head", "heads", "shares", "capacity"])
def unpack_flat_kernel(
    state: T, new_k: T, new_v: T, counts: T, starts: T, k: T, v: T, total: T, first_head: T, heads: T, shares: T,
    capacity: T, largest: T, SPEC: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Programs share the work as in `unpack_kernel`. A side's first stripe also copies the chunk's own tokens."""
    stripe, run, share = tl.program_id(1), tl.program_id(0) // shares, tl.program_id(0) % shares
    sequence, own_head = run // heads, first_head + run % heads
    start, count = tl.load(starts + sequence), tl.load(counts + sequence)
    held, row = tl.load(starts + sequence + 1) - start - count, (run % heads).to(tl.int64) * total + start
    work = sequence * SPEC.heads + own_head, row, held, share, shares, capacity, largest
    copy = sequence, own_head, row + held, count, share, shares
    of_keys: tl.constexpr = -(-SPEC.k.dim // PLAN.channels)
    if stripe < of_keys:
        _read_side(state, None, k, stripe, work, True, SPEC, PLAN)
    else:
        _read_side(state, None, v, stripe - of_keys, work, False, SPEC, PLAN)
    if stripe == 0:
        _copy_side(new_k, k, copy, SPEC.k.dim, PLAN.tile)
    if stripe == of_keys:
        _copy_side(new_v, v, copy, SPEC.v.dim, PLAN.tile)


@triton.jit
def _copy_side(new: T, out: T, copy: T, DIM: tl.constexpr, TILE: tl.constexpr) -> None:
    sequence, head, row, count, share, shares = copy
    channels = tl.arange(0, padded(DIM))[None, :]
    for start in tl.range(share * TILE, count, shares * TILE, num_stages=1):
        index = start + tl.arange(0, TILE)
        x = load_vectors(new, sequence, head, index, index < count, DIM, padded(DIM))
        tl.store(out + (row + index)[:, None] * DIM + channels, x, (index < count)[:, None] & (channels < DIM))


@triton.jit
def _read_side(
    state: T, positions: T, out: T, stripe: T, work: T, IS_KEY: tl.constexpr, SPEC: tl.constexpr, PLAN: tl.constexpr
) -> None:
    """Write a head's `tokens` from `row` of `out` on. Without `positions`, they are its newest."""
    head, row, tokens, share, shares, capacity, largest = work
    side = state.k if IS_KEY else state.v
    kind: tl.constexpr = SPEC.k.kind if IS_KEY else SPEC.v.kind
    bits: tl.constexpr = SPEC.k.bits if IS_KEY else SPEC.v.bits
    dim: tl.constexpr = SPEC.k.dim if IS_KEY else SPEC.v.dim
    block: tl.constexpr = SPEC.k.block if IS_KEY else SPEC.v.block
    SIDE: tl.constexpr = KEYS if IS_KEY else VALUES
    copies: tl.constexpr = SPEC.sinks + SPEC.recent
    TILE: tl.constexpr = PLAN.tile
    width: tl.constexpr = min(padded(dim), PLAN.channels)
    channels = tl.arange(0, width)[None, :]
    if dim > width:
        channels += stripe * width
    length, quantized_end = read_lengths(state, head, SPEC)
    out += row * dim

    if kind != EXACT:
        signs: T = ()
        for plane in tl.static_range(planes_of(bits)):
            signs = signs + (_signs(channels, plane, kind, bits, dim, block),)
        # An offset is the same in every channel, so the transform moves it all to the first of each block.
        lands = tl.where(channels % block == 0, 1.0, 0.0)
    if SPEC.calibrated:
        gain = tl.load(stats_row(state, head, GAIN if IS_KEY else SIGN, SPEC) + channels, channels < dim) * block**0.5
        mean = tl.load(stats_row(state, head, MEAN, SPEC) + channels, channels < dim)

    for start in tl.range(share * TILE, tokens, shares * TILE, num_stages=PLAN.stages):
        index = start + tl.arange(0, TILE)
        if positions is None:
            wanted = tl.where(index < tokens, length - tokens + index, -1)
        else:
            wanted = tl.load(positions + index, index < tokens, -1)
        is_packed = (wanted >= SPEC.sinks) & (wanted < quantized_end)
        places = place_of(state, head, slot_of(wanted, SPEC.pinned, capacity), capacity, SPEC)
        words = load_words(side, places, None, is_packed, SIDE, SPEC, False)
        if kind == EXACT:
            x = words
        else:
            scale, offset = load_scales(side, places, None, is_packed, SIDE, SPEC)
            x = tl.zeros((TILE, width), tl.float32)
            for plane in tl.static_range(planes_of(bits)):
                x = tl.dot(plane_of(words, plane, kind, bits, True), signs[plane], x)
            # Divided by the block first, since a whole sum could overflow; the gain makes up for it.
            x = x * (plane_unit(kind, bits, 0) / block) * scale[:, None] + offset[:, None] * lands
            if SPEC.calibrated:
                x *= gain
                if IS_KEY:
                    x = tl.where(is_packed[:, None], x + mean, 0.0)
            x = tl.clamp(x, -largest, largest, tl.PropagateNan.ALL)
        targets = out + index[:, None].to(tl.int64) * dim + channels
        is_residual = (wanted >= 0) & ~is_packed & (copies > 0)
        tl.store(targets, x, ((index < tokens) & ~is_residual)[:, None] & (channels < dim))
        # Under a condition, so that this load gets no stages in shared memory.
        if copies > 0 and tl.max(is_residual.to(tl.int32)) > 0:
            slots = entry_of(state.residual_index, head, SPEC) * copies + slot_of(wanted, SPEC.sinks, copies)
            copied = is_residual[:, None] & (channels < dim)
            tl.store(targets, tl.load(side.residual + slots[:, None] * dim + channels, copied), copied)


@triton.jit
def _signs(
    channels: T, PLANE: tl.constexpr, KIND: tl.constexpr, BITS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr
) -> T:
    """fp16 [words, channels]: the rows of the Hadamard matrix for one plane's codes, in the first plane's unit."""
    rows = tl.arange(0, padded(words_of(DIM, BITS)))[:, None] * planes_of(BITS) + PLANE
    parity = rows & channels & (BLOCK - 1)
    for shift in tl.static_range(4):
        parity ^= parity >> (8 >> shift)
    unit: tl.constexpr = plane_unit(KIND, BITS, PLANE) / plane_unit(KIND, BITS, 0)
    is_linked = (rows // BLOCK == channels // BLOCK) & (rows < DIM)
    return tl.where(is_linked, tl.where((parity & 1) == 0, unit, -unit), 0.0).to(tl.float16)
