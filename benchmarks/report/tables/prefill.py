"""Tables of the first token, and of a whole long request."""

from results import Row, Rows

from ..cells import distinct, number, one, table, times, tokens, where

STOCK = "DynamicCache"


def prefill(prefill: Rows) -> str:
    """Make a row for each way, with its gains over the first way at that length."""

    def line(row: Row) -> list[str]:
        peer = where(prefill, tokens=row["tokens"])[0]
        gains = [_gain(row, peer, key) for key in ("first_token_s", "attention_s")]
        peak = [number(row["peak_GiB"])] * on_gpu
        return [tokens(row["tokens"]), _name(row), *gains, f"{row['keys_read']:.0%}", *peak]

    on_gpu = prefill[0]["peak_GiB"] is not None
    head = ["Prompt", "Cache", "First token, s", "Attention, s", "Keys read", *["GPU's peak, GiB"] * on_gpu]
    return table(head, map(line, prefill))


def prefill_cpu(prefill_cpu: Rows) -> str:
    return prefill(prefill_cpu)


def request(request: Rows) -> str:
    def line(row: Row) -> list[str]:
        gains = [_gain(row, _fastest_stock(request, key), key) for key in ("first_token_s", "attention_s", "answer_s")]
        return [_name(row), *gains, f"{row['keys_read']:.0%}", number(row["peak_GiB"])]

    head = ["Cache", "First token, s", "Its attention, s", "The answer, s", "Keys read", "GPU's peak, GiB"]
    return table(head, map(line, request))


def request_and_answers(request: Rows, long_facts: Rows) -> str:
    """Make the README's table: a whole request beside the stock cache, with the quality of each way."""
    first, answer = (_fastest_stock(request, key) for key in ("first_token_s", "answer_s"))
    rows = [first | {"answer_s": answer["answer_s"]}, *(x for x in request if not x["cache"].startswith(STOCK))]
    rows = [row | {"whole_s": row["first_token_s"] + row["answer_s"]} for row in rows]

    def line(name: str) -> list[object]:
        # A sparse prefill's first row has the chunks that its quality was measured with.
        row = where(rows, cache=name)[0]
        # One sequence of this length decodes densely under `Sparse()`.
        setting = STOCK if name.startswith(STOCK) else name.removesuffix(" + Sparse()")
        quality = one(long_facts, model=row["model"], prompt=row["tokens"], setting=setting)
        speeds = [_gain(row, rows[0], key) for key in ("first_token_s", "whole_s")]
        return [_name(row), *speeds, quality["answers"], f"{quality['KL']:.4f}"]

    answers = f"Answers, of {long_facts[0]['questions']}"
    head = ["Cache", "First token, s", "Whole request, s", answers, "KL"]
    return table(head, map(line, distinct(rows, "cache")))


def _fastest_stock(rows: Rows, key: str) -> Row:
    return min((row for row in rows if row["cache"].startswith(STOCK) and row[key]), key=lambda row: row[key])


def _name(row: Row) -> str:
    return str(row["cache"]) + (f", chunks of {tokens(row['chunk'])}" if row["chunk"] else "")


def _gain(row: Row, peer: Row, key: str) -> str:
    if row[key] is None:
        return ""
    return number(row[key]) + ("" if row is peer else f" ({times(peer[key] / row[key])})")
