"""The one training loop. It is the same for every loader, task, objective, engine and front end.

A step is fetched, prepared and counted, goes backward, and updates the weights. Then the model is evaluated and saved,
if that is due. Whatever else a run does is a callback.
"""

import math
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, astuple, dataclass
from itertools import compress

import torch
from transformers import TrainerState

from llmfoundry.checkpoints.background import BackgroundSaver
from llmfoundry.checkpoints.records import Records
from llmfoundry.checkpoints.run_folder import RunFolder
from llmfoundry.checkpoints.state import TrainState
from llmfoundry.config.duration import Clock, IntervalTimer
from llmfoundry.config.user_code import code_in, holding_errors
from llmfoundry.data.batch.layout import CollatedStep, MicroBatchLimit, pad_to_same_count
from llmfoundry.data.batch.steps import BatchSize, Step
from llmfoundry.data.workers import prefetch_one
from llmfoundry.distributed.failures import Watchdog
from llmfoundry.engines.engine import Engine
from llmfoundry.optim.averaging import averaged_weights, set_averaged_step
from llmfoundry.preflight.checks import CheckedRun
from llmfoundry.preflight.plan import microbatch_limit
from llmfoundry.tasks.task import start_adding_up
from llmfoundry.training.callbacks import Callbacks
from llmfoundry.training.divergence import check_weights, how_to_recover, lower_loss_scale
from llmfoundry.training.evaluate import Evaluator
from llmfoundry.training.final import write_final
from llmfoundry.training.out_of_memory import fit_step
from llmfoundry.training.policy import EnginePolicy
from llmfoundry.training.signals import StopRequest, resume_command
from llmfoundry.utils.exceptions import InvalidDatasetError, SamplerError, TrainingInterruptedError, UserCodeError
from llmfoundry.utils.seeds import derive_seed
from llmfoundry.utils.terminal import log
from llmfoundry.utils.words import counted


@dataclass(frozen=True)
class _Update:
    """What one optimizer update measured, over all ranks."""

    metrics: dict[str, float]
    grad_norm: float
    computed_tokens: int


class Loop:
    def __init__(
        self,
        run: CheckedRun,
        engine: Engine,
        policy: EnginePolicy,
        folder: RunFolder,
        state: TrainState,
        records: Records,
        callbacks: Callbacks,
    ) -> None:
        self._plan, self._schedule, self._config, self._world = run.plan, run.schedule, run.plan.config, run.plan.world
        self._engine, self._folder, self._state, self._records = engine, folder, state, records
        self._task, self._policy, self._callbacks = run.plan.task, policy, callbacks
        self._saver = BackgroundSaver(folder.checkpoints, records.flush_to_disk)
        self._validation_labels = [label for label in run.plan.eval_loaders if label != self._config.test_label]
        self._eval_timer = IntervalTimer(self._config.eval_interval, run.plan.length)
        self._save_timer = IntervalTimer(self._config.save_interval, run.plan.length)
        self._has_users_loss = any(code.is_users for code in code_in(self._config.objective).values())
        self._held_errors: list[UserCodeError] = []
        self._last_step: Step | None = None
        self._saved_step = state.clock.steps if run.start.is_own else 0

    def run(self, stop: StopRequest, watchdog: Watchdog) -> None:
        state = self._state
        # A thread reads and collates the next step, while the device is busy with this one.
        steps = prefetch_one(map(self._collate, self._plan.data.loader.steps(state.loaders)))
        with holding_errors(self._held_errors), self._saving_after_users_error():
            with self._saver, closing(steps):
                if self._config.eval_first and state.clock.steps == 0:
                    for label in self._validation_labels:
                        self._evaluate(label)
                elif state.was_cut_short:
                    self._conclude_step(state.sets_left(self._validation_labels), due=[self._save_timer])
                while not self._callbacks.run.is_over:
                    with watchdog.timing(state.clock.steps + 1):
                        self._train_step(steps)
                    self._evaluate_and_save(stop)
            self._finish()

    def _train_step(self, steps: Iterator[CollatedStep]) -> None:
        state, started = self._state, time.perf_counter()
        number = state.clock.steps + 1
        self._engine.module.begin_step(number)
        collated, size, weighted, epochs = self._fetch_and_prepare(steps)

        totals = (getattr(state.clock, name) + count for name, count in asdict(size).items())
        clock = Clock(number, epochs, *totals)
        lr_factor = self._schedule.factor(state.previous_clock, clock)
        self._engine.set_lr_factor(lr_factor)
        set_averaged_step(self._engine.optimizer, number)
        update = self._update_with_retries(collated, weighted)

        line = {
            "step": number,
            **update.metrics,
            "grad_norm": update.grad_norm,
            "lr": lr_factor * (self._config.optimizer.lr or 0),
            **asdict(size),
            "computed_tokens": update.computed_tokens,
            **self._policy.figures(),
            "seconds": time.perf_counter() - started,
        }
        state.advance(clock, line)
        self._records.add_examples(number, collated.step.examples)
        self._last_step = collated.step
        self._callbacks.on_step_end(line)

    def _fetch_and_prepare(self, steps: Iterator[CollatedStep]) -> tuple[CollatedStep, BatchSize, BatchSize, float]:
        """Returns this rank's share of the next step, the global batch's plain and weighted size, and the epochs."""
        while True:
            with self._world.together():
                fetched = next(steps)
            prepared = self._policy.prepare(fetched, self._microbatch_limit())
            step = prepared.step
            own = *astuple(BatchSize.of(step.examples)), *astuple(BatchSize.weighted(step.examples))
            done, per_epoch, *counts = self._world.data_parallel.sum([step.done, step.per_epoch, *own])
            size, weighted = BatchSize(*map(int, counts[:3])), BatchSize(*counts[3:])
            if size.labelled_tokens:
                return prepared, size, weighted, done / per_epoch
            # A streaming loader may give no rank an example until a long one fits its allowance. That is not a step.
            if not self._world.max([not step.is_exhausted])[0]:
                raise InvalidDatasetError("no rank has anything left to train.")

    def _update_with_retries(self, collated: CollatedStep, size: BatchSize) -> _Update:
        """An attempt that overflows or runs out of memory is repeated, so that no example is lost."""
        step = collated.step
        while True:
            update = fit_step(self._engine, self._state, step, lambda: self._backward_and_update(collated, size))
            if math.isfinite(update.metrics["loss"]) and math.isfinite(update.grad_norm):
                break
            lower_loss_scale(self._world, self._state, step, update.metrics["loss"], self._how_to_recover)
        if self._state.loss_scale:
            self._state.loss_scale.count_good_step()
        return update

    def _backward_and_update(self, collated: CollatedStep, size: BatchSize) -> _Update:
        config, state, world, layout = self._config, self._state, self._world, self._task.layout
        batches = pad_to_same_count(
            collated.batches(self._microbatch_limit()), world, lambda: layout.collate([]), least=1
        )
        loss_scale = state.loss_scale.value if state.loss_scale else 1.0
        # The loss is divided once, for the whole global batch. The world size undoes the engines' average over ranks.
        scale = loss_scale * world.size / self._task.loss_divisor(size)
        self._engine.set_training(True)
        sums = []
        for number, batch in enumerate(batches):
            torch.manual_seed(derive_seed(config.seed, state.clock.steps + 1, world.rank, number))
            sums.append(self._engine.backward(batch, scale, is_last=number == len(batches) - 1))
        if self._has_users_loss:
            self._raise_held_error()
        # The sums reach the host before the gradient's norm, for which the update makes the step's only wait.
        read_sums = start_adding_up(sums)
        grad_norm = self._engine.update(loss_scale)

        own = read_sums() | {"computed_tokens": sum(batch.computed_tokens for batch in batches)}
        totals = world.data_parallel.sum_by_name(own)
        computed_tokens = int(totals.pop("computed_tokens"))
        return _Update(self._task.metrics(totals, size), grad_norm, computed_tokens)

    def _evaluate_and_save(self, stop: StopRequest) -> None:
        state, run = self._state, self._callbacks.run
        # Wall clocks, signals and callbacks differ between ranks, so the ranks agree on what is due.
        timers = self._eval_timer, self._save_timer, *self._callbacks.timers.values()
        own = (timer.is_due(state.previous_clock, state.clock) for timer in timers)
        events = stop.signal_number, self._callbacks.wants_to_stop, self._saver.has_failed, bool(self._held_errors)
        signal_number, is_stopped, has_save_failed, has_error, *are_due = self._world.max_patiently([*events, *own])
        self._callbacks.set_stopped(bool(is_stopped))
        due = [*compress(timers, are_due)]
        if has_save_failed:
            self._saver.wait()

        labels = self._validation_labels if self._eval_timer in due or run.is_over else []
        if has_error:
            state.unevaluated = [*labels]
            self._raise_held_error()
        self._conclude_step(labels, due, int(signal_number))

    def _conclude_step(self, labels: list[str], due: Collection[IntervalTimer], signal_number: int = 0) -> None:
        """Evaluates the sets of these labels, and saves what is due."""
        run = self._callbacks.run
        self._validate(labels)
        was_last = run.is_over
        self._save_what_is_due(due, signal_number)
        if run.is_over and not was_last:
            # A callback's `on_save` has made this step the last, which is always evaluated and saved.
            if not labels and self._state.eval_loss is None:
                self._validate(self._validation_labels)
            self._save_what_is_due(due=[])

    def _validate(self, labels: list[str]) -> None:
        """If this fails, the state says which sets are left, and the resumed run starts with those."""
        self._state.unevaluated = [*labels]
        for label in labels:
            self._evaluate(label)
            self._eval_timer.restart()
        self._state.unevaluated = None

    def _save_what_is_due(self, due: Collection[IntervalTimer], signal_number: int = 0) -> None:
        state, run = self._state, self._callbacks.run
        is_interrupted = bool(signal_number) and not run.is_over
        is_best = state.is_best and self._folder.checkpoints.keeps_best
        has_checkpoint = False
        if self._save_timer in due or run.is_over or is_interrupted or is_best:
            has_checkpoint = self._save(is_interrupted)
            self._save_timer.restart()
        self._callbacks.on_save(has_checkpoint, due)
        if is_interrupted:
            self._folder.wait_for_uploads()
            checkpoint = str(self._folder.checkpoints.path(state.clock.steps))
            raise TrainingInterruptedError(signal_number, state.clock.steps, checkpoint, self._resume_command())
        if run.is_over:
            self._raise_held_error()
        elif has_checkpoint or due:
            self._hear_callbacks()

    def _evaluate(self, label: str) -> None:
        state, evaluator = self._state, Evaluator(self._engine, self._state.microbatch_tokens, self._policy)
        with averaged_weights(self._engine):
            loader, is_test = self._plan.eval_loaders[label], label == self._config.test_label
            progress = TrainerState(state.clock.epochs, state.clock.steps, self._plan.end.steps)
            figures, predictions = evaluator.evaluate(loader, self._plan.predicts_for(label), progress, not is_test)
            self._raise_held_error()
            if is_test and self._world.is_main:
                self._records.set_predictions(predictions)
            state.note_evaluation(label, figures)
            if label in self._validation_labels[:1]:
                state.judge(figures, self._config)
            self._callbacks.on_evaluation(label, figures)
        self._hear_callbacks()

    def _save(self, is_interrupted: bool) -> bool:
        """Returns whether there is a checkpoint. A run that is to keep none writes one only if it is interrupted."""
        state = self._state
        if step := self._last_step:
            check_weights(self._engine, state, step, self._how_to_recover)
            state.loaders = self._world.data_parallel.gather(dict(step.state))
        if self._config.save_num_checkpoints_to_keep == 0 and not is_interrupted:
            return False
        state.callbacks = self._callbacks.states()
        goes_on = not (self._callbacks.run.is_over or is_interrupted)
        self._saver.save(self._engine, state, self._plan.stored_settings, in_background=goes_on)
        self._saved_step = state.clock.steps
        return True

    def _finish(self) -> None:
        config, state = self._config, self._state
        step, name, is_higher = state.clock.steps, config.judged_by, config.is_greater_better(config.judged_by)
        if not state.is_over(config):
            log.info(f"Stopped early: a callback has ended the run at step {step}.")
        elif not state.clock.has_reached(config.max_duration):
            evaluations = counted(state.evaluations_since_best, "evaluation")
            log.info(f"Stopped early: {evaluations} did not {'raise' if is_higher else 'lower'} the {name}.")
        if config.keep_best and (best := self._folder.checkpoints.restore_best(self._engine)):
            step, extreme = best.state.clock.steps, "highest" if is_higher else "lowest"
            log.info(f"Keeping the weights of step {step}, whose validation {name} is the {extreme}.")
            state.metrics |= {name: value for name, value in best.state.metrics.items() if "/" in name}
        if config.test_label:
            self._evaluate(config.test_label)
        with self._folder.writing_final(step):
            write_final(self._engine, self._folder)

    def _collate(self, step: Step) -> CollatedStep:
        self._engine.module.read_ahead(step.examples)
        return CollatedStep.of(step, self._task.layout, self._microbatch_limit())

    def _microbatch_limit(self) -> MicroBatchLimit:
        return microbatch_limit(self._config, self._state.microbatch_tokens, self._world)

    def _hear_callbacks(self) -> None:
        """Stops all ranks if a callback has asked for that on one, and fails all if it has failed on one."""
        self._raise_held_error()
        if self._state.clock.steps:
            self._callbacks.set_stopped(bool(self._world.max_patiently([self._callbacks.wants_to_stop])[0]))

    def _raise_held_error(self) -> None:
        with self._world.together():
            if self._held_errors:
                raise self._held_errors[0]

    @contextmanager
    def _saving_after_users_error(self) -> Iterator[None]:
        """Saves the last whole step, so that a fault of the user's code or server costs no training."""
        try:
            yield
        except (UserCodeError, SamplerError) as error:
            step = self._state.clock.steps
            if step and self._world.for_saving().have_all_come(is_patient=False):
                if step != self._saved_step or self._state.was_cut_short:
                    self._save(is_interrupted=True)
                self._folder.wait_for_uploads()
                keeping = " and save_num_checkpoints_to_keep: 1" * (self._config.save_num_checkpoints_to_keep == 0)
                how = (
                    f":\n  {self._resume_command()}"
                    if self._config.origin.file
                    else f" with autoresume: true{keeping}."
                )
                error.error += f"\nStep {step} is saved in {self._folder.checkpoints.path(step)}. "
                error.error += f"Once that is fixed, continue{how}"
            raise

    def _how_to_recover(self) -> str:
        self._saver.wait()
        return how_to_recover(self._plan, self._folder)

    def _resume_command(self) -> str:
        command = resume_command(str(self._folder.config_file), self._world.size)
        if self._config.save_num_checkpoints_to_keep == 0:
            command += f" {self._config.origin.stored_key('save_num_checkpoints_to_keep')}=1"
        return command
