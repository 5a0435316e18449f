"""Finds the tokens in the data that the base model has never learned, so that LoRA trains their rows.

An adapter on the layers alone cannot learn such a token: its row of the head is like that of every other unused token.
If it is the one that ends a turn, replies never stop.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from llmfoundry.config import Config
from llmfoundry.config.schema.model import LoraConfig, ModelConfig, TokenizerConfig
from llmfoundry.data.chat.template import ChatTemplate
from llmfoundry.models import hub
from llmfoundry.models.load import build_empty_model
from llmfoundry.models.lora import token_rows
from llmfoundry.models.lora.stored import EMBEDDING_MATRIX
from llmfoundry.preflight.findings import Findings, Notice
from llmfoundry.tasks.task import Task
from llmfoundry.utils.exceptions import UserError
from llmfoundry.utils.key_names import user_key

_TOKENS_NAMED = 10
_NEIGHBOURS = 16
# Two rows are alike if their distance is below this share of an ordinary row's length.
_ALIKE = 0.02


def with_tokens_of_checkpoint(config: Config, stored: Mapping[str, Any]) -> Config:
    """Keeps the tokens whose rows a checkpoint with the flat settings `stored` has, unless the config names its own."""
    lora, prefix = config.model.peft_config or LoraConfig(), f"{token_rows.KEY}."
    if not (config.model.has_adapter and config.task.is_causal) or lora.trainable_token_indices is not None:
        return config
    by_layer = {key.removeprefix(prefix): tokens for key, tokens in stored.items() if key.startswith(prefix)}
    pinned = lora.with_changes({"trainable_token_indices": by_layer or stored.get(token_rows.KEY) or []})
    return config.with_changes({"model.peft_config": pinned})


def with_untrained_tokens(written: Config, task: Task, used_ids: Collection[int], findings: Findings) -> Config:
    """Returns the task's config with `trainable_token_indices` resolved. `written` is the config before the task."""
    config, lora = task.config, task.config.model.peft_config
    if not (lora and config.saves_adapter):
        return config
    config = config.with_changes({token_rows.KEY: lora.trainable_token_indices or []})
    if not (config.model.pretrained and (tokens := _untrained(task, used_ids))):
        return config
    bare = config.with_changes({"model": config.model.plain, "optimizer.disable_grad": []})
    try:
        model = build_empty_model(bare.model_spec, task.architecture, task.KIND)
        rows = token_rows.by_layer(model, lora.trainable_token_indices)
    except UserError:
        # It is reported when the run's own model is built.
        return config
    trained = token_rows.otherwise_trained_ends(model, lora)
    left = {name: [token for token in tokens if token not in own] for name, own in rows.items()}
    if not (missed := sorted({token for name in left if name not in trained for token in left[name]})):
        return config
    # The rows that a stored adapter has stay first, where its weights are read into.
    extended = token_rows.as_setting(model, {name: rows[name] + left[name] for name in rows})
    is_set = written.model.peft_config and written.model.peft_config.trainable_token_indices is not None
    if not (is_set or written.is_llm_foundrys):
        return config.with_changes({token_rows.KEY: extended})
    names = named_tokens(task.tokenizer, missed)
    message = f"The model may never have learned {names}, and {user_key(token_rows.KEY)} leaves them untrained"
    setting = f"{token_rows.KEY}: {json.dumps(extended if written.is_llm_foundrys else None)}"
    advice = f"With {user_key(setting)}, a new run trains them, in the embeddings and the head."
    findings.warnings.append(Notice("untrained_special_tokens", f"{message}. {advice}"))
    return config


def named_tokens(tokenizer: Any, tokens: list[int]) -> str:
    names = (tokenizer.convert_ids_to_tokens(token) or str(token) for token in tokens[:_TOKENS_NAMED])
    return ", ".join(names) + (f" and {len(tokens) - _TOKENS_NAMED:,} more" if tokens[_TOKENS_NAMED:] else "")


def _untrained(task: Task, used_ids: Collection[int]) -> list[int]:
    """Returns the used tokens that the model's own tokenizer lacks, and the added ones that it has not learned."""
    model, settings, tokenizer = task.config.model, task.config.tokenizer, task.tokenizer
    is_replaced = settings.name or settings.chat_template or settings.kwargs or settings.added_tokens
    own = (is_replaced and Findings().attempt(hub.load_tokenizer, TokenizerConfig(), model)) or tokenizer
    known = min(len(own), hub.load_architecture(model).get_text_config().vocab_size)
    added = {number: token for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
    # Other added tokens are ordinary text, such as Gemma's HTML tags and runs of spaces.
    markers = {number for number, token in added.items() if token.special} | _in_template(tokenizer) | _in_template(own)
    untrained = markers - _learned_markers(own, model, task.architecture)
    if task.has_images:
        # The model has learned the markers that its processor writes. A large square gets those of every tile.
        untrained -= {*tokenizer.encode(task.processor.expansion((2048, 2048)), add_special_tokens=False)}
    untrained |= _blank_in_head(model, (added.keys() - markers).intersection(used_ids))
    return sorted(token for token in used_ids if token >= known or token in untrained)


def _in_template(tokenizer: Any) -> set[int]:
    """Returns the added tokens that the chat template writes. Some templates put them together from a role's name."""
    if not tokenizer.chat_template:
        return set()
    text = str(tokenizer.chat_template) + ChatTemplate(tokenizer).sample_chat
    return {number for token, number in tokenizer.get_added_vocab().items() if token.strip() and token in text}


def _learned_markers(tokenizer: Any, model: ModelConfig, architecture: Any) -> set[int]:
    """Returns the markers that a model has learned. A chat model also knows those that its template writes.

    Base models often ship their chat model's template, so a chat model is one that stops at a token of its template.
    """
    in_template = _in_template(tokenizer)
    claimed = hub.stop_tokens(model, architecture) or [tokenizer.eos_token_id]
    stops = set(claimed) - _blank_in_head(model, claimed)
    of_chat_model = stops | in_template if stops & in_template else stops & {tokenizer.eos_token_id}
    return {tokenizer.bos_token_id, tokenizer.unk_token_id}.difference(claimed) | of_chat_model


def _blank_in_head(model: ModelConfig, tokens: Collection[int]) -> set[int]:
    """Returns those of `tokens` whose row of the head is zero, or like a neighbour's, as only an untrained row is.

    This reads a few rows from a model in a folder. A model on the hub has not been downloaded yet, and is believed.
    """
    matrices: dict[str, Any] = {}
    for file in Path(model.pretrained_model_name_or_path).glob("model*.safetensors"):
        # A damaged file is reported when the weights load.
        with suppress(OSError, SafetensorError), safe_open(file, "pt") as weights:
            found = ((EMBEDDING_MATRIX.search(key), key) for key in list(weights.keys()))
            matrices |= {name[1]: weights.get_slice(key) for name, key in found if name}
    # A tied head is not stored.
    head = next((matrices[name] for name in ("lm_head", "embed_out", *matrices) if name in matrices), None)
    return {token for token in tokens if head is not None and token < head.get_shape()[0] and _is_blank(head, token)}


def _is_blank(head: Any, token: int) -> bool:
    size, start = head.get_shape()[0], max(0, token - _NEIGHBOURS)
    ordinary = head[size // 4 : min(size, size // 4 + _NEIGHBOURS)].float().norm(dim=1).median()
    rows = head[start : min(size, token + _NEIGHBOURS)].float()
    own = rows[token - start].clone()
    rows[token - start] = 0
    return bool(torch.linalg.vector_norm(rows - own, dim=1).min() <= _ALIKE * ordinary)
