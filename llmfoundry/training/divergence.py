"""What the loop does about a loss or a weight that is not finite: lower fp16's loss scale, or stop with advice.

The advice does not simply resume, because the newest checkpoint has often diverged already.
"""

import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from llmfoundry.checkpoints.records import METRICS, read_records
from llmfoundry.checkpoints.run_folder import RunFolder
from llmfoundry.checkpoints.state import TrainState
from llmfoundry.config import Config
from llmfoundry.config.user_code import code_in
from llmfoundry.data.batch.steps import Step
from llmfoundry.distributed.world import World
from llmfoundry.engines.engine import WEIGHT, Engine
from llmfoundry.engines.precision import choose_precision
from llmfoundry.preflight.plan import Plan
from llmfoundry.storage.location import locate
from llmfoundry.training.signals import train_command
from llmfoundry.utils.exceptions import NonFiniteLossError
from llmfoundry.utils.key_names import user_key

# A model counts as healthy while its loss is at most this many times that of the run's first step.
_HEALTHY_LOSS = 1.5
_HIGHEST_ADVISED_RATE = 1e-4


def lower_loss_scale(world: World, state: TrainState, step: Step, loss: float, advise: Callable[[], str]) -> None:
    """Lower the fp16 loss scale after a gradient overflowed. Raises if that cannot help."""
    if not (state.loss_scale and math.isfinite(loss) and state.loss_scale.lower()):
        raise _non_finite_error(world, state.clock.steps + 1, step, advise)


def check_weights(engine: Engine, state: TrainState, step: Step, advise: Callable[[], str]) -> None:
    """Raise if a weight is not finite, so that it cannot replace a good checkpoint.

    An update can overflow although its gradient was finite.
    """
    weights = (shard.values for shard in engine.tensor_shards() if shard.kind == WEIGHT)
    # This is one pass without a temporary tensor, and a NaN shows in both ends.
    ends = [end for values in weights if len(values) for end in values.aminmax()]
    is_finite = not ends or bool(torch.stack(ends).isfinite().all())
    if engine.world.max([not is_finite])[0]:
        raise _non_finite_error(engine.world, state.clock.steps, step, advise)


def _non_finite_error(world: World, step_number: int, step: Step, advise: Callable[[], str]) -> NonFiniteLossError:
    places = {place for own in world.gather([each.place for each in step.examples]) for place in own}
    with world.together():
        advice = advise() if world.is_main else ""
    return NonFiniteLossError(step_number, sorted(places), world.from_main(advice))


def how_to_recover(plan: Plan, folder: RunFolder) -> str:
    """Returns advice. If a setting can help, it ends with a command that trains from before the run diverged."""
    config, steps = plan.config, [line for line in read_records(folder.path / METRICS) if "eval" not in line]
    wider = "bf16" if choose_precision("amp", plan.world.device) == "amp_bf16" else "fp32"
    if any(line["lr"] for line in steps):
        remedy, settings = f"Lower {user_key('optimizer.lr')}", _lower_rates(config)
        # Rewards and tools have no gradient.
        in_the_loss = () if config.objective.samples_replies else code_in(config.objective).values()
        for code in (each for each in in_the_loss if each.is_users):
            remedy = f"Check that {code.name} always has a finite value and gradient. If so, l{remedy[1:]}"
        if plan.precision == "amp_fp16":
            remedy += f", and if that is not enough set {user_key('precision')}: {wider}"
    elif plan.precision == "amp_fp16":
        remedy = f"The model overflows in fp16 before any update. Set {user_key('precision')}: {wider}"
        settings = {"precision": wider} | ({"deepspeed_config.fp16": "null"} if config.deepspeed_config else {})
    else:
        return (
            "No update had been made, so the learning rate is not the cause. Look for values that are huge or not "
            "finite in the weights that the run starts from, and in the settings of its objective and its adapter."
        )
    start, where = _way_back(config, folder, steps)
    settings |= {"autoresume": "false", "save_overwrite": "true", **where}
    overrides = shlex.join(f"{config.origin.stored_key(key)}={value}" for key, value in settings.items())
    return f"{remedy}. This command {start}:\n  {train_command(str(folder.config_file), plan.world.size)} {overrides}"


def _lower_rates(config: Config) -> dict[str, str]:
    """Returns every setting that holds a learning rate. They are lowered alike, and so keep their proportions."""
    groups = {f"optimizer.param_groups.{n}.lr": each.lr for n, each in enumerate(config.optimizer.param_groups)}
    rates = {key: rate for key, rate in {"optimizer.lr": config.optimizer.lr, **groups}.items() if rate}
    if (deepspeed := config.deepspeed_config) and deepspeed.optimizer:
        rates["deepspeed_config.optimizer.params.lr"] = rates["optimizer.lr"]
    # The rate of a translator's schedule is a factor, and has no usual size.
    factor = 0.1 if config.step_schedule else min(0.1, _HIGHEST_ADVISED_RATE / max(rates.values()))
    return {key: f"{factor * rate:.2g}" for key, rate in rates.items()}


def _way_back(config: Config, folder: RunFolder, steps: Sequence[Mapping[str, Any]]) -> tuple[str, dict[str, str]]:
    """Returns where to train from, in words and as settings."""
    # A foreign file has its own ways to name the weights that the run started from. They would conflict with a step.
    starts_from_weights = config.start_path and (config.load_weights_only or not config.load_path)
    must_restart = starts_from_weights and config.origin.stored_file
    if not must_restart and (step := _last_healthy_step(folder, steps)):
        whole = {"load_weights_only": "false"} if config.load_weights_only else {}
        return f"goes back to step {step}", {"load_path": str(folder.checkpoints.path(step)), **whole}
    if config.load_path and locate(config.load_path).resolve().parent == folder.checkpoints.path(0).resolve().parent:
        # The run has gone back before, to a checkpoint that is no longer of use.
        return "starts again from the base model", {"load_path": "null"}
    return "starts again", {}


def _last_healthy_step(folder: RunFolder, steps: Sequence[Mapping[str, Any]]) -> int | None:
    """A step's loss is that of the weights before it, so a checkpoint is judged by the step that follows it."""
    if rewarded := [line for line in steps if "reward" in line and "equal_rewards_share" in line]:
        # A policy's loss is near 0 however good it is. One that has collapsed may still get the first step's reward,
        # which is often 0, but then all of its replies get the same.
        first = rewarded[0]["reward"]
        healthy = {line["step"] for line in rewarded if line["reward"] >= first and line["equal_rewards_share"] < 1}
    else:
        healthy = {line["step"] for line in steps if line["loss"] <= _HEALTHY_LOSS * abs(steps[0]["loss"])}
    return max((step for step in folder.checkpoints.steps() if step + 1 in healthy), default=None)
