"""Reports the rows that are bad, dropped, cut or duplicates, and stops a run that would lose much data unasked."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from llmfoundry.config import Config
from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.config.schema.task import TEXT_GENERATION
from llmfoundry.data.census import MOST_KINDS, Census
from llmfoundry.data.encoder import TOO_LONG, Shortfall
from llmfoundry.data.indexed.loader import ExampleSet
from llmfoundry.preflight.findings import Findings, Notice
from llmfoundry.utils.exceptions import (
    BaseContextualError,
    InvalidDatasetError,
    UserError,
    describe_place,
    raise_together,
    rename_keys_for_user,
)
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.words import counted

_PLACES_SHOWN = 5
_MOST_LOST = 0.05
# In the other tasks, a row that is cut by default keeps its whole answer.
_CUTTING_LOSES_LABELS = TEXT_GENERATION, "token-classification"
_UNUSABLE = Shortfall.EMPTY, Shortfall.UNLABELLED, Shortfall.SAME_REPLIES


def report_row_problems(
    census: Census,
    files: Sequence[str],
    config: FormatConfig,
    findings: Findings,
    errors: list[BaseContextualError] | None = None,
    place: Callable[[str, int], str] = describe_place,
) -> str:
    """Raises for bad rows unless they are to be skipped. Adds warnings for everything else, and returns their text.

    Chunks, whose census has byte offsets for lines, give the `errors` of their bad rows and how to write a `place`.
    """
    errors = errors or census.errors(files)
    if unnamed := census.bad_count - sum(tally.count for tally in census.bad_rows.values()):
        errors = [*errors, InvalidDatasetError(f"{unnamed:,} more rows are bad, in more than {MOST_KINDS} ways.")]
    rename_keys_for_user(errors)
    if config.on_bad_rows == "stop":
        raise_together(errors)
    notices = list(_notices(census, files, place))
    if errors:
        errors[0].others = errors[1:]
        message = f"{count_rows(census.bad_count)} skipped as bad. {errors[0]}"
        notices.append(Notice("skipped_rows", message, errors[0].file, errors[0].line))
    findings.warnings += notices
    return " ".join(notice.message for notice in notices)


def lost_rows_error(config: Config, key: str, census: Census, files: Sequence[str]) -> UserError | None:
    """Returns an error if the data set with this key loses too many rows, and its settings do not ask for that."""
    dataset = config.datasets[key]
    if dataset.on_too_long:
        return None
    too_long = [
        Shortfall.TOO_LONG,
        Shortfall.NO_ROOM,
        *([Shortfall.CUT] if config.task.name in _CUTTING_LOSES_LABELS else []),
    ]
    long_count, unusable_count = (census.count(kinds) for kinds in (too_long, _UNUSABLE))
    unusable_count -= census.blank_documents
    # The warning names each of so few rows.
    if unusable_count <= _PLACES_SHOWN or dataset.on_bad_rows == "skip":
        unusable_count = 0
    lost, rows = long_count + unusable_count, census.rows - census.blank_documents
    if lost <= _MOST_LOST * rows:
        return None
    if long_count >= unusable_count:
        kinds, limit = too_long, user_key("max_seq_len")
        cause = f"{long_count:,} longer than {limit} ({dataset.max_seq_len:,} tokens)"
        if config.objective.samples_replies:
            cause += f" with a reply of {user_key('objective.max_completion_length')}, which can be lowered"
        advice = (
            f"Raise {limit} if the model's context has room. To go on without what does not fit, set "
            f"{user_key(f'{key}.on_too_long')} to drop or truncate."
        )
        advice = f"{census.costliest_images[1]} {advice}".lstrip()
    else:
        kinds = [kind for kind in _UNUSABLE if census.count([kind])]
        cause = ", and ".join(f"{census.count([kind]):,} {kind.describe()}" for kind in kinds)
        advice = f"Mend them, or set {user_key(f'{key}.on_bad_rows')}: skip to go on without them."
    effect = "trained" if key.startswith("train_loader") else "scored"
    file, line = min(census.shortfalls[kind.name].first[0] for kind in kinds if census.count([kind]))
    reason = f"{lost:,} of its {rows:,} rows would not be {effect} in full, with {cause}. {advice}"
    return InvalidDatasetError(reason).at(files[file], line)


def notices_about(rows: ExampleSet, is_concerned: NDArray[np.bool_], kind: str, what: str) -> Iterator[Notice]:
    """Yields a warning that counts and locates the concerned rows, if there are any. `what` ends "N rows are"."""
    is_concerned = is_concerned & (rows.column("window") == 0)
    if count := int(is_concerned.sum()):
        first = rows.take(is_concerned).take(slice(_PLACES_SHOWN)).examples()
        places = _some_places([example.place for example in first], count)
        yield Notice(kind, f"{count_rows(count)} {what} ({places}).", first[0].file, first[0].line)


def about_duplicates(rows: ExampleSet) -> Iterator[Notice]:
    is_repeat = np.ones(len(rows), bool)
    is_repeat[np.unique(rows.column("content_hash"), return_index=True)[1]] = False
    return notices_about(rows, is_repeat, "duplicates", "a duplicate of an earlier one, and trained as well")


def count_rows(count: int) -> str:
    return "1 row is" if count == 1 else f"{count:,} rows are"


def _some_places(places: Sequence[str], count: int) -> str:
    return ", ".join(places[:_PLACES_SHOWN]) + (", ..." if count > _PLACES_SHOWN else "")


def _notices(census: Census, files: Sequence[str], place: Callable[[str, int], str]) -> Iterator[Notice]:
    def first_line(file: int, line: int) -> tuple[str | None, int | None]:
        """Returns a notice's file and line. A chunk's row has only a byte offset, which a notice has no field for."""
        return (files[file], line) if place is describe_place else (None, None)

    for text, tally in census.remarks.items():
        file, line = tally.first[0]
        more = f" The same in {counted(tally.count - 1, 'more place')}." if tally.count > 1 else ""
        yield Notice("file", text + more, files[file], line)
    if census.left_out_keys:
        keys = ", ".join(f"{key} ({counted(tally.count, 'row')})" for key, tally in census.left_out_keys.items())
        first = min(tally.first[0] for tally in census.left_out_keys.values())
        yield Notice(
            "left_out_keys", f"These keys are left out, so the model never sees them: {keys}.", *first_line(*first)
        )
    for name, tally in census.shortfalls.items():
        places = [place(files[file], line) for file, line in tally.first[:_PLACES_SHOWN]]
        message = f"{count_rows(tally.count)} {Shortfall[name].describe()} ({_some_places(places, tally.count)})."
        if census.lost_tokens and Shortfall[name] in (Shortfall.CUT, Shortfall.TOO_LONG):
            message += (
                f" Documents lose {counted(census.lost_tokens, 'token')} that way. To cut them into windows and lose "
                "none, set dataset.on_too_long: split."
            )
        if Shortfall[name] in TOO_LONG:
            message = f"{message} {census.costliest_images[1]}".rstrip()
        yield Notice(name.lower(), message, *first_line(*tally.first[0]))
