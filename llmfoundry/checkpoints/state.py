"""Everything that a run needs in order to resume, apart from its tensors."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from llmfoundry.config import Config
from llmfoundry.config.duration import Clock
from llmfoundry.engines.precision import LossScale


@dataclass
class TrainState:
    clock: Clock = field(default_factory=Clock)
    previous_clock: Clock = field(default_factory=Clock)
    loaders: list[dict[str, Any]] = field(default_factory=list)
    """Each rank's loader state, as of the last save."""

    loss_scale: LossScale | None = None
    microbatch_tokens: int | None = None
    computed_tokens: int = 0
    seconds: float = 0.0
    metrics: dict[str, int | float] = field(default_factory=dict)
    """The metrics of the last step, and those of each data set's last evaluation as `label/name`."""

    eval_loss: float | None = None
    """`best_metric` on the first evaluation set, if it was measured at the current step. A figure that is better when
    it is higher is negated, so that the lowest is always the best."""

    best_eval_loss: float | None = None
    """The lowest `eval_loss` since `first_comparable_step`. An evaluation before step 1 does not count."""

    evaluations_since_best: int = 0
    first_comparable_step: int = 0
    """Evaluations before this step were made on another validation set."""

    unevaluated: list[str] | None = None
    """The labels of the sets that this step has yet to evaluate, or None once it has got as far as saving. A checkpoint
    has a list only after an error."""

    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The state of each callback that has one, as of the last save."""

    def advance(self, clock: Clock, line: Mapping[str, Any]) -> None:
        """Records a finished step and its line of metrics."""
        self.previous_clock, self.clock, self.eval_loss = self.clock, clock, None
        self.computed_tokens += line["computed_tokens"]
        self.seconds += line["seconds"]
        self.metrics.update(line)

    def note_evaluation(self, label: str, figures: Mapping[str, float]) -> None:
        self.metrics.update({f"{label}/{name}": value for name, value in figures.items()})
        if self.unevaluated:
            self.unevaluated.remove(label)

    def sets_left(self, labels: Collection[str]) -> list[str]:
        """Returns those of `labels` that this step has yet to evaluate. A resumed run may no longer have a set."""
        return [label for label in self.unevaluated or () if label in labels]

    def judge(self, figures: Mapping[str, float], config: Config) -> None:
        """Takes the figures of the first evaluation set. A scorer may have given none, which is no improvement."""
        if self.eval_loss is not None:
            return
        if (value := figures.get(config.judged_by)) is not None:
            self.eval_loss = value = -value if config.is_greater_better(config.judged_by) else value
        if self.clock.steps and value is not None and (self.best_eval_loss is None or value < self.best_eval_loss):
            self.best_eval_loss, self.evaluations_since_best = value, 0
        elif self.clock.steps:
            self.evaluations_since_best += 1

    def is_over(self, config: Config) -> bool:
        patience = config.early_stopping_patience or math.inf
        return self.clock.has_reached(config.max_duration) or self.evaluations_since_best >= patience

    @property
    def was_cut_short(self) -> bool:
        """Whether an error came between this step's update and the end of its evaluations."""
        return self.unevaluated is not None

    @property
    def is_best(self) -> bool:
        """Of several equal figures, the first is the best."""
        return self.eval_loss is not None and self.eval_loss == self.best_eval_loss and not self.evaluations_since_best
