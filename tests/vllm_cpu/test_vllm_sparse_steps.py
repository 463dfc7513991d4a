"""Sparse steps. Each test replays decode steps as CUDA graphs would."""

from typing import NamedTuple

import pytest
import torch
from engines import INT8, ON_GPU, needs_gpu, needs_rig, ngram, profile_of, qwen3_5, text
from graphs import replay_decode_steps
from vllm.forward_context import get_forward_context

import kvfold
from families import SHARED
from kvfold import ops
from kvfold.ops.reference.pooled import chances_of
from kvfold.ops.reference.sketching import sketch_keys
from kvfold.ops.state import GAIN, MEAN, Chunk, Sequences
from kvfold.vllm import sparse_steps
from kvfold.vllm.attention import KvfoldAttention
from kvfold.vllm.batch import BatchBuilder
from models import tiny

BUDGET, SHORTEST = 48, 164
# Draws move a tiny model's log-probabilities too far for transformers to judge them. This only rules out a NaN.
ANY = 100


def sparse(model, folder, budget=BUDGET):
    return {"additional_config": profile_of(model, folder / "profile")["additional_config"] | {"kvfold_sparse": budget}}


def one_layer():
    return tiny("mistral", sliding_window=None, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)


class Read(NamedTuple):
    """One request's decode step in one layer."""

    layer: str
    length: int
    count: int
    in_prompt: bool
    chances: torch.Tensor | None  # [heads, length], if it drew


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    return replay_decode_steps(monkeypatch)


@pytest.fixture
def reads(monkeypatch, replays):
    """Check each decode step of a layer with sketches, and list them.

    The oracle has a copy of the keys and values, which lies where vLLM's slot mapping says. The blocks must hold those
    keys' sketches, and in the output a token must count 1 / its chance times.
    """
    if ON_GPU:
        pytest.skip("a CUDA graph would not replay the oracle")
    build, forward, steps, copies, draws, found = BatchBuilder.build, KvfoldAttention.forward, {}, {}, [], []

    def building(self, prefix, common, **options):
        steps.update(dict.fromkeys(self.layer_names, common))
        return build(self, prefix, common)

    def forwarding(self, layer, query, key, value, kv_cache, batch, output, **options):
        draws.clear()
        forward(self, layer, query, key, value, kv_cache, batch, output)
        if batch is None or self.slots.step is None or (sketch := self.memory.sketch(kv_cache)) is None:
            return output
        step, shape = steps[layer.layer_name], (2, len(kv_cache), 256, self.spec.heads, self.head_size)
        copy = copies.setdefault(self.source, query.new_full(shape, torch.nan))
        if self.source is self:
            copy.flatten(1, 2)[:, get_forward_context().slot_mapping[layer.layer_name]] = torch.stack([key, value])
        for row in range(min(len(draws[0].whole), step.num_reqs) if draws else 0):
            blocks, end, tokens = (
                step.block_table_tensor[row],
                int(step.seq_lens[row]),
                slice(*step.query_start_loc[row:][:2]),
            )
            (k, v), slots = copy[:, blocks].flatten(1, 2)[:, :end].transpose(1, 2), torch.arange(end)
            stats = self.memory.quant_stats[:, :, [MEAN, GAIN]]
            stats = torch.cat([stats, torch.tensor([[0.0], [1.0]]).expand(*stats.shape[:3], 32 - self.head_size)], 3)
            held = sketch.codes[blocks].transpose(0, 1).flatten(1, 2)[:, :end]
            assert (held != sketch_keys(k[None], stats)[0]).float().mean() < 0.005
            chances = torch.where((slots < 4) | (slots >= end - 64), 1, chances_of(draws[0], 1024)[row, :, :end])
            k, v, times = (x.repeat_interleave(self.num_heads // len(k), 0) for x in (k, v, 1 / chances[:, None]))
            q = query[tokens].transpose(0, 1)
            is_seen = times.isfinite() & (slots <= torch.arange(end - q.shape[1], end)[:, None])
            wanted = (q @ k.mT * self.scale + times.log()).where(is_seen, -torch.inf).softmax(2) @ v
            assert (output[tokens].transpose(0, 1) - wanted).abs().max() < 0.02 * v.abs().max()
            about = layer.layer_name, end, q.shape[1], self.slots.step.in_prompt[row]
            found.append(Read(*about, None if draws[0].whole[row] else chances))
        return output

    for backend in map(ops.load, ("reference", "triton")):

        def drawing(*arguments, own=backend.draw_pooled):
            draws.append(own(*arguments))
            return draws[-1]

        monkeypatch.setattr(backend, "draw_pooled", drawing)
    monkeypatch.setattr(BatchBuilder, "build", building)
    monkeypatch.setattr(KvfoldAttention, "forward", forwarding)
    return found


def assert_only_long_steps_drew(reads):
    assert [x.chances is not None for x in reads] == [x.length > SHORTEST and not x.in_prompt for x in reads]
    picks = torch.cat([(x.chances > 0).sum(1) - 68.0 for x in reads if x.chances is not None])
    assert 0.8 * BUDGET < picks.mean() < 1.25 * BUDGET


MODELS = {
    "plain": (tiny, 2),
    "hybrid": (qwen3_5, 1),
    "sliding and shared": (lambda: tiny("gemma4_text", **SHARED, global_head_dim=32), 2),
}


@pytest.mark.parametrize("name", MODELS)
def test_long_requests_draw_also_after_a_hit_and_a_preemption(start, tmp_path, recurrent_layers, reads, replays, name):
    make, layers = MODELS[name]
    engine = start(make(), enable_prefix_caching=True, **sparse(make(), tmp_path))
    engine.check_hit_and_preemption(within=ANY)
    assert_only_long_steps_drew(reads)
    assert len({x.layer for x in reads}) == layers and (2, 1) in replays


@needs_gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_cuda_graph_draws_as_an_eager_step_does(start, tmp_path, replays, name):
    make, prompts = MODELS[name][0], [text(20), text(SHORTEST - 3), text(1000)]
    options = sparse(make(), tmp_path) | {"enable_prefix_caching": True}
    options["additional_config"]["kvfold_sparse_prefill"] = 256
    wanted = start(make(), enforce_eager=True, **options).answer(*prompts, new=8)
    engine = start(make(), **options)
    found = engine.answer(*prompts, new=8)
    assert (3, 1) in replays and engine.errors(found[:1]).max() < INT8 < engine.errors(found[2:]).max()
    for ours, theirs in zip(found, wanted, strict=True):
        torch.testing.assert_close(ours.logprobs, theirs.logprobs, atol=0.02, rtol=0)
    engine.check_hit_and_preemption(within=ANY)


def test_short_requests_get_the_dense_result_until_they_grow(start, tmp_path, reads, log):
    options, prompts = sparse(tiny(), tmp_path), [text(SHORTEST - 3), text(20), text(500)]
    ours = start(tiny(), **options).answer(*prompts, new=6)
    assert f"sparse from {SHORTEST} tokens" in log.text
    assert_only_long_steps_drew(reads)
    options["additional_config"]["kvfold_sparse"] = False
    dense = start(tiny(), **options).answer(*prompts, new=6)
    same = [(a.logprobs - b.logprobs).abs().amax(1).lt(1e-5).tolist() for a, b in zip(ours, dense, strict=True)]
    assert same == [[True] * 4 + [False] * 2, [True] * 6, [True] + [False] * 5]


def test_a_request_draws_the_same_beside_others_in_any_slot_and_after_a_hit(start, tmp_path, reads, batches):
    engine, prompt, runs = (
        start(one_layer(), **sparse(one_layer(), tmp_path)),
        text(400),
        [],
    )
    for others in ([], [text(700), text(9)]):
        reads.clear()
        runs.append((engine.answer(*others, prompt)[-1], [x.chances for x in reads if 400 < x.length < 500]))
    (alone, first), (beside, second) = runs
    assert beside.cached == 256 and len({slot for batch in batches for slot, _, held, _ in batch if held == 401}) == 2
    assert len(first) == 3 and all(map(torch.equal, first, second)) and alone.ids == beside.ids


def test_a_prompts_chunk_of_one_token_reads_every_token(start, tmp_path, reads):
    engine = start(tiny(), **sparse(tiny(), tmp_path), max_num_batched_tokens=300)
    engine.check(text(301), new=1)
    assert [(x.length, x.chances) for x in reads] == [(301, None)] * 2


def test_drafts_are_verified_densely(start, tmp_path, reads, replays):
    engine = start(tiny(), **ngram(2), **sparse(tiny(), tmp_path), async_scheduling=False)
    engine.check(text(300), text(30), text(200), new=10, within=ANY)
    assert {x.chances is None for x in reads if x.count > 1} == {True} and any(width == 3 for _, width in replays)


def test_the_triton_kernels(start, tmp_path, monkeypatch, reads):
    options = sparse(one_layer(), tmp_path)
    monkeypatch.setattr(ops, "choose", lambda requested, device: "triton")
    start(one_layer(), **options).check(text(260), text(20), new=2, within=ANY)
    assert_only_long_steps_drew(reads)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, "needs a profile"),
        ({"model_type": "mistral", "sliding_window": 64}, "sliding window"),
        ({"num_attention_heads": 64, "num_key_value_heads": 1}, "up to 32 query heads .* has 64"),
    ],
)
def test_what_cannot_work_is_refused(start, changes, cause):
    settings = {"kvfold_sparse": "auto"} | ({"kvfold_profile": "unread"} if changes else {})
    with pytest.raises(kvfold.CacheError, match=rf"--sparse \(kvfold_sparse\) .*{cause}"):
        start(tiny(**changes), additional_config=settings)


@needs_rig
def test_the_picks_are_within_what_vllm_measured(start, tmp_path, monkeypatch):
    """The kernels' own buffers, for a full batch on the GPU with the most processors."""
    from kvfold.ops.triton import plans, pooled_draw

    engine = start(tiny(), **sparse(tiny(), tmp_path))
    (layer, _), meta, found = engine.layers, torch.device("meta"), []
    monkeypatch.setattr(plans, "INTERPRETED", False)
    monkeypatch.setattr(plans, "processors", lambda device: 400)
    monkeypatch.setattr(
        pooled_draw, "Launcher", lambda *shared: lambda _, grid, own, *rest, **options: found.extend(own)
    )
    table, rows = torch.empty(4, 2, 4, dtype=torch.int32, device=meta), torch.empty(4, dtype=torch.int32, device=meta)
    memory, q = layer.impl.memory, torch.empty(4, 4, 1, 16, device=meta)
    drawn = pooled_draw.draw_pooled(
        memory.storage(layer.kv_cache), Sequences(table[..., 0], table, even_heads=True), memory.sketch(layer.kv_cache),
        Chunk(q, None, None), layer.impl.softmax, rows,
    )  # fmt: skip
    taken = drawn.picks.nbytes + max(x.nbytes for x in found if isinstance(x, torch.Tensor))
    assert 0.9 < taken / sparse_steps.scratch_bytes(memory, 4, 1024) <= 1
    assert layer.impl._scratch_bytes(torch.empty(4, 4, 16)) > taken
