"""Saved caches."""

import errno
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as tf
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import kvfold
from interrupts import RunningOut
from kvfold import Cache, CacheError, Format, Growable, KVLayer, Ring, Static
from kvfold.io import checksum, files, header
from kvfold.layer.out_of_memory import OutOfMemory
from models import HYBRID, MIXED, assert_same_run, prompt, run, tiny
from oracle import DEVICE, assert_close, tokens

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.safetensors"


def rewrite(path, change):
    """With a checksum that fits, so that the checks behind it are reached."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    del metadata[header.CHECKSUM]
    change(tensors, metadata)
    save_file(tensors, path, metadata | {header.CHECKSUM: checksum.of(metadata, tensors)})


@pytest.mark.parametrize("count", [0, 3, 10, 23])
def test_a_loaded_cache_continues_bit_for_bit(count, path):
    packed = Format("int8", sinks=1, recent=9)
    cache = Cache(
        [KVLayer(f, layout) for f in ("exact", packed) for layout in (Ring(10, slack=2), Growable(), Static(40))]
    )
    for layer in cache if count else ():
        layer(*tokens(count, batch=2, dtype=torch.bfloat16), torch.rand(2, count, device=DEVICE) < 0.9)
    cache.save(path)
    loaded = kvfold.load(path, device=DEVICE)
    path.write_bytes(b"")  # nothing may still be mapped from it
    assert loaded.nbytes == cache.nbytes
    for _ in range(12):
        step = tokens(1, batch=2, dtype=torch.bfloat16)
        assert all(torch.equal(ours(*step), theirs(*step)) for ours, theirs in zip(loaded, cache, strict=True))


def test_spare_slots_are_not_saved(path):
    layer = KVLayer("int4", Static(100_000))
    layer(*tokens(100))
    Cache([layer]).save(path)
    assert path.stat().st_size < layer.nbytes / 100


@pytest.mark.parametrize(("family", "config"), [("gemma2", MIXED), ("qwen3_5_text", HYBRID)])
def test_a_model_goes_on_from_the_ids_and_mask_in_the_file(family, config, path):
    model, inputs = tiny(family, **config), prompt(80, 9)
    cache = kvfold.for_model(model, "int4", max_tokens=200)
    sequences = run(model.generate, inputs, cache).sequences
    cache.save(path, sequences)
    loaded = kvfold.load(path, twin := tiny(family, **config))
    assert torch.equal(loaded.input_ids, sequences)
    assert torch.equal(loaded.attention_mask[:, :80], inputs["attention_mask"])
    again = {"input_ids": loaded.input_ids, "attention_mask": loaded.attention_mask}
    assert_same_run(run(twin.generate, again, loaded), run(model.generate, again, cache), tolerance=0)
    assert loaded.get_max_length() == 200
    with pytest.raises(CacheError, match="must cover"):
        loaded.save(path, sequences)


@torch.no_grad()
def test_cross_attention_is_saved_too(path):
    config = tf.BartConfig(
        vocab_size=96, d_model=32, encoder_layers=1, decoder_layers=2, encoder_ffn_dim=8, decoder_ffn_dim=8
    )
    model, ids = tf.BartForConditionalGeneration(config).to(DEVICE).eval(), prompt(9)["input_ids"]
    model(ids, decoder_input_ids=ids, past_key_values=(cache := kvfold.for_model(model, "int4")))
    cache.save(path)
    # Other encoder input shows that the saved keys are used, and not made again.
    steps = [
        model(ids.flip(1), decoder_input_ids=ids[:, :1], past_key_values=x) for x in (kvfold.load(path, model), cache)
    ]
    assert torch.equal(steps[0].logits, steps[1].logits)


def test_the_same_weights_in_another_dtype_are_the_same_model(path):
    model, ids = tiny(), prompt(9)["input_ids"]
    model(ids, past_key_values=(cache := kvfold.for_model(model)))
    cache.save(path)
    wanted = model(ids, past_key_values=cache).logits
    ours = model.bfloat16()(ids, past_key_values=kvfold.load(path, model)).logits
    assert (ours - wanted).norm() < 0.1 * wanted.norm()


def test_another_model_or_format_is_refused(path):
    model = tiny()
    model(**prompt(9), past_key_values=(cache := kvfold.for_model(model)))
    cache.save(path)
    retrained = tiny()
    for weight in retrained.parameters():
        weight.data *= 1.05
    stretched = tiny(rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    for other, cause in (
        (retrained, "weights"),
        (tiny("qwen3"), "type"),
        (tiny(num_hidden_layers=3), "layers"),
        (stretched, "rotary"),
        (tiny(hidden_act="gelu"), "hidden_act"),
    ):
        with pytest.raises(CacheError, match=f"another model.*{cause}"):
            kvfold.load(path, other)
        assert other.config._attn_implementation == "sdpa"
    with pytest.raises(CacheError, match=r"int8.*int4"):
        kvfold.load(path, model, format="int4")
    Cache([KVLayer()]).save(path)
    with pytest.raises(CacheError, match="not from a model"):
        kvfold.load(path, model)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "no such file"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "cut short"),
        (lambda path: torch.save({"a": 1}, path), "no saved cache"),
        (lambda path: save_file({"a": torch.ones(1)}, path), "not a saved cache"),
        (lambda path: rewrite(path, lambda _, about: about.update(kvfold_version="99")), "version 99.*Upgrade"),
        (lambda path: rewrite(path, lambda _, about: about.update(kvfold=json.dumps({"layers": [{}]}))), "damaged"),
        (lambda path: rewrite(path, lambda tensors, _: tensors.pop("layers.0.key_scales")), "do not match"),
        (lambda path: rewrite(path, lambda tensors, _: tensors["layers.0.counters"].add_(9)), "damaged"),
        (lambda path: rewrite(path, lambda tensors, _: tensors["layers.0.frame"].add_(99)), "out of range"),
    ],
)
def test_a_damaged_file_is_a_cache_error(damage, cause, path):
    layer = KVLayer("int4", Static(8))
    layer(*tokens(8))
    Cache([layer]).save(path)
    damage(path)
    with pytest.raises(CacheError, match=cause):
        kvfold.load(path)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def fill_the_disk(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    (cache := Cache([KVLayer()])).save(path)
    before = path.read_bytes()
    monkeypatch.setattr("kvfold.io.files.save_file", fill_the_disk)
    with pytest.raises(CacheError, match="No space"):
        cache.save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_version_1_files_still_open():
    """Never write these fixtures again: they stand for what users have saved."""
    wanted = load_file(DATA / "version-1-expected.safetensors", DEVICE)
    for index, layer in enumerate(kvfold.load(DATA / "version-1.safetensors", device=DEVICE)):
        assert_close(layer(wanted["q"], wanted["k"], wanted["v"]), wanted[f"out.{index}"])
    assert index == 6

    model = tf.AutoModelForCausalLM.from_pretrained(DATA / "version-1-model").to(DEVICE)
    cache = kvfold.load(DATA / "version-1-model" / "cache.safetensors", model)
    ours = run(model.generate, {"input_ids": cache.input_ids, "attention_mask": cache.attention_mask}, cache, new=1)
    torch.testing.assert_close(ours.logits[0], wanted["logits"], atol=1e-4, rtol=0)


def test_a_file_holds_no_trace_of_cropped_or_earlier_tokens(path):
    layers, qkv = [KVLayer("int8", Static(64)) for _ in range(2)], tokens(9, batch=2)
    valid = torch.arange(9, device=DEVICE) < torch.tensor([[9], [3]], device=DEVICE)
    layers[0](*tokens(40, batch=2))
    layers[0].reset()
    for layer in layers:
        layer(*qkv, valid)
    layers[0].append(*tokens(5, batch=2)[1:])
    layers[0].crop(-5)
    Cache(layers).save(path)
    tensors = load_file(path)
    for name in ("key_codes", "key_scales", "key_exact", "value_codes", "value_scales", "value_exact"):
        assert torch.equal(tensors[f"layers.0.{name}"], tensors[f"layers.1.{name}"]), name


def test_a_file_holds_no_trace_of_an_earlier_streams_sinks(path):
    policy = kvfold.Streaming(12, recent=4, renumber=True)
    layer = KVLayer("exact", Static(64), policy, rotary=kvfold.Rotary([0.5]))
    layer(*tokens(40))
    layer.reset()
    layer(*tokens(3))
    Cache([layer]).save(path)
    assert not load_file(path)["layers.0.sink_keys"].any()


def test_version_3_files_still_open():
    """A padded batch, compressed; and one that evicts by a saved profile. Each goes on from its recorded ids."""
    folder = DATA / "version-3"
    model = tf.AutoModelForCausalLM.from_pretrained(folder / "model").to(DEVICE)
    wanted = load_file(folder / "expected.safetensors", DEVICE)
    profile = kvfold.Profile.load(folder / "profile.safetensors")
    torch.testing.assert_close(torch.stack(list(profile.shares)).to(DEVICE), wanted["shares"])
    assert kvfold.for_model(model, "int4", kvfold.Auto(80), profile=profile).core[0].head_budgets is not None
    for name in ("compressed", "evicting"):
        cache = kvfold.load(folder / f"{name}.safetensors", model)
        assert cache.core[0].read()[2].equal(wanted[f"{name}.positions"])
        found = run(model.generate, {x: wanted[x] for x in ("input_ids", "attention_mask")}, cache, new=1)
        torch.testing.assert_close(found.logits[0], wanted[f"{name}.logits"], atol=2e-3, rtol=0)
        assert cache.reused_tokens == 160


def test_version_4_files_still_open():
    """The model is that of version 3. The cache evicts by the profile."""
    folder = DATA / "version-4"
    model = tf.AutoModelForCausalLM.from_pretrained(DATA / "version-3" / "model").to(DEVICE)
    wanted, profile = (
        load_file(folder / "expected.safetensors", DEVICE),
        kvfold.Profile.load(folder / "profile.safetensors"),
    )
    assert kvfold.for_model(model, "int4", kvfold.Auto(80), profile=profile).core[0].head_budgets is not None
    cache = kvfold.load(folder / "cache.safetensors", model)
    found = run(model.generate, {x: wanted[x] for x in ("input_ids", "attention_mask")}, cache, new=1)
    torch.testing.assert_close(found.logits[0], wanted["logits"], atol=2e-3, rtol=0)
    assert cache.reused_tokens == 160
    model.model.layers[0].mlp.down_proj.weight.data[1, 2] *= 1.0001
    with pytest.raises(CacheError, match="down_proj"):
        kvfold.load(folder / "cache.safetensors", model)


def test_version_2_files_still_open():
    """Every policy, a paged layer and two latent ones. The steps cross an eviction."""
    wanted = load_file(DATA / "version-2-expected.safetensors", DEVICE)
    cache = kvfold.load(DATA / "version-2.safetensors", device=DEVICE)
    assert [layer.lengths for layer in cache] == [[32, 32]] * 5 + [[5, 5]] * 2
    for index, layer in enumerate(cache):
        torch.testing.assert_close(
            layer.read(), [wanted[f"{index}.{name}"] for name in ("keys", "values", "positions")]
        )
        if layer.policy is not None:
            out = torch.cat([layer(*(wanted[name][:, :, t : t + 1] for name in "qkv")) for t in range(8)], 2)
            torch.testing.assert_close(out, wanted[f"{index}.out"], atol=1e-4, rtol=1e-4)


def test_a_load_that_runs_out_of_memory_says_so_and_gives_its_pages_back(path):
    model, pool = tiny(), kvfold.Pool(40, 16)
    model(**prompt(90), past_key_values=(cache := kvfold.for_model(model, "int4")))
    cache.save(path)
    kept = kvfold.load(path, model, pool=pool)  # a first call makes some tensors only once
    with RunningOut() as counting:
        kvfold.load(path, model, pool=pool)
    with RunningOut() as mapping, files.reading(path):  # which only makes views of the file
        free = pool.free
    assert counting.count > mapping.count + 20
    for at in range(mapping.count + 2, counting.count + 1, 7):
        with pytest.raises(OutOfMemory, match=r"Cannot load .*memory"), RunningOut(at):
            kvfold.load(path, model, pool=pool)
        assert pool.free == free
    torch.testing.assert_close(kvfold.load(path, model, pool=pool).read(0), kept.read(0), atol=0, rtol=0)


@pytest.mark.parametrize("kind", [MemoryError, RuntimeError])  # from safetensors' mapping, and from torch's
def test_a_file_that_is_too_large_to_map_is_blamed_on_memory(path, kind):
    Cache([KVLayer()]).save(path)
    failing = mock.patch.object(files, "safe_open", side_effect=kind(f"{os.strerror(errno.ENOMEM)} (12)"))
    with failing, pytest.raises(CacheError, match=r"Cannot load .*not enough memory"):
        kvfold.load(path)
