"""A layer that caches latents. Counting, growing, paging, cropping and saving are `KVLayer`'s."""

from types import ModuleType
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor

from .. import ops
from ..errors import CacheError
from ..eviction.schedule import Schedule
from ..formats import Format
from ..layer import KVLayer, buffers, checks, padding
from ..layer.storage import Held
from ..layouts import Layout
from ..ops.addresses import chunk_positions, in_pool, taken
from ..ops.state import LENGTH, Bounds, Chunk, Spec, State
from ..policies import Policy
from . import dispatch, operators
from .record import Record


class LatentLayer(KVLayer):
    """Its one head's keys are latents, and its values their rope parts. Both lie in one record, in `key_codes`.

    Queries are absorbed ones, as wide as the two together, and the output is as wide as a latent.
    """

    is_latent = True

    def _configure(
        self, format: Format, layout: Layout, policy: Policy | None, earlier: Schedule | None = None
    ) -> None:
        if format.name not in ("exact", "fp8"):
            raise CacheError(f'A latent cache has the formats "exact" and "fp8", not {format.name!r}.')
        if policy is not None or layout.geometry.window:
            raise CacheError("A latent cache keeps every token: it takes no policy and no window.")
        dispatch.require_backend(self._backend)
        super()._configure(format, layout, None)
        self._stored_as = Format(format.name, sinks=0, recent=0)

    @property
    def backend(self) -> str | None:
        return self._backend if self._held is None else dispatch.choose(self._backend, self._held.device)

    def _spec(self, heads: int, key_dim: int, value_dim: int) -> Spec:
        return super()._spec(heads, key_dim, value_dim)._replace(calibrated=False)

    def _require_shape(self, batch: int, heads: int, key_dim: int, value_dim: int) -> None:
        if heads != 1 or not (batch and key_dim and value_dim):
            raise CacheError(
                f"A latent cache takes one head of latents and one of rope values, not {batch} rows of {heads} heads "
                f"of sizes {key_dim} and {value_dim}."
            )

    def _describe_tokens(self, held: Held, batch: int, slots: int) -> buffers.Description:
        tensors, record = buffers.describe(held.spec, batch, slots, held.dtype), _record(held.spec)
        width, dtype = (record.width, held.dtype) if self._format.name == "exact" else (record.nbytes, torch.uint8)
        records = tensors["key_codes"][0][:3]
        return {
            "counters": tensors["counters"],
            "key_codes": ((*records, width), dtype),
            "value_codes": ((*records, 0), dtype),
        }

    @property
    def _ops(self) -> ModuleType:
        return cast(ModuleType, _Records(self._backend))

    def attend_eagerly(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, valid: Tensor | None,
        scale: float | None, softcap: float | None, sink_logits: Tensor | None, write_kv: bool,
    ) -> Tensor:  # fmt: skip
        """Stores first, so a token sees its own record."""
        if not write_kv or softcap is not None or sink_logits is not None:
            raise CacheError("A latent layer attends only for its model. Load the file with kvfold.load(path, model).")
        k, v, valid, held = self._accept(k, v, valid)
        spec, record = held.spec, _record(held.spec)
        q = checks.heads_first("q", q, 2)
        # Under autocast, queries may differ from the latents in dtype.
        absorbed = held._replace(spec=spec._replace(k=spec.k._replace(dim=record.width)), dtype=q.dtype)
        checks.queries(q, absorbed, k.shape[2])
        scale = checks.softmax(q, scale, None, None).scale
        with ops.running_on(held.device):
            chunk = padding.compact(q, k, v, valid)
            assert chunk.q is not None
            self._reserve(held, chunk)
            self._store(held, chunk)
            state = self._state
            cache, table = self._live_pages(state, spec)
            counts = None if chunk.counts is None else chunk.counts.int()
            out, _ = operators.decode(
                chunk.q.transpose(1, 2), cache, record, table, state.lengths[:, 0], scale,
                counts=counts, backend=self._backend,
            )  # fmt: skip
        return padding.spread(out.transpose(1, 2), valid)

    def _live_pages(self, state: State, spec: Spec) -> tuple[Tensor, Tensor | None]:
        """The cache and its block table, cut to the longest row: the reference decodes all that it is given."""
        pages, longest = _pages(state, spec), max(self._bounds().longest, 1)
        if state.paging is not None:
            return pages, state.paging.table[:, 1 : 1 - -longest // spec.page]
        # Cut rows are unevenly spaced pages, and a kernel would be compiled for each of their sizes.
        return pages if self.backend == "triton" else pages[:, :longest], None

    def _update(self, k: Tensor, v: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        keys, values, mask = super()._update(k, v, valid)
        if not values.shape[3]:  # views of an exact layer's slots, which are whole records
            keys, values = keys[..., : k.shape[3]], keys[..., k.shape[3] :]
        return keys, values, mask

    def _copy_tokens_to(self, new: Self) -> None:
        """There are no statistics to carry over, and no gaps."""
        k, v, positions = self.read()
        new.append(k, v, positions[:, 0] >= 0)


class _Records(NamedTuple):
    """The two operations of a back end that the rest of `KVLayer` calls."""

    backend: str | None

    def store(self, state: State, spec: Spec, chunk: Chunk, bounds: Bounds) -> None:
        assert chunk.k is not None and chunk.v is not None
        counts = taken(state, chunk, chunk.k.shape[2], bounds)
        slots = _slots(state, spec, chunk_positions(state.lengths, chunk.k.shape[2], counts[:, 0]))
        latent, rope = chunk.k.flatten(0, 2), chunk.v.flatten(0, 2)
        operators.store(_pages(state, spec), _record(spec), latent, rope, slots, backend=self.backend)
        state.counters[:, :, LENGTH] += counts

    def unpack(self, state: State, spec: Spec, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        x = operators.dequantize(_pages(state, spec), _record(spec), _slots(state, spec, positions), self.backend)
        x = x.unflatten(0, positions.shape)[:, None].to(dtype)
        return x[..., : spec.k.dim], x[..., spec.k.dim :]


def _record(spec: Spec) -> Record:
    return Record(spec.k.dim, spec.v.dim)


def _pages(state: State, spec: Spec) -> Tensor:
    """[pages, slots, width]. Without a pool, each row is a page."""
    return state.k.codes[:, 0] if state.paging is None else state.k.codes[0, 0].unflatten(0, (-1, spec.page))


def _slots(state: State, spec: Spec, positions: Tensor) -> Tensor:
    if state.paging is not None:
        return in_pool(positions, state, spec).flatten()
    starts = torch.arange(len(positions), device=positions.device)[:, None] * state.capacity
    return torch.where(positions < 0, -1, starts + positions).flatten()
