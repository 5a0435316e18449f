"""Tracks the first validation set, which decides the best checkpoint. Losses on different sets are never compared."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmfoundry.checkpoints.store import Checkpoint
from llmfoundry.data.finetuning.loader import ExampleSet

_LABEL, _EXAMPLES, _DIGEST = "validation set label", "validation set examples", "validation set digest"


def describe_validation_set(sets_by_label: Mapping[str, ExampleSet]) -> dict[str, Any]:
    """Returns the label, size and digest of the first validation set, which a checkpoint stores among its settings."""
    for label, examples in sets_by_label.items():
        return {_LABEL: label, _EXAMPLES: len(examples), _DIGEST: examples.digest()}
    return {}


def forget_best_of_other_set(checkpoint: Checkpoint, now: Mapping[str, Any]) -> tuple[Checkpoint, list[str]]:
    """Resets the checkpoint's best loss if the validation set has changed. Returns the checkpoint and any warning."""
    state = checkpoint.state
    if state.best_eval_loss is None or _is_same_set(checkpoint, now):
        return checkpoint, []
    first_step = state.clock.steps + 1
    state = replace(state, best_eval_loss=None, evaluations_since_best=0, first_comparable_step=first_step)
    warning = (
        "The validation set differs from the checkpoint's, so its losses are not compared with the earlier ones. "
        f"The best checkpoint is chosen anew from step {first_step}."
    )
    return replace(checkpoint, state=state), [warning]


def _is_same_set(checkpoint: Checkpoint, now: Mapping[str, Any]) -> bool:
    if _DIGEST in checkpoint.settings or _DIGEST not in now:
        return checkpoint.settings.get(_DIGEST) == now.get(_DIGEST)
    # The first release stored no digest. Its metrics have the label and the size of the set.
    return checkpoint.state.metrics.get(f"{now[_LABEL]}/examples") == now[_EXAMPLES]
