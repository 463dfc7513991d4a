"""The evictor: when an eviction is due, and its three stages, none of which waits for the device."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..errors import CacheError
from ..formats import Format, Rotary
from ..layouts import Geometry
from ..ops import Backend
from ..ops.addresses import counts_of, lengths_of, run_of
from ..ops.state import Chunk, QueryRing, Spec
from ..policies import Policy, Queries, Tokens
from . import moving
from .moving import View
from .selection import select
from .state import EvictionState

Description = dict[str, tuple[tuple[int, ...], torch.dtype]]


class Survivors(NamedTuple):
    picks: Tensor  # [batch, heads, most kept] rising slots; -1 at the end of a head that keeps fewer
    scores: Tensor  # [batch, heads, all tokens]


class Evictor:
    """Its tensors lie in `tensors`, beside those of the store that it evicts from.

    It counts steps since every head was last within the budget, so a sequence evicts in a batch when it would alone.
    """

    def __init__(self, policy: Policy, slots: int, rotary: Rotary | None, tensors: dict[str, Tensor]) -> None:
        self.policy, self.slots, self.rotary, self.tensors = policy, slots, rotary, tensors
        self.budget, self.ring_size = policy.budget, policy.queries
        self.most_scored = policy.budget - policy.recent  # of one head, on average
        self.steps = 0
        self.scale: float | None = None  # of the last call's logits
        self.longest_step = 1  # more while drafts are checked, which would otherwise evict at every call

    @classmethod
    def fitting(
        cls, policy: Policy, format: Format, geometry: Geometry, rotary: Rotary | None, tensors: dict[str, Tensor]
    ) -> Self | None:
        """None if the layout leaves the policy nothing to do."""
        if geometry.window or (geometry.max_slots is not None and geometry.max_slots <= policy.budget):
            return None
        if policy.renumbers and rotary is None:
            raise CacheError("renumber turns keys by the model's RoPE. Pass rotary=kvfold.Rotary(frequencies).")
        if policy.renumbers and format.name != "exact" and format.sinks < policy.sinks:
            raise CacheError(
                f"renumber needs its {policy.sinks} sinks exact, and {format} has {format.sinks}. "
                f"Use Format({format.name!r}, sinks={policy.sinks})."
            )
        slots = policy.budget + policy.interval
        return cls(policy, min(slots, geometry.max_slots or slots), rotary, tensors)

    def narrow(self, format: Format) -> Format:
        """A residual token must be one that no eviction takes."""
        return Format(format.name, min(format.sinks, self.policy.sinks), min(format.recent, self.policy.exact_recent))

    @property
    def state(self) -> EvictionState:
        return EvictionState.among(self.tensors)

    def missing(self, kv: Spec, batch: int, dtype: torch.dtype, capacity: int, query_heads: int | None) -> Description:
        """The tensors that are still to be allocated. The first queries tell their number of heads."""
        policy, tensors, wanted = self.policy, self.tensors, Description()
        if "evicted" not in tensors:
            wanted["evicted"] = wanted["scored"] = (batch, kv.heads), torch.int32
            if policy.renumbers:
                wanted["sink_keys"] = (batch, kv.heads, policy.sinks, kv.k.dim), dtype
        width = kv.heads * self.most_scored if capacity > self.budget else 0
        if wanted or tensors["positions"].shape[1] < width:
            wanted["positions"] = (batch, width), torch.int32
            if policy.keeps_scores:
                wanted["scores"] = (batch, width), torch.float32
        if self.ring_size and query_heads and ("queries" not in tensors or tensors["queries"].shape[1] != query_heads):
            wanted["queries"] = (batch, query_heads, self.ring_size, kv.k.dim), dtype
            wanted["query_ends"] = (batch, self.ring_size), torch.int32
        return wanted

    def reset(self) -> None:
        self.steps, self.scale, self.longest_step = 0, None, 1
        for name in self.tensors.keys() & ("evicted", "scored", "query_ends"):
            self.tensors[name].zero_()

    def is_step(self, tokens: int) -> bool:
        """A step uses spare slots. Any other write ends within the budget."""
        return tokens <= min(self.longest_step, self.slots - self.budget)

    def is_due(self, tokens: int) -> bool:
        """Whether these steps would use up the spare slots."""
        return self.budget + self.steps + tokens > self.slots

    def require_spare(self, longest: int, tokens: int) -> None:
        if min(longest, self.budget) + tokens > self.slots:
            raise CacheError(
                f"Replays cannot evict, and the policy has {self.slots - self.budget} spare slots, "
                f"not {tokens}. Call prepare() more often."
            )

    def require_queries(self, query_heads: int | None, longest: int, tokens: int) -> None:
        """Refuse a write with no queries where they are needed, or with other heads than those kept."""
        if query_heads is None:
            if self.ring_size and self.policy.needs_queries and longest + tokens > self.budget:
                raise CacheError(
                    f"{type(self.policy).__name__} scores with queries, and this write has none. Call layer(q, k, v) "
                    "or append(k, v, q=q); or use Auto, KeyDiff or Streaming, which can do without."
                )
        elif longest and (kept := self.tensors.get("queries")) is not None and kept.shape[1] != query_heads:
            raise CacheError(f"The policy has kept queries of {kept.shape[1]} heads, but these have {query_heads}.")

    def require_unbroken(self, lengths: Tensor, counts: Sequence[int]) -> None:
        """A crop may take only the newest run of tokens, which every head holds. `lengths` is [batch, heads]."""
        state = self.state
        runs = torch.where(state.evicted > 0, lengths - state.scored, 2**30).amin(1)
        for run, seen, count in zip(runs.tolist(), (lengths + state.evicted)[:, 0].tolist(), counts, strict=True):
            if count > run:
                raise CacheError(
                    f"Cannot drop {count} of {seen} tokens: some before the newest {run} are evicted and "
                    "gone. Give the policy a larger `recent`, or fork() earlier."
                )

    def cropped(self, lengths: Tensor, count: int) -> None:
        """Forget the steps and the queries of tokens that are no longer among `lengths`."""
        self.steps = max(self.steps - count, 0)
        if (ring := self.state.ring) is not None:
            ring.ends.masked_fill_(ring.ends > lengths[:, :1] + ring.evicted[:, :1], 0)

    def queries(self, view: View, ring: QueryRing | None, chunk: Chunk | None) -> Queries | None:
        """Those of the ring, and those that the policy draws from the write that overflowed."""
        if ring is None:
            return None
        (storage, sequences), vectors = view, ring.vectors
        ages = torch.where(ring.ends > 0, sequences.lengths[:, :1] + ring.evicted[:, :1] - ring.ends, -1)
        if chunk is not None and chunk.q is not None:
            counts = counts_of(chunk)
            counts = torch.full_like(ages[:, :1], chunk.tokens) if counts is None else counts[:, 0]
            if (more := self.policy.draw_queries(counts, chunk.tokens)) is not None:
                index = (counts - 1 - more).clamp(min=0).long()[:, None, :, None]
                vectors = torch.cat([vectors, chunk.q.detach().take_along_dim(index, 2)], 2)
                ages = torch.cat([ages, torch.where(more < counts, more, -1)], 1)
        return Queries(vectors, ages, storage.spec.k.dim**-0.5 if self.scale is None else self.scale)

    def candidates(
        self, backend: Backend, view: View, dtype: torch.dtype, tokens: int, queries: Queries | None, layer_index: int
    ) -> Tokens:
        """Stage one: the first `tokens` slots, as a policy sees them."""
        lengths, state = lengths_of(view[1]), self.state
        slots = run_of(torch.zeros_like(lengths), tokens, lengths)
        decode = functools.partial(backend.unpack_side, *view, slots, dtype)
        positions, earlier = state.positions_at(slots), state.scores_at(slots)
        return Tokens(backend, decode, positions, slots >= 0, queries, earlier, self.rotary, layer_index)

    @torch.no_grad()
    def select(self, tokens: Tokens, lengths: Tensor, budget: int, spared: int = 0) -> Survivors:
        """Stage two, which changes nothing. `spared` tokens after the candidates stay, and count toward the budget."""
        policy, positions = self.policy, tokens.positions
        scores = policy.score(tokens)
        if not isinstance(scores, Tensor) or (scores.shape, scores.device) != (positions.shape, positions.device):
            got = f"{list(scores.shape)} on {scores.device}" if isinstance(scores, Tensor) else type(scores).__name__
            raise CacheError(
                f"{type(policy).__name__}.score must return a tensor of [batch, kv_heads, tokens] = "
                f"{list(positions.shape)} on {positions.device}, not {got}."
            )
        scores = torch.nn.functional.pad(scores, (0, spared))
        picks = select(scores, lengths, budget, policy.sinks, max(policy.recent, spared))
        return Survivors(torch.where(picks < lengths, picks, -1), scores)

    @torch.no_grad()
    def move(self, backend: Backend, target: View, source: View, survivors: Survivors) -> None:
        """Stage three: leave in `target` the survivors of `source`, which may be the same."""
        state, (picks, scores) = self.state, survivors
        kept = (picks >= 0).sum(2, keepdim=True, dtype=torch.int32)
        dropped = lengths_of(source[1]) - kept
        positions, earlier = state.positions_at(picks), state.scores_at(picks)
        moving.move(backend, target, source, picks, dropped)
        if earlier is not None:
            earlier = torch.where(dropped > 0, scores.gather(2, picks.clamp(min=0)), earlier)
        state.record(
            torch.where(dropped[..., 0] > 0, kept[..., 0] - self.policy.recent, state.scored), positions, earlier
        )
        if state.sink_keys is not None and self.rotary is not None:
            moving.renumber(target, state, dropped, self.rotary)
        state.evicted.add_(dropped[..., 0])
