"""vLLM's own FlashAttention, which attends prefills wherever it can."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.state import FlatKeys, Softmax

# FlashAttention's limits. Only version 3 on has sink logits, in bf16 and for so many query heads.
MOST_DIM, MOST_SINKS = 256, 64
# Version 3 takes about so many queries in a tile. With few tiles, it can split the keys among processors too.
TILE, MOST_SPLITS = 128, 32


class Varlen(NamedTuple):
    """Where a group's queries and keys lie."""

    query_starts: Tensor  # int32 [requests + 1]
    most_queries: int
    keys: FlatKeys


def version_for(dim: int, dtype: torch.dtype, sinks: Tensor | None, device: torch.device) -> int | None:
    """Return the version that vLLM would use for a layer, or None if none is installed or can serve it."""
    if device.type != "cuda" or dtype == torch.float32 or dim % 8 or dim > MOST_DIM:
        return None
    try:
        from vllm.v1.attention.backends.fa_utils import get_flash_attn_version
    except ImportError:
        return None
    version = get_flash_attn_version(head_size=dim, has_sinks=sinks is not None)
    if sinks is not None and (version == 2 or sinks.dtype != torch.bfloat16 or len(sinks) > MOST_SINKS):
        return None
    return version  # type: ignore[no-any-return]


def attend(
    version: int, varlen: Varlen, window: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax: Softmax
) -> None:
    """With the first three arguments bound, this is a `Flash.kernel`."""
    _varlen_function()(
        q, k, v, varlen.most_queries, varlen.query_starts, varlen.keys.most, varlen.keys.starts, out=out, causal=True,
        softmax_scale=softmax.scale, window_size=[window - 1, 0] if window else None, softcap=softmax.softcap or 0.0,
        s_aux=softmax.sink_logits, num_splits=_splits(q) if version == 3 else 1, fa_version=version,
    )  # fmt: skip


def scratch_bytes(dim: int, device: torch.device) -> int:
    """Return the most that the partial sums of split keys take."""
    return _tiles_to_fill(device) * TILE * dim * 4


def _splits(q: Tensor) -> int:
    """Left to itself, it would split for many short chunks too, and keep fp32 sums of gigabytes."""
    return min(max(_tiles_to_fill(q.device) * TILE // q.shape[:2].numel(), 1), MOST_SPLITS)


@cache
def _tiles_to_fill(device: torch.device) -> int:
    return 4 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


@cache
def _varlen_function() -> Callable[..., object]:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func  # type: ignore[no-any-return]
