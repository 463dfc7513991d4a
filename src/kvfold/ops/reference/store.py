"""Pack a chunk and put it in its slots."""

import torch
from torch import Tensor

from ..addresses import chunk_positions, exact_floor, exact_positions, in_pool, slot_of, taken
from ..state import EXACT, GAIN, MEAN, NO_LIMIT, QUERY_POWER, Bounds, Chunk, Coding, Side, Spec, State
from . import codecs, frame
from .scatter import scatter

# Tokens packed at once, which bounds the fp32 copies.
BLOCK = 1024


def store(state: State, spec: Spec, chunk: Chunk, bounds: Bounds) -> None:
    """Append the chunk's real tokens. A row that would pass the limit is left as it is."""
    assert chunk.k is not None and chunk.v is not None
    settle_frame(state, spec, chunk, bounds)
    counts = taken(state, chunk, chunk.k.shape[2], bounds)
    positions = chunk_positions(state.lengths, chunk.k.shape[2], counts[:, 0])
    k, v, ends = chunk.k.detach(), chunk.v.detach(), state.lengths + counts
    pack(state, spec, [(state.k, spec.k, k), (state.v, spec.v, v)], positions, ends)
    keep_exact(state, spec, k, v, positions, ends)
    state.counters.add_(torch.nn.functional.pad(counts, (0, 2))[:, None])


def settle_frame(state: State, spec: Spec, chunk: Chunk, bounds: Bounds) -> None:
    """Take the statistics of rows that are still wholly exact, before the chunk is written."""
    if not spec.calibrated or bounds.shortest > spec.sinks + spec.recent:
        return
    assert chunk.k is not None
    tokens = chunk.k.shape[2]
    counts = taken(state, chunk, tokens, bounds)
    positions = chunk_positions(state.lengths, tokens, counts[:, 0])
    _add_queries(state, spec, None if chunk.q is None else chunk.q.detach(), positions)
    if bounds.longest == NO_LIMIT or bounds.longest + tokens > spec.sinks + spec.recent:
        _calibrate(state, spec, chunk.k.detach(), positions, state.lengths + counts)


def keep_exact(state: State, spec: Spec, k: Tensor, v: Tensor, positions: Tensor, ends: Tensor) -> None:
    """Copy the sinks and the newest to the exact buffer, in rows whose lengths are about to be `ends`."""
    if state.k.exact is not None and state.v.exact is not None:
        slots = slots_for(positions, ends, spec.sinks, spec.sinks + spec.recent)
        scatter([state.k.exact, state.v.exact], [k, v], slots, token_major=False)


def slots_for(positions: Tensor, ends: Tensor, pinned: int, slots: int) -> Tensor:
    """Where each token goes; -1 for padding, and for a token that its own chunk would overwrite."""
    kept = (positions >= 0) & ((positions < pinned) | (positions >= ends - (slots - pinned)))
    return torch.where(kept, slot_of(positions, pinned, slots), -1)


def pack(state: State, spec: Spec, sides: list[tuple[Side, Coding, Tensor]], positions: Tensor, ends: Tensor) -> None:
    slots = slots_for(positions, ends, spec.pinned, state.capacity)
    for side, coding, x in sides:
        targets = [t for t in side[:3] if t is not None]
        for block, where in blocks(x, slots):
            packed: codecs.Packed = (block, None, None)
            if coding.kind != EXACT:
                packed = codecs.encode(frame.enter(block.float(), state.frame, coding, side is state.k), coding)
            sources = [t for t in packed if t is not None]
            if state.paging is not None:  # the pool is one row
                sources = [t.transpose(0, 1).flatten(1, 2)[None] for t in sources]
                where = in_pool(where, state, spec).reshape(1, -1)
            scatter(targets, sources, where, spec.token_major)


def _add_queries(state: State, spec: Spec, q: Tensor | None, positions: Tensor) -> None:
    """Sum the squares of each query channel, in rows that are still wholly exact."""
    assert state.frame is not None
    stored = state.frame[:, :, QUERY_POWER, : spec.k.dim]
    power = torch.where(state.lengths[:, :, None] > spec.sinks, stored, 0)
    if q is not None:
        real = (exact_floor(state, spec) == spec.sinks) & (positions >= spec.sinks)
        for block, counted in blocks(q, real):
            squares = torch.where(counted[:, None, :, None], block.float(), 0).square().sum(2)
            power = power + squares.unflatten(1, (spec.heads, -1)).sum(2)
    stored.copy_(power)


def _calibrate(state: State, spec: Spec, k: Tensor, positions: Tensor, ends: Tensor) -> None:
    """Fix the frame of the rows that stop being wholly exact with this chunk."""
    assert state.frame is not None
    slots = spec.sinks + spec.recent
    closes = (exact_floor(state, spec) == spec.sinks) & (ends > slots)
    held = exact_positions(state, spec)
    held = torch.where(closes & (held >= spec.sinks), held, -1)
    keys = blocks(k, positions >= spec.sinks)
    if state.k.exact is not None:
        keys.append((state.k.exact, held >= 0))
    stats = state.frame[..., : spec.k.dim]
    for row, value in zip((MEAN, GAIN), frame.measure(keys, stats), strict=True):
        stats[:, :, row] = torch.where(closes[:, :, None], value, stats[:, :, row])
    # The codes of these keys were made before there was a frame, and have never been read.
    if state.k.exact is not None:
        pack(state, spec, [(state.k, spec.k, state.k.exact)], held, state.lengths)


def blocks(x: Tensor, per_token: Tensor) -> list[tuple[Tensor, Tensor]]:
    if torch.compiler.is_exporting():  # the number of blocks would fix the length
        return [(x, per_token)]
    return list(zip(x.split(BLOCK, 2), per_token.split(BLOCK, 1), strict=True))
