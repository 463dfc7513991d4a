"""`kvfold.generate` beside `generate()` with `DynamicCache`, on a Llama with random bf16 weights.

Prefill is the time to the first token; beyond 32K tokens in all, caches are filled with random tensors instead. Tokens
a second cover all the rest, graph captures included. Every cache is made to follow the same tokens. `error` compares
a row's last logits with those of stock attention over the same stored values: random weights amplify any rounding, so
the stock run itself would show little.
"""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from ..hf import for_model, generate
from ..hf.arguments import CACHE
from ..hf.trial import bytes_of
from .models import fill, random_llama, without_cudnn
from .timing import Row, now, require_close

SHAPES = ((1, 1024), (1, 32768), (1, 131072), (4, 32768), (8, 32768))
LONGEST_PREFILL = 32768
SMALL = ((1, 256),)
CACHES = ("DynamicCache", "exact", "int4")
# bf16 rounding through 32 random layers gives a few hundredths, and unrelated logits would give 1.4.
TOLERANCE = 0.15


class Run(NamedTuple):
    prefill: float
    decode: float
    error: float
    nbytes: int
    back_end: str


def measure(device: torch.device, small: bool) -> Iterator[Row]:
    model, steps = random_llama(device, small), 16 if small else 256
    for batch, tokens in SMALL if small else SHAPES:
        ids = torch.randint(1, model.config.vocab_size, (batch, tokens + steps + 1), device=device)
        for name in CACHES:
            _run(model, name, ids[:, : 200 + 5], 200)  # compiles the kernels
        # A short prefill is noisy, so the caches take turns at it many times.
        turns = range(20 if tokens <= 4096 and not small else 0)
        prefills = [{name: _run(model, name, ids[:, : tokens + 1], tokens).prefill for name in CACHES} for _ in turns]
        results = {}
        for name in CACHES:
            result = _run(model, name, ids, tokens, is_checked=True)
            results[name] = result._replace(
                prefill=statistics.median([result.prefill, *(turn[name] for turn in prefills)])
            )
            stock, ours, is_real = results["DynamicCache"], results[name], batch * tokens <= LONGEST_PREFILL
            yield {
                "shape": f"{batch} x {tokens}",
                "cache": name,
                "back_end": ours.back_end,
                "tokens/s": batch * steps / ours.decode,
                "speedup": stock.decode / ours.decode,
                "prefill_s": ours.prefill if is_real else None,
                "prefill_ratio": ours.prefill / stock.prefill if is_real else None,
                "cache_GB": ours.nbytes / 1e9,
                "error": ours.error,
            }


def _run(model: Any, name: str, ids: Tensor, prompt: int, is_checked: bool = False) -> Run:
    is_stock = name == "DynamicCache"
    model.set_attn_implementation("sdpa")
    cache: Any = DynamicCache(config=model.config) if is_stock else for_model(model, name)
    if len(ids) * prompt > LONGEST_PREFILL:
        fill(model, cache, len(ids), prompt - 1)
    method: Callable[..., Any] = model.generate if is_stock else functools.partial(generate, model)
    first: list[float] = []
    last: list[Tensor] = []

    def follow(so_far: Tensor, scores: Tensor) -> Tensor:
        if not first:
            first.append(now(ids.device))
        last[:] = [scores]
        return scores.scatter(1, ids[:, so_far.shape[1], None], 1e4)

    start = now(ids.device)
    with without_cudnn():
        method(
            ids[:, :prompt],
            attention_mask=torch.ones_like(ids[:, :prompt]),
            **{CACHE: cache},
            max_new_tokens=ids.shape[1] - prompt,
            do_sample=False,
            logits_processor=[follow],
        )
    decode = now(ids.device) - first[0]
    if is_stock:
        return Run(first[0] - start, decode, 0.0, bytes_of(cache), "sdpa")
    error = require_close(name, last[0][:1], _last_step(model, cache, ids), TOLERANCE) if is_checked else 0.0
    return Run(first[0] - start, decode, error, cache.nbytes, cache.backend + (" in a graph" if cache.replays else ""))


def _last_step(model: Any, cache: Any, ids: Tensor) -> Tensor:
    stock = DynamicCache()
    for index, (keys, values) in enumerate(cache):
        stock.update(keys[:1, :, :-1], values[:1, :, :-1], index)
    with without_cudnn():
        return model(ids[:1, -2:-1], **{CACHE: stock}).logits[:, -1]  # type: ignore[no-any-return]
