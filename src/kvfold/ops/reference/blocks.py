"""Sparse prefill's operations; see `ops.blocks`. Only drawn blocks are gathered, so the work is really skipped."""

from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...compat.torch import cpu_flash_attention
from ..blocks import (
    BLOCK,
    CHANCE_BITS,
    DIAGONAL,
    LEAST_CHANCE,
    LONE,
    MOST_GAIN,
    MOST_UNSEEN,
    NEIGHBOURS,
    TILE,
    UNSEEN,
    WINDOW,
    Segment,
    Tiles,
)
from ..gradients import tracked
from ..sketch import LEVEL_BITS, Draw
from ..state import Partial, Softmax
from .attention import merge, slices
from .draw import capped, chance_of, level_of, list_picks, slots_of, uniform

# The bias of a key that is not read. It is finite, so that a row with no other key has no weight, and no NaN.
HIDDEN = -1e30


def probe_blocks(tiles: Tiles, segment: Segment, softmax: Softmax, weights: Tensor) -> None:
    batch, heads = segment.k.shape[:2]
    probes = _probes(tiles)[:, :, :, None].expand(-1, -1, -1, tiles.q.shape[1] // heads, -1)
    by_member = tiles.q.unflatten(1, (heads, -1)).take_along_dim(probes.transpose(2, 3).flatten(3)[..., None], 3)
    queries = by_member.unflatten(3, (tiles.number, -1)).transpose(2, 3).flatten(2, 4).float() * softmax.scale
    positions, keys = tiles.spans[..., :1] + probes.flatten(2), _in_blocks(segment.k).flatten(2, 3).float()
    size = max(_elements(keys) // keys.shape[2], 32)
    # A head at a time, so that a product has enough rows to be worth reading the keys for.
    for head, part in product(product(range(batch), range(heads)), slices(queries.shape[2], size)):
        own = positions[head][part] - segment.start
        seen = min(-(-(int(own.max()) + 1) // BLOCK) * BLOCK, keys.shape[2])
        if seen > 0:
            shared = min(max(int(own.min()), 0), seen)  # the keys that all of these probes see
            logits = capped(queries[head][part] @ keys[head][:seen].T, softmax)
            logits[:, shared:].masked_fill_(torch.arange(shared, seen, device=own.device) > own[:, None], -torch.inf)
            blocks = slice(segment.start // BLOCK, (segment.start + seen) // BLOCK)
            weights[head][blocks, part] = logits.unflatten(1, (-1, BLOCK)).logsumexp(2).T


def draw_blocks(tiles: Tiles, weights: Tensor, budget: int, seed: int) -> Draw:
    (batch, _, room, _), query_heads = weights.shape, tiles.q.shape[1]
    blocks, starts = torch.arange(room, device=weights.device), TILE * torch.arange(tiles.number, device=weights.device)
    # [sequences, heads, group, tiles, probes, blocks]
    weights = weights.unflatten(3, (tiles.number, -1, tiles.probes)).permute(0, 1, 4, 3, 5, 2)
    is_seen = blocks * BLOCK <= (tiles.spans[..., :1, None] + _probes(tiles))[:, :, None, :, :, None]
    shares = torch.where(is_seen, weights, -torch.inf).softmax(5) / tiles.probes

    first, count, sparse = tiles.spans[:, :, None, None, None].unbind(5)
    starts = starts[:, None]
    is_sparse = (starts < count) & ((starts + TILE).minimum(count) <= sparse)
    is_certain = ~is_sparse | (blocks == 0) | (blocks >= (first + starts - WINDOW) // BLOCK)
    chances = _chances(shares.masked_fill_(is_certain[..., None, :], 0), ~is_certain, is_sparse[..., 0], budget / BLOCK)
    levels = level_of(torch.where(is_certain, 1, chances))
    # Systematic sampling: a block is read where the running sum of the chances passes a whole number.
    steps = (chance_of(levels) * 2**CHANCE_BITS).int() * ((blocks < (first + starts) // BLOCK) & (starts < count))
    positions = (first + starts).expand(*levels.shape[:4], 1).reshape(batch, query_heads, -1)
    offsets = (uniform(positions, query_heads, seed) * 2**CHANCE_BITS).int()
    steps = steps.flatten(1, 2)
    sums = steps.cumsum(3) + offsets[..., None]
    return list_picks(levels.flatten(1, 2), sums >> CHANCE_BITS > sums - steps >> CHANCE_BITS)


def _chances(shares: Tensor, is_drawn: Tensor, is_sparse: Tensor, wanted: float) -> Tensor:
    """Sum the probes' `shares`, [..., tiles, probes, blocks], and spread the unseen weight over the drawn blocks."""
    parts = shares * (wanted / shares.sum((-2, -1), keepdim=True).clamp(min=1 / MOST_GAIN))
    seen = parts.sum(-2)
    lone = (parts - (seen[..., None, :] - parts) * (LONE / (parts.shape[-2] - 1))).clamp(min=0).sum((-2, -1))
    lone = _sum_of_neighbours(lone) / _sum_of_neighbours(is_sparse.float()).clamp(min=1)
    unseen = (lone * UNSEEN).clamp(max=wanted * MOST_UNSEEN) / is_drawn.sum(-1).clamp(min=1)
    return (seen + unseen[..., None]).nan_to_num(1).clamp(LEAST_CHANCE, 1)


def _sum_of_neighbours(x: Tensor) -> Tensor:
    return pad(x, (NEIGHBOURS // 2, NEIGHBOURS // 2 - 1)).unfold(-1, NEIGHBOURS, 1).sum(-1)


def attend_blocks(tiles: Tiles, segment: Segment, drawn: Draw, softmax: Softmax, total: Partial) -> Partial:
    assert segment.v is not None
    (batch, query_heads, tokens, _), group = tiles.q.shape, tiles.q.shape[1] // segment.k.shape[1]
    sides, held = [_in_blocks(x).flatten(0, 2) for x in (segment.k, segment.v)], -(-segment.k.shape[2] // BLOCK)
    # From here on, a row is one tile of one query head.
    queries = pad(tiles.q, (0, 0, 0, -tokens % TILE)) if tokens % TILE else tiles.q
    queries = queries.reshape(-1, TILE, queries.shape[3])
    rows, offsets = (torch.arange(n, device=queries.device) for n in (len(queries), TILE))
    heads = rows // (group * tiles.number)
    firsts = tiles.spans.flatten(0, 1)[heads, 0] + rows % tiles.number * TILE - segment.start
    picks, blocks = drawn.picks.flatten(0, 2), slots_of(drawn).flatten(0, 2) - segment.start // BLOCK
    counts, skipped = ((blocks >= 0) & (blocks < held)).sum(1), drawn.counts.flatten() - (blocks >= 0).sum(1)

    def attend(own: slice, read: Tensor, bias: Tensor) -> Partial:
        """For some of the sorted rows, over [rows, any] blocks. `bias` is [rows, 1 or TILE, their slots]."""
        k, v = (x.index_select(0, read.flatten()).view(len(read), -1, x.shape[2]) for x in sides)
        return _attend(queries.index_select(0, order[own]), k, v, bias, softmax)

    # Rows with about as many blocks go together, so that little of a product is padding.
    (lengths, order), done = counts.sort(descending=True, stable=True), 0
    places, origins = torch.arange(max(int(lengths[0]), 1), device=rows.device), heads[order, None] * held
    listed = picks[order[:, None], (skipped[order, None] + places).clamp(max=picks.shape[1] - 1)]
    is_listed, firsts = places < lengths[:, None], firsts[order, None]
    older = origins + torch.where(is_listed, (listed >> LEVEL_BITS) - segment.start // BLOCK, 0)
    older_bias = torch.where(is_listed, -chance_of(listed).log(), HIDDEN)
    near = firsts // BLOCK + offsets[: DIAGONAL if (firsts % BLOCK).any() else TILE // BLOCK]
    near_bias = torch.where((near >= 0) & (near < held), 0, HIDDEN).repeat_interleave(BLOCK, 1)[:, None]
    near, slots = origins + near.clamp(0, held - 1), torch.arange(near.shape[1] * BLOCK, device=rows.device)
    # For each place in a block at which a tile may start.
    causal = torch.where(slots > (offsets[:BLOCK, None] + offsets)[..., None], HIDDEN, 0).float()
    out, lse = causal.new_empty(len(rows), TILE, segment.v.shape[3]), causal.new_empty(len(rows), TILE)
    while done < len(order):
        most = max(int(lengths[done]), 1)
        own = slice(done, done := done + max(_elements(queries) // ((most + DIAGONAL) * BLOCK * TILE), 1))
        far = attend(own, older[own, :most], older_bias[own, None, :most].repeat_interleave(BLOCK, 2))
        bias = causal.index_select(0, firsts[own, 0] % BLOCK).add_(near_bias[own])
        both = merge(far, attend(own, near[own], bias))
        out.index_copy_(0, order[own], both.out)
        lse.index_copy_(0, order[own], both.lse)

    found = Partial._make(x.view(batch, query_heads, -1, *x.shape[2:])[:, :, :tokens] for x in (out, lse))
    if segment.start:
        return merge(total, found)
    return found if softmax.sink_logits is None else merge(Partial(total.lse.new_zeros(()), total.lse), found)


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
