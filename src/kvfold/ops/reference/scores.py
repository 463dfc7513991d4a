"""What eviction scores are made of, in fp32 and a block at a time. Keys are [batch, heads, tokens, dim]."""

import torch
from torch import Tensor

from ..state import Softmax
from .attention import BLOCK_ELEMENTS, slices

# The most queries, or keys, on the short side of a block.
ROWS = 256
# The most logits that `peak_weights` holds at once, unless one head has more.
LOGITS = 2**25


def received(q: Tensor, k: Tensor, reach: Tensor, scale: float, merged: int, power: int) -> Tensor:
    batch, heads, tokens, _ = k.shape
    total = k.new_zeros(batch, heads, tokens, dtype=torch.float32)
    for rows in slices(q.shape[2], ROWS):
        queries = (q[:, :, rows].float() * scale).unflatten(1, (heads, -1))
        spans = list(slices(tokens, max(BLOCK_ELEMENTS // queries.shape[:4].numel(), 64)))
        parts = [_logits(queries, k, columns, reach[:, :, rows], merged).logsumexp(-1) for columns in spans]
        lse = torch.stack(parts).logsumexp(0).nan_to_num(neginf=0)[..., None]
        for columns in spans:
            logits = _logits(queries, k, columns, reach[:, :, rows], merged)
            total[:, :, columns] += ((logits - lse) * power).exp().sum((2, 3))
    return total


def _logits(queries: Tensor, k: Tensor, columns: slice, reach: Tensor, merged: int) -> Tensor:
    logits = (queries.flatten(2, 3) @ k[:, :, columns].float().mT).unflatten(2, (-1, merged, queries.shape[3]))
    seen = torch.arange(columns.start, columns.stop, device=k.device) < reach[:, :, None, :, None]
    return torch.where(seen, logits.amax(3) if merged > 1 else logits[:, :, :, 0], -torch.inf)


def peak_weights(q: Tensor, k: Tensor, held: Tensor, counted: Tensor, softmax: Softmax) -> Tensor:
    (batch, heads, _, _), queries, tokens = k.shape, q.shape[2], held.shape[2]
    causal = torch.ones(queries, queries, dtype=torch.bool, device=q.device).tril().expand(batch, heads, -1, -1)
    seen = torch.cat([held[:, :, None].expand(-1, heads, queries, -1), causal], 3)
    parts = (q.unflatten(1, (heads, -1)), k, seen, counted[:, None].expand(-1, heads, -1))
    size, peaks = max(LOGITS // (q.shape[1] // heads * queries * k.shape[2]), 1), []
    for x, keys, visible, real in zip(*(x.flatten(0, 1).split(size) for x in parts), strict=True):
        logits = ((x.flatten(1, 2).float() * softmax.scale) @ keys.float().mT).unflatten(1, x.shape[1:3])
        if softmax.softcap is not None:
            logits = (logits / softmax.softcap).tanh() * softmax.softcap
        best = logits.masked_fill_(~visible[:, None], -torch.inf).log_softmax(3)[..., :tokens].amax(1)
        peaks.append(best.masked_fill_(~real[..., None], -torch.inf).amax(1))
    return torch.cat(peaks).unflatten(0, (batch, heads))


def alignment(k: Tensor, inverse: Tensor) -> Tensor:
    spans = list(slices(k.shape[2], max(BLOCK_ELEMENTS // k[:, :, 0].numel(), 64)))
    total = torch.stack([_units(k, inverse, span).sum(2, keepdim=True) for span in spans]).sum(0)
    return torch.cat([(_units(k, inverse, span) * total).sum(3) for span in spans], 2)


def last_similar(k: Tensor, inverse: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    batch, heads, tokens, _ = k.shape
    index = torch.arange(tokens, device=k.device, dtype=torch.int32)
    partners = index.new_zeros(batch, heads, tokens)
    cosines = torch.empty_like(inverse)
    for rows in slices(tokens, ROWS):
        own, found = _units(k, inverse, rows), partners[:, :, rows]
        for columns in slices(tokens, max(BLOCK_ELEMENTS // (batch * heads * ROWS), 64)):
            is_similar = (own @ _units(k, inverse, columns).mT > threshold) & (index[rows, None] != index[columns])
            found.copy_(found.maximum((is_similar * index[columns]).amax(3)))
        other = k.take_along_dim(found.long()[..., None], 2).float() * inverse.gather(2, found.long())[..., None]
        cosines[:, :, rows] = torch.where(found == index[rows], 0, (own * other).sum(3))
    return partners, cosines


def _units(k: Tensor, inverse: Tensor, span: slice) -> Tensor:
    return k[:, :, span].float() * inverse[:, :, span, None]
