"""The compiled entry points, and their division among threads."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import njit, typeof

from .attend import attend_job, merge_head
from .copies import store_head, unpack_head
from .memory import Layer
from .records import call_at, layer_at
from .threads import OPENMP, on_new_threads, on_openmp

Kernel = Any
# What a launch of `step` does. Beside a short step, each launch is slow, so one can do all three.
ATTEND, MERGE, STORE = 1, 2, 4
# For each kernel: its compiled form, `_share` compiled for its arguments, and its address.
_compiled: dict[Kernel, tuple[Callable[..., int], Callable[..., int], int]] = {}


def _entry_points(stamp: int, on_disk: bool) -> tuple[Kernel, Kernel, Kernel]:
    """Numba's disk cache notices changes to this file and to closures, so `stamp` stands for the other files."""
    entry = njit(cache=on_disk, nogil=True, error_model="numpy", no_cfunc_wrapper=True)

    @entry
    def step(
        layer_record: int, call_record: int, splits: int, places: tuple[int, ...], work: int, start: int, stop: int
    ) -> int:
        """The jobs are heads, but for ATTEND alone, which may split them."""
        layer, call = layer_at(layer_record), call_at(call_record, splits, places)
        for job in range(start, stop if work & ATTEND else start):
            attend_job(layer, call, job)
        for head in range(start, stop if work & MERGE else start):
            merge_head(layer, call, head)
        for head in range(start, stop if work & STORE else start):
            store_head(layer, call.q, call.k, call.v, call.counts, call.tokens, call.group, head)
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

    @entry
    def share(openmp: int, kernel: int, jobs: int, threads: int, arguments: tuple[Any, ...]) -> int:
        on_openmp(openmp, kernel, jobs, threads, arguments)
        return stamp

    return step, unpack, share


_SOURCES = [
    *sorted(Path(__file__).parent.glob("*.py")),
    *map(Path(__file__).parent.with_name, ("state.py", "sketch.py")),
]
_STAMP = int(hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:8], 16)
try:
    step, unpack, _share = _entry_points(_STAMP, on_disk=True)
except RuntimeError:  # no folder can be written to, as in a read-only container
    step, unpack, _share = _entry_points(_STAMP, on_disk=False)


def threads_for(nanoseconds: float) -> int:
    """A further thread pays for about a tenth of a millisecond of work, or a fifth if it must be started first."""
    worth = int(nanoseconds) // (100_000 if OPENMP else 200_000)
    return 1 if worth < 2 else min(torch.get_num_threads(), worth)


def launch(kernel: Kernel, jobs: int, threads: int, *arguments: Any) -> None:
    """The kernel takes the arguments and a range of jobs, and returns an int. The caller is one of the `threads`."""
    if kernel not in _compiled:  # working out the arguments' types takes longer than a short step
        kinds = tuple(map(typeof, (*arguments, 0, jobs)))
        compiled = kernel.compile(kinds)
        result = kernel.overloads[kinds]
        address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
        _compiled[kernel] = compiled, _share.compile(tuple(map(typeof, (0, 0, 0, 0, arguments)))), address
    alone, shared, address = _compiled[kernel]
    if threads <= 1 or jobs <= 1:
        alone(*arguments, 0, jobs)
    elif OPENMP:
        shared(OPENMP, address, jobs, min(threads, jobs), arguments)
    else:
        on_new_threads(alone, jobs, min(threads, jobs), arguments)
