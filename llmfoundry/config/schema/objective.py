"""The `objective` section: what text generation optimizes. Each objective has a class of its own for its keys.

They are here, and not beside their losses in `objectives/`, so that a config is checked without importing torch. To add
an objective, write its class and list it in `_Listed`. Nothing else needs its name.
"""

import typing
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from llmfoundry.config.resume import BendsCurve, Digested, Fixed
from llmfoundry.config.schema.model import ModelConfig
from llmfoundry.config.schema.sampling import Functions, SamplingKeys, Temperature
from llmfoundry.config.schema.section import AnyCase, Count, Name, NonNegative, Positive, Section
from llmfoundry.config.user_code import UserCode

OBJECTIVE_FOR_ROWS = {"supervised": "sft", "pair": "dpo", "rated": "kto"}
"""The objective of a run that names none, by the kind of its rows."""

# Beyond these bounds, a loss overflows in fp32 at the first step.
_Scale = Annotated[Positive, Field(ge=1e-6, le=1e6)]
_Weight = Annotated[NonNegative, Field(le=1e6)]


def _as_scaling(written: Any) -> Any:
    """TRL also takes true and false."""
    return ("group" if written else "none") if isinstance(written, bool) else written


class FrozenModelConfig(Section):
    """A second model that is never trained: a reference or a teacher. The section may be written as just its name."""

    pretrained_model_name_or_path: Digested[Name]
    """A causal language model on the Hub or in a folder. Its tokenizer must give the same ids as the run's."""

    revision: Digested[Name | None] = None
    """The branch, tag or commit on the Hub."""

    trust_remote_code: Digested[bool] = False
    """Whether to run code that comes with the model."""

    load_in_4bit: Fixed[bool] = False
    """Whether to hold its weights in 4 bits, which saves memory."""

    load_in_8bit: Fixed[bool] = False
    """Whether to hold its weights in 8 bits, which saves less memory and changes them less."""

    @model_validator(mode="before")
    @classmethod
    def _take_a_name_alone(cls, written: Any) -> Any:
        return {"pretrained_model_name_or_path": written} if isinstance(written, str) else written

    @property
    def as_model(self) -> ModelConfig:
        # This skips validation, which would require an adapter beside quantized weights.
        return ModelConfig.model_construct(**dict(self))


class ObjectiveConfig(Section):
    """The base class of an objective's settings, with the facts about it that the checks before a run need."""

    CODE: ClassVar[str]
    """The subclass of `Objective` that takes these settings, as `module:name`."""

    is_supervised: ClassVar[bool] = False
    """Whether it is `sft`. Other tasks, ONNX Runtime, NEFTune and a router's loss need that."""

    learns_preferences: ClassVar[bool] = False
    """Whether it scores whole replies, and so neither reads chunks nor trains prompts."""

    reads_ratings: ClassVar[bool] = False
    """Whether a row's `label` is a rating of its reply."""

    has_teacher: ClassVar[bool] = False
    """Whether its frozen model stays in memory and reads every micro-batch. Otherwise that model is a reference."""

    name: str
    """Chooses the objective. If it is left out, the commonest kind among the first training rows decides."""

    @property
    def frozen_models(self) -> dict[str, FrozenModelConfig]:
        """The teacher or the named reference, if there is one, by its key in the file."""
        return {f"objective.{key}": value for key, value in self if isinstance(value, FrozenModelConfig)}

    @property
    def samples_replies(self) -> bool:
        """Whether it trains on the model's own replies. It then has the `SamplingKeys`."""
        return False

    @property
    def improves_on_its_start(self) -> bool:
        """Whether the weights that the run starts from, and not the model before those, are the base to beat."""
        return self.learns_preferences or self.samples_replies

    @property
    def rewards(self) -> list[UserCode]:
        return []

    def default_lr(self, has_adapter: bool) -> float:
        if self.learns_preferences:
            return 1e-5 if has_adapter else 1e-6
        return 2e-4 if has_adapter else 2e-5


class _PreferenceConfig(ObjectiveConfig):
    learns_preferences = True


class SFTConfig(ObjectiveConfig):
    """Supervised finetuning, which imitates the replies."""

    CODE = "llmfoundry.objectives.supervised:Supervised"
    is_supervised = True

    name: Fixed[Literal["sft"]] = "sft"
    token_loss: Digested[UserCode | None] = None
    """A function, as `path/to/file.py:name` or `module:name`, that takes the labelled tokens' `log_probs` and returns a
    loss for each. By default that is `-log_probs`, which evaluation always uses."""


class DPOConfig(_PreferenceConfig):
    """Direct preference optimization, which raises a chosen reply above a rejected one, relative to a reference."""

    CODE = "llmfoundry.objectives.pairs:DPO"

    name: Fixed[Literal["dpo"]]
    beta: BendsCurve[_Scale] = 0.1
    """Scales the log-ratios of the model to the reference. A larger value keeps the model closer to the reference."""

    loss: BendsCurve[Annotated[Literal["sigmoid", "ipo"], AnyCase]] = "sigmoid"
    """DPO's own loss, or IPO's, which aims at a fixed margin for each token."""

    label_smoothing: BendsCurve[Annotated[NonNegative, Field(lt=0.5)]] = 0.0
    """The share of pairs that are taken to be ranked wrongly. It is only for the sigmoid loss."""

    sft_weight: BendsCurve[_Weight] = 0.0
    """The weight of the chosen reply's supervised loss, which is added."""

    reference: FrozenModelConfig | None = None
    """Another model to use as the reference. By default it is the run's own model, as it was before step 1."""

    @model_validator(mode="after")
    def _smooths_only_the_sigmoid_loss(self) -> Self:
        if self.loss == "ipo" and self.label_smoothing:
            raise ValueError("label_smoothing is for the sigmoid loss, not for ipo")
        return self


class SimPOConfig(_PreferenceConfig):
    """Simple preference optimization, which learns from pairs without a reference."""

    CODE = "llmfoundry.objectives.pairs:SimPO"

    name: Fixed[Literal["simpo"]]
    beta: BendsCurve[_Scale] = 2.0
    """A reply's reward is this times its mean log-probability per token."""

    gamma: BendsCurve[_Weight] = 0.5
    """The margin by which the chosen reply's reward should exceed the rejected one's."""

    sft_weight: BendsCurve[_Weight] = 0.0
    """The weight of the chosen reply's supervised loss, which is added."""


class ORPOConfig(_PreferenceConfig):
    """Odds ratio preference optimization, which imitates the chosen reply and lowers the rejected one's odds."""

    CODE = "llmfoundry.objectives.pairs:ORPO"

    name: Fixed[Literal["orpo"]]
    beta: BendsCurve[_Scale] = 0.1
    """The weight of the odds ratio's term, beside the supervised loss."""


class KTOConfig(_PreferenceConfig):
    """Kahneman-Tversky optimization, which learns from single replies that are rated good or bad."""

    CODE = "llmfoundry.objectives.kto:KTO"
    reads_ratings = True

    name: Fixed[Literal["kto"]]
    beta: BendsCurve[_Scale] = 0.1
    """Scales the log-ratios of the model to the reference. A larger value keeps the model closer to the reference."""

    desirable_weight: BendsCurve[_Scale] = 1.0
    """The weight of a good reply's loss. Raise it if good replies are the rarer ones."""

    undesirable_weight: BendsCurve[_Scale] = 1.0
    """The weight of a bad reply's loss. Raise it if bad replies are the rarer ones."""

    reference: FrozenModelConfig | None = None
    """Another model to use as the reference. By default it is the run's own model, as it was before step 1."""


class DistillConfig(ObjectiveConfig, SamplingKeys):
    """Knowledge distillation, which learns a teacher's distribution at each labelled token."""

    CODE = "llmfoundry.objectives.distillation:build"
    has_teacher = True

    name: Fixed[Literal["distill"]]
    teacher: FrozenModelConfig
    """The model to learn from. It stays in memory, and reads the same micro-batches."""

    alpha: BendsCurve[Annotated[NonNegative, Field(le=1)]] = 0.5
    """The weight of the divergence from the teacher. The rest of the weight is on the supervised loss. With
    `on_policy` it is 1."""

    divergence: BendsCurve[Annotated[Literal["forward_kl", "reverse_kl", "jensen_shannon"], AnyCase]] = "forward_kl"
    """How the two distributions are compared. With `on_policy` the default is `reverse_kl`, under which the student
    keeps to what the teacher finds likely, and need not cover all of it."""

    temperature: BendsCurve[Temperature] = 1.0
    """Divides both models' logits before their distributions are compared. On-policy, the student samples at it."""

    on_policy: Fixed[bool] = False
    """Whether the student samples the replies, which the teacher then scores. The keys for sampling need this."""

    @model_validator(mode="after")
    def _with_defaults_on_policy(self) -> Self:
        if not self.on_policy:
            return self
        defaults = {"alpha": 1.0, "divergence": "reverse_kl"}
        settings = self.with_changes({key: defaults[key] for key in defaults.keys() - self.model_fields_set})
        if settings.alpha != 1:
            raise ValueError("with on_policy there is no written reply for a supervised loss. Remove alpha")
        return settings

    @property
    def samples_replies(self) -> bool:
        return self.on_policy


class GRPOConfig(ObjectiveConfig, SamplingKeys):
    """Group relative policy optimization, which samples replies to each prompt and raises those with higher rewards."""

    CODE = "llmfoundry.objectives.rl.grpo:GRPO"
    # A row's `label` is one more column for the rewards.
    reads_ratings = True

    name: Fixed[Literal["grpo"]]
    reward_funcs: BendsCurve[Annotated[Functions, Field(min_length=1)]]
    """The scorers that give each reply its reward: built-in ones, functions as `path/to/file.py:name` or
    `module:name`, or sequence classifiers on the hub or in a folder, with `#label` if they have several."""

    reward_weights: BendsCurve[list[Annotated[float, Field(ge=-1e6, le=1e6)]] | None] = None
    """What each scorer is multiplied by in the reward. By default that is 1."""

    num_generations: BendsCurve[Annotated[Count, Field(ge=2)]] = 8
    """How many replies are sampled for each prompt, and compared with each other."""

    loss_type: BendsCurve[Annotated[Literal["dapo", "grpo", "dr_grpo", "cispo"], AnyCase]] = "dapo"
    """How the tokens' losses are clipped and averaged."""

    importance_sampling_level: BendsCurve[Annotated[Literal["token", "sequence"], AnyCase]] = "token"
    """Whether each token has its own ratio to the model that was sampled, or each reply has one, as in GSPO."""

    scale_rewards: BendsCurve[Annotated[Literal["group", "batch", "none"], AnyCase, BeforeValidator(_as_scaling)]] = (
        "group"
    )
    """Whose standard deviation an advantage is divided by."""

    beta: BendsCurve[_Weight] = 0.0
    """The weight of the divergence from the model as it was before step 1."""

    epsilon: BendsCurve[Annotated[Positive, Field(le=1)]] = 0.2
    """A ratio is clipped this far below 1."""

    epsilon_high: BendsCurve[_Scale | None] = None
    """A ratio is clipped this far above 1, by default as far as `epsilon`. For `cispo` it is the highest ratio itself,
    by default 5."""

    num_iterations: Fixed[Count] = 1
    """How many steps train on each batch of sampled replies."""

    mask_truncated_completions: BendsCurve[bool] = False
    """Whether the replies that were cut off are left out of the loss."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward_funcs):
            counts = f"{len(self.reward_weights)} for {len(self.reward_funcs)}"
            raise ValueError(f"reward_weights needs a weight for each of reward_funcs, and has {counts}")
        if self.highest_ratio < 1:
            raise ValueError("for cispo, epsilon_high is the highest ratio, and must be 1 or more. Remove it to get 5")
        return self

    @property
    def samples_replies(self) -> bool:
        return True

    @property
    def rewards(self) -> list[UserCode]:
        return self.reward_funcs

    @property
    def highest_ratio(self) -> float:
        if self.loss_type == "cispo":
            return self.epsilon_high or 5.0
        return 1 + (self.epsilon_high or self.epsilon)

    def default_lr(self, has_adapter: bool) -> float:
        return 5e-5 if has_adapter else 1e-6


class CustomConfig(ObjectiveConfig):
    """An objective of your own: a subclass of `llmfoundry.Objective` as `path/to/file.py:name` or `module:name`.

    Its other keys are the settings that the class declares. A resumed run warns if they or the class have changed.
    """

    model_config = ConfigDict(extra="allow")

    CODE = "llmfoundry.objectives.custom:NotLoaded"
    # Only the class could say that it does not.
    reads_ratings = True

    name: Fixed[Annotated[UserCode, Field(json_schema_extra={"pattern": ":"})]]
    """The class."""


class LoadedConfig(CustomConfig):
    """The same once the class has been loaded, which needs torch, and has checked its settings."""

    CODE = "llmfoundry.objectives.custom:build"


class LoadedPreferenceConfig(LoadedConfig):
    learns_preferences = True


_Listed = SFTConfig | DPOConfig | SimPOConfig | ORPOConfig | KTOConfig | DistillConfig | GRPOConfig

OBJECTIVES: dict[str, type[ObjectiveConfig]] = {
    typing.get_args(each.model_fields["name"].annotation)[0]: each for each in typing.get_args(_Listed)
}
_KEYS_OF_ALL = {key for each in OBJECTIVES.values() for key in each.model_fields}


class _Choice(Section):
    model_config = ConfigDict(extra="ignore")

    name: Annotated[Literal[*OBJECTIVES], AnyCase] = "sft"  # type: ignore[valid-type]


def read_objective(written: Any) -> ObjectiveConfig:
    """Returns the settings of the objective that the section names. It may be written as just that name."""
    if isinstance(written, ObjectiveConfig):
        return written
    if isinstance(written, str):
        written = {"name": written}
    # A name with a dot is meant as a class too, and is told how to name one.
    if isinstance(written, dict) and {":", "."} & set(str(written.get("name"))):
        return CustomConfig.model_validate({key: value for key, value in written.items() if value is not None})
    name = _Choice.model_validate(written).name
    section = OBJECTIVES[name]
    # A null takes back a key, so that an override can turn one objective into another.
    given = {key: value for key, value in written.items() if value is not None or key not in _KEYS_OF_ALL}
    own = {key: field for key, field in section.model_fields.items() if key != "name"}
    if foreign := sorted(given.keys() & _KEYS_OF_ALL - section.model_fields.keys()):
        raise ValueError(f"{name} takes {', '.join(own) or 'no other key'}, not {', '.join(foreign)}")
    missing = [key for key, field in own.items() if field.is_required() and key not in given]
    # An unknown key may be the missing one, misspelt, and has a message of its own.
    if missing and given.keys() <= _KEYS_OF_ALL:
        raise ValueError(f"{name} needs {' and '.join(missing)}")
    return section.model_validate({**given, "name": name} if "name" in given else given)


AnyObjective = Annotated[_Listed | CustomConfig, BeforeValidator(read_objective)]
