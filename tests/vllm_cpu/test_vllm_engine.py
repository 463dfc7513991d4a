"""What vLLM's scheduler does to a cache, in one process, on tiny models."""

import pytest
import torch
from engines import EXACT, WHOLE_HITS, Answer, needs_rig, text

from kvfold.ops import reference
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


def test_a_short_chunk_reads_the_recent_tokens_exact(start, batches):
    engine = start(tiny(), "int4", max_num_batched_tokens=48)
    engine.check(text(50), text(66), within=EXACT, new=2)
    assert (48, 2) in [row[2:] for batch in batches for row in batch]
    start(tiny("mistral", sliding_window=64), "int4", max_num_batched_tokens=100).check(text(305), within=EXACT)


@pytest.mark.parametrize("changes_index", [False, True])
def test_streaming_input_goes_on_with_its_own_exact_tokens(start, batches, changes_index):
    """A window of 63, since asynchronous scheduling may write a token past a turn's end."""
    engine = start(tiny("mistral", sliding_window=63), "int4")
    front, states = engine.llm.llm_engine, engine.worker.model_runner.req_states
    if changes_index:  # a queue in place of vLLM's stack
        states.free_indices = type("Queue", (list,), {"pop": lambda self: list.pop(self, 0)})(states.free_indices)
    prompts, indices = {"a": [], "b": []}, set()
    for count in (1, 29, 2, 5, 240, 1, 3):
        for name, prompt in prompts.items():
            prompt += (turn := text(count))
            request = front.input_processor.process_inputs(
                name, {"prompt_token_ids": turn}, engine.sampling(1), ("generate",), resumable=True
            )
            front.engine_core.add_request(request)
        answers = []
        while len(answers) < 2:
            step = front.engine_core.get_output()
            for row, output in enumerate(step.outputs):
                scores = getattr(output, "new_logprobs", None) or step.packed_logprobs.slice_request(row)  # 0.35, 0.36
                ids, values = (torch.tensor(x[:, 1:]) for x in scores[:2])
                answers.append(Answer(prompts[output.request_id], output.new_token_ids, values[:, ids[0].argsort()], 0))
        assert engine.errors(answers).max() < EXACT
        indices.add(states.req_id_to_index["a"])
    assert (len(indices) > 1) == changes_index and batches[-1][0][2:] == (278, 3)


@needs_rig
def test_a_long_history_is_decoded_apart_from_the_other_prefills_of_its_step(start, monkeypatch):
    monkeypatch.setattr("kvfold.vllm.prefill_groups.SEGMENT_BYTES", 256 * 256)  # 256 tokens of one request
    engine, long, short, decoded = start(tiny(num_hidden_layers=1), max_num_seqs=6), text(900), text(330), []
    engine.answer(long, short, new=1)
    unpack = reference.unpack_flat
    monkeypatch.setattr(reference, "unpack_flat", lambda *x: (decoded.append((x[3].total, x[4])), unpack(*x))[1])
    # vLLM sorts a step by the size of its chunks, so here no group's rows are neighbours.
    engine.check(text(70), short, long[:768] + text(80), text(90), short[:256] + text(100), text(120))
    assert decoded == [(768 + 80, range(2)), (330 + 356, range(2))]
    # Past the most that is decoded at once, requests and then heads take turns.
    for module in ("vllm.prefill_groups", "ops.flash"):
        monkeypatch.setattr(f"kvfold.{module}.FLASH_BYTES", 400 * 256)
    decoded.clear()
    engine.check(short, long[:768] + text(80), short[:256] + text(100))
    assert decoded == [(848, range(1)), (848, range(1, 2)), (330, range(2)), (356, range(2))]


@pytest.mark.parametrize(("layout", "size"), [("BLHNC", 256), ("LBHNC", 512)])
def test_layouts_and_larger_blocks(start, monkeypatch, layout, size):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    start(tiny(), block_size=size).check_hit_and_preemption(size=size)


def test_a_prefix_hit_gets_exact_sinks_from_its_first_block(start, batches):
    engine, prompt = start(tiny(), "int8", **WHOLE_HITS), text(600)
    engine.check(prompt)
    for length, cached in ((600, 512), (513, 512), (260, 256)):  # a long chunk, one token, and a short chunk
        engine.spoil_slots()
        assert engine.check(prompt[:length])[0].cached == cached
        theirs = engine.model(torch.tensor([prompt[:4]])).past_key_values.layers[1]
        ours = engine.layers[1].impl.memory.residual[:, batches[-1][0][0], :, :4]
        torch.testing.assert_close(ours.cpu(), torch.cat([theirs.keys, theirs.values]), atol=EXACT, rtol=0)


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
    options = {"num_gpu_blocks_override": 6, "enable_prefix_caching": has_prefix_cache}
    engine = start(tiny(), **options)
    engine.check(text(510), text(508), new=8)
    assert engine.count("num_preemptions") == 1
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
    memory = [x for layer in engine.layers for x in (layer.kv_cache, layer.impl.memory.residual.view(torch.uint8))]
    before = [x.clone() for x in memory]
    engine.llm.collective_rpc("execute_dummy_batch")
    engine.worker.model_runner._dummy_run(40)  # a prefill
    assert all(map(torch.equal, memory, before))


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


@pytest.mark.parametrize(("version", "name"), [(3, "vLLM's FlashAttention-3"), (None, "kvfold's own attention")])
def test_sink_logits(start, flash_attention, log, version, name):
    flash_attention.return_value = version
    model = tiny("granite_swa", sliding_window=100, layer_types=MIXED, attention_multiplier=0.25)
    for layer in model.model.layers:
        layer.self_attn.sinks.data = torch.tensor([6.0, 2.0, 4.0, -1.0])
    start(model, max_num_batched_tokens=200).check(text(30), text(300), text(420))
    assert f"2 layers prefill with {name}." in log.text
