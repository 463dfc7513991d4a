"""Launch settings, chosen from the shape and the device. Nothing is tuned at run time."""

from functools import cache
from typing import NamedTuple

import torch

from ...ops.triton.common import INTERPRETED
from ...ops.triton.plans import is_hopper
from ..record import Record


class Plan(NamedTuple):
    rows: int  # queries in a tile
    block: int  # keys in a tile
    warps: int
    stages: int
    resident: int  # programs that fill a processor
    coded: bool = False  # `attend_coded`, not `attend_decoded`
    wide: bool = False  # `attend_wide`


# Hopper's plans for records, with few queries and with many.
CODED = Plan(16, 64, 4, 3, 2, coded=True)
WIDE = Plan(64, 64, 8, 1, 1, wide=True)


def plan_copy() -> tuple[int, int]:
    """Tokens and warps of a program that packs or unpacks."""
    return (64, 4) if INTERPRETED else (2, 4)


@cache
def plan_attention(record: Record, is_packed: bool, queries: int, dtype: torch.dtype, device: torch.device) -> Plan:
    """The plan for `queries` queries that share their keys."""
    if dtype == torch.float32:
        return Plan(16, 16, 4, 1, 2)
    if not is_hopper(device):
        return Plan(16, 32, 4, 2, 2)
    if queries > 32:  # warpgroup products need 64 rows
        if is_packed and record.rope == 64 and record.tile in (64, 128) and record.latent % record.tile == 0:
            return WIDE
        return Plan(64, 64, 8, 1 if is_packed else 2, 1)
    if is_packed and not record.planar and record.tile == 128 and record.latent % 128 == 0:
        return CODED
    return Plan(16, 32, 4, 3, 2)
