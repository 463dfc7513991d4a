"""Put the tokens of a user's own cache, such as a prepared document, into the prefix store."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...errors import CacheError
from ...layer import KVLayer
from ..cache import ModelCache
from ..model import fingerprint
from . import entry, keys
from .entry import Source
from .index import packed
from .manager import PrefixCache


@torch.no_grad()
def seed(store: PrefixCache, empty: ModelCache, cache: object) -> None:
    """Store a copy of `cache`'s one sequence, for the calls whose caches are like `empty`."""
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
