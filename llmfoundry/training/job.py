"""A run from start to finish: check everything, load, train, and write the model."""

import dataclasses
from contextlib import closing
from functools import partial

import transformers

from llmfoundry.config import Config
from llmfoundry.distributed.launchers import refuse_unusable_launch
from llmfoundry.distributed.lifeline import failing_together
from llmfoundry.distributed.world import join_world
from llmfoundry.engines.engine import Engine, Setup
from llmfoundry.engines.precision import LossScale
from llmfoundry.preflight.plan import Plan
from llmfoundry.training.atomic import write_folder
from llmfoundry.training.checkpoints import Checkpoint
from llmfoundry.training.checks import check_on_all_ranks
from llmfoundry.training.loop import Loop
from llmfoundry.training.optimizers import build_optimizer
from llmfoundry.training.out_of_memory import if_out_of_memory
from llmfoundry.training.progress import summary
from llmfoundry.training.rehearsal import rehearse
from llmfoundry.training.result import TrainResult
from llmfoundry.training.run_folder import RunFolder
from llmfoundry.training.signals import catching_stop_signals
from llmfoundry.training.state import TrainState
from llmfoundry.training.stepper import Stepper
from llmfoundry.utils import files
from llmfoundry.utils.exceptions import OutOfMemoryError
from llmfoundry.utils.terminal import console, log, start_logging


def run_job(config: Config) -> TrainResult:
    refuse_unusable_launch()
    world = join_world(config.dist_timeout)
    start_logging(world.is_main)
    if not (world.is_main and console.is_terminal):
        transformers.logging.disable_progress_bar()
    folder = RunFolder(config, world)
    with failing_together(world), folder.held():
        run = check_on_all_ranks(config, world, folder)
        plan, checkpoint = run.plan, run.checkpoint
        setup = Setup(config, plan.task, world, plan.precision, partial(build_optimizer, config.optimizer))
        advice = "Set model.peft_config and model.load_in_4bit, or shard it with fsdp_config."
        with if_out_of_memory(OutOfMemoryError(f"The model does not fit in the memory that is free. {advice}")):
            engine = plan.engine.build(setup)
        with closing(engine):
            state = _get_ready(engine, plan, checkpoint)
            folder.begin(checkpoint)
            with catching_stop_signals(is_alone=world.size == 1) as stop:
                Loop(plan, engine, run.schedule, folder, state).run(stop)
                _write_final(engine, folder)
    log.info(summary(plan, state, folder.final))
    return TrainResult(folder.path, state.metrics)


def _get_ready(engine: Engine, plan: Plan, checkpoint: Checkpoint | None) -> TrainState:
    budget = rehearse(engine, plan.data.longest, plan.compiles)
    state = checkpoint.state if checkpoint else TrainState()
    if checkpoint:
        checkpoint.restore(engine)
    engine.resume_at(state.clock.steps)
    state = dataclasses.replace(
        state,
        # Dropout follows the micro-batches, so a resumed run keeps its budget if that still fits.
        microbatch_tokens=min(budget, state.microbatch_tokens or budget),
        loss_scale=(state.loss_scale or LossScale()) if plan.precision == "amp_fp16" else None,
    )
    for label, loader in plan.eval_loaders.items():
        Stepper(engine, state).rehearse_evaluation(loader, plan.predicts_for(label))
    return state


def _write_final(engine: Engine, folder: RunFolder) -> None:
    with write_folder(folder.final, engine.world) as writer:
        scratch = writer.staging / "scratch"
        with writer.explaining_failure():
            module = engine.whole_module(scratch)
        with writer.together():
            if module:
                engine.setup.task.save(module, writer.staging)
                files.remove(scratch)
    if engine.world.is_main:
        files.remove(folder.previous_final)
