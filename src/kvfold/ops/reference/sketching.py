"""Make a sketch of keys.

A sketch must not depend on how its tokens were batched, or a loaded cache would draw otherwise than the saved one.
So its sums are of whole numbers, or in fp64.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..sketch import KEY_PEAK, QUERY_PEAK, STEP, Sketch, sketch_width
from ..state import PARTNER, POWER_FLOOR, QUERY_POWER, SIGN
from .codecs import TINY
from .scatter import scatter


def fit_sketch(keys: Tensor, quant_stats: Tensor) -> Tensor:
    """Compute `Sketch.stats` from a sample of keys. Scale moves between keys and queries, as it does in a format.

    `quant_stats` gives the pairs, the signs and the queries' power; without that power, the keys' alone decides.
    """
    dim, width = keys.shape[3], sketch_width(keys.shape[3])
    keys = keys.to(torch.float32 if keys.is_mps else torch.float64).nan_to_num(0, 0, 0)
    centre = keys.mean(2)
    partner = quant_stats[:, :, PARTNER, :dim].long().expand_as(centre)

    def pooled(power: Tensor) -> Tensor:
        power = power.expand_as(centre).nan_to_num(0, 0, 0)
        power = power + power.gather(2, partner) + TINY
        return (power / power.amax(2, keepdim=True)).clamp(min=POWER_FLOOR**2).float()

    key_power, query_power = (
        pooled((keys - centre[:, :, None]).square().mean(2)),
        pooled(quant_stats[:, :, QUERY_POWER, :dim]),
    )
    balance = (key_power / query_power).sqrt().sqrt() * quant_stats[:, :, SIGN, :dim]
    return torch.stack([pad(centre.float(), (0, width - dim)), pad(balance, (0, width - dim), value=1)], 2)


def encode_sketch(sketch: Sketch, keys: Tensor, slots: Tensor) -> None:
    scatter(sketch[:2], sketch_keys(keys, sketch.stats), None, slots)


def sketch_keys(keys: Tensor, stats: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes and the scales of fp32 keys."""
    (centre, balance), width = stats[:, :, None].unbind(3), stats.shape[3]
    x, unit = _whole((pad(keys, (0, width - keys.shape[3])) - centre) / balance, KEY_PEAK)
    y = x @ _signs(width, x.device)
    step = y.abs().sum(3, keepdim=True).clamp(min=1) * (STEP / width)
    codes = (y / step).floor().clamp(-2, 1)
    # Least squares would shrink the logits, and so flatten the chances. This scale is unbiased, as in RaBitQ.
    scales = x.square().sum(3, keepdim=True) / ((codes + 0.5) * y).sum(3, keepdim=True).clamp(min=1)
    a, b, c, d = (codes.nan_to_num() + 2).to(torch.uint8).unflatten(3, (-1, 4)).unbind(4)
    return a | b << 2 | c << 4 | d << 6, (scales * unit * width**0.5).bfloat16()


def sketch_queries(q: Tensor, stats: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return fp32 queries as whole numbers, their unit, and what the keys' centre adds to their logits."""
    (centre, balance), width = stats[:, :, None].unbind(3), stats.shape[3]
    q = pad(q, (0, width - q.shape[3]))
    rotated = (q * balance) @ _signs(width, q.device) * width**-0.5
    return *_whole(rotated, QUERY_PEAK), (q * centre).sum(3, keepdim=True)


def decode_sketch(codes: Tensor) -> Tensor:
    return torch.stack([codes >> shift & 3 for shift in (0, 2, 4, 6)], -1).flatten(-2).float() - 1.5


def _whole(x: Tensor, peak: int) -> tuple[Tensor, Tensor]:
    unit = x.abs().amax(3, keepdim=True).clamp(min=1e-30) * (1 / peak)
    return (x / unit).round(), unit


@cache
def _signs(width: int, device: torch.device) -> Tensor:
    """Hadamard's matrix. It is built on the device, since a copy from the host would wait for it."""
    with torch.inference_mode(False):
        signs = torch.ones(1, 1, dtype=torch.float32, device=device)
        while len(signs) < width:
            signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
        return signs
