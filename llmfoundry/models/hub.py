"""What can be known of a model without its weights: its revision, config and tokenizer."""

import functools
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import constants, get_session
from transformers.utils import hub

from llmfoundry.config.schema.model import ModelConfig, TokenizerConfig
from llmfoundry.data.chat.named_templates import TEMPLATES, template_named
from llmfoundry.data.chat.served_template import for_training
from llmfoundry.models.overrides import overridden
from llmfoundry.utils.exceptions import ConfigError, InputFileError, ModelUnavailableError
from llmfoundry.utils.process_state import end_of_the_call
from llmfoundry.utils.secrets import secret_arguments
from llmfoundry.utils.terminal import log

_SECONDS_TO_ANSWER = 10

# In these model types, position ids start at the padding id plus one.
_COUNT_FROM_PADDING = {"camembert", "longformer", "mpnet", "roberta", "xlm-roberta", "xlm-roberta-xl"}
_SAFE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")


@contextmanager
def reporting_unavailable(name: str) -> Iterator[None]:
    """Turns the many errors that transformers has for a missing, gated or damaged model into one of ours."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError, ModelUnavailableError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split("\n\n")[0].split()).rstrip(".")
        hint = "" if Path(name).is_dir() else " It is not a local folder, so it was looked for on the Hugging Face hub."
        if "trust_remote_code" in str(error):
            hint = " To run it, set model.trust_remote_code: true for training, or add --trust-code to use a run."
        raise ModelUnavailableError(name, f"{reason}.{hint}") from None


def hub_arguments(model: ModelConfig) -> dict[str, Any]:
    return {"revision": model.revision, "trust_remote_code": model.trust_remote_code}


def pinned(model: ModelConfig) -> ModelConfig:
    """Returns `model` with its folder's full path, or with the commit that its revision on the hub names now."""
    name = model.pretrained_model_name_or_path
    if (folder := Path(name).expanduser()).is_dir():
        name = str(folder.resolve())
        if (folder / "adapter_config.json").exists():
            further = "To train it further, name its base model, and this folder in model.pretrained_lora_id_or_path."
            whole = "For a whole model, such as a teacher, export its run as merged."
            raise ModelUnavailableError(name, f"it holds an adapter. {further} {whole}")
        return model.with_changes({"pretrained_model_name_or_path": name})
    go_offline_if_unreachable()
    with reporting_unavailable(name):
        config_file = hub.cached_file(name, "config.json", revision=model.revision)
    return model.with_changes({"revision": hub.extract_commit_hash(config_file, None)})


@functools.cache
def go_offline_if_unreachable() -> None:
    """Contacts the hub once. If it does not answer, the command or call continues as if HF_HUB_OFFLINE were set.

    Many compute nodes have no network, and a dozen requests would each wait for a timeout.
    """
    if constants.is_offline_mode():
        return
    try:
        get_session().head(constants.ENDPOINT, timeout=_SECONDS_TO_ANSWER, follow_redirects=False)
    except Exception as error:
        # Depending on its version, huggingface_hub raises the errors of httpx or of httpx2.
        constants.HF_HUB_OFFLINE = True
        end_of_the_call().callback(_go_online)
        log.warning(
            f"The Hugging Face hub does not answer ({type(error).__name__}), so this uses only what is in its "
            "cache. HF_HUB_OFFLINE=1 skips this wait."
        )


def _go_online() -> None:
    constants.HF_HUB_OFFLINE = False
    go_offline_if_unreachable.cache_clear()


def load_architecture(model: ModelConfig) -> Any:
    """Returns the transformers config of a pinned model, with `config_overrides` applied."""
    name = model.pretrained_model_name_or_path
    source = model.config_path or name
    with reporting_unavailable(name):
        architecture = transformers.AutoConfig.from_pretrained(source, **hub_arguments(model))
    if model.config_overrides:
        stored, _ = transformers.PreTrainedConfig.get_config_dict(source, revision=model.revision)
        architecture = overridden(architecture, stored, model.config_overrides)
    if model.pretrained:
        _check_weights_exist(model)
    # A config that was saved for tracing asks for tuples, but we read a model's outputs by name.
    architecture.return_dict = True
    return architecture


def context_length(architecture: Any) -> int | None:
    positions = getattr(architecture.get_text_config(), "max_position_embeddings", None)
    if architecture.model_type in _COUNT_FROM_PADDING:
        return architecture.max_position_embeddings - architecture.pad_token_id - 1
    return positions if positions and positions > 0 else None


def stop_tokens(model: ModelConfig, architecture: Any) -> list[int]:
    """Returns the token ids at which the model is configured to stop generating."""
    try:
        settings = transformers.GenerationConfig.from_pretrained(
            model.pretrained_model_name_or_path, revision=model.revision
        )
    except (OSError, ValueError):
        settings = architecture
    stops = getattr(settings, "eos_token_id", None)
    return stops if isinstance(stops, list) else [stops] if stops is not None else []


def generation_arguments(model: ModelConfig) -> dict[str, Any]:
    """Returns the `generation_config` argument for a model whose config is in another folder than its weights.

    transformers looks for these settings only beside the weights, and fails if it finds no config there.
    """
    if not model.config_path:
        return {}
    folders = (model.pretrained_model_name_or_path, model.config_path)
    own = [each for each in folders if (Path(each) / "generation_config.json").exists()]
    options = {} if own else {"config_file_name": "config.json", "_from_model_config": True}
    return {"generation_config": transformers.GenerationConfig.from_pretrained((*own, model.config_path)[0], **options)}


def load_tokenizer(config: TokenizerConfig, model: ModelConfig, feeds_a_head: bool = False) -> Any:
    name = config.name or model.pretrained_model_name_or_path
    follows_model = name == model.pretrained_model_name_or_path
    arguments = hub_arguments(model) if follows_model else {"trust_remote_code": model.trust_remote_code}
    # transformers saves the arguments that it does not know, and adds one such as `use_auth_token` to the vocabulary.
    secrets = secret_arguments(config.kwargs)
    kwargs = {"token" if key in secrets and key.endswith("token") else key: each for key, each in config.kwargs.items()}
    with reporting_unavailable(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **{**arguments, **kwargs})
    for key in secrets:
        tokenizer.init_kwargs.pop(key, None)
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise ModelUnavailableError(name, "it has no tokenizer files. Set tokenizer.name.")
    if feeds_a_head and not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelUnavailableError(name, "this task needs a tokenizer that gives offsets, from a tokenizer.json.")
    if tokenizer.eos_token is None and not (feeds_a_head and tokenizer.pad_token):
        raise ConfigError("tokenizer", "it has no EOS token to end replies with. Set tokenizer.kwargs.eos_token.")
    tokenizer.truncation_side = "right"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if config.added_tokens:
        tokenizer.add_tokens([transformers.AddedToken(text, normalized=False) for text in config.added_tokens])
    template = _template_text(config.chat_template, tokenizer) if config.chat_template else tokenizer.chat_template
    tokenizer.chat_template = for_training(template)
    return tokenizer


def tokenizer_digest(tokenizer: Any, as_offline: bool = False) -> str:
    """Returns a digest that changes whenever the tokenizer would give other ids. Chunked runs store it.

    `as_offline` gives the digest of the same tokenizer when it is loaded under HF_HUB_OFFLINE.
    """
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # Each call sets truncation and padding afresh, so they say nothing about the tokenizer.
        backend.no_truncation()
        backend.no_padding()
    rules = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    switches = {key: value for key, value in tokenizer.init_kwargs.items() if isinstance(value, bool)}
    if "local_files_only" in switches:
        switches["local_files_only"] = as_offline
    identity = [type(tokenizer).__name__, rules, tokenizer.special_tokens_map, switches]
    return hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()


def _template_text(text_or_file: str, tokenizer: Any) -> str:
    if named := template_named(text_or_file):
        return named.text_for(tokenizer)
    if "{" in text_or_file:
        return text_or_file
    try:
        return Path(text_or_file).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        names = f"It takes a file, a template's text, or a name: {', '.join(TEMPLATES)}."
        raise InputFileError(f"Cannot read tokenizer.chat_template: {error}. {names}").at(text_or_file) from None


def _check_weights_exist(model: ModelConfig) -> None:
    name = model.pretrained_model_name_or_path

    def has_any(files: tuple[str, ...]) -> bool:
        with reporting_unavailable(name):
            return any(hub.has_file(name, file, revision=model.revision) for file in files)

    if has_any(_SAFE_WEIGHTS if model.use_safetensors else _PICKLED_WEIGHTS):
        return
    if model.use_safetensors and has_any(_PICKLED_WEIGHTS):
        advice = "If you trust it, set model.use_safetensors: false. A teacher or a reference must be in safetensors."
        raise ModelUnavailableError(name, f"its weights are a pickle. {advice}")
    if has_any(_SAFE_WEIGHTS):
        raise ModelUnavailableError(name, "its weights are in safetensors. Remove model.use_safetensors.")
    raise ModelUnavailableError(name, "it has no weights. Set model.pretrained: false to start from random ones.")
