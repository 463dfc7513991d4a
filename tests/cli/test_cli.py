"""The command line, with the real tokenizer and, where the answer does not matter, a tiny model."""

import contextlib
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf

import kvfold
from kvfold.cli import PolicyName
from kvfold.formats import NAMES
from kvfold.hf.planner import FORMATS
from kvfold.policies import BUILT_IN


def test_a_document_is_read_once_and_asked_about_later(command, tmp_path):
    (tmp_path / "note.txt").write_text("My dog is called Biscuit. My cat is called Pickle.")
    saved, short = tmp_path / "note.kv", ["--max-new-tokens", 12]
    code, out, err = command(
        "generate",
        "What is my dog called?",
        "--file",
        tmp_path / "note.txt",
        "--format",
        "int4",
        "--save-cache",
        saved,
        *short,
    )
    assert (code, "Biscuit" in out) == (0, True)
    assert re.fullmatch(
        r"int4 cache: .*B for \d+ tokens, stock cache .*B .*[\d.]+ tokens/s \| back end: \w+.*", err.splitlines()[-1]
    )
    code, out, err = command("generate", "What is my cat called?", "--load-cache", saved, *short)
    assert (code, "Pickle" in out, "int4 cache" in err) == (0, True, True)


def test_chat_keeps_one_cache_in_the_form_of_the_template(command, small, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("First [bold]\n\nSecond\n"))
    code, _, err = command("chat", *small, "--save-cache", tmp_path / "chat.kv")
    assert (code, err.count("int8 cache")) == (0, 2)
    model, tokenizer = tf.AutoModelForCausalLM.from_pretrained(small[1]), tf.AutoTokenizer.from_pretrained(small[1])
    cache = kvfold.load(tmp_path / "chat.kv", model)
    turns = (
        r".*user\nFirst \[bold\]<\|im_end\|>\n<\|im_start\|>assistant\n.+<\|im_end\|>\n<\|im_start\|>user\nSecond<.*"
    )
    assert re.fullmatch(turns, tokenizer.decode(cache.input_ids[0]), re.DOTALL)
    assert cache.get_seq_length() == cache.input_ids.shape[1] - 1


def test_a_long_file_shows_progress_however_it_was_saved(command, small, tmp_path):
    text, answers = "Il était une fois.\n" * 150, set()
    for data in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig")):
        (tmp_path / "text.txt").write_bytes(data)
        code, out, err = command("generate", "Go on.", "--file", tmp_path / "text.txt", *small)
        answers.add((code, out, re.search(r"Reading 1,\d+ tokens", err)[0]))
    assert [code for code, *_ in answers] == [0]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["Hi", "--format", "int5"], "'int5'.*int4"),
        (["Hi", "--model", "./no/such/model"], "no/such/model"),
        (["Hi", "--file", "[red]missing.txt"], r"\[red\]missing.txt.*No such file"),
        (["Hi", "--file", "."], "directory"),
        (["Hi", "--file", "empty.txt"], "empty.txt is empty"),
        (["Hi", "--file", "latin.txt"], "latin.txt is not UTF-8"),
        (["Hi", "--file", "long.txt"], r"[\d,]+ tokens.*2,000"),
        (["Hi", "--file", "huge.txt"], "characters.*2,000"),
        ([" "], "prompt is empty"),
        (["Hi", "--load-cache", "missing.kv"], "missing.kv"),
        (["Hi", "--load-cache", "long.txt"], "no saved cache"),
        (["Hi", "--save-cache", "no/such/folder.kv"], "not a folder"),
        (["Hi", "--file", "note.txt", "--save-cache", "note.txt"], "not a saved cache"),
        (["Hi", "--save-cache", "x" * 300], "too long"),
        (["Hi", "--save-cache", "x" * 300 + "/cache"], "too long"),
        (["Hi", "--load-cache", "x" * 300], "no such file"),
        (["Hi", "--file", "x" * 300], "too long"),
        (["Hi", "--model", "x" * 300], "Cannot load the model"),
        (["Hi", "--budget", "9" * 400], "too large"),
        (["Hi", "--budget", "9" * 30], "too large"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(command, small, tmp_path, monkeypatch, args, cause):
    monkeypatch.chdir(tmp_path)
    files = {
        "empty": b"\n",
        "latin": b"caf\xe9",
        "long": b"word " * 2500,
        "huge": b"word " * 10**6,
        "note": b"Keep me.",
    }
    for name, data in files.items():
        (tmp_path / f"{name}.txt").write_bytes(data)
    code, out, err = command("generate", *small, *args)
    assert (code, out) == (1, "")
    assert re.fullmatch(f"Error: .*{cause}.*\n", err)


def test_piped_lines_may_have_a_byte_order_mark_but_must_be_utf8(command, small, monkeypatch):
    runs = []
    for data in (b"Hi\n", b"\xef\xbb\xbfHi\r\n", b"caf\xe9\n"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8"))
        code, out, err = command("chat", *small)
        runs.append((code, out, err.split("|")[0]))
    assert runs[0] == runs[1] and runs[2] == (1, "", "Error: The prompt is not UTF-8 text.\n")


def test_an_answer_is_escaped_where_stdout_cannot_encode_it(command, small, monkeypatch):
    monkeypatch.setattr(type(tf.AutoTokenizer.from_pretrained(small[1])), "decode", lambda *args, **options: "é ")
    with contextlib.redirect_stdout(io.TextIOWrapper(written := io.BytesIO(), "ascii")):
        assert command("generate", "Hi", *small)[0] == 0
        assert written.getvalue() == b"\\xe9 \n"


def test_plan_names_a_missing_folder_or_a_bad_setting(command, tmp_path):
    tf.LlamaConfig(hidden_act="SILU").save_pretrained(tmp_path)
    for model, cause in ((tmp_path, "KeyError: 'SILU'"), (tmp_path / "missing", "no such file or folder")):
        code, _, err = command("plan", model, "--tokens", "1k")
        assert (code, cause in err) == (1, True)


def test_a_budget_bounds_the_cache_and_travels_with_its_file(command, small, tmp_path):
    saved, text = tmp_path / "cache", "one two three " * 200
    sizes = []
    for options in ([], ["--policy", "RKV", "--budget", 80]):
        code, _, err = command("generate", text, *small, *options, "--save-cache", saved)
        sizes.append(kvfold.load(saved).nbytes)
    assert (code, "RKV keeping 80" in err) == (0, True) and sizes[1] < sizes[0] * 0.6
    code, _, err = command("generate", "More?", *small, "--load-cache", saved)
    assert (code, "RKV keeping 80" in err) == (0, True)
    code, _, err = command("generate", "More?", *small, "--load-cache", saved, "--budget", 80)
    assert (code, "saved with policy rkv" in err) == (1, True)


def test_only_an_endless_stream_outruns_the_context(command, small, tmp_path):
    text, saved = "one two three " * 800, tmp_path / "cache"
    code, _, err = command("generate", text, *small, "--budget", 100)
    assert (code, "--policy endless" in err) == (1, True)
    code, _, err = command("generate", text, *small, "--budget", 100, "--policy", "endless", "--save-cache", saved)
    assert (code, "for 2,4" in err) == (0, True)
    code, _, err = command("generate", text, *small, "--load-cache", saved)
    assert (code, "for 4,8" in err) == (0, True)


@pytest.mark.parametrize(
    ("args", "cause"), [(["--budget", 67], "would do is 68"), (["--policy", "rkv"], "needs --budget")]
)
def test_a_bad_budget_is_refused_before_the_model_loads(command, args, cause):
    code, _, err = command("generate", "Hello", "--model", "no/such-model", *args)
    assert (code, cause in err) == (1, True)


def test_the_commands_know_every_format_and_policy(command):
    """They keep lists of their own: help must not wait for torch, and only a measurement can rank a format."""
    _, out, _ = command("generate", "--help")
    assert all(name in out for name in NAMES)
    assert set(FORMATS) == set(NAMES) - {"plain-int8"}
    assert set(PolicyName) == {*BUILT_IN, "endless"}
    assert all(getattr(kvfold, kind.__name__) is kind for kind in BUILT_IN.values())


def test_an_early_refusal_does_not_wait_for_torch(tmp_path):
    (tmp_path / "note.txt").write_text("Keep me.")
    args = ["-X", "importtime", "-m", "kvfold", "generate", "Hi", "--save-cache", tmp_path / "note.txt"]
    source = Path(kvfold.__file__).parent.parent
    err = subprocess.run([sys.executable, *args], cwd=source, capture_output=True, text=True).stderr
    assert "not a saved cache" in err and not re.search(r"\| +torch$", err, re.MULTILINE)


def test_bench_prints_json_or_tables(command):
    code, out, _ = command("bench", "--small", "--json")
    results = json.loads(out)
    suites = "attention lengths uneven drafts heads writes memory generate million sparse load mla indexer paging"
    suites += " throughput compress switch video"
    assert (code, list(results)) == (0, ["machine", *suites.split()])
    assert results["machine"]["torch"] == torch.__version__
    assert all(row["speedup"] == row["peer_us"] / row["attend_us"] for row in results["attention"])
    assert [row["cache"] for row in results["generate"]] == ["DynamicCache", "exact", "int4"]
    code, out, _ = command("bench", "memory", "--small")
    assert (code, "Growable" in out) == (0, True)
