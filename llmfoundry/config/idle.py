"""Finds the "idle" keys: those that the user wrote and that have no effect. Each is reported with the reason."""

from collections.abc import Iterator, Mapping
from typing import Any

from llmfoundry.config.run import Config, UserConfig
from llmfoundry.config.section import Section
from llmfoundry.config.walking import dotted, written_sections
from llmfoundry.utils.key_names import user_key

_EVALUATION_KEYS = ("eval_interval", "eval_first", "eval_samples", "eval_subset_num_batches", "device_eval_batch_size")


def always_idle_keys(root: type[Section], written: Mapping[str, Any]) -> Iterator[str]:
    for prefix, section, mapping in written_sections(root, written):
        for name in mapping:
            if name in section.NO_EFFECT:
                yield f"{dotted(prefix, name)} ({section.NO_EFFECT[name]})"


def idle_keys(config: Config, written: Mapping[str, Any]) -> Iterator[str]:
    yield from always_idle_keys(UserConfig, written)
    if config.load_weights_only and not config.load_path:
        yield "load_weights_only (there is no load_path)"
    for key, loader in config.eval_loaders.items():
        if loader.drop_last:
            yield f"{key}.drop_last (every evaluation row counts)"
        if loader.dataset.shuffle and "shuffle" in loader.dataset.model_fields_set:
            yield f"{key}.dataset.shuffle (evaluation reads rows in order)"
        if loader.dataset.keep_together:
            yield f"{key}.dataset.keep_together (evaluation reads rows in order)"
        for name, dataset in loader.sources(key).items():
            for weight in (each for each in ("repeat", "proportion", "choose") if getattr(dataset, each)):
                yield f"{name}.{weight} (every evaluation row counts once)"
    for key, dataset in config.datasets.items():
        if dataset.remote and dataset.local:
            yield f"{key}.local (the stream is read from remote, straight into the token cache)"
    if not config.task.is_causal:
        yield from (f"{key} (it is for text generation)" for key in _changed_for_generation(config))


def _changed_for_generation(config: Config) -> Iterator[str]:
    yield from (
        f"tokenizer.{key}" for key in ("chat_template", "chat_template_kwargs") if getattr(config.tokenizer, key)
    )
    usual = {"apply_chat_template": False, "system_prompt": None, "target_prompts": "none"}
    usual |= dict.fromkeys(("message_keys", "roles", "prompt_template", "min_seq_len"))
    for key, dataset in config.datasets.items():
        yield from (f"{key}.{name}" for name, value in usual.items() if getattr(dataset, name) not in (None, value))


def idle_evaluation_keys(config: Config) -> Iterator[str]:
    """Yields the evaluation keys that were set, for a run that turns out to have nothing to evaluate."""
    for key in _EVALUATION_KEYS:
        if getattr(config, key) != Config.model_fields[key].default:
            yield f"{user_key(key)} (there is no data to evaluate on)"
