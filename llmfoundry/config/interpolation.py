"""What is done about `${...}` apart from filling it in: limiting how far it expands, and tracing the environment.

A setting that `${oc.env:NAME}` gave is traced, so that the reference can be stored and sent in place of the value. For
that, the config is resolved a second time, with a mark for each variable's value. A mark is a plain word, so it
passes through other references and the search for secrets. It becomes a reference again when the settings are written.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from llmfoundry.config.resume import is_under
from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.secrets import is_distinctive, map_settings

OWN_FOLDER = "{config_folder}"
"""As a `save_folder`, this stands for the folder that the file is in."""

_MARKS = "_environment"
_MARK = re.compile(r"(\\*)__(text|decoded)__(\w+?)__(required|or_null|or_empty)__")
_DEFAULTS = {"required": "", "or_null": ",null", "or_empty": ",''"}
_RESOLVER = re.compile(r"\$\{\s*oc\.env\s*:\s*(['\"]?)")
_WITHOUT_DEFAULT = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)['\"]?\s*}")
# A run replaces a branch by its commit, and a template's file by its text.
_PINNED = "revision", "chat_template"
_INHERITED = {*FormatConfig.model_fields, "seed"}
_NEVER_COPIED = "metadata", "loggers", "callbacks", "run_name", "save_folder"
# What a trained model cannot be used without. A place is the exception, since not every command opens it.
_NEEDED_FOR_USE = (
    "model", "tokenizer", "task", "objective", "train_loader", "eval_loader", "test_loader", "max_seq_len", "seed",
    "optimizer.disable_grad", "transforms", "transforms_configs",
)  # fmt: skip
_PLACE = re.compile(r"(.*[._])?(paths?|path_\w+|dir|vocab|subword_model|hf_name|remote|local|data_files)(\.\d+)?")

_MOST_VALUES = 10_000
# A long text counts as one value for each so many characters.
_CHARACTERS_PER_VALUE = 1000
# A key after `${`, or as the argument of a resolver such as `oc.select`.
_REFERENCE = re.compile(r"\$\{\s*(?:[\w.]+:\s*['\"]?)?(\.*)([\w.\[\]-]+)")

_Key = tuple[str, ...]


@dataclass(frozen=True)
class Reference:
    key: str
    """The dotted key as the user wrote it, which may be another tool's."""

    value: Any
    """None if a variable is not set."""

    marked: str

    @property
    def variables(self) -> list[str]:
        return [match[3] for match in _MARK.finditer(self.marked)]

    @property
    def unset_variables(self) -> list[str]:
        return [name for name in self.variables if name not in os.environ]


def check_expansion(tree: dict[Any, Any]) -> None:
    """Raises if the references in `tree`, which holds plain containers, would multiply to too many values."""
    nodes = dict(_nodes(tree, ()))
    sizes: dict[_Key, int] = {}

    def size_of(key: _Key) -> int:
        if key not in sizes:
            # A circle then counts as one value, and OmegaConf reports it.
            sizes[key] = 1
            sizes[key] = _own_size(nodes[key]) + sum(map(size_of, _parts(key, nodes)))
        return sizes[key]

    copied = 0
    for key in (key for key, node in nodes.items() if isinstance(node, str)):
        copied += size_of(key) - _own_size(nodes[key])
        if copied > _MOST_VALUES:
            reason = f"the ${{...}} references up to here expand to more than {_MOST_VALUES:,} values."
            raise ConfigError(".".join(key), reason)


def mark(variable: str) -> str:
    return f"__text__{variable}__required__"


def has_mark(text: str) -> bool:
    return bool(_MARK.search(text))


def optional(marked: str, is_whole_value: bool) -> str:
    """Returns marks whose references are null or empty while their variables are unset."""
    default = "or_null" if is_whole_value and _MARK.fullmatch(marked) else "or_empty"
    return _MARK.sub(rf"\1__\2__\3__{default}__", marked)


def as_references(settings: Any) -> Any:
    """Turns the marks in a text, or in nested settings, into `${oc.env:NAME}`."""

    def reference(match: re.Match[str]) -> str:
        written = f"${{oc.env:{match[3]}{_DEFAULTS[match[4]]}}}"
        return 2 * match[1] + (f"${{oc.decode:{written}}}" if match[2] == "decoded" else written)

    return map_texts(settings, lambda text: _MARK.sub(reference, text))


def find_references(tree: DictConfig) -> list[Reference]:
    """Returns the settings whose values come from the environment, directly or through other keys."""
    written = OmegaConf.to_container(tree)
    if not _RESOLVER.search(repr(written)):
        return []
    names = {*filter(str.isidentifier, os.environ), *_WITHOUT_DEFAULT.findall(repr(written))}
    selecting = map_texts(written, lambda text: _RESOLVER.sub(rf"${{oc.select:\1{_MARKS}.", text))
    marks = {name: mark(name) for name in names}
    # One variable may hold the name of another, as in ${oc.env:${oc.env:NAME}}.
    marks |= {mark(name): mark(other) for name in names if (other := os.environ.get(name, "")) in names}
    marked = OmegaConf.create({**selecting, _MARKS: marks})
    return [each for key in tree if key != "variables" for each in _references_at(tree, marked, key, str(key))]


def do_without(tree: DictConfig, reference: Reference) -> Reference:
    """Changes a run's stored config so that it needs no unset variable of this reference, if using the run does not."""
    key = reference.key
    if not reference.unset_variables:
        return reference
    if _PLACE.fullmatch(key) or key in ("run_name", "tokenizer.name"):
        # If a command opens it after all, its error shows the reference.
        OmegaConf.update(tree, key, as_references(reference.marked).replace("${", "\\${"))
    elif is_under(key, "objective.sampler"):
        OmegaConf.update(tree, key := "objective.sampler", None)
    elif not any(is_under(key, needed) for needed in _NEEDED_FOR_USE):
        # Most sections are not valid with a key left out, so they are left out whole.
        key = ".".join(key.split(".")[: 2 if key.startswith(("optimizer.", "training.")) else 1])
        OmegaConf.update(tree, key, None)
    return replace(reference, key=key)


def with_marks(settings: Any, references: Sequence[Reference], key_names: Mapping[str, str]) -> Any:
    """Returns nested or flat settings with marks in place of the values from the environment, and of their copies."""
    copied = [each for each in references if each.key.partition(".")[0] not in _NEVER_COPIED]

    def marked(key: str, value: Any) -> Any:
        for each in references:
            # In flat settings, a mapping that was decoded from a variable has a key for each of its values.
            if value is not None and (key == each.key or (isinstance(each.value, Mapping) and is_under(key, each.key))):
                return _in_its_place(each, value)
        for each in copied:
            if _is_copy(each, key, key_names) and _is_same(each.value, value):
                return each.marked if isinstance(value, str) else _decoded(each.marked)
        for each in copied if isinstance(value, str) else ():
            if isinstance(each.value, str) and is_distinctive(each.value) and each.value in value:
                return value.replace(each.value, each.marked)
        return value

    return map_settings(settings, marked) if references else settings


def map_texts(settings: Any, change: Callable[[str], str]) -> Any:
    return map_settings(settings, lambda _, value: change(value) if isinstance(value, str) else value)


def _references_at(tree: Any, marked: Any, name: Any, key: str) -> Iterator[Reference]:
    """Yields the references at `name` in `tree`, and inside it. `marked` is the same container with marks."""
    value: Any = None
    text: Any = None
    # A reference that is broken is reported when the config itself is resolved.
    with suppress(OmegaConfBaseException):
        text = marked[name]
        value = tree[name]
    if OmegaConf.is_config(text) and OmegaConf.is_config(value):
        names: Any = value if isinstance(value, DictConfig) else range(len(value))
        for inner in names:
            yield from _references_at(value, text, inner, f"{key}.{inner}")
    elif isinstance(text, str) and has_mark(text):
        is_decoded = value is not None and value != _MARK.sub(lambda each: each[1] + os.environ.get(each[3], ""), text)
        yield Reference(key, value, _decoded(text) if is_decoded else text)


def _in_its_place(reference: Reference, value: Any) -> Any:
    if value != reference.value and (reference.key.endswith(_PINNED) or reference.value == "auto"):
        return value
    if isinstance(value, Mapping) and isinstance(reference.value, str):
        # The text named a section, or a file that holds one.
        return {**value, "name": reference.marked} if "name" in value else value
    if isinstance(value, str) and value.endswith(f"/{reference.value}"):
        # A relative path has been anchored.
        return value.removesuffix(str(reference.value)) + reference.marked
    return reference.marked


def _is_copy(reference: Reference, key: str, key_names: Mapping[str, str]) -> bool:
    """Whether a front end converts the reference's key to `key`, or a section inherits it there."""
    if key == "global_train_batch_size":
        # Other tools give the size for one rank.
        return False
    name = key.rpartition(".")[2].replace("shuffle_seed", "seed")
    return key_names.get(key) == reference.key or (name in _INHERITED and name == reference.key.rpartition(".")[2])


def _is_same(written: Any, value: Any) -> bool:
    with suppress(TypeError, ValueError):
        return float(written) == value or str(written) == value
    return written is not None and written == value


def _decoded(marked: str) -> str:
    return marked.replace("__text__", "__decoded__", 1) if _MARK.fullmatch(marked) else marked


def _nodes(node: Any, key: _Key) -> list[tuple[_Key, Any]]:
    return [(key, node), *(each for name, child in _children(node) for each in _nodes(child, (*key, name)))]


def _children(node: Any) -> list[tuple[str, Any]]:
    items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return [(str(name), child) for name, child in items]


def _own_size(node: Any) -> int:
    return 1 + (len(node) // _CHARACTERS_PER_VALUE if isinstance(node, str) else 0)


def _parts(key: _Key, nodes: dict[_Key, Any]) -> list[_Key]:
    """Returns the keys of a container's items, or those that a text refers to."""
    if not isinstance(nodes[key], str):
        return [(*key, name) for name, _ in _children(nodes[key])]
    targets = []
    for dots, path in _REFERENCE.findall(nodes[key]):
        target = (*(key[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", path))
        # A path may lead through another reference, which is then the last key that exists.
        known = next(target[:length] for length in range(len(target), -1, -1) if target[:length] in nodes)
        if known == target or isinstance(nodes[known], str):
            targets.append(known)
    return targets
