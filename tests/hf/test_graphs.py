"""CUDA graphs, of one layer and of a whole model."""

import functools
import gc
import warnings
import weakref

import pytest
import torch

import kvfold
from families import BOTH, CHUNKED, INDEXED, POOLED
from kvfold import CacheError, Growable, KVLayer, Ring, Static
from kvfold.hf.graphs.runner import GraphRunner
from models import HYBRID, MIXED, assert_same_run, eager, prompt, run, tiny
from oracle import assert_unchanged, captured, cut, dense, needs_gpu, relative_error, snapshot, tokens

pytestmark = needs_gpu
BF16 = torch.bfloat16


def capture(layer, like):
    """Returns a function that replays one step on new tokens."""
    inputs = [x.clone() for x in like]
    layer.fork()(*inputs)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(*inputs)

    def replay(new):
        for target, x in zip(inputs, new, strict=True):
            target.copy_(x)
        graph.replay()
        return out

    return replay


@pytest.mark.parametrize(("format", "layout"), [("int4", Static(256)), ("int4", Ring(8)), ("exact", Static(256))])
def test_a_graph_survives_reset_reorder_and_crop(format, layout):
    layer, twin = KVLayer(format, layout), KVLayer(format, layout)
    layer.allocate(3, 2, 16, dtype=BF16, device="cuda")
    addresses, replay = [x.data_ptr() for x in layer.buffers()], capture(layer, tokens(1, 3, dtype=BF16))
    for change in (lambda x: x.reorder([2, 0, 0]), lambda x: x.crop(-3), lambda x: x.reset(), lambda x: None):
        for _ in range(75):  # past the point where the statistics are taken
            new = tokens(1, 3, dtype=BF16)
            assert not layer.prepare(1)
            assert torch.equal(replay(new), twin(*new))
        change(layer), change(twin)
    assert addresses == [x.data_ptr() for x in layer.buffers()]


@pytest.mark.parametrize(("format", "loss"), [("int8", 0.01), ("int4", 0.1)])
def test_replays_agree_with_the_reference_on_a_real_model(format, loss):
    real, frequencies = captured()
    layer, twin = (
        KVLayer(format, Static(448), rotary=kvfold.Rotary(frequencies), backend=b) for b in (None, "reference")
    )
    layer(*cut(real, 0, 384)), twin(*cut(real, 0, 384))
    replay = capture(layer, cut(real, 0, 1))
    ours = torch.cat([replay(cut(real, i, i + 1)).clone() for i in range(384, 448)], 2)
    theirs = torch.cat([twin(*cut(real, i, i + 1)) for i in range(384, 448)], 2)
    assert relative_error(ours, theirs) < 4e-3  # one rounding to bf16
    assert relative_error(ours, dense(*real)[:, :, 384:]) < loss
    assert layer.backend == "triton"


def test_a_replay_past_the_capacity_writes_nothing():
    layer = KVLayer("int4", Static(16))
    layer(*tokens(15, dtype=BF16))
    replay = capture(layer, tokens(1, dtype=BF16))
    layer.prepare(1)
    replay(tokens(1, dtype=BF16))
    before = snapshot(layer)
    assert replay(tokens(1, dtype=BF16)).isfinite().all()
    assert_unchanged(layer, before)
    assert layer.lengths == [16]
    with pytest.raises(CacheError, match=r"16.*17"):
        layer.prepare(1)


def test_a_decode_step_never_waits_for_the_device():
    layer = KVLayer("int4", Growable())
    steps = [tokens(1, dtype=BF16) for _ in range(140)]
    layer(*steps[0])
    valid = torch.ones(1, 1, dtype=torch.bool, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for index, step in enumerate(steps):
            layer(*step, valid if index % 2 else None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.lengths == [141]


@pytest.mark.parametrize(
    ("model_type", "config", "options"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"do_sample": True, "top_k": 20}),
        ("llama", {}, {"num_beams": 3}),
        ("llama", {}, {"output_hidden_states": True}),
        ("gemma2", MIXED, {}),
        ("llama4_text", CHUNKED, {}),
    ],
)
def test_generate_replays_and_recaptures_after_growth(model_type, config, options):
    model, inputs = tiny(model_type, BF16, **config), prompt(20, 13)
    runs = []
    for generate in (model.generate, functools.partial(kvfold.generate, model)):
        torch.manual_seed(1)
        cache = kvfold.for_model(model, "int4")
        runs.append(run(generate, inputs, cache, new=70, **options))
    assert_same_run(*runs, tolerance=0)
    assert (cache.backend, cache.captures, cache.replays) == ("triton", 3, 68)  # at 32, 64 and 128 slots
    assert cache.get_seq_length() == 89


@pytest.mark.parametrize(
    ("family", "format", "layout", "options"),
    [
        ("deepseek_v32", "exact", Static(128), {}),
        ("deepseek_v32", "fp8", None, {"num_beams": 3}),
        ("glm_moe_dsa", "exact", None, {}),
        ("hy_v4", "exact", None, {}),
        ("axk2", "exact", "paged", {}),
    ],
)
def test_a_model_with_an_indexer_is_replayed(monkeypatch, family, format, layout, options):
    monkeypatch.setattr("kvfold.hf.cache.step_state.LEAST_REACH", 32)
    sharing = {"indexer_types": ["full", "shared"]} if family == "glm_moe_dsa" else {}
    model, inputs = tiny(family, **INDEXED, **sharing), prompt(20, 13)
    layout = kvfold.Paged(kvfold.Pool(80, 16)) if layout == "paged" else layout
    oracle, cache = eager(model), kvfold.for_model(model, format, layout=layout)
    if format == "exact":
        wanted = run(oracle.generate, inputs, new=50, **options)
    else:
        wanted = run(model.generate, inputs, kvfold.for_model(model, format), new=50, **options)
    assert_same_run(run(functools.partial(kvfold.generate, model), inputs, cache, new=50, **options), wanted, 1e-3)
    assert (cache.backend, cache.replays) == ("triton", 48)
    assert cache.captures >= 3


@pytest.mark.filterwarnings("ignore:kvfold")
@pytest.mark.parametrize("family", [*BOTH, "qwen4_exp_text"])
def test_other_hybrids_give_their_own_logits_with_or_without_a_graph(family):
    model, inputs = tiny(family, **BOTH.get(family, POOLED)), prompt(20, 13)
    wanted, cache = run(model.generate, inputs), kvfold.for_model(model, "exact")
    assert_same_run(run(functools.partial(kvfold.generate, model), inputs, cache), wanted, 1e-3)
    if family != "qwen4_exp_text":  # whose indexer waits for the GPU in older versions
        assert cache.replays == (0 if family == "inkling_text" else 10)


def test_a_preallocated_cache_keeps_its_graph_and_its_kernels():
    from kvfold.ops.triton.split import split_kernel

    model = tiny(dtype=BF16)
    cache, compiled = kvfold.for_model(model, "int4", max_tokens=256), set()
    for length in (5, 17, 64):
        inputs = prompt(length)
        wanted = run(model.generate, inputs, kvfold.for_model(model, "int4", max_tokens=256), new=100)
        assert_same_run(run(functools.partial(kvfold.generate, model), inputs, cache, new=100), wanted, tolerance=0)
        cache.reset()
        compiled.add(len(split_kernel.device_caches[torch.cuda.current_device()][0]))
    assert (cache.captures, len(compiled)) == (1, 1)


def test_a_full_cache_stops_the_replays_and_dropping_it_frees_its_memory():
    model = tiny(dtype=BF16)
    cache = kvfold.for_model(model, "int4", max_tokens=16)
    with pytest.raises(CacheError, match=r"16.*17"):
        kvfold.generate(model, **prompt(8), past_key_values=cache, max_new_tokens=20)
    assert cache.get_seq_length() == 16
    cache.reset()
    gc.collect()
    gc.disable()
    try:
        kvfold.generate(model, **prompt(8), past_key_values=cache, max_new_tokens=6)
        codes = weakref.ref(cache.layers[0].layer.key_codes)
        del cache
        assert codes() is None
    finally:
        gc.enable()


def test_a_model_that_cannot_be_captured_says_so_once():
    model = tiny(dtype=BF16, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    inputs = prompt(9)
    wanted = run(model.generate, inputs, kvfold.for_model(model, "int4"), do_sample=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            cache = kvfold.for_model(model, "int4")
            assert_same_run(run(functools.partial(kvfold.generate, model), inputs, cache), wanted, tolerance=0)
    assert sum("without a CUDA graph" in str(warning.message) for warning in caught) == 1
    assert cache.replays == 0


def test_a_loaded_cache_replays(tmp_path):
    model = tiny(dtype=BF16)
    cache, generate = kvfold.for_model(model, "int4", max_tokens=256), functools.partial(kvfold.generate, model)
    cache.save(tmp_path / "cache", run(generate, prompt(80, 9), cache).sequences)
    loaded = kvfold.load(tmp_path / "cache", model)
    again = {"input_ids": loaded.input_ids, "attention_mask": loaded.attention_mask}
    assert_same_run(run(generate, again, loaded), run(model.generate, again, cache), tolerance=0)
    assert (loaded.captures, loaded.replays) == (1, 10)


@pytest.mark.parametrize("beams", [1, 3])
def test_replayed_tokens_are_recorded_as_eager_ones_are(beams):
    model, inputs = tiny(dtype=BF16), prompt(20)
    cache, twin = (kvfold.for_model(model, "int4", max_tokens=400) for _ in range(2))
    ids = run(functools.partial(kvfold.generate, model), inputs, cache, new=300, num_beams=beams).sequences
    run(model.generate, inputs, twin, new=300, num_beams=beams)
    assert cache.replays == 298
    assert torch.equal(cache.state.history.read(beams, 319), twin.state.history.read(beams, 319))
    assert beams > 1 or cache.state.history.read(1, 319).tolist() == ids[:, :319].tolist()


def test_another_prompt_crops_the_cache_and_keeps_its_graph():
    model = tiny()
    cache, generate = kvfold.for_model(model, "exact", max_tokens=64), functools.partial(kvfold.generate, model)
    ids = run(generate, prompt(20), cache).sequences.clone()
    ids[0, 25] = ids[0, 25] % 80 + 3
    assert_same_run(run(generate, {"input_ids": ids}, cache), run(model.generate, {"input_ids": ids}), 2e-3)
    assert cache.captures == 1


@torch.no_grad()
def test_the_record_neither_waits_for_the_device_nor_grows_on_it():
    model, ids = tiny(dtype=BF16), prompt(1124)["input_ids"]
    cache, used = kvfold.for_model(model, "int4", kvfold.Streaming(80, interval=16)), []
    model(ids[:, :99], past_key_values=cache), model(ids[:, 99:100], past_key_values=cache)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for index in range(100, 1124):
            model(ids[:, index : index + 1], past_key_values=cache)
            used.append(torch.cuda.memory_allocated())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert max(used[-256:]) <= max(used[256:512])
    assert cache.state.history.read(1, 1124).tolist() == ids.tolist()


def test_a_graph_does_not_outlive_its_adapter():
    peft, model, inputs = pytest.importorskip("peft"), tiny(dtype=BF16), prompt(9)
    for name in ("first", "second"):
        model.add_adapter(peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False), name)
    cache = kvfold.for_model(model.eval(), "int4", max_tokens=64)
    for name in ("first", "second"):
        model.set_adapter(name)
        wanted = run(model.generate, inputs, kvfold.for_model(model, "int4", max_tokens=64))
        assert_same_run(run(functools.partial(kvfold.generate, model), inputs, cache), wanted, tolerance=0)
    assert cache.captures == 2


def test_an_interrupt_just_before_a_replay_spoils_the_cache(monkeypatch):
    def interrupt(graph):
        raise KeyboardInterrupt

    model, inputs = tiny(dtype=BF16), prompt(9)
    cache = kvfold.for_model(model, "int4")
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(functools.partial(kvfold.generate, model), inputs, cache)
    for each in (model, model.base_model):
        with pytest.raises(CacheError, match=r"until reset\(\)"):
            each(inputs["input_ids"][:, :1], past_key_values=cache)


class Tape:
    """A streamer, which may fail."""

    def __init__(self, fails_at=None):
        self.tokens, self.fails_at = [], fails_at

    def put(self, tokens):
        self.tokens.append(tokens.tolist())
        if len(self.tokens) == self.fails_at:
            raise KeyboardInterrupt

    def end(self):
        self.tokens.append(None)


@pytest.fixture
def launches(monkeypatch):
    """For each replay, whether it was launched ahead of its step."""
    found, launch = [], GraphRunner.launch

    def note(self, recording):
        found.append(bool(self.cache.state.ahead_mark.depth))
        launch(self, recording)

    monkeypatch.setattr(GraphRunner, "launch", note)
    return found


@pytest.mark.parametrize(
    ("model_type", "config", "settings"),
    [
        ("llama", {}, lambda: {}),
        ("llama", {}, lambda: {"window": 8}),
        ("llama", {}, lambda: {"policy": kvfold.Auto(80, interval=16)}),
        ("llama", {}, lambda: {"layout": kvfold.Paged(kvfold.Pool(64, page_size=16))}),
        ("qwen3_5_text", HYBRID, lambda: {}),
    ],
)
def test_a_step_that_was_launched_too_many_leaves_no_trace(launches, model_type, config, settings):
    model, inputs, runs, tapes = tiny(model_type, BF16, **config), prompt(90), [], []

    def stop(ids, scores):
        return torch.full((1,), ids.shape[1] == 120, device="cuda")

    for generate in (model.generate, functools.partial(kvfold.generate, model)):
        torch.manual_seed(1)
        tapes.append(Tape())
        options = {"do_sample": True, "top_p": 0.9, "streamer": tapes[-1], "stopping_criteria": [stop]}
        first = run(generate, inputs, cache := kvfold.for_model(model, "int4", **settings()), new=50, **options)
        assert cache.core[-1].lengths == [119]
        runs.append((first, torch.rand(1, device="cuda"), run(generate, {"input_ids": first.sequences}, cache)))
    (first, random, second), theirs = runs[1], runs[0]
    assert_same_run(first, theirs[0], tolerance=0), assert_same_run(second, theirs[2], tolerance=0)
    assert random == theirs[1] and tapes[0].tokens == tapes[1].tokens
    assert sum(launches) >= 25 and len(launches) == cache.replays + (model_type == "llama")


def test_an_interrupt_while_a_step_runs_ahead_leaves_a_good_cache(launches):
    model, inputs, tape = tiny(), prompt(9), Tape(fails_at=9)
    cache, generate = kvfold.for_model(model, "exact", max_tokens=64), functools.partial(kvfold.generate, model)
    with pytest.raises(KeyboardInterrupt):
        run(generate, inputs, cache, streamer=tape)
    assert launches[-1] and cache.core[0].lengths == [cache.get_seq_length()] == [16]
    ids = {"input_ids": torch.cat([inputs["input_ids"], torch.tensor(tape.tokens[1:], device="cuda").T], 1)}
    assert_same_run(run(model.generate, ids, cache), run(model.generate, ids), 2e-3)


@pytest.mark.parametrize("start", [10, 14])
def test_a_model_that_numbers_its_tokens_otherwise_is_followed(start):
    model, inputs = tiny(), prompt(9)

    def jump(ids, **options):
        prepared = type(model).prepare_inputs_for_generation(model, ids, **options)
        return prepared | {"position_ids": prepared["position_ids"] * (2 if ids.shape[1] > start else 1)}

    model.prepare_inputs_for_generation = functools.wraps(model.prepare_inputs_for_generation)(jump)
    wanted = run(model.generate, inputs, kvfold.for_model(model, "exact"))
    assert_same_run(run(functools.partial(kvfold.generate, model), inputs, kvfold.for_model(model, "exact")), wanted)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_hybrid_keeps_one_graph(beams):
    model = tiny("qwen3_5_text", BF16, **HYBRID)
    cache = kvfold.for_model(model, "int4", max_tokens=64)
    for inputs in (prompt(20, 13), prompt(7, 9)):
        wanted = run(model.generate, inputs, kvfold.for_model(model, "int4", max_tokens=64), num_beams=beams)
        assert_same_run(run(functools.partial(kvfold.generate, model), inputs, cache, num_beams=beams), wanted, 0)
        cache.reset()
    assert cache.replays == 21 and cache.captures <= 1 + (beams > 1)


def test_a_wrapped_model_replays():
    peft, inputs = pytest.importorskip("peft"), prompt(9)
    lora = peft.LoraConfig(r=4, task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(tiny(dtype=BF16), lora).eval()
    wanted, cache = run(model.generate, inputs, kvfold.for_model(model, "int4")), kvfold.for_model(model, "int4")
    assert_same_run(run(functools.partial(kvfold.generate, model), inputs, cache), wanted, tolerance=0)
    assert cache.replays == 10


@pytest.mark.parametrize("kind", ["assistant", "lookup"])
def test_drafts_replay(kind):
    model, assistant, inputs = tiny(), tiny(num_hidden_layers=1), prompt(90)
    assistant.generation_config.update(
        num_assistant_tokens=3, num_assistant_tokens_schedule="constant", assistant_confidence_threshold=0
    )
    options = {"assistant_model": assistant} if kind == "assistant" else {"prompt_lookup_num_tokens": 3}
    wanted, cache = run(model.generate, inputs, new=30), kvfold.for_model(model, "exact", max_tokens=256)
    assert_same_run(run(functools.partial(kvfold.generate, model), inputs, cache, new=30, **options), wanted, 2e-3)
    assert cache.recordings[4].graph is not None and cache.replays >= 10


def test_a_graph_outlives_the_autocast_that_it_was_captured_in():
    model, inputs = tiny(), prompt(9)
    cache, runs = kvfold.for_model(model, "int4", max_tokens=64), []
    for _ in range(2):
        with torch.autocast("cuda", BF16):
            runs.append(run(functools.partial(kvfold.generate, model), inputs, cache))
        cache.reset()
        litter = [torch.full_like(x, torch.nan, dtype=BF16) for x in model.parameters()]
    assert_same_run(*runs, tolerance=0)
    assert cache.captures == 1 and litter


@pytest.mark.parametrize("format", ["int4", "exact"])
def test_a_repeated_launch_follows_every_change_of_the_call(format):
    layer, twin = (KVLayer(format, Static(512)) for _ in range(2))

    def shifted(x):
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)

    calls = [
        lambda q, k, v: ((q, k, v), {}),
        lambda q, k, v: ((q, k, v), {"scale": 0.1}),
        lambda q, k, v: ((shifted(q), k, v), {}),
        lambda q, k, v: ((q, k.repeat_interleave(2, 3)[..., ::2], v), {}),
        lambda q, k, v: ((q, k, v), {"valid": torch.rand(2, 1, device="cuda") < 0.7}),
        lambda q, k, v: ((q, k, v), {"sink_logits": torch.randn(q.shape[1], device="cuda")}),
    ]
    for step in range(140):
        args, options = calls[step // 3 % len(calls)](*tokens(1, 2, dtype=BF16))
        assert torch.equal(layer(*args, **options), twin(*args, **options))
        twin.store.view()[0].note = None
    assert layer.store.view()[0].note is not None and layer.lengths == twin.lengths
