"""Each tool's shape of a conversation gives the same chat, and no key of a row vanishes unnoticed."""

import json
import re

import numpy as np
import pytest
import yaml
from support.commands import previewed
from support.configs import changed
from support.data import write_jsonl
from support.masks import WITH_TOOLS, encode, marked
from support.messages import ASK, DEFAULT, IGNORING, REPLY, SYSTEM, say

import llmfoundry
from llmfoundry.config.schema.data import FormatConfig, LoaderConfig
from llmfoundry.data.encoder import Shortfall
from llmfoundry.data.rows.examples import Chat, PromptResponse
from llmfoundry.data.rows.formats import parse_request, parse_row, read_row
from llmfoundry.utils import exceptions as errors

STRICT = LoaderConfig.model_validate({"name": "finetuning", "dataset": {"path": "unused"}}).dataset
AGAIN, LAST = say("user", "a dog"), say("assistant", "ran")
PAIR, CHAT = {"prompt": "the cat", "response": "sat"}, {"messages": [ASK, REPLY]}
TWO_TURNS = [SYSTEM, ASK, REPLY, AGAIN, LAST]

SCHEMA = {"type": "object", "properties": {"bird": {"type": "string"}}}
FUNCTION = {"name": "find", "description": "Finds.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
ARGUMENTS = {"bird": "blue"}
CALL = {"type": "function", "id": "c1", "function": {"name": "find", "arguments": ARGUMENTS}}
BARE_CALL = {"name": "find", "arguments": ARGUMENTS, "id": "c1"}
RESULT = '{"on": "log"}'
WITH_A_CALL = Chat(
    [
        SYSTEM,
        ASK,
        say("assistant", "over", reasoning_content="hmm", tool_calls=[CALL]),
        say("tool", RESULT, tool_call_id="c1"),
        REPLY,
    ],
    [TOOL],
)


def langchain(kind, content, **keys):
    defaults = {"additional_kwargs": {}, "response_metadata": {}, "type": kind, "name": None, "id": None}
    return {"content": content, **defaults, **keys}


LANGCHAIN = [
    langchain("system", "red"),
    langchain("human", "the cat", example=False),
    langchain(
        "ai",
        ["over", {"type": "tool_use", "id": "c1", "name": "find", "input": ARGUMENTS}],
        additional_kwargs={"tool_calls": [CALL], "reasoning_content": "hmm", "refusal": None},
        tool_calls=[{"name": "find", "args": ARGUMENTS, "id": "c1", "type": "tool_call"}],
        invalid_tool_calls=[],
        usage_metadata={"total_tokens": 9},
    ),
    langchain("tool", RESULT, tool_call_id="c1", artifact=None, status="success"),
    langchain("ai", "sat"),
]
CALLING_ROWS = {
    "openai": {"messages": WITH_A_CALL.messages, "tools": [TOOL]},
    "openai responses": {
        "messages": [
            say("developer", "red"),
            {"type": "message", **say("user", [{"type": "input_text", "text": "the cat"}])},
            say("assistant", [{"type": "output_text", "text": "over", "annotations": []}], reasoning="hmm"),
            {"type": "function_call", "call_id": "c1", "name": "find", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "c1", "output": RESULT},
            REPLY,
        ],
        "tools": [{"type": "function", **FUNCTION}],
    },
    "anthropic": {
        "model": "any",
        "system": [{"type": "text", "text": "red", "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "find", "description": "Finds.", "input_schema": SCHEMA}],
        "messages": [
            ASK,
            say(
                "assistant",
                [
                    {"type": "thinking", "thinking": "hmm", "signature": "x"},
                    {"type": "text", "text": "over"},
                    {"type": "tool_use", "id": "c1", "name": "find", "input": ARGUMENTS},
                ],
            ),
            say("user", [{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": RESULT}]}]),
            REPLY,
        ],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "red"}, {"cachePoint": {"type": "default"}}],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "find", "description": "Finds.", "inputSchema": {"json": SCHEMA}}}]
        },
        "messages": [
            say("user", [{"text": "the cat"}]),
            say(
                "assistant",
                [
                    {"reasoningContent": {"reasoningText": {"text": "hmm"}}},
                    {"text": "over"},
                    {"toolUse": {"toolUseId": "c1", "name": "find", "input": ARGUMENTS}},
                ],
            ),
            say("user", [{"toolResult": {"toolUseId": "c1", "content": [{"json": {"on": "log"}}]}}]),
            say("assistant", [{"text": "sat"}]),
        ],
    },
    "gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "red"}]},
        "tools": [
            {
                "functionDeclarations": [
                    {**FUNCTION, "parameters": {"type": "OBJECT", "properties": {"bird": {"type": "STRING"}}}}
                ]
            }
        ],
        "contents": [
            {"parts": [{"text": "the "}, {"text": "cat"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "hmm", "thought": True},
                    {"text": "over"},
                    {"functionCall": {"id": "c1", "name": "find", "args": ARGUMENTS}, "thoughtSignature": "x"},
                ],
            },
            {"parts": [{"function_response": {"id": "c1", "response": {"on": "log"}}}]},
            {"role": "model", "parts": [{"text": "sat"}]},
        ],
    },
    "langchain": {"messages": LANGCHAIN, "tools": [TOOL]},
    "langchain to dict": {"messages": [{"type": each["type"], "data": each} for each in LANGCHAIN], "tools": [TOOL]},
    "langchain dumpd": {
        "messages": [
            {"lc": 1, "type": "constructor", "id": ["langchain", f"{each['type'].title()}Message"], "kwargs": each}
            for each in LANGCHAIN
        ],
        "tools": [TOOL],
    },
    "llama-factory": {
        "system": "red",
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            {"from": "human", "value": "the cat"},
            {"from": "gpt", "value": "over", "reasoning_content": "hmm"},
            {"from": "function_call", "value": json.dumps([BARE_CALL])},
            {"from": "observation", "value": RESULT, "tool_call_id": "c1"},
            {"from": "gpt", "value": "sat"},
        ],
    },
    "ms-swift": {
        "tools": [json.dumps(TOOL)],
        "messages": [
            SYSTEM,
            ASK,
            say("assistant", "over", thinking="hmm", loss=True),
            say("tool_call", json.dumps(BARE_CALL)),
            say("tool_response", {"on": "log"}, tool_call_id="c1"),
            REPLY,
        ],
    },
}


def as_numpy_prints(value):
    """What pandas writes into a cell for a column that it read from Parquet."""

    def with_arrays(value):
        if isinstance(value, list):
            return np.array([*map(with_arrays, value)], dtype=object)
        return {key: with_arrays(item) for key, item in value.items()} if isinstance(value, dict) else value

    return str(with_arrays(value))


@pytest.mark.parametrize("write", [None, json.dumps, repr, as_numpy_prints])
@pytest.mark.parametrize("name", CALLING_ROWS)
def test_a_conversation_with_a_call_means_the_same_in_every_shape_and_cell(name, write):
    row = {
        key: write(cell) if write and not isinstance(cell, str) else cell for key, cell in CALLING_ROWS[name].items()
    }
    assert parse_row(row, DEFAULT) == parse_row(row, IGNORING) == WITH_A_CALL


@pytest.mark.parametrize(
    "row",
    [
        {"system": "red", "instruction": "a dog", "input": "", "output": "ran", "history": [["the cat", "sat"]]},
        {"system": "red", "query": "a dog", "response": "ran", "history": "[('the cat', 'sat')]"},
        {"system_prompt": "red", "prompt": "a dog", "completion": "ran", "history": [ASK, REPLY]},
        {"messages": [SYSTEM, AGAIN, LAST], "history": [["human", "the cat"], ["ai", "sat"]]},
        {"messages": [SYSTEM, AGAIN, LAST], "history": [["the cat", "sat"]]},
        {
            "system": "red",
            "conversation": [{"human": "the cat", "assistant": "sat"}, {"human": "a dog", "assistant": "ran"}],
        },
        {"messages": [["system", "red"], ["human", "the cat"], ["ai", "sat"], ["human", "a dog"], ["ai", "ran"]]},
        {"messages": [{"from": each["role"], "value": each["content"]} for each in TWO_TURNS]},
        {"messages": [say(each["role"], [{"type": "text", "value": each["content"]}]) for each in TWO_TURNS]},
        {"messages": TWO_TURNS, "prompt": "the cat", "images": [], "input": float("nan")},
    ],
)
def test_earlier_turns_are_kept_in_every_shape(row):
    assert parse_row(row, DEFAULT) == parse_row(row, IGNORING) == Chat(TWO_TURNS)


@pytest.mark.parametrize("write", [list, json.dumps, repr])
def test_either_side_of_a_pair_may_hold_messages(write):
    for prompt, reply in ((write([ASK]), write([REPLY])), (write([ASK]), "sat"), ("the cat", write([REPLY]))):
        assert parse_row({"prompt": prompt, "completion": reply}, DEFAULT) == Chat([ASK, REPLY])


@pytest.mark.parametrize(
    "text",
    [
        '[{"role": "admin", "content": "a"}]',
        '{"a": 1}',
        "[1, 2]",
        "[a](b)",
        "[]",
        json.dumps([ASK, REPLY]),
        '[{"type": "model", "value": "a"}]',
        json.dumps([REPLY, ASK, REPLY]),
    ],
)
def test_other_json_and_transcripts_stay_text(text):
    assert parse_row({"prompt": text, "response": "sat"}, DEFAULT) == PromptResponse(text, "sat")
    assert parse_row({"prompt": "cat", "response": text}, DEFAULT) == PromptResponse("cat", text)


def test_a_cell_that_numpy_has_shortened_is_refused():
    with pytest.raises(errors.BrokenLineError, match="must hold a list"):
        parse_row({"input_ids": str(np.arange(2000))}, DEFAULT)


@pytest.mark.parametrize(
    "call",
    [
        {"function": {"name": "find", "parameters": ARGUMENTS}},
        {"function": {"name": "find", "arguments": {}, "parameters": ARGUMENTS}},
        {"function": {"name": "find"}, "arguments": ARGUMENTS},
        {"function": "find", "args": ARGUMENTS},
        {"name": "find", "input": json.dumps(json.dumps(ARGUMENTS))},
    ],
)
def test_the_values_of_a_call_are_found_under_any_name(call):
    (found,) = parse_row({"messages": [ASK, say("assistant", None, tool_calls=[call])]}, DEFAULT).messages[1][
        "tool_calls"
    ]
    assert found == {"type": "function", "function": CALL["function"]}


def test_calls_in_turns_of_their_own_are_one_reply_and_results_come_before_the_users_text():
    results = [{"type": "tool_result", "tool_use_id": "c1", "content": text} for text in "ab"]
    calls = [say("tool_call", "<think>hmm</think>" + json.dumps(BARE_CALL)), say("tool_call", json.dumps(BARE_CALL))]
    row = {"messages": [ASK, *calls, say("user", [*results, {"type": "text", "text": "a dog"}]), LAST]}
    assert parse_row(row, DEFAULT).messages[1:] == [
        say("assistant", "<think>hmm</think>", tool_calls=[CALL, CALL]),
        *(say("tool", text, tool_call_id="c1") for text in "ab"),
        AGAIN,
        LAST,
    ]


def test_a_template_gets_tools_in_the_shape_that_it_reads_and_may_not_drop_a_calls_values():
    row = {"messages": [ASK, say("assistant", "", tool_calls=[CALL])], "tools": [FUNCTION]}
    turns = "{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}<eos>{% endfor %}"
    for name in ("tool.function.name", "tool.name"):
        template = "{% for tool in tools or [] %}{{ " + name + " }}:{% endfor %}" + turns
        assert marked(row, template, on_lost_text="train") == ["find:the cat<eos>[find<eos>]"]
        with pytest.raises(errors.InvalidConversationError, match="leaves out the arguments"):
            encode(row, template)
    assert not encode(row, WITH_TOOLS)[1].shortfalls


@pytest.mark.parametrize("ignores", [False, True])
@pytest.mark.parametrize(
    "switch",
    [{"loss": False}, {"train": False}, {"Training": "false"}, {"masked": True}, {"loss_scale": 0.0}, {"weight": "0"}],
)
def test_a_reply_that_is_switched_off_is_only_context(switch, ignores):
    row = {"messages": [ASK, REPLY | switch, AGAIN, LAST]}
    assert marked(row, ignore_extra_keys=ignores) == [
        "u:the cat<|im_end|>a:sat<|im_end|>u:a dog<|im_end|>a:[ran<|im_end|>]"
    ]


def _with_reply(content="sat", **keys):
    return {"messages": [ASK, say("assistant", content, **keys)]}


@pytest.mark.parametrize("config", [DEFAULT, IGNORING, STRICT], ids=["default", "ignoring", "strict"])
@pytest.mark.parametrize(
    ("row", "words"),
    [
        (CHAT | {"label": False}, "'label' rates the reply"),
        (PAIR | {"Label": "FALSE"}, "'Label' rates the reply"),
        ({"instruction": "a", "output": "b", "kto_tag": 0}, "'kto_tag' rates the reply"),
        ({"question": "a", "answer": "b", "label": False}, "'label' rates the reply"),
        (_with_reply(label=False), "'label' rates the reply"),
        (CHAT | {"chosen": "a", "rejected": "sat"}, "objective: dpo"),
        ({"input": CHAT, "preferred_output": [REPLY], "non_preferred_output": [LAST]}, "objective: dpo"),
        (CHAT | {"videos": ["a.mp4"]}, "'videos' holds .* not offered"),
        (PAIR | {"audio_path": "a.wav"}, "not offered"),
        (_with_reply(audio=["a.wav"]), "Message 2 of 'messages': .* not offered"),
        ({"contents": [{"parts": [{"fileData": {"fileUri": "a"}}]}]}, "not offered"),
        (_with_reply([{"video": {"format": "mp4"}}]), "not offered"),
        (_with_reply(loss_scale=0.5), "'loss_scale' must be 0 or 1"),
        (_with_reply(train_detail=[{"begin_offset": 0}]), "'train_detail' seems to say what is trained"),
        (_with_reply([{"type": "text", "text": "a", "train": False}]), "'train' seems to say what is trained"),
        (CHAT | {"weight": 0}, "'weight' seems to say what is trained"),
        (_with_reply(tool_calls=[{"name": "find", "bird": "blue"}]), "its 'bird' would be lost"),
        (_with_reply(tool_calls=[{"name": "f", "arguments": {"a": 1}, "args": {"a": 2}}]), "different values"),
        ({"messages": [ASK, {"role": "assistant"}], "system": "a"}, "Message 2 of 'messages': .* no 'content'"),
        ({"instruction": "a", "input": ""}, "no 'output' for the 'instruction'"),
        ({"conversations": [{"value": "a"}]}, "Message 1 of 'conversations': .* no 'role'"),
        ({"Instruction": "a", "Output": {"b": 1}}, "The row's 'Output' must be a string, not dict"),
        (PAIR | {"history": ["a", "b"]}, "'history' must be a list of .request, reply. pairs"),
    ],
)
def test_what_cannot_be_trained_as_meant_is_refused_whatever_the_settings(row, words, config):
    with pytest.raises(errors.UserError, match=words) as caught:
        parse_row(row, config)
    assert "ignore_extra_keys" not in str(caught.value)
    assert "{prompt: question" not in str(caught.value)


@pytest.mark.parametrize(
    ("row", "key"),
    [
        (PAIR | {"context": "a"}, "'context'"),
        (PAIR | {"helpfulness_score": 1}, "'helpfulness_score'"),
        (PAIR | {"ok": False}, "'ok'"),
        (PAIR | {"aside": "the bird is under the log"}, "'aside'"),
        (PAIR | {"aside": "那只鸟躲在圆木的下面"}, "'aside'"),
        (CHAT | {"prompt": "a bird"}, "'prompt'"),
        ({"text": "a", "summary": "b"}, "'summary'"),
        (_with_reply(channel="analysis"), "'channel'"),
        (_with_reply(reasoning_content="a", thinking="b"), "'thinking'"),
    ],
)
def test_we_never_advise_leaving_out_a_key_that_may_matter_and_say_so_if_the_user_does(row, key):
    with pytest.raises(errors.UserError, match=f"Nothing would be trained from {key}") as caught:
        parse_row(row, DEFAULT)
    assert "ignore_extra_keys" not in str(caught.value)
    assert [name.removesuffix(" in a message") for name in read_row(row, IGNORING)[1]] == [key]


@pytest.mark.parametrize(
    ("row", "left_out"),
    [
        (
            CHAT | {"id": 1, "Source": "a", "promptId": 2, "Unnamed: 0": 3},
            ["'id'", "'Source'", "'promptId'", "'Unnamed: 0'"],
        ),
        (CHAT | {"split": "train", "metadata": {"a": 1}}, ["'split'", "'metadata'"]),
        (CHAT | {"text": "u: the cat a: sat"}, ["'text'"]),
        (_with_reply(timestamp=1), ["'timestamp' in a message"]),
    ],
)
def test_bookkeeping_keys_are_reported_and_llm_foundrys_loader_refuses_them(row, left_out):
    assert read_row(row, DEFAULT) == (Chat([ASK, REPLY]), left_out)
    with pytest.raises((errors.UnknownExampleTypeError, errors.IncorrectMessageKeyQuantityError)):
        parse_row(row, STRICT)


def test_unused_keys_are_reported_at_every_depth():
    reply = say("assistant", [{"type": "text", "text": "sat", "hue": 1}], tool_calls=[CALL | {"index": 0}])
    row = {"messages": [ASK | {"train": True, "name": "bird"}, reply], "chat_template_kwargs": {"mood": 1}}
    assert encode(row, WITH_TOOLS)[1].left_out_keys == [
        "'train' in a user message",
        "'hue' in a content part",
        "'index' in a tool call",
        "'mood' in 'chat_template_kwargs'",
        "'name' in a message",
    ]
    columns = FormatConfig(columns={"prompt": "q", "response": "a"})
    assert read_row({"Q": "a", "a": "b", "hue": ["c", "d"]}, columns)[1] == ["'hue'"]
    with pytest.raises(errors.InvalidPromptTypeError, match="The row's 'Q' must"):
        parse_row({"Q": 1, "a": "b"}, columns)


def test_a_run_names_left_out_keys_once_and_the_strict_loader_does_not_reuse_its_tokens(config, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [PAIR, *({**PAIR, "response": str(n), "id": n} for n in range(3))])
    settings = {"apply_chat_template": False, "target_responses": "last", "on_too_long": "truncate", "path": rows}
    config = changed(config, {"train_loader.dataset": settings})
    (warning,) = (each for each in llmfoundry.validate(config)["warnings"] if "'id'" in each["message"])
    assert (warning["line"], "'id' (3 rows)" in warning["message"]) == (2, True)
    config = changed(config, {"train_loader.name": "finetuning"})
    assert "dataset.ignore_extra_keys: true" in llmfoundry.validate(config)["errors"][0]["message"]
    assert len(previewed(changed(config, {"train_loader.dataset.ignore_extra_keys": True}), tmp_path)) == 4


@pytest.mark.parametrize(
    "row",
    [
        {"system": "red", "prompt": "the cat", "chosen": "sat", "rejected": "ran"},
        {"prompt": "the cat", "chosen": [SYSTEM, ASK, REPLY], "rejected": [SYSTEM, ASK, LAST], "score_chosen": 2},
        {"prompt": [SYSTEM, ASK], "chosen": [REPLY], "rejected": [LAST]},
        {"System": "red", "Question": "the cat", "Chosen": "sat", "Rejected": "ran"},
        {"system": "red", "instruction": "the cat", "input": "", "chosen": "sat", "rejected": "ran"},
        {"conversations": [SYSTEM, ASK], "chosen": {"from": "gpt", "value": "sat"}, "rejected": LAST},
        {"messages": [SYSTEM, ASK, REPLY], "rejected_response": "ran"},
    ],
)
def test_the_advice_for_a_comparison_trains_its_chosen_reply_after_the_whole_prompt(row):
    with pytest.raises(errors.PreferenceDataError) as caught:
        parse_row(row, DEFAULT)
    columns = yaml.safe_load(re.search(r"dataset\.columns: (\{.*\})", str(caught.value))[1])
    assert parse_row(row, FormatConfig(columns=columns)) == Chat([SYSTEM, ASK, REPLY])


def test_a_request_is_found_in_every_shape():
    for row in (
        {"query": "the cat", "system": "red", "label": False},
        {"contents": [{"parts": [{"text": "the cat"}]}], "system_instruction": {"parts": [{"text": "red"}]}},
        {"prompt": json.dumps([SYSTEM, ASK]), "chosen": "a", "rejected": "b"},
        {"messages": [SYSTEM, ASK, REPLY]},
    ):
        assert parse_request(row, DEFAULT) == Chat([SYSTEM, ASK])


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8], "text": "its source"},
        {"input_ids": "[0 5 6 7 8]", "attention_mask": [0, 1, 1, 1, 1], "completion_mask": [1, 0, 0, 1, 1]},
        {"input_ids": [[5, 6, 7, 8]], "assistant_masks": [[0, 0, 1, 1]], "position_ids": [0, 1, 2, 3]},
    ],
)
def test_a_tokenized_row_is_trained_as_it_stands(row):
    (sequence,) = encode(row)[1].sequences
    assert (sequence.ids.tolist(), sequence.labelled.tolist()) == ([5, 6, 7, 8], [False, False, True, True])


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"labels": [6, 7, -100]}, "Do not shift them"),
        ({"labels": [6, 7]}, "2 for 3 tokens"),
        ({"position_ids": [0, 1, 0]}, "packed examples"),
        ({"attention_mask": [1, 1, 2]}, "packed examples"),
        ({"input_ids": [5, 10**30]}, "ids of this tokenizer"),
    ],
)
def test_a_tokenized_row_that_cannot_be_meant_so_is_refused(keys, words):
    with pytest.raises(errors.InvalidCellError, match=words):
        encode({"input_ids": [5, 6, 7], **keys})


def test_a_tokenized_row_whose_eos_was_masked_as_padding_learns_to_stop():
    row = {"input_ids": [5, 6, 0, 0], "labels": [-100, 6, -100, -100]}
    assert encode(row)[1].shortfalls == {Shortfall.END_NOT_TRAINED}
    assert encode(row)[1].sequences[0].labelled.tolist() == [False, True, True, False]
    assert encode(row, verbatim=True)[1].sequences[0].labelled.tolist() == [False, True, False, False]
    assert not encode(row | {"labels": [-100, 6, 0, -100]})[1].shortfalls
