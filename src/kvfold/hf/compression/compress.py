"""`kvfold.compress`: shrink a cache that has read a document, before any question is known."""

import bisect
import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ...errors import CacheError
from ...io.sizes import byte_count
from ...layer import compression
from ...layer.out_of_memory import explaining_out_of_memory
from ..cache.model_cache import ModelCache
from ..model import fingerprint, recurrent
from ..model.config import ModelInfo
from . import kvzip

# `max_bytes` is met to one part in this many of the tokens.
STEPS = 2**14
NO_MEMORY = (
    "There is no memory to compress the cache, which takes the old and the new one at once. "
    "Keep less, or read the document into a cache that has max_bytes."
)
_log = logging.getLogger("kvfold")


def compress(
    model: nn.Module, cache: ModelCache, keep: float | None = None, *, max_bytes: int | str | None = None,
    progress: bool | None = None,
) -> None:  # fmt: skip
    """Keep the tokens that the model needs in order to repeat what the cache has read, and free the others. In place.

    ```python
    cache = kvfold.for_model(model, "int4")
    kvfold.generate(model, ids, past_key_values=cache, max_new_tokens=1)  # reads the document
    kvfold.compress(model, cache, keep=0.35)
    ```

    `keep` is the share of each row's tokens that stays, over all heads and layers: some heads keep nearly all, and most
    keep few. With `max_bytes`, such as `"500MB"`, it keeps as many as leave `cache.nbytes` within that. The first 4 and
    newest 64 tokens always stay, and a sliding layer keeps its window. A cache that has a `max_bytes` of its own
    keeps fewer than `keep` where it must, to stay within that.

    It takes about two prefills, and shows its `progress` by default on a terminal. If it fails, the cache is as it was.
    """
    most = _limit(keep, max_bytes)
    info = ModelInfo(model)
    places = _compressible(info, cache)
    ids, layers = cached_ids(cache), [cache.core[place] for place in places]
    if (highest := int(ids.max())) >= (known := info.decoder.get_input_embeddings().num_embeddings):
        raise CacheError(f"The cache's ids run to {highest}, and the model knows 0 to {known - 1}.")
    lengths, others = (ids >= 0).sum(1).tolist(), cache.nbytes - sum(layer.nbytes for layer in layers)

    def nbytes(counts: Sequence[np.ndarray]) -> int:
        return int(others + sum(map(compression.nbytes_keeping, layers, counts)))

    heads = [layer.store.require_spec("compress").kv.heads for layer in layers]
    least = [
        np.minimum(lengths, sum(compression.protected(x)))[:, None].repeat(n, 1)
        for x, n in zip(layers, heads, strict=True)
    ]
    _require_room(keep, most, least, nbytes, max(lengths))

    def fits(counts: Sequence[np.ndarray]) -> bool:
        return (not most or nbytes(counts) <= most) and _is_within_own_limit(cache, places, counts)

    if not fits(least):
        raise CacheError(
            "The cache's own max_bytes has no room for the pages and positions of a compressed one. "
            "Raise it, or compress a longer text."
        )
    with explaining_out_of_memory(lambda: NO_MEMORY):
        scores = kvzip.score(info, cache, ids, places, progress)
        ranking = kvzip.Ranking(scores)
        if not fits(counts := ranking.counts(keep or 1, lengths)):
            share = largest_share(lambda x: fits(ranking.counts(x, lengths)), keep or 1)
            counts = ranking.counts(share, lengths)
            if keep is not None:
                _log.warning(f"kvfold keeps {share:.3f}, not {keep:g}, to stay within max_bytes.")
        compression.require_pages(layers, counts)
        commits = list(map(compression.plan_compression, layers, scores, counts))
    with cache.transaction():
        cache.core.commit(commits)
        cache.note_new_stores()


def largest_share(fits: Callable[[float], bool], most: float = 1) -> float:
    """Return the largest share of the tokens, up to `most`, that `fits`; or else 0."""
    return max(bisect.bisect(range(int(most * STEPS) + 1), False, key=lambda n: not fits(n / STEPS)) - 1, 0) / STEPS


def _is_within_own_limit(cache: ModelCache, places: list[int], counts: Sequence[np.ndarray]) -> bool:
    """Tell whether the `max_bytes` of `for_model` would still hold. Positions and pages can outweigh a few tokens."""
    if (state := cache.state).max_bytes is None:
        return True
    tokens, by_place = state.max_tokens or state.padded_length, dict(zip(places, counts, strict=True))
    own = [by_place.get(place) for place in range(len(state.layers))]
    row = compression.row_bytes_at(state.layers, own, state.padded_length, tokens)
    row += recurrent.nbytes(cache.recurrent_layers) // cache.batch + tokens
    return row * (state.max_batch or cache.batch) <= state.max_bytes


def _limit(keep: object, max_bytes: int | str | None) -> int:
    if (keep is None) == (max_bytes is None):
        raise CacheError("compress takes either keep, a share of the tokens such as 0.35, or max_bytes.")
    if max_bytes is not None:
        return byte_count("max_bytes", max_bytes)
    if isinstance(keep, bool) or not isinstance(keep, int | float) or not 0 < keep <= 1:
        raise CacheError(f"keep must be a share of the tokens, above 0 and up to 1, such as 0.35, not {keep!r}.")
    return 0


def _compressible(info: ModelInfo, cache: ModelCache) -> list[int]:
    """Refuse a cache that cannot be compressed. Return the places of the layers that keep every token."""
    if not isinstance(cache, ModelCache):
        raise CacheError(f"compress takes a decoder's cache from for_model or load, not {type(cache).__name__}.")
    cache.state.require_clear()
    if not cache.state.padded_length:
        raise CacheError("The cache is empty. Run the model on the document first.")
    if cache.state.config is not info.decoder.config:
        raise CacheError("The cache was made for another model. Pass the one that for_model or load was given.")
    cache.state.origin.bind(info.model, info.decoder)
    if cause := fingerprint.difference(cache.state.origin.current(), cache.state.origin.fingerprint):
        raise CacheError(f"The cache was written by another model: {cause}.")
    if info.keeps_every_token:
        raise CacheError("A latent cache, or a model with an indexer or its own attention, keeps every token.")
    if any(layer.offload for layer in cache.core):
        raise CacheError("An offloaded cache keeps every token. Read the document into one without offload.")
    if any(layer.policy is not None for layer in cache.core):
        raise CacheError("The cache has a policy, which evicts already. Read the document into one that has none.")
    places = [place for place, layer in enumerate(cache.core) if not info.slides(layer.layout.geometry.window)]
    if not places:
        raise CacheError("Every layer keeps a window, so there is nothing to compress.")
    return places


def cached_ids(cache: ModelCache, prompts: Tensor | None = None) -> Tensor:
    """Return the cached text as [batch, tokens]: each sequence's real ids, and then -1.

    The history gets a pass's ids only at its end, so between its chunks they come from its `prompts`.
    """
    state, batch = cache.state, cache.batch
    entries, real = cache.state.history.read(batch, state.padded_length), state.real(batch, "cpu")
    if prompts is not None and (known := state.history.length) < state.padded_length <= prompts.shape[1]:
        newer = prompts[:, known : state.padded_length].cpu().repeat_interleave(batch // len(prompts), 0)
        entries = torch.cat([entries[:, :known], newer], 1)
    if cache.state.history.media or (entries[real] < 0).any():
        raise CacheError(
            "compress feeds the model the cached tokens again, and some of their ids are unknown: they came as "
            "embeddings or images, or from a file that was saved without input_ids. "
            "Read the text's ids into a new cache."
        )
    rows = [row[is_real] for row, is_real in zip(entries, real, strict=True)]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)


def _require_room(
    keep: float | None, most: int, least: list[np.ndarray], nbytes: Callable[[list[np.ndarray]], int], longest: int
) -> None:
    """Refuse a limit below `least`, the protected tokens of each layer's heads."""
    share = float(np.concatenate(least, 1).mean(1).max()) / max(longest, 1)
    if keep is not None and keep < share:
        raise CacheError(
            f"keep={keep} cannot hold the first and newest tokens, which are protected. "
            f"The least that would do for {longest:,} tokens is {np.ceil(share * 1000) / 1000:g}."
        )
    if keep is None and most < nbytes(least):
        raise CacheError(
            f"max_bytes={most:,} cannot hold the first and newest tokens, which are protected. "
            f"The least that would do is {nbytes(least):,}."
        )
