"""Builds the task from the model's config and tokenizer, before any weights load.

That includes choosing the objective that the rows call for, and checking its teacher or reference.
"""

import datetime
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from llmfoundry.checkpoints.store import Checkpoint, find_checkpoint
from llmfoundry.config import Config
from llmfoundry.config.conflicts import objective_conflicts
from llmfoundry.config.schema.model import NO_MODEL, TokenizerConfig
from llmfoundry.config.schema.objective import OBJECTIVE_FOR_ROWS, CustomConfig, ObjectiveConfig, read_objective
from llmfoundry.data.images.image import images_of
from llmfoundry.data.readers.sources import Source, good_rows
from llmfoundry.data.rows.preferences import kind_of
from llmfoundry.distributed.world import World
from llmfoundry.engines.precision import COMPUTE_DTYPES
from llmfoundry.models import hub
from llmfoundry.models.identity import adapter_file, base_digests, files_digest
from llmfoundry.models.lora.stored import architecture_of_adapter, embedding_rows_of_adapter
from llmfoundry.models.quantization import quantized_count, saved_bytes
from llmfoundry.models.vision.processor_files import template_for_images
from llmfoundry.objectives import custom
from llmfoundry.preflight import resolve
from llmfoundry.preflight.data.lengths import with_lengths
from llmfoundry.preflight.findings import Findings, Notice
from llmfoundry.preflight.memory.tower import frozen_tower_bytes
from llmfoundry.storage.location import locate
from llmfoundry.tasks import TASKS
from llmfoundry.tasks.causal_lm import CausalLMTask, ExampleParser, FrozenLMTask
from llmfoundry.tasks.class_labels import LabelParser
from llmfoundry.tasks.task import RowParser, Task
from llmfoundry.utils.exceptions import ConfigError

_ROWS_SAMPLED = 100


def prepare_parser(config: Config, sources: Mapping[str, Source], findings: Findings) -> RowParser:
    parser = TASKS[config.task.name].PARSER(config)

    def training_examples() -> Iterator[Any]:
        for key, dataset in config.train_loader.sources("train_loader").items():
            yield from good_rows(sources.get(key), parser.parse, dataset)

    findings.attempt(parser.learn, training_examples())
    if isinstance(parser, LabelParser):
        findings.warnings += [Notice(kind, message) for kind, message in parser.doubts()]
    return parser


def prepare_task(
    config: Config,
    parser: RowParser,
    today: datetime.date,
    findings: Findings,
    sources: Mapping[str, Source] | None = None,
) -> Task | None:
    """Returns the task, with the settings that depend on the model resolved in its `config`, or None on an error.

    A run that has been stored needs no `sources`.
    """
    if config.model.pretrained_model_name_or_path == NO_MODEL:
        return None
    task_type = TASKS[config.task.name]
    if not (pinned := findings.attempt(resolve.with_pinned_model, config)):
        return None
    config = pinned.with_changes(parser.learned)
    if config.origin.for_images and _has_images(config, parser, sources or {}):
        config = config.with_changes(config.origin.for_images)
    architecture = findings.attempt(hub.load_architecture, config.model)
    if not architecture or not findings.attempt(task_type.KIND.check, architecture, config.task.name):
        return None
    if config.model.pretrained and task_type.KIND.has_new_head:
        findings.attempt(task_type.KIND.check_weight_names, architecture)
    if not (adapted := findings.attempt(resolve.with_adapter_settings, config, architecture)):
        return None
    config = adapted
    tokenizer = findings.attempt(hub.load_tokenizer, config.tokenizer, config.model, task_type.KIND.has_new_head)
    # A head cannot be built without labels. Checking the training rows will report why there are none.
    if tokenizer is None or (isinstance(parser, LabelParser) and not parser.labels):
        return None
    if (marked := resolve.with_markers_of_template(config, tokenizer)) is not config:
        config, tokenizer = marked, hub.load_tokenizer(marked.tokenizer, marked.model)
    config = resolve.with_embedding_resizing(config, architecture, tokenizer)
    adapter = config.model.pretrained_lora_id_or_path
    if config.model.allow_embedding_resizing:
        shape = architecture.get_text_config()
        shape.vocab_size = max(shape.vocab_size, len(tokenizer), embedding_rows_of_adapter(adapter) if adapter else 0)
    if adapter and task_type.KIND.has_new_head and (merged := architecture_of_adapter(adapter)):
        architecture.id2label, architecture.architectures = merged.id2label, merged.architectures

    config = findings.attempt(resolve.with_class_of_adapter, config, architecture) or config
    if template := _template_of_processor(config, architecture, tokenizer, parser, sources or {}):
        config, tokenizer.chat_template = config.with_changes({"tokenizer.chat_template": template}), template
    if config.origin.check_own_template and not config.tokenizer.chat_template:
        findings.attempt(config.origin.check_own_template, architecture.model_type, bool(tokenizer.chat_template))
    config = resolve.with_template(config, tokenizer, today)
    config = with_lengths(config, architecture, tokenizer, findings)
    if not (resolved := findings.attempt(task_type.with_defaults, config, architecture, tokenizer)):
        return None

    stored_labels = [*architecture.id2label.values()] if task_type.KIND.is_stored_in(architecture) else None
    task = findings.attempt(task_type, resolved, architecture, tokenizer, parser)
    if task_type.KIND.has_new_head and stored_labels:
        _about_head(config, stored_labels, [*architecture.id2label.values()], findings)
    if task and config.processor.changes_images and not findings.attempt(lambda: task.processor):
        return None
    return task


def _template_of_processor(
    config: Config, architecture: Any, tokenizer: Any, parser: RowParser, sources: Mapping[str, Source]
) -> str | None:
    """A run on images takes the template that was published for them, unless the user has chosen one."""
    has_own = bool(tokenizer.chat_template)
    if not (sources and config.task.is_causal) or config.tokenizer.chat_template or (has_own and config.tokenizer.name):
        return None
    if (template := template_for_images(config.model, architecture)) in (None, tokenizer.chat_template):
        return None
    return template if _has_images(config, parser, sources) else None


def _has_images(config: Config, parser: RowParser, sources: Mapping[str, Source]) -> bool:
    parts = config.train_loader.sources("train_loader").items()
    examples = (each for key, dataset in parts for each in good_rows(sources.get(key), parser.parse, dataset))
    return any(map(images_of, examples))


def _about_head(config: Config, stored: list[str], wanted: list[str], findings: Findings) -> None:
    mismatch = f"the model's head has {len(stored)} labels, and the data {len(wanted)}"
    if len(stored) == len(wanted):
        if other := [name for name in stored if name not in wanted and not name.startswith("LABEL_")]:
            message = f"The head starts from one that was trained on other labels, such as {other[0]!r}."
            findings.warnings.append(Notice("new_head", message))
    elif config.model.ignore_mismatched_sizes:
        findings.warnings.append(Notice("new_head", f"The head starts afresh: {mismatch}."))
    else:
        findings.errors.append(ConfigError("model.ignore_mismatched_sizes", f"it is false, but {mismatch}."))


def with_objective(config: Config, sources: Mapping[str, Source], findings: Findings) -> Config:
    """Returns the config with an objective. If it names none, the commonest kind among the first rows decides.

    A class of the user's is loaded here.
    """
    settings: ObjectiveConfig | None = None
    if type(config.objective) is CustomConfig:
        settings = findings.attempt(custom.loaded, config.objective)
    elif not config.objective.model_fields_set and config.task.is_causal:
        kinds = Counter(_kinds_of_first_rows(config, sources))
        if kinds and (name := OBJECTIVE_FOR_ROWS[kinds.most_common(1)[0][0]]) != config.objective.name:
            settings = read_objective(name)
    if not settings:
        return config
    config = config.with_changes({"objective": settings})
    if not config.optimizer.is_decoupled and "lr" not in config.optimizer.model_fields_set:
        config = config.with_changes({"optimizer.lr": config.objective.default_lr(config.model.has_adapter)})
    findings.errors += objective_conflicts(config)
    return config


def _kinds_of_first_rows(config: Config, sources: Mapping[str, Source]) -> Iterator[str]:
    for key, dataset in config.train_loader.sources("train_loader").items():
        yield from good_rows(sources.get(key), kind_of, dataset, _ROWS_SAMPLED)


def with_pinned_frozen_model(config: Config) -> Config:
    for key, frozen in config.objective.frozen_models.items():
        pinned = hub.pinned(frozen.as_model).model_dump(include={"pretrained_model_name_or_path", "revision"})
        config = config.with_changes({key: frozen.with_changes(pinned)})
    return config


def prepare_frozen_task(task: Task) -> FrozenLMTask | None:
    """Return the task of the run's teacher or named reference, if it has one."""
    config = task.config
    if not (config.objective.frozen_models and config.task.is_causal):
        return None
    ((key, frozen),) = config.objective.frozen_models.items()
    model = frozen.as_model
    architecture = hub.load_architecture(model)
    try:
        FrozenLMTask.KIND.check(architecture, config.task.name)
    except ConfigError:
        raise ConfigError(key, f"this {architecture.model_type} is no causal language model.") from None
    _check_same_tokenizer(key, task, hub.load_tokenizer(TokenizerConfig(), model))
    if architecture.get_text_config().vocab_size < min(
        len(task.tokenizer), task.architecture.get_text_config().vocab_size
    ):
        raise ConfigError(key, "it has fewer embeddings than the tokenizer has tokens.")
    longest = max(dataset.max_seq_len or 0 for dataset in config.datasets.values())
    if (context := hub.context_length(architecture)) and context < longest:
        raise ConfigError(key, f"its context is {context:,} tokens. Set max_seq_len to that or less.")

    own_config = config.with_changes({"model": model, "optimizer.disable_grad": []})
    frozen_task = FrozenLMTask(own_config, architecture, task.tokenizer, ExampleParser(own_config))
    frozen_task.album = task.album
    share_layout_with_teacher(task, frozen_task)
    return frozen_task


def share_layout_with_teacher(task: Task, frozen_task: Task | None) -> None:
    if task.config.objective.has_teacher:
        assert isinstance(task, CausalLMTask)
        assert isinstance(frozen_task, CausalLMTask)
        task.share_layout_with(frozen_task)


def _check_same_tokenizer(key: str, task: Task, tokenizer: Any) -> None:
    ours, theirs = task.tokenizer.get_vocab(), tokenizer.get_vocab()
    if differing := [token for token, number in ours.items() if theirs.get(token) != number]:
        example = min(differing, key=ours.get)
        reason = f"its tokenizer is not the run's: {len(differing):,} tokens differ, such as {example!r}."
        raise ConfigError(key, f"{reason} Choose a model that has the same tokenizer.")


def frozen_model_bytes(task: Task, world: World, precision: str, is_run_sharded: bool) -> int:
    """Return the memory that the teacher or the named reference takes on each device."""
    if not (frozen := task.frozen_task):
        return 0
    model, width = frozen.empty_module().model, COMPUTE_DTYPES[precision].itemsize
    size = width * sum(parameter.numel() for parameter in model.parameters())
    quantization = frozen.config.model.quantization
    size -= saved_bytes(quantized_count(model, quantization), quantization, width)
    return (size // world.size if is_run_sharded else size) + frozen_tower_bytes(frozen, model, width)


def starting_checkpoint(config: Config) -> Checkpoint | None:
    """Return the checkpoint whose weights the run's first step started from, if it was not the model itself."""
    if not (path := config.starting_checkpoint):
        return None
    if not (checkpoint := find_checkpoint(locate(path))):
        advice = "Put it back, or start a new run from this one's weights with load_weights_only: true."
        raise ConfigError("load_path", f"the run's reference model is the checkpoint at {path}. {advice}")
    return checkpoint


def reference_digest(task: Task) -> str | None:
    """Return a digest of the teacher or the reference, so that a resumed run can check that it is the same."""
    config = task.config
    for frozen in config.objective.frozen_models.values():
        model = frozen.as_model
        return " ".join([*base_digests(model).values(), "8 bits" if model.load_in_8bit else str(model.load_in_4bit)])
    if not (task.objective and task.objective.uses_reference):
        return None
    # The seed counts because it initializes a new adapter or new embedding rows.
    parts = [*base_digests(config.model).values(), str(config.seed)]
    if adapter := config.model.pretrained_lora_id_or_path:
        parts.append(files_digest([adapter_file(adapter)]))
    if checkpoint := starting_checkpoint(config):
        parts.append(checkpoint.digest())
    return " ".join(parts)
