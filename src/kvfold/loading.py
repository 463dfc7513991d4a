"""`kvfold.load`: open any kind of saved cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .cache import Cache, restore_layer
from .errors import CacheError
from .formats import Format
from .io import files
from .layer.out_of_memory import explaining_out_of_memory
from .layouts import Pool, by_layer
from .policies import Policy
from .video import ChunkCache
from .video.saving import restore as restore_video


def load(
    path: files.File,
    model: nn.Module | None = None,
    *,
    format: str | Format | Sequence[str | Format] | None = None,
    policy: Policy | Sequence[Policy | None] | None = None,
    pool: Pool | None = None,
    device: torch.device | str = "cpu",
    backend: str | None = None,
) -> Any:
    """Open a saved cache, which then continues bit for bit.

    ```python
    cache = kvfold.for_model(model, "int4")
    output = kvfold.generate(model, ids, past_key_values=cache, max_new_tokens=2)
    cache.save("chat.safetensors", output)
    cache = kvfold.load("chat.safetensors", model)
    ```

    Args:
        path: A file that a cache's `save` wrote.
        model: The transformers model that the cache was made for, if any.
        format: If given, it must be the file's. It may be a list by layer.
        policy: Likewise. A policy of your own class must be given.
        pool: Takes every growable layer that has no window; paged layers are saved as such. To continue bit for bit,
            its pages must have the same size as before.
        device: Where the cache goes if there is no `model`.
        backend: As for `KVLayer`.

    Returns:
        With a `model`, the cache as `for_model` made it, on the model's devices. Else a `Cache` or `video.ChunkCache`.
    """
    _require_arguments(policy, pool, device, backend)
    advice = f"Cannot load {path}: there is not enough memory. Free some, or load it on another device."
    with explaining_out_of_memory(lambda: advice), files.reading(path) as saved:
        if "profile" in saved.description:
            raise CacheError("It is a profile, not a saved cache. Open it with kvfold.Profile.load.")
        is_video = "video" in saved.description
        if is_video and (model, policy, pool) != (None, None, None):
            raise CacheError("It is a video cache, which takes no model, policy or pool.")
        entries = saved.description["layers"]
        policies = by_layer("policies", policy, len(entries))
        formats: list[Any] = by_layer("formats", format, len(entries))
        for entry, asked in zip(entries, formats, strict=True):
            if asked not in (None, found := Format(**entry["format"]), found.name):
                raise CacheError(f"It is stored as {found}, not {asked!r}. Load it as it is, then kvfold.convert it.")
        if policy is not None and not any(entry["policy"] for entry in entries):
            raise CacheError(f"It was saved without a policy, so it cannot go on with {policy}.")
        if is_video:
            return ChunkCache(restore_video(saved, device, backend))
        if model is None:
            return Cache(restore_layer(saved, index, device, backend, own, pool) for index, own in enumerate(policies))
        from .hf.loading import restore

        return restore(saved, model, backend, policies, pool)


def _require_arguments(policy: object, pool: object, device: Any, backend: object) -> None:
    """Refuse bad arguments before the file is opened, since later errors are blamed on the file."""
    policies = [("policy", x, Policy) for x in (policy if isinstance(policy, list | tuple) else [policy])]
    for name, value, kind in (*policies, ("pool", pool, Pool), ("backend", backend, str)):
        if value is not None and not isinstance(value, kind):
            raise CacheError(f"{name} must be a {kind.__name__} or None, not {value!r}.")
    try:
        torch.empty(0, device=device)
    except (TypeError, RuntimeError, AssertionError, ImportError) as error:  # by the kind of device that is missing
        raise CacheError(f'device must be one that this machine has, such as "cpu", not {device!r}.') from error
