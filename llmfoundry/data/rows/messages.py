"""Translates the message formats of other tools into OpenAI's chat messages, with plain text as content.

Each difference is an entry in a table: a role's other names, a key's other names, a wrapper, a kind of content part.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.images.image import IMAGE_MARK, Image
from llmfoundry.data.images.places import HOLDERS
from llmfoundry.data.readers.cells import decode_cell, decode_cell_if_possible
from llmfoundry.data.rows.examples import MESSAGE_KEYS, ROLES, Message, as_mapping
from llmfoundry.data.rows.images import image_key, is_image_key, placed
from llmfoundry.data.rows.keys import Cells, is_empty, normalize_keys, snake_case, truth_of
from llmfoundry.data.rows.tools import CALL_KEYS, FUNCTION_KEYS, parse_calls
from llmfoundry.data.rows.unused_keys import ExtraKeys, is_media
from llmfoundry.utils import exceptions as errors

# ShareGPT, LLaMA-Factory and ms-swift give a call a turn of its own, whose content is the call in JSON.
_CALL = "tool_call"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "ai", "model", "bot", "chatbot"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), _CALL),
}
_OUR_ROLES = tuple(ROLES)
_OTHER_NAMES = {
    "role": ("from", "speaker", "type"),
    "content": ("value", "parts", "text", "refusal"),
    "reasoning_content": ("thinking", "reasoning"),
    "tool_calls": ("function_call",),
    "tool_call_id": ("call_id",),
}
# Each of these switches a reply's loss on or off. The value is the one that means "trained".
_LOSS_SWITCHES = {
    **dict.fromkeys(("weight", "loss", "loss_scale", "loss_mask", "loss_weight"), True),
    **dict.fromkeys(("train", "training", "trainable"), True),
    "masked": False,
}
_KEYS = frozenset({*MESSAGE_KEYS, *_LOSS_SWITCHES, *(name for names in _OTHER_NAMES.values() for name in names)})
_SPEAKER_AND_CONTENT_KEYS = (
    {"role", "content"},
    {"role", "tool_calls"},
    {"role", "parts"},
    {"from", "value"},
    {"type", "content"},
)
_LIST_OF_MAPPINGS = re.compile(r"\s*\[\s*\{")
_THOUGHT_AND_CALL = re.compile(r"(\s*<think>.*?</think>\s*)?(.*)", re.DOTALL)
_MESSAGE_COLUMNS = (
    "messages", "conversations", "conversation", "history", "prompt", "response", "completion", "chosen", "rejected",
)  # fmt: skip


def parse_messages(written: Any, key: str, extras: ExtraKeys) -> list[Message]:
    """Translates the list that a row holds under `key`, which may be a cell of text."""
    items = _as_items(decode_cell(written))
    if not isinstance(items, list):
        raise errors.InvalidMessageTypeError(type(items).__name__, key)
    messages: list[Message] = []
    for number, item in enumerate(items, start=1):
        if _needs_no_translation(item):
            messages.append(item)
            continue
        try:
            for each in _unwrap(decode_cell(item)):
                _append(messages, normalize_keys(each, _KEYS), extras)
        except errors.UserError as error:
            raise error.prefixed(f"Message {number} of {key!r}: ") from None
    return messages


def roles_in(written: Any) -> list[str]:
    """Returns the roles in a list of messages, or in a cell of text that holds one. Any other value has none."""
    if isinstance(written, str) and not _LIST_OF_MAPPINGS.match(written):
        return []
    items = decode_cell_if_possible(written)
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        return []
    roles = []
    for message in (normalize_keys(each, _KEYS) for item in items for each in _unwrap(item)):
        # Check the keys in pairs, because much JSON that is no message also has a `type` and a `value`.
        has_content = any(message.keys() >= pair for pair in _SPEAKER_AND_CONTENT_KEYS)
        role = _ROLES.get(snake_case(str(_take(message, "role"))))
        if not (role and has_content):
            return []
        roles.append("assistant" if role == _CALL else role)
    return roles


def is_role(name: str) -> bool:
    return name in _ROLES


def parse_system_prompt(written: Any, extras: ExtraKeys) -> str:
    """Returns the text of a system prompt. Anthropic and Bedrock write a list of parts, and Gemini writes a message."""
    decoded = decode_cell_if_possible(written)
    if isinstance(decoded, list) and decoded and all(map(_is_part, decoded)):
        written = decoded
    elif isinstance(decoded, dict) and "parts" in decoded:
        extras.settle_part({key: value for key, value in decoded.items() if key not in ("role", "parts")})
        written = decoded["parts"]
    return _text_alone(written, extras)


def with_our_messages(row: Cells, config: FormatConfig) -> Cells:
    """Applies `message_keys` and `roles` to each cell of the row that holds a message or a list of them."""
    if not (config.message_keys or config.roles):
        return row
    for key in row.keys() & _MESSAGE_COLUMNS:
        cell = decode_cell_if_possible(row[key])
        if _is_message(cell, config):
            row[key] = _renamed(cell, config)
        elif isinstance(cell, list) and cell and all(_is_message(each, config) for each in cell):
            messages = (_renamed(each, config) for each in cell)
            row[key] = [each for each in messages if each["role"] != "drop"]
    return row


def _role_key(message: dict[str, Any], config: FormatConfig) -> str | None:
    names = (config.message_keys or {}).get("role"), "role", "from"
    return next((name for name in names if name in message), None)


def _is_message(value: Any, config: FormatConfig) -> bool:
    return isinstance(value, dict) and bool(_role_key(value, config))


def _renamed(message: dict[str, Any], config: FormatConfig) -> dict[str, Any]:
    ours_of = {theirs: ours for ours, theirs in (config.message_keys or {}).items()}
    ours_of[str(_role_key(message, config))] = "role"
    kept = {key: value for key, value in message.items() if key not in ours_of}
    renamed = kept | {ours: message[theirs] for theirs, ours in ours_of.items() if theirs in message}
    return renamed | {"role": (config.roles or {}).get(str(renamed["role"]), renamed["role"])}


def _as_items(value: Any) -> Any:
    """Returns a list of messages for a mapping of equally long lists, which is how `datasets` may store one."""
    lists = [*value.values()] if isinstance(value, dict) else []
    if not lists or not all(isinstance(each, list) and len(each) == len(lists[0]) for each in lists):
        return value
    return [dict(zip(value, message, strict=True)) for message in zip(*lists, strict=True)]


def _needs_no_translation(item: Any) -> bool:
    return type(item) is dict and len(item) == 2 and type(item.get("content")) is str and item.get("role") in _OUR_ROLES


def _unwrap(item: Any) -> list[Mapping[Any, Any]]:
    """Returns the flat messages that one item of a conversation stands for."""
    match item:
        case [str(role), content]:  # LangChain's tuples
            return [{"role": role, "content": content}]
        case {"type": str(kind), "data": dict(data), **rest}:  # LangChain's messages_to_dict
            return _unwrap({"type": kind, **rest, **data})
        case {"lc": _, "id": [*_, str(class_name)], "kwargs": dict(data)}:  # LangChain's dumpd
            return _unwrap({**data, "type": class_name.removesuffix("Chunk").removesuffix("Message")})
        case {"additional_kwargs": dict(raw), **rest}:  # LangChain keeps the provider's own form of the calls too.
            return [{**rest, **{key: value for key, value in raw.items() if not _has_own(rest, key)}}]
        case {"human": request, "assistant": reply, **rest}:  # ms-swift's pairs
            return [{"role": "user", "content": request}, {"role": "assistant", "content": reply, **rest}]
        case {"input": request, "output": reply, **rest} | {"user": request, "assistant": reply, **rest} if (
            rest.keys() <= {"system"}  # XTuner's pairs, and their like
        ):
            system = [{"role": "system", "content": rest["system"]}] if rest.get("system") else []
            return [*system, *_unwrap({"human": request, "assistant": reply})]
        case {"type": "function_call", "name": name, "arguments": arguments, **rest}:  # OpenAI's Responses
            call = {"id": rest.pop("call_id", None), "name": name, "arguments": arguments}
            return [{"role": _CALL, "content": call, **rest}]
        case {"type": "function_call_output", "output": output, **rest}:
            return [{"role": "tool", "content": output, **rest}]
        case {"parts": _} if not item.get("role"):  # Gemini's role defaults to the user.
            return [{**item, "role": "user"}]
    return [as_mapping(item)]


def _has_own(message: Mapping[Any, Any], key: str) -> bool:
    return not is_empty(message.get("tool_calls" if key == "function_call" else key))


def _take(written: Cells, key: str) -> Any:
    """Pops the first non-empty value under `key` or an alias. A differing second value stays, as an unused key."""
    present = [name for name in (key, *_OTHER_NAMES.get(key, ())) if written.get(name) is not None]
    chosen = next((name for name in present if not is_empty(written[name])), next(iter(present), key))
    value = written.pop(chosen, None)
    for name in (key, *present):
        if name in written and (is_empty(written[name]) or written[name] == value):
            del written[name]
    return value


def _append(messages: list[Message], written: Cells, extras: ExtraKeys) -> None:
    """Translates one message and appends it, after any tool results that its content holds.

    A message that holds only tool results adds only those.
    """
    all_keys = [*written.as_written(written)]
    speaker, content, calls = (_take(written, key) for key in ("role", "content", "tool_calls"))
    if speaker is None or (content is None and is_empty(calls)):
        missing = "role" if speaker is None else "content"
        raise errors.UnknownExampleTypeError(
            all_keys, f"It has no {missing!r}, or a null one. Add one, or remove the row."
        )
    if not (role := _ROLES.get(snake_case(str(speaker)))):
        raise errors.InvalidRoleError(speaker, ROLES)
    message: Message = {"role": "assistant" if role == _CALL else role}
    for key in ("name", "tool_call_id", "reasoning_content"):
        if (value := _take(written, key)) is not None:
            message[key] = value
    message |= _take_weight(written, message["role"], extras)
    # Ollama keeps a message's images beside its text.
    beside = extras.images_in(written.pop(name), name) if (name := image_key(extras.unnamed(written))) else []
    extras.settle_message(written.as_written(written), all_keys)

    body = _read_call_turn(content) if role == _CALL else _read_content(content, role, extras)
    # LangChain repeats Anthropic's tool_use parts in tool_calls.
    listed = [] if is_empty(calls) else parse_calls(calls)
    calls = [call for call in body.calls if call not in listed] + listed
    message["content"] = body.text
    # A message that was parsed before has its images' marks.
    if images := body.images or [None] * (body.text.count(IMAGE_MARK) if beside else 0):
        message["images"] = tuple(images)
    if beside:
        (message,) = placed([message], beside)
    if body.reasoning:
        message["reasoning_content"] = f"{message.get('reasoning_content', '')}{body.reasoning}"
    if calls:
        if message["role"] != "assistant":
            raise errors.InvalidConversationError(f"Only the assistant can call a tool, and this is from {speaker!r}.")
        message["tool_calls"] = calls
        for call in calls:
            unused = {key: value for key, value in call.items() if key not in CALL_KEYS}
            unused |= {key: value for key, value in call["function"].items() if key not in FUNCTION_KEYS}
            extras.leave_out(unused, "a tool call")

    messages += body.results
    if role == _CALL and messages and messages[-1]["role"] == "assistant":
        messages[-1] = _join_call(messages[-1], message)
    elif message["content"] or calls or not body.results:
        messages.append(message)


def _take_weight(written: Cells, role: str, extras: ExtraKeys) -> Message:
    """Removes the loss switches from a message, and returns them as our `weight`."""
    weight: Message = {}
    for key, trained in _LOSS_SWITCHES.items():
        if is_empty(value := written.pop(key, None)):
            continue
        name, truth = written.written_name(key), truth_of(value)
        if truth is None:
            raise errors.InvalidConversationError(f"Its {name!r} must be 0 or 1: a reply is trained whole, or not.")
        if truth == trained and role != "assistant":
            # Only dataset.target_prompts trains what the assistant did not write.
            extras.leave_out({name: value}, f"a {role} message")
        if key == "weight":
            weight["weight"] = int(truth) if isinstance(value, str) else value
        elif truth != trained and role == "assistant":
            weight["weight"] = 0
    return weight


def _join_call(reply: Message, call: Message) -> Message:
    """Merges a tool call into the reply before it, since a model writes its text and all its calls in one turn."""
    if reply.get("weight", 1) != call.get("weight", 1):
        raise errors.InvalidConversationError(
            "This call is one reply with the message before it, and only one of them is to be trained. Mark both alike."
        )
    joined = {**call, **reply, "tool_calls": [*reply.get("tool_calls", ()), *call.get("tool_calls", ())]}
    for key in reply.keys() & call.keys() & {"content", "reasoning_content"}:
        joined[key] = f"{reply[key]}{call[key]}"
    return joined


@dataclass
class _Body:
    """What the content of a message holds."""

    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    images: list[Image | None] = field(default_factory=list)
    """None stands for a bare part, whose image is beside the messages."""


def _read_call_turn(content: Any) -> _Body:
    """Parses a turn whose content is a tool call. LLaMA-Factory allows a <think> block before the call."""
    thought = ""
    if isinstance(content, str) and (match := _THOUGHT_AND_CALL.fullmatch(content)):
        thought, content = match[1] or "", match[2]
    return _Body(thought, calls=[] if content is None else parse_calls(content))


def _read_content(content: Any, role: str, extras: ExtraKeys) -> _Body:
    if content is None or isinstance(content, str):
        return _Body(content or "")
    if role != "tool" and _is_part(content):
        content = [content]
    is_parts = isinstance(content, list) and all(map(_is_part, content))
    if role == "tool" and not is_parts:
        return _Body(_as_text(content))
    if not isinstance(content, list):
        raise errors.InvalidContentTypeError(type(content).__name__)
    body = _Body()
    for written in content:
        if not isinstance(written, str | dict):
            raise errors.InvalidContentTypeError(f"a list that holds {type(written).__name__}")
        part = {"text": written} if isinstance(written, str) else written
        kind, fields = _kind_and_fields(part)
        if is_image_key(kind) or str(fields.get("mime_type") or fields.get("mimeType")).startswith("image/"):
            kind = "image"
        elif is_media(kind) or kind in ("document", "file", "input_file"):
            rule = "Training on audio, video and files is not offered. Content must be text or images"
            raise errors.InvalidContentTypeError(f"a part of type {kind!r}", rule)
        if kind not in _PARTS:
            raise errors.InvalidContentTypeError(f"a list with a part of type {kind!r}")
        _PARTS[kind](body, fields, extras)
        extras.settle_part(fields)
    return body


def _is_part(value: Any) -> bool:
    """Whether a value is a content part, as opposed to an item of a list that a tool returned."""
    if not isinstance(value, dict):
        return False
    kind, _ = _kind_and_fields(value)
    return (kind in _PARTS or is_media(kind)) and ("type" in value or len(value) == 1)


def _kind_and_fields(part: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns a content part's kind and its fields.

    OpenAI and Anthropic name the kind in `type`. In Gemini and Bedrock, the kind is the key that holds the part.
    """
    fields = {key: value for key, value in part.items() if value is not None}
    if "type" in fields:
        return snake_case(str(fields.pop("type"))), fields
    key = next((key for key in fields if snake_case(key) in _PARTS or is_media(key)), next(iter(fields), ""))
    if isinstance(fields.get(key), dict) and key != "json":
        inner = fields.pop(key)
        fields = {**inner, **fields}
    return snake_case(key), fields


def _plain_body(content: Any, extras: ExtraKeys, role: str) -> _Body:
    body = _read_content(content, role, extras)
    if body.reasoning or body.calls or body.results or (body.images and role != "tool"):
        raise errors.InvalidConversationError("A system prompt can hold only text, and a tool's result also images.")
    return body


def _text_alone(content: Any, extras: ExtraKeys) -> str:
    return _plain_body(content, extras, "system").text


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _pop_first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields.pop(name) for name in names if name in fields), None)


def _pop_text(fields: dict[str, Any], *names: str) -> str:
    if not isinstance(text := _pop_first(fields, *names), str):
        raise errors.InvalidContentTypeError(type(text).__name__, f"A part's {names[0]!r} must be a string")
    return text


# Each of these adds one kind of part to the body, and removes the fields that it has used.


def _read_text(body: _Body, fields: dict[str, Any], extras: ExtraKeys) -> None:
    text = _pop_text(fields, "text", "value", "content", "refusal")
    if fields.pop("thought", False):
        body.reasoning += text
    else:
        body.text += text


def _read_image(body: _Body, fields: dict[str, Any], extras: ExtraKeys) -> None:
    holders = {key: fields.pop(key) for key in HOLDERS if key in fields}
    for key in ("mime_type", "mimeType", "format"):
        fields.pop(key, None)
    body.images += extras.images_in(holders) or [None]
    body.text += IMAGE_MARK


def _read_json(body: _Body, fields: dict[str, Any], extras: ExtraKeys) -> None:
    body.text += _as_text(fields.pop("json", None))


def _read_reasoning(body: _Body, fields: dict[str, Any], extras: ExtraKeys) -> None:
    if isinstance(fields.get("reasoningText"), dict):
        fields |= fields.pop("reasoningText")
    if isinstance(fields.get("thinking"), list):  # Mistral's thinking has parts of its own.
        fields["thinking"] = _text_alone(fields["thinking"], extras)
    body.reasoning += _pop_text(fields, "thinking", "reasoning", "text", "value", "content")


def _read_call(body: _Body, fields: dict[str, Any], extras: ExtraKeys) -> None:
    notes: dict[str, Any] = {
        key: fields.pop(key) for key in ("cache_control", "thoughtSignature", "thought_signature") if key in fields
    }
    # LLaMA-Factory writes the call as JSON, under `value`.
    body.calls += parse_calls(fields["value"] if fields.keys() == {"value"} else dict(fields))
    fields.clear()
    fields |= notes


def _read_result(body: _Body, fields: dict[str, Any], extras: ExtraKeys) -> None:
    returned = _plain_body(_pop_first(fields, "content", "response", "output"), extras, "tool")
    result = {
        "role": "tool",
        "content": returned.text,
        "images": tuple(returned.images) or None,
        "name": fields.pop("name", None),
        "tool_call_id": _pop_first(fields, "tool_use_id", "toolUseId", "tool_call_id", "id"),
    }
    body.results.append({key: value for key, value in result.items() if value is not None})


def _read_nothing(body: _Body, fields: dict[str, Any], extras: ExtraKeys) -> None:
    """Skips a part that holds nothing for a model to read. Its fields are reported as left out."""


_PARTS: dict[str, Callable[[_Body, dict[str, Any], ExtraKeys], None]] = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), _read_text),
    "image": _read_image,
    "json": _read_json,
    **dict.fromkeys(("thinking", "reasoning", "reasoning_content"), _read_reasoning),
    **dict.fromkeys(("tool_use", "tool_call", "tool_calls", "function_call"), _read_call),
    **dict.fromkeys(("tool_result", "function_response"), _read_result),
    **dict.fromkeys(("cache_point", "redacted_thinking"), _read_nothing),
}
