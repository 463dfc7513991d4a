"""The saved-cache file: safetensors, with a JSON description in its metadata. `docs/files.md` defines it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import CacheError
from . import header

File = str | os.PathLike[str]


class Saved(NamedTuple):
    description: dict[str, Any]
    tensors: dict[str, Tensor]

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): x for name, x in self.tensors.items() if name.startswith(prefix)}


def write(path: File, saved: Saved) -> None:
    """Readers see the old file or the whole new one, whatever happens in between."""
    path = Path(path).resolve()
    metadata = header.encode(saved.description)
    tensors = {name: x.detach().cpu().contiguous() for name, x in saved.tensors.items()}
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".kvfold-") as folder:
            draft = Path(folder, path.name)
            save_file(tensors, draft, metadata)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
    except (OSError, SafetensorError) as error:
        raise CacheError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from error


@contextmanager
def reading(path: File) -> Iterator[Saved]:
    """The file's contents. Whatever is found wrong with them, here or by the caller, is a `CacheError`."""
    header.require_file(path)
    try:
        with safe_open(path, "pt") as file, torch.inference_mode(False):
            description = header.decode(file.metadata() or {})
            yield Saved(description, {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except CacheError as error:
        raise CacheError(f"Cannot load {path}. {error}") from None
    except (OSError, SafetensorError, LookupError, TypeError, ValueError) as error:
        raise CacheError(f"Cannot load {path}: it is cut short, damaged or no saved cache ({error}).") from error
