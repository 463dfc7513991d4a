"""Decoding after a million tokens in int4, on a Llama with random bf16 weights. No bf16 cache would fit beside it.

The cache is filled with random tensors. `error` compares the last layer's attention with SDPA over its decoded tokens.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from ..hf import for_model, generate
from ..hf.arguments import CACHE
from .models import fill, random_llama
from .timing import TOLERANCE, Row, now, require_close


def measure(device: torch.device, small: bool) -> Iterator[Row]:
    model, (tokens, steps) = random_llama(device, small), (512, 4) if small else (1_000_000, 128)
    config, on_gpu, clock = model.config, device.type == "cuda", []
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    cache = fill(model, for_model(model, "int4"), 1, tokens)

    def note(so_far: Tensor, scores: Tensor) -> Tensor:
        clock.append(now(device))
        return scores

    ids = torch.randint(1, config.vocab_size, (1, tokens + 1), device=device)
    options = {"max_new_tokens": steps + 1, "do_sample": False, "logits_processor": [note]}
    generate(model, ids, attention_mask=torch.ones_like(ids), **{CACHE: cache}, **options)
    peak = torch.cuda.max_memory_allocated(device) / 2**30 if on_gpu else None

    layer = cache.core[-1]
    q = torch.randn(1, config.num_attention_heads, 1, config.head_dim, dtype=model.dtype, device=device)
    keys, values, _ = layer.read()
    yield {
        "tokens": tokens,
        "back_end": cache.backend,
        "tokens/s": steps / (clock[-1] - clock[0]),
        "cache_GiB": cache.nbytes / 2**30,
        "bf16_GiB": (keys.nbytes + values.nbytes) * config.num_hidden_layers / 2**30,
        "peak_GiB": peak,
        "error": require_close("int4", layer.attend(q), sdpa(q, keys, values, enable_gqa=True), TOLERANCE["exact"]),
    }
