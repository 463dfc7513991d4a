"""vLLM's caches beside kvfold's: `PYTHONPATH=benchmarks python -m baselines.vllm_peer speed`, `long` or `quality`.

The first two need an 80 GB GPU to themselves. Each engine has a process of its own. They start together, which is
mostly the host's work, and are then timed in turn. Each figure is printed and saved as soon as it is known.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import version
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import kvfold
from kvfold.bench.accuracy.documents import SMOLLM2
from kvfold.bench.accuracy.long_facts import SMOLLM3
from kvfold.bench.common.machine import describe
from kvfold.bench.common.models import random_llama
from kvfold.data.needles import kl_divergence
from kvfold.formats.stats import neutral_stats
from kvfold.hf.model import fingerprint
from kvfold.hf.model.config import ModelInfo
from kvfold.ops.state import GAIN, MEAN
from results import PUBLISHED, ROOT, Result, Row, save

from . import vllm_long, vllm_quality, vllm_speed
from .vllm_engine import FP8, FULL, INT4, ON_GPU, OURS, Job, Measures
from .vllm_turns import Model

CACHES = {"speed": list(vllm_speed.PLANS), "long": list(vllm_long.PLANS), "quality": [OURS, FP8, FULL, INT4]}
WAITING = "waiting"
MOST_KL = 0.8  # half of that between two unrelated outputs of the random model


class Process:
    def __init__(self, work: Callable[..., Measures], cache: str, peer_backend: str | None, *arguments: Any) -> None:
        context = get_context("spawn")
        self.cache, (self.pipe, theirs) = cache, context.Pipe()
        self.process = context.Process(target=_work, args=(theirs, work, cache, peer_backend, *arguments))
        self.process.start()
        theirs.close()

    def rows(self) -> Iterator[Row]:
        """Yield the process's rows until it waits for its turn, or ends."""
        try:
            for measure, value in iter(self.pipe.recv, WAITING):
                yield {"cache": self.cache, "measure": measure, "value": value}
        except (EOFError, ConnectionError):
            self.process.join()

    def go_on(self) -> None:
        with suppress(ConnectionError):  # it has failed, and the others' figures are still worth having
            self.pipe.send(None)


def _work(pipe: Connection, work: Callable[..., Measures], cache: str, backend: str | None, *arguments: Any) -> None:
    def await_turn() -> None:
        pipe.send(WAITING)
        pipe.recv()

    os.dup2(2, 1)  # stdout is for the figures
    for measure in work(Job(cache, backend, await_turn), *arguments):
        pipe.send(measure)
    os._exit(0)  # the next one waits for this memory, and vLLM's own shutdown takes seconds


def in_turns(given: argparse.Namespace, started: list[Process], suite: Any, model: Model) -> Iterator[Row]:
    shapes = suite.SMALL if given.small else suite.Shapes()
    started += (Process(suite.measure, x, given.peer_backend, shapes, model, given.only) for x in given.caches)
    for process in started:
        yield from process.rows()
    if given.pause:
        input("The engines are ready. Press Enter to time them.\n")
    for first in range(0, len(started), given.together):
        group = started[first : first + given.together]
        for process in group:
            process.go_on()
        for process in group:
            yield from process.rows()
        for process in group:
            process.go_on()
            yield from process.rows()


def speed(given: argparse.Namespace, started: list[Process]) -> Iterator[Row]:
    """The engines have the same weights, so their log-probabilities become a KL from those of the first."""
    model, first = random_llama(torch.device("meta"), given.small), dict[str, torch.Tensor]()
    model.config.architectures = ["LlamaForCausalLM"]
    folder = _folder_with(model.config, "speed")
    _neutral_profile(model).save(folder / "profile")
    for row in in_turns(given, started, vllm_speed, Model(folder, profile=folder / "profile")):
        if row["measure"].endswith("_logprobs"):
            found = torch.from_numpy(row["value"])
            kl = float(kl_divergence(found, first.setdefault(row["measure"], found)).mean())
            row |= {"measure": row["measure"].replace("_logprobs", "_kl"), "value": kl}
            if row["measure"] == "short_kl" and not kl < MOST_KL:
                raise RuntimeError(f"The output of {row['cache']} is not the model's: its KL is {kl}.")
        yield row


def long(given: argparse.Namespace, started: list[Process]) -> Iterator[Row]:
    folder = _folder_with(AutoConfig.from_pretrained(given.model), "long")
    if given.profile is None:
        (maker := Process(_calibrate, "profile", None, given.model, folder / "profile")).process.join()
        if maker.process.exitcode:
            raise RuntimeError("The profile could not be made.")
    yield from in_turns(given, started, vllm_long, Model(folder, given.model, given.profile or folder / "profile"))


def _neutral_profile(model: Any) -> kvfold.Profile:
    """Make a profile that changes nothing, since sparse steps need one."""
    info, config = ModelInfo(model), model.config
    stats = neutral_stats(config.head_dim, config.head_dim, None, torch.device("cpu"))
    stats = stats.repeat(config.num_hidden_layers, config.num_key_value_heads, 1, 1)
    parts = torch.ones(stats.shape[:2]), stats[:, :, MEAN], stats[:, :, GAIN]
    shares, means, gains = ([row.clone() for row in x] for x in parts)
    return kvfold.Profile(shares, means, gains, info.facts, fingerprint.take(info.decoder, info.decoder).on_host())


def _calibrate(job: Job, name: str, path: Path) -> Measures:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to("cuda" if ON_GPU else "cpu")
    kvfold.calibrate(model, tokenizer=AutoTokenizer.from_pretrained(name)).save(path)
    yield from ()


def _folder_with(config: Any, suite: str) -> Path:
    """Save a config where the last run did, since the path is part of the key of vLLM's compile cache."""
    config.save_pretrained(folder := ROOT / "build" / f"vllm_{suite}")
    return folder


def quality(given: argparse.Namespace, started: list[Process]) -> Iterator[Row]:
    """Run the engines side by side, since nothing is timed, once transformers has made what they read."""
    with tempfile.TemporaryDirectory() as folder:
        shapes = vllm_quality.SMALL if given.small else vllm_quality.Shapes()
        arguments = given.peer_backend, shapes, given.model, Path(folder)
        started.append(Process(vllm_quality.in_transformers, "for_model", *arguments))
        started += (Process(vllm_quality.in_vllm, cache, *arguments) for cache in given.caches)
        for process in started:
            yield from process.rows()
            process.go_on()
        for process in started[1:]:
            yield from process.rows()


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=CACHES)
    parser.add_argument("--caches", nargs="+", help="some of the suite's engines, in the order of their turns")
    parser.add_argument("--only", nargs="+", help="some of the measures in the suite's PLANS")
    parser.add_argument("--together", type=int, default=1, help="how many engines may hold their memory at once")
    parser.add_argument("--pause", action="store_true", help="wait for Enter once the engines are ready to be timed")
    parser.add_argument("--peer-backend", help="the other caches' --attention-backend; vLLM's choice by default")
    parser.add_argument("--model", help="the trained model of `long` or `quality`")
    parser.add_argument("--profile", type=Path, help="that of the model of `long`, which otherwise makes one")
    parser.add_argument("--weights", help='what to say of weights that are not the published ones, such as "rounded"')
    parser.add_argument("--into", type=Path, default=PUBLISHED, help="the folder for the results")
    parser.add_argument("--small", action="store_true", help="small shapes, which only show that it runs; needs --into")
    given = parser.parse_args(arguments)
    if given.small and given.into.resolve() == PUBLISHED:
        parser.error("small shapes are not for publishing. Name another folder with --into")
    given.caches = given.caches or CACHES[given.suite]
    if unknown := set(given.caches) - set(CACHES[given.suite]):
        parser.error(f"{given.suite} has no {', '.join(unknown)}. Choose from {', '.join(CACHES[given.suite])}")
    given.model = given.model or (SMOLLM3 if given.suite == "long" else SMOLLM2["360M"])
    return given


def main(arguments: list[str]) -> int:
    given, began = _parse(arguments), time.monotonic()
    # The engine stays in its caller's process, which can then see its steps and its memory.
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    words = ["PYTHONPATH=benchmarks python -m baselines.vllm_peer", given.suite, *["--small"] * given.small]
    words += [f"--peer-backend {given.peer_backend}"] * bool(given.peer_backend)
    result = Result(" ".join(words), describe(ON_GPU) | {"vllm": version("vllm")}, [])
    if given.weights:
        result.rows.append({"cache": None, "measure": "weights", "value": given.weights})
    given.into.mkdir(parents=True, exist_ok=True)
    started: list[Process] = []
    try:
        for row in {"speed": speed, "long": long, "quality": quality}[given.suite](given, started):
            print(f"{time.monotonic() - began:4.0f} s  {row['cache']}: {row['measure']} = {row['value']}", flush=True)
            result.rows.append(row)
            save(given.into / f"vllm_{given.suite}.json", result)
    finally:
        for x in started:  # after an error here, they would wait for ever
            x.process.kill()
    if failed := [x.cache for x in started if x.process.exitcode]:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
