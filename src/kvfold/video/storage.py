"""Where a video layer's tokens lie, and how room is made for more. `layer` adds the calls.

    format exact    history | clean ............ | active | active |    one buffer, attended in place
    packed          history | clean, packed ..................... |    decoded for each call
                    active  | exact | exact |                           a ring of `max_active` chunks

The history is a ring under `Roll`, and otherwise static, with the survivors at its front.
"""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..formats import Format
from ..layer.buffers import Description
from ..layer.storage import Held
from ..layouts import Ring, Static
from .history import History
from .policies import Compress, Roll, sink_tokens
from .timeline import Timeline


class ChunkStorage(nn.Module):
    def __init__(self, timeline: Timeline, format: str, policy: Compress | Roll | None, backend: str | None) -> None:
        super().__init__()
        capacity, sinks = timeline.chunk_tokens * timeline.max_chunks, sink_tokens(policy)
        layout = Ring(capacity - sinks, sinks, slack=0) if isinstance(policy, Roll) else Static(capacity)
        # Any clean token may be evicted, so the format can keep none exact.
        self._history = History(Format(format, sinks=0, recent=0), layout, backend=backend)
        self._timeline, self._policy, self._is_packed = timeline, policy, format != "exact"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        with torch.inference_mode(False):
            vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()`, `.half()` and the like. The other tensors follow the history, and positions stay whole numbers."""
        if self._history._apply(fn)._held is not None:
            with torch.inference_mode(False):
                for name, (_, dtype) in self._describe(self._held).items():
                    setattr(self, name, self.get_buffer(name).to(self._held.device, dtype))
        return self

    @property
    def _held(self) -> Held:
        return self._history._require_held("This")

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
        if held != self._history._held:
            self._allocate(held)
        if not isinstance(self._policy, Compress):
            return
        positions, count, clean = self.get_buffer("positions"), line.held(len(line.ids)), line.held(line.clean)
        if count == positions.shape[2]:
            tokens = self._history.candidates(positions[:, :, :clean], self._policy._observers(q), scale)
            survivors = self._policy._survivors(tokens, size)
            active = torch.arange(clean, count, device=held.device).expand(*positions.shape[:2], -1)
            picks, count = torch.cat([survivors, active], 2), count - size
            self._history.keep(survivors if self._is_packed else picks)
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
            self._history.overwrite(self._timeline.held(index) + self._gap, k, v)

    def _decode(self, chunks: int) -> tuple[Tensor, Tensor]:
        """What is left of the first `chunks` chunks, in time order."""
        line = self._timeline
        stored = line.clean if self._is_packed else chunks
        keys, values = self._history.decode(line.held(stored), self._gap, (chunks - stored) * line.chunk_tokens)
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
        held, count = self._held, self._timeline.held(len(self._timeline.ids))
        if isinstance(self._policy, Compress):
            return self.get_buffer("positions")[:, :, :count].long()
        return self._history.numbering(count, self._gap).long().repeat(held.batch, held.spec.heads, 1)
