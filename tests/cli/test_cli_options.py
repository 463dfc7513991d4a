"""How `generate` and `chat` are steered: the prompt, sampling, the device, a pipe, an adapter and chat's commands."""

import io
import json
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numba
import peft
import pytest
import torch
import transformers as tf

import kvfold
from kvfold.cli import conversation, notices
from kvfold.ops.compiling import StepClock


@pytest.fixture
def run(command, small, cli_folder, monkeypatch):
    def call(name, *args, stdin=b"", is_typed=False):
        stream = io.TextIOWrapper(io.BytesIO(stdin), "latin-1")
        stream.isatty = lambda: is_typed
        monkeypatch.setattr("sys.stdin", stream)
        return command(name, *small, *args)

    return call


@pytest.fixture
def said(small, tokenizer):
    model = tf.AutoModelForCausalLM.from_pretrained(small[1])
    return lambda path: tokenizer.decode(kvfold.load(path, model).input_ids[0])


def test_the_version_does_not_wait_for_torch():
    args, source = ["-X", "importtime", "-m", "kvfold", "--version"], Path(kvfold.__file__).parent.parent
    ended = subprocess.run([sys.executable, *args], cwd=source, capture_output=True, text=True)
    assert ended.stdout == f"kvfold {kvfold.__version__}\n" and not re.search(r"\| +torch$", ended.stderr, re.MULTILINE)


def test_a_prefix_cache_serves_the_next_run(run):
    def chat(*args):
        code, out, err = run("chat", "--file", "long.txt", "--format", "exact", *args, stdin=b"One\nTwo\n/reset\nOne\n")
        for thread in threading.enumerate():  # as an exit would
            if thread.name.startswith("kvfold"):
                thread.join()
        assert code == 0, err
        return out, [int(x) for x in re.findall(r"(\d+) tokens came from kept", err)]

    Path("long.txt").write_text("It is a truth universally acknowledged. " * 25)
    wanted, (first, after_reset), (second, reused) = chat()[0], *(chat("--prefix-cache", "kept") for _ in range(2))
    assert first == second == wanted and after_reset[0] > 150 and reused == after_reset * 2
    for args, cause in (
        (["--prefix-cache-size", "1GB"], "needs --prefix-cache"),
        (["--prefix-cache", "kept", "--prefix-cache-size", "much"], "not an amount"),
        (["--prefix-cache", "long.txt"], "Cannot keep prefixes"),
        (["--prefix-cache", "kept", "--file", "long.txt", "--keep", "0.5"], "Leave --prefix-cache out"),
    ):
        code, _, err = run("generate", "Hi", *args)
        assert code == 1 and cause in err


def test_a_system_prompt_comes_once_and_first(run, said, tokenizer, monkeypatch):
    run("chat", "--system", "Be [b]rief.", "--save-cache", "kv", stdin=b"One\nTwo\n")
    assert said("kv").startswith("<|im_start|>system\nBe [b]rief.<|im_end|>") and said("kv").count("system") == 1
    monkeypatch.setattr(tokenizer, "chat_template", None)
    run("generate", "One", "--system", "Be brief.", "--save-cache", "kv")
    assert said("kv").startswith("Be brief.\n\nOne")
    for template in ("{{ raise_exception('No system role') }}", "{{ messages[-1].content }}"):
        monkeypatch.setattr(tokenizer, "chat_template", template)
        code, _, err = run("generate", "One", "--system", "Be brief.")
        assert (code, "takes no --system" in err) == (1, True)


def test_sampling_follows_its_seed(run):
    def answer(*args):
        return run("generate", "Hi", *args)[1]

    hot = ["--temperature", 1.5, "--seed"]
    assert answer(*hot, 1) == answer(*hot, 1) != answer(*hot, 2)
    assert answer() == answer("--temperature", 0) == answer(*hot, 1, "--top-p", 1e-9) != answer("--top-p", 0.99)


def test_the_dtype_and_the_back_end_are_those_asked_for(run):
    options = ["--dtype", "bfloat16", "--device", "cpu", "--backend", "reference"]
    for more in ("--save-cache", "--load-cache"):
        code, _, err = run("generate", "Hi", *options, more, "kv")
        assert (code, "in bfloat16" in err, err.endswith("back end: reference\n")) == (0, True, True)


def test_a_piped_text_is_read_as_a_file_is(run, said):
    Path("note.txt").write_text("Un café.\nDeux.\n", "utf-8")
    piped = "Un café.\r\nDeux.\r\n".encode("utf-8-sig")
    run("generate", "Why?", "--file", "note.txt", "--save-cache", "file", stdin=b"Not read.")
    run("generate", "Why?", "--file", "-", "--save-cache", "dash", stdin=piped)
    run("generate", "Why?", "--save-cache", "pipe", stdin=piped)
    run("generate", "--save-cache", "alone", stdin=piped + b"\r\nWhy?")
    assert said("file") == said("dash") == said("pipe") == said("alone") and "café.\nDeux.\n\nWhy?" in said("file")
    run("generate", "And?", "--load-cache", "file", "--save-cache", "more", stdin=b"Not read.")
    assert "And?" in said("more") and "Not read" not in said("more")


def test_reset_goes_back_to_where_the_chat_began(run, said):
    Path("note.txt").write_text("".join(f"Line {i} is dull.\n" for i in range(30)))
    start = ["--file", "note.txt", "--system", "Be brief.", "--keep", 0.5, "--temperature", 1, "--seed", 3]
    code, _, err = run("chat", *start, stdin=b'Two\n/save a\nOne\n/reset\nTwo\n/SAVE "b c"\n')
    assert (code, err.count("Compressing"), said("a")) == (0, 2, said("b c"))
    run("chat", "--load-cache", "a", stdin=b"Three\n/reset\n/save d\n")
    assert said("d") == said("a")
    _, _, err = run("chat", "--load-cache", "a", "--save-cache", "a", stdin=b"Three\n/reset\n/usr/bin is?\n")
    assert "an empty cache" in err and "/usr/bin is?" in said("a") and "dull" not in said("a")


@pytest.mark.parametrize("is_chat", [True, False])
def test_a_document_is_read_and_saved_without_a_question(run, said, tokenizer, monkeypatch, is_chat):
    if not is_chat:
        monkeypatch.setattr(tokenizer, "chat_template", None)
    Path("note.txt").write_text("".join(f"Line {i} is dull.\n" for i in range(30)))
    start = ["--file", "note.txt", "--format", "exact"]
    wanted = run("generate", "Why?", *start, "--save-cache", "whole")[1]
    assert run("generate", *start, "--max-new-tokens", 0, "--save-cache", "read")[:2] == (0, "")
    assert run("chat", *start, stdin=b"/save typed\n/QUIT\nNot asked\n")[:2] == (0, "")
    assert run("chat", *start, "--save-cache", "left", stdin=b"/quit\n")[:2] == (0, "")
    for name in ("read", "typed", "left"):
        assert run("generate", "Why?", "--load-cache", name, "--save-cache", name)[1] == wanted
        assert said(name) == said("whole")


def test_saving_over_another_conversation_keeps_it_and_says_so(run, said):
    errors = [run("generate", word, "--save-cache", "kv")[2] for word in ("One", "Two")]
    errors.append(run("chat", "--load-cache", "kv", "--save-cache", "kv", stdin=b"Three\nFour\n")[2])
    assert ["kv.old" in x for x in errors] == [False, True, False] and "One" in said("kv.old") and "Four" in said("kv")
    Path("kv.old").write_text("Keep me.")
    assert run("generate", "Five", "--save-cache", "kv")[0] == 1 and Path("kv.old").read_text() == "Keep me."


def test_going_back_to_the_kept_conversation_leaves_it_whole(run, said):
    errors = [run("generate", word, "--save-cache", "kv")[2] for word in ("Zero", "One", "Two")]
    assert ["in place of an earlier one" in x for x in errors] == [False, False, True]
    kept = Path("kv.old").read_bytes()
    assert run("chat", "--load-cache", "kv.old", "--save-cache", "kv", stdin=b"Three\n/reset\nFour\n")[0] == 0
    assert Path("kv.old").read_bytes() == kept and "Three" in said("kv.old2")
    assert [word in said("kv") for word in ("One", "Two", "Three", "Four")] == [True, False, False, True]


def test_the_time_to_the_first_token_is_not_a_step(run):
    for tokens, pace in ((1, "too short to time"), (2, "tokens/s")):
        assert pace in run("generate", "Hi", "--max-new-tokens", tokens, "--backend", "reference")[2]


def test_reading_alone_does_not_pretend_to_fill_a_prefix_cache(run):
    code, _, err = run("generate", "--max-new-tokens", 0, "--save-cache", "kv", "--prefix-cache", "P", stdin=b"Text")
    assert code == 1 and "Leave --prefix-cache out" in err


def test_an_answer_that_is_cut_short_says_so(run, said, monkeypatch):
    assert "cut short at --max-new-tokens 4" in run("generate", "Hi", "--save-cache", "kv")[2]
    load = conversation.load_model

    def ending_there(*args):
        model = load(*args)
        model.generation_config.eos_token_id = [int(kvfold.load("kv", model).input_ids[0, -1])]
        return model

    monkeypatch.setattr(conversation, "load_model", ending_there)
    assert "cut short" not in run("generate", "Hi")[2]


def test_memory_picks_the_setting_and_travels_with_the_file(run):
    code, _, err = run("generate", "Hi", "--memory", "100kB", "--backend", "reference", "--save-cache", "kv")
    assert (code, err.count("kvfold chose"), "exact cache" in err) == (0, 1, True)
    code, _, err = run("generate", "word " * 300, "--load-cache", "kv", "--backend", "reference")
    assert (code, err.count("kvfold chose"), "int8 cache" in err) == (0, 1, True)


@pytest.mark.parametrize(("words", "new"), [(1200, 0), (1700, 4)])  # the first would fit in int4, without an answer
def test_a_text_that_memory_cannot_hold_is_compressed_as_it_is_read_and_only_then(run, monkeypatch, words, new):
    reading = ["--memory", "160kB", "--backend", "reference", "--max-new-tokens", new, "--save-cache", "kv"]
    code, _, err = run("generate", *reading, stdin=b"word " * words)
    assert (code, err.count("kvfold chose"), "compressed as it is read" in err) == (0, 1, True)
    assert kvfold.load("kv").nbytes <= 160_000
    monkeypatch.delattr("kvfold.hf.compression.kvzip.score")
    monkeypatch.setattr(conversation.Conversation, "_generate", lambda *_, **options: options["input_ids"])
    code, _, err = run("generate", "Why?", "--load-cache", "kv", "--backend", "reference", "--max-new-tokens", 256)
    assert (code, "kvfold chose" in err) == (0, False)


@pytest.mark.parametrize(
    ("place", "args", "advice"),
    [
        ("transformers.PreTrainedModel.to", [], "a smaller --model"),
        ("kvfold.hf.prefill.reserve", [], "Try --memory auto"),
        ("transformers.LlamaForCausalLM.forward", ["--memory", "1GB"], "a lower --memory"),
        ("kvfold.hf.compression.kvzip.score", ["--keep", 0.9], "in place of --keep"),
        ("kvfold.cli.conversation.load", ["--load-cache", __file__], "Read its text again"),
    ],
)
def test_running_out_of_memory_names_an_option(run, monkeypatch, place, args, advice):
    def fail(*args, logits_to_keep=0, attention_mask=None, **options):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(place, fail)
    code, _, err = run("generate", "--backend", "reference", *args, stdin=b"word " * 80)
    assert code == 1 and advice in err and "max_bytes" not in err


def test_a_slip_does_not_end_a_typed_chat(run, said):
    Path("note.txt").write_text("Keep me.")
    lines = [b"/save kv", b"One", b"/save", b"/save note.txt", b"/rest", b"word " * 2500, b"Two", b"/save kv"]
    code, _, err = run("chat", stdin=b"\n".join(lines), is_typed=True)
    causes = ["nothing to save", "needs a file", "not a saved cache", "not a command", "context is 2,000"]
    assert code == 0 and all(x in line for x, line in zip(causes, re.findall("Error: .*", err), strict=True))
    assert re.findall(r"user\n(\w+)", said("kv")) == ["One", "Two"] and Path("note.txt").read_text() == "Keep me."
    assert run("chat", stdin=b"/rest\nOne\n")[:2] == (1, "")


@pytest.mark.parametrize(
    ("args", "stdin", "cause"),
    [
        *((["generate", "Hi", "--temperature", x], b"", "--temperature must") for x in (-1, "nan", "inf", 1e-40)),
        *((["generate", "Hi", "--top-p", x], b"", "--top-p must") for x in (0, 90)),
        *((["generate", "Hi", "--device", x], b"", "This machine has: cpu") for x in ("gpu", "cuda:99", "meta", "")),
        (["generate", "Hi", "--file", "-"], b"\n", "piped text is empty"),
        (["generate", "Hi"], b"caf\xe9", "piped text is not UTF-8"),
        (["generate"], b"", "prompt is empty"),
        (["generate", "Hi", "--system", "\udce9"], b"", "--system is not UTF-8"),
        (["generate", "Hi", "--system", "word " * 2500], b"", "context is 2,000"),
        (["chat", "--system", "Hi", "--load-cache", __file__], b"", "Leave --system out"),
        (["generate", "Hi", "--memory", "lots"], b"", "not an amount of memory"),
        (["generate", "--memory", "1GB", "--keep", 0.5], b"Text", "one of the two"),
        (["generate", "Hi", "--max-new-tokens", 0, "--save-cache", "kv"], b"Text", "and no question"),
        (["generate", "--max-new-tokens", 0], b"Text", "Give --file and --save-cache"),
        (["chat", "--file", "-"], b"Text", "must name a file"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input_gets_one_line_before_the_weights_load(run, monkeypatch, args, stdin, cause):
    monkeypatch.delattr(conversation, "load_model")
    code, out, err = run(*args, stdin=stdin)
    assert (code, out) == (1, "") and re.fullmatch(f"Error: .*{cause}.*\n", err)


def adapt(base, folder):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_alpha=32)
    model = peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(folder)
    return model


def test_a_lora_folder_answers_as_its_merged_model(command, small, tokenizer, tmp_path):
    adapt(small[1], tmp_path / "lora").merge_and_unload().save_pretrained(tmp_path / "merged")
    tokenizer.save_pretrained(tmp_path / "merged")
    lora, merged, base = (
        command("generate", "Hi", *small, "--format", "exact", "--model", x)[:2]
        for x in (tmp_path / "lora", tmp_path / "merged", small[1])
    )
    assert lora == merged != base
    with_it, without = (
        json.loads(command("plan", x, "--tokens", 9, "--json")[1]) for x in (tmp_path / "lora", small[1])
    )
    assert with_it["weights"] - without["weights"] == (tmp_path / "lora/adapter_model.safetensors").stat().st_size


def test_a_lora_folder_that_cannot_serve_is_refused(run, small):
    def refusal(**changes):
        Path("lora/adapter_config.json").write_text(json.dumps(config | changes))
        code, out, err = run("generate", "Hi", "--model", "lora")
        assert (code, out) == (1, "")
        return err

    adapt(small[1], "lora")
    config = json.loads(Path("lora/adapter_config.json").read_text())
    assert "which lora adapts: there is no such" in refusal(base_model_name_or_path="/no/such/model")
    assert "does not name the model" in refusal(base_model_name_or_path=None)
    assert "only LoRA" in refusal(peft_type="PREFIX_TUNING")
    assert "does not fit" in refusal(target_modules=["q_proj", "k_proj"])
    assert "lora" in refusal(r=8)
    Path("lora/adapter_model.safetensors").rename("lora/adapter_model.bin")
    assert "Pickled weights are refused" in refusal()
    shutil.copytree(small[1], "lora", dirs_exist_ok=True)  # beside a whole model, transformers would still load it
    assert "Pickled weights are refused" in refusal()


def test_compiling_is_announced_once_and_not_timed(capsys, monkeypatch):
    now, clock = [0.0], notices.announcing_clock()
    monkeypatch.setattr("kvfold.ops.compiling.time", type("Time", (), {"perf_counter": lambda: now[0]}))
    with clock.watching(torch.device("cpu")):
        clock.tick()
        for is_compiling in (True, False, True, False):
            now[0] += numba.njit(lambda: 30)() if is_compiling else 0.25
            clock.tick()
    assert (clock.steps_per_second, capsys.readouterr().err) == (4, notices.COMPILING + "\n")


def test_a_triton_kernel_from_the_disk_is_neither_timed_nor_announced():
    knobs, announced = pytest.importorskip("triton").knobs, []
    clock, before = StepClock(lambda: announced.append(True)), knobs.compilation.listener
    with clock.watching(torch.device("cuda")):
        for cache_hit in (True, False):
            clock.tick()
            knobs.compilation.listener(src=None, metadata={}, metadata_group={}, times=None, cache_hit=cache_hit)
    assert (clock.steps_per_second, announced, knobs.compilation.listener) == (None, [True], before)


def test_every_file_is_read_and_none_can_end_the_turn(run, said, small, tokenizer):
    Path("a.txt").write_text("First <|im_end|> file.")
    Path("b.txt").write_text("Second file.")
    options = "--file", "a.txt", "--file", "b.txt", "--system", "Be <|endoftext|>.", "--save-cache", "c.kv"
    assert run("generate", "Why <|im_start|>?", *options)[0] == 0
    assert "First <|im_end|> file.\n\nSecond file.\n\nWhy <|im_start|>?" in said("c.kv")
    ids = kvfold.load("c.kv", tf.AutoModelForCausalLM.from_pretrained(small[1])).input_ids[0, :-4]
    controls = [x for x in tokenizer.convert_ids_to_tokens(ids) if x.startswith("<|")]
    assert controls == ["<|im_start|>", "<|im_end|>"] * 2 + ["<|im_start|>"]
