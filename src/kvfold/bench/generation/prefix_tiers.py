"""A stored prefix's first token from each tier, and what storing it costs, at Llama-3.1-8B's shape in int4.

The prefix is computed once, and seeds each store. The folder is a temporary one, so `TMPDIR` chooses the disk. Each
figure for the disk comes from a process of its own, whose kernels a short prompt in another folder has loaded.
"""

import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE, Popen
from typing import IO, Any, cast

import torch
from torch import Tensor

from ...hf import PrefixCache, disable, enable, for_model
from ...hf.model.inputs import CACHE
from ...hf.prefix_cache.blocks import token_bytes
from ..common.models import fill, random_llama
from ..common.timing import Row, now, require_close, seconds, versus
from .prefix_cache import LIMIT, STOCK, alike, fingerprint_cost, greedy, random_ids

TOKENS, SMALL_TOKENS, REST, TURN = 32768, 512, 100, 200
DISKS = ("from the page cache", "from a cold disk")


def measure(device: torch.device, small: bool) -> Iterator[Row]:
    with new_processes(device, small) as processes:
        yield from tiers(random_llama(device, small), small, processes)


@contextmanager
def new_processes(device: torch.device, small: bool) -> Iterator[list[Popen[bytes]]]:
    """Start a process for each of the `DISKS`. It prints a line when it is warm, and then waits for a question."""
    command = [sys.executable, "-m", __name__, str(device), str(int(small))]
    with ExitStack() as stack:
        yield [stack.enter_context(Popen(command, stdin=PIPE, stdout=PIPE)) for _ in DISKS]


def tiers(model: Any, small: bool, processes: Sequence[Popen[bytes]]) -> Iterator[Row]:
    tokens, hits, writes, decoded = (SMALL_TOKENS, 1, 1, 4) if small else (TOKENS, 5, 3, 64)
    plain, switched, ids = alike(model), alike(model), random_ids(model, tokens)
    with torch.no_grad():
        switched(ids[:, :-REST], logits_to_keep=1, **{CACHE: (prefix := for_model(switched, "int4"))})
    for process in processes:
        cast(IO[bytes], process.stdout).readline()
    cold = seconds(lambda: greedy(plain, ids, 1), model.device, repeats=1)

    def checked(time: float, logits: Tensor) -> float:
        wanted = greedy(switched, ids, 1, prefix.fork()).logits[0]
        require_close("the stored prefix", logits.to(wanted.device), wanted, 0.1)
        ids[0, -REST] = ids[0, -REST] % 100 + 1  # the next prompt parts from this one here
        return time

    def row(source: str, time: float) -> Row:
        name = f"First token of {tokens} tokens, all but {REST} stored{source}"
        return versus(name, "ms", time * 1e3, cold * 1e3, STOCK)

    for source, store in (("", PrefixCache(device=LIMIT)), (" in host memory", PrefixCache(host=LIMIT))):
        (switch := enable(switched, "int4", prefix_cache=store)).seed(prefix)
        times = [checked(*_first_token(switched, switch, ids)) for _ in range(hits + 1)]
        yield row(source, statistics.median(times[1:]))
        switch.clear()
    with tempfile.TemporaryDirectory() as folder:
        (switch := enable(switched, "int4", prefix_cache=PrefixCache(disk=LIMIT, path=folder))).seed(prefix)
        switch.flush()
        for source, process in zip(DISKS, processes, strict=True):
            if source == DISKS[0] or _drop_from_page_cache(Path(folder)):
                time, logits = json.loads(process.communicate(json.dumps([folder, ids.tolist()]).encode())[0])
                yield row(f" on disk, in a new process, {source}", checked(time, torch.tensor(logits)))
        yield from _while_writing(switched, switch, prefix, writes, decoded)
        yield _written_for_a_turn(switched, switch, ids, Path(folder))
    disable(switched)
    yield fingerprint_cost(model)


def _first_token(model: Any, switch: Any, ids: Tensor) -> tuple[float, Tensor]:
    """Return the seconds and the logits of a call for one token, which includes storing its prompt."""
    switch.flush()
    start = now(model.device)
    logits = greedy(model, ids, 1).logits[0]
    time = now(model.device) - start
    if switch.last.reused_tokens != ids.shape[1] - REST:
        raise RuntimeError("The prefix was not reused.")
    return time, logits


def _while_writing(model: Any, switch: Any, prefix: Any, repeats: int, new: int) -> Iterator[Row]:
    """Time a short call that begins as a long prefix's write does, and one without. It leaves the prefix on disk."""
    decoding, ids, times, device = alike(model), random_ids(model, 20), [], model.device
    with enable(decoding, "int4"):
        wanted = [greedy(decoding, ids, new).sequences for _ in range(2)][-1]
        for _ in range(repeats):
            switch.clear()
            idle = now(device)
            greedy(decoding, ids, new)
            copying = now(device)
            switch.seed(prefix)
            writing = now(device)
            found = greedy(decoding, ids, new).sequences
            decoded = now(device)
            switch.flush()
            times.append([copying - idle, writing - copying, decoded - writing, now(device) - writing])
            if not torch.equal(found, wanted):
                raise RuntimeError("A write changed the tokens of a call.")
    alone, copied, beside, written = (statistics.median(x) * 1e3 for x in zip(*times, strict=True))
    tokens = prefix.get_seq_length() + REST
    yield versus(f"Decoding {new} tokens while {tokens} are written", "ms", beside, alone, "with no write")
    yield versus(f"Handing {tokens} tokens to the writer, which a call waits for", "ms", copied, None, None)
    yield versus("Until that write, and the decoding, have ended", "ms", written, None, None)


def _written_for_a_turn(model: Any, switch: Any, ids: Tensor, folder: Path) -> Row:
    """Count the bytes of the files that one more turn adds to a folder, once it holds these ids."""
    greedy(model, ids, 1)
    switch.flush()
    before = set(folder.rglob("*.safetensors"))
    greedy(model, torch.cat([ids, random_ids(model, TURN)], 1), 1)
    switch.flush()
    if switch.last.reused_tokens != ids.shape[1]:
        raise RuntimeError("The conversation was not reused.")
    written = sum(x.stat().st_size for x in set(folder.rglob("*.safetensors")) - before)
    whole = switch.last.core[0].lengths[0] * token_bytes(list(switch.last.core))
    name = f"Files written for a turn of {TURN} tokens after {ids.shape[1]}"
    return versus(name, "MB", written / 1e6, whole / 1e6, "the whole conversation's codes")


def _drop_from_page_cache(folder: Path) -> bool:
    """Have the system forget the folder's files, and tell whether it has a way to."""
    if not hasattr(os, "posix_fadvise"):
        return False
    for path in folder.rglob("*.*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return True


def warm_up(model: Any, tokens: int) -> None:
    """Load the kernels of a hit and of a long history, and then give back the memory that they took."""
    ids = random_ids(model, tokens)
    greedy(model, ids, 1, fill(model, for_model(model, "int4"), 1, tokens - REST))
    with tempfile.TemporaryDirectory() as folder:
        switch = enable(model, "int4", prefix_cache=PrefixCache(disk=LIMIT, path=folder))
        for length in (2 * TURN, 2 * TURN + REST):
            greedy(model, ids[:, :length], 1)
            switch.flush()
        switch.clear()
        disable(model)
    torch.cuda.empty_cache()


def _answer(device: torch.device, small: bool) -> None:
    """Be a new process: read a folder and ids, and print the seconds and the logits of the first token."""
    warm_up(model := random_llama(device, small), SMALL_TOKENS if small else TOKENS)
    print("ready", flush=True)
    if question := sys.stdin.read():
        folder, ids = json.loads(question)
        switch = enable(model, "int4", prefix_cache=PrefixCache(disk=LIMIT, path=folder))
        time, logits = _first_token(model, switch, torch.tensor(ids, device=device))
        print(json.dumps([time, logits.tolist()]))


if __name__ == "__main__":
    _answer(torch.device(sys.argv[1]), sys.argv[2] == "1")
