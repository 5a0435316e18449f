"""Makes the plan of a run and all its checks. `validate` stops after that, and `train` then loads the weights."""

import datetime
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from llmfoundry.checkpoints import upgrade
from llmfoundry.checkpoints.resume import Start, check_same_model, check_settings, check_shapes, differences
from llmfoundry.checkpoints.run_folder import RunFolder, check_final
from llmfoundry.checkpoints.store import Checkpoint, check_ranks_agree
from llmfoundry.checkpoints.stored_config import secret_warnings
from llmfoundry.config import Config
from llmfoundry.config.callback import CheckedCallback, load_callback
from llmfoundry.config.duration import Duration
from llmfoundry.config.schema.section import Section, dotted
from llmfoundry.data.indexed.loader import IndexedLoader
from llmfoundry.distributed.world import World, planned_world, with_context_ranks, world_of_gpus
from llmfoundry.engines.choice import check_experts, choose_engine, why_no_fp8, why_no_graphs
from llmfoundry.engines.device_check import check_on_device
from llmfoundry.engines.precision import choose_precision
from llmfoundry.models.capabilities import for_images
from llmfoundry.models.families import layer_drop_settings
from llmfoundry.models.fused.fp8 import has_fp8
from llmfoundry.optim.optimizers import decay_warning, parameter_groups
from llmfoundry.optim.schedules import Schedule, StepCountSchedule, schedule_for
from llmfoundry.preflight import resolve
from llmfoundry.preflight.data.evaluation_formats import with_inherited_formats
from llmfoundry.preflight.features import feature_figures
from llmfoundry.preflight.findings import Findings, Notice
from llmfoundry.preflight.losses import try_objective, try_token_loss
from llmfoundry.preflight.memory.remedies import check_memory
from llmfoundry.preflight.model import check_context_parallel, check_model, check_untested_type
from llmfoundry.preflight.openers import opener_for
from llmfoundry.preflight.outputs import check_hf_checkpointer, check_room, check_trackers, disk_needed
from llmfoundry.preflight.plan import Plan
from llmfoundry.preflight.report import describe_plan, plan_figures
from llmfoundry.preflight.rl import check_rewards
from llmfoundry.preflight.sampler import check_sampler
from llmfoundry.preflight.scorers import check_scorers, with_scored_columns
from llmfoundry.preflight.task import frozen_model_bytes, reference_digest, share_layout_with_teacher
from llmfoundry.preflight.towers import check_towers
from llmfoundry.preflight.warnings import advice, model_notices
from llmfoundry.utils.exceptions import ConfigError, LaunchError, NoModelError, UserError
from llmfoundry.utils.extras import require
from llmfoundry.utils.key_names import using_key_names
from llmfoundry.utils.reports import Report, make_report
from llmfoundry.utils.terminal import log, start_logging

_NEED_VALIDATION = "keep_best", "early_stopping_patience", "best_metric"

# Far into a run, a loader only estimates its clock.
_EPOCHS_COMPARED = 10


@dataclass(frozen=True)
class CheckedRun:
    plan: Plan
    schedule: Schedule | StepCountSchedule
    start: Start
    callbacks: list[CheckedCallback]


def check_on_all_ranks(config: Config, world: World, folder: RunFolder) -> tuple[CheckedRun, Report]:
    today, findings = world.from_main(datetime.date.today()), Findings()
    with world.together():
        run = _check(config, world, folder, today, findings, of_this_machine=findings)
        findings.raise_errors()
    check_ranks_agree(world, run.start.checkpoint)
    if differing := differences(config, world.gather(run.plan.settings)):
        raise LaunchError(f"The ranks do not agree on {differing}. Each node needs the same config, model and data.")
    run = replace(run, plan=_checked_on_device(run.plan, findings))
    figures = _log_plan(run, findings, with_histogram=False)
    return run, make_report(None, map(asdict, findings.warnings), figures)


def validate(
    config: Config, ranks: int | None = None, scans_all: bool = False, gpu_memory: float | None = None
) -> tuple[Report, UserError | None]:
    """Checks a run without starting it, and returns the report and the error, if there is one.

    It writes only the token cache and missing vocabularies. The run may be meant for another machine, so what would
    stop it only on this one is a warning. With `gpu_memory` in GB, each rank is planned for a GPU of that size.
    """
    start_logging(is_main=True)
    findings, of_this_machine, figures, failure = Findings(), Findings(), None, None
    with using_key_names(config.origin.key_names):
        try:
            world = _planned_world(config, ranks or config.origin.launch.ranks, gpu_memory)
            config = resolve.with_run_name(config, World())
            folder, today = RunFolder(config, World()), datetime.date.today()
            run = _check(config, world, folder, today, findings, of_this_machine, scans_all)
            for error in of_this_machine.errors:
                findings.warnings.append(Notice("would_not_start", f"train would stop here: {error}"))
            figures = _log_plan(run, findings, with_histogram=True)
            findings.raise_errors()
        except NoModelError as no_model:
            findings.warnings.append(Notice("no_model", "There is no model, so only what needs none has been checked."))
            findings.log_warnings()
            figures = no_model.figures
        except UserError as refusal:
            failure = refusal
            if not figures:
                findings.log_warnings()
        return make_report(failure, map(asdict, findings.warnings), figures), failure


def make_plan(config: Config, world: World, today: datetime.date, findings: Findings, scans_all: bool = False) -> Plan:
    """Check the run, and raise if no plan can be made. The plan holds the resolved copy of `config`."""
    config = with_scored_columns(resolve.with_engine_defaults(config, world), findings)
    engine = findings.attempt(choose_engine, config, world)
    precision = findings.attempt(choose_precision, config.precision, world.device, world.is_planned)
    task, data, eval_loaders = opener_for(config, findings).prepare(world, today, scans_all)
    config = task.config
    if task.has_images:
        for each in filter(None, (task, task.frozen_task)):
            each.set_capabilities(for_images(each.capabilities, each.architecture))
    if task.has_images and task.frozen_task:
        share_layout_with_teacher(task, task.frozen_task)

    findings.attempt(check_context_parallel, config, task)
    module = findings.attempt(task.empty_module)
    if module:
        check_untested_type(task, findings)
        findings.attempt(check_experts, config, module, world)
    if module and config.activation_checkpointing is True and not module.model.supports_gradient_checkpointing:
        findings.errors.append(ConfigError("activation_checkpointing", "this type of model does not support it."))
    if engine and engine.is_sharded and (names := layer_drop_settings(task.architecture)):
        reason = f"ranks that shard a model must run the same layers. Set {' and '.join(names)} to 0 there."
        findings.errors.append(ConfigError("model.config_overrides", reason))
    if data and set(eval_loaders) <= {config.test_label}:
        reason = "there is no validation data to judge by. Set dataset.holdout or eval_loader."
        findings.errors += [
            ConfigError(key, reason)
            for key in _NEED_VALIDATION
            if getattr(config, key) and key in config.model_fields_set
        ]
    if not (module and precision and engine and data):
        findings.raise_errors()
    assert module and precision and engine and data  # noqa: PT018 - their errors have been raised

    check_scorers(task, eval_loaders, findings)
    plan = Plan(config, world, task, precision, engine, data, eval_loaders, module)
    if config.objective.frozen_models and not task.frozen_task:
        findings.raise_errors()
    frozen_bytes = findings.attempt(frozen_model_bytes, task, world, precision, engine.is_sharded) or 0
    plan = replace(plan, reference_digest=findings.attempt(reference_digest, task), frozen_bytes=frozen_bytes)
    findings.warnings += model_notices(plan, module.model)
    findings.warnings += advice(plan)
    return plan


def _checked_on_device(plan: Plan, findings: Findings) -> Plan:
    """Returns the plan without the parts of the fast path that do not work on some rank's device."""
    task, world = plan.task, plan.world
    # FP8's rounding would hide a fault of another part, so it is checked by itself.
    precision = "amp_bf16" if plan.precision == "fp8" else plan.precision
    warnings = [check_on_device(task, world, precision, plan.engine, plan.generates)]
    if task.frozen_task:
        warnings.append(check_on_device(task.frozen_task, world, precision))
    if plan.precision == "fp8":
        warnings.append(check_on_device(task, world, "fp8", plan.engine))
    if not any(warnings):
        return plan
    findings.warnings += [Notice("fast_path", each) for each in dict.fromkeys(warnings) if each]
    share_layout_with_teacher(task, task.frozen_task)
    # A copy has none of the cached figures.
    plan = replace(plan)
    if not plan.optimizations.multiplies_in_fp8:
        plan = replace(plan, precision=precision)
    with world.together():
        check_context_parallel(plan.config, task)
        findings.warnings += [each for each in check_memory(plan) or [] if each not in findings.warnings]
    return plan


def _planned_world(config: Config, ranks: int | None, gpu_memory: float | None) -> World:
    split = config.context_parallel_size
    if gpu_memory:
        return with_context_ranks(world_of_gpus(ranks or split, gpu_memory), split)
    return with_context_ranks(planned_world(ranks, config.stays_on_cpu, split), split)


def _check(
    config: Config,
    world: World,
    folder: RunFolder,
    today: datetime.date,
    findings: Findings,
    of_this_machine: Findings,
    scans_all: bool = False,
) -> CheckedRun:
    """Makes the plan and runs all checks. It raises only if no plan can be made, and adds other errors to `findings`.

    Errors that another machine or a fresh run folder would not have go to `of_this_machine`.
    """
    passed_over: list[str] = []
    config = upgrade.of_stored_file(config)
    start = findings.attempt(Start.find, config, folder.checkpoints, passed_over) or Start()
    config = upgrade.with_overrides_of_adapter(resolve.with_pins_of_checkpoint(config, start))
    if not start.is_own:
        of_this_machine.attempt(folder.check_replaceable)
    gpus = world.size if world.is_planned else torch.cuda.device_count()
    of_this_machine.attempt(config.origin.launch.check_gpus, gpus)
    of_this_machine.attempt(check_trackers, config)
    of_this_machine.attempt(check_hf_checkpointer, config)
    custom = (config.callbacks and config.callbacks.custom) or ()
    callbacks = [each for code in custom if (each := findings.attempt(load_callback, code))]
    findings.attempt(try_token_loss, config.objective)
    config = resolve.with_global_batch_size(config, start, world)
    config = with_inherited_formats(with_scored_columns(config, findings))
    plan = make_plan(config, world, today, findings, scans_all)
    config = plan.config
    findings.attempt(try_objective, plan.task)
    check_towers(plan, findings)
    if config.cuda_graphs is True and (reason := why_no_graphs(plan.task, world, plan.engine)):
        findings.errors.append(ConfigError("cuda_graphs", f"{reason}. Set cuda_graphs to false."))
    elif config.cuda_graphs is True and world.device.type != "cuda":
        of_this_machine.errors.append(ConfigError("cuda_graphs", "the run is not on a CUDA device. Set it to false."))
    if plan.precision == "fp8" and (reason := why_no_fp8(plan.task, plan.engine)):
        findings.errors.append(ConfigError("precision", f"fp8 cannot be used: {reason}. Set precision to auto."))
    elif plan.precision == "fp8" and not (world.is_planned or has_fp8(world.device)):
        reason = "fp8 needs an NVIDIA GPU of compute capability 8.9 or more, such as an H100. Set it to auto."
        of_this_machine.errors.append(ConfigError("precision", reason))
    check_rewards(plan.task, plan.data, plan.eval_loaders, findings)
    if not (start.continued and start.state.is_over(config)):
        check_sampler(plan, folder.path, findings, of_this_machine)
    findings.attempt(parameter_groups, config.optimizer, plan.trained)
    if config.optimizer.name == "adamw_8bit":
        of_this_machine.attempt(require, "bitsandbytes", "optimizer.name")
    of_memory = findings if world.device.type == "cuda" else of_this_machine
    findings.warnings += of_memory.attempt(check_memory, plan) or []
    if world.is_main and not world.is_planned:
        findings.attempt(check_room, folder, plan, is_resuming=start.is_own)
    if not start.continued:
        findings.errors += _never_due(config, plan.end.epochs)
        check_model(plan, findings, of_this_machine)
        for path in config.input_paths:
            findings.attempt(check_final, Path(path))
    changes = findings.attempt(_check_start, start, plan, folder)
    findings.warnings += [Notice("resume", text) for text in (*passed_over, *(changes or ()))]
    findings.warnings += [Notice("secret", text) for text in secret_warnings(config)]
    schedule = findings.attempt(schedule_for, config, plan.length, plan.data.loader)
    if not schedule:
        findings.raise_errors()
    assert schedule
    lr_factors = schedule.samples(plan.end.steps) if isinstance(schedule, Schedule) else []
    if decay := decay_warning(config.optimizer, lr_factors, plan.end.steps):
        findings.warnings.append(Notice("weight_decay", decay))
    return CheckedRun(plan, schedule, start, callbacks)


def _never_due(config: Config, epochs: float) -> Iterator[ConfigError]:
    """Refuses each bare number that the run would never reach. It counts epochs, and is often meant as steps."""
    for key, duration in _durations(config):
        if duration.is_bare and duration.value > max(1, epochs):
            steps, as_written = Duration(duration.value, "ba"), Duration(duration.value, "ep")
            reason = f"a bare number counts epochs, and the run ends before {duration.value:,} of them."
            yield ConfigError(key, f"{reason} Write {steps} for steps, or {as_written} if you mean epochs.")


def _durations(section: Section, prefix: str = "") -> Iterator[tuple[str, Duration]]:
    for name, value in section:
        if isinstance(value, Section):
            yield from _durations(value, dotted(prefix, name))
        elif isinstance(value, Duration) and name != "max_duration":
            yield dotted(prefix, name), value


def _has_other_rows(checkpoint: Checkpoint, plan: Plan) -> bool:
    """Whether the steps that the checkpoint has behind it would now have other rows, although the files are alike."""
    loader, then = plan.data.loader, checkpoint.state.clock
    if not isinstance(loader, IndexedLoader) or then.epochs >= _EPOCHS_COMPARED:
        return False
    if plan.task.objective and plan.task.objective.replaces_examples:
        return False
    now = loader.clock_after(Duration(then.steps, "ba"))
    return (now.examples, now.tokens) != (then.examples, then.tokens)


def _check_start(start: Start, plan: Plan, folder: RunFolder) -> list[str]:
    """Raises if the run cannot start from its checkpoint, and returns warnings."""
    if not start.checkpoint:
        return []
    start.checkpoint = upgrade.with_digests(start.checkpoint, plan.task, plan.settings)
    warnings: list[str] = []
    if start.continued:
        warnings = start.check_resume(plan.config, plan.settings, plan.data.restarting_keys)
        if _has_other_rows(start.checkpoint, plan):
            check_settings(start.checkpoint, plan.config, plan.settings | {"tokens": "those of other rows"})
    warnings += start.revise_best(plan.config, plan.settings, folder.checkpoints)
    check_shapes(start.checkpoint, {name: tuple(each.shape) for name, each in plan.trained.items()})
    if start.takes_weights_only:
        check_same_model(start.checkpoint, plan.settings, plan.trained_count < plan.parameter_count)
    return warnings


def _log_plan(run: CheckedRun, findings: Findings, with_histogram: bool) -> dict[str, Any] | None:
    if not run.plan.world.is_main:
        return None
    figures = plan_figures(run.plan, disk_needed(run.plan)) | feature_figures(run.plan, run.start.state.clock)
    log.info(describe_plan(run.plan, figures, with_histogram))
    findings.log_warnings()
    if checkpoint := run.start.checkpoint:
        log.info(f"{'Resuming' if run.start.continued else 'Taking the weights'} from {checkpoint.folder}")
    return figures
