"""Which parameters `adamw_8bit` and `muon` take. Ordinary AdamW updates the rest."""

import torch

from llmfoundry.config import Config
from llmfoundry.config.optimization import OptimizerConfig
from llmfoundry.engines.engine import trained_parameters
from llmfoundry.models.architectures import repeated_layers
from llmfoundry.optim import eight_bit
from llmfoundry.tasks.task import TaskModule

# As in bitsandbytes. Norms and biases gain nothing from 8 bits.
_FEWEST_QUANTIZED_VALUES = 4096


def covered_names(config: OptimizerConfig, module: TaskModule) -> set[str]:
    """Returns the names of the trained parameters that the optimizer does not leave to AdamW."""
    trained, lookups = trained_parameters(module), _lookup_tables(module)
    if config.name == "muon":
        in_layers = {each for layer in repeated_layers(module) for each in layer.parameters()} - lookups
        return {name for name, each in trained.items() if each in in_layers and each.dim() == 2}
    if config.name == "adamw_8bit":
        # A row that is seldom looked up would keep its momentum where its second moment has been rounded to zero.
        large = (name for name, each in trained.items() if each.numel() >= _FEWEST_QUANTIZED_VALUES)
        return {name for name in large if trained[name] not in lookups}
    return set()


def state_bytes(config: Config, module: TaskModule) -> int:
    """Returns the size of the optimizer's state, with the moving average if there is one."""
    covered, total = covered_names(config.optimizer, module), 0.0
    of_covered = 4 if config.optimizer.name == "muon" else eight_bit.BYTES_PER_WEIGHT
    for name, parameter in trained_parameters(module).items():
        of_optimizer = of_covered if name in covered else 4 * config.optimizer.moments
        total += parameter.numel() * (of_optimizer + 4 * config.weight_average.enabled)
    return int(total)


def _lookup_tables(module: TaskModule) -> set[torch.nn.Parameter]:
    """Returns the embeddings and their adapters, except those that are also the output head."""
    layers = [(getattr(each, "base_layer", each), each) for each in module.modules()]
    of_embeddings, of_linears = (
        {parameter for base, layer in layers if isinstance(base, kind) for parameter in layer.parameters()}
        for kind in (torch.nn.Embedding, torch.nn.Linear)
    )
    return of_embeddings - of_linears
