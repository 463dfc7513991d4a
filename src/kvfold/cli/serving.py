"""`kvfold serve`: find or make the model's profile, and then become `vllm serve`."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import NoReturn

import typer

from ..errors import CacheError
from ..vllm.plugin import FORMATS, PROFILE, SPARSE, SPARSE_PREFILL, auto_class, require_version
from ..vllm.settings import read_settings
from .inputs import ProfileSource

# Each request slot has exact tokens of its own. vLLM's 1,024 slots on a large GPU would take 9 GB for an 8B model.
DEFAULTS = {"--attention-backend": "CUSTOM", "--kv-cache-dtype": "kvfold_int4", "--max-num-seqs": "256"}
# Each chunk of a sparse prefill decodes the whole history, so it wants long ones: 16K, and room for decode steps.
SPARSE_DEFAULTS = {"--max-num-batched-tokens": "17408"}
EXTRA, NO_CHUNKS = "--additional-config", "--no-enable-chunked-prefill"


def run(model: str, arguments: list[str], source: ProfileSource, sparse: int | str | None, prefill: bool) -> NoReturn:
    """Serve `model`. `arguments` are vLLM's, and `sparse` is "auto" or a budget."""
    if model.startswith("-"):
        raise CacheError(f"The model comes first, as in: kvfold serve MODEL {model} ...")
    given = _read(arguments)
    if "--config" in given:  # vLLM would let the options that are added here override the file's
        given = _read(_from_file(given["--config"])) | given
    if (dtype := given.get("--kv-cache-dtype")) not in (None, *FORMATS):
        raise CacheError(f"--kv-cache-dtype must be one of {', '.join(FORMATS)}, not {dtype}.")
    if (backend := given.get("--attention-backend", "CUSTOM")).upper() != "CUSTOM":
        raise CacheError(f"kvfold is the attention back end, so leave out --attention-backend {backend}.")
    extra = _json_object(given.get(EXTRA, "{}"))
    # vLLM takes that option as JSON or as dotted keys, and drops the JSON if it gets both.
    dotted = [x.partition("=")[0].split(".")[1] for x in arguments if x.replace("_", "-").startswith(f"{EXTRA}.")]
    ours: dict[str, object] = {SPARSE: sparse} if sparse else {}
    has_budget = SPARSE_PREFILL in dotted if dotted else bool(extra.get(SPARSE_PREFILL))
    if prefill and not has_budget:
        ours[SPARSE_PREFILL] = "auto"
    read_settings(extra | ours)  # to refuse a bad one before a profile is made
    require_version()
    defaults = DEFAULTS | (SPARSE_DEFAULTS if (prefill or has_budget) and NO_CHUNKS not in given else {})
    arguments = [*arguments, *(x for pair in defaults.items() if pair[0] not in given for x in pair)]
    path = _stored_or_made(model, given.get("--revision"), given.get("--download-dir")) if source is True else source
    if isinstance(path, Path):
        ours[PROFILE] = str(path.resolve())
    if dotted:
        arguments += (x for key, value in ours.items() for x in (f"{EXTRA}.{key}", str(value)))
    elif ours:
        arguments += [EXTRA, json.dumps(extra | ours)]
    # In place of this process, so that vLLM gets the signals, and all the memory that calibration took.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", model, *arguments])


def _read(arguments: list[str]) -> dict[str, str]:
    """Those of vLLM's options that matter here."""
    parser = argparse.ArgumentParser("kvfold serve", usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False)
    for name in (*DEFAULTS, *SPARSE_DEFAULTS, EXTRA, "--config", "--revision", "--download-dir"):
        parser.add_argument(name, f"--{name[2:].replace('-', '_')}", dest=name, metavar="VALUE")
    parser.add_argument(
        NO_CHUNKS, f"--{NO_CHUNKS[2:].replace('-', '_')}", dest=NO_CHUNKS, action="store_const", const=""
    )
    return {name: value for name, value in vars(parser.parse_known_args(arguments)[0]).items() if value is not None}


def _from_file(path: str) -> list[str]:
    require_version()
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    try:
        return list(FlexibleArgumentParser().load_config_file(path))
    except Exception as error:  # vLLM passes on whatever opening or parsing it raised
        raise CacheError(f"Cannot read --config {path}: {str(error).splitlines()[0]}") from error


def _json_object(text: str) -> dict[str, object]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise CacheError(f"{EXTRA} must be a JSON object, not {text!r}.") from None


def _stored_or_made(name: str, revision: str | None, folder: str | None) -> Path:
    """Return the path of the model's profile, and make one first if none is stored."""
    import torch

    from ..hf import calibrate, profiles
    from ..hf.model.config import ModelInfo
    from . import models

    where = {"revision": revision, "cache_dir": folder}
    config = models.causal_config(name, **where)
    if getattr(config.get_text_config(), "kv_lora_rank", None):
        raise CacheError(f"{name} has a latent cache (MLA), which kvfold does not support in vLLM.")
    try:
        # In their own dtype and on the CPU the weights are only mapped, so finding a stored profile reads few.
        plan = ModelInfo(models.pretrained(auto_class(config), name, dtype="auto", use_safetensors=True, **where))
        if stored := profiles.newest_stored(plan):
            return stored[0]
        model = plan.model.cuda() if torch.cuda.is_available() else plan.model.float()
        path = profiles.path_of(plan)
        path.parent.mkdir(parents=True, exist_ok=True)
        typer.echo(f"Making a profile of {name}, once, for its keys' statistics: {path}", err=True)
        calibrate(model, tokenizer=models.pretrained("AutoTokenizer", name, **where)).save(path)
    except (CacheError, OSError, torch.OutOfMemoryError) as error:
        raise CacheError(
            f"Cannot make a profile of {name}: {str(error).splitlines()[0].rstrip('.')}. Pass --profile with a file "
            "from kvfold.calibrate, or --no-profile to serve less accurately."
        ) from error
    return path
