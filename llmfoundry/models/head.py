"""Cross-entropy through the output head, a slice of labels at a time, so that full logits never exist."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# A slice's fp32 logits take 4 bytes per label and vocabulary entry.
LABELS_PER_SLICE = {"cuda": 2048, "cpu": 256, "mps": 256}


def head_loss(head: torch.nn.Module, hidden: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted sum of the labels' losses, and in evaluation that of the labels predicted right."""
    size = LABELS_PER_SLICE[hidden.device.type]
    if head.training and torch.is_grad_enabled() and type(head) is torch.nn.Linear and head.bias is None:
        return _LinearCrossEntropy.apply(hidden, head.weight, targets, weights, size), weights.new_zeros(())
    slices = zip(hidden.split(size), targets.split(size), weights.split(size), strict=True)
    sums = sum(checkpoint(_through_module, head, *each, use_reentrant=False) for each in slices)
    return sums[0], sums[1].detach()  # type: ignore[index]


def _through_module(head: torch.nn.Module, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    logits = head(hidden).float()
    losses = F.cross_entropy(logits, targets, reduction="none")
    return (torch.stack([losses, logits.argmax(-1) == targets]) * weights).sum(1)


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes each slice's gradient while its logits are at hand, where checkpointing would compute them twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, weights: Tensor, size: int) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        matrix = weight.to(dtype)  # [vocabulary, width]
        loss = weights.new_zeros(())
        hidden_grad = torch.empty_like(hidden, dtype=torch.float32)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            inputs, wanted, counts = hidden[rows].to(dtype), targets[rows, None], weights[rows, None]
            log_probabilities = (inputs @ matrix.T).log_softmax(-1, dtype=torch.float32)
            loss -= (log_probabilities.gather(1, wanted) * counts).sum()
            logits_grad = log_probabilities.exp_().mul_(counts).scatter_add_(1, wanted, -counts).to(dtype)
            hidden_grad[rows] = logits_grad @ matrix
            if weight_grad is not None:
                weight_grad += logits_grad.T @ inputs
        ctx.save_for_backward(hidden_grad, weight_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # `scale` carries the fp16 loss scale, so it is applied in fp32.
        hidden_grad, weight_grad = ctx.saved_tensors
        return hidden_grad * scale, None if weight_grad is None else weight_grad * scale, None, None, None
