"""The host's side of replays and of the launch ahead, on a CPU: a replay here runs the model as if recorded."""

import functools
from contextlib import nullcontext

import pytest
import torch

import kvfold
from families import CHUNKED, INDEXED, POOLED
from kvfold import CacheError
from kvfold.hf.graphs import runner
from models import HYBRID, assert_same_run, eager, prompt, run, tiny
from oracle import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="test_graphs.py has the real replays")


@pytest.fixture
def launches(monkeypatch):
    """For each replay, whether it was launched ahead of its step."""
    found, watch = [], runner.SyncWatch

    class GraphRunner(runner.GraphRunner):
        def __init__(self, model, cache, heeds_hooks, compiles):
            super().__init__(model, cache, heeds_hooks, compiles=False)
            self.is_cuda = True

        def _capture(self, recording, inputs):
            recording.graph = inputs

        def launch(self, recording):
            found.append(bool(self.cache.state.ahead_mark.depth))
            with self._recording(recording), monkeypatch.context() as patch:
                patch.setattr("kvfold.ops.is_recording", lambda device: True)
                patch.setattr("kvfold.hf.hooks.forward_pass._eager_cache", lambda options: None)
                patch.setattr(self.cache.state, "start_of_pass", lambda module: None)
                output = self.model.forward(**recording.graph | recording.inputs)
            recording.output_type, recording.outputs = type(output), {"logits": output.logits}
            recording.cache_field = next(name for name, x in output.items() if x is self.cache)

        def join(self):
            pass

    monkeypatch.setattr("kvfold.hf.generation.GraphRunner", GraphRunner)
    monkeypatch.setattr(runner, "SyncWatch", lambda is_cuda: watch(False))
    monkeypatch.setattr(runner, "_side_stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    return found


def replaying(model):
    return functools.partial(kvfold.generate, model, compile=True)  # which makes a GraphRunner on any device


def roomy(model):
    return kvfold.for_model(model, "exact", max_tokens=64)


def stop_at(length):
    return [lambda ids, scores: torch.full((len(ids),), ids.shape[1] == length, device=ids.device)]


@pytest.mark.parametrize(("model_type", "config"), [("llama", {}), ("qwen3_5_text", HYBRID), ("llama4_text", CHUNKED)])
def test_a_padded_batch_stops_early_and_goes_on(launches, model_type, config):
    model, inputs, runs = tiny(model_type, **config), prompt(9, 5), []
    for generate in (model.generate, replaying(model)):
        first = run(generate, inputs, cache := roomy(model), stopping_criteria=stop_at(17))
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 8), value=1)
        runs.append((first, run(generate, {"input_ids": first.sequences, "attention_mask": mask}, cache)))
    for ours, theirs in zip(*runs, strict=True):
        assert_same_run(ours, theirs)
    assert sum(launches) >= 10


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_an_indexer_is_captured_again_when_it_must_reach_further(launches, monkeypatch, options):
    monkeypatch.setattr("kvfold.hf.cache.step_state.LEAST_REACH", 16)
    model, inputs = tiny("glm_moe_dsa", **INDEXED, indexer_types=["full", "shared"]), prompt(12, 5)
    wanted = run(eager(model).generate, inputs, new=24, **options)
    assert_same_run(run(replaying(model), inputs, cache := roomy(model), new=24, **options), wanted)
    assert (cache.replays, cache.state.reach, any(launches)) == (22, 64, not options)


def test_an_indexer_that_pools_its_keys_is_replayed(launches):
    model, inputs = tiny("qwen4_exp_text", **POOLED), prompt(12, 5)
    wanted = run(model.generate, inputs, new=7)
    assert_same_run(run(replaying(model), inputs, cache := roomy(model), new=7), wanted)
    assert cache.replays == 5


def jump_after(model, length):
    def jump(ids, **options):
        prepared = type(model).prepare_inputs_for_generation(model, ids, **options)
        return prepared | {"position_ids": prepared["position_ids"] * (2 if ids.shape[1] > length else 1)}

    model.prepare_inputs_for_generation = functools.wraps(model.prepare_inputs_for_generation)(jump)
    return model


def test_a_wrong_guess_is_taken_back(launches):
    model, inputs = jump_after(tiny(), 15), prompt(9)
    ours = run(replaying(model), inputs, cache := roomy(model))
    assert_same_run(ours, run(model.generate, inputs, roomy(model)))
    assert any(launches) and cache.state.history.read(1, 20).tolist() == ours.sequences[:, :20].tolist()


def test_a_wrong_guess_that_cannot_be_taken_back_spoils_the_cache(launches):
    model = jump_after(tiny("qwen3_5_text", **HYBRID), 15)
    with pytest.raises(CacheError, match="recurrent"):
        run(replaying(model), prompt(9), cache := roomy(model))
    with pytest.raises(CacheError, match=r"until reset\(\)"):
        cache.fork()


def test_an_interrupt_in_the_step_too_many_does_not_reach_the_next_call(launches, monkeypatch):
    model, inputs, runner_class = tiny(), prompt(9), kvfold.hf.generation.GraphRunner
    cache, launch = roomy(model), runner_class.launch

    def interrupted(self, recording):
        if not recording.valid.all():
            raise KeyboardInterrupt
        launch(self, recording)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner_class, "launch", interrupted)
        run(replaying(model), inputs, cache, stopping_criteria=stop_at(17))
    cache.reset()
    assert_same_run(run(replaying(model), inputs, cache), run(model.generate, inputs, roomy(model)))


def test_a_graph_does_not_outlive_an_attribute(launches):
    model, inputs = tiny(), prompt(9)
    cache, recordings = roomy(model), []
    for scaling in (0.5, 0.5, 1.0):
        model.model.layers[0].self_attn.scaling = scaling
        run(replaying(model), inputs, cache)
        recordings.append(cache.recordings[1])
    assert recordings[0] is recordings[1] is not recordings[2]


def test_a_wrapped_model_keeps_its_graph(launches):
    peft, inputs, recordings = pytest.importorskip("peft"), prompt(9), []
    model = peft.get_peft_model(tiny(), peft.LoraConfig(r=4, task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    wanted, cache = run(model.generate, inputs), roomy(model)
    for _ in range(2):
        assert_same_run(run(replaying(model), inputs, cache), wanted)
        recordings.append(cache.recordings[1])
    assert recordings[0] is recordings[1]


@pytest.mark.parametrize("kind", ["assistant", "lookup"])
def test_drafts_replay(launches, kind):
    model, assistant, inputs = tiny(), tiny(num_hidden_layers=1), prompt(90)
    assistant.generation_config.update(
        num_assistant_tokens=3, num_assistant_tokens_schedule="constant", assistant_confidence_threshold=0
    )
    options = {"assistant_model": assistant} if kind == "assistant" else {"prompt_lookup_num_tokens": 3}
    wanted, cache = run(model.generate, inputs, new=30), kvfold.for_model(model, "exact", max_tokens=256)
    assert_same_run(run(replaying(model), inputs, cache, new=30, **options), wanted, 2e-3)
    assert cache.replays >= 10
