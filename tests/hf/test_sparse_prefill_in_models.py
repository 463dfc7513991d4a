"""`prefill=` in a model: which of a call's writes are sparse, and what it works with."""

import io
from unittest import mock

import pytest
import torch

import kvfold
from families import BOTH, FAMILIES, deepseek
from kvfold import CacheError, Sparse, SparsePrefill
from kvfold.ops import sparse_prefill
from models import HYBRID, MIXED, assert_same_run, prompt, run, tiny

SMALL, LONG = SparsePrefill(256), {"max_position_embeddings": 4096}


@pytest.fixture
def writes(monkeypatch):
    """The tokens of each sparse write of a layer, and how many of the prompt's followed them."""
    seen, attend = [], sparse_prefill.attend_sparsely

    def spy(*call):
        seen.append((call[3].tokens, call[6].tokens_after))
        return attend(*call)

    monkeypatch.setattr(sparse_prefill, "attend_sparsely", spy)
    return seen


def test_chunks_know_where_the_prompt_ends_and_the_same_prompt_gives_the_same_result(writes):
    model, inputs = tiny(num_hidden_layers=1, **LONG), prompt(1600)
    with kvfold.enable(model, "int8", prefill=SMALL) as switch:
        first, second = (run(model.generate, inputs, new=3, prefill_chunk_size=500) for _ in range(2))
        assert switch.last.prefill == SMALL and "SparsePrefill(budget=256)" in repr(switch.last)
    assert writes == [(500, 1100), (500, 600), (500, 100)] * 2
    assert all(map(torch.equal, first.logits, second.logits))
    # With one layer, the dense last queries make the first token exact.
    cache = kvfold.for_model(model, "int8")
    assert_same_run(first, run(lambda **x: kvfold.generate(model, **x), inputs, cache, 3, prefill_chunk_size=500))


@pytest.mark.parametrize(
    ("family", "changes", "layers"),
    [("gemma2", MIXED, 1), ("gpt_oss", FAMILIES["gpt_oss"], 1), ("qwen3_next", HYBRID, 1), ("llama", {}, 2)],
)
def test_a_padded_batch_gives_each_row_what_it_gets_alone(family, changes, layers, writes):
    model, inputs = tiny(family, **changes | LONG), prompt(1300, 200)
    together = run(model.generate, inputs, kvfold.for_model(model, "exact", prefill=SMALL), 1).logits[0]
    assert writes == [(1300, 0)] * layers
    for row, length in enumerate((1300, 200)):
        own = {name: x[row, None, -length:] for name, x in inputs.items()}
        alone = run(model.generate, own, kvfold.for_model(model, "exact", prefill=SMALL), 1).logits[0]
        torch.testing.assert_close(together[row], alone[0], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("family", "changes", "depths"), [("llama", {}, [1 / 4, 3 / 4]), ("qwen3_next", HYBRID, [7 / 8])]
)
def test_a_layers_depth_counts_all_of_the_models_layers_in_a_fork_and_a_file_too(family, changes, depths, tmp_path):
    model, inputs = tiny(family, **changes | LONG), prompt(1300)
    cache = kvfold.for_model(model, "exact", prefill=SMALL)
    model(inputs["input_ids"][:, :9], past_key_values=cache)
    cache.save(tmp_path / "cache")
    for own in (cache.fork(), kvfold.load(tmp_path / "cache", model)):
        with mock.patch.object(sparse_prefill, "attend_sparsely", wraps=sparse_prefill.attend_sparsely) as attend:
            run(model.generate, inputs, own, 1)
        assert [call.args[6].depth for call in attend.call_args_list] == depths


@torch.no_grad()
def test_a_call_that_asks_for_the_prompts_own_outputs_is_dense(writes):
    model, inputs = tiny(**LONG), prompt(1300)
    wanted = model(**inputs).logits
    make = lambda: {"past_key_values": kvfold.for_model(model, "exact", prefill=SMALL)}  # noqa: E731
    torch.testing.assert_close(model(**inputs, **make()).logits, wanted, atol=2e-4, rtol=2e-4)
    for options in ({"logits_to_keep": 300}, {"logits_to_keep": torch.tensor([900])}, {"output_hidden_states": True}):
        model(**inputs, **{"logits_to_keep": 1} | options, **make())
    run(model.generate, inputs, new=1, output_hidden_states=True, **make())
    assert not writes
    model(**inputs, logits_to_keep=1, **make())
    model.base_model(**inputs, **make())
    assert writes == [(1300, 0)] * 4


def test_it_reads_what_follows_a_stored_prefix_and_another_switch_never_gets_that(writes):
    model, inputs = tiny(num_hidden_layers=1, **LONG), prompt(1900)
    start = {name: x[:, :1300] for name, x in inputs.items()}
    with kvfold.enable(model, "int8", prefill=SMALL, prefix_cache="10MB") as switch:
        for x in (start, inputs):
            run(model.generate, x, new=1)
        assert switch.last.reused_tokens == 1300 and writes == [(1300, 0), (600, 0)]
        dense = kvfold.enable(model, "int8", prefix_cache="10MB")
        run(model.generate, inputs, new=1)
        assert dense.last.reused_tokens == 0


def test_it_works_with_sparse_steps_and_compress_repeats_the_text_densely(writes):
    model, inputs = tiny(**LONG), prompt(1300)
    cache = kvfold.for_model(model, "int4", prefill=SMALL, sparse=Sparse(64))
    run(model.generate, inputs, cache, 3)
    kvfold.compress(model, cache, keep=0.9)
    assert writes == [(1300, 0)] * 2 and cache.prefill == SMALL and cache.core[0].prefill == SMALL


@pytest.mark.parametrize("cached", [0, 999])
def test_a_prompts_last_token_is_dense_though_it_comes_alone(cached):
    model, inputs = tiny(**LONG), prompt(1000)
    wanted, cache = run(model.generate, inputs, new=1), kvfold.for_model(model, "exact", sparse=Sparse(64))
    if cached:
        model(inputs["input_ids"][:, :cached], past_key_values=cache)
    assert_same_run(run(lambda **x: kvfold.generate(model, **x), inputs, cache, 1, prefill_chunk_size=333), wanted)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_prompt_shows_its_progress_on_a_terminal(is_terminal, monkeypatch):
    monkeypatch.setattr("kvfold.hf.prefill.LONG_PROMPT", 100)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", stderr := type("Stream", (io.StringIO,), {"isatty": lambda _: is_terminal})())
    with kvfold.enable(model := tiny()):
        run(model.generate, prompt(200), new=2, prefill_chunk_size=50)
    assert "Reading 200 tokens" in stderr.getvalue() if is_terminal else not stderr.getvalue()


def test_a_model_that_cannot_use_it_is_refused():
    for model, options, words in [
        (deepseek(), {}, "latent"),
        (tiny("mistral", sliding_window=8), {}, "keeps a window"),
        (tiny("bloom"), {}, "its own attention"),
        (tiny(), {"prefill": 16384}, "kvfold.SparsePrefill"),
    ]:
        with pytest.raises(CacheError, match=words):
            kvfold.for_model(model, **{"prefill": SMALL} | options)


def test_a_model_whose_every_call_is_delegated_is_refused_at_its_first():
    model = tiny("inkling_text", **BOTH["inkling_text"])
    with kvfold.enable(model, prefill=SMALL), pytest.raises(CacheError, match="Leave prefill out"):
        run(model.generate, prompt(9), new=1)
