"""What runs have recorded that sets them apart: the settings that differ, and each one's best validation figure."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from llmfoundry.checkpoints.store import CHECKPOINTS
from llmfoundry.config.resume import flatten, is_under
from llmfoundry.runs.run import Run
from llmfoundry.utils.secrets import redact_settings

_NAMES_AND_DATES = "run_name", "save_folder", "tokenizer.chat_template_date"
# A run's config repeats these in each data set.
_REPEATED = {"max_seq_len": "max_seq_len", "shuffle_seed": "seed"}
_SET = "set"
_UNSET: tuple[object, ...] = None, False, [], {}


@dataclass(frozen=True)
class Best:
    label: str
    figure: str
    value: float
    step: int
    examples: int


def best_validation(run: Run) -> Best | None:
    """Returns the best value, on the first validation set, of the figure that `keep_best` would follow."""
    config = run.config()
    figure = config.judged_by
    lines = [line for line in run.metrics if line.get("eval") not in (None, config.test_label) and figure in line]
    if run.named.parent.name == CHECKPOINTS:
        lines = [line for line in lines if line["step"] <= run.step]
    if not lines:
        return None
    of_first = (line for line in lines if line["eval"] == lines[0]["eval"])
    best = (max if config.is_greater_better(figure) else min)(of_first, key=itemgetter(figure))
    return Best(best["eval"], figure, best[figure], best["step"], best["examples"])


def settings_of(run: Run) -> dict[str, Any]:
    settings = dict(flatten(run.config().model_dump(mode="json")))
    # `Run.config` has the precision for this machine.
    return redact_settings(settings | {"precision": run.report["plan"].get("precision")})


def differing(flat: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Takes each run's settings by its name. Returns for each key on which they differ its value in each run.

    A section that only some runs have, such as LoRA's, is one entry, apart from the keys on which those runs differ.
    """
    by_key = {key: {name: _value(flat[name], key) for name in flat} for each in flat.values() for key in each}
    optional = tuple(f"{key}." for key, values in by_key.items() if _SET in values.values())

    def differs(key: str) -> bool:
        values = [by_key[key][name] for name in flat if key in flat[name] or not key.startswith(optional)]
        # A processor's own default may be true.
        is_unset = all(each in _UNSET for each in values) and not is_under(key, "processor.kwargs")
        return any(each != values[0] for each in values) and not is_unset

    shown = (key for key in by_key if key not in _NAMES_AND_DATES and not _repeats_another(key, by_key))
    return {key: by_key[key] for key in shown if differs(key)}


def _value(settings: Mapping[str, Any], key: str) -> Any:
    return settings[key] if key in settings else _SET if any(is_under(each, key) for each in settings) else None


def _repeats_another(key: str, by_key: Mapping[str, Mapping[str, Any]]) -> bool:
    """Whether this key of a data set only follows a key of the run, or that of the training data."""
    loader, is_of_data, name = key.partition(".dataset.")
    if not is_of_data:
        return False
    source = _REPEATED.get(name.rpartition(".")[2]) or (
        "" if loader == "train_loader" else f"train_loader.dataset.{name}"
    )
    return bool(source) and all(value in (None, by_key.get(source, {}).get(run)) for run, value in by_key[key].items())
