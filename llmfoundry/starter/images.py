"""Finds the columns of a table that hold images, and what is to be said of an image that comes without a question."""

from collections.abc import Iterator

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.config.schema.task import TEXT_GENERATION
from llmfoundry.data.rows.images import holds_images, is_image_key
from llmfoundry.data.rows.keys import IMAGE_KEYS
from llmfoundry.data.rows.unused_keys import is_media
from llmfoundry.starter.names import Role
from llmfoundry.starter.picks import Columns, pick_reply, plainest
from llmfoundry.starter.reading import Picks, Reading, Wishes
from llmfoundry.starter.table import Column, Table


def pick_images(table: Table, wishes: Wishes) -> Picks:
    """A column such as `file_name` may only say where a text came from, so it counts if its files are there."""
    if picked := {key: names for key, names in wishes.columns.items() if key in IMAGE_KEYS}:
        return picked
    found = [each for each in table.columns if each.has_images and each.name not in Reading("", wishes.columns).names]
    if wishes.task not in (None, TEXT_GENERATION) or not found:
        return {}
    # Beside `image`, a column such as `image_url` or `mask` is not another image to show.
    named = plainest([each for each in found if is_image_key(each.name)])[:1]
    found = (
        named or [each for each in found if _is_there(each, table)] or [each for each in found if is_media(each.name)]
    )
    names = [each.name for each in found]
    return {"images": names} if names[1:] else {"image": names[0]} if names else {}


def descriptions(columns: Columns) -> Iterator[Reading]:
    """With no question, the image is the whole prompt. The reply is its caption or its class."""
    replies = columns.of(Role.REPLY) or columns.of(Role.LABEL) or columns.of(Role.TEXT, Role.SUMMARY)
    replies = replies or columns.of(Role.TOPIC, Role.TITLE, Role.UNKNOWN)
    if not columns.has_request:
        for reply in plainest(columns.own(replies)):
            # A list under `captions` has several that are right.
            is_several = reply.holds(list) and not reply.is_label_list
            yield Reading(TEXT_GENERATION, {"response": f"{reply.name}.0"} if is_several else pick_reply(reply, {}))


def _is_there(column: Column, table: Table) -> bool:
    return any(holds_images(row.get(column.name), row, FormatConfig()) for row in table.sample[:20])
