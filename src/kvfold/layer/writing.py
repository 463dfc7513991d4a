"""Do the host's part of a write: refuse it or make room, evict if that is due, and count its tokens."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import Tensor

from .. import ops
from ..errors import CacheError
from ..eviction import Evictor
from ..layouts import Allocator
from ..ops.addresses import lengths_of
from ..ops.state import NO_LIMIT, Bounds, Chunk, QueryRing, Sequences
from . import buffers, refitting, sparse_index
from .forecast import store_forecasting
from .spec import LayerSpec
from .stores.base import Store, Write
from .stores.contiguous import contiguous_copy
from .stores.paged import PagedStore
from .transaction import DirtyFlag, changing

# A layer that grows begins with room for this many of a policy's queries.
FIRST_QUERIES = 128


class Parts(Protocol):
    """The members of a `KVLayer` that the functions of this package use."""

    store: Store
    evictor: Evictor | None
    mark: DirtyFlag
    index: int | None

    @property
    def operations(self) -> ops.Backend: ...

    @property
    def is_compressed(self) -> bool: ...


def reserve(layer: Parts, spec: LayerSpec, chunk: Chunk, tokens: int, is_recording: bool) -> bool:
    """Refuse a write, or make room for it. Returns whether the write must end with an eviction."""
    store, evictor = layer.store, layer.evictor
    is_plain = evictor is None and not is_recording and not store.geometry.page
    if is_plain and spec is store.spec and store.longest + tokens <= store.capacity:
        return False
    query_heads = None if chunk.q is None else chunk.q.shape[1]
    if is_recording:
        _require_recordable(layer, spec, query_heads)
        return False
    is_step = evictor is None or evictor.is_step(tokens)
    if evictor is not None:
        evictor.require_queries(query_heads, store.longest, tokens)
    needed = store.needed(tokens, chunk.counts, may_wait=tokens > 1)
    _make_way(layer, spec, needed, tokens, chunk.counts, is_step, query_heads)
    return evictor is not None and not is_step and store.longest + tokens > evictor.budget


def plan_prepare(layer: Parts, tokens: int) -> Callable[[], bool]:
    """Check a `prepare`, and return the function that does it. A policy's score may fail in that without harm."""
    store, evictor = layer.store, layer.evictor
    store.mark.require_clear()
    spec, epoch, needed = store.require_spec("prepare"), store.epoch, store.needed(tokens)
    if evictor is not None:
        evictor.require_spare(store.longest, tokens)

    def commit() -> bool:
        _make_way(layer, spec, needed, tokens, None, True, None)
        if store.sparse is not None:
            sparse_index.refresh(store, layer.operations)
        with changing(layer.mark):
            store.expect(tokens)
            if evictor is not None:
                evictor.steps += tokens
        return store.epoch != epoch

    return commit


def is_ready(layer: Parts) -> bool:
    """Tell whether `prepare(1)` would only count, so that it may as well come after the replay."""
    store, evictor = layer.store, layer.evictor
    if store.sparse is not None and sparse_index.is_due(store):
        return False
    if evictor is not None and evictor.lacks_queries(store.added + 1):
        return False
    has_pages = not isinstance(store, PagedStore) or store.room > 0
    return has_pages and store.longest < store.bounds().limit and (evictor is None or not evictor.is_due(1))


def make_room(layer: Parts, spec: LayerSpec, needed: int, query_heads: int | None) -> None:
    store, evictor = layer.store, layer.evictor
    if evictor is not None and spec is not store.spec:
        with changing(layer.mark):  # new sequences are of no use without the evictor's tensors
            store.make_room(spec, needed)
            return make_room(layer, store.require_spec("This"), needed, query_heads)
    if spec is not store.spec or needed > store.capacity:
        store.make_room(spec, needed)
    most_queries = FIRST_QUERIES if store.layout.geometry.grows else NO_LIMIT
    if evictor is not None and (missing := evictor.missing(*spec[:3], store.capacity, query_heads, most_queries)):
        store.install(spec, store.tensors | buffers.allocate(missing, spec))


def _grow_ring(store: Store, evictor: Evictor, tokens: int) -> None:
    """Make room for the queries of a write. A ring that is short of the policy's size has not wrapped."""
    spec, queries = store.require_spec("This"), store.tensors["queries"]
    seen, size = int((store.view()[1].lengths + evictor.state.evicted).max()), queries.shape[2]
    if seen + tokens > size:
        size = min((seen + tokens) * 3 // 2, evictor.ring_size)
        wider = {
            "queries": buffers.padded(queries, (*queries.shape[:2], size, queries.shape[3])),
            "query_ends": buffers.padded(store.tensors["query_ends"], (spec.batch, size)),
        }
        store.install(spec, store.tensors | wider)
    evictor.ring_full_at = store.added + size - seen


def _make_way(
    layer: Parts, spec: LayerSpec, needed: int, tokens: int, counts: Tensor | None, is_step: bool,
    query_heads: int | None,
) -> None:  # fmt: skip
    store, evictor = layer.store, layer.evictor
    writes = require_pages([layer], spec.batch, tokens, counts, is_step) if store.geometry.page else ()
    make_room(layer, spec, needed, query_heads)
    if evictor is not None and evictor.lacks_queries(store.added + tokens):
        _grow_ring(store, evictor, tokens)
    for write in writes:
        store.claim(write)
    if evictor is not None and is_step and evictor.is_due(tokens):
        evict(layer)


def _require_recordable(layer: Parts, spec: LayerSpec, query_heads: int | None) -> None:
    store, evictor = layer.store, layer.evictor
    store.require_spec("A capture or an export")
    if torch.compiler.is_exporting() and store.geometry.grows:
        raise CacheError("A growable or paged layer reallocates, so it cannot be exported. Use Static or Ring.")
    if torch.compiler.is_exporting() and store.sparse is not None:
        raise CacheError("A sparse layer rebuilds its sketch from the host, so it cannot be exported.")
    if torch.compiler.is_exporting() and evictor is not None:
        raise CacheError("A policy evicts from the host, so it cannot be exported. A Ring bounds memory too.")
    if evictor is not None and query_heads is not None:
        evictor.require_queries(query_heads, store.longest, 0)
        if evictor.missing(*spec[:3], 0, query_heads):
            raise CacheError("This policy keeps queries. Before a capture, pass num_query_heads to allocate().")


def require_pages(
    layers: Iterable[Parts], batch: int, tokens: int, counts: Tensor | None = None, is_step: bool | None = None
) -> list[Write]:
    """Refuse a write that the layers' pools cannot take from all of them. Returns it as each paged one sees it."""
    # A decode step does not wait to learn which sequences are padding, unless it would otherwise be refused.
    is_known = counts is not None and (tokens > 1 or counts.is_cpu)
    layers, added = list(layers), counts.int().tolist() if counts is not None and is_known else [tokens] * batch
    for is_exact in (False, True):
        writes, wanted = [], Counter[Allocator]()
        for layer in layers:
            if isinstance(store := layer.store, PagedStore):
                if is_exact:
                    store.release_spare()
                evictor, steps, budget = layer.evictor, True, None
                if evictor is not None:
                    steps = evictor.is_step(tokens) if is_step is None else is_step
                    may_evict = not (evictor.is_compressed or (steps and not evictor.is_due(tokens)))
                    budget = evictor.budgets if may_evict else None
                writes.append(Write(tokens, added, steps, budget))
                if count := store.wanted(writes[-1]):
                    wanted[store.allocator] += count
        if not wanted or all(count <= allocator.free for allocator, count in wanted.items()):
            return writes
        added = added if counts is None else counts.int().tolist()
    for allocator, count in wanted.items():
        allocator.require(count)
    return writes


def store_chunk(
    layer: Parts, chunk: Chunk, tokens: int, overflows: bool, is_recording: bool, tokens_after: int = 0,
    inspection: refitting.Inspection | None = None,
) -> None:  # fmt: skip
    """Store a write, after `reserve`. `tokens_after` more of its prompt are known to follow."""
    store, backend = layer.store, layer.operations
    if inspection is not None:
        refitting.refit(store, backend, chunk, inspection)
    if overflows:
        evict(layer, chunk, tokens_after)
    elif tokens:
        sequences, bounds = store.view()[1], store.bounds(is_recording)
        with changing(layer.mark):
            remember(layer, backend, sequences, chunk, bounds)
            store_forecasting(store, backend, chunk, bounds, tokens_after)
            count(layer, chunk, tokens, is_recording)


def remember(layer: Parts, backend: ops.Backend, sequences: Sequences, chunk: Chunk, bounds: Bounds) -> None:
    tensors = layer.store.tensors
    if chunk.q is not None and "queries" in tensors:
        ring = QueryRing(tensors["queries"], tensors["query_ends"], tensors["evicted"])
        backend.remember(ring, sequences, chunk, bounds)


def count(layer: Parts, chunk: Chunk, tokens: int, is_recording: bool) -> None:
    """Add a write to the host's counts. For a graph replay, `prepare` does that."""
    if not is_recording:
        layer.store.wrote(tokens, chunk.counts)
        if (evictor := layer.evictor) is not None:
            evictor.steps = evictor.steps + tokens if evictor.is_step(tokens) else 0


def evict(layer: Parts, chunk: Chunk | None = None, tokens_after: int = 0) -> None:
    """Bring every head within the budget, with the chunk's tokens among the candidates if there is one.

    The chunk goes to a wider copy, so the layer keeps its size and addresses, and a failing score changes nothing.
    """
    store, evictor, spec, backend = layer.store, layer.evictor, layer.store.require_spec("evict"), layer.operations
    assert evictor is not None
    source, ring, longest = store, evictor.state.ring, store.longest + (0 if chunk is None else chunk.tokens)
    if longest <= evictor.budget:
        evictor.steps = 0
        return
    with ops.running_on(spec.device):
        if chunk is not None:
            source = contiguous_copy(store, longest)
            if ring is not None and chunk.q is not None:
                ring = ring._replace(vectors=ring.vectors.clone(), ends=ring.ends.clone())
                backend.remember(ring, source.view()[1], chunk, source.bounds())
            store_forecasting(source, backend, chunk, source.bounds(), tokens_after)
        view = source.view()
        queries = evictor.queries(view, ring, chunk)
        candidates = evictor.candidates(backend, view, spec.dtype, longest, queries, layer.index or 0)
        survivors = evictor.select(candidates, lengths_of(view[1]))
        del candidates  # with its decoded keys
        with changing(layer.mark):
            evictor.move(backend, store.view(), view, survivors)
            if chunk is not None:
                if ring is not None:
                    store.tensors["queries"].copy_(ring.vectors)
                    store.tensors["query_ends"].copy_(ring.ends)
                store.wrote(chunk.tokens, chunk.counts)
            store.limit_to(evictor.budgets)
            evictor.steps = 0
