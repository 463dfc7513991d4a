"""`ModelCache`: the transformers cache that `for_model` returns."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from transformers import Cache as TransformersCache

from ... import ops
from ...cache import Cache
from ...errors import CacheError
from ...formats import Format
from ...io import files
from ...layer import Commit, KVLayer, Sparse, SparsePrefill, changing, custom_ops, editing, plan_crop, validation
from ...policies import Policy
from .. import planner
from ..model import fingerprint, inputs, recurrent
from .cache_layer import ModelLayer
from .hybrid_layer import HybridLayer
from .serialization import snapshot
from .step_state import Call, StepState, changing_unless_refused, reach_of


@torch.library.custom_op("kvfold::padded_length", mutates_args=["layer_id"], tags=(torch.Tag.cudagraph_unsafe,))
def _padded_length(layer_id: Tensor) -> Tensor:
    return layer_id.new_tensor(custom_ops.owner_of(layer_id).get_seq_length())


_padded_length.register_fake(torch.empty_like)


class Formats(tuple[Format, ...]):
    """The format of each attention layer, where they differ."""

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(x.name for x in self))


class RowMethods:
    """transformers' ways to choose and repeat rows, for a cache that has `reorder`, `batch` and `get_seq_length`."""

    def reorder_cache(self: Any, beam_idx: Tensor) -> None:
        self.reorder(beam_idx)

    def batch_select_indices(self: Any, indices: Tensor) -> None:
        indices = torch.as_tensor(indices)
        self.reorder(indices.nonzero()[:, 0] if indices.dtype == torch.bool else indices)

    def batch_repeat_interleave(self: Any, repeats: int) -> None:
        if self.get_seq_length():
            self.reorder(torch.arange(self.batch).repeat_interleave(repeats))


class ModelCache(RowMethods, TransformersCache):
    """A transformers cache whose attention layers are `KVLayer`s. Recurrent layers stay as transformers made them.

    `input_ids` are those that a loaded file was saved with. `captures` and `replays` count what
    `kvfold.generate` did with CUDA graphs, and `compiled_steps` the steps that ran compiled. `reused_tokens` are those
    of the last `generate()`'s prompt that it did not compute.
    """

    def __init__(self, layers: list[Any], state: StepState) -> None:
        super().__init__(layers=layers)
        self.state, self.core = state, Cache(state.layers)
        self.attention_layers = [layer for layer in layers if isinstance(layer, ModelLayer)]
        self._empty_recurrent = {  # a hybrid layer empties itself
            i: None if isinstance(x, HybridLayer) else copy.deepcopy(x)
            for i, x in enumerate(layers)
            if recurrent.is_recurrent(x)
        }
        self.input_ids: Tensor | None = None
        self.is_loaded = False  # whether its first tokens came from a file
        self.recordings: dict[int, Any] = {}  # `graphs/runner.py`'s, by the tokens of a step
        self.length_on_device: Tensor | None = None  # the padded length, for a graph to read
        self.captures = self.replays = self.compiled_steps = self.reused_tokens = 0

    def __repr__(self) -> str:
        policy = "".join(f", {x}" for x in (self.policy, self.sparse, self.prefill) if x is not None)
        policy += ", compressed" * any(x.is_compressed for x in self.core)
        policy += ", offloaded" * any(layer.offload for layer in self.core)
        return f"ModelCache({len(self.core)} layers, {self.format.name}{policy}, {self.state.padded_length} tokens)"

    def __iter__(self) -> Iterator[tuple[Tensor | None, Tensor | None]]:
        """Yield each layer's decoded keys and values, with their padding."""
        self.state.mark.require_clear()
        for layer in self.layers:
            yield layer.read_padded() if isinstance(layer, ModelLayer) and layer.is_initialized else (None, None)

    @property
    def format(self) -> Format | Formats:
        formats = Formats(layer.format for layer in self.own_layers)
        return formats[0] if formats.count(formats[0]) == len(formats) else formats

    @property
    def policy(self) -> Policy | tuple[Policy | None, ...] | None:
        """The policy of the layers that have one; or where those differ, each layer's."""
        found = [layer.policy for layer in self.core if layer.policy]
        return tuple(x.policy for x in self.core) if any(x != found[0] for x in found) else next(iter(found), None)

    @property
    def sparse(self) -> Sparse | None:
        """The sparse setting of the layers that do not slide."""
        return next((layer.sparse for layer in self.core if layer.sparse), None)

    @property
    def prefill(self) -> SparsePrefill | None:
        """The sparse prefill of the layers that do not slide."""
        return next((layer.prefill for layer in self.core if layer.prefill), None)

    @property
    def nbytes(self) -> int:
        """All memory held, recurrent state and the padding mask included. The ids, on the host, are not."""
        mask = self.state.mask
        return self.core.nbytes + recurrent.nbytes(self.recurrent_layers) + (0 if mask is None else mask.nbytes)

    @property
    def device_nbytes(self) -> int:
        """The part of `nbytes` that is on an accelerator. With `offload=True`, the codes are not."""
        on_device = self.core.device_nbytes
        return on_device and on_device + self.nbytes - self.core.nbytes

    @property
    def backend(self) -> str | None:
        """What ran: `"triton"`, `"numba"` or `"reference"`, and `"+delegated"` if the model's own attention did too."""
        backend = self.core.backend if self.attention_layers[0].index_layer is None else self.core[0].backend
        return backend and backend + ("+delegated" if self.state.delegated else "")

    @property
    def attention_mask(self) -> Tensor | None:
        """The mask of `input_ids`, which `generate()` needs with them in order to go on."""
        ids = self.input_ids
        return None if ids is None else self.state.real(len(ids), ids.device, ids.shape[1]).long()

    def unpacked_size(self) -> tuple[int, torch.dtype]:
        """Return the bytes that transformers' own cache would take for the same tokens, and its dtype."""
        total, length = self.nbytes - self.core.nbytes, self.state.padded_length
        for x in self.attention_layers:
            kv, batch, dtype, _ = x.layer.store.require_spec("This")
            kept = min(length, x.window - 1) if x.window else length
            total += batch * kept * kv.heads * (kv.k.dim + kv.v.dim) * dtype.itemsize
        return total, dtype

    def read(self, layer_idx: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the decoded keys, values and positions of the model's layer `layer_idx`, as `KVLayer.read` does.

        Keys and values are [batch, kv_heads, held, dim], and positions [batch, kv_heads, held].
        """
        self.state.require_clear()
        held = [index for index, layer in enumerate(self.layers) if isinstance(layer, ModelLayer)]
        if type(layer_idx) is not int or layer_idx not in held:
            raise CacheError(f"The layers with keys and values of their own are {held}, not {layer_idx!r}.")
        return self.layers[layer_idx].layer.read()

    def prepare(self, tokens: int = 1) -> bool:
        """Count the tokens of the next graph replay, and grow or refuse. Return True if it must be captured again."""
        state = self.state
        state.mark.require_clear()
        state.require_room(tokens)
        if state.chooser is not None:
            state.require_rows(self.batch, tokens)
        with changing_unless_refused(state.mark):
            moved = self.core.prepare(tokens)
            self.publish_length()
            state.step_start = state.padded_length
            self.count_written(tokens)
            if self.attention_layers[0].is_indexed and state.reach != reach_of(state.padded_length):
                state.reach, moved = reach_of(state.padded_length), True
        return moved

    def reset(self) -> None:
        """Forget every token. Preallocated layers keep their memory, and so their CUDA graph."""
        self._clear(keeps_memory=False)

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the newest n tokens, given -n, in every layer or in none. Padding counts."""
        self.state.require_clear()
        self.plan_crop(*validation.crop_count(tokens_to_remove, [self.state.padded_length]))()

    def reorder(self, rows: Tensor | Sequence[int]) -> None:
        """Make sequence i a copy of old sequence `rows[i]`."""
        self.reorder_with(rows, [])

    def join(self, other: Self) -> None:
        """Add copies of `other`'s sequences after these. From then on, pad the shorter ids and masks on the left."""
        if not isinstance(other, ModelCache) or other.state.config is not self.state.config:
            raise CacheError("join takes another cache that was made for the same model.")
        if self.recurrent_layers:
            raise CacheError("Rows cannot join a cache with recurrent layers. Start them in one batch.")
        ours, theirs = self.state, other.state
        ours.require_clear()
        theirs.require_clear()
        if not theirs.padded_length:
            return
        ours.require_room(theirs.padded_length - ours.padded_length)
        batch, joining = self.batch if ours.padded_length else 0, other.batch
        ours.require_rows(batch + joining, max(theirs.padded_length - ours.padded_length, 0))
        if batch and (cause := fingerprint.difference(ours.origin.fingerprint, theirs.origin.fingerprint)):
            raise CacheError(f"join takes a cache that the same model wrote, but {cause}.")
        commits = self.core.plan_join(other.core)
        with changing(ours.mark):
            self.core.commit(commits)
            ours.join(batch, theirs, joining, self.first_device)
            self.input_ids = None

    def fork(self) -> Self:
        """Return an independent copy."""
        self.state.require_clear()
        return copy.deepcopy(self)

    def save(self, path: files.File, input_ids: Tensor | None = None) -> None:
        """Write the cache to a file, atomically. `input_ids`, such as `generate()` returned, travel with it."""
        files.write(path, self.snapshot(input_ids))

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move to a device, or to the dtype that the model now has."""
        self.move_with(args, kwargs, [])
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # The config is the model's, and the call and the graphs stay with the original.
        memo |= {id(self.state.config): self.state.config, id(self.state.call): Call(), id(self.recordings): {}}
        memo |= recurrent.detached_copies(self.recurrent_layers)
        fork = memo[id(self)] = copy.copy(self)
        with torch.inference_mode(False):
            fork.__dict__ = copy.deepcopy(self.__dict__, memo)
        fork.length_on_device, fork.captures, fork.replays, fork.compiled_steps = None, 0, 0, 0
        return fork

    # What transformers asks of a cache.

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """Return the tokens seen, padding included. Where an int would be frozen into a graph, it is a tensor."""
        layer = self._attention_layer(layer_idx)
        if custom_ops.is_traced():
            return _padded_length(layer.layer_id.number)
        length = self.length_on_device
        if length is not None and (self.state.warm_up or ops.is_recording(length.device)):
            return length
        return layer.get_seq_length()

    @property
    def position_ids(self) -> NoReturn:
        """Keep none of the positions that older versions of Qwen4 leave here. An index layer has their RoPE."""
        raise AttributeError("position_ids")

    @position_ids.setter
    def position_ids(self, positions: Tensor) -> None:
        pass

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0 if custom_ops.is_traced() else self._attention_layer(layer_idx).get_seq_length()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if not torch.compiler.is_compiling():
            self.state.has_causal_mask = True
        return self._attention_layer(layer_idx).get_mask_sizes(query_length)

    def _attention_layer(self, index: int) -> ModelLayer:
        """Return this layer, or the first that attends. Within a pass, earlier layers have counted its tokens."""
        layer = self.layers[index] if index < len(self.layers) else None
        return layer if isinstance(layer, ModelLayer) else self.attention_layers[0]

    # For the rest of kvfold. The API reference lists none of these.

    @property
    def batch(self) -> int:
        return self.core[0].store.require_spec("This").batch

    @property
    def first_device(self) -> torch.device:
        return self.core[0].store.require_spec("This").device

    @property
    def own_layers(self) -> list[KVLayer]:
        """Those that hold the model's keys and values, and not an indexer's keys."""
        return list(self.core)[: len(self.core) - sum(x.index_layer is not None for x in self.attention_layers)]

    @property
    def recurrent_layers(self) -> list[Any]:
        return [self.layers[index] for index in self._empty_recurrent]

    def transaction(self) -> changing:
        """Return a context in which to change the layers. If it is cut short, the cache refuses until `reset()`."""
        return changing(self.state.mark, *(layer.mark for layer in self.core))

    def make_room(self, rows: int, tokens: int, prompt: Tensor | None = None, is_new_call: bool = False) -> None:
        """Take a setting in which `max_bytes` holds `rows` of `tokens`, or refuse. Without that limit, all fit.

        A model with no tokenizer gets its profile from the `prompt`. A new call may also take a more faithful setting.
        """
        if self.state.chooser is not None:
            self.state.chooser.make_room(self, rows, tokens, prompt, is_new_call)

    def note_new_stores(self) -> None:
        """Forget what holds only for the layers' present stores: graphs, copies in checkpoints, and the room."""
        state = self.state
        self.recordings.clear()
        state.call.checkpoints = [x for x in state.call.checkpoints if x.length > state.padded_length]
        state.room = 0, 0

    def count_written(self, tokens: int) -> None:
        """Count tokens that go straight to `core`'s layers, as a replay's or a stored prefix's do."""
        if not self.state.padded_length:
            self.state.note_origin()
        self.state.advance(tokens)

    def publish_length(self) -> None:
        """Bring `length_on_device` up to date."""
        if self.length_on_device is None:
            with torch.inference_mode(False):
                self.length_on_device = torch.zeros((), dtype=torch.int64, device=self.first_device)
        self.length_on_device.fill_(self.state.padded_length)

    def snapshot(self, input_ids: Tensor | None) -> files.Saved:
        """Return what `save` writes. The ids of a loaded file hold until the next step."""
        is_as_loaded = input_ids is None and self.state.step_start is None
        return snapshot(self.state, self.layers, self.input_ids if is_as_loaded else input_ids)

    def rewind(self) -> None:
        """Begin as a new cache, in the same memory, and so with the same CUDA graph."""
        self._clear(keeps_memory=True)
        self.captures = self.replays = self.compiled_steps = self.state.delegated = 0
        self.state.delegation_reasons = []

    def plan_crop(self, count: int) -> Commit:
        """Make every refusal of dropping the newest `count` tokens, and return the function that drops them."""
        recurrent.require_croppable(self.recurrent_layers, count)
        counts = self.state.real_among_last(count, self.batch) if count else []
        commits = [plan_crop(layer, counts) for layer in self.core] if count else []

        def crop() -> None:
            with changing(self.state.mark):
                self.core.commit(commits)
                if count:
                    self.state.advance(-count)
                    if self.input_ids is not None:
                        self.input_ids = self.input_ids[:, : self.state.padded_length]
                recurrent.crop(self.recurrent_layers, count)

        return crop

    def reorder_with(self, rows: Tensor | Sequence[int], cross_layers: list[Any]) -> None:
        """Reorder this cache and an encoder-decoder's cross-attention, both or neither."""
        state = self.state
        state.require_clear()
        if not state.padded_length:
            return
        indices = validation.row_indices(rows, self.batch)
        self.make_room(len(indices), state.padded_length)
        state.require_rows(len(indices))
        commits = self.core.plan_reorder(on_host := indices.cpu())
        with changing(state.mark):
            self.core.commit(commits)
            for layer in self.recurrent_layers + cross_layers:
                layer.reorder_cache(indices)
            state.history.reorder(on_host)
            if state.mask is not None:
                state.mask = state.mask[indices.to(state.mask.device)]
            if self.input_ids is not None:
                self.input_ids = self.input_ids[indices.to(self.input_ids.device)]

    def move_with(self, args: Any, kwargs: Any, cross_layers: list[Any]) -> None:
        """Apply `to(*args, **kwargs)` to this cache and an encoder-decoder's cross-attention, both or neither."""
        state = self.state
        state.require_clear()
        torch.empty(0).to(*args, **kwargs)  # bad arguments fail here
        with changing_unless_refused(state.mark):
            # A paged layer refuses every move, so it is asked first.
            for layer in sorted(self.core, key=lambda x: not x.layout.geometry.page):
                layer.to(*args, **kwargs)
            for other in self.recurrent_layers + cross_layers:
                recurrent.move(other, *args, **kwargs)
            if state.mask is not None:
                state.mask = state.mask.to(self.first_device)
            self.recordings, self.length_on_device = {}, None

    def require_convertible(self, format: str | Format | None) -> None:
        """Refuse a `kvfold.convert` that would break the promise of `max_bytes`."""
        state = self.state
        state.require_clear()
        if format is not None and len(self.own_layers) < len(self.core):
            raise CacheError("convert would also pack the indexer's keys. Pass the format to for_model.")
        if format is not None and state.chooser is not None and state.chooser.grows:
            raise CacheError("max_bytes chooses this cache's setting at each call. Pass the format to for_model.")
        if format is None or state.max_batch is None or state.max_tokens is None:
            return
        dtype = getattr(torch, state.origin.dtype.removeprefix("torch."))
        sizes = state.layers, state.shapes, state.config.num_attention_heads, dtype, state.max_tokens
        if (growth := planner.row_bytes(*sizes, format)[0] / planner.row_bytes(*sizes)[0]) > 1:
            raise CacheError(
                f"The cache was sized for max_bytes, and {getattr(format, 'name', format)} would take {growth:.1f} "
                f"times the bytes of {self.format.name}. Make one with for_model, in that format."
            )

    def _clear(self, keeps_memory: bool) -> None:
        with changing(self.state.mark, self.state.outer_mark, self.state.ahead_mark, from_scratch=True):
            editing.reset(*self.core, keeps_memory=keeps_memory)
            self.state.reset()
            self.input_ids, self.is_loaded, self.reused_tokens = None, False, 0
            for index, layer in self._empty_recurrent.items():
                if isinstance(own := self.layers[index], HybridLayer):
                    own.clear_states()
                else:
                    self.layers[index] = copy.deepcopy(layer)


def cache_in(arguments: Mapping[str, Any]) -> ModelCache | None:
    """Return the `ModelCache` among a model's keyword arguments. An encoder-decoder's is that of its self-attention."""
    cache = inputs.given_cache(arguments)
    cache = getattr(cache, "self_attention_cache", cache)
    return cache if isinstance(cache, ModelCache) else None
