"""A job as the command line gives it: a YAML file or Azure ML's flags, and then overrides."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from llmfoundry.config import Config, load_config
from llmfoundry.config.azureml import AzureJob, in_terms_of_flags
from llmfoundry.config.eole import Recipe
from llmfoundry.config.from_eole import in_terms_of_eole
from llmfoundry.config.reading import escaped, holds_a_recipe
from llmfoundry.utils.exceptions import ConfigError, LaunchError


@dataclass(frozen=True)
class Job:
    config: Config
    azure: AzureJob | None = None

    def ranks_to_start(self) -> int:
        """More than one only where the flags or a recipe ask for ranks that no launcher has started."""
        if self.config.recipe:
            return _ranks_for(self.config.recipe)
        if not self.azure:
            return 1
        if started := os.environ.get("WORLD_SIZE"):
            if int(started) != self.azure.ranks:
                asked = f"--num_nodes_finetune times --number_of_gpu_to_use_finetuning is {self.azure.ranks}"
                raise LaunchError(f"{asked}, and the launcher has started {started} ranks. Make them agree.")
            return 1
        if self.azure.num_nodes_finetune > 1:
            raise LaunchError("--num_nodes_finetune: start this on each node with `composer -m llmfoundry train ...`.")
        return self.azure.ranks


def _ranks_for(recipe: Recipe) -> int:
    """A step has the same batches on any number of ranks, so a launcher's number need not be the recipe's."""
    training = recipe.training
    if training.world_size == 1 or int(os.environ.get("WORLD_SIZE") or 1) > 1:
        return 1
    from llmfoundry.preflight.pairs import check_gpus

    check_gpus(recipe)
    if 0 < len(training.gpu_ranks) < training.world_size:
        raise LaunchError("training.gpu_ranks has only some of the ranks. Start `composer train.py ...` on each node.")
    return training.world_size


def read_job(arguments: Sequence[str]) -> Job:
    flags, others = _split(arguments)
    if not flags:
        if not others:
            raise ConfigError("", "Give a YAML file, or Azure ML's flags. --help lists them.")
        return Job(load_config(others[0], others[1:]))
    if files := [each for each in others if "=" not in each]:
        raise ConfigError(f"--{next(iter(flags))}", f"flags cannot go with {files[0]}. After a file, write key=value.")
    azure = AzureJob.of(flags)
    config = load_config(escaped(azure.settings()), others)
    config.idle_keys.extend(azure.idle_flags())
    return Job(config, azure)


def wording_for(arguments: Sequence[str]) -> Callable[[str], str]:
    """Messages name what the user wrote."""
    if any(each.startswith("--") for each in arguments):
        return in_terms_of_flags
    return in_terms_of_eole if arguments and holds_a_recipe(Path(arguments[0])) else str


def _split(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    flags, others, left = {}, [], list(arguments)
    while left:
        if not (argument := left.pop(0)).startswith("--"):
            others.append(argument)
            continue
        name, equals, value = argument.removeprefix("--").partition("=")
        if not equals and (not left or left[0].startswith("--")):
            raise ConfigError(argument, "it needs a value, as in --apply_lora true.")
        if name in flags:
            raise ConfigError(f"--{name}", "it is given twice.")
        flags[name] = value if equals else left.pop(0)
    return flags, others
