"""`preprocessing_fn`: a function of the user's, or a registered one, that turns each row into examples."""

import functools
import inspect
import runpy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from llmfoundry.config.schema.data import PreprocessingSetup, SourceConfig
from llmfoundry.config.user_code import UserCode, describe_error
from llmfoundry.data.images.cells import with_pillow, without_pillow
from llmfoundry.data.images.places import Lookup
from llmfoundry.data.readers.files import TRAIN
from llmfoundry.data.readers.reader import Dropped, Item, RawRow, SourceRows, folder_of, parsed
from llmfoundry.data.readers.sources import Source, open_source
from llmfoundry.data.rows.formats import EXAMPLE_KEYS
from llmfoundry.utils.exceptions import (
    ConfigError,
    InvalidExampleTypeError,
    UnableToProcessPromptResponseError,
    UserError,
)
from llmfoundry.utils.secrets import redact_urls

Preprocessor = Callable[[dict[str, Any]], Any]

_KEY = "dataset.preprocessing_fn"


class DatasetConstructor:
    """The registry of preprocessors. One that is named after a hub data set is that data set's default."""

    def __init__(self) -> None:
        self.registered: dict[str, Preprocessor] = {}

    def register(self, *names: str) -> Callable[[Preprocessor], Preprocessor]:
        def add(function: Preprocessor) -> Preprocessor:
            self.registered |= dict.fromkeys(names, function)
            return function

        return add


dataset_constructor = DatasetConstructor()


@dataclass(frozen=True)
class Preprocessed:
    source: Source
    function: Preprocessor

    @property
    def files(self) -> Sequence[str]:
        return self.source.files

    def fingerprint(self) -> list[str]:
        """Returns a digest of the preprocessed rows themselves, since the user's function can depend on anything."""
        digest = xxhash.xxh3_128()
        for row in self.rows():
            digest.update(ascii(row).encode())
        # The names of a ClassLabel are not in a row's text.
        return [digest.hexdigest(), *self.source.fingerprint()]

    def rows(self) -> SourceRows:
        for file, line, row in self.source.rows():
            for made in preprocess(self.function, row) if isinstance(row, str | dict) else [row]:
                yield file, line, made


def preprocess(function: Preprocessor, row: str | dict[str, Any]) -> Sequence[RawRow]:
    """Returns the rows that `function` makes of one row, or else an error or a `Dropped`."""
    try:
        given = parsed(row)
        folder = folder_of(given)
        result = function(with_pillow(given, Lookup((folder or ".",))))
        listed = () if result is None else result if isinstance(result, list | tuple | Iterator) else [result]
        made = [_as_item(each, number, folder) for number, each in enumerate(listed)]
    except UserError as error:
        return [error]
    except Exception as error:
        # The token cache stores the error, and the URL of an image may hold a secret.
        quoted = redact_urls(str(row)[:1000])
        return [UnableToProcessPromptResponseError(quoted, describe_error(error).removesuffix("."))]
    return made or [Dropped(f"dropped by {_KEY}")]


def _as_item(row: object, number: int, folder: str | None) -> Item:
    if not isinstance(row, Mapping):
        expected = f"{_KEY} must return a row, a list of rows, or None. "
        raise InvalidExampleTypeError(type(row).__name__).prefixed(expected)
    item = Item(without_pillow(dict(row)))
    item.number, item.folder = number, folder
    return item


def open_examples(config: SourceConfig, purpose: str = TRAIN, evaluated: Collection[str] = ()) -> Source:
    function = None if config.columns else dataset_constructor.registered.get(config.hf_name or "")
    if config.preprocessing_fn:
        function = find_preprocessor(config.preprocessing_fn, config.preprocessing_setup)
    source = open_source(config, () if function else EXAMPLE_KEYS, purpose, evaluated)
    return Preprocessed(source, function) if function else source


def run_code_file(path: UserCode) -> None:
    """Runs one of `code_paths`, which may register preprocessors."""
    path.check_trusted()
    try:
        runpy.run_path(str(path))
    except Exception as error:
        raise ConfigError("code_paths", f"cannot run {path}: {describe_error(error)}") from None


def find_preprocessor(code: UserCode, setup: PreprocessingSetup | None = None) -> Preprocessor:
    code = UserCode.of(code, code.key or _KEY, code.is_trusted)
    if setup:
        return _set_up(code, setup)
    return dataset_constructor.registered.get(code) or code.load_function("row", known=dataset_constructor.registered)


class _Settings(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        return self.get(name)


def _set_up(code: UserCode, setup: PreprocessingSetup) -> Preprocessor:
    """As under `Dataset.map`, a row keeps the columns that the function neither replaces nor asks to have removed."""
    make = code.load_function("settings")
    with code.calling():
        made = make(_Settings(setup.settings))
    function, options = made if isinstance(made, tuple) and len(made) == 2 else (made, {})
    if not (callable(function) and isinstance(options, Mapping)):
        raise code.error("must return a function for the rows, or that function and a dict with remove_columns.")
    if options.get("batched") or options.get("with_indices"):
        raise code.error("asks for batches or indices, and its function gets one row at a time. Remove that option.")
    removed = [names] if isinstance(names := options.get("remove_columns") or (), str) else names
    keywords = dict(options.get("fn_kwargs") or {})
    if setup.tokenizer and "tokenizer" in inspect.signature(function).parameters:
        with code.calling():
            keywords["tokenizer"] = _tokenizer_named(setup.tokenizer)

    def mapped(row: dict[str, Any]) -> dict[str, Any]:
        changes = function(row, **keywords) or {}
        return {key: value for key, value in row.items() if key not in removed} | dict(changes)

    return mapped


@functools.lru_cache(1)
def _tokenizer_named(name: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


@dataset_constructor.register("tatsu-lab/alpaca")
def _cut_after_the_response_heading(row: dict[str, Any]) -> dict[str, Any]:
    prompt, response = row["text"].split("### Response:")
    return {"prompt": f"{prompt}### Response:", "response": response}


@dataset_constructor.register("HuggingFaceH4/databricks_dolly_15k")
def _keep_alpaca_keys(row: dict[str, Any]) -> dict[str, Any]:
    return {key: row[key] for key in ("instruction", "input", "output")}


@dataset_constructor.register("bigscience/P3")
def _end_inputs_with_a_colon(row: dict[str, Any]) -> dict[str, Any]:
    return {"prompt": row["inputs"] + ":", "response": row["targets"]}


@dataset_constructor.register("Muennighoff/P3", "Muennighoff/flan")
def _separate_inputs_from_targets(row: dict[str, Any]) -> dict[str, Any]:
    prompt, response = row["inputs"], row["targets"]
    is_separated = prompt[-1:].isspace() or response[:1].isspace()
    return {"prompt": prompt, "response": response if is_separated else f" {response}"}


@dataset_constructor.register("teknium/OpenHermes-2.5")
def _keep_conversations(row: dict[str, Any]) -> dict[str, Any]:
    return {"conversations": row["conversations"]}


@dataset_constructor.register("math-ai/StackMathQA")
def _chat_of_q_and_a(row: dict[str, Any]) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": row["Q"]}, {"role": "assistant", "content": row["A"]}]}


@dataset_constructor.register("AI-MO/NuminaMath-CoT")
def _keep_messages(row: dict[str, Any]) -> dict[str, Any]:
    return {"messages": row["messages"]}
