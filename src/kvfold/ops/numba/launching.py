"""The compiled entry points, and their division among threads."""

import hashlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import njit, typeof

from .attend import Call, attend_job, merge_head
from .copies import store_head, unpack_head
from .memory import Layer, Tokens
from .threads import together

Kernel = Any
_compiled: dict[Kernel, Callable[..., int]] = {}


def _entry_points(stamp: int, on_disk: bool) -> tuple[Kernel, Kernel, Kernel, Kernel]:
    """Numba's disk cache notices changes to this file and to closures, so `stamp` stands for the other files."""
    entry = njit(cache=on_disk, nogil=True, error_model="numpy", no_cfunc_wrapper=True)

    @entry
    def attend(layer: Layer, call: Call, start: int, stop: int) -> int:
        for job in range(start, stop):
            attend_job(layer, call, job)
        return stamp

    @entry
    def merge(layer: Layer, call: Call, start: int, stop: int) -> int:
        for head in range(start, stop):
            merge_head(layer, call, head)
        return stamp

    @entry
    def store(layer: Layer, k: Tokens, v: Tokens, counts: int, tokens: int, start: int, stop: int) -> int:
        for head in range(start, stop):
            store_head(layer, k, v, counts, tokens, head)
        return stamp

    @entry
    def unpack(
        layer: Layer,
        positions: int,
        sharing: int,
        tokens: int,
        is_key: bool,
        largest: float,
        out: int,
        start: int,
        stop: int,
    ) -> int:
        for head in range(start, stop):
            unpack_head(layer, positions, sharing, tokens, is_key, np.float32(largest), out, head)
        return stamp

    return attend, merge, store, unpack


_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parent.with_name("state.py")]
_STAMP = int(hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:8], 16)
try:
    attend, merge, store, unpack = _entry_points(_STAMP, on_disk=True)
except RuntimeError:  # no folder can be written to, as in a read-only container
    attend, merge, store, unpack = _entry_points(_STAMP, on_disk=False)


def threads_for(nanoseconds: int) -> int:
    """Waking a thread pays only for about a fifth of a millisecond of work."""
    return max(min(torch.get_num_threads(), nanoseconds // 200_000), 1)


def launch(kernel: Kernel, jobs: int, threads: int, *arguments: Any) -> None:
    """The calling thread is one of the `threads`."""
    if kernel not in _compiled:  # working out the arguments' types takes longer than a short step
        _compiled[kernel] = kernel.compile(tuple(map(typeof, (*arguments, 0, jobs))))
    kernel, threads = _compiled[kernel], min(threads, jobs)
    if threads <= 1:
        kernel(*arguments, 0, jobs)
        return
    spans = deque((jobs * i // threads, jobs * (i + 1) // threads) for i in range(threads))

    def work() -> None:
        # Fewer threads may come than were asked for, so each takes spans until none is left.
        with suppress(IndexError):
            while True:
                kernel(*arguments, *spans.popleft())

    together(work, threads)
