"""What a cache costs on a task of lm-eval. It needs `pip install "lm-eval[hf]"`.

A log-likelihood task reads each text in one pass and uses no cache, so it shows no loss however bad the cache is. Only
a task that generates can show one. Here are both, on the same questions. The name of any task can stand in `tasks`.
"""

from pathlib import Path

import datasets
import lm_eval
import torch
from lm_eval.models.huggingface import HFLM

import kvfold

PETS = {"dog": "Cornelius Wigglesworth", "parrot": "Admiral Pumpernickel", "horse": "Thunderbolt Junior"}
CACHES = {"int4": ("int4",), "128 tokens": ("int4", kvfold.Streaming(128))}

filler = Path(__file__).with_name("first-chapters.txt").read_text(encoding="utf-8")[:1000]
questions = [
    {"text": f"My {pet} is called {name}.\n\n{filler}\n\nAs I said, my {pet} is called", "name": f" {name}"}
    for pet, name in PETS.items()
]
common = {
    "custom_dataset": lambda **options: {"test": datasets.Dataset.from_list(questions)},
    "test_split": "test",
    "doc_to_text": "text",
    "doc_to_target": "name",
}
generates = {"output_type": "generate_until", "generation_kwargs": {"until": ["."], "max_gen_toks": 10}}
tasks = [
    common | generates | {"task": "recall", "metric_list": [{"metric": "exact_match"}]},
    common | {"task": "likelihood", "output_type": "loglikelihood", "metric_list": [{"metric": "perplexity"}]},
]
harness = HFLM(
    "HuggingFaceTB/SmolLM2-135M-Instruct", device="cuda" if torch.cuda.is_available() else "cpu", dtype="float32"
)


def evaluate() -> tuple[float, float]:
    results = lm_eval.simple_evaluate(harness, tasks=[dict(x) for x in tasks], bootstrap_iters=0)["results"]
    return results["recall"]["exact_match,none"], results["likelihood"]["perplexity,none"]


scores = {"the full cache": evaluate()}
for label, settings in CACHES.items():
    with kvfold.enable(harness.model, *settings):
        scores[label] = evaluate()
for label, (recall, perplexity) in scores.items():
    print(f"{label}: {recall:.0%} recalled, and a perplexity of {perplexity:.3f}")
