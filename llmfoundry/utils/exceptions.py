"""Typed errors. All of them survive pickling, so they cross process boundaries whole."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.secrets import redact

ALLOWED_PROMPT_KEYS = {"prompt"}
ALLOWED_RESPONSE_KEYS = {"response", "completion"}
ALLOWED_MESSAGES_KEYS = {"messages"}

TrainDataLoaderLocation = "TrainDataloader"
EvalDataLoaderLocation = "EvalDataloader"

_PLACES_SHOWN = 10
_KINDS_SHOWN = 30
_AS_TEXT = "Write the exact text in double quotes, also if it is a number or JSON."


class BaseContextualError(Exception):
    """An error whose keyword arguments become attributes.

    `error` is the bare message, `file`, `line` and `offset` say where the fault is, `location` names the loader that
    met it, and `others` holds the further problems that the same checks found. Problems of one `kind` are reported as
    one, and `unlisted` counts those of this kind that were found and not kept.
    """

    location: str | None = None
    file: str | None = None
    line: int | None = None
    offset: int | None = None
    others: Sequence[BaseContextualError] = ()
    unlisted = 0
    _keys_named: tuple[str, ...] = ()
    """The config keys in the message of an error about a row."""

    def __init__(self, message: str, **attributes: Any) -> None:
        super().__init__(message)
        self.error = self.kind = message
        vars(self).update(attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the constructor with the message, which no subclass's signature accepts.
        return restore_error, (type(self), vars(self))

    def __str__(self) -> str:
        alike: dict[tuple[str | None, str], list[BaseContextualError]] = {}
        for problem in (self, *self.others):
            alike.setdefault((problem.file, problem.kind), []).append(problem)
        lines = [redact(_describe(problems), for_terminal=True) for problems in alike.values()]
        if len(lines) == 1:
            return lines[0]
        if len(lines) > _KINDS_SHOWN:
            lines[_KINDS_SHOWN:] = [f"... and {len(lines) - _KINDS_SHOWN} more"]
        count = sum(1 + problem.unlisted for problem in (self, *self.others))
        return "\n".join([f"{count:,} problems:", *(f"- {line}" for line in lines)])

    def at(self, file: str | None, line: int | None = None) -> Self:
        self.file, self.line = file, line
        return self

    def prefixed(self, words: str) -> Self:
        """Puts `words` before the message. The error keeps its `kind`, so it is still grouped with similar errors."""
        self.error = words + self.error
        self.args = (self.error,)
        return self


def restore_error(kind: type[BaseContextualError], attributes: Mapping[str, Any]) -> BaseContextualError:
    """Rebuild an error from its attributes, without its own constructor."""
    error = kind.__new__(kind)
    error.args = (attributes["error"],)
    vars(error).update(attributes)
    return error


def rename_keys_for_user(errors: Iterable[BaseContextualError]) -> None:
    """Rewrites the config keys in errors about rows to the user's names for them.

    Such errors are created with our own key names, because the token cache keeps them for any later run.
    """
    for error in errors:
        for key in error._keys_named:
            error.error = error.error.replace(key, user_key(key))


def raise_together(problems: Sequence[BaseContextualError]) -> None:
    """Raise the first problem, if there is one, with the rest attached as its `others`."""
    flat = [each for problem in problems for each in (problem, *problem.others)]
    for problem in flat:
        problem.others = ()
    if flat:
        flat[0].others = flat[1:]
        raise flat[0]


def check_format_version(found: int, newest_known: int, error_type: type[UserError], file: object = None) -> None:
    """Raises `error_type` for something that a newer release wrote in a format that this one does not know.

    All that is stored carries the version of its format, which is checked before anything else is read.
    """
    if found > newest_known:
        message = (
            f"It has format version {found}, which needs a newer llmfoundry. "
            f"This one reads versions up to {newest_known}."
        )
        raise error_type(message).at(None if file is None else str(file))


def describe_place(file: str | None, line: int | None) -> str:
    return ":".join(str(part) for part in (file, line) if part is not None)


def _describe(alike: Sequence[BaseContextualError]) -> str:
    first = alike[0]
    place = describe_place(first.file, first.line)
    if first.offset is not None:
        place += f" (at byte {first.offset})"
    text = f"{place}: {first.error}" if place else first.error
    lines = sorted({each.line for each in alike if each.line is not None and each.line != first.line})
    if lines:
        shown = ", ".join(map(str, lines[:_PLACES_SHOWN])) + (", ..." if len(lines) > _PLACES_SHOWN else "")
        more = len(lines) + sum(each.unlisted for each in alike)
        text += f" The same on {more:,} more {'lines' if more > 1 else 'line'}: {shown}"
    return text


def listed(names: Iterable[Any]) -> str:
    return ", ".join(sorted(map(repr, names))) or "none"


class UserError(BaseContextualError):
    """Something that the user can fix. The command line prints it without a traceback and exits with 2."""


class RankFailedError(BaseContextualError):
    """Another rank raised or was killed, so this one cannot go on."""


class TrainingInterruptedError(BaseContextualError):
    signal_number: int

    def __init__(self, signal_number: int, step: int, checkpoint: str, resume_command: str) -> None:
        super().__init__(
            f"Stopped by signal {signal_number} after step {step}, which is saved in {checkpoint}. To continue:\n"
            f"  {resume_command}",
            signal_number=signal_number,
            step=step,
            checkpoint=checkpoint,
            resume_command=resume_command,
        )


class ConfigError(UserError):
    key: str

    def __init__(self, key: str, reason: str) -> None:
        key = user_key(key)
        super().__init__(f"{key}: {reason}" if key else reason, key=key, reason=reason)


class UserCodeError(ConfigError):
    """The user's own function or class has raised, or has returned something of the wrong shape."""


class NoLearningSignalError(UserError):
    """The rewards of a run's first steps have not told any reply from another."""


class SamplerError(ConfigError):
    """The server that samples the replies cannot be reached, or does not suit the run."""

    def __init__(self, reason: str, is_unreachable: bool = False) -> None:
        super().__init__("objective.sampler", reason)
        self.is_unreachable = is_unreachable


class NoModelError(ConfigError):
    """The job names no model, and all other checks have passed. `figures` holds the part of the plan that is known."""

    figures: dict[str, Any]

    def __init__(self, figures: Mapping[str, Any]) -> None:
        super().__init__("model.pretrained_model_name_or_path", "training needs a model.")
        self.figures = dict(figures)


class LaunchError(UserError):
    """The processes were started in a way that cannot work."""


class ModelUnavailableError(UserError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"Cannot load {name!r}: {reason}", name=name, reason=reason)


class RunFolderError(UserError):
    """The run folder cannot be used as asked."""


class CheckpointError(UserError):
    """A checkpoint cannot be written, read, or continued exactly."""


class NonFiniteLossError(UserError):
    def __init__(self, step: int, examples: Sequence[str], advice: str) -> None:
        message = f"The loss or its gradient is not finite at step {step}. {advice}\nExamples: {', '.join(examples)}."
        super().__init__(message, step=step, examples=list(examples), advice=advice)


class OutOfMemoryError(UserError):
    """A micro-batch does not fit on the device."""


class InputFileError(UserError):
    """A file is missing or cannot be read."""


class BrokenLineError(UserError):
    """A line of a data file cannot be read as one row."""


class MisconfiguredHfDatasetError(UserError):
    def __init__(self, dataset_name: str, split: str | None = None, reason: str = "") -> None:
        message = f"Cannot load the data set {dataset_name!r} (split {split!r}). {reason}".strip()
        super().__init__(message, dataset_name=dataset_name, split=split, reason=reason)


class InvalidDatasetError(UserError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The data set cannot be used: {reason}", reason=reason)


class NotEnoughDatasetSamplesError(UserError):
    def __init__(
        self,
        dataset_name: str,
        split: str | None,
        dataloader_batch_size: int,
        world_size: int,
        full_dataset_size: int,
        minimum_dataset_size: int,
    ) -> None:
        super().__init__(
            f"{dataset_name} has {full_dataset_size} examples, and drop_last needs a whole batch of "
            f"{minimum_dataset_size}. Set train_loader.drop_last: false or lower "
            f"{user_key('global_train_batch_size')}.",
            dataset_name=dataset_name,
            split=split,
            dataloader_batch_size=dataloader_batch_size,
            world_size=world_size,
            full_dataset_size=full_dataset_size,
            minimum_dataset_size=minimum_dataset_size,
        )


class UnknownExampleTypeError(UserError):
    def __init__(self, example_keys: str | Iterable[Any], reason: str = "") -> None:
        """`example_keys` is the example's keys, the example itself, or a description of its keys."""
        found = example_keys if isinstance(example_keys, str) else listed(example_keys)
        general = (
            f"Found the keys {found}, which fit no example type. A prompt/response example has exactly "
            f"{listed(ALLOWED_PROMPT_KEYS)} and one of {listed(ALLOWED_RESPONSE_KEYS)}. A chat example has "
            f"{listed(ALLOWED_MESSAGES_KEYS)}, each with 'role' and 'content', and may have 'tools' and "
            "'chat_template_kwargs'. Remove any other key that the model has no need of. In a training config, "
            "dataset.ignore_extra_keys: true does that, and dataset.columns picks and renames keys."
        )
        super().__init__(f"Found the keys {found}. {reason}" if reason else general, example_keys=found)


class PreferenceDataError(UserError):
    def __init__(self, example_keys: Iterable[Any], reason: str = "They do not fit the objective.") -> None:
        found = listed(example_keys)
        super().__init__(f"Found the keys {found}. {reason}", example_keys=found)


class UnableToProcessPromptResponseError(UserError):
    def __init__(self, input: object, reason: str = "an error") -> None:
        super().__init__(f"dataset.preprocessing_fn raised {reason}.", input=input, reason=reason)


class MissingColumnError(UserError):
    _keys_named = ("dataset.columns",)

    def __init__(self, column: str, example_keys: Iterable[Any], setting: str = "dataset.columns") -> None:
        found = listed(example_keys)
        message = f"The row has the keys {found}, and no {column!r}. Name your columns in {setting}."
        super().__init__(message, column=column, example_keys=found)


class InvalidCellError(UserError):
    def __init__(self, column: str, rule: str, found: str = "") -> None:
        kind = f"The row's {column} {rule}"
        super().__init__(f"{kind}; found {found}." if found else f"{kind}.", column=column, kind=kind)


class BadImageError(UserError):
    may_pass = False
    """Whether a download has failed, which may succeed later."""

    def __init__(self, name: str, fault: str, detail: str = "", advice: str = "") -> None:
        detail = f" ({detail.rstrip('.')})" if detail else ""
        super().__init__(f"The image {name} {fault}{detail}. {advice}".rstrip(), kind=f"The image {fault}")


class UnknownLabelError(UserError):
    def __init__(self, label: str, known_labels: Sequence[str]) -> None:
        some = listed(known_labels[:_PLACES_SHOWN])
        if len(known_labels) > _PLACES_SHOWN:
            some += ", ..."
        super().__init__(f"The label {label[:80]!r} is in no training row. Those have {some}.", label=label)


class InvalidExampleTypeError(UserError):
    def __init__(self, example_type: str) -> None:
        message = f"An example, and each message in it, must be a mapping (a JSON object), not {example_type}."
        super().__init__(message, example_type=example_type)


class InvalidPromptTypeError(UserError):
    def __init__(self, prompt_type: str, name: str = "prompt") -> None:
        super().__init__(f"The {name} must be a string, not {prompt_type}. {_AS_TEXT}", prompt_type=prompt_type)


class InvalidResponseTypeError(UserError):
    def __init__(self, response_type: str, name: str = "response") -> None:
        super().__init__(f"The {name} must be a string, not {response_type}. {_AS_TEXT}", response_type=response_type)


class InvalidMessageTypeError(UserError):
    def __init__(self, message_type: str, key: str = "messages") -> None:
        super().__init__(f"{key!r} must be a list of messages, not {message_type}.", message_type=message_type)


class NotEnoughChatDataError(UserError):
    def __init__(self) -> None:
        super().__init__("A chat needs at least two messages.")


class InvalidLastChatMessageRoleError(UserError):
    def __init__(self, last_role: str, expected_roles: Iterable[str]) -> None:
        message = f"A chat must end with a message from {listed(expected_roles)}, not from {last_role!r}."
        super().__init__(message, last_role=last_role, expected_roles=expected_roles)


class IncorrectMessageKeyQuantityError(UserError):
    def __init__(self, keys: Iterable[str], reason: str = "") -> None:
        general = (
            "Beside 'role' and 'content' a message may have only 'name', 'reasoning_content', 'tool_call_id', "
            "'tool_calls' and 'weight'."
        )
        super().__init__(f"The message has the keys {listed(keys)}. {reason or general}", keys=keys)


class InvalidRoleError(UserError):
    def __init__(self, role: str, valid_roles: Iterable[str]) -> None:
        super().__init__(f"The role {role!r} is none of {listed(valid_roles)}.", role=role, valid_roles=valid_roles)


class InvalidContentTypeError(UserError):
    def __init__(
        self, content_type: str, rule: str = "A message's content must be a string or a list of text parts"
    ) -> None:
        super().__init__(f"{rule}, not {content_type}.", content_type=content_type)


class ConsecutiveRepeatedChatRolesError(UserError):
    def __init__(self, repeated_role: str) -> None:
        message = f"Two messages in a row are from {repeated_role!r}. Join them into one."
        super().__init__(message, repeated_role=repeated_role)


class ChatTemplateError(UserError):
    inner_message: str

    def __init__(self, template: str, sample: Any, inner_message: str) -> None:
        message = f"The chat template failed: {inner_message}. Fix the row, or set tokenizer.chat_template."
        super().__init__(message, template=template, sample=sample, inner_message=inner_message)


class InvalidConversationError(UserError):
    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class ExampleTooLongError(UserError):
    _keys_named = ("max_seq_len",)

    def __init__(self, max_seq_len: int, about_images: str = "") -> None:
        message = (
            f"The example is longer than max_seq_len ({max_seq_len} tokens). Raise that, or set dataset.on_too_long "
            "to drop or truncate."
        )
        super().__init__(f"{message} {about_images}".rstrip(), max_seq_len=max_seq_len, kind=message)


class FinetuningFileNotFoundError(UserError):
    def __init__(self, files_searched: Sequence[str], supported_extensions: Sequence[str]) -> None:
        message = f"None of these files exists: {', '.join(files_searched)}."
        super().__init__(message, files_searched=files_searched, supported_extensions=supported_extensions)


class OutputFolderNotEmptyError(UserError):
    def __init__(self, output_folder: str) -> None:
        super().__init__(f"{output_folder} is not empty. Name a new folder.", output_folder=output_folder)


# Nothing in this package raises the errors below. Programs written for llm-foundry import them.


class InvalidPromptResponseKeysError(UserError):
    def __init__(self, mapping: Mapping[str, str], example: Mapping[str, Any]) -> None:
        super().__init__(f"The columns {mapping} are not a prompt and a response.", mapping=mapping, example=example)


class MissingHuggingFaceURLSplitError(UserError):
    def __init__(self) -> None:
        super().__init__("A data set at a URL needs a split.")


class InvalidFileExtensionError(UserError):
    def __init__(self, dataset_name: str, valid_extensions: Sequence[str]) -> None:
        message = f"{dataset_name} has a file that ends in none of {listed(valid_extensions)}."
        super().__init__(message, dataset_name=dataset_name, valid_extensions=valid_extensions)
