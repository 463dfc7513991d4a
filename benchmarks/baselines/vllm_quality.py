"""A trained model's KL from its fp32 self, and its recall of facts, through vLLM's decode steps and `for_model`'s."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

import kvfold
from kvfold.bench.accuracy import documents
from kvfold.data.needles import kl_divergence

from .vllm_engine import ON_GPU, Job, Measures, generate, logprobs_of, preemptions, start

BLOCK = 256
# A request resumes from whole blocks, so one that is preempted at a block's edge has the least left to compute.
CASES = "kl", "kl_after_hit", "kl_after_preemption", "kl_after_preemption_at_edge"


class Shapes(NamedTuple):
    blocks: int = 16  # of the prompt
    steps: int = 128  # over which the KL is taken
    facts: int = 8  # that are asked for after them; with more, the answer would outgrow a block


SMALL = Shapes(blocks=2, steps=16, facts=0)


class Text(NamedTuple):
    prompt: list[int]  # it needs a new block a quarter of the way through the steps
    forced: list[int]  # the steps, and then the questions
    answers: Tensor  # [facts, digits]: the places in `forced` that give the numbers
    other: list[int]  # another such prompt


def text_of(model: str, shapes: Shapes) -> Text:
    length = shapes.blocks * BLOCK - shapes.steps // 4
    texts = documents.with_facts(documents.tokenizer_of(model), 2, length, shapes.steps, ["prose"])
    prompt, other = texts.prompts.tolist()
    answers = texts.answers[0].nonzero().view(texts.facts.shape[1], -1)[: shapes.facts]  # a token for each digit
    questions = texts.questions[0, : int(answers.max()) + 1 if shapes.facts else 0]
    return Text(prompt, texts.continuations[0, :-1].tolist() + questions.tolist(), shapes.steps + answers, other)


def scored(case: str, found: Tensor, wanted: Tensor, text: Text, shapes: Shapes) -> Measures:
    """Yield the KL and the facts recalled, from the log-probabilities for each of `forced`."""
    yield case, float(kl_divergence(found, wanted)[: shapes.steps].mean())
    yield f"{case}_facts", int((found.argmax(1) == torch.tensor(text.forced))[text.answers].all(1).sum())


@torch.no_grad()
def in_transformers(job: Job, shapes: Shapes, model: str, folder: Path) -> Measures:
    """Measure `for_model`, and leave the fp32 model's log-probabilities and the profile in `folder`."""
    text, device = text_of(model, shapes), "cuda" if ON_GPU else "cpu"
    prompt, forced, _, other = text
    own = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device)
    ids = torch.tensor([prompt + forced[:-1]], device=device)
    wanted = own(ids, logits_to_keep=len(forced)).logits[0].log_softmax(-1).cpu()
    torch.save(wanted, folder / "wanted")
    if ON_GPU:
        own = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).to(device)
    cache, parts = kvfold.for_model(own, "int4"), ids.split([len(prompt)] + [1] * (len(forced) - 1), 1)
    logits = torch.cat([own(x, past_key_values=cache, logits_to_keep=1).logits[0] for x in parts])
    kvfold.calibrate(own, other[:BLOCK] if shapes == SMALL else None).save(folder / "profile")
    yield from scored("kl", logits.float().log_softmax(-1).cpu(), wanted, text, shapes)


def in_vllm(job: Job, shapes: Shapes, model: str, folder: Path) -> Measures:
    prompt, forced, _, other = text = text_of(model, shapes)
    job.await_turn()
    wanted = torch.load(folder / "wanted")
    # vLLM's null block and both prompts. When either needs a new block, the second request is preempted.
    # Scheduling ahead would preempt it before its newest block is cached, and so hide the case at the edge.
    llm = start(
        job, model, BLOCK, 2 * shapes.blocks + 1, dtype="bfloat16" if ON_GPU else "float32", max_num_seqs=2,
        max_model_len=(shapes.blocks + 1) * BLOCK, max_logprobs=-1, enable_trace_replay=True,
        additional_config={"kvfold_profile": str(folder / "profile")}, async_scheduling=False,
    )  # fmt: skip
    options = {"trace_decode_token_ids": forced, "logprobs": wanted.shape[1], "flat_logprobs": True}
    # The other request runs out of room before this one, or never: then this one's blocks all stay in the cache.
    longer, shorter = other + other[: shapes.steps // 8], other[: shapes.blocks * BLOCK - len(forced)]
    for case, others in zip(CASES, ([], [], [longer], [shorter]), strict=True):
        result = generate(llm, [*others, prompt], len(forced), **options)[-1]
        yield from scored(case, logprobs_of(result), wanted, text, shapes)
        if case == "kl_after_hit":
            yield "tokens_hit", result.num_cached_tokens
        if case != "kl":
            llm.reset_prefix_cache()
    yield "preemptions", preemptions(llm)
