"""`dataset.weight_column`: a row of weight 2 counts as two copies of it, and one of weight 0 as none."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.encoder import EncodedRow, Encoder, Shortfall
from llmfoundry.data.rows.keys import as_row, normalize_keys
from llmfoundry.utils.exceptions import InvalidCellError, MissingColumnError

# Beyond these bounds, a step's sums could leave the range of fp32.
_LEAST, _MOST = 1e-20, 1e20


def weight_of(row: object, config: FormatConfig) -> float | None:
    """Returns the row's weight, or None if its data set has none. Evaluation counts every row once."""
    if not (column := config.weight_column) or config.is_evaluated:
        return None
    cells = normalize_keys(as_row(row), frozenset([column]))
    if column not in cells:
        raise MissingColumnError(column, cells, "dataset.weight_column")
    written, weight = cells[column], math.nan
    # A table's cells are text.
    if isinstance(written, str | int | float | Decimal) and not isinstance(written, bool):
        with suppress(ValueError, OverflowError):
            weight = float(written)
    if weight != 0 and not _LEAST <= weight <= _MOST:
        limits = f"0, or from {_LEAST:g} to {_MOST:g}" if 0 < weight < math.inf else "a number that is 0 or more"
        raise InvalidCellError(repr(column), f"is its weight, and must be {limits}", repr(written)[:40])
    return weight


def with_weight(encoded: EncodedRow, weight: float | None) -> EncodedRow:
    """A row of weight 0 is dropped, so it takes no time, and no step is left with nothing to divide by."""
    if weight is None:
        return encoded
    if weight == 0:
        return EncodedRow([], shortfalls=[Shortfall.ZERO_WEIGHT])
    return replace(encoded, sequences=[replace(each, weight=weight) for each in encoded.sequences], has_weight=True)


def weighing(encoder: Encoder, config: FormatConfig) -> Encoder:
    """Returns an encoder that gives the sequences of `encoder` their row's weight."""
    return _WeighingEncoder(encoder, config) if config.weight_column else encoder


@dataclass(frozen=True)
class _WeighingEncoder:
    inner: Encoder
    config: FormatConfig

    def identity(self) -> list[Any]:
        return [*self.inner.identity(), self.config.weight_column, self.config.is_evaluated]

    def parse(self, row: object) -> Any:
        return self.inner.parse(row)

    def __call__(self, row: object) -> EncodedRow:
        weight = weight_of(row, self.config)
        return with_weight(self.inner(row), weight)
