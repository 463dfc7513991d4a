"""A `KVLayer` as a layer of a transformers cache, and the handle that carries it to the attention function."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from ... import ops
from ...compat.transformers import attention_name
from ...errors import CacheError
from ...layer import custom_ops, read_at, require_fit
from .checkpoints import during_write
from .masks import OURS, PREFIX
from .step_state import StepState

MOST_DRAFTS = 64


class Handle:
    """Stands for the keys and values that `update` would return. It holds the layer and the new tokens."""

    def __init__(self, layer: "ModelLayer", k: Tensor, v: Tensor) -> None:
        self.layer, self.k, self.v, self.uses = layer, k, v, layer.uses
        self.first_q: Tensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> "Handle":
        """Stay in place: if a layer on another device shares these tokens, its queries come here instead."""
        return self

    @property
    def shape(self) -> torch.Size:
        """The shape of a full cache's keys, from which some models size a position bias."""
        batch, heads, tokens, dim = self.k.shape
        return torch.Size((batch, heads, self.layer.get_seq_length() + tokens, dim))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f".{name}")

    def __getitem__(self, index: object) -> NoReturn:
        _refuse("indexing")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        _refuse(function.__name__)


def _refuse(operation: str) -> NoReturn:
    raise CacheError(
        f"The model works on its cached keys or values ({operation}) outside kvfold's attention function. If the cache "
        'was made for another model, call for_model on this one. Otherwise model.set_attn_implementation("eager") '
        "after for_model makes the cache hand out decoded tensors."
    )


class ModelLayer(CacheLayerMixin):
    """One attention layer of a `ModelCache`, at `index` among those.

    `window` is the model's own for this layer, and `uses` counts the model's layers that attend its tokens.
    """

    # generate() would otherwise compile the model, unasked.
    is_compileable = False
    is_croppable = True
    supports_early_init = False
    is_indexed = False  # whether its queries attend only an indexer's picks
    index_layer: "ModelLayer | None" = None  # which holds the indexer's keys, unless this one is latent
    depth: float | None = None  # from 0 to 1 among all of the model's layers; it scales a sparse prefill's budget

    def __init__(self, state: StepState, index: int, window: int | None, uses: int, is_chunked: bool) -> None:
        self.state, self.index, self.layer = state, index, state.layers[index]
        self.window, self.uses, self.is_chunked = window, uses, is_chunked
        self.is_sliding, self.is_latent = window is not None, self.layer.is_latent
        # By the second layer's `update`, a model has begun its step. A lone layer has only the hooks to go by.
        self.is_checked = index > 0 or len(state.layers) == 1
        self.uses_left = 0
        self.layer_id = custom_ops.LayerId(self)

    @property
    def is_initialized(self) -> bool:
        return self.layer.store.spec is not None

    @property
    def keys(self) -> Tensor | None:
        return self.read_padded()[0] if self.is_initialized else None

    @property
    def values(self) -> Tensor | None:
        return self.read_padded()[1] if self.is_initialized else None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Do nothing, since the first write allocates."""

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        """Prepare for assisted decoding, whose drafts count as decode steps."""
        if self.layer.evictor is not None:
            self.layer.evictor.longest_step = MOST_DRAFTS

    def get_seq_length(self) -> int:
        return self.state.counts[self.index]

    def get_max_length(self) -> int:
        return self.state.max_tokens or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length + (0 if custom_ops.is_traced() else self.get_seq_length()), OURS

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if self.is_indexed:  # whose hooks would have taken the call
            raise CacheError("The cache is for a model with an indexer. Call for_model on the model that is to use it.")
        if key_states.dtype != value_states.dtype and torch.is_autocast_enabled(key_states.device.type):
            key_states = key_states.to(value_states.dtype)  # RoPE leaves keys in fp32
        if attention_name(self.state.config).startswith(PREFIX):
            if self.is_checked and not self.state.unwritten:
                self._require_model(key_states)
            handle = Handle(self, key_states, value_states)
            return handle, handle
        # The model masks its own padding, which is therefore stored like any token.
        return self.update_decoded(None, key_states, value_states, None, True, "models that do their own attention")

    def attend_eagerly(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None,
        scale: float | None, softcap: float | None, sink_logits: Tensor | None, write_kv: bool,
    ) -> Tensor:  # fmt: skip
        """Pass an attention call to the `KVLayer`, and count its tokens. `mask` covers the padded length."""
        state = self.state
        for observer in state.warm_up:
            observer.before_attention(self.index, (q, k, v, mask, scale, softcap, sink_logits, write_kv))
        is_recording = ops.is_recording(k.device)
        is_first, valid = self._begin(k, mask, write_kv, is_recording)
        prompt = None if state.prompt is None else state.prompt._replace(depth=self.depth)
        arguments = q, k, v, valid, scale, softcap, sink_logits, write_kv, prompt, self.is_chunked
        try:
            if (pending := state.call.checkpoints) and write_kv:
                start = self.get_seq_length()
                with during_write(pending, self.index, self.layer, start, state.prompt_end, q, k, v, scale):
                    out = self.layer.attend_eagerly(*arguments)
            else:
                out = self.layer.attend_eagerly(*arguments)
        except CacheError:
            if is_first:
                state.cancel_step()
            raise
        if write_kv and not is_recording:  # `prepare` counts a replay's
            state.count_write(self.index, k.shape[2])
        for observer in state.warm_up:
            observer.after_attention(out)
        return out

    def update_decoded(
        self, q: Tensor | None, k: Tensor, v: Tensor, mask: Tensor | None, write_kv: bool, reason: str | None
    ) -> tuple[Tensor, Tensor]:
        """Store tokens, and return all keys and values as a full cache would, for the model's own attention.

        `reason` says why the kernels could not serve the call; there is none for a latent cache's first prompt.
        """
        state, length = self.state, self.get_seq_length()
        if custom_ops.is_traced() or ops.is_recording(k.device):
            raise CacheError(f"kvfold cannot compile or capture {reason}.")
        if state.warm_up and state.mask is not None:  # a warm-up has no mask
            raise CacheError(f"kvfold cannot compile or capture {reason} in a padded batch. Use model.generate.")
        if self.layer.layout.geometry.window not in (0, self.window):
            raise CacheError(f"A window of kvfold's own cannot be combined with {reason}. Leave the window out.")
        if any(x.evictor is not None and (x.evictor.is_compressed or x.evictor.budget < length) for x in state.layers):
            raise CacheError(f"Eviction cannot be combined with {reason}: each head keeps its own tokens.")
        if reason is not None:
            state.count_delegated(reason)
        is_first, valid = self._begin(k, mask, write_kv)
        try:
            keys, values = k, v
            if length:
                require_fit(self.layer, k, v, valid)
                keys, values = (torch.cat(pair, 2) for pair in zip(self.read_padded(), (k, v), strict=True))
            if write_kv:
                self.layer.append(k, v, valid, q=q)
        except CacheError:
            if is_first:
                state.cancel_step()
            raise
        if write_kv:
            state.count_write(self.index, k.shape[2])
        return keys, values

    def require_step(self, batch: int, tokens: int, mask: Tensor | None) -> None:
        """Make a step's refusals early, for a caller that reads the first layer before it writes."""
        if self.index == 0:
            self.state.mark.require_clear()
            self.state._require_step(batch, tokens, mask)

    def append(self, k: Tensor, v: Tensor, mask: Tensor | None, q: Tensor | None = None) -> None:
        """Store and count a step's tokens, without attending. `mask` covers the padded length."""
        state, is_recording = self.state, ops.is_recording(k.device)
        for observer in state.warm_up:
            observer.before_attention(self.index, ())
        is_first, valid = self._begin(k, mask, True, is_recording)
        try:
            self.layer.append(k, v, valid, q=q)
        except CacheError:
            if is_first:
                state.cancel_step()
            raise
        if not is_recording:
            state.count_write(self.index, k.shape[2])
        for observer in state.warm_up:
            observer.after_attention(k)

    def _begin(
        self, k: Tensor, mask: Tensor | None, write_kv: bool, is_recording: bool = False
    ) -> tuple[bool, Tensor | None]:
        """Begin a step if this call is its first. Return whether it is, and which of the step's tokens are real."""
        state, is_first = self.state, False
        if is_recording:
            return False, state.replay_valid if mask is None else mask[:, -k.shape[2] :]
        if self.index == 0:
            # Layers that share the first one's keys call it again within the step, and the last of them writes.
            is_first = not (state.unwritten and self.uses_left and write_kv == (self.uses_left == 1))
            if is_first:
                state.begin_step(k, mask)
            self.uses_left = (self.uses if is_first else self.uses_left) - 1
        elif not state.unwritten or state.step_start != state.counts[self.index]:
            raise CacheError(
                "The model does not run the attention layers that its config lists; kvfold cannot follow it."
            )
        return is_first, state.replay_valid if state.valid is None else state.valid.to(k.device)

    def _require_model(self, k: Tensor) -> None:
        """Refuse an `update` outside a forward pass, whose handle would never reach the attention function."""
        if torch.compiler.is_compiling() or ops.is_recording(k.device):
            return
        if self.index or self.state.open is None:
            raise CacheError(
                "update() was called outside the model's attention, where it would store nothing. To fill the cache, "
                "run the model on the tokens. To keep keys and values of your own, use a kvfold.Cache."
            )

    def read_padded(self) -> tuple[Tensor, Tensor]:
        """Return the decoded keys and values, with zeros for padding and for tokens that are gone."""
        spec = self.layer.store.require_spec("Reading")
        real = self.state.real(spec.batch, spec.device, self.get_seq_length())
        return read_at(self.layer, torch.where(real, real.cumsum(1) - 1, -1))
