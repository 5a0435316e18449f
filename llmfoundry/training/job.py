"""A run from start to finish: check everything, load, train, and write the model."""

import dataclasses
import datetime
from contextlib import closing
from functools import partial

import transformers

from llmfoundry.config import Config
from llmfoundry.distributed.launchers import refuse_unusable_launch
from llmfoundry.distributed.lifeline import failing_together
from llmfoundry.distributed.world import World, join_world
from llmfoundry.engines.engine import Engine, Setup
from llmfoundry.engines.precision import LossScale
from llmfoundry.preflight.findings import Findings
from llmfoundry.preflight.plan import Plan, make_plan
from llmfoundry.training import resuming
from llmfoundry.training.atomic import write_folder
from llmfoundry.training.checkpoints import Checkpoint
from llmfoundry.training.loop import Loop
from llmfoundry.training.optimizers import build_optimizer, decay_warning, parameter_groups
from llmfoundry.training.progress import summary
from llmfoundry.training.rehearsal import rehearse
from llmfoundry.training.result import TrainResult
from llmfoundry.training.run_folder import RunFolder
from llmfoundry.training.schedules import Schedule
from llmfoundry.training.signals import catching_stop_signals
from llmfoundry.training.state import TrainState
from llmfoundry.utils import files
from llmfoundry.utils.exceptions import LaunchError
from llmfoundry.utils.terminal import console, log, start_logging


def run_job(config: Config) -> TrainResult:
    refuse_unusable_launch()
    world = join_world(config.dist_timeout)
    start_logging(world.is_main)
    if not (world.is_main and console.is_terminal):
        transformers.logging.disable_progress_bar()
    folder = RunFolder(config, world)
    with failing_together(world), folder.held():
        plan, schedule, checkpoint = _check(config, world, folder)
        setup = Setup(config, plan.task, world, plan.precision, partial(build_optimizer, config.optimizer))
        with closing(plan.engine.build(setup)) as engine:
            state = _get_ready(engine, plan, checkpoint)
            folder.begin(checkpoint)
            with catching_stop_signals(is_alone=world.size == 1) as stop:
                Loop(plan, engine, schedule, folder, state).run(stop)
                _write_final(engine, folder)
    log.info(summary(plan, state, folder.final))
    return TrainResult(folder.path, state.metrics)


def _check(config: Config, world: World, folder: RunFolder) -> tuple[Plan, Schedule, Checkpoint | None]:
    today, findings = world.from_main(datetime.date.today()), Findings()
    with world.together():
        checkpoint = findings.attempt(folder.starting_point, findings.warnings)
        if checkpoint:
            resuming.inherit_pins(config, checkpoint)
        plan = make_plan(config, world, today, findings)
        settings = resuming.settings_of(plan)
        schedule = findings.attempt(Schedule, config.scheduler, config.max_duration, plan.loader)
        findings.attempt(parameter_groups, config.optimizer, plan.trained)
        changes = findings.attempt(resuming.check_settings, checkpoint, settings) if checkpoint else None
        if world.is_main:
            findings.attempt(folder.check_room, plan, is_resuming=checkpoint is not None)
        findings.raise_errors()
    assert schedule
    if differing := resuming.differences(world.gather(settings)):
        raise LaunchError(f"The ranks do not agree on {differing}. Each node needs the same config, model and data.")

    log.info(plan.describe())
    decay = decay_warning(config.optimizer, schedule.samples(plan.end.steps), plan.end.steps)
    for warning in filter(None, (*plan.warnings, *(changes or ()), decay)):
        log.warning(warning)
    if checkpoint:
        log.info(f"Resuming from {checkpoint.folder}")
    return plan, schedule, checkpoint


def _get_ready(engine: Engine, plan: Plan, checkpoint: Checkpoint | None) -> TrainState:
    examples = plan.loader.examples
    (costliest,) = examples.take(examples.column("tokens").argmax(0, keepdims=True)).examples()
    budget = rehearse(engine, costliest)
    state = checkpoint.state if checkpoint else TrainState()
    if checkpoint:
        checkpoint.restore(engine)
    engine.resume_at(state.clock.steps)
    return dataclasses.replace(
        state,
        # Dropout follows the micro-batches, so a resumed run keeps its budget if that still fits.
        microbatch_tokens=min(budget, state.microbatch_tokens or budget),
        loss_scale=(state.loss_scale or LossScale()) if plan.precision == "amp_fp16" else None,
    )


def _write_final(engine: Engine, folder: RunFolder) -> None:
    with write_folder(folder.final, engine.world) as writer:
        scratch = writer.staging / "scratch"
        with writer.explaining_failure():
            module = engine.whole_module(scratch)
        with writer.together():
            if module:
                engine.setup.task.save(module, writer.staging)
                files.remove(scratch)
