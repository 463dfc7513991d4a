"""Launch settings, chosen from the shape and the device. Nothing is tuned at run time."""

from functools import cache
from typing import NamedTuple

import torch

from ..state import EXACT, Spec
from .common import INTERPRETED


class StepPlan(NamedTuple):
    rows: int  # queries in a tile
    block: int  # slots in a tile
    least: int  # slots in the shortest split
    warps: int
    stages: int


class BlockPlan(NamedTuple):
    rows: int
    block: int
    warps: int
    stages: int


@cache
def plan_step(spec: Spec, dtype: torch.dtype, heads: int, queries: int, device: torch.device) -> tuple[StepPlan, int]:
    """The plan for `heads` heads with `queries` queries each, and the most splits that a head may use."""
    processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4
    rows = 8 if queries <= 8 else 16
    wide = max(spec.k.dim, spec.v.dim) > 128
    halved = 2 if wide else 1
    # `resident` programs for each processor fill it once, with no second, partly empty wave.
    if dtype == torch.float32:
        plan, resident = StepPlan(rows, 16, 128, 4, 1), 4
    elif spec.k.kind == EXACT:
        plan, resident = StepPlan(rows, (128 if _is_hopper(device) else 64) // halved, 128, 4, 3), 2
    elif spec.k.bits == 8:
        plan, resident = StepPlan(rows, 64 // halved, 64, 2, 3), 4
    else:
        plan, resident = StepPlan(rows, 64 // halved, 64, 1, 2), 8
    if spec.page:
        plan = plan._replace(block=min(plan.block, spec.page))
    return plan, max(processors * resident // (heads * -(-queries // plan.rows)), 1)


@cache
def plan_block(spec: Spec, dtype: torch.dtype, device: torch.device) -> BlockPlan:
    widest = max(spec.k.dim, spec.v.dim)
    if dtype == torch.float32:
        return BlockPlan(32, 16 if widest > 128 else 32, 4, 1)
    if widest > 128:
        return BlockPlan(64, 32, 4, 2)
    return BlockPlan(128, 64, 8, 3 if _is_hopper(device) else 2)


def plan_scores(dim: int, dtype: torch.dtype, rows: int) -> BlockPlan:
    """For `block` keys against a tile of the `rows` queries, or of other keys."""
    if dtype == torch.float32 and not INTERPRETED:
        return BlockPlan(16, 32, 4, 1)
    if dim > 128:
        return BlockPlan(16 if rows <= 16 else 32, 32, 4, 2)
    return BlockPlan(16, 64, 4, 2) if rows <= 16 else BlockPlan(64, 128, 4, 3)


def plan_copy(spec: Spec) -> tuple[int, int]:
    """Tokens and warps of a program that packs or unpacks. Small tiles keep its straight-line code in cache."""
    if INTERPRETED:  # its time goes by programs, whatever their size
        return 128, 4
    return (16, 4) if spec.k.kind == EXACT else (2, 1)


def _is_hopper(device: torch.device) -> bool:
    """Other plans keep within the 99 KB of shared memory that every GPU from Ampere on has."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
