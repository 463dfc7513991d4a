"""A function for each `<!-- figure: NAME -->` in the docs. It gets the rows of the suites that its parameters name."""

import re

from cells import distinct, number, one, table, times, tokens, where
from kvfold.bench.passages import BUDGET, PROMPT, STEPS
from results import Row, Rows


def memory(memory: Rows) -> str:
    def line(static: Row) -> list[str]:
        growable = one(memory, format=static["format"], layout="Growable")
        held = [number(x) for x in (static["nbytes_MB"], static["allocator_MB"], growable["allocator_MB"])]
        peaks = f"{number(static['peak_MB'])} / {number(growable['peak_MB'])}"
        return [static["format"], *held[:2], times(static["times_smaller"]), held[2], peaks]

    head = ["Format", "`nbytes`, MB", "Static, MB", "Smaller by", "Growable, MB", "Peak, static / growable"]
    full = f"In bf16 the same tokens take {number(memory[0]['bf16_MB'])} MB."
    return f"{table(head, map(line, where(memory, layout='Static')))}\n\n{full}"


def memory_with_eviction(memory: Rows) -> str:
    body = (
        [f"{row['format']}, {row['layout']}", tokens(row["tokens"]), number(row["nbytes_MB"]), number(row["peak_MB"])]
        for row in memory
        if row["layout"] not in ("Static", "Growable")
    )
    return table(["Cache", "Tokens seen", "`nbytes`, MB", "Peak, MB"], body)


def quality(quality: Rows) -> str:
    outliers = {row["cache"]: row["KL"] for row in where(quality, test="outliers")}
    body = (
        [row["cache"], number(row["KL"], 2), f"{row['top-1']:.3f}", number(outliers.get(row["cache"]), 2)]
        for row in sorted(where(quality, test="plain"), key=lambda row: ("axes" in row["cache"], row["KL"]))
    )
    return table(["Cache", "KL", "Top-1 agreement", "KL with outliers"], body)


def long_answer(quality: Rows) -> str:
    rows = [row for row in quality if row["test"].endswith("prompt")]
    body = ([row["test"], row["cache"], number(row["KL"], 2), times(row["KL"] / rows[0]["KL"])] for row in rows)
    return table(["Written after", "Cache", "KL", "Ratio"], body)


def eviction(eviction: Rows, kvpress: Rows) -> str:
    def line(label: str, size: str, rows: Rows) -> list[str]:
        cells = {_column(row): f"{row['KL']:.3f} ({row['recall']:.0%})" for row in rows}
        return [label, size, *(cells.get(column, "") for column in columns)]

    columns, caches = list(_by_column(eviction)), _by_cache(eviction)
    ours = sorted(caches, key=lambda label: caches[label][0]["KL"])
    growing = f"{BUDGET / PROMPT:.3g} to {(BUDGET + STEPS) / (PROMPT + STEPS):.3g}"
    body = [line(label, f"{caches[label][0]['bytes']:.3f}", caches[label]) for label in ours]
    body += [line(f"kvpress {press}", growing, where(kvpress, press=press)) for press in distinct(kvpress, "press")]
    return table(["Cache", "Bytes", *columns], body)


def against_the_best_press(eviction: Rows, kvpress: Rows) -> str:
    best = {column: min(row["KL"] for row in rows) for column, rows in _by_column(kvpress).items()}
    body = (
        [label, *(f"{row['KL'] / best[_column(row)]:.2f}" for row in rows)]
        for label, rows in _by_cache(where(eviction, format="int4", rarity=1)).items()
    )
    return table(["Cache", *_by_column(eviction)], body)


def against_the_same_press(eviction: Rows, kvpress: Rows) -> str:
    def line(policy: str, press: str) -> list[str]:
        theirs = {_column(row): row for row in where(kvpress, press=press)}
        cells = (
            " / ".join(f"{row[key] / theirs[_column(row)][key]:.2f}" for key in ("KL_first_half", "KL"))
            for row in where(eviction, policy=f"{policy}({BUDGET})")
        )
        return [f"`{policy}`", *cells]

    body = [line("SnapKV", "SnapKV"), line("KeyDiff", "KeyDiff"), line("Streaming", "StreamingLLM")]
    return table(["Policy", *_by_column(eviction)], body)


def _column(row: Row) -> str:
    """kvpress's rows have the model's whole name."""
    return f"{re.findall(r'[0-9]+M', row['model'])[0]} {row['text']}"


def _by_column(rows: Rows) -> dict[str, Rows]:
    return {column: [row for row in rows if _column(row) == column] for column in map(_column, rows)}


def _by_cache(rows: Rows) -> dict[str, Rows]:
    def label(row: Row) -> str:
        if row["policy"] is None:
            return "Full cache"
        policy = row["policy"] if row["rarity"] in (None, 1) else f"{row['policy'][:-1]}, rarity={row['rarity']:g})"
        return f"`{policy}`" + ("" if row["format"] == "exact" else f", {row['format']}")

    return {name: [row for row in rows if label(row) == name] for name in map(label, rows)}


def throughput(throughput: Rows) -> str:
    def line(row: Row) -> list[str]:
        share = "" if row["eviction_share"] is None else f"{row['eviction_share']:.1%}"
        measured = (number(row[key]) for key in ("cache_GB", "step_ms", "tokens/s"))
        return [row["cache"], row["batch"], *measured, times(row["speedup"]), share]

    head = ["Cache", "Batch", "Cache, GB", "Step, ms", "Tokens a second", "Ratio", "Eviction's share"]
    return table(head, map(line, throughput))


def endless(endless: Rows) -> str:
    ends = [key for key in endless[0] if key.isdigit()]
    body = ([row["cache"], *(f"{row[end]:,.1f}" for end in ends)] for row in endless)
    return table(["Cache", *(tokens(int(end)) for end in ends)], body)


def mla(mla: Rows) -> str:
    def line(row: Row) -> list[str]:
        ours = number(row["us"]), f"{row['GB/s'] / 1e3:.2f}", number(row["TFLOPS"])
        peers = number(row["eager_us"]), f"{row['peer']}, {number(row['peer_us'])}"
        return [row["operation"], _in_k(row["shape"]), *ours, *peers, times(row["speedup"])]

    head = ["Operation", "Tokens", "kvfold", "TB/s", "TFLOPS", "Eager PyTorch", "Fastest peer", "Ratio"]
    return table(head, map(line, mla))


def video(video: Rows) -> str:
    def line(label: str, rows: Rows, ours: str, peer: str) -> list[str]:
        peers = " to ".join(dict.fromkeys(number(end(row[peer] or 0 for row in rows)) for end in (min, max)))
        cells = {row["format"]: number(row[ours]) + f" ({times(row['ratio'])})" * (ours == "ours") for row in rows}
        return [label, peers, *(cells.get(format, "") for format in formats)]

    formats, body = distinct(where(video, measure="attend_ms"), "format"), []
    for measure, what in {"compress_ms": "one compression", "attend_ms": "attention"}.items():
        for shape in distinct(where(video, measure=measure), "shape"):
            rows = where(video, measure=measure, shape=shape)
            body.append(line(f"{shape}: {what}, ms", rows, "ours", "peer"))
            body.append(line("Its scratch, MB", rows, "scratch_MB", "peer_scratch_MB"))
    body.append(line("Self-Forcing: all layers, MB", where(video, measure="model_MB"), "ours", "peer"))
    return table(["", "Peer", *formats], body)


def video_rollout(video: Rows) -> str:
    rows = [row for row in video if row["measure"].startswith("chunk_")]
    early, late = rows[0]["peer_name"], rows[0]["measure"].removesuffix("_MB").replace("_", " ")
    keys = "peer", "ours", "peer_scratch_MB", "scratch_MB"
    head = ["One layer", f"MB at {early}", f"At {late}", f"Scratch at {early}", f"At {late}"]
    return table(head, ([f"{row['shape']}, {row['format']}", *(number(row[key]) for key in keys)] for row in rows))


def cpu(cpu: Rows) -> str:
    def line(row: Row) -> list[str]:
        what, peer = f"{_in_k(row['measure'].capitalize())} tokens", f"{row['peer']}, {number(row['peer_ms'])}"
        return [what, row["format"], number(row["ms"]), peer, times(row["speedup"])]

    return table(["Measure", "Format", "kvfold", "Peer", "Ratio"], map(line, cpu))


def _in_k(text: str) -> str:
    return re.sub(r"\d{4,}", lambda match: tokens(int(match[0])), text)


def eval_picture(eval: Rows) -> str:
    return "![KL against bytes for each setting](eval.png)"


def video_picture(wan: Rows) -> str:
    return "![Memory, time and surviving tokens over a rollout](video.png)"
