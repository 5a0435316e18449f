"""Reads preference pairs and rated rows. Each reply is read as a supervised row, so all of those formats work.

Of a pair that is written as two whole texts, the prompt is the start that they share.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.images.image import shown
from llmfoundry.data.readers.cells import decode_cell_if_possible
from llmfoundry.data.rows.examples import (
    Chat,
    Continuation,
    Message,
    PromptResponse,
    as_chat,
    as_context,
    is_trained_reply,
)
from llmfoundry.data.rows.formats import ABOUT_THE_MESSAGES, cells_of, example_in, picked_row
from llmfoundry.data.rows.images import is_image_key
from llmfoundry.data.rows.keys import (
    CHOSEN,
    PROMPTS,
    REJECTED,
    by_name,
    is_comparison,
    is_empty,
    is_good,
    key_among,
    rating_key,
    snake_case,
    truth_of,
)
from llmfoundry.data.rows.messages import roles_in
from llmfoundry.data.rows.unused_keys import ExtraKeys, unpicked_keys
from llmfoundry.utils import exceptions as errors
from llmfoundry.utils.exceptions import InvalidConversationError
from llmfoundry.utils.words import is_within_a_word, is_without_spaces

Reply = PromptResponse | Chat
"""A prompt with one reply, as a supervised example."""


# These describe how a pair was judged. The order of its replies already holds the verdict.
_ABOUT_THE_VERDICT = re.compile(r"(score|rating|model)_(chosen|rejected)|(chosen|rejected)_(score|rating|model)")

# The transcripts of Anthropic's HH-RLHF, and of the data sets that follow it.
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


@dataclass(frozen=True)
class Pair:
    prompt: str
    """The last user message, which is shown beside a generated reply."""

    chosen: Reply
    rejected: Reply


@dataclass(frozen=True)
class Rated:
    prompt: str
    reply: Reply
    is_good: bool
    is_rated_in_text: bool


def kind_of(written: object, config: FormatConfig) -> Literal["pair", "rated", "supervised"]:
    row = picked_row(written, config)
    if is_comparison(row):
        return "pair"
    # In a document's row, `label` is the document's class and not a rating.
    return "rated" if rating_key(row) and "text" not in row else "supervised"


def read_pair(written: object, config: FormatConfig) -> tuple[Pair, list[str]]:
    """Returns a row's pair, and a description of each key that was left out of it."""
    row, left_out = _picked(written, config)
    chosen_key, rejected_key = key_among(row, CHOSEN), key_among(row, REJECTED)
    if not rejected_key:
        reason = "This objective trains on pairs, which have 'chosen' and 'rejected'."
        if rating_key(row):
            reason += " For rated replies, set objective: kto."
        raise errors.PreferenceDataError(row, reason)
    is_implicit = chosen_key and _are_texts_alone(row, row[chosen_key], row[rejected_key])
    if chosen_key and is_implicit:
        sides = _with_explicit_prompt(row[chosen_key], row[rejected_key], config.apply_chat_template is not False)
        row |= zip(("prompt", chosen_key, rejected_key), sides, strict=True)
    left_out += [repr(key) for key in row if _ABOUT_THE_VERDICT.fullmatch(snake_case(key))]
    rest = {
        key: value for key, value in row.items() if key not in (chosen_key, rejected_key) and repr(key) not in left_out
    }

    if chosen_key:
        rest, copies = _prompt_keys(rest, row[chosen_key])
        rest, replaced = _without_replaced_keys(rest, [row[chosen_key], row[rejected_key]], config)
        left_out += copies + replaced
        chosen, more = _read_reply(_with_answer(rest, row[chosen_key], chosen_key), written, config, chosen_key)
        rejected, others = _read_reply(
            _with_answer(rest, row[rejected_key], rejected_key), written, config, rejected_key
        )
    elif snake_case(rejected_key) == "rejected" and truth_of(row[rejected_key]) is not None:
        reason = f"{rejected_key!r} is true or false, and not a reply. For kto, give each row a 'label' in its place"
        raise errors.PreferenceDataError(row, f"{reason}, which is true for a good reply.")
    else:
        # ms-swift keeps the better reply where a supervised row has it.
        chosen, more = _read_reply(rest, written, config, "chosen")
        context = _context_keys(chosen, keeps_prompt=not _is_whole_conversation(row[rejected_key]))
        context |= {key: value for key, value in rest.items() if is_image_key(key)}
        rejected, others = _read_reply(
            _with_answer(context, row[rejected_key], rejected_key), written, config, rejected_key
        )
    if isinstance(chosen, Chat) or isinstance(rejected, Chat):
        chosen, rejected = _scoring_only_where_they_differ(as_chat(chosen), as_chat(rejected))
    elif is_implicit:
        chosen, rejected = (Continuation(each.prompt, each.response) for each in (chosen, rejected))
    return Pair(_last_request(chosen), chosen, rejected), list(dict.fromkeys([*left_out, *more, *others]))


def read_rated(written: object, config: FormatConfig) -> tuple[Rated, list[str]]:
    """Returns a row's rated reply, and a description of each key that was left out of it."""
    row, left_out = _picked(written, config)
    if not (key := rating_key(row)):
        if "label" in row:
            raise errors.InvalidCellError("'label'", "must be true or false", str(by_name(row["label"])))
        reason = "kto trains on rated replies, whose 'label' is true or false."
        if is_comparison(row):
            reason += " For pairs, set objective: dpo."
        raise errors.PreferenceDataError(row, reason)
    rating = row.pop(key)
    reply, more = _read_reply(row, written, config, "completion")
    if isinstance(reply, Chat):
        last_request = max((n for n, each in enumerate(reply.messages) if each["role"] == "user"), default=0)
        reply = _scoring_from(reply, last_request)
    return Rated(_last_request(reply), reply, is_good(rating), isinstance(rating, str)), left_out + more


def request_of(pair: Pair) -> Chat | str:
    """Returns what a pair asks, in the form that `generate` takes."""
    return pair.chosen.prompt if isinstance(pair.chosen, PromptResponse) else context_of(pair.chosen)


def context_of(reply: Reply) -> Chat:
    """Returns the chat up to, and without, its first scored message."""
    chat = as_chat(reply)
    scored = (n for n, each in enumerate(chat.messages) if is_trained_reply(each))
    return replace(chat, messages=chat.messages[: next(scored, None)])


def _picked(written: object, config: FormatConfig) -> tuple[dict[str, Any], list[str]]:
    """Returns the row with its columns and messages renamed, and the keys that were not picked."""
    return dict(picked_row(written, config)), unpicked_keys(written, config, config.columns) if config.columns else []


def _are_texts_alone(row: Mapping[str, Any], *answers: Any) -> bool:
    """Whether a pair's two sides are plain texts, and no other key holds their prompt."""
    filled = {key: value for key, value in row.items() if (key, value) == ("prompt", "") or not is_empty(value)}
    has_prompt = key_among(filled, (*PROMPTS, "instruction"))
    return not has_prompt and all(isinstance(each, str) and not roles_in(each) for each in answers)


def _with_explicit_prompt(chosen: str, rejected: str, makes_chats: bool) -> tuple[Any, Any, Any]:
    """Returns the prompt and the two replies. With `makes_chats`, a transcript's turns become messages."""
    good, bad = _turns_of(chosen), _turns_of(rejected)
    if makes_chats and good and good[:1] == bad[:1]:
        return good[:1], good[1:], bad[1:]
    end = _end_of_prompt(chosen, rejected)
    if not chosen[:end].strip():
        raise InvalidConversationError("The two texts of the pair do not start alike, so give the row a 'prompt'.")
    return chosen[:end], chosen[end:], rejected[end:]


def _turns_of(text: str) -> list[Message]:
    """Returns the messages of a transcript that ends in a reply. Any other text has none."""
    before, *pieces = _SPEAKER.split(text)
    turns: list[Message] = []
    for speaker, said in zip(pieces[::2], pieces[1::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        if turns and turns[-1]["role"] == role:
            said = f"{turns.pop()['content']}\n\n{said}"
        turns.append({"role": role, "content": said.strip()})
    return turns if not before and turns and (turns[0]["role"], turns[-1]["role"]) == ("user", "assistant") else []


def _end_of_prompt(chosen: str, rejected: str) -> int:
    """Returns the last place in the shared start that is between two words. Each reply keeps a character."""
    shared = len(os.path.commonprefix([chosen.rstrip()[:-1], rejected.rstrip()[:-1]]))
    ends = (end for end in range(shared, 0, -1) if _is_between_words(chosen, end) and _is_between_words(rejected, end))
    return next(ends, 0)


def _is_between_words(text: str, place: int) -> bool:
    """A space goes with the word after it, as it does in a token. A line break goes with its line."""
    before, after = text[place - 1], text[place]
    if after.isspace():
        return not before.isspace()
    return not is_within_a_word(text, place) and (
        before in "\n>" or is_without_spaces(before) or is_without_spaces(after)
    )


def _prompt_keys(rest: dict[str, Any], chosen: Any) -> tuple[dict[str, Any], list[str]]:
    """Returns the keys that both replies share, and those that only repeat a whole conversation."""
    if not _is_whole_conversation(chosen):
        # OpenAI keeps the messages and the tools under `input`.
        request = decode_cell_if_possible(rest.get("input"))
        if isinstance(request, Mapping) and "messages" in request and is_empty(rest.get("instruction")):
            return {key: value for key, value in rest.items() if key != "input"} | dict(request), []
        return rest, []
    conversation = decode_cell_if_possible(chosen)
    copies = [key for key, value in rest.items() if _starts(conversation, decode_cell_if_possible(value))]
    return {key: value for key, value in rest.items() if key not in copies}, [*map(repr, copies)]


def _without_replaced_keys(
    rest: dict[str, Any], answers: list[Any], config: FormatConfig
) -> tuple[dict[str, Any], list[str]]:
    """Removes the keys that the answers will be put under, and describes those that held something.

    One that repeats neither answer is treated as any other key that the example does not use.
    """
    keys = ("messages",) if all(map(_is_whole_conversation, answers)) else ("response", "output")
    replaced, extras = {key: rest[key] for key in keys if key in rest}, ExtraKeys(config)
    if others := {key: value for key, value in replaced.items() if not (is_empty(value) or value in answers)}:
        extras.settle_row(others, rest)
    extras.leave_out(replaced)
    return {key: value for key, value in rest.items() if key not in replaced}, extras.left_out


def _starts(conversation: list[Any], messages: Any) -> bool:
    return isinstance(messages, list) and bool(messages) and conversation[: len(messages)] == messages


def _is_whole_conversation(answer: Any) -> bool:
    return roles_in(answer)[:1] not in ([], ["assistant"])


def _with_answer(rest: Mapping[str, Any], answer: Any, answer_key: str) -> dict[str, Any]:
    """Returns the supervised row that has this answer."""
    answer = "" if is_empty(answer) else answer
    if _is_whole_conversation(answer):
        return {**rest, "messages": answer}
    if not is_empty(rest.get("instruction")):
        return {**rest, "output": answer}
    if prompt_key := key_among({k: v for k, v in rest.items() if not is_empty(v)}, PROMPTS):
        others = {key: value for key, value in rest.items() if key not in (prompt_key, *ABOUT_THE_MESSAGES)}
        return {**others, "prompt": rest[prompt_key], "response": answer}
    if "prompt" in rest:
        return {**rest, "response": answer}
    reason = "A pair needs a 'prompt', unless its two sides are whole conversations, or texts that start alike."
    raise errors.PreferenceDataError([*rest, answer_key], reason)


def _context_keys(chosen: Reply, keeps_prompt: bool) -> dict[str, Any]:
    if isinstance(chosen, PromptResponse):
        return {"prompt": chosen.prompt} if keeps_prompt else {}
    keys = {"tools": chosen.tools, "chat_template_kwargs": chosen.template_kwargs or None}
    return {**keys, "prompt": chosen.messages[:-1]} if keeps_prompt else keys


def _read_reply(
    row: Mapping[str, Any], written: object, config: FormatConfig, answer_key: str
) -> tuple[Reply, list[str]]:
    extras = ExtraKeys(config, written)
    try:
        example = example_in(cells_of(row, None), row, config, extras)
    except errors.InvalidResponseTypeError:
        raise errors.InvalidCellError(repr(answer_key), "must be text or a list of messages") from None
    if not isinstance(example, PromptResponse | Chat):
        raise errors.PreferenceDataError(row, "A preference is about a reply to a prompt, and this row has none.")
    return example, extras.left_out


def _scoring_only_where_they_differ(chosen: Chat, rejected: Chat) -> tuple[Chat, Chat]:
    shared, shorter = 0, min(len(chosen.messages), len(rejected.messages))
    while shared < shorter - 1 and _said(chosen.messages[shared]) == _said(rejected.messages[shared]):
        shared += 1
    if {chosen.messages[shared]["role"], rejected.messages[shared]["role"]} != {"assistant"}:
        raise errors.InvalidConversationError(
            f"The two conversations of the pair first differ at message {shared + 1}, which is not a reply in both. "
            "Give both the same prompt."
        )
    return _scoring_from(chosen, shared), _scoring_from(rejected, shared)


def _said(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "weight"}


def _scoring_from(chat: Chat, first: int) -> Chat:
    return replace(chat, messages=as_context(chat.messages[:first]) + chat.messages[first:])


def _last_request(reply: Reply) -> str:
    return next(map(shown, reversed(context_of(reply).messages)), "")
