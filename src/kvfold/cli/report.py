"""Run benchmark suites and print their rows."""

import json
import platform
from importlib import import_module
from importlib.metadata import version

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..bench.timing import Row


def run(suites: list[str], as_json: bool, small: bool) -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    machine = {
        "device": torch.cuda.get_device_name()
        if on_gpu
        else f"{platform.machine()} CPU, {torch.get_num_threads()} threads",
        **{name: version(name) for name in ("torch", "transformers", *(["triton"] * on_gpu))},
    }
    out, status = Console(), Console(stderr=True)
    if not as_json:
        out.print(Text(", ".join(f"{name}: {value}" for name, value in machine.items())))
    results = {}
    for suite in suites:
        module, rows = import_module(f"kvfold.bench.{suite}"), []
        with status.status(f"{suite}: starting") as spinner, torch.no_grad():
            for row in module.measure(device, small or not on_gpu):
                rows.append(row)
                spinner.update(f"{suite}: {len(rows)} rows done")
        results[suite] = rows
        if not as_json:
            out.print(table(rows, str(module.__doc__).splitlines()[0]))
    if as_json:
        print(json.dumps({"machine": machine, **results}, indent=1))


def table(rows: list[Row], title: str | None = None) -> Table:
    result = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name, value in rows[0].items():
        is_words = isinstance(value, str) and not value[:1].isdigit()
        result.add_column(name.replace("_", " "), justify="left" if is_words else "right", overflow="fold")
    for row in rows:
        result.add_row(*(Text(_cell(value)) for value in row.values()))
    return result


def _cell(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)
