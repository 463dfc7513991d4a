"""A decode step in two launches: `split` attends in partials, and `merge` joins them and stores the chunk."""

import math

import torch

from ..state import Attended, Bounds, Chunk, LastingStorage, Sequences, Softmax, Storage
from . import plans
from .addresses import Constants, describe
from .common import strided_chunk
from .launching import Launcher
from .merge import merge_kernel
from .repeating import Repeat, addresses_of, key_of
from .schedule import MOST_LEAD
from .split import split_kernel


def step(
    storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, bounds: Bounds, write_kv: bool
) -> Attended:
    assert chunk.q is not None
    limit = bounds.limit if write_kv else None
    key, last = key_of(chunk, softmax, limit), getattr(storage, "note", None)
    if type(last) is Repeat and last.key == key and last.sequences is sequences and bounds.longest in last.lengths:
        return last.again(*chunk[:4], softmax)

    spec, (state, constants, capacity), (q, k, v) = storage.spec, describe(storage, sequences), strided_chunk(chunk)
    _, query_heads, columns, _ = chunk.q.shape
    batch, tokens = sequences.lengths.shape[0], columns if chunk.ragged is None else chunk.ragged.most
    group, lanes = query_heads // spec.heads, spec.heads if sequences.even_heads else 1
    rows, grain = batch * spec.heads // lanes, math.gcd(capacity, plans.LONGEST_TILE)
    plan, most, merge = plans.plan_step(
        spec, constants.page, chunk.q.dtype, rows, lanes, group * tokens, tokens, grain, chunk.q.device
    )
    # More programs would find nothing to do.
    programs = min(most, rows * (MOST_LEAD.value + -(-min(bounds.longest, capacity) // plan.block)))

    # A partial is an output and its log-sum-exp, padded so that the next one stays aligned.
    partials = lanes * group * tokens * (programs + 2 * rows) * (spec.v.dim + 4)
    scratch = chunk.q.new_empty(4 * rows + partials, dtype=torch.float32)
    sees_all = tokens == 1 or (k is not None and not spec.window)  # every query sees the same slots
    launch = Launcher(state, q, k, v, chunk.counts, scratch)
    launch(
        split_kernel, (lanes, -(-group * tokens // plan.rows), programs),
        (rows, tokens, capacity, softmax.scale, softmax.softcap),
        (constants, group, lanes, sees_all, plan), num_warps=plan.warps, num_stages=plan.stages,
        launch_pdl=plan.overlaps, maxnreg=plan.registers,
    )  # fmt: skip
    out, lse = finish(launch, chunk, softmax, (rows, tokens, capacity, programs, limit), constants, lanes, merge)
    # The interpreter launches nothing, and a last axis that is not dense had to be copied.
    if key and isinstance(storage, LastingStorage) and launch.launched and key[0][3] == key[1][3] == key[2][3] == 1:
        (first, second), end = launch.launched, -(-bounds.longest // plan.block) * plan.block
        storage.note = Repeat(
            key, sequences, range(end - plan.block + 1, end + 1), addresses_of(state), scratch.numel(),
            (out.shape, out.stride()), first, second._replace(rest=second.rest[2:]),
        )  # fmt: skip
    return Attended(out, lse)


def finish(
    launch: Launcher, chunk: Chunk, softmax: Softmax, sizes: tuple[int, int, int, int, int | None],
    constants: Constants, lanes: int, plan: plans.MergePlan,
) -> Attended:  # fmt: skip
    """The last launch of a step. `sizes` are `merge_kernel`'s; without a limit nothing is stored."""
    assert chunk.q is not None
    (outer, query_heads, columns, _), (rows, tokens, _, _, limit) = chunk.q.shape, sizes
    group = query_heads // constants.heads
    # Tokens before heads, which is the order that the output projection wants. No program writes the columns of a
    # flat batch that belong to no sequence.
    make = chunk.q.new_empty if chunk.ragged is None else chunk.q.new_zeros
    out = make((outer, columns, query_heads, constants.v.dim))
    lse = make((outer, columns, query_heads), dtype=torch.float32) if softmax.returns_lse else None
    launch(
        merge_kernel, (rows * lanes * (group * tokens + (limit is not None)), 1, 1),
        (softmax.sink_logits, out, lse, *sizes),
        (constants, group, lanes, plan), num_warps=plan.warps, launch_pdl=plan.overlaps,
    )  # fmt: skip
    return Attended(out.transpose(1, 2), None if lse is None else lse.transpose(1, 2))
