"""Writes what stock libraries load. The model stays as it is, so that training can go on."""

import copy
import json
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, hub

from llmfoundry.config.schema.model import ModelConfig
from llmfoundry.data.translation.vocabulary import VOCABULARY_FILE
from llmfoundry.models.lora.stored import ADAPTER_FOLDER, ADAPTER_WEIGHTS
from llmfoundry.models.merge import LazyModel, merged
from llmfoundry.models.towers import with_towers
from llmfoundry.storage.spill import scratch_beside, spilled, spilling_conversions
from llmfoundry.utils.compat import without_unwrapping

USAGE_FILE = "llmfoundry.json"
"""Says how a saved model's rows were read, so that it can be used without its run."""

_SENTENCEPIECE_FILE = "tokenizer.model"
_MODEL_FILE = re.compile(
    r"(adapter_model|model(-\d+-of-\d+)?)\.safetensors(\.index\.json)?"
    r"|((adapter|generation|tokenizer|(video_)?(pre)?processor)_)?config\.json"
    r"|(tokenizer|target_vocab|added_tokens|special_tokens_map|base_model|llmfoundry)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model|(source|target)\.spm"
    rf"|(additional_chat_templates/.+|chat_template)\.jinja|{VOCABULARY_FILE}"
)


def save_whole(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    """Saves the whole model, with its adapter merged in if it has one. It copies one tensor at a time to memory."""
    with scratch_beside(folder, "saving") as scratch:
        _save_whole(merged(model), folder, dtype or torch.float32, scratch)


def save_adapter(model: Any, folder: Path, dtype: torch.dtype | None, with_embeddings: bool) -> None:
    # Unless it is told, peft goes to the hub to see whether the vocabulary has changed size.
    with with_towers(model):
        model.save_pretrained(folder, save_embedding_layers=with_embeddings)
    # peft's card is a blank form, apart from the base's local path.
    (folder / "README.md").write_text("---\nlibrary_name: peft\ntags: [lora, llmfoundry]\n---\n")
    if dtype or with_embeddings:
        file = folder / ADAPTER_WEIGHTS
        _copy_adapter(model, file, copied := file.with_suffix(".copied"), dtype, with_embeddings)
        copied.replace(file)


def save_generation_settings(model: Any, folder: Path, settings: Mapping[str, Any]) -> None:
    generation = model.generation_config
    vars(generation).update(settings)
    with _allowing_conflicts():
        generation.save_pretrained(folder)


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


def model_files(folder: Path) -> list[Path]:
    """Returns the files in the folder that saving a model writes, as against those that a user has put there."""
    names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir()]
    return [folder / name for name in model_names(names)]


def model_names(names: Collection[str]) -> list[str]:
    """Returns those of a folder's relative paths that saving a model writes. peft's card comes first."""

    def is_card_of_adapter(name: str) -> bool:
        path = PurePosixPath(name)
        is_card = name.removeprefix(f"{ADAPTER_FOLDER}/") == "README.md"
        return is_card and str(path.with_name("adapter_config.json")) in names

    own = (name for name in names if _MODEL_FILE.fullmatch(name.removeprefix(f"{ADAPTER_FOLDER}/")))
    return [*filter(is_card_of_adapter, names), *sorted(own)]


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


def _save_whole(lazy: LazyModel, folder: Path, dtype: torch.dtype, scratch: Path) -> None:
    model, weights = lazy.model, _weights_in(lazy.rounded(dtype), scratch)
    # transformers would leave out Marian's positions and compute them anew, although this model may have others.
    model._keys_to_ignore_on_save = set(model._keys_to_ignore_on_save or ()) - dict(model.named_parameters()).keys()
    size = sum(each.nbytes for each in weights.values())
    with _allowing_conflicts(), without_unwrapping(), with_towers(model), spilling_conversions(size):
        model.save_pretrained(folder, state_dict=weights, max_shard_size="5GB")
    architecture = copy.deepcopy(model.config)
    # Libraries load the weights in the type that the config names.
    for each in (architecture, *filter(None, (getattr(architecture, name) for name in architecture.sub_configs))):
        each.dtype = dtype
    if model.can_generate() and not architecture.is_encoder_decoder:
        for each in (architecture, architecture.get_text_config()):
            _set_stop_tokens(each, model.generation_config.eos_token_id)
    architecture.save_pretrained(folder)


def _set_stop_tokens(architecture: Any, stops: list[int]) -> None:
    """Some servers and converters read these from config.json. A few of transformers' configs take only one."""
    if hasattr(architecture, "eos_token_id"):
        architecture.eos_token_id = stops[0]
        with suppress(StrictDataclassError):
            architecture.eos_token_id = stops if len(stops) > 1 else stops[0]


def _copy_adapter(model: Any, file: Path, copied: Path, dtype: torch.dtype | None, with_embeddings: bool) -> None:
    """Copies the adapter's file, in `dtype` and with both the embeddings and the head if it is to have them.

    If LoRA adapts only one of those two, peft leaves out the other, and its added rows with it.
    """
    ends = (model.get_input_embeddings(), model.get_output_embeddings()) if with_embeddings else ()
    plain = {
        f"{name}.weight": module.weight.detach().to("cpu", copy=True)
        for name, module in model.named_modules()
        if module in ends and isinstance(module, torch.nn.Embedding | torch.nn.Linear)
    }
    tensors = {name: _cast(tensor, dtype) for name, tensor in (plain | load_file(file)).items()}
    save_file(tensors, copied, metadata={"format": "pt"})


@contextmanager
def _allowing_conflicts() -> Iterator[None]:
    """Published generation settings often conflict. transformers loads those, and then refuses to save the model."""
    validate = GenerationConfig.validate
    GenerationConfig.validate = lambda self, strict=False, **options: validate(self, **options)
    try:
        yield
    finally:
        GenerationConfig.validate = validate


def _weights_in(lazy: LazyModel, scratch: Path) -> dict[str, torch.Tensor]:
    """Returns the state dict, with what had to be merged or cast mapped from `scratch`. Tied weights stay tied."""
    stored: dict[torch.Tensor, torch.Tensor] = {}
    for name, weight in lazy.weights.items():
        if weight not in stored:
            values = lazy.to_store(name, weight)
            stored[weight] = values if values.data_ptr() == weight.data_ptr() else spilled(values, scratch / name)
    return {name: stored[weight] for name, weight in lazy.weights.items()}


def _cast(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    return tensor.detach().to("cpu", dtype if tensor.is_floating_point() else None)
