"""The answers that `max_bytes` alone keeps, on the documents of `long_facts`, and the time that a profile takes.

A limit is a share of the full cache's bytes at the end of the questions. `share` is what the cache then has on the
device, and `chosen` is its setting.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import DynamicCache

from ... import data
from ...data.needles import Documents
from ...hf import calibrate, for_model
from ...hf.eval import runner
from ...hf.model.config import ModelInfo
from ..common.timing import Row, now
from .documents import SMOLLM2
from .long_facts import SMOLLM3, load, make_documents

# The full cache's bytes over the limit's, and `offload`.
LIMITS = (2, None), (4, None), (8, None), (10, False)


def measure(device: torch.device, small: bool) -> Iterator[Row]:
    if small:
        return measure_model(SMOLLM2["135M"], device, 1024, LIMITS[:1], 1, ["lines"])
    return measure_model(SMOLLM3, device, 61440)


@torch.no_grad()
def measure_model(
    name: str, device: torch.device, prompt: int, limits: Sequence[tuple[int, bool | None]] = LIMITS,
    documents: int = 2, kinds: Sequence[str] = data.KINDS, weights: str | None = None,
) -> Iterator[Row]:  # fmt: skip
    """Yield a row for the full cache, which has the profile's time, and one for each limit."""
    model, tokenizer = load(name, device)
    context = ModelInfo(model).text.max_position_embeddings
    batches = [x.to(device) for x in make_documents(tokenizer, prompt, context, documents, kinds)]
    about: Row = {"model": name.rstrip("/").rpartition("/")[2], "weights": weights}
    about |= {"prompt": batches[0].prompts.shape[1], "questions": sum(x.facts.shape[:2].numel() for x in batches)}

    answers: dict[str, Any] = {}
    full_bytes = {}
    for kind, batch in zip(kinds, batches, strict=True):
        answers[kind] = _answers(model, cache := DynamicCache(config=model.config), batch)
        full_bytes[kind] = runner.bytes_of(cache)
    del cache
    start = now(device)
    calibrate(model, tokenizer=tokenizer)
    about_full = {"divisor": 1, "offload": None, "chosen": "DynamicCache", "share": 1.0}
    yield about | about_full | answers | {"answers": sum(answers.values()), "profile_s": now(device) - start}

    for divisor, offload in limits:
        shares, chosen = [], []
        for kind, batch in zip(kinds, batches, strict=True):
            limited = for_model(model, max_bytes=full_bytes[kind] // divisor, offload=offload)
            answers[kind] = _answers(model, limited, batch)
            shares.append(runner.bytes_of(limited) / full_bytes[kind])
            chosen.append(str(limited.state.plan))
        if max(shares) > 1 / divisor:
            raise RuntimeError(f"The cache took {max(shares):.3f} of the full one's bytes, not 1/{divisor}.")
        found: Row = {
            "divisor": divisor,
            "offload": offload,
            "chosen": " or ".join(dict.fromkeys(chosen)),
            "share": max(shares),
        }
        yield about | found | answers | {"answers": sum(answers.values())}


def _answers(model: Any, cache: Any, documents: Documents) -> int:
    runner.read_prompts(model, cache, documents)
    if documents.steps:
        runner.follow_continuations(model, cache, documents)
    return int(runner.ask_questions(model, cache, documents).sum())
