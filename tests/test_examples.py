"""The examples run: the script, and each Python block of the README and the guide."""

import re
import runpy
from pathlib import Path

import pytest
import transformers as tf

from models import tiny

ROOT = Path(__file__).parent.parent


def test_the_hand_written_decoder(capsys):
    assert len(runpy.run_path(ROOT / "examples" / "decoder.py", run_name="__main__")["tokens"]) == 32
    assert "bytes of cache" in capsys.readouterr().out


def test_many_questions_about_one_document(monkeypatch):
    monkeypatch.setattr(tf.AutoModelForCausalLM, "from_pretrained", lambda name: tiny(vocab_size=49152).cpu())
    names = runpy.run_path(ROOT / "examples" / "shared_document.py")
    assert all(cache.get_seq_length() > names["shared"].get_seq_length() > 1000 for cache in names["caches"])


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{x}.md" for x in ("transformers", "layers", "eviction", "paging"))]
)
def test_the_code_in_a_page(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tf.AutoModelForCausalLM, "from_pretrained", lambda name: tiny(vocab_size=49152).cpu())
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL):
        exec(block, names)
    assert names.get("cache", names.get("layer")).nbytes > 0
