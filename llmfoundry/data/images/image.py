"""An image, which is known by its content, and its place in a message.

A parsed message has `IMAGE_MARK` in its `content` wherever an image stands, and has those `images` only if it has any.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import xxhash

from llmfoundry.data.images.pixels import decoded
from llmfoundry.data.images.places import WORKING_FOLDER, Lookup, content_of, located, watcher
from llmfoundry.utils.exceptions import BadImageError

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

IMAGE_MARK = "\ufdef"
PLACEHOLDER = "<image>"

_MOST_REMEMBERED = 2**12
_remembered: OrderedDict[object, tuple[str, tuple[int, int]]] = OrderedDict()
_known: ContextVar[Sequence[Image]] = ContextVar("known", default=())


@dataclass(frozen=True)
class Image:
    digest: str
    """32 hex digits, of the size and the pixels that a viewer shows. The file's name and format do not count."""

    size: tuple[int, int]
    """The width and the height."""

    source: str | bytes = field(compare=False, repr=False)
    """An absolute path, a URL in an object store, or the bytes of a file."""

    def __str__(self) -> str:
        return self.digest

    @property
    def token(self) -> int:
        """The negative id that stands in a sequence for each token of this image."""
        return ~(int(self.digest[:16], 16) >> 1)

    @property
    def name(self) -> str:
        return self.source if isinstance(self.source, str) else f"embedded image {self.digest[:8]}"

    def open(self) -> Pixels:
        """Returns the RGB pixels, upright and on white."""
        pixels = decoded(content_of(self.source), self.name)
        if _identity_of(pixels)[0] != self.digest:
            raise BadImageError(self.name, "has changed since its row was read", advice="Put it back, or start again.")
        return pixels


def read_image(written: object, lookup: Lookup = WORKING_FOLDER) -> Image:
    """Decodes a path, a URL, bytes, base64, a Pillow image or a cell of `datasets`, or raises `BadImageError`."""
    watcher.get()(None)
    if isinstance(written, Image):
        return written
    source, stamp = found = located(written, lookup)
    if known := next((each for each in _known.get() if each.source == source), None):
        return known
    # Several rows often ask about one image. `lru_cache` would keep the bytes of embedded ones alive.
    key = xxhash.xxh3_128_digest(source) if isinstance(source, bytes) else (source, stamp)
    identity = _remembered.pop(key, None)
    identity = _remembered[key] = identity or _identity_of(decoded(content_of(source), found.name))
    if len(_remembered) > _MOST_REMEMBERED:
        _remembered.popitem(last=False)
    return Image(*identity, source)


@contextmanager
def knowing(images: Sequence[Image]) -> Iterator[None]:
    """Lets a row be read again without decoding these images of it. `Image.open` notices if one has changed."""
    token = _known.set(images)
    try:
        yield
    finally:
        _known.reset(token)


def images_of(example: object) -> list[Image]:
    """Lists the images of any parsed example, in their order and with repeats. A pair has those of both its sides."""
    if messages := getattr(example, "messages", None):
        return [image for message in messages for image in message.get("images", ())]
    parts = vars(example).values() if dataclasses.is_dataclass(example) else ()
    return [image for part in parts for image in images_of(part)]


def shown(message: Mapping[str, Any]) -> str:
    """Returns a message's text, with `<image>` for each of its images."""
    return message["content"].replace(IMAGE_MARK, PLACEHOLDER) if "images" in message else message["content"]


def as_parts(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns a message's content as the parts that TRL and chat templates take. An image's part is bare."""
    texts = message["content"].split(IMAGE_MARK) if "images" in message else [message["content"]]
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})][1:]
    return [part for part in parts if part.get("text") != ""] or parts


def _identity_of(pixels: Pixels) -> tuple[str, tuple[int, int]]:
    digest = xxhash.xxh3_128(b"%d x %d" % pixels.size)
    digest.update(pixels.tobytes())
    return digest.hexdigest(), pixels.size
