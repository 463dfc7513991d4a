"""Turn a setting into a model's layers, measure what it would take, and choose the most faithful one that fits."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ..errors import CacheError
from ..formats import Format
from ..layer import KVLayer, Sparse, SparsePrefill, buffers
from ..layer.sparse_config import require_group
from ..layouts import Growable, Layout, Paged, Ring, Static, by_layer, window_pattern
from ..mla.layer import LatentLayer
from ..ops.sketch import MOST_GROUP, MOST_SLOTS
from ..policies import Auto, Policy, Streaming, require_policy
from .model.config import ModelInfo
from .model.profile import head_budgets
from .model.rope import require_renumberable

# By their measured KL, best first. fp8 takes the bytes of int8.
FORMATS = ("exact", "int8", "fp8", "k8v4", "int4", "k4v2")
LATENT_FORMATS = ("exact", "fp8")
SMALLEST_BUDGET = Policy.sinks + Policy.recent
# With fewer tokens, what an offloaded layer keeps on the GPU is about as large as its codes.
LEAST_OFFLOADED = 8192
WINDOW_SINKS = 4

FormatChoice = str | Format | Sequence[str | Format]
PolicyChoice = Policy | Sequence[Policy | None] | None
Shares = list[list[float]]  # a profile's, by layer and head


class Setting(NamedTuple):
    format: FormatChoice | None
    policy: PolicyChoice = None
    sparse: Sparse | None = None
    offload: bool = False
    prefill: SparsePrefill | None = None

    def __str__(self) -> str:
        name = "/".join(dict.fromkeys(x if isinstance(x, str) else x.name for x in _listed(self.format)))
        budgets = "/".join(dict.fromkeys(map(str, self.budgets)))
        name = f"{name} + {self.policy_name}({budgets})" if budgets else name
        if self.prefill:
            name += f" + SparsePrefill({'' if self.prefill == SparsePrefill() else self.prefill.budget})"
        return name + (f" + Sparse({self.sparse.budget or ''})" if self.sparse else "") + ", offloaded" * self.offload

    @property
    def budgets(self) -> list[int]:
        return [x.budget for x in _listed(self.policy)]

    @property
    def policy_name(self) -> str:
        return "/".join(dict.fromkeys(type(x).__name__ for x in _listed(self.policy)))


class Plan(NamedTuple):
    """A setting that has been chosen for a cache."""

    setting: Setting
    has_shares: bool  # whether the heads share a policy's budget as the profile says
    chunk: int = 0  # if the prompt is compressed as it is read, the most tokens of a pass

    def __str__(self) -> str:
        return f"{self.setting}{', compressed as it is read' * bool(self.chunk)}"

    def may_precede(self, other: "Plan") -> bool:
        """Tell whether tokens that were held under this plan are as good as `other` would have them."""
        ours, theirs = ((rank(x.setting)[0], bool(x.chunk), rank(x.setting), x.has_shares) for x in (self, other))
        return ours <= theirs


def _listed(setting: Any) -> list[Any]:
    return [x for x in (setting if isinstance(setting, list | tuple) else [setting]) if x is not None]


def make_layers(
    info: ModelInfo, setting: Setting, max_tokens: int | None,
    window: int | Sequence[int] | None = None, layout: Layout | None = None, backend: str | None = None,
    shares: Shares | None = None, shares_streaming: bool = True,
) -> list[KVLayer]:  # fmt: skip
    """Make an empty layer for each of the model's attention layers. The arguments are those of `for_model`.

    Without `shares_streaming`, a `Streaming` policy keeps the same window in every head, whatever the `shares`.
    """
    format, policy, sparse, offload, prefill = setting
    if (sparse or prefill) and info.always_delegates:
        name = "sparse" if sparse else "prefill"
        raise CacheError(f"The model does its own attention, which reads every token. Leave {name} out.")
    for heads, *_ in () if sparse is None or info.latent_modules else info.shapes:
        require_group(info.text.num_attention_heads, heads)
    count, (kind, usual) = len(info.windows), (LatentLayer, "fp8") if info.latent_modules else (KVLayer, "int8")
    formats: list[Any] = by_layer("formats", usual if format is None else format, count)
    given = by_layer("policies", policy, count)
    layouts = [
        _layout(own, info, max_tokens, asked, layout, bool(evicting or sparse or prefill))
        for own, asked, evicting in zip(info.windows, window_pattern(window, count), given, strict=True)
    ]
    for own in (x for x in given if x is not None):
        require_policy(own)
        if info.always_delegates:
            raise CacheError("The model does its own attention, which cannot follow eviction. Leave the policy out.")
    # A ring reads few tokens already, and evicts by itself.
    rings = [isinstance(x, Layout) and bool(x.geometry.window) for x in layouts]
    policies = [None if is_ring else own for is_ring, own in zip(rings, given, strict=True)]
    if info.index_layers and (sparse or prefill or any(given) or any(rings)):
        raise CacheError("The model's indexer picks among all tokens. Leave out policy, window, sparse and prefill.")
    context, capacity = info.context, layout.capacity if isinstance(layout, Static) else None
    sharing = [x if shares_streaming or not isinstance(x, Streaming) else None for x in policies]
    budgets = [None] * count if shares is None else head_budgets(shares, sharing, max_tokens, context, capacity)
    if info.decoder is not None and (renumbering := [x for x in given if x and x.renumbers]):
        for x in renumbering:
            if context is not None and x.budget + x.interval > context:
                raise CacheError(
                    f"renumber keeps a stream within the model's context of {context} tokens, so its budget can be at "
                    f"most {context - x.interval}, not {x.budget}."
                )
        require_renumberable(info.decoder, info.attention)
    layers = [
        kind(
            formats[i], layouts[i], policies[i], rotary=info.rotaries[i], backend=backend, index=info.attention[i],
            head_budgets=budgets[i], sparse=None if rings[i] else sparse, offload=offload and not rings[i],
            prefill=None if rings[i] else prefill,
        )
        for i in range(count - info.index_layers)
    ]  # fmt: skip
    for i in range(len(layers), count):
        layers.append(LatentLayer("exact", layouts[i], backend=index_backend(backend), index=info.attention[i]))
    if info.index_layers and any(layer.layout.geometry.page for layer in layers):
        raise CacheError("A pool's pages have one size, and the indexer's keys need another. Leave the layout out.")
    if len(paged := {layer.format.name for layer in layers if layer.layout.geometry.page}) > 1:
        raise CacheError(f"A pool's pages hold one format, not {' and '.join(sorted(paged))}. Leave the layout out.")
    if paged and info.is_indexed and len(set(info.shapes)) > 1:
        raise CacheError("A pool's pages have one size, but only some layers have an indexer. Leave the layout out.")
    return layers


def index_backend(backend: str | None) -> str | None:
    """Return the back end of an index layer, beside layers that were asked for `backend`."""
    return None if backend == "numba" else backend


def _layout(
    own: int | None, info: ModelInfo, max_tokens: int | None, window: int, layout: Layout | None, needs_past: bool
) -> Layout:
    """Choose a layer's layout, from the model's `own` window for it and the caller's `window` and `layout`."""
    if window and (own is None or window < own):
        return Ring(window, sinks=WINDOW_SINKS)
    if own is None:
        return layout or (Static(max_tokens) if max_tokens else Growable())
    if max_tokens is not None and max_tokens <= own:  # the window can never close
        return Static(max_tokens)
    # Some configs give a window as long as the context, which must not be allocated for a short prompt.
    if max_tokens is None and not info.slides(own):
        return Growable() if needs_past else Growable(own)
    return Ring(own)


def usual_settings(
    info: ModelInfo, budgets: Iterable[int] = (), sparse: Sparse | None = None, may_offload: bool = False
) -> list[Setting]:
    """List what the model can take: each format, the most faithful first; then `sparse`; then `Auto` at `budgets`."""
    settings = [Setting(format) for format in (LATENT_FORMATS if info.latent_modules else FORMATS)]
    settings += [Setting("int4", None, sparse, x) for x in (False, True)[: 1 + may_offload] if sparse]
    return settings + [Setting("int4", Auto(n)) for n in budgets if info.can_evict and n >= SMALLEST_BUDGET]


def can_draw(info: ModelInfo) -> bool:
    return info.can_evict and all(info.text.num_attention_heads <= MOST_GROUP * heads for heads, *_ in info.shapes)


def sparse_for(info: ModelInfo, tokens: int) -> Sparse | None:
    """Return the sparse setting with which sequences of this length are offloaded, or None if they cannot gain."""
    return Sparse() if can_draw(info) and LEAST_OFFLOADED <= tokens <= MOST_SLOTS else None


def rank(setting: Setting) -> tuple[float, ...]:
    """Order the settings that one limit chooses between, the most faithful first.

    An offloaded int4 cache loses less than k4v2 does. Eviction comes last, since it loses facts even at a low KL.
    """
    place = FORMATS.index(setting.format) if setting.format in FORMATS else 0
    return -min(setting.budgets, default=math.inf), place, setting.offload


def candidates(info: ModelInfo, given: Setting, offloaded_tokens: int) -> list[Setting]:
    """List by `rank` what a limit tries before it evicts. It offloads unasked only if so many tokens would gain."""
    small = given._replace(format=given.format or "int4")
    if given.format is not None or given.offload:  # any format might fit the host, and all of it would cross the bus
        settings = [small]
    else:
        settings = [given._replace(format=x.format) for x in usual_settings(info)]
    sparse = offloaded_tokens and (given.sparse or sparse_for(info, offloaded_tokens))
    if sparse and given.policy is None and not given.offload and info.can_evict:
        settings.append(small._replace(sparse=sparse, offload=True))
    return sorted(settings, key=rank)


def row_bytes(
    layers: Sequence[KVLayer], shapes: Sequence[tuple[int, int, int]], query_heads: int, dtype: torch.dtype,
    tokens: int, format: str | Format | None = None, is_planned: bool = False,
) -> tuple[int, int]:  # fmt: skip
    """Return the bytes, on the device and offloaded, of one sequence of `tokens` in layers with these settings.

    It allocates copies on the meta device, in `format` if one is given. With `is_planned` they take no spare slots.
    """
    known: dict[object, KVLayer] = {}
    device = host = 0
    for layer, shape in zip(layers, shapes, strict=True):
        if (key := (layer.format, layer.layout, id(layer.policy), layer.head_budgets, shape)) not in known:
            known[key] = empty = type(layer)(
                format or layer.format, Growable() if isinstance(layer.layout, Paged) else layer.layout, layer.policy,
                rotary=layer.rotary, head_budgets=layer.head_budgets if layer.policy else None, sparse=layer.sparse,
                offload=layer.offload,
            )  # fmt: skip
            if is_planned:
                empty.store.planned_slots = tokens
            empty.allocate(1, *shape, dtype=dtype, device="meta", tokens=tokens)
            if empty.evictor is not None:  # with all the queries that it can come to keep
                spec, store = empty.store.require_spec("This"), empty.store
                queries = empty.evictor.missing(*spec[:3], store.capacity, query_heads)
                store.install(spec, store.tensors | buffers.allocate(queries, spec))
        device, host = device + known[key].device_nbytes, host + known[key].store.host_nbytes
    return device, host


def round_up(number: int, bits: int) -> int:
    """Round up to so many significant bits."""
    step = 1 << max(number.bit_length() - bits, 0)
    return -(-number // step) * step


def round_down(number: int, bits: int) -> int:
    return -round_up(-number, bits)


@dataclass
class Sizer:
    """Measures settings for `batch` rows of `tokens`. Its copies share what they have measured.

    With `grows`, the layers are growable ones that stop at the planned length. Otherwise they are preallocated.
    """

    info: ModelInfo
    dtype: torch.dtype
    batch: int
    tokens: int
    options: dict[str, Any]  # of `make_layers`
    grows: bool = False
    # What a limit counts beside the layers: each row's recurrent state, and the padding mask's bytes for each token.
    state_bytes: int = 0
    mask_bytes: int = 0
    known: dict[object, tuple[int, int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if max(self.batch, self.tokens) >= 2**31 or self.batch * self.tokens > 2**40:
            raise CacheError(f"{self.batch:,} x {self.tokens:,} tokens are more than a cache can count.")

    @property
    def endless(self) -> int:
        """A length at which a setting that still fits has stopped growing, as when every layer keeps a window."""
        return min(2**30, 2**40 // self.batch)

    def at(self, tokens: int) -> "Sizer":
        return replace(self, tokens=tokens)

    def layers(self, setting: Setting) -> list[KVLayer]:
        return make_layers(self.info, setting, None if self.grows else self.tokens, **self.options)

    def nbytes(self, setting: Setting) -> int:
        """Return the layers' bytes on the model's device."""
        return self.batch * self._row_bytes(setting)[0]

    def host_nbytes(self, setting: Setting) -> int:
        """Return the bytes that are offloaded."""
        return self.batch * self._row_bytes(setting)[1]

    def total(self, setting: Setting) -> int:
        """Return all the bytes that count toward a limit."""
        return self.nbytes(setting) + self.batch * (self.state_bytes + self.tokens * self.mask_bytes)

    def _row_bytes(self, setting: Setting) -> tuple[int, int]:
        if (key := (str(setting), self.tokens, self.options.get("shares") is None)) not in self.known:
            info, layers = self.info, self.layers(setting)
            heads = info.text.num_attention_heads
            self.known[key] = row_bytes(layers, info.shapes, heads, self.dtype, self.tokens, is_planned=True)
        return self.known[key]

    def room(self, setting: Setting, most: int, host: float = math.inf) -> int:
        """Return a length, from `tokens` up, that the setting holds within `most` and `host` bytes; or else 0.

        It tries round lengths first. They are few, so most calls find them measured, and they leave room to grow.
        """

        def fits(tokens: int) -> bool:
            if tokens > (MOST_SLOTS if setting.sparse else self.endless) and tokens > self.tokens:
                return False
            return self.at(tokens).total(setting) <= most and self.at(tokens).host_nbytes(setting) <= host

        for bits in (1, 4) if self.grows else ():
            if fits(longer := round_up(self.tokens, bits)):
                return longer
            if not fits(round_down(self.tokens, bits)):
                return 0
        return self.tokens if fits(self.tokens) else 0

    def most_faithful(
        self, most: int, given: Setting = Setting(None), host: float = 0, after: Setting | None = None,  # noqa: B008
    ) -> Setting:  # fmt: skip
        """Choose the first setting, by `rank`, that fits in `most` bytes, or refuse.

        What is `given` stays. It offloads unasked only within `host` bytes. The search starts at `after`.
        """
        (format, policy, sparse), tried = given[:3], candidates(self.info, given, self.tokens if host else 0)
        small = given._replace(format=format or "int4")
        if after is not None:
            tried = [after, *(x for x in tried if rank(x) > rank(after))]
        for setting in tried:
            if self.room(setting, most, math.inf if given.offload else host):
                return setting
        tried = [x for x in tried if given.offload or self.host_nbytes(x) <= host] or tried
        if policy is None and sparse is None and self.info.can_evict and self.tokens > SMALLEST_BUDGET:
            # A conversation that grows then takes a new budget only now and then.
            ahead = self.at(min(round_up(self.tokens, 3), self.endless)) if self.grows else self
            budgets = range(SMALLEST_BUDGET, ahead.tokens)
            fitting = bisect.bisect(budgets, most, key=lambda n: ahead.total(small._replace(policy=Auto(n))))
            tried.append(small._replace(policy=Auto(budgets[max(fitting - 1, 0)])))
            if self.total(tried[-1]) <= most:
                return tried[-1]
        smallest = min(tried, key=self.total)
        raise CacheError(
            f"No setting holds {self.batch} x {self.tokens:,} tokens in {most:,} bytes. "
            f"The smallest, {smallest}, takes {self.total(smallest):,}: that is the least limit that would do."
        )

    def most_tokens(self, setting: Setting, most: int) -> int | None:
        """Return the longest rows that a setting holds in `most` bytes, or None if it stops growing within them."""
        limit = min(MOST_SLOTS, self.endless) if setting.sparse else self.endless
        tokens = bisect.bisect(range(1, limit + 1), most, key=lambda n: self.at(n).total(setting))
        return None if tokens == limit and not setting.sparse else tokens
