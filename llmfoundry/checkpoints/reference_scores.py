"""`reference-scores/`: the reference model's log-probabilities, kept with the run so that each is computed once.

A file holds records of a sequence's key, its log-probability and their checksum, and is only appended to. A record that
is damaged or cut short is computed again. The file's name starts with the format's version and a digest of the
reference and the precision. The key is a hash of the example's tokens and labels, so no score outlives a change of the
data, the template or the model.
"""

import hashlib
import struct
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from llmfoundry.data.batch.steps import Example
from llmfoundry.distributed.world import World
from llmfoundry.utils.exceptions import RunFolderError

REFERENCE_SCORES = "reference-scores"
FORMAT_VERSION = 2

_SCORE = struct.Struct("<Qf")
_RECORD_BYTES = _SCORE.size + 4


class ReferenceScores:
    """Caches the reference's log-probabilities on every rank. The main rank also stores them in `folder`, if given."""

    def __init__(self, folder: Path | None, reference_digest: str, world: World) -> None:
        self._world, self._log_probs = world, dict[int, float]()
        prefix = f"v{FORMAT_VERSION}-{hashlib.sha256(reference_digest.encode()).hexdigest()[:16]}"
        # Each start of the run writes a new file, because a kill can leave half a record at the end of an earlier one.
        self._file = folder / f"{prefix}-{uuid.uuid4().hex[:8]}.bin" if folder and world.is_main else None
        with world.together():
            contents = [file.read_bytes() for file in self._file.parent.glob(f"{prefix}-*.bin")] if self._file else []
        for content in world.from_main(contents):
            self._log_probs.update(_intact_scores(content))

    def missing(self, examples: Sequence[Example]) -> list[Example]:
        return [each for each in examples if not all(key in self._log_probs for key in _keys_of(each))]

    def get(self, examples: Sequence[Example]) -> list[list[float]]:
        return [[self._log_probs[key] for key in _keys_of(each)] for each in examples]

    def add(self, examples: Sequence[Example], log_probs: Sequence[Sequence[float]]) -> None:
        """Adds scores to the cache. All ranks call this together, each with the examples that it has scored."""
        own = [
            record
            for example, of_example in zip(examples, log_probs, strict=True)
            for record in zip(_keys_of(example), of_example, strict=True)
        ]
        records = [record for of_rank in self._world.data_parallel.gather(own) for record in of_rank]
        self._log_probs.update(records)
        with self._world.together():
            if self._file and records:
                _append(self._file, b"".join(_with_checksum(_SCORE.pack(*each)) for each in records))


def _with_checksum(score: bytes) -> bytes:
    return score + xxhash.xxh32_digest(score)


def _intact_scores(content: bytes) -> Iterator[tuple[int, float]]:
    for start in range(0, len(content), _RECORD_BYTES):
        score = content[start : start + _SCORE.size]
        if content[start : start + _RECORD_BYTES] == _with_checksum(score):
            yield _SCORE.unpack(score)


def _append(file: Path, content: bytes) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as stream:
            stream.write(content)
    except OSError as error:
        raise RunFolderError(f"Cannot write it: {error.strerror}.").at(str(file)) from None


def _keys_of(example: Example) -> list[int]:
    """Returns a cache key for each sequence of an example.

    Each key depends on the whole example, because in some models a long reply changes the rotary frequencies of the
    other reply in its pair.
    """
    digest = hashlib.blake2b(digest_size=8)
    for sequence in example.sequences:
        # An image's token needs all its bits.
        digest.update(
            sequence.ids.astype("<i8" if sequence.ids.min() < 0 else "<i4").tobytes() + sequence.labelled.tobytes()
        )
    return [int.from_bytes(digest.digest(), "little") ^ number for number in range(len(example.sequences))]
