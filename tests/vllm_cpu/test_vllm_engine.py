"""What vLLM's scheduler does to a cache, in one process, on tiny models."""

import pytest
import torch
from engines import EXACT, WHOLE_HITS, text

from models import tiny

MIXED = ["sliding_attention", "full_attention"]


def test_chunked_prefill_beside_decode_steps(start, batches):
    engine = start(tiny(), max_num_batched_tokens=200)
    engine.check(text(100), text(530), text(3), text(250), text(90), new=9)
    assert engine.llm.llm_engine.vllm_config.scheduler_config.async_scheduling
    counts = [{count > 1 for *_, count in batch} for batch in batches]
    assert {True, False} in counts
    assert any(held and count > 16 for batch in batches for *_, held, count in batch)


def test_each_format_is_as_good_and_as_large_as_its_bits(start):
    prompt, errors, sizes = text(300), [], []
    for format in ("int8", "k8v4", "int4"):
        engine = start(tiny(), format)
        errors.append(engine.errors(engine.answer(prompt, new=8)).mean())
        sizes.append(engine.layers[0].kv_cache[0].nbytes)
    assert errors[0] < 0.01 < errors[1] < errors[2] < 0.2
    # 256 tokens of two heads of 16 channels: codes, 8 bytes of scales, and room for four fp32 sinks.
    assert sizes == [2 * (256 * (16 * bits // 8 + 8) + 4 * 32 * 4) for bits in (16, 12, 8)]


def test_sinks_and_recent_tokens_are_exact(start):
    start(tiny(), "int4").check(text(1), text(2), text(62), within=EXACT, new=6)
    start(tiny("mistral", sliding_window=64), "int4").check(text(510), within=EXACT, new=6)


def test_a_prefix_hit_gets_exact_sinks_from_its_first_block(start, batches):
    engine, prompt = start(tiny(), "int8", **WHOLE_HITS), text(600)
    engine.check(prompt)
    for length, cached in ((600, 512), (513, 512), (260, 256)):  # a long chunk, one token, and a short chunk
        engine.spoil_slots()
        assert engine.check(prompt[:length])[0].cached == cached
        theirs = engine.model(torch.tensor([prompt[:4]])).past_key_values.layers[1]
        ours = engine.layers[1].impl.memory.residual[:, batches[-1][0][0], :, :4]
        torch.testing.assert_close(ours, torch.cat([theirs.keys, theirs.values]), atol=EXACT, rtol=0)


@pytest.mark.parametrize("kinds", [["full_attention"] * 2, ["sliding_attention"] * 2, MIXED])
def test_a_hit_leaves_a_request_all_of_its_recent_tokens_to_compute(start, batches, kinds):
    engine = start(tiny("gemma2", sliding_window=100, layer_types=kinds))
    for length, cached in ((769, 512), (575, 256), (576, 512), (257, 0)):
        engine.answer(prompt := text(length), new=1)
        engine.spoil_slots()
        assert engine.check(prompt, new=2)[0].cached == cached
        assert all(layer.impl.memory.residual[:, batches[-1][0][0], :, 4:].isfinite().all() for layer in engine.layers)


def test_a_hit_on_a_block_that_decode_steps_filled(start):
    engine = start(tiny())
    (first,) = engine.check(text(253), new=6)
    engine.spoil_slots()
    assert engine.check(first.prompt + first.ids + text(64))[0].cached == 256


def test_samples_of_one_prompt_share_blocks_in_the_step_that_fills_them(start, batches):
    answers = start(tiny()).check(text(330), n=3, temperature=1.0, new=6)
    assert len({tuple(x.ids) for x in answers}) == 3
    assert sorted(held for _, _, held, _ in batches[0]) == [0, 256, 256]
    assert len({block for _, block, *_ in batches[0]}) == 1


def test_a_hit_in_a_decode_step_on_the_block_that_it_fills(start, batches):
    prompt = text(257)
    start(tiny(), max_num_batched_tokens=255, **WHOLE_HITS).check(prompt[:256], prompt)
    assert sorted(row[2:] for row in batches[1]) == [(255, 1), (256, 1)]


@pytest.mark.parametrize("has_prefix_cache", [True, False])
def test_preemption(start, batches, has_prefix_cache):
    """Five blocks: both requests need a third, and the second must wait for the first to end."""
    options = {"num_gpu_blocks_override": 6, "enable_prefix_caching": has_prefix_cache, "disable_log_stats": False}
    engine = start(tiny(), **options)
    engine.check(text(510), text(508), new=8)
    assert [x.value for x in engine.llm.get_metrics() if x.name == "vllm:num_preemptions"] == [1]
    assert [row[2:] for row in batches[8]] == [(256, 257) if has_prefix_cache else (0, 513)]


def test_a_slot_and_a_first_block_that_are_used_again_keep_nothing_of_another_request(start, batches):
    """The hit looks just like the next step of the slot's last request: the same block, and the same length."""
    options, prompt = {"num_gpu_blocks_override": 3, "max_model_len": 512, "max_num_seqs": 2} | WHOLE_HITS, text(257)
    engine = start(tiny(), "int4", **options)
    engine.answer(text(256), text(256), new=1)
    before = {(slot, block, held + count) for slot, block, held, count in batches[-1]}
    for _ in range(4):  # until vLLM deals the slots and the blocks that way
        ours = engine.answer(prompt[:256], prompt, new=1)
        if any(row[:3] in before for row in batches[-1] if row[2]):
            break
        engine.llm.reset_prefix_cache()
        engine.answer(text(256), text(256), new=1)
        before = {(slot, block, held + count) for slot, block, held, count in batches[-1]}
    else:
        pytest.fail("The case did not arise.")
    unused = start(tiny(), "int4", **options).answer(prompt[:256], prompt, new=1)
    assert torch.equal(ours[1].logprobs, unused[1].logprobs)


def test_an_idle_ranks_dummy_step_leaves_requests_alone(start, monkeypatch):
    engine = start(tiny(), "int4", max_num_seqs=1)
    step = engine.llm.llm_engine.step
    monkeypatch.setattr(
        engine.llm.llm_engine, "step", lambda: (engine.llm.collective_rpc("execute_dummy_batch"), step())[1]
    )
    engine.check(text(5), within=EXACT)


@pytest.mark.parametrize(
    ("window", "options"), [(100, {}), (300, {}), (100, {"disable_hybrid_kv_cache_manager": True})]
)
def test_sliding_windows_with_softcap(start, window, options):
    settings = {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4, "final_logit_softcapping": None}
    model = tiny("gemma2", sliding_window=window, layer_types=MIXED, **settings)
    engine, prompt = start(model, max_num_batched_tokens=400, **options), text(765)
    engine.check(prompt, prompt[:290], text(20), new=6)  # the steps cross into a block that is past the ring's end
    engine.spoil_slots()
    assert engine.check(prompt)[0].cached == 512


def test_sink_logits(start):
    model = tiny("granite_swa", sliding_window=100, layer_types=MIXED, attention_multiplier=0.25)
    for layer in model.model.layers:
        layer.self_attn.sinks.data = torch.tensor([6.0, 2.0, 4.0, -1.0])
    start(model, max_num_batched_tokens=200).check(text(30), text(300))
