"""A `Layer` or a `Call` laid out in memory, for a kernel to load. Numba takes longer to unbox one than to attend."""

import struct
from array import array
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from numba import typeof, types
from numba.extending import intrinsic
from torch import Tensor

from ..state import LastingStorage, Sequences, Storage
from .attend import Call
from .memory import Layer, Tokens, Vectors, describe_layer
from .simd import inner


class Record(NamedTuple):
    """It must outlive the kernel."""

    at: int
    fields: Any
    words: "array[int]"


@lru_cache(maxsize=1024)
def record(fields: Layer | Call) -> Record:
    words = array("q", b"".join(struct.pack("d" if isinstance(x, float) else "q", x) for x in _flat(fields)))
    return Record(words.buffer_info()[0], fields, words)


def record_layer(storage: Storage, sequences: Sequences, limit: int) -> Record:
    if not isinstance(storage, LastingStorage):
        return record(describe_layer(storage, sequences, limit))
    if storage.note is not None:
        own_sequences, own_limit, tensors, addresses, layer = storage.note
        # A tensor's memory can move under it, as in `share_memory_()`.
        if own_sequences is sequences and own_limit == limit and addresses == list(map(Tensor.data_ptr, tensors)):
            return layer  # type: ignore[no-any-return]
    layer = record(describe_layer(storage, sequences, limit))
    tensors = [x for x in (*storage.k, *storage.v, storage.quant_stats, *sequences) if isinstance(x, Tensor)]
    storage.note = sequences, limit, tensors, list(map(Tensor.data_ptr, tensors)), layer
    return layer


def _flat(x: tuple[Any, ...]) -> Iterator[float]:
    for field in x:
        yield from _flat(field) if isinstance(field, tuple) else [field]


def _blank(kind: Any) -> Any:
    return kind() if kind in (int, float) else kind._make(map(_blank, kind.__annotations__.values()))


def _loader(kind: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        layout = context.get_value_type(signature.return_type)
        return builder.load(builder.inttoptr(arguments[0], layout.as_pointer()), typ=layout)

    return intrinsic(lambda _, address: (typeof(_blank(kind))(types.int64), lower))


layer_at, _call_at = _loader(Layer), _loader(Call)


@inner
def call_at(address: int, splits: int, places: tuple[int, ...]) -> Call:
    """A plan's call, with the addresses of this one's tensors."""
    x, (q, k, v, starts, counts, partials, sink_logits, out, lse) = _call_at(address), places
    return Call(
        _placed(x.q, q, starts), _placed(x.k, k, starts), _placed(x.v, v, starts), x.has_own, counts, x.tokens, x.group,
        x.heads, splits, x.width, partials, sink_logits, out, lse, x.scale, x.softcap,
    )  # fmt: skip


@inner
def _placed(x: Tokens, at: int, starts: int) -> Tokens:
    vectors = Vectors(x.vectors.element, x.vectors.dim, x.vectors.size, at, x.vectors.step, 0, 0, 0, 0)
    return Tokens(vectors, starts, x.sequence_step, x.head_step, x.token_step)
