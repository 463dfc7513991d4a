"""The prefix store's tiers: the device, the host, and a folder that outlives the process. And seeding it."""

import copy
import errno
import functools
import itertools
import multiprocessing
import shutil
import signal
import sqlite3
import threading
import time
import warnings
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file

import kvfold
from families import IMAGE, adapted, llava, qwen_vl, whole, with_image
from kvfold import CacheError, PrefixCache
from kvfold.hf.model.fingerprint import Fingerprint
from kvfold.hf.prefix_cache import blocks, folder, keys, transfer
from kvfold.hf.prefix_cache.entry import Entry
from kvfold.hf.prefix_cache.index import ID
from models import assert_same_run, run, tiny
from oracle import DEVICE, needs_gpu
from prefixes import MODELS, Asker, agent, padded, reading, seeded_text, stored_bytes, text

pytestmark = pytest.mark.filterwarnings("error:The prefix store", "ignore:kvfold runs this")
TOKEN = 512  # its bytes in `tiny()`, in format `exact`


@pytest.fixture(autouse=True)
def small_pages_on_threads(monkeypatch):
    monkeypatch.setattr(transfer, "LEAST_THREAD_BYTES", 1)


def on_disk(path, limit="50MB", **tiers):
    return PrefixCache(**tiers, disk=limit, path=path)


def restart(ask, path):
    """Put a new store on the folder, as a new process would. That waits for the writes of the last."""
    ask.switch = kvfold.enable(ask.model, "exact", prefix_cache=on_disk(path))


def files_in(path):
    return {x: x.stat().st_size for x in path.rglob("*") if x.is_file()}


def stored_files(path, kind):
    """The files of each "page" or "prefix", the oldest first."""
    found = sorted(path.glob("*/*.safetensors"), key=lambda x: x.stat().st_mtime_ns)
    return [x for x in found if safe_open(x, "np").metadata()["kvfold"].startswith(f'{{"{kind}"')]


def assert_tidy(path):
    """The folder has the files that its index names, and no others."""
    with closing(sqlite3.connect(path / folder.NAME / "index.sqlite")) as db:
        names = {f"{name}.kvfold.safetensors" for (name,) in db.execute("SELECT name FROM files")}
        assert not db.execute("SELECT * FROM files WHERE used = 0").fetchall()
    assert {x.name for x in files_in(path)} - {"lock"} == names | {"index.sqlite"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs a limit"),
        ({"path": "x"}, "go together"),
        ({"disk": "1GB"}, "go together"),
        ({"host": "much"}, "not an amount"),
        ({"device": 0}, "device"),
        ({"disk": 1, "path": 3}, "path must be"),
        ({"disk": 1, "path": __file__}, "Cannot keep prefixes"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(CacheError, match=cause):
        PrefixCache(**options)


def test_the_least_recently_used_move_down_and_a_hit_moves_up():
    store = PrefixCache(device=2 * 105 * TOKEN, host=2 * 105 * TOKEN)
    ask, texts = Asker(tiny(), prefix_cache=store), [seeded_text(x, 100) for x in range(5)]
    steps = [(0, 0, "0", ""), (1, 0, "01", ""), (2, 0, "12", "0"), (0, 99, "20", "1"), (3, 0, "03", "12")]
    for index, reused, *wanted in (*steps, (4, 0, "34", "20"), (1, 0, "41", "03")):
        ask(texts[index], reused)
        assert ["".join(str(ids[0] - 2) for _, ids in tier.entries) for tier in store._memory] == wanted
        assert stored_bytes(ask.switch) == ask.switch.nbytes == sum(store.usage().values())


@pytest.mark.parametrize(
    ("tiers", "reused"),
    [({"device": 200, "host": 400}, 299), ({"device": 200, "host": 100}, 200), ({"device": 100, "host": 200}, 200)],
)
def test_a_text_that_is_too_long_for_the_device_goes_where_the_most_of_it_fits(tiers, reused):
    ask = Asker(tiny(), prefix_cache=PrefixCache(**{name: x * TOKEN + 100 for name, x in tiers.items()}))
    for wanted in (0, reused):
        ask(seeded_text(0), wanted)


def test_what_moves_down_is_cut_to_fit():
    ask = Asker(tiny(), prefix_cache=PrefixCache(device=310 * TOKEN, host=200 * TOKEN + 100))
    for seed, reused in ((0, 0), (1, 0), (0, 200)):
        ask(seeded_text(seed), reused)
        assert stored_bytes(ask.switch) == ask.switch.nbytes


def test_a_tier_that_is_too_small_says_so_once(tmp_path):
    ask = Asker(tiny(), prefix_cache=on_disk(tmp_path, 1000, device=10, host=10))
    with pytest.warns(UserWarning, match="holds nothing") as caught:
        for seed in range(2):
            ask(seeded_text(seed, 20), 0)
    assert [str(x.message).split()[3] for x in caught] == ["device", "host", "disk"] and not files_in(tmp_path)


@pytest.mark.parametrize("family", MODELS)
def test_any_mix_of_tiers_and_restarts_gives_the_logits_of_cold_runs(family, tmp_path):
    random, limits = np.random.default_rng(0), {"device": 200_000, "host": 300_000, "disk": 700_000}
    store = PrefixCache(**limits, path=tmp_path)
    ask, texts, reused = Asker(MODELS[family](), prefix_cache=store), [text(140), text(270)], 0
    for step in range(12):
        if step % 4 == 3:
            ask.switch = kvfold.enable(ask.model, "exact", prefix_cache=(store := copy.deepcopy(store)))
        earlier, cut = texts[random.integers(len(texts))], random.choice([0, 0, 1, 70])
        texts.append(ask(text(earlier[:, : earlier.shape[1] - cut], int(random.integers(1, 9))), new=2))
        reused += ask.switch.last.reused_tokens > 60
        if step % 2 == 0:
            store.flush()
            assert sum(files_in(tmp_path).values()) <= store.usage()["disk"] <= limits["disk"]
        assert stored_bytes(ask.switch) == store.nbytes and all(x <= limits[n] for n, x in store.usage().items())
    store.flush()
    assert_tidy(tmp_path)
    assert reused >= 4  # or the tiers would hardly have been read


SETTINGS = {
    "int4": ("full", {"format": "int4"}),
    "mixed formats": ("full", {"format": ["fp8", "plain-int8"], "layout": kvfold.Growable(token_major=True)}),
    "static": ("full", {"format": "k4v2", "max_tokens": 400}),
    "evicting": ("full", {"format": "int4", "policy": kvfold.Auto(100, interval=8)}),
    "sliding": ("sliding", {"format": "int4"}),
    "recurrent": ("recurrent", {"format": "int4"}),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_tier_gives_the_same_logits(name, tmp_path):
    (family, options), runs = SETTINGS[name], []
    model, first, more = MODELS[family](), text(270), text(9)
    for store in (PrefixCache("9MB"), PrefixCache(host="9MB"), on_disk(tmp_path)):
        switch = kvfold.enable(model, prefix_cache=store, **options)
        ids = text(run(model.generate, whole(first), new=3).sequences, more)
        store.flush()
        switch = kvfold.enable(model, prefix_cache=on_disk(tmp_path) if store.path else store, **options)
        runs.append(run(model.generate, whole(ids), new=3))
        assert switch.last.reused_tokens == 272
        assert_same_run(runs[-1], runs[0], 0)


def test_an_odd_number_of_bytes_in_a_page(tmp_path):
    model, ids = tiny(num_hidden_layers=1, num_key_value_heads=1), text(140)
    cache = reading(model, ids[:, :130], "plain-int8")
    switch = kvfold.enable(model, "plain-int8", prefix_cache=on_disk(tmp_path))
    switch.seed(cache)
    assert_same_run(run(model.generate, whole(ids), new=2), run(model.generate, whole(ids), cache, new=2))


def test_an_image_and_its_positions_come_back_from_the_disk(tmp_path):
    ask = Asker(qwen_vl("qwen3_vl"), prefix_cache=on_disk(tmp_path))
    ask(shown := with_image(text(2, text(9) * 0 + IMAGE, 5), 3), 0)
    restart(ask, tmp_path)
    ask(shown, 15)


def test_a_hit_that_cannot_be_cropped_moves_up_too(tmp_path):
    ask, ids = Asker(MODELS["recurrent"](), prefix_cache=on_disk(tmp_path)), text(140)
    ask(ids, 0)
    ask.switch = kvfold.enable(ask.model, "exact", prefix_cache=on_disk(tmp_path, device="9MB"))
    ask(ids, 139)
    ask.switch.flush()
    shutil.rmtree(tmp_path / folder.NAME)
    ask(ids, 139)


def test_another_model_adapter_or_setting_misses(tmp_path):
    def reused(model, format="int8", **options):
        with kvfold.enable(model, format, prefix_cache=on_disk(tmp_path), **options) as switch:
            run(model.generate, whole(seeded_text(0, 40)), new=1)
        return switch.last.reused_tokens

    (other := tiny()).model.layers[0].mlp.up_proj.weight.data[5, 3] *= 2
    calls = [(tiny(), {}), (other, {}), (adapted(), {}), (tiny(rms_norm_eps=0.1), {})]
    changes = {"format": "int4", "policy": kvfold.Streaming(200), "prefill": kvfold.SparsePrefill()}
    calls += [(tiny(), {name: x}) for name, x in changes.items()]
    for wanted in (0, 39):
        assert [reused(model, **options) for model, options in calls] == [wanted] * len(calls)


def test_a_policy_of_ones_own_reuses_only_its_own_prefixes(tmp_path):
    def reused(sign):
        class Mine(kvfold.Policy):  # as if it were edited between two runs
            def score(self, tokens):
                return sign * tokens.values.norm(dim=-1)

        caches = []  # they are held, so each call gets a copy of the policy
        with kvfold.enable(model := tiny(), "exact", Mine(70), profile=False, prefix_cache=on_disk(tmp_path)) as switch:
            for ids in (start, text(start, 3)):
                run(model.generate, whole(ids), new=1)
                caches.append(switch.last)
        return [x.reused_tokens for x in caches]

    start = text(100)
    assert reused(1) == reused(-1) == [0, 100]


def test_a_damaged_index_cannot_crop_a_recurrent_state(tmp_path):
    ask, ids = Asker(MODELS["recurrent"](), prefix_cache=on_disk(tmp_path)), text(50)
    ask(ids, 0, new=1)
    restart(ask, tmp_path)
    with closing(sqlite3.connect(tmp_path / folder.NAME / "index.sqlite")) as db, db:
        db.execute("UPDATE entries SET shortest = shortest & ~32")
    ask(text(ids[:, :30], 9), 0, new=1)


def test_a_link_in_the_folders_place_is_refused_but_the_path_may_be_one(tmp_path):
    (other := tmp_path / "other").mkdir()
    (tmp_path / folder.NAME).symlink_to(other)
    with pytest.raises(CacheError, match="is a link"):
        on_disk(tmp_path)
    on_disk(tmp_path / folder.NAME)
    assert [x.name for x in other.iterdir()] == [folder.NAME]


@pytest.mark.parametrize("memory", [{}, {"device": "9MB"}, {"host": "9MB"}], ids=str)
def test_a_turn_writes_only_its_new_tokens(memory, tmp_path):
    ask = Asker(tiny(), prefix_cache=on_disk(tmp_path, **memory))
    answer = ask(text(900), 0)
    ask.switch.flush()
    before = files_in(tmp_path)
    ask.switch = kvfold.enable(ask.model, "exact", prefix_cache=on_disk(tmp_path, **memory))
    ask(text(answer, 20), 903)
    ask.switch.flush()
    assert 20 * TOKEN < sum(size for x, size in files_in(tmp_path).items() if x not in before) < 50 * TOKEN
    assert len(stored_files(tmp_path, "prefix")) == 1


def test_calls_do_not_wait_for_the_disk_and_see_what_is_yet_to_be_written(tmp_path, monkeypatch):
    go_on, write = threading.Event(), folder.Folder.write
    monkeypatch.setattr(folder.Folder, "write", lambda *args: go_on.wait(60) and write(*args))
    ask = Asker(tiny(), prefix_cache=on_disk(tmp_path))
    answer = ask(text(ask(seeded_text(0), 0), 200), 303)
    ask(seeded_text(1), 0)  # which overwrites the cache that those came from
    assert not stored_files(tmp_path, "page")
    go_on.set()
    restart(ask, tmp_path)
    ask(answer, 507)


def test_the_folder_keeps_its_limit_and_drops_the_least_recently_used(tmp_path):
    limit = 3 * 315 * TOKEN + 100_000
    ask = Asker(tiny(), prefix_cache=on_disk(tmp_path, limit, device="9MB"))
    for seed in (0, 1, 2, 0, 3):
        ask(seeded_text(seed))
        ask.switch.flush()
        assert sum(files_in(tmp_path).values()) <= limit
    restart(ask, tmp_path)
    for seed, reused in ((0, 299), (2, 299), (3, 299), (1, 0)):
        ask(seeded_text(seed), reused)


@pytest.mark.parametrize("damage", ["a flipped bit", "cut short", "empty", "swapped", "gone"])
@pytest.mark.parametrize("kind", ["page", "prefix", "index"])
def test_a_damaged_file_costs_a_miss_and_at_most_one_warning(kind, damage, tmp_path):
    ask = Asker(tiny(), prefix_cache=on_disk(tmp_path))
    for seed in (0, 1):
        ask(seeded_text(seed), new=1)
    restart(ask, tmp_path)
    found = [tmp_path / folder.NAME / "index.sqlite"] if kind == "index" else stored_files(tmp_path, kind)
    data = bytearray((path := found[0]).read_bytes())
    data[0 if kind == "index" else -99] ^= 1
    other = stored_files(tmp_path, "prefix" if kind == "index" else kind)[-2 if kind == "page" else -1].read_bytes()
    path.write_bytes({"a flipped bit": data, "cut short": path.read_bytes()[:-5000], "swapped": other}.get(damage, b""))
    if damage == "gone":
        path.unlink()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for reused in (0, 299):
            ask(seeded_text(0), reused, new=1)
            ask.switch.flush()
    assert sum("The prefix store" in str(x.message) for x in caught) == (damage != "gone")
    assert_tidy(tmp_path)


def test_no_byte_of_a_pages_header_can_change_its_tokens(tmp_path):
    own, name, page = folder.Folder(tmp_path, 10**6), "0" * 32, torch.arange(60, dtype=torch.uint8).view(3, 20)
    own.write(Entry(bytes(32), bytes(12), [], token_bytes=20, pages=[name]), {name: page})
    data, refused = own.file(name).read_bytes(), 0
    for place in range(len(data) - page.nbytes):
        own.file(name).write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        try:
            own.read_page(name, (found := np.zeros((3, 20), np.uint8)).data)
        except CacheError:
            refused += 1
        else:
            assert (found == page.numpy()).all()
    assert refused > 150


def test_pages_that_a_download_did_not_fill_serve_no_call(tmp_path, monkeypatch):
    class Failing(transfer.Download):
        def to_host(self, page):
            return torch.zeros_like(page, device="cpu")

        def wait(self, **_):
            return False

    ask = Asker(tiny(), prefix_cache=on_disk(tmp_path, host="9MB"))
    with monkeypatch.context() as patch:
        patch.setattr("kvfold.hf.prefix_cache.manager.Download", Failing)
        ask(seeded_text(0), 0)
    for reused in (0, 299):
        ask(seeded_text(0), reused)


def test_a_paged_cache_keeps_its_pool_after_a_page_is_lost(tmp_path):
    ask = Asker(tiny(), prefix_cache=on_disk(tmp_path), layout=kvfold.Paged(kvfold.Pool(60)))
    ask(seeded_text(0), 0)
    ask.switch.flush()
    stored_files(tmp_path, "page")[1].unlink()
    for reused in (0, 299):
        ask(seeded_text(0), reused)
        assert ask.switch.last.core[0].store.geometry.page


def test_a_full_disk_costs_a_miss_and_one_warning(tmp_path, monkeypatch):
    def fill(*args):
        save_file(*args)
        if next(count) > 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    ask, count, save_file = Asker(tiny(), prefix_cache=on_disk(tmp_path)), itertools.count(), folder.save_file
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space") as caught:
        patch.setattr(folder, "save_file", fill)
        for _ in range(2):
            ask(seeded_text(0), 0)
            ask.switch.flush()
    assert len(caught) == 1 and not stored_files(tmp_path, "page")
    ask(seeded_text(0), 0)
    restart(ask, tmp_path)
    ask(seeded_text(0), 299)


def test_a_stopped_writer_is_waited_for_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "WRITER_WAIT", 0.01)
    monkeypatch.setattr(folder, "FileLock", lambda path, wait, **x: waits.append(wait) or FileLock(path, wait, **x))
    ask, waits = Asker(tiny(), prefix_cache=on_disk(tmp_path)), []
    with FileLock(tmp_path / folder.NAME / "lock"), pytest.warns(UserWarning, match="lock"):
        for _ in range(2):
            ask(seeded_text(0, 20), 0, new=1)
            ask.switch.flush()
    for reused in (0, 19):
        ask(seeded_text(0, 20), reused, new=1)
        ask.switch.flush()
    assert waits[:4] == [0.01, 0, 0, 0.01]


def test_the_folder_is_private_and_only_clear_empties_it(tmp_path):
    ask, own = Asker(tiny(), prefix_cache=(store := on_disk(tmp_path, device="9MB"))), tmp_path / folder.NAME
    theirs = {tmp_path / "notes.safetensors", own / "notes.safetensors"}
    ask(seeded_text(0), 0)
    store.flush()
    assert [x for x in (own, *files_in(own)) if x.stat().st_mode & 0o077] == []
    for path in theirs:
        path.write_text("mine")
    before = store.usage()
    kvfold.disable(ask.model)
    ask.switch = kvfold.enable(ask.model, "exact", prefix_cache=store)
    assert store.usage() == before and ask.switch.clear(disk=False) == {"device": before["device"]}
    ask(seeded_text(0), 299)
    assert ask.switch.clear() == before and store.usage() == {"device": 0, "disk": 0}
    assert files_in(tmp_path).keys() - {own / "lock"} == theirs
    ask(seeded_text(0), 0)


def test_no_earlier_calls_text_goes_to_the_disk(tmp_path):
    found = []
    for seed in (1, 2):
        switch = kvfold.enable(model := tiny(), "int4", prefix_cache=on_disk(path := tmp_path / str(seed)))
        run(model.generate, whole(seeded_text(seed, 18)), new=1)
        switch._store.clear()  # which leaves the cache's memory to the next call
        run(model.generate, whole(seeded_text(0, 9)), new=1)
        switch.flush()
        with safe_open(*stored_files(path, "prefix"), "pt") as file:
            found.append({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["plain", "evicting"])
def test_version_1_folders_still_serve(kind, tmp_path, monkeypatch):
    """Each entry has the first 200 ids. A key covers transformers' version, so the sample has plain ones instead."""
    data = Path(__file__).parents[1] / "data"
    shutil.copytree(data / "prefixes-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(Fingerprint, "digest", lambda *_: kind.encode().ljust(32))
    model = tf.AutoModelForCausalLM.from_pretrained(data / "version-3" / "model").to(DEVICE)
    wanted = load_file(tmp_path / "expected.safetensors", DEVICE)
    policy = kvfold.Auto(100, interval=8) if kind == "evicting" else None
    switch = kvfold.enable(model, "int4", policy, profile=False, prefix_cache=on_disk(tmp_path))
    logits = run(model.generate, whole(wanted["ids"]), new=1).logits[0]
    assert switch.last.reused_tokens == 200
    torch.testing.assert_close(logits, wanted[kind], atol=5e-3, rtol=0)  # back ends round in their own ways


def test_settings_keep_the_keys_that_version_1_folders_have():
    """A new field, or a new name, in a setting's `repr` would make every stored prefix miss."""
    kinds = [{}, {"policy": kvfold.Auto(100), "profile": False}, {"sparse": kvfold.Sparse()}]
    kinds += [{"prefill": kvfold.SparsePrefill()}, {"max_tokens": 400}]
    found = [keys.settings_of(kvfold.for_model(tiny(), "int4", **x).core) for x in kinds]
    assert [zlib.crc32(x.encode()) for x in found] == [2912886995, 1677614052, 3389321292, 1907235788, 4065030141]


SEQUENCES = st.lists(st.integers(255, 257), min_size=1, max_size=5)


@settings(max_examples=40, deadline=None)
@given(st.lists(SEQUENCES, max_size=8), SEQUENCES, st.booleans())
def test_the_index_finds_the_longest_prefix(tmp_path_factory, stored, asked, can_crop):
    own, key = folder.Folder(tmp_path_factory.mktemp("index"), 10**7), bytes(range(32))
    own.write(Entry(key[::-1], np.array(asked, ID).tobytes(), [], 1), {})
    for ids in stored:
        own.write(Entry(key, np.array(ids, ID).tobytes(), [], 0 if can_crop else len(ids)), {})
    shared = [sum(itertools.accumulate(map(int.__eq__, x, asked), min)) for x in stored]
    usable = [n for n, x in zip(shared, stored, strict=True) if can_crop or n == len(x)]
    assert own.find(key, np.array(asked, ID).tobytes())[1:] == (max(usable, default=0), max(shared, default=0))


def test_real_processes_restart_share_a_folder_and_are_killed(tmp_path):
    def start(*args, **options):
        (process := context.Process(target=agent, args=args, kwargs=options)).start()
        return process

    def exit_codes(*processes):
        return [x.join(240) or x.exitcode for x in processes]

    context = multiprocessing.get_context("forkserver")  # one import serves them all
    slow = ["kvfold.hf", "kvfold.ops.numba", "peft", "pytest", "transformers.models.llama.modeling_llama"]
    context.set_forkserver_preload(slow)
    shared, crowded, barrier = tmp_path / "shared", tmp_path / "crowded", context.Barrier(2)
    # Each drops what the other is reading, and checks its own answers.
    both = [start(crowded, [0, 1, 2, 3][::step] * 3, 500_000, barrier=barrier) for step in (1, -1)]
    assert exit_codes(*both) == [0, 0] and sum(files_in(crowded).values()) <= 500_000
    assert_tidy(crowded)
    assert exit_codes(start(shared, [0, 1])) == [0]
    # Within a change of the index; among the pages; and with every file written.
    for seed, dies_in in enumerate([("_make_room", 1), ("save_file", 2), ("_write_file", 4)], 2):
        assert exit_codes(start(shared, [seed], dies_in=dies_in)) == [-signal.SIGKILL]
    ask = Asker(tiny(), prefix_cache=on_disk(shared))
    for seed, reused in enumerate([299, 299, 0, 0, 0]):
        ask(seeded_text(seed), reused)
    ask.switch.flush()
    assert_tidy(shared)


@pytest.mark.parametrize("kind", ["plain", "compressed", "evicting", "sliding", "recurrent"])
def test_a_loaded_cache_seeds_the_store(kind, tmp_path):
    model, document = MODELS.get(kind, tiny)(), text(300)
    options = {"policy": kvfold.Auto(100, interval=8), "profile": False} if kind == "evicting" else {}
    cache = reading(model, document, "int4", **options)
    if kind == "compressed":
        kvfold.compress(model, cache, keep=0.5)
    cache.save(tmp_path / "document")
    switch = kvfold.enable(model, "int4", prefix_cache=on_disk(tmp_path, device="9MB"), **options)
    inputs, loaded = whole(text(document, seeded_text(0, 9))), kvfold.load(tmp_path / "document", model)
    wanted = run(functools.partial(kvfold.generate, model), inputs, cache, new=3)
    for is_from_disk in (False, True):
        switch.clear()
        switch.seed(loaded)
        if is_from_disk:
            switch.flush()
            switch.clear(disk=False)
        assert_same_run(run(model.generate, inputs, new=3), wanted)
        assert switch.last.reused_tokens == 300
        run(model.generate, whole(text(document, seeded_text(1, 9))), new=1)
        assert switch.last.reused_tokens == 300
    other = kvfold.for_model(model, "int4", **options)  # what was compressed leaves no trace in the next call
    assert_same_run(run(model.generate, inputs := whole(text(1)), new=3), run(model.generate, inputs, other, new=3))


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: {"table": x.numpy()}, torch.nn.Embedding.from_pretrained])
def test_policies_that_differ_deep_in_an_array_share_no_prefix(hold):
    class Learned(kvfold.Policy):
        def score(self, tokens):
            return tokens.positions.float()

    model, ids, store, reused = tiny(), text(30), PrefixCache("9MB"), []
    for middle in (0, 1, 0):
        table, policy = torch.zeros(2000, 1), Learned(100)
        table[1000] = middle
        vars(policy)["table"] = hold(table)
        switch = kvfold.enable(model, "int8", policy, profile=False, prefix_cache=store)
        run(model.generate, whole(ids), new=1)
        reused.append(switch.last.reused_tokens)
    assert reused == [0, 0, 29]


def test_a_cache_with_an_image_seeds_calls_with_that_image():
    ask, ids = Asker(llava()), text(3, text(4) * 0 + IMAGE, 6)
    first, second = ({"pixel_values": x} for x in torch.randn(2, 1, 3, 16, 16, device=DEVICE))
    run(ask.model.generate, whole(ids) | first, cache := kvfold.for_model(ask.model, "exact"), new=1)
    ask.switch.seed(cache)
    ask(whole(text(ids, 3)) | second, 0)
    ask(whole(text(ids, 3)) | first, 13)


def test_a_cache_that_does_not_fit_cannot_seed(tmp_path):
    model, ids = tiny(), text(20)
    switch, batch = kvfold.enable(model, "int8", prefix_cache="1MB"), kvfold.for_model(model, "int8")
    run(model.generate, padded([ids, ids]), batch, new=1)
    reading(model, ids, "int8", prefill=kvfold.SparsePrefill()).save(tmp_path / "sparse")
    for cache, cause in (
        ("document.kv", "not str"),
        (kvfold.for_model(model, "int8"), "one sequence"),
        (batch, "one sequence"),
        (reading(model, ids, "int4"), "format is"),
        (reading(model, ids, "int8", policy=kvfold.Streaming(200)), "policy is"),
        (reading(model, ids, "int8", prefill=kvfold.SparsePrefill()), "prefill is"),
        (kvfold.load(tmp_path / "sparse", model), "prefill is"),
        (reading(tiny(rms_norm_eps=0.1), ids, "int8"), "this model wrote"),
    ):
        with pytest.raises(CacheError, match=cause):
            switch.seed(cache)
    assert switch.nbytes == 0
    with pytest.raises(CacheError, match="prefix_cache"):
        kvfold.enable(model, "int8").seed(reading(model, ids, "int8"))


@needs_gpu
def test_on_a_gpu_each_tier_gives_the_same_logits_and_an_offloaded_cache_takes_no_room(tmp_path):
    model, first, more, runs = tiny(), text(600), text(9), []
    for offload in (False, True):
        options = {"format": "int4", "sparse": kvfold.Sparse(1024) if offload else None, "offload": offload}
        for store in (PrefixCache("9MB"), PrefixCache("120kB", "9MB"), PrefixCache(host="9MB"), on_disk(tmp_path)):
            switch = kvfold.enable(model, prefix_cache=store, **options)
            ids = text(run(model.generate, whole(first), new=8).sequences, more)
            run(model.generate, whole(seeded_text(0, 600)), new=8)  # while the first is being written
            store.flush()
            for tier in store._memory:
                assert all(x.is_cuda == (tier.name == "device") and not x.is_pinned() for x in tier.pages.values())
            assert not (offload and "host" in store.limits and store.usage().get("device"))
            runs.append(run(model.generate, whole(ids), new=8))
            assert switch.last.reused_tokens == 607 and (offload or switch.last.replays)
            assert_same_run(runs[-1], runs[4 * offload], 1e-4)
    torch.testing.assert_close(runs[4].logits[0], runs[0].logits[0], atol=0.05, rtol=0)


@needs_gpu
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_on_a_gpu_a_download_outlasts_its_call_and_spoils_no_capture(tier, tmp_path, monkeypatch):
    go_on, download = threading.Event(), transfer._download
    monkeypatch.setattr(transfer, "_download", lambda *args: go_on.wait(60) and download(*args))
    ask = Asker(tiny(), prefix_cache=on_disk(tmp_path) if tier == "disk" else PrefixCache(host="9MB"))
    ask(seeded_text(0), 0)
    for layer in ask.switch.last.core:
        layer.store.tensors["key_codes"].zero_()
    x, graph = torch.zeros(1, device=DEVICE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        go_on.set()
        ask.switch.flush()
        x += 1
    graph.replay()
    assert x.item() == 1
    ask(seeded_text(0), 299)


@needs_gpu
@pytest.mark.parametrize("cause", ["max_bytes", "a full GPU"])
def test_on_a_gpu_that_has_no_room_a_call_waits_for_its_download(cause, monkeypatch):
    def slowly(*args):
        time.sleep(0.05)
        copied.append(download(*args))
        return True

    copied, download = [], transfer._download
    monkeypatch.setattr(transfer, "_download", slowly)
    monkeypatch.setattr(transfer, "STEP_BYTES", blocks.PAGE * TOKEN)
    monkeypatch.setattr(transfer, "FREE_SHARE", 1e-9 if cause == "a full GPU" else 0.25)
    options = {"max_bytes": "9MB", "max_tokens": 400} if cause == "max_bytes" else {}
    switch = kvfold.enable(model := tiny(), "exact", prefix_cache=PrefixCache(host="9MB"), **options)
    first = run(model.generate, whole(seeded_text(0)), new=1)
    assert len(copied) == 3 + len(switch.last.core)  # the pages, and the rest of each layer
    assert_same_run(run(model.generate, whole(seeded_text(0)), new=1), first, 5e-4)
    assert switch.last.reused_tokens == 299
