"""The task, from the model's config and tokenizer, and the settings that follow from those."""

import datetime

from llmfoundry.config import Config
from llmfoundry.models import hub
from llmfoundry.preflight.findings import Findings
from llmfoundry.tasks.causal_lm import CausalLMTask
from llmfoundry.utils.exceptions import ConfigError

DEFAULT_MAX_SEQ_LEN = 8192
DEFAULT_WINDOW = 2048


def prepare_task(config: Config, today: datetime.date, findings: Findings) -> CausalLMTask | None:
    """What was left open in `config` is filled in."""
    config.tokenizer.chat_template_date = config.tokenizer.chat_template_date or today
    architecture = findings.attempt(hub.load_architecture, config.model)
    tokenizer = findings.attempt(hub.load_tokenizer, config.tokenizer, config.model) if architecture else None
    if tokenizer is None:
        return None
    _settle_lengths(config, hub.context_length(architecture), findings)
    if not (task := findings.attempt(CausalLMTask, config, architecture, tokenizer)):
        return None
    for dataset in config.datasets.values():
        if dataset.apply_chat_template is None:
            dataset.apply_chat_template = task.has_own_template
    return task


def _settle_lengths(config: Config, context: int | None, findings: Findings) -> None:
    written = {f"{key}.max_seq_len": each.max_seq_len for key, each in config.datasets.items()}
    for key, length in {"max_seq_len": config.max_seq_len, **written}.items():
        if length and context and length > context:
            findings.errors.append(ConfigError(key, f"{length} is more than the model's context of {context} tokens."))
    default = DEFAULT_WINDOW if config.is_chunked else DEFAULT_MAX_SEQ_LEN
    config.max_seq_len = config.max_seq_len or min(context or default, default)
    for dataset in config.datasets.values():
        dataset.max_seq_len = dataset.max_seq_len or config.max_seq_len
    if config.is_chunked and config.train_loader.dataset.max_seq_len == 1:
        findings.errors.append(ConfigError("max_seq_len", "a window needs at least 2 tokens."))
        findings.raise_errors()
