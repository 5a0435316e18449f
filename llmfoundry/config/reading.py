"""YAML file or mapping, then dotted overrides, then `${...}`, then the schema. And the way back to YAML."""

import glob
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException, UnsupportedValueType
from pydantic import ValidationError

from llmfoundry.config import from_eole, idle, problems, restated
from llmfoundry.config.conflicts import conflicts
from llmfoundry.config.eole import Recipe
from llmfoundry.config.lingua import LinguaData
from llmfoundry.config.outputs import LoggersConfig
from llmfoundry.config.run import Config
from llmfoundry.utils.exceptions import ConfigError, InputFileError, UserError, raise_together

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_UNRESOLVED = object()


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Read and check a config. All of its problems are raised together."""
    file = None if isinstance(source, Mapping) else Path(source)
    tree = _parse_file(file) if file else _parse_mapping(source)
    found = [problem for override in overrides if (problem := _apply_override(tree, override))]
    if is_eole := from_eole.is_eole(dict.fromkeys(tree)):
        tree = OmegaConf.create(from_eole.with_variables(OmegaConf.to_container(tree)))
    written = _resolve(tree, found)
    written.pop("variables", None)
    written.setdefault("run_name", os.environ.get("RUN_NAME") or os.environ.get("COMPOSER_RUN_NAME") or None)
    folder = file.parent if file else Path()
    if isinstance(written.get("deepspeed_config"), str):
        written["deepspeed_config"] = _read_deepspeed_file(_anchored(written["deepspeed_config"], folder), found)
    config = _checked_recipe(written, folder, found) if is_eole else _checked(written, found)
    if file:
        _locate(found, file, overrides)
    raise_together(found)
    assert config
    _anchor_paths(config, folder)
    return config


def holds_a_recipe(file: Path) -> bool:
    try:
        return from_eole.is_eole(dict.fromkeys(_parse_file(file)))
    except UserError:
        return False


def dump_config(config: Config) -> str:
    """YAML that `load_config` reads back to the same settings."""
    settings = config.model_dump(mode="json", exclude_none=True)
    if config.recipe:
        settings = config.recipe.model_dump(mode="json", exclude_unset=True) | from_eole.split_keys(settings)[1]
    return OmegaConf.to_yaml(escaped(settings))


def escaped(value: Any) -> Any:
    """With each `${` made literal."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _checked(written: dict[str, Any], found: list[ConfigError]) -> Config | None:
    complete = _with_lingua_data(written, found) if written.get("data") is not None else written
    try:
        config = Config.model_validate(restated.with_gaps_filled(complete, Config.model_validate(complete)))
    except ValidationError as error:
        reported = {problem.key for problem in found} | ({"train_loader"} if "data" in written else set())
        found += [each for each in problems.explain(error, written) if each.key not in reported]
        return None
    found += [*conflicts(config), *restated.disagreements(config)]
    config.idle_keys.extend(idle.idle_keys(config, written))
    if config.data and not written.get("global_train_batch_size"):
        config._batch_size_per_rank = config.data.batch_size
    return config


def _checked_recipe(written: dict[str, Any], folder: Path, found: list[ConfigError]) -> Config | None:
    theirs, own = from_eole.split_keys(written)
    try:
        recipe = Recipe.model_validate(theirs)
    except ValidationError as error:
        reported = {problem.key for problem in found}
        found += [each for each in problems.explain(error, theirs, Recipe) if each.key not in reported]
        return None
    from_eole.anchor_paths(recipe, lambda path: _anchored(path, folder))
    found += from_eole.conflicts(recipe)
    if config := _checked(from_eole.settings_for(recipe, own), found):
        config._recipe = recipe
        config.idle_keys.extend([*idle.always_idle_keys(Recipe, theirs), *from_eole.idle_keys(recipe)])
    return config


def _parse_file(file: Path) -> DictConfig:
    try:
        with file.open("rb") as stream:
            tree = OmegaConf.load(stream)
    except OSError as error:
        reason = error.strerror or "expected a mapping of keys"
        raise InputFileError(f"Cannot read the config: {reason}.").at(str(file)) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        hint = " Indent with spaces, not tabs." * ("cannot start any token" in str(error.problem))
        raise ConfigError("", f"Not valid YAML: {error.problem}.{hint}").at(str(file), line) from None
    except yaml.YAMLError as error:
        raise ConfigError("", f"Not valid YAML; save it as UTF-8 ({_first_line(error)}).").at(str(file)) from None
    except OmegaConfBaseException as error:
        raise _omegaconf_problem(error).at(str(file)) from None
    if not isinstance(tree, DictConfig):
        raise ConfigError("", "A config is a mapping of keys, not a list.").at(str(file))
    return tree


def _parse_mapping(mapping: Any) -> DictConfig:
    try:
        return OmegaConf.create(mapping if isinstance(mapping, DictConfig) else dict(mapping))
    except OmegaConfBaseException as error:
        raise _omegaconf_problem(error) from None


def _with_lingua_data(written: dict[str, Any], found: list[ConfigError]) -> dict[str, Any]:
    if written.get("train_loader"):
        found.append(ConfigError("data", "lingua's block stands in for train_loader; keep one of them."))
    try:
        settings = LinguaData.model_validate(written["data"]).as_settings(written)
    except ValidationError:
        # The whole schema reports this.
        return written
    if written.get("max_seq_len") not in (None, settings["max_seq_len"]):
        found.append(ConfigError("data.seq_len", f"it is {settings['max_seq_len']}, but max_seq_len differs."))
    return {**written, **settings}


def _read_deepspeed_file(path: str, found: list[ConfigError]) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        found.append(ConfigError("deepspeed_config", f"cannot read {path} as JSON: {error}."))
        return None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _omegaconf_problem(error: OmegaConfBaseException) -> ConfigError:
    is_of_a_type = isinstance(error, UnsupportedValueType)
    advice = "Give a plain Python number, text, list or dict." if is_of_a_type else "Write \\${ for a literal ${."
    return ConfigError(str(error.full_key or ""), f"{_first_line(error)}. {advice}")


def _apply_override(tree: DictConfig, override: str) -> ConfigError | None:
    key, equals, _ = override.partition("=")
    if not key or not equals:
        return ConfigError(override, "an override is written key=value, as in optimizer.lr=1e-4.")
    try:
        tree.merge_with_dotlist([override])
        section, _, tracker = key.partition(".")
        # In a file, a tracker's name alone turns it on.
        if section == "loggers" and tracker in LoggersConfig.model_fields and tree.loggers[tracker] is None:
            del tree.loggers[tracker]
    except (OmegaConfBaseException, yaml.YAMLError, TypeError, ValueError) as error:
        return ConfigError(key, f"cannot apply {override!r}: {_first_line(error)}.")
    return None


def _resolve(node: DictConfig | ListConfig, found: list[ConfigError], prefix: str = "") -> Any:
    """Plain containers with `${...}` filled in, key by key, so that every broken reference is reported."""
    resolved: dict[Any, Any] = {}
    for key in node if isinstance(node, DictConfig) else range(len(node)):
        try:
            value = node[key]  # type: ignore[index]
        except OmegaConfBaseException as error:
            found.append(ConfigError(f"{prefix}{key!s}", f"{_first_line(error)}."))
            resolved[key] = _UNRESOLVED
        else:
            if OmegaConf.is_config(value):
                value = _resolve(value, found, f"{prefix}{key!s}.")
            resolved[key] = str(value) if isinstance(value, Path) else value
    return resolved if isinstance(node, DictConfig) else list(resolved.values())


def _locate(found: Sequence[ConfigError], file: Path, overrides: Sequence[str]) -> None:
    """Give each problem the line of its key, unless that key came from the command line."""
    if not found:
        return
    root = yaml.compose(file.read_bytes(), yaml.SafeLoader)
    overridden = [override.partition("=")[0] for override in overrides]
    for problem in found:
        key = problem.key
        if any(f"{key}.".startswith(f"{each}.") or each.startswith(f"{key}.") for each in overridden):
            continue
        node, line = root, None
        for part in key.split("."):
            if isinstance(node, yaml.SequenceNode) and part.isdigit() and int(part) < len(node.value):
                node = node.value[int(part)]
            elif isinstance(node, yaml.MappingNode):
                name, node = next(((name, value) for name, value in node.value if name.value == part), (None, None))
                line = name.start_mark.line + 1 if name else line
        problem.at(str(file), line)


def _anchor_paths(config: Config, config_folder: Path) -> None:
    for dataset in config.datasets.values():
        paths = [_anchored(path, config_folder) for path in dataset.paths]
        dataset.path = paths[0] if len(paths) == 1 else paths or None
    if root := config.train_loader.dataset.root_dir:
        config.train_loader.dataset.root_dir = _anchored(root, config_folder)
    config.code_paths = [_anchored(path, config_folder) for path in config.code_paths]
    config.load_path = config.load_path and _anchored(config.load_path, config_folder)
    template = config.tokenizer.chat_template
    if template and "{" not in template:
        config.tokenizer.chat_template = _anchored(template, config_folder)


def _anchored(written: str, config_folder: Path) -> str:
    """A relative path starts at the working directory, or else beside the config file."""
    path = os.path.expanduser(written)  # noqa: PTH111 - Path.expanduser raises for an unknown user
    beside_config = str(config_folder / path)
    return beside_config if not _matches(path) and _matches(beside_config) else path


def _matches(pattern: str) -> bool:
    return os.path.lexists(pattern) or any(glob.iglob(pattern, recursive=True))  # noqa: PTH207
