"""Cross-entropy through the output head, a slice of labels at a time, so that full logits never exist."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from llmfoundry.models.families import FAMILIES
from llmfoundry.models.fused.matmul import compute_dtype, linear
from llmfoundry.models.lora.token_rows import frozen_part, logits_of_rows

# Larger slices than these are no faster.
LABELS_PER_SLICE = {"cuda": 2048, "cpu": 256, "mps": 256}
# On a CPU, this many logits go through all the steps of a loss while they are in the cache.
LOGITS_PER_PIECE = 2**19
_TOKENS_AT_A_TIME = 1024
# Autograd holds about this many tensors of the logits' size, where `loss_and_gradient` holds one.
_COPIES_UNDER_AUTOGRAD = 3
# The names that configs have for what a model does to its head's logits.
_CAPS = "final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"
_MULTIPLIERS = "logit_scale", "lm_head_multiplier", "output_multiplier"

TokenLoss = Callable[[Tensor], Tensor]
"""Turns each of some labels' log-probabilities into a loss, whatever the others are."""


def loss_and_gradient(
    logits: Tensor, targets: Tensor, weights: Tensor, cap: float | None, smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return each label's weighted loss, and the gradient of their sum. The logits may be overwritten."""
    if (count := _piece_count(logits)) > 1:
        losses = []
        for piece, wanted, shares in _pieces(count, logits, targets, weights):
            own_losses, gradient = loss_and_gradient(piece, wanted, shares, cap, smoothing)
            losses.append(own_losses)
            piece.copy_(gradient)
        return torch.cat(losses), logits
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
    return ((totals.log() - wanted) * weights)[:, 0], gradient


@dataclass
class SlicedHead:
    cap: float | None = None
    """The soft-cap of the logits, if the model has one."""

    scale: float = 1.0
    smoothing: float = 0.0
    bias: Tensor | None = None
    """What the model adds to the logits of a head that has no bias itself, as BART does. It is not trained."""

    score: Callable[..., tuple[Tensor, Tensor]] = loss_and_gradient
    is_fused: bool = True
    """Otherwise autograd takes the gradient of each slice."""

    labels_per_slice: int | None = None
    """This is set when there is too little memory for the device's usual slice size."""

    labels_per_slice_in_evaluation: int | None = None

    @classmethod
    def of(cls, architecture: Any) -> Self:
        return cls(logit_cap(architecture), logit_scale(architecture))

    def scaled(self, hidden: Tensor) -> Tensor:
        """Returns what the other methods take. A head whose logits are scaled has no bias, so its input is instead."""
        return hidden if self.scale == 1 else hidden * self.scale

    def slice_size(self, device: torch.device, is_training: bool) -> int:
        own = None if is_training else self.labels_per_slice_in_evaluation
        return own or self.labels_per_slice or LABELS_PER_SLICE[device.type]

    def __call__(
        self, head: torch.nn.Module, hidden: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted sum of the labels' losses and, in evaluation, the weighted count of correct labels."""
        if self._fuses(frozen_part(head)):
            return self._fused(head, hidden, targets, weights), weights.new_zeros(())
        count = self._slice_count(head, hidden)
        slices = _pieces(count, hidden, targets, weights)
        sums = sum(checkpoint(self._sums_of_slice, head, *each, use_reentrant=False) for each in slices)
        return sums[0], sums[1].detach()  # type: ignore[index]

    def token_losses(
        self, head: torch.nn.Module, hidden: Tensor, targets: Tensor, weights: Tensor, token_loss: TokenLoss
    ) -> Tensor:
        """Return the weighted sum of `token_loss`. It gets each label once and in order, perhaps a slice at a time."""
        if self._fuses(base := frozen_part(head)) and _is_trained(base):
            return self._fused(head, hidden, targets, weights, token_loss)
        return (token_loss(self.log_probs(head, hidden, targets)) * weights).sum()

    def log_probs(self, head: torch.nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return each label's log-probability, for a loss that weights the labels only once it has seen them all."""
        if self._fuses(base := frozen_part(head)) and not _is_trained(base):
            return -self._fused(head, hidden, targets, None)
        # The gradient of a trained head mixes the labels, so backward has to compute each slice's logits again.
        copies = _COPIES_UNDER_AUTOGRAD if torch.is_grad_enabled() or not hidden.is_cpu else 1
        count = min(len(hidden), copies * self._slice_count(head, hidden))
        slices = _pieces(count, hidden, targets)
        return -torch.cat([checkpoint(self._losses_of_slice, head, *each, use_reentrant=False) for each in slices])

    def losses_and_hits(self, head: torch.nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
        """For evaluation. Returns each label's loss, and whether it is the likeliest token, as [2, labels]."""
        slices = _pieces(self._slice_count(head, hidden), hidden, targets)
        return torch.cat([self._losses_and_hits_of_slice(head, *each) for each in slices], 1)

    def logits(self, head: torch.nn.Module, hidden: Tensor) -> Tensor:
        return self._capped(head(hidden))

    def _capped(self, logits: Tensor) -> Tensor:
        logits = logits if self.bias is None else logits + self.bias
        return (logits.float() / self.cap).tanh() * self.cap if self.cap else logits.float()

    def _logits_in_pieces(
        self, head: torch.nn.Module, hidden: Tensor, targets: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        logits = head(hidden)
        for piece, wanted in _pieces(1 if logits.requires_grad else _piece_count(logits), logits, targets):
            yield self._capped(piece), wanted

    def _fuses(self, head: torch.nn.Module) -> bool:
        return self.is_fused and head.training and torch.is_grad_enabled() and type(head) is torch.nn.Linear

    def _fused(
        self,
        head: torch.nn.Module,
        hidden: Tensor,
        targets: Tensor,
        weights: Tensor | None,
        token_loss: TokenLoss | None = None,
    ) -> Tensor:
        base, rows, count = frozen_part(head), logits_of_rows(head, hidden), self._slice_count(head, hidden)
        layer = base.weight, base.bias if self.bias is None else self.bias, *rows
        return _LinearCrossEntropy.apply(hidden, *layer, targets, weights, count, self, token_loss)

    def _slice_count(self, head: torch.nn.Module, hidden: Tensor) -> int:
        return math.ceil(len(hidden) / self.slice_size(hidden.device, head.training))

    def _sums_of_slice(self, head: torch.nn.Module, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        return (self._losses_and_hits_of_slice(head, hidden, targets) * weights).sum(1)

    def _losses_and_hits_of_slice(self, head: torch.nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
        pieces = []
        for logits, wanted in self._logits_in_pieces(head, hidden, targets):
            losses = F.cross_entropy(logits, wanted, reduction="none", label_smoothing=self.smoothing)
            pieces.append(torch.stack([losses, logits.argmax(-1) == wanted]))
        return torch.cat(pieces, 1)

    def _losses_of_slice(self, head: torch.nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
        pieces = self._logits_in_pieces(head, hidden, targets)
        return torch.cat([F.cross_entropy(logits, wanted, reduction="none") for logits, wanted in pieces])


def _pieces(count: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(each.tensor_split(count) for each in tensors), strict=True) if count > 1 else iter([tensors])


def _piece_count(logits: Tensor) -> int:
    if not logits.is_cpu or torch.compiler.is_compiling():
        return 1
    return math.ceil(len(logits) / max(1, LOGITS_PER_PIECE // logits.shape[1]))


def _is_trained(head: torch.nn.Module) -> bool:
    return any(each.requires_grad for each in head.parameters())


def _with_slopes(token_loss: TokenLoss, cross_entropies: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each label's weighted loss, and as [labels, 1] that loss's derivative by the label's cross-entropy."""
    with torch.enable_grad():
        losses = token_loss(-cross_entropies.requires_grad_()) * weights
        (slopes,) = torch.autograd.grad(losses.sum(), cross_entropies)
    return losses.detach(), slopes[:, None]


def _score_with_rows(
    head: SlicedHead, logits: Tensor, tokens: Tensor | None, own: Tensor, own_grad: Tensor, *labels: Any
) -> tuple[Tensor, Tensor]:
    """Scores a slice in which `own` replaces the logits of `tokens`. Their part of the gradient goes to `own_grad`."""
    if tokens is None:
        return head.score(logits, *labels)
    losses, gradient = head.score(logits.index_copy_(1, tokens, own.to(logits.dtype)), *labels)
    own_grad.copy_(gradient.index_select(1, tokens))
    return losses, gradient.index_fill_(1, tokens, 0)


def _add_weight_gradient(total: Tensor, logits_grad: Tensor, inputs: Tensor) -> None:
    if total.is_cpu:
        # Each part of the product is added while it is still in the processor's cache.
        for rows, columns in zip(total.split(_TOKENS_AT_A_TIME), logits_grad.split(_TOKENS_AT_A_TIME, 1), strict=True):
            rows += linear(columns.T, inputs.T)
    elif inputs.dtype == torch.float32:
        total.addmm_(logits_grad.T, inputs)
    else:
        total += logits_grad.T @ inputs


class _LinearCrossEntropy(torch.autograd.Function):
    """A fused linear layer and cross-entropy. Gradients are taken in forward, so no logits are computed twice.

    It returns the weighted sum of the losses. Without `weights` it returns each label's loss, and the layer must be
    frozen, because only the gradient of its inputs can be scaled for each label in backward.

    Under `token_loss`, a label's gradient is that of its cross-entropy times a slope. The slopes go on the narrow side
    of each product, in fp32, so that they cost no pass over the logits and cannot leave the range of fp16.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor | None,
        own: Tensor,
        targets: Tensor,
        weights: Tensor | None,
        count: int,
        head: SlicedHead,
        token_loss: TokenLoss | None,
    ) -> Tensor:
        dtype = compute_dtype(weight)
        matrix = weight.to(dtype)  # [vocabulary, width]
        is_summed, all_losses = weights is not None, []
        weights = torch.ones_like(targets, dtype=torch.float32) if weights is None else weights
        hidden_grad = torch.empty_like(hidden, dtype=torch.float32)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if bias is not None and bias.requires_grad else None
        own_grad = torch.empty_like(own, dtype=torch.float32)
        # Small slopes are scaled up, since fp16 would round them to zero.
        least_shrink = 1e-30 if token_loss else 1
        slices = _pieces(count, hidden.to(dtype), hidden_grad, targets, weights, own, own_grad)
        for inputs, inputs_grad, wanted, label_weights, rows, rows_grad in slices:
            shares = torch.ones_like(label_weights) if token_loss else label_weights
            labels = wanted, shares, head.cap, head.smoothing
            losses, logits_grad = _score_with_rows(head, linear(inputs, matrix, bias), tokens, rows, rows_grad, *labels)
            inputs_grad.copy_(linear(logits_grad, matrix.T))
            if token_loss:
                losses, slopes = _with_slopes(token_loss, losses, label_weights)
                inputs_grad *= slopes
                rows_grad *= slopes
                inputs = inputs * slopes
            all_losses.append(losses)
            if bias_grad is not None:
                bias_grad += (logits_grad * slopes if token_loss else logits_grad).sum(0, dtype=torch.float32)
            if weight_grad is not None and dtype != torch.float16:
                _add_weight_gradient(weight_grad, logits_grad, inputs.to(dtype))
            elif weight_grad is not None:
                # Summed over the slice, the product could pass the largest fp16 number. No loss scale would mend that.
                shrink = ((inputs.abs() * shares[:, None]).sum(0).amax() / 2**15).clamp_(min=least_shrink)
                weight_grad.addcmul_(logits_grad.T @ (inputs / shrink).to(dtype), shrink)
            del logits_grad
        ctx.gradients = hidden_grad, weight_grad, bias_grad, None, own_grad if ctx.needs_input_grad[4] else None
        return reduce(torch.add, map(torch.sum, all_losses)) if is_summed else torch.cat(all_losses)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # `scale` carries the fp16 loss scale, so it is applied in fp32.
        gradients = vars(ctx).pop("gradients")
        return *(None if each is None else each.mul_(scale[..., None]) for each in gradients), *[None] * 5


def logit_cap(architecture: Any) -> float | None:
    if (family := FAMILIES.get(architecture.model_type)) and family.ignores_logit_cap:
        return None
    return next(filter(None, (getattr(architecture.get_text_config(), name, None) for name in _CAPS)), None)


def logit_scale(architecture: Any) -> float:
    """Return what the logits are multiplied by, before any soft-cap."""
    text = architecture.get_text_config()
    multiplier = next(filter(None, (getattr(text, name, None) for name in _MULTIPLIERS)), 1.0)
    return multiplier / (getattr(text, "logits_scaling", None) or 1.0)


@contextmanager
def intercepting(head: torch.nn.Module) -> Iterator[list[Tensor]]:
    """Collect the head's inputs during a model's own forward, and leave it only one token to compute logits for."""
    inputs: list[Tensor] = []

    def keep(module: torch.nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        inputs.append(arguments[0])
        return arguments[0][:1, :1]

    with head.register_forward_pre_hook(keep):
        yield inputs
