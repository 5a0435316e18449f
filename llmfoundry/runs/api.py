"""The Python functions that use a run. `llmfoundry/__init__.py` has their signatures and documents them."""

import html
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import transformers

from llmfoundry.config import Config
from llmfoundry.data.batch.steps import TokenSequence
from llmfoundry.data.images.image import Image
from llmfoundry.data.images.image import shown as with_placeholders
from llmfoundry.data.readers.in_memory import store_rows
from llmfoundry.data.readers.reader import UNDECODED
from llmfoundry.data.rows.examples import Chat
from llmfoundry.data.rows.prompt_template import write_prompt
from llmfoundry.preflight.preview import Preview, PreviewRow
from llmfoundry.runs import predict as labelling
from llmfoundry.runs.evaluate import tables
from llmfoundry.runs.evaluate.compare import compare
from llmfoundry.runs.evaluate.models import Options
from llmfoundry.runs.export import formats
from llmfoundry.runs.generate import GenerationOptions, TextGenerator, check_writes_text
from llmfoundry.runs.pretrained import opened_model
from llmfoundry.runs.run import Run, opened_run
from llmfoundry.runs.user_files import UserFile, asking_about, read_images, read_requests, read_tools, user_file
from llmfoundry.storage.location import locate, path_or_text
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.key_names import using_key_names
from llmfoundry.utils.terminal import Markup, ShownList, html_table, log, start_logging

PathLike = str | os.PathLike[str]
_ImagesFor = Callable[[int], list[list[Image]]]

# Messages name these flags. A Python caller is shown the argument in their place.
_FLAGS = (
    "data",
    "dtype",
    "encoding",
    "file",
    "format",
    "image",
    "image_folder",
    "max_new_tokens",
    "n",
    "original_base",
    "public",
    "push",
    "quantize",
    "sheet",
    "temperature",
    "tools",
    "top_p",
    "trust_code",
)
_ABOUT_WHOLE_ROWS = "columns", "preprocessing_fn", "prompt_template"
_ROWS_SHOWN = 50


def evaluate(
    paths: PathLike | Iterable[PathLike],
    data: Any,
    encoding: str | None,
    sheet: str | None,
    image_folder: PathLike | None,
    examples: int,
    options: Options,
) -> list[dict[str, Any]]:
    _check_at_least(1, rows=options.rows, max_new_tokens=options.max_new_tokens)
    _check_at_least(0, examples=examples)
    is_path = data is None or isinstance(data, str | os.PathLike)
    file = _absolute(data) if is_path else store_rows(data)
    with _called_from_python():
        found = compare(_listed(paths, "run"), user_file(file, encoding, sheet, image_folder), options)
    return ShownList((each.as_json() for each in found), lambda: tables.as_html(tables.blocks_of(found, examples)))


def generate(
    path: PathLike,
    prompts: Any,
    image: Any,
    images: Any,
    file: PathLike | None,
    encoding: str | None,
    sheet: str | None,
    image_folder: PathLike | None,
    tools: Any,
    options: Mapping[str, Any],
    batch_size: int,
    trust_code: bool,
) -> list[Any]:
    """`options` are fields of `GenerationOptions`."""
    _check_at_least(1, max_new_tokens=options["max_new_tokens"], n=options["samples"], batch_size=batch_size)
    _check_at_least(0, temperature=options["temperature"], seed=options["seed"])
    if (prompts is None) == (file is None):
        raise ConfigError("prompts", "give either those or file.")
    asked, here = _absolute(file), Path.cwd()
    with _called_from_python():
        images_for, source = _images_for(image, images), user_file(asked, encoding, sheet, image_folder)
        checked = GenerationOptions(**options, tools=read_tools(tools))
        with opened_model(os.fspath(path), trust_code) as model:
            check_writes_text(config := model.config())
            if source:
                requests = _with_images(read_requests(source, config), images_for)
            else:
                requests = _requests_of(prompts, config, images_for, here)
            generator = TextGenerator(model, checked, (each for _, each in requests))
            samples = list(generator.generate_all(requests, batch_size, asked))
    texts = [with_placeholders(each.messages[-1]) if isinstance(each, Chat) else each for _, each in requests]
    table = [(text, reply) for text, replies in zip(texts, samples, strict=True) for reply in replies]
    replies: list[Any] = samples if checked.samples > 1 else [reply for (reply,) in samples]
    return ShownList(replies, partial(_long_table, ["prompt", "reply"], table))


def predict(
    path: PathLike,
    rows: Any,
    file: PathLike | None,
    columns: Mapping[str, str],
    encoding: str | None,
    sheet: str | None,
    batch_size: int,
    trust_code: bool,
) -> list[dict[str, Any]]:
    _check_at_least(1, batch_size=batch_size)
    if (rows is None) == (file is None):
        raise ConfigError("rows", "give either those or file.")
    if isinstance(rows, str) and Path(rows).suffix and os.path.isfile(rows):  # noqa: PTH113 - any text is a safe name
        raise ConfigError("rows", f"{rows} is a file. Give it as file, or put it in a list to label its name.")
    file, rows = (rows, None) if isinstance(rows, os.PathLike) else (file, rows)
    asked, listed = _absolute(file), [] if rows is None else _listed_rows(rows)
    with _called_from_python(), opened_model(os.fspath(path), trust_code) as model:
        given = labelling.GivenRows("rows", lambda: enumerate(listed, start=1))
        if source := user_file(asked, encoding, sheet):
            given = labelling.rows_of_file(source, model.config(), columns)
        found = list(labelling.predict(model, given, columns, batch_size))
    header = list(dict.fromkeys(key for row in found[:_ROWS_SHOWN] for key in row))
    return ShownList(found, partial(_long_table, header, found, lambda row: [row.get(key, "") for key in header]))


def export(path: PathLike, out: PathLike, options: formats.ExportOptions, trust_code: bool) -> Path | str:
    folder = locate(out).resolve()
    with _using(path, trust_code) as run:
        formats.export(run, folder, options)
    return path_or_text(folder)


def report(
    paths: PathLike | Iterable[PathLike], out: PathLike | None, with_text: bool, scores: bool, trust_code: bool
) -> Path | str:
    from llmfoundry.runs.report import write_page

    with _called_from_python():
        return path_or_text(write_page(_listed(paths, "runs"), _absolute(out), with_text, scores, trust_code))


def preview(config: Config, rows: int | None) -> list[dict[str, Any]]:
    _check_at_least(1, rows=rows)
    start_logging(is_main=True)
    with using_key_names(config.origin.key_names):
        shown = Preview(config)
        found = list(shown.rows(rows))
    lines = [line for row in found for line in shown.as_json(row)]
    return ShownList(lines, lambda: _long_table(["row", "tokens; the trained are marked"], found, partial(_row, shown)))


@contextmanager
def _called_from_python() -> Iterator[None]:
    start_logging(is_main=True)
    transformers.logging.disable_progress_bar()
    flags = {"--column": "columns", "--metric": "metrics"} | {f"--{name.replace('_', '-')}": name for name in _FLAGS}
    with using_key_names(flags | {f"`llmfoundry {name}`": f"`llmfoundry.{name}`" for name in ("generate", "predict")}):
        yield


@contextmanager
def _using(path: PathLike, trust_code: bool = False) -> Iterator[Run]:
    with _called_from_python(), opened_run(os.fspath(path), trust_code) as run:
        yield run


def _listed_rows(rows: Any) -> list[Any]:
    """Takes one row or text, any collection of them, or a pandas table or column."""
    if hasattr(rows, "notna"):
        rows = rows.astype(object).where(rows.notna(), None)
        rows = rows.to_dict("records") if hasattr(rows, "iterrows") else rows
    if isinstance(rows, str | Mapping):
        return [rows]
    if not isinstance(rows, Iterable):
        raise ConfigError("rows", f"expected texts or rows; found {type(rows).__name__}.")
    return list(rows)


def _listed(paths: PathLike | Iterable[PathLike], argument: str) -> list[str]:
    listed = [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(each) for each in paths]
    if not listed:
        raise ConfigError(argument, "name at least one.")
    return listed


def _absolute(path: PathLike | None) -> Path | None:
    """An opened run changes the working directory, so the user's paths are resolved before that."""
    return None if path is None else Path(path).expanduser().resolve()


def _check_at_least(least: int, **arguments: float | None) -> None:
    for name, value in arguments.items():
        if value is not None and not value >= least:
            raise ConfigError(name, f"expected at least {least}; found {value}.")


def _images_for(image: Any, images: Any) -> _ImagesFor:
    """Opens the images. The result returns those of each prompt, given the number of prompts."""
    if image is not None and images is not None:
        raise ConfigError("images", "give either those or image.")
    if isinstance(images, str | bytes | Mapping) or not isinstance(images, Iterable):
        of_all = read_images(image) + read_images(images, "images")
        return lambda count: [of_all] * count
    of_each = [read_images(each, "images") for each in images]

    def images_for(count: int) -> list[list[Image]]:
        if count not in (1, len(of_each)):
            advice = "Give an entry for each prompt, or give as `image` what all prompts ask about."
            raise ConfigError("images", f"found {len(of_each)} for {count} prompts. {advice}")
        return [[*chain(*of_each)]] if count == 1 else of_each

    return images_for


def _with_images(requests: Sequence[tuple[int, Chat | str]], images_for: _ImagesFor) -> list[tuple[int, Chat | str]]:
    pairs = zip(requests, images_for(len(requests)), strict=True)
    return [(number, asking_about(request, images)) for (number, request), images in pairs]


def _requests_of(prompts: Any, config: Config, images_for: _ImagesFor, here: Path) -> list[tuple[int, Chat | str]]:
    """Returns each prompt with its number. A text is taken as it is, and anything else as a row of training data."""

    def read(rows: Any) -> list[tuple[int, Chat | str]]:
        # The paths of images start where the caller is.
        with chdir(here):
            file = store_rows(rows)
        return read_requests(UserFile(file, None, None), config)

    if hasattr(prompts, "iterrows"):
        return _with_images(read(prompts), images_for)
    listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if all(isinstance(each, str) for each in listed):
        if any(map(UNDECODED.search, listed)):
            raise ConfigError("prompts", "one of them is not Unicode text.")
        if config.first_dataset.preprocessing_fn:
            log.warning("Training rows went through preprocessing_fn, and these prompts do not. Write them as it did.")
        texts = (write_prompt(config.first_dataset, each) if each.strip() else each for each in listed)
        return _with_images([*enumerate(texts, start=1)], images_for)
    if all(isinstance(each, list) for each in listed):
        config = config.with_changes({f"{next(iter(config.datasets))}.{key}": None for key in _ABOUT_WHOLE_ROWS})
        # Bare parts of the type image take theirs from the row.
        pairs = zip(listed, images_for(len(listed)), strict=True)
        return read([{"messages": chat, "images": [each.source for each in images]} for chat, images in pairs])
    if not all(isinstance(each, Mapping) for each in listed):
        raise ConfigError("prompts", "expected texts, lists of messages, or rows, and all of the same kind.")
    return _with_images(read(listed), images_for)


def _long_table(header: list[str], items: list[Any], cells_of: Callable[[Any], Sequence[object]] = tuple) -> str:
    more = f"<p>The first {_ROWS_SHOWN} of {len(items):,}.</p>" if len(items) > _ROWS_SHOWN else ""
    return html_table(header, map(cells_of, items[:_ROWS_SHOWN])) + more


def _row(shown: Preview, row: PreviewRow) -> tuple[str, Markup]:
    def marked(sequence: TokenSequence) -> str:
        texts = ((html.escape(span.text), span.is_trained) for span in shown.spans(row, sequence))
        return "".join(f"<mark>{text}</mark>" if is_trained else text for text, is_trained in texts)

    names = [f"<b>{name}</b>\n" for name in row.sequence_names] or [""] * len(row.sequences)
    sequences = (name + marked(each) for name, each in zip(names, row.sequences, strict=True))
    return "\n".join([f"{Path(row.file).name}:{row.line}", *row.notes]), Markup("<hr>".join(sequences))
