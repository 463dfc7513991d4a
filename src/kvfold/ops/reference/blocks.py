"""Sparse prefill's operations; see `ops.blocks`. Only drawn blocks are gathered, so the work is really skipped."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...compat.torch import cpu_flash_attention
from ..blocks import BLOCK, CHANCE_BITS, DIAGONAL, LEAST_CHANCE, LONE, TILE, UNSEEN, WINDOW, Segment, Tiles
from ..gradients import tracked
from ..sketch import LEVEL_BITS, Draw
from ..state import Partial, Softmax
from .attention import merge, slices
from .draw import capped, chance_of, level_of, list_picks, slots_of, uniform

# The bias of a key that is not read. It is finite, so that a row with no other key has no weight, and no NaN.
HIDDEN = -1e30


def probe_blocks(tiles: Tiles, segment: Segment, softmax: Softmax, weights: Tensor) -> None:
    (batch, heads, _, _), dim = segment.k.shape, tiles.q.shape[3]
    probes = _probes(tiles)[:, :, :, None].expand(-1, -1, -1, tiles.q.shape[1] // heads, -1)
    members = torch.arange(probes.shape[3], device=probes.device)[:, None]
    rows = (members * tiles.q.shape[2] + probes).flatten(2)
    queries = tiles.q.reshape(batch, heads, -1, dim).take_along_dim(rows[..., None], 2).float() * softmax.scale
    positions, keys = tiles.spans[..., :1] + probes.flatten(2), _in_blocks(segment.k).flatten(2, 3).float()
    for part in slices(rows.shape[2], max(_elements(keys) // keys.shape[:3].numel(), 32)):
        seen = min(-(-(int(positions[:, :, part].max()) + 1 - segment.start) // BLOCK) * BLOCK, keys.shape[2])
        if seen > 0:
            shared = min(max(int(positions[:, :, part].min()) - segment.start, 0), seen)  # all of these probes see
            slots = segment.start + torch.arange(shared, seen, device=keys.device)
            logits = capped(queries[:, :, part] @ keys[:, :, :seen].mT, softmax)
            logits[..., shared:].masked_fill_(slots > positions[:, :, part, None], -torch.inf)
            blocks = slice(segment.start // BLOCK, (segment.start + seen) // BLOCK)
            weights[:, :, blocks, part] = logits.unflatten(3, (-1, BLOCK)).logsumexp(4).mT


def draw_blocks(tiles: Tiles, weights: Tensor, budget: int, seed: int) -> Draw:
    (batch, _, room, _), query_heads = weights.shape, tiles.q.shape[1]
    blocks, starts = torch.arange(room, device=weights.device), TILE * torch.arange(tiles.number, device=weights.device)
    # [sequences, heads, group, tiles, probes, blocks]
    weights = weights.unflatten(3, (tiles.number, -1, tiles.probes)).permute(0, 1, 4, 3, 5, 2)
    is_seen = blocks * BLOCK <= (tiles.spans[..., :1, None] + _probes(tiles))[:, :, None, :, :, None]
    parts = torch.where(is_seen, weights, -torch.inf).softmax(5) * (budget / BLOCK / tiles.probes)  # of the chances

    first, count, sparse = tiles.spans[:, :, None, None, None].unbind(5)
    starts = starts[:, None]
    is_dense = (starts + TILE).minimum(count) > sparse
    is_certain = is_dense | (blocks == 0) | (blocks >= (first + starts - WINDOW) // BLOCK)
    chances = _chances(parts.masked_fill_(is_certain[..., None, :], 0), ~is_certain, budget / BLOCK)
    levels = level_of(torch.where(is_certain, 1, chances))
    # Systematic sampling: a block is read where the running sum of the chances passes a whole number.
    steps = (chance_of(levels) * 2**CHANCE_BITS).int() * ((blocks < (first + starts) // BLOCK) & (starts < count))
    positions = (first + starts).expand(*levels.shape[:4], 1).reshape(batch, query_heads, -1)
    offsets = (uniform(positions, query_heads, seed) * 2**CHANCE_BITS).int()
    steps = steps.flatten(1, 2)
    sums = steps.cumsum(3) + offsets[..., None]
    return list_picks(levels.flatten(1, 2), sums >> CHANCE_BITS > sums - steps >> CHANCE_BITS)


def _chances(parts: Tensor, is_drawn: Tensor, wanted: float) -> Tensor:
    """Sum the probes' `parts`, [..., probes, blocks], and spread the unseen weight evenly over the drawn blocks."""
    seen = parts.sum(-2)
    lone = (parts - (seen[..., None, :] - parts) * (LONE / (parts.shape[-2] - 1))).clamp(min=0).sum((-2, -1))
    spare = (wanted - seen.clamp(max=1).sum(-1)).clamp(min=0)
    unseen = (lone * UNSEEN).minimum(spare) / is_drawn.sum(-1).clamp(min=1)
    return (seen + unseen[..., None]).nan_to_num(1).clamp(LEAST_CHANCE, 1)


def attend_blocks(tiles: Tiles, segment: Segment, drawn: Draw, softmax: Softmax, total: Partial) -> Partial:
    assert segment.v is not None
    (batch, query_heads, tokens, _), group = tiles.q.shape, tiles.q.shape[1] // segment.k.shape[1]
    sides, held = [_in_blocks(x).flatten(0, 2) for x in (segment.k, segment.v)], -(-segment.k.shape[2] // BLOCK)
    # From here on, a row is one tile of one query head.
    queries = pad(tiles.q, (0, 0, 0, -tokens % TILE)).reshape(-1, TILE, tiles.q.shape[3])
    rows, offsets = (torch.arange(n, device=queries.device) for n in (len(queries), TILE))
    heads = rows // (group * tiles.number)
    firsts = tiles.spans.flatten(0, 1)[heads, 0] + rows % tiles.number * TILE - segment.start
    picks, blocks = drawn.picks.flatten(0, 2), slots_of(drawn).flatten(0, 2) - segment.start // BLOCK
    counts, skipped = ((blocks >= 0) & (blocks < held)).sum(1), drawn.counts.flatten() - (blocks >= 0).sum(1)

    def attend(own: Tensor, read: Tensor, is_read: Tensor, bias: Tensor) -> Partial:
        """For some rows, over [rows, any] blocks. `bias` is [rows, 1 or TILE, their slots]."""
        index = (heads[own, None] * held + torch.where(is_read, read, 0)).flatten()
        k, v = (x.index_select(0, index).view(len(own), -1, x.shape[2]) for x in sides)
        return _attend(queries[own], k, v, bias.where(is_read.repeat_interleave(BLOCK, 1)[:, None], HIDDEN), softmax)

    # Rows with about as many blocks go together, so that little of a product is padding.
    (lengths, order), parts, done = counts.sort(descending=True, stable=True), [], 0
    while done < len(order):
        places = torch.arange(max(int(lengths[done]), 1), device=queries.device)
        own = order[done : (done := done + max(_elements(queries) // ((len(places) + DIAGONAL) * BLOCK * TILE), 1))]
        listed = picks[own[:, None], (skipped[own, None] + places).clamp(max=picks.shape[1] - 1)]
        bias = -chance_of(listed).log().repeat_interleave(BLOCK, 1)[:, None]
        older = attend(own, (listed >> LEVEL_BITS) - segment.start // BLOCK, places < counts[own, None], bias)
        near = firsts[own, None] // BLOCK + offsets[:DIAGONAL]
        reach = (firsts[own, None] % BLOCK + offsets)[..., None]
        bias = torch.where(torch.arange(DIAGONAL * BLOCK, device=reach.device) > reach, HIDDEN, 0).float()
        parts.append(merge(older, attend(own, near, (near >= 0) & (near < held), bias)))

    def as_queries(x: list[Tensor]) -> Tensor:
        return torch.cat(x)[order.argsort()].view(batch, query_heads, -1, *x[0].shape[2:])[:, :, :tokens]

    found = Partial(as_queries([x.out for x in parts]), as_queries([x.lse for x in parts]))
    return merge(total if segment.start else Partial(total.lse.new_zeros(()), total.lse), found)


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, softmax: Softmax) -> Partial:
    """Attend [rows, tokens, dim]. Where PyTorch's fused kernel can serve, it is several times as fast."""
    is_tracked = torch.is_grad_enabled() and tracked(q, k, v)
    if q.is_cpu and softmax.softcap is None and k.shape == v.shape and not is_tracked:
        out, lse = cpu_flash_attention(q[:, None], k[:, None], v[:, None], bias[:, None], softmax.scale)
        return Partial(out[:, 0].float(), lse[:, 0])
    logits = capped(q.float() @ k.float().mT * softmax.scale, softmax) + bias
    return Partial(logits.softmax(2) @ v.float(), logits.logsumexp(2))


def _probes(tiles: Tiles) -> Tensor:
    """Return the queries that probe, as [sequences, heads, tiles, probes]. The last real one stands in for padding."""
    stride = TILE // tiles.probes
    index = torch.arange(stride // 2, tiles.number * TILE, stride, device=tiles.q.device).view(tiles.number, -1)
    return index.minimum((tiles.spans[..., 1, None, None] - 1).clamp(min=0))


def _in_blocks(x: Tensor) -> Tensor:
    return pad(x, (0, 0, 0, -x.shape[2] % BLOCK)).contiguous().unflatten(2, (-1, BLOCK))


def _elements(like: Tensor) -> int:
    """Return the most logits to make at once. A CPU wants them in its caches, and a GPU few launches."""
    return 2**20 * torch.get_num_threads() if like.is_cpu else 2**26
