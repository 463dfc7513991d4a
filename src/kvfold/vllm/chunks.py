"""Cut a sparsely attended prompt into the same chunks, whatever else is in its steps.

vLLM gives a prompt the tokens that the other requests leave of a step. A chunk's start would then move the tiles, and
so the draws, and a small chunk would decode the whole history for few queries.
"""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from vllm.config import VllmConfig

from ..ops.blocks import TILE


def chunk_tokens(config: VllmConfig) -> int:
    """Return the most whole tiles that fit in a step beside every other request's decode step."""
    scheduler = config.scheduler_config
    step = scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens
    others = min(scheduler.max_num_seqs * (1 + config.num_speculative_tokens), step // 2)
    return min(step - others, scheduler.long_prefill_token_threshold or step) // TILE * TILE


def sparse_end(request: Any, prompt_tokens: int) -> int:
    """Return the length of a request's prompt, or 0 if its tokens' outputs are wanted, and so must be dense."""
    wanted = ("prompt_logprobs", "prompt_logprob_token_ids")
    is_scored = any(getattr(request.sampling_params, name, None) is not None for name in wanted)
    return 0 if is_scored else prompt_tokens


def next_chunk(request: Any, held: int, offered: int, size: int, running: list[Any], cut: Callable[[int], int]) -> int:
    """Return how many of the `offered` tokens a long prompt takes. `cut` is any further rule of vLLM's.

    It takes none, and waits for a whole chunk, while a prompt ahead of it is being read. So the first never waits.
    """
    whole = cut(min(request.num_tokens - held, size))
    if 0 < whole <= offered:
        return whole
    ahead = takewhile(lambda x: x is not request, running)
    if any(x.num_computed_tokens < x.num_tokens - 1 for x in ahead):
        return 0
    return cut(offered // TILE * TILE or offered) or cut(offered)
