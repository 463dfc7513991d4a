"""A LoRA adapter in place of a model: which model it adapts, and whether it is safe to load."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils import cached_file, find_adapter_config_file

from ..errors import CacheError

WEIGHTS = "adapter_model.safetensors"


class Adapter(NamedTuple):
    base: str
    tokenizer: str  # training may have changed the chat template
    nbytes: int


def find(name: str, **where: Any) -> Adapter | None:
    """None for a plain model."""
    if os.path.isfile(name) or (path := find_adapter_config_file(name, **where)) is None:
        return None
    try:
        config = {**json.loads(Path(path).read_text("utf-8"))}
    except (ValueError, TypeError) as error:
        raise CacheError(f"{path} is not a JSON object in plain UTF-8: {error}.") from None
    if (kind := config.get("peft_type")) != "LORA":
        raise CacheError(f"{name} is an adapter of type {kind}, and only LoRA is supported. Merge it into its model.")

    def file(wanted: str) -> Any:
        return cached_file(name, wanted, _raise_exceptions_for_missing_entries=False, **where)

    if (weights := file(WEIGHTS)) is None:  # transformers would go on to adapter_model.bin
        raise CacheError(f"{name} has no {WEIGHTS}. Pickled weights are refused, so save the adapter as safetensors.")
    # As in transformers, a folder that also holds a whole model is its own base.
    base = name if os.path.exists(os.path.join(name, "config.json")) else config.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise CacheError(f"{path} does not name the model that it adapts. Set base_model_name_or_path there.")
    return Adapter(base, name if file("tokenizer_config.json") else base, os.path.getsize(weights))


def require_peft(name: str) -> None:
    if find_spec("peft") is None:
        raise CacheError(f"{name} is a LoRA adapter, which needs PEFT: pip install peft")


def require_whole(name: str, loading: dict[str, Any]) -> None:
    """transformers only logs this, and would answer with a part of the adapter, or none of it."""
    if odd := sorted(key for key in (*loading["missing_keys"], *loading["unexpected_keys"]) if "lora_" in key):
        raise CacheError(f"The adapter {name} does not fit its base model: {len(odd)} weights differ, as {odd[0]}.")
