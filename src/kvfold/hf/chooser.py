"""Choose a cache's setting for each call, from its memory limit and its model's profile, and move its layers to it."""

import logging
import math
from contextlib import suppress
from typing import Any, Self

from torch import Tensor

from ..errors import CacheError
from ..layer import KVLayer, conversion
from ..ops.sketch import MOST_SLOTS
from ..ops.state import NO_LIMIT
from ..policies import Auto
from . import profiles
from .cache import ModelCache
from .cache.step_state import StepState
from .compression import kvzip, rolling
from .compression.calibration import LEAST_TOKENS
from .limit import Allowance, Limit
from .model import rope
from .model.config import ModelInfo
from .planner import SMALLEST_BUDGET, Plan, Setting, Shares, candidates, make_layers, rank, round_down

# A prompt that is compressed as it is read comes in chunks of which so many fit the limit, and of at least this length.
CHUNKS, LEAST_CHUNK = 8, 128
# It leaves room for a next turn of this many tokens, or each fork and each load of it would be compressed again.
NEXT_TURN = 512
# The answer and that turn may take one part in so many of the limit; and the turn alone, if it may never come.
WHOLE_PARTS, TURN_PARTS = 4, 16
_log = logging.getLogger("kvfold")


class Chooser:
    """Serves a cache and its forks. `given` is the setting that the user gave, and `options` are `make_layers`'s.

    `shares` are those of the user's own profile. With `wants_profile`, it finds the model's once a policy needs it.
    With a `limit` and no `max_tokens`, the layers grow, and take another setting when they outgrow theirs.
    """

    def __init__(
        self, info: ModelInfo, given: Setting, max_tokens: int | None, options: dict[str, Any], limit: Limit | None,
        shares: Shares | None, wants_profile: bool,
    ) -> None:  # fmt: skip
        self.info, self.given, self.max_tokens, self.limit = info.without_model(), given, max_tokens, limit
        self.shares, self.wants_profile = shares, wants_profile
        self.options: dict[str, Any] = options | {"shares_streaming": not wants_profile}
        self.grows = limit is not None and max_tokens is None
        self.may_compress = wants_profile and given.policy is None and given.sparse is None and info.can_evict
        self.expects_turn = False  # whether another turn is sure to come, as after the command line's --save-cache
        self._plans: dict[str, tuple[Plan, list[KVLayer]]] = {}
        self._lacks_tokenizer, self._logged = False, ""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def start(self, cache: ModelCache) -> None:
        """Give a new cache its first setting, and stay with it if that may have to change."""
        state = cache.state
        state.plan = Plan(self.given, self.shares is not None)
        if self.grows:
            format = self.given.format or ("int4" if self.given.offload else "exact")
            self.move(cache, state.plan._replace(setting=self.given._replace(format=format)), 0)
        # A model that is being trained may yet change, and has dropout.
        if self.given.policy is not None and not state.origin.modules[1].training:
            self._find_shares(state, None)
        if not self.grows:
            self._take(cache, self._choose(state, 1, 0, None, None, False), 1, 0)
        state.chooser = self if self.grows or self._lacks_profile(state) else None

    def make_room(self, cache: ModelCache, rows: int, tokens: int, prompt: Tensor | None, is_new_call: bool) -> None:
        """Give the cache a setting that holds `rows` of `tokens`, or refuse. See `ModelCache.make_room`."""
        state, is_rolling = cache.state, bool(cache.state.plan.chunk) and not is_new_call
        if is_new_call:
            state.planned_length, state.planned_ids = tokens, None
        elif is_rolling and tokens >= max(state.prompt_end, state.padded_length + 1):
            tokens = max(tokens, state.planned_length)  # replayed steps cannot make room, so the last chunk does
        is_due = self.grows and (is_new_call or not _is_within(state, rows, tokens))
        if not is_due and not self._may_take_profile(state, prompt, is_new_call):
            return
        if (is_rolling or _is_compressed(state)) and (not self.grows or self._keep_setting(state, rows, tokens)):
            return
        if is_rolling:
            if self._compress(cache, rows, tokens) and self._keep_setting(state, rows, tokens):
                return
            tokens, prompt = (
                max(tokens, state.planned_length),
                prompt if state.planned_ids is None else state.planned_ids,
            )
        after = self._best_possible(state, tokens, prompt if is_new_call else None)
        plan = self._choose(state, rows, tokens, after, prompt, may_compress=is_new_call)
        if plan.has_shares or self.grows:
            self._take(cache, plan, rows, tokens)
            state.planned_ids = prompt if plan.chunk else None

    def require_fit(self, state: StepState, rows: int, tokens: int) -> None:
        """Refuse a call that no setting holds. The cache does not change."""
        if self.grows:
            most, host, sizer = self._allowance(state, rows, tokens)
            sizer.most_faithful(most, self.given, host)

    def require_room(self, state: StepState, rows: int, tokens: int) -> None:
        """Refuse a step that needs another setting, where the layers cannot be moved."""
        if self.grows and not _is_within(state, rows, tokens) and not self._keep_setting(state, rows, tokens):
            raise CacheError(
                f"max_bytes does not hold {rows} x {tokens:,} tokens in {state.plan.setting}, and join, a CUDA graph "
                "of your own and a compiled model cannot change the setting. Give max_tokens and batch too."
            )

    def move(self, cache: ModelCache, plan: Plan, tokens: int) -> None:
        """Move the layers to a plan, one at a time, so that there is never a second copy of the cache.

        They grow no further than `tokens` need. If it is cut short, every layer is whole, and the next call ends it.
        """
        state, layers = cache.state, self._layers(plan)
        state.plan, state.planned_formats = plan, []
        cache.note_new_stores()
        for old, new in zip(state.layers, layers, strict=True):
            new.store.planned_slots = tokens
            conversion.move_tokens(old, new)
            conversion.become(old, new)
        state.planned_formats = [layer.format for layer in state.layers]

    def holds(self, state: StepState, plan: Plan, tokens: int) -> bool:
        """Tell whether the limit holds one sequence under a plan."""
        return bool(plan.chunk or self._allowance(state, 1, tokens, plan.has_shares).room(plan.setting))

    def known_plans(self) -> dict[str, tuple[Plan, list[KVLayer]]]:
        """Return each plan that keeps every token, and the others that were chosen, with empty layers that have it."""
        for setting in candidates(self.info, self.given, MOST_SLOTS) if self.grows else ():
            self._note(Plan(setting, setting.policy is not None and self.shares is not None))
        return dict(self._plans)

    def _note(self, plan: Plan) -> None:
        if (name := f"{plan} {plan.has_shares}") not in self._plans:
            self._plans[name] = plan, self._layers(plan)

    def to_file(self) -> dict[str, Any] | None:
        """Describe a limit that goes on choosing, for `restore_chooser`. The layers' own entries have the rest."""
        if self.limit is None or not self.grows:
            return None
        return self.limit.to_file() | {
            "given": [name for name, x in self.given._asdict().items() if x],
            "window": self.options["window"],
            "shares": self.shares,
            "wants_profile": self.wants_profile,
        }

    def _layers(self, plan: Plan) -> list[KVLayer]:
        shares = self.shares if plan.has_shares else None
        return make_layers(self.info, plan.setting, self.max_tokens, shares=shares, **self.options)

    def _choose(
        self, state: StepState, rows: int, tokens: int, after: Setting | None, prompt: Tensor | None, may_compress: bool
    ) -> Plan:
        """Choose with equal budgets first, so that a profile is made only for a call that fits and evicts."""
        given = self.given
        if not self.grows and state.chooser is not None:  # the format is settled, or `convert` has changed it since
            given, after = given._replace(format=[layer.format for layer in state.layers]), None

        def best(has_shares: bool) -> Plan:
            if self.limit is None:
                return Plan(given, has_shares)
            most, host, sizer = self._allowance(state, rows, tokens, has_shares)
            return Plan(sizer.most_faithful(most, given, host, after), has_shares)

        plan = best(False)
        # Compressing loses fewer facts than a policy, and int4 with fewer tokens has a lower KL than k4v2 with all.
        is_lossy = plan.setting.policy or (plan.setting.format == "k4v2" != given.format and plan.setting != after)
        may_compress = may_compress and bool(is_lossy) and self.grows and self.may_compress
        if may_compress and prompt is not None and (found := self._plan_compressing(state, rows, tokens, prompt)):
            return found
        if budgets := plan.setting.budgets:
            if tokens or not state.origin.modules[1].training:
                self._find_shares(state, _text(state, prompt) if tokens > min(budgets) else None)
            if self.shares is not None:
                with suppress(CacheError):  # whole pages for each head may not fit a limit that is barely enough
                    return best(True)
        return plan

    def _best_possible(self, state: StepState, tokens: int, prompt: Tensor | None) -> Setting | None:
        """Return the most faithful setting that the cached tokens allow, or None if any will do."""
        if _is_compressed(state):  # only a policy can take tokens with gaps, and make room among them
            return self.given._replace(format=self.given.format or "int4", policy=Auto(max(tokens, SMALLEST_BUDGET)))
        is_mostly_new = prompt is not None and 2 * state.padded_length < prompt.shape[1]
        return None if not state.padded_length or (is_mostly_new and not _has_evicted(state)) else state.plan.setting

    def _plan_compressing(self, state: StepState, rows: int, tokens: int, prompt: Tensor) -> Plan | None:
        """Return the plan that compresses a call's prompt as it is read, if the prompt and the limit allow that.

        It then adds the next turn to the call's planned length.
        """
        length, now = prompt.shape[1], state.plan.setting if state.padded_length else Setting(None)
        if prompt.is_floating_point() or now.policy or now.offload or rope.length_limit(state.config) is not None:
            return None
        if length + kvzip.LEAD + kvzip.LEAST_CHUNK > (self.info.context or math.inf):
            return None
        setting = max(self.given._replace(format=self.given.format or "int4"), now, key=rank)
        fitting = self._allowance(state, rows, tokens).fitting_tokens(setting)
        chunk, longest = round_down(fitting // CHUNKS, 1), length + fitting // WHOLE_PARTS
        if chunk < LEAST_CHUNK or tokens > longest:
            return None
        turn = NEXT_TURN if self.expects_turn else min(NEXT_TURN, fitting // TURN_PARTS)
        state.planned_length = min(tokens + turn, longest)
        return Plan(setting, False, chunk)

    def _compress(self, cache: ModelCache, rows: int, tokens: int) -> bool:
        """Compress what has been read, to make room for `rows` of `tokens` and the rest of the call, if it can."""
        state, model, chunk = cache.state, cache.state.origin.modules[0], cache.state.plan.chunk
        if model is None or not (held := state.padded_length):
            return False
        allowance = self._allowance(state, rows, max(tokens, state.planned_length))
        end = held if state.planned_ids is None else max(state.planned_ids.shape[1], held)
        last = min(end - held, chunk) or chunk  # past the prompt, it frees a chunk for the passes to come
        whole = max(last + allowance.sizer.tokens - end, self._allowance(state, rows, tokens).sizer.tokens - held)
        outlook = rolling.Outlook(max(end - held - chunk, 0), whole, chunk)
        return rolling.make_room(ModelInfo(model), cache, allowance.row_bytes, outlook)

    def _take(self, cache: ModelCache, plan: Plan, rows: int, tokens: int) -> None:
        """Move the layers to the plan, unless they have it, and note how much they may then hold."""
        state, room = cache.state, NO_LIMIT
        if self.limit is not None:
            most, _, sizer = allowance = self._allowance(state, rows, tokens, plan.has_shares)
            if self.grows:  # a compressing plan finds its room pass by pass
                room = state.padded_length if plan.chunk else allowance.room(plan.setting)
            state.max_bytes = most
            state.max_batch = None if self.grows else most * sizer.batch // sizer.total(plan.setting)
            if str(plan) != self._logged:
                self._logged, size = (
                    str(plan),
                    f"{min(sizer.total(plan.setting), most):,} of the {most:,} bytes allowed",
                )
                _log.warning(f"kvfold chose {plan}: {size}, for {sizer.batch} x {sizer.tokens:,} tokens.")
        # More rows would each get the spare slots of a longer text.
        is_oversized = any(x.store.spec and x.store.spec.batch < rows and x.capacity > room for x in state.layers)
        if plan[:2] != state.plan[:2] or state.planned_formats != [x.format for x in state.layers] or is_oversized:
            self.move(cache, plan, room)
        state.plan = plan
        _set_room(state, 0 if plan.chunk else rows, room)
        if state.call.prefixes is not None and (plan.chunk or plan.setting.policy is not None):
            self._note(plan)

    def _keep_setting(self, state: StepState, rows: int, tokens: int) -> bool:
        """Let the layers grow to `rows` of `tokens` as they are, if the limit holds that."""
        allowance = self._allowance(state, rows, tokens, state.plan.has_shares)
        if _is_compressed(state):
            room = allowance.sizer.tokens * allowance.holds_compressed(state)
        else:
            room = allowance.room(state.plan.setting)
        if room:
            _set_room(state, rows, room)
        return bool(room)

    def _allowance(self, state: StepState, rows: int, tokens: int, has_shares: bool = False) -> Allowance:
        assert self.limit is not None
        options = self.options | {"shares": self.shares if has_shares else None}
        return self.limit.allowance(self.info, state, rows, tokens, options)

    def _may_take_profile(self, state: StepState, prompt: Tensor | None, is_new_call: bool) -> bool:
        # Whoever reads a prompt in chunks has shown the whole of it before.
        has_text = prompt is not None and prompt.shape[1] >= LEAST_TOKENS and not state.prompt_end
        if not ((is_new_call or has_text) and self._lacks_profile(state)):
            return False
        # A preallocated layer whose heads all fit has no evictor, and so could not take tokens with gaps.
        return self.max_tokens is None or not _has_evicted(state)

    def _lacks_profile(self, state: StepState) -> bool:
        return self.wants_profile and not state.plan.has_shares and state.plan.setting.policy is not None

    def _find_shares(self, state: StepState, text: Tensor | None) -> None:
        """Look for the model's profile, or make it. Without a tokenizer, that waits for a `text` to make it from."""
        model, decoder = state.origin.modules
        if not self.wants_profile or self.shares is not None or decoder is None or decoder.device.type == "meta":
            return
        if self._lacks_tokenizer and text is None:
            return
        info, is_possible, backend = ModelInfo(model), False, self.options["backend"]
        with profiles.or_equal_budgets():
            profile = None if self._lacks_tokenizer else profiles.stored_or_made(info, backend=backend)
            self._lacks_tokenizer = profile is None
            if profile is None and text is not None:
                profile = profiles.from_prompt(info, text, backend)
            self.shares, is_possible = None if profile is None else profiles.shares_of(profile), True
        self.wants_profile = is_possible


def restore_chooser(info: ModelInfo, cache: ModelCache, about: dict[str, Any], backend: str | None) -> None:
    """Give a loaded cache the limit that `Chooser.to_file` described."""
    state, layers, given = cache.state, cache.state.layers, about["given"]
    if any(layer.layout.geometry.page for layer in layers):  # the caller's pool is the limit now
        return
    policy = next((layer.policy for layer in layers if layer.policy), None)
    setting = Setting(
        [layer.format for layer in layers] if "format" in given else layers[0].format.name,
        [layer.policy for layer in layers] if "policy" in given else policy,
        cache.sparse, any(layer.offload for layer in layers), cache.prefill,
    )  # fmt: skip
    asked = Setting(None)._replace(**{name: getattr(setting, name) for name in given})
    if about["shares"] is not None and [len(x) for x in about["shares"]] != [heads for heads, *_ in info.shapes]:
        raise CacheError("It is damaged: its heads' shares are not those of its layers.")
    limit = Limit(about["max_bytes"], 1, about["offload"], about["reserved_bytes"])
    options = {"window": about["window"], "backend": backend}
    state.chooser = Chooser(info, asked, None, options, limit, about["shares"], about["wants_profile"])
    state.plan = Plan(setting, any(layer.head_budgets for layer in layers))
    state.planned_formats = [layer.format for layer in layers]


def _is_within(state: StepState, rows: int, tokens: int) -> bool:
    return rows <= state.room[0] and tokens <= state.room[1]


def _set_room(state: StepState, rows: int, tokens: int) -> None:
    state.room = rows, tokens
    for layer in state.layers:
        layer.store.planned_slots = tokens


def _is_compressed(state: StepState) -> bool:
    return any(layer.is_compressed for layer in state.layers)


def _has_evicted(state: StepState) -> bool:
    return any(x.evictor is not None and x.store.spec and x.evictor.state.evicted.any() for x in state.layers)


def _text(state: StepState, prompt: Tensor | None) -> Tensor | None:
    """Return the ids of one sequence to make a profile from: the prompt's or the cached ones, whichever are more."""
    spec, length = state.layers[0].store.spec, state.padded_length
    if prompt is not None and prompt.ndim == 2 and not prompt.is_floating_point() and prompt.shape[1] >= length:
        # The longest prompt is the one that begins with the fewest repeats of one id, which pad the others.
        ids = prompt[int((prompt == prompt[:, :1]).long().cumprod(1).sum(1).argmin())].cpu()
    elif spec is not None and length:
        row = int(state.real(spec.batch, "cpu").sum(1).argmax())
        ids = state.history.read(spec.batch, length)[row]
    else:
        return None
    ids = ids[ids >= 0]
    return ids if len(ids) >= LEAST_TOKENS else None
