"""A whole long request on a trained model: it reads 60K tokens of a novel, and answers with 512. See `prefill`."""

from collections.abc import Iterator
from importlib.util import find_spec

import torch

from ..accuracy.documents import SMOLLM2
from ..common.timing import Row
from .prefill import BOTH, FLASH, INT4, STOCK, measure_trained

MODEL, PROMPT, ANSWER = "HuggingFaceTB/SmolLM3-3B", 61440, 512


def measure(device: torch.device, small: bool) -> Iterator[Row]:
    if small:
        return measure_trained(SMOLLM2["135M"], device, 256, [STOCK, INT4], 4)
    has_flash = find_spec("vllm") is not None and torch.cuda.get_device_capability(device)[0] == 9
    ways = [STOCK, *[FLASH] * has_flash, INT4, BOTH._replace(chunk=16384), BOTH]
    return measure_trained(MODEL, device, PROMPT, ways, ANSWER, 3)
