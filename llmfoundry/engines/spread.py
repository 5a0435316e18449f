"""An engine that evaluates a model which is too large for one GPU. It cannot train, and it needs the stock path."""

from collections.abc import Sequence

import torch

from llmfoundry.data.layout import MicroBatch
from llmfoundry.data.steps import TokenSequence
from llmfoundry.engines.precision import COMPUTE_DTYPES
from llmfoundry.engines.replicated import SingleEngine
from llmfoundry.models.spreading import spread
from llmfoundry.tasks.task import Sums


class SpreadEngine(SingleEngine):
    def _move_weights(self) -> None:
        for parameter in self.module.parameters():
            parameter.data = parameter.data.to(self.setup.dtype_of(parameter)).contiguous()
        spread(self.module, self.world.device)

    def evaluate(self, batch: MicroBatch, sequences_to_predict: Sequence[TokenSequence] | None) -> Sums:
        # The layers that are left on the CPU compute in the same type as the others.
        dtype = COMPUTE_DTYPES[self.setup.precision]
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32, cache_enabled=False):
            return super().evaluate(batch, sequences_to_predict)
