"""On a CPU: decode attention of one layer (32 query and 8 KV heads of size 128), and a step of SmolLM2-135M in fp32.

The contenders take turns, and each figure is a median. The peer of attention is SDPA with a group's query heads
folded into the query axis. The model's caches are filled with the same random tensors, as int8 rounds them.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import AutoModelForCausalLM, DynamicCache

from ..hf import for_model
from ..hf.arguments import CACHE
from ..layer import KVLayer
from .passages import MODELS
from .peers import DIM, KV_HEADS, random_tokens
from .timing import TOLERANCE, Row, require_close

TOKENS, HELD, TURNS = 32768, (7000, 128), 61


def measure(device: torch.device, small: bool) -> Iterator[Row]:
    cpu = torch.device("cpu")
    inputs = random_tokens(1, 1, cpu)[:1] + random_tokens(1, TOKENS, cpu, with_queries=False)
    for dtype in (torch.float32, torch.bfloat16):
        q, k, v = (x.to(dtype) for x in inputs)
        layers = {format: KVLayer(format) for format in ("int8", "int4")}
        peer = functools.partial(sdpa, q.view(1, KV_HEADS, -1, DIM), k, v)
        for format, layer in layers.items():
            layer.append(k, v)
            require_close(format, layer.attend(q), peer().view(q.shape), TOLERANCE[format])
        times = in_turns({"peer": peer} | {format: functools.partial(x.attend, q) for format, x in layers.items()})
        for format, layer in layers.items():
            yield _row(f"attention, {TOKENS}", format, layer.backend, f"SDPA {dtype}".replace("torch.", ""), times)

    stock, model = (AutoModelForCausalLM.from_pretrained(MODELS[0], dtype=torch.float32) for _ in range(2))
    token, config = torch.tensor([[100]]), model.config
    for held in HELD:
        full = DynamicCache(config=config)
        cache: Any = for_model(model, "int8")
        for index, layer in enumerate(cache.core):
            k, v = torch.randn(2, 1, config.num_key_value_heads, held, config.head_dim)
            layer.append(k, v)
            full.update(*layer.read()[:2], index)
        cache.count_written(held)
        steps = {
            "peer": functools.partial(stock, token, **{CACHE: full}),
            "int8": functools.partial(model, token, **{CACHE: cache}),
        }
        require_close("int8", steps["int8"]().logits, steps["peer"]().logits, 0.01)
        yield _row(f"model step, {held}", "int8", cache.backend, "DynamicCache", in_turns(steps))


def in_turns(works: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(TURNS):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) * 1e3 for name, seconds in times.items()}


def _row(what: str, format: str, backend: str | None, peer: str, times: dict[str, float]) -> Row:
    ours, theirs = times[format], times["peer"]
    about: Row = {"measure": what, "format": format, "back_end": backend, "ms": ours}
    return about | {"peer": peer, "peer_ms": theirs, "speedup": theirs / ours}
