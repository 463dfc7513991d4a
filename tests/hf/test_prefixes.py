"""The prefix store: a call goes on from what earlier ones computed, and answers as a cold run does."""

import copy
import functools
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import kvfold
from families import IMAGE, ROPES, adapted, changed, llava, lora, phi3, qwen_vl, whole, with_image
from kvfold import CacheError
from kvfold.hf.prefix_cache import blocks
from kvfold.hf.prefix_cache.index import ID, Index
from models import assert_same_run, eager, prompt, run, tiny
from oracle import DEVICE
from prefixes import MODELS, Asker, padded, reading, stored_bytes, text

pytestmark = pytest.mark.filterwarnings("ignore:kvfold runs this model")


@pytest.mark.parametrize("family", MODELS)
def test_any_mix_of_calls_gives_the_logits_of_cold_runs(family):
    model, limit = MODELS[family](), 500_000
    edits = st.tuples(st.integers(0, 9), st.sampled_from([0, 0, 1, 4, 70]), st.integers(0, 40))

    class Calls(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.ask, self.texts = Asker(copy.deepcopy(model), prefix_cache=limit), [text(140)]

        @rule(
            rows=st.lists(edits, min_size=1, max_size=2),
            options=st.sampled_from([{}, {}, {"num_beams": 2}, {"prefill_chunk_size": 50}, {"use_cache": False}]),
        )  # fmt: skip
        def call(self, rows, options):
            earlier = [(self.texts[-1 - which % len(self.texts)], cut, more) for which, cut, more in rows]
            prompts = [text(x[:, : max(x.shape[1] - cut, 1)], *[more] * bool(more)) for x, cut, more in earlier]
            inputs, cold = padded(prompts), {name: x for name, x in options.items() if name == "num_beams"}
            found = run(self.ask.model.generate, inputs, new=3, suppress_tokens=[0], **options)
            assert_same_run(found, run(self.ask.oracle.generate, inputs, new=3, suppress_tokens=[0], **cold), 1e-3)
            self.texts.append(found.sequences[:1, -prompts[0].shape[1] - 3 :])

        @rule(scale=st.sampled_from([1, 1.01]))
        def train(self, scale):
            for x in (self.ask.model, self.ask.oracle):
                x.get_input_embeddings().weight.data[7:] *= scale

        @invariant()
        def the_limit_holds(self):
            assert stored_bytes(self.ask.switch) == self.ask.switch.nbytes <= limit

    run_state_machine_as_test(Calls, settings=settings(max_examples=5, stateful_step_count=12))


@pytest.mark.parametrize(
    "options",
    [{}, {"max_tokens": 400}, {"layout": kvfold.Growable(token_major=True)}, {"layout": "paged"}],
    ids=["growable", "static", "token major", "paged"],
)
def test_turns_edits_shorter_prompts_and_new_answers(options):
    ask = Asker(tiny(), **{"layout": kvfold.Paged(kvfold.Pool(60))} if "paged" in options.values() else options)
    first = text(300)
    second = text(ask(first, 0), 10)
    ask(second, 303)
    ask(second, 313)
    ask(changed(second, 306), 306)
    ask(first[:, :200], 199)
    ask(text(first[:, :1], 1 + first[:, 1:9]), 1)
    ask(second, 313, num_beams=2)
    ask(padded([text(first, 2), text(first[:, :280], 1 + first[:, 280:281], 5)]), 280)
    ask(second, 0, output_hidden_states=True)
    ask.switch.clear()
    assert (ask.switch.nbytes, ask.switch.last) == (0, None)
    ask(second, 0)


@pytest.mark.parametrize("family", ["sliding", "recurrent"])
def test_what_cannot_be_cropped_is_kept_at_the_ends_of_prompts_and_answers_and_where_texts_part(family):
    ask, first = Asker(MODELS[family]()), text(200)
    answer = ask(first, 0, new=70)
    ask(first, 199)
    ask(text(answer, 5), 269)
    ask(text(first[:, :100], 1 + first[:, 100:101], 20), 0)
    ask(text(first[:, :100], 2 + first[:, 100:101], 20), 100)


@pytest.mark.parametrize("family", ["sliding", "recurrent"])
def test_a_template_may_drop_the_end_of_the_last_prompt(family):
    ask, history, opener = Asker(MODELS[family]()), text(100), text(4) * 0 + 91
    ask(text(history, opener), 0)
    for _ in range(2):
        last, history = history.shape[1] + 4, text(history, 80)
        ask(text(history, opener))
        assert ask.switch.last.reused_tokens >= last - 64


@pytest.mark.parametrize(
    ("family", "mode"),  # transformers refuses drafts on a recurrent model
    [*itertools.product(["sliding", "recurrent"], ["beams", "samples", "chunks", "batch", "outputs", "wrapped"]),
     ("sliding", "lookup"), ("sliding", "assistant")],
)  # fmt: skip
def test_every_way_of_decoding_stores_the_prompt(family, mode):
    model, ids = MODELS[family](), text(20).repeat(1, 5)
    options = {
        "beams": {"num_beams": 3},
        "samples": {"do_sample": True, "num_return_sequences": 2},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "assistant": {"assistant_model": tiny(num_hidden_layers=1)},
        "chunks": {"prefill_chunk_size": 30},
        "outputs": {"output_hidden_states": True},
    }.get(mode, {})
    if mode == "wrapped":
        model.generate = functools.partial(type(model).generate, model)
    ask, inputs = Asker(model), padded([ids, text(60 if family == "sliding" else 100)] if mode == "batch" else [ids])
    answer = model.generate(**inputs, max_new_tokens=70, suppress_tokens=[0], **options)[:1]
    ask(ids, 99)
    ask(text(answer, 3), new=1)
    assert ask.switch.last.reused_tokens >= 169


@pytest.mark.parametrize("family", ["full", "sliding", "recurrent"])
def test_a_cancelled_call_is_stored(family):
    def cancel(ids, scores):
        if ids.shape[1] == 104:
            raise TimeoutError
        return ids[:, 0] < 0

    ask, ids = Asker(MODELS[family]()), text(100)
    with pytest.raises(TimeoutError):
        ask.model.generate(**whole(ids), max_new_tokens=9, stopping_criteria=[cancel])
    ask(ids, 99)


@pytest.mark.parametrize("format", ["int4", "fp8", "plain-int8", ["int8", "k4v2"]], ids=str)
@pytest.mark.parametrize("shared", [3, 40, 100, 250, 299])
def test_a_packed_prefix_is_the_cache_that_a_crop_would_leave(format, shared, monkeypatch):
    monkeypatch.setattr(blocks, "TOKENS_PER_COPY", blocks.PAGE)
    model, first = tiny(), text(300)
    cache, second = kvfold.for_model(model, format), text(first[:, :shared], 1 + first[:, shared : shared + 1], 30)
    switch = kvfold.enable(model, format, prefix_cache="9MB")
    for ids in (first, second, text(second, 1 + second[:, :9])):
        wanted = run(functools.partial(kvfold.generate, model), whole(ids), cache, new=1)
        assert_same_run(run(model.generate, whole(ids), new=1), wanted)
        assert switch.last.reused_tokens == cache.reused_tokens
    assert cache.reused_tokens == shared + 31


@pytest.mark.parametrize("has_profile", [False, True])
@pytest.mark.parametrize("policy", [kvfold.Auto(100, interval=8), kvfold.RKV(100, interval=8)], ids=["Auto", "RKV"])
def test_an_evicted_state_goes_on_as_its_cache_would(policy, has_profile):
    model, ids = tiny(), text(200)
    profile = kvfold.calibrate(model, text(128)[0]) if has_profile else None
    if has_profile:
        profile.shares[:] = [torch.tensor([0.4, 1.6])] * 2
    cache = kvfold.for_model(model, "int4", policy, profile=profile)
    switch, first = kvfold.enable(model, "int4", policy, profile=profile, prefix_cache="9MB"), None
    for reused in (0, 211, 228):
        wanted = run(functools.partial(kvfold.generate, model), whole(ids), cache)
        assert_same_run(run(model.generate, whole(ids)), wanted)
        assert switch.last.reused_tokens == reused
        model.generate(**prompt(3), max_new_tokens=1)
        first, ids = ids if first is None else first, text(wanted.sequences, 5)
    run(model.generate, whole(first))
    assert switch.last.reused_tokens == 199 and stored_bytes(switch) == switch.nbytes


def test_conversations_share_the_pages_of_their_system_prompt():
    model, system = tiny(), text(900)
    switch, sizes = kvfold.enable(model, "exact", prefix_cache="50MB"), []
    for index in range(6):
        model.generate(**whole(text(system, system[:, :1] * 0 + 2 + index, 9)), max_new_tokens=1)
        sizes.append(stored_bytes(switch))
    assert switch.last.reused_tokens == 900 and sizes[-1] < 1.1 * sizes[0]


def test_the_least_recently_used_go_first():
    ask, texts = Asker(tiny(), prefix_cache=3 * 105 * 512), [text(text(1) * 0 + 2 + x, 99) for x in range(4)]
    for index, reused in ((0, 0), (1, 0), (2, 0), (0, 99), (3, 0), (0, 99), (2, 99), (1, 0)):
        ask(texts[index], reused)


@pytest.mark.filterwarnings("ignore:The prefix store's device limit")
@pytest.mark.parametrize(("limit", "reused"), [(1, 0), (200 * 512 + 100, 200)])
def test_of_a_text_that_is_too_long_the_start_is_kept(limit, reused):
    ask, ids = Asker(tiny(), prefix_cache=limit), text(300)
    ask(ids, 0)
    ask(ids, reused)
    assert stored_bytes(ask.switch) == ask.switch.nbytes <= limit


@pytest.mark.parametrize("change", ["optimizer", "one value", "swapped rows", "dtype", "autocast"])
def test_changed_weights_never_hit(change):
    model, inputs = tiny(), prompt(20)
    switch, weight = kvfold.enable(model, prefix_cache="1MB"), model.model.layers[0].mlp.up_proj.weight
    run(model.generate, inputs, new=1)
    if change == "optimizer":
        model(inputs["input_ids"], labels=inputs["input_ids"]).loss.backward()
        torch.optim.Adam(model.parameters(), 1e-7).step()
    elif change == "one value":
        weight.data[5, 3] *= 1 + 2**-22
    elif change == "swapped rows":
        with torch.no_grad():
            weight[[1, 2]] = weight[[2, 1]]
    elif change == "dtype":
        model.bfloat16()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=change == "autocast"):
        for reused in (0, 19):
            run(model.generate, inputs, new=1)
            assert switch.last.reused_tokens == reused


def test_another_adapter_never_hits():
    (model := adapted()).add_adapter("second", lora())
    ask, ids = Asker(model.eval()), text(20)
    for name, reused in (("default", 0), ("second", 0), ("default", 19), ("second", 19)):
        for x in (ask.model, ask.oracle):
            x.set_adapter(name)
        ask(ids, reused)
    with ask.model.disable_adapter(), ask.oracle.disable_adapter():
        ask(ids, 0)
    for reused in (0, 19):
        for name in ("default", "__base__", "second"):
            ask(ids, reused, adapter_names=[name])
    with pytest.warns(UserWarning, match="adapter_names"):
        for names in (["default", "second"], ["default", "second"]):
            ask(whole(ids.repeat(2, 1)), 0, adapter_names=names)


def test_a_call_whose_adapter_changed_midway_is_not_stored():
    def change(ids, scores):
        model.base_model.disable_adapter_layers()
        return scores

    switch = kvfold.enable(model := adapted(), "exact", prefix_cache="1MB")
    run(model.generate, prompt(9), new=3, logits_processor=[change])
    assert switch.nbytes == 0


def test_other_images_never_hit():
    ask, ids = Asker(llava()), text(3, text(4) * 0 + IMAGE, 6)
    first, second = torch.randn(2, 1, 3, 16, 16, device=DEVICE)
    answer = ask(whole(ids) | {"pixel_values": first}, 0)
    ask(whole(ids) | {"pixel_values": second}, 0)
    ask(whole(text(answer, 3)) | {"pixel_values": first}, 16)
    ask(whole(changed(ids, 1)) | {"pixel_values": first}, 1)
    ask(whole(ids) | {"pixel_values": second}, 12)
    ask(whole(ids.repeat(2, 1)) | {"pixel_values": torch.cat([first, second])}, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_an_image_and_its_negative_are_told_apart(dtype):
    ask, ids = Asker(llava()), text(3, text(4) * 0 + IMAGE, 6)
    first, second = torch.zeros(2, 1, 3, 16, 16, dtype=dtype, device=DEVICE)
    first[..., [0, 3, 5, 6]] = second[..., [1, 2, 4, 7]] = 1  # these places have equal sums, and sums of squares
    for pixels, reused in ((first, 0), (second, 0), (first, 12)):
        ask(whole(ids) | {"pixel_values": pixels}, reused)


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_the_text_before_a_new_image_is_reused(family):
    def shown(ids):
        ids = text(ids, text(4) * 0 + IMAGE, 6)
        pixels = {"pixel_values": torch.randn(1, 3, 16, 16, device=DEVICE)}
        return whole(ids) | pixels if family == "llava" else with_image(ids, 2)

    ask, system = Asker(llava() if family == "llava" else qwen_vl(family)), text(200)
    answer = ask(text(320), 0)
    ask(shown(text(answer, 3)), 323)
    ask(shown(system), 0)
    ask(shown(system), 200)
    ask(text(system, 5), 200)


def test_the_positions_after_an_image_are_stored_too():
    ask = Asker(qwen_vl("qwen3_vl"))
    first, second = (with_image(text(2, text(side * side) * 0 + IMAGE, 5), side) for side in (3, 2))
    ask(first, 0)
    ask(second, 0)
    ask(first, first["input_ids"].shape[1] - 1)


@pytest.mark.parametrize("make", [phi3, lambda: tiny(max_position_embeddings=32, rope_parameters=dict(ROPES[0]))])
def test_keys_serve_only_texts_with_the_same_rotary_frequencies(make):
    model, ids = make(), text(60)
    oracle, switch = eager(model), kvfold.enable(model, "exact", prefix_cache="1MB")
    for length in (10, 50, 12, 60, 14):
        found = run(model.generate, whole(ids[:, :length]), new=1)
        assert_same_run(found, run(oracle.generate, whole(ids[:, :length]), new=1))
    assert switch.last.reused_tokens == 12


def test_a_model_that_drops_the_prefix_computes_a_padded_batch_from_its_start():
    ask, system = Asker(phi3()), text(10)
    ask(text(system, 20), new=1)
    ask(padded([text(system, 20), text(system, 14)]), 0, new=1)


def test_padding_does_not_make_a_text_long():
    ask = Asker(phi3())
    answer = ask(padded([text(text(8) * 0, 15)]))
    ask(text(answer[:, 8:], 2), 0, new=1)


def test_what_the_ids_do_not_tell_is_not_stored():
    ask, ids = Asker(tiny()), text(20)
    ask(ids, 0)
    ask(whole(ids) | {"position_ids": 2 * torch.arange(20, device=DEVICE)[None]}, 0)
    ask({"inputs_embeds": ask.model.get_input_embeddings()(ids).detach() * 2}, 0)
    ask({"input_ids": text(ids[:, :5], ids[:, :1] * 0, ids[:, 5:])}, 0)
    ask(whole(ids) | {"attention_mask": (torch.arange(20, device=DEVICE) != 5).long()[None]}, 0)
    ask({"input_ids": ids}, 19, eos_token_id=torch.tensor([91, 92]))


def test_under_an_unknown_hook_the_store_is_neither_read_nor_filled():
    ask, ids = Asker(tiny()), text(20)
    ask(ids, 0)
    size = ask.switch.nbytes
    with ask.model.lm_head.register_forward_hook(lambda *_: None), pytest.warns(UserWarning, match="hook of lm_head"):
        ask(text(ids, 5), 0)
    assert ask.switch.nbytes == size
    ask(ids, 19)


@pytest.mark.parametrize("where", ["gather", "_scatter", "step"])
def test_an_interrupted_call_harms_no_later_one(where, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    ask, ids = Asker(tiny()), text(140)
    ask(ids, 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if where != "step":
            patch.setattr(blocks, where, interrupt)
        ask.model.generate(**whole(text(ids, 9)), max_new_tokens=3, logits_processor=[interrupt] * (where == "step"))
    ask(ids, 0 if where == "gather" else 139)
    assert stored_bytes(ask.switch) == ask.switch.nbytes


@given(st.lists(st.lists(st.integers(255, 257), max_size=5), max_size=12), st.lists(st.integers(255, 257), max_size=5))
def test_the_index_knows_what_a_prompt_shares_with_each_sequence(toggled, asked):
    index, held = Index(), {}
    for ids in toggled:
        if held.pop(packed := np.array(ids, ID).tobytes(), None) is None:
            held[packed] = ids
            index.add(packed, 0)
        else:
            index.remove(packed)
    wanted = [sum(itertools.accumulate(map(int.__eq__, held[x], asked), min)) for x in index.sequences]
    assert index.common_lengths(np.array(asked, ID).tobytes()).tolist() == wanted and len(wanted) == len(held)


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prefill_chunk_size": 3}], ids=str)
def test_one_cached_prompt_serves_a_padded_batch(family, options):
    model, document = MODELS[family](), text(270)
    inputs = padded([text(document, 9), text(document, 1), text(document, 5)])
    wanted, cache = run(copy.deepcopy(model).generate, inputs, new=4, **options), reading(model, document)
    found = run(functools.partial(kvfold.generate, model), inputs, cache, new=4, **options)
    assert_same_run(found, wanted, 5e-4)
    assert cache.reused_tokens == (0 if family == "recurrent" else 270)


@pytest.mark.parametrize("rows", ["batch", "beams", "samples"])
def test_the_rows_share_the_prompts_pages(rows):
    model, document = tiny(max_position_embeddings=4096), text(4000)
    cache, options = reading(model, document), {"beams": {"num_beams": 8}, "batch": {}}
    size, inputs = cache.nbytes, padded([text(document, 1 + x) for x in range(8 if rows == "batch" else 1)])
    options = options.get(rows, {"do_sample": True, "num_return_sequences": 8})
    kvfold.generate(model, **inputs, past_key_values=cache, max_new_tokens=3, **options)
    assert len(cache.core[0].lengths) == 8 and cache.reused_tokens == 4000 and cache.nbytes < 1.5 * size


@pytest.mark.parametrize("verb", ["nothing", "fork", "save", "convert", "to", "join", "joined", "reorder", "compress"])
def test_rows_that_share_a_prompt_go_on_after_any_verb(verb, tmp_path):
    model, document, ours = tiny(), text(270), functools.partial(kvfold.generate)
    oracle, cache, inputs = eager(model), reading(model, document), padded([text(document, 2), text(document, 7)])
    ids = ours(model, **inputs, past_key_values=cache, max_new_tokens=3, suppress_tokens=[0])
    if verb == "fork":
        cache = cache.fork()
    elif verb == "save":
        cache.save(tmp_path / "cache")
        cache = kvfold.load(tmp_path / "cache", model)
    elif verb == "convert":
        kvfold.convert(cache, "exact")
    elif verb == "to":
        cache.to(torch.float16).to(torch.float32)
    elif verb in ("join", "joined"):
        sides = [(cache, ids), (reading(model, ids[1:, :-1]), ids[1:])][:: 1 if verb == "join" else -1]
        (cache := sides[0][0]).join(sides[1][0])
        ids = torch.cat([x for _, x in sides])
    elif verb == "reorder":
        cache.reorder([1, 0, 0])
        ids = ids[[1, 0, 0]]
    elif verb == "compress":
        kvfold.compress(model, cache, keep=1)
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    found = run(model.generate, inputs, cache, new=3)
    assert_same_run(found, run(oracle.generate, inputs, new=3), 3e-2 if verb == "to" else 5e-4)
    assert cache.reused_tokens == 279
    cache.reset()
    assert cache.nbytes == 0
    assert_same_run(run(model.generate, inputs := prompt(5), cache), run(oracle.generate, inputs))


def test_a_compressed_document_serves_many_questions_at_once():
    model, document = tiny(), text(400)
    kvfold.compress(model, cache := reading(model, document, "int4"), keep=0.5)
    questions, ours = [text(document, 90), text(document, 2)], functools.partial(kvfold.generate, model)
    alone = [run(ours, whole(x), cache.fork(), new=1).logits[0] for x in questions]
    torch.testing.assert_close(
        run(ours, padded(questions), cache, new=1).logits[0], torch.cat(alone), atol=5e-3, rtol=0
    )
    assert cache.reused_tokens == 400


def test_padded_rows_do_not_lose_a_cached_image():
    model, document = llava(), text(3, text(4) * 0 + IMAGE, 6)
    image, cache = torch.randn(1, 3, 16, 16, device=DEVICE), kvfold.for_model(model, "exact")
    run(model.generate, whole(document) | {"pixel_values": image}, cache, new=1)
    with pytest.raises(CacheError, match="Pass all of them"):
        run(functools.partial(kvfold.generate, model), padded([text(document, 3), text(document, 5)]), cache)
    assert cache.get_seq_length() == 13


def test_many_rows_are_refused_where_they_cannot_fit():
    model, document = tiny(), text(270)
    inputs = padded([text(document, 2), text(document, 7)])
    cache = reading(model, document, max_tokens=300, max_bytes=200_000)
    for generate, cause in ((model.generate, "batch size"), (functools.partial(kvfold.generate, model), "max_bytes")):
        with pytest.raises(CacheError, match=cause):
            run(generate, inputs, cache)
        assert cache.core[0].lengths == [270]


@pytest.mark.parametrize(
    ("family", "format", "policy"),
    [
        ("recurrent", "exact", kvfold.Auto(80)),
        ("recurrent", "int4", None),
        ("full", "exact", kvfold.Auto(80)),
        ("sliding", "int4", None),
    ],
)
def test_checkpoints_change_nothing_of_a_call_that_reuses_nothing(family, format, policy):
    model, system = MODELS[family](), text(150)
    plain = copy.deepcopy(model)
    kvfold.enable(plain, format, policy)
    switch = kvfold.enable(model, format, policy, prefix_cache="50MB")
    first, second, third = (text(system, system[:, :1] * 0 + 2 + x, 100) for x in range(3))
    for ids in (first, second):
        assert_same_run(run(model.generate, whole(ids), new=2), run(plain.generate, whole(ids), new=2), 1e-3)
        assert switch.last.reused_tokens == 0
    found = run(model.generate, whole(third), new=2)
    assert switch.last.reused_tokens == 150
    if format == "exact":  # the checkpoint is the cache of the first tokens alone
        cache = reading(plain, system, policy=policy)
        assert_same_run(found, run(plain.generate, whole(third), cache, new=2), 1e-3)


def test_keys_that_were_packed_again_share_no_pages_with_their_first_form():
    model, flat = tiny(rope_parameters={"rope_type": "default", "rope_theta": 1e12}), text(200) * 0 + 5
    switch, cache = kvfold.enable(model, "int4", prefix_cache="9MB"), kvfold.for_model(model, "int4")
    longer = text(flat, 200)
    for ids in (flat, longer, text(longer, 3)):
        wanted = run(functools.partial(kvfold.generate, model), whole(ids), cache, new=1)
        assert_same_run(run(model.generate, whole(ids), new=1), wanted)
    assert cache.core[0].store.refits and switch.last.reused_tokens == 400
