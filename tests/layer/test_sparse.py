"""`sparse=`: what is drawn, the attention over it, and the verbs."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvfold
from drawing import chances, check_step, filled
from families import FAMILIES, LATENT
from kvfold import CacheError, Growable, KVLayer, Paged, Pool, Ring, Sparse, Static
from kvfold.layer import PromptChunk, sparse_index
from kvfold.ops.reference.sketching import decode_sketch, sketch_queries
from models import HYBRID, MIXED, assert_same_run, prompt, run, tiny
from oracle import (
    DEVICE,
    FORMATS,
    assert_unchanged,
    captured,
    check_write,
    cut,
    dense,
    needs_gpu,
    relative_error,
    snapshot,
    tokens,
)

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
CAPPED = {"softcap": 3.0, "sink_logits": torch.linspace(-1, 2, 14, device=DEVICE)}
# The interpreter takes seconds for each of these, so without a GPU it runs the first two.
SHAPES = [
    ("int4", Static(2700), {"heads": (4, 1), "dim": 128, "dtype": BF16}, 2600, {}),
    ("fp8", lambda: Paged(Pool(64, 16)), {"heads": (14, 2), "dim": 24, "value_dim": 16}, 300, CAPPED),
    ("int8", Growable(token_major=True), {"heads": (6, 2), "dim": 64, "dtype": F16, "batch": 3}, 900, {}),
    ("k4v2", Static(700), {"heads": (16, 1), "dim": 96, "dtype": BF16}, 600, {}),
    ("k8v4", Growable(), {"heads": (2, 2), "dim": 512, "dtype": BF16}, 400, {}),
    ("plain-int8", Growable(), {"heads": (20, 1), "dim": 256, "dtype": F16}, 400, {}),
    ("exact", Growable(), {"heads": (8, 2), "dim": 80}, 400, {}),
]


@pytest.mark.parametrize("case", range(len(SHAPES)))
def test_a_kernel_draws_as_its_twin_and_attends_as_the_oracle(backend, case):
    if backend == "triton" and DEVICE == "cpu" and case > 1:
        pytest.skip("too slow in the interpreter")
    format, layout, shape, count, options = SHAPES[case]
    layer = filled(count, format, layout() if callable(layout) else layout, 64, shape, backend="reference")
    q, k, v = tokens(1, **shape)
    wanted = chances(layer, q, softcap=options.get("softcap"))
    layer._backend = backend
    found = check_step(layer, q, k, v, **options)
    # A chance that rounding puts across a boundary is an eighth off, and may then change a token's fate.
    assert (found != wanted[..., : found.shape[2]]).sum() <= 0.02 * (wanted > 0).sum()
    assert 0 < (wanted > 0).sum(2).max() < count / 2


@pytest.mark.parametrize("dim", [24, 128, 512])
def test_the_kernel_sketches_as_its_twin_and_a_sketch_gives_the_logits(dim):
    pytest.importorskip("triton")
    (q, k, v), found = tokens(300, heads=(2, 2), dim=dim, batch=2), []
    k[1, 0, 7, 3] = torch.inf
    for backend in ("reference", "triton"):
        (layer := KVLayer(sparse=Sparse(16), backend="reference")).append(k + 1, v)
        layer._backend = backend
        layer.prepare(0)
        found.append([x[:, :, :300] for x in sparse_index.sketch_of(layer.store, 0)[:2]])
    is_finite = found[0][1].isfinite()
    assert torch.equal(found[1][1].isfinite(), is_finite) and (~is_finite).nonzero().tolist() == [[1, 0, 7, 0]]
    assert ((found[0][0] != found[1][0]) & is_finite).double().mean() < 0.002  # a tie may round either way
    torch.testing.assert_close(found[0][1][is_finite], found[1][1][is_finite], rtol=0.01, atol=0)
    whole, unit, shift = sketch_queries(q[:1], sparse_index.sketch_of(layer.store, 0).stats[:1])
    estimates = whole @ decode_sketch(found[1][0][:1]).mT * found[1][1][:1].mT * unit + shift
    assert relative_error(estimates, q[:1] @ (k[:1] + 1).mT) < 0.3  # 2 bits leave 0.36 of the centred half


@settings(max_examples=20)
@given(
    st.sampled_from(FORMATS),
    st.sampled_from(["static", "growable", "paged", "evicting"]),
    st.lists(st.integers(0, 260), min_size=1, max_size=3),
    st.lists(st.sampled_from(["step", "masked", "write", "crop", "reorder", "fork"]), max_size=4),
)
def test_any_mix_of_steps_and_verbs_attends_as_the_oracle(format, layout, lengths, actions):
    torch.manual_seed(0)
    layouts = {"static": Static(700), "paged": Paged(Pool(400, 16))}
    valid = torch.arange(260, device=DEVICE) < torch.tensor([260, *lengths], device=DEVICE)[:, None]
    shape, policy = {"batch": len(valid)}, kvfold.KeyDiff(200) if layout == "evicting" else None
    layer = filled(260, format, layouts.get(layout), 16, shape, valid, policy=policy)
    for action in [*actions, "step"]:
        if action in ("step", "masked"):
            mask = torch.arange(len(valid), device=DEVICE)[:, None] != 1 if action == "masked" else None
            check_step(layer, *tokens(1, **shape), mask)
        elif action == "write" and policy is None:
            check_write(layer, *tokens(70, **shape))
        elif action == "crop":
            layer.crop(-min(5 if policy else 50, max(layer.lengths) - 1))
        elif action == "reorder":
            layer.reorder([len(valid) - 1, *[0] * len(lengths)])
        elif action == "fork":
            layer = layer.fork()


def test_the_drawn_tokens_stand_for_all_and_are_about_the_budget():
    layer, (q, _, _) = filled(3000, budget=150), tokens(1)
    draws = torch.stack([chances(layer, q, seed=seed) for seed in range(40)])
    weights = (q[:, ::2].double() @ layer.read()[0].double().mT / 4).exp()[:, :, 0, 4:-64]
    sums = (torch.where(draws > 0, 1 / draws, 0)[..., 4 : 3000 - 64] * weights).sum(3) / weights.sum(2)
    # One draw's sum is within about a tenth, so the mean of 40 is within 2%. The heaviest 150 alone have under half.
    assert (sums.mean(0) - 1).abs().max() < 0.05 and sums.std(0).min() > 0.01
    assert ((draws > 0).sum(3).float().mean(0) / 150 - 1).abs().max() < 0.15


def test_a_heavy_token_is_always_read_wherever_it_lies():
    q, k, v = tokens(1501, heads=(1, 1), dim=64)
    needles = torch.arange(10, 1400, 97)
    k[0, 0, needles] = 2 * q[0, 0, -1] + 0.1 * k[0, 0, needles]
    layer = KVLayer("int4", sparse=Sparse(64))
    layer.append(k[:, :, :-1], v[:, :, :-1])
    assert (chances(layer, q[:, :, -1:])[0, 0, needles] == 1).all()


@pytest.mark.parametrize("pairs", [0, 8, 32])
def test_a_token_is_found_through_channels_that_are_weak_on_average(pairs):
    """As in a head that retrieves: most queries use the strong half, and the question only the weak one."""
    q, k, v = tokens(1501, heads=(1, 1), dim=64)
    is_weak = torch.arange(64, device=DEVICE) % 32 >= 16
    question, needles = q[:, :, -1:] * is_weak * 2, torch.arange(10, 1400, 97)
    q, k = (x * torch.where(is_weak, 0.7, 1.0) for x in (q, k))
    k[0, 0, needles] += 0.6 * question[0, 0, 0]
    layer = KVLayer("int4", sparse=Sparse(64), rotary=kvfold.Rotary([1e-4] * pairs))
    layer.append(k[:, :, :-1], v[:, :, :-1], q=q[:, :, :-1])
    assert (chances(layer, question)[0, 0, needles] == 1).all()


def test_the_automatic_budget_follows_each_sequences_length(backend, monkeypatch):
    monkeypatch.setattr("kvfold.layer.sparse_config.AUTO_BUDGET", 16)
    monkeypatch.setattr("kvfold.layer.sparse_config.AUTO_SHIFT", 3)
    monkeypatch.setattr(sparse_index, "_pays", lambda store, lengths: True)
    valid = torch.arange(1100, device=DEVICE) < torch.tensor([[1100], [400]], device=DEVICE)
    layer = filled(1100, budget=None, shape={"batch": 2, "heads": (2, 1)}, valid=valid, backend="reference")
    layer.prepare(0)
    layer._backend = backend
    found = check_step(layer, *tokens(1, batch=2, heads=(2, 1)))
    for row, budget in zip(found, (16 + 1032 // 8, 16 + 332 // 8), strict=True):
        assert int((row > 0).sum()) == pytest.approx(budget, rel=0.3)


def test_an_automatic_layer_is_dense_until_drawing_pays_and_then_asks_for_a_new_graph(monkeypatch):
    monkeypatch.setattr("kvfold.layer.sparse_config.AUTO_BUDGET", 16)
    for name in ("CPU_COSTS", "GPU_COSTS"):  # so that it pays from between 300 and 900 tokens
        monkeypatch.setattr(sparse_index, name, sparse_index.Costs(1, 1, 0, 12_000))
    auto, plain = (KVLayer("int4", Static(1000), sparse=x) for x in (Sparse(), None))
    first, second, step = tokens(300), tokens(600), tokens(1)
    for layer in (auto, plain):
        layer(*first)
    assert not auto.prepare(0) and torch.equal(auto(*step), plain(*step)) and auto.sparse_budget is None
    auto(*second)
    assert auto.prepare(0) and 0 < (check_step(auto, *step) > 0).sum(2).max() < 100
    assert auto.sparse_budget == 16 + 902 // 64
    auto.crop(-600)
    assert auto.prepare(0) and auto.sparse_budget is None
    check_write(auto, *step)


def test_a_prompts_token_is_no_sparse_step():
    layer, step = filled(400), tokens(1)
    keys, values = (torch.cat(pair, 2) for pair in zip(layer.read()[:2], step[1:], strict=True))
    found = layer.attend_eagerly(*step, None, None, None, None, True, PromptChunk())
    assert relative_error(found, dense(step[0], keys, values)) < 1e-4


@pytest.mark.parametrize("backend", ["reference", "numba" if DEVICE == "cpu" else "triton"])
def test_on_a_trained_models_tensors_draws_average_out_where_the_heaviest_tokens_alone_do_not(backend):
    """Even though those are chosen by their true weights. A layer's index seeds its draws."""
    (q, k, v), frequencies = captured()
    layers = [
        KVLayer("int8", sparse=Sparse(32), rotary=kvfold.Rotary(frequencies), backend=backend, index=n)
        for n in range(16)
    ]
    for layer in layers:
        layer.append(*cut((k, v), 0, 440), q=q[:, :, :440])
    ours, top, wanted = [], [], dense(q[:, :, 440:], k, v)
    for at in range(440, 448):
        check_step(layers[0].fork(), *(step := cut((q, k, v), at, at + 1)))
        ours.append(torch.stack([layer(*step) for layer in layers]).double().mean(0))
        weights = (q[:, :, at].unflatten(1, (2, 3)).double() @ k[:, :, : at + 1].double().mT / 8).softmax(3)
        kept = torch.ones_like(weights[:, :, :1])
        kept[..., 4 : at - 64] = 0
        kept.scatter_(3, 4 + weights.sum(2, keepdim=True)[..., 4 : at - 64].topk(32).indices, 1)
        top.append((weights * kept / (weights * kept).sum(3, keepdim=True) @ v[:, :, : at + 1].double()).flatten(1, 2))
    assert relative_error(torch.cat(ours, 2), wanted) < relative_error(torch.stack(top, 2), wanted) / 2


def test_a_short_sequence_and_a_longer_write_read_every_token(backend):
    layer = filled(120, layout=Static(400), shape={"heads": (2, 1)}, backend="reference")
    layer._backend = backend
    check_write(layer, *tokens(1, heads=(2, 1)))
    layer._backend = "reference"
    for count in (100, 2):
        check_write(layer, *tokens(count, heads=(2, 1)))


def test_a_sequence_draws_alike_however_it_came_to_its_length(tmp_path):
    """Stepping crosses milestones, and sketches its tokens a few at a time."""
    q, k, v = tokens(420, batch=2)
    valid = torch.arange(420, device=DEVICE) >= torch.tensor([[0], [50]], device=DEVICE)
    stepped, alone = (KVLayer("int4", sparse=Sparse(16), index=0) for _ in range(2))
    stepped(*cut((q, k, v), 0, 150), valid[:, :150])
    alone(*(x[1:] for x in cut((q, k, v), 50, 150)))
    for at in range(150, 400):
        stepped(*cut((q, k, v), at, at + 1))
    alone.append(k[1:, :, 150:400], v[1:, :, 150:400])
    kvfold.Cache([stepped]).save(tmp_path / "cache")
    loaded, fork = kvfold.load(tmp_path / "cache", device=DEVICE)[0], stepped.fork()
    assert loaded.sparse == Sparse(16)
    assert torch.equal(chances(alone, q[1:, :, :1])[0, :, :350], chances(stepped, q[:, :, :1])[1, :, :350])
    for at in range(400, 420):
        first, *others = (x(*cut((q, k, v), at, at + 1)) for x in (stepped, loaded, fork))
        assert all(torch.equal(first, x) for x in others)


@pytest.mark.parametrize("change", ["crop", "reset", "convert", "join"])
def test_a_sketch_does_not_outlive_its_tokens(change, tmp_path):
    layer, step = filled(400, layout=Static(800), index=0), tokens(1)
    layer(*step)
    if change == "crop":
        layer.crop(-200)
    elif change == "reset":
        layer.reset()
    elif change == "convert":
        kvfold.convert(layer, "k4v2", Growable())
    else:
        layer.join(filled(250, layout=Static(800)))
    shape = {"batch": 1 + (change == "join")}
    layer.append(*(3 + 5 * x for x in tokens(200 if change != "reset" else 401, **shape)[1:]))
    kvfold.Cache([layer]).save(tmp_path / "cache")
    step = tokens(1, **shape)
    assert torch.equal(layer(*step), kvfold.load(tmp_path / "cache", device=DEVICE)[0](*step))


def test_dead_slots_change_nothing_and_a_live_nan_shows():
    layer, step = filled(300, layout=Static(512)), tokens(1)
    layer.prepare(0)
    twin = layer.fork()
    for name in ("key_scales", "value_scales", "sketch_scales"):
        twin.store.tensors[name][:, :, 300:] = torch.nan
    assert torch.equal(layer(*step), twin(*step))
    _, k, v = tokens(100)
    k[0, 0, 5, 3] = torch.nan
    layer.append(k, v)
    assert layer(*step).isnan().any(3)[0, :, 0].tolist() == [True, True, False, False]


def test_a_nan_shows_in_a_weak_channel():
    _, k, v = tokens(600, dim=64)
    k[..., 3::32] *= 0.01
    k[0, 0, 100, 3] = torch.nan
    (layer := KVLayer("exact", sparse=Sparse(16))).append(k, v)
    assert layer(*tokens(1, dim=64)).isnan().any(3)[0, :, 0].tolist() == [True, True, False, False]


def test_the_default_dtype_changes_nothing():
    layer, step = filled(300, backend="reference"), tokens(1)
    wanted = layer.fork()(*step)
    torch.set_default_dtype(BF16)
    try:
        assert torch.equal(layer(*step), wanted)
    finally:
        torch.set_default_dtype(F32)


def test_the_sketch_is_counted_and_is_a_quarter_of_int4():
    plain, sparse = (KVLayer("int4", Static(8192), sparse=x) for x in (None, Sparse(64)))
    for layer in (plain, sparse):
        layer.allocate(1, 2, 128, dtype=BF16, device=DEVICE)
    assert sparse.nbytes - plain.nbytes == 2 * (8192 * 34 + 2 * 128 * 4 + 8)
    assert sparse.device_nbytes == (sparse.nbytes if DEVICE == "cuda" else 0)


def test_bad_settings_are_refused():
    for make, words in [
        (lambda: Sparse(15), "at least 16"),
        (lambda: Sparse(10**30), "at most"),
        (lambda: Sparse(0.1), "whole number"),
        (lambda: KVLayer("int4", sparse=2048), "kvfold.Sparse"),
        (lambda: KVLayer("int4", Ring(64), sparse=Sparse()), "keeps a window"),
        (lambda: KVLayer("int4", Static(2**24 + 1), sparse=Sparse()).allocate(1, 1, 16, device="meta"), "16,777,216"),
        (lambda: filled(9)(*tokens(1, heads=(66, 2))), "up to 32 query heads"),
        (lambda: kvfold.for_model(tiny("deepseek_v3", **LATENT), sparse=Sparse()), "latent"),
        (lambda: filled(9).join(filled(9, budget=99)), "same sparse"),
    ]:
        with pytest.raises(CacheError, match=words):
            make()
    before = snapshot(layer := filled(300))
    with pytest.raises(CacheError, match="keeps a window"):
        kvfold.convert(layer, layout=Ring(64))
    with pytest.raises(CacheError, match="multiple"):
        layer(*tokens(1, heads=(3, 2)))
    assert_unchanged(layer, before)


def test_an_interrupted_rebuild_loses_nothing(monkeypatch):
    layer, step = filled(400), tokens(1)
    wanted = layer.fork()(*step)
    for owner, name in ((sparse_index, "fit_sketch"), (layer.operations, "encode_sketch")):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(owner, name, lambda *_: 1 / 0)
            layer(*step)
    assert torch.equal(layer(*step), wanted)


def test_gradients_reach_the_queries():
    layer, (q, k, v) = filled(300, backend="reference"), tokens(1)
    layer(q.requires_grad_(), k, v).sum().backward()
    assert q.grad.isfinite().all() and q.grad.abs().min() > 0


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_a_model_generates_alike_through_the_switch_its_prefixes_and_a_file(options, tmp_path):
    model, inputs = tiny("gemma2", **MIXED, attn_logit_softcapping=5.0), prompt(*[200, 150][: 2 - len(options)])
    make = lambda **more: kvfold.for_model(model, "int8", **more)  # noqa: E731
    wanted = run(model.generate, inputs, cache := make(sparse=Sparse(16)), 6, **options)
    assert [layer.sparse for layer in cache.core] == [None, Sparse(16)] and "Sparse(budget=16)" in repr(cache)
    whole = run(model.generate, inputs, make(), 6, **options)
    assert torch.equal(whole.logits[0], wanted.logits[0]) and not torch.allclose(whole.logits[1], wanted.logits[1])
    with kvfold.enable(model, "int8", sparse=Sparse(16)) as switch:
        for _ in range(2):
            assert_same_run(run(model.generate, inputs, new=6, **options), wanted)
        assert switch.last.sparse == Sparse(16)
    cache.save(tmp_path / "cache")
    ids = wanted.sequences[:1, -1:].expand(2, 1)
    step = {
        "attention_mask": torch.ones(2, 206, device=DEVICE)
        if options
        else torch.cat([inputs["attention_mask"], torch.ones_like(ids).expand(2, 6)], 1)
    }
    with torch.no_grad():
        ours, theirs = (
            model(ids, **step, past_key_values=x).logits for x in (cache, kvfold.load(tmp_path / "cache", model))
        )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(("family", "changes"), [("gemma4_text", FAMILIES["gemma4_text"]), ("qwen3_next", HYBRID)])
def test_layers_that_share_keys_or_recur_read_all_within_a_large_budget(family, changes):
    """The capacity is large enough that the steps take the sparse kernels."""
    model, inputs = tiny(family, **changes), prompt(150, 90)
    wanted = run(model.generate, inputs, kvfold.for_model(model, "int8"), 4)
    assert_same_run(
        run(model.generate, inputs, kvfold.for_model(model, "int8", max_tokens=999, sparse=Sparse(99)), 4), wanted
    )


def test_a_stored_prefix_is_sketched_again():
    model, inputs = tiny(), prompt(300)
    with kvfold.enable(model, "int8", sparse=Sparse(16), prefix_cache="10MB") as switch:
        runs = [run(model.generate, x, new=4) for x in (inputs, inputs, prompt(300), inputs)]
        assert switch.last.reused_tokens == 299
    assert_same_run(runs[3], runs[1])


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("gemma2", MIXED), ("qwen3_next", HYBRID)])
def test_a_prompt_that_is_all_cached_is_still_read_whole(family, changes):
    model, inputs = tiny(family, **changes), prompt(300)
    cache, generate = kvfold.for_model(model, "exact", sparse=Sparse(16)), lambda **x: kvfold.generate(model, **x)
    cold = run(generate, inputs, cache, 1)
    assert_same_run(run(generate, inputs, cache, 1), cold)
    with kvfold.enable(model, "exact", sparse=Sparse(16), prefix_cache="10MB") as switch:
        for _ in range(2):
            assert_same_run(run(model.generate, inputs, new=1), cold)
        assert switch.last.reused_tokens == 299


@torch.no_grad()
def test_a_window_as_long_as_the_context_is_not_passed(tmp_path):
    model = tiny("mistral", sliding_window=64, max_position_embeddings=64)
    model(**prompt(64), past_key_values=(cache := kvfold.for_model(model, sparse=Sparse(16))))
    cache.save(tmp_path / "cache")
    for x in (cache, cache.fork(), kvfold.load(tmp_path / "cache", model)):
        with pytest.raises(CacheError, match="window of 64"):
            model(prompt(1)["input_ids"], past_key_values=x)
        assert x.get_seq_length() == 64


@torch.no_grad()
def test_a_compressed_cache_draws_from_what_is_left():
    model = tiny()
    model(prompt(900)["input_ids"], past_key_values=(cache := kvfold.for_model(model, "int8", sparse=Sparse(16))))
    model(prompt(1)["input_ids"], past_key_values=cache)
    kvfold.compress(model, cache, max_bytes=(most := cache.nbytes * 3 // 4))
    assert cache.nbytes <= most
    assert any(((found := check_step(layer, *tokens(1))) > 0).logical_and(found < 1).any() for layer in cache.core)


@needs_gpu
@pytest.mark.parametrize("offload", [False, True])
def test_replays_equal_eager_steps_and_no_step_waits(offload):
    """From a sequence that is read whole, past milestones."""
    shape = {"heads": (8, 2), "dim": 128, "dtype": BF16, "batch": 2}
    eager = filled(120, layout=Static(512), shape=shape, offload=offload)
    layer, step, graph = copy.deepcopy(eager), tokens(1, **shape), torch.cuda.CUDAGraph()
    layer.fork()(*step)
    with torch.cuda.graph(graph):
        out = layer(*step)
    for _ in range(300):
        for x, new in zip(step, tokens(1, **shape), strict=True):
            x.copy_(new)
        assert not layer.prepare()
        graph.replay()
        torch.cuda.set_sync_debug_mode("default" if eager.store.added >= eager.store.refit_at else "error")
        try:
            wanted = eager(*step)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(out, wanted)


@needs_gpu
@pytest.mark.parametrize("offload", [False, True])
def test_generate_replays_sparse_steps(offload):
    model, inputs = tiny(), prompt(200, 170)
    caches = [kvfold.for_model(model, "int8", sparse=Sparse(16), offload=x) for x in (False, offload)]
    wanted = run(model.generate, inputs, caches[0], 150)
    assert_same_run(run(lambda **x: kvfold.generate(model, **x), inputs, caches[1], 150), wanted, 1e-2)
    assert caches[1].replays > 140
