"""Decides what happens to the keys of a row that its example does not use.

No key vanishes. Unless the user has named it in `ignore_keys`, it is left out and reported, or the row is refused.
"""

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from llmfoundry.config.schema.data import FormatConfig, names_in
from llmfoundry.data.images.image import Image
from llmfoundry.data.readers.cells import decode_cell_if_possible
from llmfoundry.data.readers.files import TRAIN, split_named_in
from llmfoundry.data.rows.images import (
    columns_with_images,
    holds_images,
    image_names_in,
    is_image_key,
    listed_images,
    looks_like_an_image,
    read_images,
)
from llmfoundry.data.rows.keys import (
    IMAGE_KEYS,
    Columns,
    as_row,
    is_empty,
    is_good,
    is_placeholder,
    is_preference_key,
    normalize_keys,
    rating_key,
    snake_case,
    truth_of,
    without_keys,
)
from llmfoundry.utils import exceptions as errors
from llmfoundry.utils.words import length_in_words

ALL_OTHERS = "*"
"""In `ignore_keys`, this stands for each key that is left out anyway, which is then not checked."""


def _one_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns.split()))


# These say where a row came from or how it was requested, and nothing about what it teaches.
_BOOKKEEPING = _one_of(
    r"""(.+_)?(id|uid|uuid|guid|idx|index|hash|url|timestamp|metadata|category|language|source|version)
    _*index_level_\d+_* unnamed:_\d+(\.\d+)? column_1 (row|line)(_number)? no number key meta info extra_info provenance
    sources? source_(name|file|dataset) origin _?(data_?set|subset)(_name)? file(_?name|_?path)? path link title name
    author annotator license categories subcategory topics? subject domain task(_name|_type)? type tags? difficulty
    level lang locale date time created updated (created|updated|modified)_(at|by|on) notes? comments? length
    (num|n)_(tokens|turns) (token|word|turn)_count model(_name)? generator temperature top_p top_k seed stream
    max_(completion_|output_|new_)?tokens stop(_reason|_sequences?)? finish_reason usage logprobs tool_choice
    (generation|inference)_config safety_settings cache_control annotations citations status artifact example
    remarks? turns? split tool_name (.+_)?moderation redacted"""
)
# A key with one of these words may be part of the example, or say whether to train on it. Error messages never advise
# leaving such a key out.
_MEANINGFUL_WORD = _one_of(
    """context history system instruction prompt input output question query answer response completion text content
    message conversation document passage reasoning thinking thought rationale explanation solution cot tool
    function call choice option target summary label score rating reward feedback quality verdict vote weight split
    channel recipient"""
)
_MEDIA = _one_of(r"(input_)?(image|video|audio)s?(_(url|path|file|data|bytes)s?)? pixel_values (inline|file)_data")
_LOSS_MASK = _one_of(r"mask(s|ed)? (step_)?loss(_masks?|_scale|_weights?)? train(ing|able)?(_details?|_on_.+)?")
_SPLIT = _one_of(r"(data_?(set)?_)?split(_name)? set partition")
_EVALUATED = _one_of(r"is_(test|eval) (is_)?(hold|held)_?out")
_KEPT = _one_of(r"(sample|example|row)_weight (is_)?(keep|included?|enabled|chosen) is_train(ing)? (use_)?for_training")
_DROPPED = _one_of(r"(is_)?(skip(ped)?|excluded?|ignored?|deleted|drop(ped)?|discard(ed)?|rejected) do_not_train")
# The keys that hold a part of the prompt, and the name under which `columns` picks each.
_PROMPT_PARTS = {
    **dict.fromkeys(("system", "system_prompt", "system_message", "system_instruction", "instruction"), "system"),
    **dict.fromkeys(("tools", "functions"), "tools"),
    **dict.fromkeys(("history", "chat_history"), "history"),
    **dict.fromkeys(("input", "context"), "input"),
}
_AS_ALPACA = {"prompt": "instruction", "response": "output", "completion": "output"}
_REQUESTS = {"prompt", "instruction"}
_CONVERSATIONS = {"messages", "conversations", "chosen"}
_REPLIES = {"response", "completion", "output", "summary", "target", *_CONVERSATIONS}


class UnseenImages(str):
    """Describes a key that is left out although it holds images. A row that has no other image is refused for it."""

    refusal: str


class ExtraKeys:
    """Refuses or leaves out each key of a row that its example does not use, and collects those that are left out."""

    def __init__(self, config: FormatConfig, row: object = None) -> None:
        self._config, self._row = config, row
        self._ignored = config.ignore_keys or []
        self.left_out: list[str] = []

    def images_in(self, cell: Any, key: str | None = None) -> list[Image]:
        """Reads the images of a part, or those under `key`. Their paths start at the folder of the row's file."""
        try:
            return read_images(listed_images(cell), self._row, self._config)
        except errors.BadImageError as error:
            if key and (self._config.columns or {}).keys().isdisjoint(IMAGE_KEYS):
                error.error += f" To train without {key!r}, {self._how_to_ignore([key])}."
            raise

    def unnamed(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns `values` without the keys that `ignore_keys` names, or that have another use."""
        return without_keys(values, self._config.keys_outside_the_example)

    def leave_out(self, values: Mapping[str, Any], within: str = "") -> None:
        for key, value in self.unnamed(values).items():
            if not is_empty(value) and (name := f"{key!r} in {within}" if within else repr(key)) not in self.left_out:
                self.left_out.append(self._unseen(name, key) if not within and self._holds_images(value) else name)

    def settle_row(self, extra: Mapping[str, Any], all_keys: Iterable[str]) -> None:
        if reason := self._reason_to_refuse(extra):
            if key := next((key for key in extra if snake_case(key).endswith("weight")), None):
                reason += f" To weight the rows by {key!r}, set dataset.weight_column: {_as_yaml(key)}."
            if key := next((key for key in extra if looks_like_an_image(extra[key])), None):
                reason += f" To show it the images in {key!r}, name that key 'image', or pick it so in dataset.columns."
            raise errors.UnknownExampleTypeError(all_keys, reason)
        self.leave_out(extra)

    def settle_message(self, extra: Mapping[str, Any], all_keys: Iterable[str]) -> None:
        if not (extra := self.unnamed(extra)):
            return
        self.refuse_ratings(extra, all_keys)
        if reason := self._reason_to_refuse(extra):
            raise errors.IncorrectMessageKeyQuantityError(list(all_keys), reason)
        self.leave_out(extra, "a message")

    def settle_part(self, extra: Mapping[str, Any]) -> None:
        self.refuse_media_and_masks(self.unnamed(extra))
        self.leave_out(extra, "a content part")

    def settle_unpicked(self, written: object, columns: Columns) -> None:
        """Leaves out the keys that `columns` does not pick, unless the row would be trained wrongly without one."""
        if columns is self._config.columns:
            columns = columns_with_images(as_row(written), self._config) or columns
        picked = frozenset(names_in(columns))
        row = normalize_keys(as_row(written), picked)
        used = picked.union(self._config.scored_columns or ())
        others = self.unnamed({key: value for key, value in row.items() if key not in used and not is_empty(value)})
        # A row of text may lack the column of images. A misspelled name must not turn every row into one.
        names = [] if ALL_OTHERS in self._ignored else image_names_in(columns)
        if names and row.keys().isdisjoint(names) and any(map(looks_like_an_image, others.values())):
            raise errors.MissingColumnError(names[0], row)
        if ALL_OTHERS not in self._ignored and any(map(is_guarded, others)):
            # Web corpora link to each page's illustration, and the page's text is whole without it.
            links = [key for key in others if "text" in columns and snake_case(key).endswith(("_url", "_urls"))]
            self.refuse_media_and_masks(without_keys(others, links))
            self._refuse_exclusions(others)
            if columns.keys() & _REPLIES and "label" not in columns:
                self._refuse_bad_replies(others, row, picked)
            self._refuse_prompt_parts(others, row, columns)
        self.leave_out(others)

    def refuse_media_and_masks(self, extra: Mapping[str, Any]) -> None:
        for key, value in extra.items():
            if not is_guarded(key) or is_empty(value):
                continue
            if is_image_key(key) and listed_images(value):
                raise self._refusal(
                    key,
                    "holds images that would not be seen. Images are read for text generation, beside a prompt or "
                    "messages, and from one column unless dataset.columns lists several under images. For captions, "
                    f"set dataset.columns: {_as_yaml({'image': key, 'response': 'text'})}",
                )
            if is_media(key) and not (is_image_key(key) or is_placeholder(value)):
                raise self._refusal(
                    key,
                    "holds audio, video or other media, and training on those is not offered. The text alone would "
                    "teach replies about what the model cannot perceive, so remove such rows",
                )
            if _is_loss_mask(snake_case(key), value):
                raise self._refusal(
                    key,
                    "seems to say what is trained, in a form that is not read here. Remove the rows that are not to "
                    "be trained, or give each such reply in 'messages' a 'weight' of 0, and then remove the key",
                )

    def refuse_ratings(self, extra: Mapping[str, Any], all_keys: Iterable[str]) -> None:
        if key := rating_key(extra):
            raise errors.PreferenceDataError(
                all_keys,
                f"{key!r} rates the reply. To learn from the ratings, set objective: kto. To train on the good replies "
                f"alone, remove the other rows and then the key. If it is no rating, {self._how_to_ignore([key])}.",
            )

    def _refuse_bad_replies(self, others: Mapping[str, Any], row: Mapping[str, Any], picked: Iterable[str]) -> None:
        for key, value in others.items():
            is_bad = rating_key({key: value}) and not is_good(value)
            # Beside a reply in `label_text` or `label_name`, `label` is the number of a class.
            if is_bad and not any(snake_case(name).startswith(f"{snake_case(key)}_") for name in picked):
                raise errors.PreferenceDataError(
                    row,
                    f"{key!r} rates the reply as bad. To learn from the ratings, add label: {key} to dataset.columns "
                    "and set objective: kto. To train on the good replies alone, set dataset.on_bad_rows: skip. If it "
                    f"is no rating, {self._how_to_ignore([key])}.",
                )

    def _refuse_prompt_parts(self, others: Iterable[str], row: Mapping[str, Any], columns: Columns) -> None:
        wider = with_prompt_parts(columns, row, others)
        for part, key in wider.items():
            if isinstance(key, str) and key not in names_in(columns):
                advice = f"To train with it, set dataset.columns: {_as_yaml(wider)}"
                if part == "input" and self._config.prompt_template:
                    advice += ", with {{ input }} in dataset.prompt_template"
                raise self._refusal(key, f"seems to be part of the prompt, and is not picked. {advice}")

    def _refuse_exclusions(self, extra: Mapping[str, Any]) -> None:
        advice = "To train on the other rows, set dataset.on_bad_rows: skip"
        for key, value in extra.items():
            if not is_guarded(key):
                continue
            name, truth = snake_case(key), truth_of(value)
            if (truth is False and _KEPT.fullmatch(name)) or (truth and _DROPPED.fullmatch(name)):
                raise self._refusal(key, f"seems to say that the row is not to be trained. {advice}")
            names_a_split = _SPLIT.fullmatch(name) and split_named_in(str(value)) not in (TRAIN, None)
            if (names_a_split or (truth and _EVALUATED.fullmatch(name))) and not self._config.is_evaluated:
                raise self._refusal(key, f"marks the row as validation or test data. {advice}")

    def _reason_to_refuse(self, extra: Mapping[str, Any]) -> str | None:
        self.refuse_media_and_masks(extra)
        if not (self._config.ignore_extra_keys and ALL_OTHERS in self._ignored):
            self._refuse_exclusions(extra)
        if self._config.ignore_extra_keys:
            return None
        unknown = {key: value for key, value in extra.items() if not (is_empty(value) or is_bookkeeping(key))}
        if meaningful := [key for key, value in unknown.items() if _may_be_meaningful(key, value)]:
            return (
                f"Nothing would be trained from {errors.listed(meaningful)}, which may change what the row means. "
                "Move what the model should see into the prompt or the reply, remove the rows that it should not "
                f"learn, and then {self._how_to_ignore(meaningful)}."
            )
        if refused := extra if self._config.refuses_bookkeeping_keys else unknown:
            return (
                f"Nothing would be trained from {errors.listed(refused)}. If the model has no need of that, set "
                "dataset.ignore_extra_keys: true."
            )
        return None

    def _holds_images(self, value: Any) -> bool:
        return ALL_OTHERS not in self._ignored and holds_images(value, self._row, self._config)

    def _unseen(self, name: str, key: str) -> UnseenImages:
        unseen, advice = UnseenImages(name), f"rename it to 'image', or add image: {key} to dataset.columns"
        unseen.refusal = self._refusal(key, f"holds images that the model would not see. To show them, {advice}").error
        return unseen

    def _refusal(self, key: str, reason: str) -> errors.UserError:
        return errors.InvalidConversationError(
            f"The key {key!r} {reason}. If the key does not matter, {self._how_to_ignore([key])}."
        )

    def _how_to_ignore(self, keys: list[str]) -> str:
        return f"set dataset.ignore_keys: {_as_yaml([*self._ignored, *keys])}"


def unpicked_keys(written: object, config: FormatConfig, columns: Columns) -> list[str]:
    """Checks and describes the keys of a row that `columns` leaves out."""
    extras = ExtraKeys(config)
    extras.settle_unpicked(written, columns)
    return extras.left_out


def with_prompt_parts(columns: Columns, row: Mapping[str, Any], others: Iterable[str]) -> Columns:
    """Returns `columns` with those of the row's `others` that belong to the prompt, and are not in it already."""
    if not columns.keys() & (_REQUESTS | _CONVERSATIONS):
        return columns
    for key in others:
        part = _PROMPT_PARTS.get(snake_case(key))
        if not part or part in columns or isinstance(row[key], int | float) or is_placeholder(row[key]):
            continue
        if _is_within(row[key], [row.get(name) for name in names_in(columns)]):
            continue
        if part != "input":
            columns = {**columns, part: key}
        elif columns.keys() & _REQUESTS:
            columns = {**{_AS_ALPACA.get(ours, ours): name for ours, name in columns.items()}, part: key}
    return columns


def is_media(key: str) -> bool:
    return bool(_MEDIA.fullmatch(snake_case(key)))


def is_bookkeeping(key: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(snake_case(key)))


@lru_cache(maxsize=4096)
def is_guarded(key: str) -> bool:
    """Whether any value under this key could make a row bad. Most keys need no closer look."""
    name, patterns = snake_case(key), (_MEDIA, _LOSS_MASK, _SPLIT, _EVALUATED, _KEPT, _DROPPED)
    is_listed = name in ("weight", *_PROMPT_PARTS) or is_preference_key(key)
    return is_listed or any(pattern.fullmatch(name) for pattern in patterns)


def _is_loss_mask(name: str, value: Any) -> bool:
    truth = truth_of(value)
    if name == "weight":
        return truth is False
    if name == "masked":
        return truth is not False
    is_switched_on = truth and "mask" not in name
    is_measurement = name == "loss" and re.fullmatch(r"\d+\.\d+(e-\d+)?", str(value))
    return bool(_LOSS_MASK.fullmatch(name)) and not (is_switched_on or is_measurement)


def _is_within(value: Any, cells: list[Any]) -> bool:
    """Whether a value is a text that one of the cells holds too, at any depth."""
    texts = json.dumps([*map(decode_cell_if_possible, cells), *cells], default=str)
    return isinstance(value, str) and json.dumps(value.strip())[1:-1] in texts


def _may_be_meaningful(key: str, value: Any) -> bool:
    """Guesses whether an unknown key matters: a flag may rate the row, and a sentence or list may be prompt text."""
    if isinstance(value, str):
        is_telling = length_in_words(value) > 3 or value.lower() in ("true", "false")
    else:
        is_telling = isinstance(value, bool | list)
    words = (word.rstrip("s0123456789") for word in snake_case(key).split("_"))
    return is_telling or any(map(_MEANINGFUL_WORD.fullmatch, words))


def _as_yaml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
