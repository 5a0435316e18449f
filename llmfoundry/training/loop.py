"""The one training loop, for every loader, task and engine."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict

from llmfoundry.checkpoints.records import Records
from llmfoundry.checkpoints.run_folder import RunFolder
from llmfoundry.checkpoints.state import TrainState
from llmfoundry.config.duration import Clock
from llmfoundry.data.parallel import one_ahead
from llmfoundry.data.steps import Step
from llmfoundry.engines.engine import WEIGHT, Engine
from llmfoundry.optim.averaging import averaged_weights, set_averaged_step
from llmfoundry.preflight.checks import CheckedRun
from llmfoundry.training.evaluator import Evaluator
from llmfoundry.training.intervals import Every
from llmfoundry.training.model_writer import write_final, write_hf_checkpoint
from llmfoundry.training.progress import ProgressDisplay
from llmfoundry.training.signals import StopRequest, resume_command
from llmfoundry.training.stepper import BatchSize, Stepper
from llmfoundry.utils.exceptions import InvalidDatasetError, TrainingInterruptedError
from llmfoundry.utils.terminal import log


class Loop:
    def __init__(self, run: CheckedRun, engine: Engine, folder: RunFolder, state: TrainState, records: Records) -> None:
        self._plan, self._schedule, self._config, self._world = run.plan, run.schedule, run.plan.config, run.plan.world
        self._engine, self._folder, self._state, self._records = engine, folder, state, records
        self._settings = run.plan.settings
        self._stepper = Stepper(engine, state)
        self._display = ProgressDisplay(run.plan, state)

    def run(self, stop: StopRequest) -> None:
        config, state = self._config, self._state
        exporter = config.callbacks.hf_checkpointer if config.callbacks else None
        intervals = (
            config.eval_interval,
            config.save_interval,
            exporter.save_interval if exporter else config.max_duration,
        )
        evaluations, saves, exports = timers = [Every(each, self._plan.length) for each in intervals]
        validation = [label for label in self._plan.eval_loaders if label != config.test_label]
        with self._display, closing(one_ahead(self._plan.data.loader.steps(state.loaders))) as steps:
            if config.eval_first and state.clock.steps == 0:
                self._evaluate(validation)
            while not state.is_over(config):
                started = time.perf_counter()
                step, size = self._fetch(steps)
                self._train(step, size, started)

                # Wall clocks and signals differ between ranks, so the ranks agree on what comes next.
                due = [each.is_due(state.previous_clock, state.clock) for each in timers]
                should_evaluate, should_save, should_export, signal_number = self._world.max([*due, stop.signal_number])
                if should_evaluate or state.is_over(config):
                    self._evaluate(validation)
                    evaluations.restart()
                is_last = state.is_over(config)
                should_save = should_save or is_last or (state.is_best and self._folder.checkpoints.keeps_best)
                if should_save or signal_number:
                    self._check_weights(step)
                    state.loaders = self._world.gather(dict(step.state))
                is_stopped = bool(signal_number) and not is_last
                if is_stopped or (should_save and config.save_num_checkpoints_to_keep != 0):
                    self._save()
                    saves.restart()
                if exporter and (should_export or is_last):
                    write_hf_checkpoint(self._engine, exporter, state.clock)
                    exports.restart()
                if is_stopped:
                    raise self._interruption(int(signal_number))
        self._finish()

    def _finish(self) -> None:
        if not self._state.clock.has_reached(self._config.max_duration):
            log.info(f"Stopped early: {self._state.evaluations_since_best} evaluations have not lowered the loss.")
        if self._config.keep_best and (best := self._folder.checkpoints.best()):
            log.info(f"Keeping the weights of step {best.state.clock.steps}, whose validation loss is the lowest.")
            best.restore_weights(self._engine)
            self._state.metrics |= {name: value for name, value in best.state.metrics.items() if "/" in name}
        if self._config.test_label:
            self._evaluate([self._config.test_label])
        write_final(self._engine, self._folder.final)

    def _fetch(self, steps: Iterator[Step]) -> tuple[Step, BatchSize]:
        """Ranks that stream may all be saving up for a long example, and that is no step."""
        while True:
            with self._world.together():
                step = next(steps)
            size = self._stepper.measure(step.examples)
            if size.labelled_tokens:
                return step, size
            if not self._world.max([not step.is_dry])[0]:
                raise InvalidDatasetError("no rank has anything left to train.")

    def _train(self, step: Step, size: BatchSize, started: float) -> None:
        state, before = self._state, self._state.clock
        done, per_epoch = self._world.sum([step.done, step.per_epoch])
        totals = (getattr(before, name) + count for name, count in asdict(size).items())
        after = Clock(before.steps + 1, done / per_epoch, *totals)
        rate_factor = self._schedule.factor(state.previous_clock, after)
        self._engine.set_rate_factor(rate_factor)
        set_averaged_step(self._engine.optimizer, after.steps)
        outcome = self._stepper.train(step, size)

        line = {
            "step": after.steps,
            "loss": outcome.loss,
            "grad_norm": outcome.grad_norm,
            "lr": rate_factor * (self._config.optimizer.lr or 0),
            **asdict(size),
            "computed_tokens": outcome.computed_tokens,
            "seconds": time.perf_counter() - started,
        }
        state.advance(after, line)
        self._records.add_examples(after.steps, step.examples)
        self._records.add_metrics(line)
        self._display.step(line)

    def _evaluate(self, labels: Sequence[str]) -> None:
        evaluator = Evaluator(self._engine, self._state.microbatch_tokens)
        for label in labels:
            with averaged_weights(self._engine):
                figures, predictions = evaluator.evaluate(
                    self._plan.eval_loaders[label], self._plan.predicts_for(label)
                )
            if is_test := label == self._config.test_label:
                self._records.set_predictions(predictions)
            self._state.note_evaluation(label, figures, is_test)
            self._records.add_metrics({"step": self._state.clock.steps, "eval": label, **figures})
            self._display.evaluation(label, figures)

    def _interruption(self, signal_number: int) -> TrainingInterruptedError:
        command = resume_command(str(self._folder.config_file), self._world.size)
        if self._config.save_num_checkpoints_to_keep == 0:
            command += f" {self._config.origin.stored_key('save_num_checkpoints_to_keep')}=1"
        step = self._state.clock.steps
        return TrainingInterruptedError(signal_number, step, str(self._folder.checkpoints.path(step)), command)

    def _check_weights(self, step: Step) -> None:
        """An update can overflow although its gradient was finite, and that must not replace a good checkpoint."""
        weights = (shard.values for shard in self._engine.tensor_shards() if shard.kind == WEIGHT)
        is_finite = all(values.isfinite().all() for values in weights)
        if self._world.max([not is_finite])[0]:
            raise self._stepper.non_finite_error(self._state.clock.steps, step.examples)

    def _save(self) -> None:
        self._records.flush_to_disk()
        self._folder.checkpoints.save(self._engine, self._state, self._settings)
