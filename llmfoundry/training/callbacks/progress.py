"""Displays a run's progress: a bar on a terminal or in a notebook, plain lines elsewhere, and a closing summary."""

import datetime
import math
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from llmfoundry.checkpoints.records import METRICS, read_records
from llmfoundry.checkpoints.run_folder import FINAL, RunFolder
from llmfoundry.checkpoints.state import TrainState
from llmfoundry.config.callback import Callback, RunView
from llmfoundry.config.duration import IntervalTimer
from llmfoundry.preflight.plan import Plan
from llmfoundry.training.callbacks.utilization import mean_mfu
from llmfoundry.utils.terminal import NotebookBar, console, log
from llmfoundry.utils.words import counted

_STEPS_AVERAGED = 20
OF_SAMPLED_REPLIES = {
    "reward": ("reward", ".3f"),
    "cut_off_share": ("cut off", ".0%"),
    "equal_rewards_share": ("equal rewards", ".0%"),
    "completion_length": ("reply length", ",.0f"),
}
"""What shows how a run on its own samples goes, with the words and the format for each."""


class ProgressDisplay(Callback):
    def __init__(self, plan: Plan, state: TrainState) -> None:
        self._plan, self._state, self._total = plan, state, plan.end.steps
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=_STEPS_AVERAGED)
        self._line_timer = IntervalTimer(plan.config.console_log_interval, plan.length)
        self._bar: NotebookBar | _TerminalBar | None = None

    def on_start(self, run: RunView) -> None:
        if run.is_main and self._plan.config.progress_bar:
            if console.is_jupyter:
                self._bar = NotebookBar()
            elif console.is_terminal:
                self._bar = _TerminalBar(run.step, self._total)

    def on_step_end(self, run: RunView) -> None:
        self._recent.append(run.line)
        if not self._plan.data.loader.is_counted:
            share = self._state.clock.read(self._plan.length.unit) / self._plan.length.value
            self._total = max(run.step, math.ceil(run.step / share - 1e-6) if share > 0 else self._total)
        figures = self._figures(run.line)
        text = f"step {run.step}/{self._total}  {figures}"
        is_due = run.step == self._total or self._line_timer.is_due(self._state.previous_clock, self._state.clock)
        if self._bar:
            self._bar.update(run.step, self._total, text if console.is_jupyter else figures)
        elif self._plan.config.log_to_console and is_due:
            self._line_timer.restart()
            log.info(text)

    def on_evaluation(self, run: RunView, figures: Mapping[str, float]) -> None:
        hidden = "examples", *(["exact"] if "exact_match" in figures else [])
        shown = (f"{name.replace('_', ' ')} {value:.4f}" for name, value in figures.items() if name not in hidden)
        log.info(f"{run.line['eval']} at step {run.step}: {'  '.join(shown)}")

    def on_save(self, run: RunView) -> None:
        # The test and the writing of `final/` are shown below the finished bar.
        if run.is_over:
            self.on_end(run)

    def on_end(self, run: RunView) -> None:
        if self._bar:
            self._bar.finish()
            self._bar = None

    def _figures(self, line: Mapping[str, Any]) -> str:
        seconds, tokens = (sum(each[key] for each in self._recent) for key in ("seconds", "tokens"))
        left = (self._total - line["step"]) * seconds / len(self._recent)
        # The loss of reinforcement learning is near 0 by design.
        shown = [] if "equal_rewards_share" in line else [f"loss {line['loss']:.4f}"]
        if "reward_margin" in line:
            shown.append(f"reward margin {line['reward_margin']:.4f}")
        if "cut_off_share" in line:
            shown += (f"{words} {line[key]:{form}}" for key, (words, form) in OF_SAMPLED_REPLIES.items() if key in line)
        mfu = f"MFU {mean_mfu(self._recent):.0%}  " if "mfu" in line else ""
        return f"{'  '.join(shown)}  {tokens / seconds:,.0f} tokens/s  {mfu}{_as_time(left)} left"


class _TerminalBar:
    def __init__(self, done: int, total: int) -> None:
        columns = "step", MofNCompleteColumn(), BarColumn(bar_width=24), TextColumn("{task.description}")
        self._progress = Progress(*columns, console=console, redirect_stdout=False)
        self._task = self._progress.add_task("", total=total, completed=done)
        self._progress.start()

    def update(self, done: int, total: int, text: str) -> None:
        self._progress.update(self._task, completed=done, total=total, description=text)

    def finish(self) -> None:
        self._progress.stop()


def trends(steps: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Returns how each figure of the sampled replies has gone, from the first fifth of the steps to the last."""
    found = {}
    for key, (words, form) in OF_SAMPLED_REPLIES.items():
        if values := [line[key] for line in steps if "cut_off_share" in line and line.get(key) is not None]:
            count = max(1, len(values) // 5)
            found[words] = f"{fmean(values[:count]):{form}} to {fmean(values[-count:]):{form}}"
    return found


def summary(plan: Plan, state: TrainState, folder: RunFolder) -> str:
    clock, learned = state.clock, []
    if plan.config.objective.samples_replies and (found := trends(read_records(folder.path / METRICS))):
        changes = ", ".join(f"{words} {trend}" for words, trend in found.items())
        learned = [f"{changes.capitalize()}, from the first fifth of the steps to the last."]
    work = f"Computed {state.computed_tokens:,} positions for {clock.tokens:,} tokens"
    if plan.task.capabilities.unpads:
        work += ", without padding."
    elif not plan.task.capabilities.packs:
        work += ", padding included"
        work += "." if plan.task.capabilities.slices_head else "; the stock path skipped nothing."
    else:
        skipped, labelled = 1 - state.computed_tokens / clock.tokens, clock.labelled_tokens / clock.tokens
        work += f": {skipped:.0%} of the work skipped."
        # Replies without an advantage have labels, and are not computed.
        work += "" if plan.config.objective.rewards else f" The head ran on the {labelled:.0%} that have labels."
    model = "adapter" if plan.config.saves_adapter else "model"
    steps, examples = counted(clock.steps, "step"), counted(clock.examples, "example")
    trained = f"Trained {steps} on {examples} in {_as_time(state.seconds)}."
    where = f"The {model} is in {folder.location / FINAL}"
    return "\n".join([*learned, trained, *plan.data.loader.summary(state.loaders), work, where])


def _as_time(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
