"""Converts axolotl's `datasets`: where each one is, and how its `type` turns a row into an example."""

import json
import os
import string
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from llmfoundry.config.front_ends import ROWS_AS_WRITTEN
from llmfoundry.config.front_ends.axolotl_schema import AxolotlFile, CustomType, Dataset
from llmfoundry.config.front_ends.axolotl_sections import code_named
from llmfoundry.config.origin import anchored
from llmfoundry.utils.exceptions import ConfigError

# The prompt of Stanford Alpaca (Taori et al. 2023), which models that were trained on it expect letter for letter.
ALPACA_PROMPT = (
    "Below is an instruction that describes a task"
    "{% if input %}, paired with an input that provides further context{% endif %}. "
    "Write a response that appropriately completes the request.\n\n### Instruction:\n{{ prompt }}\n\n"
    "{% if input %}### Input:\n{{ input }}\n\n{% endif %}### Response:\n"
)

_BUILDERS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".parquet": "parquet", ".txt": "text", ".arrow": "arrow"}
_PACKED_SUFFIXES = ".gz", ".zst", ".bz2", ".xz"
_ON_TOO_LONG = {"drop": "drop", "truncate": "truncate", "raise": "stop"}
_SOURCE_KEYS = {"path", "type", "name", "split", "revision", "data_files", "ds_type"}
_MESSAGE_KEYS = {
    "field_messages", "field_system", "field_tools", "field_thinking", "message_field_role", "message_field_content",
    "message_field_training", "message_property_mappings", "roles", "drop_system_message", "chat_template",
    "chat_template_jinja",
}  # fmt: skip
_CHAT_KEYS = _MESSAGE_KEYS | {"roles_to_train", "train_on_eos", "train_on_eot"}
_SHOWN_TO_A_TRANSFORM = {"base_model", "tokenizer_config", "chat_template", "sequence_len", "rl"}
# A preference type is written `template.columns`. These are the columns that hold the prompt.
_PROMPT_COLUMNS = {"intel": "question", "icr": "input", "prompt_pairs": "prompt", "argilla": "instruction"}
_PREFERENCE_TYPES = (
    "chat_template", "chat_template.default", "chat_template.argilla", "chat_template.argilla_chat",
    *(f"{template}.{columns}" for template in ("chatml", "llama3")
      for columns in ("default", "ultra", "argilla_chat", *_PROMPT_COLUMNS)),
)  # fmt: skip


@dataclass
class DataConverter:
    file: AxolotlFile
    folder: Path
    problems: list[ConfigError]
    notes: list[str] = field(default_factory=list)
    idle_keys: list[str] = field(default_factory=list)
    key_names: dict[str, str] = field(default_factory=dict)

    def loaders(self) -> dict[str, Any]:
        """Returns `train_loader` and `eval_loader`."""
        file = self.file
        if file.datasets and file.pretraining_dataset:
            self.problems.append(ConfigError("pretraining_dataset", "keep either that or datasets."))
        train = self._dataset("pretraining_dataset" if file.pretraining_dataset else "datasets", "train_loader")
        if file.curriculum_sampling:
            train["shuffle"] = False
        loaders = {"train_loader": {"dataset": train, "drop_last": file.dataloader_drop_last}}
        if file.test_datasets:
            evaluated = self._dataset("test_datasets", "eval_loader") | {"max_seq_len": file.eval_sequence_len}
            loaders["eval_loader"] = {"dataset": evaluated, "inherit": False}
            train["on_overlap"] = "keep"
        elif file.eval_sequence_len:
            self.idle_keys.append("eval_sequence_len (it is for test_datasets)")
        if file.val_set_size and file.test_datasets:
            self.problems.append(ConfigError("val_set_size", "keep either that or test_datasets."))
        elif file.val_set_size >= 1:
            train["carve"] = {"validation": int(file.val_set_size)}
        else:
            train["holdout"] = file.val_set_size
        return loaders

    def _dataset(self, name: str, loader: str) -> dict[str, Any]:
        datasets, parts = getattr(self.file, name), []
        for number, dataset in enumerate(datasets):
            key = f"{name}.{number}"
            ours = f"{loader}.dataset.parts.{number}" if len(datasets) > 1 else f"{loader}.dataset"
            self.key_names |= {ours: key} | {
                f"{ours}.{each}": f"{key}.type" for each in ("prompt_template", "preprocessing_fn")
            }
            parts.append(self._source(dataset, key) | self._format(dataset, key))
        return parts[0] if len(parts) == 1 else {"parts": parts or None}

    def _source(self, dataset: Dataset, key: str) -> dict[str, Any]:
        """As in axolotl, `path` is a file, a folder or a URL if it can be one, and otherwise a name on the hub."""
        path = anchored(dataset.path, self.folder)
        is_local = os.path.lexists(path) or "://" in path or path.startswith((".", "/")) or bool(_builder_for(path))
        if not is_local and not (path in _BUILDERS.values() and dataset.data_files):
            arguments = dataset.model_dump(include={"name", "revision", "data_files"}, exclude_none=True)
            return {"hf_name": dataset.path, "split": dataset.split, "hf_kwargs": arguments}

        files = [self._data_file(each, path) for each in dataset.data_files or ()] or [path]
        if Path(files[0]).is_dir() and (dataset.name or "[" in (dataset.split or "")):
            return {"hf_name": path, "split": dataset.split, "hf_kwargs": {"name": dataset.name}}
        if Path(files[0]).is_dir():
            return {"path": files, "split": dataset.split}
        builder = dataset.ds_type or _builder_for(files[0]) or "json"
        if "[" in (dataset.split or "") or builder == "arrow":
            # A file has a single split, whatever it is called.
            part = "".join((dataset.split or "").partition("[")[1:])
            return {"hf_name": builder, "split": f"train{part}", "hf_kwargs": {"data_files": files}}
        return {"path": files, "split_on": "line" if _builder_for(files[0]) == "text" else None}

    def _data_file(self, name: str, path: str) -> str:
        inside = Path(path, name)
        return str(inside) if inside.exists() else anchored(name, self.folder)

    def _format(self, dataset: Dataset, key: str) -> dict[str, Any]:
        kind = "pretrain" if key.startswith("pretraining_dataset") and not dataset.type else dataset.type
        convert = self._preference_format if self.file.rl else self._supervised_format
        settings, used = (self._prompt_format if self.file.is_grpo else convert)(dataset, kind, key)
        unused = sorted(dataset.model_fields_set - _SOURCE_KEYS - set(used))
        self.idle_keys += [f"{key}.{name} (its type does not use it)" for name in unused]
        shared: dict[str, Any] = {
            **ROWS_AS_WRITTEN,
            "keep_totals": True,
            "on_too_long": _ON_TOO_LONG[self.file.excess_length_strategy],
            "min_seq_len": self.file.min_sample_len,
        }
        if self.file.train_on_inputs and not self.file.rl:
            shared["target_prompts"] = "all"
        if self.file.reads_images:
            # axolotl opens a relative path from the working directory.
            shared["image_folder"] = "."
            if (columns := settings.get("columns")) and not columns.keys() & {"text", "segments"}:
                settings = settings | {"columns": columns | {"images": ["images", "image"]}}
        return shared | settings

    def _supervised_format(self, dataset: Dataset, kind: Any, key: str) -> tuple[dict[str, Any], Collection[str]]:
        """Returns our settings, and the keys of `dataset` that they were made from."""
        match kind:
            case None:
                return {}, ()
            case "chat_template":
                columns = {"messages": dataset.field_messages, "tools": dataset.field_tools}
                return self._chat(dataset, columns) | self._trained_turns(dataset, key), _CHAT_KEYS
            case "completion" | "pretrain":
                columns = {"text": dataset.text_column or dataset.field}
                return {"columns": columns, "on_too_long": "split"}, ("field", "text_column")
            case "input_output":
                return {"columns": {"segments": "segments"}}, ()
            case "alpaca":
                return _plain({"prompt": "instruction", "input": "input", "response": "output"}, ALPACA_PROMPT), ()
            case "alpaca:chat" | "alpaca:chatml" | "alpaca:phi":
                self.notes.append(f"{key}.type: the run's chat template is used in place of {kind}.")
                return {"columns": {name: name for name in ("instruction", "input", "output")}}, ()
            case CustomType():
                columns = {"prompt": kind.field_instruction, "response": kind.field_output}
                columns |= {"input": kind.field_input, "system": kind.field_system}
                return _plain(columns, self._instruction_template(kind, f"{key}.type")), ()
        reason = "use chat_template, alpaca, completion, input_output, or a mapping of fields"
        self.problems.append(ConfigError(f"{key}.type", f"{kind!r} is not supported; {reason}."))
        return {}, Dataset.model_fields

    def _prompt_format(self, dataset: Dataset, kind: Any, key: str) -> tuple[dict[str, Any], Collection[str]]:
        """As in TRL, the column `prompt` has text that is continued as it stands, or messages."""
        file, settings = self.file, _plain({"prompt": "prompt"}, None)
        if kind in (None, "passthrough.default"):
            return settings, ()
        if isinstance(kind, CustomType) or kind in _PREFERENCE_TYPES or "." not in kind:
            reason = "with rl: grpo, name a transform as module.function, or leave it out if the rows have a prompt."
            self.problems.append(ConfigError(f"{key}.type", reason))
            return settings, Dataset.model_fields
        setup = {
            "settings": file.model_dump(include=_SHOWN_TO_A_TRANSFORM, exclude_none=True),
            "tokenizer": file.tokenizer_config or file.base_model,
        }
        return settings | {"preprocessing_fn": code_named(kind, self.folder), "preprocessing_setup": setup}, ()

    def _preference_format(self, dataset: Dataset, kind: Any, key: str) -> tuple[dict[str, Any], Collection[str]]:
        is_rated = self.file.rl == "kto"
        if kind in (None, "passthrough.default", "user_defined.default") or isinstance(kind, CustomType):
            custom = kind if isinstance(kind, CustomType) else CustomType()
            replies = {"chosen": custom.field_chosen, "rejected": custom.field_rejected}
            if is_rated:
                replies = {"response": custom.field_completion, "label": custom.field_label}
            columns = {"prompt": custom.field_prompt, **replies}
            if custom.prompt_format == "{prompt}":
                return _plain(columns, None), ()
            names = {"prompt": "prompt", "system": "system"}
            template = self._as_jinja(custom.prompt_format, names, f"{key}.type.prompt_format")
            return _plain(columns | {"system": custom.field_system}, template), ()
        if kind not in _PREFERENCE_TYPES:
            reason = "use chat_template.default, one of the chatml and llama3 types, or a mapping of fields"
            self.problems.append(ConfigError(f"{key}.type", f"{kind!r} is not supported; {reason}."))
            return {}, Dataset.model_fields

        template, _, shape = kind.partition(".")
        if template != "chat_template":
            self.notes.append(f"{key}.type: the run's chat template is used in place of {template}.")
        replies = {"chosen": dataset.field_chosen, "rejected": dataset.field_rejected}
        if is_rated:
            replies = {"response": "completion", "label": "label"}
        used = _MESSAGE_KEYS | {"field_chosen", "field_rejected"}
        if kind in ("chat_template", "chat_template.default"):
            return self._chat(dataset, {"prompt": dataset.field_messages, **replies}), used
        if shape == "default":
            # It tries several names for the prompt, as we do.
            return self._chat(dataset, {}) | {"ignore_extra_keys": True}, used
        if is_rated and shape == "argilla_chat":
            return self._chat(dataset, {"messages": "completion", "label": "label"}), used
        if not is_rated and (shape in ("ultra", "argilla_chat") or template == "chat_template"):
            # Each side is a whole conversation.
            return self._chat(dataset, replies), used
        if not is_rated and shape == "argilla":
            replies = {"chosen": "chosen_response", "rejected": "rejected_response"}
        return self._chat(dataset, {"prompt": _PROMPT_COLUMNS.get(shape, "prompt"), **replies}), used

    def _chat(self, dataset: Dataset, columns: dict[str, str]) -> dict[str, Any]:
        names = {
            "role": dataset.message_field_role,
            "content": dataset.message_field_content,
            "reasoning_content": dataset.field_thinking,
            "weight": dataset.message_field_training,
            **dataset.message_property_mappings,
        }
        roles: dict[str, str] = {
            theirs: ours for ours, listed in dataset.roles.items() for theirs in listed if theirs != ours
        }
        if dataset.drop_system_message:
            roles |= dict.fromkeys(("system", *dataset.roles.get("system", ())), "drop")
        elif columns:
            columns = columns | {"system": dataset.field_system}
        return {
            "columns": columns or None,
            "message_keys": {ours: theirs for ours, theirs in names.items() if theirs not in (None, ours)} or None,
            "roles": roles or None,
            "apply_chat_template": True,
        }

    def _trained_turns(self, dataset: Dataset, key: str) -> dict[str, Any]:
        end_key = "train_on_eot" if dataset.train_on_eot else "train_on_eos"
        if getattr(dataset, end_key) != "turn":
            reason = "only turn is supported: the token that ends a turn is trained whenever the turn is."
            self.problems.append(ConfigError(f"{key}.{end_key}", reason))
        ours_of = {"gpt": "assistant", "human": "user"}
        ours_of |= {theirs: ours for ours, listed in dataset.roles.items() for theirs in listed}
        trained = {ours_of.get(role, role) for role in dataset.roles_to_train or ()}
        if dataset.roles_to_train is None or trained == {"assistant"}:
            return {}
        if trained >= {"assistant", "user"}:
            self.notes.append(f"{key}.roles_to_train: all turns are trained, with the template's text between them.")
        else:
            reason = "either the assistant's turns are trained, or all turns. List assistant, or user and assistant."
            self.problems.append(ConfigError(f"{key}.roles_to_train", reason))
        return {"target_prompts": "all"}

    def _instruction_template(self, custom: CustomType, key: str) -> str:
        names = {"instruction": "prompt", "input": "input"}
        system = self._as_jinja(custom.system_format, {"system": "system"}, f"{key}.system_format")
        with_input = self._as_jinja(custom.format, names, f"{key}.format")
        without_input = self._as_jinja(custom.no_input_format, names, f"{key}.no_input_format")
        return (
            f"{{% set system = system or {_quoted(custom.system_prompt)} %}}{{% if system %}}{system}{{% endif %}}"
            f"{{% if input %}}{with_input}{{% else %}}{without_input}{{% endif %}}"
        )

    def _as_jinja(self, text: str, variables: dict[str, str], key: str) -> str:
        """Converts a Python format string. `variables` gives our name for each field that it may have."""
        try:
            return "".join(_jinja_pieces(text, variables))
        except (KeyError, ValueError):
            fields = " and ".join(f"{{{name}}}" for name in variables)
            self.problems.append(ConfigError(key, f"it may have {fields}. Write any other brace twice."))
            return "{{ prompt }}"


def _jinja_pieces(text: str, variables: dict[str, str]) -> Iterator[str]:
    for literal, name, _, _ in string.Formatter().parse(text):
        yield f"{{{{ {_quoted(literal)} }}}}" if "{" in literal or "\r" in literal else literal
        if name is not None:
            yield f"{{{{ {variables[name]} }}}}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _plain(columns: dict[str, str], template: str | None) -> dict[str, Any]:
    return {"columns": columns, "prompt_template": template, "apply_chat_template": False}


def _builder_for(file: str) -> str | None:
    """Returns the name under which `datasets` reads this kind of file."""
    suffixes = [each for each in PurePosixPath(file.lower()).suffixes if each not in _PACKED_SUFFIXES]
    return _BUILDERS.get(suffixes[-1]) if suffixes else None
