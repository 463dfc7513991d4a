"""The state that a cache's attention layers share: their padded length, the step under way, and the `generate()` call.

transformers counts a padded length, while a `KVLayer` stores and counts only real tokens. This maps one to the other.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...errors import CacheError
from ...formats import Format
from ...layer import DirtyFlag, KVLayer, PromptChunk, changing, require_host, require_pages
from ...layouts import Ring
from ..model.fingerprint import Origin, other_condition
from ..planner import Plan, Setting
from .checkpoints import Checkpoint
from .token_history import TokenHistory, joined

LEAST_REACH = 4096
_WAY_ON = (
    "To go on, pass the ids and mask of the whole conversation to kvfold.generate, which skips what is cached; "
    "or reset() the cache."
)


def reach_of(length: int) -> int:
    """Return how many keys an indexer scores in a CUDA graph, which serves until the cache is longer than that."""
    return max(1 << (length - 1).bit_length(), LEAST_REACH)


class changing_unless_refused(changing):
    """Like `changing`, for a block whose first call may still refuse, which leaves everything as it was."""

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        super().__exit__(None if kind is CacheError else kind, *error)


class Shift(NamedTuple):
    """Left padding that must follow the cached tokens for one forward pass. See `hooks/left_padding.py`."""

    ids: Tensor  # [batch, cached tokens], the start of the prompt
    padding: Tensor  # [batch, 1], the padding tokens before each sequence
    delegated: int  # `StepState.delegated` before the pass


class PrefixSource(Protocol):
    """The prefix store, as one call sees it. `prefix_cache/request.py` implements it."""

    def restore(self, model: Any, prompt: Tensor, arguments: dict[str, Any]) -> None: ...
    def store_checkpoint(self, checkpoint: Checkpoint) -> None: ...
    def store_result(self, output: Any) -> None: ...
    def store_unfinished(self) -> None: ...


class SettingChooser(Protocol):
    """Changes a cache's setting as its calls need. `chooser.py` implements it."""

    grows: bool

    def make_room(self, cache: Any, rows: int, tokens: int, prompt: Tensor | None, is_new_call: bool) -> None: ...
    def require_fit(self, state: "StepState", rows: int, tokens: int) -> None: ...
    def require_room(self, state: "StepState", rows: int, tokens: int) -> None: ...
    def move(self, cache: Any, plan: Plan, tokens: int) -> None: ...
    def holds(self, state: "StepState", plan: Plan, tokens: int) -> bool: ...
    def known_plans(self) -> dict[str, tuple[Plan, list[KVLayer]]]: ...
    def to_file(self) -> dict[str, Any] | None: ...


class AttentionObserver(Protocol):
    """Watches the warm-up step before a capture, and must leave the cache's own work out of what it sees."""

    def before_attention(self, layer: int, arguments: tuple[Any, ...]) -> None: ...
    def after_attention(self, out: Tensor) -> None: ...


@dataclass
class Call:
    """The state of the `generate()` call that a cache serves."""

    # Set by `kvfold.generate` and the switch. The model's own `generate()` leaves them as they are.
    is_running: bool = False
    may_drop: bool = False  # cached tokens that do not fit the prompt, which would otherwise be refused
    is_wrapped: bool = False  # someone's wrapper calls the model itself, and so skips our forward pass
    is_lent: bool = False  # the cache is the switch's, emptied for this call, and has yet to see the prompt
    prefixes: PrefixSource | None = None
    # Set by the hooks.
    config: Any = None  # the `GenerationConfig`
    copies: int = 1  # sequences for each prompt: beams, or returned sequences
    prompt_length: int = 0
    longest: int = 0  # the most tokens that the prompt and the answer can come to
    chunk_size: int | None = None  # of the prefill
    shift: Shift | None = None
    checkpoints: list[Checkpoint] = field(default_factory=list)  # that the prefix store is waiting for
    recurrence_start: int = 0  # the padded length before the decoder's pass
    pieces: tuple[int, list[Any]] | None = None  # of a recurrent module: the length after it, and its first outputs
    is_checked: bool = False  # the origin has the fingerprint of the coming pass's model and arguments
    media_digest: tuple[int, str | None] = (0, None)  # of the prompt's images and sounds, until they are cached


class Pass(NamedTuple):
    """A model's forward pass. One that wrote and never ended was cut short."""

    model: type  # not the instance, since `kvfold.generate` runs a copy
    start: int
    wants_all: bool  # whether its caller asked for the outputs of more than the last tokens


class StepState:
    """Keeps a cache's attention layers in step, and makes a step's refusals before its first layer writes.

    `windows` and `shapes` are those of `ModelInfo`, and `config` is the text decoder's.
    """

    def __init__(
        self, layers: Sequence[KVLayer], windows: Sequence[int | None], shapes: Sequence[tuple[int, int, int]],
        config: Any, origin: Origin, max_tokens: int | None,
    ) -> None:  # fmt: skip
        self.layers, self.shapes, self.config, self.origin = layers, shapes, config, origin
        self.max_tokens, self.call = max_tokens, Call()
        self.max_bytes: int | None = None
        self.max_batch: int | None = None  # the sequences of `max_tokens` that `max_bytes` has room for
        self.chooser: SettingChooser | None = None  # if the setting may yet change
        self.plan = Plan(Setting(None), False)  # the chooser's last
        self.planned_formats: list[Format] = []  # of the layers, once they have that plan
        self._far_windows = [
            (x, n) for x, n in zip(layers, windows, strict=True) if n and not isinstance(x.layout, Ring)
        ]
        self.mark = DirtyFlag()  # set by the cache's methods, and from a step's first attention layer to its last
        self.outer_mark = DirtyFlag()  # for what changes before and after those: recurrent layers, or a graph
        self.ahead_mark = DirtyFlag()  # from the launch of a step that `generate()` has yet to ask for, to its count
        self.delegated = 0  # attention calls that went to the model's own attention
        self.delegation_reasons: list[str] = []
        self.reach: int | None = None  # with an indexer, the `reach_of` the length that was last prepared
        self.reset()

    @property
    def padded_length(self) -> int:
        return self.counts[0]

    @property
    def epochs(self) -> list[int | None]:
        """What must be as it was at a CUDA graph's capture."""
        return [*(layer.store.epoch for layer in self.layers), self.reach]

    def reset(self) -> None:
        self.counts = [0] * len(self.layers)  # each layer's padded length
        self.room = 0, 0  # the rows and the length that the chooser has found the plan to hold
        self.planned_length = 0  # that the last call may come to, with its answer
        self.planned_ids: Tensor | None = None  # of its prompt, if that is to be compressed as it is read
        self.history = TokenHistory()
        self.mask: Tensor | None = None  # of the first tokens; any after them are real
        self.valid: Tensor | None = None  # of the newest step's tokens
        self.step_start: int | None = None  # the length at which that step began; None until there is one
        self.prompt_end = 0  # the padded length at which the prompt that is being read ends; 0 if none is known to be
        self.prompt: PromptChunk | None = None  # what the layers are told of the step under way
        self.unwritten = 0  # the layers that the step has yet to write to
        self.open: Pass | None = None
        self.has_causal_mask = False  # whether transformers has built one for the open pass
        self.sees_later: Tensor | None = None  # [batch or 1, tokens]: which of its tokens may have seen later ones
        self.warm_up: Sequence[AttentionObserver] = ()  # empty outside a warm-up step
        self.replay_valid: Tensor | None = None  # stands for `valid` in a warm-up and a capture

    def require_clear(self, may_be_ahead: bool = False) -> None:
        """Refuse a cache whose last change was cut short. Call it between forward passes."""
        self.mark.require_clear()
        self.outer_mark.require_clear()
        if not may_be_ahead:
            self.ahead_mark.require_clear()
        if self.open is not None and self.open.start != self.padded_length:
            raise CacheError("A step stopped partway, after the cache had changed. It is unusable until reset().")
        self.open = None

    def open_pass(self, module: object, wants_all: bool = False) -> None:
        self.require_clear(may_be_ahead=self.call.is_running)
        self.has_causal_mask, self.sees_later = False, None
        self.open = Pass(type(module), self.padded_length, wants_all)

    def start_of_pass(self, module: object) -> int | None:
        """Return the length at which the open pass began, if it is this module's."""
        return self.open.start if self.open is not None and self.open.model is type(module) else None

    def open_recurrence(self, shape: Sequence[int] | None, mask: Tensor | None) -> None:
        """Make a step's refusals early, since recurrent layers change before any attention layer could refuse."""
        self.mark.require_clear()
        self.outer_mark.require_clear()
        if shape is not None:
            self._require_step(shape[0], shape[1], mask)
        self.call.recurrence_start = self.padded_length
        changing(self.outer_mark).__enter__()

    def close_recurrence(self) -> None:
        changing(self.outer_mark).__exit__(None)

    def require_room(self, tokens: int) -> None:
        needed = self.padded_length + tokens
        if self.max_tokens is not None and needed > self.max_tokens:
            raise CacheError(
                f"The cache has a capacity of max_tokens={self.max_tokens}, and this step needs {needed}. "
                "Raise max_tokens, or leave it out so that the cache grows."
            )
        for layer, window in self._far_windows:
            if needed > window and layer.evictor is None and (layer.sparse or layer.prefill):
                raise CacheError(
                    f"This step needs {needed} tokens. Past its context the model keeps a window of {window}, "
                    "which a sparse layer cannot. Leave sparse and prefill out."
                )

    def require_rows(self, batch: int, tokens: int = 0) -> None:
        """Refuse so many rows, with `tokens` more each, if `max_bytes` does not hold them in the present setting."""
        if self.chooser is not None:
            self.chooser.require_room(self, batch, self.padded_length + tokens)
        if self.max_batch is not None and batch > self.max_batch:
            raise CacheError(f"max_bytes holds {self.max_batch} rows of this setting, not {batch}. Pass batch={batch}.")

    def _require_step(self, batch: int, tokens: int, mask: Tensor | None) -> None:
        self.require_room(tokens)
        self.require_rows(batch, tokens)
        spec, length = self.layers[0].store.spec, self.padded_length
        if length and spec is not None and batch != spec.batch:
            raise CacheError(f"The cache holds batch size {spec.batch}, but these tokens have batch size {batch}.")
        if mask is not None and mask.shape != (batch, length + tokens):
            raise CacheError(
                f"attention_mask has shape {list(mask.shape)}, but {batch} rows of {length} cached and "
                f"{tokens} new tokens need {[batch, length + tokens]}. {_WAY_ON}"
            )
        if any(layer.layout.geometry.page for layer in self.layers):
            require_pages(self.layers, batch, tokens, None if mask is None else mask[:, length:].sum(1))
        require_host([layer.store for layer in self.layers], tokens)

    def require_continuation(self, positions: Tensor) -> None:
        """Refuse cached tokens that come again. Without padding there may be no mask, and only positions show it."""
        is_checked = self.padded_length and self.mask is None and not self.warm_up and positions.shape[-1] > 1
        if is_checked and not positions[..., 0].any() and positions[..., 1].all():
            raise CacheError(
                f"These tokens start at position 0, but the cache holds {self.padded_length} already. {_WAY_ON}"
            )

    def begin_step(self, k: Tensor, mask: Tensor | None) -> None:
        """Make every refusal of a step before its first layer writes. `mask` covers the padded length."""
        tokens, valid = k.shape[2], None
        self.mark.require_clear()
        self._require_step(k.shape[0], tokens, mask)
        if mask is not None:
            mask, valid = self._split(mask.to(k.device), tokens)
        for layer in self.layers:
            if not (layer.layout.geometry.grows or layer.layout.geometry.window or layer.policy):
                layer.store.needed(tokens, None if valid is None else valid.sum(1))
                if layer.evictor is None:  # compressed layers differ in length, so each is asked
                    break
        changing(self.mark).__enter__()
        self.prompt = self._describe_prompt(tokens)
        self.valid, self.step_start, self.unwritten = valid, self.padded_length, len(self.layers)
        if valid is not None:
            self.mask = mask

    def _describe_prompt(self, tokens: int) -> PromptChunk | None:
        """Say where a step stands in a prompt, or return None for a decode step."""
        left = self.prompt_end - self.padded_length
        if left <= 0 and tokens == 1:
            return None
        # A compiled model runs no hooks, so only `generate()` can vouch that its earlier logits go unused.
        return PromptChunk(max(left - tokens, 0), left <= 0 if self.open is None else self.open.wants_all)

    def count_write(self, layer: int, tokens: int) -> None:
        """Count the tokens that one layer has stored. The last layer's end the step."""
        self.counts[layer] += tokens
        self.unwritten -= 1
        if not self.unwritten:
            self.prompt, self.prompt_end = None, self.prompt_end if self.padded_length < self.prompt_end else 0
            if not self.step_start:
                self.note_origin()
            changing(self.mark).__exit__(None)

    def note_origin(self) -> None:
        """Take the fingerprint of the model that writes an empty cache, unless `generate()` has just done so."""
        if not self.call.is_checked:
            self.origin.adopt(self.origin.current())

    def cancel_step(self) -> None:
        """Undo `begin_step`, after the first layer has refused."""
        self.unwritten = 0
        self.advance(0)
        changing(self.mark).__exit__(None)

    def _split(self, mask: Tensor, tokens: int) -> tuple[Tensor, Tensor | None]:
        """Return the mask to keep, and its part for the new tokens if any of them may be padding."""
        valid = mask[:, self.padded_length :]
        if tokens == 1 and not mask.is_cpu:  # a decode step does not wait for the device
            return mask, valid
        changed = (mask[:, : self.padded_length] != self.real(len(mask), mask.device)).any()
        is_changed, all_real = torch.stack([changed, valid.all()]).tolist()
        if is_changed:
            raise CacheError(
                "attention_mask differs, on tokens already cached, from the mask they were written with. Padding is "
                "not stored and stored tokens cannot be hidden: pass the earlier mask again, or reset() the cache."
            )
        return mask.clone(), None if all_real else valid

    def real(self, batch: int, device: torch.device | str, length: int | None = None) -> Tensor:
        """Return a [batch, length] mask that is false for padding."""
        real = torch.ones(batch, self.padded_length if length is None else length, dtype=torch.bool, device=device)
        if self.mask is not None:
            known = min(self.mask.shape[1], real.shape[1])
            real[:, :known] = self.mask[:, :known]
        return real

    def real_among_last(self, tokens: int, batch: int) -> list[int]:
        if self.mask is None:
            return [tokens] * batch
        return self.real(batch, self.mask.device)[:, self.padded_length - tokens :].sum(1).tolist()

    def advance(self, tokens: int) -> None:
        """Count tokens, padding included, that every layer gains; or loses, if the number is negative."""
        self.counts = [self.padded_length + tokens] * len(self.layers)
        if tokens <= 0:
            self.history.crop(self.padded_length)
            if self.mask is not None:
                self.mask = self.mask[:, : self.padded_length] if self.padded_length else None

    def join(self, batch: int, other: "StepState", other_batch: int, device: torch.device) -> None:
        """Add another cache's sequences after these. The shorter ones get padding on their left."""
        length = max(self.padded_length, other.padded_length)
        parts = [(x, rows) for x, rows in ((self, batch), (other, other_batch)) if x.padded_length]
        pad = torch.nn.functional.pad
        self.mask = torch.cat([pad(x.real(rows, device), (length - x.padded_length, 0)) for x, rows in parts])
        self.history = joined([(x.history, rows, x.padded_length) for x, rows in parts])
        if not self.padded_length:
            self.origin.fingerprint = other.origin.fingerprint
        elif cause := other_condition(self.origin.fingerprint, other.origin.fingerprint):
            self.history.limit_reuse(0, cause)
        self.counts = [length] * len(self.layers)

    def count_delegated(self, reason: str) -> None:
        """Count a call that goes to the model's own attention, and warn once for each reason."""
        self.delegated += 1
        if reason not in self.delegation_reasons:
            self.delegation_reasons.append(reason)
            warnings.warn(
                f"kvfold's kernels do not cover {reason}, so such calls go to the model's own attention, "
                "on decoded keys and values. That is slower.",
                stacklevel=2,
            )
