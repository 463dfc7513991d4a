"""One attention layer's cache: any format in any layout, with any policy."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import ops
from ..compat.torch import transient_buffers
from ..errors import CacheError, require_int
from ..eviction import Evictor
from ..eviction.state import slots_of
from ..formats import Format, Rotary
from ..layouts import Growable, Layout, require_layout
from ..ops.addresses import first_query
from ..ops.attention import DENSE, Sparsity
from ..ops.blocks import DENSE_TAIL, Prefill
from ..ops.gradients import tracked
from ..ops.state import MAX_DECODE_TOKENS, Chunk, in_chunks
from ..policies import Policy, require_policy
from . import buffers, custom_ops, editing, padding, reading, sparse_index, store_factory, validation, writing
from .refitting import inspect_write
from .sparse_config import PromptChunk, Sparse, SparsePrefill, require_group, require_partners, require_prefill
from .spec import LayerKind, LayerSpec
from .stores.base import Settings, Store
from .transaction import DirtyFlag, changing


class KVLayer(nn.Module):
    """Attention over everything written so far, from a packed cache.

    ```python
    layer = kvfold.KVLayer(format="int4", layout=kvfold.Ring(window=4096, sinks=4))
    out = layer(q, k, v)  # attend, then store
    ```

    Tensors are [batch, heads, tokens, dim], or [batch, tokens, heads, dim] with `token_axis=1`; keys come
    after RoPE. Shapes, dtype and device are those of the first write. `valid` is [batch, tokens] and false
    for padding, which is neither stored nor seen, and whose output is zero.

    A `policy` evicts tokens beyond its budget. A layout with a window keeps its ring instead. The policy's score is
    told the layer's `index`, which is by default its place in its first `Cache`. `head_budgets` gives each KV head
    a budget of its own, in place of the policy's.

    With `sparse`, a decode step reads only some of the tokens. `offload` then keeps their codes in pinned host memory.
    With `prefill`, the queries of a long write read only some of the older keys.

    Triton kernels run on a CUDA device, Numba ones on a CPU, and their PyTorch twins elsewhere;
    `backend` overrides that.
    """

    kind = LayerKind()
    is_latent = False

    def __init__(
        self,
        format: str | Format = "exact",
        layout: Layout | None = None,
        policy: Policy | None = None,
        *,
        token_axis: int = 2,
        rotary: Rotary | None = None,
        backend: str | None = None,
        index: int | None = None,
        head_budgets: Sequence[int] | None = None,
        sparse: Sparse | None = None,
        offload: bool = False,
        prefill: SparsePrefill | None = None,
    ) -> None:
        super().__init__()
        format, layout = (
            format if isinstance(format, Format) else Format(format),
            Growable() if layout is None else layout,
        )
        require_layout(layout)
        validation.layer_settings(token_axis, rotary, index)
        require_partners(sparse, offload, self.kind, layout, policy)
        require_prefill(prefill, self.kind, layout)
        stored, geometry = self.kind.stored_format(format, layout, policy, backend), layout.geometry
        self.token_axis, self.rotary, self.index, self.mark = token_axis, rotary, index, DirtyFlag()
        self._format, self.given_policy, self._backend, self._prefill = format, policy, backend, prefill
        self._is_tracked = False  # whether autograd or a tracer followed the last call
        self.layer_id = custom_ops.LayerId(self)

        self.evictor: Evictor | None = None
        if policy is not None:
            require_policy(policy)
            if geometry.window:
                warnings.warn(
                    f"{layout} keeps its window, so {type(policy).__name__} evicts nothing from it.", stacklevel=2
                )
        self.head_budgets = validation.head_budgets(head_budgets, policy)
        evictor = None if policy is None else Evictor.fitting(policy, self.head_budgets, format, geometry, rotary)
        stored = stored if evictor is None else evictor.narrow(stored)
        settings = Settings(self.kind, stored, layout, geometry, rotary, sparse, offload)
        self.store: Store = store_factory.make_store(settings, evictor)
        self.store.tensors = transient_buffers(self, buffers.NAMES)  # a cache is no part of a model's weights
        store_factory.adopt(self, self.store, evictor)

    @property
    def format(self) -> Format:
        return self._format

    @property
    def layout(self) -> Layout:
        return self.store.layout

    @property
    def policy(self) -> Policy | None:
        """None also where a policy has no work: in a ring, or with a capacity within its budget."""
        return None if self.evictor is None or self.evictor.is_compressed else self.given_policy

    @property
    def is_compressed(self) -> bool:
        """Whether `compress` has chosen the tokens that the layer holds."""
        return self.evictor is not None and self.evictor.is_compressed

    @property
    def sparse(self) -> Sparse | None:
        return self.store.sparse

    @property
    def sparse_budget(self) -> int | None:
        """About how many tokens of each KV head the last decode step drew. None if it read them all."""
        return sparse_index.budget_in_use(self.store)

    @property
    def prefill(self) -> SparsePrefill | None:
        return self._prefill

    @property
    def offload(self) -> bool:
        return self.store.settings.offload

    @property
    def backend(self) -> str | None:
        """`"triton"`, `"numba"` or `"reference"`: what runs this layer. None until it has a device.

        Left to choose, a CPU layer uses the reference for a call that autograd or a tracer follows, and says so
        until the next.
        """
        spec = self.store.spec
        return self._backend if spec is None else self.kind.backend_name(self._backend, spec.device, self._is_tracked)

    @property
    def operations(self) -> ops.Backend:
        return self.kind.operations(self.backend or "reference")

    @property
    def nbytes(self) -> int:
        """All memory held: codes, scales, exact tokens, counters, what a policy records, and spare slots.

        Of a pool, it counts the pages that the layer's rows hold, shared or not.
        """
        return self.store.nbytes

    @property
    def device_nbytes(self) -> int:
        """The part of `nbytes` that is on an accelerator: all but the offloaded codes, or 0 on a CPU."""
        spec = self.store.spec
        return 0 if spec is None or spec.device.type == "cpu" else self.store.nbytes - self.store.host_nbytes

    @property
    def capacity(self) -> int:
        """Slots allocated for each row; with pages, those that its block table can name."""
        return self.store.capacity

    @property
    def lengths(self) -> list[int]:
        """The real tokens that each row has seen, evicted or not. Reading it waits for the device."""
        self.mark.require_clear()
        if self.store.spec is None:
            return []
        return (self.store.view()[1].lengths + self.store.tensors.get("evicted", 0))[:, 0].tolist()

    def extra_repr(self) -> str:
        settings = (
            self._format,
            self.layout,
            self.policy,
            self.sparse,
            self.prefill,
            "offload=True" if self.offload else None,
        )
        return ", ".join(str(x) for x in settings if x is not None)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        valid: Tensor | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: Tensor | None = None,
    ) -> Tensor:
        """Causal attention over the history and these tokens, which are seen exact; then store them.

        `scale` defaults to dim ** -0.5. `softcap` bounds the logits with tanh. `sink_logits`, one for each
        query head, join the softmax and carry no value.
        """
        return custom_ops.attend(self, q, k, v, valid, scale, softcap, sink_logits, write_kv=True)

    def attend(
        self,
        q: Tensor,
        valid: Tensor | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: Tensor | None = None,
    ) -> Tensor:
        """Attention for queries whose tokens are the newest stored. Nothing is written."""
        return custom_ops.attend(self, q, None, None, valid, scale, softcap, sink_logits, write_kv=False)

    def append(self, k: Tensor, v: Tensor, valid: Tensor | None = None, *, q: Tensor | None = None) -> None:
        """Store tokens without attending. Their queries, if given, serve the format's statistics and the policy."""
        custom_ops.append(self, k, v, valid, q)

    def update(self, k: Tensor, v: Tensor, valid: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Store tokens, and return decoded keys, values and a mask for your own attention.

        The mask is additive, [batch, 1, tokens, keys], and holds causality, the window and padding. Where heads differ
        in length it has an entry for each KV head. The tensors may be views of the cache, good until its next change.
        """
        return custom_ops.update(self, k, v, valid)

    def read(self) -> tuple[Tensor, Tensor, Tensor]:
        """Decoded keys and values of all that is held, in time order, and their positions.

        `positions` is [batch, kv_heads, held]. It counts a row's real tokens from 0, and is -1 at the end of
        a shorter row.
        """
        self.mark.require_clear()
        if (spec := self.store.spec) is None:
            return torch.empty(0, 0, 0, 0), torch.empty(0, 0, 0, 0), torch.empty(0, 0, 0, dtype=torch.int64)
        with ops.running_on(spec.device):
            positions = reading.held_positions(self.store)
            keys, values = self.operations.unpack(*self.store.view(), positions, spec.dtype)
        if self.evictor is not None:
            positions = self.evictor.state.positions_at(positions)
        return self._outward(keys), self._outward(values), positions.long().expand(-1, spec.kv.heads, -1).contiguous()

    def read_codes(self) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], Tensor]:
        """For an int8 kernel of your own: views of a `"plain-int8"` layer's slots, in slot order.

        Keys and values are each (codes, scales, zero points), and read as (codes - zero points) * scales.
        Then come the slots' positions, [batch, slots], with -1 for an empty one. Under a policy each head
        keeps its own tokens, and these are only their order.
        """
        self.mark.require_clear()
        if self._format != Format("plain-int8"):
            raise CacheError(f'read_codes needs format "plain-int8", whose codes stand alone, not {self._format}.')
        if self.store.geometry.page:
            raise CacheError("read_codes gives views of a row's slots, which a paged layer does not have side by side.")
        kv, storage = self.store.require_spec("read_codes").kv, self.store.view()[0]
        keys, values = (
            tuple(self._outward(x[..., : coding.dim]) for x in side[:3] if x is not None)
            for side, coding in ((storage.k, kv.k), (storage.v, kv.v))
        )
        return keys, values, reading.slot_positions(self.store)[:, 0]

    def allocate(
        self,
        batch: int,
        num_kv_heads: int,
        head_dim: int,
        value_dim: int | None = None,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        tokens: int = 1,
        num_query_heads: int | None = None,
    ) -> None:
        """Allocate now, as a capture or an export needs. A growable layer gets room for `tokens`.

        A policy that keeps queries needs `num_query_heads` too.
        """
        self.mark.require_clear()
        value_dim = head_dim if value_dim is None else value_dim
        sizes = {"batch": batch, "num_kv_heads": num_kv_heads, "head_dim": head_dim, "value_dim": value_dim}
        for name, size in (sizes | {"tokens": tokens}).items():
            require_int(name, size, 1)
        spec = self.fit_spec(batch, num_kv_heads, head_dim, value_dim, torch.empty(0, dtype=dtype, device=device))
        if num_query_heads is not None:
            require_int("num_query_heads", num_query_heads, 1)
            if self.evictor is not None:
                self.evictor.require_queries(num_query_heads, self.store.longest, 0)
        writing.make_room(self, spec, tokens, num_query_heads)
        self.store.preallocate(tokens)

    def prepare(self, tokens: int = 1) -> bool:
        """Count the tokens that graph replays are about to write, and grow, evict or refuse.

        Returns True if the storage moved, in which case the graph must be captured again.
        """
        require_int("tokens", tokens, 0)
        return writing.plan_prepare(self, tokens)()

    def reset(self) -> None:
        """Forget every token. A growable or paged layer gives back its memory; the others keep their addresses."""
        editing.reset(self)

    def crop(self, tokens: int) -> None:
        """`crop(-n)` drops the newest n tokens of each row. It is refused if that needs tokens that are gone."""
        self._commit(editing.plan_crop(self, validation.crop_count(tokens, self.lengths)))

    def reorder(self, rows: Tensor | Sequence[int]) -> None:
        """Row i becomes a copy of old row `rows[i]`. Addresses stay if the number of rows does."""
        self.mark.require_clear()
        if self.store.spec is not None:
            self._commit(editing.plan_reorder(self, validation.row_indices(rows, self.store.spec.batch)))

    def join(self, other: Self) -> None:
        """Add copies of `other`'s rows after these. It must have the same settings; its pages are shared."""
        self._commit(editing.plan_join(self, other))

    def fork(self) -> Self:
        """An independent copy. Pages are shared until one of the two writes to them."""
        return copy.deepcopy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if not self.mark.depth:  # the copy of an unusable layer is unusable too
            self.store.release_spare()
        self.store.copy_into(memo)
        twin = memo[id(self)] = object.__new__(type(self))
        with torch.inference_mode(False):
            twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()`, `.half()` and the like."""
        if (spec := self.store.spec) is not None:
            like = fn(torch.empty(0, dtype=spec.dtype, device=spec.device))
            if (like.dtype, like.device) != (spec.dtype, spec.device):
                self.kind.backend_name(self._backend, like.device, False)
                editing.move(self, like)
        return self

    def attend_eagerly(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, valid: Tensor | None,
        scale: float | None, softcap: float | None, sink_logits: Tensor | None, write_kv: bool,
        prompt: PromptChunk | None = None, is_chunked: bool = False,
    ) -> Tensor:  # fmt: skip
        """Run `forward` or `attend`, outside a compiler. Without `write_kv`, tokens are seen but not stored.

        `prompt` is given by a caller that knows the tokens to be part of a prompt, and so no decode step. With
        `is_chunked`, a query sees only back to the last multiple of the layout's window.
        """
        store, kind, q = self.store, self.kind, validation.heads_first("q", q, self.token_axis)
        if k is None and not write_kv:
            store.begin_call()
            valid, spec = validation.validity(valid, q), store.require_spec("attend")
        else:
            k, v, valid, spec = self._accept(k, v, valid)
        tokens = (q if k is None else k).shape[2]
        kind.require_queries(q, spec, tokens, write_kv and softcap is None and sink_logits is None)
        if store.sparse is not None:
            require_group(q.shape[1], spec.kv.heads)
        softmax, is_recording = validation.softmax(q, scale, softcap, sink_logits), ops.is_recording(spec.device)
        is_tracked = ops.is_transformed() or (torch.is_grad_enabled() and bool(tracked(q, k, v, sink_logits)))
        vars(self)["_is_tracked"] = is_tracked  # setting a module's attribute is slow beside a decode step
        with ops.running_on(spec.device):
            chunk, overflows = Chunk(q, k, v) if valid is None else padding.compact(q, k, v, valid), False
            if k is not None:
                overflows = writing.reserve(self, spec, chunk, tokens, is_recording)
            elif not is_recording and tokens > 1:
                self._require_window(spec, chunk)
            if tokens == 0:
                return self._outward(q.new_empty(*q.shape[:3], spec.kv.v.dim))
            backend = kind.operations(kind.backend_name(self._backend, spec.device, is_tracked))
            (storage, sequences), bounds = store.view(), store.bounds(is_recording)
            if is_chunked:
                storage = in_chunks(storage)
            call, sparsity = (backend, storage, sequences, chunk, softmax, bounds), DENSE
            if store.sparse is not None or self._prefill is not None:
                sparsity = self._sparsity(backend, chunk, prompt, is_recording)
            if write_kv and self.evictor is not None:
                self.evictor.scale = softmax.scale
            # A short call stores as it attends. A long one may run out of memory, and must then have changed nothing.
            if write_kv and not overflows and (is_recording or self.is_latent or tokens <= MAX_DECODE_TOKENS):
                with changing(self.mark):
                    if self.evictor is not None:
                        writing.remember(self, backend, sequences, chunk, bounds)
                    out = kind.attend(*call, True, sparsity).out
                    writing.count(self, chunk, tokens, is_recording)
            else:
                tokens_after = prompt.tokens_after if prompt else 0
                inspection = inspect_write(store, backend, chunk, tokens_after, is_recording) if write_kv else None
                out = kind.attend(*call, False, sparsity).out
                if write_kv:
                    writing.store_chunk(self, chunk, tokens, overflows, is_recording, tokens_after, inspection)
            out = out if valid is None else padding.spread(out, valid)
        return out if self.token_axis == 2 else out.transpose(1, 2)

    def append_eagerly(self, k: Tensor, v: Tensor, valid: Tensor | None, q: Tensor | None) -> None:
        k, v, valid, spec = self._accept(k, v, valid)
        tokens, is_recording, vars(self)["_is_tracked"] = (
            k.shape[2],
            ops.is_recording(spec.device),
            ops.is_transformed(),
        )
        if q is not None:
            self.kind.require_queries(q := validation.heads_first("q", q, self.token_axis), spec, tokens)
        with ops.running_on(spec.device):
            chunk = padding.compact(q, k, v, valid)
            overflows = writing.reserve(self, spec, chunk, tokens, is_recording)
            inspection = inspect_write(self.store, self.operations, chunk, 0, is_recording)
            writing.store_chunk(self, chunk, tokens, overflows, is_recording, inspection=inspection)

    def update_eagerly(self, k: Tensor, v: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        k, v, valid, spec = self._accept(k, v, valid)
        tokens, is_recording, vars(self)["_is_tracked"] = (
            k.shape[2],
            ops.is_recording(spec.device),
            ops.is_transformed(),
        )
        with ops.running_on(spec.device):
            chunk = padding.compact(None, k, v, valid)
            overflows = writing.reserve(self, spec, chunk, tokens, is_recording)
            keys, values, mask = reading.with_history(
                self.operations, self.store, k, v, valid, self.store.bounds(is_recording),
                may_view=not overflows,  # an eviction would move the tokens under a view
            )  # fmt: skip
            writing.store_chunk(self, chunk, tokens, overflows, is_recording)
        return self._outward(keys), self._outward(values), mask

    def _sparsity(self, backend: ops.Backend, chunk: Chunk, prompt: PromptChunk | None, is_recording: bool) -> Sparsity:
        """Say what a write may skip. A one-token chunk of a prompt is no decode step."""
        store, seed, tokens, sketch, prefill = self.store, self.index or 0, chunk.tokens, None, None
        if store.sparse is not None and tokens == 1 and prompt is None:
            sketch = sparse_index.sketch_for_step(store, backend, seed, is_recording)
        tokens_after, is_dense, depth = prompt or PromptChunk()
        if self._prefill is not None and chunk.k is not None and not is_dense:
            if not is_recording:
                prefill = Prefill(self._prefill.budget, seed, tokens_after, depth)
            elif torch.compiler.is_exporting() or tokens > DENSE_TAIL:
                raise CacheError("Sparse prefill plans on the host, so a long write cannot be captured or exported.")
        return Sparsity(sketch, prefill, store.buffer)

    def _accept(
        self, k: Tensor | None, v: Tensor | None, valid: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None, LayerSpec]:
        self.store.begin_call()
        k, v = validation.keys_and_values(k, v, self.token_axis)
        batch, heads, _, dim = k.shape
        return (
            k,
            v,
            None if valid is None else validation.validity(valid, k),
            self.fit_spec(batch, heads, dim, v.shape[3], k),
        )

    def fit_spec(self, batch: int, heads: int, key_dim: int, value_dim: int, like: Tensor) -> LayerSpec:
        spec = self.store.fit(batch, heads, key_dim, value_dim, like)
        if spec is not self.store.spec:
            self.kind.backend_name(self._backend, like.device, False)  # one that cannot run is refused
            if self.head_budgets is not None and len(self.head_budgets) != heads:
                raise CacheError(f"head_budgets has {len(self.head_budgets)} entries, but the keys have {heads} heads.")
        return spec

    def _commit(self, commit: editing.Commit) -> None:
        with changing(self.mark):
            commit()

    def _outward(self, x: Tensor) -> Tensor:
        return x if self.token_axis == 2 else x.transpose(1, 2)

    def _require_window(self, spec: LayerSpec, chunk: Chunk) -> None:
        """Refuse stored queries whose own tokens are missing, or whose windows reach overwritten ones."""
        store, evictor, kv, tokens = self.store, self.evictor, spec.kv, chunk.tokens
        if chunk.counts is None and tokens > store.longest and (evictor is None or tokens > max(self.lengths)):
            raise CacheError(
                f"attend got {tokens} queries, but only {store.longest} tokens are stored. append() them first."
            )
        first = first_query(store.view()[1], chunk)
        if evictor is not None and ((evictor.state.evicted > 0) & (first[..., 0] < evictor.state.scored)).any():
            raise CacheError(
                f"Some of these {tokens} queries' own tokens may be evicted: only the newest {evictor.policy.recent} "
                "are protected. Call layer(q, k, v), which attends before it stores."
            )
        if kv.window and (reading.oldest_held(store) > (first - kv.window + 1).clamp(min=kv.pinned)).any():
            raise CacheError(
                f"The windows of these {tokens} queries reach tokens that are gone. "
                f"Call layer(q, k, v), which attends before it stores, or use a Ring with slack={tokens - 1}."
            )


def read_at(layer: KVLayer, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Decoded keys and values at [batch, tokens] positions; zeros at -1 and for tokens that are gone."""
    layer.mark.require_clear()
    store, spec = layer.store, layer.store.require_spec("Reading")
    with ops.running_on(spec.device):
        if layer.evictor is None:
            slots = reading.if_held(positions[:, None], store)
        else:
            slots = slots_of(positions, layer.evictor.state.positions_at(reading.held_positions(store)).long())
        return layer.operations.unpack(*store.view(), slots, spec.dtype)


def require_fit(layer: KVLayer, k: Tensor, v: Tensor, valid: Tensor | None) -> None:
    """Refuse tokens whose shape, dtype or device the layer cannot take."""
    layer._accept(k, v, valid)
