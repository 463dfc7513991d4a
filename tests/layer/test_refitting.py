"""Statistics that a long write's keys do not fit are measured again, and others stay."""

import pytest
import torch

from kvfold import Growable, KVLayer, Paged, Pool, Ring, Rotary, Sparse, Static, Streaming, ops
from kvfold.ops.state import GAIN, MEAN, Chunk, Turn
from oracle import DEVICE, relative_error


def text(count, is_flat=False, batch=2):
    """A flat text's keys hardly move in half of their channels, and its queries are strong there."""
    q, k, v = (torch.randn(batch, heads, count, 32, device=DEVICE) for heads in (4, 2, 2))
    if is_flat:
        k[0, 0, :, :16] = 2 + 0.01 * k[0, 0, :, :16]
    return q, k, v


def key_error(layer, keys):
    found, _, positions = layer.read()
    return relative_error(found[0, 0], keys[0, 0, positions[0, 0]])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layout": Static(500, token_major=True)},
        {"layout": Ring(250, sinks=4)},
        {"layout": "paged"},
        {"policy": Streaming(250)},
        {"policy": Streaming(250), "head_budgets": [280, 200]},
        {"sparse": Sparse(64)},
    ],
    ids=str,
)
def test_a_flat_start_does_not_spoil_the_keys_after_it(options):
    options = {"layout": Paged(Pool(80))} if options.get("layout") == "paged" else options
    layer, whole, parts = KVLayer("int4", **options), KVLayer("int4", **options), (text(100, True), text(200))
    both = [torch.cat(x, 2) for x in zip(*parts, strict=True)]
    layer(*parts[0])
    fork, before, stats = layer.fork(), layer.read(), layer.store.tensors["frame"].clone()
    layer(*parts[1])
    whole(*both)
    assert layer.store.refits == 1 and key_error(layer, both[1]) < 1.3 * key_error(whole, both[1])
    assert (layer.store.tensors["frame"] != stats).flatten(2).any(2).tolist() == [[True, False], [False, False]]
    torch.testing.assert_close(fork.read(), before, atol=0, rtol=0)
    layer(*text(200))
    assert layer.store.refits == 1


def test_statistics_that_fit_stay_and_steps_are_not_looked_at():
    fitting, stepping = KVLayer("int4", Growable()), KVLayer("int4", Growable())
    fitting(*text(100)), fitting(*text(200))
    stepping(*text(100, True))
    for count in (1, 16):
        stepping(*text(count))
    assert fitting.store.refits == stepping.store.refits == 0


@pytest.mark.parametrize(
    ("dim", "pairs", "interleaved", "counts"),
    [(32, 0, False, None), (128, 64, False, None), (24, 5, True, [300, 40, 16]), (512, 20, False, [0, 17, 300])],
)
def test_the_misfit_is_the_error_of_a_sample_over_the_least(backend, dim, pairs, interleaved, counts):
    layer, rotary = KVLayer("int4", backend="reference"), Rotary(0.5 ** torch.arange(pairs), interleaved)
    q, k = (torch.randn(3, 300, heads, dim, device=DEVICE).transpose(1, 2) for heads in (6, 2))
    layer.append(k, k, torch.arange(300, device=DEVICE) < torch.tensor([[300], [100], [60]], device=DEVICE), q=q)
    q, k = (x * torch.randn(dim, device=DEVICE).exp() + 1 for x in (q, k))
    chunk = Chunk(q, k, k, counts and torch.tensor(counts, device=DEVICE))
    turn = Turn(5000, torch.tensor(rotary.frequencies, device=DEVICE), interleaved) if pairs else None
    found, steps = ops.load(backend).misfit(*layer.store.view(), chunk, turn), torch.arange(256, device=DEVICE)

    wanted = torch.ones(3, 2, device=DEVICE)  # the last row is too short to have statistics
    for row, count in enumerate((counts or [300] * 3)[:2]):
        stats, picks = layer.store.tensors["frame"][row, :, :, None], steps * count // 256
        keys = (rotary.apply(k[row][:, picks], steps * 5000 // 256) - stats[:, MEAN]) / stats[:, GAIN]
        a, b = keys.norm(dim=1), (q[row][:, picks].reshape(2, -1, dim) * stats[:, GAIN]).norm(dim=1)
        wanted[row] = torch.cosine_similarity(a, b) ** -2 if count > 16 else 1
    assert wanted.max() > 1.5
    torch.testing.assert_close(found, wanted, atol=0, rtol=1e-3)
