"""The user's own losses: a `token_loss`, or a subclass of `Objective` with its settings.

Their results are checked at each call. An error is held back until every rank has finished its pass.
"""

import inspect
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import pydantic
import torch
from torch import Tensor

from llmfoundry.config.errors import validated
from llmfoundry.config.schema.objective import CustomConfig, LoadedConfig, LoadedPreferenceConfig
from llmfoundry.config.schema.section import Section
from llmfoundry.config.user_code import UserCode, defined_at, misfit_of, postponing_errors
from llmfoundry.data.batch.steps import BatchSize, Example, Step
from llmfoundry.data.chat.encoding import RowEncoder
from llmfoundry.data.encoder import EncodedRow, Encoder
from llmfoundry.data.rows.preferences import kind_of
from llmfoundry.models.fused.head import TokenLoss
from llmfoundry.objectives.objective import Batch, LabelScores, Objective, Policy
from llmfoundry.objectives.pairs import PreferencePairEncoder
from llmfoundry.objectives.preference import PreferenceObjective
from llmfoundry.utils.exceptions import ConfigError, raise_together


def checked_token_loss(code: UserCode) -> TokenLoss:
    function = code.load_function("log_probs")

    def token_loss(log_probs: Tensor) -> Tensor:
        with code.calling():
            losses = function(log_probs)
        if not isinstance(losses, Tensor) or losses.shape != log_probs.shape:
            wanted = f"a loss for each token, in a tensor of shape {list(log_probs.shape)}"
            raise code.error(f"returned {_describe(losses)}. The function{defined_at(function)} must return {wanted}.")
        if log_probs.requires_grad and not losses.requires_grad:
            raise code.error("returned losses without a gradient. Compute them from log_probs, with torch.")
        return losses

    return token_loss


def loaded(written: CustomConfig) -> LoadedConfig:
    """Loads the class, and returns its settings checked, and with their defaults."""
    code = written.name
    found = code.load_class(Objective)  # type: ignore[type-abstract]
    if missing := sorted(found.__abstractmethods__):
        raise ConfigError(code.key, f"{code.name} must define {' and '.join(missing)}.")
    if misfit := misfit_of(found):
        advice = "Declare each setting in the class, as in `gamma: float = 2.0`."
        raise ConfigError(code.key, f"{code.name} is made without arguments, but {misfit} {advice}")
    section = LoadedPreferenceConfig if issubclass(found, PreferenceObjective) else LoadedConfig
    return section(name=code, **_own_settings(found, written).model_dump(mode="json"))


def build(settings: LoadedConfig, max_seq_len: int | None) -> Objective:
    found = settings.name.load()
    guarded = type(found.__name__, (_Guarded, found), {"__module__": found.__module__})
    given = {**dict(_own_settings(found, settings)), "settings": settings, "max_seq_len": max_seq_len}
    # The class's own __init__ may read its settings, and ours or a dataclass's would put defaults in their place.
    objective: Any = object.__new__(guarded)
    vars(objective).update(given)
    with settings.name.calling():
        objective.__init__()
    vars(objective).update(given, _names_of_sums={})
    return typing.cast(Objective, objective)


class _Guarded(Objective):
    """Stands before the user's class."""

    settings: LoadedConfig
    _names_of_sums: dict[bool, list[str]]
    """In training and in evaluation. Ranks add up their sums, so a rank without a result must give the same names."""

    def loss(self, scores: LabelScores, batch: Batch) -> dict[str, Tensor]:
        # The user's code is spared the empty micro-batches that keep ranks in step.
        if len(weights := scores.weights()):
            with postponing_errors(), self.settings.name.calling():
                sums = self._as_sums(super().loss(scores, batch), weights)
                if (known := self._names_of_sums.setdefault(scores.is_training, [*sums])) != [*sums]:
                    raise self.settings.name.error(f"returned {known} from loss, and later {[*sums]}. Keep them alike.")
                return sums
        zero = 0 * scores.cross_entropy()["loss"]
        return dict.fromkeys(self._names_of_sums.get(scores.is_training, ["loss"]), zero)

    def divisor(self, size: BatchSize) -> float:
        with self.settings.name.calling():
            divisor = float(super().divisor(size))
        if not divisor > 0:
            raise self.settings.name.error(f"returned {divisor} from divisor. It must be above 0.")
        return divisor

    def metrics(self, sums: Mapping[str, float], size: BatchSize) -> dict[str, float]:
        with postponing_errors(), self.settings.name.calling():
            figures = {name: float(value) for name, value in super().metrics(sums, size).items()}
            return {"loss": sums["loss"] / self.divisor(size), **figures}
        return Objective.metrics(self, sums, size)

    def prepare(self, step: Step, policy: Policy) -> list[Example]:
        with self.settings.name.calling():
            return super().prepare(step, policy)

    def _as_sums(self, result: Any, weights: Tensor) -> dict[str, Tensor]:
        """Adds up what has a value for each sequence."""
        named = dict(result) if isinstance(result, Mapping) else {"loss": result}
        for name in ("loss", *named):
            if not isinstance(value := named.get(name), Tensor) or value.shape not in ((), weights.shape):
                found = f"returned {_describe(value)} as the {name} of {len(weights)} sequences"
                raise self.settings.name.error(f"{found}. It must be a tensor of one number for each, or of their sum.")
        if torch.is_grad_enabled() and not named["loss"].requires_grad:
            raise self.settings.name.error("returned a loss without a gradient. Compute it from scores, with torch.")
        return {name: (value * weights).sum() if value.ndim else value for name, value in named.items()}


class NotLoaded(Objective):
    """Stands in for the user's class where its loss is not needed, so that `generate` and `export` run none of it."""

    settings: CustomConfig

    def encoder(self, supervised: RowEncoder) -> Encoder:
        return _PairsOrSupervised(supervised)

    def loss(self, scores: LabelScores, batch: Batch) -> dict[str, Tensor]:
        raise AssertionError(f"{self.settings.name} was not loaded")


@dataclass(frozen=True)
class _PairsOrSupervised:
    supervised: RowEncoder

    def identity(self) -> list[Any]:
        return ["any rows", *self.supervised.identity()]

    def parse(self, row: object) -> Any:
        return self._encoder_of(row).parse(row)

    def __call__(self, row: object) -> EncodedRow:
        return self._encoder_of(row)(row)

    def _encoder_of(self, row: object) -> Encoder:
        is_pair = kind_of(row, self.supervised.config) == "pair"
        return PreferencePairEncoder(self.supervised) if is_pair else self.supervised


def _own_settings(found: type[Objective], written: CustomConfig) -> Section:
    """Checks the written keys against the class's annotated attributes, as a section of ours would be."""
    problems: list[ConfigError] = []
    with written.name.calling():
        fields: dict[str, Any] = {
            name: (kind, inspect.getattr_static(found, name, ...))
            for name, kind in typing.get_type_hints(found, include_extras=True).items()
            if _is_a_setting(name, kind)
        }
        section = pydantic.create_model(found.__name__, __base__=Section, **fields)
        root: Any = pydantic.create_model("Root", __base__=Section, objective=(section, ...))
        declared = f"{written.name.name} declares {', '.join(fields) or 'no setting'}"
        root.UNKNOWN_KEY = f"unknown key. {declared}. A setting needs its type, as in `gamma: float = 2.0`"
        checked = validated(root, {"objective": written.model_extra}, problems)
    raise_together(problems)
    return checked.objective  # type: ignore[union-attr]


def _is_a_setting(name: str, kind: Any) -> bool:
    is_ours = hasattr(Objective, name) or name in ("settings", "teacher", "max_seq_len")
    return not (is_ours or name.startswith("_") or ClassVar in (kind, typing.get_origin(kind)))


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return "nothing" if value is None else f"a {type(value).__name__}"
