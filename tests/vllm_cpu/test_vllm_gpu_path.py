"""As much of a GPU's path as a CPU can show: the Triton kernels, a CUDA graph's rules, and the memory."""

import os
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from engines import WHOLE_HITS, text
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode

from kvfold import ops
from kvfold.vllm.attention import KvfoldAttention
from kvfold.vllm.batch import BatchBuilder
from kvfold.vllm.memory import LayerMemory
from models import tiny

ROWS = 4


def replay_decode_steps(monkeypatch):
    """A graph keeps the arguments of its capture, on a padded dummy batch. Later only what lies in them changes."""
    build, forward, captured, tables, replays = BatchBuilder.build, KvfoldAttention.forward, {}, {}, []

    def building(self, prefix, common, **options):
        if common.max_query_len > 1:
            return build(self, prefix, common)
        if self not in captured:
            tables[self] = common.block_table_tensor.new_zeros(ROWS, common.block_table_tensor.shape[1])
            captured[self] = build(self, 0, steps_of([0] * ROWS, tables[self]))
        spare = ROWS - common.num_reqs
        padded = common.replace(
            query_start_loc_cpu=pad(common.query_start_loc_cpu, (0, spare), value=common.num_reqs),
            seq_lens_cpu_upper_bound=pad(common.seq_lens_cpu_upper_bound, (0, spare)),
            block_table_tensor=tables[self].copy_(pad(common.block_table_tensor, (0, 0, 0, spare))),
        )
        build(self, prefix, padded)
        replays.append(common.num_reqs)
        return captured[self]

    def forwarding(self, layer, query, key, value, kv_cache, batch, output, **options):
        if not any(batch is x for x in captured.values()):
            return forward(self, layer, query, key, value, kv_cache, batch, output)
        q, k, v, out = (pad(x, (0, 0, 0, 0, 0, ROWS - len(x)), value=torch.nan) for x in (query, key, value, output))
        return output.copy_(forward(self, layer, q, k, v, kv_cache, batch, out)[: len(output)])

    monkeypatch.setattr(BatchBuilder, "build", building)
    monkeypatch.setattr(KvfoldAttention, "forward", forwarding)
    return replays


def steps_of(lengths, table, counts=None, is_prefilling=False):
    counts = torch.tensor(counts or [1] * len(lengths))
    return SimpleNamespace(
        query_start_loc_cpu=pad(counts.cumsum(0), (1, 0)),
        seq_lens_cpu_upper_bound=torch.tensor(lengths) + counts,
        is_prefilling=torch.full_like(counts, is_prefilling).bool(),
        req_idx=np.arange(len(counts)),
        block_table_tensor=table,
        causal=True,
    )


@pytest.mark.parametrize(("options", "cached"), [({}, 0), (WHOLE_HITS, 256)])
def test_decode_steps_replayed_as_a_graph_would(start, monkeypatch, options, cached):
    replays = replay_decode_steps(monkeypatch)
    engine = start(tiny("gemma2", sliding_window=100, layer_types=["sliding_attention", "full_attention"]), **options)
    first, *_ = engine.check(text(510), text(253), text(1), new=6)
    engine.spoil_slots()
    # After a whole hit, the request is new to its slot in a replayed step.
    assert engine.check(first.prompt[:257])[0].cached == cached
    assert set(replays) == {1, 3}


def test_the_triton_kernels(start, monkeypatch, log):
    """Interpreted, and so with one layer of one head, which slides."""
    monkeypatch.setattr(ops, "choose", lambda requested, device: "triton")
    replays = replay_decode_steps(monkeypatch)
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    engine, prompt = start(tiny("mistral", sliding_window=280, **shape), max_num_batched_tokens=300), text(276)
    answers = engine.check(text(3), prompt, prompt[:260] + text(60), text(40), new=3)
    assert answers[2].cached == 256 and replays
    assert "int8 on the triton back end" in log.text


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("count", [1, 40])
def test_a_step_never_reads_the_device_and_takes_no_more_calls_for_more_requests(start, monkeypatch, count):
    """Reading a tensor of the meta device raises."""
    engine = start(tiny("mistral", sliding_window=100, num_hidden_layers=1), max_num_seqs=16)
    (layer,), config, meta = engine.layers, engine.llm.llm_engine.vllm_config, torch.device("meta")
    layer.kv_cache, layer.impl.memory = layer.kv_cache.to(meta), LayerMemory(layer.impl.spec, 16, torch.float32, meta)
    monkeypatch.setattr(
        "kvfold.vllm.batch.async_tensor_h2d",
        lambda x, device=None, dtype=None, out=None: torch.from_numpy(x).to(meta, dtype),
    )
    builder = BatchBuilder(SimpleNamespace(num_kv_heads=2), [layer.layer_name], config, meta)

    def calls(requests):
        table = torch.empty(requests, 4, dtype=torch.int32, device=meta)
        common = steps_of([255, 256] * (requests // 2), table, [1] + [count] * (requests - 1), is_prefilling=True)
        q, k, v = (torch.empty(1 + count * (requests - 1), heads, 16, device=meta) for heads in (4, 2, 2))
        with Counting() as counting:
            layer.impl.forward(layer, q, k, v, layer.kv_cache, builder.build(0, common), torch.empty_like(q))
        return counting.count

    calls(2)  # which makes the views
    assert calls(4) == calls(12) > 0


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


def test_vllms_warm_ups_for_a_gpu_leave_nothing_behind(start, batches, monkeypatch):
    from vllm.v1.worker.gpu import warmup

    # The interpreter cannot run vLLM's top-k kernel.
    monkeypatch.setattr(warmup.SamplingParams, "for_sampler_warmup", lambda: warmup.SamplingParams(temperature=0))
    engine = start(tiny(), max_logprobs=20)
    worker = engine.llm.llm_engine.model_executor.driver_worker.worker
    for run in (warmup.warmup_kernels, warmup.run_kv_cache_sizing_warmup):
        run(worker.model_runner, worker.execute_model, worker.sample_tokens)
    assert max(count for batch in batches for *_, count in batch) > 1000
    engine.llm.llm_engine.model_config.max_logprobs = -1
    engine.check(text(1), text(30), text(300))


def test_a_warm_up_with_no_history_compiles_all_that_later_batches_need():
    """For an H100, at Llama-3.1-8B's shape. While Triton compiles, no request is served."""
    script = Path(__file__).with_name("compile_plugin.py")
    # Without the rig, which would turn the interpreter on.
    paths = [str(script.parents[1]), *(x for x in sys.path if Path(x).name == "src")]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, *later = (line.split()[1:] for line in done.stdout.splitlines() if line.startswith("compiled:"))
    names = "claim", "dense", "dense", "merge", "split", "store_few", "store_many", "unpack"
    assert (first, later) == ([f"{name}_kernel" for name in names], [[]] * 4)
