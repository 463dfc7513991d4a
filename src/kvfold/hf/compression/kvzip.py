"""Score a cached document's tokens as KVzip does, and rank them over all heads and layers.

The model is fed the document again, a chunk at a time, and stores none of that. A token scores the attention it gets.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor
from transformers import Cache as TransformersCache

from ...errors import CacheError
from ...layer import compression, validation
from ..cache.cache_layer import ModelLayer
from ..cache.hybrid_layer import HybridLayer
from ..cache.masks import OURS
from ..cache.model_cache import ModelCache
from ..model import recurrent, rope
from ..model.config import ModelInfo
from ..model.inputs import CACHE

# In tokens: a chunk of the repeat; the shortest one; and how many before it tell the model where the repeat begins.
CHUNK, LEAST_CHUNK, LEAD = 896, 64, 8
# Some heads and layers give large weights to every token, and would crowd out the few tokens that matter in the others.
# So scores are divided by these powers of their head's mean and of a quantile of their layer.
HEAD_POWER, LAYER_POWER, QUANTILE = 0.3, 0.4, 0.65


class ScoringLayer(ModelLayer):
    """Attends the cache and the repeat without storing, and hands the repeat's queries and keys to `note`."""

    def __init__(self, layer: ModelLayer, note: Callable[..., None]) -> None:
        ModelLayer.__init__(self, layer.state, layer.index, layer.window, layer.uses, layer.is_chunked)
        self.note, self.is_checked = note, False

    def attend_eagerly(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None,
        scale: float | None, softcap: float | None, sink_logits: Tensor | None, write_kv: bool,
    ) -> Tensor:  # fmt: skip
        softmax = validation.softmax(q, scale, softcap, sink_logits)
        self.note(self.index, q, k, softmax)
        return compression.attend_only(self.layer, q, k, v, softmax, self.is_chunked)

    def update_decoded(self, q: Any, k: Any, v: Any, mask: Any, write_kv: bool, reason: str | None) -> NoReturn:
        raise CacheError(f"Eviction cannot be combined with {reason}: each head keeps its own tokens.")


class HybridScoringLayer(ScoringLayer, HybridLayer):
    """Scores, and recurs from a copy of the layer's states."""

    def __init__(self, layer: HybridLayer, note: Callable[..., None]) -> None:
        super().__init__(layer, note)
        self.number_of_states = layer.number_of_states
        self.clear_states()
        recurrent.restore(self, recurrent.states([layer])[0])


class ScoringCache(TransformersCache):
    def __init__(self, cache: ModelCache, note: Callable[..., None]) -> None:
        def scoring(layer: Any) -> Any:
            if isinstance(layer, ModelLayer):
                return HybridScoringLayer(layer, note) if isinstance(layer, HybridLayer) else ScoringLayer(layer, note)
            return copy.deepcopy(layer, recurrent.detached_copies([layer]))

        super().__init__(layers=list(map(scoring, cache.layers)))
        self.length = cache.state.padded_length

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.length + query_length, OURS


def context_of(info: ModelInfo, length: int = 0) -> int | None:
    """Return the positions that a document and its repeat may take, within which its RoPE does not change."""
    limit = rope.length_limit(info.text)
    return limit if limit is not None and length <= limit else info.context


def chunk_size(info: ModelInfo, length: int) -> int:
    """Return the tokens to repeat at a time, which are fewer as the document leaves less of the context."""
    if (context := context_of(info, length)) is None:
        return CHUNK
    if context - length - LEAD < min(LEAST_CHUNK, length):
        raise CacheError(
            f"The document has {length:,} of the model's {context:,} positions, and scoring it needs "
            f"{LEAST_CHUNK + LEAD} more, as a question would. "
            f"Shorten it to {context - LEAST_CHUNK - LEAD:,} tokens."
        )
    return min(CHUNK, context - length - LEAD)


@torch.no_grad()
def score(
    info: ModelInfo, cache: ModelCache, ids: Tensor, places: list[int], progress: bool | None, first: int = 0
) -> list[Tensor]:
    """Return [batch, heads, slots] scores for the attention layers at these places.

    `ids` are [batch, tokens], each sequence's real ones and then -1. Those before position `first` all stay.
    """
    lengths, device = (ids >= 0).sum(1, keepdim=True), info.decoder.device
    size, ids, lengths = chunk_size(info, ids.shape[1]), ids.to(device), lengths.to(device)
    scores: dict[int, Tensor] = {}

    def note(start: int, real: Tensor, scored: Tensor, place: int, q: Tensor, k: Tensor, softmax: Any) -> None:
        if place in places:
            found = compression.repeat_scores(cache.core[place], q, k, real.to(q.device), scored.to(q.device), softmax)
            if place not in scores:
                scores[place] = found.new_full((*k.shape[:2], ids.shape[1]), -torch.inf)
            scores[place][:, :, start : start + found.shape[2]].clamp_(min=found)  # layers that share keys all count

    console = Console(stderr=True)
    is_shown = console.is_terminal if progress is None else progress
    starts = range(first, ids.shape[1], size)
    for start in track(starts, "Scoring", console=console, transient=True, disable=not is_shown):
        fed, positions = ids[:, max(start - LEAD, 0) : start + size], torch.arange(start, start + size, device=device)
        scored = torch.where(positions < lengths, positions, -1)[:, : ids.shape[1] - start]
        scoring = ScoringCache(cache, functools.partial(note, start, fed >= 0, scored))
        positions = lengths + torch.arange(fed.shape[1], device=device)
        info.decoder(input_ids=fed.clamp(min=0), position_ids=positions, use_cache=True, **{CACHE: scoring})
    return [compression.by_slot(cache.core[place], scores.pop(place), first) for place in places]


class Ranking:
    """Ranks each layer's [batch, heads, slots] log-scores, which are +inf for a protected token and -inf for none."""

    def __init__(self, scores: Sequence[Tensor]) -> None:
        device, self.heads = scores[0].device, [x.shape[1] for x in scores]
        starts = np.cumsum([0, *self.heads])
        # For each sequence: the head of each token that may go, the best first; and each head's protected tokens.
        self.ranked, self.protected = [], []
        for row in zip(*scores, strict=True):
            levels, owners = [], []
            for start, x in zip(starts, row, strict=False):
                levels.append(_level(x)[is_open := x.isfinite()].to(device))
                owners.append((is_open.nonzero()[:, 0] + start).to(device, torch.int32))
            self.ranked.append(torch.cat(owners)[torch.cat(levels).argsort(descending=True, stable=True)])
            self.protected.append(torch.cat([x.isposinf().sum(1).cpu() for x in row]))

    def counts(self, share: float, lengths: Sequence[int]) -> list[np.ndarray]:
        """Return each layer's [batch, heads] tokens, if a sequence keeps this share of those that it has seen."""
        heads, rows = sum(self.heads), []
        for ranked, protected, length in zip(self.ranked, self.protected, lengths, strict=True):
            chosen = ranked[: max(int(share * heads * length) - int(protected.sum()), 0)]
            rows.append(protected + torch.bincount(chosen, minlength=heads).cpu())
        return np.split(torch.stack(rows).numpy(), np.cumsum(self.heads)[:-1], 1)


def _level(scores: Tensor) -> Tensor:
    """Make one layer's [heads, slots] scores comparable with the others'. The order within a head stays."""
    if not (is_open := scores.isfinite()).any():
        return scores
    floored = torch.where(is_open, scores.clamp(min=-30), -torch.inf)
    means = floored.logsumexp(1, keepdim=True) - is_open.sum(1, keepdim=True).log()
    levelled = floored - HEAD_POWER * means
    ordered = levelled[is_open].sort().values
    return torch.where(is_open, levelled - LAYER_POWER * ordered[int(QUANTILE * len(ordered))], scores)
