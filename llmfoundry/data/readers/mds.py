"""Reads a folder in MDS, the format of MosaicML's streaming library, whose own reader needs transformers 4.

`index.json` lists the shards and their columns. A shard starts with the number of its samples and the offset of each.
A sample starts with the lengths of those columns that have no fixed one. All integers are little-endian.
"""

from __future__ import annotations

import bz2
import gzip
import hashlib
import importlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from llmfoundry.config.schema.data import SourceConfig
from llmfoundry.data.images.places import ImageCell
from llmfoundry.data.readers import files
from llmfoundry.data.readers.reader import ZSTD, RawRow, SourceRows, in_folder, open_bytes, reporting_unreadable
from llmfoundry.data.rows.examples import IGNORE_INDEX, join_turns
from llmfoundry.storage.location import is_url, locate
from llmfoundry.utils.exceptions import BrokenLineError, InputFileError

_VERSION = 2
_SCALARS = {f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)} - {"float8"}
# An array's first byte is the bits of a value, plus the place of its kind here.
_ARRAY_KINDS = "uif"
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "bytes": bytes,
    "json": json.loads,
    "int": lambda data: int.from_bytes(data, "little", signed=True),
    "str_int": int,
    "str_float": float,
    **dict.fromkeys(("str", "str_decimal"), bytes.decode),
    **dict.fromkeys(("jpeg", "png"), ImageCell),
}
_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "bz2": bz2.decompress,
    "gz": gzip.decompress,
    "zstd": lambda data: importlib.import_module(ZSTD).decompress(data),
}


@dataclass(frozen=True)
class MdsStream:
    """A row's line is its number in its shard."""

    files: Sequence[str]
    shards: Sequence[Mapping[str, Any]]
    config: SourceConfig

    def fingerprint(self) -> list[str]:
        settings = self.config.target_prompts, self.config.target_responses, self.config.token_encoding_type
        return [json.dumps(self.shards), *map(files.fingerprint, self.files), *map(str, settings)]

    def rows(self) -> SourceRows:
        for index, (file, shard) in enumerate(zip(self.files, self.shards, strict=True)):
            folder = files.folder_around(file)
            with reporting_unreadable(file):
                for number, sample in enumerate(_samples(_read_shard(file, shard), shard), start=1):
                    yield index, number, in_folder(self._row(sample, shard), folder)

    def _row(self, sample: bytes, shard: Mapping[str, Any]) -> RawRow:
        try:
            return _with_aligned_labels(_decode_sample(sample, shard), self.config)
        except (ValueError, KeyError, IndexError, TypeError, RecursionError) as error:
            return BrokenLineError(f"The sample cannot be decoded ({error}).", kind="The sample cannot be decoded")


def open_stream(folder: str, config: SourceConfig) -> MdsStream:
    with reporting_unreadable(index := f"{folder}/index.json"):
        with open_bytes(index) as stream:
            stored = json.load(stream)
        if stored["version"] != _VERSION or any(shard["format"] != "mds" for shard in stored["shards"]):
            raise InputFileError(f"Only version {_VERSION} of the mds format is read.")
        if not stored["shards"]:
            raise InputFileError("It lists no shards.")
        for shard in stored["shards"]:
            _check_readable(shard)
        return MdsStream([_file_of(shard, folder) for shard in stored["shards"]], stored["shards"], config)


def _check_readable(shard: Mapping[str, Any]) -> None:
    for name, encoding in zip(shard["column_names"], shard["column_encodings"], strict=True):
        if encoding == "pkl":
            raise InputFileError(f"The column {name!r} is a pickle, which can run code. Write it as json.")
        if encoding.partition(":")[0] not in {*_DECODERS, *_SCALARS, "ndarray"}:
            raise InputFileError(
                f"The column {name!r} has the encoding {encoding}, which is not text, numbers, jpeg or png."
            )
    if (compression := shard["compression"]) and compression.partition(":")[0] not in _DECOMPRESSORS:
        raise InputFileError(f"{compression} is not read. Compress the shards with {', '.join(_DECOMPRESSORS)}.")


def _file_of(shard: Mapping[str, Any], folder: str) -> str:
    """Returns the shard's file. The streaming library's own cache may have kept only the unpacked one."""
    names = [each["basename"] for each in (shard["zip_data"], shard["raw_data"]) if each]
    if any(name.startswith("/") or ".." in name.split("/") for name in names):
        raise InputFileError(f"The shard {names[0]} lies outside the folder.")
    paths = [f"{folder}/{name}" for name in names]
    return next((path for path in paths if is_url(path) or locate(path).exists()), paths[0])


def _read_shard(file: str, shard: Mapping[str, Any]) -> bytes:
    is_packed = bool(shard["zip_data"]) and file.endswith(shard["zip_data"]["basename"])
    described = shard["zip_data" if is_packed else "raw_data"]
    with open_bytes(file, decompress=False) as stream:
        content = stream.read()
    if len(content) != described["bytes"]:
        raise InputFileError(f"It has {len(content):,} bytes, and its index says {described['bytes']:,}.")
    for algorithm, expected in itertools.islice(described["hashes"].items(), 1):
        digest = getattr(xxhash, algorithm)(content) if algorithm.startswith("xxh") else hashlib.new(algorithm, content)
        if digest.hexdigest() != expected:
            raise InputFileError(f"It does not match the {algorithm} hash in its index.")
    return _DECOMPRESSORS[shard["compression"].partition(":")[0]](content) if is_packed else content


def _samples(content: bytes, shard: Mapping[str, Any]) -> Iterator[bytes]:
    count, *offsets = np.frombuffer(content, "<u4", shard["samples"] + 2).tolist()
    if count != shard["samples"] or offsets != sorted(offsets) or offsets[-1] != len(content):
        raise InputFileError("Its table of samples is damaged.")
    return (content[start:stop] for start, stop in itertools.pairwise(offsets))


def _decode_sample(sample: bytes, shard: Mapping[str, Any]) -> dict[str, Any]:
    variable = np.frombuffer(sample, "<u4", sum(not size for size in shard["column_sizes"]))
    lengths, start, row = iter(variable.tolist()), variable.nbytes, {}
    for name, encoding, size in zip(
        shard["column_names"], shard["column_encodings"], shard["column_sizes"], strict=True
    ):
        stop = start + (size or next(lengths))
        row[name], start = _decode(sample[start:stop], encoding), stop
    if start != len(sample):
        raise ValueError("its columns do not add up to its length")
    return row


def _decode(data: bytes, encoding: str) -> Any:
    if encoding in _SCALARS:
        return np.frombuffer(data, encoding).item()
    if encoding in _DECODERS:
        return _DECODERS[encoding](data)
    # This is `ndarray[:TYPE[:SHAPE]]`. What the encoding leaves open comes before the values.
    _, dtype, written_shape = [*encoding.split(":"), "", ""][:3]
    if not dtype:
        dtype, data = f"{_ARRAY_KINDS[data[0] % 8]}{data[0] // 8}", data[1:]
    if written_shape:
        shape = [int(length) for length in written_shape.split(",")]
    else:
        dimensions, width = data[0] // 4, 2 ** (data[0] % 4)
        shape, data = np.frombuffer(data, f"<u{width}", dimensions, 1).tolist(), data[1 + dimensions * width :]
    return np.frombuffer(data, dtype).reshape(shape).tolist()


def _with_aligned_labels(row: dict[str, Any], config: SourceConfig) -> dict[str, Any]:
    """Converts llm-foundry's tokenized rows, which hold one turn or a list of them."""
    for key in ("input_ids", "labels"):
        if isinstance(row.get(key), bytes):
            row[key] = np.frombuffer(row[key], config.token_encoding_type or "int64").tolist()
    if _is_turn(row) and not _is_aligned(row["input_ids"], row["labels"]):
        turns = [{key: row.pop(key) for key in ("input_ids", "labels")}]
    elif isinstance(row.get("turns"), list) and row["turns"] and all(map(_is_turn, row["turns"])):
        turns = row.pop("turns")
    else:
        return row
    ids, labels = join_turns(turns, config)
    return row | {"input_ids": ids, "labels": labels}


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), list) for key in ("input_ids", "labels"))


def _is_aligned(ids: list[int], labels: list[int]) -> bool:
    return IGNORE_INDEX in labels or ids == labels
