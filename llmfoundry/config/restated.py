"""Settings that `deepspeed_config` or `fsdp_config` can repeat. A repeated value fills a gap, or else must agree."""

from collections.abc import Iterator, Mapping
from typing import Any

from llmfoundry.config.run import UserConfig
from llmfoundry.utils.exceptions import ConfigError

_CLIPPING = "algorithms.gradient_clipping"


def with_gaps_filled(written: Mapping[str, Any], config: UserConfig) -> dict[str, Any]:
    """Returns `written` plus the settings that only an engine's section gives. `config` is `written`, validated."""
    filled = dict(written)
    for _, key, value in _statements(config):
        section, _, name = key.rpartition(".")
        if key == _CLIPPING and filled.get(section) is not None:
            continue
        target = filled
        if section:
            target = filled[section] = dict(filled.get(section) or {})
        if target.get(name) in (None, "auto"):
            target[name] = value
    return filled


def disagreements(config: UserConfig) -> Iterator[ConfigError]:
    settings = config.model_dump()
    for source, key, value in _statements(config):
        section, _, name = key.rpartition(".")
        own = (settings[section] if section else settings)[name]
        if own != value:
            advice = (
                'Remove one of them, or write "auto" in deepspeed_config.' if "deepspeed" in source else "Keep one."
            )
            yield ConfigError(source, f"it asks for {value}, but {key} is {own}. {advice}")
    if not (deepspeed := config.deepspeed_config):
        return
    if config.fsdp_config:
        yield ConfigError("deepspeed_config", "choose one of fsdp_config and deepspeed_config.")
    for name in ("fp16", "bf16"):
        half = getattr(deepspeed, name)
        if half and half.enabled is False and config.precision == f"amp_{name}":
            yield ConfigError(f"deepspeed_config.{name}.enabled", f"it is false, but precision is amp_{name}.")


def _statements(config: UserConfig) -> Iterator[tuple[str, str, Any]]:
    """Yields each restated setting: its key in the engine's section, the run's own key, and the value for that."""
    if config.fsdp_config and (is_on := config.fsdp_config.activation_checkpointing) is not None:
        yield "fsdp_config.activation_checkpointing", "activation_checkpointing", is_on
    if not (deepspeed := config.deepspeed_config):
        return
    statements: list[tuple[str, str, Any]] = [
        ("train_batch_size", "global_train_batch_size", deepspeed.train_batch_size),
        ("train_micro_batch_size_per_gpu", "device_train_microbatch_size", deepspeed.train_micro_batch_size_per_gpu),
    ]
    if deepspeed.optimizer:
        settings = deepspeed.optimizer.params.model_dump(exclude={"adam_w_mode"})
        statements += [(f"optimizer.params.{name}", f"optimizer.{name}", value) for name, value in settings.items()]
        if config.optimizer.is_decoupled:
            statements.append(("optimizer.type", "optimizer.name", "adamw"))
    halves = {"fp16": deepspeed.fp16, "bf16": deepspeed.bf16}
    statements += [(f"{name}.enabled", "precision", f"amp_{name}") for name, on in halves.items() if on and on.enabled]
    if config.precision == "auto" and all(half and half.enabled is False for half in halves.values()):
        statements.append(("bf16.enabled", "precision", "fp32"))
    yield from ((f"deepspeed_config.{source}", key, value) for source, key, value in statements if value is not None)
    if (threshold := deepspeed.gradient_clipping) is not None:
        clipping = {"clipping_type": "norm", "clipping_threshold": threshold} if threshold else None
        yield "deepspeed_config.gradient_clipping", _CLIPPING, clipping
