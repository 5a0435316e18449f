"""What every task's encoder makes of a row, and the ways in which a row is not trained as it was written."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Protocol

from llmfoundry.data.batch.steps import TokenSequence
from llmfoundry.data.images.image import Image
from llmfoundry.data.readers.reader import parsed
from llmfoundry.utils.exceptions import UserError
from llmfoundry.utils.key_names import user_key


class Shortfall(StrEnum):
    """Ways in which a valid row is not trained as it was written. Each finishes "N rows are ..."."""

    CUT = "cut to fit {}"
    TOO_LONG = "dropped as longer than {}"
    NO_ROOM = "dropped because the prompt and max_completion_length together are longer than {}"
    TOO_SHORT = "dropped as shorter than {}"
    EMPTY = "dropped for an empty prompt, reply or text"
    UNLABELLED = "dropped because no reply is trained"
    EARLIER_REPLIES = "trained on the last of several replies, because target_responses is last"
    LEFT_OUT = "trained without some of their text, which the chat template leaves out"
    OPEN_TAG = "given empty reasoning, to close the tag that the template's generation prompt opens"
    UNKNOWN_TOKENS = "partly lost, because the tokenizer does not know some of their characters"
    PROMPT_COPIED = "trained without the copy of the prompt that their reply starts with; dataset.verbatim keeps it"
    MARKERS_IN_MESSAGE = "written with the chat template's markers, which are not added a second time"
    FOREIGN_MARKERS = "written with chat markers that are not tokens of this tokenizer; give the rows as messages"
    END_NOT_TRAINED = "trained on the EOS after the reply, which they mask, so that the model learns to stop"
    VERBATIM = "trained with misplaced markers, a copied prompt or an unfinished reply, as dataset.verbatim asks"
    SAME_REPLIES = "dropped because the chosen reply is the same as the rejected one"
    RATED_IN_TEXT = 'rated with text, such as "false", which is read as the rating that it spells'
    EVALUATED = "left out of training, because they are evaluated"
    DROPPED_BY_FUNCTION = "dropped by dataset.preprocessing_fn"
    NO_LABEL = "dropped for the label -1, which means unlabelled"
    ZERO_WEIGHT = "dropped for a weight of 0"
    BLANK_SIDE = "dropped for a blank source or target"
    LOW_SCORE = "dropped for a score under {}"
    FILTERED = "dropped as too long, by {}"
    PAST_POSITIONS = "dropped as longer than the model's 5,000 positions"

    def describe(self) -> str:
        """Returns the text, with the user's name for the setting that it mentions."""
        return self.value.format(user_key(_SETTING_OF[self])) if self in _SETTING_OF else self.value


TOO_LONG = frozenset([Shortfall.CUT, Shortfall.TOO_LONG, Shortfall.NO_ROOM])
_SETTING_OF = {
    **dict.fromkeys(TOO_LONG, "max_seq_len"),
    Shortfall.TOO_SHORT: "dataset.min_seq_len",
    Shortfall.LOW_SCORE: "translator.corpora.lowest_score",
    Shortfall.FILTERED: "translator.corpora.length_limits",
}


@dataclass(frozen=True)
class EncodedRow:
    sequences: list[TokenSequence]
    content_hash: int = 0
    is_templated: bool = False
    is_untemplated_pair: bool = False
    shortfalls: Collection[Shortfall] = ()
    cut_ids: list[int] = field(default_factory=list)
    """The first tokens that did not fit."""

    is_document: bool = False
    """Whether the sequences are the windows of one text."""

    is_split: bool = False
    """Whether `on_too_long: split` made those windows. The indexed loader then takes each as an example."""

    lost_tokens: int = 0
    """How many tokens of a document are not trained, and would be with `on_too_long: split`."""

    left_out_keys: Collection[str] = ()
    """Describes each key of the row that the example does not use."""

    context_hash: int | None = None
    """Set for preferences, which `holdout` keeps together by their context even under `split_by: row`."""

    has_weight: bool = False
    """Whether the weight of the sequences comes from `weight_column`."""

    example: Any = None
    """The parsed row. Splits go by its prompt."""

    images: Sequence[Image] = ()
    """The images of the row, including any that did not fit."""

    @property
    def holdout_hash(self) -> int:
        return self.content_hash if self.context_hash is None else self.context_hash


class Encoder(Protocol):
    def identity(self) -> list[Any]:
        """Returns everything that decides the tokens, apart from the rows and the tokenizer."""

    def parse(self, row: object) -> Any:
        """Returns the example that a row holds."""

    def __call__(self, row: object) -> EncodedRow: ...


def encode_raw(encoder: Encoder, row: object) -> EncodedRow | UserError:
    """Encodes a row as a reader yields it. A bad row's error is returned, so that the caller can check the rest."""
    try:
        return encoder(parsed(row))
    except UserError as error:
        return error
