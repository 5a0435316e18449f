"""Downloads each image on the web once. Runs read the copy, so a URL that changes or dies cannot affect them."""

import hashlib
import time
from pathlib import Path

from llmfoundry.data.images.pixels import MAX_BYTES, decoded, too_many_bytes
from llmfoundry.storage import folders
from llmfoundry.storage.location import reason_of
from llmfoundry.storage.locks import locked
from llmfoundry.utils.exceptions import BadImageError
from llmfoundry.utils.secrets import redact_urls

_MOST_SECONDS = 60.0


def downloaded(url: str) -> str:
    """Returns the path of the copy. It is named by a hash, since a URL may hold a secret."""
    copy = (folders.cache_folder() / "downloads" / hashlib.sha256(ascii(url).encode()).hexdigest()[:32]).absolute()
    try:
        if not copy.exists():
            _download(url, copy)
    except BadImageError as error:
        error.may_pass = True
        raise
    return str(copy)


def _download(url: str, copy: Path) -> None:
    name = redact_urls(url)
    try:
        with locked(copy.with_suffix(".lock"), waits=True):
            if not copy.exists():
                # A server may send a page about an error as if it were the image, and that must not be kept.
                decoded(content := _fetched(url, name), name)
                folders.write_whole(copy, content)
    except OSError as error:
        advice = "Set LLMFOUNDRY_CACHE to another folder."
        raise BadImageError(name, "cannot be stored in the cache", reason_of(error), advice) from None


def _fetched(url: str, name: str) -> bytes:
    import httpx

    content, deadline = bytearray(), time.monotonic() + _MOST_SECONDS
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=_MOST_SECONDS) as response:
            if not response.is_success:
                raise httpx.HTTPError(f"the server answers {response.status_code}")
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > MAX_BYTES:
                    raise too_many_bytes(name)
                if time.monotonic() > deadline:
                    raise httpx.HTTPError(f"it takes over {_MOST_SECONDS:g} seconds")
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise BadImageError(name, "cannot be downloaded", redact_urls(reason_of(error))) from None
    return bytes(content)
