"""Generation inside a training job, where the model may be sharded."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    num_beams: int
    options: dict[str, Any] = field(default_factory=dict)

    def __call__(
        self, model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, room: int | None
    ) -> torch.Tensor:
        """`room` is how many more tokens the model's context has."""
        with torch.compiler.set_stance("force_eager"):
            return model.generate(
                input_ids=input_ids,
                attention_mask=attention_mask,
                max_new_tokens=max(1, min(self.max_new_tokens, self.max_new_tokens if room is None else room)),
                num_beams=self.num_beams,
                do_sample=False,
                use_cache=True,
                # A rank that has finished goes on calling the model, for the others' collectives.
                synced_gpus=dist.is_initialized() and dist.get_world_size() > 1,
                **self.options,
            )
