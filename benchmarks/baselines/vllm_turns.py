"""Start many timed engines at once on one GPU. Each compiles with little memory, and takes the rest in its turn."""

import copy
import gc
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from kvfold.cli.serving import SPARSE_DEFAULTS
from kvfold.vllm.plugin import PROFILE, SPARSE, SPARSE_PREFILL

from .vllm_engine import ON_GPU, OURS, Job, Measures, back_end, start

SPARSE_CHUNK = int(SPARSE_DEFAULTS["--max-num-batched-tokens"])


class Model(NamedTuple):
    config: Path  # a folder with only that
    weights: str | None = None  # a model's name or folder; random ones by default
    profile: Path | None = None


def in_turn(
    job: Job, model: Model, work: Callable[[Any, bool], Measures], *, tokens: int | None = None, size: int = 2**28,
    **options: Any,
) -> Measures:  # fmt: skip
    """Yield what `work(llm, is_rehearsal)` measures on an engine with a cache of `tokens`, or else of `size` bytes.

    A rehearsal on one narrow layer comes first, so that the turn finds the kernels compiled.
    """
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    block, compile_model = 256 if job.cache == OURS else 16, UniProcExecutor.determine_available_memory
    extra: dict[str, Any] = {PROFILE: str(model.profile)} if model.profile and job.cache == OURS else {}
    extra |= {SPARSE: "auto", SPARSE_PREFILL: True} if job.feature == "sparse" else {}
    options |= {"load_format": "dummy", "dtype": "bfloat16", "distributed_executor_backend": "uni"}
    options |= {"additional_config": extra}

    def engine(size: int, compilation: dict[str, Any], **changes: Any) -> Any:
        with _shared_weights():
            blocks, compilation = tokens and tokens // block, compilation | {"max_cudagraph_capture_size": 32}
            return start(
                job, str(model.config), block, blocks, size, compilation_config=compilation, **options | changes
            )

    def compile_and_wait(executor: Any) -> Any:
        available, worker = compile_model(executor), executor.driver_worker.worker
        with _without_weights(worker.get_model()):
            job.await_turn()
        _load(worker, model.weights)
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        return available

    narrow: dict[str, Any] = {"hf_overrides": {"num_hidden_layers": 1, "intermediate_size": 256}}
    if "kv_offloading_size" in options:
        narrow["kv_offloading_size"] = options["kv_offloading_size"] / 16
    llm = engine(size // 32, {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}, **narrow)
    try:
        for _ in work(llm, True):
            pass
    except Exception:  # the measures before the one that failed are still worth having
        traceback.print_exc()
    llm.llm_engine.engine_core.shutdown()
    del llm
    gc.collect()
    torch.cuda.empty_cache()
    with patch.object(UniProcExecutor, "determine_available_memory", compile_and_wait):
        llm = engine(size, {})
    yield "back_end", back_end(job, llm)
    job.await_turn()  # others may have taken their memory with this one
    yield from work(llm, False)


@contextmanager
def _shared_weights() -> Iterator[None]:
    """Let all new matrices of a shape share their memory."""
    first: dict[torch.Size, torch.Tensor] = {}

    def share(module: torch.nn.Module, name: str, x: torch.nn.Parameter | None) -> None:
        if x is not None and x.ndim == 2 and not x.is_meta:
            x.data = first.setdefault(x.shape, x.data)

    with torch.nn.modules.module.register_module_parameter_registration_hook(share):
        yield


@contextmanager
def _without_weights(model: torch.nn.Module) -> Iterator[None]:
    """Free the matrices for a while. Each comes back empty, with memory of its own."""
    shapes = [(x, x.shape) for x in model.parameters() if x.ndim == 2]
    for x, _ in shapes:
        x.untyped_storage().resize_(0)
    torch.cuda.empty_cache()
    yield
    for x, shape in shapes:
        x.data = x.new_empty(shape)


@torch.no_grad()
def _load(worker: Any, weights: str | None) -> None:
    """Load a model's weights, or make the same random ones in every engine."""
    from vllm.config import LoadConfig, set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader

    if weights is None:
        generator = torch.Generator(worker.device).manual_seed(0)
        for x in worker.get_model().parameters():
            x.data.normal_(0, 0.02, generator=generator) if x.ndim == 2 else x.data.fill_(1)
    else:
        config = copy.copy(worker.model_config)
        config.model = config.model_weights = weights
        with set_current_vllm_config(worker.vllm_config):
            get_model_loader(LoadConfig()).load_weights(worker.get_model(), config)
