"""A prompt that comes in chunks gets about the statistics that it would get in one write."""

import pytest
import torch

import kvfold
from kvfold.layer import PromptChunk, refitting
from oracle import DEVICE, cut, relative_error, tokens

ROTARY = kvfold.Rotary([1, 0.1, 1e-2, 1e-3, 2e-4, 1e-4, 1e-5, 1e-6])


@pytest.mark.parametrize("policy", [None, kvfold.Streaming(250)])
def test_keys_that_turn_away_from_the_first_chunks_mean_stay_accurate(backend, policy, monkeypatch):
    """Only the first and the last chunk of 20,000 tokens are written. The second row is short, and padded."""
    monkeypatch.setattr(refitting, "_is_due", lambda *_: False)  # which would mend the first chunk's statistics later
    (q, k, v), positions = tokens(400, batch=2, heads=(2, 1)), torch.arange(400, device=DEVICE)
    k[..., 4:6] += 12
    k = ROTARY.apply(k, positions + 19_600 * (positions >= 300))
    valid, errors = positions[:300] >= torch.tensor([[0], [280]], device=DEVICE), []
    for tokens_after in (19_700, 0):
        layer = kvfold.KVLayer("int4", policy=policy, rotary=ROTARY, backend=backend if tokens_after else "reference")
        layer.attend_eagerly(*cut((q, k, v), 0, 300), valid, None, None, None, True, PromptChunk(tokens_after))
        layer._backend = "reference"
        layer(*cut((q, k, v), 300, 400))
        keys = layer.read()[0]
        errors.append(float((keys[0, :, -100:-64] - k[0, :, 300:336]).square().mean()))
        assert relative_error(keys[1, :, :120], k[1, :, 280:]) < 0.15
    assert errors[0] < errors[1] / 4
