"""The rules of sparse steps in vLLM: which requests draw, what that takes, and what cannot work."""

from collections.abc import Collection
from typing import Any

from vllm.config import VllmConfig

from ..errors import CacheError
from ..layer import Sparse
from ..ops.pooled import draw_bytes, most_picks
from ..ops.sketch import LEAST_GAIN, MOST_GROUP, MOST_SLOTS, TAIL, first_drawn
from .memory import BLOCK_SIZE, SINKS, LayerMemory
from .plugin import PROFILE, SPARSE
from .settings import Settings

# With the automatic budget, a shorter request would gain little or nothing, even in a large batch.
AUTO_SHORTEST = 16384


def shortest_drawn(sparse: Sparse) -> int:
    """Return the fewest tokens that a request holds before a step that draws."""
    return AUTO_SHORTEST if sparse.budget is None else first_drawn(SINKS) + LEAST_GAIN * sparse.budget + TAIL


def scratch_bytes(memory: LayerMemory, rows: int, longest: int) -> int:
    """Return the most that a layer's draw takes, for so many requests of up to `longest` tokens."""
    if memory.sparse is None or memory.sketch_stats is None:
        return 0
    room = most_picks(memory.sparse.budget_at(0), memory.sparse.shift, longest + BLOCK_SIZE)
    return draw_bytes(rows * memory.spec.heads, room)


def check(config: VllmConfig, settings: Settings, layers: Collection[Any]) -> None:
    """Refuse an engine whose sparse steps cannot work. `layers` are this rank's."""
    group = max((x.num_heads // x.spec.heads for x in layers if not x.spec.window), default=0)
    if settings.profile is None:
        cause = f"needs a profile ({PROFILE}), since its sketches have the profile's statistics"
    elif config.model_config.max_model_len > MOST_SLOTS:
        cause = f"takes a --max-model-len of up to {MOST_SLOTS:,}"
    elif group > MOST_GROUP:
        cause = f"takes up to {MOST_GROUP} query heads for each KV head on a GPU, and this model has {group}"
    elif not group and config.parallel_config.pipeline_parallel_size == 1:
        cause = "is for layers that keep their past, and all of this model's have a sliding window"
    else:
        return
    raise CacheError(f"--sparse ({SPARSE}) {cause}.")


def summary(config: VllmConfig, sparse: Sparse) -> str:
    """Say, for the log, which steps will draw."""
    shortest = shortest_drawn(sparse)
    text = f"steps are sparse from {shortest:,} tokens on" + (
        ", if they have no drafts" * bool(config.speculative_config)
    )
    if config.model_config.max_model_len <= shortest + 1:
        return f"{text}. No request is so long (--max-model-len), so the sketches only take memory."
    return f"{text}."
