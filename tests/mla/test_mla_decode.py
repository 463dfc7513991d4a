"""Attention over the latent cache, against the oracle."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfold import CacheError, mla
from kvfold.mla import operators
from kvfold.mla.record import V3, Record
from mla_oracle import assert_attends, attend, dense_slots, ints, randn
from oracle import DEVICE, needs_gpu, relative_error

SCALE = 0.135234


def filled(pages, page_size=64, width=576):
    """Records, and what they hold. With power-of-two scales every kernel reads exactly that."""
    records = mla.quantize(randn(pages, page_size, 1, width), True)
    return records, mla.dequantize(records)


def flat(slots):
    return sorted({slot for row in slots for query in row for slot in query})


@pytest.fixture(params=["chosen", "coded", "wide"])
def plan(request, monkeypatch):
    """Only a Hopper GPU would choose the last two."""
    pytest.importorskip("triton")
    from kvfold.mla.triton import plans

    if request.param != "chosen":
        if DEVICE == "cuda" and torch.cuda.get_device_capability()[0] != 9:
            pytest.skip("needs Hopper's shared memory")
        forced = plans.CODED if request.param == "coded" else plans.WIDE
        monkeypatch.setattr(plans, "plan_attention", lambda *_: forced)


def test_the_worked_example(backend):
    x, q = torch.zeros(8, 64, 1, 576), torch.zeros(1, 1, 1, 576, dtype=torch.bfloat16, device=DEVICE)
    x[7, 0, 0, :512], x[2, 1, 0, :512], x[2, 1, 0, 512], q[..., 512] = 4, 8, 1, 1
    records, indices = mla.quantize(x.to(q), True), ints([[[448, 129, -1]]])
    for sink, value in ((None, 7), (math.log(4), 3.5), (-math.inf, 7), (math.inf, 0)):
        sinks = None if sink is None else torch.tensor([sink], device=DEVICE)
        out, lse = mla.decode_sparse(q, records, indices, scale=math.log(3), sink_logits=sinks, backend=backend)
        assert torch.equal(out, torch.full_like(q[..., :512], value))
        assert lse.item() == pytest.approx(1.3863, abs=1e-4)


@pytest.mark.parametrize(
    ("dtype", "is_packed", "causal"),
    [(torch.bfloat16, True, True), (torch.bfloat16, False, False), (torch.float16, False, True)],
)
def test_dense_decode_ignores_dead_slots_and_garbage_pages(backend, dtype, is_packed, causal):
    table, lengths = [[2, 0], [1, -5], [2**30, 9]], [66, 1, 0]
    q, (records, keys) = randn(3, 2, 3, 576, dtype=dtype), filled(3)
    cache, slots = records if is_packed else keys.to(dtype), dense_slots(table, lengths, 64, 2, causal)
    dirty = torch.full_like(cache, 0xFF if is_packed else torch.nan)
    dirty.flatten(0, 1)[flat(slots)] = cache.flatten(0, 1)[flat(slots)]
    results = mla.decode(q, dirty, ints(table), ints(lengths), causal=causal, backend=backend)
    assert results[0].dtype == dtype
    assert_attends(results, attend(q, keys, slots, 576**-0.5))
    clean = mla.decode(q, cache, ints(table), ints(lengths), causal=causal, backend=backend)
    torch.testing.assert_close(results, clean, atol=0, rtol=0)


def test_pages_outside_the_pool_and_lengths_past_the_table_are_skipped(backend):
    q, (records, keys) = randn(2, 1, 2, 576), filled(3)
    table = ints([[2**26, 0], [1, -1]])  # the first page's slots would wrap round to 0 in 32 bits
    results = mla.decode(q, records[1:2], table, ints([2**31 - 1, 99]), backend=backend)
    assert_attends(results, attend(q, keys, [[list(range(64, 128))], [[]]], 576**-0.5))


@pytest.mark.parametrize("width", [576, 512])
def test_sparse_decode_with_every_option(backend, width):
    q, sinks = randn(2, 2, 3, width), randn(3, dtype=torch.float32) + 3
    (records, keys), (extra, extra_keys) = filled(2, 4, width), filled(3, 2, width)
    indices = [[[3, -1, 3, 7], [8, 2**31 - 1, -9, 0]], [[-1, 2, 4, 5], [6, 5, 4, 3]]]
    extra_indices = [[[5, 0], [-1, 1]], [[2, 3], [1, 1]]]
    results = mla.decode_sparse(
        q, records, ints(indices), SCALE, lengths=ints([9, 1]), sink_logits=sinks,
        extra_records=extra, extra_indices=ints(extra_indices), extra_lengths=ints([1, 0]), backend=backend,
    )  # fmt: skip
    slots = [[[3, 3, 7, 8 + 5], [0]], [[], [6]]]
    assert_attends(
        results, attend(q, torch.cat([keys.flatten(0, 1), extra_keys.flatten(0, 1)]), slots, SCALE, 512, sinks)
    )


@pytest.mark.parametrize(("batch", "topk", "pages"), [(0, 4, 1), (1, 0, 1), (1, 4, 0)])
def test_nothing_to_attend(backend, batch, topk, pages):
    q, indices = randn(batch, 1, 2, 576), torch.zeros(batch, 1, topk, dtype=torch.int32, device=DEVICE)
    results = mla.decode_sparse(q, filled(pages)[0], indices, backend=backend)
    assert_attends(results, attend(q, q, [[[]]] * batch, 1.0))


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1), (torch.bfloat16, 2.0**40), (torch.float16, 2.0**-6)])
def test_each_plan_agrees_with_the_twin_at_any_magnitude(plan, dtype, size):
    x = randn(3, 64, 1, 576) * size
    x[0, :8], x[1, :, :, :128] = 0, x[1, :, :, :128] / 64
    q, records = (randn(1, 2, 3, 576) / size).to(dtype), mla.quantize(x, True)
    for function, arguments, options in (
        (mla.decode, (ints([[1, 0, 2]]), ints([70])), {"causal": True}),
        (mla.decode_sparse, (ints([[[70, -1, 0, 70, 130], [-1] * 5]]),), {}),
    ):
        results = [function(q, records, *arguments, **options, backend=name) for name in ("triton", "reference")]
        assert_attends(*((out / size, lse) for out, lse in results))


@pytest.mark.parametrize("plan", ["wide"], indirect=True)
@pytest.mark.parametrize(("case", "width"), [("heavier", 512), ("overflowing", 576), ("none before", 576)])
def test_a_later_tile_may_outweigh_the_first(plan, monkeypatch, case, width):
    monkeypatch.setattr("kvfold.mla.triton.attention.processors", lambda device: 1)  # so one program takes both
    x, q, slots = randn(2, 64, 1, width), randn(1, 1, 2, width), list(range(70))
    x[1, 3, 0] = q[0, 0, 0] * (8 if case == "overflowing" else 0.25)
    records, slots = mla.quantize(x, True), [-1] * 64 + slots[64:] if case == "none before" else slots
    wanted = attend(q, mla.dequantize(records), [[[slot for slot in slots if slot >= 0]]], width**-0.5)
    assert_attends(mla.decode_sparse(q, records, ints([[slots]]), backend="triton"), wanted)


def test_plain_scales_differ_from_their_read_back_by_a_rounding_at_most(plan):
    q, records = randn(1, 1, 2, 576), mla.quantize(randn(1, 64, 1, 576))
    out, lse = mla.decode(q, records, ints([[0]]), ints([20]), backend="triton")
    wanted = attend(q, mla.dequantize(records), [[list(range(20))]], 576**-0.5)
    assert relative_error(out, wanted[0]) < 2**-7
    torch.testing.assert_close(lse.double(), wanted[1], atol=2**-8, rtol=0)


@settings(max_examples=10)
@given(
    record=st.sampled_from([Record(24, 8), Record(40, 6, 32)]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    is_packed=st.booleans(),
    page_size=st.sampled_from([None, 5]),
    shape=st.sampled_from([(1, 5), (3, 2), (16, 3)]),
    lengths=st.lists(st.integers(0, 35), min_size=1, max_size=2),
    padding=st.integers(0, 2),
)
def test_any_record_page_size_and_dtype(backend, record, dtype, is_packed, page_size, shape, lengths, padding):
    torch.manual_seed(sum(lengths))
    batch, tokens = len(lengths), shape[0]
    table = torch.randperm(7 * batch).view(batch, 7).tolist() if page_size else [[row] for row in range(batch)]
    cache = keys = randn(*((7 * batch, 5) if page_size else (batch, 35)), record.width, dtype=dtype)
    if is_packed:
        cache = operators.quantize(record, keys, backend="reference")
        keys = operators.dequantize(cache, record, backend="reference")
    q, counts = randn(batch, *shape, record.width, dtype=dtype), [max(tokens - padding, 0)] * batch
    block_table = ints(table) if page_size else None
    results = operators.decode(q, cache, record, block_table, ints(lengths), SCALE, True, ints(counts), backend)
    slots = dense_slots(table, lengths, page_size or 35, tokens, True, counts)
    assert_attends(results, attend(q, keys, slots, SCALE, record.latent))


def test_absorbed_weights_give_the_naive_attention(backend):
    heads, latent, rope = 2, randn(9, 32, dtype=torch.float64), randn(9, 8, dtype=torch.float64)
    up_keys, up_values = randn(2, heads, 16, 32, dtype=torch.float64) / 4
    q_nope, q_rope = randn(heads, 1, 24, dtype=torch.float64).split([16, 8], 2)
    naive = ((q_nope @ up_keys @ latent.T + q_rope @ rope.T) * SCALE).softmax(2) @ (latent @ up_values.mT)
    q, cache = torch.cat([q_nope @ up_keys, q_rope], 2).view(1, 1, heads, 40), torch.cat([latent, rope], 1)[None]
    out, _ = operators.decode(q.float(), cache.float(), Record(32, 8), None, ints([9]), SCALE, backend=backend)
    torch.testing.assert_close(out.view(heads, 1, 32).double() @ up_values.mT, naive, atol=1e-5, rtol=1e-5)


def test_a_backward_pass_is_refused():
    out, _ = mla.decode_sparse(randn(1, 1, 2, 576).requires_grad_(), filled(1)[0], ints([[[0]]]))
    with pytest.raises(CacheError, match="backward"):
        out.sum().backward()


@needs_gpu
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize(
    ("dtype", "is_packed"),
    [(dtype, is_packed) for dtype in (torch.bfloat16, torch.float16, torch.float32) for is_packed in (True, False)],
)
def test_long_rows_at_full_width(heads, dtype, is_packed):
    (records, keys), lengths = filled(64 * 4), [4096, 0, 1, 1234]
    q, table = randn(4, 2, heads, 576, dtype=dtype), torch.randperm(256).view(4, 64).tolist()
    cache = (records if is_packed else keys.to(dtype))[:, :, 0]
    results = operators.decode(q, cache, V3, ints(table), ints(lengths), 0.07)
    assert_attends(results, attend(q, keys, dense_slots(table, lengths, 64, 2, True), 0.07))
    results = operators.decode(q, cache.view(4, 4096, -1), V3, None, ints(lengths), 0.07)
    assert_attends(results, attend(q, keys, dense_slots([[0], [1], [2], [3]], lengths, 4096, 2, True), 0.07))


@needs_gpu
@pytest.mark.parametrize("width", [576, 512])
@pytest.mark.parametrize(("batch", "heads"), [(1, 16), (2, 64), (70, 128)])
def test_sparse_decode_at_full_size(batch, heads, width):
    (records, keys), q = filled(64, 64, width), randn(batch, 1, heads, width)
    indices = torch.randint(-500, 4096, (batch, 1, 2048), dtype=torch.int32, device=DEVICE)
    slots = [[[slot for slot in row if slot >= 0]] for row in indices[:, 0].tolist()]
    assert_attends(mla.decode_sparse(q, records, indices, 0.07), attend(q, keys, slots, 0.07))
