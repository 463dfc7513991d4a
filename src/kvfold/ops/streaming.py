"""A long write's attention over records in host memory, which pass through the GPU a block at a time."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache, partial

import torch
from torch import Tensor

from . import attention, pages
from .backend import Backend
from .state import Attended, Bounds, Chunk, Sequences, Softmax, Storage

# The slots in a page of records. No tile of a kernel is longer.
PAGE = 128


def paged_records(
    storage: Storage, sequences: Sequences, records: Tensor, fields: pages.Fields, slots: int = 0
) -> tuple[Storage, Sequences]:
    """With the codes of [sequences, heads, any, record bytes]. A table for more `slots` goes round and round them."""
    (batch, heads, held, _), device = records.shape, records.device
    with torch.inference_mode(False):
        own = torch.arange((slots or held) // PAGE, dtype=torch.int32, device=device) % (held // PAGE)
        table = (
            torch.arange(batch * heads, dtype=torch.int32, device=device).view(batch, heads, 1) * (held // PAGE) + own
        )
        codes = pages.storage_of(storage.spec, pages.record_views(records.view(-1, 1, PAGE, records.shape[3]), fields))
    k, v = (new._replace(residual=old.residual) for new, old in ((codes.k, storage.k), (codes.v, storage.v)))
    return storage._replace(k=k, v=v), sequences._replace(table=table)


def attend_streamed(
    records: Tensor, fields: pages.Fields, backend: Backend, storage: Storage, sequences: Sequences, chunk: Chunk,
    softmax: Softmax, bounds: Bounds, write_kv: bool,
) -> Attended:  # fmt: skip
    """`attention.attend`, for a storage that is a view of `records`."""
    stages = partial(_stages, records, fields, storage, sequences)
    return attention.attend(backend, storage, sequences, chunk, softmax, bounds, write_kv, stages)


def _stages(
    records: Tensor, fields: pages.Fields, storage: Storage, sequences: Sequences, size: int, stop: int
) -> Iterator[tuple[Storage, Sequences]]:
    """For each block of `size` slots, a storage on the GPU that has it. Meanwhile a second stream copies the next."""
    (batch, heads, slots, nbytes), device = records.shape, records.device
    room = -(-min(2 * size, stop) // PAGE) * PAGE
    ring = torch.empty(batch, heads, room, nbytes, dtype=torch.uint8, device=device)
    view, copied = paged_records(storage, sequences, ring, fields, slots), 0
    main, side = (torch.cuda.current_stream(), _stream(device)) if records.is_cuda else (None, None)

    def copy_up_to(end: int) -> None:
        nonlocal copied
        if main is not None and side is not None:
            side.wait_stream(main)  # the blocks that it overwrites have been decoded
        with nullcontext() if side is None else torch.cuda.stream(side):
            while copied < min(end, stop):
                at = copied % room
                count = min(min(end, stop) - copied, room - at)
                # A head's run is dense, and so goes by the copy engine, which leaves the processors to the attention.
                for target, source in zip(ring.flatten(0, 1), records.flatten(0, 1), strict=True):
                    target[at : at + count].copy_(source[copied : copied + count])
                copied += count

    try:
        copy_up_to(size)
        for start in range(0, stop, size):
            if main is not None and side is not None:
                main.wait_stream(side)
            copy_up_to(start + 2 * size)
            yield view
    finally:
        if main is not None and side is not None:
            main.wait_stream(side)  # before the ring's memory serves anything else


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
