"""The speed of attention and generation on a GPU."""

from results import Row, Rows

from ..cells import distinct, in_k, number, one, table, times, tokens, where


def headline(attention: Rows, generate: Rows, vllm_speed: Rows, memory: Rows) -> str:
    kernel = one(attention, shape="8 x 32768", format="int4")
    ours, exact = (one(generate, shape="8 x 32768", cache=x, way="compiled") for x in ("int4", "exact"))
    shares = f"{times(exact['speedup'])} from the graph and compiler, {times(ours['speedup'] / exact['speedup'])}"
    fp8, int4 = ({x["measure"]: x["value"] for x in where(vllm_speed, cache=name)} for name in ("fp8", "kvfold_int4"))
    gains = [
        ["Decode attention, 8 x 32K tokens", times(kernel["speedup"]), "The best bf16 kernel"],
        ["", times(kernel["fp8_peer_us"] / kernel["attend_us"]), "FlashInfer's fp8 kernel"],
        ["A whole step, 8 x 32K, `compile=True`", times(ours["speedup"]), f"`DynamicCache`: {shares} from the cache"],
        [
            "A step in vLLM, 8 x 32K",
            times(fp8["long_step_ms"] / int4["long_step_ms"]),
            "vLLM's fp8, on FlashAttention-3",
        ],
        ["Output tokens a second in vLLM", times(int4["output_tokens_per_s"] / fp8["output_tokens_per_s"]), "The same"],
        ["Memory at 32K tokens", times(one(memory, format="int4", layout="Growable")["times_smaller"]), "16 bits"],
    ]
    return table(["", "Gain", "Against"], gains)


def attention(attention: Rows) -> str:
    def line(shape: str) -> list[str]:
        rows = where(attention, shape=shape)
        bf16, fp8 = rows[0]["peer_us"], rows[0]["fp8_peer_us"]
        theirs = f"{number(fp8)} ({times(bf16 / fp8)}), {rows[0]['fp8_peer'].split()[1]}" if fp8 else ""
        ours = (f"{number(row['attend_us'])} ({times(row['speedup'])})" for row in rows)
        return [in_k(shape), f"{number(bf16)}, {rows[0]['peer']}", theirs, *ours]

    head = ["Batch x tokens", "Best bf16", "FlashInfer fp8", *distinct(attention, "format")]
    return table(head, map(line, distinct(attention, "shape")))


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


def static_cache(overheads: Rows) -> str:
    row, head = one(overheads, measure="A compiled step"), ["Batch x prompt", "Its step, ms", "kvfold's int4, compiled"]
    return table(head, [["1 x 1K", number(row["peer"]), f"{number(row['ours'])} ({times(row['peer'] / row['ours'])})"]])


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
