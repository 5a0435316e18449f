"""Reads the user's files of prompts, of images, of tools, or of rows to evaluate on."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from llmfoundry.config import Config
from llmfoundry.config.errors import explain
from llmfoundry.config.schema.data import DatasetConfig, FormatConfig
from llmfoundry.data.images.image import Image, images_of, read_image
from llmfoundry.data.images.pixels import IN_ROW
from llmfoundry.data.readers.files import TEXT_SUFFIXES
from llmfoundry.data.readers.reader import Remark, format_suffix, parsed
from llmfoundry.data.readers.sources import errors_for_command, for_command
from llmfoundry.data.readers.text import read_text_lines
from llmfoundry.data.rows.examples import Chat
from llmfoundry.data.rows.formats import parse_request
from llmfoundry.data.rows.images import with_images
from llmfoundry.data.rows.keys import pick_columns, text_in
from llmfoundry.data.rows.preferences import read_pair, request_of
from llmfoundry.data.rows.preprocessing import dataset_constructor, open_examples, run_code_file
from llmfoundry.data.rows.prompt_template import write_prompt
from llmfoundry.data.rows.tools import parse_tools
from llmfoundry.storage.location import locate
from llmfoundry.utils.exceptions import BadImageError, ConfigError, UserError, raise_together
from llmfoundry.utils.terminal import log

FILE_FLAGS = "--encoding", "--sheet", "--image-folder"
_Request = TypeVar("_Request", bound=Chat | str)


@dataclass(frozen=True)
class UserFile:
    path: Path
    encoding: str | None
    sheet: str | None
    image_folder: str | None = None
    """It is never that of the training data, whose images may have the same names as this file's."""


def user_file(
    path: Path | None, encoding: str | None, sheet: str | None, image_folder: str | os.PathLike[str] | None = None
) -> UserFile | None:
    """Call this before a run is opened, which changes the working directory."""
    if path:
        return UserFile(path, encoding, sheet, str(locate(image_folder).resolve()) if image_folder else None)
    if given := [flag for flag, value in zip(FILE_FLAGS, (encoding, sheet, image_folder), strict=True) if value]:
        raise ConfigError(given[0], "it describes a file, and none is named.")
    return None


@errors_for_command(FILE_FLAGS)
def read_requests(file: UserFile, config: Config) -> list[tuple[int, Chat | str]]:
    """Returns each prompt with its line. A .txt file has one on each line, and other files have training-style rows."""
    name = str(file.path)
    if file.path.is_dir():
        raise ConfigError("--file", f"{name} is a folder. Replies are told apart by their lines, so name one file.")
    if format_suffix(name) == ".txt":
        if file.sheet:
            raise ConfigError("--sheet", f"{name} is no workbook.")
        lines = enumerate(read_text_lines(name, file.encoding), start=1)
        return [(line, write_prompt(config.first_dataset, text)) for line, text in lines if text.strip()]
    dataset = like_training(config, file)
    requests: list[tuple[int, Chat | str]] = []
    bad_rows: list[Any] = []
    for _, line, row in open_examples(dataset).rows():
        try:
            if isinstance(row, Remark):
                log.warning(f"{name}:{line}: {for_command(row.text, FILE_FLAGS)}")
            else:
                requests.append((line, _request(parsed(row), dataset)))
        except UserError as error:
            bad_rows.append(error.at(name, line))
    raise_together(bad_rows)
    return requests


def like_training(config: Config, file: UserFile) -> DatasetConfig:
    """Returns a data set config that reads `file` in the way that the training data was read."""
    for path in config.code_paths:
        run_code_file(path)
    trained = config.first_dataset
    settings = trained.model_dump(include={*FormatConfig.model_fields, "preprocessing_fn", "preprocessing_setup"})
    if trained.hf_name in dataset_constructor.registered and not trained.columns:
        settings["preprocessing_fn"] = trained.preprocessing_fn or trained.hf_name
    return as_file(config, file, settings)


def as_file(config: Config, file: UserFile, of_rows: Mapping[str, Any] | None = None) -> DatasetConfig:
    """Returns a data set config that finds the rows of `file` as those of the training data were found."""
    trained = config.first_dataset
    settings = {**(of_rows or {}), **trained.model_dump(include={"cells", "keep_totals"})}
    settings |= {
        "path": str(file.path),
        "encoding": file.encoding,
        "sheet": file.sheet,
        "image_folder": file.image_folder,
    }
    if format_suffix(str(file.path)) in TEXT_SUFFIXES:
        settings["split_on"] = trained.split_on
    elif format_suffix(str(file.path)) in (".csv", ".tsv"):
        settings["quoting"] = trained.quoting
    try:
        return DatasetConfig.model_validate(settings)
    except ValidationError as error:
        raise explain(error, settings, DatasetConfig)[0] from None


def read_images(given: Any, key: str = "--image") -> list[Image]:
    """Opens one image or a list of them. Call this before a run is opened, which changes the working directory."""
    listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
    try:
        return [*map(read_image, listed)]
    except BadImageError as error:
        advice = " Download it first." if "dataset.fetch_images" in error.error else ""
        raise ConfigError(key, for_command(error.error, ()).replace(f"{IN_ROW} ", "", 1) + advice) from None


def asking_about(request: _Request, images: Sequence[Image]) -> _Request | Chat:
    """Places the images as a row's are placed: at each `<image>`, or else before the first question."""
    if not images:
        return request
    if images_of(request):
        raise ConfigError("--image", "a prompt has images of its own. Leave this out.")
    chat = request if isinstance(request, Chat) else Chat([{"role": "user", "content": request}])
    try:
        return with_images(chat, images)
    except UserError as error:
        raise ConfigError("--image", error.error.replace("The row", "the prompt")) from None


def read_tools(given: Any) -> list[dict[str, Any]] | None:
    """Returns the tools of a JSON file, or of a list of schemas and functions, in any form that rows may have."""
    if given is None:
        return None
    try:
        if isinstance(given, str | os.PathLike):
            given = _json_in(Path(given).expanduser().read_text("utf-8-sig"))
        # A request to a server has them under a key.
        written = given.get("tools", given) if isinstance(given, dict) else given
        listed = written if isinstance(written, list | tuple) else [written]
        tools = parse_tools([get_json_schema(each) if callable(each) else each for each in listed])
    except OSError as error:
        raise ConfigError("--tools", f"cannot read {error.filename}: {error.strerror}.") from None
    except (ValueError, UserError, DocstringParsingException, TypeHintParsingException) as error:
        raise ConfigError("--tools", f"expected a list of tools in JSON: {str(error).rstrip('.')}.") from None
    if not (tools and all(isinstance(each.get("function"), dict) and "name" in each["function"] for each in tools)):
        raise ConfigError("--tools", 'expected a list of tools, each with a "name" and its "parameters".')
    return tools


def _json_in(text: str) -> Any:
    """Reads one JSON value, or one on each line."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
    return [json.loads(line) for line in text.splitlines() if line.strip()]


def _request(row: object, dataset: FormatConfig) -> Chat | str:
    for key, column in (dataset.columns or {}).items():
        if key in ("source", "document"):
            return text_in(pick_columns(row, {key: column}), key)
    # Some pairs have their prompt only inside their answers. A row that is no pair may still hold a prompt.
    with suppress(UserError):
        return request_of(read_pair(row, dataset.as_evaluated())[0])
    return parse_request(row, dataset)
