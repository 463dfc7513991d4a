"""Launch a decode step as the one before it. Working the launches out takes longer than a short step's kernels run."""

from typing import Any, NamedTuple

import torch
import triton

from ..state import Attended, Chunk, Sequences, Softmax
from .launching import Launched


def key_of(chunk: Chunk, softmax: Softmax, limit: int | None) -> tuple[Any, ...] | None:
    """All of a call that its launches depend on, but for addresses. None for a call that is not worth a note."""
    q, k, v, counts, ragged = chunk
    scale, softcap, sinks, returns_lse = softmax
    if q is None or k is None or v is None or ragged is not None or returns_lse:
        return None
    return (
        q.stride(), k.stride(), v.stride(), q.shape, q.dtype, scale, softcap, limit,
        q.data_ptr() % 16 == 0, k.data_ptr() % 16 == 0, v.data_ptr() % 16 == 0,
        None if counts is None else (counts.dtype, counts.data_ptr() % 16 == 0),
        None if sinks is None else (sinks.dtype, sinks.data_ptr() % 16 == 0),
    )  # fmt: skip


def addresses_of(x: Any) -> Any:
    """A state with numbers for its GPU tensors. For each tensor, a launch would ask the driver where it lies."""
    if isinstance(x, tuple):
        return tuple(map(addresses_of, x))
    return x.data_ptr() if isinstance(x, torch.Tensor) and x.is_cuda else x


class Repeat(NamedTuple):
    """A storage's note of its last step. It keeps none of that call's own tensors; the storage keeps the state's."""

    key: tuple[Any, ...]
    sequences: Sequences
    lengths: range  # of the longest head, for which the first launch has as many programs
    state: tuple[Any, ...]  # as `addresses_of` gives it
    scratch: int
    out: tuple[Any, Any]  # its shape and strides
    split: Launched
    merge: Launched  # without its first two arguments, the sink logits and the output

    def again(self, q: Any, k: Any, v: Any, counts: Any, softmax: Softmax) -> Attended:
        key, _, _, state, floats, layout, split, merge = self
        stream = triton.runtime.driver.active.get_current_stream(split.device)
        scratch, out = q.new_empty(floats, dtype=torch.float32), q.new_empty_strided(*layout)
        shared = state, (q, *key[0][:3]), (k, *key[1][:3]), (v, *key[2][:3]), counts, scratch.data_ptr()
        split.run(stream, *shared)
        merge.run(stream, *shared, softmax.sink_logits, out.data_ptr())
        return Attended(out, None)
