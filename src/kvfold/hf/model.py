"""`for_model`: choose a layout for each layer."""

import functools
import logging
import warnings
from collections.abc import Sequence
from typing import Any

from torch import nn

from ..errors import CacheError, require_int
from ..formats import Format
from ..io.sizes import parse_bytes
from ..layer import KVLayer
from ..layouts import Growable, Layout, Ring, Static, window_pattern
from ..mla.layer import LatentLayer
from ..policies import Policy
from ..policies.policy import require_policy
from . import stock
from .cache import ModelCache
from .encoder_decoder import EncoderDecoderModelCache
from .plan import Plan
from .rotary import probe_rotaries
from .sizing import Sizer

WINDOW_SINKS = 4


def for_model(
    model: nn.Module,
    format: str | Format | None = None,
    policy: Policy | None = None,
    max_tokens: int | None = None,
    window: int | Sequence[int] | None = None,
    layout: Layout | None = None,
    *,
    max_bytes: int | str | None = None,
    batch: int = 1,
    backend: str | None = None,
) -> ModelCache | EncoderDecoderModelCache:
    """A cache to pass as `past_key_values` to the model, its `generate`, or `kvfold.generate`.

    The default `format` is `"int8"`, or `"fp8"` for a model with latent attention.

    Each layer gets what the config asks for: a ring if it slides, and otherwise a growable layout.
    `max_tokens` preallocates that many and refuses more. `window` makes every layer a ring with 4 sinks,
    unless its own window is no larger; a list such as [0, 512] repeats over the layers, with 0 for no
    change. `layout` replaces that of the full layers. `policy` evicts from every layer that is not a ring.

    With `max_bytes`, such as `"8GB"`, it picks the most faithful setting in which `batch` rows of `max_tokens`
    fit, and logs it. A `format` or `policy` that you give stays.

    The model is switched to kvfold's attention function, which serves other caches as before.
    """
    if max_tokens is not None:
        require_int("max_tokens", max_tokens, 1)
    if isinstance(window, int) and layout is not None:
        raise CacheError("window and layout both set the layout of the full layers. Pass one of them.")
    plan, most_rows = Plan(model), None
    make = functools.partial(make_layers, plan, max_tokens=max_tokens, window=window, layout=layout, backend=backend)
    if max_bytes is not None:
        most = parse_bytes(max_bytes) if isinstance(max_bytes, str) else max_bytes
        sizer = _sizer(plan, make, most, max_tokens, batch, layout)
        padding = batch * sizer.tokens  # its record takes up to a byte a column
        format, policy = setting = sizer.most_faithful(max(most - padding, 0), format, policy)
        nbytes = sizer.nbytes(setting) + padding
        most_rows = most * batch // nbytes
        logging.getLogger("kvfold").warning(
            "kvfold chose %s: %s of the %s bytes allowed.", setting, f"{nbytes:,}", f"{most:,}"
        )
    layers = make(format, policy)
    if policy is not None and all(layer.layout.geometry.window for layer in layers):
        warnings.warn(f"Every layer keeps a window, so {type(policy).__name__} evicts nothing.", stacklevel=2)
    return plan.finish(plan.assemble(layers, max_tokens, most_rows))


def _sizer(plan: Plan, make: Any, most: int, max_tokens: int | None, batch: int, layout: Layout | None) -> Sizer:
    require_int("max_bytes", most, 1)
    require_int("batch", batch, 1)
    if max_tokens is None:
        raise CacheError("max_bytes needs max_tokens, the length that must fit in it.")
    if layout is not None:
        raise CacheError("max_bytes preallocates for max_tokens, so it takes no layout.")
    if plan.config.is_encoder_decoder or any(map(stock.is_recurrent, plan.layers)):
        raise CacheError("max_bytes cannot count recurrent or cross-attention state. Choose a format with kvfold plan.")
    return Sizer(plan, lambda setting: make(*setting, backend=None), batch, max_tokens)


def make_layers(
    plan: Plan, format: str | Format | None, policy: Policy | None, max_tokens: int | None,
    window: int | Sequence[int] | None = None, layout: Layout | None = None, backend: str | None = None,
) -> list[KVLayer]:  # fmt: skip
    windows = window_pattern(window, len(plan.windows))
    layouts = [
        _layout(own, plan.text, max_tokens, asked, layout, policy)
        for own, asked in zip(plan.windows, windows, strict=True)
    ]
    policies = _policies(policy, plan, layouts)
    rotaries = plan.rotaries
    if policy is not None and policy.renumbers:
        context = getattr(plan.text, "max_position_embeddings", None)
        if context is not None and policy.budget + policy.interval > context:
            raise CacheError(
                f"renumber keeps a stream within the model's context of {context} tokens, so its budget can be at "
                f"most {context - policy.interval}, not {policy.budget}."
            )
        rotaries = probe_rotaries(plan.decoder, plan.attention, rotaries)
    kind, usual = (LatentLayer, "fp8") if plan.expanders else (KVLayer, "int8")
    format = usual if format is None else format
    return [
        kind(format, chosen, own_policy, rotary=rotary, backend=backend)
        for chosen, own_policy, rotary in zip(layouts, policies, rotaries, strict=True)
    ]


def _policies(policy: Policy | None, plan: Plan, layouts: list[Layout]) -> list[Policy | None]:
    """A layer that slides keeps its ring."""
    if policy is None:
        return [None] * len(layouts)
    require_policy(policy)
    if plan.always_delegates:
        raise CacheError("The model does its own attention, which cannot follow eviction. Leave the policy out.")
    return [None if isinstance(x, Layout) and x.geometry.window else policy for x in layouts]


def _layout(
    own: int | None, config: Any, max_tokens: int | None, window: int, layout: Layout | None, policy: Policy | None
) -> Layout:
    if window and (own is None or window < own):
        return Ring(window, sinks=WINDOW_SINKS)
    if own is None:
        return layout or (Static(max_tokens) if max_tokens else Growable())
    if max_tokens is not None and max_tokens <= own:  # the window can never close
        return Static(max_tokens)
    # Some configs give a window as long as the context, which must not be allocated for a short prompt.
    if max_tokens is None and own >= getattr(config, "max_position_embeddings", own + 1):
        return Growable(own) if policy is None else Growable()
    return Ring(own)
