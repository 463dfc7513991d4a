"""When a layer evicts, and what its policy rules out. This is the host's part; `eviction` is the device's."""

import warnings
from collections.abc import Sequence
from typing import Self

from ..errors import CacheError
from ..formats import Format, Rotary
from ..layouts import Layout
from ..policies import Policy
from ..policies.policy import require_policy


class Schedule:
    """Counts steps since every row was last within the budget, so a row evicts in a batch when it would alone."""

    def __init__(self, policy: Policy, format: Format, slots: int) -> None:
        self.policy, self.slots = policy, slots
        # An exact token must be one that no eviction takes.
        self.format = Format(format.name, min(format.sinks, policy.sinks), min(format.recent, policy._exact_recent))
        self.reset()

    @classmethod
    def fitting(cls, policy: Policy | None, format: Format, layout: Layout, rotary: Rotary | None) -> Self | None:
        """None if the layout leaves the policy nothing to do."""
        if policy is None:
            return None
        require_policy(policy)
        shape = layout.geometry
        if shape.window:
            warnings.warn(
                f"{layout} keeps its window, so {type(policy).__name__} evicts nothing from it.", stacklevel=5
            )
        if shape.window or (shape.most is not None and shape.most <= policy.budget):
            return None
        if policy.renumbers and rotary is None:
            raise CacheError("renumber turns keys by the model's RoPE. Pass rotary=kvfold.Rotary(frequencies).")
        if policy.renumbers and format.name != "exact" and format.sinks < policy.sinks:
            raise CacheError(
                f"renumber needs its {policy.sinks} sinks exact, and {format} has {format.sinks}. "
                f"Use Format({format.name!r}, sinks={policy.sinks})."
            )
        slots = policy.budget + policy.interval
        return cls(policy, format, min(slots, shape.most or slots))

    def reset(self) -> None:
        self.steps = 0
        self.scale: float | None = None  # of the last call's logits
        self.longest_step = 1  # more while drafts are checked, which would otherwise evict at every call

    def resume(self, earlier: "Schedule") -> None:
        self.steps, self.scale = earlier.steps, earlier.scale

    def is_step(self, tokens: int) -> bool:
        """A step uses spare slots. Any other write ends within the budget."""
        return tokens <= min(self.longest_step, self.slots - self.policy.budget)

    def is_due(self, tokens: int) -> bool:
        return self.policy.budget + self.steps + tokens > self.slots

    def require_spare(self, longest: int, tokens: int) -> None:
        if min(longest, self.policy.budget) + tokens > self.slots:
            raise CacheError(
                f"Replays cannot evict, and the policy has {self.slots - self.policy.budget} spare slots, "
                f"not {tokens}. Call prepare() more often."
            )

    def require_no_queries(self, longest: int) -> None:
        """For a write that brings none."""
        if self.policy.queries and self.policy._NEEDS_QUERIES and longest > self.policy.budget:
            raise CacheError(
                f"{type(self.policy).__name__} scores with queries, and this write has none. Call layer(q, k, v) or "
                "append(k, v, q=q); or use Auto, KeyDiff or Streaming, which can do without."
            )

    def require_unbroken(self, held: Sequence[int], evicted: Sequence[int], counts: Sequence[int]) -> None:
        """A crop may take only the newest run of tokens, which every head holds."""
        for length, gone, count in zip(held, evicted, counts, strict=True):
            if gone and count > (most := length - self.policy._run_start):
                raise CacheError(
                    f"Cannot drop {count} of {length + gone} tokens: some before the newest {most} are evicted and "
                    "gone. Give the policy a larger `recent`, or fork() earlier."
                )
