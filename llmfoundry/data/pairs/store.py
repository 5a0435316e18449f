"""A corpus tokenized once into files, from which any run of pairs is read. Memory does not grow with the corpus."""

from collections import Counter
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from llmfoundry.data.cache import FileStamps, built_once, read_summary, write_summary
from llmfoundry.data.census import Census
from llmfoundry.data.digests import PAIR_STREAMS, StreamDigest, pair_streams
from llmfoundry.data.finetuning.encoding import Shortfall
from llmfoundry.data.pairs.encoding import PairEncoder
from llmfoundry.data.parallel import batched, map_in_workers
from llmfoundry.data.readers.rows import RawRow
from llmfoundry.data.sources import Source
from llmfoundry.data.steps import Tokens
from llmfoundry.utils.exceptions import UserError
from llmfoundry.utils.terminal import counting

# Raise this whenever the files, or the tokens that a pair gives, change.
STORE_VERSION = 1

PAIR = np.dtype([("line", np.int64), ("start", np.int64), ("source", np.int32), ("target", np.int32)])
"""`start` is the pair's offset in the ids file. `source` and `target` are lengths, and the target's includes EOS."""

_ROWS_PER_BATCH = 4096
_CHARACTERS_PER_BATCH = 2**21


@dataclass(frozen=True)
class PairStore:
    folder: Path
    file: str
    count: int
    digest: str
    lengths: Counter[int]
    """How many pairs have each number of tokens, counting both sides together."""

    widest: int
    """The index of the pair that has the longest side."""

    census: Census

    def pairs(self, start: int, stop: int) -> NDArray[np.void]:
        return np.fromfile(self.folder / "pairs", PAIR, stop - start, offset=start * PAIR.itemsize)

    def ids(self, pairs: NDArray[np.void]) -> Tokens:
        """Returns the token ids of consecutive pairs, as one array."""
        count = int(pairs["source"].sum() + pairs["target"].sum())
        return np.fromfile(self.folder / "ids", np.int32, count, offset=4 * int(pairs["start"][0]))


def width_of(pairs: NDArray[np.void]) -> NDArray[np.int32]:
    """Returns what each pair takes of a batch's token budget: its longer side, with the target's start token."""
    return np.maximum(pairs["source"], pairs["target"] + 1)


def store_once(source: Source, encoder: PairEncoder) -> PairStore:
    stamps = FileStamps(source.files)
    identity = ["pairs", STORE_VERSION, source.fingerprint(), encoder.vocabularies.digest(), encoder.identity()]
    folder = built_once(identity, partial(_build, source, encoder), stamps)
    return TypeAdapter(PairStore).validate_python({**read_summary(folder), "folder": folder, "file": source.files[0]})


def _encode_batch(encoder: PairEncoder, batch: list[tuple[int, int, RawRow]]) -> tuple[Any, Tokens, Census]:
    census, kept, sides = Census(), [], list[list[int]]()
    encoded = iter(encoder.encode_all([row for *_, row in batch if isinstance(row, dict)]))
    for file, line, row in batch:
        if isinstance(row, UserError):
            census.note_bad_row(row, file, line)
        elif isinstance(pair := next(encoded), Shortfall):
            census.note_shortfall(pair.name, file, line)
        else:
            kept.append((line, 0, *map(len, pair)))
            sides += pair
    return np.array(kept, PAIR), np.fromiter(chain.from_iterable(sides), np.int32), census


def _build(source: Source, encoder: PairEncoder, folder: Path) -> None:
    census, lengths, digest = Census(), Counter[int](), StreamDigest(PAIR_STREAMS)
    count, tokens, widest = 0, 0, (0, 0)
    batches = batched(source.rows(), _ROWS_PER_BATCH, _CHARACTERS_PER_BATCH, lambda row: len(str(row[2])))
    with (
        (folder / "pairs").open("wb") as pairs_file,
        (folder / "ids").open("wb") as ids_file,
        counting("Tokenizing", "pairs") as advance,
    ):
        for pairs, ids, of_batch in map_in_workers(partial(_encode_batch, encoder), batches):
            sizes, widths = pairs["source"] + pairs["target"], width_of(pairs)
            pairs["start"] = tokens + np.cumsum(sizes) - sizes
            pairs_file.write(pairs.tobytes())
            ids_file.write(ids.tobytes())
            digest.update(pair_streams(pairs["source"], pairs["target"], ids))
            census.add(of_batch)
            lengths.update(sizes.tolist())
            if len(pairs):
                widest = max(widest, (int(widths.max()), count + int(widths.argmax())))
            count, tokens = count + len(pairs), tokens + len(ids)
            advance(len(pairs))
    summary = {
        "count": count,
        "digest": digest.hexdigest(),
        "lengths": lengths,
        "widest": widest[1],
        "census": asdict(census),
    }
    write_summary(folder, summary)
