"""Move pages between the host and a device on several threads, since one cannot keep up with a GPU's link.

A GPU's pages pass through a pinned buffer for each thread, which PyTorch reuses. They do not stay in pinned memory: it
is slow to allocate, cannot be swapped, and is never given back.

Each call of PyTorch or of the system hands the GIL to another thread, and getting it back can take as long as a page's
upload. So a page takes as few such calls as it can.
"""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...layer.stores import pinned_memory
from .. import memory

# A page is uint8 [tokens, bytes of a token]. A reader fills memory of that shape, and tells whether it could.
Reader = Callable[[memoryview], bool]
Move = Callable[[Tensor], Tensor]  # as `Download.to_host`

MOST_THREADS, MOST_PINNED_BYTES = 8, 2**27
PIECE_BYTES = 2**23  # the most that a download copies at once
# Less than this is not worth a thread, and the allocation of its buffer.
LEAST_THREAD_BYTES = 2**23
# A download may keep this share of a GPU's free memory. Where nothing may be kept, it goes in steps of so many bytes.
FREE_SHARE, STEP_BYTES = 0.25, 2**28


class Buffer:
    """One thread's pinned memory. It also makes `stream` that thread's, so that its copies go there."""

    def __init__(self, nbytes: int, stream: torch.cuda.Stream) -> None:
        if torch.cuda.current_stream(stream.device) != stream:
            torch.cuda.set_stream(stream)
        self._bytes = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._views: dict[torch.Size, tuple[Tensor, np.ndarray]] = {}

    def like(self, page: Tensor) -> tuple[Tensor, np.ndarray]:
        """Return its start in the shape of a page, as a tensor and as an array."""
        if (shape := page.shape) not in self._views:
            view = self._bytes[: shape.numel()].view(shape)
            self._views[shape] = view, view.numpy()
        return self._views[shape]


class Workers:
    """Threads that share some jobs, each of which copies a page and tells whether it could. A failure ends them all.

    Each thread calls `prepare` once, and gives the result to its jobs. Only one thread works until `hurry`. Unlike a
    `ThreadPoolExecutor`, this serves a thread that outlives the main one.
    """

    def __init__(self, jobs: Iterable[Callable[[Any], bool]], threads: int, prepare: Callable[[], Any]) -> None:
        self._jobs, self._prepare, self._succeeded = deque(jobs), prepare, list[bool]()
        self._count, self._errors, self._is_urgent = len(self._jobs), list[Exception](), threading.Event()
        self._threads = [
            threading.Thread(target=self.work, args=[index > 0], name="kvfold-prefix-copier")
            for index in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def hurry(self) -> None:
        self._is_urgent.set()

    def work(self, is_spare: bool = False) -> None:
        """Do jobs on this thread until there are none left."""
        if is_spare:
            self._is_urgent.wait()
        try:
            with torch.inference_mode():  # which may write to any tensor
                prepared = self._prepare() if self._jobs else None
                while (job := self._next()) is not None and job(prepared):
                    self._succeeded.append(True)
        except Exception as error:
            self._errors.append(error)
        finally:
            self._jobs.clear()
            self.hurry()  # so that the spare threads end

    def wait(self, raises: bool = False) -> bool:
        """Wait for the threads, and tell whether every job succeeded. With `raises`, raise what a job raised."""
        for thread in self._threads:
            thread.join()
        if raises and self._errors:
            raise self._errors[0]
        return len(self._succeeded) == self._count

    def _next(self) -> Callable[[Any], bool] | None:
        try:
            return self._jobs.popleft()
        except IndexError:
            return None


class Upload:
    """Copies pages, one after another, into a `block` on any device. The caller may do other work until `wait`."""

    def __init__(self, pages: Sequence[Tensor | Reader], block: Tensor, page_size: int) -> None:
        local, jobs = [x for x in pages if isinstance(x, Tensor) and x.device == block.device], []
        if len(local) == len(pages):
            torch.cat(local, out=block)
        else:
            self._targets = block.split(page_size)  # kept, since freeing each would hand the GIL on
            for page, target in zip(pages, self._targets, strict=True):
                if isinstance(page, Tensor) and not page.is_cpu:
                    target.copy_(page)
                else:
                    jobs.append(partial(_upload, page.numpy() if isinstance(page, Tensor) else page, target))
        # The copies go on the caller's stream, on which the block's memory may still be in use.
        nbytes, stream = page_size * block.shape[1], torch.cuda.current_stream(block.device) if block.is_cuda else None
        threads = _threads_for(len(jobs), len(jobs) * nbytes) - 1
        prepare = (lambda: None) if stream is None else partial(Buffer, nbytes, stream)
        self.block, self._workers = block, Workers(jobs, threads, prepare)
        self._workers.hurry()

    def wait(self) -> bool:
        """Help to finish, and tell whether every page could be read."""
        self._workers.work()
        return self._workers.wait(raises=True)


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
    free memory. Otherwise the caller waits. Until someone does, one thread works, since more would slow the model's.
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
            is_safe = self._may_hold and not torch.version.hip  # see `_prepare_download`
            self._room = memory.free_bytes(page.device) * FREE_SHARE if is_safe else 0
        host = np.empty(page.shape, np.uint8)  # unlike PyTorch, NumPy asks for huge pages, which fill much faster
        if page.nbytes <= PIECE_BYTES:
            self._queued.append((page, host))
        else:
            hosts = np.split(host.reshape(-1), range(PIECE_BYTES, host.size, PIECE_BYTES))
            self._queued += zip(page.view(-1).split(PIECE_BYTES), hosts, strict=True)
        self._queued_bytes += page.nbytes
        if self._queued_bytes > max(self._room, STEP_BYTES):
            self.start()
        return torch.from_numpy(host)

    def start(self) -> None:
        """Begin to copy the pages that were given."""
        for device in {page.device for page, _ in self._queued}:
            (stream := _side_stream(device)).wait_stream(torch.cuda.current_stream(device))
            own = [x for x in self._queued if x[0].device == device]
            sizes = [host.size for _, host in own]
            jobs, prepare = [partial(_download, *x) for x in own], partial(_prepare_download, max(sizes), stream)
            self._started.append(Workers(jobs, _threads_for(len(jobs), sum(sizes)), prepare))
        must_wait, self._queued, self._queued_bytes = self._queued_bytes > max(self._room, 0), [], 0
        if must_wait:
            self.wait(raises=True)

    def wait(self, hurries: bool = True, raises: bool = False) -> bool:
        """Wait for the copies, which `hurries` them unless told not to. Tell whether all were made."""
        for workers in self._started if hurries else ():
            workers.hurry()
        return all([x.wait(raises) for x in self._started]) and not self._queued


def _upload(page: np.ndarray | Reader, target: Tensor, buffer: Buffer | None) -> bool:
    if buffer is not None:
        staged, array = buffer.like(target)
    else:
        staged = target if target.is_cpu else torch.empty_like(target, device="cpu")
        array = staged.numpy()
    if isinstance(page, np.ndarray):
        np.copyto(array, page)  # PyTorch would start a team of threads for each of ours
    elif not page(array.data):
        return False
    if staged is not target:
        target.copy_(staged)
    return True


def _prepare_download(nbytes: int, stream: torch.cuda.Stream) -> Buffer:
    if not torch.version.hip:  # the user's own code may be capturing a graph by now
        pinned_memory.ignore_captures()
    return Buffer(nbytes, stream)


def _download(page: Tensor, host: np.ndarray, buffer: Buffer) -> bool:
    staged, array = buffer.like(page)
    staged.copy_(page)
    np.copyto(host, array)
    return True


def _threads_for(jobs: int, nbytes: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    buffers = MOST_PINNED_BYTES * jobs // max(nbytes, 1)
    return max(min(jobs, nbytes // LEAST_THREAD_BYTES, cores, MOST_THREADS, buffers), 1)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # PyTorch hands out the same few streams again and again. With this priority, none is that of a capture.
    return torch.cuda.Stream(device, priority=-1)
