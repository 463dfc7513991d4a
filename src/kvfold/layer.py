"""One attention layer's cache: any format in any layout."""

from types import ModuleType

import torch
from torch import Tensor

from . import attention, checks, compiled, decoded, ops, padding
from .errors import CacheError
from .formats import Format, Rotary
from .layouts import Layout, Ring
from .ops import reference
from .ops.addresses import first_query, if_held, oldest_held
from .ops.state import Chunk, Softmax
from .storage import Held, Storage


class KVLayer(Storage):
    """Attention over everything written so far, from a packed cache.

        layer = KVLayer(format="int4", layout=Ring(window=4096, sinks=4))
        out = layer(q, k, v)  # attend, then store

    Tensors are [batch, heads, tokens, dim], or [batch, tokens, heads, dim] with `token_axis=1`; keys come
    after RoPE. Shapes, dtype and device are those of the first write. `valid` is [batch, tokens] and false
    for padding, which is neither stored nor seen, and whose output is zero.

    The Triton kernels run on a CUDA device, and their PyTorch twins elsewhere; `backend` overrides that.
    """

    def __init__(
        self,
        format: str | Format = "exact",
        layout: Layout | None = None,
        policy: None = None,
        *,
        token_axis: int = 2,
        rotary: Rotary | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__(format, layout, rotary, backend)
        if policy is not None:
            raise CacheError(
                f"policy must be None, not {policy!r}: kvfold has no eviction policies. A Ring bounds memory."
            )
        if token_axis not in (1, 2):
            raise CacheError(f"token_axis must be 2 (heads first) or 1 (tokens first), not {token_axis!r}.")
        self._token_axis = token_axis
        self._ticket = compiled.Ticket(self)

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
        return compiled.attend(self, q, k, v, valid, scale, softcap, sink_logits, keep=True)

    def attend(
        self,
        q: Tensor,
        valid: Tensor | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: Tensor | None = None,
    ) -> Tensor:
        """Attention for queries whose tokens are the newest stored. Nothing is written."""
        return compiled.attend(self, q, None, None, valid, scale, softcap, sink_logits, keep=False)

    def append(self, k: Tensor, v: Tensor, valid: Tensor | None = None) -> None:
        """Store tokens without attending."""
        compiled.append(self, k, v, valid)

    def update(self, k: Tensor, v: Tensor, valid: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Store tokens, and return decoded keys, values and a mask for your own attention.

        The mask is additive, [batch, 1, tokens, keys], and holds causality, the window and padding. The
        tensors may be views of the cache, good until its next change.
        """
        return compiled.update(self, k, v, valid)

    def read(self) -> tuple[Tensor, Tensor, Tensor]:
        """Decoded keys and values of all that is held, in time order, and their positions.

        `positions` is [batch, kv_heads, held]. It counts a row's real tokens from 0, and is -1 at the end of
        a shorter row.
        """
        if (held := self._held) is None:
            return torch.empty(0, 0, 0, 0), torch.empty(0, 0, 0, 0), torch.empty(0, 0, 0, dtype=torch.int64)
        with ops.running_on(held.device):
            positions = decoded.held_positions(self._state, held.spec)
            keys, values = self._ops.unpack(self._state, held.spec, positions, held.dtype)
        return self._outward(keys), self._outward(values), positions[:, None].repeat(1, held.spec.heads, 1)

    def read_codes(self) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], Tensor]:
        """For an int8 kernel of your own: views of a `"plain-int8"` layer's slots, in slot order.

        Keys and values are each (codes, scales, zero points), and read as (codes - zero points) * scales.
        Then come the slots' positions, [batch, slots], with -1 for an empty one.
        """
        if self._format != Format("plain-int8"):
            raise CacheError(f'read_codes needs format "plain-int8", whose codes stand alone, not {self._format}.')
        spec, state = self._require_held("read_codes").spec, self._state
        keys, values = (
            tuple(self._outward(x[..., : coding.dim]) for x in side[:3] if x is not None)
            for side, coding in ((state.k, spec.k), (state.v, spec.v))
        )
        return keys, values, decoded.slot_positions(state, spec)

    @property
    def _ops(self) -> ModuleType:
        # Kernels cannot be exported.
        return reference if torch.compiler.is_exporting() else ops.load(self.backend)

    def _attend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        valid: Tensor | None,
        scale: float | None,
        softcap: float | None,
        sink_logits: Tensor | None,
        keep: bool,
    ) -> Tensor:
        """`forward` and `attend`. Without `keep`, tokens are seen but not stored, for layers that share them."""
        q = checks.heads_first("q", q, self._token_axis)
        if k is None and not keep:
            self._catch_up()
            valid, held = checks.validity(valid, q), self._require_held("attend")
        else:
            k, v, valid, held = self._accept(k, v, valid)
        checks.queries(q, held, (q if k is None else k).shape[2])
        softmax = checks.softmax(q, scale, softcap, sink_logits)
        with ops.running_on(held.device):
            chunk = padding.compact(q, k, v, valid)
            if k is None:
                self._require_window(held, chunk)
            else:
                self._reserve(held, chunk)
            return self._run(held, chunk, softmax, valid, keep)

    def _append(self, k: Tensor, v: Tensor, valid: Tensor | None, q: Tensor | None = None) -> None:
        """`append`. Queries, heads first, improve the statistics."""
        k, v, valid, held = self._accept(k, v, valid)
        with ops.running_on(held.device):
            chunk = padding.compact(q, k, v, valid)
            self._reserve(held, chunk)
            self._store(held, chunk)

    def _update(self, k: Tensor, v: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        k, v, valid, held = self._accept(k, v, valid)
        with ops.running_on(held.device):
            chunk = padding.compact(None, k, v, valid)
            self._reserve(held, chunk)
            keys, values, mask = decoded.with_history(
                self._ops, self._state, held.spec, k, v, valid, self._bounds(), isinstance(self._layout, Ring)
            )
            self._store(held, chunk)
        return self._outward(keys), self._outward(values), mask

    def _value_dim(self) -> int:
        return self._require_held("attend").spec.v.dim

    def _at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Decoded keys and values at [batch, tokens] positions; zeros at -1 and for tokens that are gone."""
        held, state = self._require_held("Reading"), self._state
        with ops.running_on(held.device):
            return self._ops.unpack(state, held.spec, if_held(positions, state, held.spec), held.dtype)

    def _accept(
        self, k: Tensor | None, v: Tensor | None, valid: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None, Held]:
        self._catch_up()
        k, v = checks.heads_first("k", k, self._token_axis), checks.heads_first("v", v, self._token_axis)
        checks.keys_and_values(k, v)
        batch, heads, _, dim = k.shape
        return k, v, checks.validity(valid, k), self._fit(batch, heads, dim, v.shape[3], k)

    def _reserve(self, held: Held, chunk: Chunk) -> None:
        assert chunk.k is not None
        if ops.is_recording(held.device):
            self._require_held("A capture or an export")
            if torch.compiler.is_exporting() and self._layout._shape.grows:
                raise CacheError("A growable layer reallocates, so it cannot be exported. Use Static or Ring.")
        else:
            self._make_room(held, self._needed(tokens := chunk.k.shape[2], chunk.counts, may_wait=tokens > 1))

    def _store(self, held: Held, chunk: Chunk) -> None:
        assert chunk.k is not None
        if chunk.k.shape[2] > 0:
            self._ops.store(self._state, held.spec, chunk, self._bounds())
            self._wrote(chunk.k.shape[2], chunk.counts)

    def _run(self, held: Held, chunk: Chunk, softmax: Softmax, valid: Tensor | None, keep: bool) -> Tensor:
        assert chunk.q is not None
        if chunk.q.shape[2] == 0:
            return self._outward(chunk.q.new_empty(*chunk.q.shape[:3], held.spec.v.dim))
        out = attention.attend(self._ops, self._state, held.spec, chunk, softmax, self._bounds(), keep)
        if keep:
            self._wrote(chunk.q.shape[2], chunk.counts)
        return self._outward(padding.spread(out, valid))

    def _outward(self, x: Tensor) -> Tensor:
        return x if self._token_axis == 2 else x.transpose(1, 2)

    def _require_window(self, held: Held, chunk: Chunk) -> None:
        """Refuse stored queries whose own tokens are missing, or whose windows reach overwritten ones."""
        assert chunk.q is not None
        spec, tokens = held.spec, chunk.q.shape[2]
        if ops.is_recording(held.device) or tokens <= 1:
            return
        if chunk.counts is None and tokens > self._range[1]:
            raise CacheError(
                f"attend got {tokens} queries, but only {self._range[1]} tokens are stored. append() them first."
            )
        if not spec.window:
            return
        first = first_query(self._state, tokens, chunk.counts, stored=True)
        if (oldest_held(self._state, spec) > (first - spec.window + 1).clamp(min=spec.pinned)).any():
            raise CacheError(
                f"The windows of these {tokens} queries reach tokens that are gone. "
                f"Call layer(q, k, v), which attends before it stores, or use a Ring with slack={tokens - 1}."
            )
