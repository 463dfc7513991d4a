"""kvfold's int4 in vLLM, beside vLLM's own caches."""

from results import Rows

from ..cells import distinct, number, table, times, where

OURS, SPARSE = "kvfold_int4", "kvfold_int4+sparse"
NAMES = {
    "auto": "bf16", "fp8": "fp8", "int4_per_token_head": "vLLM's int4", OURS: "kvfold's int4",
    SPARSE: "kvfold's int4, sparse",
}  # fmt: skip
PEERS, COLUMNS = ("auto", "fp8"), ("auto", "fp8", OURS, SPARSE)
# By title: the measure, and the feature of the engines that have it.
SPEEDS = {
    "A step at 1 x 1K, ms": ("short_step_ms", ""),
    "A step at 8 x 32K, ms": ("long_step_ms", ""),
    "The same with 3 drafts, ms": ("long_step_ms", "+drafts"),
    "A step at 4 x 128K, ms": ("longest_step_ms", ""),
    "First token of 32K, s": ("prefill_s", ""),
    "The same from host memory, ms": ("load_ms", "+offload"),
    "First token of 128K, s": ("longest_prefill_s", ""),
    "16 requests of 1K with 64 tokens out, s": ("short_requests_s", ""),
    "Output tokens a second": ("output_tokens_per_s", ""),
    "Tokens that fit": ("tokens_that_fit", ""),
}
CASES = {
    "kl": "Decode steps",
    "kl_after_hit": "After a prefix hit",
    "kl_after_preemption": "With a preemption",
    "kl_after_preemption_at_edge": "With one at a block's edge",
}


def vllm_speed(vllm_speed: Rows) -> str:
    body = [[title, *(_gain(vllm_speed, cache, *x) for cache in COLUMNS)] for title, x in SPEEDS.items()]
    body.append(["KL from bf16 after 1K", *(number(_value(vllm_speed, cache, "short_kl"), 2) for cache in COLUMNS)])
    peers = [row for row in where(vllm_speed, measure="back_end") if not row["cache"].startswith(OURS)]
    note = f"In brackets, the gain over the row's best peer. The peers ran on {', '.join(distinct(peers, 'value'))}."
    return f"{table(['', *(NAMES[x] for x in COLUMNS)], body)}\n\n{note}"


def vllm_long(vllm_long: Rows) -> str:
    """Make a row for each cache: a whole long request, many at once, and the answers that it gives."""

    def line(cache: str) -> list[str]:
        anew, again = (_value(vllm_long, cache, x) for x in ("answers", "answers_after_hit"))
        speeds = (_gain(vllm_long, cache, x) for x in ("first_token_s", "request_s", "requests_per_minute"))
        return [NAMES[cache], *speeds, f"{anew}" + (f"; {again} after a prefix hit" if again else "")]

    answers = f"Answers, of {_value(vllm_long, SPARSE, 'questions')}"
    head = ["Cache", "First token, s", "Whole request, s", "Requests a minute, 32 at once", answers]
    return table(head, map(line, COLUMNS))


def vllm_quality(vllm_quality: Rows) -> str:
    def cell(cache: str, case: str) -> str:
        return f"{number(_value(vllm_quality, cache, case), 2)} ({_value(vllm_quality, cache, f'{case}_facts')})"

    caches = [cache for cache in NAMES if where(vllm_quality, cache=cache)]
    body = ([title, *(cell(cache, case) for cache in caches)] for case, title in CASES.items())
    note = f"`for_model` with int4 has {cell('for_model', 'kl')}."
    return f"{table(['KL (facts)', *(NAMES[x] for x in caches)], body)}\n\n{note}"


def _gain(rows: Rows, cache: str, measure: str, feature: str = "") -> str:
    """Format a cache's figure, and for kvfold's its gain over the best of vLLM's own."""
    own, peers = _value(rows, cache + feature, measure), [_value(rows, x + feature, measure) for x in PEERS]
    if cache in PEERS or not own or not any(peers):
        return number(own)
    is_time = measure.endswith(("_ms", "_s")) and not measure.endswith("_per_s")
    return f"{number(own)} ({times(min(x / own if is_time else own / x for x in peers if x))})"


def _value(rows: Rows, cache: str, measure: str) -> float | None:
    return next((row["value"] for row in where(rows, cache=cache, measure=measure)), None)
