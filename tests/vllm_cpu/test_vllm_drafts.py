"""Speculative decoding. Each test replays decode steps as CUDA graphs would."""

import itertools
import re

import pytest
import torch
from engines import EXACT, ON_GPU, drafts, ngram, profile_of, qwen3_5, text
from graphs import replay_decode_steps
from safetensors.torch import load_file, save_file
from vllm.forward_context import get_forward_context

from kvfold.vllm.attention import KvfoldAttention
from kvfold.vllm.batch import BatchBuilder
from models import tiny


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    return replay_decode_steps(monkeypatch)


@pytest.fixture
def drafter_error(monkeypatch, replays):
    """The largest error of the drafter's calls since it was zeroed, which no log-probability would show.

    The oracle is dense attention over a copy of the keys and values, which lies where vLLM's slot mapping says. It
    never reads the device, so a CUDA graph replays it too.
    """
    build, forward, steps, copies = BatchBuilder.build, KvfoldAttention.forward, {}, {}
    worst = torch.zeros((), device="cuda" if ON_GPU else "cpu")

    def building(self, common_prefix_len, common_attn_metadata, **options):
        steps.update(dict.fromkeys(self.layer_names, common_attn_metadata))
        return build(self, common_prefix_len, common_attn_metadata)

    def forwarding(self, layer, query, key, value, kv_cache, batch, output, **options):
        forward(self, layer, query, key, value, kv_cache, batch, output)
        if layer.is_draft_layer and batch is not None:
            step, places = steps[layer.layer_name], get_forward_context().slot_mapping[layer.layer_name]
            if self not in copies:  # with one more block for padding, whose place is -1
                copies[self] = key.new_full((2, len(kv_cache) + 1, 256, *key.shape[1:]), torch.nan)
            copies[self].flatten(1, 2)[:, places] = torch.stack([key, value])
            tokens, stops = torch.arange(len(query), device=query.device), step.query_start_loc[1:]
            rows = (tokens[:, None] >= stops[:-1]).sum(1)
            k, v = copies[self][:, step.block_table_tensor[rows]].flatten(2, 3).repeat_interleave(2, 3).float()
            positions = step.seq_lens[rows] - stops[rows] + tokens
            is_seen = (torch.arange(k.shape[1], device=k.device) <= positions[:, None])[:, :, None]
            logits = torch.einsum("qhd,qkhd->qkh", query.float(), k) * self.scale
            v = v.where(is_seen[..., None], 0)
            wanted = torch.einsum("qkh,qkhd->qhd", logits.where(is_seen, -torch.inf).softmax(1), v)
            errors = (output - wanted).abs().amax((1, 2)) / v.abs().amax((1, 2, 3))
            torch.maximum(worst, errors.where((tokens < stops[-1]) & (places >= 0), 0).max(), out=worst)
        return output

    monkeypatch.setattr(BatchBuilder, "build", building)
    monkeypatch.setattr(KvfoldAttention, "forward", forwarding)
    return worst


def assert_some_were_rejected(engine):
    assert 0 < engine.count("spec_decode_num_accepted_tokens") < engine.count("spec_decode_num_draft_tokens")


@pytest.mark.parametrize(("count", "runs_ahead", "window"), [(3, True, 58), (3, False, 61), (15, True, 34)])
def test_rejected_drafts_leave_the_recent_tokens_exact(start, replays, count, runs_ahead, window):
    """Each step in flight may cost as many of the 64 as it has drafts. One request's ring of blocks wraps round."""
    engine = start(tiny("mistral", sliding_window=window), "int4", async_scheduling=runs_ahead, **ngram(count))
    engine.check(text(1), text(60), text(755), within=EXACT, new=24)
    assert_some_were_rejected(engine)
    assert (3, 1 + count) in replays


def test_a_rejected_draft_is_not_read_as_the_token_that_it_displaced(start, monkeypatch, batches):
    """A step with few drafts, after one with many, ends before the newest token that was ever written."""
    engine, budgets = start(tiny(), async_scheduling=False, **ngram(15)), itertools.cycle([100, 100, 2])
    front = engine.llm.llm_engine
    step, scheduler = front.step, front.engine_core.engine_core.scheduler
    monkeypatch.setattr(
        front, "step", lambda: (setattr(scheduler, "max_num_scheduled_tokens", next(budgets)), step())[1]
    )
    engine.check(text(70), new=40)
    ends = [held + count for ((*_, held, count),) in batches]
    assert any(later < earlier - 4 for earlier, later in itertools.pairwise(ends))


def test_ngram_drafts_beside_prefills_and_after_a_hit_and_a_preemption(start, batches):
    model = tiny("gemma2", sliding_window=100, layer_types=["sliding_attention", "full_attention"])
    engine = start(model, max_num_batched_tokens=200, **ngram(3))
    engine.check(text(30), text(3), text(500), new=12)
    assert any({4} < {count for *_, count in batch} for batch in batches)
    engine.check_hit_and_preemption()


def test_real_acceptance_gives_the_tokens_of_plain_decoding(start):
    """With two tokens to choose from, drafts from the text so far often hold."""
    settings = {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    engine = start(tiny(), "int4", speculative_config=settings)
    (answer,) = engine.check(text(10), within=EXACT, new=40, allowed_token_ids=[5, 6])
    assert answer.ids == (5 + answer.logprobs[:, 5:7].argmax(1)).tolist()
    assert_some_were_rejected(engine)


@pytest.mark.parametrize("method", ["eagle", "eagle3"])
def test_an_eagle_drafter(start, tmp_path, drafter_error, replays, log, method):
    drafter = tiny(num_hidden_layers=1, architectures=["LlamaForCausalLM"], eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    weights = {name: x for name, x in drafter.model.state_dict().items() if name.startswith("layers")}
    if method == "eagle":
        del weights["layers.0.input_layernorm.weight"]
    else:  # its attention reads the embeddings beside the target's states
        weights |= {key: torch.randn(len(x), 128) / 10 for key, x in weights.items() if re.search("[qkv]_proj", key)}
        weights |= {"norm.weight": torch.ones(64), "layers.0.hidden_norm.weight": torch.ones(64)}
    drafter.config.save_pretrained(tmp_path)
    weights["fc.weight"] = torch.randn(64, 128 if method == "eagle" else 192) / 10
    save_file(weights, tmp_path / "model.safetensors")
    options = drafts(3, method=method, model=str(tmp_path)) | profile_of(tiny(), tmp_path / "profile")
    engine = start(tiny(), max_num_batched_tokens=200, **options)
    drafter_error.zero_()
    engine.check_hit_and_preemption()
    assert_some_were_rejected(engine)
    assert len(engine.layers) == 3 and "the drafter, which has no profile" in log.text
    assert {(2, 4), (2, 1)} <= set(replays)
    assert 0 < drafter_error < 0.02


def test_a_hybrid_with_its_own_mtp_drafter(start, tmp_path, recurrent_layers, drafter_error):
    (model := qwen3_5()).save_pretrained(tmp_path)
    own = {f"layers.0.{name}": x.clone() for name, x in model.model.layers[1].state_dict().items()}
    own |= {f"{name}.weight": torch.zeros(64) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
    own["fc.weight"] = torch.randn(64, 128) / 10
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {f"mtp.{name}": x for name, x in own.items()}, file)
    engine = start(model, folder=tmp_path, enable_prefix_caching=True, **drafts(3, method="mtp"))
    drafter_error.zero_()
    engine.check_hit_and_preemption()
    assert_some_were_rejected(engine)
    assert 0 < drafter_error < 0.02
