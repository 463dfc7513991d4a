"""Compress a prompt while it is being read, whenever its cache reaches a memory limit.

Each time, the tokens that have come since the last are scored by repeating them, as in `compress`. They keep the share
that will leave room for the same share of the rest of the prompt, and for its last chunk and the answer in full.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...errors import CacheError
from ...layer import KVLayer, compression
from ..cache.model_cache import ModelCache
from ..model.config import ModelInfo
from . import kvzip
from .compress import cached_ids, largest_share

# If the new tokens would keep less than this much of the older ones' share, all of them are scored again.
FAIR = 0.75
# That takes two prefills of the whole text, so it then frees this many more chunks, for the turns to come.
SPARE_CHUNKS = 2


class Outlook(NamedTuple):
    """What a row has yet to take, in tokens."""

    compressible: int  # of the prompt, which will be compressed in their turn
    whole: int  # the prompt's last chunk, the answer, and the next turn
    chunk: int


def make_room(info: ModelInfo, cache: ModelCache, row_bytes: int, outlook: Outlook) -> bool:
    """Compress the cache so that each row's layers will stay within `row_bytes`. Return False if it cannot."""
    try:
        ids, seen = cached_ids(cache, cache.state.planned_ids), cache.state.padded_length
        kvzip.chunk_size(info, ids.shape[1])
    except CacheError:  # there are no ids to repeat, or no positions for them
        return False
    places = [place for place, layer in enumerate(cache.core) if not info.slides(layer.layout.geometry.window)]
    layers, lengths = [cache.core[place] for place in places], (ids >= 0).sum(1).numpy()

    def fits(counts: Sequence[np.ndarray], share: float, spare: int = 0) -> bool:
        by_place, added = dict(zip(places, counts, strict=True)), int(share * outlook.compressible) + outlook.whole
        own = [by_place.get(place) for place in range(len(cache.core))]
        return compression.row_bytes_at(cache.state.layers, own, seen, seen + added + spare) <= row_bytes

    held = [layer.store.view()[1].lengths.cpu().numpy() for layer in layers]
    if not fits([x.clip(max=sum(compression.protected(y))) for x, y in zip(held, layers, strict=True)], 0):
        return False
    new, spare = _unbroken(layers, lengths)[:, None], 0
    if first := int((lengths - new[:, 0]).min()):
        share = FAIR * float(np.concatenate([x - new for x in held], 1).mean()) / float((lengths - new[:, 0]).mean())
        if first == ids.shape[1] or not fits([x - ((1 - share) * new).astype(int) for x in held], share):
            first, spare = 0, SPARE_CHUNKS * outlook.chunk
    scores = kvzip.score(info, cache, ids, places, False if outlook.compressible else None, first)
    ranking = kvzip.Ranking(scores)
    share = largest_share(lambda x: fits(ranking.counts(x, lengths.tolist()), x, spare))
    counts = ranking.counts(share, lengths.tolist())
    # One layer at a time, since there is no room for a second cache.
    with cache.transaction():
        cache.note_new_stores()
        for layer, own, kept in zip(layers, scores, counts, strict=True):
            compression.plan_compression(layer, own, kept)()
    return True


def _unbroken(layers: Sequence[KVLayer], lengths: np.ndarray) -> np.ndarray:
    """Count each sequence's newest tokens that every head still has."""
    runs = [x.evictor.unbroken(x.store.view()[1].lengths).cpu().numpy() for x in layers if x.evictor is not None]
    return np.min([lengths, *runs], 0)
