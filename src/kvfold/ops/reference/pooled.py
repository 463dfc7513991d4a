"""A sparse step over shared pages, as the plain one over each sequence's own copy of its sketches; see `ops.pooled`."""

import torch
from torch import Tensor

from ..addresses import capacity_of, lengths_of, locate, run_of, take, taken
from ..pooled import PagedSketch, PooledDraw, most_picks
from ..sketch import Draw, Sketch
from ..state import Bounds, Chunk, Sequences, Softmax, Storage
from .draw import chance_of, draw, slots_of, spans_of
from .ragged import rectangular
from .scatter import scatter
from .sketching import sketch_keys
from .store import blocks, store


def store_sketched(storage: Storage, sequences: Sequences, sketch: PagedSketch, chunk: Chunk, bounds: Bounds) -> None:
    chunk = rectangular(chunk)
    assert chunk.k is not None
    slots = run_of(lengths_of(sequences), chunk.tokens, taken(sequences, chunk, bounds))
    for keys, where in blocks(chunk.k.detach(), slots):
        scatter(sketch[:2], sketch_keys(keys.float(), sketch.stats[None]), *locate(where, storage, sequences))
    store(storage, sequences, chunk, bounds)


def draw_pooled(
    storage: Storage, sequences: Sequences, sketch: PagedSketch, chunk: Chunk, softmax: Softmax, may_draw: Tensor
) -> PooledDraw:
    (q, _, _, counts, _), capacity = rectangular(chunk), capacity_of(storage, sequences)
    assert q is not None
    counts = torch.full_like(may_draw, q.shape[2]) if counts is None else counts
    place = locate(torch.arange(capacity, device=q.device).expand(len(q), 1, -1), storage, sequences)
    sketched = sequences.lengths * ((may_draw > 0) & (counts == 1))[:, None]
    own = Sketch(take(sketch.codes, *place), take(sketch.scales, *place), sketch.stats[None], sketched, *sketch[3:])
    first = Chunk(q[:, :, :1], None, None)
    picks, found = (x[:, :, 0].transpose(0, 1) for x in draw(storage, sequences, own, first, softmax, Bounds()))
    room = most_picks(sketch.budget, sketch.shift, capacity)
    is_whole = (spans_of(storage.spec, sequences, own, first)[1][:, 0, 0] == 0) | (found > room).any(0)
    starts = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    return PooledDraw(picks[..., :room].contiguous(), found.contiguous(), starts, (counts * is_whole).int())


def chances_of(drawn: PooledDraw, capacity: int) -> Tensor:
    """Return [sequences, heads, capacity]: the chance with which each slot is read, or 0 if it is not."""
    (heads, lists, _), rows, device = drawn.picks.shape, len(drawn.whole), drawn.picks.device
    owners = (torch.arange(lists, device=device)[:, None] >= drawn.starts[1:]).sum(1)[:, None]
    slots = torch.where(owners < rows, slots_of(Draw(drawn.picks[None], drawn.counts[None]))[0], -1)
    chances = torch.zeros(rows + 1, heads, capacity + 1, device=device)  # the last of each takes what is no pick
    chances[owners, torch.arange(heads, device=device)[:, None, None], slots] = chance_of(drawn.picks)
    return torch.where(drawn.whole[:, None, None] > 0, 1, chances[:-1, :, :-1])
