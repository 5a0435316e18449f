"""Named tensors in safetensors files that ranks write in parallel, and that any other sharding can read.

`index.json` gives each tensor's shape, and under `runs` the file, start and length of each of its flattened slices.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import safetensors
from safetensors.torch import save_file

from llmfoundry.engines.engine import TensorShard
from llmfoundry.utils.exceptions import CheckpointError
from llmfoundry.utils.format_versions import check_format_version

INDEX = "index.json"
FORMAT_VERSION = 1

# All tensors of a file are in host memory while it is written, so this bounds that memory.
_BYTES_PER_FILE = 2**30

Entry = tuple[str, tuple[int, ...], dict[str, Any]]


def write_shards(folder: Path, shards: Iterable[TensorShard], rank: int) -> list[Entry]:
    entries = []
    for number, group in enumerate(_files(shard for shard in shards if not shard.is_replica and len(shard.values))):
        file = f"tensors_{rank:05d}_{number:03d}.safetensors"
        # Copies, because shards may be views of one flat buffer, which safetensors refuses.
        save_file({shard.name: shard.values.to("cpu", copy=True) for shard in group}, folder / file)
        entries += [(p.name, p.shape, {"file": file, "start": p.start, "length": len(p.values)}) for p in group]
    return entries


def write_index(folder: Path, entries: Iterable[Entry]) -> None:
    tensors: dict[str, Any] = {}
    for name, shape, run in entries:
        tensors.setdefault(name, {"shape": shape, "runs": []})["runs"].append(run)
    (folder / INDEX).write_text(json.dumps({"format_version": FORMAT_VERSION, "tensors": tensors}))


def read_index(folder: Path) -> dict[str, Any]:
    index = json.loads((folder / INDEX).read_text())
    check_format_version(index["format_version"], FORMAT_VERSION, CheckpointError, folder / INDEX)
    return index["tensors"]


def check_files(folder: Path) -> None:
    """Raises unless each file that the index names is there, at its full length."""
    for file in {run["file"] for tensor in read_index(folder).values() for run in tensor["runs"]}:
        _open(folder / file)


def read_shards(folder: Path, shards: Iterable[TensorShard]) -> None:
    """Fills each shard from the stored slices that overlap it."""
    index = read_index(folder)
    opened = cache(lambda file: _open(folder / file))
    for shard in shards:
        stored, filled = index.get(shard.name), 0
        for run in stored["runs"] if stored and tuple(stored["shape"]) == shard.shape else ():
            start, stop = (
                max(shard.start, run["start"]),
                min(shard.start + len(shard.values), run["start"] + run["length"]),
            )
            if start < stop:
                values = opened(run["file"]).get_slice(shard.name)[start - run["start"] : stop - run["start"]]
                shard.values[start - shard.start : stop - shard.start].copy_(values)
                filled += stop - start
        if filled != len(shard.values):
            raise CheckpointError(f"It has no {shard.name} of shape {shard.shape}.").at(str(folder))


def _open(file: Path) -> Any:
    # safetensors reports every failure to open a file as a missing file, and Python gives the real reason.
    with file.open("rb"):
        return safetensors.safe_open(file, "pt")


def _files(shards: Iterable[TensorShard]) -> Iterator[Sequence[TensorShard]]:
    """Groups the shards into the files that they are written to."""
    group: list[TensorShard] = []
    size = 0
    for shard in shards:
        group.append(shard)
        size += shard.values.nbytes
        if size >= _BYTES_PER_FILE:
            yield group
            group, size = [], 0
    if group:
        yield group
