"""Knowledge distillation (Hinton et al. 2015): learning a frozen teacher's distribution at each labelled token.

On-policy, those are the tokens that the student has sampled (Agarwal et al. 2024). No gradient goes through sampling.
"""

import math
from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from llmfoundry.config.schema.objective import DistillConfig
from llmfoundry.data.batch.steps import BatchSize, Example, Step
from llmfoundry.objectives.objective import Batch, LabelLogits, LabelScores, Objective, Policy
from llmfoundry.objectives.rl.rollouts import SamplingObjective, as_examples

# This loss holds about this many tensors of the size of a slice's logits. The supervised loss holds one.
_COPIES_OF_THE_LOGITS = 8


def _kl(one: Tensor, other: Tensor) -> Tensor:
    """Both are log-probabilities, [labels, vocabulary]. The expectation is under the first."""
    return F.kl_div(other, one, reduction="none", log_target=True).sum(1)


def _jensen_shannon(student: Tensor, teacher: Tensor) -> Tensor:
    mixture = torch.logaddexp(student, teacher) - math.log(2)
    return (_kl(student, mixture) + _kl(teacher, mixture)) / 2


_DIVERGENCES = {
    "forward_kl": lambda student, teacher: _kl(teacher, student),
    "reverse_kl": _kl,
    "jensen_shannon": _jensen_shannon,
}


class Distillation(Objective):
    settings: DistillConfig

    def loss(self, scores: LabelScores, batch: Batch) -> dict[str, Tensor]:
        student, teacher = scores.logits(), self.teacher(batch).logits()
        count = math.ceil(len(student.states) / max(1, student.labels_per_slice // _COPIES_OF_THE_LOGITS))
        columns = (
            each.tensor_split(count) for each in (student.states, teacher.states, student.targets, student.weights)
        )
        # Each slice's logits are computed again in backward, so that neither model's are kept.
        sums_of_slice = partial(checkpoint, partial(self._sums_of_slice, student, teacher), use_reentrant=False)
        cross_entropy, divergence, correct = student.add_up(torch.stack([*map(sums_of_slice, *columns)]).sum(0))
        alpha, temperature = self.settings.alpha, self.settings.temperature
        return {
            "loss": (1 - alpha) * cross_entropy + alpha * temperature**2 * divergence,
            "cross_entropy": cross_entropy.detach(),
            "kl_divergence": divergence.detach(),
            "token_accuracy": correct.detach(),
        }

    def _sums_of_slice(
        self,
        student: LabelLogits,
        teacher: LabelLogits,
        student_states: Tensor,
        teacher_states: Tensor,
        targets: Tensor,
        weights: Tensor,
    ) -> Tensor:
        logits, teacher_logits = student.to_logits(student_states), teacher.to_logits(teacher_states)
        # Either model may pad its vocabulary with rows that no token has.
        size = min(logits.shape[1], teacher_logits.shape[1])
        ours, theirs = (
            (each[:, :size] / self.settings.temperature).log_softmax(1) for each in (logits, teacher_logits)
        )
        divergences = _DIVERGENCES[self.settings.divergence](ours, theirs)
        losses = F.cross_entropy(logits, targets, reduction="none")
        # A token that the student has sampled is no right answer.
        right = theirs.argmax(1) if self.settings.on_policy else targets
        return (torch.stack([losses, divergences, logits.argmax(1) == right]) * weights).sum(1)


class OnPolicyDistillation(SamplingObjective, Distillation):
    """A token's loss is over the whole vocabulary, so it needs no weight for the sampler that chose the token."""

    def prepare(self, step: Step, policy: Policy) -> list[Example]:
        groups = zip(step.examples, self.sample(step, policy), strict=True)
        return [each for prompt, group in groups for each in as_examples(prompt, [each.sequence for each in group])]

    def loss(self, scores: LabelScores, batch: Batch) -> dict[str, Tensor]:
        sums = super().loss(scores, batch)
        return {
            "loss": sums["loss"],
            "kl_divergence": sums["kl_divergence"],
            "teacher_agreement": sums["token_accuracy"],
            "sampled_tokens": (scores.lengths() * scores.weights()).sum(),
        }

    def metrics(self, sums: Mapping[str, float], size: BatchSize) -> dict[str, float]:
        """The size may be that of the prompts alone."""
        return {name: total / sums["sampled_tokens"] for name, total in sums.items() if name != "sampled_tokens"}


def build(settings: DistillConfig, max_seq_len: int | None) -> Distillation:
    return (OnPolicyDistillation if settings.on_policy else Distillation)(settings, max_seq_len)
