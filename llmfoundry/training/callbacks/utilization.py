"""Model FLOP/s utilization (MFU): the share of the GPUs' peak speed that goes into the model's matrix products.

Only the tokens that were computed count, so skipping work does not raise it. Attention's scores, the adapters and
whatever is computed twice do not count either.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Any

import torch
from transformers import PreTrainedModel

from llmfoundry.config.callback import Callback, RunView
from llmfoundry.models.lora.token_rows import frozen_part
from llmfoundry.models.towers import (
    is_in_a_tower,
    parameters_in,
    projector_names,
    vision_parameters,
    with_towers,
    without_peft,
)
from llmfoundry.models.vision.features import Vision
from llmfoundry.preflight.memory.tower import patches_per_token
from llmfoundry.preflight.plan import Plan

# The makers' figures for dense 16-bit products that add up in fp32. The first name that matches applies.
PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "A40": 150,
    "A10": 125,
    "V100 PCIe": 112,
    "V100": 125,
    "T4": 65,
    "RTX 4090": 165,
    "RTX 3090": 71,
}
# Other cards under a listed name, and slices of a card: those of MIG, and virtual GPUs such as the A10-4Q.
_VARIANT = re.compile(r" (laptop|ti|d|mig|\d+[abcq]) ")
_ADAPTER = re.compile("lora_|trainable_tokens")
_POSITIONS = re.compile("pos(ition)?_embed")


class Utilization(Callback):
    """Adds `mfu` to each step's line, if the peak speed is known."""

    def __init__(self, plan: Plan, vision: Vision | None) -> None:
        is_known = plan.config.task.is_causal and plan.precision != "fp32"
        self._peak = plan.world.size * peak_flops(plan.world.device) if is_known else 0
        if self._peak:
            self._operations = operation_counter(plan.skeleton.model, plan.task.capabilities.slices_head)
        self._world, self._vision = plan.world.data_parallel, vision if self._peak and plan.task.runs_tower else None
        self._of_image_token = tower_operations(plan.skeleton.model) if self._vision else 0

    def on_start(self, run: RunView) -> None:
        # Those of the dry run do not count.
        self._take_image_tokens()

    def on_step_end(self, run: RunView) -> None:
        if self._peak:
            operations = self._operations(run.line["computed_tokens"], run.line["labelled_tokens"])
            operations += self._of_image_token * self._take_image_tokens()
            run.log(mfu=operations / run.line["seconds"] / self._peak)

    def _take_image_tokens(self) -> float:
        if not self._vision:
            return 0
        own, self._vision.tokens_in_training = self._vision.tokens_in_training, 0
        return self._world.sum([own])[0]


def mean_mfu(lines: Iterable[Mapping[str, Any]]) -> float:
    """Returns the mean over the time of those steps that have an MFU."""
    known = [line for line in lines if "mfu" in line]
    return fmean([line["mfu"] for line in known], [line["seconds"] for line in known])


def peak_flops(device: torch.device) -> float:
    """Returns 0 for a device that is not listed, and for a slice of a GPU."""
    name = f" {torch.cuda.get_device_name(device).replace('-', ' ').lower()} " if device.type == "cuda" else ""
    peaks = (peak * 1e12 for kind, peak in PEAK_TFLOPS.items() if f" {kind.lower()} " in name)
    return 0 if _VARIANT.search(name) else next(peaks, 0)


def operation_counter(model: PreTrainedModel, slices_head: bool) -> Callable[[float, float], float]:
    """Returns the operations as a function of computed tokens and labels. A frozen weight gets no gradient."""
    tables = {
        each for module in model.modules() if isinstance(module, torch.nn.Embedding) for each in module.parameters()
    }
    head = frozen_part(model.get_output_embeddings()).weight
    routed = getattr(model.config.get_text_config(), "num_experts_per_tok", None)

    def of(weight: torch.Tensor) -> float:
        return (6 if weight.requires_grad else 4) * weight.numel()

    per_token = sum(
        of(weight) * (routed / len(weight) if routed and "experts" in name and weight.dim() == 3 else 1)
        for name, weight in model.named_parameters()
        if _is_multiplied(name, weight) and weight is not head and weight not in tables and not is_in_a_tower(name)
    )
    return lambda tokens, labels: per_token * tokens + of(head) * (labels if slices_head else tokens)


def tower_operations(model: PreTrainedModel) -> float:
    """Returns those of the tower and the projector for each token of an image. Backward skips a frozen tower."""
    with with_towers(model := without_peft(model)):
        projector = parameters_in(model, projector_names(model))
        parts = ((projector, 1), (vision_parameters(model) - projector, patches_per_token(model.config)))
        # peft keeps a frozen copy of a projector that is trained.
        named = ((name, each) for name, each in model.named_parameters() if ".original_module." not in name)
        matrices = {each for name, each in named if _is_multiplied(name, each) and not _POSITIONS.search(name)}
    return sum(
        times * each.numel() * (2 + 2 * any(other.requires_grad for other in part) + 2 * each.requires_grad)
        for part, times in parts
        for each in part & matrices
    )


def _is_multiplied(name: str, weight: torch.Tensor) -> bool:
    return weight.dim() > 1 and not _ADAPTER.search(name)
