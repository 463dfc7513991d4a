"""The cache that `for_model` returns."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache as TransformersCache

from .. import ops
from ..cache import Cache
from ..errors import CacheError
from ..formats import Format
from ..io import files
from ..layer import checks, compiled, plan_crop
from ..policies import Policy
from . import stock
from .columns import Columns
from .identity import Origin
from .layer import ModelLayer
from .saving import snapshot


@torch.library.custom_op("kvfold::columns", mutates_args=["ticket"], tags=(torch.Tag.cudagraph_unsafe,))
def _count_columns(ticket: Tensor) -> Tensor:
    return ticket.new_tensor(compiled.owner_of(ticket).get_seq_length())


_count_columns.register_fake(torch.empty_like)


class ModelCache(TransformersCache):
    """A transformers cache whose attention layers are `KVLayer`s. Recurrent layers keep their stock state.

    `input_ids` are those that a loaded file was saved with. `captures` and `replays` count what
    `kvfold.generate` did with CUDA graphs.
    """

    def __init__(self, layers: list[Any], columns: Columns, config: Any, origin: Origin) -> None:
        super().__init__(layers=layers)
        self._columns, self._config, self.core = columns, config, Cache(columns.layers)
        self._first = next(layer for layer in layers if isinstance(layer, ModelLayer))
        self._blank = {i: copy.deepcopy(x) for i, x in enumerate(layers) if stock.is_recurrent(x)}
        self._origin = origin
        self.input_ids: Tensor | None = None
        self._graph: Any = None
        self._seen_on_device: Tensor | None = None
        self._rehearsing = False
        self.captures = self.replays = 0

    def __repr__(self) -> str:
        policy = "" if self.policy is None else f", {self.policy}"
        return f"ModelCache({len(self.core)} layers, {self.format.name}{policy}, {self._columns.seen} columns)"

    @property
    def format(self) -> Format:
        return self.core[0].format

    @property
    def policy(self) -> Policy | None:
        return next((layer.policy for layer in self.core if layer.policy), None)

    def __iter__(self) -> Iterator[tuple[Tensor | None, Tensor | None]]:
        """Decoded keys and values by column, a layer at a time."""
        for layer in self.layers:
            yield layer._by_column() if isinstance(layer, ModelLayer) and layer.is_initialized else (None, None)

    @property
    def nbytes(self) -> int:
        """All memory held, recurrent state and the record of padding included."""
        mask = self._columns.mask
        return self.core.nbytes + stock.nbytes(self._stock) + (0 if mask is None else mask.nbytes)

    @property
    def backend(self) -> str | None:
        """What ran: `"triton"`, `"numba"` or `"reference"`, and `"+delegated"` if the model's own attention did too."""
        return self.core.backend and self.core.backend + ("+delegated" if self._columns.delegated else "")

    @property
    def attention_mask(self) -> Tensor | None:
        """The mask of `input_ids`, which `generate()` needs with them in order to go on."""
        ids = self.input_ids
        return None if ids is None else self._columns.real(len(ids), ids.device, ids.shape[1]).long()

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """Columns seen, padding included. Where an int would be frozen into a graph, it is a tensor."""
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        layer = layer if isinstance(layer, ModelLayer) else self._first
        if compiled.is_traced():
            return _count_columns(layer.layer_id.number)
        seen = self._seen_on_device
        if seen is not None and (self._rehearsing or ops.is_recording(seen.device)):
            return seen
        return layer.get_seq_length()

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0 if compiled.is_traced() else self._columns.seen

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._first.get_mask_sizes(query_length)

    def prepare(self, tokens: int = 1) -> bool:
        """Count the tokens of the next graph replay, and grow or refuse. True if the graph must be captured again."""
        self._columns.require_even()
        self._columns.require_room(tokens)
        moved = self.core.prepare(tokens)
        self._publish_length()
        self._columns.valid_at = self._columns.seen
        self._columns.move(tokens)
        return moved

    def reset(self) -> None:
        """Forget every token. Preallocated layers keep their memory, and so their CUDA graph."""
        self.core.reset()
        self._columns.reset()
        self.input_ids = None
        for index, blank in self._blank.items():
            self.layers[index] = copy.deepcopy(blank)

    def crop(self, tokens_to_remove: int) -> None:
        """`crop(-n)` drops the newest n columns, in every layer or in none."""
        self._columns.require_whole()
        (count,) = checks.crop_count(tokens_to_remove, [self._columns.seen])
        stock.require_croppable(self._stock, count)
        if count:
            counts = self._columns.real_among_last(count, self._batch)
            for commit in [plan_crop(layer, counts) for layer in self.core]:
                commit()
            self._columns.move(-count)
            if self.input_ids is not None:
                self.input_ids = self.input_ids[:, : self._columns.seen]
        stock.crop(self._stock, count)

    def reorder(self, rows: Tensor | Sequence[int]) -> None:
        """Row i becomes a copy of old row `rows[i]`."""
        self._columns.require_whole()
        if self._columns.seen:
            indices = checks.row_indices(rows, self._batch)
            self._columns.require_rows(len(indices))
            self.core.reorder(indices.cpu())
            for layer in self._stock:
                layer.reorder_cache(indices)
            if (mask := self._columns.mask) is not None:
                self._columns.mask = mask[indices.to(mask.device)]
            if self.input_ids is not None:
                self.input_ids = self.input_ids[indices.to(self.input_ids.device)]

    def join(self, other: Self) -> None:
        """Add copies of `other`'s rows after these. Pad the shorter ones' ids and mask on the left from then on."""
        if not isinstance(other, ModelCache) or other._config is not self._config:
            raise CacheError("join takes another cache that was made for the same model.")
        if self._stock:
            raise CacheError("Rows cannot join a cache with recurrent layers. Start them in one batch.")
        self._columns.require_whole()
        other._columns.require_whole()
        if other._columns.seen:
            self._columns.require_room(other._columns.seen - self._columns.seen)
            batch, joining = self._batch if self._columns.seen else 0, other._batch
            self._columns.require_rows(batch + joining)
            self.core.join(other.core)
            self._columns.join(batch, other._columns, joining, self.core[0].store.require_spec("join").device)
            self.input_ids = None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.reorder(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        indices = torch.as_tensor(indices)
        self.reorder(indices.nonzero()[:, 0] if indices.dtype == torch.bool else indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._columns.seen:
            self.reorder(torch.arange(self._batch).repeat_interleave(repeats))

    def fork(self) -> Self:
        """An independent copy."""
        return copy.deepcopy(self)

    def save(self, path: files.File, input_ids: Tensor | None = None) -> None:
        """Write the cache to a file, atomically. `input_ids`, such as `generate()` returned, travel with it."""
        files.write(path, snapshot(self, input_ids))

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move to a device, or to the dtype that the model now has."""
        self.core.to(*args, **kwargs)
        for layer in self._stock:
            stock.move(layer, *args, **kwargs)
        if self._columns.mask is not None:
            self._columns.mask = self._columns.mask.to(self.core[0].store.require_spec("to").device)
        self._graph = self._seen_on_device = None
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self._config)], memo[id(self._origin)] = self._config, self._origin  # they are the model's
        memo.update(stock.detached_copies(self._stock))
        twin = memo[id(self)] = object.__new__(type(self))
        own = {"_graph": None, "_seen_on_device": None, "captures": 0, "replays": 0}
        with torch.inference_mode(False):
            twin.__dict__.update(copy.deepcopy(self.__dict__ | own, memo))
        return twin

    def count_written(self, columns: int) -> None:
        """Count columns that were written straight to `core`'s layers, as a benchmark's random tokens are."""
        self._columns.move(columns)

    def unpacked_size(self) -> tuple[int, torch.dtype]:
        """The bytes that the stock cache would take for the same columns, and its dtype."""
        total = self.nbytes - self.core.nbytes
        for entry in self.layers:
            if isinstance(entry, ModelLayer):
                kv, batch, dtype, _ = entry.layer.store.require_spec("This")
                kept = min(self._columns.seen, entry.window - 1) if entry.window else self._columns.seen
                total += batch * kept * kv.heads * (kv.k.dim + kv.v.dim) * dtype.itemsize
        return total, dtype

    @property
    def _stock(self) -> list[Any]:
        return [self.layers[index] for index in self._blank]

    @property
    def _batch(self) -> int:
        return self.core[0].store.require_spec("This").batch

    def _publish_length(self) -> None:
        if self._seen_on_device is None:
            with torch.inference_mode(False):
                device = self.core[0].store.require_spec("prepare").device
                self._seen_on_device = torch.zeros((), dtype=torch.int64, device=device)
        self._seen_on_device.fill_(self._columns.seen)
