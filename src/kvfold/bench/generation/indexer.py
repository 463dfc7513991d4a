"""A model with an indexer beside transformers' own caches: DeepSeek-V3.2's three dense layers, with random weights.

Every cache is filled with the same random tokens, since the stock indexer has no memory for a prompt of this length,
and made to follow the same ids. A step is the median. `error` compares the last logits with `DynamicCache`'s.
"""

import functools
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, StaticCache

from ...hf import disable, for_model, generate
from ...hf.eval.runner import bytes_of, without_cudnn
from ...hf.model.inputs import CACHE
from ..common.decoding import STOCK, TOLERANCE, Clock, Setting
from ..common.timing import Row, require_close

_SMALL = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "vocab_size": 512,
    "index_topk": 64,
}
STATIC = Setting("StaticCache", "eager")
SETTINGS = STOCK, STATIC, Setting("fp8", "graph"), Setting("fp8", "eager"), Setting("exact", "graph")


def measure(device: torch.device, small: bool) -> Iterator[Row]:
    model = random_deepseek(device, small)
    for batch, tokens in ((1, 256),) if small else ((1, 32768), (4, 32768)):
        yield from compare(model, batch, tokens, steps=4 if small else 24)


def random_deepseek(device: torch.device, small: bool) -> Any:
    torch.manual_seed(0)
    layers = 1 if small else 3  # in a narrow model, rounding changes the later layers' picks too much
    sizes = {"num_hidden_layers": layers, "mlp_layer_types": ["dense"] * layers} | (_SMALL if small else {})
    config = AutoConfig.for_model("deepseek_v32", **sizes, eos_token_id=None, pad_token_id=0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def compare(model: Any, batch: int, tokens: int, steps: int) -> Iterator[Row]:
    """Yield a row for each setting, with `steps` decode steps after `tokens`."""
    ids = torch.randint(1, model.config.vocab_size, (batch, tokens + steps + 2), device=model.device)
    stock: tuple[float, int, Tensor] | None = None
    for setting in SETTINGS:
        cache = filled_cache(model, setting, batch, tokens, ids.shape[1])
        method = functools.partial(generate, model) if setting.way == "graph" else model.generate
        clock, prompt = Clock(ids), ids[:, : tokens + 1]
        options = {"max_new_tokens": steps + 1, "do_sample": False, "disable_compile": True, CACHE: cache}
        with without_cudnn():
            method(prompt, attention_mask=torch.ones_like(prompt), logits_processor=[clock], **options)
        step, nbytes = statistics.median(clock.steps()), bytes_of(cache)
        back_end = "sdpa" if setting in (STOCK, STATIC) else cache.backend + " in a graph" * bool(cache.replays)
        del cache, options
        stock = stock or (step, nbytes, clock.last)
        yield {
            "shape": f"{batch} x {tokens}",
            "cache": setting.cache,
            "back_end": back_end,
            "step_ms": step * 1e3,
            "speedup": stock[0] / step,
            "cache_MB": nbytes / 1e6,
            "smaller": stock[1] / nbytes,
            "error": require_close(setting.cache, clock.last, stock[2], TOLERANCE),
        }


@torch.no_grad()
def filled_cache(model: Any, setting: Setting, batch: int, tokens: int, most: int) -> Any:
    """Return a cache with room for `most` tokens, which holds the same random `tokens` in every setting."""
    config, generator = model.config, torch.Generator(model.device).manual_seed(0)
    disable(model)
    cache: Any = DynamicCache(config=config) if setting == STOCK else StaticCache(config=config, max_cache_len=most)
    if is_ours := setting not in (STOCK, STATIC):
        cache = for_model(model, setting.cache)
    for index, layer in enumerate(model.model.layers):
        latent, rope, keys = (
            torch.randn(batch, 1, tokens, dim, generator=generator, dtype=model.dtype, device=model.device)
            for dim in (config.kv_lora_rank, config.qk_rope_head_dim, config.index_head_dim)
        )
        if is_ours:
            cache.core[index].append(latent, torch.cat([rope, keys], 3))
        elif hasattr(cache, "update_indexer"):
            cache.update(*layer.self_attn.expand_kv(latent, rope), index)
            cache.update_indexer(keys[:, 0], index)
        else:  # newer versions cache the latents, and expand them at each step
            cache.update(latent, rope, index)
            spare = most - tokens if setting == STATIC else 0
            counts = torch.arange(-spare, tokens + 1, device=model.device).expand(batch, -1)
            cache.update_compressed_states(keys[:, 0], index, counts, tokens)
    if is_ours:
        cache.count_written(tokens)
    return cache
