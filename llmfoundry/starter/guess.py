"""The rules by which `init` tells what is to be learned from a table.

They are tried in the order of `_RULES`, and the first that has anything to say decides. A rule yields one `Reading` if
it is sure, and several if the user has to choose.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.config.schema.objective import OBJECTIVE_FOR_ROWS
from llmfoundry.config.schema.task import COLUMNS, TEXT_GENERATION, TEXT_TO_TEXT
from llmfoundry.data.rows.examples import Text
from llmfoundry.data.rows.images import is_image_key
from llmfoundry.data.rows.keys import rating_key
from llmfoundry.data.rows.preferences import kind_of
from llmfoundry.data.rows.unused_keys import ALL_OTHERS
from llmfoundry.starter.choices import multiple_choice
from llmfoundry.starter.classes import classes, classified, no_regression
from llmfoundry.starter.images import descriptions, pick_images
from llmfoundry.starter.names import Role, language_named, words_in
from llmfoundry.starter.picks import Columns, chat_parts, pick_prompt, pick_reasoning, pick_reply, plainest
from llmfoundry.starter.reading import (
    ANSWERING,
    ENTITIES,
    MULTI_LABEL,
    READERS,
    SINGLE_LABEL,
    SUMMARIZATION,
    TRANSLATION,
    Picks,
    Reading,
    Wishes,
)
from llmfoundry.starter.table import Column, Table, mostly
from llmfoundry.utils.exceptions import ConfigError, InputFileError, UserError, listed

_NO_NAME = re.compile(r"column \d+")
_IGNORING: dict[str, Any] = {"ignore_extra_keys": True, "ignore_keys": [ALL_OTHERS]}
_TASK_OF_KEY = {
    "labels": MULTI_LABEL,
    "tags": ENTITIES,
    "answers": ANSWERING,
    "summary": SUMMARIZATION,
    "target": TRANSLATION,
}


def guess(table: Table, wishes: Wishes) -> list[Reading]:
    """Returns the likely readings that the user's wishes allow. There is at least one."""
    if wishes.task == TEXT_TO_TEXT:
        return [replace(each, task=TEXT_TO_TEXT) for each in guess(table, replace(wishes, task=TEXT_GENERATION))]
    implied = (task for key, task in _TASK_OF_KEY.items() if key in wishes.columns)
    wishes = replace(wishes, task=wishes.task or next(implied, TEXT_GENERATION if wishes.objective else None))
    columns, unwanted = Columns(table, wishes), list[Reading]()
    images = pick_images(table, wishes)
    for rule in [partial(_about_images, images)] if images else _RULES:
        found = list(rule(columns))
        if wanted := [each for each in found if wishes.allow(each)]:
            return wanted
        unwanted += found
    names = listed(each.name for each in table.columns)
    if unwanted:
        kind = unwanted[0].objective if unwanted[0].task == TEXT_GENERATION else unwanted[0].task
        reason = f"Its columns ({names}) are for {kind}, and do not fit these flags."
        raise columns.refusal(f"{reason} Leave the flags out, or name each column with --column KEY=NAME.")
    advice = "Name them, as in --column prompt=NAME --column response=NAME, or run `llmfoundry init` for an example."
    raise columns.refusal(f"Its columns ({names}) hold no replies, labels, chats or documents. {advice}")


def the_reading(table: Table, wishes: Wishes) -> Reading:
    """Returns the only likely reading, or raises an error that gives the flags for each."""
    if wishes.objective == "grpo":
        return _with_references(table, wishes)
    first, *others = readings = guess(table, wishes)
    if unnamed := sorted(name for name in first.names - Reading("", wishes.columns).names if _NO_NAME.fullmatch(name)):
        raise InputFileError(f"Its {unnamed[0]} has no name. Give the table one row of names at its top.").at(
            table.path
        )
    if not others:
        return first
    lines = (f"  {_choosing(each, readings, table, wishes).flags_beyond(wishes)}\n    {each}" for each in readings)
    reason = f"It can be read in {len(readings)} ways, so nothing is written. Choose one by adding its flags:"
    raise InputFileError("\n".join([reason, *lines])).at(table.path)


def _with_references(table: Table, wishes: Wishes) -> Reading:
    """Reinforcement learning reads a table as supervised training does, and rewards the replies that match its own."""
    if wishes.task not in (None, TEXT_GENERATION):
        raise ConfigError("--task", f"grpo is for {TEXT_GENERATION}. Leave this flag out.")
    supervised, found = replace(wishes, objective="sft"), list[Reading]()
    with suppress(InputFileError):
        found = guess(table, supervised)
    if all(each.is_of_documents for each in found):
        reason = "It has no column of answers beside its prompts, so no built-in reward fits."
        advice = "Name both with --column prompt=NAME --column response=NAME, or write a reward function like the one"
        raise InputFileError(f"{reason} {advice} in `llmfoundry init --objective grpo`.").at(table.path)
    return replace(the_reading(table, supervised), objective="grpo")


def _choosing(reading: Reading, readings: Sequence[Reading], table: Table, wishes: Wishes) -> Wishes:
    """Returns the fewest wishes that leave only this reading."""
    own = {key: name for key, name in reading.columns.items() if any(e.columns.get(key) != name for e in readings)}
    replies = {key: name for key, name in own.items() if key not in ("instruction", "input", "text_pair")}
    kind: dict[str, Any] = {"task": reading.task} if reading.objective == "sft" else {"objective": reading.objective}
    tries = [(kind, {}), ({}, replies), (kind, replies), ({"task": reading.task, "objective": reading.objective}, {})]
    for keys, picks in tries:
        with suppress(UserError):
            if guess(table, wider := replace(wishes, **keys, columns=picks | wishes.columns)) == [reading]:
                return wider
    return replace(wishes, **kind, columns=reading.columns | wishes.columns)


def _own_format(columns: Columns) -> Iterator[Reading]:
    """Chats, pairs and prompts with replies in a format that a run reads as it is, with no key that matters unread."""
    if columns.picked:
        return
    strict, lenient = (_objectives(columns.table, FormatConfig(**keys)) for keys in ({}, _IGNORING))
    for objective, count in strict.items():
        if count == lenient[objective] and 2 * count > len(columns.table.sample):
            yield Reading(TEXT_GENERATION, objective=objective)


def _objectives(table: Table, config: FormatConfig) -> Counter[str]:
    found = Counter[str]()
    for row in table.sample:
        with suppress(UserError):
            objective = OBJECTIVE_FOR_ROWS[kind_of(row, config)]
            found[objective] += not isinstance(READERS[objective](row, config)[0], Text)
    return found


def _about_images(images: Picks, columns: Columns) -> Iterator[Reading]:
    """The other columns are read as they would be by themselves, for a model that writes its replies."""
    names = Reading("", images).names
    if all(map(is_image_key, names)) and (own := [*_own_format(columns)]):
        return iter(own)
    picks = {key: name for key, name in columns.wishes.columns.items() if key not in images}
    others = Columns(columns.table.without(names), replace(columns.wishes, task=TEXT_GENERATION, columns=picks))
    found = next(filter(None, ([*rule(others)] for rule in _RULES_FOR_IMAGES)), [])
    return (replace(each, columns=images | each.columns) for each in found if each.task == TEXT_GENERATION)


def _preferences(columns: Columns) -> Iterator[Reading]:
    """A rejected reply, beside a chosen one or the only other one."""
    for rejected in plainest(columns.of(Role.REJECTED)):
        for chosen in plainest(columns.of(Role.CHOSEN) or columns.of(Role.REPLY)):
            # Whole conversations hold their own prompt.
            is_whole = chosen.is_chat and mostly([len(value) > 1 for value in chosen.values])
            prompt = {} if is_whole else pick_prompt(columns, chosen)
            picks = {**prompt, "chosen": chosen.name, "rejected": rejected.name, **chat_parts(columns)}
            yield Reading(TEXT_GENERATION, picks, "dpo")


def _chats(columns: Columns) -> Iterator[Reading]:
    """Messages that end in a reply."""
    chats = [each for each in columns.all if each.is_chat and each.has_replies and each.role != Role.REJECTED]
    whole = [each for each in chats if each.role != Role.HISTORY and mostly([len(value) > 1 for value in each.values])]
    for chat in columns.own(whole):
        yield from _rated(columns, {"messages": chat.name, **chat_parts(columns)})


def _entities(columns: Columns) -> Iterator[Reading]:
    """A list of words, and a list with a tag for each of them."""
    lists = [each for each in columns.all if each.holds(list) and not each.is_chat and each.role != Role.CHOICES]
    words = [each for each in lists if all(isinstance(word, str) for value in each.values for word in value)]
    if not words:
        return
    named = [each for each in words if each.role == Role.TEXT or words_in(each.name)[-1:] in (["token"], ["word"])]
    tokens = max(named or words, key=lambda each: len({word for value in each.values for word in value}))
    tags = [each for each in lists if each is not tokens and each.is_as_long_as(tokens) and each.is_label_list]
    tags = [each for each in tags if named or any("O" in value for value in each.values)]
    of_entities = [each for each in tags if {"ner", "entity", "entitie", "bio", "iob"} & {*words_in(each.name)}]
    for each in columns.own(tags) if columns.picked else of_entities or tags:
        yield Reading(ENTITIES, {"tokens": tokens.name, "tags": each.name})


def _extractive_answers(columns: Columns) -> Iterator[Reading]:
    """Answers with their places in a context. Without the places they are replies, unless the user says otherwise."""
    questions, contexts = columns.of(Role.PROMPT), columns.of(Role.CONTEXT) or columns.of(Role.TEXT)
    starts = [each.name for each in columns.all if "start" in words_in(each.name) and each.is_number]
    if not (questions and contexts):
        return
    context = max(contexts, key=lambda each: each.words)
    for answer in plainest([each for each in columns.all if each.has_spans] or columns.of(Role.REPLY)):
        is_bare = answer.holds(str) and context.contains(answer)
        if answer.has_spans or (is_bare and (starts or columns.wishes.task == ANSWERING)):
            answers: str | list[str] = [answer.name, starts[0]] if is_bare and starts else answer.name
            yield Reading(ANSWERING, {"question": questions[0].name, "context": context.name, "answers": answers})


def _translations(columns: Columns) -> Iterator[Reading]:
    """Two columns that are named after languages. In a table the source is on the left, but a mapping has no order."""
    named = {each: code for each in columns.all if each.is_text and (code := language_named(each.name))}
    if len({*named.values()}) < 2:
        return
    is_ordered = len(named) == 2 and not any(each.parent for each in named)
    pairs = [(source, target) for source in named for target in named if named[source] != named[target]]
    pairs = [pair for pair in pairs if pair[0].role != Role.REPLY and pair[1].role != Role.PROMPT]
    for source, target in pairs[:1] if is_ordered else pairs:
        yield Reading(
            TRANSLATION, {"source": source.name, "target": target.name}, "sft", (named[source], named[target])
        )


def _summaries(columns: Columns) -> Iterator[Reading]:
    """A longer text and its summary, with no instruction and no reply."""
    sources = columns.of(Role.TEXT, Role.CONTEXT, Role.PROMPT) or columns.unnamed_texts
    if not sources or ((columns.has_request or columns.of(Role.REPLY)) and columns.wishes.task != SUMMARIZATION):
        return
    document = max(sources, key=lambda each: each.words)
    others = columns.of(Role.REPLY) or columns.of(Role.TITLE) if columns.wishes.task == SUMMARIZATION else []
    for summary in plainest(columns.of(Role.SUMMARY) or others):
        yield Reading(SUMMARIZATION, {"document": document.name, "summary": summary.name})
        if columns.of(Role.LABEL, Role.SCORE):
            yield from classes(columns)


def _replies(columns: Columns) -> Iterator[Reading]:
    """A prompt and a column that is named as its reply."""
    replies = columns.of(Role.REPLY) or columns.of(Role.SUMMARY) or columns.of(Role.CHOSEN)
    replies = [each for each in replies if each.parent not in {other.name for other in replies}]
    reasoning = pick_reasoning(columns)
    # Beside a short answer, a worked solution is the reasoning.
    worked = [each for each in replies if "solution" in words_in(each.name) or "long" in words_in(each.name)]
    if len(worked) == 1 and any(each.words < worked[0].words for each in replies):
        replies.remove(worked[0])
        reasoning = reasoning or {"reasoning": worked[0].name}
    if not replies and reasoning and not columns.of(Role.LABEL) and not columns.unnamed_replies:
        replies, reasoning = columns.of(Role.REASONING), {}
    replies = plainest([each for each in replies if not each.holds(list)] or replies)
    if len(replies) > 1 and not columns.picked and (judge := _judge(columns)):
        reason = f"{judge.name!r} seems to say which of {listed(each.name for each in replies)} is better."
        raise columns.refusal(f"{reason} Store the better reply of each row as 'chosen', and the other as 'rejected'.")
    for reply in replies:
        is_class = reply.is_class and (reply.is_flag or reply.has_class_names) and not reasoning
        if is_class and columns.wishes.task != TEXT_GENERATION and reply.name not in columns.picked:
            yield from classified(columns, reply)
        elif prompt := pick_prompt(columns, reply):
            yield from _rated(columns, {**prompt, **reasoning, **pick_reply(reply, prompt), **chat_parts(columns)})


def _replies_by_place(columns: Columns) -> Iterator[Reading]:
    """No column is named as a reply. It is the text that is not named as a prompt, or else the second of two."""
    replies = columns.unnamed_replies
    if not columns.of(Role.PROMPT, Role.TEXT, Role.CONTEXT):
        replies = replies[1:]
    texts = [each for each in columns.of(Role.TEXT, Role.PROMPT) if each.is_text]
    if not columns.picked and not replies and len(texts) == 2:
        # Both are named alike, as `sentence1` and `sentence2` are, so either may be the reply.
        for first, second in (texts, texts[::-1]):
            yield Reading(TEXT_GENERATION, {"prompt": first.name, "response": second.name})
    if not columns.picked and len(texts) == 1 and len(replies) == 1 and replies[0] in columns.before(texts[0]):
        # The names say one thing, and the order says the other.
        yield Reading(TEXT_GENERATION, {"prompt": replies[0].name, "response": texts[0].name})
    for reply in replies:
        if prompt := pick_prompt(columns, reply):
            picks = {**prompt, **pick_reasoning(columns), **pick_reply(reply, prompt), **chat_parts(columns)}
            yield from _rated(columns, picks)


def _documents(columns: Columns) -> Iterator[Reading]:
    """One text with nothing to learn beside it. Prompts without their replies are no documents."""
    others = [*columns.of(Role.PROMPT, Role.LABEL), *(each for each in columns.of(Role.UNKNOWN) if each.is_flag)]
    if "text" in columns.wishes.columns or not any(len(each.distinct) > 1 for each in others):
        yield from columns.as_documents()


def _as_wished(columns: Columns) -> Iterator[Reading]:
    """No rule fits, so the flags decide. The two texts of a task are found as a prompt and its reply are."""
    wishes = columns.wishes
    if (task := wishes.task) in (SUMMARIZATION, TRANSLATION):
        for reply in columns.of(Role.REPLY) or columns.unnamed_replies[-1:]:
            if source := pick_prompt(columns, reply).get("prompt"):
                yield Reading(task, dict(zip(COLUMNS[task], (source, reply.name), strict=True)))
    elif len(wishes.columns) > 1:
        guessed = SINGLE_LABEL if wishes.columns.keys() >= {"text", "label"} else TEXT_GENERATION
        yield Reading(task or guessed, wishes.columns, wishes.objective or "sft")


_RULES: Sequence[Callable[[Columns], Iterator[Reading]]] = (
    _own_format,
    _preferences,
    _chats,
    _entities,
    _extractive_answers,
    _translations,
    multiple_choice,
    _summaries,
    _replies,
    classes,
    no_regression,
    _replies_by_place,
    _documents,
    _as_wished,
)
_RULES_FOR_IMAGES = _preferences, _chats, multiple_choice, _replies, classes, _replies_by_place, descriptions


def _rated(columns: Columns, picks: Picks) -> Iterator[Reading]:
    """Yields the readings of prompts with replies. A rating is never left out, or bad replies would be trained."""
    plain, used = Reading(TEXT_GENERATION, picks), Reading(TEXT_GENERATION, picks).names
    others = [each for each in columns.all if each.name not in used and each.role != Role.METADATA]
    replies = [each for each in columns.all if each.name in (picks.get("response"), picks.get("output"))]
    others = [each for each in others if not any(each.is_class and each.says_the_same_as(e) for e in replies)]
    labels = [each for each in others if each.role in (Role.LABEL, Role.SCORE) and each.is_class]
    # Topics are numbered only to be learned.
    labels += [each for each in others if words_in(each.name) == ["topic"] and each.is_class and not each.is_text]
    ratings = [each for each in others if all(rating_key({each.name: value}) for value in each.values)]
    ratings = ratings or [
        each
        for each in labels
        if each.role != Role.TOPIC and all(rating_key({"label": value}) for value in each.values)
    ]
    for rating in ratings[:1]:
        yield Reading(TEXT_GENERATION, {**picks, "label": rating.name}, "kto")
    # A `label` of 0 and 1 may as well say whether two texts go together.
    doubtful = [each for each in labels if each not in ratings or (each.role == Role.LABEL and each.is_number)]
    for label in doubtful if "messages" not in picks else ():
        yield from classified(columns, label)
    if not ratings:
        yield plain


def _judge(columns: Columns) -> Column | None:
    words = {"winner", "better", "preferred", "preference", "choice", "label", "safer"}
    return next((each for each in columns.all if words & {*words_in(each.name)} and each.is_short), None)
