"""Kinds of models and of weights, and sleep mode."""

import contextlib
import copy
import json

import pytest
import torch
import transformers
from engines import EXACT, ON_GPU, profile_of, qwen3_5, text
from graphs import replay_decode_steps
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from vllm.lora.request import LoRARequest

from families import IMAGE, SHARED, llava
from kvfold.vllm.attention import layers_of
from kvfold.vllm.batch import BatchBuilder
from kvfold.vllm.memory import LayerMemory
from models import tiny

GRANITE = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "num_local_experts": 0}
NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 64, "n_groups": 2}
# Each with the size that vLLM gives a block, which must hold a recurrent layer's state.
HYBRIDS = {
    "qwen3_5": (qwen3_5, 256),
    "lfm2": (lambda: tiny("lfm2", layer_types=["conv", "full_attention"], conv_dim=64, block_dim=64), 256),
    "granite": (lambda: tiny("granitemoehybrid", layer_types=["linear_attention", "full_attention"], **GRANITE), 256),
    "nemotron": (lambda: tiny("nemotron_h", hybrid_override_pattern="M*", **NEMOTRON), 512),
}


@pytest.mark.parametrize("name", HYBRIDS)
def test_hybrids(start, recurrent_layers, monkeypatch, tmp_path, name):
    (make, size), replays = HYBRIDS[name], replay_decode_steps(monkeypatch)
    engine = start(make(), enable_prefix_caching=True, **profile_of(make(), tmp_path / "profile"))
    assert engine.llm.llm_engine.vllm_config.cache_config.block_size == size
    engine.check_hit_and_preemption(size=size)
    assert replays


def gemma4(**changes):
    return tiny("gemma4_text", **SHARED | {"global_head_dim": 32, "sliding_window": 100} | changes)


def test_layers_that_share_keys_and_values(start, monkeypatch, tmp_path):
    replays = replay_decode_steps(monkeypatch)
    engine = start(gemma4(), max_num_batched_tokens=200, **profile_of(gemma4(), tmp_path / "profile"))
    engine.check_hit_and_preemption()
    assert replays and len({id(layer.impl.memory) for layer in engine.layers}) == 2


def test_a_layer_that_shares_reads_a_chunk_and_the_recent_tokens_exact(start, monkeypatch):
    engine = start(gemma4(), "int4", max_num_batched_tokens=48)
    for layer in engine.layers[:2]:  # as a compiled model may, once a layer has run
        layer.register_forward_hook(lambda _, inputs, out: ([x.fill_(torch.nan) for x in inputs[1:]], out)[1])
    engine.check(text(60), within=EXACT)
    start(gemma4(), "int4").check(text(300), within=EXACT, new=1)


def test_lora(start, tmp_path):
    tuned, weights = tiny(), {}
    for name, module in tuned.named_modules():
        if name.endswith(("q_proj", "k_proj", "v_proj")):
            a, b = torch.randn(8, module.in_features) / 8, torch.randn(module.out_features, 8) / 8
            weights |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
            module.weight.data += b @ a
    save_file(weights, tmp_path / "adapter_model.safetensors")
    settings = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "k_proj", "v_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    options = {"enable_lora": True, "max_lora_rank": 8} | profile_of(tiny(), tmp_path / "profile")
    engine, prompt, lora = start(tiny(), **options), text(330), LoRARequest("tuned", 1, str(tmp_path))
    engine.check(prompt)
    engine.model = tuned
    assert engine.check(prompt, lora=lora)[0].cached == 0  # the base model's blocks do not serve it
    engine.check_hit_and_preemption(lora=lora)


def test_quantized_weights(start, tmp_path):
    """FP8 in the format of compressed-tensors. The profile is that of the weights before they were rounded."""
    model = tiny()
    options, weights = profile_of(model, tmp_path / "profile"), copy.deepcopy(model.state_dict())
    for name, x in model.named_parameters():
        if name.endswith("_proj.weight"):
            weights[f"{name}_scale"] = scales = x.data.abs().amax(1, keepdim=True) / 448
            weights[name] = (x.data / scales).to(torch.float8_e4m3fn)
            x.data = weights[name].float() * scales
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
    config = copy.deepcopy(model.config)
    config.architectures, config.quantization_config = ["LlamaForCausalLM"], {
        "quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"all": scheme},
        "ignore": ["lm_head"],
    }  # fmt: skip
    config.save_pretrained(tmp_path)
    save_file(weights, tmp_path / "model.safetensors")
    start(model, folder=tmp_path, **options).check_hit_and_preemption()


def test_a_vision_model(start, tmp_path, no_torchvision, served):
    words = Tokenizer(models.WordLevel({"<image>" if i == IMAGE else f"w{i}": i for i in range(96)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, extra_special_tokens=["<image>"])
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    transformers.LlavaProcessor(images, tokenizer, 8, "default", num_additional_image_tokens=1).save_pretrained(
        tmp_path
    )
    config = llava().config
    config.vision_config.hidden_act = "gelu"  # vLLM has the default only compiled
    (model := transformers.LlavaForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"  # as published checkpoints name the weights
    save_file({key.replace("tower.", "tower.vision_model."): x for key, x in load_file(file).items()}, file)
    profile = served(tmp_path)[0].additional_config  # which `kvfold serve` makes
    engine = start(model, folder=tmp_path, skip_tokenizer_init=False, additional_config=profile)
    ids = [1, IMAGE, *text(330)]  # so the image has three of the sinks
    for color, cached in (("red", 0), ("blue", 0), ("red", 256)):
        image = Image.new("RGB", (16, 16), color)
        engine.spoil_slots()
        answers = engine.answer({"prompt_token_ids": ids, "multi_modal_data": {"image": image}})
        assert answers[0].cached == cached
        assert engine.errors(answers, **images(image, return_tensors="pt")).max() < 0.15


@pytest.fixture
def sleep_pools(monkeypatch):
    """A GPU's allocator keeps what was made in the pools of the weights and the runtime. This one loses the rest."""
    if ON_GPU:
        yield
        return
    from vllm.platforms import current_platform
    from vllm.v1.worker.cpu_worker import CPUWorker

    pools, made = [], set()

    @contextlib.contextmanager
    def pool(worker, tag):
        pools.append(tag)
        yield
        pools.pop()

    def sleep(worker, level):
        for layer in layers_of(worker.vllm_config).values():
            layer.kv_cache.fill_(255)
        for x in worker.model_runner.model.parameters() if level == 2 else ():
            x.data.fill_(torch.nan)

    def noting(kind, make):
        monkeypatch.setattr(kind, "__init__", lambda *x: (made.add((kind, *pools[-1:])), make(*x))[1])

    monkeypatch.setattr(type(current_platform), "is_sleep_mode_available", lambda self: True)
    monkeypatch.setattr(CPUWorker, "_maybe_get_memory_pool_context", pool)
    monkeypatch.setattr(CPUWorker, "sleep", sleep)
    for kind in (LayerMemory, BatchBuilder):
        noting(kind, kind.__init__)
    yield
    assert made == {(LayerMemory, "weights"), (BatchBuilder, "runtime")}


def test_sleep_mode(start, sleep_pools, tmp_path):
    engine, prompt = start(tiny(), enable_sleep_mode=True, **profile_of(tiny(), tmp_path / "profile")), text(330)
    (first,), memories = engine.check(prompt), [layer.impl.memory for layer in engine.layers]
    for level in (1, 2):
        engine.llm.sleep(level)
        engine.llm.wake_up()
        if level == 2:
            engine.llm.collective_rpc("reload_weights")
        assert torch.equal(engine.answer(prompt)[0].logprobs, first.logprobs)
    assert memories == [layer.impl.memory for layer in engine.layers]  # a CUDA graph holds their addresses
