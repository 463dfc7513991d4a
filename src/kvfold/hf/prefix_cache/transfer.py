"""Move pages between the host and a device on several threads, since one cannot keep up with a GPU's link.

A GPU's pages pass through pinned buffers, one for each thread, which PyTorch reuses. They do not stay in pinned memory:
it is slow to allocate, cannot be swapped, and is never given back.
"""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from ...layer.stores import pinned_memory
from .. import memory

# A page is uint8 [tokens, bytes of a token]. A reader fills an array of that shape, and tells whether it could.
Reader = Callable[[np.ndarray], bool]
Move = Callable[[Tensor], Tensor]  # as `Download.to_host`

MOST_THREADS, MOST_PINNED_BYTES = 8, 2**27
PIECE_BYTES = 2**23  # the most that a download copies at once
# Less than this is not worth a thread, and the allocation of its buffer.
LEAST_THREAD_BYTES = 2**23
# A download may keep this share of a GPU's free memory. Where nothing may be kept, it goes in steps of so many bytes.
FREE_SHARE, STEP_BYTES = 0.25, 2**28


class Workers:
    """Threads that share some jobs, each of which copies a page and tells whether it could. A failure ends them all.

    Unlike a `ThreadPoolExecutor`, this works for a thread that outlives the main one.
    """

    def __init__(self, jobs: Iterable[Callable[[], bool]], threads: int) -> None:
        self._jobs, self._succeeded = deque(jobs), list[bool]()
        self._count, self._errors = len(self._jobs), list[Exception]()
        self._threads = [threading.Thread(target=self.work, name="kvfold-prefix-copier") for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def work(self) -> None:
        """Do jobs on this thread until there are none left."""
        with suppress(IndexError), torch.inference_mode():  # which may write to any tensor
            while True:
                job = self._jobs.popleft()
                try:
                    self._succeeded.append(succeeded := job())
                except Exception as error:
                    self._errors.append(error)
                    succeeded = False
                if not succeeded:
                    self._jobs.clear()

    def wait(self, raises: bool = False) -> bool:
        """Wait for the threads, and tell whether every job succeeded. With `raises`, raise what a job raised."""
        for thread in self._threads:
            thread.join()
        if raises and self._errors:
            raise self._errors[0]
        return sum(self._succeeded) == self._count


def upload(pages: Sequence[Tensor | Reader], targets: Sequence[Tensor]) -> bool:
    """Copy pages to tensors of their shapes, which are on one device. Tell whether all could be read."""
    stream = torch.cuda.current_stream(targets[0].device) if targets[0].is_cuda else None
    jobs = []
    for page, target in zip(pages, targets, strict=True):
        if isinstance(page, Tensor) and not page.is_cpu:
            target.copy_(page)
        else:
            jobs.append(partial(_upload, page, target, stream))
    workers = Workers(jobs, _threads_for(len(jobs), len(jobs) * targets[0].nbytes) - 1)
    workers.work()
    return workers.wait(raises=True)


def packed(tensors: Mapping[str, Tensor], move: Move | None = None) -> dict[str, Tensor]:
    """Copy tensors into one run of bytes on each device, so that they `move` in one piece. Return views of that."""
    by_device, copies = defaultdict[torch.device, dict[str, Tensor]](dict), dict[str, Tensor]()
    for name, x in sorted(tensors.items(), key=lambda item: -item[1].itemsize):  # which keeps each aligned
        by_device[x.device][name] = x.detach().contiguous()
    for group in by_device.values():
        run = torch.cat([x.as_strided([x.numel()], [1]).view(torch.uint8) for x in group.values()])
        parts = (move(run) if move else run).split([x.nbytes for x in group.values()])
        copies |= {name: part.view(x.dtype).view(x.shape) for (name, x), part in zip(group.items(), parts, strict=True)}
    return copies


class Download:
    """Copies pages to ordinary host memory. Those of a GPU go in the background: `wait` before you read the copies.

    It holds the GPU's pages until they are copied. That is only if it `may_hold` them, and they take little of the
    free memory. Otherwise the caller waits.
    """

    def __init__(self, may_hold: bool = False) -> None:
        self._may_hold, self._room = may_hold, -1.0
        self._queued: list[tuple[Tensor, np.ndarray]] = []
        self._queued_bytes, self._started = 0, list[Workers]()

    def to_host(self, page: Tensor) -> Tensor:
        """Return the host's tensor that will have these contiguous bytes. They must not change, and may be it."""
        if not page.is_cuda:
            return page.cpu()
        if self._room < 0:
            is_safe = self._may_hold and not torch.version.hip  # see `_download`
            self._room = memory.free_bytes(page.device) * FREE_SHARE if is_safe else 0
        host = np.empty(page.shape, np.uint8)  # unlike PyTorch, NumPy asks for huge pages, which fill much faster
        ours, theirs = page.view(-1), host.reshape(-1)
        self._queued += [
            (ours[x : x + PIECE_BYTES], theirs[x : x + PIECE_BYTES]) for x in range(0, len(ours), PIECE_BYTES)
        ]
        self._queued_bytes += page.nbytes
        if self._queued_bytes > max(self._room, STEP_BYTES):
            self.start()
        return torch.from_numpy(host)

    def start(self) -> None:
        """Begin to copy the pages that were given."""
        if not self._queued:
            return
        for device in {page.device for page, _ in self._queued}:
            _side_stream(device).wait_stream(torch.cuda.current_stream(device))
        threads = _threads_for(len(self._queued), self._queued_bytes)
        self._started.append(workers := Workers([partial(_download, *x) for x in self._queued], threads))
        must_wait, self._queued, self._queued_bytes = self._queued_bytes > self._room, [], 0
        if must_wait:
            workers.wait(raises=True)

    def wait(self) -> bool:
        """Wait for the copies, and tell whether all were made."""
        return all([x.wait() for x in self._started]) and not self._queued


def _upload(page: Tensor | Reader, target: Tensor, stream: torch.cuda.Stream | None) -> bool:
    staged = target if target.is_cpu else _buffer_for(target)
    if isinstance(page, Tensor):
        np.copyto(staged.numpy(), page.numpy())  # PyTorch would start a team of threads for each of ours
    elif not page(staged.numpy()):
        return False
    if staged is not target:
        if stream is not None and torch.cuda.current_stream(target.device) != stream:
            torch.cuda.set_stream(stream)  # the caller's, on which the target's memory may still be in use
        target.copy_(staged)
    return True


def _download(page: Tensor, host: np.ndarray) -> bool:
    if not torch.version.hip:  # the user's own code may be capturing a graph by now
        pinned_memory.ignore_captures()
    torch.cuda.set_stream(_side_stream(page.device))
    np.copyto(host, _buffer_for(page).copy_(page).numpy())
    return True


def _buffer_for(page: Tensor) -> Tensor:
    return torch.empty(page.shape, dtype=torch.uint8, device="cpu", pin_memory=page.is_cuda)


def _threads_for(jobs: int, nbytes: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    buffers = MOST_PINNED_BYTES * jobs // max(nbytes, 1)
    return max(min(jobs, nbytes // LEAST_THREAD_BYTES, cores, MOST_THREADS, buffers), 1)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # PyTorch hands out the same few streams again and again. With this priority, none is that of a capture.
    return torch.cuda.Stream(device, priority=-1)
