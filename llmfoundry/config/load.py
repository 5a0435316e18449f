"""Reads a config: the file or mapping, dotted overrides, `${...}`, a front end if it needs one, and the schema."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException, UnsupportedValueType

from llmfoundry.config.conflicts import conflicts, idle_keys, with_gaps_filled
from llmfoundry.config.errors import validated
from llmfoundry.config.front_ends import Conversion, FrontEnd, azureml
from llmfoundry.config.front_ends.axolotl import Axolotl
from llmfoundry.config.front_ends.eole import Eole
from llmfoundry.config.front_ends.lingua import Lingua
from llmfoundry.config.interpolation import (
    OWN_FOLDER,
    Reference,
    check_expansion,
    do_without,
    find_references,
    map_texts,
)
from llmfoundry.config.origin import anchored
from llmfoundry.config.resume import is_under
from llmfoundry.config.schema.callbacks import LoggersConfig
from llmfoundry.config.schema.run import Config, UserConfig
from llmfoundry.config.user_code import UserCode, code_in, with_each_code, with_names_for_objects
from llmfoundry.storage.location import Location, locate
from llmfoundry.utils.exceptions import ConfigError, InputFileError, raise_together
from llmfoundry.utils.key_names import using_key_names
from llmfoundry.utils.secrets import hide_secrets_of, hide_variables, show_on_terminal

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

FRONT_ENDS: tuple[FrontEnd, ...] = (Axolotl(), Eole(), Lingua())
"""The first that recognizes a file converts it. A file that none recognizes is in our own format."""

_PLAIN_VALUES = "Give a plain Python number, text, list or dict."
_UNRESOLVED = object()
_NOT_APPLIED = OmegaConfBaseException, yaml.YAMLError, TypeError, ValueError, IndexError


def load_config(source: ConfigSource, overrides: Sequence[str] = (), *, is_for_training: bool = True) -> Config:
    """Read and check a config. All of its problems are raised together.

    A command that only uses a trained run does without the environment variables that only training needs.
    """
    file = None if isinstance(source, Mapping) else locate(source)
    objects: dict[str, str] = {}
    if isinstance(source, Mapping) and not isinstance(source, DictConfig):
        source, objects = with_names_for_objects(source)
    tree = _parse_file(file) if file else _parse_mapping(source)
    found = _apply_overrides(tree, overrides)
    folder = file.parent if isinstance(file, Path) else Path()
    front_end = next((each for each in FRONT_ENDS if each.recognizes(list(tree))), None)
    written, references = _resolve_root(front_end.preprocess(tree) if front_end else tree, found, is_for_training)
    conversion = front_end.convert(written, folder, found) if front_end else Conversion(written)
    config = _checked(conversion, folder, found) if conversion else None
    for key in (key for key, name in objects.items() if config and name not in code_in(config).values()):
        found.append(ConfigError(key, f"it takes no function, class or model. {_PLAIN_VALUES}"))
    if file:
        _locate(found, file, overrides)
    raise_together(found)
    assert config
    return _with_source(config, file.resolve() if file else None, references)


def load_flags(flags: Mapping[str, str], overrides: Sequence[str] = ()) -> Config:
    """Read and check a run that is given as Azure ML's flags. Its overrides are written in our own keys."""
    conversion = azureml.convert(flags)
    tree = _parse_mapping(escaped(conversion.settings))
    found = _apply_overrides(tree, overrides)
    written, references = _resolve_root(tree, found)
    # A key that is overridden was written under our name for it.
    overridden = _overridden_keys(overrides)
    key_names = {key: name for key, name in conversion.origin.key_names.items() if key not in overridden}
    origin = dataclasses.replace(conversion.origin, key_names=key_names)
    config = _checked(Conversion(written, conversion.internal_settings, origin), Path(), found)
    raise_together(found)
    assert config
    return _with_source(config, None, references)


def settings_to_store(config: Config) -> dict[str, Any]:
    """Returns the settings that repeat the run."""
    settings = config.model_dump(mode="json", include=set(UserConfig.model_fields), exclude_none=True)
    if config.global_train_batch_tokens:
        del settings["global_train_batch_size"]
    if config.load_path and config.load_weights_only and config.starting_checkpoint:
        # A run folder stands for other weights once its run has gone on.
        settings["load_path"] = config.starting_checkpoint
    if stored := config.origin.stored_file:
        settings = {**stored.settings, **{key: value for key, value in settings.items() if key in stored.our_keys}}
    return settings


def escaped(value: Any) -> Any:
    """Returns `value` with each `${` in it made literal."""
    return map_texts(value, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def _checked(conversion: Conversion, folder: Path, found: list[ConfigError]) -> Config | None:
    written = dict(conversion.settings)
    written.setdefault("run_name", os.environ.get("RUN_NAME") or os.environ.get("COMPOSER_RUN_NAME") or None)
    with using_key_names(conversion.origin.key_names):
        if isinstance(written.get("deepspeed_config"), str):
            written["deepspeed_config"] = _read_deepspeed_file(anchored(written["deepspeed_config"], folder), found)
        # The first pass knows only the public keys, so a file cannot set an internal one.
        if not (public := validated(UserConfig, written, found)):
            return None
        complete = {**with_gaps_filled(written, public), **conversion.internal_settings}
        if not (config := validated(Config, complete, found)):
            return None
        found += conflicts(config)
    idle = [*idle_keys(config, written), *conversion.origin.idle_keys]
    origin = dataclasses.replace(conversion.origin, idle_keys=idle)
    return _with_anchored_paths(config, folder).with_origin(origin)


def _parse_file(file: Location) -> DictConfig:
    try:
        with file.open("rb") as stream:
            tree = OmegaConf.load(stream)
    except OSError as error:
        reason = error.strerror or "expected a mapping of keys"
        raise InputFileError(f"Cannot read the config: {reason}.").at(str(file)) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        hint = " Indent with spaces, not tabs." if "cannot start any token" in str(error.problem) else ""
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
    advice = _PLAIN_VALUES if is_of_a_type else "Write \\${ for a literal ${."
    return ConfigError(str(error.full_key or ""), f"{_first_line(error)}. {advice}")


def _apply_overrides(tree: DictConfig, overrides: Sequence[str]) -> list[ConfigError]:
    """Nests the file's own dotted keys, which is how messages write them, and then applies the overrides."""
    problems = []
    written: Any = OmegaConf.to_container(tree)
    for key, value in written.items():
        if not (isinstance(key, str) and "." in key) and not (key == "dataset" and isinstance(value, dict)):
            continue
        del tree[key]
        try:
            OmegaConf.update(tree, _full_key(key), value)
        except _NOT_APPLIED as error:
            problems.append(ConfigError(key, f"cannot set it: {_first_line(error)}."))
    return problems + [problem for override in overrides if (problem := _apply_override(tree, override))]


def _full_key(key: str) -> str:
    """Messages and the manual call the training data's section `dataset`, for short."""
    return f"train_loader.{key}" if is_under(key, "dataset") else key


def _overridden_keys(overrides: Sequence[str]) -> list[str]:
    return [_full_key(override.partition("=")[0]) for override in overrides]


def _apply_override(tree: DictConfig, override: str) -> ConfigError | None:
    key, equals, value = override.partition("=")
    if not key or not equals:
        return ConfigError(override, "an override is written key=value, as in optimizer.lr=1e-4.")
    try:
        tree.merge_with_dotlist([f"{_full_key(key)}={value}"])
        section, _, tracker = key.partition(".")
        # In a file, a tracker whose value is null is turned on. As an override, null turns it off.
        if section == "loggers" and tracker in LoggersConfig.model_fields and tree.loggers[tracker] is None:
            del tree.loggers[tracker]
    except _NOT_APPLIED as error:
        hide_secrets_of({key: value})
        return ConfigError(key, f"cannot apply {override!r}: {_first_line(error)}.")
    return None


def _resolve_root(
    tree: DictConfig, found: list[ConfigError], is_for_training: bool = True
) -> tuple[dict[str, Any], list[Reference]]:
    """Returns the plain settings, and those that came from the environment. No message shows their values."""
    check_expansion(OmegaConf.to_container(tree))  # type: ignore[arg-type]
    references = [each if is_for_training else do_without(tree, each) for each in find_references(tree)]
    written = {key: value for key, value in _resolve(tree, found).items() if key != "variables"}
    # Nothing reads `metadata`, so a message that has one of its values has it by chance.
    hide_secrets_of({key: value for key, value in written.items() if key != "metadata"})
    hide_variables(name for each in references if not each.key.startswith("metadata.") for name in each.variables)
    return written, references


def _with_source(config: Config, file: Location | None, references: list[Reference]) -> Config:
    if file and config.save_folder == OWN_FOLDER:
        config = config.with_changes({"save_folder": str(file.parent)})
        references = [*references, Reference("save_folder", config.save_folder, OWN_FOLDER)]
    # The commands that resume a run name its folder, and have to work as they are printed.
    show_on_terminal(f"{config.save_folder} {Path.cwd()} {config.run_name}")
    return config.with_origin(dataclasses.replace(config.origin, file=file, references=references))


def _resolve(node: DictConfig | ListConfig, found: list[ConfigError], prefix: str = "") -> Any:
    """Returns plain containers with `${...}` filled in. It goes key by key, to report every broken reference."""
    resolved: dict[Any, Any] = {}
    for key in node if isinstance(node, DictConfig) else range(len(node)):
        try:
            value = node[key]  # type: ignore[index]
        except OmegaConfBaseException as error:
            unset = re.search(r"Environment variable '(.*)' not found", str(error))
            reason = f"it comes from the environment. Set {unset[1]} there" if unset else _first_line(error)
            found.append(ConfigError(f"{prefix}{key!s}", f"{reason}."))
            resolved[key] = _UNRESOLVED
        else:
            if OmegaConf.is_config(value):
                value = _resolve(value, found, f"{prefix}{key!s}.")
            resolved[key] = str(value) if isinstance(value, Path) else value
    return resolved if isinstance(node, DictConfig) else list(resolved.values())


def _locate(found: Sequence[ConfigError], file: Location, overrides: Sequence[str]) -> None:
    """Give each problem the line of its key, unless that key came from the command line."""
    if not found:
        return
    root = yaml.compose(file.read_bytes(), yaml.SafeLoader)
    overridden = _overridden_keys(overrides)
    in_full = {_full_key(str(name.value)): name for name, _ in getattr(root, "value", ())}
    for problem in found:
        key = problem.key
        if any(is_under(key, each) or is_under(each, key) for each in overridden):
            continue
        if written := max((each for each in in_full if "." in each and is_under(key, each)), key=len, default=None):
            problem.at(str(file), in_full[written].start_mark.line + 1)
            continue
        node, line = root, None
        for part in key.split("."):
            if isinstance(node, yaml.SequenceNode) and part.isdigit() and int(part) < len(node.value):
                node = node.value[int(part)]
            elif isinstance(node, yaml.MappingNode):
                name, node = next(((name, value) for name, value in node.value if name.value == part), (None, None))
                line = name.start_mark.line + 1 if name else line
        problem.at(str(file), line)


def _with_anchored_paths(config: Config, folder: Path) -> Config:
    def found(key: str, code: UserCode) -> UserCode:
        path = code if is_under(key, "code_paths") else code.path
        return UserCode.of(anchored(path, folder) + code.removeprefix(path) if path else code, key)

    config = with_each_code(config, found)
    changes: dict[str, Any] = {}
    for key, dataset in config.datasets.items():
        paths = [anchored(path, folder) for path in dataset.paths]
        changes[f"{key}.path"] = paths[0] if len(paths) == 1 else paths or None
        if dataset.image_folder:
            changes[f"{key}.image_folder"] = anchored(dataset.image_folder, folder)
        if dataset.stream:
            changes[f"{key}.{'remote' if dataset.remote else 'local'}"] = anchored(dataset.stream, folder)
    if root := config.train_loader.dataset.root_dir:
        changes["train_loader.dataset.root_dir"] = anchored(root, folder)
    if config.load_path:
        changes["load_path"] = anchored(config.load_path, folder)
    template = config.tokenizer.chat_template
    if template and "{" not in template:
        changes["tokenizer.chat_template"] = anchored(template, folder)
    return config.with_changes(changes)
