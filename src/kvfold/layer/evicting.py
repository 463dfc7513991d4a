"""One eviction: score what a layer holds, select, and move the survivors. It never waits for the device."""

import functools
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import CacheError
from ..eviction.selection import select
from ..formats import Rotary
from ..formats.rotary import apply_rope
from ..ops.addresses import chunk_positions, exact_floor, position_in, slot_of
from ..ops.ledger import Ledger, true_positions
from ..ops.state import EXACT, FLOOR, LENGTH, Chunk, Spec, State
from ..policies import Policy, Tokens
from ..policies.tokens import Queries
from . import buffers


class Eviction(NamedTuple):
    backend: ModuleType
    spec: Spec
    dtype: torch.dtype
    policy: Policy
    rotary: Rotary | None
    scale: float | None  # of the logits

    @torch.no_grad()
    def run(
        self, target: Mapping[str, Tensor], source: Mapping[str, Tensor], longest: int, chunk: Chunk | None
    ) -> None:
        """Leave in `target` the survivors of `source`, which may be the same tensors.

        Nothing is written until the policy has given its scores. `chunk` is the write that overflowed, if any.
        """
        spec, policy = self.spec, self.policy
        old, ledger = buffers.as_state(source, spec), buffers.as_ledger(source, spec)
        positions = true_positions(old, ledger, policy._run_start, longest)
        scores = self._score(old, ledger, positions, chunk)
        picks = select(scores, old.lengths[:, 0], policy.budget, policy.sinks, policy.recent)

        dropped = (old.lengths - policy.budget).clamp(min=0)
        new, record = buffers.as_state(target, spec), buffers.as_ledger(target, spec)
        self.backend.compact(new, old, spec, picks)
        record.positions[:, :, : policy.budget, 0] = positions.gather(2, picks)
        if record.scores is not None:
            kept = record.scores[:, :, : policy.budget, 0]
            kept.copy_(torch.where(dropped[:, :, None] > 0, scores.gather(2, picks), kept))
        if target is not source:
            for name in target.keys() - buffers.SLOTTED:
                target[name].copy_(source[name])
        _shorten(new, spec, dropped)
        if record.sink_keys is not None:
            self._renumber(new, record, dropped)
        record.evicted.add_(dropped[:, 0])

    def _score(self, state: State, ledger: Ledger, positions: Tensor, chunk: Chunk | None) -> Tensor:
        slots = chunk_positions(torch.zeros_like(state.lengths), positions.shape[2], state.lengths[:, 0])
        decode = functools.partial(self.backend.unpack_side, state, self.spec, slots, self.dtype)
        earlier = None
        if ledger.scores is not None:
            was_scored = (ledger.evicted[:, None] > 0) & (slots < self.policy._run_start)
            earlier = torch.where(was_scored[:, None], ledger.scores[:, :, : slots.shape[1], 0], torch.nan)
        tokens = Tokens(self.backend, decode, positions, self._queries(state, ledger, chunk), earlier, self.rotary)
        scores = self.policy.score(tokens)
        if not isinstance(scores, Tensor) or (scores.shape, scores.device) != (positions.shape, positions.device):
            got = f"{list(scores.shape)} on {scores.device}" if isinstance(scores, Tensor) else type(scores).__name__
            raise CacheError(
                f"{type(self.policy).__name__}.score must return a tensor of [batch, kv_heads, tokens] = "
                f"{list(positions.shape)} on {positions.device}, not {got}."
            )
        return scores

    def _queries(self, state: State, ledger: Ledger, chunk: Chunk | None) -> Queries | None:
        if ledger.queries is None or ledger.query_ends is None:
            return None
        vectors = ledger.queries
        ages = torch.where(ledger.query_ends > 0, state.lengths + ledger.evicted[:, None] - ledger.query_ends, -1)
        if chunk is not None and chunk.q is not None:
            counts = torch.full_like(state.lengths, chunk.q.shape[2]) if chunk.counts is None else chunk.counts[:, None]
            if (more := self.policy._drawn_ages(counts, chunk.q.shape[2])) is not None:
                index = (counts - 1 - more).clamp(min=0).long()[:, None, :, None]
                vectors = torch.cat([vectors, chunk.q.take_along_dim(index, 2)], 2)
                ages = torch.cat([ages, torch.where(more < counts, more, -1)], 1)
        return Queries(vectors, ages, self.spec.k.dim**-0.5 if self.scale is None else self.scale)

    def _renumber(self, state: State, ledger: Ledger, dropped: Tensor) -> None:
        """Turn the sinks from their saved originals, so that no rounding builds up."""
        assert ledger.sink_keys is not None and self.rotary is not None
        held = state.k.codes if self.spec.k.kind == EXACT else state.k.exact
        assert held is not None
        keys, before = held[:, :, : self.policy.sinks], ledger.evicted[:, None]
        ledger.sink_keys.copy_(torch.where(before[:, :, None, None] > 0, ledger.sink_keys, keys))
        keys.copy_(apply_rope(ledger.sink_keys, (before + dropped)[:, None], self.rotary))


def _shorten(state: State, spec: Spec, dropped: Tensor) -> None:
    """The newest tokens have all moved `dropped` slots forward, and their exact copies must follow."""
    lengths, slots = state.lengths - dropped, spec.sinks + spec.recent
    if spec.recent:
        wanted = position_in(torch.arange(spec.sinks, slots, device=dropped.device), lengths, spec.sinks, slots)
        sources = slot_of(wanted + dropped, spec.sinks, slots).clamp(min=0)[:, None, :, None]
        for exact in (state.k.exact, state.v.exact):
            assert exact is not None
            exact[:, :, spec.sinks :] = exact.take_along_dim(sources, 2)
    state.counters[:, :, FLOOR] = torch.where(
        dropped > 0, exact_floor(state, spec) - dropped, state.counters[:, :1, FLOOR]
    )
    state.counters[:, :, LENGTH] = lengths
