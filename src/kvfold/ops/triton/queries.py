"""A tile of a KV head's queries: its query heads, times its few tokens."""

from typing import NamedTuple

import triton
import triton.language as tl

from .codecs import plane_unit, planes_of
from .common import EXACT, LOG2E, T, load_vectors
from .online import PEAK
from .stats import GAIN, MEAN, load_row, rotate


class Queries(NamedTuple):
    source: T
    begin: T  # the tile's first query, among the head's
    tokens: T
    real: T  # of the sequence's tokens
    first: T  # the position of the first


@triton.jit
def load_queries(
    queries: T, head: T, SPEC: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> T:
    """[ROWS, WIDTH]; their indices among the head's queries; which exist; and their positions, -1 for padding."""
    rows = queries.begin + tl.arange(0, ROWS)
    heads, is_real = head % SPEC.heads * GROUP + rows % GROUP, rows < queries.real * GROUP
    x = load_vectors(queries.source, head // SPEC.heads, heads, rows // GROUP, is_real, SPEC.k.dim, WIDTH)
    return x, rows, rows < queries.tokens * GROUP, tl.where(is_real, queries.first + rows // GROUP, -1)


@triton.jit
def query_planes(state: T, q: T, head: T, scale: T, SPEC: tl.constexpr) -> T:
    """Queries rotated as the keys were, cut to match their planes.

    The base-2 logit of a key is product * its scale * q_scale + q_sum * its offset + shift.
    """
    rows: tl.constexpr = q.shape[0]
    shift = tl.zeros((rows,), tl.float32)
    if SPEC.k.kind == EXACT:
        return (tl.trans(q),), scale * LOG2E, shift, shift
    else:
        x = q.to(tl.float32) * (scale * LOG2E)
        if SPEC.calibrated:
            shift = tl.sum(x * load_row(state, head, MEAN, SPEC, x.shape[1]), 1)
            x = rotate(x * load_row(state, head, GAIN, SPEC, x.shape[1]), SPEC.k.block)
        # One scale serves the tile, so that it can go with the keys' own. A query that is not finite has no say.
        sizes = tl.max(tl.abs(x), 1)
        size = tl.maximum(tl.max(tl.where(sizes < float("inf"), sizes, 0.0)), 1e-30)
        x *= PEAK.value / size
        if q.dtype != tl.float32:
            x = x.to(tl.float16).to(tl.float32)  # the sum must be of the numbers that are multiplied
        unit: tl.constexpr = plane_unit(SPEC.k.kind, SPEC.k.bits, 0)
        cut = deal(x, planes_of(SPEC.k.bits))
        planes: T = ()
        for plane in tl.static_range(planes_of(SPEC.k.bits)):
            y = cut[plane] * (plane_unit(SPEC.k.kind, SPEC.k.bits, plane) / unit)
            planes = planes + (tl.trans(y if q.dtype == tl.float32 else y.to(tl.float16)),)
        return planes, size * (unit / PEAK), tl.sum(x, 1) * (size / PEAK), shift


@triton.jit
def deal(x: T, COUNT: tl.constexpr) -> T:
    """The tuple of x[:, i::COUNT]."""
    if COUNT == 1:
        return (x,)
    else:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        evens, odds = deal(even, COUNT // 2), deal(odd, COUNT // 2)
        hands: T = ()
        for index in tl.static_range(COUNT // 2):
            hands = hands + (evens[index], odds[index])
        return hands
