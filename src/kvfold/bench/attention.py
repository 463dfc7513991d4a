"""Decode attention of one layer: 32 query and 8 KV heads of size 128, bf16.

`attend_us` is attention alone, as the peer does it; `step_us` also packs and stores the new token.
"""

import functools
from collections.abc import Iterator

import torch

from ..layer import KVLayer
from ..layouts import Static
from .peers import best_sdpa, random_tokens
from .timing import CALLS, TOLERANCE, Row, microseconds, require_close

SHAPES = ((16, 32768), (64, 4096), (8, 32768), (1, 131072), (1, 512))
SMALL = ((1, 2048),)
FORMATS = ("exact", "fp8", "int8", "k8v4", "int4", "k4v2")


def measure(device: torch.device, small: bool) -> Iterator[Row]:
    for batch, tokens in SMALL if small else SHAPES:
        # Timing goes round several copies, so that the GPU's L2 cache does not hold the next one.
        copies = 1 if small else min(max(2**19 // (batch * tokens), 1), 256)
        q, new_k, new_v = random_tokens(batch, 1, device)
        pairs = [random_tokens(batch, tokens, device, with_queries=False) for _ in range(copies)]
        peer, peer_us, wanted = best_sdpa(q, pairs)
        for format in FORMATS:
            layers = [KVLayer(format, Static(tokens + CALLS)) for _ in pairs]
            for layer, (k, v) in zip(layers, pairs, strict=True):
                layer.append(k, v)
            error = require_close(format, layers[0].attend(q), wanted, TOLERANCE[format])
            attend_us = microseconds([functools.partial(layer.attend, q) for layer in layers], device)
            step_us = microseconds([functools.partial(layer, q, new_k, new_v) for layer in layers], device)
            yield {
                "shape": f"{batch} x {tokens}",
                "format": format,
                "back_end": layers[0].backend,
                "attend_us": attend_us,
                "step_us": step_us,
                "peer": peer,
                "peer_us": peer_us,
                "speedup": peer_us / attend_us,
                "GB/s": layers[0].nbytes / attend_us / 1e3,
                "error": error,
            }
