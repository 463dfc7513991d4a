"""`kvfold.calibrate`: measure a model's `Profile`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

from ...data import read_text
from ...errors import CacheError
from ...layer import compression
from ...ops.state import GAIN, MEAN
from ..assembly import attach, make_cache
from ..model import fingerprint
from ..model.config import ModelInfo
from ..model.inputs import CACHE
from ..model.profile import Profile
from ..planner import Setting, make_layers
from . import kvzip

TEXTS = ("calibration-prose.txt", "calibration-code.txt")
# The most of each built-in text, where the model's context allows; the same on a CPU; and the fewest of any text.
TOKENS, CPU_TOKENS, LEAST_TOKENS = 7168, 2048, 128
MOST_TOKENS = 2**22  # of a text, for a model that names no context
# A head's share is what it holds of the tokens when this much of them stays.
KEEP = 0.35


@torch.no_grad()
def calibrate(
    model: nn.Module, input_ids: Tensor | Sequence[Any] | None = None, *, tokenizer: Any = None,
    progress: bool | None = None, backend: str | None = None,
) -> Profile:  # fmt: skip
    """Measure which heads need many tokens and which need few, and return that as a `Profile`. Once is enough.

    ```python
    profile = kvfold.calibrate(model, ids)  # without ids, on built-in texts
    cache = kvfold.for_model(model, "int4", kvfold.Auto(2048), profile=profile)
    ```

    `for_model` calls this by itself, and stores the result. Call it to use texts of your own, as `input_ids`: [tokens],
    [texts, tokens] with no padding, or a list of any lengths. Without them it reads about 6,000 tokens each of built-in
    prose and code, or 2,048 on a CPU, with `tokenizer` or else the one saved with the model. Each text costs about
    three prefills. The model is switched to kvfold's attention function, and `backend` runs it, as with `for_model`.
    """
    require_decoder(info := ModelInfo(model))
    texts = _built_in(info, tokenizer) if input_ids is None else _given(info, input_ids)
    for ids in texts:
        kvzip.chunk_size(info, len(ids))
    measured = (_measure(info, ids[None].to(info.decoder.device), progress, backend) for ids in texts)
    shares, stats = zip(*measured, strict=True)
    by_layer = [torch.stack(x) for x in zip(*stats, strict=True)]
    return Profile(
        [torch.stack(x).mean(0) for x in zip(*shares, strict=True)],
        [x[:, :, MEAN].mean(0) for x in by_layer],
        [x[:, :, GAIN].abs().log().mean(0).exp() * x[0, :, GAIN].sign() for x in by_layer],
        info.facts,
        fingerprint.take(info.decoder, info.decoder).on_host(),
    )


def require_decoder(info: ModelInfo) -> None:
    if info.keeps_every_token or info.config.is_encoder_decoder:
        raise CacheError("calibrate takes a decoder that kvfold's kernels serve, with no latent cache and no indexer.")


def text_tokens(info: ModelInfo) -> int:
    """Return how much of a text to read. The repeat needs positions too."""
    context = kvzip.context_of(info) or 2 * TOKENS
    most = min(TOKENS, CPU_TOKENS) if info.decoder.device.type == "cpu" else TOKENS
    return min(most, max(context - kvzip.CHUNK - kvzip.LEAD, context // 2))


def saved_tokenizer(info: ModelInfo) -> Any:
    """Return the tokenizer that was saved with the model, or None."""
    if not info.config.name_or_path:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(info.config.name_or_path, trust_remote_code=False)
    except Exception:  # each kind of tokenizer fails in its own way
        return None
    # Where a folder has no tokenizer's files, transformers may make one that knows only a few control tokens.
    return tokenizer if 2 * len(tokenizer) > info.decoder.get_input_embeddings().num_embeddings else None


def _measure(
    info: ModelInfo, ids: Tensor, progress: bool | None, backend: str | None
) -> tuple[list[Tensor], list[Tensor]]:
    """Return each layer's shares and statistics on one text. It is one write, since the first fixes those."""
    attach(info, cache := make_cache(info, make_layers(info, Setting("int8"), ids.shape[1], backend=backend)))
    info.decoder(input_ids=ids, use_cache=True, **{CACHE: cache})
    storages: list[Any] = [layer.store.view()[0] for layer in cache.core]
    stats = [x.quant_stats[0, :, :, : x.spec.k.dim].cpu() for x in storages]
    shares = [torch.ones(x.spec.heads, device="cpu") for x in storages]
    if places := [place for place, window in enumerate(info.windows) if window is None or window >= ids.shape[1]]:
        protected = sum(compression.protected(cache.core[places[0]]))
        keep = (protected + KEEP * (ids.shape[1] - protected)) / ids.shape[1]
        counts = kvzip.Ranking(kvzip.score(info, cache, ids, places, progress)).counts(keep, [ids.shape[1]])
        mean = np.concatenate(counts, 1).mean() - protected
        for place, own in zip(places, counts, strict=True):
            shares[place] = torch.from_numpy((own[0] - protected) / mean).float()
    return shares, stats


def _built_in(info: ModelInfo, tokenizer: Any) -> list[Tensor]:
    if tokenizer is not None and not callable(tokenizer):
        raise CacheError(f"tokenizer must be one that AutoTokenizer.from_pretrained made, not {tokenizer!r:.60}.")
    if tokenizer is None and (tokenizer := saved_tokenizer(info)) is None:
        raise CacheError(
            f"The built-in texts need the model's tokenizer, and {info.config.name_or_path!r} has none. "
            "Pass tokenizer=, or input_ids."
        )
    tokens = text_tokens(info)
    texts = [read_text(name) for name in TEXTS]
    return _given(info, [tokenizer(text, verbose=False).input_ids[:tokens] for text in texts])


def _given(info: ModelInfo, input_ids: Any) -> list[Tensor]:
    try:
        is_one = torch.as_tensor(input_ids[0]).ndim == 0
        given = [input_ids] if is_one else input_ids
        longest = max(map(len, given))
        texts = [torch.as_tensor(x) for x in given if longest <= (info.context or MOST_TOKENS)]
    except (TypeError, ValueError, LookupError, RuntimeError, OverflowError) as error:
        raise CacheError(f"input_ids must be the token ids of one or more texts, not {input_ids!r:.60}.") from error
    if not texts:
        kvzip.chunk_size(info, longest)
        raise CacheError(f"A text may have up to {MOST_TOKENS:,} tokens, not {longest:,}.")
    vocabulary = info.decoder.get_input_embeddings().num_embeddings
    for ids in texts:
        if ids.ndim != 1 or ids.dtype not in (torch.int32, torch.int64) or len(ids) < LEAST_TOKENS:
            raise CacheError(
                f"Each text must be at least {LEAST_TOKENS} token ids, not {ids.dtype} of {list(ids.shape)}."
            )
        if ids.min() < 0 or ids.max() >= vocabulary:
            raise CacheError(
                f"The ids run from {int(ids.min())} to {int(ids.max())}, and the model knows 0 to {vocabulary - 1}."
            )
    return [ids.long() for ids in texts]
