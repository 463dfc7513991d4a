"""Tokens a second after 16K tokens, at the largest batch that fits, on a Llama with random bf16 weights.

Caches are filled with random tensors, in which no key is like another: R-KV's slowest case. The 256 timed steps
include graph capture and every eviction. `error` compares the last logits with stock attention over the survivors.
"""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ..hf import for_model, generate
from ..hf.trial import bytes_of
from ..policies import RKV, Auto, Policy
from .models import fill, random_llama, without_cudnn
from .timing import Row, now, require_close

# A step's activations and logits, and one layer's decoded keys while it evicts.
SCRATCH_PER_ROW = 8e6
# The check reads one more token from its codes than the step did. Unrelated logits would give 1.4.
TOLERANCE = 0.3


def measure(device: torch.device, small: bool) -> Iterator[Row]:
    model, (seen, steps) = random_llama(device, small), ((128, 4) if small else (16384, 256))
    options: dict[str, Any] = {"recent": 4, "interval": 2} if small else {}
    best = 0.0
    # Allocation can slow the stock cache when memory is full, so it also runs at a smaller batch.
    for format, policy, share in (
        ("DynamicCache", None, 1.0),
        ("DynamicCache", None, 0.75),
        ("int8", RKV(seen // 10, **options), 1.0),
        ("int4", Auto(seen // 10, **options), 1.0),
    ):
        make = functools.partial(_filled, model, format, policy, seen)
        _run(model, make(), 1, seen, 3)  # compiles the kernels
        batch = 2 if device.type != "cuda" or small else int(_room(device, make) * share)
        while True:
            try:
                times, error, size = _run(model, make(), batch, seen, steps)
                break
            except torch.OutOfMemoryError:
                batch -= max(batch // 32, 1)
        speed, usual = batch * steps / sum(times), statistics.median(times)
        best = max(best, speed) if policy is None else best
        evicting = [] if policy is None else times[policy.interval - 1 :: policy.interval]
        yield {
            "cache": format if policy is None else f"{format}, {type(policy).__name__}({policy.budget})",
            "batch": batch,
            "cache_GB": size / 1e9,
            "step_ms": usual * 1e3,
            "tokens/s": speed,
            "speedup": None if policy is None else speed / best,
            "eviction_share": None if policy is None else sum(x - usual for x in evicting) / sum(times),
            "error": error,
        }


def _filled(model: Any, format: str, policy: Policy | None, seen: int) -> Any:
    """One row."""
    model.set_attn_implementation("sdpa")
    cache = DynamicCache(config=model.config) if policy is None else for_model(model, format, policy)
    return fill(model, cache, 1, seen)


def _room(device: torch.device, make: Callable[[], Any]) -> int:
    """The rows that free memory could hold. Running out lowers it from there."""
    row = bytes_of(make())
    torch.cuda.empty_cache()
    return int((torch.cuda.mem_get_info(device)[0] - 1e9) / (row * 1.03 + SCRATCH_PER_ROW))


def _run(model: Any, cache: Any, batch: int, seen: int, steps: int) -> tuple[list[float], float | None, int]:
    """Each step's seconds, the error, and the cache's bytes."""
    is_stock = type(cache) is DynamicCache
    cache.batch_repeat_interleave(batch)
    ids = torch.randint(1, model.config.vocab_size, (batch, seen + 1), device=model.device)
    clock: list[float] = []
    last: list[Tensor] = []

    def note(so_far: Tensor, scores: Tensor) -> Tensor:
        clock.append(now(ids.device))
        last[:] = [scores[:1].clone()]
        return scores

    method: Callable[..., Any] = model.generate if is_stock else functools.partial(generate, model)
    with without_cudnn():
        options = {"max_new_tokens": steps + 1, "do_sample": False, "logits_processor": [note]}
        ids = method(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, **options)
        times, size = [b - a for a, b in itertools.pairwise(clock)], bytes_of(cache)
        if is_stock:
            return times, None, size
        cache.reorder([0])
        stock = DynamicCache()
        for index, layer in enumerate(cache.core):
            stock.update(*(x[:, :, :-1] for x in layer.read()[:2]), index)
        wanted = model(ids[:1, -2:-1], past_key_values=stock, position_ids=ids.new_tensor([[seen + steps]])).logits
    return times, require_close("eviction", last[0], wanted[:, -1], TOLERANCE), size
