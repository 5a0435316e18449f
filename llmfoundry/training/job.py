"""A run from start to finish: check everything, load, train, and write the model."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils.memory import clear_device_cache

from llmfoundry.checkpoints.background import wait_for_abandoned_saves
from llmfoundry.checkpoints.records import Records
from llmfoundry.checkpoints.resume import Start
from llmfoundry.checkpoints.run_folder import RunFolder
from llmfoundry.checkpoints.state import TrainState
from llmfoundry.config import Config
from llmfoundry.config.callback import CheckedCallback
from llmfoundry.config.schema.objective import GRPOConfig
from llmfoundry.distributed.failures import Watchdog, failing_together
from llmfoundry.distributed.launchers import refuse_unusable_launch
from llmfoundry.distributed.world import join_world, with_context_ranks
from llmfoundry.engines.engine import Engine, Parameters
from llmfoundry.engines.precision import LossScale
from llmfoundry.models.attention.forest import without_cudnn_attention
from llmfoundry.objectives.rl.rollouts import SamplingObjective
from llmfoundry.optim.averaging import keep_average
from llmfoundry.optim.optimizers import build_optimizer, covered_names
from llmfoundry.preflight.checks import CheckedRun, check_on_all_ranks
from llmfoundry.preflight.memory.remedies import model_does_not_fit
from llmfoundry.preflight.plan import Plan, microbatch_limit
from llmfoundry.preflight.resolve import with_run_name
from llmfoundry.preflight.sampler import sampler_of
from llmfoundry.preflight.scorers import unknown_best_metric
from llmfoundry.scoring.classifier import classifier_named
from llmfoundry.storage.location import path_or_text
from llmfoundry.training.callbacks import Callbacks
from llmfoundry.training.callbacks.hf_checkpointer import HfCheckpointer
from llmfoundry.training.callbacks.learning_signal import LearningSignal
from llmfoundry.training.callbacks.listener import Listener, UsersListener, raising_the_listeners_own_error
from llmfoundry.training.callbacks.progress import ProgressDisplay, summary
from llmfoundry.training.callbacks.rollouts import KeptRollouts
from llmfoundry.training.callbacks.samples import Samples, sample_loaders
from llmfoundry.training.callbacks.trackers import trackers_for
from llmfoundry.training.callbacks.users import UsersCallback
from llmfoundry.training.callbacks.utilization import Utilization
from llmfoundry.training.dry_run import dry_run
from llmfoundry.training.evaluate import Evaluator
from llmfoundry.training.features import filled_cache
from llmfoundry.training.loop import Loop
from llmfoundry.training.out_of_memory import if_out_of_memory
from llmfoundry.training.policy import EnginePolicy
from llmfoundry.training.server_policy import ServerPolicy
from llmfoundry.training.signals import catching_stop_signals
from llmfoundry.utils.key_names import using_key_names
from llmfoundry.utils.memory import return_freed_memory
from llmfoundry.utils.reports import Report
from llmfoundry.utils.terminal import console, html_table, log, start_logging


@dataclass(frozen=True)
class TrainResult:
    folder: Path | str
    """The run folder, or its URL as text. The model is in its `final/`."""

    metrics: dict[str, float]
    """The last step's line of metrics.jsonl, and each data set's last evaluation under keys such as `holdout/loss`."""

    def __fspath__(self) -> str:
        """The result can be given wherever the run's folder is asked for."""
        return str(self.folder)

    def _repr_html_(self) -> str:
        return html_table(["run", str(self.folder)], ([name, f"{value:,.6g}"] for name, value in self.metrics.items()))


def run_job(
    config: Config, listen: Callable[[dict[str, Any]], object] | None = None, callbacks: Sequence[CheckedCallback] = ()
) -> TrainResult:
    """`listen` gets each line of metrics.jsonl once it is written, with whatever the `callbacks` have logged."""
    refuse_unusable_launch()
    wait_for_abandoned_saves()
    world = join_world(config.dist_timeout, config.stays_on_cpu)
    start_logging(world.is_main)
    if not (world.is_main and console.is_terminal):
        transformers.logging.disable_progress_bar()
    if world.device.type == "cpu" and (config.fsdp_config or config.deepspeed_config):
        return_freed_memory()
    with raising_the_listeners_own_error(), using_key_names(config.origin.key_names):
        world = with_context_ranks(world, config.context_parallel_size)
        config = with_run_name(config, world)
        folder, watchdog = RunFolder(config, world), Watchdog(world)
        with failing_together(world, watchdog), folder.held(), without_cudnn_attention():
            while True:
                run, report = check_on_all_ranks(config, world, folder)
                # A checkpoint's tensors are checked as they are read. If they are damaged, the run begins again.
                with run.start.going_back_if_damaged(config, folder.checkpoints):
                    state = _train(run, report, folder, watchdog, listen, callbacks)
                    break
                clear_device_cache(garbage_collection=True)
            # For a run in an object store, finishing removes the metrics from the disk.
            closing_words = summary(run.plan, state, folder)
            folder.finish()
        log.info(closing_words)
    return TrainResult(path_or_text(folder.location), state.metrics)


def _train(
    run: CheckedRun,
    report: Report,
    folder: RunFolder,
    watchdog: Watchdog,
    listen: Callable[[dict[str, Any]], object] | None,
    given_callbacks: Sequence[CheckedCallback],
) -> TrainState:
    plan, start, config, world = run.plan, run.start, run.plan.config, run.plan.world
    features = filled_cache(plan, plan.task, start.state.clock, plan.eval_loaders.values())
    policy = _policy_for(plan, start.state, folder)
    setup = plan.setup(partial(_make_optimizer, plan))
    with if_out_of_memory(lambda: model_does_not_fit(plan)):
        # They come first, so that the dry run measures the memory that they leave.
        with world.together():
            for code in config.classifiers:
                classifier_named(code).load()
        engine = plan.engine.build(setup)
    with closing(engine):
        engine.module.read_features_from(features)
        state = _prepare_state(engine, policy, plan, start)
        folder.begin(start.checkpoint if start.is_own else None, plan.task, plan.digests, report)
        records, trackers = Records(folder.path, world, config.ledger), trackers_for(config, folder.info)
        hf_checkpointer, objective = config.callbacks and config.callbacks.hf_checkpointer, plan.task.objective
        # Those that add to a line of the metrics come before those that write or show it.
        ordered = [
            Utilization(plan, engine.module.vision),
            *(UsersCallback(each, world, engine.module) for each in (*run.callbacks, *given_callbacks)),
            Listener(records.add_metrics),
            *([KeptRollouts(objective, records, world)] if isinstance(objective, SamplingObjective) else []),
            *trackers,
            *([UsersListener(listen)] if listen else []),
            *([HfCheckpointer(hf_checkpointer, engine, state, folder.model_uploads)] if hf_checkpointer else []),
            ProgressDisplay(plan, state),
            *([LearningSignal(config.objective)] if isinstance(config.objective, GRPOConfig) else []),
            Samples(
                plan,
                lambda: Evaluator(engine, state.microbatch_tokens, policy),
                [records.add_samples, *(tracker.add_samples for tracker in trackers)],
            ),
        ]
        callbacks = Callbacks(ordered, plan, state, engine.module.model)
        with (
            callbacks.running(state.callbacks),
            catching_stop_signals(is_alone=world.size == 1) as stop,
            policy.running(stop),
            watchdog.watching(folder.keep_stacks),
        ):
            Loop(run, engine, policy, folder, state, records, callbacks).run(stop, watchdog)
    return state


def _policy_for(plan: Plan, state: TrainState, folder: RunFolder) -> EnginePolicy:
    if sampler_of(plan.config):
        return ServerPolicy(plan, state, folder)
    return EnginePolicy(plan, state, plan.eval_loaders, folder.reference_scores)


def _make_optimizer(plan: Plan, parameters: Parameters) -> torch.optim.Optimizer:
    config = plan.config
    optimizer = build_optimizer(config.optimizer, parameters, covered_names(config.optimizer, plan.skeleton))
    if config.weight_average.enabled:
        keep_average(optimizer, config.weight_average)
    return optimizer


def _prepare_state(engine: Engine, policy: EnginePolicy, plan: Plan, start: Start) -> TrainState:
    policy.attach(engine)
    budget, state = dry_run(engine, plan), start.state
    policy.take_reference(microbatch_limit(plan.config, budget))
    if start.continued:
        start.continued.restore(engine)
    elif start.checkpoint:
        start.checkpoint.restore_weights(engine)
    engine.resume_at(state.clock.steps)
    state = dataclasses.replace(
        state,
        microbatch_tokens=min(budget, start.stored_budget(plan.world.device.type) or budget),
        loss_scale=(state.loss_scale or LossScale()) if plan.precision == "amp_fp16" else None,
    )
    for label, loader in plan.eval_loaders.items():
        figures = Evaluator(engine, state.microbatch_tokens, policy).dry_run(loader, plan.predicts_for(label))
        if not plan.predicts_for(label) and plan.config.judged_by not in figures:
            raise unknown_best_metric(plan.config.judged_by, list(figures))
    for loader in sample_loaders(plan).values():
        Evaluator(engine, state.microbatch_tokens, policy).dry_run(loader, predicts=True)
    return state
