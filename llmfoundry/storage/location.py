"""Files and folders in an object store, through fsspec. `Url` has the parts of `Path`'s interface that apply there.

Every call is retried with back-off, and raises `OSError` if it still fails. Credentials come from the usual chain of
the store's own library, and never pass through here.
"""

from __future__ import annotations

import errno
import hashlib
import io
import operator
import os
import random
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, TypeVar

from llmfoundry.storage import folders
from llmfoundry.utils.exceptions import InputFileError
from llmfoundry.utils.extras import require_for
from llmfoundry.utils.secrets import redact_urls
from llmfoundry.utils.terminal import show

if TYPE_CHECKING:
    from tenacity import RetryCallState, Retrying

T = TypeVar("T")

RETRY_SECONDS = 10.0
OUTAGE_SECONDS = 600.0

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_BUFFER_BYTES = 2**16
_PACKAGES = {
    "s3": "s3fs",
    "s3a": "s3fs",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "az": "adlfs",
    "abfs": "adlfs",
    "abfss": "adlfs",
}
_FINAL_ERRORS = FileNotFoundError, FileExistsError, PermissionError


@dataclass(frozen=True)
class Url:
    text: str
    is_patient: bool = field(default=False, compare=False)
    """Whether a call waits out an outage, as one must that a run cannot go on without."""

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> Url:
        return replace(self, text=f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> Url:
        return replace(self, text=self.text.rpartition("/")[0]) if self.text.count("/") > 2 else self

    @property
    def local_folder(self) -> Path:
        """Where this machine keeps the files that are on their way to or from this folder."""
        return folders.cache_folder() / "stores" / hashlib.sha256(self.text.encode()).hexdigest()[:16]

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def patiently(self) -> Url:
        return replace(self, is_patient=True)

    def resolve(self) -> Url:
        return self

    def exists(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self._call(lambda system, path: system.info(path)))
        return False

    def size(self) -> int:
        return self._call(lambda system, path: system.info(path)["size"])

    def stamp(self) -> str:
        """Returns a text that changes whenever the file does."""
        info = {key.lower(): value for key, value in self._call(lambda system, path: system.info(path)).items()}
        return str(info.get("etag") or [info.get(key) for key in ("size", "blob_id", "mtime", "created")])

    def sizes(self) -> dict[str, int]:
        """Returns the size of each file in this folder and below it, by its relative path."""

        def find(system: Any, path: str) -> dict[str, int]:
            found, prefix = system.find(path, detail=True), f"{path.rstrip('/')}/"
            # Some tools create an empty object for each folder.
            inside = (name for name in found if name.startswith(prefix) and not name.endswith("/"))
            return {name.removeprefix(prefix): found[name]["size"] for name in inside}

        with suppress(FileNotFoundError):
            return self._call(find)
        return {}

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        return self._call(lambda system, path: system.cat_file(path, start=start, end=stop))

    def open(self, mode: Literal["rb"] = "rb") -> IO[bytes]:
        """Opens the file for reading. Each read fetches little more than the range that it asks for."""
        from fsspec.spec import AbstractBufferedFile

        file = AbstractBufferedFile(*self._file_system(), mode, cache_type="none", size=self.size())
        # Its own reads would not be retried, and its `readline` takes no limit.
        file.cache.fetcher = self.read_bytes
        return io.BufferedReader(file, _BUFFER_BYTES)

    def write_bytes(self, content: bytes, is_exclusive: bool = False) -> None:
        """Writes the file atomically. If it `is_exclusive`, an existing file raises `FileExistsError`."""
        mode = "create" if is_exclusive else "overwrite"
        self._call(lambda system, path: system.pipe_file(path, content, mode=mode))

    def upload(self, file: Path) -> None:
        self._call(lambda system, path: system.put_file(str(file), path))

    def download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        # Other ranks of the node may be fetching the same file.
        partial = file.with_name(f".{uuid.uuid4().hex}.partial")
        self._call(lambda system, path: system.get_file(path, str(partial)))
        partial.replace(file)

    def download_folder(self, folder: Path, is_wanted: Callable[[str], object] = bool) -> None:
        # A key may have `..` in it, which must not lead out of the folder.
        for name in (each for each in self.sizes() if is_wanted(each) and not {"..", ""} & {*each.split("/")}):
            (self / name).download(folder / name)

    def copy_to(self, target: Url) -> None:
        """Returns once the copy is whole, so that this file may then be deleted."""
        from tenacity import retry_if_result

        size = self.size()
        self._call(lambda system, path: system.cp_file(path, system._strip_protocol(target.text)))
        # Azure only starts a copy. The target is empty until that has succeeded.
        polling = retrying(OUTAGE_SECONDS, retry=retry_if_result(operator.not_), retry_error_callback=lambda _: False)
        if not polling(lambda: target.exists() and target.size() == size):
            raise OSError(errno.EIO, f"The store has not finished copying {self} to {target}")

    def unlink(self, missing_ok: bool = True) -> None:
        """Deletes the file. A missing one is never an error, since a repeated request would find it missing."""
        with suppress(FileNotFoundError):
            self._call(lambda system, path: system.rm_file(path))

    def check_writable(self) -> None:
        """Tries the credentials, by writing and deleting a file in this folder."""
        probe = self / f".llmfoundry.probe-{uuid.uuid4().hex}"
        probe.write_bytes(b"")
        probe.unlink()

    def _call(self, operation: Callable[[Any, str], T]) -> T:
        system, path = self._file_system()
        has_warned = False

        def call() -> T:
            try:
                return operation(system, path)
            except MemoryError:
                raise
            except Exception as error:
                raise _as_os_error(error, names=(path, self.text)) from None

        def warn(tried: RetryCallState) -> None:
            """Only a patient call goes on for so long."""
            nonlocal has_warned
            if not has_warned and (tried.seconds_since_start or 0) > RETRY_SECONDS:
                has_warned, minutes = True, OUTAGE_SECONDS / 60
                show(f"warning: Cannot reach {self}: {last_reason(tried)}. Trying for {minutes:.0f} minutes.", "yellow")

        seconds = OUTAGE_SECONDS if self.is_patient else RETRY_SECONDS
        return retrying(seconds, unless=_FINAL_ERRORS, before_sleep=warn)(call)

    def _file_system(self) -> tuple[Any, str]:
        if package := _PACKAGES.get(self.text.partition("://")[0]):
            require_for(package, f"Cannot use {self}")
        try:
            return file_system(self.text)
        except Exception as error:
            raise InputFileError(f"Cannot use this URL: {error}.").at(self.text) from None


Location = Path | Url


def file_system(url: str) -> tuple[Any, str]:
    """Returns fsspec's file system and the path in it. It remembers no listing, since others change the files."""
    import fsspec

    system, path = fsspec.url_to_fs(url, use_listings_cache=False)
    # The hub's file system ignores that option.
    system.invalidate_cache()
    return system, path


def is_url(path: object) -> bool:
    return "://" in str(path) and not str(path).startswith("file://")


def locate(path: str | os.PathLike[str] | Url) -> Location:
    """Returns the `Url` or the `Path` that the user means."""
    written = path.text if isinstance(path, Url) else os.fspath(path)
    if not is_url(written):
        return Path(os.path.expanduser(written.removeprefix("file://")))  # noqa: PTH111 - never raises
    if redact_urls(text := written.rstrip("/")) != text:
        reason = "This URL would be stored, so it must not hold a secret. Give the credentials in the environment."
        raise InputFileError(reason).at(redact_urls(text))
    return Url(text)


def path_or_text(location: Location) -> Path | str:
    """Returns a location as the public functions do, since `Url` is internal."""
    return location if isinstance(location, Path) else str(location)


def sizes_in(folder: Location) -> dict[str, int]:
    """Returns the size of each file that is directly in the folder, by its name. A broken link has size 0."""
    if isinstance(folder, Url):
        return {name: size for name, size in folder.sizes().items() if "/" not in name}
    sizes = dict.fromkeys((entry.name for entry in folder.iterdir()), 0)
    for name in sizes:
        with suppress(FileNotFoundError):
            sizes[name] = (folder / name).stat().st_size
    return sizes


def read_range(file: Location, start: int, stop: int) -> bytes:
    if isinstance(file, Url):
        return file.read_bytes(start, stop)
    with file.open("rb") as stream:
        stream.seek(start)
        return stream.read(stop - start)


def write_whole(file: Location, content: bytes) -> None:
    if isinstance(file, Url):
        file.write_bytes(content)
    else:
        file.parent.mkdir(parents=True, exist_ok=True)
        folders.write_whole(file, content)


def retrying(seconds: float, unless: tuple[type[OSError], ...] = (), **options: Any) -> Retrying:
    """Repeats a call that raises `OSError`, after longer and longer pauses, until `seconds` after its first failure.

    It gives up at once on the errors in `unless`. The `options` are tenacity's.
    """
    # It imports asyncio, which `--help` should not wait for.
    import tenacity

    def start_the_clock(tried: RetryCallState) -> None:
        # The first attempt may have worked for a long time.
        if tried.attempt_number == 1:
            tried.start_time = tried.outcome_timestamp or tried.start_time

    def pause(tried: RetryCallState) -> float:
        # Ranks should not all come back at the same moment, although a user may have seeded `random` alike on all.
        jitter = random.SystemRandom().uniform(0.5, 1)
        growing = tenacity.wait_exponential(_FIRST_PAUSE, _LONGEST_PAUSE)
        return min(jitter * growing(tried), max(0, seconds - (tried.seconds_since_start or 0)))

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, OSError) and not isinstance(error, unless)),
        after=start_the_clock,
        wait=pause,
        stop=tenacity.stop_after_delay(seconds),
        reraise=True,
    ).copy(**options)


def reason_of(error: BaseException | None) -> str:
    """Returns what an error says, in a form that fits in a sentence."""
    return " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".") or type(error).__name__


def last_reason(tried: RetryCallState) -> str:
    return reason_of(tried.outcome.exception() if tried.outcome else None)


def _as_os_error(error: Exception, names: tuple[str, str]) -> OSError:
    """Each library has errors of its own, and few of them say whether they will pass."""
    reason, status = reason_of(error), _http_status(error)
    if isinstance(error, _FINAL_ERRORS):
        return type(error)(error.errno, f"{reason} does not exist" if reason in names else reason)
    if status == HTTPStatus.PRECONDITION_FAILED:
        return FileExistsError(errno.EEXIST, reason)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) or "Credential" in type(error).__name__:
        return PermissionError(errno.EACCES, reason)
    return OSError(errno.EIO, reason)


def _http_status(error: BaseException | None) -> int | None:
    """Returns the status of the response behind an error, which each library keeps in a place of its own."""
    match error:
        case None:
            return None
        case object(status_code=int(status)) | object(code=int(status)):
            return status
        case object(response={"ResponseMetadata": {"HTTPStatusCode": int(status)}}):
            return status
        case OSError(args=[str(text)]) if text.startswith("Forbidden: "):
            return HTTPStatus.FORBIDDEN
    return _http_status(error.__cause__)
