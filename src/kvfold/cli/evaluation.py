"""`kvfold eval`: every setting, and transformers' own caches, on one model and text."""

import functools
import json
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from rich.text import Text
from transformers import DynamicCache, QuantizedCache, StaticCache

from ..bench.timing import Row
from ..errors import CacheError
from ..hf import for_model, trial
from ..hf.plan import Plan
from ..hf.sizing import usual_settings
from . import plot
from .models import load_model
from .prompts import Prompter
from .report import table

USUAL, FEWEST = 2048, 320
# Back end, its package, and the key and value axes that gave the lowest KL in `kvfold bench quality`.
QUANTIZED = (("quanto", "optimum", -1, 0), ("hqq", "hqq", 1, 1))


def run(name: str, text: list[str], tokens: int | None, as_json: bool, picture: Path | None) -> None:
    prompter = Prompter(name)
    script = _script(prompter, text, tokens)
    model, status = load_model(name), Console(stderr=True)
    caches, notes = _caches(model, script)
    warm_up = trial.Script(script.ids[:, :136], 128, 4, [range(133, 134)])  # compiles kernels
    rows: list[Row] = []
    with Progress(console=status, transient=True, disable=not status.is_terminal) as progress:
        task = progress.add_task("", total=len(caches))
        for index, (label, make) in enumerate(caches.items()):
            progress.update(task, description=label, completed=index)
            if not status.is_terminal:
                status.print(Text(f"{index + 1}/{len(caches)} {label}"))
            try:
                trial.run(model, make(), warm_up)
                outcome = trial.run(model, cache := make(), script)
            except Exception as error:
                if not (label.startswith(("Static", "Quantized")) or (rows and isinstance(error, CacheError))):
                    raise
                notes.append(f"{label} does not run here: {str(error).strip().partition(chr(10))[0]}")
                continue
            if not rows:
                exact = outcome
            rows.append(_row(label, getattr(cache, "backend", None), outcome, exact, script))

    dtype = str(model.dtype).removeprefix("torch.")
    title = f"{name} in {dtype} on {model.device.type}: {script.prompt:,} tokens of prompt, then {script.steps} steps"
    if as_json:
        about = {"model": name, "dtype": dtype, "device": model.device.type, "prompt": script.prompt}
        print(json.dumps(about | {"steps": script.steps, "settings": rows, "notes": notes}, indent=1))
    else:
        Console().print(Text(title), table([_for_reading(row) for row in rows]), *map(Text, notes), sep="\n")
    if picture is not None:
        plot.quality_against_bytes(rows, title, picture)


def _script(prompter: Prompter, text: list[str], tokens: int | None) -> trial.Script:
    wanted = tokens or min(USUAL, prompter.context)
    if wanted > prompter.context:
        raise CacheError(f"--tokens {wanted:,} is beyond the model's context of {prompter.context:,} tokens.")
    if wanted < FEWEST:
        raise CacheError(f"{wanted} tokens are too few to measure: it takes at least {FEWEST}.")
    ids = prompter.start_of(text, wanted)
    if len(ids) < (tokens or FEWEST):
        raise CacheError(f"The text is too short: it has {len(ids):,} tokens, and needs {tokens or FEWEST:,}.")
    return trial.write_script(prompter.tokenizer, ids, len(ids))


def _caches(model: Any, script: trial.Script) -> tuple[dict[str, Callable[[], Any]], list[str]]:
    """transformers' come first, while the model still has its own attention. The very first is the exact one."""
    plan, config, notes = Plan(model), model.config, []
    caches: dict[str, Callable[[], Any]] = {
        "DynamicCache": functools.partial(DynamicCache, config=config),
        "StaticCache": functools.partial(StaticCache, config, script.ids.shape[1]),
    }
    for backend, package, *axes in QUANTIZED:
        if find_spec(package):
            caches[f"QuantizedCache {backend}"] = functools.partial(QuantizedCache, backend, config, 4, *axes)
        else:
            notes.append(f'QuantizedCache {backend} is left out. To add it: pip install "kvfold[bench]"')
    settings = usual_settings(plan, (script.prompt // 2, script.prompt // 4))
    return caches | {str(setting): functools.partial(for_model, model, *setting) for setting in settings}, notes


def _row(label: str, backend: str | None, ours: trial.Outcome, exact: trial.Outcome, script: trial.Script) -> Row:
    found, wanted = ours.log_probabilities.double(), exact.log_probabilities.double()
    truth = script.ids[0, script.prompt :][: script.steps, None].to(found.device)
    return {
        "setting": label,
        "kl": max(float(torch.where(wanted.isinf(), 0, wanted.exp() * (wanted - found)).sum(1).mean()), 0.0),
        "top1": float((found.argmax(1) == wanted.argmax(1)).double().mean()),
        "perplexity": float(found.gather(1, truth).mean().neg().exp()),
        "recall": ours.recall,
        "bytes": ours.nbytes,
        "tokens_per_second": ours.tokens_per_second,
        "backend": backend,
    }


def _for_reading(row: Any) -> Row:
    return {
        "setting": row["setting"],
        "KL": f"{row['kl']:.6f}",
        "top-1": f"{row['top1']:.1%}",
        "perplexity": f"{row['perplexity']:.2f}",
        "recall": f"{row['recall']:.0%}",
        "MB": row["bytes"] / 1e6,
        "tokens/s": row["tokens_per_second"],
    }
