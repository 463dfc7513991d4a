"""A sparse step: draw, fetch what is offloaded, and attend."""

import torch

from . import reference
from .backend import Backend
from .gradients import tracked, without_backward
from .sketch import Buffer, Sketch
from .state import Attended, Bounds, Chunk, Sequences, Softmax, Storage


def attend_drawn(
    sketch: Sketch, buffer: Buffer | None, backend: Backend, storage: Storage, sequences: Sequences, chunk: Chunk,
    softmax: Softmax, bounds: Bounds, write_kv: bool,
) -> Attended:  # fmt: skip
    """`ops.attention.attend`, for one token a sequence."""
    needs_grad = backend is not reference and torch.is_grad_enabled() and tracked(*chunk[:3], softmax.sink_logits)
    with torch.set_grad_enabled(torch.is_grad_enabled() and not needs_grad):
        drawn = backend.draw(storage, sequences, sketch, chunk, softmax, bounds)
        fetched = None if buffer is None else backend.fetch(buffer, drawn)
        out, lse = backend.step_drawn(storage, sequences, chunk, softmax, bounds, write_kv, drawn, fetched)
    return Attended(without_backward(out, needs_grad) if needs_grad else out, lse)
