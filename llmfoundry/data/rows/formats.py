"""The data set formats, such as Alpaca and ShareGPT. Each row's format is detected and converted to an example.

Rows that are tokenized already are read as transformers and TRL store them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.images.image import Image
from llmfoundry.data.readers.cells import ClassNumber, decode_cell
from llmfoundry.data.readers.reader import like
from llmfoundry.data.rows.examples import (
    IGNORE_INDEX,
    Chat,
    Message,
    ParsedExample,
    PromptResponse,
    Segments,
    Text,
    Tokenized,
    as_chat,
    as_context,
    as_mapping,
    exchange,
    parse_chat,
)
from llmfoundry.data.rows.images import columns_with_images, image_key, is_image_key, listed_images, with_images
from llmfoundry.data.rows.keys import (
    CHOSEN,
    PROMPTS,
    Cells,
    Columns,
    as_row,
    is_comparison,
    is_empty,
    is_preference_key,
    normalize_keys,
    pick_columns,
    snake_case,
    truth_of,
    without_keys,
)
from llmfoundry.data.rows.messages import is_role, parse_messages, parse_system_prompt, roles_in, with_our_messages
from llmfoundry.data.rows.prompt_template import with_written_prompt
from llmfoundry.data.rows.questions import FIRST_CHOICE, REPLY_KEYS, with_choices_and_reasoning
from llmfoundry.data.rows.tools import parse_tools
from llmfoundry.data.rows.unused_keys import ALL_OTHERS, ExtraKeys, unpicked_keys
from llmfoundry.utils import exceptions as errors
from llmfoundry.utils.exceptions import InvalidCellError

_LOSS_MASKS = "completion_mask", "assistant_masks", "loss_mask"
TOKEN_KEYS = "input_ids", "labels", "attention_mask", "position_ids", *_LOSS_MASKS


# OpenAI's parallel_tool_calls and Bedrock's schemaVersion only describe what the messages hold.
ABOUT_THE_MESSAGES = "parallel_tool_calls", "schema_version"
_NO_FORMAT = (
    "They fit no example type. An example has 'messages'; or 'prompt' with 'response' or 'completion'; or Alpaca's "
    "'instruction' and 'output'; or ShareGPT's 'conversations'; or a document's 'text'; or 'input_ids'. Name your "
    "keys in dataset.columns, as in {prompt: question, response: answer}."
)
_OF_A_QUESTION = {"prompt": "question", "response": "answer"}
_SYSTEM_KEYS = "system", "system_prompt", "system_instruction"
_CHAT_OPTIONS = (*_SYSTEM_KEYS, "history", "tools", "functions", "tool_config", "chat_template_kwargs")


@dataclass(frozen=True)
class _Format:
    required: tuple[str, ...]
    optional: tuple[str, ...]
    convert: Callable[[Cells, tuple[str, ...], ExtraKeys], ParsedExample]
    """Builds the example, given the row's cells of this format and the names of the required keys."""


def parse_row(written: object, config: FormatConfig) -> ParsedExample:
    return read_row(written, config)[0]


def read_row(written: object, config: FormatConfig) -> tuple[ParsedExample, list[str]]:
    """Returns a row's example, and a description of each key that was left out of it."""
    row, extras = picked_row(written, config), ExtraKeys(config, written)
    if config.columns:
        extras.settle_unpicked(written, config.columns)
        if "segments" in config.columns:
            extras.refuse_media_and_masks(row.as_written(filter(is_image_key, row)))
            return _segments_in(row), extras.left_out
    return example_in(row, written, config, extras), extras.left_out


def picked_row(written: object, config: FormatConfig) -> Cells:
    """Applies `columns` or `ignore_keys`, and then `message_keys` and `roles`."""
    if config.keys_outside_the_example and not config.columns:
        written = without_keys(as_row(written), config.keys_outside_the_example)
    row = cells_of(written, columns_with_images(as_row(written), config))
    return with_our_messages(_with_prompt_of_image(row, bool(config.columns)), config)


def example_in(row: Cells, written: object, config: FormatConfig, extras: ExtraKeys) -> ParsedExample:
    """Detects the format of a picked row and converts it. Errors describe the row as it was `written`."""
    row = with_written_prompt(_with_request_as_prompt(row), config)
    # In a table that mixes formats, every row has the columns of all of them, so blank cells are ignored.
    filled = [key for key, value in row.items() if key not in _KEYS or not _is_blank(value)]
    found = _format_of(row, set(filled))
    own = (*found.required, *found.optional) if found else ()
    images = [] if found is _DOCUMENT or found is _TOKENIZED else _pop_images(row, extras)
    filled = [key for key in filled if key in row]
    unused = [key for key in filled if key not in own and row.written_name(key) not in (config.scored_columns or ())]
    if extra := row.as_written(unused):
        extras.refuse_media_and_masks(extra)
        _refuse_comparisons(extra, as_row(written))
        # In a document's row, `label` is the document's class and not a rating.
        if found is not _DOCUMENT:
            extras.refuse_ratings(extra, as_row(written))
    if not found:
        raise errors.UnknownExampleTypeError(row.as_written(row), _why_no_format(row))
    if "response" in filled and "completion" in filled and found is not _TOKENIZED:
        raise errors.UnknownExampleTypeError(row.as_written(row), "Keep only one of 'response' and 'completion'.")
    cells = Cells({key: row[key] for key in own if key in filled or key in found.required})
    cells.written_names = row.written_names
    example = found.convert(cells, found.required, extras)
    if extra:
        if not config.refuses_bookkeeping_keys:
            copies = row.as_written(key for key in unused if _is_copy(key, row[key], example))
            extras.leave_out(copies)
            extra = {key: value for key, value in extra.items() if key not in copies}
        extras.settle_row(extra, row.as_written(row))
    if images or (isinstance(example, Chat) and any("images" in message for message in example.messages)):
        assert isinstance(example, PromptResponse | Chat)
        return with_images(as_chat(example), images)
    return example


def parse_request(written: object, config: FormatConfig) -> Chat | str:
    """Returns the prompt or chat of a row, for generation. The row needs no reply, and its final reply is dropped."""
    try:
        return _request_in(written, config)
    except errors.MissingColumnError:
        # A file of prompts may have our own keys, although the training data had others.
        with suppress(errors.UserError):
            return _request_in(written, config.with_changes({"columns": None}))
        raise


def _request_in(written: object, config: FormatConfig) -> Chat | str:
    if "segments" in (config.columns or {}):
        return _segments_in(cells_of(written, config.columns)).prompt
    columns = {
        key: name
        for key, name in (config.columns or {}).items()
        if key not in (*REPLY_KEYS, *FIRST_CHOICE, "reasoning") and not is_preference_key(key)
    }
    row = {
        key: value
        for key, value in picked_row(written, config.with_changes({"columns": columns})).items()
        if key not in (*REPLY_KEYS, *TOKEN_KEYS) and not is_preference_key(key)
    }
    found = next((each for each in _FORMATS if not is_empty(row.get(each.required[0]))), None)
    if not found and "prompt" in row and image_key(row):
        row["response"] = "-"
    elif not found and row.keys() & {"prompt", "instruction"}:
        raise errors.InvalidCellError("prompt", "must not be empty")
    if found and len(found.required) == 2:
        row[found.required[1]] = "-"
    kept = config.model_dump(include={"prompt_template", "verbatim", "image_folder", "fetch_images"})
    settings = FormatConfig(ignore_extra_keys=True, ignore_keys=[ALL_OTHERS], **kept).as_evaluated()
    try:
        example = parse_row(like(written, row), settings)
    except (errors.InvalidLastChatMessageRoleError, errors.NotEnoughChatDataError):
        if not found or found.convert is not _from_messages:
            raise
        key = found.required[0]
        row[key] = [*decode_cell(row[key]), {"role": "assistant", "content": "-"}]
        example = parse_row(like(written, row), settings)
    if isinstance(example, Chat):
        return replace(example, messages=example.messages[:-1])
    assert not isinstance(example, Tokenized | Segments)
    return example.prompt if isinstance(example, PromptResponse) else example.text


def document_of(written: object, config: FormatConfig) -> Text | None:
    """Returns a chunk's record as a document if it has `text` or `content` and is no other kind of example."""
    row = pick_columns(written, config.columns) if config.columns else normalize_keys(as_row(written), _RECORD_KEYS)
    key = "content" if row.get("text") is None and "content" in row else "text"
    is_example = len(row) > 1 and (
        row.keys() >= {"input_ids", "labels"}
        or any(all(map(row.__contains__, each.required)) and any(map(row.get, each.required)) for each in _DIALOGUES)
    )
    if is_example or key not in row:
        return None
    if len(as_row(written)) > 1:
        unpicked_keys(written, config, {"text": row.written_name(key)})
    return Text.of(row[key])


def cells_of(written: object, columns: Columns | None) -> Cells:
    """Returns a row with its keys renamed to our standard names."""
    if columns:
        return with_choices_and_reasoning(pick_columns(written, columns))
    return normalize_keys(as_row(written), _KEYS)


def _with_request_as_prompt(row: Cells) -> Cells:
    """Reads `messages` as the prompt if they end in a request, and the reply has a key of its own."""
    has_reply = "messages" in row and len(row) > 1 and any(row.get(key) for key in ("response", "completion"))
    if has_reply and not row.get("prompt") and roles_in(row["messages"])[-1:] in (["user"], ["tool"]):
        row["prompt"] = row.pop("messages")
    return row


def _with_prompt_of_image(row: Cells, is_picked: bool) -> Cells:
    """A table of images, questions and answers needs no `columns`, and an image needs no question."""
    if not any(map(is_image_key, row)) or any(each.required[0] in row for each in _FORMATS):
        return row
    ours = {name: key for key, name in _OF_A_QUESTION.items() if key not in row}
    renamed = Cells({ours.get(snake_case(name), name): value for name, value in row.items()})
    renamed.written_names = dict(zip(renamed, map(row.written_name, row), strict=False))
    if "prompt" not in renamed and image_key(row) and (is_picked or all(map(is_image_key, row))):
        renamed["prompt"] = ""
    return renamed if "prompt" in renamed else row


def _pop_images(row: Cells, extras: ExtraKeys) -> list[Image]:
    """Reads the column of the row's images, and removes it and those that hold none."""
    images = extras.images_in(row.pop(key), row.written_name(key)) if (key := image_key(row)) else []
    for key in [key for key in row if is_image_key(key) and not listed_images(row[key])]:
        extras.leave_out({row.written_name(key): row.pop(key)})
    return images


def _is_blank(value: Any) -> bool:
    """Whether a cell is missing. pandas writes NaN for that, the only value that differs from itself."""
    return value is None or value == "" or (type(value) is float and value != value)


def _format_of(row: Cells, filled: set[str]) -> _Format | None:
    present = [each for each in _FORMATS if each.required[0] in row and each.required[-1] in row]
    # The document format is tried last, so that an example with an empty reply is not mistaken for a document.
    whole = (each for each in present if each is not _DOCUMENT and filled.issuperset(each.required))
    begun = (each for each in present if filled.intersection(each.required))
    return next(chain(whole, begun, present), None)


def _why_no_format(row: Cells) -> str:
    if begun := next((each for each in _DIALOGUES if each.required[0] in row), None):
        request, reply = row.written_name(begun.required[0]), begun.required[-1]
        return f"There is no {reply!r} for the {request!r}. Add one, or name the keys in dataset.columns."
    return _NO_FORMAT


def _is_copy(key: str, value: Any, example: ParsedExample) -> bool:
    """Whether an unused key only repeats the example: its prompt or reply, its rendered text, or its tokens' source."""
    if isinstance(example, Tokenized):
        return key in _KEYS or key in ("question", "answer", "token_type_ids", "special_tokens_mask")
    if isinstance(example, Text | Segments) or not isinstance(value, str) or key not in (*_KEYS, "question", "answer"):
        return False
    texts = [message["content"] for message in as_chat(example).messages]
    if key == "text":
        return all(text.strip() in value for text in texts)
    return value.strip() in [text.strip() for text in texts]


def _refuse_comparisons(extra: Mapping[str, Any], written: Mapping[str, Any]) -> None:
    if is_comparison(extra):
        reason = "To learn from chosen and rejected replies, set objective: dpo."
        for columns in _columns_for_chosen(written):
            with suppress(errors.UserError):
                parse_row(written, FormatConfig.model_construct(columns=columns))
                pairs = ", ".join(f"{ours}: {theirs}" for ours, theirs in columns.items())
                reason += f" To train on the chosen replies alone, set dataset.columns: {{{pairs}}}."
                break
        raise errors.PreferenceDataError(written, reason)


def _columns_for_chosen(row: Mapping[str, Any]) -> Iterator[dict[Any, Any]]:
    """Yields the values of `dataset.columns` that might train a comparison's better reply, the likeliest first."""
    names = {snake_case(key): key for key, value in row.items() if not is_empty(value)}

    def kept(*keys: str) -> dict[str, str]:
        return {key: names[key] for key in (*keys, "system", "tools", "history") if key in names}

    if chosen := next((names[key] for key in CHOSEN if key in names), None):
        yield {"messages": chosen, **kept()}
        if "instruction" in names:
            yield {**kept("instruction", "input"), "output": chosen}
        elif prompt := next((names[key] for key in PROMPTS if key in names), None):
            yield {"prompt": prompt, "response": chosen, **kept()}
    elif "rejected" not in names:
        # ms-swift keeps the better reply where a supervised row has it.
        yield kept("messages")


def _text_in(row: Cells, key: str) -> str:
    value = row[key]
    if isinstance(value, ClassNumber) and value.name:
        return value.name
    if not isinstance(value, str):
        error = errors.InvalidResponseTypeError if key in REPLY_KEYS else errors.InvalidPromptTypeError
        raise error(type(value).__name__, f"row's {row.written_name(key)!r}")
    return value


def _segments_in(row: Cells) -> Segments:
    segments = decode_cell(row["segments"])
    if not isinstance(segments, list) or not all(
        isinstance(each, dict) and isinstance(each.get("text"), str) and truth_of(each.get("label")) is not None
        for each in segments
    ):
        rule = "must be a list of segments, each with a 'text' and a 'label' that is true or false"
        raise errors.InvalidCellError(repr(row.written_name("segments")), rule)
    return Segments([each["text"] for each in segments], [bool(truth_of(each["label"])) for each in segments])


def _history_in(row: Cells, extras: ExtraKeys) -> list[Message]:
    """Returns the earlier turns, which LLaMA-Factory and ms-swift store as [request, reply] pairs and train on too."""
    history = decode_cell(row.get("history", []))
    if roles_in(history):
        return parse_messages(history, row.written_name("history"), extras)
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and [*map(type, pair)] == [str, str] for pair in history
    ):
        rule = "must be a list of [request, reply] pairs of text, or a list of messages"
        raise errors.InvalidCellError(repr(row.written_name("history")), rule)
    if all(is_role(first) for first, _ in history):
        # LangChain's pairs are a role and its text.
        return parse_messages(history, row.written_name("history"), extras)
    return [message for pair in history for message in exchange(*pair)]


def _tools_in(row: Cells, extras: ExtraKeys) -> list[Any]:
    tools = [tool for key in ("tools", "functions") if key in row for tool in parse_tools(row[key]) or ()]
    if "tool_config" in row:
        # Bedrock's tool_config holds the tools. Gemini's holds only request options.
        settings = dict(as_mapping(decode_cell(row["tool_config"])))
        tools += parse_tools(settings.pop("tools", None)) or ()
        extras.leave_out(settings, repr(row.written_name("tool_config")))
    return tools


def _chat(messages: list[Message], row: Cells, extras: ExtraKeys) -> Chat:
    """Builds a chat from the messages and the row's other keys: history, system prompt, tools and template options."""
    if len(row) == 1:
        return parse_chat({"messages": messages})
    if history := _history_in(row, extras):
        opening = [each for each in messages[:1] if each["role"] == "system"]
        messages = [*opening, *history, *messages[len(opening) :]]
    for key in _SYSTEM_KEYS:
        if key in row and row[key] != []:
            system = {"role": "system", "content": parse_system_prompt(row[key], extras)}
            messages = messages if system in messages[:1] else [system, *messages]
    switches = decode_cell(row.get("chat_template_kwargs"))
    return parse_chat({"messages": messages, "tools": _tools_in(row, extras), "chat_template_kwargs": switches})


def _from_messages(row: Cells, keys: tuple[str, ...], extras: ExtraKeys) -> Chat:
    return _chat(parse_messages(row[keys[0]], row.written_name(keys[0]), extras), row, extras)


def _from_pair(row: Cells, keys: tuple[str, ...], extras: ExtraKeys) -> PromptResponse | Chat:
    are_messages = _which_sides_are_messages(*(row[key] for key in keys))
    if not any(are_messages):
        pair = PromptResponse(*(_text_in(row, key) for key in keys))
        is_plain = all(key in keys or (key == "history" and is_empty(value)) for key, value in row.items())
        return pair if is_plain else _chat(exchange(pair.prompt, pair.response), row, extras)
    context, completion = (
        parse_messages([row[key]] if isinstance(row[key], dict) else row[key], row.written_name(key), extras)
        if is_messages
        else [{"role": role, "content": _text_in(row, key)}]
        for key, role, is_messages in zip(keys, ("user", "assistant"), are_messages, strict=True)
    )
    if not completion:
        raise errors.InvalidConversationError(f"The row's {row.written_name(keys[1])!r} is an empty list.")
    return _chat(as_context(context) + completion, row, extras)


def _which_sides_are_messages(prompt: Any, reply: Any) -> tuple[bool, bool]:
    """Returns whether the prompt, and whether the reply, is a list of messages.

    A string is read as messages only if the roles then form a conversation, since a row may quote a transcript.
    """
    if isinstance(prompt, list) and isinstance(reply, list):
        return True, True
    asked, answered = roles_in(prompt), roles_in([reply] if isinstance(reply, dict) else reply)
    if asked and answered:
        return True, True
    is_request = bool(asked) and (isinstance(prompt, list) or asked[-1] != "assistant")
    return is_request, answered[:1] == ["assistant"] and "user" not in answered


def _from_alpaca(row: Cells, keys: tuple[str, ...], extras: ExtraKeys) -> Chat:
    parts = [_text_in(row, key) for key in ("instruction", "input", "context") if key in row]
    request = "\n\n".join(part for part in parts if part.strip())
    return _chat(exchange(request, _text_in(row, keys[1])), row, extras)


def _from_text(row: Cells, keys: tuple[str, ...], extras: ExtraKeys) -> Text:
    return Text.of(row["text"])


def _from_tokens(row: Cells, keys: tuple[str, ...], extras: ExtraKeys) -> Tokenized:
    """Parses a tokenized row and removes its padding. A token is trained unless `labels` or a mask excludes it."""
    lists = {key: _numbers_in(row, key) for key in row}
    ids = lists["input_ids"]
    for key, values in lists.items():
        name = repr(row.written_name(key))
        if len(values) != len(ids):
            raise InvalidCellError(name, "must have an entry for each token", f"{len(values)} for {len(ids)} tokens")
        if key in ("attention_mask", *_LOSS_MASKS) and not set(values) <= {0, 1}:
            raise InvalidCellError(name, "must hold only 0 and 1. Store packed examples one to a row")
    kept = [place for place in range(len(ids)) if "attention_mask" not in lists or lists["attention_mask"][place]]
    labels = lists.get("labels", ids)
    if any(labels[place] not in (ids[place], IGNORE_INDEX) for place in kept):
        rule = "must hold each token's own id, or -100 where it is not trained. Do not shift them"
        raise InvalidCellError(repr(row.written_name("labels")), rule)
    if "position_ids" in lists and [lists["position_ids"][place] for place in kept] != [*range(len(kept))]:
        rule = "must count up from 0. Store packed examples one to a row; they are packed again in training"
        raise InvalidCellError(repr(row.written_name("position_ids")), rule)
    masks = [lists[key] for key in _LOSS_MASKS if key in lists]
    trained = [labels[place] != IGNORE_INDEX and all(mask[place] for mask in masks) for place in kept]
    return Tokenized([ids[place] for place in kept], trained)


def _numbers_in(row: Cells, key: str) -> list[int]:
    values = decode_cell(row[key])
    # A tokenizer that returns tensors wraps each row in a batch of one.
    if isinstance(values, list) and len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    if not isinstance(values, list) or not set(map(type, values)) <= {int, bool}:
        raise InvalidCellError(repr(row.written_name(key)), "must be a list of whole numbers")
    return values


_TOKENIZED = _Format(TOKEN_KEYS[:1], TOKEN_KEYS[1:], _from_tokens)
_DOCUMENT = _Format(("text",), (), _from_text)
_DIALOGUES = (
    _Format(("messages",), (*_CHAT_OPTIONS, *ABOUT_THE_MESSAGES), _from_messages),
    _Format(("conversations",), _CHAT_OPTIONS, _from_messages),  # ShareGPT
    _Format(("prompt", "response"), _CHAT_OPTIONS, _from_pair),
    _Format(("prompt", "completion"), _CHAT_OPTIONS, _from_pair),
    # The original Alpaca data repeats the other keys in `text`.
    _Format(("instruction", "output"), ("input", "text", *_CHAT_OPTIONS), _from_alpaca),
    _Format(("instruction", "response"), ("input", "context", *_CHAT_OPTIONS), _from_alpaca),  # Dolly
    _Format(("query", "response"), _CHAT_OPTIONS, _from_pair),  # ms-swift
    _Format(("conversation",), _CHAT_OPTIONS, _from_messages),  # ms-swift
    _Format(("contents",), _CHAT_OPTIONS, _from_messages),  # Gemini
)
_FORMATS = (_TOKENIZED, *_DIALOGUES, _DOCUMENT)
_KEYS = frozenset(key for each in _FORMATS for key in (*each.required, *each.optional))
_RECORD_KEYS = _KEYS | {"content"}
EXAMPLE_KEYS = sorted(_KEYS)
