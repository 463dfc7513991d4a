"""What a setting would take, without making it; and the most faithful one that fits."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ..errors import CacheError
from ..formats import Format
from ..layer import KVLayer
from ..policies import Auto, Policy
from .plan import Plan

# By their measured KL, best first. fp8 takes the bytes of int8.
FORMATS = ("exact", "int8", "fp8", "k8v4", "int4", "k4v2")
LATENT_FORMATS = ("exact", "fp8")
SMALLEST_BUDGET = Policy.sinks + Policy.recent


class Setting(NamedTuple):
    format: str | Format
    policy: Policy | None = None

    def __str__(self) -> str:
        name = self.format if isinstance(self.format, str) else self.format.name
        return name if self.policy is None else f"{name} + {type(self.policy).__name__}({self.policy.budget})"


def usual_settings(plan: Plan, budgets: Iterable[int] = ()) -> list[Setting]:
    """Each format that the model can take, the most faithful first, and then `Auto` at each budget that it can."""
    settings = [Setting(format) for format in (LATENT_FORMATS if plan.expanders else FORMATS)]
    return settings + [Setting("int4", Auto(n)) for n in budgets if plan.can_evict and n >= SMALLEST_BUDGET]


class Sizer:
    """`make` gives a setting's empty layers. They are allocated on the meta device, so `nbytes` itself answers."""

    def __init__(self, plan: Plan, make: Callable[[Setting], Sequence[KVLayer]], batch: int, tokens: int) -> None:
        if max(batch, tokens) >= 2**31 or batch * tokens > 2**40:
            raise CacheError(f"{batch:,} x {tokens:,} tokens are more than a cache can count.")
        self.make, self.batch, self.tokens, self.dtype = make, batch, tokens, plan.decoder.dtype
        self.formats = [setting.format for setting in usual_settings(plan)]
        self.shapes = plan.shapes
        self.query_heads = plan.text.num_attention_heads
        self.can_evict = plan.can_evict

    def nbytes(self, setting: Setting) -> int:
        known: dict[object, int] = {}
        layers = list(zip(self.make(setting), self.shapes, strict=True))
        for layer, shape in layers:
            if (layer.layout, shape) not in known:
                options = {"tokens": self.tokens, "num_query_heads": self.query_heads}
                layer.allocate(self.batch, *shape, dtype=self.dtype, device="meta", **options)
                known[layer.layout, shape] = layer.nbytes
        return sum(known[layer.layout, shape] for layer, shape in layers)

    def most_faithful(self, most: int, format: str | Format | None = None, policy: Policy | None = None) -> Setting:
        """Packing comes before eviction. A `format` or `policy` that is given stays."""
        tried = [Setting(name, policy) for name in (self.formats if format is None else [format])]
        for setting in tried:
            if self.nbytes(setting) <= most:
                return setting
        if policy is None and self.can_evict and self.tokens > SMALLEST_BUDGET:
            budgets = range(SMALLEST_BUDGET, self.tokens)
            fitting = bisect.bisect(budgets, most, key=lambda n: self.nbytes(Setting(format or "int4", Auto(n))))
            tried.append(Setting(format or "int4", Auto(budgets[max(fitting - 1, 0)])))
            if fitting:
                return tried[-1]
        smallest = min(tried, key=self.nbytes)
        raise CacheError(
            f"No setting holds {self.batch} x {self.tokens:,} tokens in {most:,} bytes. "
            f"The smallest, {smallest}, takes {self.nbytes(smallest):,}."
        )
