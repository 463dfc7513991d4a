"""Open a saved cache for the model that it came from."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..cache import restore_layer
from ..errors import CacheError, require_int
from ..formats import Rotary
from ..io import files
from ..layer import KVLayer
from ..layouts import Pool
from ..policies import Policy
from .assembly import attach, make_cache
from .cache.encoder_decoder import EncoderDecoderModelCache
from .cache.model_cache import ModelCache
from .cache.token_history import UNKNOWN, Media
from .chooser import restore_chooser
from .model import fingerprint, recurrent, rope, sample
from .model.config import ModelInfo, layer_devices
from .planner import index_backend


def restore(
    saved: files.Saved, model: nn.Module, backend: str | None, policies: list[Policy | None], pool: Pool | None
) -> Any:
    """Check a file against the model, and rebuild its cache on the model's devices."""
    info, about = ModelInfo(model), saved.description.get("model")
    if about is None:
        raise CacheError("It was saved from a kvfold.Cache, not from a model. Load it without one.")
    if cause := sample.other_fact(info.facts, about["facts"]):
        raise CacheError(f"It was saved from another model: {cause}.")
    _require(len(saved.description["layers"]) == len(info.attention), "its layers are not those that it lists")
    _adopt_rotaries(saved.description["layers"], info)
    written_under = _require_model(saved, about, info)
    devices = layer_devices(info.decoder, len(info.layers))
    backends = [backend] * (len(info.attention) - info.index_layers) + [index_backend(backend)] * info.index_layers
    layers = [
        restore_layer(saved, place, devices[index], backends[place], policies[place], pool)
        for place, index in enumerate(info.attention)
    ]
    length, mask = _padding(saved, about, layers)
    cache = make_cache(info, layers, about["max_tokens"])
    cache.state.max_batch, cache.state.max_bytes = about.get("most_rows"), about.get("max_bytes")
    if about.get("limit") is not None:
        restore_chooser(info, cache, about["limit"], backend)
    cache.state.advance(length)
    cache.is_loaded = length > 0
    cache.state.origin.adopt(written_under)
    if mask is not None:
        cache.state.mask = mask.to(devices[0], copy=True)
    if length:
        _restore_history(saved, about, cache, devices[0])
    if "input_ids" in saved.tensors:
        cache.input_ids = saved.tensors["input_ids"].to(devices[0], copy=True)
    for index, layer in enumerate(cache.layers):
        if recurrent.is_recurrent(layer):
            recurrent.restore(layer, saved.under(f"recurrent.{index}."), devices[index])
    result = attach(info, cache)
    if isinstance(result, EncoderDecoderModelCache):
        result.restore_cross_attention({name: x.to(devices[0], copy=True) for name, x in saved.under("cross.").items()})
    return result if about["dtype"] == str(info.decoder.dtype) else result.to(info.decoder.dtype)


def _require_model(saved: files.Saved, about: dict[str, Any], info: ModelInfo) -> fingerprint.Fingerprint:
    """Refuse another model than the file's. Return this one's fingerprint, under the conditions of the file's call."""
    ours = fingerprint.take(fingerprint.outermost(info.model), info.decoder)
    theirs = fingerprint.Fingerprint.from_file(about, saved.tensors) if "sampled" in about else None
    if theirs is not None and (cause := fingerprint.difference(ours, theirs, is_saved=True)):
        raise CacheError(f"It was saved from another model: {cause}.")
    if theirs is None:
        sample.require_same_last_rows(info.decoder, saved.under("weights."))
    if theirs is not None and "fingerprint" in about:
        return replace(ours, conditions=theirs.conditions)
    return ours.under(rope.conditions(info.text, about["columns"]))


def _adopt_rotaries(entries: list[dict[str, Any]], info: ModelInfo) -> None:
    """Check each saved layer's RoPE against the model's, and put the model's in its place.

    A file may hold the guess in place of what the layer really applies. Its codes decode without either.
    """
    for entry, rotary, guess in zip(entries, info.rotaries, info.guessed_rotaries, strict=True):
        # Frequencies that change with the length follow the last prompt, and the facts stand for them.
        if rope.length_limit(info.text) is None:
            sample.require_same_rotary([rotary, guess], entry["rotary"] and Rotary(**entry["rotary"]))
        if rotary is not None:
            entry["rotary"] = asdict(rotary)


def _require(condition: bool, cause: str) -> None:
    if not condition:
        raise CacheError(f"It is damaged: {cause}.")


def _padding(saved: files.Saved, about: dict[str, Any], layers: list[KVLayer]) -> tuple[int, Tensor | None]:
    """Return the padded length and the mask, which must agree with every layer and with the limits."""
    length, mask, lengths = about["columns"], saved.tensors.get("mask"), [layer.lengths for layer in layers]
    require_int("Its columns", length, 0)
    batch = len(lengths[0]) if length else 0
    for name, least in (("max_tokens", length), ("most_rows", batch), ("max_bytes", 1)):
        if about.get(name) is not None:
            require_int(f"Its {name}", about[name], max(least, 1))
    if not length:
        _require(not any(map(any, lengths)), "it counts 0 columns, but its layers hold tokens")
        return 0, None
    real = [length] * batch
    if mask is not None:
        _require(mask.ndim == 2 and len(mask) == batch, f"its mask is not that of {batch} sequences")
        mask = mask[:, :length].bool()
        real = [length - padding for padding in (~mask).sum(1).tolist()]
    for found in lengths:
        _require(bool(found) and found == real, f"it counts {length} columns, but a layer has seen {found} tokens")
    return length, mask


def _restore_history(saved: files.Saved, about: dict[str, Any], cache: ModelCache, device: torch.device) -> None:
    batch, length, history = cache.batch, cache.state.padded_length, cache.state.history
    entries = torch.full((batch, length), UNKNOWN, device="cpu")
    for name in ("input_ids", "tokens"):  # the caller's ids stand in where the cache did not see them
        if (x := saved.tensors.get(name)) is not None:
            fits = x.ndim == 2 and len(x) == batch and (x.shape[1] == length or name == "input_ids")
            _require(fits and x.shape[1] >= length, f"its {name} do not cover {batch} sequences of {length} tokens")
            entries = torch.where(x[:, :length] == UNKNOWN, entries, x[:, :length].long())
    history.write(0, entries)
    history.media = [Media(*x) for x in about.get("media", ())]
    for start, stop, items, _ in history.media:
        is_whole = all(type(count) is int for count in (start, stop, items))
        _require(is_whole and 0 <= start < stop <= length, "its media lie outside its tokens")
    if about.get("reusable") is not None:
        require_int("Its reusable tokens", about["reusable"][0], 0)
        history.limit_reuse(*about["reusable"])
    for name, values in saved.under("sequences.").items():
        _require(values.shape[:1] == (batch,), f"its {name} are not those of {batch} sequences")
        history.per_sequence[name] = values.to(device, copy=True)
