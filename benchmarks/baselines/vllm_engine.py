"""Start vLLM with one cache in this process, and ask it for tokens."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

OURS, FULL, FP8, INT4 = "kvfold_int4", "auto", "fp8", "int4_per_token_head"
SPARSE = f"{OURS}+sparse"
ON_GPU = torch.cuda.is_available()
Measures = Iterator[tuple[str, Any]]


class Job(NamedTuple):
    name: str  # a --kv-cache-dtype, and perhaps "+" and a feature
    peer_backend: str | None = None
    # Returns when this process may go on. Until then, the others are starting too.
    await_turn: Callable[[], object] = lambda: None

    @property
    def cache(self) -> str:
        return self.name.partition("+")[0]

    @property
    def feature(self) -> str:
        return self.name.partition("+")[2]


def start(job: Job, model: str, block: int, blocks: int | None, size: int = 2**28, **options: Any) -> Any:
    """Start an engine with a cache of `blocks`, or else `size` bytes. vLLM cannot measure memory beside others."""
    from vllm import LLM

    return LLM(
        model, kv_cache_dtype=job.cache, attention_backend="CUSTOM" if job.cache == OURS else job.peer_backend,
        block_size=block, num_gpu_blocks_override=blocks, kv_cache_memory_bytes=size, gpu_memory_utilization=0.01,
        skip_tokenizer_init=True, enforce_eager=not ON_GPU, disable_log_stats=False, **options,
    )  # fmt: skip


def layers_of(llm: Any) -> list[Any]:
    return list(llm.llm_engine.vllm_config.compilation_config.static_forward_context.values())


def back_end(job: Job, llm: Any) -> str:
    layer = layers_of(llm)[0]
    return str(layer.impl.backend.__name__ if job.cache == OURS else layer.attn_backend.get_name())


def preemptions(llm: Any) -> int:
    return sum(x.value for x in llm.get_metrics() if x.name == "vllm:num_preemptions")


def greedy(new: int, **options: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False, **options)


def generate(llm: Any, prompts: Sequence[list[int]], new: int, **options: Any) -> list[Any]:
    return run(llm, prompts, [greedy(new, **options)] * len(prompts))


def run(llm: Any, prompts: Sequence[list[int]], samplings: list[Any]) -> list[Any]:
    results = llm.generate([{"prompt_token_ids": x} for x in prompts], samplings, use_tqdm=False)
    if [len(x.outputs[0].token_ids) for x in results] != [x.max_tokens for x in samplings]:
        raise RuntimeError("A request was cut short.")
    return results  # type: ignore[no-any-return]


def seconds(llm: Any, prompts: Sequence[list[int]], new: int) -> float:
    """Time requests that find nothing in the prefix cache."""
    llm.reset_prefix_cache()
    began = time.perf_counter()
    results = generate(llm, prompts, new)
    spent = time.perf_counter() - began
    if any(x.num_cached_tokens >= 256 for x in results) and not preemptions(llm):
        raise RuntimeError("A prompt was found in a cache.")
    return spent


def require_hits(results: list[Any]) -> None:
    if any(len(x.prompt_token_ids) - x.num_cached_tokens > 2 * 256 for x in results):
        raise RuntimeError("A prompt was not found in the cache.")


def logprobs_of(result: Any) -> torch.Tensor:
    """Return [tokens, vocabulary] for a request with `flat_logprobs` and all of its `logprobs`."""
    sample = result.outputs[0]
    ids, values = (
        torch.tensor(list(x)).view(len(sample.token_ids), -1)
        for x in (sample.logprobs.token_ids, sample.logprobs.logprobs)
    )
    return values.new_empty(len(ids), int(ids.max()) + 1).scatter(1, ids, values)
