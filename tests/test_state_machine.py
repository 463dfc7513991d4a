"""Any mix of writes, crops, reorders, forks, resets, reloads and conversions, against plain lists of tensors."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import kvfold
from kvfold import Cache, CacheError, Growable, KVLayer, Ring, Static
from oracle import DEVICE, assert_unchanged, check_write, snapshot, tokens, window_of
from strategies import backends, formats, layouts

# How far a vector may be from the original, as a share of its length. A wrong token would be at 1.4.
SLOP = {"exact": 0, "fp8": 0.15, "int8": 0.04, "plain-int8": 0.04, "int4": 0.6, "k8v4": 0.6, "k4v2": 0.95}


class Row:
    """Every token that a row has seen, and the set of those that it must still hold."""

    def __init__(self, vectors=(), held=()):
        self.vectors, self.held = list(vectors), set(held)

    def needs(self, length, layout):
        window, sinks = getattr(layout, "window", None) or length, getattr(layout, "sinks", 0)
        return {j for j in range(length) if j < sinks or j >= length - window}

    def trim(self, layout):
        if window := getattr(layout, "window", None):
            first = len(self.vectors) - window - getattr(layout, "slack", 0)
            self.held = {j for j in self.held if j < getattr(layout, "sinks", 0) or j >= first}


class Machine(RuleBasedStateMachine):
    @initialize(format=formats, layout=layouts, backend=backends)
    def start(self, format, layout, backend):
        torch.manual_seed(0)
        self.layer, self.rows, self.parent = KVLayer(format, layout, backend=backend), [Row(), Row()], None

    def refuses(self, action):
        before = snapshot(self.layer)
        with pytest.raises(CacheError):
            action()
        assert_unchanged(self.layer, before)

    @rule(count=st.sampled_from([1, 1, 3, 20, 70]), padded=st.booleans())
    def write(self, count, padded):
        q, k, v = tokens(count, len(self.rows), heads=(2, 1), dim=32)
        valid = torch.rand(len(self.rows), count).to(DEVICE) < (0.6 if padded else 1)
        longest = max(len(row.vectors) + int(real.sum()) for row, real in zip(self.rows, valid, strict=True))
        if longest > getattr(self.layer.layout, "capacity", longest):
            return self.refuses(lambda: self.layer(q, k, v, valid))
        check_write(self.layer, q, k, v, valid if padded else None)
        for row, vectors, real in zip(self.rows, torch.cat([k, v], 3)[:, 0], valid, strict=True):
            row.held |= set(range(len(row.vectors), len(row.vectors) + int(real.sum())))
            row.vectors += list(vectors[real])
            row.trim(self.layer.layout)

    @rule(count=st.sampled_from([1, 2, 5, 30, 80]))
    def crop(self, count):
        left = [max(len(row.vectors) - count, 0) for row in self.rows]
        is_whole = all(row.needs(n, self.layer.layout) <= row.held for row, n in zip(self.rows, left, strict=True))
        if not is_whole or count > max(len(row.vectors) for row in self.rows):
            return self.refuses(lambda: self.layer.crop(-count))
        self.layer.crop(-count)
        self.rows = [Row(row.vectors[:n], row.held & set(range(n))) for row, n in zip(self.rows, left, strict=True)]

    @precondition(lambda self: self.layer.lengths)
    @rule(picks=st.lists(st.integers(0, 5), min_size=1, max_size=3))
    def reorder(self, picks):
        picks = [pick % len(self.rows) for pick in picks]
        self.layer.reorder(picks)
        self.rows = [Row(self.rows[pick].vectors, self.rows[pick].held) for pick in picks]

    @rule()
    def fork(self):
        self.parent = self.layer, snapshot(self.layer)
        self.layer = self.layer.fork()

    @precondition(lambda self: any(len(row.vectors) > 60 for row in self.rows))
    @rule()
    def reset(self):
        self.layer.reset()
        self.rows = [Row() for _ in self.rows]

    @rule()
    def reload(self):
        with tempfile.TemporaryDirectory() as folder:
            Cache([self.layer]).save(Path(folder, "cache"))
            (loaded,) = kvfold.load(Path(folder, "cache"), device=DEVICE, backend=self.layer.backend)
        assert all(map(torch.equal, loaded.read(), self.layer.read()))
        self.layer = loaded

    @rule(
        layout=st.sampled_from([Growable(), Static(100), Ring(6, 1, 2), Ring(40, 0, 5, token_major=True), Growable(20)])
    )
    def convert(self, layout):
        lengths = [len(row.vectors) for row in self.rows]
        is_whole = all(row.needs(n, layout) <= row.held for row, n in zip(self.rows, lengths, strict=True))
        if not is_whole or max(lengths) > getattr(layout, "capacity", 10**6):
            return self.refuses(lambda: kvfold.convert(self.layer, layout=layout))
        had_gap = [len(row.held) < len(row.vectors) for row in self.rows]
        old_sinks = window_of(self.layer)["sinks"]
        kvfold.convert(self.layer, layout=layout)
        for row, has_gap in zip(self.rows, had_gap, strict=True):
            if has_gap:  # sinks that stop being sinks cannot join the ring across a gap
                row.held -= set(range(getattr(layout, "sinks", 0), old_sinks))
            row.trim(layout)

    @invariant()
    def holds_what_the_lists_do(self):
        if self.parent:
            assert_unchanged(*self.parent)
        if not any(row.vectors for row in self.rows):
            assert not any(self.layer.lengths)
            return
        assert self.layer.lengths == [len(row.vectors) for row in self.rows]
        keys, values, positions = self.layer.read()
        for row, ours, where in zip(
            self.rows, torch.cat([keys, values], 3)[:, 0], positions[:, 0].tolist(), strict=True
        ):
            assert where == sorted(row.held) + [-1] * (len(where) - len(row.held))
            if row.held:
                wanted = torch.stack([row.vectors[j] for j in sorted(row.held)])
                assert (
                    (ours[: len(wanted)] - wanted).norm(dim=1) <= SLOP[self.layer.format.name] * wanted.norm(dim=1)
                ).all()


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=50, stateful_step_count=25)
