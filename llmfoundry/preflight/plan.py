"""Everything that can be settled before the weights load."""

import datetime
from dataclasses import dataclass
from functools import cached_property

import torch

from llmfoundry.config import Config
from llmfoundry.config.duration import Clock, Duration
from llmfoundry.data.finetuning.loader import IndexedLoader
from llmfoundry.data.layout import MicroBatchLimit
from llmfoundry.distributed.world import World
from llmfoundry.engines.choice import EngineChoice, choose_engine
from llmfoundry.engines.engine import trained_parameters
from llmfoundry.engines.precision import choose_precision
from llmfoundry.models.architectures import layer_drop_settings
from llmfoundry.models.quantized import quantizable_count
from llmfoundry.preflight.advice import advice, idle_settings
from llmfoundry.preflight.data import TrainingData
from llmfoundry.preflight.findings import Findings
from llmfoundry.preflight.loaders import build_loaders, check_rows, open_data
from llmfoundry.preflight.ort import check_ort
from llmfoundry.preflight.pairs import prepare_translator
from llmfoundry.preflight.task import prepare_parser, prepare_task
from llmfoundry.preflight.work import Work, ample_budget, microbatch_limit, simulate_work
from llmfoundry.tasks.task import Task
from llmfoundry.utils.exceptions import ConfigError, NoModelError

# Parameters times tokens. It is a few minutes on a large GPU, and compiling takes about one.
_WORTH_COMPILING = 1e16
_NEED_VALIDATION = "keep_best", "early_stopping_patience"


@dataclass(frozen=True)
class Plan:
    config: Config
    world: World
    task: Task
    precision: str
    engine: EngineChoice
    data: TrainingData
    eval_loaders: dict[str, IndexedLoader]
    trained: dict[str, torch.nn.Parameter]  # shapes only
    parameter_count: int
    linear_count: int
    """The weights that `load_in_4bit` quantizes, or would."""

    @property
    def quantized_count(self) -> int:
        return self.linear_count if self.config.model.load_in_4bit else 0

    @property
    def trained_count(self) -> int:
        return sum(parameter.numel() for parameter in self.trained.values())

    @cached_property
    def end(self) -> Clock:
        return self.data.loader.clock_after(self.config.max_duration)

    @property
    def length(self) -> Duration:
        """`max_duration`, in steps where it counts epochs of a known number of them."""
        in_steps = self.config.max_duration.unit == "ep" and self.data.loader.is_counted
        return Duration(self.end.steps, "ba") if in_steps else self.config.max_duration

    @property
    def compiles(self) -> bool:
        pays = self.world.device.type == "cuda" and self.parameter_count * self.end.tokens > _WORTH_COMPILING
        return not self.task.why_not_fast and (pays if self.config.compile == "auto" else self.config.compile)

    def predicts_for(self, evaluation: str) -> bool:
        return evaluation == self.config.test_label or self.task.predicts_in_validation

    @cached_property
    def work(self) -> Work:
        return simulate_work(self.data, self.task.layout, self.world)

    @property
    def ample_limit(self) -> MicroBatchLimit:
        """The limit on a micro-batch where memory sets none."""
        longest = max(len(each.ids) for each in self.data.longest.sequences)
        return microbatch_limit(self.config, ample_budget(self.world, longest))


def make_plan(config: Config, world: World, today: datetime.date, findings: Findings, scans_all: bool = False) -> Plan:
    """Check the run, raising if there can be no plan. What was left open in `config` is filled in."""
    engine = findings.attempt(choose_engine, config, world)
    precision = findings.attempt(choose_precision, config.precision, world.device)
    task: Task
    if config.recipe:
        task, data, eval_loaders = prepare_translator(config, world, findings)
    else:
        task, data, eval_loaders = _prepare_pretrained(config, world, today, findings, scans_all)

    module = findings.attempt(task.empty_module)
    if module and config.activation_checkpointing is True and not module.model.supports_gradient_checkpointing:
        findings.errors.append(ConfigError("activation_checkpointing", "this type of model does not support it."))
    if engine and engine.is_sharded and (names := layer_drop_settings(task.architecture)):
        reason = f"ranks that shard a model must run the same layers. Set {' and '.join(names)} to 0 there."
        findings.errors.append(ConfigError("model.config_overrides", reason))
    if data and set(eval_loaders) <= {config.test_label}:
        reason = "there is no validation data to judge by. Set dataset.holdout or eval_loader."
        findings.errors += [ConfigError(key, reason) for key in _NEED_VALIDATION if getattr(config, key)]
    if not (module and precision and engine and data):
        findings.raise_errors()
    assert module and precision and engine and data  # noqa: PT018 - their errors have been raised

    count = sum(parameter.numel() for parameter in module.parameters())
    counts = count, quantizable_count(module.model) if config.task.is_causal else 0
    plan = Plan(config, world, task, precision, engine, data, eval_loaders, trained_parameters(module), *counts)
    findings.warnings += advice(plan)
    return plan


def _prepare_pretrained(
    config: Config, world: World, today: datetime.date, findings: Findings, scans_all: bool
) -> tuple[Task, TrainingData | None, dict[str, IndexedLoader]]:
    opened = open_data(config, findings)
    parser = prepare_parser(config, opened.indexed, findings)
    task = prepare_task(config, parser, today, findings)
    if config.ort:
        findings.attempt(check_ort, config, task and task.architecture, world)
    if not task:
        data, evaluated = check_rows(config, opened, parser, world, findings)
        findings.raise_errors()
        findings.warnings += idle_settings(config, bool(evaluated))
        known = {"examples": data.examples if data else 0, "eval_examples": {k: len(v) for k, v in evaluated.items()}}
        raise NoModelError(known | ({"labels": parser.labels} if parser.labels else {}))
    data, eval_loaders = build_loaders(config, opened, task, world, scans_all, findings)
    if data:
        used = data.used_ids.union(*(part.used_ids for each in eval_loaders.values() for part in each.examples.parts))
        findings.attempt(_check_vocabulary, max(used), task.architecture.get_text_config().vocab_size)
        task.is_templated = bool(data.templated_rows)
    return task, data, eval_loaders


def _check_vocabulary(largest_id: int, size: int) -> None:
    if largest_id >= size:
        reason = f"it gives the id {largest_id}, and the model has {size} embeddings."
        raise ConfigError("tokenizer", f"{reason} Use the model's own tokenizer, or model.allow_embedding_resizing.")
