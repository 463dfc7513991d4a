"""The recommended policy. docs/eviction.md has the measurements that chose it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from ..errors import CacheError, require_int
from ..formats.rotary import apply_rope
from .policy import MOST_SPARE, Policy
from .tokens import Tokens

# In tokens: how far ahead attention is forecast, the age from which a token is far, and how long a score lasts.
HORIZON, FAR, MEMORY = 128, 256, 128
# The most queries that are drawn from a long write, and from how many of its newest tokens.
DRAWN, SPAN = 120, 512


@dataclass(frozen=True, kw_only=True)
class Auto(Policy):
    """Scores the attention that a token is forecast to get; and, in heads that look far back, how unusual its key is.

    A larger `rarity` favours recalling a stray fact over predicting the text.

    It keeps its own state small: by default `interval` is a sixteenth of the budget, from 16 to 128.
    """

    interval: int = 0
    rarity: float = 1.0
    queries = 8
    _NEEDS_QUERIES, _KEEPS_SCORES = False, True

    def __post_init__(self) -> None:
        require_int("budget", self.budget, 1)
        object.__setattr__(self, "interval", self.interval or min(max(self.budget // 16, 16), MOST_SPARE))
        super().__post_init__()
        if not isinstance(self.rarity, int | float) or not 0 <= self.rarity < 1e6:
            raise CacheError(f"rarity must be a number from 0, such as 1 or 3, not {self.rarity!r}.")

    @property
    def _exact_recent(self) -> int:
        return min(self.recent, max(self.budget // 32, 16))

    def _drawn_ages(self, counts: Tensor, tokens: int) -> Tensor | None:
        if (drawn := min(DRAWN, tokens - self.queries)) <= 0:
            return None
        # Side by side at first, and then ever further apart.
        steps = torch.arange(drawn, device=counts.device, dtype=torch.int32)
        spare = (counts.clamp(max=SPAN) - self.queries - DRAWN).clamp(min=0)
        return self.queries + steps + steps**2 * spare // DRAWN**2

    def score(self, tokens: Tokens) -> Tensor:
        is_open = tokens.real & (tokens.positions >= self.sinks)
        forecast = _forecast(tokens)
        if forecast is None:
            forecast = torch.ones_like(tokens.alignment)
        wanted = _smooth(torch.where(is_open, forecast, 0), 3) * ((tokens.ages + 1).clamp(min=1) / FAR) ** -0.75

        # What a far-looking head will want next depends on a question not yet asked, so it keeps what is rare.
        far = torch.where(is_open & (tokens.ages >= FAR), wanted, 0).sum(2, keepdim=True)
        share = far / torch.where(is_open, wanted, 0).sum(2, keepdim=True).clamp(min=1e-30)
        rarity = -_standardize(tokens.alignment, is_open)
        rarity = _standardize(rarity + _smooth(rarity, 5), is_open)
        score = wanted + self.rarity * far * share * torch.where(is_open, rarity, -1e30).softmax(2)

        # A few decode steps are a small sample, so they move a score only part of the way.
        assert tokens._earlier is not None
        weight = (-(tokens.counts - self.budget).clamp(min=0) / MEMORY).exp()
        return torch.where(tokens._earlier.isnan(), score, score.lerp(tokens._earlier, weight))


def _forecast(tokens: Tokens) -> Tensor | None:
    """The root mean square of the weights, had the same queries come during the next `HORIZON` tokens."""
    if tokens._queries is None:
        return None
    vectors, ages, _ = tokens._queries
    if tokens.rotary is None:
        return tokens._received(vectors, tokens.counts[:, 0] - ages, merged=1, power=2).sqrt()
    # Spread evenly, and unrelated to how old a query is.
    ahead = 1 + ages * 37 % HORIZON
    turned = apply_rope(vectors, (ages + ahead)[:, None], tokens.rotary)
    return tokens._received(turned, tokens.counts[:, 0], merged=1, power=2).sqrt()


def _smooth(x: Tensor, width: int) -> Tensor:
    return avg_pool1d(x, width, 1, width // 2)


def _standardize(x: Tensor, counted: Tensor) -> Tensor:
    """Zero where not counted."""
    count = counted.sum(2, keepdim=True).clamp(min=1)
    x = torch.where(counted, x - torch.where(counted, x, 0).sum(2, keepdim=True) / count, 0)
    return x * (x.square().sum(2, keepdim=True) / count + 1e-12).rsqrt()
