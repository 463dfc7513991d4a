"""Measure how badly the statistics fit a write, in one launch; see `ops.reference.fit`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import state as names
from ..state import Chunk, Sequences, Storage, Turn
from .addresses import describe, read_lengths
from .common import INTERPRETED, T, count_of, load_vectors, padded, start_of, strided_chunk
from .launching import launch
from .stats import GAIN, MEAN, load_row

SAMPLE, MAX_DECODE_TOKENS = tl.constexpr(names.MISFIT_SAMPLE), tl.constexpr(names.MAX_DECODE_TOKENS)
# The elements that a program loads at once. With more, it spills registers.
ELEMENTS = tl.constexpr(2**17 if INTERPRETED else 2**12)


def misfit(storage: Storage, sequences: Sequences, chunk: Chunk, turn: Turn | None) -> Tensor:
    assert chunk.q is not None
    (state, spec, _), (q, k, _) = describe(storage, sequences), strided_chunk(chunk)
    out = chunk.q.new_empty((len(sequences.lengths), spec.heads), dtype=torch.float32)
    reach, frequencies, interleaved = turn or (0, None, False)
    launch(
        misfit_kernel, (out.numel(), 1, 1), (state, q, k, chunk.counts, frequencies, out, chunk.tokens, reach),
        (spec, chunk.q.shape[1] // spec.heads, 0 if frequencies is None else len(frequencies), interleaved),
        num_warps=16,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens", "reach"])
def misfit_kernel(
    state: T, q: T, k: T, counts: T, frequencies: T, out: T, tokens: T, reach: T,
    SPEC: tl.constexpr, GROUP: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    width: tl.constexpr = padded(SPEC.k.dim)
    TILE: tl.constexpr = min(ELEMENTS.value // width, SAMPLE.value)
    head = tl.program_id(0)
    sequence, own_head = head // SPEC.heads, head % SPEC.heads
    count, mean = count_of(counts, sequence, tokens), load_row(state, head, MEAN, SPEC, width)
    key_squares, query_squares = tl.zeros((TILE, width), tl.float32), tl.zeros((TILE, width), tl.float32)
    for start in tl.range(0, SAMPLE, TILE, num_stages=1):
        steps = (start + tl.arange(0, TILE)).to(tl.int64)
        index = steps * count // SAMPLE
        keys = load_vectors(k, sequence, own_head, index, index < count, SPEC.k.dim, width).to(tl.float32)
        if PAIRS > 0:
            rows = k.data + start_of(k, sequence) + own_head.to(tl.int64) * k.head + index * k.token
            keys = _turned(keys, rows, steps * reach // SAMPLE, frequencies, PAIRS, INTERLEAVED)
        key_squares += (keys - mean) * (keys - mean)
        for member in tl.range(GROUP, num_stages=1, loop_unroll_factor=min(GROUP, 4)):
            x = load_vectors(q, sequence, own_head * GROUP + member, index, index < count, SPEC.k.dim, width)
            query_squares += x.to(tl.float32) * x.to(tl.float32)
    gain = load_row(state, head, GAIN, SPEC, width)
    key_power = tl.sum(key_squares, 0, keep_dims=True) / (gain * gain)
    query_power = tl.sum(query_squares, 0, keep_dims=True) * (gain * gain)
    least = tl.sum(tl.sqrt(key_power * query_power))
    is_checked = read_lengths(state, head, SPEC)[1] > SPEC.sinks
    if counts is not None:
        is_checked &= count > MAX_DECODE_TOKENS
    tl.store(out + head, tl.where(is_checked, tl.sum(key_power) * tl.sum(query_power) / (least * least), 1.0))


@triton.jit
def _turned(keys: T, rows: T, shifts: T, frequencies: T, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr) -> T:
    """Apply RoPE to keys that were loaded from `rows`, where each channel finds its partner."""
    channels = tl.arange(0, keys.shape[1])[None, :]
    is_rotary = channels < 2 * PAIRS
    is_first = channels % 2 == 0 if INTERLEAVED else channels < PAIRS
    step = tl.where(is_first, 1, -1)
    partners = tl.load(rows[:, None] + channels + step * (1 if INTERLEAVED else PAIRS), is_rotary, 0.0).to(tl.float32)
    own = tl.load(frequencies + (channels // 2 if INTERLEAVED else channels % PAIRS), is_rotary, 0.0)
    angles = shifts.to(tl.float32)[:, None] * own
    return keys * tl.cos(angles) - step * partners * tl.sin(angles)
