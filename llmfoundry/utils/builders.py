"""llm-foundry's `build_tokenizer`, at its import path."""

from collections.abc import Mapping
from typing import Any

from llmfoundry.utils.exceptions import ConfigError


def build_tokenizer(tokenizer_name: str, tokenizer_kwargs: Mapping[str, Any]) -> Any:
    """Loads a tokenizer with `AutoTokenizer`. It has no length limit unless `model_max_length` is given."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name, **{"model_max_length": int(1e30), **tokenizer_kwargs})
    if tokenizer.eos_token is None:
        raise ConfigError("tokenizer", "it has no EOS token to end replies with. Set eos_token in its kwargs.")
    return tokenizer
