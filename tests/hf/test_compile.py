"""`compile=True`. Most tests leave the parts unfused, since it is the tracing that is ours."""

import copy
import functools
import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf

import kvfold
from families import BOTH
from kvfold import CacheError
from models import HYBRID, MIXED, SMALL, assert_same_run, eager, prompt, run, tiny
from oracle import DEVICE

LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16,
    "v_head_dim": 16, "first_k_dense_replace": 2,
}  # fmt: skip


@pytest.fixture
def compiled(monkeypatch):
    """The functions that were given to the compiler."""
    given = []
    monkeypatch.setattr("kvfold.hf.graphs.piecewise.fuse", lambda function, device: given.append(function) or function)
    return given


def generate_compiled(model):
    return functools.partial(kvfold.generate, model, compile=True)


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(x.message) for x in caught if "kvfold" in str(x.message)]


def test_the_fused_step_gives_the_models_own_logits():
    model, inputs = tiny(num_hidden_layers=3), prompt(9)
    wanted = run(eager(model).generate, inputs)
    for steps in (10, 11):  # the first call's first step is the traced one
        cache = kvfold.for_model(model, "exact")
        assert_same_run(run(generate_compiled(model), inputs, cache), wanted, 2e-3)
        assert cache.compiled_steps == steps


@pytest.mark.parametrize(
    ("model_type", "config", "options"),
    [
        ("llama", {}, {"num_beams": 3}),
        ("llama", {}, {"output_hidden_states": True, "do_sample": True}),
        ("gpt2", {"head_dim": None}, {}),
        ("gemma2", MIXED, {}),
        ("gemma3_text", MIXED, {}),
        ("qwen3_5_text", HYBRID, {}),
        ("qwen3_5_text", HYBRID, {"num_beams": 2}),
        ("falcon_h1", BOTH["falcon_h1"], {}),
        ("deepseek_v3", LATENT, {}),
    ],
)
def test_a_traced_step_is_the_eager_one(compiled, model_type, config, options):
    model, inputs, runs = tiny(model_type, **config), prompt(20, 13), []
    for generate in (model.generate, generate_compiled(model), generate_compiled(model)):
        torch.manual_seed(1)
        cache = kvfold.for_model(model, "fp8" if config is LATENT else "int4")
        runs.append(run(generate, inputs, cache, new=16, **options))
        assert_same_run(runs[-1], runs[0], tolerance=1e-5)
    torch.testing.assert_close(runs[-1].hidden_states, runs[0].hidden_states)
    assert cache.compiled_steps == 15
    assert cache.state.history.read(cache.batch, 35).equal(runs[0].past_key_values.state.history.read(cache.batch, 35))


def test_all_layers_and_all_caches_share_three_parts(compiled):
    model = tiny(num_hidden_layers=6)
    for format, policy in (("int4", None), ("exact", kvfold.Streaming(68, interval=4))):
        inputs, (ours, theirs) = prompt(70), (kvfold.for_model(model, format, policy) for _ in range(2))
        assert_same_run(run(generate_compiled(model), inputs, ours), run(model.generate, inputs, theirs), 1e-5)
    assert len(compiled) == 3


def test_the_switch_compiles_and_follows_the_weights_and_adapters(compiled):
    peft, inputs = pytest.importorskip("peft"), prompt(9)
    model = peft.get_peft_model(tiny(), peft.LoraConfig(r=4, task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    twin, switch = copy.deepcopy(model), kvfold.enable(model, "exact", prefix_cache="1MB", compile=True)

    def scale(x):
        with torch.no_grad():
            x.get_input_embeddings().weight.mul_(1.5)

    for change in (lambda x: None, scale, lambda x: x.base_model.disable_adapter_layers()):
        change(model), change(twin)
        assert_same_run(run(model.generate, inputs), run(twin.generate, inputs), 2e-3)
        assert switch.last.compiled_steps >= 10


def test_a_call_can_ask_the_switch_to_compile(compiled):
    model = tiny()
    switch = kvfold.enable(model)
    for generate, steps in ((generate_compiled(model), 10), (model.generate, 0)):
        run(generate, prompt(9))
        assert switch.last.compiled_steps == steps


@pytest.mark.parametrize("mode", [torch.inference_mode, functools.partial(torch.autocast, DEVICE, torch.bfloat16)])
def test_a_call_may_come_in_another_mode(compiled, mode):
    model, inputs = tiny(), prompt(9)
    for _ in range(2):
        with mode():
            wanted = run(model.generate, inputs, kvfold.for_model(model, "int8"))
            assert_same_run(run(generate_compiled(model), inputs, cache := kvfold.for_model(model, "int8")), wanted)
    assert cache.compiled_steps == 11


def reads(module, x):
    return x * (2 if x.sum() > 0 else 1)


def lists(module, x):
    return x * (2 if x.flatten().tolist()[0] > 0 else 1)


def counts(module, x):
    return x + module.calls.add_(0.01)


def remembers(module, x):
    module.last = x + getattr(module, "last", x)[:, -1:] * (x.shape[1] == 1)
    return module.last


def thins(module, x):
    return torch.sparse.mm(module.sparse, x[0].T).T[None]


def hides(module, x):
    """As a C++ extension does."""
    out = x.clone()
    with torch._C._DisableTorchDispatch():
        out.mul_(-3)
    return out


@pytest.mark.parametrize(
    ("quirk", "cause"),
    [
        (reads, "reads"), (lists, "reads"), (counts, "own tensors"), (remembers, "own attributes"),
        (hides, "cannot see"),
        pytest.param(thins, "cannot see", marks=pytest.mark.skipif(DEVICE != "cpu", reason="waits")),
    ],
)  # fmt: skip
def test_a_model_that_cannot_be_compiled_says_so_once_and_runs(compiled, quirk, cause):
    model, inputs = tiny(), prompt(9)
    mlp = model.model.layers[0].mlp
    mlp.register_buffer("calls", torch.zeros((), device=DEVICE))
    mlp.sparse = torch.eye(64, device=DEVICE).to_sparse()
    mlp.forward = lambda x: quirk(mlp, type(mlp).forward(mlp, x))
    wanted = run(model.generate, inputs, kvfold.for_model(model, "int8"))

    def twice():
        for _ in range(2):
            mlp.calls.zero_()
            assert_same_run(run(generate_compiled(model), inputs, cache := kvfold.for_model(model, "int8")), wanted)
            assert cache.compiled_steps == 0

    (message,) = warnings_of(twice)
    assert "compiling" in message and cause in message


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_packed_weights_run_uncompiled(compiled):
    model = torch.ao.quantization.quantize_dynamic(tiny().cpu(), {torch.nn.Linear})
    inputs = {name: x.cpu() for name, x in prompt(9).items()}
    with pytest.warns(match="cannot see"):
        ours = run(generate_compiled(model), inputs, kvfold.for_model(model))
    assert_same_run(ours, run(model.generate, inputs, kvfold.for_model(model)))


@torch.inference_mode()
def test_inference_mode_neither_hides_a_read_nor_makes_dropout_random(compiled):
    model = tiny("gpt2", head_dim=None)
    run(generate_compiled(model), prompt(9), cache := kvfold.for_model(model))
    assert cache.compiled_steps == 10
    model.transformer.h[0].mlp.forward = lambda x: x * len(torch.where(x > 0)[0]) / 64
    with pytest.warns(match="reads"):
        run(generate_compiled(model), prompt(9), kvfold.for_model(model))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, x: setattr(layer.self_attn, "scaling", x),
        lambda layer, x: setattr(layer.mlp, "forward", lambda hidden: hidden * x),
        lambda layer, x: setattr(layer.mlp, "gain", torch.tensor(x, device=DEVICE)),
        lambda layer, x: setattr(layer.mlp.config, "gain", x),
    ],
)
def test_a_program_does_not_outlive_an_attribute(compiled, change):
    def gained(mlp, hidden):
        return type(mlp).forward(mlp, hidden) * mlp.gain * mlp.config.gain

    model, inputs = tiny(), prompt(9)
    layer, switch = model.model.layers[0], kvfold.enable(model, "exact", compile=True)
    layer.mlp.forward, layer.mlp.gain, model.config.gain = functools.partial(gained, layer.mlp), 1.0, 1.0
    for x in (0.5, 2.0):
        change(layer, x)
        assert_same_run(run(model.generate, inputs, use_cache=False), run(model.generate, inputs))
        assert switch.last.compiled_steps == 10


def test_a_hook_on_every_module_is_still_called(compiled):
    model, seen = tiny(), []
    run(generate_compiled(model), prompt(9), kvfold.for_model(model))
    hook = torch.nn.modules.module.register_module_forward_hook(lambda x, *args: seen.append(x is model.lm_head))
    with hook, pytest.warns(match="hooks"):
        run(generate_compiled(model), prompt(9), kvfold.for_model(model))
    assert sum(seen) == 12


@pytest.mark.filterwarnings("ignore:kvfold")
@pytest.mark.parametrize(
    ("model_type", "config", "options"),
    [
        ("llama", {}, {"output_attentions": True}),
        ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 64}, {}),
        ("moshi", {"ffn_dim": 96}, {}),
    ],
)
def test_a_step_that_needs_the_padding_mask_gets_it(compiled, model_type, config, options):
    model, inputs = tiny(model_type, **config), prompt(20, 6)
    wanted = run(model.generate, inputs, kvfold.for_model(model, "exact"), new=4, **options)
    assert_same_run(run(generate_compiled(model), inputs, kvfold.for_model(model, "exact"), new=4, **options), wanted)


def test_steps_after_an_image_share_one_program(compiled):
    text = SMALL | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
    config = tf.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=95)
    model = tf.Qwen2VLForConditionalGeneration(config).to(DEVICE).eval()
    for side, steps in ((4, 10), (8, 11)):
        inputs = prompt(30) | {"image_grid_thw": torch.tensor([[1, side, side]], device=DEVICE)}
        inputs["input_ids"][:, 4 : 4 + side**2 // 4] = 95
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == 95).int()
        inputs |= {"pixel_values": torch.randn(side**2, 12, device=DEVICE), "suppress_tokens": [95]}
        ours = run(generate_compiled(model), inputs, cache := kvfold.for_model(model, "exact"))
        assert_same_run(ours, run(model.generate, inputs))
        assert cache.compiled_steps == steps


def test_arguments_that_grow_are_not_compiled_at_every_step(compiled):
    def grow(ids, **options):
        return type(model).prepare_inputs_for_generation(model, ids, **options) | {"token_type_ids": ids}

    model, inputs = tiny(), prompt(9)
    model.prepare_inputs_for_generation = functools.wraps(model.prepare_inputs_for_generation)(grow)
    with pytest.warns(match="change shape"):
        ours = run(generate_compiled(model), inputs, kvfold.for_model(model, "exact"))
    assert_same_run(ours, run(model.generate, inputs))


def test_a_model_that_wraps_the_cache_says_so(compiled):
    model = tiny("gpt2", head_dim=None, add_cross_attention=True)
    with pytest.warns(match="inside one of its own"):
        run(generate_compiled(model), prompt(9), kvfold.for_model(model))


def test_threads_trace_once(compiled):
    model, inputs = tiny(num_hidden_layers=3), prompt(9)
    wanted = run(model.generate, inputs)
    with kvfold.enable(model, "exact", compile=True), ThreadPoolExecutor(3) as pool:
        for ours in pool.map(lambda _: run(model.generate, inputs), range(3)):
            assert_same_run(ours, wanted, 2e-3)
    assert len(compiled) == 3 and not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_a_failing_compiler_harms_nothing(monkeypatch):
    def fail(*args):
        raise RuntimeError("No working C++ compiler found.\nMore")

    monkeypatch.setattr("kvfold.hf.graphs.piecewise.fuse", lambda *args: fail)
    model, inputs, runs = tiny("qwen3_5_text", **HYBRID), prompt(9), []
    (message,) = warnings_of(lambda: runs.append(run(generate_compiled(model), inputs, kvfold.for_model(model))))
    assert message.endswith("No working C++ compiler found.")
    assert_same_run(runs[0], run(model.generate, inputs, kvfold.for_model(model)))


def test_hooks_are_still_called_and_a_call_without_a_cache_says_why(compiled):
    model, seen = tiny(), []
    model.model.norm.register_forward_hook(lambda *args: seen.append(1))
    (message,) = warnings_of(lambda: run(generate_compiled(model), prompt(9), kvfold.for_model(model)))
    assert "hooks" in message and len(seen) == 12
    (message,) = warnings_of(lambda: run(generate_compiled(model), prompt(9)))
    assert "no cache" in message
    with pytest.raises(CacheError, match="True or False"):
        kvfold.generate(model, **prompt(9), compile="yes")


def test_a_full_cache_refuses_and_a_deleted_model_is_freed(compiled):
    model = tiny()
    cache = kvfold.for_model(model, max_tokens=16)
    with pytest.raises(CacheError, match=r"16.*17"):
        run(generate_compiled(model), prompt(9), cache)
    cache.crop(-1)
    assert cache.core[0].lengths == [15]
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None
