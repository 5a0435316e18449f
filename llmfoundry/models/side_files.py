"""What a published folder has beside the model that transformers builds from it. Other tools expect the same again."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, hub

from llmfoundry.config.model import ModelConfig
from llmfoundry.utils.terminal import log

_PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
_SENTENCEPIECE_FILE = "tokenizer.model"


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Write files that transformers 4.57 reads too, because converters and servers still pin it."""
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    settings = json.loads(file.read_text(encoding="utf-8"))
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if unnamed := settings.pop("extra_special_tokens", None):
        settings["additional_special_tokens"] = unnamed
    elif named := settings.get("model_specific_special_tokens"):
        # transformers 5 ignores the list above wherever this key is set, so only one of the two is written.
        settings["extra_special_tokens"] = named
    file.write_text(json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")
    source = Path(tokenizer.init_kwargs.get("vocab_file") or "")
    if source.name == _SENTENCEPIECE_FILE and source.is_file() and not (folder / source.name).exists():
        shutil.copyfile(source, folder / source.name)


def copy_processor_files(base: ModelConfig, folder: Path) -> None:
    """Copy the base model's processor settings, which say how images and sound are prepared for the towers."""
    found = {name: source for name in _PROCESSOR_FILES if (source := _published_file(base, name))}
    for name, source in found.items():
        shutil.copyfile(source, folder / name)
    if not found:
        log.warning(f"No processor settings were found in {base.pretrained_model_name_or_path}, so none are saved.")


def copy_unread_weights(model: Any, base: ModelConfig, folder: Path) -> None:
    """Add the published tensors that transformers skips, such as the layers that a server drafts tokens with."""
    patterns = model._keys_to_ignore_on_load_unexpected
    if not patterns or not base.pretrained or not base.use_safetensors:
        return
    published, written = _weight_files(base), _weight_files(ModelConfig(pretrained_model_name_or_path=str(folder)))
    unread = [name for name in published if name not in written and any(re.search(each, name) for each in patterns)]
    # Where the names differ, as for a model that was stored quantized, the old tensors do not belong with the new.
    is_alike = all(name in published or name.endswith("lm_head.weight") for name in written)
    if not unread or not is_alike or any(name.endswith("_scale_inv") for name in unread):
        return
    tensors = {}
    for name in unread:
        with safe_open(_published_file(base, published[name]), "pt") as stored:
            tensors[name] = stored.get_tensor(name)
    files = sorted(set(written.values()))
    *renamed, added = (f"model-{number + 1:05}-of-{len(files) + 1:05}.safetensors" for number in range(len(files) + 1))
    for old, new in zip(files, renamed, strict=True):
        (folder / old).rename(folder / new)
    save_file(tensors, folder / added, metadata={"format": "pt"})
    weight_map = {name: renamed[files.index(file)] for name, file in written.items()} | dict.fromkeys(tensors, added)
    size = sum((folder / file).stat().st_size for file in (*renamed, added))
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))


def _weight_files(model: ModelConfig) -> dict[str, str]:
    """Return the name of the file that holds each tensor."""
    if single := _published_file(model, SAFE_WEIGHTS_NAME):
        with safe_open(single, "pt") as stored:
            return dict.fromkeys(stored.keys(), SAFE_WEIGHTS_NAME)
    index = _published_file(model, SAFE_WEIGHTS_INDEX_NAME)
    return json.loads(Path(index).read_text())["weight_map"] if index else {}


def _published_file(model: ModelConfig, name: str) -> Any:
    """Return its path, or None if the model has no such file."""
    return hub.cached_file(
        model.pretrained_model_name_or_path,
        name,
        revision=model.revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
