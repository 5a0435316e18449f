"""Maps each objective's name to its class."""

from llmfoundry.objectives.distillation import Distillation
from llmfoundry.objectives.kto import KTO
from llmfoundry.objectives.objective import Objective
from llmfoundry.objectives.pairs import DPO, ORPO, SimPO
from llmfoundry.objectives.supervised import Supervised

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": Supervised,
    "dpo": DPO,
    "simpo": SimPO,
    "orpo": ORPO,
    "kto": KTO,
    "distill": Distillation,
}
