"""`compress`, `calibrate` and profiles, on tiny models."""

import copy
import functools
import warnings

import pytest
import torch
import transformers as tf

import kvfold
from interrupts import RunningOut
from kvfold import Auto, CacheError, Growable, KeyDiff, Paged, Pool, Profile, SnapKV
from kvfold.hf.compression import kvzip
from kvfold.hf.model.inputs import CACHE
from models import HYBRID, MIXED, assert_same_run, eager, prompt, run, tiny
from oracle import DEVICE, needs_gpu


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    monkeypatch.setattr(kvzip, "CHUNK", 100)
    with torch.no_grad():
        yield


def read(model, inputs, format="exact", **options):
    cache, mask = kvfold.for_model(model, format, **options), inputs["attention_mask"]
    model(**inputs, position_ids=(mask.cumsum(1) - 1).clamp(min=0), **{CACHE: cache})
    return cache


def held(cache, row=0):
    """The positions of each head of each layer."""
    return [[x[x >= 0].tolist() for x in layer.read()[2][row]] for layer in cache.core]


def asking(inputs, tokens=5):
    more = prompt(*[tokens] * len(inputs["input_ids"]))
    return {name: torch.cat([x, more[name]], 1) for name, x in inputs.items()}


def repeat_scores(model, ids):
    """[layers, heads, tokens], from whole matrices of the eager model's weights."""
    length, parts = ids.shape[1], []
    for start in range(0, length, 100):
        stop, fed = min(start + 100, length), ids[:, max(start - 8, 0) : start + 100]
        weights = torch.stack(model(torch.cat([ids, fed], 1), output_attentions=True).attentions)[
            :, 0, :, length:
        ].double()
        columns = torch.arange(weights.shape[3], device=DEVICE)
        weights = weights * ((columns < 4) | ((columns >= start) & (columns < stop)) | (columns >= length))
        parts.append((weights / weights.sum(3, keepdim=True))[..., start:stop].unflatten(1, (2, -1)).amax((2, 3)))
    return torch.cat(parts, 2)


def masked_logits(model, ids, length, kept):
    """The logits after `length` tokens, when those see only the kept ones of each head."""
    hooks, count = [], ids.shape[1]
    for layer, heads in zip(model.model.layers, kept, strict=True):
        seen = torch.ones(2, count, count, dtype=torch.bool, device=DEVICE).tril()
        for head, positions in enumerate(heads):
            seen[head, length:, sorted(set(range(length)) - set(positions))] = False
        mask = {"attention_mask": torch.where(seen, 0, -torch.inf).repeat_interleave(2, 0)[None]}
        hooks.append(layer.self_attn.register_forward_pre_hook(lambda _, a, k, m=mask: (a, k | m), with_kwargs=True))
    logits = model(ids).logits[:, length:]
    for hook in hooks:
        hook.remove()
    return logits


def test_it_keeps_the_best_by_one_threshold_and_goes_on_as_if_the_others_were_masked(backend):
    model, inputs = tiny(), prompt(130 if backend == "triton" and DEVICE == "cpu" else 250)
    oracle, ids = eager(model), inputs["input_ids"]
    cache, length = read(model, inputs, backend=backend), ids.shape[1]
    kvfold.compress(model, cache, keep=0.6)
    scores, kept = repeat_scores(oracle, ids), held(cache)
    scores = scores / scores[..., 4:-64].mean(2, keepdim=True) ** 0.3
    ordered = scores[..., 4:-64].flatten(1).sort().values
    scores = scores / ordered[:, int(0.65 * ordered.shape[1]), None, None] ** 0.4
    scores[..., :4] = scores[..., -64:] = 1000
    found = torch.cat([scores[i, j, positions] for i, heads in enumerate(kept) for j, positions in enumerate(heads)])
    torch.testing.assert_close(
        found.sort().values, scores.flatten().sort().values[-int(0.6 * 4 * length) :], rtol=1e-3, atol=0
    )
    assert len({len(positions) for heads in kept for positions in heads}) > 1
    ids = asking(inputs, 4)["input_ids"]
    ours = torch.cat([model(x, **{CACHE: cache}).logits for x in ids[:, length:].split([3, 1], 1)], 1)
    torch.testing.assert_close(ours, masked_logits(oracle, ids, length, kept), atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(("family", "config"), [("llama", {}), ("gemma2", MIXED), ("qwen3_5_text", HYBRID)])
@pytest.mark.parametrize("format", ["exact", "int4"])
def test_keeping_everything_changes_no_answer_and_the_cache_grows(family, config, format):
    model, inputs = tiny(family, **config), prompt(150, 90)
    cache, twin, question = read(model, inputs, format), read(model, inputs, format), asking(inputs)
    kvfold.compress(model, cache, keep=1)
    assert_same_run(
        *(run(model.generate, question, x, new=70 if family == "llama" else 4) for x in (cache, twin)), 2e-3
    )


def test_a_padded_row_keeps_what_it_would_alone():
    model, inputs = tiny(), prompt(250, 170, 30)
    kvfold.compress(model, cache := read(model, inputs), keep=0.5)
    for row, length in enumerate((250, 170)):
        alone = read(model, {name: x[row : row + 1, -length:] for name, x in inputs.items()})
        kvfold.compress(model, alone, keep=0.5)
        assert held(cache, row) == held(alone)
    assert held(cache, 2) == [[list(range(30))] * 2] * 2


@pytest.mark.parametrize("options", [{}, {"max_tokens": 900}, {"layout": Paged(Pool(80, 16))}], ids=str)
def test_max_bytes_is_met_closely_and_the_memory_is_freed(options):
    model = tiny()
    cache = read(model, prompt(600), "int8", **copy.copy(options))
    before = cache.nbytes
    kvfold.compress(model, cache, max_bytes=(most := 90_000))
    assert before > 1.4 * most and most - 64 * 40 - 100 < cache.nbytes <= most
    memory = {x.store.allocator.memory.data_ptr(): x.store.allocator for x in cache.core}.values()
    used = sum(x.memory.nbytes - x.free * x.memory.shape[1] * ("layout" in options) for x in memory)
    assert cache.nbytes == used + sum(x.nbytes for x in cache.core.buffers())


def test_questions_share_the_documents_pages():
    model, inputs = tiny(), prompt(600)
    kvfold.compress(model, cache := read(model, inputs, "int8"), keep=0.5)
    question, allocator = asking(inputs), cache.core[0].store.allocator
    pages, before = allocator.pages, held(cache)
    forks = [cache.fork() for _ in range(4)]
    runs = [run(functools.partial(kvfold.generate, model), question, fork) for fork in forks]
    for other in runs[1:]:
        assert_same_run(other, runs[0], 0)
    assert allocator.pages <= pages + 4 * 2 * 4 and held(cache) == before
    cache.reorder([0, 0, 0])
    beams = run(model.generate, question, cache, num_beams=3)
    kvfold.compress(model, twin := read(model, {name: x.repeat(3, 1) for name, x in inputs.items()}, "int8"), keep=0.5)
    assert_same_run(beams, run(model.generate, question, twin, num_beams=3), 2e-3)


def test_it_works_on_a_loaded_cache_and_is_saved_small(tmp_path):
    model, inputs, path = tiny(), prompt(600, 400), tmp_path / "cache"
    (cache := read(model, inputs, "int8")).save(path)
    loaded, size = kvfold.load(path, model), path.stat().st_size
    for x in (cache, loaded):
        kvfold.compress(model, x, keep=0.3)
    loaded.save(path)
    again, pooled, question = kvfold.load(path, model), kvfold.load(path, model, pool=Pool(99)), asking(inputs)
    assert path.stat().st_size < 0.7 * size and again.nbytes == cache.nbytes
    wanted = run(model.generate, question, cache)
    for x in (loaded, again, pooled):
        assert_same_run(run(model.generate, question, x), wanted, 0)


def test_the_other_verbs_and_a_second_compression():
    model, inputs = tiny(), prompt(300)
    kvfold.compress(model, cache := read(model, inputs, "int8"), keep=0.5)
    before = held(cache)
    with pytest.raises(CacheError, match="evicted"):
        cache.crop(-65)
    with pytest.raises(CacheError, match="only compressed"):
        cache.join(read(model, inputs, "int8"))
    kvfold.compress(model, other := read(model, prompt(200), "int8"), keep=0.6)
    (joined := kvfold.for_model(model, "int8")).join(cache)
    joined.join(other)
    assert [held(joined, row) for row in range(2)] == [before, held(other)]

    kvfold.convert(cache, "int4")
    assert held(cache.to(torch.float16).to(torch.float32)) == before
    model(prompt(100)["input_ids"], **{CACHE: cache})
    kvfold.compress(model, cache, keep=0.3)
    after = [positions for heads in held(cache) for positions in heads]
    assert sum(map(len, after)) == 0.3 * 4 * 400
    for old, new in zip((x for heads in before for x in heads), after, strict=True):
        assert set(new) <= {*old, *range(300, 400)} and new[-64:] == list(range(336, 400))
    cache.reset()
    assert_same_run(run(model.generate, inputs, cache), run(model.generate, inputs, kvfold.for_model(model, "int4")), 0)
    assert cache.core[0].layout == Growable()


def test_a_document_that_nearly_fills_the_context_takes_shorter_stretches():
    model, seen = tiny(max_position_embeddings=300), []
    model.model.register_forward_pre_hook(lambda _, a, k: seen.append(int(k["position_ids"].max())), with_kwargs=True)
    kvfold.compress(model, read(model, prompt(228)), keep=0.5)
    assert max(seen) == 299
    with pytest.raises(CacheError, match=r"229 of the model's 300.*228 tokens"):
        kvfold.compress(model, read(model, prompt(229)), keep=0.5)


def retrained():
    other = tiny()
    for weight in other.parameters():
        weight.data *= 1.05
    return other


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"keep": keep}, "keep must be") for keep in (0, 1.5, -1, float("nan"), "0.3", True)),
        ({}, "either keep"),
        ({"keep": 0.5, "max_bytes": "1MB"}, "either keep"),
        ({"keep": 0.1}, "protected.*0.34"),
        ({"max_bytes": 1000}, "protected.*least that would do"),
        ({"max_bytes": "lots"}, "amount of memory"),
        ({"keep": 0.5, "model": retrained}, "another model"),
    ],
)
def test_bad_input_leaves_the_cache_as_it_was(options, cause):
    model, options = tiny(), dict(options)
    cache = read(model, prompt(200))
    with pytest.raises(CacheError, match=cause):
        kvfold.compress(options.pop("model", lambda: model)(), cache, **options)
    assert held(cache) == [[list(range(200))] * 2] * 2


def test_caches_that_cannot_be_compressed_say_why():
    model, embedded = (
        tiny(),
        {"inputs_embeds": torch.randn(1, 200, 64, device=DEVICE), "attention_mask": prompt(200)["attention_mask"]},
    )
    shared = read(model, prompt(200), layout=Paged(Pool(28, 16)))
    for cache, cause in (
        (read(model, embedded), "ids are unknown"),
        (kvfold.for_model(model), "empty"),
        (read(model, prompt(200), policy=KeyDiff(100)), "has a policy"),
        (read(model, prompt(200), window=50), "keeps a window"),
        (tf.DynamicCache(), "not DynamicCache"),
        (shared.fork(), "exhausted"),
    ):
        with pytest.raises(CacheError, match=cause):
            kvfold.compress(model, cache, keep=0.5)


@pytest.mark.parametrize("stage", ["repeat_scores", "plan_compression"])
def test_a_failure_partway_changes_nothing(monkeypatch, stage):
    from kvfold.layer import compression

    model, inputs, calls, work = (
        tiny("qwen3_5_text", **HYBRID | {"layer_types": ["linear_attention", "full_attention"] * 2}),
        prompt(200),
        [],
        getattr(compression, stage),
    )
    cache, twin = read(model, inputs), read(model, inputs)

    def fail_the_second(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return work(*arguments)

    monkeypatch.setattr(compression, stage, fail_the_second)
    with pytest.raises(torch.OutOfMemoryError):
        kvfold.compress(model, cache, keep=0.5)
    question = asking(inputs)
    assert_same_run(run(model.generate, question, cache), run(model.generate, question, twin), 0)


def calibrated(model):
    torch.manual_seed(1)
    return kvfold.calibrate(model, torch.randint(2, 90, (2, 300)))


def test_a_profile_has_the_shares_that_compress_finds_and_the_keys_statistics():
    model, inputs = tiny(), prompt(300)
    profile, cache = kvfold.calibrate(model, inputs["input_ids"][0].tolist()), read(model, inputs, "int8")
    for layer, mean, gain in zip(cache.core, profile.key_means, profile.key_gains, strict=True):
        torch.testing.assert_close([mean, gain], list(layer.frame[0, :, :2].cpu().unbind(1)))
    kvfold.compress(model, cache, keep=(68 + 0.35 * 232) / 300)
    counts = torch.tensor([[len(x) - 68.0 for x in heads] for heads in held(cache)])
    torch.testing.assert_close(torch.stack(profile.shares), counts / counts.mean())


def test_the_built_in_texts_use_the_models_own_tokenizer(small):
    model = tf.AutoModelForCausalLM.from_pretrained(small[1], max_position_embeddings=400).to(DEVICE)
    shares = torch.stack(kvfold.calibrate(model).shares)
    assert shares.shape == (2, 2) and shares.mean().item() == pytest.approx(1) and shares.std() > 0
    with pytest.raises(CacheError, match="tokenizer=, or input_ids"):
        kvfold.calibrate(tiny())


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([1, 2, 3], "at least 128"),
        ([], "token ids"),
        ("text", "token ids"),
        ([99] * 200, "knows 0 to 95"),
        ([1] * 1000, "positions"),
    ],
)
def test_bad_calibration_ids(ids, cause):
    with pytest.raises(CacheError, match=cause):
        kvfold.calibrate(tiny(), ids)


def test_a_profile_is_a_checked_file_for_one_model(tmp_path):
    model, path = tiny(), tmp_path / "profile"
    (profile := calibrated(model)).save(path)
    loaded = Profile.load(path)
    for name in ("shares", "key_means", "key_gains"):
        torch.testing.assert_close(getattr(loaded, name), getattr(profile, name), atol=0, rtol=0)
    assert kvfold.for_model(tiny().bfloat16(), "int4", Auto(100), profile=loaded).core[0].head_budgets
    for other in (retrained(), tiny("qwen3"), tiny(num_hidden_layers=3)):
        with pytest.raises(CacheError, match="profile is of another model"):
            kvfold.for_model(other, "int4", Auto(100), profile=loaded)
    with pytest.raises(CacheError, match="profile must be"):
        kvfold.for_model(model, profile=loaded.shares)
    with pytest.raises(CacheError, match=r"Profile\.load"):
        kvfold.load(path)
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(CacheError, match="checksum"):
        Profile.load(path)
    read(model, prompt(9)).save(path)
    with pytest.raises(CacheError, match="not a profile"):
        Profile.load(path)


@pytest.mark.parametrize("policy", [Auto(100), SnapKV(100, interval=8)], ids=str)
def test_each_head_keeps_its_share_in_prefill_and_in_decoding(policy, tmp_path):
    model, inputs = tiny(), prompt(250)
    profile, oracle = calibrated(model), eager(tiny())
    cache = read(model, inputs, policy=policy, profile=profile)
    kept, budgets = held(cache), (68 + 32 * torch.stack(profile.shares) + 1e-3).int()
    assert [[len(x) for x in heads] for heads in kept] == budgets.tolist()
    ids = asking(inputs, 1)["input_ids"]
    torch.testing.assert_close(
        model(ids[:, 250:], **{CACHE: cache.fork()}).logits, masked_logits(oracle, ids, 250, kept), atol=2e-4, rtol=2e-4
    )
    cache.save(tmp_path / "cache")
    question = asking(inputs, 1)
    assert_same_run(
        *(run(model.generate, question, x, new=40) for x in (kvfold.load(tmp_path / "cache", model), cache)), 0
    )
    spare = torch.tensor([[len(x) for x in heads] for heads in held(cache)]) - budgets
    assert len(spare.unique()) == 1 and 0 < spare.max() <= policy.interval


def test_what_a_head_cannot_use_goes_to_the_others():
    model = tiny()
    profile = calibrated(model)
    profile.shares[:] = torch.tensor([3.0, 0.5]), torch.tensor([0.25, 0.25])
    budgets = [x.head_budgets for x in kvfold.for_model(model, policy=Auto(168), max_tokens=268, profile=profile).core]
    assert budgets == [(268, 168), (118, 118)]
    assert kvfold.for_model(model, policy=Auto(300), max_tokens=268, profile=profile).policy is None


def test_max_bytes_takes_a_profile_or_makes_one():
    model = tiny()
    with warnings.catch_warnings(action="error", category=UserWarning):
        cache = read(model, prompt(900), None, max_tokens=1000, max_bytes=80_000, profile=calibrated(model))
    assert cache.core[0].head_budgets and 70_000 < cache.nbytes <= 80_000
    for options in ({"policy": Auto(100)}, {"max_tokens": 1000, "max_bytes": 80_000}):
        cache = read(model, prompt(900), None, **options)
        assert cache.core[0].head_budgets and cache.nbytes <= options.get("max_bytes", cache.nbytes)


def test_settings_by_layer(tmp_path):
    model, policies = tiny(num_hidden_layers=4), [None, KeyDiff(70), None, Auto(80)]
    cache = read(model, prompt(100), ["int8", "k4v8"], policy=policies, profile=False)
    assert [x.format.name for x in cache.core] == ["int8", "k4v8"] * 2 and cache.policy == tuple(policies)
    assert [len(heads[0]) for heads in held(cache)] == [100, 70, 100, 80]
    cache.save(tmp_path / "cache")
    assert held(kvfold.load(tmp_path / "cache", model, format=["int8", "k4v8"], policy=policies)) == held(cache)
    sized = read(model, prompt(100), ["int8", "k2v2"], max_tokens=100, max_bytes=10**5)
    assert sized.nbytes <= 10**5
    for options, cause in (
        ({"format": ["int8"] * 3}, "3 formats"),
        ({"policy": []}, "0 policies"),
        ({"format": ["k3v3"]}, "k3v3"),
    ):
        with pytest.raises(CacheError, match=cause):
            kvfold.for_model(model, **options)


def test_a_compiled_model_does_not_store_the_repeat(monkeypatch):
    model = tiny()
    twin = (cache := read(model, prompt(200))).fork()
    kvfold.compress(model, twin, keep=0.5)
    monkeypatch.setattr("kvfold.layer.custom_ops.is_traced", lambda: True)  # its operator, without the wait to compile
    kvfold.compress(model, cache, keep=0.5)
    assert held(cache) == held(twin)


@pytest.mark.parametrize("keep", [0.35, 1])
def test_compressing_again_after_a_crop_keeps_the_positions(keep):
    model = tiny()
    whole = (cache := read(model, prompt(300))).fork()
    kvfold.compress(model, cache, keep=0.5)
    cache.crop(-50)
    kvfold.compress(model, cache, keep=keep)
    for ours, theirs in zip(cache.core, whole.core, strict=True):
        keys, _, positions = ours.read()
        wanted = theirs.read()[0].take_along_dim(positions.clamp(min=0)[..., None], 2)
        assert torch.equal(keys[positions >= 0], wanted[positions >= 0])
    with pytest.raises(CacheError, match="evicted"):
        cache.crop(-40)


def test_a_compressed_static_cache_refuses_before_any_layer_writes():
    model = tiny()
    kvfold.compress(model, cache := read(model, prompt(300), layout=kvfold.Static(300)), keep=0.5)
    first, second = (max(map(len, heads)) for heads in held(cache))
    if first > second:
        cache.core[1].append(*torch.zeros(2, 1, 2, first - second + 1, 16, device=DEVICE))
    before = held(cache)
    with pytest.raises(CacheError, match="capacity of 300"):
        model(prompt(300 - first)["input_ids"], **{CACHE: cache})
    assert held(cache) == before


def test_ids_that_the_model_does_not_know_are_refused(tmp_path):
    model, inputs = tiny(), prompt(100)
    (cache := read(model, inputs)).state.history.crop(0)  # as if written by hand
    cache.save(tmp_path / "cache", inputs["input_ids"] + 50)
    with pytest.raises(CacheError, match="knows 0 to 95"):
        kvfold.compress(model, kvfold.load(tmp_path / "cache", model), keep=0.9)


def test_formats_by_layer_cannot_share_a_pool():
    with pytest.raises(CacheError, match="one format, not int4 and int8"):
        kvfold.for_model(tiny(), ["int8", "int4"], layout=Paged(Pool(9)))
    kvfold.for_model(tiny("gemma2", **MIXED), ["int8", "int4"], layout=Paged(Pool(9)))


def test_a_profile_in_a_static_layout_evicts_from_every_layer():
    model = tiny()
    profile = calibrated(model)
    profile.shares[:] = torch.tensor([2.0, 1.8]), torch.tensor([0.1, 0.1])
    cache = read(model, prompt(300), policy=Auto(100), layout=kvfold.Static(130), profile=profile)
    assert [[len(x) for x in heads] for heads in held(cache)] == [[114, 114], [86, 86]]


def test_a_window_as_long_as_the_context_is_compressed(tmp_path):
    inputs, caches, runs = prompt(200, 150), [], []
    question = asking(inputs)
    for window in (None, 1024):
        model = tiny("phi3", sliding_window=window)
        kvfold.compress(model, cache := read(model, inputs, "int8"), keep=0.5)
        cache.save(tmp_path / "cache")
        caches.append(held(cache))
        runs += [run(model.generate, question, x, new=2) for x in (cache, kvfold.load(tmp_path / "cache", model))]
    assert caches[0] == caches[1]
    for other in runs[1:]:
        assert_same_run(other, runs[0])


@needs_gpu
@pytest.mark.parametrize("way", ["compress", "profile"])
def test_replays_equal_eager_steps_on_uneven_heads(way):
    model, inputs = tiny(dtype=torch.bfloat16), prompt(300, 200)
    options = {"policy": Auto(100), "profile": calibrated(model)} if way == "profile" else {}
    cache, question = read(model, inputs, "int4", **options), asking(inputs)
    if way == "compress":
        kvfold.compress(model, cache, keep=0.5)
    twin = cache.fork()
    ours = run(functools.partial(kvfold.generate, model), question, cache, new=150)
    assert_same_run(ours, run(model.generate, question, twin, new=150), 0)
    assert cache.replays == 148 and cache.captures <= (3 if way == "compress" else 1)


def test_running_out_of_memory_at_the_end_leaves_a_pooled_cache_as_it_was(monkeypatch):
    model, pool, inputs = tiny(), Pool(40, 16), prompt(200)
    cache, twin = (read(model, inputs, layout=Paged(x)) for x in (pool, Pool(40, 16)))
    scores = [torch.rand(1, 2, 200, device=DEVICE) for _ in range(2)]
    monkeypatch.setattr(kvzip, "score", lambda *_: scores)
    for x in (cache, twin):  # a first call reads some things only once
        with pytest.raises(CacheError, match="protected"):
            kvfold.compress(model, x, keep=0.01)
    with RunningOut() as counting:
        kvfold.compress(model, twin, keep=0.5)
    before, free = cache.read(0), pool.free
    for at in range(counting.count - 8, counting.count + 1):
        with pytest.raises(torch.OutOfMemoryError), RunningOut(at):
            kvfold.compress(model, cache, keep=0.5)
        torch.testing.assert_close(cache.read(0), before, atol=0, rtol=0)
        assert pool.free == free
    kvfold.compress(model, cache, keep=0.5)
    torch.testing.assert_close(cache.read(1), twin.read(1), atol=0, rtol=0)
    assert pool.free > free
