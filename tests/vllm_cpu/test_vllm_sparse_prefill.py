"""Sparse prefill in vLLM's chunks. Its oracles are the model's own attention, and `for_model` with the same budget."""

from unittest import mock

import pytest
import torch
from engines import EXACT, INT8, ON_GPU, ngram, qwen3_5, text

import kvfold
from kvfold.ops import sparse_prefill
from models import tiny

LONG = {"max_position_embeddings": 2304}
# Chunks of 640.
SPARSE = {"additional_config": {"kvfold_sparse_prefill": 256}, "max_model_len": 2304, "max_num_batched_tokens": 700}
MIXED = {"sliding_window": 100, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}


@pytest.fixture
def writes(monkeypatch):
    """Each sparse call, as (seed, tokens held, tokens brought, tokens of the prompt that follow)."""
    seen, attend = [], sparse_prefill.attend_sparsely

    def spy(*call):
        seen.append((call[6].seed, call[5].longest, call[3].tokens, call[6].tokens_after))
        return attend(*call)

    monkeypatch.setattr(sparse_prefill, "attend_sparsely", spy)
    return seen


def first_logprobs(model, prompt, chunk=None):
    cache = kvfold.for_model(model, "exact", prefill=kvfold.SparsePrefill(256))
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True, "prefill_chunk_size": chunk}
    return kvfold.generate(model, torch.tensor([prompt]), past_key_values=cache, **options).logits[0].log_softmax(-1)


def test_one_chunk_draws_as_for_model_does_and_leaves_sliding_layers_dense(start, writes, log):
    model = tiny("gemma2", **LONG, **MIXED, num_hidden_layers=3, attn_logit_softcapping=5.0, query_pre_attn_scalar=16)
    engine, prompt = start(model, **SPARSE | {"max_num_batched_tokens": 2304}), text(1700)
    writes.clear()
    answers = engine.answer(prompt, new=1)
    assert writes == [(0, 0, 1700, 0), (2, 0, 1700, 0)]
    assert ON_GPU or "2 layers prefill with vLLM's FlashAttention-3, and" in log.text  # the real one takes no fp32
    assert (answers[0].logprobs - first_logprobs(model, prompt)).abs().max() < EXACT < engine.errors(answers).max() / 10


def test_chunks_are_the_same_beside_other_requests_and_in_any_slot(start, writes, batches):
    model, prompt = tiny(**LONG), text(2200)
    engine = start(model, **SPARSE, enable_prefix_caching=False)
    writes.clear()
    (alone,) = engine.answer(prompt, new=1)
    chunks = [(0, 640, 1560), (640, 640, 920), (1280, 640, 280)]  # of the last 280, too few may be sparse
    assert writes == [(seed, *chunk) for chunk in chunks for seed in (0, 1)]
    # int8 tips a few draws the other way.
    apart = (alone.logprobs - first_logprobs(model, prompt, 640)).abs().mean()
    assert apart < engine.errors([alone]).mean() / 2
    own_slot = batches[-1][0][0]
    batches.clear()
    *short, _, together, last = engine.answer(text(5), text(333), text(1300), prompt, text(50), new=12)
    assert (together.logprobs[0] - alone.logprobs[0]).abs().max() < EXACT
    assert engine.errors([*short, last]).max() < INT8
    assert any(len(batch) > 1 and row[0] != own_slot and row[2:] == (1280, 640) for batch in batches for row in batch)


def test_a_pipeline_does_not_cut_chunks_by_what_else_is_waiting(start, writes, monkeypatch):
    from vllm.v1.core.sched.pp_utils import PPMicrobatchCap

    create = PPMicrobatchCap.create
    monkeypatch.setattr(PPMicrobatchCap, "create", lambda scheduler, _: create(scheduler, 4))  # with one real rank
    engine = start(tiny(**LONG, num_hidden_layers=1), **SPARSE, pp_microbatch_min_tokens=128)
    writes.clear()
    engine.answer(text(1700), new=1)
    assert [x[1:3] for x in writes] == [(0, 640), (640, 640), (1280, 420)]


def test_after_a_hit_and_a_preemption_only_the_prompts_end_and_its_answer_are_dense(start, writes):
    """With one layer, the dense queries alone decide the result."""
    engine, prompt = start(tiny(**LONG, num_hidden_layers=1), **SPARSE, **ngram(2)), text(2000)
    engine.check(prompt[:1200], new=1)
    writes.clear()
    engine.spoil_slots()
    front = engine.llm.llm_engine
    step, scheduler = front.step, front.engine_core.engine_core.scheduler

    def preempting():
        if [x.num_output_tokens > 2 and not x.num_preemptions for x in scheduler.running] == [True]:
            front.reset_prefix_cache(reset_running_requests=True)
        return step()

    with mock.patch.object(front, "step", preempting):
        assert engine.check(prompt, new=16)[0].cached == 1024
    assert [x[1:] for x in writes] == [(1024, 640, 336), (0, 640, 1360), (640, 640, 720), (1280, 640, 80)]


def test_prompt_log_probabilities_are_dense_though_sparse_blocks_are_cached(start, writes):
    engine, prompt = start(tiny(**LONG), **SPARSE), text(1500)
    engine.answer(prompt, new=1)
    writes.clear()
    (result,) = engine.llm.generate({"prompt_token_ids": prompt}, engine.sampling(1, prompt_logprobs=0), use_tqdm=False)
    ours = torch.tensor([x[token].logprob for x, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)])
    theirs = engine.model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(1499), prompt[1:]]
    assert not writes and result.num_cached_tokens == 0 and (ours - theirs).abs().max() < INT8


def test_a_hybrid_keeps_its_own_chunk_edges(start, recurrent_layers, writes):
    """Its one attention layer is the last, so the dense queries alone decide the result."""
    model, prompt = qwen3_5(), text(1400)
    model.config.max_position_embeddings = 2304
    engine = start(model, **SPARSE, enable_prefix_caching=True)
    writes.clear()
    engine.check(text(20), prompt, new=2)
    assert writes == [(1, 0, 512, 888), (1, 512, 512, 376)]
    assert engine.check(prompt, new=2)[0].cached == 1280


def test_vllm_measures_the_longest_sparse_chunk_for_each_number_of_probes(start, writes, monkeypatch):
    engine = start(tiny(**LONG), **SPARSE)
    for layer in engine.layers:
        monkeypatch.setattr(layer, "kv_cache", torch.tensor([]))  # as before the blocks are made
    writes.clear()
    engine.worker.model_runner.profile_run()
    # The second layer's budget is 144, so it has four probes a tile up to 1,152 tokens.
    assert {(0, 2304), (1, 1152), (1, 2304)} <= {(seed, held + 700) for seed, held, count, _ in writes if count == 700}
    assert max(held + count for _, held, count, _ in writes) == 2304
