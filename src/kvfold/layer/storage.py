"""What a layer is set to and holds. `pooling`, `planning`, `editing` and `layer` add what it does."""

import weakref
from types import ModuleType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from .. import ops
from ..errors import CacheError
from ..eviction.schedule import Schedule
from ..formats import Format, Rotary
from ..layouts import Growable, Layout, Paged, require_layout
from ..ops import reference
from ..ops.ledger import Ledger
from ..ops.state import NO_LIMIT, Spec, State
from ..policies import Policy
from . import buffers, checks
from .changes import Mark
from .pages import Pages


class Held(NamedTuple):
    """What the first write, or `allocate`, fixes."""

    spec: Spec
    batch: int
    dtype: torch.dtype
    device: torch.device

    @property
    def kv(self) -> Spec:
        return self.spec


# An exported program writes to these layers' tensors without telling them.
_exported: weakref.WeakSet["Storage"] = weakref.WeakSet()


class Storage(nn.Module):
    def __init__(
        self,
        format: str | Format,
        layout: Layout | None,
        policy: Policy | None,
        rotary: Rotary | None,
        backend: str | None,
    ) -> None:
        super().__init__()
        if layout is not None:
            require_layout(layout)
        if rotary is not None and not isinstance(rotary, Rotary):
            raise CacheError(f"rotary must be a kvfold.Rotary, not {type(rotary).__name__}.")
        if backend is not None and backend not in ops.BACKENDS:
            raise CacheError(f"Unknown backend {backend!r}. The back ends are {', '.join(ops.BACKENDS)}.")
        self.rotary, self._backend = rotary, backend
        self._configure(format if isinstance(format, Format) else Format(format), layout or Growable(), policy)
        # In a list, because setting a module's attribute is slow beside a decode step.
        self._range = [0, 0]  # no row holds fewer tokens than the first, or more than the second
        self.mark = Mark()
        self._held: Held | None = None
        self._pages: Pages | None = None
        self._is_tracking = False  # whether autograd or a tracer followed the last call
        self._epoch = 0  # counts the times that the tensors have moved

    def _configure(
        self, format: Format, layout: Layout, policy: Policy | None, earlier: Schedule | None = None
    ) -> None:
        self._schedule = Schedule.fitting(policy, format, layout, self.rotary)
        if self._schedule is not None and earlier is not None:
            self._schedule.resume(earlier)
        self._format, self._layout = format, layout
        self._stored_as, self._shape = format, layout.geometry
        if self._schedule is not None:
            slots = self._schedule.slots + -self._schedule.slots % (layout.geometry.page or 1)
            self._stored_as, self._shape = self._schedule.format, layout.geometry._replace(most=slots)

    @property
    def format(self) -> Format:
        return self._format

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def policy(self) -> Policy | None:
        """None also where a policy has no work: in a ring, or with a capacity within its budget."""
        return None if self._schedule is None else self._schedule.policy

    @property
    def backend(self) -> str | None:
        """`"triton"`, `"numba"` or `"reference"`: what runs this layer. None until it has a device.

        Left to choose, a CPU layer uses the reference for a call that autograd or a tracer follows, and says so
        until the next.
        """
        if self._held is None:
            return self._backend
        name = ops.choose(self._backend, self._held.device)
        return "reference" if self._is_tracking and self._backend is None and name == "numba" else name

    @property
    def nbytes(self) -> int:
        """All memory held: codes, scales, exact tokens, counters, what a policy records, and spare slots.

        Of a pool, it counts the pages that the layer's rows hold, shared or not.
        """
        return sum(x.nbytes for x in self._tensors.values()) + (0 if self._pages is None else self._pages.nbytes)

    @property
    def capacity(self) -> int:
        """Slots allocated for each row; with pages, those that its block table can name."""
        if self._pages is not None:
            return (self._tensors["table"].shape[1] - 1) * self._shape.page
        return 0 if self._held is None else self._tensors["key_codes"].shape[1 if self._layout.token_major else 2]

    @property
    def lengths(self) -> list[int]:
        """The real tokens that each row has seen, evicted or not. Reading it waits for the device."""
        return [] if self._held is None else (self._state.lengths[:, 0] + self._tensors.get("evicted", 0)).tolist()

    @property
    def store(self) -> Any:
        return self

    @property
    def evictor(self) -> Schedule | None:
        return self._schedule

    @property
    def spec(self) -> Held | None:
        return self._held

    @property
    def epoch(self) -> int:
        return self._epoch

    def require_spec(self, action: str) -> Held:
        return self._require_held(action)

    def extra_repr(self) -> str:
        return ", ".join(str(x) for x in (self._format, self._layout, self.policy) if x is not None)

    @property
    def _tensors(self) -> dict[str, Tensor]:
        return cast(dict[str, Tensor], self._buffers)

    @property
    def _state(self) -> State:
        assert self._held is not None
        return buffers.as_state(self._tensors_and_pool, self._held.spec)

    @property
    def _tensors_and_pool(self) -> dict[str, Tensor]:
        return self._tensors if self._pages is None else self._tensors | self._pages.pool._tensors

    def _copied(self, slots: int) -> dict[str, Tensor]:
        """A contiguous copy of the layer's tensors, with `slots` slots."""
        spec, own = self._require_held("This").spec, dict(self._tensors)
        pooled = {} if self._pages is None else self._pages.gather(own.pop("table"), spec, slots)
        return buffers.copied(own, spec, slots) | pooled

    @property
    def _counts(self) -> list[int]:
        """`lengths`, less the evicted tokens."""
        return [] if self._held is None else self._state.lengths[:, 0].tolist()

    @property
    def _ledger(self) -> Ledger:
        assert self._held is not None
        return buffers.as_ledger(self._tensors, self._held.spec)

    @property
    def _ops(self) -> ModuleType:
        # Kernels cannot be exported.
        return reference if torch.compiler.is_exporting() else ops.load(self.backend)

    def _describe(self, held: Held, slots: int) -> buffers.Description:
        tensors = self._describe_tokens(held, held.batch, slots)
        tensors = tensors | buffers.describe_ledger(self.policy, held.spec, held.batch, slots, held.dtype)
        if held.spec.page:
            tensors = {name: x for name, x in tensors.items() if name not in buffers.POOLED}
            tensors["table"] = ((held.batch, 1 + slots // held.spec.page), torch.int32)
        return tensors

    def _describe_tokens(self, held: Held, batch: int, slots: int) -> buffers.Description:
        return buffers.describe(held.spec, batch, slots, held.dtype)

    def _spec(self, heads: int, key_dim: int, value_dim: int) -> Spec:
        return buffers.make_spec(
            self._stored_as, self._layout.geometry, self._layout.token_major, heads, key_dim, value_dim
        )

    def _slots_for(self, tokens: int) -> int:
        return min(self._layout._slots_for(tokens), self._shape.most or NO_LIMIT)

    def _is_step(self, tokens: int) -> bool:
        return self._schedule is None or self._schedule.is_step(tokens)

    def _require_shape(self, batch: int, heads: int, key_dim: int, value_dim: int) -> None:
        checks.supported_shape(batch, heads, key_dim, value_dim)

    def _page_kind(self, held: Held) -> str:
        spec, order = held.spec, ", token-major" * held.spec.token_major
        sizes = f"{spec.heads} heads of sizes {spec.k.dim} and {spec.v.dim}"
        return f"a {type(self).__name__}'s {self._format.name} from {held.dtype}, {sizes}{order}, on {held.device}"

    def _require_held(self, action: str) -> Held:
        if self._held is None:
            raise CacheError(f"{action} needs storage, and the layer is empty. Call allocate(), or write to it, first.")
        return self._held

    def _install(self, held: Held | None, tensors: dict[str, Tensor]) -> None:
        self._buffers.clear()
        self._buffers.update(tensors)
        self._non_persistent_buffers_set.update(tensors)  # a cache is no part of a model's weights
        self.__dict__.update(_held=held, _epoch=self._epoch + 1)

    def _fit(self, batch: int, heads: int, key_dim: int, value_dim: int, like: Tensor) -> Held:
        """What a write of this shape asks for. Only an empty layer may change it."""
        wanted = Held(self._spec(heads, key_dim, value_dim), batch, like.dtype, like.device)
        if wanted != self._held:
            self._require_shape(batch, heads, key_dim, value_dim)
            checks.supported_dtype(like.dtype)
            if self._held is not None and (ops.is_recording(like.device) or any(self.lengths)):
                raise CacheError(checks.mismatch(self._held, wanted))
            ops.choose(self._backend, like.device)
            if isinstance(self._layout, Paged):
                self._layout.pool._require_kind(self._page_kind(wanted))
        return wanted

    def _catch_up(self) -> None:
        if torch.compiler.is_exporting():
            _exported.add(self)
        elif _exported and self in _exported and self._held is not None and not ops.is_recording(self._held.device):
            self._recount()

    def _recount(self) -> list[int]:
        lengths = self._counts
        self._range[:] = min(lengths, default=0), max(lengths, default=0)
        if self._pages is not None:
            self._pages.lengths = list(lengths)
        return lengths
