"""DeepSeek's latent attention in `generate()`."""

import copy
import functools

import pytest
import torch
import transformers as tf

import kvfold
from families import INDEXED, LATENT, deepseek, lora
from kvfold import CacheError, Paged, Pool, mla
from models import assert_same_run, eager, forced_logits, kl, prompt, run, tiny
from oracle import DEVICE, needs_gpu

YARN = {
    "rope_type": "yarn",
    "factor": 40.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 32,
}
REAL_WIDTHS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "initializer_range": 0.05}


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize(
    "changes", [{}, {"rope_parameters": YARN, "max_position_embeddings": 1280, "q_lora_rank": None}]
)
@pytest.mark.parametrize("lengths", [(7,), (9, 30)])
def test_exact_latents_give_the_stock_tokens(version, changes, lengths):
    model, inputs = deepseek(version, **copy.deepcopy(changes)), prompt(*lengths)
    wanted = run(eager(model).generate, inputs)
    cache = kvfold.for_model(model, "exact")
    assert_same_run(run(functools.partial(kvfold.generate, model), inputs, cache), wanted)
    assert "delegated" not in cache.backend
    assert_same_run(run(model.generate, inputs), wanted)
    assert_same_run(run(copy.deepcopy(model).generate, inputs, tf.DynamicCache()), wanted)


@pytest.mark.parametrize("layout", [None, "paged"])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prefill_chunk_size": 18}, {"prompt_lookup_num_tokens": 3}])
def test_beams_chunks_and_drafts(layout, options):
    model, inputs = deepseek(), prompt(*((40,) if "prompt_lookup_num_tokens" in options else (21, 40)))
    wanted = run(eager(model).generate, inputs, **options).sequences
    cache = kvfold.for_model(model, "exact", layout=layout and Paged(Pool(80, 16)))
    assert (
        run(functools.partial(kvfold.generate, model), inputs, cache, **options).sequences.tolist() == wanted.tolist()
    )


def test_the_default_is_the_656_byte_record(backend):
    model, ids = deepseek(dtype=torch.bfloat16, num_hidden_layers=1, **REAL_WIDTHS), prompt(23)["input_ids"]
    stock = tf.DynamicCache()
    wanted = forced_logits(eager(model), ids, stock)
    cache = kvfold.for_model(model, max_tokens=32, backend=backend)
    assert kl(forced_logits(model, ids, cache), wanted) < 2e-3
    assert cache.nbytes == 32 * 656 + 12 and cache.backend == backend
    latents = torch.cat([stock.layers[0].keys, stock.layers[0].values], 3)
    assert torch.equal(cache.core[0].key_codes[:, :, :20], mla.quantize(latents[:, :, :20], backend=backend))


@pytest.mark.parametrize("format", ["exact", "fp8"])
def test_saving_forking_and_converting(tmp_path, format):
    model, pool = deepseek(), Pool(40, 16)
    cache = kvfold.for_model(model, format, layout=Paged(pool))
    ids = run(model.generate, prompt(30), cache, new=3).sequences
    cache.save(tmp_path / "cache")
    inputs, converted = (
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)},
        kvfold.load(tmp_path / "cache", model),
    )
    kvfold.convert(converted, "exact")
    wanted = run(model.generate, inputs, cache.fork())
    for loaded in (kvfold.load(tmp_path / "cache", model), kvfold.load(tmp_path / "cache", model, pool=pool)):
        assert_same_run(run(model.generate, inputs, loaded), wanted)
    torch.testing.assert_close(list(converted), list(cache), atol=0, rtol=0)


@pytest.mark.parametrize("format", ["exact", "fp8"])
@pytest.mark.parametrize("kind", ["growable", "static", "paged"])
def test_a_reset_cache_answers_as_a_new_one(format, kind):
    model, pool, inputs = deepseek(), Pool(40, 16), prompt(7)
    options = {"growable": {}, "static": {"max_tokens": 64}, "paged": {"layout": Paged(pool)}}[kind]
    cache = kvfold.for_model(model, format, **options)
    run(model.generate, prompt(30), cache, new=3)
    cache.reset()
    assert (cache.get_seq_length(), pool.free) == (0, 40)
    wanted = run(model.generate, inputs, kvfold.for_model(model, format, **options), new=3)
    assert_same_run(run(model.generate, inputs, cache, new=3), wanted, tolerance=0)


@pytest.mark.parametrize("by_hook", [False, True])
def test_an_adapted_projection_is_not_absorbed(by_hook):
    model, inputs = deepseek(), prompt(9, 12)
    for layer in model.model.layers:
        if by_hook:
            layer.self_attn.kv_b_proj.register_forward_hook(lambda module, args, out: out.tanh())
        else:
            layer.self_attn.kv_b_proj = torch.nn.Sequential(layer.self_attn.kv_b_proj, torch.nn.Tanh())
    wanted, cache = run(eager(model).generate, inputs), kvfold.for_model(model, "exact")
    with pytest.warns(UserWarning, match="cannot be absorbed"):
        assert_same_run(run(model.generate, inputs, cache), wanted)


class Fp8Linear(torch.nn.Linear):
    """As in DeepSeek's checkpoints: fp8 weights with scales, and inputs rounded to fp8 in blocks."""

    def __init__(self, plain, input_scale=None):
        super().__init__(plain.in_features, plain.out_features, bias=False)
        self.scales, self.input_scale = plain.weight.detach().abs().amax(1, keepdim=True) / 448, input_scale
        self.weight = torch.nn.Parameter((plain.weight / self.scales).to(torch.float8_e4m3fn), requires_grad=False)

    def forward(self, x):
        x = x.unflatten(-1, (-1, 8))
        scale = self.input_scale or x.abs().amax(-1, keepdim=True) / 448
        x = ((x / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2)
        return x @ (self.weight.float() * self.scales).T


@pytest.mark.parametrize(("family", "config"), [("deepseek_v3", LATENT), ("deepseek_v32", INDEXED)])
def test_a_quantized_projection_is_absorbed(family, config):
    oracle, inputs = eager(model := tiny(family, **config)), prompt(9, 12)
    for ours, theirs in zip(model.model.layers, oracle.model.layers, strict=True):
        ours.self_attn.kv_b_proj = packed = Fp8Linear(ours.self_attn.kv_b_proj)
        theirs.self_attn.kv_b_proj.weight.data = packed.weight.float() * packed.scales
    cache = kvfold.for_model(model, "exact")
    assert_same_run(run(model.generate, inputs, cache, new=4), run(oracle.generate, inputs, new=4))
    assert "delegated" not in cache.backend


def test_a_projection_that_would_round_a_unit_vector_is_delegated():
    model = deepseek(num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    attention.kv_b_proj = Fp8Linear(attention.kv_b_proj, input_scale=1 / 67)
    with pytest.warns(UserWarning, match="cannot be absorbed"):
        run(model.generate, prompt(9), kvfold.for_model(model, "exact"), new=1)


def test_a_lora_on_the_projection_is_absorbed_as_it_is_at_each_call():
    model = pytest.importorskip("peft").get_peft_model(deepseek(), lora(target_modules=["kv_b_proj"])).eval()
    oracle, inputs = eager(model), prompt(9, 12)
    for _ in range(2):
        cache = kvfold.for_model(model, "exact")
        assert_same_run(run(model.generate, inputs, cache, new=3), run(oracle.generate, inputs, new=3))
        assert "delegated" not in cache.backend
        for x in (model, oracle):
            x.base_model.disable_adapter_layers()


def test_a_compiled_model():
    model, ids = deepseek(num_hidden_layers=1), prompt(24)["input_ids"]
    wanted, cache = forced_logits(eager(model), ids), kvfold.for_model(model, "exact")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(forced_logits(compiled, ids, cache), wanted, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"format": "int4"}, "exact.*fp8"), ({"policy": kvfold.Auto(99)}, "no policy"), ({"window": 8}, "no window")],
)
def test_what_a_latent_cache_lacks_is_refused(options, cause):
    with pytest.raises(CacheError, match=cause):
        kvfold.for_model(deepseek(), **options)


@needs_gpu
@pytest.mark.parametrize("paged", [False, True])
def test_replays_read_the_records(paged):
    model, inputs = deepseek(dtype=torch.bfloat16, **REAL_WIDTHS), prompt(30, 60)
    ids = torch.randint(2, 90, (2, 80), device=DEVICE)
    forced = {"logits_processor": [lambda so_far, scores: scores.scatter(1, ids[:, so_far.shape[1], None], 1e4)]}
    wanted = run(eager(model).generate, inputs, **forced)
    cache = kvfold.for_model(model, layout=Paged(Pool(16)) if paged else None)
    ours = run(functools.partial(kvfold.generate, model), inputs, cache, **forced)
    assert kl(torch.stack(ours.logits), torch.stack(wanted.logits)) < 2e-3
    assert (cache.backend, cache.replays) == ("triton", 10)
