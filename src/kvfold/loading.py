"""`kvfold.load`."""

from typing import Any

import torch
from torch import nn

from . import saving
from .cache import Cache
from .errors import CacheError
from .formats import Format


def load(
    path: saving.File,
    model: nn.Module | None = None,
    *,
    format: str | Format | None = None,
    device: torch.device | str = "cpu",
    backend: str | None = None,
) -> Any:
    """Open a saved cache, which then continues bit for bit.

    With the transformers `model` that it was made for, it comes back as `for_model` made it, on the model's
    devices. Without one it is a `Cache` on `device`. A `format`, if given, must be the file's.
    """
    with saving.reading(path) as saved:
        entries = saved.description["layers"]
        for found in (Format(**entry["format"]) for entry in entries):
            if format not in (None, found, found.name):
                raise CacheError(f"It is stored as {found}, not {format!r}. Load it as it is, then kvfold.convert it.")
        if model is None:
            return Cache(saving.restore(saved, index, device, backend) for index in range(len(entries)))
        from .hf.saving import restore

        return restore(saved, model, backend)
