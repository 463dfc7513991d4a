"""Start packed records on their way to the L2 cache."""

import triton
import triton.language as tl

from .addresses import CODES, KEYS, SCALES, VALUES, offset_of
from .codecs import words_of
from .common import INTERPRETED, T, padded


@triton.jit
def prefetch(state: T, place: T, count: T, SPEC: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """One head's keys and values, in up to BLOCK of the `count` slots that begin at `place`."""
    if not INTERPRETED:
        _side(state.k, place, count, KEYS, words_of(SPEC.k.dim, SPEC.k.bits), SPEC, BLOCK)
        _side(state.v, place, count, VALUES, words_of(SPEC.v.dim, SPEC.v.bits), SPEC, BLOCK)


@triton.jit
def _side(
    side: T, place: T, count: T, SIDE: tl.constexpr, WORDS: tl.constexpr, SPEC: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    words = tl.arange(0, max(BLOCK * padded(WORDS) // 64, 1)) * 64  # one in each line of 128 bytes
    slots = tl.minimum(words // WORDS, tl.minimum(count, BLOCK) - 1)
    codes = side.codes.to(tl.pointer_type(tl.int16)) + offset_of(place, SIDE + CODES, SPEC)
    _lines(codes + (slots * SPEC.strides[SIDE + CODES + 2] + words % WORDS))
    slots = tl.minimum(tl.arange(0, BLOCK // 8) * 8, count - 1)
    scales = side.scales.to(tl.pointer_type(tl.int32)) + offset_of(place, SIDE + SCALES, SPEC)
    _lines(scales + slots * SPEC.strides[SIDE + SCALES + 2])


@triton.jit
def _lines(pointers: T) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)
