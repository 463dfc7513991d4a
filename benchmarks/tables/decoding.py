"""The speed of attention and generation on a GPU."""

from cells import distinct, in_k, number, one, table, times, tokens, where
from results import Row, Rows


def headline(attention: Rows, generate: Rows, memory: Rows, quality: Rows, facts: Rows) -> str:
    formats, plain = ("int8", "int4"), where(quality, test="plain")
    speeds = [times(one(attention, shape="16 x 32768", format=x)["speedup"]) for x in formats]
    sizes = [times(one(memory, format=x, layout="Static")["times_smaller"]) + " smaller" for x in formats]
    losses = [number(one(plain, cache=x)["KL"], 2) for x in formats]
    peer = number(min(row["KL"] for row in plain if "axes" in row["cache"]), 2)
    decoding = times(one(generate, shape="8 x 32768", cache="int4", way="compiled")["speedup"])
    kept = {row["setting"]: str(row["facts"]) for row in where(facts, model=facts[0]["model"])}
    body = [
        ["Decode attention, 16 x 32K tokens", *speeds, "the best bf16 kernel"],
        ["Tokens a second, 8 x 32K, `compile=True`", "", decoding, "`generate()` with `DynamicCache`"],
        ["Memory at 32K tokens", *sizes, "bf16"],
        ["KL", *losses, f"{peer} for the best 4-bit `QuantizedCache`"],
        ["Facts recalled, of 96", "", kept["int4"], f"{kept['full']} for the full cache"],
        ["The same after `compress`, in an eighth of the bytes", "", kept["int4, compress"], ""],
    ]
    return table(["", *formats, "Against"], body)


def attention(attention: Rows) -> str:
    def line(shape: str) -> list[str]:
        rows = where(attention, shape=shape)
        bf16, fp8 = rows[0]["peer_us"], rows[0]["fp8_peer_us"]
        theirs = f"{number(fp8)} ({times(bf16 / fp8)}), {rows[0]['fp8_peer'].split()[1]}" if fp8 else ""
        ours = (f"{number(row['attend_us'])} ({times(row['speedup'])})" for row in rows)
        return [in_k(shape), f"{number(bf16)}, {rows[0]['peer']}", theirs, *ours]

    head = ["Batch x tokens", "Best bf16", "FlashInfer fp8", *distinct(attention, "format")]
    return table(head, map(line, distinct(attention, "shape")))


def steps(attention: Rows) -> str:
    shapes = distinct(attention, "shape")
    body = ([in_k(shape), *(number(row["step_us"]) for row in where(attention, shape=shape))] for shape in shapes)
    return table(["Batch x tokens", *distinct(attention, "format")], body)


def lengths(lengths: Rows) -> str:
    def cell(row: Row) -> str:
        return f"{number(row['us'])} / {number(row['even_us'])} ({times(row['ratio'])})"

    body = ([name, *map(cell, where(lengths, rows=name))] for name in distinct(lengths, "rows"))
    return table(["Rows", *distinct(lengths, "format")], body)


def drafts(drafts: Rows) -> str:
    def line(first: Row) -> list[str]:
        _, *rest = where(drafts, shape=first["shape"], format=first["format"])
        cells = (f"{number(row['step_us'])} ({times(row['time_ratio'])})" for row in rest)
        return [in_k(first["shape"]), first["format"], number(first["step_us"]), *cells]

    head = ["Batch x tokens", "Format", "1 token", *distinct(drafts, "tokens")[1:]]
    return table(head, map(line, where(drafts, tokens=1)))


def heads(heads: Rows) -> str:
    def line(first: Row) -> list[str]:
        rows = where(heads, head_size=first["head_size"], group=first["group"])
        cells = (f"{times(row['speedup'])} of {times(row['byte_limit'])}" for row in rows)
        return [first["head_size"], first["group"], f"{number(first['peer_us'])}, {first['peer']}", *cells]

    head = ["Head size", "Group", "Best SDPA, us", *distinct(heads, "format")]
    return table(head, map(line, where(heads, format="exact")))


def writes(writes: Rows) -> str:
    def line(write: str) -> list[str]:
        rows = where(writes, write=write)
        cells = (f"{number(row['write_us'])} ({times(row['time_ratio'])})" for row in rows)
        return [in_k(write), f"{number(rows[0]['peer_us'])}, {rows[0]['peer']}", *cells]

    return table(["New tokens on held ones", "SDPA", *distinct(writes, "format")], map(line, distinct(writes, "write")))


def generation(generate: Rows) -> str:
    def line(shape: str) -> list[str]:
        stock, *ours = where(generate, shape=shape)
        cells = (f"{number(row['step_ms'])} ({times(row['speedup'])})" for row in ours)
        sizes = (number(one(generate, shape=shape, cache=x, way="graph")["cache_GB"]) for x in ("exact", "int4"))
        return [in_k(shape), number(stock["step_ms"]), *cells, " / ".join(sizes)]

    names = [f"{row['cache']}, {row['way']}" for row in where(generate, shape=generate[0]["shape"])[1:]]
    head = ["Batch x prompt", "DynamicCache", *names, "Cache, GB: exact / int4"]
    return table(head, map(line, distinct(generate, "shape")))


def engines(generate: Rows, overheads: Rows, vllm_speed: Rows) -> str:
    def line(shape: str, name: str, theirs: float) -> list[str]:
        ours = one(generate, shape=shape, cache="int4", way="compiled")["step_ms"]
        return [in_k(shape), name, number(theirs), number(ours), times(theirs / ours)]

    def in_vllm(cache: str, measure: str) -> float:
        return one(vllm_speed, cache=cache, measure=measure)["value"]

    body = [
        line("1 x 1024", "transformers' compiled `StaticCache`", one(overheads, measure="A compiled step")["peer"]),
        line("1 x 1024", "vLLM, bf16 cache", in_vllm("auto", "short_step_ms")),
        line("8 x 32768", "vLLM, bf16 cache", in_vllm("auto", "long_step_ms")),
        line("8 x 32768", "vLLM, fp8 cache", in_vllm("fp8", "long_step_ms")),
    ]
    return table(["Batch x prompt", "Peer", "Its step, ms", "kvfold's int4, compiled", "Ratio"], body)


def overheads(overheads: Rows) -> str:
    def line(row: Row) -> list[str]:
        peer = "" if row["peer"] is None else f"{row['peer']:.2f}, {row['against']}"
        return [row["measure"], f"{row['ours']:.2f}", peer]

    rows = (row for row in overheads if row["measure"] != "A compiled step")  # which `engines` has
    return table(["", "kvfold's int4, ms", "Beside"], map(line, rows))


def startup(startup: Rows) -> str:
    body = ([row["cache"], f"{row['first_token_s']:.2f}", f"{row['token_16_s']:.2f}"] for row in startup)
    return table(["Cache", "First token, s", "16th token, s"], body)


def million(million: Rows) -> str:
    keys = "tokens/s", "cache_GiB", "bf16_GiB", "peak_GiB"
    body = ([tokens(row["tokens"]), *(number(row[key]) for key in keys)] for row in million)
    return table(["Tokens", "Tokens a second", "Cache, GiB", "In bf16, GiB", "Peak with the weights, GiB"], body)
