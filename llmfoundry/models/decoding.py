"""Generation inside a training job, where the model may be sharded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from transformers import GenerationConfig

from llmfoundry.config.task import TaskConfig

_SPECIAL_TOKENS = "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"


@contextmanager
def without_published_settings(model: Any) -> Iterator[None]:
    """In this block the model generates by the caller's settings alone, and by its own special tokens.

    transformers takes whatever a call leaves open from the model's generation_config.json. Its penalties, banned
    repeats and least lengths would change what the model writes, and so every score.
    """
    settings = model.generation_config
    published = dict(vars(settings))
    kept = {name: published.get(name) for name in _SPECIAL_TOKENS}
    if model.config.is_encoder_decoder:
        # BART starts each output with a fixed token, and Marian's padding token has a logit that was never trained.
        kept["forced_bos_token_id"] = published.get("forced_bos_token_id")
        if published.get("bad_words_ids") == [[kept["pad_token_id"]]]:
            kept["bad_words_ids"] = published["bad_words_ids"]
    # The object is changed in place, because peft's wrappers and the model inside them all refer to it.
    vars(settings).clear()
    vars(settings).update(vars(GenerationConfig(**kept)))
    try:
        yield
    finally:
        vars(settings).clear()
        vars(settings).update(published)


def on_any_rank(is_true: bool, device: torch.device) -> bool:
    if not _has_other_ranks():
        return is_true
    flag = torch.tensor(float(is_true), device=device)
    dist.all_reduce(flag)
    return bool(flag)


def _has_other_ranks() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    options: dict[str, Any]

    @classmethod
    def of(cls, task: TaskConfig, room: int | None, options: dict[str, Any]) -> Self:
        """Builds the task's decoding settings. `room` is the most tokens that the context leaves for an output."""
        wanted = task.max_new_tokens or 1
        return cls(min(wanted, room or wanted), {"num_beams": task.num_beams, **options})

    @property
    def is_greedy(self) -> bool:
        return self.options["num_beams"] == 1

    def __call__(self, model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        with torch.compiler.set_stance("force_eager"), without_published_settings(model):
            return model.generate(
                input_ids=input_ids,
                attention_mask=attention_mask,
                max_new_tokens=self.max_new_tokens,
                do_sample=False,
                use_cache=True,
                # A rank that has finished goes on calling the model, for the others' collectives.
                synced_gpus=_has_other_ranks(),
                **self.options,
            )
