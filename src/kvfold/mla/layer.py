"""A layer that caches latents. Counting, growing, paging, cropping and saving are `KVLayer`'s."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..errors import CacheError
from ..formats import Format
from ..layer import KVLayer, LayerKind, LayerSpec
from ..layouts import Geometry, Layout
from ..ops import Backend
from ..ops.addresses import lengths_of, locate, run_of, taken
from ..ops.pages import Fields
from ..ops.state import EXACT, Attended, Bounds, Chunk, Sequences, Softmax, Spec, Storage
from ..policies import Policy
from . import dispatch, operators
from .record import Record, fields


class LatentKind(LayerKind):
    """The one head's keys are latents, and its values their rope parts. Both lie in one record, in `key_codes`.

    Queries are absorbed ones, as wide as the two together, and the output is as wide as a latent.
    """

    has_vectors = False

    def stored_format(self, format: Format, layout: Layout, policy: Policy | None, backend: str | None) -> Format:
        if format.name not in ("exact", "fp8"):
            raise CacheError(f'A latent cache has the formats "exact" and "fp8", not {format.name!r}.')
        if policy is not None or layout.geometry.window:
            raise CacheError("A latent cache keeps every token: it takes no policy and no window.")
        dispatch.require_backend(backend)
        return Format(format.name, sinks=0, recent=0)

    def require_shape(self, batch: int, heads: int, key_dim: int, value_dim: int) -> None:
        if heads != 1 or not (batch and key_dim and value_dim):
            raise CacheError(
                f"A latent cache takes one head of latents and one of rope values, not {batch} rows of {heads} heads "
                f"of sizes {key_dim} and {value_dim}."
            )

    def spec(
        self, format: Format, geometry: Geometry, token_major: bool, heads: int, key_dim: int, value_dim: int
    ) -> Spec:
        return super().spec(format, geometry, token_major, heads, key_dim, value_dim)._replace(calibrated=False)

    def fields(self, spec: LayerSpec) -> Fields:
        record = _record(spec.kv)
        width, dtype = (record.width, spec.dtype) if spec.kv.k.kind == EXACT else (record.nbytes, torch.uint8)
        return {"key_codes": (width, dtype), "value_codes": (0, dtype)}

    def require_queries(self, q: Tensor, spec: LayerSpec, tokens: int, is_plain: bool = True) -> None:
        if not is_plain:
            raise CacheError("A latent layer attends only for its model. Load the file with kvfold.load(path, model).")
        absorbed = spec.kv._replace(k=spec.kv.k._replace(dim=_record(spec.kv).width))
        # Under autocast, queries may differ from the latents in dtype.
        super().require_queries(q, spec._replace(kv=absorbed, dtype=q.dtype), tokens)

    def backend_name(self, requested: str | None, device: torch.device, is_tracked: bool) -> str:
        return dispatch.choose(requested, device)

    def operations(self, name: str) -> Backend:
        return cast(Backend, _Records(name))

    @staticmethod
    def attend(
        backend: Backend, storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, bounds: Bounds,
        write_kv: bool, sparsity: object,
    ) -> Attended:  # fmt: skip
        """Stores first, so a token sees its own record."""
        assert chunk.q is not None and write_kv
        backend.store(storage, sequences, chunk, bounds)
        name, pages, table = cast(_Records, backend).name, storage.k.codes[:, 0], sequences.table
        # Cut to the longest sequence, since the reference decodes all that it is given. For the kernels, cut rows
        # would be unevenly spaced pages, and one would be compiled for each of their sizes.
        longest = bounds.longest + chunk.tokens
        if table is not None:
            table = table[:, 0, : -(-longest // pages.shape[1])]
        elif name != "triton":
            pages = pages[:, :longest]
        out, lse = operators.decode(
            chunk.q.transpose(1, 2), pages, _record(storage.spec), table, sequences.lengths[:, 0], softmax.scale,
            counts=None if chunk.counts is None else chunk.counts.int(), backend=name,
        )  # fmt: skip
        return Attended(out.transpose(1, 2), lse)


class LatentLayer(KVLayer):
    kind = LatentKind()
    is_latent = True


def read_field(layer: KVLayer, tokens: int, name: str, first: int = 0) -> Tensor:
    """Return one of the `Fields` of each row's first `tokens` slots, from channel `first`. Empty ones have anything."""
    storage, sequences = layer.store.view()
    x = getattr(fields(storage.k.codes[:, 0], _record(storage.spec)), name)[..., first:]
    if sequences.table is not None:
        x = x[sequences.table[:, 0, : -(-tokens // x.shape[1])].clamp(0, len(x) - 1)].flatten(1, 2)
    return x[:, :tokens]  # type: ignore[no-any-return]


def attend_picks(layer: KVLayer, q: Tensor, positions: Tensor, scale: float, sink_logits: Tensor | None) -> Tensor:
    """Attend the stored `positions` [batch, tokens, topk], but for -1, with absorbed `q` [batch, tokens, heads, width].

    Rope channels past the queries' width are left out.
    """
    storage, sequences = layer.store.view()
    record = Record(storage.spec.k.dim, q.shape[3] - storage.spec.k.dim)
    pages = storage.k.codes[:, 0, :, : record.width if storage.spec.k.kind == EXACT else record.nbytes]
    slots = _slots(storage, sequences, positions.flatten(1)[:, None]).view_as(positions)
    return operators.decode_sparse(q, [pages], record, [slots], [None], scale, sink_logits, layer.backend)[0]


class _Records(NamedTuple):
    """The two operations of a back end that a layer without a policy calls."""

    name: str

    def store(self, storage: Storage, sequences: Sequences, chunk: Chunk, bounds: Bounds) -> None:
        assert chunk.k is not None and chunk.v is not None
        counts = taken(sequences, chunk, bounds)
        slots = _slots(storage, sequences, run_of(lengths_of(sequences), chunk.tokens, counts))
        latent, rope = chunk.k.flatten(0, 2), chunk.v.flatten(0, 2)
        operators.store(storage.k.codes[:, 0], _record(storage.spec), latent, rope, slots, backend=self.name)
        sequences.lengths.add_(counts[..., 0])

    def unpack(
        self, storage: Storage, sequences: Sequences, positions: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        slots, record = _slots(storage, sequences, positions), _record(storage.spec)
        x = operators.dequantize(storage.k.codes[:, 0], record, slots, self.name)
        x = x.unflatten(0, positions.shape).to(dtype)
        return x[..., : record.latent], x[..., record.latent :]


def _record(spec: Spec) -> Record:
    return Record(spec.k.dim, spec.v.dim)


def _slots(storage: Storage, sequences: Sequences, positions: Tensor) -> Tensor:
    """Counted across pages."""
    pages, slots = locate(positions, storage, sequences)
    if pages is None:
        pages = torch.arange(len(positions), device=positions.device)[:, None, None]
    return torch.where(slots < 0, -1, pages.long() * storage.k.codes.shape[2] + slots).flatten()
