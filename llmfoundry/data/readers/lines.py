"""Plain text, a line at a time."""

import json
from collections.abc import Iterator
from pathlib import Path

from llmfoundry.data.readers import files
from llmfoundry.data.readers.rows import UNDECODED, ReadOptions, bounded_lines, encoding_of, open_text
from llmfoundry.utils.exceptions import InputFileError

NOT_UTF8 = "The line is not UTF-8. Save the file as UTF-8."


def read_lines(file: str) -> Iterator[str]:
    """Yields the lines of a file. If it has line feeds, only they end a line, so that parallel files stay aligned."""
    if Path(file).is_fifo() or "pipe:[" in file:
        raise InputFileError("It is a pipe, and is read more than once. Save the text in a file.").at(file)
    with files.reporting_unreadable(file):
        encoding = encoding_of(file, ReadOptions(), json.detect_encoding)
        with open_text(file, encoding, newline="\n") as stream:
            for number, line in enumerate(bounded_lines(stream)):
                text = line.removesuffix("\n").removesuffix("\r")
                yield from [text] if number or line.endswith("\n") else text.split("\r")


def read_text_lines(file: str) -> Iterator[str]:
    """Yields the lines of a file, and raises an error at the first line that is not valid UTF-8."""
    for number, line in enumerate(read_lines(file), start=1):
        if UNDECODED.search(line):
            raise InputFileError(NOT_UTF8).at(file, number)
        yield line
