"""Tell vLLM the names. Every vLLM process runs this, so the rest of kvfold loads only once it is chosen."""

import sys
import warnings
from importlib import metadata
from typing import Any

from ..errors import CacheError

SUPPORTED = "0.35"
# Each `--kv-cache-dtype`, and its format.
FORMATS = {f"kvfold_{name}": name for name in ("int4", "k8v4", "int8")}
# The key in `--additional-config` that names the profile's file.
PROFILE = "kvfold_profile"


def require_version() -> None:
    try:
        found = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise CacheError('vLLM is not installed. Install kvfold with its extra: pip install ".[vllm]".') from None
    if not found.startswith(f"{SUPPORTED}."):
        raise CacheError(f'kvfold needs vLLM {SUPPORTED}, and this is {found}. Run pip install "vllm=={SUPPORTED}.*".')


def register() -> None:
    try:
        require_version()
    except CacheError as error:
        if any(dtype in argument for argument in sys.argv for dtype in FORMATS):
            raise
        # Those who do not use kvfold can still start their vLLM.
        warnings.warn(f"{error} Until then, vLLM does not know kvfold's cache types.", stacklevel=2)
        return
    import torch
    from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    class Handler:
        def torch_dtype(self) -> torch.dtype:
            return torch.uint8

        def quant_mode(self) -> Any:
            from vllm.v1.kv_cache_interface import KVQuantMode

            return KVQuantMode.CUSTOM

    for dtype in FORMATS:
        if not is_known_kv_cache_dtype(dtype):
            register_kv_cache_dtype(dtype)(type(dtype, (Handler,), {"name": dtype}))
    # A name of our own would kill a spawned engine, which reads its config before it loads plugins. This one is
    # shared, so another plugin's claim stands.
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__package__}.backend.KvfoldBackend")
