"""Named tensors in safetensors files that ranks write in parallel, and that any other sharding can read.

`index.json` gives each tensor's shape, and for each run of its flattened values the file and the first element.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import safetensors
from safetensors.torch import save_file

from llmfoundry.engines.engine import Piece
from llmfoundry.utils.exceptions import CheckpointError

INDEX = "index.json"

# A file's tensors are on the host all at once.
_BYTES_PER_FILE = 2**30

Entry = tuple[str, tuple[int, ...], dict[str, Any]]


def write_pieces(folder: Path, pieces: Iterable[Piece], rank: int) -> list[Entry]:
    entries = []
    for number, group in enumerate(_files(piece for piece in pieces if not piece.is_spare and len(piece.values))):
        file = f"tensors_{rank:05d}_{number:03d}.safetensors"
        # Copies, because pieces may be views of one flat buffer, which safetensors refuses.
        save_file({piece.name: piece.values.to("cpu", copy=True) for piece in group}, folder / file)
        entries += [(p.name, p.shape, {"file": file, "start": p.start, "length": len(p.values)}) for p in group]
    return entries


def write_index(folder: Path, entries: Iterable[Entry], format_version: int) -> None:
    tensors: dict[str, Any] = {}
    for name, shape, run in entries:
        tensors.setdefault(name, {"shape": shape, "runs": []})["runs"].append(run)
    (folder / INDEX).write_text(json.dumps({"format_version": format_version, "tensors": tensors}))


def read_index(folder: Path) -> dict[str, Any]:
    return json.loads((folder / INDEX).read_text())["tensors"]


def check_files(folder: Path) -> None:
    """Raises unless each file that the index names is there, at its full length."""
    for file in {run["file"] for tensor in read_index(folder).values() for run in tensor["runs"]}:
        safetensors.safe_open(folder / file, "pt")


def read_pieces(folder: Path, pieces: Iterable[Piece]) -> None:
    """Fill each piece from the stored runs that overlap it."""
    index = read_index(folder)
    opened = cache(lambda file: safetensors.safe_open(folder / file, "pt"))
    for piece in pieces:
        stored, filled = index.get(piece.name), 0
        for run in stored["runs"] if stored and tuple(stored["shape"]) == piece.shape else ():
            start, stop = (
                max(piece.start, run["start"]),
                min(piece.start + len(piece.values), run["start"] + run["length"]),
            )
            if start < stop:
                values = opened(run["file"]).get_slice(piece.name)[start - run["start"] : stop - run["start"]]
                piece.values[start - piece.start : stop - piece.start].copy_(values)
                filled += stop - start
        if filled != len(piece.values):
            raise CheckpointError(f"It has no {piece.name} of shape {piece.shape}.").at(str(folder))


def _files(pieces: Iterable[Piece]) -> Iterator[Sequence[Piece]]:
    group: list[Piece] = []
    size = 0
    for piece in pieces:
        group.append(piece)
        size += piece.values.nbytes
        if size >= _BYTES_PER_FILE:
            yield group
            group, size = [], 0
    if group:
        yield group
