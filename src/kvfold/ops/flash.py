"""Attend a flat batch with a serving engine's own FlashAttention, over keys and values that are decoded for it.

    queries   | chunk 0 | chunk 1 |
    keys      | history 0 | chunk 0 | history 1 | chunk 1 |

One causal call then serves the history and the chunk alike, and nothing has to be merged.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .backend import Backend
from .state import Chunk, FlatKeys, Sequences, Softmax, Storage

# The most keys and values that are decoded at once, unless one KV head has more. Past it, the heads take turns.
FLASH_BYTES = 2**28


class Flash(NamedTuple):
    """The caller's kernel for one call. The storage may have a window, but no pinned tokens."""

    # Takes q, k, v and out as [tokens, heads, dim], and the softmax. It masks causally and by the window.
    kernel: Callable[[Tensor, Tensor, Tensor, Tensor, Softmax], None]
    keys: FlatKeys
    out: Tensor  # laid out as the chunk's queries


def attend_flat(
    backend: Backend, storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, flash: Flash
) -> Tensor:
    """Attend a flat chunk into `flash.out`, and return that. Nothing is stored."""
    assert chunk.q is not None and chunk.k is not None and chunk.v is not None
    (q, k, v, out), spec = (x[0].transpose(0, 1) for x in (chunk.q, chunk.k, chunk.v, flash.out)), storage.spec
    if flash.keys.total == len(k):  # there is no history
        flash.kernel(q, k, v, out, softmax)
        return flash.out
    fitting = max(FLASH_BYTES // (flash.keys.total * (spec.k.dim + spec.v.dim) * q.itemsize), 1)
    turns, group = -(-spec.heads // fitting), q.shape[1] // spec.heads
    for turn in range(turns):
        heads = range(turn * spec.heads // turns, (turn + 1) * spec.heads // turns)
        own, sinks = slice(heads.start * group, heads.stop * group), softmax.sink_logits
        k, v = (x.transpose(0, 1) for x in backend.unpack_flat(storage, sequences, chunk, flash.keys, heads))
        flash.kernel(q[:, own], k, v, out[:, own], softmax._replace(sink_logits=None if sinks is None else sinks[own]))
        del k, v  # before the next are decoded
    return flash.out
