"""The names and versions that the plugin and `kvfold serve` share. It imports nothing of vLLM."""

from importlib import metadata
from typing import Any

from ..errors import CacheError

SUPPORTED = ("0.35", "0.36")
# Each `--kv-cache-dtype`, and its format.
FORMATS = {f"kvfold_{name}": name for name in ("int4", "k8v4", "int8")}
# kvfold's keys in `--additional-config`; see `settings.py`.
PROFILE, SPARSE, SPARSE_PREFILL = "kvfold_profile", "kvfold_sparse", "kvfold_sparse_prefill"


def require_version() -> str:
    """Return vLLM's version as `SUPPORTED` has it, and refuse any other."""
    try:
        found = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise CacheError('vLLM is not installed. Install kvfold with its extra: pip install ".[vllm]".') from None
    if (version := ".".join(found.split(".")[:2])) not in SUPPORTED:
        known, newest = " or ".join(SUPPORTED), SUPPORTED[-1]
        raise CacheError(f'kvfold needs vLLM {known}, and this is {found}. Run pip install "vllm=={newest}.*".')
    return version


def auto_class(config: Any) -> str:
    """Name the class of transformers that loads a model for its profile."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    return "AutoModelForCausalLM" if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else "AutoModelForImageTextToText"
