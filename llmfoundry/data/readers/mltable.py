"""Azure ML's MLTable: a folder whose YAML file lists data files, and steps to apply to their rows."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, ValidationError

from llmfoundry.data.readers import files
from llmfoundry.data.readers.reader import RawRow, ReadOptions, Remark, SourceRows, in_folder, parsed
from llmfoundry.data.rows.examples import as_mapping
from llmfoundry.utils.exceptions import InputFileError, MissingColumnError, UserError

FILE_NAME = "MLTable"

Names = Annotated[list[str], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)]

_ENCODINGS = {"utf8bom": "utf-8-sig", "iso88591": "latin1", "windows1252": "cp1252"}


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True, coerce_numbers_to_str=True)


class _Reader(_Part):
    encoding: Literal["utf8", "utf8bom", "utf16", "utf32", "ascii", "latin1", "iso88591", "windows1252"] | None = None
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    header: Literal["all_files_same_headers", "all_files_different_headers", "from_first_file"] | None = None
    invalid_lines: Literal["error", "drop"] = "error"
    include_path_column: bool = False
    path_column: str = "Path"
    # This says how Azure partitions the work, and changes no row.
    partition_size: Any = None
    # Cells are always text as written, and a quoted one may always hold line breaks.
    infer_column_types: Any = None
    empty_as_string: Any = None
    support_multi_line: Any = None


class _Sample(_Part):
    probability: Annotated[float, Field(gt=0, le=1)]
    seed: int = 0


class _Step(_Part):
    read_delimited: _Reader | None = None
    read_json_lines: _Reader | None = None
    read_parquet: _Reader | None = None
    keep_columns: Names | None = None
    drop_columns: Names | None = None
    take: NonNegativeInt | None = None
    skip: NonNegativeInt | None = None
    take_random_sample: _Sample | None = None
    convert_column_types: Any = None


def _with_options(step: Any) -> Any:
    """Expands a step that is written as a bare name, or without options, to `{name: {}}`."""
    if not isinstance(step, dict):
        return {str(step): {}}
    return {name: {} if options is None else options for name, options in step.items()}


class _Table(BaseModel):
    model_config = ConfigDict(defer_build=True)

    paths: list[dict[Literal["file", "folder", "pattern"], str]] = Field(min_length=1)
    transformations: list[Annotated[_Step, BeforeValidator(_with_options)]] = Field(default_factory=list)


@dataclass(frozen=True)
class MLTable:
    files: Sequence[str]
    options: ReadOptions
    reader: _Reader
    steps: Sequence[_Step]

    def fingerprint(self) -> list[str]:
        return [*map(files.fingerprint, self.files), repr((self.options, self.reader, self.steps))]

    def rows(self) -> SourceRows:
        rows = self._read()
        for step in self.steps:
            rows = _transformed(rows, step)
        folders = [*map(files.folder_around, self.files)]
        return ((index, line, in_folder(row, folders[index])) for index, line, row in rows)

    def _read(self) -> SourceRows:
        for index, file in enumerate(self.files):
            for line, row in files.read_rows(file, self.options):
                try:
                    is_json = isinstance(row, str) or (self.options.suffix == ".jsonl" and isinstance(row, UserError))
                    row = dict(as_mapping(parsed(row))) if is_json else row
                except UserError as error:
                    is_dropped = self.reader.invalid_lines == "drop"
                    row = Remark("This line is no JSON object, and is dropped.") if is_dropped else error
                if self.reader.include_path_column and isinstance(row, dict):
                    row = {**row, self.reader.path_column: file}
                yield index, line, row


def open_table(folder: Path, options: ReadOptions) -> MLTable:
    file = str(folder / FILE_NAME)
    try:
        table = _Table.model_validate(yaml.safe_load(Path(file).read_bytes()))
    except ValidationError as error:
        reasons = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise InputFileError(f"It cannot be read here ({'; '.join(reasons)}).").at(file) from None
    except (OSError, yaml.YAMLError) as error:
        raise InputFileError(f"Cannot read it as YAML: {' '.join(str(error).split())}.").at(file) from None
    found = files.find_files(
        [each if "://" in each else str(folder / each) for one in table.paths for each in one.values()]
    )
    formats = {"read_delimited": ".csv", "read_json_lines": ".jsonl", "read_parquet": ".parquet"}
    readers = ((formats[name], getattr(step, name)) for step in table.transformations for name in formats)
    suffix, reader = next((each for each in readers if each[1]), (None, _Reader()))
    if reader.header == "from_first_file" and len(found) > 1:
        raise InputFileError("Each file needs a header of its own here, so from_first_file takes one file.").at(file)
    encoding = _ENCODINGS.get(reader.encoding or "", reader.encoding)
    options = replace(
        options, encoding=options.encoding or encoding, separator=reader.delimiter, suffix=suffix, keep_totals=True
    )
    return MLTable(found, options, reader, table.transformations)


def _transformed(rows: SourceRows, step: _Step) -> SourceRows:
    if step.convert_column_types:
        yield 0, 1, Remark("convert_column_types has no effect: text stays as it is written.")
    numbers, sample = itertools.count(), step.take_random_sample
    generator = random.Random(sample.seed if sample else 0)
    for file, line, row in rows:
        if not isinstance(row, Remark):
            if (number := next(numbers)) == step.take:
                return
            if number < (step.skip or 0) or (sample and generator.random() >= sample.probability):
                continue
        yield file, line, _with_columns(row, step) if isinstance(row, dict) else row


def _with_columns(row: dict[str, Any], step: _Step) -> RawRow:
    if missing := [name for name in step.keep_columns or () if name not in row]:
        return MissingColumnError(missing[0], row, "keep_columns")
    return {name: row[name] for name in step.keep_columns or row if name not in (step.drop_columns or ())}
