"""Answers and KL after long documents, on trained models with long contexts.

This is `kvfold eval` on two documents of each kind: prose and code with planted numbers, a haystack of such lines, and
one of UUID pairs. `share` is the bytes on the device, against the full cache's.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ... import data
from ...data import needles
from ...hf import calibrate
from ...hf.eval.comparison import compare
from ...hf.eval.evaluate import STEPS, choose
from ...hf.model.config import ModelInfo
from ..common.timing import Row
from .documents import SMOLLM2

SMOLLM3, GRANITE = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-4.0-350m"
# In so small a batch, `Sparse()` finds dense steps faster. Offloaded, it always draws, and so shows its budget's worth.
SETTINGS = (
    "int4", "int4+sparse+offload", "int4+sparse:2048", "int4+compress:0.35", "int4+prefill", "int4+prefill+sparse:2048",
)  # fmt: skip


def measure(device: torch.device, small: bool) -> Iterator[Row]:
    if small:
        yield from measure_model(SMOLLM2["135M"], device, 1024, ["int4", "int4+sparse:1/8"], 1, ["prose", "lines"])
    else:
        yield from measure_model(SMOLLM3, device, 61440)
        yield from measure_model(GRANITE, device, 28672, ["int4", "int4+sparse+offload", "int4+prefill"])
        budget = ["exact+prefill:6144"]  # that of `prefill_cpu`
        yield from measure_model(GRANITE, device, 16384, budget, kinds=["prose", "code"])


@torch.no_grad()
def measure_model(
    name: str, device: torch.device, prompt: int, settings: Sequence[Any] = SETTINGS, documents: int = 2,
    kinds: Sequence[str] = data.KINDS, seed: int = 0, weights: str | None = None,
) -> Iterator[Row]:  # fmt: skip
    """Yield a row for the full cache, and one for each setting.

    Args:
        name: A model's name on the hub, or a folder. The rows take its last part.
        prompt: The tokens of a document, before its steps and questions.
        settings: As `evaluate` takes them.
        documents: How many of each kind. They run as one batch.
        kinds: Of document. The first must be prose or code.
        weights: What the rows should say of weights that are not the published ones, such as "rounded to 5.6 bits".
    """
    model, tokenizer = load(name, device)
    chosen = choose(info := ModelInfo(model), settings, prompt, device)
    batches = make_documents(tokenizer, prompt, info.text.max_position_embeddings, documents, kinds, seed, STEPS)
    profile = calibrate(model, tokenizer=tokenizer) if any(x.takes_profile for x in chosen) else None
    rows = compare(model, chosen, batches, profile, progress=True)
    about = {"model": name.rstrip("/").rpartition("/")[2], "weights": weights, "seed": seed}
    for row in rows:
        yield (
            about
            | {
                key: row[key]
                for key in ("prompt", "setting", "sparse_budget", "answers", "questions", "lost", "gained")
            }
            | {kind: counts["answers"] for kind, counts in row["by_kind"].items()}
            | {"KL": row["kl"], "share": row["bytes_16bit"] / rows[0]["bytes_16bit"]}
            | {"hit_rate": row["hit_rate"], "back_end": row["backend"]}
        )


def load(name: str, device: torch.device) -> tuple[Any, Any]:
    """Return a model and its tokenizer."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device), AutoTokenizer.from_pretrained(name)


def make_documents(
    tokenizer: Any, prompt: int, context: int, count: int, kinds: Sequence[str], seed: int = 0, steps: int = STEPS,
    questions: int = len(needles.NAMES),
) -> list[needles.Documents]:  # fmt: skip
    """Return a batch of `count` documents for each kind, which fit in `context` tokens with steps and questions."""
    batches = []
    for kind in kinds:
        text = needles.built_in(tokenizer, kind)
        own = 0 if text is None else steps
        batches.append(
            needles.plant(tokenizer, {kind: text}, count, prompt, own, questions=questions, seed=seed, within=context)
        )
    return batches
