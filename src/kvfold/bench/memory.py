"""Memory of 16 layers with 8 KV heads of size 128, filled in chunks of 512 and then decoded from.

`allocator_MB` is what the GPU's allocator holds for the cache afterwards, and `peak_MB` the most it held.
"""

from collections.abc import Iterator

import torch

from ..cache import Cache
from ..layer import KVLayer
from ..layouts import Growable, Static
from .peers import DIM, KV_HEADS, random_tokens
from .timing import Row

CHUNK, STEPS = 512, 4


def measure(device: torch.device, small: bool) -> Iterator[Row]:
    depth, tokens = (1, 1024) if small else (16, 32768)
    chunk, full_bytes = random_tokens(1, CHUNK, device), depth * tokens * KV_HEADS * DIM * 2 * 2
    sizes = [CHUNK] * (tokens // CHUNK - 1) + [CHUNK - STEPS] + [1] * STEPS
    for format in ("fp8", "int8", "k8v4", "int4", "k4v2"):
        for layout in (Static(tokens), Growable()):
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(device)
            before, _ = _allocated(device)
            cache = Cache(KVLayer(format, layout) for _ in range(depth))
            for size in sizes:
                for layer in cache:
                    layer(*(x[:, :, :size] for x in chunk))
            after, peak = _allocated(device)
            yield {
                "tokens": tokens,
                "format": format,
                "layout": type(layout).__name__,
                "bf16_MB": full_bytes / 1e6,
                "nbytes_MB": cache.nbytes / 1e6,
                "allocator_MB": (after - before) / 1e6 or None,
                "peak_MB": (peak - before) / 1e6 or None,
                "times_smaller": full_bytes / max(cache.nbytes, after - before),
            }
            del cache, layer


def _allocated(device: torch.device) -> tuple[int, int]:
    if device.type != "cuda":
        return 0, 0
    return torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
