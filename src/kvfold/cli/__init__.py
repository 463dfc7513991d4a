"""The `kvfold` command. Each command imports torch itself, so that help and usage errors come at once."""

import enum
import io
import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from ..errors import CacheError
from ..io.sizes import parse_bytes, parse_tokens

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

app = typer.Typer(
    help="A KV cache that is smaller and faster than the full one.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Model = Annotated[str, typer.Option(help="A name on the Hugging Face hub, or a folder.")]
FormatName = Annotated[
    str | None,
    typer.Option(
        help="exact, fp8, int8, int4, plain-int8, or 2, 4 or 8 bits each for keys and values, as in k8v4 and k4v2.",
        show_default="int8; fp8 for a latent cache",
    ),
]
Document = Annotated[Path | None, typer.Option(help="A UTF-8 text file that the model reads first.")]
MaxNewTokens = Annotated[int, typer.Option(min=1, help="The longest answer, in tokens.")]
SaveCache = Annotated[Path | None, typer.Option(help="Save the cache here afterwards, to go on from it later.")]
LoadCache = Annotated[Path | None, typer.Option(help="Go on from a saved cache, without reading its text again.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]


class Dtype(enum.StrEnum):
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


class PolicyName(enum.StrEnum):
    auto = "auto"
    rkv = "rkv"
    snapkv = "snapkv"
    keydiff = "keydiff"
    streaming = "streaming"
    endless = "endless"


Evict = Annotated[
    PolicyName | None,
    typer.Option(
        help="Which tokens to keep within --budget. endless is streaming that may outrun the model's context.",
        case_sensitive=False,
        show_default="auto, with a budget",
    ),
]
Budget = Annotated[
    str | None, typer.Option(help="Tokens kept for each KV head, such as 2k.", metavar="COUNT", show_default="all")
]
Keep = Annotated[
    float | None,
    typer.Option(
        help="Compress the document to this share of its tokens, such as 0.35, before the question.", metavar="SHARE"
    ),
]
ProfileFile = Annotated[
    Path | None,
    typer.Option(
        help="Each head's share of a budget, from kvfold.calibrate.", metavar="FILE", show_default="the stored one"
    ),
]
NoProfile = Annotated[bool, typer.Option("--no-profile", help="Give all heads the same budget, which loses facts.")]


class Suite(enum.StrEnum):
    attention = "attention"
    lengths = "lengths"
    uneven = "uneven"
    drafts = "drafts"
    heads = "heads"
    writes = "writes"
    memory = "memory"
    generate = "generate"
    overheads = "overheads"
    startup = "startup"
    million = "million"
    load = "load"
    mla = "mla"
    paging = "paging"
    throughput = "throughput"
    compress = "compress"
    switch = "switch"
    video = "video"
    cpu = "cpu"
    switch_cpu = "switch_cpu"
    quality = "quality"
    eviction = "eviction"
    endless = "endless"
    facts = "facts"


# These start new processes or download a model, and most take many minutes on a CPU.
SLOW = (
    Suite.overheads,
    Suite.startup,
    Suite.cpu,
    Suite.switch_cpu,
    Suite.quality,
    Suite.eviction,
    Suite.endless,
    Suite.facts,
)


@app.command()
def generate(
    prompt: Annotated[str, typer.Argument(help="What to ask.")],
    model: Model = DEFAULT_MODEL,
    format: FormatName = None,
    policy: Evict = None,
    budget: Budget = None,
    profile: ProfileFile = None,
    no_profile: NoProfile = False,
    file: Document = None,
    keep: Keep = None,
    max_new_tokens: MaxNewTokens = 256,
    save_cache: SaveCache = None,
    load_cache: LoadCache = None,
) -> None:
    """Stream an answer, then report the cache's bytes, the speed and the back end on stderr."""
    from . import inputs

    document = inputs.read_document(file)
    text = inputs.join(document, prompt)
    inputs.check_files(save_cache, load_cache)
    inputs.check_keep(keep, policy or budget, file or load_cache)
    kept = inputs.check_budget(policy, budget)
    source = inputs.check_profile(profile, no_profile, is_evicting=kept is not None, saved=load_cache)
    from .conversation import Conversation, make_policy

    conversation = Conversation(model, format, make_policy(policy, kept), load_cache, text, source, keep)
    if keep is not None:
        conversation.compress(document, text, keep)
    conversation.answer(text, max_new_tokens)
    conversation.save(save_cache)


@app.command()
def chat(
    model: Model = DEFAULT_MODEL,
    format: FormatName = None,
    policy: Evict = None,
    budget: Budget = None,
    profile: ProfileFile = None,
    no_profile: NoProfile = False,
    file: Document = None,
    keep: Keep = None,
    max_new_tokens: MaxNewTokens = 256,
    save_cache: SaveCache = None,
    load_cache: LoadCache = None,
) -> None:
    """Answer one line at a time, keeping one cache across the turns. Ctrl-D ends it."""
    from . import inputs

    document = inputs.read_document(file)
    inputs.check_files(save_cache, load_cache)
    inputs.check_keep(keep, policy or budget, file or load_cache)
    kept = inputs.check_budget(policy, budget)
    source = inputs.check_profile(profile, no_profile, is_evicting=kept is not None, saved=load_cache)
    from .conversation import Conversation, make_policy

    conversation = Conversation(model, format, make_policy(policy, kept), load_cache, document, source, keep)
    for line in inputs.typed_lines():
        text = inputs.join(document, line)
        if keep is not None:
            conversation.compress(document, text, keep)
        conversation.answer(text, max_new_tokens)
        document, keep = [], None
        conversation.save(save_cache)  # after each turn, so that an interruption loses one at the most


@app.command("eval")
def evaluate(
    model: Model = DEFAULT_MODEL,
    text: Annotated[Path | None, typer.Option(help="A UTF-8 text file.", show_default="Pride and Prejudice")] = None,
    tokens: Annotated[
        str | None, typer.Option(help="How much of it to use.", metavar="COUNT", show_default="up to 2k")
    ] = None,
    profile: ProfileFile = None,
    no_profile: NoProfile = False,
    json: Json = False,
    plot: Annotated[Path | None, typer.Option(help="Draw quality against bytes in this .png, .svg or .pdf.")] = None,
) -> None:
    """Compare the settings, and transformers' own caches, on your model and text."""
    from . import inputs

    count = None if tokens is None else parse_tokens(tokens)
    document = inputs.read_document(text or Path(__file__).parent.parent / "bench" / "pride-and-prejudice.txt")
    inputs.check_picture(plot)
    source = inputs.check_profile(profile, no_profile)
    from .evaluation import run

    run(model, document, count, source, json, plot)


@app.command()
def plan(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, a folder, or a config.json.")],
    tokens: Annotated[str, typer.Option(help="The length of a row, such as 128k.", metavar="COUNT")],
    batch: Annotated[int, typer.Option(min=1, help="The number of rows.")] = 1,
    memory: Annotated[
        str | None, typer.Option(help="Room for weights and cache, such as 24GB.", metavar="SIZE")
    ] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="What the model runs in.", show_default="the config's")] = None,
    profile: ProfileFile = None,
    no_profile: NoProfile = False,
    json: Json = False,
) -> None:
    """Say what each setting would take, and which ones fit. It needs only the model's config."""
    from . import inputs

    count, room = parse_tokens(tokens), None if memory is None else parse_bytes(memory)
    source = inputs.check_profile(profile, no_profile)
    from .fitting import run

    run(model, count, batch, room, dtype, source, json)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")],
    profile: Annotated[
        Path | None,
        typer.Option(help="Key statistics, from kvfold.calibrate.", metavar="FILE", show_default="the stored one"),
    ] = None,
    no_profile: Annotated[bool, typer.Option("--no-profile", help="Only rotate keys, which is less accurate.")] = False,
) -> None:
    """Run vllm serve with an int4 cache. All other arguments are vLLM's, such as --kv-cache-dtype kvfold_int8."""
    from . import inputs, serving

    serving.run(model, context.args, inputs.check_profile(profile, no_profile))


@app.command()
def bench(
    suites: Annotated[list[Suite] | None, typer.Argument(show_default="the quick ones")] = None,
    json: Json = False,
    small: Annotated[bool, typer.Option("--small", help="Small shapes, as on a machine without a GPU.")] = False,
) -> None:
    """Measure speed, memory or quality, each beside its peers in the same run."""
    from .report import run

    run([suite.value for suite in suites or Suite if suites or suite not in SLOW], json, small)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may answer in characters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    # For a repository with no safetensors weights, transformers would ask the hub to open a pull request on it.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    try:
        try:
            app()
        finally:
            print(end="", flush=True)  # a full disk may show only now
    except CacheError as error:
        _fail(str(error))
    except OSError as error:
        sys.stdout = None  # or Python would try to write the rest as it exits
        _fail(f"{error.filename or 'Cannot write the output'}: {error.strerror}." if error.strerror else str(error))


def _fail(message: str) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise SystemExit(1) from None
