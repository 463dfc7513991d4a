"""The tokens that a video layer has stored."""

import torch
from torch import Tensor

from ..errors import CacheError
from ..layer import KVLayer
from ..ops.state import LENGTH
from ..policies.tokens import Queries, Tokens


class History(KVLayer):
    """A `KVLayer` whose rows are all of one length, which the host knows."""

    def slots(self, count: int) -> tuple[Tensor, Tensor]:
        """Views of an exact layer's first slots."""
        state = self._state
        return state.k.codes[:, :, :count], state.v.codes[:, :, :count]

    def overwrite(self, position: int, k: Tensor, v: Tensor) -> None:
        """Replace held tokens of an exact layer. They may straddle the end of the sinks, and that of the ring."""
        pinned, capacity, done = self._shape.pinned, self.capacity, 0
        while done < k.shape[2]:
            slot = position + done
            if slot >= capacity:
                slot = pinned + (slot - pinned) % (capacity - pinned)
            count = min(k.shape[2] - done, capacity - slot)
            for target, x in zip(self.slots(capacity), (k, v), strict=True):
                target[:, :, slot : slot + count] = x[:, :, done : done + count]
            done += count

    def numbering(self, count: int, gap: int) -> Tensor:
        """The int32 positions of the first `count` tokens held, when `gap` tokens after the sinks are gone."""
        positions = torch.arange(count, dtype=torch.int32, device=self._require_held("read").device)
        if gap:
            positions[self._shape.pinned :].add_(gap)
        return positions

    def decode(self, count: int, gap: int, spare: int) -> tuple[Tensor, Tensor]:
        """Copies of those tokens, and then `spare` slots to fill."""
        (spec, batch, dtype, _), positions = self._require_held("read"), self.numbering(count + spare, gap)
        positions[count:].fill_(-1)
        return self._ops.unpack(self._state, spec, positions.expand(batch, -1), dtype)  # type: ignore[no-any-return]

    def candidates(self, positions: Tensor, q: Tensor, scale: float) -> Tokens:
        """The first tokens, as a policy sees them, with queries that see them all."""
        (spec, batch, dtype, _), count = self._require_held("read"), positions.shape[2]

        def side(is_key: bool) -> Tensor:
            if self.format.name == "exact":
                return self.slots(count)[0 if is_key else 1]
            index = self.numbering(count, 0).expand(batch, -1)
            return self._ops.unpack_side(self._state, spec, index, dtype, is_key)  # type: ignore[no-any-return]

        queries = Queries(q, positions.new_zeros(batch, q.shape[2]), scale)
        return Tokens(self._ops, side, positions, queries, None, None)

    def keep(self, picks: Tensor) -> None:
        """Leave only the [batch, heads, count] rising slots, moved to the front."""
        state, count = self._state, picks.shape[2]
        self._ops.compact(state, state, self._require_held("keep").spec, picks)
        state.counters[:, :, LENGTH] = count
        self._range[:] = count, count

    def adopt(self, saved: KVLayer, length: int) -> None:
        """Take the tensors of a loaded layer, whose rows must have this length and never have been cropped."""
        if type(saved) is not KVLayer or (saved.format, saved.layout, saved.policy) != (self.format, self.layout, None):
            raise ValueError("its history does not match its chunks")
        counters = torch.zeros(3) if saved._held is None else saved._state.counters
        if (counters != counters.new_tensor([length, 0, 0])).any():
            raise ValueError("its counters do not match its chunks")
        self._become(saved)  # type: ignore[arg-type]

    def _require_convertible(self) -> None:
        """`kvfold.convert` finds this layer inside its `ChunkLayer`, which would go on reading it as it was."""
        raise CacheError("A video cache cannot be converted. Make its ChunkLayers with the format that you want.")
