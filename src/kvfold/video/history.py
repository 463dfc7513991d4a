"""What video asks of a `KVLayer` beyond its public calls. Its rows are all of one length, which the host knows."""

import torch
from torch import Tensor

from .. import checks
from ..errors import CacheError
from ..layer import KVLayer
from ..ops.state import LENGTH
from ..policies.tokens import Queries, Tokens
from ..storage import Held


def held(layer: KVLayer) -> Held | None:
    return layer._held


def settings(layer: KVLayer) -> tuple[object, ...]:
    return layer.format, layer.layout, layer.policy, layer._token_axis


def is_whole(layer: KVLayer, length: int) -> bool:
    """Whether every row has this length, and was never cropped. It waits for the device."""
    counters = layer._state.counters
    return bool((counters == counters.new_tensor([length, 0, 0])).all())


def fit(layer: KVLayer, k: Tensor, v: Tensor, is_empty: bool) -> Held:
    """What these tokens ask for. The layer cannot judge alone: it is empty while the first chunk is active."""
    wanted = layer._fit(k.shape[0], k.shape[1], k.shape[3], v.shape[3], k)
    if not is_empty and layer._held is not None and wanted != layer._held:
        raise CacheError(checks.mismatch(layer._held, wanted))
    return wanted


def slots(layer: KVLayer, count: int) -> tuple[Tensor, Tensor]:
    """Views of an exact layer's first slots."""
    state = layer._state
    return state.k.codes[:, :, :count], state.v.codes[:, :, :count]


def overwrite(layer: KVLayer, position: int, k: Tensor, v: Tensor) -> None:
    """Replace held tokens of an exact layer. They may straddle the end of the sinks, and that of the ring."""
    assert layer._held is not None
    pinned, capacity, done = layer._held.spec.pinned, layer.capacity, 0
    while done < k.shape[2]:
        slot = position + done
        if slot >= capacity:
            slot = pinned + (slot - pinned) % (capacity - pinned)
        count = min(k.shape[2] - done, capacity - slot)
        for target, x in zip(slots(layer, capacity), (k, v), strict=True):
            target[:, :, slot : slot + count] = x[:, :, done : done + count]
        done += count


def decode(layer: KVLayer, count: int, gap: int, spare: int) -> tuple[Tensor, Tensor]:
    """Copies of `count` tokens in time order, and then `spare` slots to fill. `gap` tokens after the sinks are gone."""
    assert layer._held is not None
    spec, batch, dtype, device = layer._held
    index = torch.arange(count + spare, dtype=torch.int32, device=device)
    if gap:
        index[spec.pinned :] += gap
    index[count:] = -1
    return layer._ops.unpack(layer._state, spec, index.expand(batch, -1), dtype)  # type: ignore[no-any-return]


def candidates(layer: KVLayer, positions: Tensor, q: Tensor, scale: float) -> Tokens:
    """The first tokens, as a policy sees them, with queries that see them all."""
    assert layer._held is not None
    (spec, batch, dtype, device), count = layer._held, positions.shape[2]

    def side(is_key: bool) -> Tensor:
        if layer.format.name == "exact":
            return slots(layer, count)[0 if is_key else 1]
        index = torch.arange(count, dtype=torch.int32, device=device).expand(batch, -1)
        return layer._ops.unpack_side(layer._state, spec, index, dtype, is_key)  # type: ignore[no-any-return]

    queries = Queries(q, positions.new_zeros(batch, q.shape[2]), scale)
    return Tokens(layer._ops, side, positions, queries, None, None)


def keep(layer: KVLayer, picks: Tensor) -> None:
    """Leave only the [batch, heads, count] rising slots, moved to the front."""
    assert layer._held is not None
    state, count = layer._state, picks.shape[2]
    layer._ops.compact(state, state, layer._held.spec, picks)
    state.counters[:, :, LENGTH] = count
    layer._range[:] = count, count
