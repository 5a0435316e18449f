"""Masks under every chat template that TRL ships. The oracle is transformers' own rendering."""

import datetime
import functools
import importlib.util
import re
from pathlib import Path

import pytest
from support.models import make_tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from llmfoundry.config.schema.data import LoaderConfig
from llmfoundry.data.chat.encoding import RowEncoder
from llmfoundry.data.chat.template import ChatTemplate
from llmfoundry.data.encoder import Shortfall
from llmfoundry.data.rows.formats import parse_row
from llmfoundry.utils.exceptions import ChatTemplateError, InvalidConversationError

TEMPLATES = sorted(Path(importlib.util.find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
MARKED_FAMILIES = "deepseekv3_", "gemma4_", "glm4moe_", "gptoss_", "llama3_1_", "mistral_", "phi4_", "qwen3_"
CONFIG = LoaderConfig.model_validate({"dataset": {"path": "unused", "on_lost_text": "train"}}).dataset
MARKERS = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<[a-z_]+\|>|</?think>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}]")
TOOL = {
    "type": "function",
    "function": {
        "name": "find_stock",
        "description": "ASK7",
        "parameters": {
            "type": "object",
            "properties": {"item": {"type": "string", "description": "d"}},
            "required": [],
        },
    },
}
CALL = {"type": "function", "id": "abcde1234", "function": {"name": "find_stock", "arguments": {"item": "SAY1"}}}
TURNS = [
    {"role": role, "content": f"{word}{n} é."}
    for n in (1, 2, 3)
    for role, word in (("user", "ASK"), ("assistant", "SAY"))
]
CHATS = {
    "turns": {"messages": TURNS},
    "system": {"messages": [{"role": "system", "content": "ASK0 be brief."}, *TURNS]},
    "reasoning": {"messages": [{**m, "reasoning_content": "Hmm."} if m["role"] == "assistant" else m for m in TURNS]},
    "tools": {
        "messages": [
            TURNS[0],
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "name": "find_stock", "tool_call_id": "abcde1234", "content": "ASK2"},
            *TURNS[3:],
        ],
        "tools": [TOOL],
    },
}


def pytest_generate_tests(metafunc):
    """A template's revisions and its twin with generation markers mostly repeat it, and wait for `--exhaustive`."""
    cases = [(file, kind) for file in TEMPLATES for kind in CHATS]
    if not metafunc.config.getoption("exhaustive"):
        cases = [(file, kind) for file, kind in cases if _is_usual(file.stem, kind)]
    metafunc.parametrize(("file", "kind"), cases, ids=[f"{file.stem}-{kind}" for file, kind in cases])


def _is_usual(name, kind):
    if re.search(r"_v\d+(_training)?$", name):
        return False
    return not name.endswith("_training") or (kind in ("turns", "tools") and name.startswith(MARKED_FAMILIES))


@functools.lru_cache(maxsize=1)
def _tokenizer(source):
    tokenizer = make_tokenizer(source)
    tokenizer.add_tokens(sorted(set(MARKERS.findall(source))), special_tokens=True)
    return tokenizer


def _trained_replies(tokenizer, encoded):
    """(context, reply) for each run of trained tokens."""
    for sequence in encoded.sequences:
        flags = [*sequence.labelled.tolist(), False]
        edges = [index for index in range(1, len(flags)) if flags[index] != flags[index - 1]]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            yield tokenizer.decode(sequence.ids[:start]), tokenizer.decode(sequence.ids[start:stop])


def _marked_reply(tokenizer, chat, messages):
    """What the template's own generation markers enclose after the last request."""
    (text,), (spans,) = render_jinja_template(
        [messages], chat.tools, None, tokenizer.chat_template, True, **tokenizer.special_tokens_map
    )
    return "".join(text[start:stop] for start, stop in spans if start > text.rindex("ASK"))


def _words(text):
    """Some markers enclose the header too, which the generation prompt holds."""
    return [word for word in re.findall(r"\w+", MARKERS.sub(" ", text)) if word not in ("assistant", "model", "eos")]


def test_each_reply_is_trained_whole_and_alone_after_what_inference_gives(file, kind):
    tokenizer = _tokenizer(file.read_text(encoding="utf-8"))
    template = ChatTemplate(tokenizer, date=datetime.date.today())
    chat = parse_row(CHATS[kind], CONFIG)
    messages = [template.renderer.adapted(message) for message in chat.messages]

    def stock(messages, **options):
        return tokenizer.apply_chat_template(messages, tools=chat.tools, tokenize=False, **options)

    try:
        encoded = RowEncoder(tokenizer, template, CONFIG)(CHATS[kind])
    except ChatTemplateError:
        assert kind in ("system", "tools")
        with pytest.raises(Exception):  # noqa: B017, PT011 - the template refuses it in its own way
            stock(messages)
        return
    except InvalidConversationError:
        assert kind == "tools"
        assert "ASK7" not in stock(messages[:1]) or "SAY1" not in stock(messages[:2])
        return

    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for number, (index, (context, reply)) in enumerate(
        zip(indices, _trained_replies(tokenizer, encoded), strict=True), 1
    ):
        assert context == stock(messages[:index], add_generation_prompt=True)
        assert re.findall(r"(?:ASK|SAY)\d", reply) == [f"SAY{number}"]
        assert reply.endswith((*template.stop_tokens, tokenizer.eos_token))
        assert kind != "reasoning" or ("Hmm." in reply) != (Shortfall.LEFT_OUT in encoded.shortfalls)
        if re.search(r"\{%-?\s*generation", tokenizer.chat_template) and kind != "reasoning":
            assert _words(reply) == _words(_marked_reply(tokenizer, chat, messages[: index + 1]))
