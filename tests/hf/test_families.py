"""Each model family against its own eager attention."""

import warnings

import pytest
import torch
import transformers as tf

import kvfold
from families import FAMILIES
from kvfold import CacheError, Format
from models import HYBRID, MIXED, SMALL, assert_same_run, eager, forced_logits, kl, prompt, run, tiny
from oracle import DEVICE


@pytest.mark.parametrize("family", FAMILIES)
def test_exact_gives_the_tokens_of_eager_attention(family):
    model, inputs = tiny(family, **FAMILIES[family]), prompt(21, 6)
    wanted = run(eager(model).generate, inputs)
    cache = kvfold.for_model(model, "exact")
    assert_same_run(run(model.generate, inputs, cache), wanted)
    assert "delegated" not in cache.backend


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "gemma3n_text"])
def test_the_kernels_give_the_tokens_of_eager_attention(family):
    pytest.importorskip("triton")
    model, inputs = tiny(family, **FAMILIES[family]), prompt(21, 6)
    wanted = run(eager(model).generate, inputs, new=3)
    cache = kvfold.for_model(model, "exact", backend="triton")
    assert_same_run(run(model.generate, inputs, cache, new=3), wanted)
    assert cache.backend == "triton"


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_formats_stay_close(family):
    model, ids = tiny(family, **FAMILIES[family]), prompt(32)["input_ids"]
    wanted = forced_logits(eager(model), ids)
    int8, int4 = (
        kl(forced_logits(model, ids, kvfold.for_model(model, Format(name, sinks=1, recent=2))), wanted)
        for name in ("int8", "int4")
    )
    # Random weights make sharp attention, the hard case. Four bits less is 17 times the step.
    assert 0 < int8 < 1e-3
    assert int8 < int4 < 0.2


def test_what_the_kernels_lack_is_delegated_and_named_once():
    model, inputs = tiny("bloom"), prompt(21, 6)
    wanted = run(eager(model).generate, inputs)
    cache = kvfold.for_model(model, "exact")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same_run(run(model.generate, inputs, cache), wanted)
    assert sum("own attention" in str(warning.message) for warning in caught) == 1
    assert cache.backend.endswith("+delegated")


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("cache", [None, "dynamic", "static"])
def test_other_caches_work_as_before(family, cache):
    model, inputs = tiny(family, **FAMILIES[family]), prompt(12, 6)
    options = {"cache_implementation": cache, "disable_compile": True} if cache else {"use_cache": False}
    before = run(model.generate, inputs, new=4, **options)
    kvfold.for_model(model)
    assert_same_run(run(model.generate, inputs, new=4, **options), before, tolerance=0)


@pytest.mark.filterwarnings("ignore:kvfold's kernels")
def test_a_vision_language_model_keeps_its_bidirectional_image_mask():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.Gemma3Config(
        text_config=SMALL | MIXED,
        vision_config=vision | {"image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=95,
    )
    model = tf.Gemma3ForConditionalGeneration(config).to(DEVICE).eval()
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    inputs = prompt(14)
    inputs["input_ids"][:, 7:11] = 95
    inputs |= {
        "token_type_ids": (inputs["input_ids"] == 95).long(),
        "pixel_values": torch.randn(1, 3, 16, 16).to(DEVICE),
    }
    wanted = run(eager(model).generate, inputs, suppress_tokens=[95])
    cache = kvfold.for_model(model, "exact")
    assert_same_run(run(model.generate, inputs, cache, suppress_tokens=[95]), wanted)
    assert cache.state.delegated == 2  # the prompt, in each layer; decoding runs on the cache


def test_a_vision_language_model_with_a_causal_mask_needs_no_delegate():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = tf.LlavaConfig(
        text_config=SMALL | {"model_type": "llama"},
        vision_config=vision | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8},
        image_token_index=95,
    )
    model = tf.LlavaForConditionalGeneration(config).to(DEVICE).eval()
    inputs = prompt(14) | {"pixel_values": torch.randn(1, 3, 16, 16).to(DEVICE)}
    inputs["input_ids"][:, 7:11] = 95
    wanted = run(eager(model).generate, inputs, suppress_tokens=[95])
    cache = kvfold.for_model(model, "exact")
    assert_same_run(run(model.generate, inputs, cache, suppress_tokens=[95]), wanted)
    assert "delegated" not in cache.backend
    packed = run(model.generate, inputs, kvfold.for_model(model, Format("int8", 1, 2)), new=2, suppress_tokens=[95])
    assert 0 < kl(packed.logits[1], wanted.logits[1]) < 1e-3


def test_a_position_bias_is_honoured():
    config = tf.T5Config(
        vocab_size=96, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4, decoder_start_token_id=0
    )
    model, inputs = tf.T5ForConditionalGeneration(config).to(DEVICE).eval(), prompt(9, 5)
    wanted = run(eager(model).generate, inputs)
    with pytest.warns(match="own attention"):
        assert_same_run(run(model.generate, inputs, kvfold.for_model(model, "exact")), wanted)


@pytest.mark.parametrize("argument", [{"output_attentions": True}, {"surprise": 1.0}, {"is_causal": False}])
def test_an_argument_that_the_kernels_lack_is_named_and_honoured(argument):
    model, ids = tiny(), prompt(9)["input_ids"]
    model.set_attn_implementation("eager")
    wanted = model(ids, **argument)
    with pytest.warns(match=next(iter(argument))):
        ours = model(ids, past_key_values=kvfold.for_model(model, "exact"), **argument)
    torch.testing.assert_close(ours.logits, wanted.logits)
    torch.testing.assert_close(ours.attentions, wanted.attentions)


def test_a_four_dimensional_mask_is_honoured_or_refused():
    model, ids = tiny(), prompt(9)["input_ids"]
    mask = torch.zeros(1, 1, 9, 9, device=DEVICE).masked_fill(torch.rand(9, 9, device=DEVICE) < 0.3, -1e30)
    wanted = eager(model)(ids, attention_mask=mask).logits
    with pytest.warns(match="not plainly causal"):
        ours = model(ids, attention_mask=mask, past_key_values=kvfold.for_model(model, "exact")).logits
    torch.testing.assert_close(ours, wanted, atol=1e-4, rtol=1e-4)
    with pytest.raises(CacheError, match="not plainly causal"):
        model(ids, attention_mask=mask, past_key_values=kvfold.for_model(model, window=4))


def test_layers_that_share_keys_hold_them_once():
    model, ids = tiny("gemma3n_text", **FAMILIES["gemma3n_text"]), prompt(20)["input_ids"]
    oracle, stock = eager(model), tf.DynamicCache()
    cache = kvfold.for_model(model, Format("int8", sinks=0, recent=0))
    forced_logits(model, ids[:, :19], cache, start=10)
    assert [entry.layer.lengths for entry in cache.layers if hasattr(entry, "layer")] == [[19], [19]]
    for index, (keys, values) in enumerate(list(cache)[:2]):  # the same rounded keys and values
        stock.update(keys, values, index)
    ours, theirs = model(ids[:, 19:], past_key_values=cache), oracle(ids[:, 19:], past_key_values=stock)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)


def test_a_hybrid_keeps_its_recurrent_state_in_step():
    model, ids = tiny("qwen3_5_text", **HYBRID), prompt(21, 21, 21)["input_ids"]
    cache = kvfold.for_model(model, "int8")
    with torch.no_grad():
        wanted = model(ids, use_cache=False).logits[:, -1]
        model(ids[:, :20], past_key_values=cache)
        assert cache.get_seq_length() == 20
        assert [hasattr(layer, "layer") for layer in cache.layers] == [False, False, False, True]
        assert cache.nbytes > cache.layers[3].layer.nbytes
        with pytest.raises(CacheError, match="recurrent"):
            cache.crop(-1)
        cache.reorder([2, 0, 0])
        ours = model(ids[[2, 0, 0], 20:], past_key_values=cache).logits[:, -1]
        torch.testing.assert_close(ours, wanted[[2, 0, 0]], atol=1e-3, rtol=1e-3)
        cache.reset()
        torch.testing.assert_close(
            model(ids[:1], past_key_values=cache).logits[:, -1], wanted[:1], atol=1e-3, rtol=1e-3
        )


def test_models_that_kvfold_cannot_hold_are_refused_by_name():
    with pytest.raises(CacheError, match="Linear"):
        kvfold.for_model(torch.nn.Linear(2, 2))
    with pytest.raises(CacheError, match="no attention layer"):
        kvfold.for_model(tiny("mamba"))


def test_a_model_that_edits_its_cached_values_is_refused_with_a_way_out():
    model, inputs = tiny("diffllama"), prompt(9)
    wanted = run(eager(model).generate, inputs)
    cache = kvfold.for_model(model, "exact")
    with pytest.raises(CacheError, match="set_attn_implementation"):
        run(model.generate, inputs, cache)
    model.set_attn_implementation("eager")
    with pytest.warns(match="own attention"):
        assert_same_run(run(model.generate, inputs, cache), wanted)


def test_a_hybrid_survives_a_refusal_a_fork_and_a_change_of_mode():
    model, ids = tiny("qwen3_5_text", **HYBRID), prompt(17)["input_ids"]
    wanted, cache = model(ids[:, :16], use_cache=False).logits[:, -1], kvfold.for_model(model, max_tokens=16)
    with torch.inference_mode():
        model(ids[:, :14], past_key_values=cache)
    with pytest.raises(CacheError, match=r"16.*17"):
        model(ids[:, 14:], past_key_values=cache)
    model(ids[:, 14:15], past_key_values=cache)
    cache.activate_past_recording()
    with pytest.raises(CacheError, match="recurrent"):
        cache.crop(-10)
    torch.testing.assert_close(
        model(ids[:, 15:16], past_key_values=cache.fork()).logits[:, -1], wanted, atol=1e-3, rtol=0
    )


@pytest.mark.filterwarnings("ignore:kvfold's kernels")
def test_a_mask_that_may_reach_past_a_ring_is_refused():
    model, ids = tiny("mistral", sliding_window=8), prompt(100)["input_ids"]
    model(ids, past_key_values=(cache := kvfold.for_model(model)))
    with pytest.raises(CacheError, match="window of 8"):
        model(ids[:, :1], attention_mask=torch.zeros(1, 1, 1, 101, device=DEVICE), past_key_values=cache)


def test_a_decoder_may_be_shallower_than_its_encoder():
    sizes = {"d_model": 32, "encoder_layers": 3, "decoder_layers": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    model, ids = tf.BartForCausalLM(tf.BartConfig(vocab_size=96, **sizes)).to(DEVICE).eval(), prompt(24)["input_ids"]
    wanted = forced_logits(eager(model), ids)
    torch.testing.assert_close(forced_logits(model, ids, kvfold.for_model(model, "exact")), wanted, atol=1e-4, rtol=0)


def test_state_outside_the_cache_is_refused():
    with pytest.raises(CacheError, match="outside its cache"):
        kvfold.for_model(tiny("recurrent_gemma", num_hidden_layers=3, lru_width=64))
