"""Finds the bytes of an image, which a row may hold itself, or name by a path or a URL."""

import base64
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

from llmfoundry.data.images.downloads import downloaded
from llmfoundry.data.images.pixels import IN_ROW, MAX_BYTES, encoded, is_pillow, opener_of, too_many_bytes
from llmfoundry.storage.location import Url, is_url, reason_of
from llmfoundry.utils.exceptions import BadImageError, UserError
from llmfoundry.utils.secrets import redact_urls

# The keys under which a content part or a cell holds its image. The image's own bytes come first.
HOLDERS = "bytes", "base64", "data", "image", "image_url", "source", "path", "url", "file_uri", "fileUri"
_WEB = re.compile("https?://", re.IGNORECASE)
_BASE64 = re.compile(r"[\w+/\s-]{32,}={0,2}\s*", re.ASCII)
# A longer text is more likely to be damaged base64, which no message should quote.
_LONGEST_PATH = 255
watcher: ContextVar[Callable[[str | None], object]] = ContextVar("watcher", default=lambda file: None)


@dataclass(frozen=True)
class Lookup:
    """Where the images of a row may be."""

    folders: tuple[str, ...] = (".",)
    """Where a relative path may start."""

    may_fetch: bool = False
    """Whether a URL outside those folders is fetched."""


WORKING_FOLDER = Lookup()


@dataclass(frozen=True)
class ImageCell:
    """The bytes or the path of what the user's own code sees as a Pillow image, such as a cell of `datasets.Image`."""

    written: bytes | str


@contextmanager
def watching(note: Callable[[str | None], object]) -> Iterator[None]:
    """Calls `note` with None before any image is read, and with each file before it is looked for."""
    token = watcher.set(note)
    try:
        yield
    finally:
        watcher.reset(token)


class Located(NamedTuple):
    source: str | bytes
    """An absolute path, a URL in an object store, or the bytes of a file."""

    stamp: str | None = None

    @property
    def name(self) -> str:
        return self.source if isinstance(self.source, str) else IN_ROW


def located(written: object, lookup: Lookup) -> Located:
    if isinstance(written, ImageCell):
        return located(written.written, lookup)
    if isinstance(written, Mapping) and (key := next((key for key in HOLDERS if written.get(key)), None)):
        return located(written[key], lookup)
    if isinstance(written, bytes | bytearray | memoryview):
        return Located(bytes(written))
    if is_pillow(written):
        return Located(encoded(written))
    if not isinstance(written, str | os.PathLike):
        raise BadImageError(IN_ROW, "must be a path, bytes, base64 or a Pillow image", type(written).__name__)
    if (content := from_base64(text := str(written).strip())) is not None:
        return Located(content)
    return _at_url(text, lookup) if is_url(text) else _at_path(text, lookup)


def stamp_of(file: str) -> str | None:
    """Returns a text that changes whenever a file does, on a disk or in a store, or None if there is no such file."""
    with suppress(OSError, ValueError, UserError):
        if is_url(file):
            return Url(file).stamp()
        status = Path(file).stat()
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return None


def content_of(source: str | bytes) -> bytes:
    if isinstance(source, bytes):
        return source
    try:
        file = Url(source) if is_url(source) else Path(source)
        # Reading a pipe or a device might never end.
        if isinstance(file, Path) and not stat.S_ISREG(file.stat().st_mode):
            raise BadImageError(source, "is a folder or a device, and not a file")
        if (file.size() if isinstance(file, Url) else file.stat().st_size) > MAX_BYTES:
            raise too_many_bytes(source)
        return file.read_bytes()
    except OSError as error:
        raise BadImageError(source, "cannot be read", reason_of(error)) from None


def from_base64(text: str) -> bytes | None:
    """Returns None for what may be a path. Base64 has no dot, but a path need not have one either."""
    is_data_url = text[:5].lower() == "data:" and "," in text
    if not (is_data_url or _BASE64.fullmatch(text)):
        return None
    content = b""
    with suppress(ValueError):
        content = base64.b64decode(f"{text.partition(',')[2] if is_data_url else text}==", altchars="-_")
    return content if is_data_url or len(text) > _LONGEST_PATH or opener_of(content) else None


def _at_url(url: str, lookup: Lookup) -> Located:
    name = redact_urls(url)
    if not (lookup.may_fetch or any(url.startswith(f"{folder}/") for folder in lookup.folders)):
        advice = "To download the images that rows name, set dataset.fetch_images: true."
        raise BadImageError(name, "is at a URL", advice=advice)
    if name != url and not _WEB.match(url):
        raise BadImageError(name, "has a secret in its URL", advice="Give the store's credentials in the environment.")
    if not (found := _one_among([url])):
        raise BadImageError(name, "is missing", advice="If it is there, check the store's credentials.")
    return found


def _at_path(written: str, lookup: Lookup) -> Located:
    path = unquote(written.removeprefix("file://")) if written.startswith("file://") else written
    path = os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises for an unknown user
    # The rows may have been written on macOS, which composes accents differently, or on Windows.
    for spelling in dict.fromkeys([path, normalize("NFC", path), normalize("NFD", path), path.replace("\\", "/")]):
        if found := _one_among([*dict.fromkeys(_within(folder, spelling) for folder in lookup.folders)]):
            return found
    advice = "" if Path(path).is_absolute() else "If its path starts at another folder, set dataset.image_folder."
    if len(path) > _LONGEST_PATH:
        raise BadImageError(IN_ROW, "is neither base64 nor the path of a file", f"{len(path):,} characters")
    raise BadImageError(redact_urls(_within(lookup.folders[0], path)), "is missing", advice=advice)


def _one_among(places: list[str]) -> Located | None:
    found: list[Located] = []
    for place in places:
        if _WEB.match(place):
            # Only a download would tell whether the image is on the web too.
            return next(iter(found), None) or _one_among([downloaded(place)])
        watcher.get()(place)
        if stamp := stamp_of(place):
            found.append(Located(place, stamp))
    if found[1:] and len({os.path.realpath(each.source) for each in found}) > 1:
        advice = "Remove one, or set dataset.image_folder to the data file's own folder."
        raise BadImageError(found[0].name, "is both in dataset.image_folder and beside its data file", advice=advice)
    return next(iter(found), None)


def _within(folder: str, path: str) -> str:
    if not is_url(folder) or Path(path).is_absolute():
        return str(Path(folder, path).absolute())
    # No `..` leads to another host or bucket.
    scheme, _, host, *inside = folder.split("/")
    return f"{scheme}//{host}{os.path.normpath(Path('/', *inside, path))}"
