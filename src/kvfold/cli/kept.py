"""The picture of `kvfold eval --kept`: a line for each head, dark where it still holds the token."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from .plot import save

FACT = "#d9730d"


def draw(rows: list[Any], title: str, path: Path) -> None:
    heads = [len(layer) for layer in rows[0]["kept"]]
    height = min(max(sum(heads) / 35, 1.5), 6)
    figure = Figure(figsize=(10, 0.8 + (height + 0.4) * len(rows)), layout="constrained")
    panels = figure.subplots(len(rows), sharex=True, squeeze=False)[:, 0]
    firsts, step = np.cumsum([0, *heads[:-1]]), -(-len(heads) // 8)
    for axes, row in zip(panels, rows, strict=True):
        held = torch.cat(row["kept"]).float().numpy()
        axes.imshow(held, cmap="Blues", vmin=0, vmax=1.15, aspect="auto", extent=(0, held.shape[1], len(held), 0))
        for fact in row["facts"]:
            axes.axvspan(fact.start, fact.stop, color=FACT, alpha=0.25, linewidth=0)
        axes.set_yticks(firsts[::step], map(str, range(0, len(heads), step)))
        axes.set_ylabel("Layer, a line for each KV head", fontsize=8)
        about = f"{row['setting']}: holds {held.mean():.0%}, KL {row['kl']:.2g}, recall {row['recall']:.0%}"
        axes.set_title(about, fontsize=9, loc="left", parse_math=False)
    panels[-1].set_xlabel("Token. Blue ones are kept, and the orange bands are the planted facts")
    figure.suptitle(title, fontsize=9, parse_math=False)
    save(figure, path)
