"""Says what is wrong with a config, and which of its keys do nothing, in the file's own terms."""

import difflib
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from llmfoundry.config.data import HOLDOUT_LABEL
from llmfoundry.config.run import Config
from llmfoundry.config.section import Section
from llmfoundry.config.task import COLUMNS
from llmfoundry.utils.exceptions import ConfigError

_EVALUATION_KEYS = ("eval_interval", "eval_first", "eval_subset_num_batches", "device_eval_batch_size")

# What other trainers call things. Spelling alone would not lead to ours.
_SYNONYMS = {
    "batch_size": "global_train_batch_size",
    "epochs": "max_duration",
    "learning_rate": "optimizer.lr",
    "lora": "model.peft_config",
    "max_grad_norm": "algorithms.gradient_clipping.clipping_threshold",
    "max_steps": "max_duration",
    "grad_acc_steps": "global_train_batch_size",
    "num_train_epochs": "max_duration",
    "output_dir": "save_folder",
    "steps": "max_duration",
    "warmup_steps": "scheduler.t_warmup",
}


def explain(error: ValidationError, written: Mapping[str, Any], root: type[Section] = Config) -> list[ConfigError]:
    """One problem per key. A key that takes several forms fails each of them, and those complaints are merged."""
    by_key: dict[str, list[ErrorDetails]] = {}
    for detail in error.errors():
        by_key.setdefault(_key_of(detail, written), []).append(detail)
    sections = {key: section for key, section, _ in _written_sections(root, written)}
    problems = []
    for key, details in by_key.items():
        if any(other.startswith(f"{key}.") for other in by_key):
            continue
        parent, _, name = key.rpartition(".")
        if details[0]["type"] == "extra_forbidden" and parent in sections:
            problems.append(ConfigError(key, _unknown_key(root, sections[parent], parent, name)))
        else:
            problems.append(ConfigError(key, _reason(details)))
    return problems


def conflicts(config: Config) -> Iterator[ConfigError]:
    """Settings that are each valid and cannot hold together."""
    train = config.train_loader.dataset
    labels: list[str] = [*[HOLDOUT_LABEL] * bool(train.holdout), *train.carve]
    yield from _task_conflicts(config)
    for key, loader in config.eval_loaders.items():
        if loader.label in labels:
            yield ConfigError(f"{key}.label", f"{loader.label!r} is taken; give each evaluation set its own label.")
        labels.append(loader.label)
        if loader.name == "chunked":
            yield ConfigError(
                f"{key}.name", "evaluation reads each source's *.val.jsonl, or the files in dataset.path."
            )
        for name in (name for name in ("holdout", "carve") if getattr(loader.dataset, name)):
            yield ConfigError(f"{key}.dataset.{name}", "belongs in train_loader.dataset.")
    if config.is_chunked and config.train_subset_num_batches > 0:
        yield ConfigError("train_subset_num_batches", "the chunked loader does not count an epoch. Set max_duration.")
    if config.autoresume and not (config.save_folder or config.run_name):
        yield ConfigError("autoresume", "needs save_folder, to know which run to continue.")
    if config.autoresume and config.save_num_checkpoints_to_keep == 0:
        yield ConfigError("autoresume", "needs checkpoints, and save_num_checkpoints_to_keep is 0.")
    if config.keep_best and config.save_num_checkpoints_to_keep == 0:
        yield ConfigError("keep_best", "needs checkpoints, and save_num_checkpoints_to_keep is 0.")


def _task_conflicts(config: Config) -> Iterator[ConfigError]:
    task, own = config.task, COLUMNS.get(config.task.name)
    of_other_tasks = {key for keys in COLUMNS.values() for key in keys} - {"text"}
    for key, dataset in config.datasets.items():
        written = set(dataset.columns or ())
        if foreign := sorted(written.difference(own) if own else written & of_other_tasks):
            advice = f"It has {', '.join(own)}." if own else "Set task."
            yield ConfigError(f"{key}.columns", f"{task.name} has no column {foreign[0]}. {advice}")
    for key, loader in config.loaders.items():
        if not own and loader.dataset.decoder_only_format not in (None, task.is_causal):
            reason = "it is true for model.name: hf_causal_lm, and false for hf_t5."
            yield ConfigError(f"{key}.dataset.decoder_only_format", reason)
    if not task.is_causal and config.is_chunked:
        yield ConfigError("train_loader.name", f"chunks are for text generation, not for {task.name}.")
    if not task.is_causal and config.model.load_in_4bit:
        yield ConfigError("model.load_in_4bit", f"it is for text generation, not for {task.name}.")


def always_idle_keys(root: type[Section], written: Mapping[str, Any]) -> Iterator[str]:
    for prefix, section, mapping in _written_sections(root, written):
        for name in mapping:
            if name in section.NO_EFFECT:
                yield f"{_join(prefix, name)} ({section.NO_EFFECT[name]})"


def idle_keys(config: Config, written: Mapping[str, Any]) -> Iterator[str]:
    yield from always_idle_keys(Config, written)
    if config.load_weights_only and not config.load_path:
        yield "load_weights_only (there is no load_path)"
    for key, loader in config.eval_loaders.items():
        if loader.drop_last:
            yield f"{key}.drop_last (every evaluation row counts)"
        if loader.dataset.shuffle and "shuffle" in loader.dataset.model_fields_set:
            yield f"{key}.dataset.shuffle (evaluation reads rows in order)"
    if not config.task.is_causal:
        yield from (f"{key} (it is for text generation)" for key in _changed_for_generation(config))
    if config.data and "batch_size" in config.data.model_fields_set and written.get("global_train_batch_size"):
        yield "data.batch_size (global_train_batch_size is set)"


def _changed_for_generation(config: Config) -> Iterator[str]:
    yield from (
        f"tokenizer.{key}" for key in ("chat_template", "chat_template_kwargs") if getattr(config.tokenizer, key)
    )
    usual = {"apply_chat_template": False, "system_prompt": None, "target_prompts": "none"}
    for key, dataset in config.datasets.items():
        yield from (f"{key}.{name}" for name, value in usual.items() if getattr(dataset, name) not in (None, value))


def idle_evaluation_keys(config: Config) -> Iterator[str]:
    """For a run that turns out to have nothing to evaluate."""
    for key in _EVALUATION_KEYS:
        if getattr(config, key) != Config.model_fields[key].default:
            yield f"{key} (there is no data to evaluate on)"


def _join(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix else str(name)


def section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_in, typing.get_args(annotation))), None)


def _written_sections(
    section: type[Section], written: Any, prefix: str = ""
) -> Iterator[tuple[str, type[Section], Mapping[str, Any]]]:
    """Each mapping of the file with its dotted key and the section that it is meant to be."""
    if isinstance(written, list):
        for index, item in enumerate(written):
            yield from _written_sections(section, item, _join(prefix, index))
    elif isinstance(written, Mapping):
        yield prefix, section, written
        for name, field in section.model_fields.items():
            if not (inner := section_in(field.annotation)):
                continue
            value: Any = written.get(name)
            key = _join(prefix, name)
            is_by_name = typing.get_origin(field.annotation) is dict and isinstance(value, Mapping)
            for place, item in ((_join(key, each), value[each]) for each in value) if is_by_name else [(key, value)]:
                yield from _written_sections(inner, item, place)


def _schema_keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield _join(prefix, name)
        if (inner := section_in(field.annotation)) and name not in ("data", "parts", "test_loader"):
            yield from _schema_keys(inner, _join(prefix, name))


def _key_of(detail: ErrorDetails, written: Any) -> str:
    """pydantic's location, less the names that it gives to the members of a union."""
    path = []
    for part in detail["loc"]:
        if (isinstance(written, Mapping) and part in written) or (
            isinstance(written, list) and isinstance(part, int) and part < len(written)
        ):
            path.append(part)
            written = written[part]  # type: ignore[index]
    if detail["type"] == "missing" and detail["loc"][-1] not in path[-1:]:
        path.append(detail["loc"][-1])
    return ".".join(map(str, path))


def _unknown_key(root: type[Section], section: type[Section], parent: str, name: str) -> str:
    if name in section.REFUSED:
        return f"not supported; {section.REFUSED[name]}."
    siblings = [_join(parent, sibling) for sibling in section.model_fields]
    spelled = name.lower().replace("-", "_").replace(" ", "_")

    def likeness(key: str) -> float:
        ratio = difflib.SequenceMatcher(None, spelled, key.rpartition(".")[2]).ratio()
        # A key from another section wins only when it is clearly the closer one.
        return ratio + 0.15 * (key in siblings) + 0.01 * key.startswith(parent)

    candidates = [*siblings, *_schema_keys(root)]
    nearest = spelled if spelled in candidates and "." in spelled else max(candidates, key=likeness)
    hint = "" if parent else " Values of your own go under `variables`."
    meant = _SYNONYMS.get(spelled) if root is Config else None
    return f"{root.UNKNOWN_KEY}. The nearest valid key is {meant or nearest}.{hint}"


def _reason(details: Sequence[ErrorDetails]) -> str:
    kinds = {detail["type"] for detail in details}
    if "missing" in kinds:
        return "this key is required."
    if "value_error" in kinds:
        return next(f"{detail['ctx']['error']}." for detail in details if detail["type"] == "value_error")
    expected = dict.fromkeys(
        "a mapping of keys" if detail["type"] == "model_type" else detail["msg"].removeprefix("Input should be ")
        for detail in details
    )
    found = repr(details[0]["input"])
    return f"expected {', or '.join(expected)}; found {found[:80]}."
