"""A CUDA graph's rules, on a CPU: it keeps the arguments of its capture, and later only what lies in them changes."""

from types import SimpleNamespace

import torch
from torch.nn.functional import pad

from kvfold.vllm.attention import KvfoldAttention
from kvfold.vllm.batch import BatchBuilder

ROWS = 4


def steps_of(lengths, table, counts):
    """Stands for vLLM's description of a step."""
    ends = torch.tensor(lengths) + torch.tensor(counts)
    return SimpleNamespace(
        query_start_loc_cpu=pad(torch.tensor(counts).cumsum(0), (1, 0)),
        seq_lens_cpu_upper_bound=ends,
        seq_lens=ends.to(table.device, torch.int32),
        block_table_tensor=table,
        causal=True,
    )


def _note_replays(monkeypatch):
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    build, replay, replays, now = BatchBuilder.build, CudaGraphManager.run_fullgraph, [], SimpleNamespace(step=None)

    def building(self, *arguments, **options):
        now.step = self.slots.step
        return build(self, *arguments, **options)

    def replaying(manager, graph):
        if now.step is not None:
            replays.append((len(now.step.slots), graph.uniform_token_count))
        return replay(manager, graph)

    monkeypatch.setattr(BatchBuilder, "build", building)
    monkeypatch.setattr(CudaGraphManager, "run_fullgraph", replaying)
    return replays


def replay_decode_steps(monkeypatch):
    """Replay each step that the model runner or a drafter would, from a capture on a padded dummy batch.

    Returns a list that gets the number of requests, and of tokens for each, of every replay. A GPU's are real.
    """
    if torch.cuda.is_available():
        return _note_replays(monkeypatch)
    from vllm.v1.worker.gpu import model_runner
    from vllm.v1.worker.gpu.spec_decode.autoregressive import speculator

    build, forward, dispatch = BatchBuilder.build, KvfoldAttention.forward, model_runner.dispatch_cg_and_sync_dp
    captured, tables, replays, now = {}, {}, [], SimpleNamespace(width=None)

    def dispatching(manager, requests, tokens, uniform_token_count, *others, **options):
        now.width = uniform_token_count
        return dispatch(manager, requests, tokens, uniform_token_count, *others, **options)

    def building(self, prefix, common, **options):
        if (width := now.width) is None:
            return build(self, prefix, common)
        table = tables.setdefault(self, common.block_table_tensor.new_zeros(ROWS, common.block_table_tensor.shape[1]))
        if (self, width) not in captured:
            step, self.slots.step = self.slots.step, None
            captured[self, width], self.slots.step = build(self, 0, steps_of([0] * ROWS, table, [width] * ROWS)), step
        spare = ROWS - common.num_reqs
        padded = common.replace(
            query_start_loc_cpu=pad(common.query_start_loc_cpu, (0, spare), value=common.num_reqs * width),
            seq_lens_cpu_upper_bound=pad(common.seq_lens_cpu_upper_bound, (0, spare)),
            seq_lens=pad(common.seq_lens, (0, spare)),
            block_table_tensor=table.copy_(pad(common.block_table_tensor, (0, 0, 0, spare))),
        )
        build(self, prefix, padded)
        replays.append((common.num_reqs, width))
        return captured[self, width]

    def forwarding(self, layer, query, key, value, kv_cache, batch, output, **options):
        if not any(batch is x for x in captured.values()):
            return forward(self, layer, query, key, value, kv_cache, batch, output)
        spare = batch.decodes.tokens.stop - len(query)
        q, k, v, out = (
            None if x is None else pad(x, (0, 0, 0, 0, 0, spare), value=torch.nan) for x in (query, key, value, output)
        )
        return output.copy_(forward(self, layer, q, k, v, kv_cache, batch, out)[: len(output)])

    for module in (model_runner, speculator):
        monkeypatch.setattr(module, "dispatch_cg_and_sync_dp", dispatching)
    monkeypatch.setattr(BatchBuilder, "build", building)
    monkeypatch.setattr(KvfoldAttention, "forward", forwarding)
    return replays
