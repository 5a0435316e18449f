"""A job as the command line gives it: a YAML file or Azure ML's flags, and then overrides."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llmfoundry.config import Config, load_config
from llmfoundry.config.azureml import AzureJob, in_terms_of_flags
from llmfoundry.config.reading import escaped
from llmfoundry.utils.exceptions import ConfigError, LaunchError


@dataclass(frozen=True)
class Job:
    config: Config
    azure: AzureJob | None = None

    def ranks_to_start(self) -> int:
        """More than one only where the flags ask for ranks that no launcher has started."""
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
    return in_terms_of_flags if any(each.startswith("--") for each in arguments) else str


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
