"""Objectives that only score. They need no reference and no teacher, so any model can be measured by them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.config.schema.objective import SFTConfig, SimPOConfig
from llmfoundry.data.batch.steps import BatchSize
from llmfoundry.data.chat.encoding import RowEncoder
from llmfoundry.data.encoder import EncodedRow, Encoder, Shortfall
from llmfoundry.data.readers.reader import like
from llmfoundry.data.rows.examples import ParsedExample
from llmfoundry.data.rows.formats import read_row
from llmfoundry.data.rows.keys import normalize_keys
from llmfoundry.data.rows.preferences import kind_of, read_pair, read_rated
from llmfoundry.objectives.objective import Batch, LabelScores
from llmfoundry.objectives.pairs import SimPO
from llmfoundry.objectives.preference import extra, wins
from llmfoundry.objectives.supervised import Supervised
from llmfoundry.utils.exceptions import ALLOWED_RESPONSE_KEYS


class _WantedRepliesConfig(SFTConfig):
    CODE = f"{__name__}:WantedReplies"


class _PairsConfig(SimPOConfig):
    CODE = f"{__name__}:Pairs"


WANTED_REPLIES, PAIRS = _WantedRepliesConfig(name="sft"), _PairsConfig(name="simpo")


class WantedReplies(Supervised):
    """Scores the wanted reply of a row of any kind: a supervised row's own, a pair's chosen one, or a good one."""

    def parse(self, row: object, dataset: FormatConfig) -> Any:
        return _wanted(row, dataset)[0]

    def encoder(self, supervised: RowEncoder) -> Encoder:
        return _WantedReplyEncoder(supervised)


class Pairs(SimPO):
    """Scores the tokens of each chosen reply, and whether it is likelier per token than the rejected one."""

    def loss(self, scores: LabelScores, batch: Batch) -> dict[str, Tensor]:
        log_probs = scores.log_probs()
        lengths = extra(batch, "length", log_probs)
        means = log_probs / lengths
        return {
            "loss": -log_probs[::2].sum(),
            "tokens": lengths[::2].sum(),
            "wins": wins(means[::2] - means[1::2]).sum(),
        }

    def metrics(self, sums: Mapping[str, float], size: BatchSize) -> dict[str, float]:
        return {"loss": sums["loss"] / sums["tokens"], "preference_accuracy": sums["wins"] / size.examples}


@dataclass(frozen=True)
class _WantedReplyEncoder:
    supervised: RowEncoder

    def identity(self) -> list[Any]:
        return ["wanted replies", *self.supervised.identity()]

    def parse(self, row: object) -> ParsedExample | None:
        return _wanted(row, self.supervised.config)[0]

    def __call__(self, row: object) -> EncodedRow:
        example, left_out_keys = _wanted(row, self.supervised.config)
        if not example:
            return EncodedRow([], shortfalls=[Shortfall.UNLABELLED])
        return self.supervised.encode(example, left_out_keys)


def _wanted(row: object, dataset: FormatConfig) -> tuple[ParsedExample | None, list[str]]:
    """Returns the example, or None for a reply that is rated bad, and the keys that were left out of it."""
    if (kind := kind_of(row, dataset)) == "pair":
        pair, left_out = read_pair(row, dataset)
        return pair.chosen, left_out
    if kind == "rated":
        rated, left_out = read_rated(row, dataset)
        return rated.reply if rated.is_good else None, left_out
    return read_row(_with_reply_as_text(row, dataset), dataset)


def _with_reply_as_text(row: object, dataset: FormatConfig) -> object:
    """Test sets often hold an answer as a number. Training refuses that, since it must know the exact text."""
    if not isinstance(row, dict):
        return row
    names = frozenset({str((dataset.columns or {}).get("response", "response")), *ALLOWED_RESPONSE_KEYS})
    cells = normalize_keys(row, names)
    texts = {cells.written_name(key): str(cells[key]) for key in names if type(cells.get(key)) in (int, float)}
    return like(row, row | texts)
