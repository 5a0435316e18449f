"""Loss falls on the intended tokens. Trained spans are written here as [...]."""

import datetime

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from support.masks import SHORT, WITH_TOOLS, _template, chat, encode, marked
from support.models import CHATML, make_tokenizer

from llmfoundry.data.chat import tokenization
from llmfoundry.data.encoder import Shortfall
from llmfoundry.utils.exceptions import ExampleTooLongError, InvalidConversationError

DROPS_THINKING = _template("(m.content if loop.last else m.content.split('</think>')[-1]) + '<|im_end|>'")


def test_a_reply_is_trained_through_the_token_that_ends_its_turn():
    assert marked(chat("Hello", "world"), CHATML) == [
        "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n[world<|im_end|>]\n"
    ]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "u:cat<|im_end|>a:[sat<|im_end|>]u:the dog ran on<|im_end|>a:[mat<|im_end|>]"),
        ({"target_responses": "last"}, "u:cat<|im_end|>a:sat<|im_end|>u:the dog ran on<|im_end|>a:[mat<|im_end|>]"),
        ({"target_prompts": "all"}, "u[:cat<|im_end|>a:sat<|im_end|>u:the dog ran on<|im_end|>a:mat<|im_end|>]"),
        ({"target_prompts": "length>=7"}, "u:cat<|im_end|>a:[sat<|im_end|>u:the dog ran on<|im_end|>a:mat<|im_end|>]"),
    ],
)
def test_target_settings(settings, expected):
    assert marked(chat("cat", "sat", "the dog ran on", "mat"), **settings) == [expected]


def test_a_reply_of_weight_zero_is_context_only():
    row = chat("cat", "sat", "dog", "ran")
    row["messages"][1]["weight"] = 0
    assert marked(row) == ["u:cat<|im_end|>a:sat<|im_end|>u:dog<|im_end|>a:[ran<|im_end|>]"]


def test_a_plain_pair_gets_one_trained_eos_and_no_token_across_the_seam():
    assert marked({"prompt": "Hel", "response": "lo"}, adds_bos=True) == ["<bos>Hel[lo<eos>]"]
    assert marked({"prompt": "Hel", "response": "lo<eos>"}) == ["Hel[lo<eos>]"]


def test_a_reply_that_would_merge_with_its_header_is_trained_whole():
    template = "{% for m in messages %}{{ m.content + ('<eos>' if m.role == 'assistant' else '') }}{% endfor %}"
    assert marked(chat("Hel", "lo"), template) == ["Hel[lo<eos>]"]


def test_a_pair_can_be_wrapped_as_a_chat_with_a_system_prompt():
    assert marked({"prompt": "cat", "response": "sat"}, apply_chat_template=True, system_prompt="red") == [
        "s:red<|im_end|>u:cat<|im_end|>a:[sat<|im_end|>]"
    ]


def test_there_is_one_bos_when_template_and_tokenizer_both_add_it():
    assert marked(chat("cat", "sat"), "{{ bos_token }}" + SHORT, adds_bos=True) == [
        "<bos>u:cat<|im_end|>a:[sat<|im_end|>]"
    ]


def test_a_template_without_an_end_token_gets_eos():
    assert marked(chat("cat", "sat"), _template("m.content")) == ["u:cata:[sat<eos>]"]


def test_each_reply_follows_what_inference_gives_it_when_thinking_is_dropped():
    assert marked(chat("cat", "red</think>sat", "dog", "blue</think>ran"), DROPS_THINKING) == [
        "u:cat<|im_end|>a:[red</think>sat<|im_end|>]",
        "u:cat<|im_end|>a:sat<|im_end|>u:dog<|im_end|>a:[blue</think>ran<|im_end|>]",
    ]


def test_a_trimmed_reply_that_opens_the_chat_ends_with_its_own_turn():
    row = chat("  sat ", "dog", " ran\n", first="assistant")
    assert marked(row, _template("m.content | trim + '<|im_end|>'")) == [
        "a:[sat<|im_end|>]u:dog<|im_end|>a:[ran<|im_end|>]"
    ]


def test_a_user_who_quotes_the_reply_and_its_marker_is_not_trained():
    assert marked(chat("a:sat <|im_end|>", "sat")) == ["u:a:sat <|im_end|><|im_end|>a:[sat<|im_end|>]"]


def test_text_parts_render_like_the_plain_string():
    parts = [{"type": "text", "text": "the "}, {"type": "text", "text": "cat"}]
    assert marked(chat(parts, "sat")) == marked(chat("the cat", "sat"))


def _tool_chat(arguments):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    results = [{"role": "tool", "content": text} for text in ("red", "blue")]
    user, reply = chat("cat", "sat")["messages"]
    return {"messages": [user, call, *results, reply], "tools": [{"name": "f"}]}


@pytest.mark.parametrize("arguments", [{"x": 1}, '{"x": 1}'])
def test_tool_calls_are_trained_and_their_results_are_not(arguments):
    assert marked(_tool_chat(arguments), WITH_TOOLS) == [
        '[{"type": "function", "function": {"name": "f"}}]'
        'u:cat<|im_end|>a:[[{"name": "f", "arguments": {"x": 1}}]<|im_end|>]'
        "t:red<|im_end|>t:blue<|im_end|>a:[sat<|im_end|>]"
    ]


def test_a_template_that_drops_tools_is_an_error():
    with pytest.raises(InvalidConversationError, match="leaves out the row's tools"):
        marked(_tool_chat({}))


@pytest.mark.parametrize("today", ["strftime_now('%d %b %Y')", "date_string"])
def test_templates_are_told_the_pinned_date(today):
    (text,) = marked(chat("cat", "sat"), "{{ " + today + " }}" + SHORT, date=datetime.date(2020, 2, 29))
    assert text.startswith("29 Feb 2020u:")


def test_too_long_rows():
    row = chat("cat", "sat", "dog", "ran on the mat")
    first_turn = "u:cat<|im_end|>a:[sat<|im_end|>]"
    assert marked(row, max_seq_len=16) == [first_turn]
    assert marked(row, max_seq_len=16, on_too_long="truncate") == [first_turn + "u:dog<|im_end|>a:[ran on]"]
    assert encode(row, max_seq_len=16)[1].shortfalls == {Shortfall.CUT}
    with pytest.raises(ExampleTooLongError):
        encode(row, max_seq_len=16, on_too_long="stop")


@pytest.mark.parametrize(
    ("row", "settings", "shortfall"),
    [
        (chat("cat", "sat"), {"max_seq_len": 6, "on_too_long": "truncate"}, Shortfall.TOO_LONG),
        (chat("cat", " "), {}, Shortfall.EMPTY),
        ({"prompt": "cat", "response": ""}, {}, Shortfall.EMPTY),
    ],
)
def test_a_row_with_nothing_to_train_is_dropped_with_its_reason(row, settings, shortfall):
    _, encoded = encode(row, **settings)
    assert (encoded.sequences, encoded.shortfalls) == ([], {shortfall})


PIECES = ["the", "cat", " ", "  ", "\n", "'s", ".", "7", "é", "\u0301", "<|im_start|>", "<|im_end|>", " a", "A"]


@pytest.fixture(scope="module", params=["between words", "nowhere"])
def cutting(request):
    """The second has tokens of several words."""
    tokenizer = make_tokenizer()
    if request.param == "nowhere":
        backend = tokenizer.backend_tokenizer
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer = tokenizer.train_new_from_iterator(["the a cat a"] * 9, vocab_size=300, show_progress=False)
        assert len(tokenizer.encode("the a cat a")) == 1
    assert tokenization._cuts_between_words(tokenizer) == (request.param == "between words")
    return tokenizer, tokenization.ChatTokenizer(tokenizer, CHATML)


@given(text=st.lists(st.sampled_from(PIECES)).map("".join))
def test_remembered_pieces_give_the_tokens_of_the_whole_text(cutting, text):
    tokenizer, remembering = cutting
    assert remembering.encode(text) == tokenizer.encode(text)
