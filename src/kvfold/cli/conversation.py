"""A model, its cache, and the tokens that they have seen."""

import math
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import typer
from rich.filesize import decimal
from transformers import TextStreamer

from .. import Format, Profile, Sparse, SparsePrefill, compress, for_model, generate, load
from ..errors import CacheError
from ..hf import generation, prefill
from ..hf.cache.step_state import Call
from ..hf.compression import kvzip
from ..hf.model.config import ModelInfo
from ..hf.model.inputs import CACHE
from ..hf.planner import SMALLEST_BUDGET, Setting
from ..hf.prefix_cache import PrefixCache, PrefixRequest
from ..layer.out_of_memory import OutOfMemory, explaining_out_of_memory
from ..layer.stores.pinned_memory import require_gpu
from ..ops.compiling import StepClock
from ..policies import BUILT_IN, Policy, Streaming
from .inputs import Text, backup_of, join
from .models import choose_device, load_model, without_weights
from .notices import announcing_clock
from .prompts import NO_IDS, Prompter
from .request import LONGEST_ANSWER, PREFIX_SIZE, Request

# In tokens: the longest chunk of an endless stream, and the longest prompt that is read without a progress bar.
ENDLESS_CHUNK, QUIET_PROMPT = 1024, 1024


class _Printer(TextStreamer):
    """Prints the answer as it comes, and notes when each token did."""

    def __init__(self, tokenizer: Any, clock: StepClock) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.clock = clock

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:  # the time to the first token is no decode step's
            self.clock.tick()
        super().put(value)


def make_policy(name: str | None, budget: int | None) -> Policy | None:
    if budget is None:
        return None
    return Streaming(budget, renumber=True) if name == "endless" else BUILT_IN[name or "auto"](budget)


def _require_compressible(plan: ModelInfo, tokens: int, keep: float) -> None:
    """`compress` would refuse these too, but only once the document is read."""
    if not plan.can_evict:
        raise CacheError("This model's cache is latent, keeps only windows, or needs every token. Leave --keep out.")
    kvzip.chunk_size(plan, tokens)
    if keep < (least := min(SMALLEST_BUDGET / max(tokens, 1), 1)):
        raise CacheError(
            f"--keep {keep:g} cannot hold the {SMALLEST_BUDGET} first and newest tokens, which always stay. "
            f"For {tokens:,} tokens it takes at least {math.ceil(least * 1000) / 1000:g}."
        )


class Conversation:
    def __init__(self, request: Request, opening: Text) -> None:
        """`opening` is only checked, so that what cannot work is refused before the weights load."""
        self.request, self.saved, self.clock = request, request.load_cache, announcing_clock()
        name, source = request.model, request.profile_source
        format = None if request.format is None else Format(request.format)
        sparse = None if request.sparse is None else Sparse(request.tokens_read)
        self.policy = policy = make_policy(request.policy, request.tokens_kept)
        device = choose_device(request.device, request.backend)
        if request.offload:
            require_gpu(device)
        folder, size = request.prefix_cache, request.prefix_cache_size or PREFIX_SIZE
        self.store = None if folder is None else PrefixCache(disk=size, path=folder)
        self.prompter = Prompter(name, request.system)
        self._follow(policy)
        if self.saved is None:  # a saved cache brings its own policy, which may lift the limit
            self.prompter.require_room(opening)
            if request.keep is not None:
                plan = ModelInfo(without_weights(name, None))
                _require_compressible(plan, len(self.prompter.extend(NO_IDS, opening)), request.keep)
        profile = Profile.load(source) if isinstance(source, Path) else source
        self.model = load_model(name, device, request.dtype)
        with self._working():
            if self.saved is None:
                self.cache: Any = for_model(
                    self.model, format, policy, max_bytes=request.max_bytes, profile=profile, sparse=sparse,
                    offload=request.offload or None, prefill=SparsePrefill() if request.sparse_prefill else None,
                    backend=request.backend,
                )  # fmt: skip
                self.ids = NO_IDS
            else:
                self._load(self.saved)
        self._begin()

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Announce any compiling, and name the option to change if the memory runs out."""
        with explaining_out_of_memory(self._memory_advice), self.clock.watching(self.model.device):
            try:
                yield
            except OutOfMemory as error:  # the library's advice names its own arguments
                raise error.__cause__ or error from None

    def _memory_advice(self) -> str:
        request = self.request
        if self.saved is not None:
            return f"There is no memory to go on from {self.saved}. Read its text again, with --memory auto or a size."
        ways: dict[object, str] = {None: "--memory auto", "auto": "a size for --memory"}
        way = ways.get(request.max_bytes, "a lower --memory, or auto")
        way += " in place of --keep" * (request.keep is not None)
        way += ", or a lower --sparse" * bool(request.offload and request.tokens_read)
        return f"There is no memory for this text and its cache. Try {way}."

    def _load(self, saved: Path) -> None:
        cache = load(saved, self.model, format=self.request.format, policy=self.policy, backend=self.request.backend)
        if self.request.keep is not None and cache.policy is not None:
            raise CacheError(f"{saved} has a budget, and evicts already. Leave --keep out.")
        if cache.input_ids is None or len(cache.input_ids) != 1:
            raise CacheError(f"{saved} does not carry the ids of one conversation. Save it with save(path, input_ids).")
        self.cache, self.ids = cache, cache.input_ids[0].to("cpu", torch.int32)

    def _begin(self) -> None:
        self._follow(next((layer.policy for layer in self.cache.core if layer.policy), None))
        if (chooser := self.cache.state.chooser) is not None:
            chooser.expects_turn = self.request.save_cache is not None
        self.prefixes = None if self.store is None else PrefixRequest(self.store, self.cache)
        self.files = {os.path.realpath(self.saved)} if self.saved else set()  # those that hold this conversation
        # Both wait for the first question.
        self.document = self.request.document
        self.keep = self.request.keep if self.document or self.saved else None
        if self.request.seed is not None:
            torch.manual_seed(self.request.seed)

    def reset(self) -> None:
        """Back to before the first question."""
        if self.saved is None:
            self.cache.reset()
            self.ids = NO_IDS
        else:
            self._load(self.saved)
        self._begin()

    @property
    def starting_point(self) -> str:
        parts = [str(self.saved)] * bool(self.saved) + ["the document"] * bool(self.document)
        return f"from {' and '.join(parts)}" if parts else "with an empty cache"

    def ask(self, question: str) -> None:
        text = join(self.document, question)
        with self._working():
            if self.keep is not None:
                self._read_document(text)
            self._answer(text)
        self.document, self.keep = [], None

    def _follow(self, policy: Policy | None) -> None:
        """An endless stream has no limit, as long as what it holds and one chunk stay within the context."""
        self.chunk: int | None = None
        if policy is not None and policy.renumbers:
            self.prompter.limit = sys.maxsize
            self.chunk = max(min(ENDLESS_CHUNK, self.prompter.context - policy.budget - policy.interval), 1)

    def _extend(self, text: Text) -> torch.Tensor:
        return self.prompter.extend(self.ids, text, unread=len(self.ids) - self.cache.get_seq_length())

    def _read_document(self, turn: Text) -> torch.Tensor:
        """Read the next turn as far as its document goes, and compress the cache if that was asked for.

        Return the conversation's ids with the document as the whole turn.
        """
        ids, alone = self._extend(turn), self._extend(self.document) if self.document else self.ids
        # The two part where the question begins, whatever the template and the tokenizer make of that place.
        most = max(min(len(ids), len(alone)) - 2, 0)  # with one token unread, the turn would look answered
        shared = int((ids[:most] == alone[:most]).cumprod(0).sum())
        longest = max(shared, self.cache.get_seq_length())
        if self.keep is not None:
            _require_compressible(ModelInfo(self.model), longest, self.keep)
        else:  # with no room for an answer, every load of the document would first have to make some
            longest = min(longest + (self.request.max_new_tokens or LONGEST_ANSWER), self.prompter.limit)
        self.cache.make_room(1, longest, ids[None, :shared], is_new_call=True)
        self._read(ids[:shared])
        if self.keep is not None:
            tokens, before = self.cache.get_seq_length(), self.cache.nbytes
            typer.echo(f"Compressing {tokens:,} tokens to {self.keep * 100:g}%, from {decimal(before)}.", err=True)
            compress(self.model, self.cache, self.keep)
        return alone

    def _answer(self, text: Text) -> None:
        ids = self._extend(text)
        most = min(self.request.max_new_tokens, self.prompter.limit - len(ids))
        # Beyond the context, generate() is not given the whole prompt.
        prefixes = self.prefixes if len(ids) <= self.prompter.context else None
        if prefixes is None:
            self.cache.make_room(1, len(ids) + most, ids[None], is_new_call=True)
            self._read(ids[:-1])
        self.clock.ticks.clear()
        inputs, ends = self._inputs(ids), self.model.generation_config.eos_token_id
        output = self._generate(
            prefixes,
            **inputs,
            **self.request.sampling,
            max_new_tokens=most,
            streamer=_Printer(self.prompter.tokenizer, self.clock),
            pad_token_id=self.prompter.tokenizer.eos_token_id,
        )
        self.ids = torch.cat([ids, output[0, inputs["input_ids"].shape[1] :].to(ids)])
        if len(self.ids) >= self.prompter.limit:
            typer.echo(
                f"The answer stops at the end of the model's context, {self.prompter.context:,} tokens.", err=True
            )
        elif len(self.ids) == len(ids) + most and int(self.ids[-1]) not in (ends if isinstance(ends, list) else [ends]):
            typer.echo(f"The answer was cut short at --max-new-tokens {most:,}.", err=True)
        self._report()

    def _generate(self, prefixes: PrefixRequest | None, **options: Any) -> Any:
        if prefixes is None:
            return generate(self.model, **options)
        call = Call(may_drop=True, is_lent=True, prefixes=prefixes, chunk_size=self.chunk)
        was_empty = not self.cache.get_seq_length()
        output = generation.run(self.model, None, (), options, self.cache, call, is_switched=False, compiles=False)
        if was_empty and self.cache.reused_tokens:
            typer.echo(f"{self.cache.reused_tokens:,} tokens came from {self.request.prefix_cache}.", err=True)
        return output

    def save(self, path: Path | None) -> None:
        """Save the conversation, with a document that still waits for a question. Keep any other that was there."""
        if path is None:
            return
        if self.document or self.keep is not None:
            with self._working():
                self.ids = self._read_document(join(self.document, "?"))
            self.document, self.keep = [], None
            self._report()
        if not len(self.ids):
            raise CacheError("There is nothing to save yet. Ask a question first.")
        target, old = Path(os.path.realpath(path)), backup_of(path, self.request.load_cache)
        is_other = str(target) not in self.files and target.is_file() and target.stat().st_size > 0
        instead = ", in place of an earlier one" * old.exists()
        if is_other:
            target.replace(old)
        try:
            self.cache.save(path, self.ids[None].long())
        except BaseException:
            if is_other:
                old.replace(target)
            raise
        if is_other:
            shutil.copymode(old, target)
            typer.echo(f"{path} held another conversation, which is now {old}{instead}.", err=True)
        self.files.add(str(target))
        if self.saved is not None and str(target) == os.path.realpath(self.saved):
            self.saved = None  # it no longer holds where this chat began

    def _inputs(self, ids: torch.Tensor) -> dict[str, Any]:
        """Beyond the context, only the last token: generate() copies what it is given at every step."""
        first, device = len(ids) - 1 if len(ids) > self.prompter.context else 0, self.model.device
        inputs = {"input_ids": ids[None, first:].to(device, torch.int64), CACHE: self.cache}
        if not first:
            return inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}
        mask = torch.ones(1, len(ids), dtype=torch.bool, device=device)
        return inputs | {"attention_mask": mask, "position_ids": torch.tensor([[first]], device=device)}

    @torch.no_grad()
    def _read(self, ids: torch.Tensor) -> None:
        held, self.cache.state.prompt_end = self.cache.get_seq_length(), len(ids)
        size = prefill.chunk_size(self.cache, 1, len(ids), self.chunk) or max(len(ids), 1)
        tokens = len(ids) + 1 - held
        for start in prefill.with_progress(range(held, len(ids), size), tokens, tokens > QUIET_PROMPT):
            chunk = ids[None, start : start + size].to(self.model.device, torch.int64)
            self.model.base_model(chunk, **{CACHE: self.cache})
            prefill.reserve(self.cache)

    def _report(self) -> None:
        speed = self.clock.steps_per_second
        pace = "too short to time" if speed is None else f"{speed:.1f} tokens/s"
        tokens, (stock, dtype) = self.cache.get_seq_length(), self.cache.unpacked_size()
        graph = ", CUDA graph" if self.cache.replays else ""
        policies = [layer.policy for layer in self.cache.core if layer.policy]
        budgets = "/".join(dict.fromkeys(f"{policy.budget:,}" for policy in policies))
        keeping = f", {Setting('', policies).policy_name} keeping {budgets}" if policies else ""
        if self.cache.sparse:
            read = max(layer.sparse_budget or 0 for layer in self.cache.core)
            keeping += f", reading {read:,}" if read else ", reading all"
        is_offloaded = any(layer.offload for layer in self.cache.core)
        keeping += f", {decimal(self.cache.device_nbytes)} of it on the GPU" if is_offloaded else ""
        typer.echo(
            f"{self.cache.format.name} cache{keeping}: {decimal(self.cache.nbytes)} for {tokens:,} tokens, "
            f"stock cache in {str(dtype).removeprefix('torch.')}: {decimal(stock)} "
            f"({self.cache.nbytes / stock:.0%}) | "
            f"{pace} | back end: {self.cache.backend}{graph}",
            err=True,
        )
