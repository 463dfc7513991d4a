"""The first tokens in a new process, with compiled kernels on disk: a 1K prompt, on a Llama with random bf16 weights.

The clock starts once the weights are on the device, so it includes importing the cache and loading its kernels.
"""

import json
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from subprocess import PIPE, Popen
from typing import IO, cast

import torch
from torch import Tensor
from transformers import DynamicCache

import kvfold

from .models import random_llama, without_cudnn
from .timing import Row, now

CACHES = ("DynamicCache", "int4")
PROMPT, TOKENS, TURNS = 1024, 16, 3


def measure(device: torch.device, small: bool) -> Iterator[Row]:
    # A first turn compiles the kernels. The processes import side by side, and then wait to be timed one at a time.
    warm_up = () if small else ("int4",)
    names = (*warm_up, *CACHES * (1 if small else TURNS))
    with ExitStack() as stack:
        commands = ([sys.executable, "-m", __name__, name, str(device), str(int(small))] for name in names)
        processes = [stack.enter_context(Popen(command, stdin=PIPE, stdout=PIPE)) for command in commands]
        for process in processes:
            cast(IO[bytes], process.stdout).readline()
        clocks = [json.loads(process.communicate(b"go")[0]) for process in processes]
    timed = list(zip(names, clocks, strict=True))[len(warm_up) :]
    turns = {name: [clock for cache, clock in timed if cache == name] for name in CACHES}
    firsts = {name: statistics.median(clock[0] for clock in turns[name]) for name in CACHES}
    for name in CACHES:
        yield {
            "cache": name,
            "first_token_s": firsts[name],
            "later_by_s": firsts[name] - firsts["DynamicCache"],
            f"token_{TOKENS}_s": statistics.median(clock[-1] for clock in turns[name]),
        }


def _clock(name: str, device: torch.device, small: bool) -> list[float]:
    """Seconds to each token."""
    model, times = random_llama(device, small), []
    ids = torch.randint(1, model.config.vocab_size, (1, PROMPT), device=device)

    def note(so_far: Tensor, scores: Tensor) -> Tensor:
        times.append(now(device) - start)
        if not scores.isfinite().all():
            raise RuntimeError(f"{name} is wrong: its logits are not finite.")
        return scores

    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": TOKENS, "logits_processor": [note]}
    start = now(device)
    with without_cudnn():
        if name == "DynamicCache":
            model.generate(ids, past_key_values=DynamicCache(config=model.config), **options)
        else:
            kvfold.generate(model, ids, past_key_values=kvfold.for_model(model, name), **options)
    return times


if __name__ == "__main__":
    print("ready", flush=True)
    if sys.stdin.read():
        print(json.dumps(_clock(sys.argv[1], torch.device(sys.argv[2]), sys.argv[3] == "1")))
