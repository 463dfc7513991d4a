"""Load what a model's name stands for."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from .. import ops
from ..errors import CacheError
from ..layer.out_of_memory import explaining_out_of_memory
from . import adapters


@contextmanager
def _loading(name: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        yield
    except CacheError:
        raise
    except Exception as error:  # a bad config can raise almost anything
        cause = " ".join(str(error).split("\n")[:2]).strip()
        raise CacheError(f"Cannot load the model {name!r}, from a folder or from the hub: {cause}") from None


def adapter_of(name: str, **options: Any) -> adapters.Adapter | None:
    _require_present(name)
    with _loading(name):
        return adapters.find(name, **{key: options.get(key) for key in ("revision", "cache_dir")})


def _require_present(name: str, role: str = "") -> None:
    if (name.startswith(".") or os.path.isabs(name)) and not os.path.exists(name):  # no hub name looks so
        raise CacheError(f"Cannot load the model {name!r}{role}: there is no such file or folder.")


def pretrained(kind: str, name: str, **options: Any) -> Any:
    adapter, load = adapter_of(name, **options), getattr(transformers, kind).from_pretrained
    if kind == "AutoModelForCausalLM":
        options["use_safetensors"] = True  # other weight files are pickles
        if adapter is not None:
            adapters.require_peft(name)
            with _loading(name):
                model, loading = load(name, trust_remote_code=False, output_loading_info=True, **options)
            adapters.require_whole(name, loading)
            return model
    elif adapter is not None:
        _require_present(adapter.base, f", which {name} adapts")
        name = adapter.tokenizer if kind == "AutoTokenizer" else adapter.base
    with _loading(name):
        return load(name, trust_remote_code=False, **options)


def causal_config(name: str, **options: Any) -> Any:
    config = pretrained("AutoConfig", name, **options)
    if config.is_encoder_decoder:
        raise CacheError(f"{name} is an encoder-decoder model, and this command needs a causal language model.")
    return config


def choose_device(name: str | None, backend: str | None) -> torch.device:
    """Refuses one that this machine lacks, or on which the back end cannot run."""
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=usual if name is None else name.lower())
        probe.item()  # the meta device holds no values
    except (RuntimeError, AssertionError, ImportError):  # by the kind of device that is missing
        known = ", ".join(["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))])
        raise CacheError(f"--device {name!r} is not a device that works here. This machine has: {known}.") from None
    if backend is not None:
        try:
            ops.choose(backend, probe.device)
        except CacheError as error:
            raise CacheError(str(error).replace('backend="reference"', "--backend reference")) from None
    return probe.device


def load_model(name: str, device: torch.device, dtype: str | None) -> Any:
    usual = "float32" if device.type == "cpu" else "auto"  # most CPUs are slow in half precision
    model = pretrained("AutoModelForCausalLM", name, dtype=str(dtype or usual))
    ways = "--dtype bfloat16, " * (model.dtype == torch.float32) + "a smaller --model, or --device cpu"
    with explaining_out_of_memory(lambda: f"The weights of {name} do not fit on {device}. Try {ways}."):
        return model.to(device)


def without_weights(name: str, dtype: str | None) -> Any:
    config = causal_config(name)
    chosen = getattr(torch, dtype) if dtype else config.dtype or config.get_text_config().dtype or torch.float32
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    try:
        with torch.device("meta"):
            return kind.from_config(config, dtype=chosen, trust_remote_code=False)
    except Exception as error:  # an unknown activation is a bare KeyError
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise CacheError(f"Cannot build {name} as a model that generates text in {chosen}: {cause}") from None
