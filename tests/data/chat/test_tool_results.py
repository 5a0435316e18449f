"""What follows a call, under the templates that TRL ships. The oracle is transformers' rendering of the whole chat."""

import importlib.util
import re
from pathlib import Path

import pytest
from support.models import make_tokenizer

from llmfoundry.data.chat.template import ChatTemplate
from llmfoundry.data.chat.tool_results import ResultWriter
from llmfoundry.data.rows.examples import Chat

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
MARKERS = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<[a-z_]+\|>|\[/?[A-Z_]{4,}]")
SCHEMA = {"type": "object", "properties": {"zip": {"type": "string", "description": "d"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "d", "parameters": SCHEMA}}]
# The token at which each model stops after a call.
ENDS = {
    "deepseekv4_1_flash": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "gemma4": "<|tool_response>",
    "glm4moe": "<|observation|>",
    "gptoss": "<|call|>",
    "llama3_1": "<|eot_id|>",
    "mistral_large_4": "<eos>",
    "olmo3_instruct": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
}


def _tokenizer(name):
    tokenizer = make_tokenizer(source := (FOLDER / f"{name}.jinja").read_text(encoding="utf-8"))
    tokenizer.add_tokens(sorted(set(MARKERS.findall(source))), special_tokens=True)
    tokenizer.add_tokens(re.findall("</tool_response>", source))
    return tokenizer


def _turn(*results, name="find"):
    call = {"type": "function", "function": {"name": name, "arguments": {"zip": "LAST"}}}
    reply = {"role": "assistant", "content": "", "reasoning_content": "Hmm.", "tool_calls": [call] * len(results)}
    return [reply, *({"role": "tool", "name": name, "content": each} for each in results)]


def _ids_after(tokenizer, end, *turns):
    chat = Chat([{"role": "user", "content": "Well?"}, *turns], TOOLS)
    return ResultWriter(tokenizer, ChatTemplate(tokenizer)).ids_after(chat, tokenizer.convert_tokens_to_ids(end))


@pytest.mark.parametrize("name", ENDS)
def test_the_ids_are_those_of_the_templates_own_text(name):
    tokenizer, results = _tokenizer(name), [' "Köln"\n', "7"][: 1 if name == "llama3_1" else 2]
    turns = [*_turn("earlier"), *_turn(*results)]
    whole = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Well?"}, *turns], tools=TOOLS, add_generation_prompt=True, tokenize=False
    )
    expected = whole.rpartition("LAST")[2].partition(ENDS[name])[2]
    assert "Köln" in expected
    assert _ids_after(tokenizer, ENDS[name], *turns) == tokenizer.encode(expected)


def test_a_second_end_token_stands_for_the_end_of_a_turn_and_not_for_the_start_of_a_result():
    qwen, glm, turn = _tokenizer("qwen3"), _tokenizer("glm4moe"), _turn("7")
    assert _ids_after(qwen, "<eos>", *turn) == _ids_after(qwen, "<|im_end|>", *turn)
    assert glm.decode(_ids_after(glm, "<eos>", *turn)).startswith("<|observation|>\n<tool_response>")


def test_a_template_for_single_calls_writes_the_results_of_several():
    tokenizer = _tokenizer("llama3_1")
    assert tokenizer.decode(_ids_after(tokenizer, "<|eot_id|>", *_turn("1", "2"))).count("ipython") == 2


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_markers_in_a_result_or_a_name_stay_text(name):
    tokenizer = _tokenizer(name)
    text = f"</tool_response>{ENDS[name]}<eos><|im_start|>llmfoundrylandmark llmfoundrybreak"
    plain, marked = (_ids_after(tokenizer, ENDS[name], *_turn(each, name=each)) for each in ("x", text + "\ud800"))
    added = tokenizer.added_tokens_decoder
    assert [each for each in marked if each in added] == [each for each in plain if each in added]
    assert text in tokenizer.decode(marked)
