"""Start packed records on their way to the L2 cache."""

import triton
import triton.language as tl

from .codecs import words_of
from .common import INTERPRETED, T, padded


@triton.jit
def prefetch(state: T, first: T, count: T, SPEC: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """One head's keys and values, in up to BLOCK of the `count` slots that begin at the record `first`."""
    if not INTERPRETED:
        step: tl.constexpr = SPEC.heads if SPEC.token_major else 1
        _side(state.k, first, count, step, words_of(SPEC.k.dim, SPEC.k.bits), BLOCK)
        _side(state.v, first, count, step, words_of(SPEC.v.dim, SPEC.v.bits), BLOCK)


@triton.jit
def _side(side: T, first: T, count: T, STEP: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    words = tl.arange(0, BLOCK * padded(WORDS) // 64) * 64  # one in each line of 128 bytes
    slots = tl.minimum(words // WORDS, tl.minimum(count, BLOCK) - 1)
    _lines(side.codes.to(tl.pointer_type(tl.int16)) + first * WORDS + (slots * (STEP * WORDS) + words % WORDS))
    slots = tl.minimum(tl.arange(0, BLOCK // 8) * 8, count - 1)
    _lines(side.scales.to(tl.pointer_type(tl.int32)) + first + slots * STEP)


@triton.jit
def _lines(pointers: T) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)
