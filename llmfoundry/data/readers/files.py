"""Finds data files, here or at a URL, and hands each to the reader of its format."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import fsspec
import xxhash

from llmfoundry.data.readers.delimited import read_delimited
from llmfoundry.data.readers.json_files import read_json
from llmfoundry.data.readers.parquet import read_parquet
from llmfoundry.data.readers.rows import ReadOptions, Rows, format_suffix, open_bytes
from llmfoundry.data.readers.workbook import read_workbook
from llmfoundry.utils.exceptions import InputFileError, UserError

READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json),
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm"), read_workbook),
    ".parquet": read_parquet,
}
_OTHER_FORMATS = {
    **dict.fromkeys((".xls", ".ods", ".numbers"), "Save it as .xlsx or .csv."),
    **dict.fromkeys((".zip", ".tar", ".tgz"), "Unpack it first."),
    **dict.fromkeys((".pkl", ".pickle", ".pt"), "A pickle can run code. Save the rows as .jsonl."),
    ".arrow": "Load it with hf_name: arrow.",
}


def find_files(patterns: Sequence[str]) -> list[str]:
    """Each pattern is a file, a folder or a glob. A file that several of them match is read once."""
    return list(dict.fromkeys(file for pattern in patterns for file in _matching(pattern)))


def read_rows(file: str, options: ReadOptions) -> Rows:
    with reporting_unreadable(file):
        yield from READERS.get(options.suffix or format_suffix(file), read_json)(file, options)


def fingerprint(file: str) -> str:
    """Changes whenever the file does. An object store has a digest already, which saves a download."""
    with reporting_unreadable(file):
        if "://" in file:
            system, path = fsspec.url_to_fs(file)
            details = {key.lower(): value for key, value in system.info(path).items()}
            if tag := details.get("etag"):
                return f"{file} {tag}"
        digest = xxhash.xxh3_128()
        with open_bytes(file, decompress=False) as stream:
            while block := stream.read(2**20):
                digest.update(block)
        return f"{format_suffix(file)} {digest.hexdigest()}"


def _matching(pattern: str) -> list[str]:
    with reporting_unreadable(pattern):
        is_folder, files = _list_remote(pattern) if "://" in pattern else _list_local(pattern)
    if is_folder:
        # Editors leave hidden copies, and Excel a lock file that starts with ~$.
        files = [file for file in files if format_suffix(file) in READERS and PurePosixPath(file).name[0] not in ".~"]
    if not files:
        reason = f"The folder holds no file that ends in {', '.join(READERS)}" if is_folder else "No such file"
        start = f" A relative path starts at the working directory ({Path.cwd()}), or else beside the config."
        raise InputFileError(f"{reason}.{start * ('://' not in pattern)}").at(pattern)
    for file in files:
        if advice := _OTHER_FORMATS.get(format_suffix(file)):
            raise InputFileError(f"This format is not read. {advice}").at(file)
    return sorted(files)


def _list_local(pattern: str) -> tuple[bool, list[str]]:
    path = Path(pattern)
    if path.is_dir():
        return True, [str(file) for file in path.iterdir() if file.is_file()]
    matches = [pattern] if path.exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207 - may be absolute
    return False, [file for file in matches if Path(file).is_file()]


def _list_remote(url: str) -> tuple[bool, list[str]]:
    system, path = fsspec.url_to_fs(url)
    if format_suffix(url) in READERS and system.isfile(path):
        return False, [url]
    is_folder = system.isdir(path)
    matches = system.glob(f"{path.rstrip('/')}/*" if is_folder else path)
    return is_folder, [system.unstrip_protocol(match) for match in matches if system.isfile(match)]


@contextmanager
def reporting_unreadable(file: str) -> Iterator[None]:
    """Decompressors, file systems and format libraries each fail with types of their own."""
    try:
        yield
    except UserError as error:
        raise error.at(file, error.line) from None
    except MemoryError:
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputFileError(f"Cannot read the file: {reason.rstrip('.')}.").at(file) from None
