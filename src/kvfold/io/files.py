"""Write and read a saved file: safetensors, with a JSON description in its metadata. See `docs/file-format.md`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import CacheError
from . import atomic, checksum, header

File = str | os.PathLike[str]


class Saved(NamedTuple):
    description: dict[str, Any]
    tensors: dict[str, Tensor]

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): x for name, x in self.tensors.items() if name.startswith(prefix)}


def encode(saved: Saved, threads: int | None = None) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Return a file's metadata, with its checksum, and its tensors on the CPU."""
    metadata = header.encode(saved.description)
    tensors = {name: x.detach().cpu().contiguous() for name, x in saved.tensors.items()}
    return metadata | {header.CHECKSUM: checksum.of(metadata, tensors, threads)}, tensors


def write(path: File, saved: Saved) -> None:
    """Write a file atomically, with its checksum. A failure leaves the old file."""
    header.require_name(path)
    metadata, tensors = encode(saved)
    try:
        with atomic.replacing(Path(os.path.realpath(path))) as temporary:
            save_file(tensors, temporary, metadata)
    except (OSError, SafetensorError) as error:
        raise CacheError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from error


@contextmanager
def reading(path: File) -> Iterator[Saved]:
    """Yield a file's checked contents. Whatever is found wrong with them, also by the caller, is a `CacheError`."""
    header.require_file(path)
    try:
        with safe_open(path, "pt") as file, torch.inference_mode(False):
            metadata = dict(file.metadata() or {})
            version, stated = header.version_of(metadata), metadata.pop(header.CHECKSUM, None)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            # One flipped bit makes a 3 a 2, so a checksum counts in any version.
            if (version >= 3 or stated is not None) and stated != checksum.of(metadata, tensors):
                raise CacheError("It is damaged: its contents do not match its checksum.")
            yield Saved(header.decode(metadata), tensors)
    except CacheError as error:
        raise type(error)(f"Cannot load {path}. {error}") from None  # which may be an OutOfMemory
    except (OSError, SafetensorError, LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise CacheError(f"Cannot load {path}: it is cut short, damaged or no saved cache ({error}).") from error
