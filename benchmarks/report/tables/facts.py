"""Tables of the answers that each cache keeps, and of what `compress` takes."""

from kvfold.data import KINDS
from results import Row, Rows

from ..cells import distinct, number, one, table, times, tokens, where


def facts(facts: Rows) -> str:
    def line(setting: str) -> list[str]:
        rows = where(facts, setting=setting)
        cells = (f"{row['facts']} ({row['KL']:.4f})" for row in rows)
        return [setting, f"{rows[0]['kept']:.2f}", f"{max(row['share'] for row in rows):.3f}", *cells]

    models = [name.split("-")[1] for name in distinct(facts, "model")]
    return table(["Cache", "Tokens kept", "Bytes", *models], map(line, distinct(facts, "setting")))


def facts_beside_kvpress(facts: Rows, kvpress_facts: Rows) -> str:
    def line(library: str, row: Row) -> list[str]:
        cells = (f"{row[f'{kind}_facts']} ({row[f'{kind}_KL']:.4f})" for kind in ("prose", "code"))
        return [library, row["setting"], f"{row['share']:.3f}", *cells]

    ours = where(facts, model=kvpress_facts[0]["model"])
    left_out = ("int4, KeyDiff with a profile", "int4, Auto")
    body = [line("kvfold", row) for row in ours if row["setting"] not in left_out]
    return table(["", "Cache", "Bytes", "Prose", "Code"], body + [line("kvpress", row) for row in kvpress_facts])


def compress(compress: Rows) -> str:
    [row] = compress
    body = [
        ["Time, s", number(row["compress_s"]), f"{times(row['prefills'])} the prefill's {number(row['prefill_s'])}"],
        ["Scratch, GB", number(row["scratch_GB"], 2), ""],
        ["`nbytes`, MB", number(row["after_MB"]), f"{number(row['before_MB'])} before"],
        ["Freed, by the allocator, MB", number(row["freed_MB"]), ""],
        [
            "Decode attention at 16 rows, us",
            number(row["attend_us"]),
            f"{times(row['speedup'])} the speed of the best bf16 kernel ({row['peer']}, {number(row['peer_us'])})",
        ],
    ]
    return table(["", f"`compress(keep={row['keep']})`", "Beside"], body)


def long_facts(long_facts: Rows) -> str:
    """Make a table for each model and length, of the answers and the KL after long documents."""

    def line(row: Row) -> list[object]:
        is_dense = "Sparse(" in row["setting"] and row["sparse_budget"] is None
        read = f"{row['sparse_budget']:,}" if row["sparse_budget"] else "all" * is_dense
        hits = "" if row["hit_rate"] is None else f"{row['hit_rate']:.0%}"
        counts = [row["answers"], f"{row['lost']} / {row['gained']}", *(row.get(kind, "") for kind in KINDS)]
        return [row["setting"], f"{row['share']:.3f}", f"{row['KL']:.4f}", *counts, read, hits]

    def of_model(rows: Rows) -> str:
        first = rows[0]
        head = ["Cache", "Bytes", "KL", f"Answers, of {first['questions']}", "Lost / gained"]
        body = table([*head, "Prose", "Code", "Lines", "UUIDs", "A step reads", "Hit rate"], map(line, rows))
        return f"{_model(first)} after {tokens(first['prompt'])} tokens:\n\n{body}"

    runs = dict.fromkeys((row["model"], row["prompt"]) for row in long_facts)
    return "\n\n".join(of_model(where(long_facts, model=model, prompt=prompt)) for model, prompt in runs)


def limits(limits: Rows) -> str:
    """Make the table of the answers under each memory limit."""

    def line(row: Row) -> list[object]:
        limit = "None" if row is first else f"1/{row['divisor']}" + ", `offload=False`" * (row["offload"] is False)
        return [limit, row["chosen"], f"{row['share']:.3f}", row["answers"], *(row[kind] for kind in KINDS)]

    first = limits[0]
    head = ["`max_bytes`", "Chosen", "Bytes", f"Answers, of {first['questions']}", "Prose", "Code", "Lines", "UUIDs"]
    lead = f"{_model(first)} after {tokens(first['prompt'])} tokens. Its profile takes {number(first['profile_s'])} s"
    return f"{lead}, once the kernels are compiled.\n\n{table(head, map(line, limits))}"


def ruler(ruler: Rows) -> str:
    """Make the table of RULER's scores, from 0 to 100, with the full cache first."""

    def line(setting: str) -> list[str]:
        scores = [one(ruler, setting=setting, task=task)["score"] for task in tasks]
        return [setting, *(f"{score:.1f}" for score in (*scores, sum(scores) / len(scores)))]

    first, tasks = ruler[0], distinct(ruler, "task")
    settings = sorted(distinct(ruler, "setting"), key=lambda name: (name not in ("DynamicCache", "exact"), name))
    body = table(["Cache", *(f"`{task}`" for task in tasks), "Mean"], map(line, settings))
    return f"{_model(first)} at {tokens(first['length'])} tokens, on {first['samples']} samples a task:\n\n{body}"


def _model(row: Row) -> str:
    return str(row["model"]) + (f", with weights {row['weights']}," if row["weights"] else "")
