"""Every place where kvfold wraps a part of vLLM, for want of an interface. Check these first on a new version.

Every vLLM process installs the three outer hooks. They do nothing unless its engine has one of kvfold's cache types.
"""

from collections.abc import Callable
from functools import cache, partial, update_wrapper, wraps
from typing import Any

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.worker.worker_base import WorkerWrapperBase

from .plugin import FORMATS


@cache
def install() -> None:
    init_device, create_connector = WorkerWrapperBase.init_device, KVConnectorFactory.create_connector
    init_scheduler = Scheduler.__init__

    def init_and_hook(self: Any) -> None:
        init_device(self)
        if _uses_kvfold(self.vllm_config):
            _hook_worker(self.worker, self.vllm_config)

    def create_and_hook(config: VllmConfig, role: Any, kv_cache_config: Any) -> Any:
        connector = create_connector(config, role, kv_cache_config)
        if _uses_kvfold(config):
            _hook_connector(connector, config, kv_cache_config)
        return connector

    @wraps(init_scheduler)
    def init_scheduler_and_hook(self: Any, *arguments: Any, **options: Any) -> None:
        init_scheduler(self, *arguments, **options)
        if _uses_kvfold(self.vllm_config):
            _hook_scheduler(self, self.vllm_config)

    Scheduler.__init__ = init_scheduler_and_hook
    WorkerWrapperBase.init_device, KVConnectorFactory.create_connector = init_and_hook, staticmethod(create_and_hook)


def _uses_kvfold(config: VllmConfig) -> bool:
    drafter = config.speculative_config
    return config.cache_config.cache_dtype in FORMATS or (drafter is not None and drafter.kv_cache_dtype in FORMATS)


def _wraps(owner: Any) -> Callable[[Callable[..., Any]], None]:
    """Replace the owner's method of the decorated function's name. The function gets the old method first."""

    def replace(wrapper: Callable[..., Any]) -> None:
        own = getattr(owner, wrapper.__name__)
        setattr(owner, wrapper.__name__, update_wrapper(partial(wrapper, own), own))

    return replace


def _hook_worker(worker: Any, config: VllmConfig) -> None:
    from . import prefill, refusals, sparse_steps
    from .attention import layers_of
    from .chunks import sparse_end
    from .hits import with_shorter_hits
    from .slots import Slots

    refusals.check_engine(config)
    sparse_steps.check_engine(config)
    runner, slots = worker.model_runner, Slots(config.scheduler_config.max_num_seqs)

    @_wraps(worker)
    def get_supported_kv_cache_layouts(own: Any) -> Any:
        with set_current_vllm_config(config):  # the back end's answer depends on it
            return own()

    @_wraps(worker)
    def compile_or_warm_up_model(own: Any) -> Any:
        """vLLM's own warm-up has no history, and no long prompt."""
        for layer in layers_of(config).values():
            prefill.warm_up(layer.impl, layer.kv_cache)
        return own()

    @_wraps(runner)
    def get_kv_cache_layer_configs(own: Any) -> Any:
        """A layer names the manager of its blocks, and vLLM gives the back end no say in that."""
        refusals.check_model(config, runner.model_state)
        ours = layers_of(config)
        for layer in ours.values():
            layer.impl.slots = slots
        with set_current_vllm_config(config):
            return {name: with_shorter_hits(x, config) if name in ours else x for name, x in own().items()}

    @_wraps(runner)
    def add_requests(own: Any, scheduled: Any) -> None:
        """A request that is still there is added again when its streaming input goes on."""
        slot_of, requests = runner.req_states.req_id_to_index, scheduled.scheduled_new_reqs
        before = [slot_of.get(x.req_id) for x in requests]
        own(scheduled)
        for request, old_slot in zip(requests, before, strict=True):
            end = sparse_end(request, request.prompt_len)
            slots.add(slot_of[request.req_id], request.num_computed_tokens, old_slot, end)

    @_wraps(runner)
    def gather_batch_req_state(own: Any, scheduled: Any, dummy_run: bool) -> Any:
        """Sinks are copied by the layers' Python, so a step that copies any must not replay a full CUDA graph."""
        batch, uniform_tokens = own(scheduled, dummy_run)
        if batch is None:
            slots.step = None
            return batch, uniform_tokens
        drafts = 0 if batch.num_draft_tokens_np is None else batch.num_draft_tokens_np
        step = slots.begin_step(batch.idx_mapping_np, batch.num_scheduled_tokens - drafts, batch.is_prefilling_np)
        if step.saves.any() or step.restores.any():
            return batch._replace(decode_graph_eligible=False), None
        return batch, uniform_tokens

    @_wraps(runner)
    def capture_model(own: Any, **options: Any) -> Any:
        slots.step = None
        return own(**options)


def _hook_scheduler(scheduler: Any, config: VllmConfig) -> None:
    from ..ops.blocks import longest_dense
    from .chunks import chunk_tokens, next_chunk, sparse_end
    from .settings import read_settings

    setting = read_settings(config.additional_config).prefill
    if setting is None or not config.scheduler_config.enable_chunked_prefill:
        return
    size, is_hybrid = chunk_tokens(config), scheduler.need_mamba_block_aligned_split
    scheduler.need_mamba_block_aligned_split = True
    scheduler.pp_microbatch_cap = None  # as for a hybrid: it would size a chunk by the tokens of all waiting prompts

    @_wraps(scheduler)
    def _mamba_block_aligned_split(own: Any, request: Any, offered: int, *hits: int) -> int:
        """This is where the scheduler lets a model shorten a chunk."""

        def cut(count: int) -> int:
            return own(request, count, *hits) if is_hybrid else count  # type: ignore[no-any-return]

        held, end = request.num_computed_tokens + sum(hits), sparse_end(request, request.num_prompt_tokens)
        if end <= longest_dense(setting.budget) or held >= end - 1:
            return cut(offered)
        return next_chunk(request, held, offered, size, scheduler.running, cut)


def _hook_connector(connector: Any, config: VllmConfig, kv_cache_config: Any) -> None:
    from .connectors import CheckedConnector

    kind = type(connector)
    connector.__class__ = type(kind.__name__, (CheckedConnector, kind), {})
    connector.begin_checks(config, kv_cache_config)

    if hasattr(connector, "_max_loadable_tokens"):  # vLLM's offloading plans a load as it offers it

        @_wraps(connector)
        def _max_loadable_tokens(own: Any, request: Any, held: int) -> int:
            most, ours = own(request, held), connector.longest_load(request.num_tokens, held)
            return ours if most is None else min(most, ours)

    if hasattr(scheduler := getattr(connector, "connector_scheduler", None), "_num_prefill_backoff_tokens"):  # NIXL
        connector.can_cut_loads = False  # it pairs the two engines' blocks from their ends

        @_wraps(scheduler)
        def _num_prefill_backoff_tokens(own: Any, tokens: int) -> int:
            """The prefill engine stops where a load must end, so its windows and recurrent states end there too."""
            return tokens - edge if (edge := connector.longest_load(tokens)) else own(tokens)
