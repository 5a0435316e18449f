"""Converts axolotl's `chat_template`.

Three names are written out here. Most others are axolotl's copies of a model family's own template, so they stand for
the tokenizer's, and are refused for a model of another family.
"""

import re
from collections.abc import Iterator

from llmfoundry.config.front_ends.axolotl_schema import AxolotlFile, Dataset
from llmfoundry.utils.exceptions import ConfigError

_OF_THE_TOKENIZER, _WRITTEN = "tokenizer_default", "jinja"
_WITH_A_FALLBACK = "tokenizer_default_fallback_"
_OTHER_MODEL_TYPES = {"pixtral": ("llava", "mistral3"), "llama3_2_vision": ("mllama",)}


def _turns(opening: str, turn: str, asking: str) -> str:
    """Returns a template from three Jinja expressions: what starts a chat, each turn, and the generation prompt."""
    return (
        f"{{{{ {opening} }}}}{{% for message in messages %}}{{% set role = message['role'] %}}"
        f"{{% set content = message['content'] %}}{{{{ {turn} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {asking} }}}}{{% endif %}}"
    )


# As in axolotl, none of these writes tools or reasoning.
TEMPLATES = {
    "chatml": _turns("''", r"'<|im_start|>' + role + '\n' + content + '<|im_end|>\n'", r"'<|im_start|>assistant\n'"),
    "gemma": _turns(
        "raise_exception('System role not supported') if messages[0]['role'] == 'system' else bos_token",
        r"'<start_of_turn>' + ('model' if role == 'assistant' else role) + '\n' + content | trim + '<end_of_turn>\n'",
        r"'<start_of_turn>model\n'",
    ),
    "llama3": _turns(
        "bos_token",
        r"'<|start_header_id|>' + role + '<|end_header_id|>\n\n' + content | trim + '<|eot_id|>'",
        r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
    ),
}


def chat_template(file: AxolotlFile) -> str | None:
    """Returns the run's template, or None for the tokenizer's own."""
    return next(iter(_chosen(file)))


def template_problems(file: AxolotlFile) -> Iterator[ConfigError]:
    for key, section in _sections(file).items():
        if section.chat_template == _WRITTEN and not section.chat_template_jinja:
            yield ConfigError(key, "jinja needs the template in chat_template_jinja.")
    if len(_chosen(file)) > 1:
        yield ConfigError("chat_template", "a run has one chat template, and the data sets name several.")


def names_for_own_template(file: AxolotlFile) -> list[str]:
    """Returns the names in the file for which the tokenizer's own template is used."""
    names = dict.fromkeys(each.chat_template for each in _sections(file).values())
    others = [name for name in names if name and name not in (_OF_THE_TOKENIZER, _WRITTEN, *TEMPLATES)]
    return [] if chat_template(file) else others


def check_own_template(names: list[str], model_type: str, has_template: bool) -> None:
    for name in names:
        if not has_template:
            reason = f"the tokenizer has no template that could stand for {name}."
        elif not name.startswith(_WITH_A_FALLBACK) and not _is_of(name, model_type):
            reason = f"{name} is not the template of a {model_type} model. For its own, write {_OF_THE_TOKENIZER}."
        else:
            continue
        advice = "Write jinja, with the path of axolotl's .jinja file in chat_template_jinja"
        raise ConfigError("chat_template", f"{reason} {advice}, or one of {', '.join(TEMPLATES)}.")


def _is_of(name: str, model_type: str) -> bool:
    return _family(name) == _family(model_type) or model_type in _OTHER_MODEL_TYPES.get(name, ())


def _family(name: str) -> str:
    """Returns `qwen` for both `qwen_25` and `qwen3_moe`."""
    return re.split(r"[\d_]", name)[0]


def _sections(file: AxolotlFile) -> dict[str, AxolotlFile | Dataset]:
    """Returns the sections that can choose a template, by their key for it."""
    lists = {"datasets": file.datasets, "test_datasets": file.test_datasets}
    datasets = {f"{key}.{number}.chat_template": each for key in lists for number, each in enumerate(lists[key])}
    return {"chat_template": file, **datasets}


def _chosen(file: AxolotlFile) -> list[str | None]:
    """axolotl gives the tokenizer the template of the top level, so a data set that names none gets that one."""
    chats = [each for each in (*file.datasets, *file.test_datasets) if str(each.type).startswith("chat_template")]
    return list(dict.fromkeys(_template_of(each) or _template_of(file) for each in chats)) or [_template_of(file)]


def _template_of(section: AxolotlFile | Dataset) -> str | None:
    if section.chat_template in (None, _WRITTEN):
        return section.chat_template_jinja
    return TEMPLATES.get(section.chat_template)
