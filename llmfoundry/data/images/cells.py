"""The images in a row's cells, on their way between the user's code, the readers and a file of stored rows.

Rows hold encoded images, which are small, and can be hashed and sent to workers. Only the user's code sees Pillow's.
"""

import base64
import json
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from llmfoundry.data.images.pixels import SUFFIXES, encoded, is_pillow, opened
from llmfoundry.data.images.places import ImageCell, Lookup, content_of, located

_FOLDER, _ROW, _BYTES, _IMAGE = (f"llmfoundry:{name}" for name in ("folder", "row", "bytes", "image"))
_NEEDS_PACKING = re.compile(rf'"{_BYTES}"|"{_IMAGE}"|({"|".join(map(re.escape, SUFFIXES))})\\?"', re.IGNORECASE)


def as_image_cells(cell: Any) -> Any:
    """Marks the images in a column that `datasets` would decode."""

    def marked(value: Any) -> Any:
        is_image = isinstance(value, dict) and value and value.keys() <= {"bytes", "path"}
        return ImageCell(value.get("bytes") or value.get("path", b"")) if is_image else value

    return _mapped(cell, marked)


def with_pillow(row: Any, lookup: Lookup) -> Any:
    """Returns the row with Pillow images, as `datasets` gives them. Most are decoded only when they are used."""

    def as_pillow(value: Any) -> Any:
        if not isinstance(value, ImageCell):
            return value
        from PIL.ImageOps import exif_transpose

        found = located(value, lookup)
        image = opened(content_of(found.source), found.name)
        return exif_transpose(image) if "exif" in image.info else image

    return _mapped(row, as_pillow)


def without_pillow(row: Any) -> Any:
    return _mapped(row, lambda value: ImageCell(encoded(value)) if is_pillow(value) else value)


def packed(row: Any, folder: str | None, plain: Callable[[Any], Any]) -> str:
    """Returns a row as one line of JSON, which keeps its images and the folder at which their paths start.

    `plain` converts the other values that JSON does not have.
    """

    def as_json(value: Any) -> Any:
        if is_pillow(value) or isinstance(value, ImageCell):
            return {_IMAGE: value.written if isinstance(value, ImageCell) else encoded(value)}
        if not isinstance(value, bytes | bytearray):
            return plain(value)
        with suppress(UnicodeDecodeError):
            if b"\0" not in value:
                return value.decode()
        return {_BYTES: base64.b64encode(value).decode()}

    line = json.dumps(row, default=as_json)
    if not (folder or _NEEDS_PACKING.search(line)):
        return line
    return f'{{"{_FOLDER}": {json.dumps(folder or str(Path.cwd()))}, "{_ROW}": {line}}}'


def unpacked(stored: Any) -> tuple[Any, str | None]:
    """Returns the row and the folder in the JSON that `packed` has written."""

    def restored(value: Any) -> Any:
        if isinstance(value, dict) and _IMAGE in value:
            return ImageCell(restored(value[_IMAGE]))
        return base64.b64decode(value[_BYTES]) if isinstance(value, dict) and _BYTES in value else value

    is_packed = isinstance(stored, dict) and _ROW in stored
    return (_mapped(stored[_ROW], restored), stored[_FOLDER]) if is_packed else (stored, None)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Lets `change` replace each value in nested cells. Only what holds a replaced value is copied."""
    if isinstance(value, str) or not isinstance(value := change(value), dict | list | tuple):
        return value
    old = [*value.values()] if isinstance(value, dict) else value
    # Lists of token ids are long, and hold no images.
    is_numbers = isinstance(value, list) and value and isinstance(value[0], int)
    if is_numbers or all(map(operator.is_, old, new := [_mapped(item, change) for item in old])):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else new
