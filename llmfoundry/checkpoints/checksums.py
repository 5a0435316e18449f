"""The checksums of a checkpoint's files. A large file has one for each block, so that a part can be read alone."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from llmfoundry.utils import files
from llmfoundry.utils.exceptions import CheckpointError
from llmfoundry.utils.format_versions import check_format_version
from llmfoundry.utils.object_store import Location, read_range

FORMAT_VERSION = 2
BLOCK_BYTES = 2**22

_FIRST_VERSION_WITH_CHECKSUMS = 2
_CHECKSUM_LINE = re.compile(rb'\{"checksum": "([0-9a-f]{16})",\n')


def dump_json(content: Mapping[str, Any], indent: int | None = None) -> bytes:
    """Returns a JSON object with the format's version, whose first line has the checksum of all the other bytes."""
    rest = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=indent)[1:].lstrip("\n").encode()
    return b'{"checksum": "%s",\n%s' % (xxhash.xxh3_64_hexdigest(rest).encode(), rest)


def read_json(file: Location) -> dict[str, Any]:
    """Reads what `dump_json` wrote, or a file of version 1. Raises `ValueError` if it is damaged."""
    content = file.read_bytes()
    line = _CHECKSUM_LINE.match(content)
    # This comes first, or else a flipped bit in the version would look like a newer release.
    if line and line[1].decode() != xxhash.xxh3_64_hexdigest(content[line.end() :]):
        raise ValueError(f"{file.name} does not match its checksum")
    try:
        stored = json.loads(content)
    except ValueError:
        raise ValueError(f"{file.name} is not valid JSON") from None
    check_format_version(stored["format_version"], FORMAT_VERSION, CheckpointError, file)
    if not line and stored["format_version"] >= _FIRST_VERSION_WITH_CHECKSUMS:
        raise ValueError(f"{file.name} has lost its checksum")
    return stored


def write_blocks(file: Path, pieces: Iterable[memoryview]) -> dict[str, Any]:
    """Writes the pieces to the disk, and returns the description of the file that `CheckedFile` takes."""
    checksums, digest, size = [], xxhash.xxh3_64(), 0
    with file.open("wb") as stream:
        for piece in pieces:
            while piece:
                room = BLOCK_BYTES - size % BLOCK_BYTES
                part, piece = piece[:room], piece[room:]
                digest.update(part)
                size += stream.write(part)
                if size % BLOCK_BYTES == 0:
                    checksums.append(digest.hexdigest())
                    digest.reset()
    files.flush_to_disk(file)
    if size % BLOCK_BYTES:
        checksums.append(digest.hexdigest())
    return {"bytes": size, "block_bytes": BLOCK_BYTES, "checksums": checksums}


class CheckedFile:
    """Reads ranges of a file, and checks every block that they touch. A file of version 1 has no `description`."""

    def __init__(self, file: Location, description: Mapping[str, Any] | None) -> None:
        self._file, self._description = file, description
        # The next range usually starts in the block in which the last one ended.
        self._last_block = -1, b""

    def read(self, start: int, stop: int) -> bytearray:
        if not self._description:
            return bytearray(self._read(start, stop))
        size = self._description["block_bytes"]
        first, last = start // size, (stop - 1) // size
        blocks = [memoryview(self._last_block[1])] if self._last_block[0] == first else []
        if (unread := first + len(blocks)) <= last:
            content = memoryview(self._read(unread * size, min((last + 1) * size, self._description["bytes"])))
            for number in range(unread, last + 1):
                blocks.append(content[(number - unread) * size :][:size])
                if xxhash.xxh3_64_hexdigest(blocks[-1]) != self._description["checksums"][number]:
                    raise ValueError(f"{self._file.name} does not match its checksum after byte {number * size:,}")
            self._last_block = last, bytes(blocks[-1])
        blocks[-1] = blocks[-1][: stop - last * size]
        blocks[0] = blocks[0][start - first * size :]
        return bytearray().join(blocks)

    def _read(self, start: int, stop: int) -> bytes:
        content = read_range(self._file, start, stop)
        if len(content) != stop - start:
            raise ValueError(f"{self._file.name} is cut short")
        return content
