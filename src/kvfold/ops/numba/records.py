"""A `Layer` as int64s in memory, for a kernel that takes its address. Unboxing it is slow beside a short step."""

from array import array
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from numba import typeof, types
from numba.extending import intrinsic
from torch import Tensor

from ..state import LastingStorage, Sequences, Storage
from .memory import Layer, describe_layer


class Record(NamedTuple):
    """It must outlive the kernel."""

    at: int
    capacity: int
    measures: int
    numbers: "array[int]"


def record_of(storage: Storage, sequences: Sequences, limit: int) -> Record:
    if not isinstance(storage, LastingStorage):
        return _record(describe_layer(storage, sequences, limit))
    if storage.note is not None:
        own_sequences, own_limit, tensors, addresses, record = storage.note
        # A tensor's memory can move under it, as in `share_memory_()`.
        if own_sequences is sequences and own_limit == limit and addresses == list(map(Tensor.data_ptr, tensors)):
            return record  # type: ignore[no-any-return]
    record = _record(describe_layer(storage, sequences, limit))
    tensors = [x for x in (*storage.k, *storage.v, storage.quant_stats, *sequences) if isinstance(x, Tensor)]
    storage.note = sequences, limit, tensors, list(map(Tensor.data_ptr, tensors)), record
    return record


@lru_cache(maxsize=1024)
def _record(layer: Layer) -> Record:
    numbers = array("q", _flat(layer))
    return Record(numbers.buffer_info()[0], layer.capacity, layer.measures, numbers)


def _flat(x: tuple[Any, ...]) -> Iterator[int]:
    for field in x:
        yield from _flat(field) if isinstance(field, tuple) else [field]


def _blank(kind: Any) -> Any:
    return kind._make(_blank(x) if x is not int else 0 for x in kind.__annotations__.values())


_LAYER = typeof(_blank(Layer))


@intrinsic
def layer_at(typing: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = context.get_value_type(_LAYER)
        return builder.load(builder.inttoptr(arguments[0], kind.as_pointer()), typ=kind)

    return _LAYER(types.int64), lower
