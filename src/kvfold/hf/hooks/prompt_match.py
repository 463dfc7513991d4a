"""Compare a prompt with what a cache holds, and keep only the tokens that the prompt can go on from."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ...errors import CacheError
from ..cache import ModelCache
from ..cache.step_state import Shift
from ..cache.token_history import UNKNOWN
from ..model import fingerprint, inputs, rope, validation
from ..model.fingerprint import Fingerprint
from . import left_padding


def reusable_length(cache: ModelCache, prompt_length: int, shared: int) -> int:
    """Return how many of the `shared` tokens, which are computed already, a prompt can go on from."""
    kept, length = min(shared, prompt_length - 1), cache.state.padded_length  # the last token must run, for its logits
    limit = rope.length_limit(cache.state.config)
    if limit is not None and limit < length and kept < length:  # the cached keys have a longer text's frequencies
        return kept if kept > limit and not rope.is_dynamic(cache.state.config) else 0
    return kept


def without_cached(inputs: dict[str, Any], cache: ModelCache) -> dict[str, Any]:
    """Take the cached tokens out of a forward pass's inputs. In assisted decoding, `generate()` feeds them again."""
    ids, mask, positions = (inputs.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
    if ids is None or not 0 < cache.get_seq_length() < ids.shape[1]:
        return inputs
    if not (mask.shape == ids.shape if mask is not None else positions is not None and not positions[..., 0].any()):
        return inputs
    per_token = ("input_ids", "position_ids", "token_type_ids", "mm_token_type_ids")
    return inputs | {
        name: inputs[name][..., cache.get_seq_length() :] for name in per_token if inputs.get(name) is not None
    }


def _common_prefix(model: Any, cache: ModelCache, prompt: Tensor, mask: Tensor | None) -> int:
    """Count the first tokens that every sequence shares with its prompt, which is ids or embeddings."""
    batch, length = cache.batch, min(cache.state.padded_length, prompt.shape[1])
    held, real = cache.state.history.read(batch, length), cache.state.real(batch, "cpu", length)
    given = prompt[:, :length]
    given = (inputs.digest_vectors(given) if given.is_floating_point() else given).cpu().long()
    given = given.repeat_interleave(max(batch // len(given), 1), 0)  # or one sequence is compared with every prompt
    is_same = (held == given) | (held == UNKNOWN) | ~real
    if (is_mixed := ~is_same & (held != inputs.OPAQUE) & ((held < 0) != (given < 0))).any():
        ids, digests = held.maximum(given)[is_mixed], held.minimum(given)[is_mixed]
        is_same[is_mixed] = inputs.digest_vectors(model.get_input_embeddings()(ids.to(prompt.device))).cpu() == digests
    if mask is not None:
        is_same &= real == mask[:, :length].bool().cpu().repeat_interleave(max(batch // len(mask), 1), 0)
    return int(is_same.all(0).long().cumprod(0).sum())


def fingerprint_of(
    model: Any, decoder: Any, cache: ModelCache, prompt: Tensor | None, arguments: dict[str, Any]
) -> Fingerprint:
    """Return the fingerprint of a `generate()` call: of its model, its arguments, and its prompt's length."""
    state = cache.state
    mask: Any = arguments.get("decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask")
    state.require_clear()
    for name, value in validation.layer_settings(decoder.config).items():
        if value != (old := state.origin.layer_settings[name]):
            raise CacheError(f"The cache's layers were made for {name}={old}, which is now {value}. Make a new cache.")
    state.origin.bind(model, decoder)
    found: fingerprint.Conditions = {"inputs that are no tokens": None}
    if prompt is not None and prompt.ndim == 2 + prompt.is_floating_point():
        has_mask = isinstance(mask, Tensor) and mask.ndim == 2
        real = (mask if has_mask else prompt.new_ones(prompt.shape[:2])).cpu().bool()
        positions = inputs.usual_positions(real)[:, -prompt.shape[1] :]
        found = inputs.conditions(model.config, arguments, prompt, positions)
        found |= rope.conditions(state.config, int(real.sum(1).max()))
    return state.origin.current().under(found)


def adopt(cache: ModelCache, current: Fingerprint) -> None:
    """Note that the cache's tokens fit this call, and that its passes need no further check."""
    if current.unknown:  # a graph would hold what a hook did in an earlier call
        cache.recordings.clear()
    cache.state.origin.adopt(current)
    cache.state.call.is_checked = True


def fit_to_prompt(
    model: Any, cache: ModelCache, prompt: Tensor | None, arguments: dict[str, Any], current: Fingerprint
) -> None:
    """Crop, reset or refuse the cache for a prompt. Take the cached media out of `generate()`'s `arguments`."""
    state, mask = cache.state, arguments.get("attention_mask")
    if state.padded_length:
        cause, reusable = _other_model(cache, current), _reusable_under(cache, current)
        has_tokens = prompt is not None and prompt.ndim == 2 + prompt.is_floating_point()
        if prompt is not None and has_tokens and (mask is None or mask.shape == prompt.shape[:2]):
            _fit(model, cache, prompt, arguments, cause, reusable)
        elif cause:  # the prompt has only the new tokens, so nothing can be computed again
            raise CacheError(f"The cache does not fit this call: {cause}. reset() it, and pass the whole prompt.")
        elif reusable is not None:
            state.history.limit_reuse(*reusable)
    adopt(cache, current)
    length = state.padded_length
    cache.reused_tokens = length and max(state.real_among_last(length, cache.batch))
    if (holder := _deltas_holder(model)) is not None:
        deltas = state.history.per_sequence.get("rope_deltas")
        holder.rope_deltas = None if deltas is None else deltas[:: state.call.copies].to(model.device)


def _deltas_holder(model: Any) -> Any:
    """Return the module on which Qwen-VL and its kin keep how far images have shifted the positions, or None."""
    return next((x for x in (model, model.base_model) if "rope_deltas" in vars(x)), None)


def _fit(
    model: Any, cache: ModelCache, prompt: Tensor, arguments: dict[str, Any], other_model: str | None,
    reusable: tuple[int, str] | None,
) -> None:  # fmt: skip
    """Keep what the prompts share with the cache, in a sequence for each of them and its copies."""
    call, mask, media = cache.state.call, arguments.get("attention_mask"), inputs.media_in(arguments)
    padding, lined_up = _padding_to_move(model, cache, prompt, arguments), prompt
    if padding is not None and mask is not None:
        lined_up, mask = left_padding.aligned(prompt, padding), left_padding.aligned(mask, padding)
    shared, kept, cause = _reusable(model, cache, lined_up, mask, arguments, other_model, reusable)
    found = inputs.placeholders(model.config, prompt)
    if kept < cache.state.padded_length:
        # The caller could not have foreseen that keys do not fit their own tokens, so that is no refusal.
        if not call.may_drop and reusable is None:
            raise CacheError(
                f"The cache does not fit this prompt: {cause}. Use kvfold.generate, which skips what is cached and "
                "drops what does not fit; or reset() the cache."
            )
        _crop(cache, shared, kept, cause, bool(media), found)
        if reusable is not None and reusable[0] < shared:
            warnings.warn(f"Cached tokens are computed again, because {reusable[1]}.", stacklevel=2)
    if length := cache.state.padded_length:
        if cache.batch < len(prompt) * call.copies:
            left_padding.spread(cache, len(prompt) * call.copies)
        if padding is not None:
            ids, padding = (x.repeat_interleave(call.copies, 0) for x in (prompt[:, :length], padding))
            call.shift = Shift(ids, padding, cache.state.delegated)
    if media and cache.state.history.media and (found is None or not found[length:].any()):
        for name in media:
            del arguments[name]
        call.media_digest = 0, None


def _padding_to_move(model: Any, cache: ModelCache, prompt: Tensor, arguments: dict[str, Any]) -> Tensor | None:
    """Return the prompts' left padding, if they have some and the cache is one sequence that has none."""
    mask, state, call = arguments.get("attention_mask"), cache.state, cache.state.call
    if not call.may_drop or cache.batch > 1 or mask is None or prompt.is_floating_point() or mask[:, 0].all():
        return None
    is_plain = not (inputs.media_in(arguments) or call.config.output_attentions or call.config.output_hidden_states)
    if not (is_plain and left_padding.can_shift(model, cache) and (state.mask is None or state.mask.all())):
        return None
    return left_padding.left_padding(mask) if mask.any(1).all() else None


def continues_decoder(
    decoder: Any, cache: ModelCache, ids: Tensor, arguments: dict[str, Any], current: Fingerprint
) -> bool:
    """Tell whether a call of an encoder-decoder has the cache's encoder outputs, and goes on from all its tokens."""
    length, mask = cache.state.padded_length, arguments.get("decoder_attention_mask")
    # Without a mask, `generate()` would feed the cached tokens again.
    if not length or mask is None or cache.batch != len(ids) * cache.state.call.copies:
        return False
    if _other_model(cache, current) or _reusable_under(cache, current):
        return False
    if (digests := cache.state.history.per_sequence.get("encoder_digests")) is not None:
        given = inputs.digest_sequences(arguments["encoder_outputs"][0]).repeat_interleave(cache.state.call.copies)
        if not torch.equal(given.cpu(), digests.cpu()):
            return False
    if mask.shape != ids.shape:
        return True
    return _common_prefix(decoder, cache, ids, mask) == length < ids.shape[1]


def _other_model(cache: ModelCache, current: Fingerprint) -> str | None:
    cause = fingerprint.difference(current, cache.state.origin.fingerprint)
    return cause and f"the model has changed since its tokens were written ({cause})"


def _reusable_under(cache: ModelCache, current: Fingerprint) -> tuple[int, str] | None:
    """Return how many of the cache's tokens have keys that this call would give them too, and why; None for all."""
    cause = fingerprint.other_condition(current, cache.state.origin.fingerprint)
    return (0, cause) if cause else cache.state.history.reusable


def _reusable(
    model: Any, cache: ModelCache, prompt: Tensor, mask: Tensor | None, arguments: dict[str, Any],
    other_model: str | None, reusable: tuple[int, str] | None,
) -> tuple[int, int, str]:  # fmt: skip
    """Return the tokens that the prompt shares with the cache, how many can stay, and why not all that it holds."""
    length, batch, copies = cache.state.padded_length, cache.batch, cache.state.call.copies
    if batch != len(prompt) * copies and not (cache.state.call.may_drop and batch in (1, len(prompt))):
        return 0, 0, f"it holds batch size {batch}, but this call has batch size {len(prompt) * copies}"
    if inputs.media_in(arguments) and batch < len(prompt):
        return 0, 0, "each prompt has images or sounds of its own"
    shared = _common_prefix(model, cache, prompt, mask)
    kept = reusable_length(cache, prompt.shape[1], min(shared, reusable[0]) if reusable else shared)
    if other_model:
        return shared, 0, other_model
    if not _media_fit(model, cache, prompt, kept, arguments):
        return shared, 0, "it holds other images or sounds than the prompt's, or cannot tell"
    cause = f"it holds {length} tokens, of which the prompt repeats {'all' if shared == length else f'only {shared}'}"
    return shared, kept, reusable[1] if reusable and reusable[0] < shared else cause


def _media_fit(model: Any, cache: ModelCache, prompt: Tensor, kept: int, arguments: dict[str, Any]) -> bool:
    """Tell whether the first `kept` tokens can stay. A prompt may bring no media, the cached ones, or new ones."""
    held, media = [x for x in cache.state.history.media if x.start < kept], inputs.media_in(arguments)
    found, has_deltas = inputs.placeholders(model.config, prompt), _deltas_holder(model) is not None
    if not held:  # an old file has no record of them
        return found is None or not (found[:kept].any() and (media or has_deltas))
    if any(x.stop > kept for x in held) or (has_deltas and held != cache.state.history.media):
        return False
    if not media:
        return not has_deltas or "rope_deltas" in cache.state.history.per_sequence
    if found is None or not found[kept:].any():
        return len(held) == 1 and held[0].are(*cache.state.call.media_digest)
    # There are new ones. A model cannot be handed the cached ones with them, and some need all for their positions.
    first = inputs.digest_media(arguments, held[0].items)[1]
    return not has_deltas and held[0].digest is not None and held[0].digest.partition(":")[0] != first


def _crop(cache: ModelCache, shared: int, kept: int, cause: str, has_media: bool, found: Tensor | None) -> None:
    """Crop the cache to `kept` tokens, or refuse. `found` marks the prompt's tokens that stand for media."""
    try:
        crop = cache.plan_crop(cache.state.padded_length - kept) if kept else cache.reset
    except CacheError:  # a ring, a policy or a recurrent layer cannot go back so far
        crop, kept = cache.reset, 0
    needs_media = found is not None and found[kept:].any()
    if not has_media and any(x.stop > kept and (x.start < shared or needs_media) for x in cache.state.history.media):
        raise CacheError(
            f"The cache must compute its images or sounds again: {cause}. Pass all of them with the prompt."
        )
    # A document that was worth saving or compressing is seldom meant to be read again.
    is_compressed, length = any(x.is_compressed for x in cache.core), cache.state.padded_length
    if (cache.is_loaded or is_compressed) and shared < length and 2 * kept < length:
        warnings.warn(
            f"The prompt parts from the {'compressed' if is_compressed else 'saved'} cache at token {shared:,}, so "
            f"{length - kept:,} cached tokens are dropped ({cause}). Some chat templates insert today's date.",
            stacklevel=2,
        )
        cache.is_loaded = False
    crop()
