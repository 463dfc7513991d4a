"""Hash everything in a saved file, as `docs/file-format.md` defines."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import xxhash
from torch import Tensor

PIECE = 4 * 2**20
LEAST_FOR_THREADS = 4 * PIECE  # fewer bytes are hashed sooner than they are handed out


def of(metadata: Mapping[str, str], tensors: Mapping[str, Tensor], threads: int | None = None) -> str:
    """Return the checksum of metadata and contiguous CPU tensors, hashed on `threads`, by default all of torch's."""
    ordered = sorted(tensors.items())
    table = [[name, str(x.dtype).removeprefix("torch."), list(x.shape)] for name, x in ordered]
    flat = [x.as_strided([x.numel()], [1]).view(torch.uint8).numpy().data for _, x in ordered if x.numel()]
    return of_bytes(metadata, table, flat, threads)


def of_bytes(
    metadata: Mapping[str, str], table: Sequence[Any], flat: Sequence[memoryview], threads: int | None = None
) -> str:
    """Do as `of` does, given each tensor's [name, dtype, shape] and its bytes, in the order of the names."""
    total = xxhash.xxh3_128(json.dumps([sorted(metadata.items()), table]).encode())
    pieces = [data[start : start + PIECE] for data in flat for start in range(0, len(data), PIECE)]
    if threads == 1 or sum(map(len, flat)) <= LEAST_FOR_THREADS:
        total.update(b"".join(map(_digest, pieces)))
        return total.hexdigest()
    with ThreadPoolExecutor(threads or torch.get_num_threads()) as pool:
        for digest in pool.map(_digest, pieces):
            total.update(digest)
    return total.hexdigest()


def _digest(piece: memoryview) -> bytes:
    return xxhash.xxh3_128(piece).digest()  # unlike the one-call function, it releases the GIL in every version
