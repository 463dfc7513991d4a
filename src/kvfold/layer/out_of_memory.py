"""Turn an allocator's failure into a `CacheError` that names the setting to change."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ..errors import CacheError

# Only its message marks an error as the host's lack of memory: for a new tensor, or for the mapping of a file.
HOST_FAILURES = "DefaultCPUAllocator", os.strerror(errno.ENOMEM)


class OutOfMemory(CacheError, torch.OutOfMemoryError):
    """It is also torch's error, and quotes it, for programs that catch that one to try a smaller batch."""


@contextmanager
def explaining_out_of_memory(advice: Callable[[], str]) -> Iterator[None]:
    """Raise `OutOfMemory`, with the advice, if the block runs out of memory on a GPU or a CPU."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_memory = isinstance(error, torch.OutOfMemoryError) or any(x in str(error) for x in HOST_FAILURES)
        if not is_memory or isinstance(error, OutOfMemory):
            raise
        cause = ". ".join(str(error).split(". ")[:2]).rstrip(".")
        raise OutOfMemory(f"{advice()} ({cause}.)") from error
