"""The compute type, and the loss scale that fp16 needs. Trained weights and moments are always fp32."""

from dataclasses import dataclass
from typing import Any

import torch

from llmfoundry.models.families import overflows_in_fp16
from llmfoundry.utils.exceptions import ConfigError

COMPUTE_DTYPES = {"fp32": torch.float32, "amp_bf16": torch.bfloat16, "amp_fp16": torch.float16, "fp8": torch.bfloat16}
"""Under `fp8`, all but the largest products of training are in bf16."""

FIRST_LOSS_SCALE = 2.0**16
LOWEST_LOSS_SCALE = 2.0**-4
STEPS_BEFORE_GROWTH = 2000


def choose_precision(setting: str, device: torch.device, is_planned: bool = False) -> str:
    """A GPU that is only planned for is taken to have bf16."""
    if is_planned:
        return "amp_bf16" if setting in ("auto", "amp") else setting
    if setting == "auto":
        return "amp_bf16" if _has_bf16(device) else "fp32" if device.type == "cpu" else "amp_fp16"
    if setting == "amp":
        return "amp_bf16" if _has_bf16(device) else "amp_fp16"
    if setting == "amp_bf16" and device.type != "cpu" and not _has_bf16(device):
        raise ConfigError("precision", "this GPU has no bf16 instructions. Use amp_fp16 or auto.")
    return setting


def precision_for_use(setting: str, device: torch.device, architecture: Any) -> str:
    """Training stops when fp16 overflows, but a model that is only used would write nonsense."""
    precision = choose_precision(setting, device)
    return "fp32" if precision == "amp_fp16" and overflows_in_fp16(architecture) else precision


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@dataclass
class LossScale:
    """The loss scale that keeps fp16 gradients in range. It halves on overflow, and doubles after many good steps."""

    value: float = FIRST_LOSS_SCALE
    good_steps: int = 0

    def lower(self) -> bool:
        """Halves the scale. Returns False once it is so low that the scale cannot be the cause of the overflow."""
        self.value, self.good_steps = self.value / 2, 0
        return self.value >= LOWEST_LOSS_SCALE

    def count_good_step(self) -> None:
        self.good_steps += 1
        if self.good_steps == STEPS_BEFORE_GROWTH:
            self.value, self.good_steps = self.value * 2, 0
