"""The advice for a run whose loss is no longer finite. Its newest checkpoint has often diverged already."""

import shlex

from llmfoundry.checkpoints.records import METRICS, read_records
from llmfoundry.checkpoints.run_folder import RunFolder
from llmfoundry.preflight.plan import Plan
from llmfoundry.training.signals import train_command
from llmfoundry.utils.key_names import user_key

# A model counts as healthy while its loss is at most this many times that of the run's first step.
_HEALTHY_LOSS = 1.5
_HIGHEST_ADVISED_RATE = 1e-4


def how_to_recover(plan: Plan, folder: RunFolder) -> str:
    """Returns advice that ends with a command, which trains at a lower rate from before the run diverged."""
    config, rate = plan.config, (plan.config.optimizer.lr or 0) / 10
    # The rate of a translator's schedule is a factor, and has no usual size.
    settings = {"optimizer.lr": f"{rate if config.step_schedule else min(rate, _HIGHEST_ADVISED_RATE):.2g}"}
    settings |= {"autoresume": "false", "save_overwrite": "true"}
    # A reference model may be defined by the weights that the run started from, and a foreign file has its own ways
    # to name those. Neither would survive another `load_path`.
    starts_from_weights = config.start_path and (config.load_weights_only or not config.load_path)
    must_restart = starts_from_weights and (plan.reference_digest or config.origin.stored_file)
    step = None if must_restart else _last_healthy_step(folder)
    if step:
        settings["load_path"] = str(folder.checkpoints.path(step))
    if step and config.load_weights_only:
        settings["load_weights_only"] = "false"
    overrides = shlex.join(f"{config.origin.stored_key(key)}={value}" for key, value in settings.items())
    remedy = f"Lower {user_key('optimizer.lr')}"
    if plan.precision == "amp_fp16":
        remedy = f"Use {user_key('precision: amp_bf16')} or fp32, or lower {user_key('optimizer.lr')}"
    start = f"goes back to step {step}" if step else "starts again"
    return f"{remedy}. This command {start}:\n  {train_command(str(folder.config_file), plan.world.size)} {overrides}"


def _last_healthy_step(folder: RunFolder) -> int | None:
    """A step's loss is that of the weights before it, so a checkpoint is judged by the step that follows it."""
    losses = {line["step"]: line["loss"] for line in read_records(folder.path / METRICS) if "eval" not in line}
    limit = _HEALTHY_LOSS * abs(losses[min(losses)]) if losses else 0
    healthy = (step for step in folder.checkpoints.steps() if step + 1 in losses and losses[step + 1] <= limit)
    return max(healthy, default=None)
