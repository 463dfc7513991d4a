"""The settings `Sparse` and `SparsePrefill`, their checks, and the tensors that a sketch adds to a layer."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import CacheError, require_flag, require_int
from ..eviction.evictor import Description
from ..layouts import Layout
from ..ops.blocks import BLOCK
from ..ops.sketch import MOST_GROUP, MOST_SLOTS, sketch_width
from ..policies import Policy
from . import buffers
from .spec import LayerKind, LayerSpec

# With fewer, the threshold would rest on a handful of sampled tokens, and the output on chance.
LEAST_BUDGET = 16
LEAST_PREFILL_BUDGET = 4 * BLOCK
# The automatic budget is this many tokens, and the length >> AUTO_SHIFT more.
AUTO_BUDGET, AUTO_SHIFT = 1024, 6


@dataclass(frozen=True)
class Sparse:
    """Make a decode step read only a sample of the cached tokens. Every token is kept.

    ```python
    cache = kvfold.for_model(model, "int4", sparse=kvfold.Sparse())
    ```

    Tokens that a sketch of the keys finds heavy are always read, and light ones are drawn to stand for the others.

    Args:
        budget: About how many tokens a step reads for each KV head, beside the first and the newest. By default that is
            1,024 and a 64th of the length, and a layer reads every token wherever that is faster.
    """

    budget: int | None = None

    def __post_init__(self) -> None:
        if self.budget is not None:
            require_int("A sparse budget", self.budget, LEAST_BUDGET)
            if self.budget > MOST_SLOTS:
                raise CacheError(f"A sparse budget is at most {MOST_SLOTS:,}. To read every token, leave sparse out.")

    def budget_at(self, tokens: int) -> int:
        """Return the budget of a sequence of so many tokens."""
        return (self.budget or AUTO_BUDGET) + (tokens >> self.shift)

    @property
    def shift(self) -> int:
        """The budget grows by the length >> this."""
        return AUTO_SHIFT if self.budget is None else 31


@dataclass(frozen=True)
class SparsePrefill:
    """Make a long prompt's queries read only a sample of the older keys, so that the first token comes sooner.

    ```python
    cache = kvfold.for_model(model, "int4", prefill=kvfold.SparsePrefill())
    ```

    Every token is stored. The prompt's last 256 queries read every key, and so does a prompt of up to about one and a
    half budgets. It can lose answers, above all look-ups among keys that look alike: check with `kvfold.evaluate`.

    Args:
        budget: How many older keys a query reads where attention is spread evenly, beside the newest 512 and a 128th
            of the others. It is a mean over a model's layers, which get from an eighth of it to 1.8 times it, with the
            most a third of the way in. On real text most queries read far fewer than their layer's budget, and none
            over about three times as many. From 256 up.
    """

    budget: int = 16384

    def __post_init__(self) -> None:
        require_int("A sparse prefill's budget", self.budget, LEAST_PREFILL_BUDGET)
        if self.budget > MOST_SLOTS:
            raise CacheError(f"A sparse prefill's budget is at most {MOST_SLOTS:,}. To read all, leave prefill out.")


class PromptChunk(NamedTuple):
    """Tells a layer that a write is part of a prompt."""

    tokens_after: int = 0  # of the prompt, which later writes bring
    is_dense: bool = False  # whether every query must read every key, as when the caller wants the prompt's logits
    depth: float | None = None  # of the layer in its model, which sets its part of a sparse prefill's budget


def require_choice(sparse: object, offload: object) -> None:
    if sparse is not None and not isinstance(sparse, Sparse):
        raise CacheError(f"sparse must be a kvfold.Sparse, such as Sparse(), not {sparse!r}.")
    require_flag("offload", offload)
    if offload and sparse is None:
        raise CacheError(
            "offload=True needs sparse=kvfold.Sparse(): a dense step would fetch every token from the host."
        )


def require_partners(
    sparse: Sparse | None, offload: bool, kind: LayerKind, layout: Layout, policy: Policy | None
) -> None:
    require_choice(sparse, offload)
    if sparse is not None and not kind.has_vectors:
        raise CacheError("A latent cache has no keys to sketch. Leave sparse out.")
    if sparse is not None and layout.geometry.window:
        raise CacheError(f"sparse is for layers that keep their past, and {layout} keeps a window. Leave one out.")
    if offload and layout.geometry.page:
        raise CacheError("A pool's pages are on the GPU, so offload=True takes Growable() or Static(capacity).")
    if offload and policy is not None:
        raise CacheError("offload=True keeps every token, so it takes no policy.")


def require_prefill(prefill: object, kind: LayerKind, layout: Layout) -> None:
    if prefill is None:
        return
    if not isinstance(prefill, SparsePrefill):
        raise CacheError(f"prefill must be a kvfold.SparsePrefill, such as SparsePrefill(), not {prefill!r}.")
    if not kind.has_vectors:
        raise CacheError("A latent cache's prompt is attended by the model itself. Leave prefill out.")
    if layout.geometry.window:
        raise CacheError(f"prefill is for layers that keep their past, and {layout} keeps a window. Leave one out.")


def require_group(query_heads: int, kv_heads: int) -> None:
    if query_heads > MOST_GROUP * kv_heads:
        raise CacheError(
            f"sparse takes up to {MOST_GROUP} query heads for each KV head, not {query_heads // kv_heads}."
        )


def describe_sketch(spec: LayerSpec, capacity: int) -> Description:
    if capacity > MOST_SLOTS:
        raise CacheError(f"A sparse layer has up to {MOST_SLOTS:,} slots for a sequence, not {capacity:,}.")
    heads, width, slots = (spec.batch, spec.kv.heads), sketch_width(spec.kv.k.dim), -(-capacity // 16) * 16
    return {
        "sketch_codes": ((*heads, slots, width // 4), torch.uint8),
        "sketch_scales": ((*heads, slots, 1), torch.bfloat16),
        "sketch_stats": ((*heads, 2, width), torch.float32),
        "sketch_lengths": (heads, torch.int32),
        "sketch_fitted": (heads, torch.int32),  # the tokens that the statistics come from; 0 without a sketch
    }


def completed(tensors: dict[str, Tensor], description: Description, spec: LayerSpec) -> dict[str, Tensor]:
    """Add the description's missing tensors, and resize those of another shape, keeping what they hold."""
    missing = {name: x for name, x in description.items() if name not in tensors}
    resized = {
        name: buffers.padded(tensors[name], shape)
        for name, (shape, _) in description.items()
        if name in tensors and tensors[name].shape != shape
    }
    return tensors | buffers.allocate(missing, spec) | resized
