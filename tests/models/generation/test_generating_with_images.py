"""Replies to prompts with pictures, on a forest and by transformers, against stock `generate` on pixels."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from support.families import usually_only
from support.vision import FAMILIES, VISION_MODELS, image_chat, picture, stock_batch, stock_processor

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.rows.formats import parse_request
from llmfoundry.models.generation import cache
from llmfoundry.models.generation.generator import Request
from llmfoundry.models.generation.sampler import Sampler, Sampling
from llmfoundry.runs.generate import GenerationOptions, TextGenerator
from llmfoundry.runs.pretrained import opened_model

NEW_TOKENS = 6
BY_TRANSFORMERS = "gemma4", "gemma4_causal", "llava"
FIRST, SECOND, TALL = picture(0), picture(1), picture(2, (16, 40))
ROWS = [
    image_chat([FIRST]),
    image_chat([SECOND]),
    image_chat([FIRST], "a dog ran"),
    image_chat([TALL, SECOND], "the log"),
    image_chat([], "Hello world"),
]


def _opened(folder):
    """Returns the generator as `generate` makes it, and a request for each of the rows."""
    with opened_model(folder) as model:
        opened = TextGenerator(model, GenerationOptions())
    prompts = (opened.task.prompt(parse_request(row, FormatConfig())) for row in ROWS)
    return opened.generator, [Request(np.array(each), NEW_TOKENS, seed) for seed, each in enumerate(prompts)]


def _on_both_paths(generator, requests):
    for is_on_a_forest in (True, False):
        generator.runner.decodes_on_forests = is_on_a_forest
        yield [each.ids for each in generator.generate(requests)]


def _stock_replies(folder, **settings):
    model, processor = transformers.AutoModelForImageTextToText.from_pretrained(folder), stock_processor(folder)
    for row in ROWS:
        inputs = stock_batch(processor, row)
        whole = inputs.pop("labels")
        length = int((whole < 0).sum())
        prompt = {name: each[:, :length] if each.shape == whole.shape else each for name, each in inputs.items()}
        options = {"max_new_tokens": NEW_TOKENS, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(**prompt, do_sample=False, **options, **settings)
        yield output.sequences[0, length:].tolist(), torch.cat(output.logits)


@pytest.mark.parametrize("name", usually_only({"qwen3_vl", "qwen3_5", "gemma3", "gemma4", "llava"}, VISION_MODELS))
def test_greedy_replies_are_those_of_stock_generate_on_pixels(vision_model, monkeypatch, name):
    """A random model's likeliest token hardly depends on a position, so the forest's logits are compared too."""
    generator, requests = _opened(vision_model(name))
    replies, logits = zip(*_stock_replies(vision_model(name), **generator.decoding.settings), strict=True)
    assert not torch.allclose(logits[0][0], logits[1][0], atol=1e-3), "the picture must matter"
    choose, compared = Sampler.choose, []

    def comparing(self, found, seeds, position):
        torch.testing.assert_close(found, torch.stack([logits[row][position] for row in seeds]), atol=1e-4, rtol=0)
        compared.extend(seeds)
        return choose(self, found, seeds, position)

    monkeypatch.setattr(Sampler, "choose", comparing)
    monkeypatch.setattr(cache, "_SHORTEST_STORED_ONCE", 4)
    assert [*_on_both_paths(generator, requests)] == [[*replies]] * 2
    assert len(compared) == sum(map(len, replies)) * (name not in BY_TRANSFORMERS)
    # Qwen keeps the offsets of its last pictures' positions.
    assert generator.generate(requests[-1:])[0].ids == replies[-1]


@pytest.mark.parametrize("name", usually_only({"idefics3"}, VISION_MODELS))
def test_beams_are_those_of_stock_generate_on_pixels(vision_model, name):
    generator, requests = _opened(vision_model(name))
    generator = replace(generator, decoding=replace(generator.decoding, beams=2))
    expected = [ids for ids, _ in _stock_replies(vision_model(name), num_beams=2, **generator.decoding.settings)]
    assert [each.ids for each in generator.generate(requests)] == expected


@pytest.mark.parametrize("name", usually_only({"qwen3_vl"}, FAMILIES))
def test_a_sampled_placeholder_is_text_and_a_group_reads_its_picture_once(vision_model, monkeypatch, name):
    generator, (first, second, *_) = _opened(vision_model(name))
    model, generator = generator.runner.model, replace(generator, sampling=Sampling(temperature=1))
    placeholders = [
        each for kind in ("image", "video", "audio") if (each := getattr(model.config, f"{kind}_token_id", 0))
    ]
    choose, logits = Sampler.choose, {}

    def with_placeholders(self, found, seeds, position):
        for seed, each in zip(seeds, found, strict=True):
            torch.testing.assert_close(each, logits.setdefault((seed, position), each.clone()), atol=1e-4, rtol=0)
        tokens = choose(self, found, seeds, position)
        return tokens.fill_(placeholders[position]) if position < len(placeholders) else tokens

    monkeypatch.setattr(Sampler, "choose", with_placeholders)
    requests = [replace(first, seed=seed) for seed in (2, 3, 4)]
    requests.append(replace(second, prompt=np.append(second.prompt, placeholders)))
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))

    on_a_forest, by_transformers = _on_both_paths(generator, requests)
    assert on_a_forest == by_transformers
    assert name in BY_TRANSFORMERS or sizes[0] <= len(first.prompt) + len(requests[-1].prompt)
