"""Load blocks of a segment's keys and values. Hopper's copy engine does it; elsewhere these are plain loads."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton.tools.tensor_descriptor import TensorDescriptor

from .. import blocks as names
from .common import LOG2E, T, capped, padded, product
from .plans import PrefillPlan

BLOCK, TILE = map(tl.constexpr, (names.BLOCK, names.TILE))


def aligned(x: Tensor) -> Tensor:
    """Return [sequences, heads, slots, dim] with its rows at multiples of 16 bytes, as the copy engine needs them."""
    if x.stride(3) != 1 or x.data_ptr() % 16 or any(n * x.itemsize % 16 or not n for n in x.stride()[:3]):
        return pad(x, (0, -x.shape[3] % 8)).clone(memory_format=torch.contiguous_format)
    return x


def block_source(x: Tensor, plan: PrefillPlan) -> TensorDescriptor:
    """Describe [sequences, heads, slots, dim] for `load_block`, which gives zeros past its end."""
    x = aligned(x)
    return TensorDescriptor(x, list(x.shape), list(x.stride()), [1, 1, plan.block, padded(x.shape[3])])


@triton.jit
def load_block(source: T, sequence: T, head: T, slot: T, DIM: tl.constexpr, SLOTS: tl.constexpr) -> T:
    return tl.reshape(source.load([sequence, head, slot, 0]), (SLOTS, padded(DIM)))


@triton.jit
def block_logits(
    q: T, k: T, sequence: T, head: T, slot: T, scale: T, softcap: T, DIM: tl.constexpr, SLOTS: tl.constexpr
) -> T:
    """Return products, and the factor that makes them base-2 logits. It is not negative, so it keeps their order."""
    keys = load_block(k, sequence, head, slot, DIM, SLOTS)
    logits = product(q, tl.trans(keys), tl.zeros((q.shape[0], SLOTS), tl.float32))
    if softcap is None:
        return logits, scale * LOG2E
    else:
        return capped(logits * scale, softcap), LOG2E * 1.0
