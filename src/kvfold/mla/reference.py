"""The operations in plain PyTorch. None reads a tensor on the host."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..ops.reference.codecs import FP8_MAX, divide, fp8_values
from .record import LEAST_POWER, LEAST_SCALE, Fields, Record, Selection


def store(pool: Fields, record: Record, latent: Tensor, rope: Tensor, slots: Tensor | None, power_of_two: bool) -> None:
    """Write [tokens, ...] to their slots, or with no slots to the whole pool in order."""
    codes, scales = (latent, None) if pool.scales is None else _encode(latent, record, power_of_two)
    sources = (codes, scales, rope)
    pairs = [(x, y.to(x.dtype)) for x, y in zip(pool, sources, strict=True) if x is not None and y is not None]
    if slots is None:
        for target, source in pairs:
            target.copy_(source.reshape(target.shape))
        return
    # A dropped token repeats the last kept write. With none, it writes slot 0 back as it is.
    tokens, kept = torch.arange(len(slots), device=slots.device), _exists(pool, slots)
    picks = torch.where(kept, tokens, torch.where(kept, tokens, 0).amax())
    places = _places(pool, slots[picks])
    for target, source in pairs:
        target.index_put_(places, torch.where(kept[picks, None], source[picks], target[0, 0]))


def dequantize(pool: Fields, record: Record, slots: Tensor | None) -> Tensor:
    """[len(slots), width], with zeros for a slot that does not exist."""
    if slots is None:
        return _decode(pool, record).flatten(0, 1)
    places = _places(pool, slots)
    picked = Fields(pool.codes[places], None if pool.scales is None else pool.scales[places], pool.rope[places])
    return torch.where(_exists(pool, slots)[..., None], _decode(picked, record), 0)


def attend(
    q: Tensor, record: Record, selections: Sequence[Selection], scale: float, sink_logits: Tensor | None
) -> tuple[Tensor, Tensor]:
    """One softmax over all selections: [batch, tokens, heads, value width], and [batch, heads, tokens]."""
    batch, tokens, heads, _ = q.shape
    logits, values = [], []
    for selection in selections:
        slots, seen = _select(selection, batch, tokens)
        keys = dequantize(selection.pool, record, slots).float()
        # Queries that share their keys form one matrix, or the product would copy the keys for each.
        products = q.float().reshape(batch, slots.shape[1], -1, record.width) @ keys.mT
        logits.append((products.view(batch, tokens, heads, -1) * scale).masked_fill(~seen[:, :, None], -torch.inf))
        values.append(keys[..., : record.value_width])
    lse = torch.cat(logits, 3).logsumexp(3, keepdim=True)
    lse = lse.masked_fill(lse == -torch.inf, torch.inf)
    out = q.new_zeros((batch, tokens, heads, record.value_width), dtype=torch.float32)
    for x, value in zip(logits, values, strict=True):
        out = out + ((x - lse).exp().view(batch, value.shape[1], -1, x.shape[3]) @ value).view(out.shape)
    if sink_logits is not None:
        out = out * torch.where(lse == torch.inf, 0, (lse - sink_logits[:, None]).sigmoid())
    return out.to(q.dtype), lse[..., 0].mT.contiguous()


def _select(selection: Selection, batch: int, tokens: int) -> tuple[Tensor, Tensor]:
    """[batch, 1 or tokens, keys] slots, -1 for none, and which of them each query sees."""
    pool, table, lengths = selection[:3]
    device, page_size = pool.codes.device, pool.codes.shape[1]
    keys = torch.arange(selection.capacity, device=device)
    if table is None:
        table = torch.arange(batch, device=device)[:, None]
    if selection.is_sparse:
        slots = table
    else:
        pages = table.long().clamp(-1, len(pool.codes))
        slots = pages[:, None, keys // page_size] * page_size + keys % page_size
    if lengths is None:
        return slots, _exists(pool, slots)
    lengths = lengths[:, None, None]
    slots = torch.where(keys < lengths, slots, -1)
    seen = _exists(pool, slots)
    if selection.is_causal:
        queries = torch.arange(tokens, device=device)[:, None]
        counts = tokens if selection.counts is None else selection.counts[:, None, None]
        seen = seen & (queries < counts) & (keys <= lengths - counts + queries)
    return slots, seen


def _exists(pool: Fields, slots: Tensor) -> Tensor:
    return (slots >= 0) & (slots < pool.slots)


def _places(pool: Fields, slots: Tensor) -> tuple[Tensor, Tensor]:
    slots = torch.where(_exists(pool, slots), slots, 0).long()
    return slots // pool.codes.shape[1], slots % pool.codes.shape[1]


def _encode(latent: Tensor, record: Record, power_of_two: bool) -> tuple[Tensor, Tensor]:
    """A tile that holds a NaN or an infinity gets one NaN as its scale and one as every code, on any device."""
    x = _tiled(latent.float(), record)
    peak = x.abs().amax(-1, keepdim=True)
    scale = divide(peak, FP8_MAX).clamp(min=LEAST_POWER if power_of_two else LEAST_SCALE)
    if power_of_two:  # by its bits: log2 may round a number just above a power of two down onto it
        scale = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    is_finite = peak.isfinite()
    codes = (x / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    codes = torch.where(is_finite, codes, 0x7F).flatten(-2)[:, : record.latent]
    bits = torch.where(is_finite, scale.view(torch.int32), 0x7FC00000)[..., 0]
    return codes, pad(bits >> 23, (0, -record.tiles % 8)) if record.planar else bits.view(torch.float32)


def _decode(tokens: Fields, record: Record) -> Tensor:
    codes, scales, rope = tokens
    if scales is None:
        return torch.cat([codes, rope], -1)
    if record.planar:  # the exponent 0 stands for 2^-127, a subnormal number
        scales = (scales[..., : record.tiles].int() << 23).clamp(min=1 << 22).view(torch.float32)
    x = (fp8_values(codes) * 256).masked_fill(codes & 0x7F == 0x7F, torch.nan)
    x = (_tiled(x, record) * scales[..., None]).flatten(-2)[..., : record.latent]
    return torch.cat([x.bfloat16(), rope], -1)


def _tiled(x: Tensor, record: Record) -> Tensor:
    return pad(x, (0, -record.latent % record.tile)).unflatten(-1, (record.tiles, record.tile))
