"""One cache's speed and size in vLLM, at Llama-3.1-8B's shape with random weights."""

import math
import time
from collections.abc import Collection
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from kvfold.data.needles import kl_divergence

from .vllm_engine import (
    FP8,
    FULL,
    ON_GPU,
    OURS,
    SPARSE,
    Job,
    Measures,
    generate,
    layers_of,
    logprobs_of,
    preemptions,
    require_hits,
    seconds,
)  # fmt: skip
from .vllm_turns import SPARSE_CHUNK, Model, in_turn

# Tokens are counted for 92% of an 80 GB GPU.
MEMORY = 0.92 * 80 * 2**30
DRAFTS = 3
_PLAIN = "outputs", "prefill", "long_step", "short_step", "longest_prefill"
# The methods of `Bench` that each engine runs. A bf16 cache of the longest step does not fit in 80 GB.
PLANS = {
    FULL: (*_PLAIN, "sizes"),
    OURS: (*_PLAIN, "longest_step", "short_requests", "sizes", "throughput"),
    FP8: (*_PLAIN, "longest_step", "sizes", "throughput"),
    SPARSE: (*_PLAIN, "longest_step", "short_requests", "sizes"),
    f"{OURS}+drafts": ("outputs", "long_step"),
    f"{FP8}+drafts": ("outputs", "long_step"),
    f"{OURS}+offload": ("outputs", "load"),
    f"{FULL}+offload": ("outputs", "load"),
}


class Shapes(NamedTuple):
    batch: int = 8
    long: int = 32768
    short: int = 1024
    longest_batch: int = 4
    longest: int = 131072
    steps: int = 64
    slots: int = 256  # `kvfold serve`'s --max-num-seqs
    # The throughput test has this part of the tokens that fit, so that a few requests are more than fit. These are
    # three full rounds for fp8, and leave kvfold's last round partly empty.
    part: int = 7
    requests: int = 42
    prompt: int = 8192
    answer: int = 1024


SMALL = Shapes(2, 600, 8, 1, 700, steps=4, slots=4, part=1, requests=3, prompt=300, answer=2)


def measure(job: Job, shapes: Shapes, model: Model, only: Collection[str] | None = None) -> Measures:
    plan = [name for name in PLANS[job.name] if only is None or name in only]

    def work(llm: Any, is_rehearsal: bool) -> Measures:
        bench = Bench(llm, shapes._replace(steps=4, requests=4, answer=4) if is_rehearsal else shapes)
        for name in plan:
            yield from getattr(bench, name)()

    spare = 1024  # tokens of a request, for its answer and its last block
    tokens = (2 if job.feature == "offload" else shapes.batch) * (shapes.long + spare)
    if "longest_step" in plan:
        tokens = max(tokens, shapes.longest_batch * (shapes.longest + spare))
    # These are `vllm serve`'s chunks on such a GPU, and `kvfold serve`'s for a sparse prefill.
    options: dict[str, Any] = {"max_num_batched_tokens": SPARSE_CHUNK if job.name == SPARSE else 8192}
    if job.feature == "drafts":
        lookup = {"method": "ngram_gpu", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
        options["speculative_config"] = lookup | {"num_speculative_tokens": DRAFTS}
    if job.feature == "offload":  # in GiB, with room for the prompt twice
        options["kv_offloading_size"] = shapes.long * (2**17 if job.cache == FULL else 2**16) * 2 / 2**30
    slots = shapes.batch if job.feature in ("drafts", "offload") else shapes.slots
    longest = min(shapes.longest, tokens - 2 * spare) + spare
    yield from in_turn(
        job, model, work, tokens=tokens, max_model_len=longest, max_num_seqs=slots, max_logprobs=-1,
        **options,
    )  # fmt: skip


class Bench:
    def __init__(self, llm: Any, shapes: Shapes) -> None:
        self.llm, self.shapes, self.config = llm, shapes, llm.llm_engine.vllm_config
        self.runner = llm.llm_engine.model_executor.driver_worker.worker.model_runner
        self.pool = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool

    def outputs(self) -> Measures:
        """Yield the log-probabilities of a prefill and a step, for the same tokens in every engine."""
        yield "short_logprobs", self._logprobs(self.shapes.short)

    def prefill(self) -> Measures:
        yield "long_logprobs", self._logprobs(self.shapes.long)  # which also warms up
        yield "prefill_s", min(seconds(self.llm, self._texts(1, self.shapes.long), 1) for _ in range(2))

    def longest_prefill(self) -> Measures:
        yield "longest_prefill_s", seconds(self.llm, self._texts(1, self.shapes.longest), 1)

    def short_step(self) -> Measures:
        yield "short_step_ms", self._step_ms(self._texts(1, self.shapes.short))

    def long_step(self) -> Measures:
        yield "long_step_ms", self._step_ms(self._texts(self.shapes.batch, self.shapes.long))

    def longest_step(self) -> Measures:
        yield "longest_step_ms", self._step_ms(self._texts(self.shapes.longest_batch, self.shapes.longest))

    def short_requests(self) -> Measures:
        prompts = self._texts(2 * self.shapes.batch, self.shapes.short)
        yield "short_requests_s", min(seconds(self.llm, prompts, self.shapes.steps) for _ in range(3))

    def load(self) -> Measures:
        """Time the first token of a prompt whose blocks are only in host memory."""
        prompts, times = self._texts(1, self.shapes.long), []
        self._empty_gpu_cache(keeps_host=False)
        wanted = logprobs_of(generate(self.llm, prompts, 1, logprobs=-1, flat_logprobs=True)[0])
        for options in ({}, {}, {}, {}, {"logprobs": -1, "flat_logprobs": True}):
            self._empty_gpu_cache(keeps_host=True)
            began = time.perf_counter()
            results = generate(self.llm, prompts, 1, **options)
            times.append(time.perf_counter() - began)
            require_hits(results)
        yield "load_ms", min(times) * 1000
        yield "load_kl", float(kl_divergence(logprobs_of(results[0]), wanted))

    def sizes(self) -> Measures:
        """Measure a token's bytes, and the peak of all else: weights, exact tokens, activations and scratch."""
        token_bytes, other_bytes, fit = self._sizes()
        yield from {"token_bytes": token_bytes, "other_GB": other_bytes / 1e9, "tokens_that_fit": fit}.items()

    def throughput(self) -> Measures:
        """This comes last, since it takes blocks out of vLLM's pool."""
        shapes, block = self.shapes, self.config.cache_config.block_size
        self.llm.reset_prefix_cache()
        self.pool.get_new_blocks(max(self.pool.get_num_free_blocks() - self._sizes()[2] // shapes.part // block, 0))
        yield "throughput_cache_tokens", self.pool.get_num_free_blocks() * block
        spent = seconds(self.llm, self._texts(shapes.requests, shapes.prompt), shapes.answer)
        yield "output_tokens_per_s", shapes.requests * shapes.answer / spent
        yield "throughput_preemptions", preemptions(self.llm)

    def _logprobs(self, tokens: int) -> Any:
        options = {"allowed_token_ids": [1], "logprobs": -1, "flat_logprobs": True}
        return logprobs_of(generate(self.llm, self._texts(1, tokens), 2, **options)[0]).numpy()

    def _texts(self, count: int, tokens: int) -> list[list[int]]:
        size, generator = self.config.model_config.get_vocab_size(), torch.Generator().manual_seed(count + tokens)
        return torch.randint(size, (count, tokens), generator=generator).tolist()

    def _step_ms(self, prompts: list[list[int]]) -> float:
        """Time the steps in which every request has its token and all drafts: the better of two runs' means."""
        self._fill(prompts)
        execute, width, starts = self.runner.execute_model, 1 + self.config.num_speculative_tokens, list[float]()

        def timed(step: Any, *others: Any, **options: Any) -> Any:
            if list(step.num_scheduled_tokens.values()) == [width] * len(prompts):
                starts.append(time.perf_counter())
            return execute(step, *others, **options)

        def run() -> float:
            starts.clear()
            results = generate(self.llm, prompts, self.shapes.steps + 8)
            require_hits(results)
            # The host runs ahead of the device in the first steps.
            return (starts[-1] - starts[len(starts) // 8]) / (len(starts) - 1 - len(starts) // 8) * 1000

        with patch.object(self.runner, "execute_model", timed):
            best = min(run(), run())
        total = sum(x.outputs[0].cumulative_logprob for x in generate(self.llm, prompts, 2, logprobs=0))
        if not math.isfinite(total) or preemptions(self.llm):
            raise RuntimeError("The model's output is not finite, or the requests did not all run at once.")
        return best

    def _fill(self, prompts: list[list[int]]) -> None:
        """Put prompts in the prefix cache without running the model. Their blocks repeat those of one real prefill."""
        self.llm.reset_prefix_cache()
        generate(self.llm, self._texts(1, self.shapes.prompt), 1)
        real, hidden = (
            [x.block_id for x in self.pool.blocks if x.block_hash],
            self.config.model_config.get_hidden_size(),
        )

        def skip(positions: torch.Tensor, **others: Any) -> torch.Tensor:
            return positions.new_zeros(len(positions), hidden, dtype=torch.bfloat16)

        with patch.object(self.runner.model, "forward", skip):
            generate(self.llm, prompts, 1)
        for layer in layers_of(self.llm):
            if not (sample := layer.kv_cache[real]).flatten(1).any(1).all():
                raise RuntimeError("The prefill's blocks were lost.")
            for part in layer.kv_cache.split(len(real)):
                part.copy_(sample[: len(part)])

    def _empty_gpu_cache(self, keeps_host: bool) -> None:
        deadline = time.monotonic() + 10
        while True:  # until the copies to the host have ended
            generate(self.llm, self._texts(1, 2), 2)
            if self.llm.reset_prefix_cache(reset_connector=not keeps_host):
                break
            if time.monotonic() > deadline:
                raise RuntimeError("vLLM does not give up its blocks.")
        for layer in layers_of(self.llm):
            layer.kv_cache.zero_()
        if ON_GPU:
            torch.cuda.synchronize()

    def _sizes(self) -> tuple[float, int, int]:
        cache, storages = self.config.cache_config, (x.kv_cache.untyped_storage() for x in layers_of(self.llm))
        held = sum({x.data_ptr(): x.nbytes() for x in storages}.values())
        token_bytes = held / (cache.num_gpu_blocks * cache.block_size)
        other_bytes = torch.cuda.max_memory_allocated() - held if ON_GPU else 0
        return token_bytes, other_bytes, int((MEMORY - other_bytes) / token_bytes)
