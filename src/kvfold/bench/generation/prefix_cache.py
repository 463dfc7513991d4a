"""`enable` at Llama-3.1-8B's shape, in int4: a short call, and the prefix store's memory and look-up.

`ours` is with the switch, and `peer` is what `against` names.
"""

import copy
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...hf import PrefixCache, disable, enable, generate
from ...hf.eval.runner import without_cudnn
from ...hf.model import fingerprint
from ...hf.model.inputs import CACHE
from ...hf.prefix_cache.entry import Entry
from ...hf.prefix_cache.folder import Folder
from ...hf.prefix_cache.index import packed
from ...hf.prefix_cache.memory_tier import MemoryTier
from ...hf.prefix_cache.transfer import Download
from ..common.models import random_llama
from ..common.timing import Row, now, require_close, seconds, versus

CONVERSATIONS, STORED = 20, 1000
LIMIT, STOCK = "8GB", "generate() with DynamicCache"


def measure(device: torch.device, small: bool) -> Iterator[Row]:
    model, system = random_llama(device, small), 256 if small else 8192
    with without_cudnn():
        yield from short_calls(model, 1 if small else 5)
    yield _conversations(model, system)
    yield _look_up(system)


def short_calls(model: Any, repeats: int) -> Iterator[Row]:
    """Time short calls in three ways, which take turns. Prompts are new each time, so the store only costs."""
    models, times = [alike(model) for _ in range(3)], list[list[float]]()
    switches = [enable(models[1], "int4"), enable(models[2], "int4", prefix_cache="2GB")]
    for _ in range(repeats + 2):
        ids, outputs = random_ids(model, 100), []
        times.append([])
        for own in models:
            start = now(model.device)
            outputs.append(greedy(own, ids, 20))
            times[-1].append((now(model.device) - start) * 1e3)
        for output in outputs[1:]:  # a prompt's pass sees its own tokens exact
            require_close("a short call", output.logits[0], outputs[0].logits[0], 0.1)
        del outputs, output  # a cache that is held is not used again
    plain, *ours = map(statistics.median, zip(*times[2:], strict=True))
    for name, own in zip(("A short call", "A short call, with a prefix store"), ours, strict=True):
        yield versus(name, "ms", own, plain, STOCK)
    for switch in switches:
        switch.clear()


def fingerprint_cost(model: Any) -> Row:
    """A call's look at its model. The peer sums the same bytes, and so would miss a permutation."""

    def ours() -> bytes:
        return fingerprint.take(model, model.base_model).digest()

    def plain_sum() -> list[int]:
        return torch.stack([x.detach().view(-1).view(torch.int64).sum() for x in model.parameters()]).tolist()

    weight, before = next(model.parameters()).data, ours()
    for is_same in (False, True):
        weight[[1, 2]] = weight[[2, 1]]
        if (ours() == before) != is_same:
            raise RuntimeError("The fingerprint does not follow the order of the weights.")
    own, peer = (seconds(x, model.device, repeats=15) * 1e3 for x in (ours, plain_sum))
    return versus("The model's fingerprint", "ms", own, peer, "a plain sum of the weights")


def crowded_folder(count: int, tokens: int) -> Iterator[Row]:
    """Time the opening of a folder, and a look-up, among prompts that differ only at their ends, the worst case.

    Their states are empty. Half can be cropped, and half, as a recurrent model's, cannot. The slower half counts.
    """
    system, cpu, keys = torch.randint(50_000, (tokens,)), torch.device("cpu"), [bytes([x] * 32) for x in (0, 1)]

    def prompt(index: int, more: int = 0) -> bytes:
        return packed(torch.cat([system, torch.full((50 + more,), index)]))

    def look_up(store: PrefixCache, index: int) -> None:
        if store.find(keys[index % 2], prompt(index, 9)).found.tokens != tokens + 50:
            raise RuntimeError("A stored prompt was not found.")

    with tempfile.TemporaryDirectory() as path:
        folder = Folder(Path(path), 2**40)
        for index in range(count):
            folder.write(Entry(keys[index % 2], prompt(index), [], index % 2 * (tokens + 50)), {})
        opening = seconds(lambda: look_up(PrefixCache(disk=LIMIT, path=path), 1), cpu)
        store = PrefixCache(disk=LIMIT, path=path)
        times = [seconds(partial(look_up, store, count // 3 + x), cpu, repeats=21) for x in (0, 1)]
    among = f"{count:,} prompts of {tokens} tokens"
    yield versus(f"Opening a folder of {among}, with the first look-up", "ms", opening * 1e3, None, None)
    yield versus(f"A look-up in a folder of {among}", "ms", max(times) * 1e3, None, None)


def _conversations(model: Any, tokens: int) -> Row:
    switched, system, sizes = alike(model), random_ids(model, tokens), []
    with enable(switched, "int4", prefix_cache=LIMIT) as switch:
        for index in range(CONVERSATIONS):
            ids = torch.cat([system, system.new_full((1, 1), index + 1), random_ids(model, 44)], 1)
            greedy(switched, ids, 5)
            sizes.append(switch.nbytes / 1e6)
    name = f"The store, with {CONVERSATIONS} conversations of 50 tokens after the same {tokens}"
    return versus(name, "MB", sizes[-1], sizes[0], "one conversation")


def _look_up(tokens: int) -> Row:
    """Time a look-up among prompts that differ only at their ends, the worst case. Their states are empty."""
    store, system = MemoryTier("host", 1), torch.randint(50_000, (tokens,))
    prompts = [packed(torch.cat([system, torch.tensor([x] * 50)])) for x in range(STORED)]
    for ids in prompts:
        store.add(Entry(b"", ids, []), lambda entry, first: iter(()), Download())
    if any(store.find(b"", ids).tokens != tokens + 50 for ids in prompts[::100]):
        raise RuntimeError("A stored prompt was not found.")
    time = seconds(lambda: store.find(b"", prompts[STORED // 3]), torch.device("cpu"), repeats=21)
    return versus(f"A look-up among {STORED:,} prompts of {tokens} tokens", "ms", time * 1e3, None, None)


def alike(model: Any) -> Any:
    """Make another model on the same weights, with no switch."""
    twin = copy.deepcopy(model, {id(x): x for x in model.parameters()})
    disable(twin)
    return twin


def random_ids(model: Any, tokens: int) -> Tensor:
    return torch.randint(3, model.config.vocab_size, (1, tokens), device=model.device)


def greedy(model: Any, ids: Tensor, new: int, cache: Any = None) -> Any:
    """Generate greedily: through the model's switch, if it has one and there is no `cache`."""
    own: dict[str, Any] = {} if cache is None else {CACHE: cache}
    return (model.generate if cache is None else partial(generate, model))(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, do_sample=False, eos_token_id=[], pad_token_id=0,
        output_logits=True, return_dict_in_generate=True, **own,
    )  # fmt: skip
