"""A serving engine's sparse step: sketches in shared pages, and a pool of lists for sequences of any lengths."""

import pytest
import torch

from kvfold import Format, ops
from kvfold.formats.stats import neutral_stats
from kvfold.ops import pages, reference
from kvfold.ops.addresses import narrowed
from kvfold.ops.pooled import PagedSketch, sketch_fields
from kvfold.ops.reference.pooled import chances_of
from kvfold.ops.sketch import Sketch, sketch_width
from kvfold.ops.state import Bounds, Chunk, Ragged, Sequences, Softmax, Spec
from oracle import DEVICE, assert_close, needs_gpu

F32, BF16 = torch.float32, torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, for the NaN of dead slots


@pytest.fixture
def backend(backend):
    if backend == "numba":
        pytest.skip("It has the reference's.")
    return backend


def ints(numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=DEVICE)


class Engine:
    """Shuffled pages and slots, with one set of statistics. It stores a step's tokens, and then attends."""

    def __init__(
        self, backend, rows, capacity, page=128, heads=1, group=2, dim=32, dtype=F32, format="int4", budget=32,
        shift=31, softcap=None,
    ):  # fmt: skip
        self.backend, self.shape, self.dtype = ops.load(backend), (heads, group, dim), dtype
        spec = Spec(*Format(format).codings(dim, dim), heads, 4, 64, True, fixed_stats=True)
        fields, count = pages.fields_of(spec, dtype) | sketch_fields(dim), rows * capacity // page
        # Dead slots may hold anything, and these bytes are NaN in every float.
        memory = torch.full((count, heads * page * pages.token_bytes(fields)), 255, dtype=torch.uint8, device=DEVICE)
        tensors = pages.carve(memory, fields, heads, page)
        for name in ("key_exact", "value_exact"):
            tensors[name] = torch.full((rows, heads, 68, dim), torch.nan, dtype=dtype, device=DEVICE)
        tensors["frame"] = neutral_stats(dim, dim, None, torch.device(DEVICE)).repeat(1, heads, 1, 1)
        stats = torch.zeros(heads, 2, sketch_width(dim))
        stats[:, 0, :dim], stats[:, 1] = torch.randn(heads, dim) / 4, torch.rand(heads, sketch_width(dim)) / 2 + 0.75
        self.storage, self.softmax = pages.storage_of(spec, tensors), Softmax(dim**-0.5, softcap, returns_lse=False)
        self.sketch = PagedSketch(tensors["sketch_codes"], tensors["sketch_scales"], stats.to(DEVICE), budget, shift, 5)
        table, slots = (torch.randperm(x).to(DEVICE, torch.int32) for x in (count, rows))
        self.lengths, self.capacity = ints([0] * rows), capacity
        self.sequences = Sequences(
            self.lengths[:, None].expand(-1, heads), table.view(rows, 1, -1).expand(-1, heads, -1), None, slots,
            torch.zeros_like(slots), even_heads=True,
        )  # fmt: skip

    def write(self, counts, backend=None):
        """Returns the queries, and the keys."""
        (heads, group, dim), ragged = self.shape, Ragged.of(counts, DEVICE)
        q, k, v = (
            torch.randn(sum(counts), x, dim, device=DEVICE).to(self.dtype) for x in (heads * group, heads, heads)
        )
        chunk = Chunk.flat(None, k, v, ragged)
        (backend or self.backend).store_sketched(self.storage, self.sequences, self.sketch, chunk, Bounds())
        self.lengths += ragged.counts
        return Chunk(2 * q[:, :, None], None, None) if set(counts) == {1} else Chunk.flat(2 * q, None, None, ragged), k

    def draw(self, chunk, may_draw=None, rows=slice(None), backend=None):
        _, sequences = narrowed(self.storage, self.sequences, rows)
        may_draw = torch.ones_like(sequences.residual_index) if may_draw is None else ints(may_draw)
        return (backend or self.backend).draw_pooled(
            self.storage, sequences, self.sketch, chunk, self.softmax, may_draw
        )

    def chances(self, drawn, rows=slice(None)):
        """Of the packed slots."""
        slots = torch.arange(self.capacity, device=DEVICE)
        return chances_of(drawn, self.capacity) * ((slots >= 4) & (slots < self.lengths[rows, None, None] - 64))

    def check(self, chunk, drawn, out=None):
        """Compare with fp64 attention, in which a token counts 1 / its chance times."""
        if out is None:
            out = self.backend.step_pooled(self.storage, self.sequences, chunk, self.softmax, drawn).out
        q, out = (x.transpose(1, 2).flatten(0, 1) for x in (chunk.q, out))
        (_, group, _), (scale, softcap, *_), slots = (
            self.shape,
            self.softmax,
            torch.arange(self.capacity, device=DEVICE),
        )
        positions = torch.where(slots < self.sequences.lengths[..., None], slots, -1)
        counts, chances = [1] * len(q) if chunk.counts is None else chunk.counts.tolist(), self.chances(drawn)
        for row, (queries, ours) in enumerate(zip(q.split(counts), out.split(counts), strict=True)):
            length, own = int(self.lengths[row]), slice(row, row + 1)
            keys, values = reference.unpack(*narrowed(self.storage, self.sequences, own), positions[own], F32)
            is_exact = (slots < 4) | (slots >= length - 64)
            times = torch.where(is_exact, 1, torch.where(chances[row] > 0, 1 / chances[row], 0))
            times, k, v = (x.double().repeat_interleave(group, 0) for x in (times[:, None], keys[0], values[0]))
            logits = queries.double().transpose(0, 1) @ k.mT * scale
            weights = (softcap * (logits / softcap).tanh() if softcap else logits).exp() * times
            weights *= slots <= torch.arange(length - len(queries), length, device=DEVICE)[:, None]
            wanted = (weights / weights.sum(2, keepdim=True) @ v).transpose(0, 1)
            assert torch.equal(ours.isnan(), wanted.isnan())
            if len(queries):
                assert_close(ours.nan_to_num(), wanted.nan_to_num())


def differs(a, b):
    """The share of picks that only one has. Rounding may put a few on the other side of their thresholds."""
    return ((a > 0) != (b > 0)).sum() / (a > 0).sum()


@pytest.mark.parametrize(("dim", "dtype"), [(24, F32), (128, BF16)])
def test_a_store_writes_the_sketches_that_a_layer_would_make(backend, dim, dtype):
    engine = Engine(backend, 2, 64, page=16, heads=2, dim=dim, dtype=dtype)
    written = [engine.write(counts)[1].split(counts) for counts in ([20, 35], [2, 0])]
    for row, keys in enumerate(torch.cat(x).transpose(0, 1)[None].float() for x in zip(*written, strict=True)):
        found = [x[engine.sequences.table[row, 0]].transpose(0, 1).flatten(1, 2)[None] for x in engine.sketch[:2]]
        wanted = Sketch(*(x.clone() for x in found), engine.sketch.stats[None], None, 0, 0, 0)
        wanted.codes.fill_(255)
        reference.encode_sketch(wanted, keys, torch.arange(keys.shape[2], device=DEVICE).expand(1, 2, -1))
        assert (found[0] != wanted.codes).float().mean() < 0.005  # a division may round the other way
        torch.testing.assert_close(found[1], wanted.scales, rtol=0.01, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "options",
    [{"heads": 2, "shift": 5}, {"page": 512, "group": 3, "dim": 128, "dtype": BF16, "format": "k8v4", "softcap": 9.0}],
)
def test_long_sequences_draw_and_the_others_are_read_whole(backend, options, monkeypatch):
    if backend == "triton" and DEVICE == "cpu":  # so that a list takes several rounds, as a very long one does
        monkeypatch.setattr("kvfold.ops.triton.pooled_draw.NOTED", 512)
    engine = Engine(backend, 4, 1536, **options)
    engine.write([1400, 100, 300, 300], reference)
    chunk, _ = engine.write([1] * 4, reference)
    drawn = engine.draw(chunk, [1, 1, 1, 0])
    chances, budget = engine.chances(drawn), 32 + (1333 >> options.get("shift", 31))
    assert drawn.whole.tolist() == [0, 1, 0, 1] and 0.5 < (chances[0] > 0).sum(1).float().mean() / budget < 1.6
    assert differs(chances, engine.chances(engine.draw(chunk, [1, 1, 1, 0], backend=reference))) < 0.01
    engine.check(chunk, drawn)
    if engine.shape[0] == 1:  # alone, a sequence has more lists, and the very same picks
        alone = engine.draw(chunk._replace(q=chunk.q[:1]), rows=slice(1))
        assert torch.equal(engine.chances(alone, slice(1)), chances[:1])


def test_drafts_read_every_token_beside_a_step_that_draws(backend):
    engine = Engine(backend, 3, 512, group=6)
    engine.write([400, 300, 400], reference)
    chunk, _ = engine.write([4, 0, 1], reference)
    drawn = engine.draw(chunk)
    assert drawn.whole.tolist() == [4, 0, 0] and 10 < (engine.chances(drawn)[2] > 0).sum() < 60
    engine.check(chunk, drawn)


def test_a_sequence_whose_picks_overflow_is_read_whole(backend, monkeypatch):
    """A NaN query makes every slot of its KV head certain. The group's other queries must still be right."""
    for module in ("reference.pooled", "triton.pooled_draw")[: 1 + (backend == "triton")]:
        monkeypatch.setattr(f"kvfold.ops.{module}.most_picks", lambda *_: 96)
    engine = Engine(backend, 2, 512)
    engine.write([500, 400], reference)
    chunk, _ = engine.write([1, 1], reference)
    chunk.q[0, 0] = torch.nan
    drawn = engine.draw(chunk)
    assert drawn.whole.tolist() == [1, 0]
    engine.check(chunk, drawn)


@needs_gpu
@pytest.mark.parametrize(("rows", "capacity", "budget"), [(4, 32768, 1024), (140, 4096, 128)])
def test_one_cuda_graph_serves_every_length(rows, capacity, budget):
    """The second batch has more lists than a launch has programs."""
    engine = Engine("triton", rows, capacity, page=256, heads=8, group=4, dim=128, dtype=BF16, budget=budget, shift=6)
    chunk, may_draw = engine.write([1] * rows)[0], ints([1] * rows)

    def step():
        drawn = engine.backend.draw_pooled(
            engine.storage, engine.sequences, engine.sketch, chunk, engine.softmax, may_draw
        )
        return drawn, engine.backend.step_pooled(engine.storage, engine.sequences, chunk, engine.softmax, drawn).out

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        drawn, out = step()
    for counts in ([capacity // 2, 100, 0, capacity // 4], [capacity // 3, 0, capacity - 99, 5]):
        engine.write(counts * (rows // 4))
        chunk.q.copy_(engine.write([1] * rows)[0].q)
        graph.replay()
        assert drawn.whole.tolist() == (engine.lengths < 2 * budget).tolist()
        assert differs(engine.chances(drawn), engine.chances(engine.draw(chunk, backend=reference))) < 0.01
        engine.check(chunk, drawn, out)
