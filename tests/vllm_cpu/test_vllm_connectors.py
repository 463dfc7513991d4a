"""KV connectors: vLLM's own offloading, to memory and to a folder, and a transfer between two engines."""

import time

import pytest
import torch
from engines import INT8, ON_GPU, connector, ngram, profile_of, qwen3_5, text
from graphs import replay_decode_steps
from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector

from kvfold.vllm.plugin import require_version
from models import tiny

MIXED = {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"]}
IS_PREVIOUS = require_version() == "0.35"
needs_newest = pytest.mark.skipif(IS_PREVIOUS, reason="ExampleConnector and recomputing a load are refused")


@pytest.fixture
def offloading(monkeypatch):
    if ON_GPU:
        return
    if IS_PREVIOUS:
        pytest.skip("this version offloads only from a GPU")
    from host_runtime import HostRuntime
    from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

    monkeypatch.setattr(DeviceRuntimeFactory, "get_runtime", lambda platform: HostRuntime())


def forget(engine):
    """Leave the engine only what its connector holds."""
    engine.answer(text(3), new=2)  # steps in which the copies end
    assert engine.llm.reset_prefix_cache()
    engine.spoil_blocks()
    engine.spoil_slots()


def stop(engine):
    """A process has one connector."""
    engine.llm.llm_engine.engine_core.shutdown()


@pytest.mark.parametrize(
    ("make", "options"),
    [(tiny, {}), (lambda: tiny("gemma2", **MIXED), ngram(2)), (qwen3_5, {"enable_prefix_caching": True})],
    ids=["full", "sliding with drafts", "hybrid"],
)
def test_offloading_to_host_memory(start, offloading, recurrent_layers, monkeypatch, batches, make, options):
    replay_decode_steps(monkeypatch)
    engine, prompt = start(make(), kv_offloading_size=0.01, **options), text(600)
    engine.check(prompt)
    forget(engine)
    assert engine.check(prompt)[0].cached == 512
    engine.check_hit_and_preemption(keeps_blocks=False)
    assert any(held == 256 and count > 80 for batch in batches for *_, held, count in batch)  # it resumed by a load


def test_a_load_leaves_the_recent_tokens_and_may_have_blocks_that_decode_steps_filled(start, offloading):
    engine = start(tiny(), **connector("OffloadingConnector", cpu_bytes_to_use=2**22, offload_prompt_only=False))
    (first,) = engine.check(text(254), new=262)
    for length, cached in ((515, 256), (576, 512)):
        forget(engine)
        assert engine.check((first.prompt + first.ids + text(64))[:length])[0].cached == cached


def test_a_load_of_blocks_that_are_larger_than_ours(start, offloading):
    """As a large hybrid's are."""
    model = tiny(max_position_embeddings=1200)
    engine, prompt = start(model, kv_offloading_size=0.01, block_size=512, max_model_len=1200), text(1100)
    engine.answer(prompt, new=1)
    forget(engine)
    assert engine.check(prompt)[0].cached == 1024


def in_folder(name, folder, policy="fail"):
    if name == "ExampleConnector":
        return connector(name, policy, shared_storage_path=str(folder))
    tiers = [{"type": "fs", "root_dir": str(folder), "n_read_threads": 1, "n_write_threads": 1}]
    return connector(name, policy, spec_name="TieringOffloadingSpec", cpu_bytes_to_use=2**22, secondary_tiers=tiers)


def wait_for_files(engine, folder):
    deadline = time.monotonic() + 30
    while len([x for x in folder.rglob("*") if x.suffix in (".bin", ".safetensors")]) < 2:
        assert time.monotonic() < deadline
        engine.answer(text(3), new=1)


@pytest.mark.parametrize("name", ["OffloadingConnector", pytest.param("ExampleConnector", marks=needs_newest)])
def test_one_engine_prefills_for_another_only_under_the_same_profile(start, tmp_path, log, name, request):
    if name == "OffloadingConnector":
        request.getfixturevalue("offloading")
    model, prompt, folder = tiny(), text(600), tmp_path / "blocks"
    model.save_pretrained(tmp_path)
    same, other = (profile_of(model, tmp_path / x) for x in ("same", "other"))

    def engine_with(profile, policy="fail"):
        return start(model, folder=tmp_path, **profile, **in_folder(name, folder, policy))

    (producer := engine_with(same)).answer(prompt, new=1)
    wait_for_files(producer, folder)
    stop(producer)

    consumer = engine_with(same)
    assert consumer.check(prompt)[0].cached == 512
    stop(consumer)
    assert "another profile" not in log.text

    stranger = engine_with(other)
    (result,) = stranger.llm.generate({"prompt_token_ids": prompt}, stranger.sampling(4), use_tqdm=False)
    assert (result.outputs[0].finish_reason, list(result.outputs[0].token_ids)) == ("error", [])
    assert "blocks of another profile" in log.text
    stranger.check(text(300))
    stop(stranger)
    sparse = engine_with({"additional_config": same["additional_config"] | {"kvfold_sparse_prefill": True}})
    (result,) = sparse.llm.generate({"prompt_token_ids": prompt}, sparse.sampling(4), use_tqdm=False)
    assert result.outputs[0].finish_reason == "error"
    stop(sparse)
    if not IS_PREVIOUS:
        engine_with(other, "recompute").check(prompt, prompt[:590] + text(5))


@needs_newest
def test_sketches_travel_with_their_blocks_and_only_to_an_engine_that_has_them(start, offloading, tmp_path):
    prompt, folder = text(600), tmp_path / "blocks"
    tiny().save_pretrained(tmp_path)
    settings = profile_of(tiny(), tmp_path / "profile")["additional_config"]

    def answer(budget):
        options = in_folder("OffloadingConnector", folder, "recompute")
        engine = start(tiny(), folder=tmp_path, additional_config=settings | {"kvfold_sparse": budget}, **options)
        (found,) = engine.answer(prompt)
        wait_for_files(engine, folder)
        stop(engine)
        return found, engine.errors([found]).max()

    (first, drawn), (second, _), (_, dense) = map(answer, (48, 48, False))
    assert second.cached == 512 and dense < INT8 < drawn
    torch.testing.assert_close(second.logprobs, first.logprobs, atol=INT8, rtol=0)


@needs_newest
def test_an_offer_of_all_but_one_token_is_cut_to_a_blocks_edge(start, tmp_path, monkeypatch, batches):
    """As a prefill engine's would be. With one token to a step, the load arrives in what vLLM would replay."""
    replays, prompt = replay_decode_steps(monkeypatch), text(330)
    engine = start(tiny(), enable_prefix_caching=False, **in_folder("ExampleConnector", tmp_path))
    engine.answer(prompt, new=1)
    forget(engine)
    monkeypatch.setattr(ExampleConnector, "get_num_new_matched_tokens", lambda _, x, held: (x.num_tokens - 1, False))
    engine.llm.llm_engine.engine_core.engine_core.scheduler.max_num_scheduled_tokens = 1
    batches.clear(), replays.clear()
    assert engine.check(prompt, new=1)[0].cached == 256
    assert batches[0][0][2:] == (256, 1) and len(replays) == 73


@needs_newest
def test_a_worker_in_another_process_checks_its_loads(start, tmp_path):
    options = {"distributed_executor_backend": "mp", "enable_prefix_caching": False}
    engine, prompt = start(tiny(), **options, **in_folder("ExampleConnector", tmp_path)), text(330)
    engine.answer(prompt, new=1)
    assert engine.check(prompt)[0].cached == 256
    for file in tmp_path.rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-16] + bytes(16))  # the stamp
    (result,) = engine.llm.generate({"prompt_token_ids": prompt}, engine.sampling(4), use_tqdm=False)
    assert result.outputs[0].finish_reason == "error"
