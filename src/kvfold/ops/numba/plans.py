"""What a step needs besides addresses. It follows from shapes alone, so the layers and steps of a model share one."""

import threading
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .attend import Call, quad_floats
from .memory import tokens_like
from .records import Record, record
from .runs import PADDED

# Rough nanoseconds for one channel, attended by four queries.
ATTENDING = 0.2
# A thread keeps this many floats for partials, since allocating is slow beside a short step.
KEPT = 2**16
# A tensor's dtype, shape and strides.
Form = tuple[torch.dtype, torch.Size, tuple[int, ...]]

_own = threading.local()


class Plan(NamedTuple):
    is_dense: bool  # whether each last axis is; if not, the rest is of no use
    call: Record  # with no addresses and no splits
    heads: int
    floats: int  # of the partials, for each split
    nanoseconds: float  # for each token held
    shape: tuple[int, ...]  # of the output
    strides: tuple[int, ...]


@lru_cache(maxsize=256)
def plan_of(
    q: Form, k: Form | None, v: Form | None, sequences: int, kv_heads: int, dim: int, most: int | None,
    scale: float, softcap: float | None,
) -> Plan:  # fmt: skip
    """`dim` is the values', and `most` is a flat batch's."""
    outer, query_heads, columns, key_dim = q[1]
    tokens, heads, group = columns if most is None else most, sequences * kv_heads, query_heads // kv_heads
    quads, width = -(-group * tokens // 4), -(-max(key_dim, dim) // PADDED) * PADDED
    queries, keys, values = (
        tokens_like(dtype, shape[3], 0, strides, 0) for dtype, shape, strides in (q, k or q, v or q)
    )
    call = Call(
        queries, keys, values, int(k is not None), 0, tokens, group, heads, 0, width, 0, 0, 0, 0, float(scale),
        float(softcap or 0),
    )  # fmt: skip
    # Tokens lie before heads, which is the order that the output projection wants.
    shape, strides = (outer, query_heads, columns, dim), (columns * query_heads * dim, dim, query_heads * dim, 1)
    floats, nanoseconds = heads * quads * quad_floats(width), heads * quads * 2 * width * ATTENDING
    is_dense = all(strides[3] == 1 or size[3] == 1 or 0 in size for _, size, strides in (q, k or q, v or q))
    return Plan(is_dense, record(call), heads, floats, nanoseconds, shape, strides)


def scratch(floats: int) -> Tensor:
    """At least so many. They are good until this thread's next call."""
    if floats > KEPT:
        return torch.empty(floats, dtype=torch.float32, device="cpu")
    if (kept := getattr(_own, "kept", None)) is None:
        kept = _own.kept = torch.empty(KEPT, dtype=torch.float32, device="cpu")
    return kept
