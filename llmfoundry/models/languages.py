"""How an encoder-decoder is told what to write: T5 by a prefix, and multilingual models by language codes."""

from typing import Any

from llmfoundry.config.task import TaskConfig
from llmfoundry.utils.exceptions import ConfigError

_T5_LANGUAGES = {"en": "English", "fr": "French", "de": "German", "ro": "Romanian"}


def prefix_for(task: TaskConfig, architecture: Any) -> str:
    if task.prefix is not None or architecture.model_type != "t5":
        return task.prefix or ""
    if task.name == "summarization":
        return "summarize: "
    for key in ("source_lang", "target_lang"):
        if getattr(task, key) not in _T5_LANGUAGES:
            known = ", ".join(_T5_LANGUAGES)
            raise ConfigError(f"task.{key}", f"T5 knows {known}, not {getattr(task, key)}. Or set task.prefix.")
    return f"translate {_T5_LANGUAGES[str(task.source_lang)]} to {_T5_LANGUAGES[str(task.target_lang)]}: "


def set_languages(task: TaskConfig, tokenizer: Any) -> dict[str, int]:
    """Sets the tokenizer's languages, and returns the generation settings that select the target language."""
    if not hasattr(tokenizer, "src_lang"):
        return {}
    codes = {"source_lang": task.source_lang or task.target_lang, "target_lang": task.target_lang}
    ids = {key: _id_of(code, tokenizer, key) for key, code in codes.items()}
    tokenizer.src_lang, tokenizer.tgt_lang = codes.values()
    tokenizer.init_kwargs |= {"src_lang": codes["source_lang"], "tgt_lang": codes["target_lang"]}
    # The first mBART ends a target with its code, and starts the decoder with that.
    is_first = tokenizer(text_target="a")["input_ids"][0] == ids["target_lang"]
    return {"forced_bos_token_id" if is_first else "decoder_start_token_id": ids["target_lang"]}


def _id_of(code: str | None, tokenizer: Any, key: str) -> int:
    added = tokenizer.get_added_vocab() | getattr(tokenizer, "lang_code_to_id", {})
    if code not in added:
        some = ", ".join([name for name in added if name[0].isalpha()][:5])
        raise ConfigError(f"task.{key}", f"this model needs one of its language codes, such as {some}. Found {code}.")
    return added[code]
