"""A function for each picture in docs/. It gets the rows of the suites that its parameters name, and a `path`."""

import shutil
from collections.abc import Callable
from pathlib import Path

from kvfold.cli import plot
from results import PUBLISHED, Rows


def caches(eval: Rows, path: Path) -> None:
    title = "{model} in {dtype}: {prompt:,} tokens of prompt, then {steps} steps".format_map(eval[0])
    plot.quality_against_bytes(eval, title, path)


def rollout(wan: Rows, path: Path) -> None:
    shutil.copyfile(PUBLISHED / "wan.png", path)


FILES: dict[str, Callable[..., None]] = {"eval.png": caches, "video.png": rollout}
