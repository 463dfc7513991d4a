"""The operations with no `KVLayer`: the test owns the memory and the addressing, as a serving engine would."""

from itertools import accumulate

import pytest
import torch

from kvfold import Format, ops
from kvfold.formats.stats import neutral_stats
from kvfold.ops import pages, reference
from kvfold.ops.attention import attend
from kvfold.ops.flash import Flash
from kvfold.ops.state import GAIN, MEAN, Bounds, Chunk, FlatKeys, Ragged, Sequences, Softmax, Spec
from oracle import DEVICE, assert_close, relative_error
from varlen import flash_attn_varlen_func

HEADS, GROUP, PAGE, SLOTS = 2, 2, 16, 7
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def ints(numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=DEVICE)


class Engine:
    """Shuffled pages that each are one run of bytes, residual tokens in shuffled slots, and one set of statistics."""

    def __init__(self, backend, format, sequences, dim, dtype, heads_in_page, window=0, fixed_stats=True):
        format = Format(format, sinks=2, recent=5)
        self.backend, self.dim, self.dtype, self.window = ops.load(backend), dim, dtype, window
        key, value = format.codings(dim, dim)
        spec = Spec(
            key, value, HEADS, format.sinks, format.recent, format.is_calibrated, window, fixed_stats=fixed_stats
        )
        fields, lists = pages.fields_of(spec, dtype), HEADS // heads_in_page
        count = sequences * lists * 8
        # Dead slots may hold anything, and these bytes are NaN in every float.
        size = heads_in_page * PAGE * pages.token_bytes(fields)
        self.memory = torch.full((count + 3, size), 255, dtype=torch.uint8, device=DEVICE)
        tensors = pages.carve(self.memory, fields, heads_in_page, PAGE)
        if spec.sinks:
            for name in ("key_exact", "value_exact"):
                tensors[name] = torch.full((SLOTS, HEADS, 7, dim), torch.nan, dtype=dtype, device=DEVICE)
        if spec.calibrated:
            tensors["frame"] = neutral_stats(dim, dim, None, torch.device(DEVICE)).repeat(SLOTS, HEADS, 1, 1)
            if fixed_stats:
                tensors["frame"][:, :, MEAN] = torch.randn(SLOTS, HEADS, dim) / 4
                tensors["frame"][:, :, GAIN] *= torch.rand(SLOTS, HEADS, dim, device=DEVICE) / 2 + 0.75
        self.storage = pages.storage_of(spec, tensors)
        table = torch.randperm(count + 3)[:count].view(sequences, lists, 8).to(DEVICE, torch.int32)
        slots = torch.randperm(SLOTS)[:sequences].to(DEVICE, torch.int32)
        self.sequences = Sequences(
            ints([[0] * HEADS] * sequences), table.expand(-1, HEADS, -1), residual_index=slots,
            stats_index=torch.full_like(slots, 3) if fixed_stats else slots.flip(0), advances=True,
        )  # fmt: skip
        self.written = [[[] for _ in range(HEADS)] for _ in range(sequences)]

    def tokens(self, count):
        return [torch.randn(count, heads, self.dim).to(DEVICE, self.dtype) for heads in (HEADS * GROUP, HEADS, HEADS)]

    def fill(self, lengths):
        """A head's limit makes it drop the writes that are not meant for it."""
        for head in range(HEADS):
            counts, limits = [row[head] for row in lengths], torch.zeros_like(self.sequences.lengths)
            limits[:, head] = 8 * PAGE
            q, k, v = self.tokens(sum(counts))
            chunk = Chunk.flat(q, k, v, Ragged.of(counts, DEVICE))
            self.backend.store(self.storage, self.sequences._replace(limits=limits), chunk, Bounds())
            self.note(k, v, counts, [head])
        assert self.sequences.lengths.tolist() == lengths

    def note(self, k, v, counts, heads=range(HEADS)):
        for written, pair in zip(self.written, torch.cat([k, v], 2).split(counts), strict=True):
            for head in heads:
                written[head] += pair[:, head]

    def held(self, compares=True):
        """Keys and values side by side, for each sequence and head, as the reference reads them.

        With `compares`, the back end must read the same. That is slow in the interpreter, so it is left for the end.
        """
        lengths = self.sequences.lengths
        positions = torch.arange(8 * PAGE, device=DEVICE)
        positions = torch.where(positions < lengths[..., None], positions, -1)
        both = torch.cat(reference.unpack(self.storage, self.sequences, positions, F32), 3)
        if compares:
            assert_close(torch.cat(self.backend.unpack(self.storage, self.sequences, positions, F32), 3), both)
        return [[x[:count] for x, count in zip(*row, strict=True)] for row in zip(both, lengths.tolist(), strict=True)]

    def oracle(self, q, k, v, counts, softcap=None, sink_logits=None):
        """One query head of one sequence at a time, in fp64."""
        out, lse = q.new_zeros(q.shape, dtype=torch.float64), q.new_zeros(q.shape[:2], dtype=torch.float64)
        for history, start, count in zip(self.held(False), accumulate(counts, initial=0), counts, strict=False):
            own = slice(start, start + count)
            for head in range(HEADS * GROUP):
                new = torch.cat([k, v], 2)[own, head // GROUP]
                keys, values = torch.cat([history[head // GROUP], new]).double().split(self.dim, 1)
                logits = q[own, head].double() @ keys.T * self.dim**-0.5
                logits = logits if softcap is None else softcap * (logits / softcap).tanh()
                at = torch.arange(len(keys), device=DEVICE)
                ages = at[len(keys) - count :, None] - at
                logits = logits.masked_fill((ages < 0) | (ages >= (self.window or len(keys))), -torch.inf)
                lse[own, head] = logits.logsumexp(1)
                if sink_logits is not None:
                    lse[own, head] = lse[own, head].logaddexp(sink_logits[head].double())
                out[own, head] = (logits - lse[own, head, None]).exp() @ values
        return out, lse

    def check(self, counts, **options):
        (q, k, v), before = self.tokens(sum(counts)), self.sequences.lengths.clone()
        wanted = self.oracle(q, k, v, counts, **options)
        chunk, softmax = Chunk.flat(q, k, v, Ragged.of(counts, DEVICE)), Softmax(self.dim**-0.5, **options)
        results = attend(self.backend, self.storage, self.sequences, chunk, softmax, Bounds(), write_kv=True)
        for ours, theirs in zip(results, wanted, strict=True):
            assert_close(ours[0].transpose(0, 1).to(self.dtype), theirs)
        if not self.sequences.advances:
            assert torch.equal(self.sequences.lengths, before)
            self.sequences.lengths[:, 0] += ints(counts)
        assert torch.equal(self.sequences.lengths, before + ints(counts)[:, None])
        self.note(k, v, counts)

    def assert_holds_what_was_written(self, error):
        for held, written in zip(self.held(), self.written, strict=True):
            for ours, theirs in zip(held, map(torch.stack, written), strict=True):
                assert relative_error(ours, theirs) <= error
                assert torch.equal(ours[:2], theirs[:2].float()) and torch.equal(ours[-5:], theirs[-5:].float())


# Each line changes several things at once: the interpreter is slow, and a GPU compiles each anew.
@pytest.mark.parametrize(
    ("format", "error", "dim", "dtype", "heads_in_page", "window", "options"),
    [
        ("int4", 0.12, 128, BF16, 1, 0, {}),
        ("int8", 0.01, 16, F32, HEADS, 0, {"softcap": 3.0, "sink_logits": True}),
        ("exact", 0, 24, F16, 1, 20, {}),
    ],
)
def test_one_flat_batch_of_steps_drafts_and_prefill_chunks(
    backend, format, error, dim, dtype, heads_in_page, window, options
):
    if "sink_logits" in options:
        options = options | {"sink_logits": torch.randn(HEADS * GROUP).to(DEVICE)}
    engine = Engine(backend, format, 4, dim, dtype, heads_in_page, window)
    engine.fill([[70, 9], [3, 40], [0, 0], [20, 50]])
    stats = engine.storage.quant_stats
    before = None if stats is None else stats.clone()
    engine.check([1, 4, 33, 18], **options)  # the steps first, as an engine orders them
    engine.check([19, 1, 0, 3], **options)  # and in any order
    engine.check([1, 0, 5, 1], **options)
    engine.assert_holds_what_was_written(error)
    assert stats is None or torch.equal(stats, before)


@pytest.mark.parametrize(
    ("format", "dim", "dtype", "window", "most_bytes"), [("int4", 128, BF16, 0, 2**20), ("k8v4", 24, F32, 20, 1)]
)
def test_a_callers_flash_attention_gets_the_history_and_the_chunk_end_to_end(
    backend, monkeypatch, format, dim, dtype, window, most_bytes
):
    monkeypatch.setattr("kvfold.ops.flash.FLASH_BYTES", most_bytes)
    engine, lengths, counts = Engine(backend, format, 3, dim, dtype, HEADS, window), [70, 0, 9], [33, 18, 2]
    engine.fill([[x] * HEADS for x in lengths])
    sizes = [min(held, window - 1 if window else held) + count for held, count in zip(lengths, counts, strict=True)]
    keys, ends = FlatKeys(ints([0, *accumulate(sizes)]), sum(sizes), max(sizes)), ints([0, *accumulate(counts)])
    (q, k, v), sinks, heads = engine.tokens(sum(counts)), torch.randn(HEADS * GROUP).to(DEVICE), []

    def kernel(q, k, v, out, softmax):
        heads.append(k.shape[1])
        flash_attn_varlen_func(
            q, k, v, max(counts), ends, keys.most, keys.starts, out=out, causal=True, softmax_scale=softmax.scale,
            window_size=window and [window - 1, 0], softcap=0, s_aux=softmax.sink_logits, num_splits=1, fa_version=3,
        )  # fmt: skip

    chunk, softmax = Chunk.flat(q, k, v, Ragged.of(counts, DEVICE)), Softmax(dim**-0.5, None, sinks, False)
    flash = Flash(kernel, keys, torch.full_like(chunk.q, torch.nan))
    out, _ = attend(engine.backend, engine.storage, engine.sequences, chunk, softmax, Bounds(), False, flash=flash)
    assert out is flash.out and heads == ([1, 1] if most_bytes == 1 else [2])
    assert_close(out[0].transpose(0, 1), engine.oracle(q, k, v, counts, sink_logits=sinks)[0])


def test_lengths_that_the_caller_keeps_and_broadcasts(backend):
    engine = Engine(backend, "k8v4", 2, 16, F32, HEADS)
    lengths = ints([0, 0])[:, None].expand(-1, HEADS)
    engine.sequences = engine.sequences._replace(lengths=lengths, advances=False, even_heads=True)
    for counts in ([2, 40], [1, 1], [17, 3]):
        engine.check(counts)
    engine.assert_holds_what_was_written(0.1)


def test_statistics_are_measured_into_each_sequences_own_entry(backend):
    engine = Engine(backend, "fp8", 2, 16, F32, 1, fixed_stats=False)
    before = engine.storage.quant_stats.clone()
    for counts in ([3, 20], [6, 1]):
        engine.check(counts)
    changed = (engine.storage.quant_stats != before).flatten(1).any(1).nonzero().flatten()
    assert changed.tolist() == sorted(engine.sequences.stats_index.tolist())
    engine.assert_holds_what_was_written(0.04)


def test_a_page_can_be_copied_as_bytes(backend):
    engine = Engine(backend, "plain-int8", 1, 16, F32, HEADS)
    engine.fill([[40, 40]])
    before, table = engine.held(), engine.sequences.table
    spare = next(page for page in range(len(engine.memory)) if page not in table)
    engine.memory[spare], engine.memory[table[0, 0, 1]] = engine.memory[table[0, 0, 1]].clone(), 0
    table[0, 0, 1] = spare
    torch.testing.assert_close(engine.held(), before, atol=0, rtol=0)


@pytest.mark.parametrize(("format", "error", "dtype"), [("int4", 0.13, BF16), ("exact", 0, F32)])
def test_heads_of_size_512(backend, format, error, dtype):
    engine = Engine(backend, format, 1, 512, dtype, 1, fixed_stats=False)
    for counts in ([20], [1], [17]):
        engine.check(counts)
    engine.assert_holds_what_was_written(error)
