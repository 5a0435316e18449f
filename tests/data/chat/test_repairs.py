"""Markers, BOS and the prompt each stand once, however a row has been prepared."""

import pytest
from support.commands import previewed
from support.data import write_jsonl
from support.masks import chat, encode, marked
from support.models import CHATML, make_tokenizer

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.chat.encoding import RowEncoder
from llmfoundry.data.chat.template import ChatTemplate
from llmfoundry.data.encoder import Shortfall
from llmfoundry.data.rows.examples import Chat
from llmfoundry.data.rows.prompt_template import write_prompt
from llmfoundry.utils.exceptions import InvalidConversationError

TEMPLATED = "<|im_start|>user\nthe cat<|im_end|>\n<|im_start|>assistant\n"


def test_a_text_that_starts_with_bos_gets_no_second_one():
    assert marked({"prompt": "<bos>cat", "response": "sat"}, adds_bos=True) == ["<bos>cat[sat<eos>]"]
    assert marked({"text": "<bos>cat"}, adds_bos=True) == ["<bos>[cat<eos>]"]


@pytest.mark.parametrize(("verbatim", "expected"), [(False, "<bos>cat<eos>"), (True, "<bos><bos>cat<eos>\n<eos>")])
def test_a_chunks_document_gets_no_second_bos_or_eos(verbatim, expected, config, tmp_path):
    (tmp_path / "web").mkdir()
    write_jsonl(tmp_path / "web/web.chunk.00.jsonl", [{"text": "<bos>cat<eos>\n"}])
    dataset = {"root_dir": tmp_path, "sources": {"web": 1}, "verbatim": verbatim}
    config = config | {"train_loader": {"name": "chunked", "dataset": dataset}, "max_seq_len": 16}
    assert make_tokenizer().decode(previewed(config, tmp_path)[0]["input_ids"]) == expected


@pytest.mark.parametrize("end", ["<eos>", "<|im_end|>"])
@pytest.mark.parametrize("space", ["", "\n", " \n\n"])
def test_a_text_that_has_an_end_gets_no_second_one(end, space):
    assert marked({"text": f"<bos>cat{end}{space}"}) == [f"<bos>[cat{end}]"]
    assert marked({"prompt": "cat", "response": f"sat{end}{space}"}) == [f"cat[sat{end}]"]
    assert marked(chat(f"<bos>cat{end}", f"sat{end}{space}")) == ["u:cat<|im_end|>a:[sat<|im_end|>]"]


@pytest.mark.parametrize(
    ("prompt", "response"),
    [
        (TEMPLATED, "sat"),
        (TEMPLATED.strip(), "sat<|im_end|>\n"),
        (TEMPLATED, f"{TEMPLATED}sat<|im_end|>\n"),
        ("<|im_start|>user\nthe cat<|im_end|>\n", "<|im_start|>assistant\nsat<|im_end|>\n"),
    ],
)
def test_a_templated_prompt_is_not_templated_again(prompt, response):
    for row in ({"prompt": prompt, "response": response}, chat(prompt, response)):
        assert marked(row, CHATML, apply_chat_template=True) == [f"{TEMPLATED}[sat<|im_end|>]"]
        assert encode(row, CHATML, apply_chat_template=True)[1].is_templated


def test_a_request_for_generation_is_templated_once():
    tokenizer = make_tokenizer()
    encoder = RowEncoder(tokenizer, ChatTemplate(tokenizer), FormatConfig())
    for text in ("the cat", "the cat<|im_end|>", TEMPLATED):
        assert tokenizer.decode(encoder.prompt(Chat([{"role": "user", "content": text}]))) == TEMPLATED


@pytest.mark.parametrize(
    ("template", "prompt", "written"),
    [("Q {{ prompt }}", "Quick", "Q Quick"), ("{{ prompt }}\n{{ input }}", "spell cat", "spell cat\ncat")],
)
def test_a_prompt_that_only_resembles_its_template_is_put_in_it(template, prompt, written):
    assert write_prompt(FormatConfig(prompt_template=template), prompt, input="cat") == written


def test_a_prompt_template_and_a_system_prompt_are_written_once():
    settings = {"prompt_template": "Q: {{ prompt }}\nA:", "system_prompt": "red"}
    for prompt in ("cat", "Q: cat\nA:"):
        assert marked({"prompt": prompt, "response": " sat"}, **settings) == ["red\n\nQ: cat\nA:[ sat<eos>]"]
    assert marked({"prompt": "cat\nA:", "response": " sat"}, prompt_template="{{ prompt }}\nA:") == [
        "cat\nA:[ sat<eos>]"
    ]
    assert marked({"prompt": "red\n\ncat", "response": " sat"}, system_prompt="red") == ["red\n\ncat[ sat<eos>]"]


@pytest.mark.parametrize(
    "text", ["What does <|im_end|> mean?", "<|im_end|>", "<bos> is what?", "<|im_start|> is what?", "[INST] is what?"]
)
def test_a_quoted_marker_stays(text):
    assert marked(chat(text, "sat")) == [f"u:{text}<|im_end|>a:[sat<|im_end|>]"]
    assert not encode(chat(text, "sat"), CHATML)[1].shortfalls


@pytest.mark.parametrize(
    "row",
    [
        {"text": "<s>[INST] cat [/INST] sat"},
        {"prompt": "<start_of_turn>user\ncat", "response": "sat"},
        chat("dog", "ran", TEMPLATED, "sat"),
    ],
)
def test_markers_that_cannot_be_repaired_are_refused_unless_they_are_meant(row):
    with pytest.raises(InvalidConversationError, match=r"dataset\.verbatim: true"):
        encode(row, CHATML, apply_chat_template=True)
    assert encode(row, CHATML, apply_chat_template=True, verbatim=True)[1].shortfalls == {Shortfall.VERBATIM}


def test_a_base_model_may_learn_another_models_markers():
    assert encode({"text": "<s>[INST] cat [/INST] sat"})[1].shortfalls == {Shortfall.FOREIGN_MARKERS}


@pytest.mark.parametrize("prompt", ["Cat?", "the cat sat on the mat.", "猫在哪里\uff1f", "где сидит наш рыжий кот."])
def test_a_reply_is_trained_without_a_copy_of_its_prompt(prompt):
    row = chat(prompt, f"{prompt} red")
    assert marked(row) == [f"u:{prompt}<|im_end|>a:[red<|im_end|>]"]
    assert marked(row, verbatim=True) == [f"u:{prompt}<|im_end|>a:[{prompt} red<|im_end|>]"]
    assert encode(row)[1].content_hash == encode(row, verbatim=True)[1].content_hash


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [("Hello!", "Hello! Sit."), ("你好", "你好呀"), ("the cat sat on the mat", "the cat sat on the mat."),
     ("the cat sat on the mat", "the cat sat on the mattress"), ("the cat sat on the", "the cat sat on the log."),
     ("def cat(a):", "def cat(a):\n    return a"), ("从前有一座很高很高的山", "从前有一座很高很高的山上住着猫")],
)  # fmt: skip
def test_a_reply_may_echo_a_greeting_or_correct_or_complete_its_prompt(prompt, reply):
    assert marked(chat(prompt, reply)) == [f"u:{prompt}<|im_end|>a:[{reply}<|im_end|>]"]


def test_a_text_that_a_system_prompt_asks_to_edit_keeps_its_start():
    text = "the cat sat on the mat."
    assert f"[{text} Hello.<|im_end|>]" in marked(chat(text, f"{text} Hello."), system_prompt="Sign it.")[0]
