"""Latent attention with a trained indexer, as in DeepSeek-V3.2 and GLM-5."""

import copy
import functools

import pytest
import torch

import kvfold
from families import INDEXED, POOLED, whole
from kvfold import CacheError, Paged, Pool, mla
from kvfold.hf.attention import indexer_step
from models import assert_same_run, eager, forced_logits, kl, prompt, run, tiny

SHARING = {"indexer_types": ["full", "shared"]}


def indexed(family="deepseek_v32", **changes):
    model = tiny(family, **INDEXED | changes)
    for name, x in model.named_parameters():
        if name.endswith("sinks"):
            x.data.normal_()
    return model


@pytest.mark.parametrize(
    ("family", "changes"), [("deepseek_v32", {}), ("glm_moe_dsa", SHARING), ("axk2", {}), ("hy_v4", SHARING)]
)
@pytest.mark.parametrize(("lengths", "block_bytes"), [((45,), 2**27), ((5, 45, 30), 2**17)])
def test_exact_gives_the_stock_logits(monkeypatch, family, changes, lengths, block_bytes):
    monkeypatch.setattr(indexer_step, "BLOCK_BYTES", block_bytes)
    model, inputs = indexed(family, **changes), prompt(*lengths)
    wanted = run(eager(model).generate, inputs, new=6)
    cache = kvfold.for_model(model, "exact")
    assert_same_run(run(model.generate, inputs, cache, new=6), wanted)
    assert "delegated" not in cache.backend
    assert [x.values.shape[3] for x in cache.layers] == [24, 8 if changes else 24]


@pytest.mark.parametrize("layout", [None, "paged"])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prefill_chunk_size": 18}, {"prompt_lookup_num_tokens": 3}])
def test_beams_chunks_and_drafts(layout, options):
    model, inputs = indexed(), prompt(*((40,) if "prompt_lookup_num_tokens" in options else (21, 40)))
    wanted = run(eager(model).generate, inputs, **options)
    cache = kvfold.for_model(model, "exact", layout=layout and Paged(Pool(80, 16)))
    assert_same_run(run(functools.partial(kvfold.generate, model), inputs, cache, **options), wanted)


def test_padded_prompts_share_one_long_prefix():
    model, ids = indexed("glm_moe_dsa", **SHARING), prompt(270)["input_ids"]
    batch = torch.cat([ids, torch.nn.functional.pad(ids[:, :-4], (4, 0))])
    inputs = {"input_ids": batch, "attention_mask": (batch != 0).long()}
    wanted, cache = run(eager(model).generate, inputs, new=3), kvfold.for_model(model, "exact")
    run(model.generate, whole(ids[:, :260]), cache, new=1)
    assert_same_run(run(functools.partial(kvfold.generate, model), inputs, cache, new=3), wanted)
    assert cache.reused_tokens == 260


@torch.no_grad()
def test_the_indexers_keys_follow_the_cache(tmp_path):
    model, ids = indexed("glm_moe_dsa", **SHARING), prompt(40, 40)["input_ids"]
    wanted = eager(model)(ids).logits[:, 30:]
    cache = kvfold.for_model(model, "exact", max_tokens=40)
    model(ids.flip(1), past_key_values=cache)
    cache.reset()
    model(torch.cat([ids[:, :30], ids[:, :5]], 1).flip(0), past_key_values=cache)
    cache.crop(-5)
    cache.reorder([1, 0])
    cache.save(tmp_path / "cache")
    with pytest.raises(CacheError, match="batch size"):
        model(ids[:1, 30:], past_key_values=cache)
    for twin in (cache.fork(), kvfold.load(tmp_path / "cache", model), cache):
        torch.testing.assert_close(model(ids[:, 30:], past_key_values=twin).logits, wanted, atol=2e-4, rtol=2e-4)


def test_enable_reuses_prefixes_and_leaves_the_model_as_it_was():
    model, ids = indexed("glm_moe_dsa", **SHARING), prompt(60)["input_ids"]
    oracle = eager(model)
    with kvfold.enable(model, "exact", prefix_cache="1GB") as switch:
        for token in range(3):
            ids[0, 50] = 10 + token
            assert_same_run(run(model.generate, whole(ids), new=3), run(oracle.generate, whole(ids), new=3))
        assert switch.last.reused_tokens >= 32
        torch.testing.assert_close(copy.deepcopy(model)(ids).logits, oracle(ids).logits, atol=2e-4, rtol=2e-4)
    kvfold.disable(model)
    assert not any(x._forward_pre_hooks or "expand_kv" in vars(x) for x in model.modules())


def test_a_token_is_the_latent_record_and_the_indexers_key(backend):
    widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "index_head_dim": 128}
    model = indexed(
        dtype=torch.bfloat16, num_hidden_layers=1, mlp_layer_types=["dense"], initializer_range=0.05, **widths
    )
    ids = prompt(22)["input_ids"]
    wanted = forced_logits(eager(model), ids)
    cache, exact = kvfold.for_model(model, max_tokens=32, backend=backend), kvfold.for_model(model, "exact")
    assert kl(forced_logits(model, ids, cache), wanted) < 2e-3
    assert cache.nbytes == 32 * (656 + 256) + 12 and cache.backend == backend
    forced_logits(model, ids, exact)
    tokens, stored = torch.cat(exact.read(0)[:2], 3), cache.core[0].key_codes[:, :, :22]
    assert torch.equal(stored[..., :656], mla.quantize(tokens[..., :576], backend=backend))
    assert torch.equal(stored[..., 656:].view(torch.bfloat16), tokens[..., 576:])


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_the_stock_cache_still_attends_only_the_picks(implementation):
    model, inputs = indexed("glm_moe_dsa", **SHARING), prompt(5, 30)
    model.set_attn_implementation(implementation)
    wanted = run(model.generate, inputs, new=3)
    kvfold.for_model(model)
    assert_same_run(run(model.generate, inputs, new=3), wanted)


def test_a_limit_packs_the_latents_and_leaves_the_indexers_keys():
    model, inputs = indexed(dtype=torch.bfloat16, kv_lora_rank=128), prompt(70)
    run(model.generate, inputs, exact := kvfold.for_model(model, "exact", max_tokens=72), new=2)
    switch = kvfold.enable(model, max_bytes=exact.nbytes - 1)
    run(model.generate, inputs, new=2)
    assert switch.last.format.name == "fp8" and switch.last.nbytes < exact.nbytes
    assert torch.equal(switch.last.read(0)[1][:, :, :70], exact.read(0)[1][:, :, :70])


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen4_exp_text"])
@torch.no_grad()
def test_a_prompt_makes_no_tensor_in_the_square_of_its_length(monkeypatch, family):
    class Largest(torch.overrides.TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if isinstance(result := function(*args, **kwargs or {}), torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    monkeypatch.setattr(indexer_step, "BLOCK_BYTES", 2**17)
    narrow = {"num_hidden_layers": 1, "index_n_heads": 1, "mlp_layer_types": ["dense"]}
    pooled = POOLED | {"num_hidden_layers": 1, "indexer_n_heads": 1, "layer_types": ["full_attention"]}
    model = indexed(**narrow) if family == "deepseek_v32" else tiny(family, **pooled)
    cache = kvfold.for_model(model, "exact", backend="reference")
    with Largest() as largest:
        model(prompt(700)["input_ids"], past_key_values=cache)
    assert largest.size < 700**2 / 2


def test_a_hooked_up_projection_is_delegated():
    model, inputs = indexed(), prompt(5, 30)
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, args, out: 2 * out)
    wanted, cache = run(eager(model).generate, inputs, new=4), kvfold.for_model(model, "exact")
    with pytest.warns(UserWarning, match="cannot be absorbed"):
        assert_same_run(run(model.generate, inputs, cache, new=4), wanted)
    assert "delegated" in cache.backend


@torch.no_grad()
def test_what_is_not_served_is_refused():
    model, ids = indexed("glm_moe_dsa", **SHARING), prompt(12)["input_ids"]
    with pytest.raises(CacheError, match="pack cannot"):
        kvfold.pack(model, model(ids, use_cache=True).past_key_values)
    with pytest.raises(CacheError, match="only some layers have an indexer"):
        kvfold.for_model(model, layout=Paged(Pool(8, 16)))
    with pytest.warns(UserWarning, match="without compiling it, because its indexer"):
        kvfold.generate(model, ids, past_key_values=kvfold.for_model(model), max_new_tokens=3, compile=True)
    cache = kvfold.for_model(model)
    with pytest.raises(CacheError, match="cannot compile"):
        torch.compile(model, backend="eager")(ids, past_key_values=cache)
    torch.compiler.reset()
    model.set_attn_implementation("eager")
    with pytest.raises(CacheError, match="needs kvfold's attention"):
        model(ids, past_key_values=cache)
    kvfold.disable(model)
    with pytest.raises(CacheError, match="Call for_model"):
        model(ids, past_key_values=cache)
    assert cache.get_seq_length() == 0
