"""Reads a run's config from the command line: a YAML file or Azure ML's flags, followed by overrides."""

from collections.abc import Sequence

from llmfoundry.config import Config, load_config
from llmfoundry.config.reading import load_flags
from llmfoundry.utils.exceptions import ConfigError


def read_job(arguments: Sequence[str]) -> Config:
    flags, others = _split(arguments)
    if not flags:
        if not others:
            raise ConfigError("", "Give a YAML file, or Azure ML's flags. --help lists them.")
        return load_config(others[0], others[1:])
    if files := [each for each in others if "=" not in each]:
        raise ConfigError(f"--{next(iter(flags))}", f"flags cannot go with {files[0]}. After a file, write key=value.")
    return load_flags(flags, others)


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
