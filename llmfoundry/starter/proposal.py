"""Turns a reading of the user's data into the text of a config, and tries the rows as a run would read them."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from llmfoundry.config import load_config
from llmfoundry.config.load import escaped
from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.config.schema.task import TEXT_GENERATION
from llmfoundry.data.readers.files import ROW_SUFFIXES, TEST, TRAIN, VALIDATION, list_folder, split_named_in
from llmfoundry.data.readers.reader import format_suffix, parsed
from llmfoundry.data.rows.examples import Chat, Message, as_chat
from llmfoundry.data.rows.preferences import Pair, Rated
from llmfoundry.data.rows.unused_keys import is_guarded, unpicked_keys
from llmfoundry.starter.names import LANGUAGES, Role, is_english
from llmfoundry.starter.presets import T5_LANGUAGES, VISION, preset_for, writes_with_t5
from llmfoundry.starter.reading import ENTITIES, READERS, SINGLE_LABEL, SUMMARIZATION, TRANSLATION, Reading, Wishes
from llmfoundry.starter.rl import objective_lines
from llmfoundry.starter.table import Column, Table
from llmfoundry.utils.exceptions import ConfigError, InvalidDatasetError, UserError
from llmfoundry.utils.terminal import log
from llmfoundry.utils.words import counted

_HOLDOUT, _MOST_HELD_OUT, _FEWEST_ROWS_FOR_HOLDOUT = 0.1, 500, 10
_LOADERS = {VALIDATION: "eval_loader", TEST: "test_loader"}
_FEWEST_CHARACTERS_IN_A_TOKEN = 2.5
_SHARE_OF_A_RARE_LABEL = 0.05
# Trying a row decodes its images.
_MOST_TRIED_WITH_IMAGES = 500

Settings = dict[str, tuple[Any, str]]
"""Each key's value, and a comment on it."""


def config_text(table: Table, reading: Reading, wishes: Wishes) -> str:
    """Returns the config. Raises if most rows could not be trained, and skips and reports a few such rows."""
    unused = reading.left_out_of(table)
    used = [each for each in table.columns if each not in unused]
    texts, has_images = [each for each in used if not each.has_images], reading.has_images_in(table)
    english = is_english(text for each in texts if each.role != Role.LABEL for text in each.texts)
    reading, system_prompt = _within_reach_of_t5(reading, english, wishes)
    preset = preset_for(reading.task, reading.objective, english and not reading.languages, has_images, wishes.model)
    # A chat may hold its images, whose bytes are no text.
    texts = [each for each in texts if not (has_images and each.is_chat)]
    if reading.task == TEXT_GENERATION and _has_long_rows(reading, texts, preset.context):
        # The model for other languages also has the longer context.
        preset = preset_for(reading.task, reading.objective, False, has_images, wishes.model)
    task, dataset = _task_settings(reading, wishes), _dataset_settings(table, reading, used, wishes)
    if system_prompt:
        dataset["system_prompt"] = system_prompt, ""
    if _has_long_rows(reading, texts, preset.context):
        dataset["on_too_long"] = "drop", "some rows may not fit this model's context; `validate` counts them"
    trial = _Trial(table, reading, task, dataset, _MOST_TRIED_WITH_IMAGES if has_images else None)
    beside = dict(_files_beside(table, trial, wishes.encoding))
    if trial.errors:
        log.warning(f"{counted(len(trial.errors), 'row')} cannot be used, and will be skipped. {trial.errors[0]}")
        dataset["on_bad_rows"] = "skip", f"such as {trial.errors[0].file}:{trial.errors[0].line}; `validate` lists them"
    rows = len(table.lines)
    if VALIDATION not in beside and rows >= _FEWEST_ROWS_FOR_HOLDOUT:
        share = float(f"{min(_HOLDOUT, _MOST_HELD_OUT / rows):.1g}")
        key, value = ("holdout", share) if table.is_whole else ("carve", {VALIDATION: min(_MOST_HELD_OUT, rows // 10)})
        dataset[key], rows = (value, "these rows are not trained on, but evaluated"), round(rows * (1 - share))
    batch_size, epochs = preset.schedule(rows)

    lines = [] if reading.task == TEXT_GENERATION else [f"task: {_as_yaml(task if len(task) > 1 else reading.task)}"]
    lines += ["model:", f"  pretrained_model_name_or_path: {_as_yaml(preset.model)}  # a hub name, or a folder"]
    if reading.task == TEXT_GENERATION:
        lines.append("  peft_config: {r: 16, lora_alpha: 32}  # LoRA; leave it out to train every weight")
    if preset.model == VISION.model:
        lines += ["processor:", "  kwargs: {do_image_splitting: false}  # true reads small print, at 13 times the cost"]
    if reading.objective == "grpo":
        lines += objective_lines(trial.last_replies(table))
    elif reading.objective != "sft":
        lines.append(f"objective: {reading.objective}")
    lines += ["", "train_loader:", "  dataset:"]
    lines += (f"    {key}: {_as_yaml(value)}{f'  # {note}' if note else ''}" for key, (value, note) in dataset.items())
    if reading.task == TEXT_GENERATION and not (system_prompt or reading.is_of_documents):
        lines.append("    # system_prompt: Say here what the model is to do.")
    for split, path in beside.items():
        source = {"path": path} | ({"encoding": wishes.encoding} if wishes.encoding else {})
        lines += [f"{_LOADERS[split]}:", f"  dataset: {_as_yaml(source)}"]
    lines += ["", f"# These suit {'' if table.is_whole else 'over '}{counted(len(table.lines), 'row')}."]
    lines += [f"max_duration: {epochs if table.is_whole else 1}ep", f"global_train_batch_size: {batch_size}"]
    if preset.lr:
        lines.append(f"optimizer: {{lr: {preset.lr:.1e}}}  # a larger model needs less".replace("e-0", "e-"))
    lines += ["", f"save_folder: {_as_yaml(f'runs/{_name_of(Path(table.path))}')}"]
    return "".join(f"{line}\n" for line in lines)


def _within_reach_of_t5(reading: Reading, is_english: bool, wishes: Wishes) -> tuple[Reading, str | None]:
    """T5 writes four languages. For others a chat model translates or summarizes, and this returns its instruction."""
    is_known = T5_LANGUAGES.issuperset(reading.languages) if reading.languages else is_english
    if not writes_with_t5(reading.task) or is_known or wishes.model:
        return reading, None
    if wishes.task:
        reason = "the default model for it does not know these languages. Name an encoder-decoder with --model"
        raise ConfigError("--task", f"{reason}, or leave this flag out to train a chat model.")
    as_chat = replace(
        reading, task=TEXT_GENERATION, columns=dict(zip(("prompt", "response"), reading.columns.values(), strict=True))
    )
    if reading.task == SUMMARIZATION:
        return as_chat, "Summarize the text in its own language."
    if not reading.languages:
        return as_chat, "Translate the text."
    return as_chat, "Translate from {} to {}.".format(*(LANGUAGES[code] for code in reading.languages))


def _task_settings(reading: Reading, wishes: Wishes) -> dict[str, Any]:
    task: dict[str, Any] = {"name": reading.task}
    if reading.task == TRANSLATION:
        task |= zip(("source_lang", "target_lang"), reading.languages, strict=False)
        if not (reading.languages and T5_LANGUAGES.issuperset(reading.languages)):
            task["prefix"] = ""
    if wishes.labels:
        task["labels"] = list(wishes.labels)
    return task


def _dataset_settings(table: Table, reading: Reading, used: Sequence[Column], wishes: Wishes) -> Settings:
    dataset: Settings = {"path": (table.path, "")}
    if wishes.encoding:
        dataset["encoding"] = wishes.encoding, ""
    unused = [each for each in table.columns if each not in used]
    note = f"leaves out {', '.join(repr(each.name) for each in unused)}" if unused else ""
    if not reading.columns:
        return dataset | {"path": (table.path, f"a run {note}" if note else "")}
    dataset["columns"] = reading.columns, f"a guess, which {note}" if note else "a guess"
    # A run would ask for these, as parts of the prompt or as ratings.
    ignored = [
        each.name
        for each in unused
        if each.role in (Role.PROMPT, Role.CONTEXT) or (each.is_class and any(map(each.says_the_same_as, used)))
        if is_guarded(each.name)
    ]
    return dataset | ({"ignore_keys": (ignored, "")} if ignored else {})


def _has_long_rows(reading: Reading, used: Sequence[Column], context: int | None) -> bool:
    """Whether a run might stop because it would lose many rows. Other tasks cut a long text, or read it in windows."""
    if not context or reading.is_of_documents or reading.task not in (TEXT_GENERATION, TRANSLATION, ENTITIES):
        return False
    lengths = [sum(map(len, texts)) for texts in zip(*(each.texts for each in used), strict=True)]
    return 50 * sum(length > _FEWEST_CHARACTERS_IN_A_TOKEN * context for length in lengths) > len(lengths)


class _Trial:
    """Reads rows as a run would, but without a model. It adds the labels to `task` where a run would ask for them."""

    def __init__(
        self, table: Table, reading: Reading, task: dict[str, Any], dataset: Settings, most_rows: int | None
    ) -> None:
        self._most_rows = most_rows
        settings = {key: value for key, (value, _) in dataset.items()}
        self._keys = {"model": {"pretrained_model_name_or_path": "-"}, "train_loader": {"dataset": escaped(settings)}}
        self._format = load_config({**self._keys, "task": escaped(task)}).first_dataset
        self._read = READERS[reading.objective]
        if reading.task != TEXT_GENERATION:
            self._read = self._parser(table, task)
        self.errors: list[UserError] = []
        if refusal := self.refusal_of(table, self._format):
            refusal.error = refusal.error.replace("task.labels", "task.labels (--labels A,B,... for init)", 1)
            if "dataset.fetch_images" in refusal.error:
                refusal.error += " init downloads nothing, so start from the config in docs/images.md."
            raise refusal

    def _parser(self, table: Table, task: dict[str, Any]) -> Callable[[Any, FormatConfig], Any]:
        from llmfoundry.tasks import TASKS
        from llmfoundry.tasks.class_labels import Unlabelled, in_order, may_mark_no_label

        parser = TASKS[task["name"]].PARSER(load_config({**self._keys, "task": escaped(task)}))
        examples = list(table.readable(parser.parse, self._format))
        labels = in_order(label for each in examples for label in getattr(each, "labels", ()))
        # The rest of a large file may have other labels.
        if table.is_whole:
            parser.learn(examples)
        if task["name"] == SINGLE_LABEL and "labels" not in task and may_mark_no_label(labels):
            is_rare = sum("-1" in each.labels for each in examples) < _SHARE_OF_A_RARE_LABEL * len(examples)
            is_class = {*labels} == {"-1", "0", "1"} and not is_rare
            log.warning(f"The label -1 is taken for {'a class' if is_class else 'no label'}. See task.labels.")
            task["labels"] = [each for each in labels if is_class or each != "-1"]
            return self._parser(table, task)

        def read(row: Any, config: FormatConfig) -> Any:
            example = parser.parse(row, config)
            return None if isinstance(example, Unlabelled) else example, unpicked_keys(
                row, config, config.columns or {}
            )

        return read

    def last_replies(self, table: Table) -> list[Message]:
        read = table.readable(self._read, self._format, only_sample=True)
        return [as_chat(example).messages[-1] for example, _ in read if not _teaches_nothing(example)]

    def refusal_of(self, table: Table, config: FormatConfig | None = None) -> UserError | None:
        """Returns the first error if most of the rows have one. Otherwise their errors are added to `errors`."""
        errors, unlabelled, config = [], 0, config or self._format.as_evaluated()
        for line, raw in (lines := table.lines[: self._most_rows]):
            try:
                example, _ = self._read(parsed(raw), config)
                unlabelled += example is None
                if _teaches_nothing(example):
                    raise InvalidDatasetError("A text of the row is empty, or its two replies are the same.")
            except UserError as error:
                errors.append(error.at(table.path, line))
        if 2 * (len(errors) + unlabelled) > len(lines):
            return errors[0] if errors else InvalidDatasetError("Most rows have no label.").at(table.path)
        self.errors += errors
        return None


def _teaches_nothing(example: Any) -> bool:
    if isinstance(example, Pair):
        return example.chosen == example.rejected or any(map(_teaches_nothing, (example.chosen, example.rejected)))
    if isinstance(example, Rated):
        return _teaches_nothing(example.reply)
    if isinstance(example, Chat):
        return not any(
            each["content"].strip() or each.get("tool_calls")
            for each in example.messages
            if each["role"] == "assistant"
        )
    texts = [getattr(example, key) for key in ("prompt", "response", "source", "target") if hasattr(example, key)]
    return not all(text.strip() for text in texts) or not "".join(getattr(example, "texts", "-")).strip()


def _files_beside(table: Table, trial: _Trial, encoding: str | None) -> Iterator[tuple[str, str]]:
    """Yields the files that are named as the data is, but for validation or testing, if their rows can be scored."""
    data = Path(table.path)
    if split_named_in(data.name) not in (TRAIN, None):
        return
    names = [name for name in list_folder(str(data.parent)) if format_suffix(name) in ROW_SUFFIXES]
    for split in _LOADERS:
        alike = [name for name in names if split_named_in(name) == split and _own_words(name) == _own_words(data.name)]
        for name in sorted(alike, key=lambda name: format_suffix(name) != format_suffix(data.name))[:1]:
            path = str(data.with_name(name))
            try:
                refusal = trial.refusal_of(Table.read(path, encoding))
            except UserError as error:
                refusal = error
            if refusal:
                log.warning(f"{name} is not used for evaluation. {refusal}")
            else:
                yield split, path


def _own_words(name: str) -> list[str]:
    """Returns the words of a file's name, apart from its suffix, its split and the hash that the hub gives a shard."""
    stem = re.sub(r"-\d{5}-of-\d{5}.*", "", name.rpartition(".")[0].removesuffix(format_suffix(name)))
    return [word for word in re.findall(r"[^\W_]+", stem.lower()) if not split_named_in(word) and word != "data"]


def _name_of(data: Path) -> str:
    """A file such as `train.csv` is known by its folder."""
    return (data.name.partition(".")[0] if _own_words(data.name) else data.resolve().parent.name) or "first"


def _as_yaml(value: object) -> str:
    """Returns a value as YAML on one line."""
    listed = yaml.safe_dump([escaped(value)], default_flow_style=True, sort_keys=False, allow_unicode=True, width=2**31)
    return listed.strip()[1:-1]
