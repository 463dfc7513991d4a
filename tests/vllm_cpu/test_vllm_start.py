"""Starting: the profile, what is refused, and what the plugin loads."""

import subprocess
import sys

import pytest
import torch
import transformers
from engines import connector, drafts, ngram, profile_of, text, with_outliers
from vllm.config import ModelConfig, ParallelConfig, VllmConfig

import kvfold
from kvfold.vllm import plugin, refusals, register
from kvfold.vllm.backend import KvfoldBackend
from models import tiny


def test_a_profile_helps_and_its_absence_is_said(start, tmp_path, log):
    prompts, errors = [text(300), text(200)], []
    for options in ({}, profile_of(with_outliers(), tmp_path / "profile")):
        log.clear()
        engine = start(with_outliers(), "int4", **options)
        errors.append(engine.errors(engine.answer(*prompts, new=8)).mean())
        assert ("no profile" in log.text, "fits the model's config and weights" in log.text) == (
            not options,
            bool(options),
        )
    assert errors[1] < min(errors[0] / 2, 0.2)


def test_another_models_profile_is_refused(start, tmp_path):
    options, tuned = profile_of(tiny(), tmp_path / "profile"), tiny()
    tuned.model.layers[1].self_attn.v_proj.weight.data += 0.01
    for model, cause in (
        (tuned, "the weights of layers.1.self_attn.v_proj.weight differ"),
        (tiny(num_hidden_layers=3), "its list of cached layers"),
        (tiny("qwen3"), "its model type is llama, and this model's is qwen3"),
    ):
        with pytest.raises(kvfold.CacheError, match=f"The profile is of another model: {cause}"):
            start(model, **options)
    (tmp_path / "profile").write_text("no profile")
    with pytest.raises(kvfold.CacheError, match=r"Cannot load .*profile"):
        start(tiny(), **options)


LATENT = {"kv_lora_rank": 16, "q_lora_rank": None, "first_k_dense_replace": 2, "num_key_value_heads": 4}


def extra(**settings):
    return {"additional_config": settings}


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ({"model_type": "deepseek_v2", **LATENT}, {}, "MLA not supported"),
        ({}, connector("DecodeBenchConnector"), "support the KV connector DecodeBenchConnector"),
        ({}, connector("OffloadingConnector", canonical_layout=True), "support the connector's canonical_layout"),
        ({}, connector("NixlConnector", bidirectional_kv_xfer=True), "support the connector's bidirectional_kv_xfer"),
        ({}, drafts(2, method="suffix"), "support speculative decoding by suffix"),
        ({}, ngram(16), "support more than 15 speculative tokens"),
        ({}, drafts(2, method="ngram_gpu", kv_cache_dtype="kvfold_int4"), "support a drafter with another cache type"),
        ({}, {"kv_sharing_fast_prefill": True}, "support --kv-sharing-fast-prefill"),
        ({}, {"kv_cache_dtype": "auto"}, "--kv-cache-dtype of kvfold_int4, kvfold_k8v4, kvfold_int8"),
        ({}, {"kv_cache_dtype_skip_layers": ["1"]}, "in every layer"),
        ({}, {"block_size": 128}, "multiple of 256, not 128"),
        ({}, extra(kvfold_sparse_prefil=True), "has kvfold_sparse_prefil, and kvfold knows only"),
        ({}, extra(kvfold_sparse_prefill="yes"), "kvfold_sparse_prefill must be .* not 'yes'"),
        ({}, extra(kvfold_sparse_prefill=100), "kvfold_sparse_prefill: .* 256"),
        ({}, extra(kvfold_sparse_prefill=True) | {"max_num_batched_tokens": 128}, "Raise --max-num-batched-tokens"),
        ({}, extra(kvfold_sparse_prefill=True) | {"runner": "pooling"}, "A pooling model"),
        ({"model_type": "mistral", "sliding_window": 64}, extra(kvfold_sparse_prefill=True), "Every .* has a window"),
        ({"attention_chunk_size": 64}, {}, "support chunked local attention"),
        ({"model_type": "bloom"}, {}, "support ALiBi"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(start, model, options, cause):
    with pytest.raises(ValueError, match=cause):
        start(tiny(**model), **options)


@pytest.mark.parametrize(
    ("part", "setting", "cause"),
    [
        (ModelConfig, "is_encoder_decoder", "an encoder-decoder model"),
        (ParallelConfig, "use_ubatching", "dual-batch overlap"),
    ],
)
def test_what_only_a_gpu_would_start_is_refused_by_name(tmp_path, monkeypatch, part, setting, cause):
    tiny().save_pretrained(tmp_path)
    config = VllmConfig(model_config=ModelConfig(str(tmp_path), skip_tokenizer_init=True))
    refusals.check_engine(config)
    assert hasattr(part, setting)
    monkeypatch.setattr(part, setting, property(lambda self: True))
    with pytest.raises(kvfold.CacheError, match=f"support {cause} in vLLM"):
        refusals.check_engine(config)


def test_a_model_whose_code_ignores_the_cache_type_is_refused(start):
    config = transformers.FalconConfig(vocab_size=96, hidden_size=64, num_hidden_layers=1, num_attention_heads=4)
    with pytest.raises(ValueError, match="vLLM's code for it ignores --kv-cache-dtype"):
        start(transformers.FalconForCausalLM(config))


def test_a_model_that_picks_another_back_end_is_refused(start, monkeypatch):
    with pytest.raises(kvfold.CacheError, match="support keys and values of different sizes"):
        KvfoldBackend.supports_head_size_v(192, 128)  # as MiMo-V2 asks
    monkeypatch.setattr(KvfoldBackend, "get_name", lambda: "FLASH_ATTN")
    with pytest.raises(kvfold.CacheError, match=r"picks its own attention back end \(FLASH_ATTN\)"):
        start(tiny())


def test_a_layout_that_cannot_split_large_blocks_is_not_offered(start, monkeypatch):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "BLHNC")
    with pytest.raises(ValueError, match=r"valid layouts: \['LBHNC'\]"):
        start(tiny(), block_size=512)


@pytest.mark.parametrize("options", [connector("ExampleConnector"), connector("OffloadingConnector", "recompute")])
def test_loads_whose_failure_the_previous_vllm_mishandles_are_refused(start, monkeypatch, options):
    monkeypatch.setattr(refusals, "require_version", lambda: "0.35")
    with pytest.raises(kvfold.CacheError, match=r"support (ExampleConnector|recomputing .*) before version 0\.36"):
        start(tiny(), **options)


def test_another_vllm_is_refused_only_if_kvfold_is_chosen(monkeypatch):
    monkeypatch.setattr(plugin.metadata, "version", lambda name: "0.37.1")
    with pytest.warns(UserWarning, match="needs vLLM 0.35 or 0.36, and this is 0.37.1"):
        register()
    monkeypatch.setattr("sys.argv", ["vllm", "serve", "model", "--kv-cache-dtype=kvfold_int4"])
    with pytest.raises(kvfold.CacheError, match=r"needs vLLM 0\.35 or 0\.36, and this is 0\.37\.1"):
        register()


def test_the_entry_point_loads_nothing_more_of_kvfold():
    code = (
        "import sys; from vllm.plugins import load_general_plugins; load_general_plugins();"
        "from vllm.config.cache import KV_CACHE_DTYPES;"
        "print(*sorted(x for x in [*sys.modules, *KV_CACHE_DTYPES] if x.startswith('kvfold')))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == (
        "kvfold kvfold.errors kvfold.vllm kvfold.vllm.entry_point kvfold.vllm.hooks kvfold.vllm.plugin "
        "kvfold_int4 kvfold_int8 kvfold_k8v4"
    )


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a second GPU")
@pytest.mark.parametrize("ranks", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_each_take_their_own_part_of_the_profile(start, tmp_path, ranks):
    """They also draw for a long prompt, and for its steps, as one does."""
    model = with_outliers(max_position_embeddings=2048)
    options, prompt = profile_of(model, tmp_path / "profile"), text(300)
    options["additional_config"] |= {"kvfold_sparse_prefill": 256, "kvfold_sparse": 128}
    options |= {"max_model_len": 2048, "max_num_batched_tokens": 2048}
    one, two = (start(model, "int4", **options, **{ranks: count}) for count in (1, 2))
    long = text(1900)
    alone, shared = (x.answer(long, new=3)[0].logprobs for x in (one, two))
    torch.testing.assert_close(shared[0], alone[0], atol=1e-3, rtol=0)
    torch.testing.assert_close(shared, alone, atol=0.05, rtol=0)
    for alone, shared in zip(
        *(x.answer(prompt, prompt[:280] + prompt[:40], prompt[:20]) for x in (one, two)), strict=True
    ):
        # Sums in another order may round a few codes the other way. Another head's statistics cost over 1.
        torch.testing.assert_close(shared.logprobs, alone.logprobs, atol=0.05, rtol=0)
