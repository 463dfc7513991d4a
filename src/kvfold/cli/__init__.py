"""The `kvfold` command. Each command imports torch itself, so that help and usage errors come at once."""

import enum
import io
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from .. import __version__, data
from ..bench import SUITES
from ..errors import CacheError
from ..io.sizes import parse_bytes, parse_tokens
from . import inputs
from .request import LONGEST_ANSWER, PREFIX_SIZE, Request

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

app = typer.Typer(
    help="A KV cache that is smaller and faster than the full one.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Model = Annotated[str, typer.Option(help="A name on the Hugging Face hub, or a folder. It may be a LoRA adapter.")]
FormatName = Annotated[
    str | None,
    typer.Option(
        help="exact, fp8, int8, int4, plain-int8, or 2, 4 or 8 bits each for keys and values, as in k8v4 and k4v2.",
        show_default="int8; fp8 for a latent cache",
    ),
]
Document = Annotated[
    list[Path] | None, typer.Option(help="A UTF-8 text file that the model reads first. Repeat it for more.")
]
System = Annotated[str | None, typer.Option(help="The system prompt.", metavar="TEXT", show_default="the model's")]
Temperature = Annotated[
    float | None,
    typer.Option(help="Sample at this temperature. 0 takes the likeliest token.", show_default="the model's"),
]
TopP = Annotated[
    float | None,
    typer.Option(help="Sample from the likeliest tokens that add up to this, such as 0.9.", show_default="the model's"),
]
Seed = Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="Make sampled answers repeat.")]
Device = Annotated[
    str | None,
    typer.Option(help="Where the model runs, such as cpu or cuda:1.", show_default="the GPU, if there is one"),
]
MaxNewTokens = Annotated[int, typer.Option(min=1, help="The longest answer, in tokens.")]
MaxNewTokensOrNone = Annotated[
    int, typer.Option(min=0, help="The longest answer, in tokens. 0 only reads the document, for --save-cache.")
]
Memory = Annotated[
    str | None,
    typer.Option(
        help="The most that the cache may take, such as 4GB; auto is what is free. It picks the setting.",
        metavar="auto|SIZE",
        show_default="no limit",
    ),
]
SaveCache = Annotated[Path | None, typer.Option(help="Save the cache here afterwards, to go on from it later.")]
LoadCache = Annotated[Path | None, typer.Option(help="Go on from a saved cache, without reading its text again.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]


class Dtype(enum.StrEnum):
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


class BackendName(enum.StrEnum):
    triton = "triton"
    numba = "numba"
    reference = "reference"


Precision = Annotated[
    Dtype | None,
    typer.Option(help="What the model runs in.", case_sensitive=False, show_default="the model's; float32 on a CPU"),
]
Backend = Annotated[
    BackendName | None,
    typer.Option(
        help="Whose kernels run. reference is plain PyTorch.",
        case_sensitive=False,
        show_default="triton on a GPU, numba on a CPU",
    ),
]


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
SparseBudget = Annotated[
    str | None,
    typer.Option(
        help="Keep every token, and read only so many for each KV head in a step. auto follows the length.",
        metavar="auto|COUNT",
        show_default="all",
    ),
]
SparsePrefill = Annotated[
    bool,
    typer.Option("--sparse-prefill", help="Read a long prompt sooner, by sampling older tokens. It can lose answers."),
]
Offload = Annotated[bool, typer.Option("--offload", help="With --sparse, keep the codes in the host's memory.")]
PrefixFolder = Annotated[
    Path | None,
    typer.Option(help="Keep what is read in this folder, and start from what it already has.", metavar="FOLDER"),
]
PrefixSize = Annotated[
    str | None, typer.Option(help="The most that --prefix-cache may hold.", metavar="SIZE", show_default=PREFIX_SIZE)
]
ProfileFile = Annotated[
    Path | None,
    typer.Option(
        help="Each head's share of a budget, from kvfold.calibrate.", metavar="FILE", show_default="the stored one"
    ),
]
NoProfile = Annotated[bool, typer.Option("--no-profile", help="Give all heads the same budget, which loses facts.")]


Suite = enum.StrEnum("Suite", list(SUITES))  # type: ignore[misc]
Kind = enum.StrEnum("Kind", list(data.KINDS))  # type: ignore[misc]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"kvfold {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _request(options: dict[str, Any], document: inputs.Text) -> Request:
    """The back end's name goes on as a plain string, since caches report it."""
    options = {name: x.value if isinstance(x, enum.Enum) else x for name, x in options.items()}
    return Request(document=document, **{name: x for name, x in options.items() if name not in ("prompt", "file")})


@app.command()
def generate(
    prompt: Annotated[str, typer.Argument(help="What to ask.", show_default=False)] = "",
    model: Model = DEFAULT_MODEL,
    file: Document = None,
    system: System = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: Seed = None,
    max_new_tokens: MaxNewTokensOrNone = LONGEST_ANSWER,
    memory: Memory = None,
    format: FormatName = None,
    policy: Evict = None,
    budget: Budget = None,
    profile: ProfileFile = None,
    no_profile: NoProfile = False,
    sparse: SparseBudget = None,
    sparse_prefill: SparsePrefill = False,
    offload: Offload = False,
    keep: Keep = None,
    save_cache: SaveCache = None,
    load_cache: LoadCache = None,
    prefix_cache: PrefixFolder = None,
    prefix_cache_size: PrefixSize = None,
    dtype: Precision = None,
    device: Device = None,
    backend: Backend = None,
) -> None:
    """Stream an answer, then report the cache's bytes, the speed and the back end on stderr.

    A text that is piped in is read as --file is. Beside --load-cache, ask for that with --file -.
    """
    options = dict(locals())
    # A shell loop that asks many questions about one document has those questions on its stdin.
    is_piped = not file and not (load_cache and prompt) and not inputs.is_typed()
    document = inputs.read_document(inputs.STDIN, may_be_empty=True) if is_piped else inputs.read_documents(file)
    request = _request(options, document)
    if not max_new_tokens:
        inputs.check_reading(prompt, document or keep, save_cache, prefix_cache)
    opening = inputs.join(document, prompt) if max_new_tokens else document
    from .conversation import Conversation

    conversation = Conversation(request, opening)
    if max_new_tokens:
        conversation.ask(prompt)
    conversation.save(save_cache)


@app.command()
def chat(
    model: Model = DEFAULT_MODEL,
    file: Document = None,
    system: System = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: Seed = None,
    max_new_tokens: MaxNewTokens = LONGEST_ANSWER,
    memory: Memory = None,
    format: FormatName = None,
    policy: Evict = None,
    budget: Budget = None,
    profile: ProfileFile = None,
    no_profile: NoProfile = False,
    sparse: SparseBudget = None,
    sparse_prefill: SparsePrefill = False,
    offload: Offload = False,
    keep: Keep = None,
    save_cache: SaveCache = None,
    load_cache: LoadCache = None,
    prefix_cache: PrefixFolder = None,
    prefix_cache_size: PrefixSize = None,
    dtype: Precision = None,
    device: Device = None,
    backend: Backend = None,
) -> None:
    """Answer one line at a time from one cache. /reset starts again, /save FILE saves it, and /quit ends it."""
    options = dict(locals())
    if inputs.STDIN in (file or ()):
        raise CacheError("chat reads its questions from stdin, so --file must name a file. generate takes --file -.")
    request = _request(options, inputs.read_documents(file))
    from .chatting import run
    from .conversation import Conversation

    run(Conversation(request, request.document))


@app.command("eval")
def evaluate(
    model: Model = DEFAULT_MODEL,
    text: Annotated[
        list[Path] | None,
        typer.Option(help="A UTF-8 text file, or - for stdin. Repeat it for more.", show_default="Pride and Prejudice"),
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option(
            help="The length of a document, up to the model's context.", metavar="COUNT", show_default="up to 2k"
        ),
    ] = None,
    kind: Annotated[
        list[Kind] | None,
        typer.Option(
            help="A kind of document to read beside the text, which is prose. Repeat it for more.",
            case_sensitive=False,
            show_default="all, above 2k tokens",
        ),
    ] = None,
    documents: Annotated[int, typer.Option(min=1, help="How many to read of each kind, with 16 questions each.")] = 1,
    seed: Annotated[int, typer.Option(min=0, help="Decides the facts, and the order of the questions.")] = 0,
    setting: Annotated[
        list[str] | None,
        typer.Option(
            help="A setting to compare, such as int4, int4+auto:25%, int4+compress:0.35, int4+sparse, or "
            "int4+mine.py:MyPolicy:512 for a policy in your own file. Repeat it for more.",
            show_default="the usual ones",
        ),
    ] = None,
    profile: ProfileFile = None,
    no_profile: NoProfile = False,
    json: Json = False,
    plot: Annotated[Path | None, typer.Option(help="Draw quality against bytes in this .png, .svg or .pdf.")] = None,
    kept: Annotated[
        Path | None, typer.Option(help="Draw which tokens each head kept in this .png, .svg or .pdf.")
    ] = None,
    dtype: Precision = None,
    device: Device = None,
    backend: Backend = None,
) -> None:
    """Compare settings with the full cache, on your model and text."""
    count = None if tokens is None else parse_tokens(tokens)
    prose = "".join(inputs.read_documents(text)) if text else data.read_text(*data.TEXTS["prose"])
    inputs.check_picture(plot)
    inputs.check_picture(kept)
    if plot and kept and plot.resolve() == kept.resolve():
        raise CacheError(f"--plot and --kept would both write {plot}. Give them two names.")
    source = inputs.check_profile(profile, no_profile)
    from .evaluation import compare, show

    comparison = compare(
        model,
        prose,
        setting or None,
        source,
        kept is not None,
        tokens=count,
        kinds=[x.value for x in kind] if kind else None,
        documents=documents,
        seed=seed,
        dtype=dtype,
        device=device,
        backend=backend and backend.value,
    )
    show(comparison, json, plot, kept)
    if setting and comparison.notes:  # one that was asked for did not run
        raise typer.Exit(1)


@app.command()
def plan(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, a folder, or a config.json.")],
    tokens: Annotated[
        str | None,
        typer.Option(help="The length of a sequence, such as 128k.", metavar="COUNT", show_default="as many as fit"),
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="The number of sequences.")] = 1,
    memory: Annotated[
        str | None, typer.Option(help="Room for weights and cache, such as 24GB.", metavar="SIZE")
    ] = None,
    weights: Annotated[
        str | None,
        typer.Option(help="What the weights take, such as 5.6GB.", metavar="SIZE", show_default="from the config"),
    ] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="What the model runs in.", show_default="the config's")] = None,
    no_offload: Annotated[bool, typer.Option("--no-offload", help="Count on no memory but --memory.")] = False,
    profile: ProfileFile = None,
    no_profile: NoProfile = False,
    json: Json = False,
) -> None:
    """Say what each setting would take, or without --tokens how many fit. It needs only the model's config."""
    if tokens is None and memory is None:
        raise CacheError("plan needs --memory to say how many tokens fit, or --tokens to say what they take.")
    count = None if tokens is None else parse_tokens(tokens)
    room, given = (None if size is None else parse_bytes(size) for size in (memory, weights))
    source = inputs.check_profile(profile, no_profile)
    from .fitting import Planner

    Planner(model, batch, room, given, dtype, source, not no_offload).show(count, json)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")],
    profile: Annotated[
        Path | None,
        typer.Option(help="Key statistics, from kvfold.calibrate.", metavar="FILE", show_default="the stored one"),
    ] = None,
    no_profile: Annotated[bool, typer.Option("--no-profile", help="Only rotate keys, which is less accurate.")] = False,
    sparse: SparseBudget = None,
    sparse_prefill: SparsePrefill = False,
) -> None:
    """Run vllm serve with an int4 cache. All other arguments are vLLM's, such as --kv-cache-dtype kvfold_int8."""
    from . import serving

    budget = None if sparse is None else inputs.check_sparse(sparse, sparse_prefill, False, None, None) or "auto"
    serving.run(model, context.args, inputs.check_profile(profile, no_profile), budget, sparse_prefill)


@app.command()
def bench(
    suites: Annotated[list[Suite] | None, typer.Argument(show_default="the quick ones")] = None,
    json: Json = False,
    small: Annotated[bool, typer.Option("--small", help="Small shapes, as on a machine without a GPU.")] = False,
) -> None:
    """Measure speed, memory or quality, each beside its peers in the same run."""
    from .report import run

    run([x.value for x in suites or ()] or [name for name, x in SUITES.items() if not x.is_slow], json, small)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may answer in characters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.stdin is None:  # it was closed
        sys.stdin = io.StringIO()
    if isinstance(sys.stdin, io.TextIOWrapper) and not inputs.is_typed():  # a pipe is read as a file is
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    # For a repository with no safetensors weights, transformers would ask the hub to open a pull request on it.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    logging.getLogger("kvfold").addHandler(logging.lastResort)  # type: ignore[arg-type]  # whatever handlers others add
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
