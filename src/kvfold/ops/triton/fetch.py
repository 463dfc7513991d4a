"""Bring drawn records from the host into a buffer on the GPU, with no help from the CPU.

Whoever first stamps a line with this step's clock owns it for the step, to read it or to replace it. So no record is
overwritten under a pick that was given its line.
"""

import torch
import triton
import triton.language as tl

from .. import sketch as names
from ..sketch import Buffer, Draw, Fetched
from .common import T
from .launching import launch
from .picks import LEVEL_BITS

WAYS = tl.constexpr(names.WAYS)
# Picks that miss in one set at one time want the same line, so the losers try again.
TRIES = tl.constexpr(3)
# A pick for each thread of one warp, and the 32-bit words of their records that are copied at once.
TILE, STRETCH = tl.constexpr(32), tl.constexpr(64)


def fetch(buffer: Buffer, drawn: Draw) -> Fetched:
    (batch, heads, lists, room), (slots, nbytes) = drawn.picks.shape, buffer.source.shape[2:]
    lines = torch.empty_like(drawn.picks)
    buffer.clock.add_(1)
    launch(
        fetch_kernel, (lists, batch * heads, 1),
        (buffer.source, buffer.records, buffer.tags, buffer.stamps, buffer.clock, buffer.tally, *drawn, lines,
         slots, buffer.tags.shape[2], room),
        (heads, nbytes // 4), num_warps=1,
    )  # fmt: skip
    return Fetched(buffer, lines)


@triton.jit(do_not_specialize=["slots", "sets", "room"])
def fetch_kernel(
    source: T, records: T, tags: T, stamps: T, clock: T, tally: T, picks: T, drawn: T, lines: T,
    slots: T, sets: T, room: T, HEADS: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1).to(tl.int64)
    listed = head * tl.num_programs(0) + tl.program_id(0)
    source = source.to(tl.pointer_type(tl.int32)) + head * slots * WORDS
    records = records.to(tl.pointer_type(tl.int32)) + head * sets * WAYS * WORDS
    tags, stamps = tags + head * sets * WAYS, stamps + head * sets * WAYS
    now, count = tl.load(clock + head // HEADS), tl.load(drawn + listed)
    ways, missed = tl.arange(0, WAYS)[None, :], tl.zeros((TILE,), tl.int32)
    for start in tl.range(0, count, TILE, num_stages=1):
        index = start + tl.arange(0, TILE)
        slot = tl.load(picks + listed * room + index, index < count, 0) >> LEVEL_BITS
        first = slot % sets * WAYS
        way = tl.max(tl.where(tl.load(tags + first[:, None] + ways) == slot[:, None] + 1, ways, -1), 1)
        line = _claim(stamps, first + way, (index < count) & (way >= 0), now)
        is_missing = (index < count) & (line < 0)
        for _ in tl.static_range(TRIES):
            ages = now - tl.load(stamps + first[:, None] + ways, cache_modifier=".cg")
            wants = is_missing & (line < 0) & (tl.max(ages, 1) > 0)
            line = tl.maximum(line, _claim(stamps, first + tl.argmax(ages, 1), wants, now))
        is_copied = is_missing & (line >= 0)
        for word in tl.range(0, WORDS, STRETCH, num_stages=1):
            words = word + tl.arange(0, STRETCH)[None, :]
            is_word = is_copied[:, None] & (words < WORDS)
            record = tl.load(source + slot[:, None].to(tl.int64) * WORDS + words, is_word)
            tl.store(records + line[:, None].to(tl.int64) * WORDS + words, record, is_word)
        tl.store(tags + line, slot + 1, is_copied)
        tl.store(lines + listed * room + index, line, index < count)
        missed += is_missing.to(tl.int32)
    tl.atomic_add(tally + 2 * head, count.to(tl.int64), sem="relaxed")
    tl.atomic_add(tally + 2 * head + 1, tl.sum(missed).to(tl.int64), sem="relaxed")


@triton.jit
def _claim(stamps: T, line: T, wants: T, now: T) -> T:
    """The line, or -1 if another has it."""
    before = tl.atomic_xchg(stamps + line, now + tl.zeros_like(line), wants, sem="relaxed")
    return tl.where(wants & (before != now), line, -1)
