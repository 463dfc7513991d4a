"""Ordinary attention with an indexer that pools its keys, as in Qwen4."""

import pytest
import torch

import kvfold
from families import POOLED
from kvfold import CacheError, Format, Paged, Pool
from kvfold.hf.attention import indexer_step
from models import assert_same_run, eager, forced_logits, kl, prompt, run, tiny
from prefixes import Asker, text

NO_RECURRENCE = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
SHALLOW = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def pooled(**changes):
    return tiny("qwen4_exp_text", **POOLED | changes)


@pytest.mark.parametrize(
    ("lengths", "block_bytes", "options"),
    [((37,), 2**27, {}), ((3, 37, 22), 2**17, {}), ((30, 21), 2**27, {"prefill_chunk_size": 13})],
)
def test_exact_gives_the_stock_logits(monkeypatch, lengths, block_bytes, options):
    monkeypatch.setattr(indexer_step, "BLOCK_BYTES", block_bytes)
    model, inputs = pooled(), prompt(*lengths)
    # By SDPA, since the eager attention of older versions gives NaN for padding, which a recurrent layer then spreads.
    wanted, cache = run(model.generate, inputs, new=6), kvfold.for_model(model, "exact")
    assert_same_run(run(model.generate, inputs, cache, new=6, **options), wanted)
    assert "delegated" not in cache.backend


def test_beams_the_stock_cache_and_a_delegated_call_give_the_same():
    model, inputs = pooled(**SHALLOW), prompt(9, 21)
    wanted = run(eager(model).generate, inputs, new=5, num_beams=2)
    assert_same_run(run(model.generate, inputs, kvfold.for_model(model, "exact"), new=5, num_beams=2), wanted)
    assert_same_run(run(model.generate, inputs, new=5, num_beams=2), wanted)
    with pytest.warns(UserWarning, match="output_attentions"):
        cache = kvfold.for_model(model, "exact")
        assert_same_run(run(model.generate, inputs, cache, new=5, num_beams=2, output_attentions=True), wanted)


def test_the_picks_are_read_from_packed_keys_and_the_indexers_stay_exact(backend):
    model, ids = pooled(**NO_RECURRENCE), prompt(22)["input_ids"]
    wanted = forced_logits(eager(model), ids)
    cache, exact = (kvfold.for_model(model, x, backend=backend) for x in (Format("int8", sinks=1, recent=2), "exact"))
    assert 0 < kl(forced_logits(model, ids, cache), wanted) < 1e-3
    assert (cache.format.name, cache.backend) == ("int8", backend)
    forced_logits(model, ids, exact)
    torch.testing.assert_close(cache.read(1), exact.read(1), atol=0, rtol=0)


@torch.no_grad()
def test_the_indexers_keys_follow_a_crop_into_a_group_and_a_file(tmp_path):
    model, ids = pooled(**NO_RECURRENCE), prompt(40, 40)["input_ids"]
    wanted, cache = eager(model)(ids).logits[:, 30:], kvfold.for_model(model, "exact")
    model(torch.cat([ids[:, :30], ids[:, :7]], 1).flip(0), past_key_values=cache)
    cache.crop(-7)
    cache.reorder([1, 0])
    cache.save(tmp_path / "cache")
    for twin in (cache.fork(), kvfold.load(tmp_path / "cache", model), cache):
        torch.testing.assert_close(model(ids[:, 30:], past_key_values=twin).logits, wanted, atol=2e-4, rtol=2e-4)


def test_prefixes_are_reused():
    ask, first = Asker(pooled(**SHALLOW)), text(70)
    ask(text(ask(first, 0), 5), 73)
    ask(first, 69)


def test_a_limit_counts_the_indexers_keys():
    model, inputs = pooled(**SHALLOW, head_dim=32, indexer_n_heads=1), prompt(200)
    run(model.generate, inputs, cache := kvfold.for_model(model, "exact", max_tokens=202), new=2)
    switch = kvfold.enable(model, max_bytes=cache.nbytes - 1000, profile=False)
    run(model.generate, inputs, new=2)
    assert switch.last.format.name == "int8" and switch.last.nbytes <= cache.nbytes - 1000


def test_what_is_not_served_is_refused():
    model = pooled(**NO_RECURRENCE)
    for options in ({"policy": kvfold.SnapKV(128)}, {"window": 8}, {"sparse": kvfold.Sparse()}):
        with pytest.raises(CacheError, match="picks among all tokens"):
            kvfold.for_model(model, "int4", **options)
    with pytest.raises(CacheError, match="pages have one size"):
        kvfold.for_model(model, layout=Paged(Pool(8, 16)))
    with pytest.raises(CacheError, match="no backward pass"):
        model(**prompt(9), past_key_values=kvfold.for_model(model)).logits.sum().backward()
    run(model.generate, prompt(9), cache := kvfold.for_model(model), new=1)
    with pytest.raises(CacheError, match="the indexer's keys"):
        kvfold.convert(cache, "fp8")
    with pytest.raises(CacheError, match="keeps every token"):
        kvfold.compress(model, cache, keep=0.5)
