"""The quantization statistics, with which vectors are packed: keys as H (k - mean) / gain, values as H (sign v)."""

import math
from functools import cache

import torch
from torch import Tensor

from ..addresses import entries
from ..state import (
    GAIN,
    HORIZON,
    KEEPS_MEAN,
    MEAN,
    MIN_CALIBRATION,
    PARTNER,
    POWER_FLOOR,
    QUERY_POWER,
    SIGN,
    Coding,
    Sequences,
    Storage,
)


def of(storage: Storage, sequences: Sequences) -> Tensor | None:
    """Each sequence's."""
    return None if storage.quant_stats is None else entries(storage.quant_stats, sequences.stats_index)


@cache
def _hadamard(coding: Coding, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        block, pair = torch.ones(1, 1), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
        while len(block) < coding.block:
            block = torch.kron(pair, block)
        return torch.block_diag(*[block * coding.block**-0.5] * (coding.dim // coding.block)).to(device)


def rotate(x: Tensor, coding: Coding) -> Tensor:
    """The orthonormal Hadamard transform, which is its own inverse."""
    return x if coding.block == 1 else x @ _hadamard(coding, x.device)


def _row(stats: Tensor, index: int, coding: Coding) -> Tensor:
    return stats[:, :, index : index + 1, : coding.dim]


def enter(x: Tensor, stats: Tensor | None, coding: Coding, is_key: bool) -> Tensor:
    if stats is None:
        return x
    if is_key:
        return rotate((x - _row(stats, MEAN, coding)) / _row(stats, GAIN, coding), coding)
    return rotate(x * _row(stats, SIGN, coding), coding)


def leave(x: Tensor, stats: Tensor | None, coding: Coding, is_key: bool) -> Tensor:
    if stats is None:
        return x
    if is_key:
        return rotate(x, coding) * _row(stats, GAIN, coding) + _row(stats, MEAN, coding)
    return rotate(x, coding) * _row(stats, SIGN, coding).clone()  # autograd keeps it past the next store


def enter_queries(q: Tensor, stats: Tensor | None, coding: Coding) -> tuple[Tensor, Tensor | float]:
    """Queries for packed keys, and what the keys' mean adds to their logits."""
    if stats is None:
        return q, 0.0
    stats = stats.clone()  # autograd keeps it past the next store
    return rotate(q * _row(stats, GAIN, coding), coding), (q * _row(stats, MEAN, coding)).sum(-1, keepdim=True)


def measure(keys: list[tuple[Tensor, Tensor]], stats: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and gain, [batch, heads, dim]. Each block of keys comes with the mask of the tokens that count."""

    def moment(mean: Tensor, order: int) -> Tensor:
        parts = (torch.where(real[..., None], k - mean[:, :, None], 0) for k, real in keys)
        return torch.stack([part.pow(order).sum(2) for part in parts]).sum(0)

    query_power = stats[:, :, QUERY_POWER]
    count = torch.cat([real for _, real in keys], 2).sum(2, keepdim=True)
    mean = moment(torch.zeros_like(query_power), 1) / count
    mean = mean * torch.where(stats[:, :, KEEPS_MEAN] > 0, 1, count / (count + HORIZON))
    key_power = moment(mean, 2)

    def level(power: Tensor) -> Tensor:
        power = power + power.gather(-1, stats[:, :, PARTNER].long())
        log = (power + power.amax(-1, keepdim=True) * 1e-12 + 1e-30).log()
        return (log - log.mean(-1, keepdim=True)).clamp(min=math.log(POWER_FLOOR))

    spread = ((level(key_power) - level(query_power)) / 4).exp()
    usable = (count >= MIN_CALIBRATION) & key_power.sum(-1, keepdim=True).isfinite()
    total = query_power.sum(-1, keepdim=True)
    spread = torch.where(usable & (total > 0) & total.isfinite(), spread, 1)
    return torch.where(usable, mean, 0), spread * stats[:, :, SIGN]
