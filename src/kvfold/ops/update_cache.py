"""In-place writes to token-major storage, as custom operators that a runtime can implement by itself."""

import torch
from torch import Tensor

from ..errors import CacheError
from . import is_recording


def update_cache(cache: Tensor, value: Tensor, where: int | Tensor) -> None:
    """Write `value` [batch, tokens, heads, dim] into `cache` [batch, slots, heads, dim], in place.

    ```python
    slots = torch.zeros(1, 512, 2, 64)
    kvfold.update_cache(slots, k.transpose(1, 2), 0)
    ```

    `where` is the first slot, or int64 [batch, tokens] slots. The operators are `kvfold::update_cache` and
    `kvfold::update_cache_with_indices`.
    """
    if isinstance(where, Tensor):
        _by_indices(cache, value, where)
    else:
        _by_start(cache, value, where)


@torch.library.custom_op("kvfold::update_cache", mutates_args=["cache"])
def _by_start(cache: Tensor, value: Tensor, start: int) -> None:
    _check(cache, value)
    end = start + value.shape[1]
    if start < 0 or end > cache.shape[1]:
        raise CacheError(f"Slots {start} to {end - 1} do not all exist in a cache with a capacity of {cache.shape[1]}.")
    cache[:, start:end] = value


@torch.library.custom_op("kvfold::update_cache_with_indices", mutates_args=["cache"])
def _by_indices(cache: Tensor, value: Tensor, indices: Tensor) -> None:
    _check(cache, value)
    if indices.dtype != torch.int64 or indices.shape != value.shape[:2]:
        raise CacheError(
            f"indices must be int64 of shape {list(value.shape[:2])}, not {indices.dtype} of {list(indices.shape)}."
        )
    if not is_recording(cache.device) and (outside := indices[(indices < 0) | (indices >= cache.shape[1])]).numel():
        raise CacheError(f"Slot {int(outside[0])} does not exist in a cache with a capacity of {cache.shape[1]}.")
    cache[torch.arange(len(cache), device=cache.device)[:, None], indices] = value


def _check(cache: Tensor, value: Tensor) -> None:
    if cache.ndim != 4 or value.ndim != 4 or (len(cache), *cache.shape[2:]) != (len(value), *value.shape[2:]):
        raise CacheError(
            f"value has shape {list(value.shape)}, which does not fit [batch, slots, heads, dim] = {list(cache.shape)}."
        )
    if cache.dtype != value.dtype:
        raise CacheError(f"value has dtype {value.dtype}, and the cache {cache.dtype}.")


@_by_start.register_fake
@_by_indices.register_fake
def _(cache: Tensor, value: Tensor, where: int | Tensor) -> None:
    _check(cache, value)
