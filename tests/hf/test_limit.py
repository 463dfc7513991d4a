"""`max_bytes` alone: each call takes the most faithful setting that fits, and a conversation moves to the next."""

import functools
import gc
import itertools
import pickle
import re
import weakref

import pytest
import torch

import kvfold
from drawing import pin_nothing
from families import deepseek
from kvfold import Auto, CacheError, Sparse, SparsePrefill
from kvfold.hf import memory, planner
from kvfold.hf.cache.step_state import StepState
from kvfold.hf.compression import kvzip
from kvfold.layer import conversion
from models import HYBRID, MIXED, assert_same_run, kl, prompt, run, tiny
from oracle import DEVICE, needs_gpu

# Numba would compile its kernels for every format.
QUICK = {"backend": "reference", "offload": False}
LIMIT = 100_000


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("kvfold.hf.compression.calibration.TOKENS", 200)
    with torch.no_grad():
        yield


def setting_of(cache):
    return cache.format.name + " evicting" * bool(cache.policy) + " offloaded" * cache.core[0].offload


def held_bytes(cache):
    return cache.nbytes - sum(layer.store.host_nbytes for layer in cache.core)


def longer(output, tokens):
    ids = torch.cat([output.sequences, prompt(*[tokens] * len(output.sequences))["input_ids"]], 1)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def test_each_call_takes_the_most_faithful_setting_that_holds_it(caplog):
    model, chosen = tiny(), []
    switch = kvfold.enable(model, max_bytes="100kB", **QUICK)
    for length in (100, 300, 420, 600, 1000, 100):
        inputs = prompt(length)
        ours, last = run(model.generate, inputs, new=4), switch.last
        assert last.nbytes <= LIMIT and f"chose {last.format.name}" in "".join(caplog.messages[-2:])
        chosen.append(setting_of(last))
        given = kvfold.for_model(model, last.format, last.policy, backend="reference")
        assert_same_run(ours, run(model.generate, inputs, given, new=4))
    assert chosen == ["exact", "int8", "k8v4", "int4", "int4 evicting", "exact"]


def test_the_answer_counts_and_no_setting_before_the_chosen_one_would_do():
    model, inputs = tiny(), prompt(150)
    for new, wanted in ((40, "exact"), (50, "int8")):
        run(model.generate, inputs, cache := kvfold.for_model(model, max_bytes=LIMIT, **QUICK), new=new)
        assert (cache.format.name, cache.nbytes <= LIMIT) == (wanted, True)
    assert 190 * 512 < LIMIT < 200 * 512


@pytest.mark.parametrize(
    ("way", "family", "changes"),
    [("own cache", "llama", {}), ("prefix store", "gemma2", MIXED), ("prefix store", "qwen3_next", HYBRID)],
)
def test_a_conversation_keeps_its_tokens_as_it_moves(way, family, changes):
    model, limit, inputs, chosen = tiny(family, **changes), LIMIT if family == "llama" else 70_000, prompt(90), []
    stock = functools.partial(type(model).generate, model)
    switch = kvfold.enable(model, max_bytes=limit, prefix_cache="9MB", **QUICK)
    own = kvfold.for_model(model, max_bytes=limit, **QUICK) if way == "own cache" else None
    for turn, more in enumerate((200, 330, 1)):
        ours = run(model.generate, inputs, own, new=2)
        assert switch.last.nbytes <= limit and kl(ours.logits[0], run(stock, inputs, new=1).logits[0]) < 0.1
        assert switch.last.reused_tokens == (0, 91, 293)[turn]
        chosen.append(switch.last.format.name)
        inputs = longer(ours, more)
    assert chosen[0] == "exact" != chosen[1] and chosen == sorted(chosen, key=planner.FORMATS.index)


@pytest.mark.parametrize("profile", [None, False])
def test_a_conversation_goes_on_evicting_with_every_head_in_order(profile):
    model, inputs, budgets = tiny(max_position_embeddings=4096), prompt(600), []
    cache = kvfold.for_model(model, max_bytes=LIMIT, profile=profile, **QUICK)
    for more in (500, 1500, 1):
        before = cache.get_seq_length()
        inputs = longer(run(functools.partial(kvfold.generate, model), inputs, cache, new=2), more)
        assert cache.nbytes <= LIMIT and cache.reused_tokens == before
        budgets.append(cache.policy and cache.policy.budget)
        for row in (x[x >= 0] for layer in cache.core for x in layer.read()[2][0]):
            assert (row.diff() > 0).all() and row[3] == 3 and row[-64] == cache.get_seq_length() - 64
    assert budgets[0] is None and budgets[1] >= budgets[2] and bool(cache.core[0].head_budgets) == (profile is None)


ROLLING = {"max_bytes": 180_000, **QUICK}  # about 1,500 tokens in int4


@pytest.fixture
def sizes(monkeypatch):
    """A model, and the bytes of its cache's layers after each write."""
    seen, count = [], StepState.count_write

    def watched(state, *args):
        count(state, *args)
        seen.extend([sum(x.nbytes for x in state.layers)] * (state.chooser is not None))

    monkeypatch.setattr(StepState, "count_write", watched)
    return tiny(max_position_embeddings=8192), seen


@pytest.mark.parametrize("way", ["own cache", "prefix store", "model.generate"])
def test_a_long_prompt_is_compressed_as_it_is_read(way, sizes, monkeypatch, caplog):
    (model, seen), inputs, scored = sizes, prompt(2600), []
    score = kvzip.score
    monkeypatch.setattr(kvzip, "score", lambda *args: scored.append((args[5], args[2].shape[1])) or score(*args))
    switch = kvfold.enable(model, prefix_cache="9MB", **ROLLING)
    own = None if way == "prefix store" else kvfold.for_model(model, **ROLLING)
    output = run(
        type(model).generate.__get__(model) if way == "model.generate" else model.generate, inputs, own, new=30
    )
    cache = own or switch.last
    assert "int4, compressed" in repr(cache) and "compressed as it is read" in caplog.text
    assert 0.85 * 180_000 < max(seen) <= 180_000
    # Each token is scored once, but for the newest of each time, which stayed unscored.
    assert scored[0][0] == 0 and all(0 <= before[1] - after[0] < 128 for before, after in itertools.pairwise(scored))
    early, late = torch.histc(torch.cat([x.read()[2].flatten() for x in cache.core]).float(), 2, 0, 2400).tolist()
    assert 0.6 < early / late < 1.4 and early > 0.3 * 4 * 1200
    if way != "model.generate":
        run(model.generate, longer(output, 700), own, new=3)
        assert (switch.last.reused_tokens, switch.last.policy, max(seen) <= 180_000) == (2629, None, True)


def test_a_compressed_document_takes_a_question_without_being_scored_again(sizes, monkeypatch, tmp_path):
    model, seen = sizes
    output = run(model.generate, prompt(2600), cache := kvfold.for_model(model, **ROLLING), new=1)
    cache.save(tmp_path / "cache")
    monkeypatch.delattr(kvzip, "score")
    for other in (cache.fork(), kvfold.load(tmp_path / "cache", model, backend="reference")):
        run(model.generate, longer(output, 40), other, new=40, stopping_criteria=[lambda x, _: x[:, 0] > 0])
        assert (other.reused_tokens, other.policy, max(seen) <= 180_000) == (2600, None, True)


def test_the_models_own_generate_cuts_a_later_prompt_too(sizes):
    model, seen = sizes
    output = run(model.generate, prompt(100), cache := kvfold.for_model(model, **ROLLING), new=2)
    run(model.generate, longer(output, 1700), cache, new=2)
    assert "int4, compressed" in repr(cache) and cache.reused_tokens == 101 and max(seen) <= 180_000


@pytest.mark.filterwarnings("ignore:kvfold's kernels do not cover")
@pytest.mark.parametrize(
    ("family", "most", "given"), [("bloom", 360_000, {}), ("llama", 240_000, {"sparse": Sparse()})]
)
def test_what_must_keep_every_token_is_not_compressed(family, most, given):
    model = tiny(family, max_position_embeddings=4096)
    run(model.generate, prompt(1600), cache := kvfold.for_model(model, max_bytes=most, **given, **QUICK), new=1)
    assert cache.format.name == "k4v2" and cache.nbytes <= most and not cache.core[0].is_compressed


def test_a_compressed_prompt_has_the_keys_of_its_positions_in_every_row():
    model, inputs = tiny(num_hidden_layers=1, max_position_embeddings=4096), prompt(2000, 1700)
    caches = kvfold.for_model(model, "exact", max_bytes=700_000, **QUICK), kvfold.for_model(model, "exact", **QUICK)
    for cache in caches:
        run(functools.partial(kvfold.generate, model), inputs, cache, new=1)
    (keys, _, positions), whole = caches[0].read(0), caches[1].read(0)[0]
    assert "compressed" in repr(caches[0]) and caches[0].nbytes <= 700_000 and caches[0].core[0].lengths == [2000, 1700]
    wanted = whole.take_along_dim(positions.clamp(min=0)[..., None], 2) * (positions >= 0)[..., None]
    torch.testing.assert_close(keys, wanted, atol=1e-4, rtol=1e-4)


def test_compressing_comes_before_values_of_two_bits(sizes):
    (model, _), inputs = sizes, prompt(1600)
    for profile, wanted in ((None, "int4, compressed"), (False, "k4v2")):
        run(model.generate, inputs, cache := kvfold.for_model(model, profile=profile, **ROLLING), new=1)
        assert wanted in repr(cache)


def test_a_hybrids_batch_of_beams_is_compressed_within_the_limit_and_reused():
    model = tiny("gemma2", max_position_embeddings=4096, **MIXED)
    switch, inputs = kvfold.enable(model, max_bytes=220_000, prefix_cache="9MB", **QUICK), prompt(1900)
    for reused in (0, 1800):
        output = run(model.generate, inputs, new=3, num_beams=2)
        assert (
            "compressed" in repr(switch.last) and switch.last.nbytes <= 220_000 and switch.last.reused_tokens >= reused
        )
        inputs = longer(output, 300)


def test_what_cannot_be_compressed_as_it_is_read_is_evicted(sizes):
    model, seen = sizes
    switch, ids = kvfold.enable(model, **ROLLING), prompt(2200)["input_ids"]
    for inputs, options in (
        ({"input_ids": ids}, {"output_hidden_states": True}),  # which takes one pass
        ({"inputs_embeds": model.get_input_embeddings()(ids)}, {}),
        ({"input_ids": ids[:, :200]}, {"stopping_criteria": [lambda x, _: x[:, 0] > 0], "new": 5000}),
    ):
        run(model.generate, inputs, **{"new": 2} | options)
        assert switch.last.core[0].head_budgets and max(seen) <= 180_000


@pytest.mark.parametrize("first", [None, Auto(150), "cropped", "compressed"])
@pytest.mark.parametrize("budgets", [None, (68, 120)])
def test_tokens_that_move_to_a_policy_keep_their_keys_and_positions(first, budgets):
    model, ids = tiny(num_hidden_layers=1), prompt(300, 300)["input_ids"]
    policy = None if first in (None, "compressed") else Auto(150)
    model(ids, past_key_values=(cache := kvfold.for_model(model, "exact", policy, profile=False, **QUICK)))
    if first == "cropped":
        cache.crop(-50)
    elif first == "compressed":
        kvfold.compress(model, cache, keep=0.6)
    old, length = cache.core[0], cache.get_seq_length()
    new = kvfold.KVLayer("exact", policy=Auto(100), head_budgets=budgets, rotary=old.rotary, backend="reference")
    conversion.move_tokens(old, new)
    conversion.become(old, new)
    model(ids, past_key_values=(whole := kvfold.for_model(model, "exact", **QUICK)))
    for step in range(2):  # the second time, the policy has evicted by itself too
        keys, values, positions = old.read()
        counts = (positions >= 0).sum(2).cpu()
        assert (counts <= torch.tensor(budgets or 100)).all() and counts.max() > 40 and old.lengths == [length] * 2
        for ours, theirs in zip((keys, values), whole.core[0].read(), strict=False):
            wanted = theirs.take_along_dim(positions.clamp(min=0)[..., None], 2) * (positions >= 0)[..., None]
            torch.testing.assert_close(ours, wanted)
        if not step:
            more = ids[:, length : length + 5] if first == "cropped" else ids[:, :5]
            model(more, past_key_values=cache)
            model(more, past_key_values=whole)
            length += 5


def test_a_document_in_any_setting_that_fits_seeds_the_store():
    model, ids = tiny(), prompt(450)["input_ids"]
    model(ids[:, :300], past_key_values=(document := kvfold.for_model(model, "int8", backend="reference")))
    switch = kvfold.enable(model, max_bytes=LIMIT, prefix_cache="1MB", **QUICK)
    switch.seed(document)
    for length, reused, format in ((320, 300, "int8"), (450, 320, "k8v4"), (450, 449, "k8v4"), (150, 0, "exact")):
        model.generate(ids[:, :length], max_new_tokens=1)
        assert (switch.last.reused_tokens, switch.last.format.name) == (reused, format)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_prompt_that_misses_its_seeded_document_hears_where():
    model, ids = tiny(), prompt(220)["input_ids"]
    model(ids[:, :200], past_key_values=(document := kvfold.for_model(model, "int8", backend="reference")))
    switch = kvfold.enable(model, "int8", prefix_cache="1MB", **QUICK)
    switch.seed(document)
    for other in (ids, ids[:, :50], prompt(220)["input_ids"]):
        model.generate(other, max_new_tokens=1)
    with pytest.warns(UserWarning, match="seeded cache at token 30, so 170"):
        model.generate(torch.cat([ids[:, :30], ids[:, :2] * 0 + 91, ids[:, 31:]], 1), max_new_tokens=1)


def test_compress_names_what_to_change_if_memory_runs_out(monkeypatch):
    model = tiny()
    model(prompt(200)["input_ids"], past_key_values=(cache := kvfold.for_model(model, **QUICK)))
    monkeypatch.setattr("kvfold.layer.compression.plan_compression", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(CacheError, match="Keep less"):
        kvfold.compress(model, cache, keep=0.5)
    assert cache.read(0)[2].shape[2] == 200


def test_direct_calls_move_the_cache_too():
    model, ids, chosen = tiny(), prompt(1000)["input_ids"], []
    cache = kvfold.for_model(model, max_bytes=LIMIT, **QUICK)
    for part in [ids[:, :190], *ids[:, 190:200].split(1, 1), *ids[:, 200:].split(200, 1)]:
        model(part, past_key_values=cache)
        assert cache.nbytes <= LIMIT
        chosen.append(setting_of(cache))
    assert [chosen[i] for i in (0, 10, -1)] == ["exact", "int8", "int4 evicting"] and cache.core[0].head_budgets
    cache.reset()
    model(ids[:, :9], past_key_values=cache)
    assert setting_of(cache) == "exact"


@pytest.mark.parametrize("length", [40, 90, 600])
def test_beams_and_padded_rows_count(length):
    model = tiny()
    switch = kvfold.enable(model, max_bytes=300_000, prefix_cache="1MB", **QUICK)
    start = prompt(length)
    run(model.generate, start, new=2)
    inputs = {name: x.repeat(2, 1) for name, x in start.items()}
    inputs["attention_mask"][1, :5] = 0
    for rows in (start, inputs):
        run(model.generate, rows, new=20, num_beams=3)
        assert switch.last.nbytes <= 300_000 and switch.last.batch == 3 * len(rows["input_ids"])


def test_what_cannot_fit_is_refused_before_any_work_with_the_least_limit():
    model, inputs, passes = tiny(), prompt(500), []
    cache = kvfold.for_model(model, max_bytes=15_000, **QUICK)
    run(model.generate, prompt(10), cache, new=2)
    hook = model.model.register_forward_pre_hook(lambda *_: passes.append(1))
    with pytest.raises(CacheError, match="least limit") as refusal:
        run(functools.partial(kvfold.generate, model), inputs, cache, new=2)
    assert (passes, cache.get_seq_length()) == ([], 11)
    hook.remove()
    least = int(re.search(r"takes ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    run(model.generate, inputs, cache := kvfold.for_model(model, max_bytes=least, **QUICK), new=2)
    assert cache.nbytes <= least
    with pytest.raises(CacheError, match="least limit"):
        run(model.generate, inputs, kvfold.for_model(model, max_bytes=least - 1, **QUICK), new=2)


def test_what_is_given_stays():
    model, inputs = tiny(), prompt(900)
    for given, wanted in (
        ({"format": "int8"}, "int8, Auto"),
        ({"policy": kvfold.KeyDiff(200)}, "int8, KeyDiff(budget=200"),
        ({"window": 100}, "exact, 901"),
        ({"prefill": SparsePrefill(256)}, "SparsePrefill(budget=256)"),
    ):
        run(model.generate, inputs, cache := kvfold.for_model(model, max_bytes=LIMIT, **given, **QUICK), new=2)
        assert wanted in repr(cache) and cache.nbytes <= LIMIT
    with pytest.raises(CacheError, match="Pass the format to for_model"):
        kvfold.convert(cache, "int8")


def test_a_latent_cache_packs_and_then_refuses():
    model = deepseek()
    cache = kvfold.for_model(model, max_bytes=50_000, **QUICK)
    output = run(model.generate, prompt(20), cache, new=2)
    fitting = 50_000 // (cache.nbytes // cache.core[0].capacity)
    run(model.generate, longer(output, fitting), cache, new=2)
    assert (cache.format.name, cache.reused_tokens, cache.nbytes <= 50_000) == ("fp8", 21, True)
    with pytest.raises(CacheError, match="The smallest, fp8"):
        run(model.generate, prompt(20), cache, new=9000)


def test_it_offloads_before_it_loses_tokens_if_the_host_has_room(monkeypatch):
    pin_nothing(monkeypatch)
    monkeypatch.setattr(planner, "LEAST_OFFLOADED", 100)
    monkeypatch.setattr("kvfold.layer.sparse_config.AUTO_BUDGET", 16)
    model, inputs = tiny(head_dim=64, num_hidden_layers=1), prompt(500)
    for host, wanted in ((10**6, "int4 offloaded"), (10**4, "int4 evicting")):
        monkeypatch.setattr(memory, "spare_host_bytes", lambda _, host=host: host)
        cache = kvfold.for_model(model, max_bytes=170_000, profile=False, backend="reference")
        run(model.generate, longer(run(model.generate, inputs, cache, new=2), 450), cache, new=3)
        assert (setting_of(cache), cache.reused_tokens, held_bytes(cache) <= 170_000) == (wanted, 501, True)
        assert cache.sparse == (Sparse() if host == 10**6 else None)


def test_auto_measures_once_and_leaves_room_for_activations_and_prefixes(monkeypatch):
    model, looks, limits = tiny(), [], []
    for free, prefixes in ((8 * 10**9, None), (8 * 10**9 + 10**7, None), (8 * 10**9, "2GB")):
        monkeypatch.setattr(memory, "free_bytes", lambda _, free=free: looks.append(1) or free)
        switch = kvfold.enable(model, max_bytes="auto", prefix_cache=prefixes, **QUICK)
        for length in (20, 300):
            run(model.generate, prompt(length), new=2)
        limits.append(switch.last.state.max_bytes)
    assert len(looks) == 3 and 6e9 < limits[0] == limits[1] < 7.2e9 and 4e9 < limits[2] < 5.2e9
    monkeypatch.setattr(memory, "free_bytes", lambda _: float("inf"))
    with pytest.raises(CacheError, match="as a size"):
        kvfold.for_model(model, max_bytes="auto", max_tokens=99)


def test_a_call_like_an_earlier_one_measures_nothing_and_keeps_its_memory(monkeypatch):
    model = tiny()
    switch = kvfold.enable(model, max_bytes="1GB", **QUICK)
    run(model.generate, prompt(100), new=2)
    address = switch.last.core[0].store.tensors["key_codes"].data_ptr()
    monkeypatch.delattr(planner, "row_bytes")
    run(model.generate, prompt(90), new=5)
    assert switch.last.core[0].store.tensors["key_codes"].data_ptr() == address


@pytest.mark.parametrize("length", [100, 900])
def test_the_limit_travels_with_a_file_a_fork_and_a_pickle(length, tmp_path):
    model = tiny(max_position_embeddings=2048)
    cache = kvfold.for_model(model, max_bytes=LIMIT, **QUICK)
    inputs = longer(run(model.generate, prompt(length), cache, new=2), 400)
    cache.save(tmp_path / "cache")
    others = [
        kvfold.load(tmp_path / "cache", model, backend="reference"),
        cache.fork(),
        pickle.loads(pickle.dumps(cache)),
    ]
    wanted = run(model.generate, inputs, cache, new=3)
    for other in others:
        assert_same_run(run(model.generate, inputs, other, new=3), wanted, 0)
        assert (setting_of(other), other.reused_tokens, other.nbytes <= LIMIT) == (setting_of(cache), length + 1, True)


def test_a_move_that_is_cut_short_loses_no_token(monkeypatch):
    model, move = tiny(), conversion.move_tokens
    cache = kvfold.for_model(model, max_bytes=LIMIT, **QUICK)
    inputs = longer(run(model.generate, prompt(100), cache, new=2), 200)
    wanted = run(model.generate, inputs, cache.fork(), new=2)

    def fail_in_second_layer(old, new):
        if old.index:
            raise KeyboardInterrupt
        move(old, new)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(conversion, "move_tokens", fail_in_second_layer)
        run(model.generate, inputs, cache, new=2)
    assert_same_run(run(model.generate, inputs, cache, new=2), wanted, 0)
    assert cache.reused_tokens == 101


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_compress_stays_within_the_limit(max_tokens):
    model, ids = tiny(head_dim=32), prompt(1000)["input_ids"]
    model(ids, past_key_values=(full := kvfold.for_model(model, "int8", max_tokens=1000, **QUICK)))
    limit = full.nbytes + 1000  # and the mask
    cache = kvfold.for_model(model, "int8", max_tokens=max_tokens, max_bytes=limit, profile=False, **QUICK)
    model(ids[:, :900], past_key_values=cache)
    kvfold.compress(model, cache, keep=0.95)
    for part in ids[:, 900:].split(25, 1):
        assert cache.nbytes <= limit
        model(part, past_key_values=cache)
    assert cache.nbytes <= limit and cache.core[0].lengths == [1000]
    assert sum(int((x.read()[2] >= 0).sum()) for x in cache.core) > 4 * 600


def test_the_limit_does_not_keep_the_model_alive():
    gc.disable()
    try:
        kvfold.enable(model := tiny(), max_bytes=LIMIT, **QUICK)
        run(model.generate, prompt(900), new=2)
        alive = weakref.ref(model.model)
        del model
        assert alive() is None
    finally:
        gc.enable()


@needs_gpu
def test_a_small_gpu_needs_only_auto():
    """With 400 MB, where one pass of 24,000 tokens would take 600 MB of activations."""
    wide = {"intermediate_size": 4096, "head_dim": 128, "num_key_value_heads": 4, "max_position_embeddings": 2**16}
    model, passes = tiny(dtype=torch.bfloat16, num_hidden_layers=4, **wide), []
    with kvfold.enable(model):  # cuBLAS takes a workspace for each stream
        run(model.generate, prompt(300), new=4)
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(DEVICE).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 4e8) / total)
    try:
        cache, generate = kvfold.for_model(model, max_bytes="auto"), functools.partial(kvfold.generate, model)
        output = run(generate, prompt(1000), cache, new=8)
        assert cache.format.name == "exact" and cache.replays > 0
        inputs, replays, captures = longer(output, 24_000), cache.replays, cache.captures
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("kvfold.hf.prefill.reserve", lambda _: passes.append(1))
            run(generate, inputs, cache, new=8)
        assert cache.format.name != "exact" and cache.reused_tokens == 1007 and len(passes) > 1
        assert cache.device_nbytes <= cache.state.max_bytes and cache.replays > replays and cache.captures > captures
        del cache, output

        with kvfold.enable(model, "int8"), pytest.raises(CacheError, match="prefill_chunk_size below 25,008"):
            run(model.generate, inputs, new=2, prefill_chunk_size=30_000)
        huge = kvfold.enable(model, "int4", sparse=Sparse(2**22), offload=True)
        with huge, pytest.raises(CacheError, match="Lower the sparse budget"):
            run(model.generate, prompt(300), new=2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
