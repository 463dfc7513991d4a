"""A prefill engine hands its blocks to a decode engine through NIXL. Both talk over this machine's loopback."""

import socket

import pytest
from engines import connector, ngram, profile_of, qwen3_5, text
from vllm import envs
from vllm.distributed.kv_transfer import kv_transfer_state

from models import tiny

MIXED = {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture
def start_with_nixl(start, monkeypatch, tmp_path):
    """vLLM keeps a process's one connector in a global. Here each engine's model runner has its own."""
    pytest.importorskip("nixl")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1")
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    earlier = []

    def start_one(model, **options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(probe.getsockname()[1]))
        envs.disable_envs_cache()
        earlier.append(kv_transfer_state._KV_CONNECTOR_AGENT)
        kv_transfer_state._KV_CONNECTOR_AGENT = None
        model.save_pretrained(tmp_path)
        options |= connector("NixlConnector", num_threads=0)  # its threads would spin
        return start(model, folder=tmp_path, enable_prefix_caching=True, **options)

    yield start_one
    for agent in filter(None, earlier):
        agent.shutdown()


def prefill(engine, prompt):
    """Return the options of the request to the decode engine, as a proxy would pass them on."""
    sampling = engine.sampling(1, extra_args={"kv_transfer_params": {"do_remote_decode": True}})
    (result,) = engine.llm.generate({"prompt_token_ids": list(prompt)}, sampling, use_tqdm=False)
    return {"extra_args": {"kv_transfer_params": result.kv_transfer_params}}


@pytest.mark.parametrize(
    ("make", "options"),
    [(lambda: tiny("gemma2", **MIXED), ngram(2)), (qwen3_5, {})],
    ids=["sliding with drafts", "hybrid"],
)
def test_the_decode_engine_loads_all_but_the_recent_tokens(start_with_nixl, recurrent_layers, batches, make, options):
    first, second, prompt = start_with_nixl(make(), **options), start_with_nixl(make(), **options), text(840)
    for length, held in ((100, 0), (575, 256), (840, 768)):  # the last one's first block is a local hit
        handover = prefill(first, prompt[:length])
        batches.clear()
        second.check(prompt[:length], **handover)
        assert batches[0][0][2] == held


def test_foreign_blocks_and_an_offer_that_is_too_long_are_not_used(start_with_nixl, tmp_path, log, batches):
    def finish_reason(first, second):
        sampling = second.sampling(4, **prefill(first, prompt := text(600)))
        return second.llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)[0].outputs[0].finish_reason

    first, second = start_with_nixl(tiny()), start_with_nixl(tiny())
    assert finish_reason(first, start_with_nixl(tiny(), **profile_of(tiny(), tmp_path / "profile"))) == "error"
    assert "blocks of another profile" in log.text
    assert finish_reason(first, start_with_nixl(tiny(), block_size=512)) == "error"
    longer = prefill(first, prompt := text(840))
    batches.clear()
    second.check(prompt[:800], **longer)
    assert batches[0][0][2:] == (0, 800)
