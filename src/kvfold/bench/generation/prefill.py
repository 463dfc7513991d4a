"""The first token of a long prompt, with and without sparse prefill.

Every call is `model.generate`, under `enable` or with the stock cache, whose prompt is forced onto cuDNN, or onto
vLLM's FlashAttention-3.
Llama-3.1-8B's shape has random weights, whose flat attention is the slowest case.
`attention_s` is the prompt's share of attention; kvfold's includes choosing, decoding and storing keys.
`keys_read` is a share of dense attention's. `error` is that of the first token's logits, from the first row's.
"""

import contextlib
import copy
import statistics
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM

from ... import ops
from ...data import needles
from ...hf import enable
from ...hf.cache.cache_layer import ModelLayer
from ...layer import Sparse, SparsePrefill
from ...ops.blocks import BLOCK, TILE
from ..accuracy.long_facts import load
from ..common.decoding import Clock, between, mark
from ..common.models import random_llama
from ..common.timing import Row, now, require_close

# Unrelated logits would give 1.4.
TOLERANCE = 0.5
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


class Way(NamedTuple):
    name: str
    options: dict[str, Any] | None  # of `enable`; None for the stock cache
    chunk: int | None = None


STOCK, INT4 = Way("DynamicCache", None), Way("int4", {})
FLASH = Way("DynamicCache, FlashAttention-3", None)  # it needs vLLM, a Hopper GPU and a prompt in one pass
SPARSE = Way("int4 + SparsePrefill()", {"prefill": SparsePrefill()})
BOTH = Way("int4 + SparsePrefill() + Sparse()", {"prefill": SparsePrefill(), "sparse": Sparse()})


def measure(device: torch.device, small: bool) -> Iterator[Row]:
    if small:
        way = Way("int4 + SparsePrefill(256)", {"prefill": SparsePrefill(256)}, 1024)
        yield from measure_random(device, 2048, [STOCK, way], 4, small=True)
        return
    for tokens in (16384, 26624, 32768):  # dense; the shortest that is not; and one that gains
        yield from measure_random(device, tokens, [INT4, SPARSE], repeats=3)
    yield from measure_random(device, 131072, [*stock_ways(device), SPARSE])
    yield from measure_random(device, 1_000_000, [BOTH._replace(chunk=32768)], 64)


def stock_ways(device: torch.device) -> list[Way]:
    """Return the stock cache on cuDNN, and on FlashAttention-3 too where that can run."""
    has_flash = find_spec("vllm") is not None and torch.cuda.get_device_capability(device)[0] == 9
    return [STOCK, *[FLASH] * has_flash]


def measure_trained(
    name: str, device: torch.device, tokens: int, ways: Sequence[Way], answer: int = 0, repeats: int = 1,
) -> Iterator[Row]:  # fmt: skip
    model, tokenizer = load(name, device)
    novel = needles.built_in(tokenizer, "prose")
    ids = torch.tensor([novel], device=device)[:, :tokens]
    for row in compare(model, ids, ways, answer, repeats):
        yield {"model": name.rstrip("/").rpartition("/")[2]} | row


def measure_random(
    device: torch.device, tokens: int, ways: Sequence[Way], answer: int = 0, repeats: int = 1,
    small: bool = False,
) -> Iterator[Row]:  # fmt: skip
    model = random_llama(device, small)
    ids = torch.randint(1, model.config.vocab_size, (1, tokens), device=device)
    for row in compare(model, ids, ways, answer, repeats):
        yield {"model": "Llama-3.1-8B's shape"} | row


def compare(model: Any, ids: Tensor, ways: Sequence[Way], answer: int, repeats: int) -> Iterator[Row]:
    """Time each way's first token `repeats` times. The last call goes on to answer."""
    wanted, device, tokens = None, ids.device, ids.shape[1]
    for way in ways:
        new = 0 if way == FLASH else answer  # its steps would be those of STOCK
        with _switched(shallow := _few_layers(model), way):
            _request(shallow, ids, way, min(new, 4))
        del shallow
        with _switched(model, way) as switch:
            if ids.is_cuda:
                torch.cuda.reset_peak_memory_stats(device)
            runs = [_request(model, ids, way, new * (turn == repeats - 1)) for turn in range(repeats)]
            back_end = ("vllm_flash_attn" if way == FLASH else "sdpa") if switch is None else switch.last.backend
            if switch is not None:
                switch.clear()
        last, config = runs[-1], model.config
        wanted = last.logits if wanted is None else wanted
        dense = config.num_hidden_layers * config.num_attention_heads * tokens**2 / 2
        yield {
            "tokens": tokens,
            "cache": way.name,
            "chunk": way.chunk,
            "back_end": back_end,
            "first_token_s": statistics.median(run.first_token for run in runs),
            "attention_s": statistics.median(run.attention for run in runs),
            "keys_read": last.blocks * BLOCK * TILE / dense or 1.0,
            "answer": new,
            "answer_s": last.answer if new else None,
            "peak_GiB": torch.cuda.max_memory_allocated(device) / 2**30 if ids.is_cuda else None,
            "error": require_close(way.name, last.logits, wanted, TOLERANCE),
        }


def _few_layers(model: Any) -> Any:
    """Make a model that meets the same shapes, and so has kernels compiled and cuDNN's plans made, in little time."""
    config = copy.deepcopy(model.config)
    config.num_hidden_layers = 4  # enough for the lightest layers of a sparse prefill, which have kernels of their own
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:4]
    with model.device:
        return AutoModelForCausalLM.from_config(config, dtype=model.dtype, attn_implementation="sdpa").eval()


def _switched(model: Any, way: Way) -> Any:
    return contextlib.nullcontext() if way.options is None else enable(model, "int4", **way.options)


def _flash(q: Tensor, k: Tensor, v: Tensor, *, scale: float, **_: object) -> Tensor:
    """Attend one whole prompt causally, in place of SDPA."""
    tokens, (q, k, v) = q.shape[2], (x[0].transpose(0, 1) for x in (q, k, v))
    starts = torch.arange(0, 2 * tokens, tokens, dtype=torch.int32, device=q.device)
    out: Tensor = import_module("vllm.vllm_flash_attn").flash_attn_varlen_func(
        q, k, v, tokens, starts, tokens, starts, causal=True, softmax_scale=scale, fa_version=3
    )
    return out.transpose(0, 1)[None]


class Request(NamedTuple):
    """Times are in seconds."""

    first_token: float
    attention: float
    answer: float  # after the first token
    blocks: int  # that sparse tiles read
    logits: Tensor


def _request(model: Any, ids: Tensor, way: Way, answer: int) -> Request:
    device, clock, marks, counts, first = ids.device, Clock(None), list[Any](), list[Tensor](), list[Tensor]()
    backend = ops.load(ops.choose(None, device))
    draw_blocks = backend.draw_blocks

    def timed(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(*args: Any, **kwargs: Any) -> Tensor:
            marks.append(mark(device))
            out = attend(*args, **kwargs)
            marks.append(mark(device))
            return out

        return call

    def counted(*args: Any) -> Any:
        drawn = draw_blocks(*args)
        counts.append(drawn.counts)
        return drawn

    def after_prompt(so_far: Tensor, scores: Tensor) -> Tensor:
        if not first:
            first.append(scores.clone())
            patches.close()
            torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew at each step
        return scores

    is_stock = way.options is None
    owner, name = (functional, "scaled_dot_product_attention") if is_stock else (ModelLayer, "attend_eagerly")
    with sdpa_kernel(_CUDNN_FIRST, set_priority=True), contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(owner, name, timed(_flash if way == FLASH else getattr(owner, name))))
        patches.enter_context(mock.patch.object(backend, "draw_blocks", counted))
        now(device)
        start = mark(device)
        model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max(answer, 1), do_sample=False, eos_token_id=[],
            pad_token_id=0, use_cache=True, prefill_chunk_size=way.chunk, logits_processor=[after_prompt, clock],
        )  # fmt: skip
    steps, attention = clock.steps(), sum(map(between, marks[::2], marks[1::2]))
    blocks = sum(int(x.sum()) + x.numel() * TILE // BLOCK for x in counts)
    return Request(between(start, clock.marks[0]), attention, sum(steps), blocks, first[0])
