"""`kvfold eval`: every setting, and transformers' own caches, on one model and text."""

import json
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress
from rich.text import Text
from transformers import DynamicCache, QuantizedCache, StaticCache

from ..bench.timing import Row
from ..errors import CacheError
from ..hf import Profile, for_model, trial
from ..hf.plan import Plan
from ..hf.profile import require_fit
from ..hf.sizing import SPARSE_SHARE, Setting, can_draw, usual_settings
from ..layer.sparsity import LEAST_BUDGET, Sparse
from . import plot, profiles
from .inputs import ProfileSource
from .models import load_model
from .prompts import Prompter
from .report import table

USUAL, FEWEST, KEEP = 2048, 320, 0.35
EXACT = "DynamicCache"
# Back end, its package, and the key and value axes that gave the lowest KL in `kvfold bench quality`.
QUANTIZED = (("quanto", "optimum", -1, 0), ("hqq", "hqq", 1, 1))


class Entry(NamedTuple):
    make: Callable[[], Any]
    keep: float | None = None  # the share that `compress` keeps of the prompt


def run(
    name: str, text: list[str], tokens: int | None, source: ProfileSource, as_json: bool, picture: Path | None
) -> None:
    prompter = Prompter(name)
    script = _script(prompter, text, tokens)
    profile = Profile.load(source) if isinstance(source, Path) else None
    model = load_model(name)
    plan, (peers, notes) = Plan(model), _peers(model, script)
    if profile is not None:
        require_fit(profile, plan)
    # transformers' caches come first, while the model still has its own attention.
    outcomes = _measure(model, peers, script, notes)
    settings = usual_settings(plan, (script.prompt // 2, script.prompt // 4))
    if can_draw(plan):
        sparse = Sparse(max(script.prompt // SPARSE_SHARE, LEAST_BUDGET))
        offloads = (False, True) if model.device.type == "cuda" else (False,)
        place = sum(not setting.policy for setting in settings)  # before those that lose tokens
        settings[place:place] = [Setting("int4", None, sparse, offload) for offload in offloads]
    if profile is None and any(setting.policy for setting in settings):
        if source:
            profile = profiles.stored_or_made(name, plan, prompter.tokenizer)
        else:
            profiles.warn()
    outcomes += _measure(model, _ours(plan, settings, profile), script, notes)
    rows = [_row(*outcome, outcomes[0][2], script) for outcome in outcomes]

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


def _peers(model: Any, script: trial.Script) -> tuple[dict[str, Entry], list[str]]:
    config, notes = model.config, []
    caches = {
        EXACT: Entry(partial(DynamicCache, config=config)),
        "StaticCache": Entry(partial(StaticCache, config, script.ids.shape[1])),
    }
    for backend, package, *axes in QUANTIZED:
        if find_spec(package):
            caches[f"QuantizedCache {backend}"] = Entry(partial(QuantizedCache, backend, config, 4, *axes))
        else:
            notes.append(f'QuantizedCache {backend} is left out. To add it: pip install "kvfold[bench]"')
    return caches, notes


def _ours(plan: Plan, settings: list[Setting], profile: Profile | None) -> dict[str, Entry]:
    caches = {}
    for setting in settings:
        own = profile if setting.policy else None
        label = f"{setting}, profile" if own else str(setting)
        caches[label] = Entry(partial(trial.for_model_quietly, plan.model, profile=own, **setting._asdict()))
    if plan.can_evict:
        caches[f"int4 + compress({KEEP})"] = Entry(partial(for_model, plan.model, "int4"), KEEP)
    return caches


def _measure(
    model: Any, caches: dict[str, Entry], script: trial.Script, notes: list[str]
) -> list[tuple[str, str | None, trial.Outcome]]:
    """Each cache's label, back end and outcome. One that does not run adds to `notes`."""
    warm_up = trial.Script(script.ids[:, :136], 128, 4, [range(133, 134)])  # compiles kernels
    status, outcomes = Console(stderr=True), []
    with Progress(console=status, transient=True, disable=not status.is_terminal) as progress:
        task = progress.add_task("", total=len(caches))
        for index, (label, (make, keep)) in enumerate(caches.items()):
            progress.update(task, description=label, completed=index)
            if not status.is_terminal:
                status.print(Text(f"{index + 1}/{len(caches)} {label}"))
            try:
                trial.run(model, make(), warm_up, keep and 0.75)  # half of so short a prompt always stays
                outcome = trial.run(model, cache := make(), script, keep)
            except Exception as error:
                if not (
                    label.startswith(("Static", "Quantized")) or (label != EXACT and isinstance(error, CacheError))
                ):
                    raise
                notes.append(f"{label} does not run here: {str(error).strip().partition(chr(10))[0]}")
                continue
            outcomes.append((label, getattr(cache, "backend", None), outcome))
    return outcomes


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
