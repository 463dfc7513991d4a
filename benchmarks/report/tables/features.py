"""Memory and speed of eviction, files, pages, the latent and video caches, and the CPU."""

import re

from results import Row, Rows

from ..cells import distinct, in_k, number, one, table, times, tokens, where


def memory(memory: Rows) -> str:
    def line(static: Row) -> list[str]:
        growable = one(memory, format=static["format"], layout="Growable")
        held = [number(x) for x in (static["nbytes_MB"], static["allocator_MB"], growable["allocator_MB"])]
        peaks = f"{number(static['peak_MB'])} / {number(growable['peak_MB'])}"
        return [static["format"], *held[:2], times(static["times_smaller"]), held[2], peaks]

    head = ["Format", "`nbytes`, MB", "Static, MB", "Smaller by", "Growable, MB", "Peak, static / growable"]
    full = f"In bf16 the same tokens take {number(memory[0]['bf16_MB'])} MB."
    return f"{table(head, map(line, where(memory, layout='Static')))}\n\n{full}"


def throughput(throughput: Rows) -> str:
    def line(row: Row) -> list[str]:
        share = "" if row["eviction_share"] is None else f"{row['eviction_share']:.1%}"
        measured = (number(row[key]) for key in ("cache_GB", "step_ms", "tokens/s"))
        return [row["cache"], row["batch"], *measured, times(row["speedup"]), share]

    head = ["Cache", "Batch", "Cache, GB", "Step, ms", "Tokens a second", "Ratio", "Eviction's share"]
    return table(head, map(line, throughput))


def mla(mla: Rows) -> str:
    def line(row: Row) -> list[str]:
        ours = number(row["us"]), f"{row['GB/s'] / 1e3:.2f}", number(row["TFLOPS"])
        peers = number(row["eager_us"]), f"{row['peer']}, {number(row['peer_us'])}"
        return [row["operation"], in_k(row["shape"]), *ours, *peers, times(row["speedup"])]

    head = ["Operation", "Tokens", "kvfold", "TB/s", "TFLOPS", "Eager PyTorch", "Fastest peer", "Ratio"]
    return table(head, map(line, mla))


def indexer(indexer: Rows) -> str:
    def line(row: Row) -> list[str]:
        step = number(row["step_ms"]), times(row["speedup"])
        size = number(row["cache_MB"]), times(row["smaller"])
        return [in_k(row["shape"]), row["cache"], row["back_end"], *step, *size, f"{row['error']:.3f}"]

    return table(["Tokens", "Cache", "Runs on", "Step, ms", "Faster", "MB", "Smaller", "Error"], map(line, indexer))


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


def cpu(cpu: Rows) -> str:
    def line(row: Row) -> list[str]:
        what, peer = f"{in_k(row['measure'].capitalize())} tokens", f"{row['peer']}, {number(row['peer_ms'])}"
        return [what, row["format"], number(row["ms"]), peer, times(row["speedup"])]

    return table(["Measure", "Format", "kvfold", "Peer", "Ratio"], map(line, cpu))


def llama_cpp(llama_cpp: Rows) -> str:
    lengths, theirs = distinct(llama_cpp, "tokens"), where(llama_cpp, engine="llama.cpp")

    def cell(row: Row) -> str:
        fastest = min(x["ms"] for x in where(theirs, tokens=row["tokens"]))
        return f"{number(row['ms'])} ({times(fastest / row['ms'])})"

    def line(rows: Rows) -> list[str]:
        cells = ("".join(map(cell, where(rows, tokens=length))) for length in lengths)
        return [rows[0]["engine"], rows[0]["cache"], *cells]

    body = (line(where(llama_cpp, cache=cache)) for cache in distinct(llama_cpp, "cache"))
    return table(["Engine", "Cache", *(f"{tokens(length)} tokens" for length in lengths)], body)


def switch(switch: Rows) -> str:
    def line(row: Row) -> list[str]:
        peer = "" if row["peer"] is None else f"{number(row['peer'])}, {row['against']}"
        ratio = ""
        if row["peer"] is not None:
            share = row["ours"] / row["peer"]
            ratio = f"{times(1 / share)} the speed" if row["unit"] == "ms" else f"{times(share)} the bytes"
        return [f"{in_k(row['measure'])}, {row['unit']}", number(row["ours"]), peer, ratio]

    return table(["", "With the switch", "Beside", "Ratio"], map(line, switch))


def prefix_tiers(prefix_tiers: Rows) -> str:
    return switch(prefix_tiers)


def switch_cpu(switch_cpu: Rows) -> str:
    return switch(switch_cpu)


def load(load: Rows) -> str:
    keys = "file_MB", "prefill_s", "load_s"
    body = ([row["format"], *(number(row[key]) for key in keys), times(row["speedup"])] for row in load)
    return table(["Format", "File, MB", "Prefill, s", "Load, s", "Ratio"], body)


def paging(paging: Rows) -> str:
    def cell(row: Row) -> str:
        return f"{number(row['peer'])} / {number(row['paged'])} ({row['ratio'] - 1:+.1%})"

    *timed, forks = paging
    body = ([in_k(x.split(", ")[1]), *map(cell, where(timed, measure=x))] for x in distinct(timed, "measure"))
    count, length = map(int, re.findall(r"\d+", forks["measure"]))
    sizes = f"{count} forks of one layer's {tokens(length)} int4 prefix take {number(forks['paged'])} MB, "
    sizes += f"which is {forks['ratio'] - 1:.0%} more than one."
    return f"{table(['Batch x tokens', *distinct(timed, 'format')], body)}\n\n{sizes}"
