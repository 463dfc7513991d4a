"""Layers under `torch.compile`.

A step plans on the host, which a traced graph would freeze. So the compiler sees one opaque operator, and
that calls the layer when the graph runs: new lengths, and even growth, then cause no recompilation.
"""

import itertools
import weakref
from typing import Any, Self

import torch
from torch import Tensor

from .gradients import without_backward

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()
# The host's part would be skipped in a replay.
_TAGS = (torch.Tag.cudagraph_unsafe,)


class Ticket:
    """Names a layer to the operators. It is a tensor, so that one graph serves every layer."""

    def __init__(self, owner: object) -> None:
        self.key = next(_numbers)
        _owners[self.key] = owner
        with torch.inference_mode(False):
            self.number = torch.tensor(self.key, device="cpu")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(memo[id(_owners[self.key])])


def is_traced() -> bool:
    return torch.compiler.is_compiling() and not torch.compiler.is_exporting()


def owner_of(ticket: Tensor) -> Any:
    return _owners[int(ticket)]


def attend(
    owner: Any, q: Tensor, k: Tensor | None, v: Tensor | None, valid: Tensor | None,
    scale: float | None, softcap: float | None, sink_logits: Tensor | None, keep: bool,
) -> Tensor:  # fmt: skip
    """Call `owner._attend`, through the operator if a compiler is watching."""
    if not is_traced():
        return owner._attend(q, k, v, valid, scale, softcap, sink_logits, keep)  # type: ignore[no-any-return]
    width = owner._value_dim() if v is None else v.shape[3]
    tracked = [x for x in (q, k, v, sink_logits) if x is not None and x.requires_grad]
    with torch.no_grad():
        out = _attend(owner._ticket.number, q, k, v, valid, scale, softcap, sink_logits, keep, width)
    return without_backward(out, tracked) if tracked and torch.is_grad_enabled() else out


def append(owner: Any, k: Tensor, v: Tensor, valid: Tensor | None) -> None:
    if is_traced():
        with torch.no_grad():
            _append(owner._ticket.number, k, v, valid)
    else:
        owner._append(k, v, valid)


# Declaring the ticket as mutated keeps a layer's calls in order.
@torch.library.custom_op("kvfold::attend", mutates_args=["ticket"], tags=_TAGS)
def _attend(
    ticket: Tensor, q: Tensor, k: Tensor | None, v: Tensor | None, valid: Tensor | None,
    scale: float | None, softcap: float | None, sink_logits: Tensor | None, keep: bool, width: int,
) -> Tensor:  # fmt: skip
    out: Tensor = owner_of(ticket)._attend(q, k, v, valid, scale, softcap, sink_logits, keep)
    return out.new_empty(out.shape).copy_(out)  # the strides that were promised


@_attend.register_fake
def _(ticket: Tensor, q: Tensor, *others: Any) -> Tensor:
    return q.new_empty(*q.shape[:3], others[-1])


@torch.library.custom_op("kvfold::append", mutates_args=["ticket"], tags=_TAGS)
def _append(ticket: Tensor, k: Tensor, v: Tensor, valid: Tensor | None) -> None:
    owner_of(ticket)._append(k, v, valid)
