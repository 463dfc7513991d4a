"""Small helpers that the kernels share."""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from .. import state as names
from ..state import Chunk, Ragged

# A value inside a kernel: a scalar, a block, a pointer, or a tuple of them.
T: TypeAlias = tl.tensor

EXACT, UNIFORM, FP8, AFFINE = map(tl.constexpr, (names.EXACT, names.UNIFORM, names.FP8, names.AFFINE))
LOG2E = tl.constexpr(1.4426950408889634)
# Stands for the maximum of no logits. It is finite, so that differences of it are not NaN.
LOWEST = tl.constexpr(-1e38)
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
# Every launch that does arithmetic asks for fused multiply-adds, which Triton does not always default to.
FUSED = {"enable_fp_fusion": True}


class Strided(NamedTuple):
    """A [sequences, heads, tokens, dim] tensor whose last axis is dense."""

    data: Tensor
    sequence: int
    head: int
    token: int


class Flat(NamedTuple):
    """A `Strided` of a flat batch. There, `sequence` multiplies each sequence's first token."""

    data: Tensor
    sequence: int
    head: int
    token: int
    starts: Tensor


# How a kernel tells the two apart, by `len`: Triton cannot compare a tuple that holds a None.
FLAT = tl.constexpr(len(Flat._fields))


def strided(x: Tensor | None, ragged: Ragged | None = None) -> Strided | Flat | None:
    if x is None:
        return None
    if x.stride(3) != 1:
        x = x.contiguous()
    outer, head, token, _ = x.stride()
    return Strided(x, outer, head, token) if ragged is None else Flat(x, token, head, token, ragged.starts)


def strided_chunk(chunk: Chunk) -> tuple[Strided | Flat | None, ...]:
    return strided(chunk.q, chunk.ragged), strided(chunk.k, chunk.ragged), strided(chunk.v, chunk.ragged)


@triton.constexpr_function
def padded(dim: int, least: int = 16) -> int:
    """The block width for `dim` channels. A matrix product needs 16."""
    return max(1 << (dim - 1).bit_length(), least)


@triton.jit
def wait_for_previous(OVERLAPS: tl.constexpr) -> None:
    """A launch that overlaps may begin before the one before it has ended. After this, that one's writes show."""
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()


@triton.jit
def let_next_start(OVERLAPS: tl.constexpr) -> None:
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def start_of(x: T, sequence: T) -> T:
    """The offset of a sequence in a `Strided`."""
    if len(x) == FLAT:
        sequence = tl.load(x.starts + sequence)
    return sequence.to(tl.int64) * x.sequence


@triton.jit
def load_vectors(x: T, sequence: T, heads: T, tokens: T, mask: T, DIM: tl.constexpr, WIDTH: tl.constexpr) -> T:
    """[len(tokens), WIDTH] from a `Strided`; `heads` is one head, or one for each token."""
    channels = tl.arange(0, WIDTH)[None, :]
    starts = start_of(x, sequence) + heads.to(tl.int64) * x.head + tokens.to(tl.int64) * x.token
    return tl.load(x.data + starts[:, None] + channels, mask[:, None] & (channels < DIM), 0.0)


@triton.jit
def count_of(counts: T, sequence: T, tokens: T) -> T:
    if counts is None:
        return tokens
    else:
        return tl.load(counts + sequence).to(tl.int32)


@triton.jit
def window_start(query: T, SPEC: tl.constexpr) -> T:
    """The oldest position in a query's window."""
    return query - (query % SPEC.window if SPEC.chunked else SPEC.window - 1)


@triton.jit
def visible(queries: T, keys: T, SPEC: tl.constexpr) -> T:
    """From positions that broadcast against each other."""
    seen = (keys >= 0) & (keys <= queries)
    if SPEC.window > 0:
        seen = seen & ((keys >= window_start(queries, SPEC)) | (keys < SPEC.pinned))
    return seen


@triton.jit
def capped(logits: T, softcap: T) -> T:
    """softcap * tanh(logits / softcap). Near zero the exponential form cancels, so a series stands in."""
    if softcap is not None:
        x = logits / softcap
        square = x * x
        series = x * (1.0 + square * (-1.0 / 3 + square * (2.0 / 15 + square * (-17.0 / 315))))
        decay = tl.exp(-2.0 * tl.abs(x))
        far = (1.0 - decay) / (1.0 + decay)
        logits = softcap * tl.where(square < 0.04, series, tl.where(x < 0, -far, far))
    return logits


@triton.jit
def fast_log2(x: T) -> T:
    """One instruction, good to about 22 bits. `tl.log2` takes twenty."""
    if INTERPRETED:
        return tl.log2(x)
    else:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def product(a: T, b: T, total: T) -> T:
    """total + a @ b, at full precision for fp32."""
    if INTERPRETED and a.dtype == tl.bfloat16:  # the interpreter cannot multiply bf16
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="ieee")
    else:
        return tl.dot(a, b, total)
