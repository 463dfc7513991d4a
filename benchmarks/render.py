"""Rewrite the published tables and pictures from results/.

In README.md and docs/, the text between `<!-- figure: NAME -->` and `<!-- end -->` comes from NAME in tables/. A
function's parameters name the suites whose rows it gets. A figure that lacks results is left as it is.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any

import pictures
import tables
from results import PUBLISHED, ROOT, Result, load

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The body stops at any marker, so that a lost end cannot swallow the prose up to the next figure's.
BLOCK = re.compile(r"^<!-- figure: (\w+) -->\n((?:(?!<!-- figure: ).)*?)^<!-- end -->$", re.DOTALL | re.MULTILINE)
# Libraries that only these suites run.
USERS = {"hqq": ("quality", "eval"), "optimum-quanto": ("quality", "eval"), "diffusers": ("wan",)}


def main() -> None:
    results = load(PUBLISHED)
    for page in PAGES:
        page.write_text(rewritten(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    for name, draw in pictures.FILES.items():
        if used := _inputs(draw, results):
            draw(*(result.rows for result in used.values()), path=ROOT / "docs" / name)


def rewritten(text: str, results: dict[str, Result]) -> str:
    def block(match: re.Match[str]) -> str:
        function = tables.FIGURES[match[1]]
        if not (used := _inputs(function, results)):
            return match[0]
        figure = function(*(result.rows for result in used.values()))
        return f"<!-- figure: {match[1]} -->\n{figure}\n\n{_source(used)}\n<!-- end -->"

    new, count = BLOCK.subn(block, text)
    if count != len(re.findall(r"^<!-- figure", text, re.MULTILINE)):
        raise ValueError("Each figure needs the lines <!-- figure: NAME --> and <!-- end -->.")
    return new


def _inputs(function: Callable[..., Any], results: dict[str, Result]) -> dict[str, Result]:
    suites = [name for name in inspect.signature(function).parameters if name != "path"]
    if missing := [suite for suite in suites if suite not in results]:
        print(f"{function.__name__}: left as it is, with no results for {', '.join(missing)}")
        return {}
    return {suite: results[suite] for suite in suites}


def _source(used: dict[str, Result]) -> str:
    commands: dict[str, list[str]] = {}
    for suite, result in used.items():
        commands.setdefault(_machine(suite, result.machine), []).append(f"`{result.command}`")
    return "<sub>" + " ".join(f"{', '.join(own)} on {machine}." for machine, own in commands.items()) + "</sub>"


def _machine(suite: str, machine: dict[str, Any]) -> str:
    versions = dict(machine)
    device, cpu, threads = (versions.pop(key, None) for key in ("device", "cpu", "threads"))
    on_cpu = " CPU" in device
    hardware = [cpu] if on_cpu else [device, cpu and f"host {cpu}"]
    hardware.append(threads and f"{threads} thread{'s' * (threads > 1)}")
    idle = ("triton", "flashinfer-python") if on_cpu else ("numba",)
    used = [f"{name} {x}" for name, x in versions.items() if name not in idle and suite in USERS.get(name, [suite])]
    return f"{', '.join(filter(None, hardware))}; {', '.join(used)}"


if __name__ == "__main__":
    main()
