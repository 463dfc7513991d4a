"""`prefill=`: which blocks are drawn, and the attention over them."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvfold
from drawing import pin_nothing
from kvfold import CacheError, Growable, KVLayer, Paged, Pool, Ring, Sparse, SparsePrefill, Static
from kvfold.layer import PromptChunk
from kvfold.ops.state import Softmax
from oracle import DEVICE, FORMATS, assert_close, check_write, cut, dense, relative_error, tokens

BF16, F16 = torch.bfloat16, torch.float16
SMALL, DENSE_UP_TO = SparsePrefill(256), 384 + 512 + 256


def drawing(layer, q, k, v, valid=None, prompt=None, softcap=None, sink_logits=None, scale=None):
    """Writes. Returns the output, and [batch, query heads, tiles, blocks] chances, 0 for a block that is not read."""
    operations, draws = kvfold.ops.load(kvfold.ops.choose(layer._backend, q.device)), []
    draw = operations.draw_blocks
    with mock.patch.object(operations, "draw_blocks", lambda *x: draws.append(draw(*x)) or draws[0]):
        out = layer.attend_eagerly(q, k, v, valid, scale, softcap, sink_logits, True, prompt)
    [(picks, counts)] = draws
    is_listed = torch.arange(picks.shape[3], device=DEVICE) < counts[..., None]
    blocks, levels = torch.where(is_listed, picks // 128, picks.shape[3]).long(), picks % 128 - 1
    assert ((blocks.diff() > 0) | ~is_listed[..., 1:]).all()
    chances = 2.0 ** (levels // 8 - 15).double() * (1 + levels % 8 / 8)
    return out, chances.new_zeros(*picks.shape[:3], picks.shape[3] + 1).scatter_(3, blocks, chances)[..., :-1]


def check_prefill(layer, q, k, v, valid=None, prompt=None, softcap=None, sink_logits=None, scale=None):
    """Holds a write to fp64 attention in which a key counts 1 / its block's chance times. Returns the chances."""
    held = layer.read() if any(layer.lengths) else None
    out, chances = drawing(layer, q, k, v, valid, prompt, softcap, sink_logits, scale)
    valid = torch.ones_like(k[:, 0, :, 0], dtype=torch.bool) if valid is None else valid
    assert not out.transpose(1, 2)[~valid].any()
    for row, head in torch.ones(q.shape[:2]).nonzero().tolist():
        own, real = head // (q.shape[1] // k.shape[1]), valid[row]
        keys, values = k[row, own, real], v[row, own, real]
        if held is not None:
            keys, values = (torch.cat([x[row, own, held[2][row, own] >= 0], y]) for x, y in zip(held, (keys, values)))  # noqa: B905
        index, slots = torch.arange(int(real.sum()), device=DEVICE)[:, None], torch.arange(len(keys), device=DEVICE)
        first = len(keys) - len(index)
        found, start = chances[row, head][index // 128, slots // 64], first + index // 128 * 128
        times = torch.where(slots // 64 >= start // 64, (slots <= first + index).double(), (1 / found).nan_to_num(0, 0))
        is_tail = index >= len(index) - 256 + (prompt.tokens_after if prompt else 0)
        assert (times[(slots <= first + index) & ((slots < 64) | (slots >= start - 512) | is_tail)] == 1).all()
        logits = q[row, head, real].double() @ keys.double().T * (q.shape[3] ** -0.5 if scale is None else scale)
        weights = (softcap * torch.tanh(logits / softcap) if softcap else logits).exp() * times
        total = weights.sum(1, keepdim=True) + (0 if sink_logits is None else sink_logits[head].double().exp())
        assert_close(out[row, head, real], weights / total @ values.double())
    return chances


def share_read(chances, tile):
    return (chances[:, :, tile] > 0).double().mean().item()


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr("kvfold.ops.segments.SEGMENT_BYTES", 0)
    monkeypatch.setattr("kvfold.ops.sparse_prefill.SEGMENT_CHUNKS", 2)


CAPPED = {"softcap": 3.0, "sink_logits": torch.linspace(-1, 2, 3, device=DEVICE), "scale": -0.3}
# Format, shape, tokens held, tokens written, options. The interpreter runs only the first two.
SHAPES = [
    ("int4", {"heads": (2, 1), "dim": 128, "dtype": BF16}, 0, 1500, {}),
    ("fp8", {"heads": (3, 1), "dim": 18, "value_dim": 16}, 1301, 420, CAPPED),
    ("int8", {"heads": (4, 2), "dim": 64, "dtype": F16, "batch": 2}, 1000, 700, {}),
    ("k8v4", {"heads": (2, 1), "dim": 256, "dtype": BF16}, 1500, 400, {"softcap": 20.0}),
    ("exact", {"heads": (1, 1), "dim": 512, "dtype": BF16}, 1500, 400, {}),
    ("k4v2", {"heads": (7, 1), "dim": 96, "dtype": BF16}, 1500, 400, {}),
    ("int8", {"heads": (3, 1), "dim": 128, "dtype": F16, "batch": 2}, 1301, 420, CAPPED | {"softcap": None}),
]


@pytest.mark.parametrize("case", range(len(SHAPES)))
def test_a_kernel_draws_as_its_twin_and_attends_as_the_oracle(backend, case, short_segments):
    if backend == "triton" and DEVICE == "cpu" and case > 1:
        pytest.skip("too slow in the interpreter")
    format, shape, held, count, options = SHAPES[case]
    layer, write = KVLayer(format, prefill=SMALL, backend="reference"), tokens(count, **shape)
    if held:
        layer.append(*tokens(held, **shape)[1:])
    wanted = drawing(layer.fork(), *write, **options)[1]
    layer._backend = backend
    found = check_prefill(layer, *write, **options)
    # A chance that rounding puts across a boundary is an eighth off, and may then shift the rest of its list.
    assert (found != wanted).any(3).double().mean() <= 0.15
    assert ((found > 0) & (found < 1)).any()


@settings(max_examples=12)
@given(
    st.sampled_from(FORMATS),
    st.sampled_from(["static", "token major", "paged", "evicting", "uneven", "offloaded"]),
    st.lists(st.tuples(st.integers(0, 1300), st.integers(0, 400)), max_size=1),
    st.integers(0, 300),
)
def test_any_format_layout_and_padding_attends_as_the_oracle(format, layout, others, tokens_after):
    torch.manual_seed(0)
    options = {
        "static": {"layout": Static(1800)},
        "token major": {"layout": Growable(token_major=True)},
        "paged": {"layout": Paged(Pool(200, 64))},
        "evicting": {"policy": kvfold.KeyDiff(1200)},
        "uneven": {"policy": kvfold.KeyDiff(1200), "head_budgets": [1250, 900]},
        "offloaded": {"sparse": Sparse(16), "offload": True},
    }[layout]
    counts = torch.tensor([(1300, 400), *others], device=DEVICE)
    masks = [torch.arange(n, 0, -1, device=DEVICE) <= counts[:, i, None] for i, n in enumerate((1300, 400))]
    with pytest.MonkeyPatch.context() as patch:
        pin_nothing(patch)
        patch.setattr("kvfold.ops.segments.SEGMENT_BYTES", 0)
        patch.setattr("kvfold.ops.sparse_prefill.SEGMENT_CHUNKS", 1 + tokens_after % 2 * 7)
        layer = KVLayer(format, prefill=SMALL, **options)
        layer.append(*tokens(1300, len(counts))[1:], masks[0])
        chances = check_prefill(layer, *tokens(400, len(counts)), masks[1], PromptChunk(tokens_after))
    assert share_read(chances[:1], 0) < 0.6
    for row, total in enumerate(counts.sum(1).tolist()):
        assert total + tokens_after > DENSE_UP_TO or set(chances[row].unique().tolist()) <= {0, 1}


@pytest.mark.skipif(DEVICE == "cpu", reason="Hopper's pipeline has no interpreter")
@pytest.mark.parametrize("scale", [None, 0.0])
def test_more_tiles_than_processors_attend_as_the_oracle_in_a_padded_batch(scale, short_segments):
    layer, shape = KVLayer("int8", prefill=SMALL), {"heads": (8, 2), "dim": 128, "dtype": BF16, "batch": 3}
    for count, padding in (1500, [0, 37, 900]), (1100, [0, 1000, 1]), (500, [0, 3, 130]):
        valid = torch.arange(count, device=DEVICE) >= torch.tensor(padding, device=DEVICE)[:, None]
        check_prefill(layer, *tokens(count, **shape), valid, scale=scale)


def test_a_query_reads_about_the_budget_and_drawn_blocks_stand_for_all():
    q, k, v = tokens(6400, heads=(2, 1))
    v += torch.linspace(-2, 2, 6400, device=DEVICE)[:, None]  # so that reading only the newest would be far off
    results = []
    for seed in range(8):
        layer = KVLayer(prefill=SparsePrefill(1024), index=seed)
        layer.append(*cut((k, v), 0, 6272))
        results.append(drawing(layer, *cut((q, k, v), 6272, 6400), prompt=PromptChunk(256)))
    outs, chances = map(torch.cat, zip(*results, strict=True))
    older = (chances[..., 1 : (6272 - 512) // 64] > 0).sum(3)
    assert older.min() >= 12 and older.max() <= 16
    assert not torch.equal(chances[0], chances[1])
    assert (outs - dense(q[:, :, 6272:], k, v)).mean((1, 2, 3)).abs().max() < 0.15


def test_a_block_that_the_tile_attends_is_always_read_and_the_light_ones_seldom():
    q, k, v = tokens(4224, heads=(1, 1), dim=64)
    q[..., 0], k[..., 0], k[0, 0, 1000::1000, 0] = 8, 0, 14
    (layer := KVLayer(prefill=SparsePrefill(1024))).append(*cut((k, v), 0, 4096))
    out, chances = drawing(layer, *cut((q, k, v), 4096, 4224), prompt=PromptChunk(256))
    assert (chances[0, 0, 0, [15, 31, 46]] == 1).all() and (chances[..., :56] > 0).sum() <= 5
    assert relative_error(out, dense(q[:, :, 4096:], k, v)) < 0.01


def test_queries_that_each_attend_a_block_of_their_own_get_two_budgets_more(backend):
    q, k, v = tokens(4224, heads=(1, 1), dim=64)
    q[0, 0, 4096:] = 4 * k[0, 0, 70 : 70 + 27 * 128 : 27]
    (layer := KVLayer(prefill=SparsePrefill(1024), backend="reference")).append(*cut((k, v), 0, 4096))
    layer._backend = backend
    older = drawing(layer, *cut((q, k, v), 4096, 4224), prompt=PromptChunk(256))[1][0, 0, 0, 1:56]
    # The probes' own four blocks are certain, and 32 more are spread over all 55.
    assert (older == 1).sum() == 4 and 31 <= (older > 0).sum() <= 35 and older[older > 0].min() > 0.5


def test_a_tile_whose_probes_see_nothing_far_reads_what_its_neighbours_suggest(backend):
    q, k, v = tokens(4352, heads=(1, 1), dim=64)
    q[0, 0, 4096:] = 4 * k[0, 0, 0]  # all weight is on the first key
    (layer := KVLayer(prefill=SparsePrefill(1024), backend="reference")).append(*cut((k, v), 0, 4096))
    layer._backend = backend

    def second_tile():
        chances = drawing(layer.fork(), *cut((q, k, v), 4096, 4352), prompt=PromptChunk(256))[1]
        return (chances[0, 0, 1, 1:58] > 0).sum()

    assert second_tile() <= 1
    q[0, 0, 4096:4224] = 4 * k[0, 0, 70 : 70 + 27 * 128 : 27]
    assert 28 <= second_tile() <= 35


@pytest.mark.parametrize(("depth", "blocks"), [(None, 16), (0.01, 2), (1 / 3, 28.4), (0.7, 12.1), (1, 2)])
def test_the_middle_layers_get_the_most_of_the_budget(depth, blocks):
    q, k, v = tokens(6400, heads=(8, 1))
    (layer := KVLayer(prefill=SparsePrefill(1024))).append(*cut((k, v), 0, 6272))
    chances = drawing(layer, 0 * q[:, :, 6272:], *cut((k, v), 6272, 6400), prompt=PromptChunk(256, depth=depth))[1]
    assert (chances[..., 1:90] > 0).sum(3).double().mean().item() == pytest.approx(blocks, rel=0.07, abs=0.5)


@pytest.mark.parametrize(("dim", "in_segments"), [(64, False), (128, False), (128, True)])
def test_a_logit_far_above_the_first_and_the_newest_keys_does_not_overflow(backend, dim, in_segments, request):
    if in_segments:
        request.getfixturevalue("short_segments")
    q, k, v = tokens(1408, heads=(1, 1), dim=dim, dtype=BF16)
    q[..., 0], q[:, :, ::3, 0], k[..., 0], k[0, 0, 1000, 0] = 16, 0, 0, 64
    (layer := KVLayer(prefill=SMALL, backend="reference")).append(*cut((k, v), 0, 1280))
    layer._backend = backend
    check_prefill(layer, *cut((q, k, v), 1280, 1408), prompt=PromptChunk(256))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_the_plain_kernel_attends_just_the_queries_that_the_pipeline_missed(backend, monkeypatch, short_segments):
    def attend_some(tiles, segment, drawn, scale, total):
        missed, before = torch.zeros_like(total.lse, dtype=torch.bool), total.lse.clone()
        missed[:, 1, 130 + segment.start // 448 :: 3] = True  # other queries in each segment
        earlier = total.out.clone() if segment.start else torch.nan
        out, lse = kvfold.ops.load("reference").attend_blocks(tiles, segment, drawn, Softmax(scale), total)
        total.out.copy_(torch.where(missed[..., None], earlier, out))
        total.lse.copy_(torch.where(missed, before, lse))
        return missed

    monkeypatch.setattr("kvfold.ops.triton.plans.is_pipelined", lambda *_: True)
    monkeypatch.setattr("kvfold.ops.triton.block_attention.attend_pipelined", attend_some)
    q, k, v = tokens(1240, heads=(2, 1), dim=64, dtype=BF16)
    (layer := KVLayer(prefill=SMALL, backend="reference")).append(*cut((k, v), 0, 1040))
    layer._backend = backend
    check_prefill(layer, *cut((q, k, v), 1040, 1240), prompt=PromptChunk(256))


@pytest.mark.parametrize(("length", "probes"), [(2048, 4), (2049, 2)])
def test_probes_thin_out_past_eight_budgets(length, probes):
    (layer := KVLayer(prefill=SMALL)).append(*tokens(length - 400, heads=(1, 1))[1:])
    with mock.patch.object(layer.operations, "probe_blocks", wraps=layer.operations.probe_blocks) as probe:
        check_prefill(layer, *tokens(400, heads=(1, 1)))
    assert probe.call_args.args[0].probes == probes


def test_the_same_prompt_gives_the_same_bits_and_stores_what_a_dense_one_does():
    write, layers = tokens(1400), [KVLayer("int4", prefill=x) for x in (SMALL, SMALL, None)]
    first, second, whole = (layer(*write) for layer in layers)
    assert torch.equal(first, second) and not torch.allclose(first, whole, atol=1e-2)
    assert all(map(torch.equal, layers[0].read(), layers[2].read()))


@pytest.mark.parametrize(
    ("held", "count", "prompt"), [(0, DENSE_UP_TO, None), (2000, 383, None), (2000, 500, PromptChunk(is_dense=True))]
)
def test_a_short_prompt_a_short_write_and_a_dense_request_are_as_without_it(held, count, prompt):
    history, write, outs = tokens(held)[1:], tokens(count), []
    for prefill in (SMALL, None):
        (layer := KVLayer("int8", prefill=prefill)).append(*history)
        outs.append(layer.attend_eagerly(*write, None, None, None, None, True, prompt))
    assert torch.equal(*outs)


def test_the_setting_stays_through_the_verbs_and_a_file(tmp_path):
    (layer := KVLayer("int8", prefill=SMALL)).append(*tokens(1200)[1:])
    kvfold.convert(layer, "int4")
    kvfold.Cache([layer]).save(tmp_path / "cache")
    others, write = (layer.fork(), kvfold.load(tmp_path / "cache", device=DEVICE)[0]), tokens(400)
    wanted = drawing(layer, *write)[0]
    assert all(x.prefill == SMALL and torch.equal(x(*write), wanted) for x in others)
    check_write(layer, *tokens(1))


def test_gradients_reach_the_queries_keys_and_values():
    write = [x.requires_grad_() for x in tokens(1300)]
    KVLayer(prefill=SMALL, backend="reference")(*write, softcap=9.0).square().sum().backward()
    assert all(x.grad.isfinite().all() and x.grad[:, :, 1:].abs().amax(3).min() > 0 for x in write)


def test_a_key_that_is_not_finite_shows_in_every_later_query():
    q, k, v = tokens(1500, heads=(1, 1))
    k[0, 0, 130, 3] = torch.nan
    assert KVLayer(prefill=SMALL)(q, k, v)[0, 0, 130:].isnan().all()


def test_bad_settings_are_refused():
    for make, words in [
        (lambda: SparsePrefill(255), "at least 256"),
        (lambda: SparsePrefill(10**30), "at most"),
        (lambda: SparsePrefill(0.1), "whole number"),
        (lambda: KVLayer(prefill=Sparse()), "kvfold.SparsePrefill"),
        (lambda: KVLayer("int4", Ring(64), prefill=SMALL), "keeps a window"),
    ]:
        with pytest.raises(CacheError, match=words):
            make()
