"""Launch settings, chosen from the shape and the device. Nothing is tuned at run time."""

from functools import cache
from typing import NamedTuple

import torch

from ..blocks import BLOCK, TILE
from ..pooled import MOST_SCANS
from ..sketch import MOST_SAMPLES, RUN
from ..state import EXACT, MAX_DIM, NO_LIMIT, Spec
from .common import INTERPRETED

LONGEST_TILE = 128
# The width of the heads that `block_pipeline` attends.
PIPELINED_DIM = 128
# The programs of a pooled scan on each processor, and the registers that their threads then have.
SCANS, SCAN_REGISTERS = 4, 128


class StepPlan(NamedTuple):
    rows: int  # queries in a tile
    block: int  # slots in a tile
    warps: int
    stages: int
    registers: int = 255  # of a thread, at the most
    least: int = 1  # tiles in the shortest range
    scan: int = 1  # rows whose lengths are read at once
    unmasked: bool = False  # whether a head is whole tiles of codes, which then need no mask
    overlaps: bool = False  # whether the launch may begin while the one before it runs
    list_stages: int | None = None  # of a loop over picks, if not `stages`


class MergePlan(NamedTuple):
    partials: int  # read at once
    warps: int
    overlaps: bool = False


class DrawPlan(NamedTuple):
    lists: int  # of a head: each has a program that scans, and one that attends
    tile: int  # slots that are scanned at once
    pack: int  # slots whose sketches form one row of a product
    warps: int
    stages: int
    sample_warps: int
    overlaps: bool = False  # whether the scan may begin while the sample runs, which could crowd it on few processors
    is_paged: bool = False  # whether the sketches lie in the storage's pages


class UnpackPlan(NamedTuple):
    tile: int  # tokens that a program takes at once
    channels: int  # in the stripe of the output that it writes
    warps: int
    stages: int


class BlockPlan(NamedTuple):
    rows: int
    block: int
    warps: int
    stages: int


class PrefillPlan(NamedTuple):
    rows: int  # queries of a program
    block: int  # keys that it takes at once
    warps: int
    stages: int
    registers: int = 255


@cache
def plan_step(
    spec: Spec, page: int, dtype: torch.dtype, rows: int, lanes: int, queries: int, tokens: int, grain: int,
    device: torch.device,
) -> tuple[StepPlan, int, MergePlan]:  # fmt: skip
    """The plan of a step's first launch, the most programs that it may give a lane, and the plan of its second.

    `rows` and `lanes` are the schedule's, and `queries` a KV head's. `grain` is the greatest divisor that the capacity
    shares with `LONGEST_TILE`.
    """
    overlaps = can_overlap(device)
    plan, warps = _tiling(spec, dtype, rows * lanes // spec.heads, queries)
    block = min(plan.block, page or plan.block)
    plan = plan._replace(
        block=block,
        scan=1 if rows == 1 else 32 if rows <= 32 else 128,
        unmasked=spec.k.kind != EXACT and grain >= block,
        overlaps=overlaps,
    )
    # Every program runs from the start. A second wave, with ranges as long as the first's, would double the time.
    tile_bytes = plan.block * sum(2 * (side.words or side.dim) for side in (spec.k, spec.v))
    resident = max(min(warps // plan.warps, _shared_memory(device) // (2 * tile_bytes + 8192)), 1)
    most = max(processors(device) * resident // (lanes * -(-queries // plan.rows)), 1)
    if most // rows > 8:
        return plan, most, MergePlan(64, 4, overlaps)
    return plan, most, MergePlan(16, 1 if tokens <= 2 else 2, overlaps)  # many queries, with few partials each


def _tiling(spec: Spec, dtype: torch.dtype, batch: int, queries: int) -> tuple[StepPlan, int]:
    """A plan, and the warps to run on each processor.

    Eight keep up with memory, and at 168 registers they leave room for the second launch. Twelve help where
    arithmetic sets the pace.
    """
    rows, widest = min(1 << (queries - 1).bit_length(), 16), max(spec.k.dim, spec.v.dim)
    if dtype == torch.float32:
        return StepPlan(rows, 16, 4, 1, least=8), 8
    if widest > 256:
        return StepPlan(rows, 16 if spec.k.kind == EXACT else 32, 4, 2), 8
    if spec.k.kind == EXACT:
        return StepPlan(rows, 32, 4, 3) if widest > 128 else StepPlan(32 if queries > 16 else rows, 64, 4, 3), 8
    is_coarse = spec.k.bits < 8
    if widest > 128:
        return (StepPlan(rows, 64, 4, 3, 168), 12) if is_coarse and rows < 16 else (StepPlan(rows, 64, 4, 3), 8)
    if is_coarse and queries > 16:
        return StepPlan(rows, LONGEST_TILE, 2, 3), 8
    if spec.v.bits == 2 and rows < 16 and batch > 8:  # two warps would both unpack such narrow values
        return StepPlan(rows, 64, 1, 2), 8
    return StepPlan(rows, 64 if widest > 64 else LONGEST_TILE, 2, 3, 168), 12 if is_coarse and rows == 16 else 8


@cache
def plan_draw(width: int, heads: int, group: int, device: torch.device) -> DrawPlan:
    """`heads` are those of all sequences. The plan is the same at any length, and so are the sums' last bits."""
    pack = min(max((256 if group <= 4 else 128) // width, 1), RUN)
    if INTERPRETED:  # its time goes by programs and tiles, whatever their size
        return DrawPlan(2, 256, pack, 4, 1, 4)
    # Five programs that attend keep a processor busy, and each head has one more for its residual tokens.
    lists = max(processors(device) * 5 // heads - 1, 1)
    tile = max(min(2**16 // width, 2**11 // (1 << (group - 1).bit_length())), 64)
    overlaps = can_overlap(device) and heads * MOST_SAMPLES <= processors(device)
    return DrawPlan(lists, tile, pack, 4, 2, 4 if group <= 4 and width <= 128 else 8, overlaps)


@cache
def plan_drawn(
    spec: Spec, dtype: torch.dtype, group: int, lists: int, is_buffered: bool, device: torch.device
) -> tuple[StepPlan, MergePlan]:
    overlaps = can_overlap(device)
    plan = _tiling(spec, dtype, 1, group)[0]._replace(overlaps=overlaps)
    # Five stages fetch codes two tiles ahead, and their picks two more. A buffer's second loads leave no room.
    plan = plan._replace(stages=5) if plan.warps == 2 and spec.k.bits < 8 and not is_buffered else plan
    return plan, MergePlan(64, 4, overlaps) if lists > 16 else MergePlan(16, 1, overlaps)


@cache
def plan_pooled_draw(width: int, heads: int, group: int, device: torch.device) -> tuple[DrawPlan, int, int]:
    """The plan, whose `lists` all sequences share; a KV head's programs that sample; and their threads' registers."""
    plan = plan_draw(width, heads, group, device)._replace(is_paged=True)
    if INTERPRETED:
        return plan._replace(lists=3), 2, 255
    # A sample's time goes by the instructions of one warp, so it has eight. Only a small one fits twice in a processor.
    samplers, registers = (2, 128) if group <= 4 and width <= 128 else (1, 255)
    lists, samplers = (max(min(processors(device) * x, MOST_SCANS) // heads, 1) for x in (SCANS, samplers))
    return plan._replace(lists=lists, sample_warps=8, overlaps=can_overlap(device)), samplers, registers


@cache
def plan_dense(widest: int, dtype: torch.dtype, device: torch.device) -> BlockPlan:
    if widest > 256:
        return BlockPlan(16, 16, 4, 1) if dtype == torch.float32 else BlockPlan(32, 16, 4, 2)
    if dtype == torch.float32:
        return BlockPlan(32, 16 if widest > 128 else 32, 4, 1)
    if widest > 128:
        return BlockPlan(64, 32, 4, 2)
    return BlockPlan(128, 64, 8, 3 if is_hopper(device) else 2)


@cache
def plan_probe(dim: int, dtype: torch.dtype, device: torch.device) -> PrefillPlan:
    if INTERPRETED:
        return PrefillPlan(128, BLOCK, 4, 1)
    if dtype == torch.float32 or dim > 256:
        return PrefillPlan(16, BLOCK, 4, 1)
    return PrefillPlan(64, BLOCK, 4, 2) if dim > 128 else PrefillPlan(128, BLOCK, 8, 3)


@cache
def is_pipelined(dim: int, value_dim: int, dtype: torch.dtype, device: torch.device) -> bool:
    return not INTERPRETED and is_hopper(device) and dim == value_dim == PIPELINED_DIM and dtype.itemsize == 2


@cache
def plan_blocks(widest: int, dtype: torch.dtype, device: torch.device) -> PrefillPlan:
    if INTERPRETED:
        return PrefillPlan(TILE, BLOCK, 4, 1) if widest <= 128 else PrefillPlan(TILE // 2, BLOCK // 2, 4, 1)
    if widest > 128 or dtype == torch.float32 or not is_hopper(device):
        return PrefillPlan(*plan_dense(widest, dtype, device))
    # Two programs on a processor hide each other's softmax, which gains more than a deeper pipeline would.
    return PrefillPlan(TILE, BLOCK, 8, 2, 128) if widest > 64 else PrefillPlan(TILE, BLOCK, 4, 3)


def plan_scores(dim: int, dtype: torch.dtype, rows: int) -> BlockPlan:
    """For `block` keys against a tile of the `rows` queries, or of other keys."""
    if dim > 256:
        return BlockPlan(16, 16, 4, 1)
    if dtype == torch.float32 and not INTERPRETED:
        return BlockPlan(16, 32, 4, 1)
    if dim > 128:
        return BlockPlan(16 if rows <= 16 else 32, 32, 4, 2)
    return BlockPlan(16, 64, 4, 2) if rows <= 16 else BlockPlan(64, 128, 4, 3)


def plan_copy(spec: Spec) -> tuple[int, int]:
    """Tokens and warps of a program that packs or copies. Small tiles keep its straight-line code in cache."""
    if INTERPRETED:  # its time goes by programs, whatever their size
        return 128, 4
    return (16, 4) if spec.k.kind == EXACT else (2, 1)


@cache
def plan_unpack(spec: Spec, dtype: torch.dtype, device: torch.device) -> tuple[UnpackPlan, int]:
    """The plan, and the most programs: one wave, since each builds the matrix anew."""
    if spec.k.kind == EXACT:
        tile, warps = plan_copy(spec)
        return UnpackPlan(tile, MAX_DIM, warps, 1), NO_LIMIT
    if INTERPRETED:  # its time goes by tiles, whatever their size
        return UnpackPlan(128, 128, 4, 1), 8
    if max(spec.k.dim, spec.v.dim) > 256:
        return UnpackPlan(32, 32, 4, 3), 2 * processors(device)
    # Shared memory holds a stripe of the matrix, and one of the output.
    channels = 128 if max(spec.k.dim, spec.v.dim) <= 128 and dtype != torch.float32 else 64
    # Five stages fetch codes two tiles ahead, and their positions two more.
    return UnpackPlan(64, channels, 4, 5), 2 * processors(device)


@cache
def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def is_hopper(device: torch.device) -> bool:
    """Other plans keep within the 99 KB of shared memory that every GPU from Ampere on has."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def can_overlap(device: torch.device) -> bool:
    """Whether the device has programmatic dependent launch."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9


def _shared_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor if device.type == "cuda" else 2**17
