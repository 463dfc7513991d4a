"""The rules of sparse steps in vLLM: which requests draw, what that takes, and what cannot work."""

from collections.abc import Iterable
from typing import Any, NoReturn

from vllm.config import VllmConfig

from ..errors import CacheError
from ..layer import Sparse
from ..ops.pooled import draw_bytes, most_picks
from ..ops.sketch import LEAST_GAIN, MOST_GROUP, MOST_SLOTS, TAIL, first_drawn
from .memory import BLOCK_SIZE, SINKS, LayerMemory
from .plugin import PROFILE, SPARSE
from .settings import read_settings

# With the automatic budget, a shorter request would gain little or nothing, even in a large batch.
AUTO_SHORTEST = 32768


def shortest_drawn(sparse: Sparse) -> int:
    """Return the fewest tokens that a request holds before a step that draws."""
    return AUTO_SHORTEST if sparse.budget is None else first_drawn(SINKS) + LEAST_GAIN * sparse.budget + TAIL


def scratch_bytes(memory: LayerMemory, rows: int, longest: int) -> int:
    """Return the most that a layer's draw takes, for so many requests of up to `longest` tokens."""
    if memory.sparse is None or memory.sketch_stats is None:
        return 0
    room = most_picks(memory.sparse.budget_at(0), memory.sparse.shift, longest + BLOCK_SIZE)
    return draw_bytes(rows * memory.spec.heads, room)


def check_engine(config: VllmConfig) -> None:
    """Refuse settings under which sparse steps cannot work, before the model loads."""
    settings = read_settings(config.additional_config)
    if settings.sparse is not None and settings.profile is None:
        _refuse(f"needs a profile ({PROFILE}), since its sketches have the profile's statistics")
    if settings.sparse is not None and config.model_config.max_model_len > MOST_SLOTS:
        _refuse(f"takes a --max-model-len of up to {MOST_SLOTS:,}")


def check_layers(config: VllmConfig, layers: Iterable[Any]) -> None:
    """Refuse a model that cannot take sparse steps. `layers` are this rank's."""
    group = max((x.num_heads // x.spec.heads for x in layers if not x.spec.window), default=0)
    if group > MOST_GROUP:
        _refuse(f"takes up to {MOST_GROUP} query heads for each KV head on a GPU, and this model has {group}")
    if not group and config.parallel_config.pipeline_parallel_size == 1:
        _refuse("is for layers that keep their past, and all of this model's have a sliding window")


def _refuse(cause: str) -> NoReturn:
    raise CacheError(f"--sparse ({SPARSE}) {cause}.")


def summary(config: VllmConfig, sparse: Sparse) -> str:
    """Say, for the log, which steps will draw."""
    shortest = shortest_drawn(sparse)
    text = f"steps are sparse from {shortest:,} tokens on."
    if config.speculative_config is not None:
        text += " Those with drafts read every token, so few will be."
    if config.model_config.max_model_len <= shortest + 1:
        text += " No request is so long (--max-model-len), so the sketches only take memory."
    return text
