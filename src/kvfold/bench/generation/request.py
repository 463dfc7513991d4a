"""A whole long request on a trained model: it reads 60K tokens of a novel, and answers with 512. See `prefill`."""

from collections.abc import Iterator

import torch

from ..accuracy.documents import SMOLLM2
from ..common.timing import Row
from .prefill import BOTH, INT4, STOCK, measure_trained, stock_ways

MODEL, PROMPT, ANSWER = "HuggingFaceTB/SmolLM3-3B", 61440, 512


def measure(device: torch.device, small: bool) -> Iterator[Row]:
    if small:
        return measure_trained(SMOLLM2["135M"], device, 256, [STOCK, INT4], 4)
    ways = [*stock_ways(device), INT4, BOTH._replace(chunk=16384), BOTH]
    return measure_trained(MODEL, device, PROMPT, ways, ANSWER, 3)
