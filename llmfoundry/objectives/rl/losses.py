"""The policy-gradient losses, as functions of each sampled token's log-probability."""

from collections.abc import Mapping

import torch
from torch import Tensor

from llmfoundry.config.schema.objective import GRPOConfig
from llmfoundry.config.schema.sampling import SamplingKeys

# No ratio counts for more than e to this power, so that one token cannot make a step overflow, even in fp16.
_LARGEST_LOG_RATIO = 10.0


def policy_loss(
    log_probs: Tensor, lengths: Tensor, extras: Mapping[str, Tensor], settings: GRPOConfig
) -> dict[str, Tensor]:
    """Returns the sums of a micro-batch. `log_probs` has the tokens of one reply after those of another.

    `extras` has each reply's `advantage`, and the `share` of the step's loss that each of its tokens has. For each
    token it may have the log-probability of the `old` model that was sampled, of the `sampler` and of the `reference`.
    """
    replies = torch.repeat_interleave(lengths.long(), output_size=len(log_probs))
    # A dry run and an empty micro-batch have no extras, and their loss counts for nothing.
    advantages, shares = (extras.get(name, lengths)[replies] for name in ("advantage", "share"))
    old = extras.get("old", log_probs.detach())
    log_ratios = log_probs - old
    ratios = of_tokens = _ratios(log_ratios)
    if settings.importance_sampling_level == "sequence":
        ratios = _ratios(torch.zeros_like(lengths).index_add(0, replies, log_ratios) / lengths)[replies]

    if settings.loss_type == "cispo":
        is_clipped = ratios > settings.highest_ratio
        losses = -ratios.detach().clamp(max=settings.highest_ratio) * advantages * log_probs
    else:
        clipped = ratios.clamp(1 - settings.epsilon, settings.highest_ratio)
        is_clipped = clipped * advantages < ratios * advantages
        losses = -torch.where(is_clipped, clipped, ratios) * advantages
    sums = {"scored_tokens": lengths.sum(), "clip_ratio": is_clipped.sum().float()}

    if settings.sampler:
        sampler = extras.get("sampler", old)
        losses = losses * importance_weights(old, sampler, settings)
        sums["sampler_gap"] = (old - sampler).abs().sum()
    if settings.beta:
        gaps = (extras.get("reference", old) - log_probs).clamp(max=_LARGEST_LOG_RATIO)
        divergences = of_tokens * (gaps.expm1() - gaps)
        losses = losses + settings.beta * divergences
        sums["kl"] = divergences.detach().sum()
    return {"loss": (losses * shares).sum(), **sums}


def importance_weights(old: Tensor, sampler: Tensor, settings: SamplingKeys) -> Tensor:
    """Corrects each token's loss for a sampler whose probabilities are not quite the model's."""
    assert settings.sampler
    return (old - sampler).exp().clamp(max=settings.sampler.max_importance_weight)


def _ratios(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(max=_LARGEST_LOG_RATIO).exp()
