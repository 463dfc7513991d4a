"""kvfold's int4 beside vLLM's own caches, in the same vLLM: `python benchmarks/vllm_peer.py [speed] [quality]`.

It prints JSON. Speed is at Llama-3.1-8B's shape with random weights, and needs an 80 GB GPU. Each cache has a process
of its own, since vLLM takes all the memory that it finds.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvfold
from kvfold.bench import passages
from kvfold.bench.machine import describe
from kvfold.bench.models import random_llama

OURS, FULL, FP8, INT4 = CACHES = "kvfold_int4", "auto", "fp8", "int4_per_token_head"
ON_GPU = torch.cuda.is_available()
BLOCK = 256
Row = dict[str, Any]


class Shapes(NamedTuple):
    batch: int = 8
    long: int = 32768
    short: int = 1024
    steps: int = 128
    requests: int = 256  # more than fit at once, in any of the caches
    prompt: int = 8192
    answer: int = 1024
    blocks: int = 16  # of the text whose KL is taken
    forced: int = 128


SMALL = Shapes(batch=2, long=40, short=8, steps=4, requests=3, prompt=20, answer=2, blocks=2, forced=16)
# A request resumes from its last whole block. At a block's edge it so has no exact recent tokens, the worst case.
CASES = "kl", "kl_after_hit", "kl_after_preemption", "kl_after_preemption_at_edge"
# A ratio's name, its measure, its numerator and its denominator.
RATIOS = (
    ("long step, fp8 / ours", "long_step_ms", FP8, OURS),
    ("long step, bf16 / ours", "long_step_ms", FULL, OURS),
    ("long step, vLLM's int4 / ours", "long_step_ms", INT4, OURS),
    ("short step, ours / bf16", "short_step_ms", OURS, FULL),
    ("prefill, ours / bf16", "prefill_s", OURS, FULL),
    ("tokens that fit, ours / bf16", "tokens_that_fit", OURS, FULL),
    ("output tokens a second, ours / fp8", "output_tokens_per_s", OURS, FP8),
    *(
        (f"{case}, ours / {name}", case, OURS, peer)
        for case in CASES
        for name, peer in (("for_model", "for_model"), ("vLLM's int4", INT4))
    ),
)


def start(model: str, cache: str, peer_backend: str | None, **options: Any) -> tuple[Any, Row]:
    from vllm import LLM

    options |= {} if ON_GPU else {"enforce_eager": True, "kv_cache_memory_bytes": 2**28}
    backend = "CUSTOM" if cache == OURS else peer_backend
    llm = LLM(model, kv_cache_dtype=cache, attention_backend=backend, skip_tokenizer_init=True, **options)
    layer = next(iter(llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()))
    return llm, {"back_end": layer.impl.backend.__name__ if cache == OURS else layer.attn_backend.get_name()}


def generate(llm: Any, prompts: list[list[int]], new: int, **options: Any) -> list[Any]:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False, **options)
    return llm.generate([{"prompt_token_ids": x} for x in prompts], sampling, use_tqdm=False)


def speed(cache: str, peer_backend: str | None, shapes: Shapes) -> Row:
    config = random_llama(torch.device("meta"), shapes == SMALL).config
    config.architectures = ["LlamaForCausalLM"]
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        options = {"max_model_len": shapes.long + 2 * shapes.steps, "max_num_seqs": shapes.requests}
        llm, row = start(folder, cache, peer_backend, load_format="dummy", dtype="bfloat16", **options)

    def texts(count: int, tokens: int) -> list[list[int]]:
        return torch.randint(config.vocab_size, (count, tokens)).tolist()

    def seconds(prompts: list[list[int]], new: int) -> float:
        began = time.perf_counter()
        generate(llm, prompts, new)
        return time.perf_counter() - began

    def step_ms(prompts: list[list[int]]) -> float:
        """The first call fills the prefix cache. The others then differ only in their decode steps."""
        lead = shapes.steps // 4
        seconds(prompts, lead)
        few, many = (min(seconds(prompts, new) for _ in range(3)) for new in (lead, lead + shapes.steps))
        return (many - few) / shapes.steps * 1000

    row["tokens_that_fit"] = llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens
    row["short_step_ms"] = step_ms(texts(1, shapes.short))
    row["long_step_ms"] = step_ms(texts(shapes.batch, shapes.long))
    row["prefill_s"] = min(seconds(texts(1, shapes.long), 1) for _ in range(3))
    spent = seconds(texts(shapes.requests, shapes.prompt), shapes.answer)
    return row | {"output_tokens_per_s": shapes.requests * shapes.answer / spent}


def text_of(model: str, shapes: Shapes) -> tuple[list[int], list[int], list[int]]:
    """A prompt that needs a new block a quarter of the way through its continuation; that; and another such prompt."""
    ids = passages.tokens_of(AutoTokenizer.from_pretrained(model), "prose")
    length = shapes.blocks * BLOCK - shapes.forced // 4
    return ids[:length], ids[length:][: shapes.forced], ids[2 * length :][:length]


@torch.no_grad()
def in_transformers(model: str, shapes: Shapes, profile: Path) -> tuple[Tensor, Row]:
    """The fp32 model's log-probabilities, and `for_model`'s distance from them. It also saves the profile."""
    (prompt, forced, other), device = text_of(model, shapes), "cuda" if ON_GPU else "cpu"
    own = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device)
    ids = torch.tensor([prompt + forced[:-1]], device=device)
    wanted = own(ids, logits_to_keep=len(forced)).logits[0].log_softmax(-1).cpu()
    if ON_GPU:
        own = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).to(device)
    cache, parts = kvfold.for_model(own, "int4"), ids.split([len(prompt)] + [1] * (len(forced) - 1), 1)
    logits = torch.cat([own(x, past_key_values=cache, logits_to_keep=1).logits[0] for x in parts])
    kl = float(passages.kl(logits.float().log_softmax(-1).cpu(), wanted).mean())
    kvfold.calibrate(own, other[:BLOCK] if shapes == SMALL else None).save(profile)
    return wanted, dict.fromkeys(CASES, kl)


def quality(cache: str, peer_backend: str | None, shapes: Shapes, model: str, profile: Path, wanted: Tensor) -> Row:
    prompt, forced, other = text_of(model, shapes)
    # vLLM's null block and both prompts. When either needs a new block, the second request is preempted.
    llm, row = start(
        model, cache, peer_backend, dtype="bfloat16" if ON_GPU else "float32", block_size=BLOCK, max_num_seqs=2,
        num_gpu_blocks_override=2 * shapes.blocks + 1, max_model_len=(shapes.blocks + 1) * BLOCK, max_logprobs=-1,
        enable_trace_replay=True, disable_log_stats=False, additional_config={"kvfold_profile": str(profile)},
    )  # fmt: skip
    options = {"trace_decode_token_ids": forced, "logprobs": wanted.shape[1], "flat_logprobs": True}
    # The other request runs out of room before this one, or after it.
    longer, shorter = other + other[: shapes.forced // 8], other[: -shapes.forced // 8]
    for case, others in zip(CASES, ([], [], [longer], [shorter]), strict=True):
        result = generate(llm, [*others, prompt], len(forced), **options)[-1]
        flat = result.outputs[0].logprobs
        ids, logprobs = (torch.tensor(list(x)).view(len(forced), -1) for x in (flat.token_ids, flat.logprobs))
        row[case] = float(passages.kl(torch.empty_like(wanted).scatter(1, ids, logprobs), wanted).mean())
        if case == "kl_after_hit":
            row["tokens_hit"] = result.num_cached_tokens
        if case != "kl":
            llm.reset_prefix_cache()
    return row | {"preemptions": sum(x.value for x in llm.get_metrics() if x.name == "vllm:num_preemptions")}


def apart(work: Callable[..., Any], *arguments: Any) -> Any:
    """What it prints goes to stderr."""
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=os.dup2, initargs=(2, 1)) as pool:
        return pool.submit(work, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["speed", "quality"], help="speed or quality; both by default")
    parser.add_argument("--caches", nargs="+", default=CACHES, choices=CACHES)
    parser.add_argument("--peer-backend", help="the other caches' --attention-backend; vLLM's choice by default")
    parser.add_argument("--model", default=passages.MODELS[1], help="the trained model of the quality suite")
    parser.add_argument("--small", action="store_true", help="small shapes, which only show that the script runs")
    given = parser.parse_args()
    if unknown := set(given.suites) - {"speed", "quality"}:
        parser.error(f"the suites are speed and quality, not {unknown.pop()}")
    # The engine stays in its caller's process, which can then see the back end that runs.
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    shapes, failures = SMALL if given.small else Shapes(), []
    rows: dict[str, Row] = {cache: {} for cache in given.caches}

    def measure(work: Callable[..., Row], *arguments: Any) -> None:
        for cache in given.caches:
            try:
                rows[cache] |= apart(work, cache, given.peer_backend, shapes, *arguments)
            except Exception as error:  # the other caches' figures are still worth having
                failures.append(f"{work.__name__} of {cache}: {error!r}")

    if "speed" in given.suites:
        measure(speed)
    if "quality" in given.suites:
        with tempfile.TemporaryDirectory() as folder:
            profile = Path(folder, "profile")
            wanted, rows["for_model"] = apart(in_transformers, given.model, shapes, profile)
            measure(quality, given.model, profile, wanted)
    ratios = {
        name: rows[a][key] / rows[b][key]
        for name, key, a, b in RATIOS
        if key in rows.get(a, ()) and key in rows.get(b, ())
    }
    found = {"machine": describe(ON_GPU), "shapes": shapes._asdict(), "rows": rows, "ratios": ratios}
    print(json.dumps(found | {"failures": failures}, indent=1))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
