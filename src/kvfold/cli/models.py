"""Load what a model's name stands for."""

import os
import sys
from typing import Any

import torch
import transformers

from ..errors import CacheError


def pretrained(kind: str, name: str, **options: Any) -> Any:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if kind == "AutoModelForCausalLM":
        options["use_safetensors"] = True  # other weight files are pickles
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # a bad config can raise almost anything
        cause = " ".join(str(error).split("\n")[:2]).strip()
        raise CacheError(f"Cannot load the model {name!r}, from a folder or from the hub: {cause}") from None


def causal_config(name: str, **options: Any) -> Any:
    if (name.startswith(".") or os.path.isabs(name)) and not os.path.exists(name):  # no hub name looks so
        raise CacheError(f"Cannot load the model {name!r}: there is no such file or folder.")
    config = pretrained("AutoConfig", name, **options)
    if config.is_encoder_decoder:
        raise CacheError(f"{name} is an encoder-decoder model, and this command needs a causal language model.")
    return config


def load_model(name: str) -> Any:
    on_gpu = torch.cuda.is_available()
    # Most CPUs are slow in half precision.
    model = pretrained("AutoModelForCausalLM", name, dtype="auto" if on_gpu else torch.float32)
    return model.to("cuda" if on_gpu else "cpu")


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
