"""A causal language model that only scores the batches of another: a reference or a teacher."""

from typing import Any

from llmfoundry.tasks.causal_lm import CausalLMTask
from llmfoundry.tasks.task import TaskModule


class FrozenLMTask(CausalLMTask):
    def _module(self, model: Any) -> TaskModule:
        return super()._module(model).requires_grad_(False)
