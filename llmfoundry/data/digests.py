"""The hashes of data that stored runs depend on, whose definitions are therefore a stored format.

A digest of the tokens lets a resumed run check that they are those of its checkpoint. The hashes of a row's content and
prompt decide its side of a split. All depend on the data alone, never on how a cache lays it out, and data that an
earlier release could train must keep the hashes that it had there.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmfoundry.config.resume import OnResume, declared_on
from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.batch.steps import TokenSequence
from llmfoundry.data.rows.examples import Chat, Segments, Text, Tokenized, is_trained_reply
from llmfoundry.data.rows.preferences import Pair, Rated

CONTENT_HASHES = 2**56

_as_sorted_json = json.JSONEncoder(sort_keys=True, default=str).encode
_INT32 = np.dtype("<i4")
_SEQUENCE_FIELDS = {"ids": _INT32, "labelled": np.dtype(np.bool_), "targets": _INT32, "token_types": _INT32}

SEQUENCE_STREAMS = ("lengths", *_SEQUENCE_FIELDS)
PAIR_STREAMS = ("lengths", "ids")

# These settings always count. One that is added later counts only where it differs from its default.
_FIRST_FORMAT_SETTINGS = {
    "apply_chat_template",
    "columns",
    "ignore_extra_keys",
    "max_seq_len",
    "on_too_long",
    "system_prompt",
    "target_prompts",
    "target_responses",
}
# These only say whether a row stops the run, so a run that has stopped at one may change them and go on.
GUARDS = {"ignore_keys", "on_bad_rows", "on_lost_text"}

# A greeting says nothing of what a chat is about. These are the usual ones, in the most used languages.
_GREETINGS = (
    "(hi|hello|hey)( there| again)?|good (morning|afternoon|evening|day)|greetings|hallo|guten (tag|morgen)|bonjour|"
    "salut|hola|buenos días|olá|oi|ciao|hej|cześć|merhaba|halo|xin chào|привет|здравствуйте|مرحبا|سلام|नमस्ते|"
    "สวัสดี|你好|您好|こんにちは|안녕하세요"
)
_GREETING = re.compile(rf"\W*({_GREETINGS})\W*", re.IGNORECASE)


class StreamDigest:
    """A digest of several named streams of bytes, which does not depend on how they are cut into batches.

    The streams that are named at the start always count. Any other counts only once it has bytes, so a new kind of
    data can get a stream of its own without changing the digest of data that has none.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._first = {name: hashlib.sha256() for name in names}
        self._later: dict[str, Any] = {}

    def update(self, streams: Mapping[str, bytes]) -> None:
        for name, content in streams.items():
            if name in self._first:
                self._first[name].update(content)
            elif content:
                self._later.setdefault(name, hashlib.sha256(name.encode())).update(content)

    def hexdigest(self) -> str:
        hashes = [*self._first.values(), *(self._later[name] for name in sorted(self._later))]
        return hashlib.sha256(b"".join(each.digest() for each in hashes)).hexdigest()


def sequence_streams(sequences: Sequence[TokenSequence]) -> dict[str, bytes]:
    """Returns the bytes that these sequences add to a `StreamDigest` of `SEQUENCE_STREAMS`."""
    lengths = [[len(getattr(sequence, name)) for name in _SEQUENCE_FIELDS] for sequence in sequences]
    streams = {"lengths": np.array(lengths, _INT32).tobytes()}
    for name, dtype in _SEQUENCE_FIELDS.items():
        streams[name] = b"".join(np.asarray(getattr(sequence, name), dtype).tobytes() for sequence in sequences)
    # The stream of ids has only half of an image's token.
    wide = (sequence.ids for sequence in sequences if sequence.ids.itemsize > _INT32.itemsize)
    return streams | {"images": b"".join(ids[ids < 0].astype("<i8").tobytes() for ids in wide)}


def pair_streams(source_lengths: NDArray[Any], target_lengths: NDArray[Any], ids: NDArray[Any]) -> dict[str, bytes]:
    """Returns the bytes that these sentence pairs add to a `StreamDigest` of `PAIR_STREAMS`."""
    lengths = np.column_stack([source_lengths, target_lengths])
    return {"lengths": lengths.astype(_INT32).tobytes(), "ids": ids.astype(_INT32).tobytes()}


def encoding_digest(
    tokenizer_digest: str, config: FormatConfig, template: Sequence[Any], before: Sequence[int], after: Sequence[int]
) -> str:
    """Returns a digest of everything that decides how a line of a chunk is tokenized.

    It stands in for a digest of the tokens, because chunks are too large to tokenize in advance.

    `template` is the identity of the chat template, and `before` and `after` are the ids around each document.
    """
    digested = {name for name, field in FormatConfig.model_fields.items() if declared_on(field) is OnResume.DIGESTED}
    later_settings = digested - _FIRST_FORMAT_SETTINGS - GUARDS
    in_use = {name for name in later_settings if getattr(config, name) != config.default_of(name)}
    settings = config.model_dump(include=_FIRST_FORMAT_SETTINGS | in_use)
    content = json.dumps([tokenizer_digest, [settings, template, before, after]], sort_keys=True, default=str)
    return hashlib.sha256(content.encode()).hexdigest()


def content_hash(example: object) -> int:
    """Returns a number below `CONTENT_HASHES` that does not depend on the file format or the row's shape."""
    return _hash([_as_sorted_json(vars(example))])


def prompt_hashes(example: Any) -> tuple[int, int]:
    """Returns a hash of what a row asks first, and one that also covers a chat's follow-up, if it has one.

    They are in the range of `content_hash`. `holdout` selects by them, so a stored run needs them to stay as they are.
    """
    if isinstance(example, Pair | Rated):
        return prompt_hashes(example.chosen if isinstance(example, Pair) else example.reply)
    if not isinstance(example, Chat):
        return (hashed := _hash(_inputs_of(example))), hashed
    texts = [message["content"] + "".join(map(str, message.get("images", ()))) for message in example.messages]
    replies = [
        number
        for number, (before, message) in enumerate(pairwise(example.messages), start=1)
        if before["role"] == "user" and is_trained_reply(message)
    ]
    if replies[1:] and _GREETING.fullmatch(texts[replies[0] - 1]):
        del replies[0]
    first = _hash(texts[: replies[0]] if replies else texts)
    return first, _hash(texts[: replies[1]]) if replies[1:] else first


def _inputs_of(example: Any) -> list[str]:
    if isinstance(example, Text):
        return [example.text]
    if isinstance(example, Segments):
        return [example.prompt or "".join(example.texts)]
    if isinstance(example, Tokenized):
        is_document = all(example.is_trained[1:]) or not any(example.is_trained[1:])
        return [str(example.ids if is_document else example.ids[: example.is_trained.index(True, 1)])]
    # The example of every other task has its answer in the last field.
    *inputs, _ = vars(example).values()
    return [text for each in inputs for text in ([each] if isinstance(each, str) else each)]


def _hash(texts: Iterable[str]) -> int:
    content = "\0".join(map(str.strip, texts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.sha256(content).digest()[:7], "big")
