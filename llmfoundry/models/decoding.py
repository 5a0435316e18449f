"""Generation inside a training job, where the model may be sharded."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist

from llmfoundry.config.task import TaskConfig


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    options: dict[str, Any]

    @classmethod
    def of(cls, task: TaskConfig, room: int | None, options: dict[str, Any]) -> Self:
        """`room` is the most tokens that the model's context leaves for an output."""
        wanted = task.max_new_tokens or 1
        return cls(min(wanted, room or wanted), {"num_beams": task.num_beams, **options})

    def __call__(self, model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        with torch.compiler.set_stance("force_eager"):
            return model.generate(
                input_ids=input_ids,
                attention_mask=attention_mask,
                max_new_tokens=self.max_new_tokens,
                do_sample=False,
                use_cache=True,
                # A rank that has finished goes on calling the model, for the others' collectives.
                synced_gpus=dist.is_initialized() and dist.get_world_size() > 1,
                **self.options,
            )
