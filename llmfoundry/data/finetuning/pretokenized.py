"""Rows that are tokenized already, as transformers and TRL store them."""

from llmfoundry.data.cells import decode_cell
from llmfoundry.data.finetuning.examples import Tokenized
from llmfoundry.data.finetuning.keys import Cells
from llmfoundry.utils.exceptions import InvalidCellError

_LOSS_MASKS = "completion_mask", "assistant_masks", "loss_mask"
TOKEN_KEYS = "input_ids", "labels", "attention_mask", "position_ids", *_LOSS_MASKS

_IGNORE_INDEX = -100


def parse_tokenized(row: Cells) -> Tokenized:
    """Parses a tokenized row and removes its padding. A token is trained unless `labels` or a mask excludes it."""
    lists = {key: _numbers_in(row, key) for key in row}
    ids = lists["input_ids"]
    for key, values in lists.items():
        name = repr(row.written_name(key))
        if len(values) != len(ids):
            raise InvalidCellError(name, "must have an entry for each token", f"{len(values)} for {len(ids)} tokens")
        if key in ("attention_mask", *_LOSS_MASKS) and not set(values) <= {0, 1}:
            raise InvalidCellError(name, "must hold only 0 and 1. Store packed examples one to a row")
    kept = [place for place in range(len(ids)) if "attention_mask" not in lists or lists["attention_mask"][place]]
    labels = lists.get("labels", ids)
    if any(labels[place] not in (ids[place], _IGNORE_INDEX) for place in kept):
        rule = "must hold each token's own id, or -100 where it is not trained. Do not shift them"
        raise InvalidCellError(repr(row.written_name("labels")), rule)
    if "position_ids" in lists and [lists["position_ids"][place] for place in kept] != [*range(len(kept))]:
        rule = "must count up from 0. Store packed examples one to a row; they are packed again in training"
        raise InvalidCellError(repr(row.written_name("position_ids")), rule)
    masks = [lists[key] for key in _LOSS_MASKS if key in lists]
    trained = [labels[place] != _IGNORE_INDEX and all(mask[place] for mask in masks) for place in kept]
    return Tokenized([ids[place] for place in kept], trained)


def _numbers_in(row: Cells, key: str) -> list[int]:
    values = decode_cell(row[key])
    # A tokenizer that returns tensors wraps each row in a batch of one.
    if isinstance(values, list) and len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    if not isinstance(values, list) or not set(map(type, values)) <= {int, bool}:
        raise InvalidCellError(repr(row.written_name(key)), "must be a list of whole numbers")
    return values
