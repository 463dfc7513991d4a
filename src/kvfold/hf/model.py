"""`for_model`: choose a layout for each layer."""

from typing import Any

from torch import nn

from ..errors import CacheError, require_int
from ..formats import Format
from ..layer import KVLayer
from ..layouts import Growable, Layout, Ring, Static
from .cache import ModelCache
from .encoder_decoder import EncoderDecoderModelCache
from .plan import Plan

WINDOW_SINKS = 4


def for_model(
    model: nn.Module,
    format: str | Format = "int8",
    policy: None = None,
    max_tokens: int | None = None,
    window: int | None = None,
    layout: Layout | None = None,
    *,
    backend: str | None = None,
) -> ModelCache | EncoderDecoderModelCache:
    """A cache to pass as `past_key_values` to the model, its `generate`, or `kvfold.generate`.

    Each layer gets what the config asks for: a ring if it slides, and otherwise a growable layout.
    `max_tokens` preallocates that many and refuses more. `window` makes every layer a ring with 4 sinks,
    unless its own window is no larger. `layout` replaces that of the full layers.

    The model is switched to kvfold's attention function, which serves other caches as before.
    """
    for name, value in (("max_tokens", max_tokens), ("window", window)):
        if value is not None:
            require_int(name, value, 1)
    if window is not None and layout is not None:
        raise CacheError("window and layout both set the layout of the full layers. Pass one of them.")
    plan = Plan(model)
    layers = [
        KVLayer(format, _layout(own, plan.text, max_tokens, window, layout), policy, rotary=rotary, backend=backend)
        for own, rotary in zip(plan.windows, plan.rotaries, strict=True)
    ]
    return plan.finish(plan.assemble(layers, max_tokens))


def _layout(own: int | None, config: Any, max_tokens: int | None, window: int | None, layout: Layout | None) -> Layout:
    if window is not None and (own is None or window < own):
        return Ring(window, sinks=WINDOW_SINKS)
    if own is None:
        return layout or (Static(max_tokens) if max_tokens else Growable())
    if max_tokens is not None and max_tokens <= own:  # the window can never close
        return Static(max_tokens)
    # Some configs give a window as long as the context, which must not be allocated for a short prompt.
    if max_tokens is None and own >= getattr(config, "max_position_embeddings", own + 1):
        return Growable(own)
    return Ring(own)
