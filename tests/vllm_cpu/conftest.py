"""Without a GPU, vLLM runs on the platform of rig/. With one, it runs as installed, under real CUDA graphs."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import oracle

RIG = str(Path(__file__).with_name("rig"))
ON_GPU = torch.cuda.is_available()
oracle.DEVICE = "cpu"  # for the models of transformers
if not ON_GPU:
    sys.path.insert(0, RIG)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [RIG, os.getenv("PYTHONPATH")]))
os.environ |= {
    "TRITON_F32_DEFAULT": "ieee",  # vLLM's recurrent kernels would round to TF32
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
    # So kvfold takes its PyTorch back end. Compiling the CPU kernels takes longer than they would save here.
    "NUMBA_DISABLE_JIT": "1",
}
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def flash_attention(monkeypatch):
    """Prefills take a GPU's path. A test that gives the returned mock a `return_value` of None gets kvfold's own."""
    from kvfold.vllm import flash
    from varlen import flash_attn_varlen_func

    if not ON_GPU:
        monkeypatch.setattr(flash, "_varlen_function", lambda: flash_attn_varlen_func)
    version = mock.Mock(wraps=flash.version_for) if ON_GPU else mock.Mock(return_value=3)
    monkeypatch.setattr(flash, "version_for", version)
    return version


@pytest.fixture
def start(tmp_path_factory):
    """Starts an `Engine` for a transformers model, and stops it after the test."""
    from engines import Engine

    started = []

    def start(model, format="int8", folder=None, **options):
        if folder is None:
            model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
        started.append(Engine(model, folder, format, **options))
        return started[-1]

    yield start
    for engine in started:
        engine.llm.llm_engine.engine_core.shutdown()


@pytest.fixture
def batches(monkeypatch):
    """Each step's requests, as (slot, first block, tokens held, tokens brought), to show that a case arose."""
    from kvfold.vllm.batch import BatchBuilder

    build, seen = BatchBuilder.build, []

    def noting(self, common_prefix_len, common_attn_metadata, **options):
        if self.slots.step is not None:
            common = common_attn_metadata
            counts = common.query_start_loc_cpu.diff()
            columns = self.slots.step.slots, common.block_table_tensor[:, 0], common.seq_lens.cpu() - counts, counts
            seen.append(list(zip(*(x.tolist() for x in columns), strict=False)))  # without a graph's padding
        return build(self, common_prefix_len, common_attn_metadata, **options)

    monkeypatch.setattr(BatchBuilder, "build", noting)
    return seen


@pytest.fixture
def no_torchvision(monkeypatch):
    """Its wheels need CUDA. vLLM's code for Qwen3.5 and LLaVA imports it, though these tests use none of it."""
    from transformers.utils import is_torchvision_available

    if is_torchvision_available():  # which transformers remembers
        return
    for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.v2"):
        monkeypatch.setitem(sys.modules, name, mock.MagicMock())


@pytest.fixture
def recurrent_layers(monkeypatch, no_torchvision):
    import recurrent

    if not ON_GPU:
        recurrent.install(monkeypatch)


@pytest.fixture
def log(caplog, monkeypatch):
    """vLLM's loggers do not pass their records on, and the first engine of a process drops their handlers."""
    monkeypatch.setattr("kvfold.vllm.attention.logger.handle", caplog.handler.handle)
    return caplog


@pytest.fixture
def served(command, monkeypatch):
    """Runs `kvfold serve` up to where it would become vLLM. Returns vLLM's reading of its arguments, and stderr."""
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    calls = []
    monkeypatch.setattr("os.execv", lambda path, arguments: calls.append(arguments))

    def call(*arguments):
        code, _, err = command("serve", *arguments)
        assert code == 0, err
        return make_arg_parser(FlexibleArgumentParser()).parse_args(calls[-1][calls[-1].index("serve") + 1 :]), err

    return call
