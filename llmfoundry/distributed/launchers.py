"""Checks the launcher's environment for options that this run cannot honour, or that have no effect."""

import os
from collections.abc import Iterator

from llmfoundry.utils.exceptions import LaunchError

_ACCELERATE_ENGINES = {
    "ACCELERATE_USE_DEEPSPEED": ("DeepSpeed", "set deepspeed_config in the YAML file"),
    "ACCELERATE_USE_FSDP": ("FSDP", "set fsdp_config in the YAML file"),
    "ACCELERATE_USE_MEGATRON_LM": ("Megatron-LM", "shard with fsdp_config or deepspeed_config"),
    "ACCELERATE_USE_PARALLELISM_CONFIG": ("its own parallelism", "shard with fsdp_config or deepspeed_config"),
}
_ACCELERATE_OPTIONS = {
    "ACCELERATE_MIXED_PRECISION": "--mixed_precision has no effect; set precision",
    "ACCELERATE_DYNAMO_BACKEND": "--dynamo_backend has no effect; the model is not compiled",
}


def refuse_unusable_launch() -> None:
    for variable, (engine, instead) in _ACCELERATE_ENGINES.items():
        if os.environ.get(variable, "").lower() in ("true", "1"):
            raise LaunchError(
                f"accelerate was asked for {engine}, which it does not run here. Drop that and {instead}."
            )
    ranks = _number("WORLD_SIZE")
    # A batch script has SLURM_NTASKS whether or not it uses srun, so only a job step's own count is certain.
    tasks = _number("SLURM_STEP_NUM_TASKS", _number("SLURM_NTASKS") if ranks == 1 else 1)
    if tasks > _number("GROUP_WORLD_SIZE", ranks):
        raise LaunchError(
            f"Slurm has {tasks} tasks, and they have not joined one job, so each would train on all the data alone. "
            "Start `composer train.py ...` once per node, as scripts/slurm.sh does. If this is the only task, set "
            "SLURM_NTASKS=1."
        )


def idle_launcher_options() -> Iterator[str]:
    for variable, notice in _ACCELERATE_OPTIONS.items():
        if os.environ.get(variable, "no").lower() != "no":
            yield f"accelerate's {notice}."


def _number(variable: str, default: int = 1) -> int:
    return int(os.environ.get(variable) or default)
