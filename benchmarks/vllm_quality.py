"""A trained model's KL from its fp32 self, through vLLM's decode steps and through `for_model`'s."""

from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvfold
from kvfold.bench import passages
from vllm_engine import ON_GPU, Job, Measures, generate, preemptions, start

BLOCK = 256
# A request resumes from whole blocks, so one that is preempted at a block's edge has the least left to compute.
CASES = "kl", "kl_after_hit", "kl_after_preemption", "kl_after_preemption_at_edge"


class Shapes(NamedTuple):
    blocks: int = 16  # of the prompt
    forced: int = 128


SMALL = Shapes(blocks=2, forced=16)


def text_of(model: str, shapes: Shapes) -> tuple[list[int], list[int], list[int]]:
    """A prompt that needs a new block a quarter of the way through its continuation; that; and another such prompt."""
    ids = passages.tokens_of(AutoTokenizer.from_pretrained(model), "prose")
    length = shapes.blocks * BLOCK - shapes.forced // 4
    return ids[:length], ids[length:][: shapes.forced], ids[2 * length :][:length]


@torch.no_grad()
def in_transformers(job: Job, shapes: Shapes, model: str, folder: Path) -> Measures:
    """It leaves the fp32 model's log-probabilities in `folder`, and the profile."""
    (prompt, forced, other), device = text_of(model, shapes), "cuda" if ON_GPU else "cpu"
    own = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device)
    ids = torch.tensor([prompt + forced[:-1]], device=device)
    wanted = own(ids, logits_to_keep=len(forced)).logits[0].log_softmax(-1).cpu()
    torch.save(wanted, folder / "wanted")
    if ON_GPU:
        own = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).to(device)
    cache, parts = kvfold.for_model(own, "int4"), ids.split([len(prompt)] + [1] * (len(forced) - 1), 1)
    logits = torch.cat([own(x, past_key_values=cache, logits_to_keep=1).logits[0] for x in parts])
    kvfold.calibrate(own, other[:BLOCK] if shapes == SMALL else None).save(folder / "profile")
    yield "kl", float(passages.kl(logits.float().log_softmax(-1).cpu(), wanted).mean())


def in_vllm(job: Job, shapes: Shapes, model: str, folder: Path) -> Measures:
    prompt, forced, other = text_of(model, shapes)
    job.await_turn()
    wanted = torch.load(folder / "wanted")
    # vLLM's null block and both prompts. When either needs a new block, the second request is preempted.
    llm = start(
        job, model, BLOCK, 2 * shapes.blocks + 1, dtype="bfloat16" if ON_GPU else "float32", max_num_seqs=2,
        max_model_len=(shapes.blocks + 1) * BLOCK, max_logprobs=-1, enable_trace_replay=True,
        additional_config={"kvfold_profile": str(folder / "profile")},
    )  # fmt: skip
    options = {"trace_decode_token_ids": forced, "logprobs": wanted.shape[1], "flat_logprobs": True}
    # The other request runs out of room before this one, or never: then this one's blocks all stay in the cache.
    longer, shorter = other + other[: shapes.forced // 8], other[: -shapes.forced]
    for case, others in zip(CASES, ([], [], [longer], [shorter]), strict=True):
        result = generate(llm, [*others, prompt], len(forced), **options)[-1]
        flat = result.outputs[0].logprobs
        ids, logprobs = (torch.tensor(list(x)).view(len(forced), -1) for x in (flat.token_ids, flat.logprobs))
        yield case, float(passages.kl(torch.empty_like(wanted).scatter(1, ids, logprobs), wanted).mean())
        if case == "kl_after_hit":
            yield "tokens_hit", result.num_cached_tokens
        if case != "kl":
            llm.reset_prefix_cache()
    yield "preemptions", preemptions(llm)
