"""Long requests on a trained model in vLLM: one whole request, answers about planted facts, and many at once."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer

from kvfold import data
from kvfold.bench.accuracy.long_facts import make_documents
from kvfold.data import needles
from kvfold.hf.eval.evaluate import STEPS

from .vllm_engine import FP8, FULL, OURS, SPARSE, Job, Measures, greedy, preemptions, require_hits, run, seconds
from .vllm_turns import SPARSE_CHUNK, Model, in_turn

# The functions of this file that each engine runs.
PLANS = dict.fromkeys((SPARSE, FP8, FULL, OURS), ("request", "answers", "throughput"))


class Shapes(NamedTuple):
    prompt: int = 61440
    answer: int = 512
    context: int = 65536
    requests: int = 32
    documents: int = 2  # of each kind
    steps: int = STEPS  # before the questions
    questions: int = 16  # of a document
    cache_bytes: int = 60 * 10**9  # what an 80 GB GPU has left


SMALL = Shapes(600, 3, 1024, requests=2, documents=1, steps=2, questions=1, cache_bytes=2**27)


class Texts(NamedTuple):
    facts: list[needles.Documents]  # those of `kvfold bench long_facts`
    prompts: list[list[int]]  # of prose and code, which overlap but start at different places


def texts_of(model: str, shapes: Shapes) -> Texts:
    tokenizer = AutoTokenizer.from_pretrained(model)
    facts = make_documents(
        tokenizer, shapes.prompt, shapes.context, shapes.documents, data.KINDS, 0, shapes.steps, shapes.questions
    )
    real = {kind: text for kind in data.KINDS if (text := needles.built_in(tokenizer, kind)) is not None}
    many = needles.plant(tokenizer, real, shapes.requests // len(real), shapes.prompt, 0, questions=1)
    return Texts(facts, many.prompts.tolist())


def measure(job: Job, shapes: Shapes, model: Model, only: Collection[str] | None = None) -> Measures:
    assert model.weights is not None
    texts = texts_of(model.weights, shapes)

    def work(llm: Any, is_rehearsal: bool) -> Measures:
        own = shapes._replace(answer=4) if is_rehearsal else shapes
        given = Texts(texts.facts[:1], texts.prompts[:3]) if is_rehearsal else texts
        for step in (request, answers, throughput):
            if step.__name__ in PLANS[job.name] and (only is None or step.__name__ in only):
                yield from step(llm, given, own)

    yield from in_turn(
        job, model, work, size=shapes.cache_bytes, max_model_len=shapes.context, max_num_seqs=shapes.requests,
        max_num_batched_tokens=SPARSE_CHUNK, enable_trace_replay=True,
    )  # fmt: skip


def request(llm: Any, texts: Texts, shapes: Shapes) -> Measures:
    seconds(llm, [texts.prompts[0][: shapes.prompt // 3]], 2)  # a warm-up
    yield "first_token_s", seconds(llm, texts.prompts[:1], 1)
    yield "request_s", seconds(llm, texts.prompts[:1], shapes.answer)


def answers(llm: Any, texts: Texts, shapes: Shapes) -> Measures:
    """Feed all documents their continuations and questions as decode steps: anew, and in kvfold after a hit too."""
    prompts = [x for batch in texts.facts for x in batch.prompts.tolist()]
    forced = [x for batch in texts.facts for x in torch.cat([batch.continuations[:, :-1], batch.questions], 1).tolist()]
    llm.reset_prefix_cache()
    yield "questions", sum(len(batch.kinds) * batch.facts.shape[1] for batch in texts.facts)
    is_ours = llm.llm_engine.vllm_config.cache_config.cache_dtype == OURS
    for case in ("answers", "answers_after_hit")[: 1 + is_ours]:
        results = run(llm, prompts, [greedy(len(x), trace_decode_token_ids=x, logprobs=1) for x in forced])
        if case == "answers_after_hit":
            require_hits(results)
        guesses = ([max(step, key=lambda x: step[x].logprob) for step in x.outputs[0].logprobs] for x in results)
        recalled = {
            batch.kinds[0]: batch.recalled(torch.tensor([next(guesses) for _ in batch.kinds])[:, batch.steps + 1 :])
            for batch in texts.facts
        }
        yield case, sum(int(x.sum()) for x in recalled.values())
        yield f"{case}_by_kind", {kind: int(x.sum()) for kind, x in recalled.items()}


def throughput(llm: Any, texts: Texts, shapes: Shapes) -> Measures:
    yield "requests_per_minute", len(texts.prompts) * 60 / seconds(llm, texts.prompts, shapes.answer)
    yield "throughput_preemptions", preemptions(llm)
