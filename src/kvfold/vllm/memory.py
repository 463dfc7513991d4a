"""Where one layer's tokens lie. vLLM owns the blocks, and kvfold the residual tokens of each request slot.

    a block         | key codes | key scales | value codes | value scales | sketches | exact sinks | connectors' stamp |
    a request slot  | exact sinks | ring of exact recent tokens |

The kernels read sinks from the slot. A request's first block has a copy, for later requests that hit it in the prefix
cache. Every block has room for one, so whatever vLLM does with a block, the sinks go with it.

Only an engine with sparse steps has sketches. vLLM wants blocks of one size, so its layers that never draw have the
room too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..formats import Format
from ..formats.stats import neutral_stats
from ..layer import Sparse
from ..ops import Backend, pages
from ..ops.pooled import PagedSketch, sketch_fields
from ..ops.sketch import BALANCE, CENTRE, sketch_width
from ..ops.state import GAIN, MEAN, Bounds, Chunk, Sequences, Spec, Storage
from .plugin import FORMATS

# With smaller blocks, the room for sinks would take more than 6% of an int4 cache.
BLOCK_SIZE = 256
# All of the formats agree on these.
((SINKS, RECENT),) = {(x.sinks, x.recent) for x in map(Format, FORMATS.values())}


class Handover(NamedTuple):
    """Requests whose sinks are copied between their slot and their first block."""

    slots: Tensor
    blocks: Tensor


class Views(NamedTuple):
    storage: Storage
    sketch: PagedSketch | None
    # Both [any, 2, heads, sinks, dim].
    sinks_in_blocks: Tensor
    sinks_in_slots: Tensor


def spec_of(format: Format, heads: int, dim: int, window: int = 0) -> Spec:
    """The statistics are fixed, so that a block means the same to every request."""
    return Spec(*format.codings(dim, dim), heads, format.sinks, format.recent, True, window, fixed_stats=True)


def _fields(spec: Spec, dtype: torch.dtype, sparse: Sparse | None) -> pages.Fields:
    return {**pages.fields_of(spec, dtype), **({} if sparse is None else sketch_fields(spec.k.dim))}


def token_bytes(format: Format, dim: int, dtype: torch.dtype, sparse: Sparse | None = None) -> int:
    """Of one token of one head, with its share of the room for sinks."""
    sinks = 2 * format.sinks * dim * dtype.itemsize
    return pages.token_bytes(_fields(spec_of(format, 1, dim), dtype, sparse)) + -(-sinks // BLOCK_SIZE)


class LayerMemory:
    def __init__(
        self, spec: Spec, slots: int, dtype: torch.dtype, device: torch.device, sparse: Sparse | None = None
    ) -> None:
        self.spec, self.sparse, dim = spec, sparse, spec.k.dim
        # Only a layer that draws has these, from its profile.
        self.sketch_stats: Tensor | None = None
        self.seed = 0
        # Keys, then values.
        self.residual = torch.zeros(2, slots, spec.heads, spec.sinks + spec.recent, dim, dtype=dtype, device=device)
        self.quant_stats = neutral_stats(dim, dim, None, self.residual.device).repeat(1, spec.heads, 1, 1)
        # Weak, since vLLM makes a trial cache while it measures memory, and must be able to free it.
        self._views = WeakTensorKeyDictionary()

    @property
    def nbytes(self) -> int:
        return self.residual.nbytes + self.quant_stats.nbytes

    def set_key_stats(self, means: Tensor, gains: Tensor, seed: int) -> None:
        """Fix the statistics of the codes, which suit the sketches too. `seed` is that of the layer's draws."""
        self.quant_stats[0, :, MEAN], self.quant_stats[0, :, GAIN] = means, gains
        if self.sparse is None or self.spec.window:
            return
        heads, dim = means.shape
        if self.sketch_stats is None:  # only once, since a CUDA graph holds its address
            self.sketch_stats = self.quant_stats.new_ones(heads, 2, sketch_width(dim))
        stats, self.seed = self.sketch_stats, seed
        stats[:, CENTRE, dim:], stats[:, CENTRE, :dim], stats[:, BALANCE, :dim] = 0, means, gains
        self._views.clear()

    def storage(self, kv_cache: Tensor, residual: Tensor | None = None) -> Storage:
        """Describe the blocks and the slots. A `residual` from `copy_slots` stands in for the slots."""
        own = self._carved(kv_cache).storage
        if residual is None:
            return own
        return own._replace(k=own.k._replace(residual=residual[0]), v=own.v._replace(residual=residual[1]))

    def sketch(self, kv_cache: Tensor) -> PagedSketch | None:
        return self._carved(kv_cache).sketch

    def store(self, backend: Backend, kv_cache: Tensor, sequences: Sequences, chunk: Chunk) -> None:
        """Write a chunk's tokens, and their sketches."""
        storage, sketch, *_ = self._carved(kv_cache)
        if sketch is None:
            backend.store(storage, sequences, chunk, Bounds())
        else:
            backend.store_sketched(storage, sequences, sketch, chunk, Bounds())

    def copy_slots(self, slots: Any) -> Tensor:
        return self.residual.index_select(1, slots)

    def copy_sinks(self, slots: Any, copy: Tensor) -> None:
        """Bring the sinks of a result of `copy_slots` up to date."""
        copy[:, :, :, :SINKS] = self.residual[:, :, :, :SINKS].index_select(1, slots)

    def hand_over(self, kv_cache: Tensor, saves: Handover | None, restores: Handover | None) -> None:
        """Saves go first, since a request may hit a block in the very step that fills it."""
        *_, in_blocks, in_slots = self._carved(kv_cache)
        if saves is not None:
            in_blocks[saves.blocks] = in_slots[saves.slots]
        if restores is not None:
            in_slots[restores.slots] = in_blocks[restores.blocks]

    def _carved(self, kv_cache: Tensor) -> Views:
        if (views := self._views.get(kv_cache)) is None:
            spec, fields = self.spec, _fields(self.spec, self.residual.dtype, self.sparse)
            blocks = kv_cache.view(len(kv_cache), -1)
            own = {"key_exact": self.residual[0], "value_exact": self.residual[1], "frame": self.quant_stats}
            carved, sketch = pages.carve(blocks, fields, spec.heads, BLOCK_SIZE), None
            if self.sparse is not None and self.sketch_stats is not None:
                rule = self.sparse.budget_at(0), self.sparse.shift, self.seed
                sketch = PagedSketch(carved["sketch_codes"], carved["sketch_scales"], self.sketch_stats, *rule)
            in_slots = self.residual[:, :, :, : spec.sinks].transpose(0, 1)
            start = spec.heads * BLOCK_SIZE * pages.token_bytes(fields)
            in_blocks = blocks[:, start : start + in_slots[0].nbytes].view(in_slots.dtype)
            in_blocks = in_blocks.unflatten(1, in_slots.shape[1:])
            views = self._views[kv_cache] = Views(pages.storage_of(spec, carved | own), sketch, in_blocks, in_slots)
        return views
