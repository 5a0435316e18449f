"""Every shape of row gives the tokens of the chat that it means."""

import json

import pytest
import sentencepiece
import transformers
from support.commands import previewed
from support.configs import changed
from support.data import write_jsonl
from support.masks import WITH_TOOLS, chat, encode, marked
from support.runs import steps_of

import llmfoundry
from llmfoundry.data.chat import tokenization
from llmfoundry.data.encoder import Shortfall
from llmfoundry.utils import exceptions as errors

SYSTEM = {"role": "system", "content": "red"}
USER, REPLY = chat("the cat\n\nsat", "on")["messages"]
PLAIN = {"messages": [SYSTEM, USER, REPLY]}
FUNCTION = {"name": "f", "arguments": {"x": 1}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALLING = {
    "messages": [
        USER,
        {"role": "assistant", "tool_calls": [{"function": FUNCTION}]},
        {"role": "tool", "content": "r"},
        REPLY,
    ],
    "tools": TOOLS,
}


def sharegpt(*turns, **keys):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in turns], **keys}


@pytest.mark.parametrize(
    ("row", "meaning"),
    [
        ({"instruction": "the cat", "input": "sat", "output": "on", "system": "red"}, PLAIN),
        ({"instruction": "cat", "input": "", "output": "on", "text": "cat on"}, chat("cat", "on")),
        (sharegpt(("system", "red"), ("Human", USER["content"]), ("gpt", "on")), PLAIN),
        (sharegpt(("human", USER["content"]), ("gpt", "on"), system="red"), PLAIN),
        ({"system": "red", "prompt": USER["content"], "response": "on"}, PLAIN),
        ({"system": "red", "messages": [USER, REPLY]}, PLAIN),
        ({"system": "red", **PLAIN}, PLAIN),
        ({"prompt": [SYSTEM, USER], "completion": [REPLY]}, PLAIN),
        ({"messages": [{**SYSTEM, "role": "developer"}, USER, REPLY], "parallel_tool_calls": False}, PLAIN),
        ({**PLAIN, "prompt": None, "response": None}, PLAIN),
        (
            sharegpt(
                *[
                    ("human", USER["content"]),
                    ("function_call", json.dumps(FUNCTION)),
                    ("observation", "r"),
                    ("gpt", "on"),
                ],
                tools=json.dumps(TOOLS),
            ),
            CALLING,
        ),
        (
            {
                "messages": [
                    USER,
                    {"role": "assistant", "function_call": FUNCTION},
                    {"role": "function", "content": "r"},
                    REPLY,
                ],
                "functions": [{"name": "f"}],
            },
            CALLING,
        ),
    ],
)
def test_a_row_means_its_chat(row, meaning):
    assert marked(row, WITH_TOOLS) == marked(meaning, WITH_TOOLS) != []


def test_replies_inside_a_prompt_list_are_context():
    *prompt, completion = chat("cat", "sat", "dog", "ran")["messages"]
    assert marked({"prompt": prompt, "completion": [completion]}) == [
        "u:cat<|im_end|>a:sat<|im_end|>u:dog<|im_end|>a:[ran<|im_end|>]"
    ]


def test_a_text_is_trained_whole():
    assert marked({"text": "the cat"}, adds_bos=True) == ["<bos>[the cat<eos>]"]


@pytest.mark.parametrize(
    ("row", "kind", "words"),
    [
        (sharegpt(("human", "a"), ("narrator", "b"), ("gpt", "c")), errors.InvalidRoleError, "'narrator'"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, errors.PreferenceDataError, "objective: dpo"),
        ({"instruction": "a", "output": "b", "hue": 1}, errors.UnknownExampleTypeError, "'hue', 'instruction'"),
        ({"instruction": "a", "output": None}, errors.InvalidResponseTypeError, "NoneType"),
        ({"instruction": "a", "output": None, "text": "a"}, errors.InvalidResponseTypeError, "NoneType"),
        ({"text": 7}, errors.InvalidContentTypeError, "must be a string, not int"),
        (chat([{"type": "video_url"}], "b"), errors.InvalidContentTypeError, "video_url"),
        (chat(*["a"] * 5000), errors.InvalidConversationError, "more than 4,096 messages"),
    ],
)
def test_a_bad_row_is_named_by_its_own_keys(row, kind, words):
    with pytest.raises(kind, match=words):
        encode(row)


def test_text_that_the_template_leaves_out_is_noticed():
    no_system = "{% for m in messages if m.role != 'system' %}{{ m.content + '<|im_end|>' }}{% endfor %}"
    with pytest.raises(errors.InvalidConversationError, match="leaves out a message from 'system'"):
        encode(PLAIN, no_system)
    assert encode(PLAIN, no_system, on_lost_text="train")[1].shortfalls == {Shortfall.LEFT_OUT}
    escaping = "{% for m in messages %}{{ m.content | tojson + '<|im_end|>' }}{% endfor %}"
    assert not encode(PLAIN, escaping)[1].shortfalls


@pytest.mark.parametrize("rewrites", [False, True])
def test_a_long_chat_is_tokenized_about_once(rewrites, monkeypatch):
    reply = "('think' if loop.last and m.role == 'assistant' else '') + " if rewrites else ""
    template = "{% for m in messages %}{{ '<|im_start|>' + " + reply + "m.content + '<|im_end|>' }}{% endfor %}"
    texts, tokenized, encode_texts = [f"the cat {n} sat on the mat" for n in range(400)], [], tokenization.encode_texts
    monkeypatch.setattr(
        tokenization, "encode_texts", lambda *arguments: tokenized.extend(arguments[1]) or encode_texts(*arguments)
    )
    tokenizer, encoded = encode(chat(*texts), template)
    assert len(encoded.sequences) == (200 if rewrites else 1)
    whole = tokenizer.apply_chat_template(chat(*texts)["messages"], tokenize=False)
    assert encoded.sequences[-1].ids.tolist() == tokenizer.encode(whole)
    assert sum(map(len, tokenized)) < 2 * len(whole)


def test_a_sentencepiece_tokenizer_that_ends_every_text(config, tmp_path):
    sentences = iter(["the cat sat on the mat", "user assistant <|im_start|>"] * 9)
    options = {"vocab_size": 23, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "minloglevel": 2}
    options["hard_vocab_limit"] = False
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_prefix=tmp_path / "spiece", **options)
    tokenizer = transformers.T5Tokenizer.from_pretrained(tmp_path, extra_ids=0)
    tokenizer.save_pretrained(tmp_path / "t5")
    rows = [{"prompt": "the cat", "response": "sat"}, chat("the cat", "sat"), chat("the cat", "sat ☃")]
    config = changed(
        config,
        {"tokenizer.name": tmp_path / "t5", "train_loader.dataset.path": write_jsonl(tmp_path / "a.jsonl", rows)},
    )
    for line in previewed(config, tmp_path)[:2]:
        assert line["input_ids"].count(1) == (1 if line["line"] == 1 else 2)
        assert tokenizer.decode([token for token in line["labels"] if token != -100]).strip() == "sat</s>"
    assert [each["line"] for each in llmfoundry.validate(config)["warnings"] if each["type"] == "unknown_tokens"] == [3]


def test_preprocessing_functions_and_that_their_changes_are_seen(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = write_jsonl("rows.jsonl", [{"q": "the cat", "a": "sat"}, {"q": "a dog"}])
    config = changed(config, {"train_loader.dataset": {"path": rows, "on_bad_rows": "skip"}, "save_overwrite": True})
    body = "def convert(row):\n    return {'prompt': row['q'], 'response': row['a'] + %r}\n"
    (tmp_path / "my_rows.py").write_text(body % "")
    register = (
        "from llmfoundry.data.finetuning.tasks import dataset_constructor\n@dataset_constructor.register('mine')\n"
    )

    def labelled(function, **settings):
        run = llmfoundry.train(changed(config, {"train_loader.dataset.preprocessing_fn": function, **settings}))
        return steps_of(run.folder)[0]["labelled_tokens"]

    assert labelled("my_rows:convert") == labelled({"prompt": "q", "response": "a"}) == 2
    for more, expected in ((" on", 3), (" on a", 4)):
        (tmp_path / "plugin.py").write_text(register + body % more)
        assert labelled("mine", code_paths=["plugin.py"]) == expected
    with pytest.raises(errors.UnableToProcessPromptResponseError, match=r"rows.jsonl:2: .*KeyError\('a'\)"):
        labelled("mine", **{"train_loader.dataset.on_bad_rows": "stop"})
    with pytest.raises(errors.ConfigError, match="my_rows has no absent"):
        labelled("my_rows:absent")
