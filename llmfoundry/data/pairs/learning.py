"""Makes the SentencePiece models and vocabulary files that the config names and that do not exist yet."""

import io
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from llmfoundry.config.translator import VocabularyFiles
from llmfoundry.data.cache import cache_root
from llmfoundry.data.pairs.vocabulary import SIDES, SPECIALS, read_model, sentencepiece
from llmfoundry.data.sources import Source
from llmfoundry.utils import files
from llmfoundry.utils.exceptions import ConfigError, InputFileError, InvalidDatasetError
from llmfoundry.utils.locks import locked
from llmfoundry.utils.terminal import log

MOST_LINES = 500_000
# A smaller vocabulary has no room for a piece for each of the 256 bytes.
_ROOM_FOR_BYTES = 2000


def make_missing(settings: Mapping[str, VocabularyFiles], corpora: Sequence[Source]) -> None:
    """One process makes the missing files while the others wait. A file that both sides name is made from both."""
    named = {side: (each.file, each.subword_model, each.max_size) for side, each in settings.items()}
    if all(Path(path).exists() for vocabulary, model, _ in named.values() for path in (vocabulary, model) if path):
        return
    with locked(cache_root() / "vocabularies.lock", waits=True):
        for side, (vocabulary, model, size) in named.items():
            if model and not Path(model).exists():
                if Path(vocabulary).exists():
                    reason = f"{vocabulary} exists, and its SentencePiece model {model} does not"
                    raise ConfigError(
                        f"translator.vocabularies.{side}.file",
                        f"{reason}. Supply that, or remove the vocabulary to train both.",
                    )
                trainer = sentencepiece().SentencePieceTrainer
                lines = _sample(corpora, [each for each in SIDES if named[each][1] == model])
                log.info(f"{model} does not exist, so SentencePiece is being trained on {len(lines):,} lines.")
                _write(model, _train(trainer, lines, size, f"translator.vocabularies.{side}.max_size"))
            if not Path(vocabulary).exists():
                log.info(f"{vocabulary} does not exist, so it is being made from {model or 'the words of the corpus'}.")
                sides = [each for each in SIDES if named[each][0] == vocabulary]
                entries = _pieces(model) if model else _words(_sample(corpora, sides))
                _write(vocabulary, "".join(f"{token}\t{count}\n" for token, count in entries).encode())


def _sample(corpora: Sequence[Source], sides: Sequence[str]) -> list[str]:
    """Returns a uniform sample of the lines, drawn in constant memory."""
    keys = [{"src": "source", "tgt": "target"}[side] for side in sides]
    rows = (row for corpus in corpora for *_, row in corpus.rows() if isinstance(row, dict))
    generator, sample = random.Random(0), []
    for seen, line in enumerate(row[key] for row in rows for key in keys if row[key]):
        if seen < MOST_LINES:
            sample.append(line)
        elif (place := generator.randrange(seen + 1)) < MOST_LINES:
            sample[place] = line
    if not sample:
        raise InvalidDatasetError("it has no text to make a vocabulary from.").at(corpora[0].files[0])
    return sample


def _train(trainer: Any, lines: list[str], size: int, key: str) -> bytes:
    model, has_bytes = io.BytesIO(), size >= _ROOM_FOR_BYTES
    try:
        trainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            # Padding is the one special token that SentencePiece does not count.
            vocab_size=size - 1,
            hard_vocab_limit=False,
            # The usual rule turns zero-width non-joiners into spaces.
            normalization_rule_name="identity",
            byte_fallback=has_bytes,
            character_coverage=0.99999 if has_bytes else 1.0,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        cause = "it leaves no room for each character" if "required_chars" in str(error) else str(error)
        raise ConfigError(key, f"SentencePiece cannot be trained with {size}: {cause}.") from None
    return model.getvalue()


def _pieces(model: str) -> Iterator[tuple[str, int]]:
    """Lists the model's pieces, the likeliest first, since a size limit cuts the end. The counts are placeholders."""
    processor = sentencepiece().SentencePieceProcessor(model_proto=read_model(Path(model)))
    pieces = map(processor.id_to_piece, range(len(processor)))
    return ((piece, 1) for piece in pieces if piece not in SPECIALS)


def _words(lines: list[str]) -> list[tuple[str, int]]:
    return Counter(word for line in lines for word in line.split(" ") if word).most_common()


def _write(file: str, content: bytes) -> None:
    try:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        files.write_whole(Path(file), content)
    except OSError as error:
        raise InputFileError(f"Cannot write it: {error.strerror}.").at(file) from None
