"""A GPU's path, most of which a CPU can show too: the Triton kernels, a CUDA graph's rules, and the memory."""

import os
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from engines import WHOLE_HITS, needs_gpu, needs_rig, ngram, text
from graphs import replay_decode_steps, steps_of
from torch.utils._python_dispatch import TorchDispatchMode

from families import SHARED
from kvfold import ops
from kvfold.vllm.batch import BatchBuilder
from kvfold.vllm.memory import LayerMemory
from models import tiny


@pytest.mark.parametrize(("options", "cached"), [({}, 0), (WHOLE_HITS, 256)])
def test_decode_steps_replayed_as_a_graph_would(start, monkeypatch, options, cached):
    replays = replay_decode_steps(monkeypatch)
    engine = start(tiny("gemma2", sliding_window=100, layer_types=["sliding_attention", "full_attention"]), **options)
    first, *_ = engine.check(text(510), text(253), text(1), new=6)
    engine.spoil_slots()
    # After a whole hit, the request is new to its slot in a step that vLLM would replay.
    assert engine.check(first.prompt[:257])[0].cached == cached
    # The shortest prompt's sinks were written by decode steps.
    (short,) = engine.check(text(1), new=4)
    ours = engine.layers[1].impl.memory._carved(engine.layers[1].kv_cache).sinks_in_blocks
    theirs = engine.model(torch.tensor([short.prompt + short.ids[:3]])).past_key_values.layers[1]
    assert ((ours.cpu() - torch.cat([theirs.keys, theirs.values])).flatten(1).abs().amax(1) < 1e-4).any()
    assert set(replays) == {(1, 1), (3, 1)}


@needs_gpu
@pytest.mark.parametrize("options", [{}, ngram(2), {"kv_offloading_size": 0.01}], ids=["plain", "drafts", "offloading"])
def test_vllms_defaults_for_a_gpu(start, monkeypatch, options):
    """A compiled model in 16 bits, and a cache that gets its memory only after the graphs' capture."""
    replays, defaults = replay_decode_steps(monkeypatch), {"compilation_config": None, "kv_cache_memory_bytes": None}
    engine = start(tiny(), dtype="float16", max_num_batched_tokens=200, **defaults, **options)
    assert engine.worker.model_runner.extensible_kv_cache is not None
    engine.check(text(100), text(530), text(3), text(250), text(90), new=9)
    engine.check_hit_and_preemption()
    assert replays


@pytest.mark.parametrize("options", [{}, ngram(2)], ids=["plain", "drafts"])
def test_the_triton_kernels(start, monkeypatch, log, options):
    """Interpreted, and so with one layer of one head, which slides."""
    monkeypatch.setattr(ops, "choose", lambda requested, device: "triton")
    replays = replay_decode_steps(monkeypatch)
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    engine = start(tiny("mistral", sliding_window=280, **shape), max_num_batched_tokens=300, **options)
    prompt = text(276)
    answers = engine.check(text(3), prompt, prompt[:260] + text(60), text(40), new=5 if options else 3)
    assert answers[2].cached == 256 and {width for _, width in replays} == {3 if options else 1}
    engine.worker.model_runner._dummy_run(6)
    assert "int8 on the triton back end" in log.text


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("count", "options"), [(1, {}), (40, {}), (4, ngram(3))])
def test_a_step_never_reads_the_device_and_takes_no_more_calls_for_more_requests(start, monkeypatch, count, options):
    """Reading a tensor of the meta device raises."""
    engine = start(tiny("mistral", sliding_window=100, num_hidden_layers=1), max_num_seqs=16, **options)
    (layer,), config, meta = engine.layers, engine.llm.llm_engine.vllm_config, torch.device("meta")
    layer.kv_cache, layer.impl.memory = layer.kv_cache.to(meta), LayerMemory(layer.impl.spec, 16, torch.float32, meta)
    monkeypatch.setattr(
        "kvfold.vllm.rows.async_tensor_h2d",
        lambda x, device=None, dtype=None, out=None: torch.from_numpy(x).to(meta, dtype),
    )
    builder = BatchBuilder(SimpleNamespace(num_kv_heads=2, head_size=16), [layer.layer_name], config, meta)

    def calls(requests):
        table = torch.empty(requests, 4, dtype=torch.int32, device=meta)
        lengths, counts = [0, 256] * (requests // 2), [1] + [count] * (requests - 1)
        for index, length in enumerate(lengths):
            builder.slots.add(index, length, None)
        builder.slots.begin_step(np.arange(requests), np.array(counts), np.array(counts) > 4)
        common = steps_of(lengths, table, counts)
        q, k, v = (torch.empty(sum(counts), heads, 16, device=meta) for heads in (4, 2, 2))
        with Counting() as counting:
            layer.impl.forward(layer, q, k, v, layer.kv_cache, builder.build(0, common), torch.empty_like(q))
        return counting.count

    calls(2)  # which makes the views
    assert calls(4) == calls(12) > 0


def test_a_prefills_copies_are_within_what_vllm_measured(start, monkeypatch):
    """Only the copies that outlive a layer: those that a layer keeps for the ones that share its keys and values."""
    engine, kept = start(tiny("gemma4_text", **SHARED, global_head_dim=32), max_num_batched_tokens=200), []
    source = engine.layers[1]
    source.register_forward_hook(
        lambda *_: kept.append(sum(x.nbytes for y in source.impl.kept for x in y if x is not None))
    )
    engine.worker.model_runner.profile_run()
    engine.answer(text(330), text(330), text(60), text(60))
    assert kept[0] == max(kept) and min(kept) == 0 < sorted(kept)[-2]
    assert not any(layer.impl.kept for layer in engine.layers)


@needs_rig
def test_all_memory_is_there_when_vllm_measures_and_its_trial_cache_can_be_freed(start, monkeypatch):
    from vllm.v1.worker.cpu_worker import CPUWorker

    measure, found = CPUWorker.determine_available_memory, []

    def measuring(worker):
        layers = worker.vllm_config.compilation_config.static_forward_context.values()
        found.extend(layer.impl.memory.residual for layer in layers)
        worker.model_runner.profile_run()
        return measure(worker)

    monkeypatch.setattr(CPUWorker, "determine_available_memory", measuring)
    engine = start(tiny())
    engine.check(text(300))
    assert [x.data_ptr() for x in found] == [layer.impl.memory.residual.data_ptr() for layer in engine.layers]

    trial = engine.layers[0].kv_cache.clone()[:]
    engine.layers[0].impl.memory.storage(trial)
    memory = weakref.ref(trial.untyped_storage())
    del trial
    assert memory() is None


@pytest.mark.parametrize("options", [{}, ngram(2)], ids=["plain", "drafts"])
def test_vllms_warm_ups_for_a_gpu_leave_nothing_behind(start, batches, monkeypatch, options):
    from vllm.v1.worker.gpu import warmup

    # The interpreter cannot run vLLM's top-k kernel.
    monkeypatch.setattr(warmup.SamplingParams, "for_sampler_warmup", lambda: warmup.SamplingParams(temperature=0))
    engine = start(tiny(), max_logprobs=20, **options)
    worker = engine.worker
    for run in (warmup.warmup_kernels, warmup.run_kv_cache_sizing_warmup):
        run(worker.model_runner, worker.execute_model, worker.sample_tokens)
    assert max(count for batch in batches for *_, count in batch) > 1000
    assert engine.layers[0].impl.slots.step is not None
    worker.model_runner.capture_model()
    assert engine.layers[0].impl.slots.step is None  # so a capture's batches count as dummies
    engine.llm.llm_engine.model_config.max_logprobs = -1
    engine.check(text(1), text(30), text(300))


def test_a_warm_up_with_no_history_compiles_all_that_later_batches_need():
    """For an H100, at Llama-3.1-8B's shape. While Triton compiles, no request is served."""
    script = Path(__file__).with_name("compile_plugin.py")
    # Without the rig, which would turn the interpreter on.
    paths = [str(script.parents[1] / "helpers"), *(x for x in sys.path if Path(x).name == "src")]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("compiled:")]
    names = ["claim", "merge", "split", "store_few", "store_many", "unpack", "unpack_flat"]
    names += ["probe", "tally", "choose", "pipeline", "blocks"]
    assert set(lines[0]) == {f"{name}_kernel" for name in names} and lines[1:10] == [[]] * 9
    # With drafts, a graph's capture adds the decode kernels for a flat batch.
    assert lines[10:] == [["merge_kernel", "split_kernel", "store_few_kernel"]] + [[]] * 2
