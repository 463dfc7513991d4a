"""Score one layer's tokens for `compress`, and keep each head's best.

The score is KVzip's (Kim et al., 2025). With the document cached, the model is fed a passage of it again. A token of
the passage scores the largest weight that any of those queries gives it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np
import torch
from torch import Tensor

from .. import ops
from ..eviction import Evictor
from ..eviction.state import slots_of
from ..layouts import Allocator, Paged, Pool
from ..ops.addresses import lengths_of
from ..ops.pages import token_bytes
from ..ops.state import NO_LIMIT, Chunk, Softmax, in_chunks
from ..policies import Policy
from . import buffers, reading, store_factory
from .editing import Commit
from .layer import KVLayer
from .sparse_config import describe_sketch
from .stores.base import Store
from .stores.block_table import BlockTable
from .stores.growing_pool import claimed_ahead
from .stores.paged import PagedStore, upload


def protected(layer: KVLayer) -> tuple[int, int]:
    """Return how many of the first and of the newest tokens always stay. They include the residual ones."""
    return max(layer.store.format.sinks, Policy.sinks), max(layer.store.format.recent, Policy.recent)


def attend_only(layer: KVLayer, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax, is_chunked: bool) -> Tensor:
    """Attend the history and these tokens without storing them, so that they need no room."""
    (storage, sequences), bounds = layer.store.view(), layer.store.bounds()
    storage = in_chunks(storage) if is_chunked else storage
    with ops.running_on(q.device):
        return layer.kind.attend(layer.operations, storage, sequences, Chunk(q, k, v), softmax, bounds, False).out


def repeat_scores(layer: KVLayer, q: Tensor, k: Tensor, real: Tensor, passage: Tensor, softmax: Softmax) -> Tensor:
    """Score a passage's [batch, tokens] positions, where -1 is none. Return [batch, heads, tokens] log-weights.

    `q` and `k` are the repeat's, and `real` [batch, queries] says which of those count. Each softmax is over the sinks,
    the passage and the repeat alone.
    """
    store, backend = layer.store, layer.operations
    sinks = torch.arange(Policy.sinks, device=q.device)
    positions = torch.cat([torch.where(sinks < passage[:, :1], sinks, -1), passage], 1)
    with ops.running_on(q.device):
        if layer.evictor is not None:
            slots = slots_of(positions, _held_positions(layer))
        else:
            slots = reading.if_held(positions[:, None], store) if store.geometry.window else positions[:, None]
        keys = torch.cat([backend.unpack_side(*store.view(), slots, k.dtype, True), k], 2)
        return backend.peak_weights(q, keys, slots >= 0, real, softmax)[..., Policy.sinks :]


def by_slot(layer: KVLayer, scores: Tensor, start: int = 0) -> Tensor:
    """Reorder scores from positions to slots, with +inf for a protected token and -inf for an empty slot.

    Tokens before position `start` have no scores, and are protected too.
    """
    (sinks, recent), positions, lengths = protected(layer), _held_positions(layer), lengths_of(layer.store.view()[1])
    slots, least = torch.arange(positions.shape[2], device=scores.device), torch.finfo(scores.dtype).min
    scores = scores.gather(2, positions.clamp(min=0).expand(-1, scores.shape[1], -1)).nan_to_num(least)
    is_protected = (slots < sinks) | (slots >= lengths - recent) | (positions < start)
    return torch.where(slots < lengths, torch.where(is_protected, torch.inf, scores), -torch.inf)


def _held_positions(layer: KVLayer) -> Tensor:
    slots = reading.held_positions(layer.store)
    return (slots if layer.evictor is None else layer.evictor.state.positions_at(slots)).long()


def _evictor(layer: KVLayer) -> Evictor:
    return Evictor.compressed(*protected(layer), layer.rotary)


def _describe(layer: KVLayer, store: Store, counts: np.ndarray) -> buffers.Description:
    """Describe a compressed layer's tensors, other than its pages."""
    spec = layer.store.require_spec("compress")
    tensors = store.describe(spec, store.slots_for(int(counts.max())))
    unbroken: int | np.ndarray = protected(layer)[1]
    if layer.evictor is not None:  # a crop may have left fewer
        unbroken = np.minimum(unbroken, (layer.store.view()[1].lengths - layer.evictor.state.scored).cpu().numpy())
    width = int((counts - unbroken).clip(min=0).sum(1).max())
    return tensors | _evictor(layer).missing(*spec[:3], 0, None) | {"positions": ((spec.batch, width), torch.int32)}


def nbytes_keeping(layer: KVLayer, counts: np.ndarray, added: int = 0) -> int:
    """Return the bytes of the layer once compressed to these [batch, heads] counts, and `added` slots later."""
    store = store_factory.make_store(store_factory.unbounded(layer.store.settings), _evictor(layer))
    page, fields = store.geometry.page, layer.kind.fields(layer.store.require_spec("compress"))
    tensors, counts = _describe(layer, store, counts), np.minimum(counts + added, store.geometry.max_slots or NO_LIMIT)
    tensors |= store.describe_slots(layer.store.require_spec("compress"), store.slots_for(int(counts.max())))
    if layer.sparse is not None:
        tensors |= describe_sketch(layer.store.require_spec("compress"), tensors["table"][0][2] * page)
    own = sum(prod(shape) * dtype.itemsize for shape, dtype in tensors.values())
    return own + int((-(-counts // page)).sum()) * page * token_bytes(fields)


def row_bytes_at(layers: Sequence[KVLayer], counts: Sequence[np.ndarray | None], seen: int, tokens: int) -> int:
    """Return the mean bytes of a row that has `seen` so many tokens, once it has seen `tokens`.

    Layers are compressed to their `counts` first. One that has None keeps a window, and so does not grow.
    """
    added = max(tokens - seen, 0) + claimed_ahead(tokens)
    sizes = (x.nbytes if own is None else nbytes_keeping(x, own, added) for x, own in zip(layers, counts, strict=True))
    return -(-sum(sizes) // layers[0].store.require_spec("compress").batch)


def require_pages(layers: Sequence[KVLayer], counts: Sequence[np.ndarray]) -> None:
    """Refuse a compression that a pool cannot hold. A layer uses its own pages again, but not those of a fork."""
    taken = Counter[Allocator]()
    for layer, kept in zip(layers, counts, strict=True):
        if isinstance(layer.layout, Paged) and isinstance(store := layer.store, PagedStore):
            taken[store.allocator] += max(_page_count(store, kept) - len(_unshared_pages(store)), 0)
            store.allocator.require(taken[store.allocator])


def _page_count(store: Store, counts: np.ndarray) -> int:
    return int((-(-counts // store.geometry.page)).sum())


def _unshared_pages(store: PagedStore) -> np.ndarray:
    pages, own = np.unique(store.table.pages[store.table.pages >= 0], return_counts=True)
    return pages[store.allocator.users_of(pages) == own]


def plan_compression(layer: KVLayer, scores: Tensor, counts: np.ndarray) -> Commit:
    """Copy each head's `counts` best tokens, by `by_slot`'s scores. Return the change that puts them in place."""
    old, evictor, spec = layer.store, _evictor(layer), layer.store.require_spec("compress")
    settings, spec = store_factory.unbounded(old.settings), spec._replace(kv=spec.kv._replace(window=0, pinned=0))
    if isinstance(layer.layout, Paged):
        pages = -(-_page_count(old, counts) // spec.kv.heads)
        settings = settings._replace(layout=replace(layer.layout, pool=Pool(max(pages, 1), old.geometry.page)))
    new = store_factory.make_store(settings, evictor)
    assert isinstance(new, PagedStore)
    description = _describe(layer, new, counts)
    new.take_pages(spec, counts)
    state = buffers.allocate({name: x for name, x in description.items() if name not in new.tensors}, spec)
    new.install(spec, new.tensors | state)
    evictor.tensors, budgets = new.tensors, torch.from_numpy(counts).to(spec.device)
    with ops.running_on(spec.device):
        survivors = evictor.choose(scores, lengths_of(old.view()[1]), budgets[..., None], int(counts.max()))
        evictor.move(layer.operations, new.view(), old.view(), survivors, layer.evictor)
    new.count_filled()
    if isinstance(layer.layout, Paged):
        return _plan_return_to_pool(layer, new, evictor)
    return lambda: store_factory.adopt(layer, new, evictor)


def _plan_return_to_pool(layer: KVLayer, staged: PagedStore, evictor: Evictor) -> Commit:
    """Choose pages of the layer's pool for those of a scratch one. The change that copies them allocates nothing."""
    old, spec = layer.store, staged.require_spec("compress")
    final = store_factory.make_store(old.settings, evictor)
    assert isinstance(old, PagedStore) and isinstance(final, PagedStore)
    allocator, own, scratch = old.allocator, staged.table.pages, staged.allocator.memory
    count = int(own.max(initial=-1)) + 1  # a new pool hands its pages out in order
    reused = _unshared_pages(old)[:count]
    taken = allocator.take(count - len(reused))
    targets = np.concatenate([reused, taken])
    final.table = BlockTable(allocator, np.where(own >= 0, targets[own], -1), staged.table.lengths)
    allocator.release(taken)
    shape, indices = staged.tensors["table"].shape, upload(targets, spec.device).long()
    table = buffers.padded(upload(final.table.pages[:, :, : shape[2]].clip(min=0), spec.device), shape)
    final.install(spec, staged.tensors | {"table": table})
    final.recount()

    def commit() -> None:
        assert allocator.memory is not None and scratch is not None
        allocator.memory.index_copy_(0, indices, scratch[:count])
        old.clear()
        store_factory.adopt(layer, final, evictor)

    return commit
