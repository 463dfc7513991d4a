"""`for_model`: choose a layout for each layer."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ..errors import CacheError, require_int
from ..formats import Format
from ..layer import KVLayer
from ..layouts import Growable, Layout, Ring, Static, window_pattern
from .cache import ModelCache
from .encoder_decoder import EncoderDecoderModelCache
from .plan import Plan

WINDOW_SINKS = 4


def for_model(
    model: nn.Module,
    format: str | Format = "int8",
    policy: None = None,
    max_tokens: int | None = None,
    window: int | Sequence[int] | None = None,
    layout: Layout | None = None,
    *,
    backend: str | None = None,
) -> ModelCache | EncoderDecoderModelCache:
    """A cache to pass as `past_key_values` to the model, its `generate`, or `kvfold.generate`.

    Each layer gets what the config asks for: a ring if it slides, and otherwise a growable layout.
    `max_tokens` preallocates that many and refuses more. `window` makes every layer a ring with 4 sinks,
    unless its own window is no larger; a list such as [0, 512] repeats over the layers, with 0 for no
    change. `layout` replaces that of the full layers.

    The model is switched to kvfold's attention function, which serves other caches as before.
    """
    if max_tokens is not None:
        require_int("max_tokens", max_tokens, 1)
    if isinstance(window, int) and layout is not None:
        raise CacheError("window and layout both set the layout of the full layers. Pass one of them.")
    plan = Plan(model)
    windows = window_pattern(window, len(plan.windows))
    layers = [
        KVLayer(format, _layout(own, plan.text, max_tokens, asked, layout), policy, rotary=rotary, backend=backend)
        for own, asked, rotary in zip(plan.windows, windows, plan.rotaries, strict=True)
    ]
    return plan.finish(plan.assemble(layers, max_tokens))


def _layout(own: int | None, config: Any, max_tokens: int | None, window: int, layout: Layout | None) -> Layout:
    if window and (own is None or window < own):
        return Ring(window, sinks=WINDOW_SINKS)
    if own is None:
        return layout or (Static(max_tokens) if max_tokens else Growable())
    if max_tokens is not None and max_tokens <= own:  # the window can never close
        return Static(max_tokens)
    # Some configs give a window as long as the context, which must not be allocated for a short prompt.
    if max_tokens is None and own >= getattr(config, "max_position_embeddings", own + 1):
        return Growable(own)
    return Ring(own)
