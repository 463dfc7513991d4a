"""`kvfold plan`, `kvfold eval` and `max_bytes`."""

import json

import pytest
import torch

import kvfold
from families import BOTH, FAMILIES, LATENT
from kvfold import CacheError
from kvfold.io.sizes import parse_bytes, parse_tokens
from models import HYBRID, MIXED, SMALL, prompt, tiny
from oracle import DEVICE

FALCON = {"new_decoder_architecture": True, "num_kv_heads": 2}
TEXT = "".join(f"Line {i} of the letter — naïve, [bold]long[/] and dull.\n" for i in range(60))


def test_sizes_as_people_type_them():
    assert [parse_tokens(x) for x in ("128k", "128K", " 1.5 k", "1M", "32,768", "4_096", "7")] == [
        131072, 131072, 1536, 2**20, 32768, 4096, 7,
    ]  # fmt: skip
    assert [parse_bytes(x) for x in ("24GB", "24 GiB", "24g", "0.5gb", "512 MiB", "100")] == [
        24 * 10**9, 24 * 2**30, 24 * 10**9, 5 * 10**8, 2**29, 100,
    ]  # fmt: skip
    for text in ("", "-1", "0", "lots", "1,5", "12 kittens", "8GB"):
        with pytest.raises(CacheError, match="not a number of tokens"):
            parse_tokens(text)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("gemma2", MIXED),
        ("gemma4_text", FAMILIES["gemma4_text"]),
        ("deepseek_v3", LATENT),
        ("falcon", FALCON),
        ("qwen3_5_text", HYBRID),
        *((family, BOTH[family]) for family in ("falcon_h1", "zamba", "zamba2")),
    ],
)
@pytest.mark.filterwarnings("ignore:kvfold's kernels do not cover")
@torch.no_grad()
def test_a_plan_agrees_with_nbytes(command, tmp_path, monkeypatch, family, changes):
    if family == "falcon":
        monkeypatch.delitem(SMALL, "head_dim")
    model = tiny(family, **changes)
    model.config.save_pretrained(tmp_path)
    _, out, _ = command("plan", tmp_path, "--tokens", 300, "--batch", 2, "--json")
    rows = json.loads(out)["settings"]
    for row in (rows[0], rows[1], rows[-1]):
        format, _, policy = row["setting"].partition(" + Auto(")
        policy = kvfold.Auto(int(policy[:-1])) if policy else None
        cache = kvfold.for_model(model, format, policy, max_tokens=300, profile=False)
        model(prompt(300, 300)["input_ids"], past_key_values=cache)
        assert cache.nbytes == row["bytes"], row


def test_a_plan_counts_the_weights_and_says_what_fits(command, tmp_path):
    model = tiny()
    model.config.save_pretrained(tmp_path)
    asked, weights = ["plan", tmp_path, "--tokens", "128k"], sum(x.nbytes for x in model.parameters())
    result = json.loads(command(*asked, "--memory", "12 MiB", "--no-offload", "--json")[1])
    assert (result["weights"], result["best"]) == (weights, "k4v2")
    assert all(row["fits"] == (row["bytes"] + weights <= 12 * 2**20) for row in result["settings"])
    code, out, _ = command(*asked, "--memory", "1kB")
    assert (code, "weights alone" in out, "beyond the model's context" in out) == (0, True, True)


def test_offloading_comes_before_losing_tokens(command, tmp_path):
    model = tiny(head_dim=128)
    model.config.save_pretrained(tmp_path)
    asked = ["plan", tmp_path, "--tokens", "32k", "--memory", "10MB", "--json"]
    with_host, without = (json.loads(command(*asked, *more)[1]) for more in ([], ["--no-offload"]))
    assert with_host["best"] == "int4 + Sparse(), offloaded" and without["best"].startswith("int4 + Auto(")
    assert ["compresses a long prompt" in str(x["notes"]) for x in (with_host, without)] == [False, True]
    [row] = (row for row in with_host["settings"] if row["host_bytes"])
    assert (row["fits"], row["host_bytes"]) == (True, 2 * 2 * 32768 * 144)

    chosen, declined = (kvfold.for_model(model, max_bytes="10MB", max_tokens=32768, offload=x) for x in (None, False))
    assert chosen.core[0].offload == (DEVICE == "cuda") == (chosen.policy is None) and declined.policy
    with pytest.raises(CacheError, match=r"The smallest, k4v2 \+ Sparse\(64\)"):
        kvfold.for_model(model, max_bytes="10MB", max_tokens=32768, sparse=kvfold.Sparse(64), offload=False)


@pytest.mark.parametrize("context", [2**17, 2**24])
def test_the_offloaded_row_says_how_many_tokens_fit(command, tmp_path, context):
    tiny(head_dim=128, max_position_embeddings=context).config.save_pretrained(tmp_path)
    result = json.loads(command("plan", tmp_path, "--weights", "1MB", "--memory", "32MB", "--json")[1])
    row = result["settings"][-1]
    assert row["setting"] == "int4 + Sparse(), offloaded" and row["tokens"] > result["settings"][-2]["tokens"]
    assert (row["setting"] == result["best"]) == (row["tokens"] >= context) == (context == 2**17)


def test_more_tokens_than_a_sparse_layer_holds_are_planned_without_one(command, tmp_path):
    tiny().config.save_pretrained(tmp_path)
    code, out, _ = command("plan", tmp_path, "--tokens", "20m", "--memory", "20MB", "--json")
    assert code == 0 and "Sparse" not in out and json.loads(out)["best"].startswith("int4 + Auto(")


def test_the_command_reads_sparsely_and_a_saved_cache_goes_on_so(command, small, tmp_path):
    (tmp_path / "text").write_text(TEXT[:900], encoding="utf-8")
    first = command(
        "generate", "Who?", *small, "--file", tmp_path / "text", "--sparse", 32, "--save-cache", tmp_path / "kv"
    )
    again = command("generate", "Why?", *small, "--load-cache", tmp_path / "kv")
    assert all(code == 0 and "reading 32" in err for code, _, err in (first, again))
    for args, cause in [
        (["--offload"], "needs --sparse"),
        (["--sparse", 3], "at least 16"),
        (["--sparse", 64, "--offload", "--budget", 128], "keeps every token"),
        (["--sparse", 64, "--load-cache", tmp_path / "kv"], "as it did"),
        *[(["--sparse", 64, "--offload"], "NVIDIA GPU")] * (DEVICE == "cpu"),
    ]:
        code, out, err = command("generate", "Who?", *small, *args)
        assert (code, out, cause in err) == (1, "", True)


@torch.no_grad()
def test_max_bytes_picks_the_most_faithful_setting_that_fits(caplog):
    model, ids, chosen = tiny(), prompt(1000)["input_ids"], []
    for most in (520_000, 300_000, 170_000, 140_000, 125_000, 60_000):
        cache = kvfold.for_model(model, max_bytes=most, max_tokens=1000, profile=False)
        model(ids, past_key_values=cache)
        assert cache.nbytes <= most and f"chose {cache.format.name}" in caplog.messages[-1]
        chosen.append(cache.format.name)
    assert chosen == ["exact", "int8", "k8v4", "int4", "k4v2", "int4"]
    larger = kvfold.for_model(model, "int4", kvfold.Auto(cache.policy.budget + 1), max_tokens=1000, profile=False)
    model(ids, past_key_values=larger)
    assert larger.nbytes + 1000 > 60_000 and "Auto" in repr(cache)

    with pytest.raises(CacheError, match="batch=2"):
        model(
            **prompt(5, 5),
            past_key_values=kvfold.for_model(model, max_bytes="520 kB", max_tokens=1000, backend="reference"),
        )
    with pytest.raises(CacheError, match=r"The smallest, .* takes"):
        kvfold.for_model(model, max_bytes=1000, max_tokens=1000)
    with pytest.raises(CacheError, match="takes no layout"):
        kvfold.for_model(model, max_bytes=10**6, layout=kvfold.Growable())


def test_eval_gives_the_same_table_for_a_file_saved_on_windows(command, small, tmp_path, monkeypatch):
    monkeypatch.setattr("kvfold.hf.eval.candidates.QUANTIZED", [("absent", "no_such_package", 0, 0)])
    (tmp_path / "clean.txt").write_text(TEXT, encoding="utf-8")
    (tmp_path / "windows.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    results = []
    for name in ("clean.txt", "windows.txt"):
        code, out, err = command("eval", *small[:2], "--text", tmp_path / name, "--tokens", 320, "--json")
        results.append({row.pop("setting"): row | {"tokens_per_second": 0} for row in json.loads(out)["settings"]})
        assert (code, "int4" in err, "absent is left out" in out) == (0, True, True)
    rows = results[0]
    assert rows == results[1]
    assert rows["DynamicCache"]["kl"] == 0 and rows["StaticCache"]["kl"] < 1e-6 and rows["exact"]["top1"] == 1
    [sparse] = (row for name, row in rows.items() if name.startswith("int4 + Sparse(") and name.endswith(")"))
    assert sparse["kl"] > rows["int4"]["kl"] and sparse["bytes"] > rows["int4"]["bytes"]
    assert 0 < rows["int8"]["kl"] < rows["int4"]["kl"] < rows["k4v2"]["kl"]
    assert rows["DynamicCache"]["bytes"] % (2 * 2 * 2 * 16 * 4) == 0 and rows["k4v2"]["bytes"] < rows["int8"]["bytes"]


def test_eval_draws_a_plot_and_a_table(command, small, tmp_path, monkeypatch):
    monkeypatch.setattr("kvfold.hf.eval.candidates.QUANTIZED", [])
    monkeypatch.setattr("kvfold.hf.planner.FORMATS", ["int4"])
    code, out, _ = command("eval", *small[:2], "--tokens", 320, "--plot", tmp_path / "plot.png")
    assert (code, "perplexity" in out, (tmp_path / "plot.png").read_bytes()[1:4]) == (0, True, b"PNG")


@pytest.mark.parametrize(
    ("content", "args", "cause"),
    [
        (b" \r\n", [], "is empty"),
        (b"Too short.", [], "too short: it has 3 tokens"),
        (TEXT.encode("utf-16"), [], "not UTF-8"),
        (b"a\0b\0", [], "not UTF-8"),
        (TEXT.encode(), ["--tokens", "4k"], "beyond the model's context"),
        (TEXT.encode(), ["--plot", "plot.txt"], ".png"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_eval_names_what_is_wrong_with_its_input(command, small, tmp_path, content, args, cause):
    (tmp_path / "text").write_bytes(content)
    code, out, err = command("eval", *small[:2], "--text", tmp_path / "text", *args)
    assert (code, out, cause in err) == (1, "", True)
