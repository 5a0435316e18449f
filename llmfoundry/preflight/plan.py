"""Everything that can be settled before the weights load."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from llmfoundry.config import Config
from llmfoundry.config.duration import Clock
from llmfoundry.data.finetuning.loader import ExampleSet, IndexedLoader
from llmfoundry.data.sources import Source, open_source
from llmfoundry.distributed.launchers import idle_launcher_options
from llmfoundry.distributed.world import World
from llmfoundry.engines.choice import EngineChoice, choose_engine
from llmfoundry.engines.engine import trained_parameters
from llmfoundry.engines.precision import choose_precision
from llmfoundry.models import hub
from llmfoundry.preflight.data import build_loaders, data_warnings, located, read_examples
from llmfoundry.preflight.findings import Findings
from llmfoundry.tasks.causal_lm import CausalLMTask
from llmfoundry.utils.exceptions import ConfigError

DEFAULT_MAX_SEQ_LEN = 8192
FEW_STEPS = 20


@dataclass(frozen=True)
class Plan:
    config: Config
    world: World
    task: CausalLMTask
    precision: str
    engine: EngineChoice
    loader: IndexedLoader
    eval_loaders: dict[str, IndexedLoader]
    end: Clock
    trained: dict[str, torch.nn.Parameter]  # shapes only
    parameter_count: int
    warnings: list[str]

    @property
    def trained_count(self) -> int:
        return sum(parameter.numel() for parameter in self.trained.values())

    def describe(self) -> str:
        config, examples, task = self.config, self.loader.examples, self.task
        tokens, labelled = examples.column("tokens").sum(), examples.column("labelled_tokens").sum()
        evaluation = "".join(f"; {label}: {len(each.examples):,} examples" for label, each in self.eval_loaders.items())
        ranks = f" on {self.world.size} ranks" * (self.world.size > 1)
        path = f"stock path ({task.why_not_fast})" if task.why_not_fast else "fast path"
        return (
            f"model   {config.model.pretrained_model_name_or_path}, training {self.trained_count:,} of "
            f"{self.parameter_count:,} parameters\n"
            f"data    {len(examples):,} examples, {tokens:,} tokens, {labelled:,} of them labelled{evaluation}\n"
            f"steps   {self.end.steps:,} of {config.global_train_batch_size} examples, {self.end.epochs:.3g} epochs\n"
            f"engine  {self.engine.name}{ranks}, {self.world.device.type}, {self.precision}, {path}"
        )


def make_plan(config: Config, world: World, today: datetime.date, findings: Findings) -> Plan:
    """Check the run, raising all problems together. What was left open in `config` is filled in."""
    config.tokenizer.chat_template_date = config.tokenizer.chat_template_date or today
    precision = findings.attempt(choose_precision, config.precision, world.device)
    engine = findings.attempt(choose_engine, config, world)
    sources = {}
    for key, dataset in config.datasets.items():
        with located(key, findings):
            sources[key] = findings.attempt(open_source, dataset)
    architecture = findings.attempt(hub.load_architecture, config.model)
    tokenizer = findings.attempt(hub.load_tokenizer, config.tokenizer, config.model) if architecture else None
    if tokenizer is None:
        findings.raise_errors()

    task = CausalLMTask(config, architecture, tokenizer)
    _settle_lengths(config, hub.context_length(architecture), findings)
    module = findings.attempt(task.empty_module)
    sets = _read_all(config, task, tokenizer, sources, findings)
    if module:
        _check_vocabulary(sets, module.model.get_input_embeddings().num_embeddings, findings)
    loaders = None
    if len(sets) == len(sources):
        with located("train_loader", findings):
            loaders = findings.attempt(build_loaders, config, sets, task.layout, world)
    findings.raise_errors()
    assert module and precision and engine and loaders  # noqa: PT018 - their errors have been raised

    loader, eval_loaders = loaders
    task.is_templated = bool(loader.examples.column("is_templated").any())
    end = loader.clock_after(config.max_duration)
    count = sum(parameter.numel() for parameter in module.parameters())
    warnings = [*findings.warnings, *data_warnings(config, loader), *_warnings(config, world, task, end)]
    trained = trained_parameters(module)
    return Plan(config, world, task, precision, engine, loader, eval_loaders, end, trained, count, warnings)


def _settle_lengths(config: Config, context: int | None, findings: Findings) -> None:
    written = {f"{key}.max_seq_len": each.max_seq_len for key, each in config.datasets.items()}
    for key, length in {"max_seq_len": config.max_seq_len, **written}.items():
        if length and context and length > context:
            findings.errors.append(ConfigError(key, f"{length} is more than the model's context of {context} tokens."))
    config.max_seq_len = config.max_seq_len or min(context or DEFAULT_MAX_SEQ_LEN, DEFAULT_MAX_SEQ_LEN)
    for dataset in config.datasets.values():
        dataset.max_seq_len = dataset.max_seq_len or config.max_seq_len


def _read_all(
    config: Config, task: CausalLMTask, tokenizer: Any, sources: dict[str, Source | None], findings: Findings
) -> dict[str, ExampleSet]:
    digest, sets = hub.tokenizer_digest(tokenizer), {}
    for key, dataset in config.datasets.items():
        if dataset.apply_chat_template is None:
            dataset.apply_chat_template = task.has_own_template
        with located(key, findings):
            source = sources[key]
            if source and (
                found := findings.attempt(read_examples, dataset, source, task.encoder(dataset), digest, findings)
            ):
                sets[key] = found
    return sets


def _check_vocabulary(sets: dict[str, ExampleSet], size: int, findings: Findings) -> None:
    largest = max((examples.rows.largest_id for examples in sets.values()), default=0)
    if largest >= size:
        reason = f"it gives the id {largest}, and the model has {size} embeddings. Use the model's own tokenizer."
        findings.errors.append(ConfigError("tokenizer", reason))


def _warnings(config: Config, world: World, task: CausalLMTask, end: Clock) -> Iterator[str]:
    if config.idle_keys:
        yield "These settings have no effect here:\n" + "\n".join(f"  {key}" for key in config.idle_keys)
    yield from idle_launcher_options()
    gpus = torch.cuda.device_count()
    if world.size == 1 and world.device.type == "cuda" and gpus > 1:
        yield f"This uses 1 of {gpus} GPUs. `composer train.py CONFIG` uses them all."
    if end.steps < FEW_STEPS:
        yield f"The run has only {end.steps} steps. For more, raise max_duration or lower global_train_batch_size."
    if task.is_templated and not task.has_own_template:
        yield "The tokenizer has no chat template. Chats are written as ChatML with turns ended by EOS; final/ has it."
    if config.model.peft_config and not config.model.pretrained:
        yield "final/ will hold only the adapter, not the random base model that it was trained on."
    if config.model.peft_config and config.model.config_overrides:
        yield "An adapter does not store model.config_overrides. Pass the same ones when loading its base model."
