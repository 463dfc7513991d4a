"""Attention that starts afresh at each multiple of a chunk's size, as in Llama 4."""

import pytest
import torch

import kvfold
from families import CHUNKED, whole
from kvfold import CacheError, Format, KVLayer, Ring, SnapKV
from models import assert_same_run, eager, prompt, run, tiny
from oracle import DEVICE, assert_close, dense, tokens
from prefixes import Asker, text

INT4 = Format("int4", sinks=2, recent=4)


def llama4(**changes):
    return tiny("llama4_text", **CHUNKED | changes)


@pytest.mark.parametrize(
    ("format", "size", "counts"),
    [(INT4, 8, [8, 1, 18]), (INT4, 100, [98, 1, 1, 1, 97, 4, 200, 1]), ("exact", 100, [98, 1, 1, 1, 97, 4, 200, 1])],
)
def test_a_query_sees_its_own_chunk_of_what_is_stored(backend, format, size, counts):
    if (backend, DEVICE) == ("triton", "cpu") and size > 8:
        pytest.skip("too slow in the interpreter")
    layer = KVLayer(format, Ring(size), backend=backend)
    for count in counts:
        new = q, k, v = tokens(count, batch=2, heads=(2, 1))
        valid = torch.ones(2, count, dtype=torch.bool, device=DEVICE)
        valid[1, : count // 3] = False
        q_at = k_at = (valid.cumsum(1) - 1 + valid.new_tensor(layer.lengths or [0], dtype=int)[:, None]).where(
            valid, -1
        )
        if layer.lengths:
            keys, values, held = layer.read()
            k, v, k_at = torch.cat([keys, k], 2), torch.cat([values, v], 2), torch.cat([held[:, 0], q_at], 1)
        wanted = 0
        for chunk in (q_at[valid] // size).unique():
            wanted += dense(q, k, v, *(x.where(x // size == chunk, -1) for x in (q_at, k_at)))
        assert_close(layer.attend_eagerly(*new, valid, None, None, None, True, is_chunked=True), wanted)


@pytest.mark.parametrize(
    ("lengths", "options"),
    [((21, 6), {"prefill_chunk_size": 5}), ((13, 7), {"num_beams": 2}), ((12,), {"prompt_lookup_num_tokens": 5})],
)
def test_chunks_beams_and_drafts_cross_a_chunks_edge(lengths, options):
    model, inputs = llama4(), prompt(*lengths)
    if len(lengths) == 1:
        inputs = whole(inputs["input_ids"][:, :4].repeat(1, 3))
    wanted, cache = run(eager(model).generate, inputs, **options), kvfold.for_model(model, "exact")
    assert_same_run(run(model.generate, inputs, cache, **options), wanted)
    assert "delegated" not in cache.backend


def test_prefixes_are_reused():
    ask, first = Asker(llama4()), text(70)
    ask(text(ask(first, 0), 5), 73)


@torch.no_grad()
def test_the_layers_that_see_every_token_can_evict():
    model, ids = llama4(), text(200)
    cache = kvfold.for_model(model, "exact", SnapKV(96), profile=False)
    model(ids, past_key_values=cache)
    assert [cache.read(index)[0].shape[2] < 200 for index in range(2)] == [True, True]
    model(ids, past_key_values=(cache := kvfold.for_model(model, "exact")))
    kvfold.compress(model, cache, keep=0.5)
    assert cache.core[1].is_compressed


def test_a_narrower_window_is_refused():
    model = llama4()
    with pytest.raises(CacheError, match="attention in chunks"):
        model(text(9), past_key_values=kvfold.for_model(model, window=4))
