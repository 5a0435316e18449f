"""Cross-entropy through the output head, a slice of labels at a time, so that full logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Larger slices than these are no faster.
LABELS_PER_SLICE = {"cuda": 2048, "cpu": 512, "mps": 256}


def loss_and_gradient(
    logits: Tensor, targets: Tensor, weights: Tensor, cap: float | None, smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The summed loss, and its gradient for the logits. Works in their own memory where they are fp32."""
    values, targets, weights = logits.float(), targets[:, None], weights[:, None]
    if cap:
        slope = 1 - values.div_(cap).tanh_().square()
        values *= cap
    wanted = values.sub_(values.amax(1, keepdim=True)).gather(1, targets)
    if smoothing:
        wanted = wanted.lerp(values.mean(1, keepdim=True), smoothing)
    totals = values.exp_().sum(1, keepdim=True)
    gradient = values.mul_(weights / totals)
    if smoothing:
        gradient -= smoothing / values.shape[1] * weights
    at_targets = gradient.gather(1, targets) + (smoothing - 1) * weights
    if cap:
        gradient, at_targets = gradient.mul_(slope), at_targets * slope.gather(1, targets)
    # The scatter comes last, so that a compiled kernel need not write out any fp32 values.
    gradient = gradient.to(logits.dtype).scatter_(1, targets, at_targets.to(logits.dtype))
    return ((totals.log() - wanted) * weights).sum(), gradient


@dataclass
class SlicedHead:
    cap: float | None = None
    """Soft-caps the logits."""

    smoothing: float = 0.0
    score: Callable[..., tuple[Tensor, Tensor]] = loss_and_gradient
    labels_per_slice: int | None = None
    """Set where memory is too short for the device's usual number."""

    labels_per_slice_in_evaluation: int | None = None

    def slice_size(self, device: torch.device, is_training: bool) -> int:
        own = None if is_training else self.labels_per_slice_in_evaluation
        return own or self.labels_per_slice or LABELS_PER_SLICE[device.type]

    def __call__(
        self, head: torch.nn.Module, hidden: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum of the labels' losses, and in evaluation that of the labels predicted right."""
        count = -(-len(hidden) // self.slice_size(hidden.device, head.training))
        if head.training and torch.is_grad_enabled() and type(head) is torch.nn.Linear:
            loss = _LinearCrossEntropy.apply(hidden, head.weight, head.bias, targets, weights, count, self)
            return loss, weights.new_zeros(())
        slices = zip(*(each.tensor_split(count) for each in (hidden, targets, weights)), strict=True)
        sums = sum(checkpoint(self._through_module, head, *each, use_reentrant=False) for each in slices)
        return sums[0], sums[1].detach()  # type: ignore[index]

    def _through_module(self, head: torch.nn.Module, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        logits = head(hidden).float()
        logits = (logits / self.cap).tanh() * self.cap if self.cap else logits
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=self.smoothing)
        return (torch.stack([losses, logits.argmax(-1) == targets]) * weights).sum(1)


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes each slice's gradient while its logits are at hand, where checkpointing would compute them twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        count: int,
        head: SlicedHead,
    ) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        matrix = weight.to(dtype)  # [vocabulary, width]
        loss = weights.new_zeros(())
        hidden_grad = torch.empty_like(hidden, dtype=torch.float32)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if bias is not None and bias.requires_grad else None
        slices = (each.tensor_split(count) for each in (hidden.to(dtype), hidden_grad, targets, weights))
        for inputs, inputs_grad, *labels in zip(*slices, strict=True):
            slice_loss, logits_grad = head.score(F.linear(inputs, matrix, bias), *labels, head.cap, head.smoothing)
            loss += slice_loss
            if bias_grad is not None:
                bias_grad += logits_grad.sum(0, dtype=torch.float32)
            inputs_grad.copy_(logits_grad @ matrix)
            if weight_grad is not None and dtype == torch.float32:
                weight_grad.addmm_(logits_grad.T, inputs)
            elif weight_grad is not None and dtype == torch.bfloat16:
                weight_grad += logits_grad.T @ inputs
            elif weight_grad is not None:
                # Summed over the slice, the product could pass the largest fp16 number. No loss scale would mend that.
                shrink = ((inputs.abs() * labels[1][:, None]).sum(0).amax() / 2**15).clamp_(min=1)
                weight_grad.addcmul_(logits_grad.T @ (inputs / shrink), shrink)
            del logits_grad
        ctx.gradients = hidden_grad, weight_grad, bias_grad
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # `scale` carries the fp16 loss scale, so it is applied in fp32.
        gradients = vars(ctx).pop("gradients")
        return *(None if each is None else each.mul_(scale) for each in gradients), None, None, None, None
