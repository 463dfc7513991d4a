"""Choose the slots that a sparse step reads; see `ops.sketch`."""

import torch
from torch import Tensor

from ..addresses import counts_of, entries, lengths_of, quantized_end, residual_positions
from ..sketch import (
    GOLDEN,
    LEAST_GAIN,
    LEVEL_BITS,
    LEVEL_ZERO,
    MIXER,
    MOST_SAMPLES,
    ROUNDS,
    RUN,
    SALT,
    SAMPLE,
    SAMPLE_EVERY,
    TAIL,
    Draw,
    Sketch,
    first_drawn,
)
from ..state import Bounds, Chunk, Sequences, Softmax, Spec, Storage
from .sketching import decode_sketch, sketch_queries

# Slots whose sketches are decoded at once.
BLOCK = 4096
WORD = 2**32 - 1


@torch.no_grad()
def draw(
    storage: Storage, sequences: Sequences, sketch: Sketch, chunk: Chunk, softmax: Softmax, bounds: Bounds
) -> Draw:
    assert chunk.q is not None
    spec, (batch, heads, capacity, _) = storage.spec, sketch.codes.shape
    q = chunk.q.float().reshape(batch, heads, -1, spec.k.dim) * softmax.scale
    slots = torch.arange(min(max(bounds.longest, 1), capacity), device=q.device)
    first, (end, span, budget) = first_drawn(spec.sinks), spans_of(spec, sequences, sketch, chunk)

    logits = capped(_estimates(q, sketch, len(slots)), softmax)
    offsets = _offsets(logits, _residual_lse(storage, sequences, q, softmax), first, span, budget)
    chances = (logits + offsets).exp().sum(2)
    chances = torch.where((slots >= first) & (slots < first + span) & (chances < 1), chances, 1)
    levels = level_of(chances)
    is_read = (slots >= spec.sinks) & (slots < end) & (uniform(slots, heads, sketch.seed) < chance_of(levels))
    return list_picks(levels[:, :, None], is_read[:, :, None])


def spans_of(spec: Spec, sequences: Sequences, sketch: Sketch, chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
    """Return each head's end of packed slots, how many it draws from (0 if it reads them all), and its budget."""
    lengths, counts = lengths_of(sequences), counts_of(chunk)
    end = quantized_end(spec, sequences) if counts is None else quantized_end(spec, sequences) * (counts > 0)
    span = sketch.lengths[..., None].minimum(end.minimum(lengths - TAIL)) - first_drawn(spec.sinks)
    budget = sketch.budget + (span.clamp(min=0) >> sketch.shift)
    return end, torch.where(span > LEAST_GAIN * budget, span, 0), budget


def list_picks(levels: Tensor, is_read: Tensor) -> Draw:
    """Gather the places that are read, in order, from [sequences, heads, lists, places]."""
    room = levels.shape[3]
    picks = torch.arange(room, dtype=torch.int32, device=levels.device) << LEVEL_BITS | levels
    targets = torch.where(is_read, is_read.cumsum(3) - 1, room)
    picks = levels.new_zeros(*levels.shape[:3], room + 1).scatter_(3, targets, picks)
    return Draw(picks[..., :-1].contiguous(), is_read.sum(3, dtype=torch.int32))


def level_of(chances: Tensor) -> Tensor:
    return ((chances.view(torch.int32) + 2**19 >> 20) - LEVEL_ZERO).clamp(min=1)


def chance_of(picks: Tensor) -> Tensor:
    return ((picks & 2**LEVEL_BITS - 1) + LEVEL_ZERO << 20).view(torch.float32)


def slots_of(drawn: Draw) -> Tensor:
    """Laid out as the picks, with -1 for none."""
    is_listed = torch.arange(drawn.picks.shape[3], device=drawn.picks.device) < drawn.counts[..., None]
    return torch.where(is_listed, drawn.picks >> LEVEL_BITS, -1)


def _estimates(q: Tensor, sketch: Sketch, slots: int) -> Tensor:
    """[sequences, heads, group, slots] logits."""
    whole, unit, shift = sketch_queries(q, sketch.stats)
    products = torch.cat([whole @ decode_sketch(x).mT for x in sketch.codes[:, :, :slots].split(BLOCK, 2)], 3)
    return products * sketch.scales[:, :, :slots].mT * unit + shift


def _residual_lse(storage: Storage, sequences: Sequences, q: Tensor, softmax: Softmax) -> Tensor:
    """A query head that gives most of its weight to these tokens needs few of the others."""
    if storage.k.residual is None:
        return torch.full_like(q[..., :1], -torch.inf)
    logits = capped(q @ entries(storage.k.residual, sequences.residual_index).float().mT, softmax)
    is_held = residual_positions(storage.spec, sequences)[:, :, None] >= 0
    return torch.where(is_held, logits, -torch.inf).logsumexp(3, keepdim=True)


def _offsets(logits: Tensor, residual_lse: Tensor, first: int, span: Tensor, budget: Tensor) -> Tensor:
    """For each query head. A slot's chance is the sum of exp(logit + offset), and the chances add up to the budget."""
    index = torch.arange(MOST_SAMPLES * SAMPLE, device=span.device)
    sampled = first + ((index // RUN * GOLDEN & WORD) * (span // RUN) >> 32) * RUN + index % RUN
    sampled = sampled.clamp(max=logits.shape[3] - 1)[:, :, None].expand(*logits.shape[:3], -1)
    x, stands_for = logits.gather(3, sampled).unflatten(3, (-1, SAMPLE)), span[..., None, None].float() / SAMPLE
    lse = torch.logaddexp(x.logsumexp(4, keepdim=True) + stands_for.log(), residual_lse[..., None])
    weights = (x - lse).exp().sum(2, keepdim=True)
    factor = torch.zeros_like(weights[..., :1])
    for _ in range(ROUNDS):
        is_heavy = weights * factor >= 1
        light = torch.where(is_heavy, 0, weights).sum(4, keepdim=True).clamp(min=1e-30)
        factor = factor.maximum((budget[..., None, None] / stands_for - is_heavy.sum(4, keepdim=True)) / light)
    samples = (-(-span // (SAMPLE_EVERY * budget))).clamp(max=MOST_SAMPLES)[..., None]
    return torch.where(index[:MOST_SAMPLES] < samples, (factor.log() - lse)[..., 0], 0).sum(3, keepdim=True) / samples


def uniform(slots: Tensor, heads: int, seed: int) -> Tensor:
    """[heads, slots] in [0, 1). They are the same at every step, so a step reads much of what the last one did."""
    salts = (seed * heads + torch.arange(heads, device=slots.device)[:, None]) * SALT
    x = (slots + salts) * GOLDEN & WORD
    return (((x ^ x >> 15) * MIXER & WORD) >> 9).float() * 2.0**-23


def capped(logits: Tensor, softmax: Softmax) -> Tensor:
    return logits if softmax.softcap is None else (logits / softmax.softcap).tanh() * softmax.softcap
