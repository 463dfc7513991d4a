"""Put the tokens of a user's own cache, such as a prepared document, into the prefix store."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...errors import CacheError
from ...layer import KVLayer
from ..cache import ModelCache
from ..model import fingerprint
from . import entry, keys
from .entry import Source
from .index import ID, common_length, packed
from .manager import PrefixCache

# A prompt that has so many tokens from the middle of a document was meant to go on from it.
PASSAGE = 32


@torch.no_grad()
def seed(store: PrefixCache, empty: ModelCache, cache: object) -> bytes:
    """Store a copy of `cache`'s one sequence, for the calls whose caches are like `empty`. Return its packed ids."""
    if not isinstance(cache, ModelCache):
        raise CacheError(f"seed takes a cache from kvfold.load or for_model, not {type(cache).__name__}.")
    state, history, current = cache.state, cache.state.history, empty.state.origin.current()
    state.require_clear()
    if not state.padded_length or cache.batch > 1 or not state.real(1, "cpu").all():
        raise CacheError("seed takes a cache that holds one sequence, without padding.")
    if cause := fingerprint.difference(current, state.origin.fingerprint):
        raise CacheError(f"seed takes a cache that this model wrote, but {cause}.")
    # Under a memory limit, a call goes on from any setting that is as faithful as its own.
    known = [] if empty.state.chooser is None else empty.state.chooser.known_plans().values()
    layers = next((x for _, x in known if _difference(cache, x) is None), empty.state.layers)
    if cause := _difference(cache, layers):
        raise CacheError(cause)
    ids, media = history.read(1, state.padded_length)[0], [x.digest for x in history.media] or [""]
    if ids.min() < 0:
        raise CacheError("seed needs the cache's ids. Fill it from ids, or save it with save(path, input_ids).")
    if len(media) > 1 or media[0] is None:
        raise CacheError("seed needs all of a cache's images or sounds to have been read whole, in one pass.")
    if cause := state.origin.fingerprint.unknown:
        raise CacheError(f"No other call can go on from this cache: kvfold cannot know the effect of {cause}.")
    if history.reusable is not None:
        raise CacheError(f"No other call can go on from this cache: {history.reusable[1]}.")
    written_under = replace(current, conditions=state.origin.fingerprint.conditions)
    key = written_under.digest(media[0] or None, keys.settings_of(layers))
    store.add(entry.take(cache, 0, key, packed(ids)).sharing([]), Source(cache, 0))
    return packed(ids)


def warn_of_missed(seeds: Iterable[bytes], cache: ModelCache) -> None:
    """Tell the caller if a call has read a seeded document again, because its prompt began in another way."""
    for document in seeds:
        if 2 * cache.reused_tokens >= (length := len(document) // ID.itemsize) or length < 2 * PASSAGE:
            continue
        ids = packed(cache.state.history.read(cache.batch, cache.state.padded_length)[0])
        ids = ids[int(cache.state.real(cache.batch, "cpu")[0].long().argmax()) * ID.itemsize :]  # past the padding
        passage = document[length // 2 * ID.itemsize :][: PASSAGE * ID.itemsize]
        if (shared := common_length(document, ids)) < length and passage in ids:
            warnings.warn(
                f"The prompt parts from the seeded cache at token {shared:,}, so {length - cache.reused_tokens:,} of "
                "its tokens are computed again. Some chat templates insert today's date.",
                stacklevel=2,
            )


def _difference(cache: ModelCache, layers: Sequence[KVLayer]) -> str | None:
    """Say why the switch's layers could not take a cache's state, or return None."""
    for theirs, ours in zip(cache.core, layers, strict=True):
        found, wanted = _settings(theirs), _settings(ours)
        if theirs.is_compressed:
            if ours.offload:
                return "A compressed cache cannot seed a switch that offloads."
            del wanted["window"]  # compressing drops one that is as long as the model's context
        if theirs.prefill is None:  # a text that was read densely serves any call
            del wanted["prefill"]
        for name, x in wanted.items():
            if found[name] != x:
                return (
                    f"The cache's {name} is {found[name]}, and the switch's is {x}. Give enable the cache's settings."
                )
    return None


def _settings(layer: KVLayer) -> dict[str, Any]:
    geometry = layer.layout.geometry
    return {
        "format": layer.format,
        "policy": layer.policy,
        "prefill": layer.prefill,
        "head_budgets": layer.head_budgets,
        "token_major": layer.layout.token_major,
        "window": geometry.window and (geometry.window, geometry.pinned, geometry.max_slots),
    }
