"""Warnings about durations that outlast the run. A bare number counts epochs, and is often meant as steps."""

from collections.abc import Iterator

from llmfoundry.config.duration import Duration
from llmfoundry.preflight.findings import Notice
from llmfoundry.preflight.plan import Plan
from llmfoundry.utils.key_names import user_key

_INTERVALS = "eval_interval", "save_interval", "console_log_interval"


def about_durations(plan: Plan) -> Iterator[Notice]:
    yield from _about_warm_up(plan)
    for key in _INTERVALS:
        interval = getattr(plan.config, key)
        # One epoch is a default, and an interval of more steps than a short trial has is no slip.
        if interval.unit == "ep" and interval.value > max(1, plan.end.epochs):
            message = f"{user_key(key)} is {interval.value:,} epochs, and the run ends before that."
            yield Notice("long_interval", f"{message} {_as_steps(interval)}")


def _about_warm_up(plan: Plan) -> Iterator[Notice]:
    config, warm_up = plan.config, plan.config.scheduler.t_warmup
    if config.step_schedule:
        steps = config.step_schedule.warmup_steps if config.step_schedule.name == "noam" else 0
        warm_up = Duration(steps, "ba")
    if not warm_up or not warm_up.value:
        return
    if warm_up.unit == "dur":
        steps = round(warm_up.value * plan.end.steps)
    else:
        steps = plan.data.loader.clock_after(warm_up).steps
    if steps > plan.end.steps:
        fix = f"Lower {user_key('scheduler.t_warmup')}." + (f" {_as_steps(warm_up)}" if warm_up.unit == "ep" else "")
        yield Notice(
            "long_warm_up",
            f"The warm-up has {steps:,} steps and the run {plan.end.steps:,}, so the learning rate never reaches its "
            f"peak. {fix}",
        )


def _as_steps(duration: Duration) -> str:
    return f"A bare number counts epochs. For steps, write {Duration(duration.value, 'ba')}."
