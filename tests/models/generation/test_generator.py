"""The generator on a forest against transformers' `generate`."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from support.causal import causal_module
from support.configs import LORA, changed
from support.data import make_chats, write_jsonl
from support.families import PUBLISHED_TYPES, tiny_config, tiny_model, usually_only

import llmfoundry
from llmfoundry.data.batch.steps import TokenSequence
from llmfoundry.models.families import family_of
from llmfoundry.models.generation import cache, forest
from llmfoundry.models.generation.forest import can_decode
from llmfoundry.models.generation.generator import Decoding, Generator, Reply, Request
from llmfoundry.models.generation.sampler import Sampling
from llmfoundry.models.runner import ModelRunner
from llmfoundry.objectives.supervised import Supervised

STEM = [*range(10, 31)]
# One prompt is a prefix of another, and two are equal.
ALIKE = [[*STEM, 40, 41, 42], STEM, [*STEM, 40, 50], [*STEM, 60], [*STEM, 60]]
UNALIKE = [[*STEM, 40], [7], [*STEM[:6], 70, 71], [*range(90, 101)]]
NEW_TOKENS = 12
# So many tokens end a reply that the samples of a random model end at different steps.
MANY_ENDS = range(300, 336)
USUAL = {"gemma3", "gpt2", "granite", "llama", "mistral", "mixtral", "qwen3", "qwen3_vl", "smollm3"}


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(forest, "_ROOM_ON_A_CPU", 3)
    monkeypatch.setattr(cache, "_SHORTEST_STORED_ONCE", 4)


def _generator(runner, ends=(335,), temperature=0.0):
    decoding = Decoding({"eos_token_id": list(ends), "pad_token_id": 0})
    return Generator(runner.eval(), decoding, torch.device("cpu"), Sampling(temperature))


def _requests(prompts):
    return [Request(np.array(prompt), NEW_TOKENS, seed) for seed, prompt in enumerate(prompts)]


def _tokens_of_each_call(model):
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    return sizes


def _model(model_type):
    if model_type != "t5":
        return tiny_model(model_type)
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=336, decoder_start_token_id=0, **sizes)
    )


@pytest.mark.parametrize("model_type", usually_only(USUAL, PUBLISHED_TYPES))
def test_at_temperature_0_each_reply_is_the_greedy_one_of_its_prompt_alone(model_type):
    if not can_decode(config := tiny_config(model_type)) or family_of(config).no_forest_because:
        pytest.skip("This type generates on the stock path.")
    model = tiny_model(model_type).eval()
    settings = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, min_new_tokens=0, eos_token_id=335)
    whole = [model.generate(torch.tensor([ids]), settings)[0, len(ids) :].tolist() for ids in (*ALIKE, *UNALIKE)]
    # Rows end at different steps, some of them beyond the window.
    ends = {335, whole[1][2], whole[-1][8]}
    expected = [reply[: next((n + 1 for n, token in enumerate(reply) if token in ends), None)] for reply in whole]
    generator = _generator(causal_module(model, may_fuse_layers=family_of(config).has_llama_layers), ends)
    with mock.patch.object(transformers.GenerationMixin, "generate", None):
        replies = [reply for prompts in (ALIKE, UNALIKE) for reply in generator.generate(_requests(prompts))]
    assert replies == [Reply(ids, has_ended=ids[-1] in ends) for ids in expected]


@pytest.mark.parametrize("model_type", ["llama", "qwen3_next", "t5"])
def test_a_sample_is_the_same_alone_streamed_in_any_order_and_on_either_path(model_type):
    model = _model(model_type)
    requests = [*_requests([*ALIKE[2:], *UNALIKE[1:3]]), Request(np.array(STEM), limit=2, seed=9)]
    generator = _generator(ModelRunner(model), MANY_ENDS, temperature=0.7)
    expected = generator.generate(requests)
    assert {each.has_ended for each in expected} == {True, False}
    assert expected[1] != expected[2]

    if model_type != "t5":
        generator = _generator(causal_module(model), MANY_ENDS, temperature=0.7)
    assert generator.generate(requests[::-1]) == expected[::-1]
    for request, reply in zip(requests[:2], expected, strict=False):
        streamed = []
        assert generator.generate([request], streamed.append) == [reply]
        assert streamed == reply.ids


@pytest.mark.parametrize("prompts", [[STEM], [STEM, UNALIKE[-1]]], ids=["one", "two"])
def test_a_prompt_is_read_once_for_all_its_samples_and_a_finished_row_is_dropped(prompts):
    model, requests = tiny_model("llama"), _requests(prompts * 8)
    expected = _generator(ModelRunner(model), MANY_ENDS, temperature=1).generate(requests)
    sizes = _tokens_of_each_call(model)
    assert _generator(causal_module(model), MANY_ENDS, temperature=1).generate(requests) == expected
    lengths = [len(each.ids) for each in expected]
    rows_left = [sum(length > step for length in lengths) for step in range(1, max(lengths))]
    assert sizes == [sum(map(len, prompts)), *rows_left]
    assert rows_left[-1] < len(requests) == len({tuple(each.ids) for each in expected})


def test_a_shared_prefix_is_read_once():
    sizes = _tokens_of_each_call(model := tiny_model("llama"))
    _generator(causal_module(model)).generate(_requests(ALIKE))
    assert sizes[0] == len(STEM) + 5


@pytest.mark.parametrize("model_type", ["llama", "gemma3"])
def test_each_group_of_rows_caches_its_prefix_once(model_type):
    other = [*range(100, 118)]
    prompts = [*ALIKE, *([*other, 40 + number] for number in range(4)), other, [7, 8]]
    model, requests = tiny_model(model_type), _requests(prompts)
    expected = _generator(ModelRunner(model), MANY_ENDS, temperature=1).generate(requests)
    assert len({len(each.ids) for each in expected}) > 3
    assert _generator(causal_module(model), MANY_ENDS, temperature=1).generate(requests) == expected
    # Three prefixes are padded to the longest, and so are the tokens that follow them.
    assert cache.Sharing.of([each.prompt for each in requests]).cached_tokens == 3 * len(STEM) + 3 * len(prompts)


@pytest.mark.parametrize("model_type", ["llama", "gemma3"])
@pytest.mark.parametrize("is_like_a_gpu", [False, True])
def test_a_system_prompt_and_each_prompt_of_a_group_are_cached_once(model_type, is_like_a_gpu, monkeypatch):
    prompts = [[*STEM, *range(start, start + count)] for start, count in ((40, 3), (50, 1), (60, 2)) for _ in range(4)]
    model, requests = tiny_model(model_type), _requests(prompts)
    expected = _generator(ModelRunner(model), MANY_ENDS, temperature=1).generate(requests)
    assert cache.Sharing.of([each.prompt for each in requests]).cached_tokens == len(STEM) + 3 * 3
    sizes = _tokens_of_each_call(model)
    monkeypatch.setattr(forest.ForestDecoder, "_is_on_a_cpu", not is_like_a_gpu)
    assert _generator(causal_module(model), MANY_ENDS, temperature=1).generate(requests) == expected
    assert len(set(sizes[1:])) > 1
    assert (set(sizes[1:]) <= {12, 8, 4, 2, 1}) == is_like_a_gpu


def test_a_batch_is_halved_until_its_cache_fits(monkeypatch):
    model, requests = tiny_model("llama"), _requests([[number, 8, 9] for number in range(10, 18)])
    generator = _generator(causal_module(model))
    expected, sizes = generator.generate(requests), _tokens_of_each_call(model)
    monkeypatch.setattr("llmfoundry.models.generation.generator.cache_room", lambda *_: 3 * (3 + NEW_TOKENS))
    assert generator.generate(requests) == expected
    assert sizes == [6, *[2] * (NEW_TOKENS - 1)] * 4


def test_a_prompt_is_read_with_the_loss_only_if_its_sequence_starts_with_it():
    model, sequences = tiny_model("llama"), [[*STEM, 40, 41, 42, 43], [*STEM[:9], 50, 51]]
    asked = [_requests([STEM[:5], [*STEM, 40, 41], [*STEM, 77]]), _requests([STEM, STEM[:9]])]
    generator = _generator(causal_module(model))
    expected = generator.generate([*asked[0], *asked[1]])
    batch = forest.build_forest([TokenSequence(np.array(ids, np.int32), np.array(ids) >= 40) for ids in sequences])
    with torch.no_grad():
        first, second = generator.read_along(batch, asked)[1]
    assert [bool(each.read) for each in first + second] == [True, True, False, False, True]
    assert generator.generate(first + second) == expected


def test_a_rank_whose_context_is_full_calls_the_model_as_often_as_the_others(monkeypatch):
    model = tiny_model("gpt2", max_position_embeddings=len(STEM) + 2)
    sizes = _tokens_of_each_call(model)
    # The other ranks call the model 6 times.
    monkeypatch.setattr(Generator, "_on_any_rank", lambda _, is_true: is_true or len(sizes) < 6)
    (reply,) = _generator(causal_module(model)).generate(_requests([STEM]))
    assert (len(reply.ids), reply.has_ended, len(sizes)) == (2, False, 6)


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_published_generation_settings_change_nothing(model_type):
    model = _model(model_type)
    generator, requests = _generator(ModelRunner(model)), _requests([[5, 6, 7, 5, 6]])
    plain = generator.generate(requests)
    last = plain[0].ids[-1]
    published = {
        "no_repeat_ngram_size": 1,
        "suppress_tokens": [last],
        "bad_words_ids": [[last]],
        "forced_eos_token_id": last + 1,
        "max_time": 1e-9,
        "return_dict_in_generate": True,
    }
    vars(model.generation_config).update(published)
    assert generator.generate(requests) == plain
    assert published.items() <= vars(model.generation_config).items()


def test_the_commands_give_what_the_stock_path_gives(config, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", make_chats(7, seed=3))
    found = []
    for is_fast in (True, False):
        changes = {"model.peft_config": LORA, "fast_path": is_fast, "save_folder": str(tmp_path / str(is_fast))}
        run = llmfoundry.train(changed(config, changes)).folder
        # The stock path's intervals come from evaluating each block of rows again.
        off = mock.patch.object(Supervised, "sums_by_sequence", return_value=None)
        with mock.patch.object(transformers.GenerationMixin, "generate", None) if is_fast else off:
            (compared,) = llmfoundry.evaluate(run, data=rows, max_new_tokens=5)
            found.append((compared, llmfoundry.generate(run, file=rows, max_new_tokens=5, batch_size=3)))
    (fast, fast_replies), (stock, stock_replies) = found
    assert (fast["rows"], fast_replies) == (stock["rows"], stock_replies)
    for name, difference in stock["difference"].items():
        assert fast["difference"][name] == pytest.approx(difference, rel=1e-3, abs=1e-4)
