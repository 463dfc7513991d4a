"""The picture of `kvfold eval`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..errors import CacheError

# A logarithmic axis has no zero, and below this a KL is rounding.
FLOOR = 1e-6
GROUPS = {
    "transformers": ("#777777", "s"),
    "kvfold": ("#1f6fb2", "o"),
    "kvfold with eviction": ("#d9730d", "^"),
    "kvfold, sparse": ("#8250c4", "v"),
    "kvfold with compress": ("#2a8c4a", "D"),
}


def quality_against_bytes(rows: list[Any], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes, full = figure.subplots(), rows[0]["bytes"]
    for group, (colour, marker) in GROUPS.items():
        own = [row for row in rows if _group(row) == group and row["setting"] not in ("StaticCache", "exact")]
        points = [(100 * row["bytes"] / full, max(row["kl"], FLOOR)) for row in own]
        if own:
            axes.scatter(*zip(*points, strict=True), color=colour, marker=marker, label=group, zorder=2)
        for row, point in zip(own, points, strict=True):
            axes.annotate(
                row["setting"], point, textcoords="offset points", color=colour, fontsize=8, xytext=(0, 7), ha="center"
            )
    axes.set(
        xscale="log",
        yscale="log",
        xlabel="Bytes, % of the full cache",
        ylabel="KL from the full cache, drawn from 1e-6",
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "235" else "")
    axes.set_title(title, fontsize=9, parse_math=False)
    axes.margins(0.08)
    axes.grid(alpha=0.25)
    axes.legend(title="Lower left is better", fontsize=8, title_fontsize=8, loc="lower left")
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise CacheError(f"Cannot write {path}: {error.strerror}.") from None


def _group(row: Any) -> str:
    if "Sparse" in row["setting"]:
        return "kvfold, sparse"
    if "compress" in row["setting"]:
        return "kvfold with compress"
    return "transformers" if row["backend"] is None else "kvfold with eviction" if "+" in row["setting"] else "kvfold"
