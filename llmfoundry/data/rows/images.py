"""Finds the images beside a row's messages, and puts each where the row says that it stands."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from llmfoundry.config.schema.data import DatasetConfig, FormatConfig, names_in
from llmfoundry.data.images.image import IMAGE_MARK, PLACEHOLDER, Image, read_image
from llmfoundry.data.images.pixels import SUFFIXES, opener_of
from llmfoundry.data.images.places import ImageCell, Lookup, located
from llmfoundry.data.readers.cells import decode_cell_if_possible
from llmfoundry.data.readers.reader import folder_of
from llmfoundry.data.rows.examples import Chat, Message
from llmfoundry.data.rows.keys import IMAGE_KEYS, Columns, is_empty, is_placeholder, snake_case
from llmfoundry.utils.exceptions import BadImageError, InvalidConversationError

_IMAGE_KEY = re.compile(r"(input_)?images?(_(url|path|file|data|bytes)s?)?")
_ASKING = {"prompt", "instruction", "messages", "conversations", "chosen"}
# A data URL, and the base64 of a JPEG, a PNG, a GIF and a WebP.
_ENCODED = "data:image/", "/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR"


@lru_cache(maxsize=4096)
def is_image_key(key: object) -> bool:
    return bool(_IMAGE_KEY.fullmatch(snake_case(key)))


def image_key(row: Mapping[str, Any]) -> str | None:
    """Returns the key that holds the images of a row or a message. `image_url` may only say where `image` is from."""
    keys = [key for key in row if is_image_key(key) and listed_images(row[key])]
    return min(keys, key=lambda key: snake_case(key) not in IMAGE_KEYS) if keys else None


def image_columns(row: Mapping[str, Any], config: FormatConfig) -> list[str]:
    """Returns the row's own names of the columns that are read as its images, in that order, even if blank."""
    if columns := columns_with_images(row, config):
        picked = dict.fromkeys(map(snake_case, image_names_in(columns)))
        return [key for name in picked for key in row if snake_case(key) == name]
    ignored = {*map(snake_case, config.keys_outside_the_example)}
    keys = [key for key in row if is_image_key(key) and snake_case(key) not in ignored]
    return sorted(keys, key=lambda key: snake_case(key) not in IMAGE_KEYS)


def image_names_in(columns: Columns) -> list[str]:
    return names_in({key: picked for key, picked in columns.items() if is_image_key(key)})


def columns_with_images(row: Mapping[str, Any], config: FormatConfig) -> Columns | None:
    """Returns `dataset.columns`, with the row's column of images if they pick a prompt and leave that out."""
    columns = config.columns
    if not (columns and any(map(is_image_key, row)) and columns.keys() & _ASKING) or columns.keys() & IMAGE_KEYS:
        return columns
    named = {*map(snake_case, [*names_in(columns), *config.keys_outside_the_example])}
    key = image_key({key: value for key, value in row.items() if snake_case(key) not in named})
    return {**columns, key: key} if key and "*" not in (config.ignore_keys or ()) else columns


def listed_images(cell: Any) -> list[Any]:
    """Returns what a cell says of each of its images. It may hold one, or lists of them."""
    cell = decode_cell_if_possible(cell)
    if isinstance(cell, list | tuple):
        return [image for each in cell for image in listed_images(each)]
    is_blank = not any(cell.values()) if isinstance(cell, dict) else isinstance(cell, str) and not cell.strip()
    return [] if is_blank or is_empty(cell) or is_placeholder(cell) else [cell]


def looks_like_an_image(cell: Any) -> bool:
    return any(
        each.lower().endswith(SUFFIXES) or each.startswith(_ENCODED)
        if isinstance(each, str)
        else isinstance(each, bytes | ImageCell) or (isinstance(each, dict) and "bytes" in each)
        for each in listed_images(cell)
    )


def holds_images(cell: Any, row: object, config: FormatConfig) -> bool:
    """Whether a cell has images, or names files that are there. Nothing is decoded or downloaded."""
    if not looks_like_an_image(cell):
        return False
    try:
        source, _ = located(listed_images(cell)[0], replace(lookup_for(row, config), may_fetch=False))
    except BadImageError:
        return False
    return isinstance(source, str) or bool(opener_of(source))


def lookup_for(row: object, config: FormatConfig) -> Lookup:
    folders = (each.rstrip("/") or "/" for each in (config.image_folder, folder_of(row) or ".") if each)
    return Lookup(tuple(map(os.path.expanduser, folders)), config.fetch_images)


def read_images(written: Sequence[Any], row: object, config: FormatConfig) -> list[Image]:
    if written and isinstance(config, DatasetConfig) and config.root_dir:
        raise InvalidConversationError(
            "The row has an image, and the chunked loader does not read those. Name the rows' files in dataset.path."
        )
    return [read_image(each, lookup_for(row, config)) for each in written]


def with_images(chat: Chat, images: Sequence[Image]) -> Chat:
    """Gives a chat the images of its row, and checks that each place has one and each has a place."""
    messages = placed(chat.messages, images)
    for number, message in enumerate(messages, start=1):
        if "images" in message and message["role"] == "assistant":
            raise InvalidConversationError(
                f"Message {number} has an image, and is from the assistant, who writes only text. Move the image."
            )
        if message["content"].count(IMAGE_MARK) != len(message.get("images", ())):
            raise InvalidConversationError(f"A row with images cannot hold U+{ord(IMAGE_MARK):X}. Remove it.")
    return replace(chat, messages=messages)


def placed(messages: list[Message], images: Sequence[Image]) -> list[Message]:
    """The images take the places of bare parts, or else of `<image>`, or else go before the user's first words.

    In a message's `images`, None stands for a bare part.
    """
    held = [image for message in messages for image in message.get("images", ())]
    if None in held:
        _check_count(len(images), held.count(None), "image part", " without an image")
    elif not images or [*images] == held:
        return messages
    elif held:
        raise InvalidConversationError(
            "The row has images both in its messages and beside them. Keep them in one place."
        )
    else:
        messages = _with_places(messages, len(images))
    coming = iter(images)
    return [
        {**message, "images": tuple(image or next(coming) for image in message["images"])}
        if "images" in message
        else message
        for message in messages
    ]


def _with_places(messages: list[Message], count: int) -> list[Message]:
    places = [each["content"].count(PLACEHOLDER) for each in messages]
    asked = [0 if each["role"] == "assistant" else found for each, found in zip(messages, places, strict=True)]
    if not any(places):
        first = next((number for number, each in enumerate(messages) if each["role"] == "user"), 0)
        opened = {**messages[first], "content": IMAGE_MARK * count + messages[first]["content"]}
        return [*messages[:first], {**opened, "images": (None,) * count}, *messages[first + 1 :]]
    # A reply may quote the placeholder.
    places = asked if sum(asked) == count else places
    _check_count(count, sum(places), f"{PLACEHOLDER} placeholder")
    return [
        {**each, "content": each["content"].replace(PLACEHOLDER, IMAGE_MARK), "images": (None,) * found}
        if found
        else each
        for each, found in zip(messages, places, strict=True)
    ]


def _check_count(images: int, places: int, place: str, which: str = "") -> None:
    if images != places:
        error = InvalidConversationError(
            f"The row has {images} image{'s' * (images != 1)} for {places} {place}{'s' * (places != 1)}{which}. "
            "Give it one for each."
        )
        error.kind = "The images and their places differ in number"
        raise error
