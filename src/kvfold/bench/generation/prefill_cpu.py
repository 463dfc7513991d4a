"""On a CPU: the first token of a 16K prompt with sparse prefill, on granite-4.0-350m in fp32. See `prefill`."""

from collections.abc import Iterator

import torch

from ...layer import SparsePrefill
from ..common.timing import Row
from .prefill import STOCK, Way, measure_trained

MODEL, TOKENS, BUDGET = "ibm-granite/granite-4.0-350m", 16384, 6144


def measure(device: torch.device, small: bool, name: str = MODEL) -> Iterator[Row]:
    way = Way(f"int4 + SparsePrefill({BUDGET})", {"prefill": SparsePrefill(BUDGET)})
    return measure_trained(name, torch.device("cpu"), TOKENS, [STOCK, way])
