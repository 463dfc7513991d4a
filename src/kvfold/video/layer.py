"""One attention layer's cache for video: chunks that are rewritten until they are clean.

    format exact    history | clean ............ | active | active |    one buffer, attended in place
    packed          history | clean, packed ..................... |    decoded for each call
                    active  | exact | exact |                           a ring of `max_active` chunks

The history is a `KVLayer`: a ring under `Roll`, and otherwise static, with the survivors at its front.
"""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from .. import checks, ops
from ..buffers import Description
from ..errors import CacheError, require_int
from ..formats import Format
from ..layer import KVLayer
from ..layouts import Ring, Static
from ..storage import Held
from . import history
from .policies import Compress, Roll, require_fit, sink_tokens
from .timeline import Timeline

_COMPRESS = Compress()


class ChunkLayer(nn.Module):
    """Block-causal attention over at most `max_chunks` chunks' worth of tokens, however long the video.

        video = ChunkLayer(chunk_tokens=4680, max_chunks=7, format="int4")
        out = video(q, k, v, chunk=3)  # at each denoising step
        video.finish(3)

    Tensors are [batch, heads, chunk_tokens, dim], or have tokens before heads with `token_axis=1`; keys come after
    RoPE. Up to `max_active` chunks are active at once, and exact. Clean ones are kept in `format`, and the `policy`
    evicts from them when a new chunk needs room. With `policy=None` that chunk is refused.
    """

    def __init__(
        self,
        chunk_tokens: int,
        max_chunks: int,
        format: str | Format = "exact",
        policy: Compress | Roll | None = _COMPRESS,
        max_active: int = 1,
        *,
        token_axis: int = 2,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("chunk_tokens", chunk_tokens), ("max_chunks", max_chunks), ("max_active", max_active)):
            require_int(name, size, 1)
        require_fit(policy, chunk_tokens, max_chunks, max_active)
        if token_axis not in (1, 2):
            raise CacheError(f"token_axis must be 2 (heads first) or 1 (tokens first), not {token_axis!r}.")
        capacity, sinks = chunk_tokens * max_chunks, sink_tokens(policy)
        layout = Ring(capacity - sinks, sinks, slack=0) if isinstance(policy, Roll) else Static(capacity)
        # Any clean token may be evicted, so the format can keep none exact.
        stored_as = Format(format.name if isinstance(format, Format) else format, sinks=0, recent=0)
        self._history = KVLayer(stored_as, layout, backend=backend)
        self._timeline = Timeline(chunk_tokens, max_chunks, max_active, evicts=policy is not None)
        self._policy, self._token_axis, self._is_packed = policy, token_axis, stored_as.name != "exact"

    @property
    def policy(self) -> Compress | Roll | None:
        return self._policy

    @property
    def backend(self) -> str | None:
        """What packs and scores, such as `"triton"`. None until the layer has a device."""
        return self._history.backend

    @property
    def nbytes(self) -> int:
        """All memory held. The first write fixes it."""
        return sum(x.nbytes for x in self.buffers())

    @property
    def active(self) -> list[int]:
        """The chunks that are written and not finished, oldest first."""
        return self._timeline.active

    def extra_repr(self) -> str:
        line = self._timeline
        return f"{line.chunk_tokens}, {line.max_chunks}, policy={self._policy}, max_active={line.max_active}"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, chunk: int, scale: float | None = None) -> Tensor:
        """Write or rewrite a chunk. It attends all of itself and what is left of earlier ones, never a later one.

        A new chunk needs a higher number than any before. Gradients reach this call's q, k and v, and no others.
        """
        if torch.compiler.is_compiling():  # a graph would freeze the host's counts
            return torch.compiler.disable(self.forward)(q, k, v, chunk, scale)  # type: ignore[no-any-return]
        q, k, v, held = self._accept(q, k, v)
        if k.shape[2] != self._timeline.chunk_tokens:
            raise CacheError(
                f"A chunk has chunk_tokens={self._timeline.chunk_tokens} tokens, but chunk {chunk} has {k.shape[2]}. "
                "Pad a short last chunk, and check the frame size and token_axis."
            )
        return self._outward(self._run(held, q, k, v, chunk, scale))

    def prefix(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        """Attend a given video of whole chunks, which are numbered from 0 and are clean at once."""
        q, k, v, held = self._accept(q, k, v)
        size, line = self._timeline.chunk_tokens, self._timeline
        if line.ids:
            raise CacheError(f"A prefix comes first, and chunk {line.ids[-1]} is written already. Call reset().")
        if k.shape[2] % size:
            raise CacheError(
                f"A prefix is whole chunks of {size} tokens, not {k.shape[2]} tokens. "
                f"Pass the last {k.shape[2] % size} as part of the first generated chunk."
            )
        line.require_room(0, k.shape[2] // size)
        out = q.new_empty(*q.shape[:3], v.shape[3])
        for chunk in range(k.shape[2] // size):
            span = slice(chunk * size, (chunk + 1) * size)
            out[:, :, span] = self._run(held, q[:, :, span], k[:, :, span], v[:, :, span], chunk, scale)
            self.finish(chunk)
        return self._outward(out)

    def finish(self, chunk: int) -> None:
        """The oldest active chunk becomes clean, with the keys and values of its last write."""
        index = self._timeline.index_to_finish(chunk)
        if self._is_packed:
            self._history.append(*self._active_slots(index))
        self._timeline.clean += 1

    def read(self) -> tuple[Tensor, Tensor, Tensor]:
        """Copies of all keys and values held, clean and active, in time order; and their positions.

        `positions` is [batch, kv_heads, held], and counts the video's tokens from 0.
        """
        if not self._timeline.ids:
            return torch.empty(0, 0, 0, 0), torch.empty(0, 0, 0, 0), torch.empty(0, 0, 0, dtype=torch.int64)
        positions = self._positions()
        with ops.running_on(positions.device):
            keys, values = self._decode(len(self._timeline.ids))
        return self._outward(keys), self._outward(values), positions

    def range_of(self, chunk: int) -> tuple[Tensor, Tensor]:
        """Where the chunk starts and ends in `read()`. Both are [batch, kv_heads], since each head keeps its own."""
        first = self._timeline.index_of(chunk) * self._timeline.chunk_tokens
        positions = self._positions()
        return (positions < first).sum(2), (positions < first + self._timeline.chunk_tokens).sum(2)

    def reset(self) -> None:
        """Forget the video, and keep the memory for the next."""
        self._history.reset()
        self._timeline.ids, self._timeline.clean = [], 0

    def fork(self) -> Self:
        """An independent copy."""
        return copy.deepcopy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        with torch.inference_mode(False):
            vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with torch.inference_mode(False):
            return super()._apply(fn, recurse)  # type: ignore[no-any-return]

    def _accept(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Held]:
        q, k, v = (checks.heads_first(name, x, self._token_axis) for name, x in (("q", q), ("k", k), ("v", v)))
        checks.keys_and_values(k, v)
        if ops.is_recording(k.device):
            raise CacheError("A ChunkLayer counts chunks on the host, so it cannot be captured. Call it eagerly.")
        held = history.fit(self._history, k, v, is_empty=not self._timeline.ids)
        checks.queries(q, held, k.shape[2])
        return q, k, v, held

    def _run(self, held: Held, q: Tensor, k: Tensor, v: Tensor, chunk: int, scale: float | None) -> Tensor:
        line, scale = self._timeline, checks.softmax(q, scale, None, None).scale
        index = line.index_to_write(chunk)
        with ops.running_on(held.device):
            is_new = index == len(line.ids)
            if is_new:
                self._make_room(held, q.detach(), scale)
            self._write(index, k.detach(), v.detach(), is_new)
            if is_new:
                line.admit(chunk)
            keys, values = self._visible(index, q, k, v)
            # With no mask, a group's heads are just more queries, and every fused kernel takes that form.
            out = sdpa(q.reshape(*k.shape[:2], -1, q.shape[3]), keys, values, scale=scale)
        return out.reshape(*q.shape[:3], -1)

    def _describe(self, held: Held) -> Description:
        """The tensors beside the history's."""
        line, heads = self._timeline, (held.batch, held.spec.heads)
        tensors: Description = {}
        if self._is_packed:
            for name, coding in (("active_keys", held.spec.k), ("active_values", held.spec.v)):
                tensors[name] = ((*heads, line.max_active * line.chunk_tokens, coding.dim), held.dtype)
        if isinstance(self._policy, Compress):
            tensors["positions"] = ((*heads, line.max_chunks * line.chunk_tokens), torch.int32)
        return tensors

    def _allocate(self, held: Held) -> None:
        """Tensors made in inference mode could not be written outside it."""
        with torch.inference_mode(False):
            for name, (shape, dtype) in self._describe(held).items():
                self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=held.device), persistent=False)
        spec = held.spec
        self._history.allocate(held.batch, spec.heads, spec.k.dim, spec.v.dim, dtype=held.dtype, device=held.device)

    def _make_room(self, held: Held, q: Tensor, scale: float) -> None:
        """For one more chunk. A ring needs nothing: what it has dropped is not read, and is overwritten later."""
        line, size = self._timeline, self._timeline.chunk_tokens
        if held != history.held(self._history):
            self._allocate(held)
        if not isinstance(self._policy, Compress):
            return
        positions, count, clean = self.get_buffer("positions"), line.held(len(line.ids)), line.held(line.clean)
        if count == positions.shape[2]:
            tokens = history.candidates(self._history, positions[:, :, :clean], self._policy._observers(q), scale)
            survivors = self._policy._survivors(tokens, size)
            active = torch.arange(clean, count, device=held.device).expand(*positions.shape[:2], -1)
            picks, count = torch.cat([survivors, active], 2), count - size
            history.keep(self._history, survivors if self._is_packed else picks)
            positions[:, :, :count] = positions.gather(2, picks)
        first = len(line.ids) * size
        positions[:, :, count : count + size] = torch.arange(first, first + size, device=held.device)

    def _write(self, index: int, k: Tensor, v: Tensor, is_new: bool) -> None:
        if self._is_packed:
            for target, x in zip(self._active_slots(index), (k, v), strict=True):
                target.copy_(x)
        elif is_new:
            self._history.append(k, v)
        else:
            history.overwrite(self._history, self._timeline.held(index) + self._gap, k, v)

    def _visible(self, index: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        line = self._timeline
        # Autograd keeps what it is shown, and the next write would change a view.
        is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
        # The order of keys does not matter, so a wrapped ring serves as it is unless it holds a later chunk.
        if not self._is_packed and not is_tracked and (not self._gap or index == len(line.ids) - 1):
            return history.slots(self._history, line.held(index + 1))
        keys, values = self._decode(index + 1)
        if is_tracked:
            keys[:, :, -line.chunk_tokens :], values[:, :, -line.chunk_tokens :] = k, v
        return keys, values

    def _decode(self, chunks: int) -> tuple[Tensor, Tensor]:
        """What is left of the first `chunks` chunks, in time order."""
        line = self._timeline
        stored = line.clean if self._is_packed else chunks
        keys, values = history.decode(
            self._history, line.held(stored), self._gap, (chunks - stored) * line.chunk_tokens
        )
        for index in range(stored, chunks):
            span = slice(line.held(index), line.held(index + 1))
            keys[:, :, span], values[:, :, span] = self._active_slots(index)
        return keys, values

    def _active_slots(self, index: int) -> tuple[Tensor, Tensor]:
        size = self._timeline.chunk_tokens
        start = index % self._timeline.max_active * size
        keys, values = self.get_buffer("active_keys"), self.get_buffer("active_values")
        return keys.narrow(2, start, size), values.narrow(2, start, size)

    @property
    def _gap(self) -> int:
        """How far the history's numbering skips after the sinks. Survivors of a compression are renumbered."""
        return self._timeline.dropped if isinstance(self._policy, Roll) else 0

    def _positions(self) -> Tensor:
        held, count = history.held(self._history), self._timeline.held(len(self._timeline.ids))
        assert held is not None
        if isinstance(self._policy, Compress):
            return self.get_buffer("positions")[:, :, :count].long()
        positions = torch.arange(count, device=held.device)
        positions[held.spec.pinned :] += self._gap
        return positions.repeat(held.batch, held.spec.heads, 1)

    def _outward(self, x: Tensor) -> Tensor:
        return x if self._token_axis == 2 else x.transpose(1, 2)
