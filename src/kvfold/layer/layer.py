"""One attention layer's cache: any format in any layout, with any policy."""

import torch
from torch import Tensor

from .. import ops
from ..errors import CacheError
from ..formats import Format, Rotary
from ..layouts import Layout, Ring
from ..ops import attention
from ..ops.addresses import first_query, if_held, oldest_held
from ..ops.gradients import tracked
from ..ops.ledger import slots_of, true_positions
from ..ops.state import Bounds, Chunk, Softmax
from ..policies import Policy
from . import buffers, checks, compiled, decoded, padding
from .editing import Editing
from .storage import Held


class KVLayer(Editing):
    """Attention over everything written so far, from a packed cache.

        layer = KVLayer(format="int4", layout=Ring(window=4096, sinks=4))
        out = layer(q, k, v)  # attend, then store

    Tensors are [batch, heads, tokens, dim], or [batch, tokens, heads, dim] with `token_axis=1`; keys come
    after RoPE. Shapes, dtype and device are those of the first write. `valid` is [batch, tokens] and false
    for padding, which is neither stored nor seen, and whose output is zero.

    A `policy` evicts tokens beyond its budget. A layout with a window keeps its ring instead.

    Triton kernels run on a CUDA device, Numba ones on a CPU, and their PyTorch twins elsewhere;
    `backend` overrides that.
    """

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
    ) -> None:
        super().__init__(format, layout, policy, rotary, backend)
        if token_axis not in (1, 2):
            raise CacheError(f"token_axis must be 2 (heads first) or 1 (tokens first), not {token_axis!r}.")
        self.token_axis = token_axis
        self.layer_id = compiled.LayerId(self)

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
        return compiled.attend(self, q, k, v, valid, scale, softcap, sink_logits, write_kv=True)

    def attend(
        self,
        q: Tensor,
        valid: Tensor | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: Tensor | None = None,
    ) -> Tensor:
        """Attention for queries whose tokens are the newest stored. Nothing is written."""
        return compiled.attend(self, q, None, None, valid, scale, softcap, sink_logits, write_kv=False)

    def append(self, k: Tensor, v: Tensor, valid: Tensor | None = None, *, q: Tensor | None = None) -> None:
        """Store tokens without attending. Their queries, if given, serve the format's statistics and the policy."""
        compiled.append(self, k, v, valid, q)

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
        if self.policy is not None:
            return self._outward(keys), self._outward(values), self._positions(positions.shape[1]).long()
        return self._outward(keys), self._outward(values), positions[:, None].repeat(1, held.spec.heads, 1)

    def read_codes(self) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], Tensor]:
        """For an int8 kernel of your own: views of a `"plain-int8"` layer's slots, in slot order.

        Keys and values are each (codes, scales, zero points), and read as (codes - zero points) * scales.
        Then come the slots' positions, [batch, slots], with -1 for an empty one. Under a policy each head
        keeps its own tokens, and these are only their order.
        """
        if self._format != Format("plain-int8"):
            raise CacheError(f'read_codes needs format "plain-int8", whose codes stand alone, not {self._format}.')
        if self._shape.page:
            raise CacheError("read_codes gives views of a row's slots, which a paged layer does not have side by side.")
        spec, state = self._require_held("read_codes").spec, self._state
        keys, values = (
            tuple(self._outward(x[..., : coding.dim]) for x in side[:3] if x is not None)
            for side, coding in ((state.k, spec.k), (state.v, spec.v))
        )
        return keys, values, decoded.slot_positions(state, spec)

    def attend_eagerly(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        valid: Tensor | None,
        scale: float | None,
        softcap: float | None,
        sink_logits: Tensor | None,
        write_kv: bool,
    ) -> Tensor:
        """`forward` and `attend`. Without `write_kv`, tokens are seen but not stored, for layers that share them."""
        q = checks.heads_first("q", q, self.token_axis)
        if k is None and not write_kv:
            self._begin()
            valid, held = checks.validity(valid, q), self._require_held("attend")
        else:
            k, v, valid, held = self._accept(k, v, valid)
        checks.queries(q, held, (q if k is None else k).shape[2])
        softmax = checks.softmax(q, scale, softcap, sink_logits)
        if tracked(q, k, v, sink_logits):
            self.__dict__["_is_tracking"] = True
        with ops.running_on(held.device):
            chunk = padding.compact(q, k, v, valid)
            if k is None:
                self._require_window(held, chunk)
            else:
                self._reserve(held, chunk)
            return self._run(held, chunk, softmax, valid, write_kv)

    def _append(self, k: Tensor, v: Tensor, valid: Tensor | None, q: Tensor | None = None) -> None:
        k, v, valid, held = self._accept(k, v, valid)
        if q is not None:
            checks.queries(q := checks.heads_first("q", q, self.token_axis), held, k.shape[2])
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
                self._ops, self._state, held.spec, k, v, valid, self._bounds(),
                is_ring=isinstance(self._layout, Ring),
                may_view=not self._overflows(held, chunk),  # an eviction would move the tokens under a view
            )  # fmt: skip
            self._store(held, chunk)
        return self._outward(keys), self._outward(values), mask

    def _value_dim(self) -> int:
        return self._require_held("attend").spec.v.dim

    def _at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Decoded keys and values at [batch, tokens] positions; zeros at -1 and for tokens that are gone."""
        held, state = self._require_held("Reading"), self._state
        with ops.running_on(held.device):
            if self.policy is None:
                return self._ops.unpack(state, held.spec, if_held(positions, state, held.spec), held.dtype)
            keys, values, own = self.read()
            slots = slots_of(positions, own)[..., None]
        # Slot 0 of the padded tensors stands for a token that is gone.
        keys, values = (torch.nn.functional.pad(x, (0, 0, 1, 0)).take_along_dim(slots + 1, 2) for x in (keys, values))
        return keys, values

    def _positions(self, tokens: int) -> Tensor:
        assert self.policy is not None
        return true_positions(self._state, self._ledger, self.policy._run_start, tokens)

    def _begin(self) -> None:
        self.mark.require_clear()
        self._catch_up()
        self.__dict__["_is_tracking"] = ops.is_transformed()

    def _accept(
        self, k: Tensor | None, v: Tensor | None, valid: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None, Held]:
        self._begin()
        k, v = checks.heads_first("k", k, self.token_axis), checks.heads_first("v", v, self.token_axis)
        checks.keys_and_values(k, v)
        batch, heads, _, dim = k.shape
        return k, v, checks.validity(valid, k), self._fit(batch, heads, dim, v.shape[3], k)

    def _reserve(self, held: Held, chunk: Chunk) -> None:
        assert chunk.k is not None
        tokens, schedule = chunk.k.shape[2], self._schedule
        if ops.is_recording(held.device):
            self._require_held("A capture or an export")
            if torch.compiler.is_exporting() and self._shape.grows:
                raise CacheError("A growable or paged layer reallocates, so it cannot be exported. Use Static or Ring.")
            if torch.compiler.is_exporting() and schedule is not None:
                raise CacheError("A policy evicts from the host, so it cannot be exported. A Ring bounds memory too.")
        else:
            if schedule is not None and chunk.q is None:
                schedule.require_no_queries(self._range[1] + tokens)
            needed = self.needed(tokens, chunk.counts, may_wait=tokens > 1)
            self._plan_write(held, needed, tokens, chunk.counts, self._is_step(tokens))
        if schedule is not None and chunk.q is not None:
            self._make_room_for_queries(held, chunk.q.shape[1])

    def _overflows(self, held: Held, chunk: Chunk) -> bool:
        """Whether storing the chunk ends with an eviction."""
        if self._schedule is None or chunk.k is None or ops.is_recording(held.device):
            return False
        tokens = chunk.k.shape[2]
        return not self._schedule.is_step(tokens) and self._range[1] + tokens > self._schedule.policy.budget

    def _store(self, held: Held, chunk: Chunk) -> None:
        assert chunk.k is not None
        if (tokens := chunk.k.shape[2]) == 0:
            return
        if not self._overflows(held, chunk):
            self._remember(self._tensors_and_pool, held, chunk, self._bounds())
            self._ops.store(self._state, held.spec, chunk, self._bounds())
            self._wrote(tokens, chunk.counts)
            return
        # The write goes to a wider copy. The layer keeps its size and addresses, and a failure changes nothing.
        shortest, longest = self._range
        bounds = Bounds(shortest, longest, longest + tokens)
        draft = self._copied(bounds.limit)
        self._remember(draft, held, chunk, bounds)
        self._ops.store(buffers.as_state(draft, held.spec), held.spec, chunk, bounds)
        self._evict(draft, bounds.limit, chunk)

    def _remember(self, tensors: dict[str, Tensor], held: Held, chunk: Chunk, bounds: Bounds) -> None:
        if chunk.q is not None and "queries" in tensors:
            state, ledger = buffers.as_state(tensors, held.spec), buffers.as_ledger(tensors, held.spec)
            self._ops.remember(state, ledger, chunk, bounds)

    def _run(self, held: Held, chunk: Chunk, softmax: Softmax, valid: Tensor | None, write_kv: bool) -> Tensor:
        assert chunk.q is not None
        if chunk.q.shape[2] == 0:
            return self._outward(chunk.q.new_empty(*chunk.q.shape[:3], held.spec.v.dim))
        bounds, in_place = self._bounds(), write_kv and not self._overflows(held, chunk)
        if write_kv and self._schedule is not None:
            self._schedule.scale = softmax.scale
        if in_place:
            self._remember(self._tensors_and_pool, held, chunk, bounds)
        out = attention.attend(self._ops, self._state, held.spec, chunk, softmax, bounds, in_place)
        if in_place:
            self._wrote(chunk.q.shape[2], chunk.counts)
        elif write_kv:
            self._store(held, chunk)
        return self._outward(padding.spread(out, valid))

    def _outward(self, x: Tensor) -> Tensor:
        return x if self.token_axis == 2 else x.transpose(1, 2)

    def _require_window(self, held: Held, chunk: Chunk) -> None:
        """Refuse stored queries whose own tokens are missing, or whose windows reach overwritten ones."""
        assert chunk.q is not None
        spec, tokens = held.spec, chunk.q.shape[2]
        if ops.is_recording(held.device) or tokens <= 1:
            return
        if chunk.counts is None and tokens > self._range[1] and (self.policy is None or tokens > max(self.lengths)):
            raise CacheError(
                f"attend got {tokens} queries, but only {self._range[1]} tokens are stored. append() them first."
            )
        first = first_query(self._state, tokens, chunk.counts, stored=True)
        policy = self.policy
        if policy is not None and ((self._ledger.evicted > 0) & (first[:, 0] < policy._run_start)).any():
            raise CacheError(
                f"Some of these {tokens} queries' own tokens may be evicted: only the newest {policy.recent} are "
                "protected. Call layer(q, k, v), which attends before it stores."
            )
        if not spec.window:
            return
        if (oldest_held(self._state, spec) > (first - spec.window + 1).clamp(min=spec.pinned)).any():
            raise CacheError(
                f"The windows of these {tokens} queries reach tokens that are gone. "
                f"Call layer(q, k, v), which attends before it stores, or use a Ring with slack={tokens - 1}."
            )


def read_at(layer: KVLayer, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Decoded keys and values at [batch, tokens] positions; zeros at -1 and for tokens that are gone."""
    return layer._at(positions)


def require_fit(layer: KVLayer, k: Tensor, v: Tensor, valid: Tensor | None) -> None:
    """Refuse tokens whose shape, dtype or device the layer cannot take."""
    layer._accept(k, v, valid)
