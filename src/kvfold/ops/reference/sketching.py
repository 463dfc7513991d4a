"""Make a sketch of keys. It is rare work on large tensors, so every back end leaves it to PyTorch.

A sketch must not depend on how its tokens were batched, or a loaded cache would draw otherwise than the saved one.
So its sums are of whole numbers, or in fp64.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..sketch import BALANCE, CENTRE, CHANNEL, QUERY_PEAK, sketch_width
from ..state import PARTNER, POWER_FLOOR, QUERY_POWER, SIGN
from .codecs import TINY

# The step of the 2-bit grid, in mean sizes of a channel. It is the best one for Gaussian numbers.
STEP = 1.25


def fit_sketch(keys: Tensor, quant_stats: Tensor) -> Tensor:
    """`Sketch.stats` from a sample of keys: the rotary pairs that move the logits most, balanced as a format's are.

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
    channels = (key_power * query_power).argsort(dim=2, descending=True, stable=True)[..., :width]
    balance = ((key_power / query_power).sqrt().sqrt() * quant_stats[:, :, SIGN, :dim]).gather(2, channels)
    rows = {CENTRE: centre, CHANNEL: channels, BALANCE: balance}
    return torch.stack([pad(x.float(), (0, max(dim, width) - x.shape[2])) for _, x in sorted(rows.items())], 2)


def encode_sketch(keys: Tensor, stats: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and scales of fp32 keys. One that is not finite gets a NaN scale, and is then always read."""
    width, keys = sketch_width(keys.shape[3]), keys - stats[:, :, None, CENTRE, : keys.shape[3]]
    x, balance = _kept(keys, stats, width)
    x, unit = _whole(torch.where(balance == 0, 0, x / balance))
    y = x @ _signs(width, x.device)
    step = y.abs().sum(3, keepdim=True).clamp(min=1) * (STEP / width)
    codes = (y / step).floor().clamp(-2, 1)
    # Least squares would shrink the logits, and so flatten the chances. This scale is unbiased, as in RaBitQ.
    scales = x.square().sum(3, keepdim=True) / ((codes + 0.5) * y).sum(3, keepdim=True).clamp(min=1)
    scales = torch.where(keys.isfinite().all(3, keepdim=True), scales, torch.nan)  # also in a channel that is left out
    a, b, c, d = (codes.nan_to_num() + 2).to(torch.uint8).unflatten(3, (-1, 4)).unbind(4)
    return a | b << 2 | c << 4 | d << 6, (scales * unit * width**0.5).bfloat16()


def sketch_queries(q: Tensor, stats: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """fp32 queries as whole numbers, their unit, and what the keys' centre adds to their logits."""
    width = sketch_width(q.shape[3])
    x, balance = _kept(q, stats, width)
    shift = (q * stats[:, :, None, CENTRE, : q.shape[3]]).sum(3, keepdim=True)
    return *_whole((x * balance) @ _signs(width, q.device) * width**-0.5), shift


def decode_sketch(codes: Tensor) -> Tensor:
    return torch.stack([codes >> shift & 3 for shift in (0, 2, 4, 6)], -1).flatten(-2).float() - 1.5


def _kept(x: Tensor, stats: Tensor, width: int) -> tuple[Tensor, Tensor]:
    channels = stats[:, :, None, CHANNEL, :width].long().expand(-1, -1, x.shape[2], -1)
    return x.gather(3, channels), stats[:, :, None, BALANCE, :width]


def _whole(x: Tensor) -> tuple[Tensor, Tensor]:
    unit = x.abs().amax(3, keepdim=True).clamp(min=1e-30) * (1 / QUERY_PEAK)
    return (x / unit).round(), unit


@cache
def _signs(width: int, device: torch.device) -> Tensor:
    """Hadamard's matrix. It is built on the device, since a copy from the host would wait for it."""
    with torch.inference_mode(False):
        signs = torch.ones(1, 1, dtype=torch.float32, device=device)
        while len(signs) < width:
            signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
        return signs
