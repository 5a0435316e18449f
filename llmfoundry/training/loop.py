"""The one training loop, for every loader, task and engine."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from llmfoundry.config.duration import Clock
from llmfoundry.data.parallel import one_ahead
from llmfoundry.data.steps import Step
from llmfoundry.engines.engine import WEIGHT, Engine
from llmfoundry.preflight.plan import Plan
from llmfoundry.training.intervals import Every
from llmfoundry.training.progress import ProgressDisplay
from llmfoundry.training.records import Records
from llmfoundry.training.resuming import settings_of
from llmfoundry.training.run_folder import RunFolder
from llmfoundry.training.schedules import Schedule
from llmfoundry.training.signals import StopRequest, resume_command
from llmfoundry.training.state import TrainState
from llmfoundry.training.stepper import BatchSize, Stepper
from llmfoundry.utils.exceptions import InvalidDatasetError, TrainingInterruptedError


class Loop:
    def __init__(self, plan: Plan, engine: Engine, schedule: Schedule, folder: RunFolder, state: TrainState) -> None:
        self._plan, self._engine, self._schedule, self._folder, self._state = plan, engine, schedule, folder, state
        self._config, self._world = plan.config, plan.world
        self._settings = settings_of(plan)
        self._stepper = Stepper(engine, state)
        self._records = Records(folder.path, plan.world, plan.config.ledger)
        self._display = ProgressDisplay(plan, state)

    def run(self, stop: StopRequest) -> None:
        config, state = self._config, self._state
        evaluations, saves = (
            Every(config.eval_interval, self._plan.length),
            Every(config.save_interval, self._plan.length),
        )
        with self._display, closing(one_ahead(self._plan.data.loader.steps(state.loaders))) as steps:
            if config.eval_first and state.clock.steps == 0:
                self._evaluate()
            while not state.clock.has_reached(config.max_duration):
                started = time.perf_counter()
                step, size = self._fetch(steps)
                self._train(step, size, started)

                # Wall clocks and signals differ between ranks, so the ranks agree on what comes next.
                is_last = state.clock.has_reached(config.max_duration)
                due = [each.is_due(state.previous_clock, state.clock) or is_last for each in (evaluations, saves)]
                should_evaluate, should_save, signal_number = self._world.max([*due, stop.signal_number])
                if should_evaluate:
                    self._evaluate(with_test=is_last)
                    evaluations.restart()
                    should_save = should_save or (state.is_best and config.save_num_checkpoints_to_keep is None)
                if should_save or signal_number:
                    self._check_weights(step)
                    state.loaders = self._world.gather(dict(step.state))
                if signal_number and not is_last:
                    command = resume_command(str(self._folder.config_file), self._world.size)
                    command += " save_num_checkpoints_to_keep=1" * (config.save_num_checkpoints_to_keep == 0)
                    raise TrainingInterruptedError(int(signal_number), state.clock.steps, str(self._save()), command)
                if should_save and config.save_num_checkpoints_to_keep != 0:
                    self._save()
                    saves.restart()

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
        outcome = self._stepper.train(step.examples, size)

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

    def _evaluate(self, with_test: bool = False) -> None:
        for label, loader in self._plan.eval_loaders.items():
            if (is_test := label == self._config.test_label) and not with_test:
                continue
            figures, predictions = self._stepper.evaluate(loader, self._plan.predicts_for(label))
            if is_test:
                self._records.set_predictions(predictions)
            self._state.note_evaluation(label, figures)
            self._records.add_metrics({"step": self._state.clock.steps, "eval": label, **figures})
            self._display.evaluation(label, figures)

    def _check_weights(self, step: Step) -> None:
        """An update can overflow although its gradient was finite, and that must not replace a good checkpoint."""
        is_finite = all(piece.values.isfinite().all() for piece in self._engine.pieces() if piece.kind == WEIGHT)
        if self._world.max([not is_finite])[0]:
            raise self._stepper.non_finite_error(self._state.clock.steps, step.examples)

    def _save(self) -> Path:
        self._records.flush_to_disk()
        return self._folder.checkpoints.save(self._engine, self._state, self._settings)
