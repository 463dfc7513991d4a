"""A trained model: the server that `kvfold serve` starts, and the quality of decode steps."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from huggingface_hub import snapshot_download

from baselines import vllm_quality
from baselines.vllm_engine import OURS, Job
from kvfold.cli import DEFAULT_MODEL
from models import tiny


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """With a short context, so that calibration reads a few hundred tokens."""
    source = snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "model.safetensors"])
    folder = shutil.copytree(source, tmp_path_factory.mktemp("smollm2") / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 384}))
    return str(folder)


@contextmanager
def serving(model, log, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "kvfold", "serve", model, "--host", "127.0.0.1", "--port", str(port), *arguments]
    with log.open("w") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)

    def chat(text):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 12, "temperature": 0}
        address, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
        with build_opener(ProxyHandler({})).open(
            Request(address, json.dumps(body).encode(), headers), timeout=300
        ) as x:
            return json.load(x)

    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield chat
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)  # the group that this test made, with the engine's process
        server.wait()


def test_serve_calibrates_once_and_answers_chats(smollm2, served, tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    note = "The grass is green and the sky is blue. " * 17 + "My dog is called Biscuit. "
    note += "The grass is green and the sky is blue. " * 11
    options = ["--dtype=float32", "--enforce-eager", "--kv-cache-memory-bytes=64M", "--max-num-seqs=2"]
    options += ["--enable-prompt-tokens-details", "--distributed-executor-backend=uni"]
    with serving(smollm2, log := tmp_path / "log", *options) as chat:
        first, second = (chat(f"{note}\n\nWhat is {x}?") for x in ("the capital of France", "my dog called"))
    assert "Paris" in first["choices"][0]["message"]["content"]
    assert "Biscuit" in second["choices"][0]["message"]["content"]
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 256
    for words in ("Making a profile", "int4 on the reference back end", "fits the model's config and weights"):
        assert words in log.read_text()
    again, err = served(smollm2)
    assert "Making a profile" not in err and again.additional_config["kvfold_profile"] in log.read_text()


def test_serve_adds_its_flags_to_the_users(served, tmp_path):
    (profile := tmp_path / "profile").write_text("read by vLLM's workers")
    given, _ = served("model", "--no-profile", "-tp", 2)
    assert (given.kv_cache_dtype, given.attention_backend, given.max_num_seqs) == ("kvfold_int4", "CUSTOM", 256)
    assert (given.model_tag, given.tensor_parallel_size, given.additional_config) == ("model", 2, {})
    for extra in (["--additional-config", '{"a": 1}'], ["--additional-config.a", 1]):
        given, _ = served("model", "--kv_cache_dtype=kvfold_int8", "--max-num-seqs", 8, *extra, "--profile", profile)
        assert (given.kv_cache_dtype, given.max_num_seqs) == ("kvfold_int8", 8)
        assert given.additional_config == {"a": 1, "kvfold_profile": str(profile)}


@pytest.mark.parametrize(
    ("arguments", "settings", "chunk"),
    [
        ("--sparse auto --sparse-prefill", {"kvfold_sparse": "auto", "kvfold_sparse_prefill": "auto"}, 17408),
        ("--sparse 2048 --additional-config.a 1", {"kvfold_sparse": 2048, "a": 1}, None),
        ("--sparse-prefill --additional-config.kvfold_sparse_prefill=512", {"kvfold_sparse_prefill": 512}, 17408),
        ('--additional-config {"kvfold_sparse_prefill":512}', {"kvfold_sparse_prefill": 512}, 17408),
        ("--sparse-prefill --max-num-batched-tokens 4096", {"kvfold_sparse_prefill": "auto"}, 4096),
        ("--sparse-prefill --no-enable-chunked-prefill", {"kvfold_sparse_prefill": "auto"}, None),
    ],
)
def test_serve_turns_sparse_attention_on_with_long_chunks(served, arguments, settings, chunk):
    given, _ = served("model", "--no-profile", *arguments.split())
    assert (given.additional_config, given.max_num_batched_tokens) == (settings, chunk)


def test_serve_keeps_the_options_in_a_config_file(served, tmp_path):
    (profile := tmp_path / "profile").write_text("read by vLLM's workers")
    (file := tmp_path / "vllm.yaml").write_text(
        "max-num-seqs: 8\nkv-cache-dtype: kvfold_k8v4\nadditional-config: {a: 1}"
    )
    given, _ = served("model", "--config", file, "--profile", profile)
    assert (given.kv_cache_dtype, given.attention_backend, given.max_num_seqs) == ("kvfold_k8v4", "CUSTOM", 8)
    assert given.additional_config == {"a": 1, "kvfold_profile": str(profile)}


def test_serve_takes_the_guides_config_file(served, tmp_path):
    guide = (Path(__file__).parents[2] / "docs" / "vllm.md").read_text()
    (file := tmp_path / "offload.yaml").write_text(guide.split("```yaml")[1].split("```")[0])
    transfer = served("model", "--no-profile", "--config", file)[0].kv_transfer_config
    assert (transfer.kv_connector, transfer.kv_load_failure_policy) == ("OffloadingConnector", "recompute")
    assert transfer.kv_connector_extra_config["secondary_tiers"] == [{"type": "fs", "root_dir": "/shared/blocks"}]


def test_serve_stops_if_it_cannot_calibrate(command, served, tmp_path):
    tiny().config.save_pretrained(tmp_path)
    code, _, err = command("serve", tmp_path)
    assert code == 1 and all(x in err for x in ("model.safetensors", "--profile", "--no-profile"))
    assert served(tmp_path, "--no-profile")[0].additional_config == {}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--port", "8000", "model"], "The model comes first"),
        (["./missing"], "no such file or folder"),
        (["model", "--kv-cache-dtype", "fp8"], "kvfold_int4, kvfold_k8v4, kvfold_int8, not fp8"),
        (["model", "--attention-backend", "FLASHINFER"], "leave out --attention-backend FLASHINFER"),
        (["model", "--additional-config", "[1]"], "must be a JSON object"),
        (["model", "--sparse", "4"], "kvfold_sparse: A sparse budget"),
        (["model", "--config", "missing.yaml"], "Cannot read --config missing.yaml"),
        (["model", "--profile", "missing"], "missing"),
    ],
)
def test_serve_refuses_bad_arguments(command, arguments, cause):
    code, _, err = command("serve", *arguments)
    assert code == 1 and cause in err


def test_decode_steps_are_about_as_good_as_for_models_also_after_a_hit_and_a_preemption(tmp_path):
    """The benchmark's own measure. Over its 16 small steps, a KL is too noisy for a tighter bound."""
    arguments = Job(OURS), vllm_quality.SMALL, DEFAULT_MODEL, tmp_path
    theirs, ours = dict(vllm_quality.in_transformers(*arguments))["kl"], dict(vllm_quality.in_vllm(*arguments))
    assert (ours["tokens_hit"], ours["preemptions"]) == (256, 2)
    assert all(ours[case] < 3 * theirs for case in vllm_quality.CASES), (ours, theirs)
