"""Run one cache over a text: what it predicts, whether it recalls planted facts, its bytes and its speed."""

import random
import time
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import CacheError
from . import stock
from .arguments import CACHE
from .cache import ModelCache
from .compression import compress
from .generation import generate
from .model import for_model

FACT = "\nThe secret number of the {} is"
NAMES = ("lighthouse", "orchard", "glacier", "library")


class Script(NamedTuple):
    """A prompt with facts in its first quarter, the text that follows it, and then the facts again."""

    ids: Tensor  # [1, tokens]
    prompt: int
    steps: int
    answers: list[range]  # the columns of each number


class Outcome(NamedTuple):
    log_probabilities: Tensor  # [steps, vocabulary]
    recall: float
    nbytes: int
    tokens_per_second: float


def write_script(tokenizer: Any, text: list[int], tokens: int) -> Script:
    """`tokens` in all, with the questions."""
    numbers, facts, lead = random.Random(0), [], []
    for name in NAMES:
        lines = [FACT.format(name), f"{FACT.format(name)} {numbers.randrange(10_000, 100_000)}"]
        asked, told = tokenizer(lines, add_special_tokens=False).input_ids
        facts.append(told + tokenizer(".\n", add_special_tokens=False).input_ids)
        lead.append(range(sum(a == b for a, b in zip(asked, told, strict=False)), len(told)))
    body, steps = tokens - sum(map(len, facts)), min(tokens // 8, 128)
    if body - steps < sum(map(len, facts)) + tokens // 5:
        raise CacheError(f"{tokens} tokens are too few: the facts and questions take {2 * sum(map(len, facts))}.")
    ids, answers = text[: body - sum(map(len, facts))], []
    for place, fact in reversed(list(enumerate(facts, 1))):
        ids[place * tokens // 20 : place * tokens // 20] = fact
    for index in (2, 0, 3, 1):
        answers.append(range(len(ids) + lead[index].start, len(ids) + lead[index].stop))
        ids += facts[index]
    return Script(torch.tensor([ids]), body - steps, steps, answers)


def for_model_quietly(model: Any, *settings: Any, **options: Any) -> Any:
    """For a caller that evicts without a profile on purpose, or that gives the warning in its own words."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "With one budget for all heads")
        return for_model(model, *settings, **options)


@torch.no_grad()
def run(model: Any, cache: Any, script: Script, keep: float | None = None) -> Outcome:
    """The text is forced on the model a token at a time, through `generate`, so the speed is a user's.

    With `keep`, the prompt is compressed first.
    """
    ids, end, clock = script.ids.to(model.device), script.prompt + script.steps, []

    def follow(so_far: Tensor, scores: Tensor) -> Tensor:
        wanted = int(ids[0, so_far.shape[1]])  # which also waits for the device
        clock.append(time.perf_counter())
        return scores.new_full(scores.shape, -torch.inf).index_fill_(1, ids.new_tensor([wanted]), 0)

    prompt = ids[:, : script.prompt]
    if keep is not None:
        model.base_model(prompt[:, :-1], use_cache=True, **{CACHE: cache})
        compress(model, cache, keep, progress=False)
    output = generate(
        model, prompt, attention_mask=torch.ones_like(prompt), **{CACHE: cache}, max_new_tokens=script.steps,
        do_sample=False, num_beams=1, logits_processor=[follow], output_logits=True, return_dict_in_generate=True,
        eos_token_id=[], pad_token_id=0, disable_compile=True, use_cache=True, cache_implementation=None,
    )  # fmt: skip
    nbytes = bytes_of(cache)
    # One pass over the questions would read every token, and flatter a sparse cache's recall.
    parts = ids[:, end - 1 :].split(1 if getattr(cache, "sparse", None) else ids.shape[1], 1)
    guesses = torch.cat([model(part, **{CACHE: cache}).logits[0].argmax(-1) for part in parts]).tolist()
    truth = ids[0].tolist()
    recalled = [all(guesses[column - end] == truth[column] for column in answer) for answer in script.answers]
    speed = (len(clock) - 1) / (clock[-1] - clock[0])
    return Outcome(torch.cat(output.logits).float().log_softmax(-1), sum(recalled) / len(recalled), nbytes, speed)


def bytes_of(cache: Any) -> int:
    """Of kvfold's cache, or of one of transformers' own, on the model's device."""
    return cache.device_nbytes or cache.nbytes if isinstance(cache, ModelCache) else stock.nbytes(cache.layers)
