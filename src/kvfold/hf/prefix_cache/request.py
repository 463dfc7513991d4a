"""Prefix-store lookup, checkpoints and insertion for one `generate()` call."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.peft import adapter_settings
from ...errors import CacheError
from ...layer import KVLayer
from ..cache import ModelCache
from ..cache.checkpoints import Checkpoint
from ..hooks import left_padding, prompt_match
from ..model import inputs, rope
from ..planner import Plan
from . import entry, keys
from .blocks import PAGE
from .entry import Entry, Source
from .index import common_length, packed
from .manager import Match, PrefixCache

# Texts that part sooner than this after the stored prefix are not worth an entry of their own.
LEAST_BRANCH = 32
# A chat template may end a prompt with tokens that the next one lacks, such as an opener of thought. At most so many.
TEMPLATE_END = 64


class Parent(NamedTuple):
    """The entry that a sequence was restored from, or last stored as."""

    ids: bytes
    pages: Sequence[str]


class PrefixRequest:
    """Fills one call's empty `cache` from the `store`, and adds what the call computes to it.

    If the cache goes on to another call, so can this. It then looks nothing up.
    """

    def __init__(self, store: PrefixCache, cache: ModelCache) -> None:
        self.store, self.cache = store, cache
        self.key: bytes | None = None  # None for a call that neither reads nor fills the store
        self._refits = 0
        self._hit: Parent | None = None
        self._stored: dict[int, Parent] = {}  # by prompt

    def restore(self, model: Any, prompt: Tensor, arguments: dict[str, Any]) -> None:
        """Give the cache the longest stored prefix that all the prompts have, and choose the checkpoints."""
        cache, state, length = self.cache, self.cache.state, prompt.shape[1]
        self.key, self._hit, self._stored = None, self._stored.get(0), {}
        limit, mask = rope.length_limit(state.config), arguments.get("attention_mask")
        self._is_long = limit is not None and length > limit
        if not _is_plain(model, cache, prompt, arguments):
            return
        # Where only padding passes the limit, the prompt gets a short text's frequencies, and its answer may not.
        if self._is_long and mask is not None and mask.sum(1).max() <= limit:
            return
        current, (_, media) = state.origin.fingerprint, state.call.media_digest
        if current.unknown:
            cause = f"kvfold cannot know the effect of {current.unknown}"
            warnings.warn(f"The prefix store is neither read nor filled, because {cause}.", stacklevel=2)
        if current.unknown or (media is None and inputs.media_in(arguments)):
            return
        self._prompt, self._config, self._copies = prompt.cpu(), state.call.config, state.call.copies
        self._may_pad, self._delegated = left_padding.can_shift(model, cache), state.delegated
        self._model, self._adapters = model, adapter_settings(model)
        # The text before the first image or sound does not depend on any.
        found = None if media is None else inputs.placeholders(model.config, self._prompt)
        self._text_end = 0 if found is None else int(found.long().argmax())
        self._fingerprint, self._media = current, media
        self._set_keys()
        reusable, is_padded = prompt_match.reusable_length(cache, length, length), mask is not None and not mask.all()
        ids = self._prompt[:, :reusable]
        if mask is not None and is_padded:
            padding = left_padding.left_padding(mask.cpu())
            if not self._may_pad or (padding[:, 0] + mask.cpu().sum(1) != length).any() or padding.max() >= reusable:
                return
            ids, self._text_end = left_padding.aligned(ids, padding), 0
        common, shared = ids[0, : int((ids == ids[0]).all(0).cumprod(0).sum())], 0
        if not state.padded_length:
            # Whoever asks for the outputs of every token needs them all computed.
            loads = not (self._config.output_hidden_states or self._config.output_attentions)
            if loads:
                self._take_stored_plan(common)
            match, self._hit = self._find(common), None
            if loads and not self._load(match):
                self._load(match := self._find(common, on_disk=False))
            shared = match.found.shared
            if state.room[1] < state.call.longest:
                cache.make_room(len(prompt) * self._copies, state.call.longest, prompt, is_new_call=True)
        self._refits = _refits(cache)
        if cache.recurrent_layers or len(entry.append_only(cache)) < len(cache.layers):
            lengths = [length] if is_padded else self._choose_checkpoints(length, reusable, shared)
            rows = range(0, len(prompt) * self._copies, self._copies)
            state.call.checkpoints = [Checkpoint(x, rows) for x in sorted({*lengths}) if x > state.padded_length]

    def store_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Store the prompts up to a checkpoint, after the pass that reached it."""
        is_now = checkpoint.length == self.cache.state.padded_length
        if is_now or entry.is_whole(self.cache, checkpoint):
            for place, ids in enumerate(self._prompt[:, : checkpoint.length]):
                self._store(place, place * self._copies, ids, None if is_now else checkpoint)

    def store_result(self, output: Any) -> None:
        """Store each prompt with an answer, once the call has returned `output`."""
        if self.key is None or not (length := self.cache.state.padded_length):
            return
        held, returned = self.cache.state.history.read(self.cache.batch, length), getattr(output, "sequences", output)
        for place, rows in enumerate(held.split(self._copies)):
            best = 0
            if self._config.num_beams not in (None, 1) and isinstance(returned, Tensor):  # the best may be in any row
                answer = packed(returned[place * (self._config.num_return_sequences or 1)].cpu())
                best = int(torch.tensor([common_length(packed(x), answer) for x in rows]).argmax())
            self._store(place, place * self._copies + best, rows[best])

    def store_unfinished(self) -> None:
        """Store what a call had computed when it was cancelled, unless that was in the middle of a step."""
        # Whatever ended the call is what its caller must hear of, also if memory is still short.
        with suppress(CacheError, RuntimeError):
            self.cache.state.require_clear()
            for layer in self.cache.core:
                layer.mark.require_clear()
            if self.cache.state.step_start is not None:
                self.store_result(None)

    def _set_keys(self) -> None:
        """Work out the keys for the layers' settings, which a memory limit may change during the call."""
        self._plan = self.cache.state.plan
        settings = self._settings_of(self._plan, self.cache.state.layers)
        self._text_key = self._fingerprint.digest(None, settings) if self._text_end else b""
        self.key = self._fingerprint.digest(self._media, settings)

    def _settings_of(self, plan: Plan, layers: Sequence[KVLayer]) -> str:
        """Add the limit under which a prompt is compressed, since no other call may take that for the whole."""
        return keys.settings_of(layers) + f" within {self.cache.state.max_bytes}" * bool(plan.chunk)

    def _take_stored_plan(self, ids: Tensor) -> None:
        """Give the empty cache the setting that has the longest prefix. A conversation may have outgrown that one."""
        state, chooser = self.cache.state, self.cache.state.chooser
        if chooser is None or not chooser.grows:
            return
        found = {}
        for name, (plan, layers) in chooser.known_plans().items():
            if plan != state.plan and plan.may_precede(state.plan):
                key = self._fingerprint.digest(self._media, self._settings_of(plan, layers))
                # Another process, with another limit, may have stored more than fits.
                if (tokens := self.store.find(key, packed(ids)).found.tokens) and chooser.holds(state, plan, tokens):
                    found[name] = tokens
        if found and found[name := max(found, key=found.__getitem__)] > self._find(ids).found.tokens:
            chooser.move(self.cache, chooser.known_plans()[name][0], found[name])
            self._set_keys()

    def _find(self, ids: Tensor, on_disk: bool = True) -> Match:
        assert self.key is not None
        match = self.store.find(self.key, packed(ids), on_disk)
        if match.found.tokens < self._text_end:
            text = self.store.find(self._text_key, packed(ids[: self._text_end]), on_disk)
            return text if text.found.tokens > match.found.tokens else match
        return match

    def _load(self, match: Match) -> bool:
        """Fill the cache from a match, and tell whether it was still there and whole. A miss leaves nothing to do."""
        cache, tokens, source = self.cache, match.found.tokens, Source(self.cache, 0)
        if not tokens:
            return True
        if (opened := self.store.open(match)) is None:
            return False
        hit, pages = opened
        if not entry.restore(cache, hit, pages, tokens):
            return False
        self.store.touch(hit)
        self._hit = Parent(hit.ids, hit.pages)
        # Any other hit moves up as the start of this call's own entry.
        if tokens == hit.length and not hit.is_append_only and not self.store.is_on_top(match, source):
            self.store.add(replace(entry.take(cache, 0, hit.key, hit.ids), pages=hit.pages), source, to_disk=False)
        return True

    def _choose_checkpoints(self, length: int, reusable: int, shared: int) -> list[int]:
        """Return where to store entries that cannot be cropped far: where texts part, and where an answer begins."""
        cache, start = self.cache, self.cache.state.padded_length
        branch = [shared] * (start + LEAST_BRANCH <= shared < reusable)
        if cache.recurrent_layers:
            return [*branch, *[length - TEMPLATE_END] * (length - TEMPLATE_END > start), reusable]
        return [*branch, length]

    def _store(self, place: int, row: int, ids: Tensor, checkpoint: Checkpoint | None = None) -> None:
        """Store the sequence in a row, which has these ids, padding included, and belongs to the prompt at `place`."""
        assert self.key is not None
        cache, state, limit = self.cache, self.cache.state, rope.length_limit(self.cache.state.config)
        if state.plan != self._plan or state.plan.chunk:
            self._hit, self._stored = None, {}  # their pages have other codes
            self._set_keys()
        # The model's own attention may let a token see later ones.
        if state.delegated != self._delegated or state.history.reusable is not None:
            return
        if self._is_long != (limit is not None and len(ids) > limit):
            return
        # Another thread may have chosen an adapter for its own call.
        if self._adapters and self._adapters != adapter_settings(self._model):
            return
        real = state.real(cache.batch, "cpu", len(ids))[row]
        ids, is_left_padded = ids[real], (real[1:] >= real[:-1]).all()
        if not (len(ids) and ids.min() >= 0 and is_left_padded and (self._may_pad or real[0])):
            return
        if (refits := _refits(cache)) != self._refits:  # the codes are no longer those of the stored pages
            self._hit, self._stored, self._refits = None, {}, refits
        new = entry.take(cache, row, self.key, packed(ids), checkpoint)
        source = Source(cache, row, () if checkpoint is None else checkpoint.layers.keys())
        new = new.sharing(self._shared_pages(place, new))
        if new.is_append_only and cache.reused_tokens + LEAST_BRANCH <= self._text_end <= new.length:
            self.store.add(replace(new.cut(self._text_end), key=self._text_key, media=[], per_sequence={}), source)
        self.store.add(new, source)
        self._stored[place] = Parent(new.ids, new.pages)

    def _shared_pages(self, place: int, new: Entry) -> Sequence[str]:
        """Return the pages that the row came from. Equal ids are not enough: codes go with their statistics."""
        if (parent := self._stored.get(place, self._hit)) is None:
            return []
        tokens = common_length(parent.ids, new.ids)
        tokens = min(tokens, self.cache.reused_tokens) if parent is self._hit else tokens
        return parent.pages[: tokens // PAGE] if tokens > new.calibration_length else []


def _refits(cache: ModelCache) -> int:
    return sum(layer.store.refits for layer in entry.append_only(cache))


def _is_plain(model: Any, cache: ModelCache, prompt: Tensor, arguments: dict[str, Any]) -> bool:
    """Tell whether the prompt's ids and mask say which tokens the model will be fed."""
    config, mask = cache.state.call.config, arguments.get("attention_mask")
    if model.training or config.token_healing or prompt.ndim != 2 or prompt.is_floating_point():
        return False
    if inputs.media_in(arguments) and len(prompt) * cache.state.call.copies > 1:  # a digest covers the whole batch
        return False
    if mask is not None:
        return bool(mask.shape == prompt.shape)
    ends = [] if config.eos_token_id is None else torch.as_tensor(config.eos_token_id).flatten().tolist()
    # Without a mask, `generate()` makes one from these.
    return config.pad_token_id is None or config.pad_token_id in ends or not (prompt == config.pad_token_id).any()
