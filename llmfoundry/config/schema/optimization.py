"""The `optimizer`, `scheduler` and `algorithms` sections."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from llmfoundry.config.duration import Duration
from llmfoundry.config.resume import BendsCurve, Fixed
from llmfoundry.config.schema.section import (
    REQUIRED,
    AnyCase,
    NamedSection,
    NonNegative,
    Positive,
    PositiveSpan,
    Regex,
    Section,
    Share,
    Span,
    refusing,
)

_OptimizerName = Literal["adamw", "adamw_8bit", "muon", "decoupled_adamw", "decoupled_lionw"]
_WHOLE_RUN = Duration(1, "dur")

# Beyond these bounds, the optimizer's own arithmetic leaves the range of fp32.
_Rate = Annotated[Positive, Field(le=1e30)]
_Factor = Annotated[NonNegative, Field(le=1e6)]


class ParamGroup(Section):
    param_str_match: Regex
    """A regular expression for the names of the group's parameters."""

    lr: _Rate | None = None
    """The group's own peak learning rate."""

    weight_decay: _Factor | None = None
    """The group's own weight decay."""

    betas: tuple[Share, Share] | None = None
    """The group's own `betas`."""


class OptimizerConfig(NamedSection):
    KEYS: ClassVar = {
        "adamw": {"lr": None, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False},
        "adamw_8bit": {"lr": None, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0},
        "muon": {"lr": None, "momentum": 0.95, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0},
        "decoupled_adamw": {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 1e-5, "amsgrad": False},
        "decoupled_lionw": {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0},
    }

    name: Fixed[Annotated[_OptimizerName, AnyCase]] = "adamw"
    """`adamw_8bit` keeps AdamW's moments in 8 bits. `muon` is Muon for the matrices of the layers, and AdamW for the
    rest. The decoupled two are llm-foundry's."""

    lr: BendsCurve[_Rate | None] = None
    """The peak learning rate. Unless `name` gives a default, it is 2e-5, or 2e-4 with LoRA. For preferences it is 1e-6,
    or 1e-5 with LoRA. For `grpo` it is 1e-6, or 5e-5 with LoRA."""

    betas: BendsCurve[tuple[Share, Share] | None] = None
    """The decay rates of the moving averages."""

    momentum: BendsCurve[Share | None] = None
    """Muon's momentum."""

    eps: BendsCurve[Annotated[Positive, Field(ge=1e-30, le=1e6)] | None] = None
    """Added to the denominator of Adam's update."""

    weight_decay: BendsCurve[_Factor | None] = None
    """It is multiplied by the learning rate, as in torch. In the decoupled optimizers it follows the schedule, but is
    not multiplied by `lr`."""

    amsgrad: Fixed[bool | None] = None
    """Divides by the largest second moment so far (AMSGrad)."""

    loraplus_lr_ratio: BendsCurve[Annotated[Positive, Field(le=1e6)] | None] = None
    """LoRA+: each adapter's B matrix is trained at this multiple of the learning rate."""

    disable_grad: Fixed[Annotated[list[Regex], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)]] = (
        Field(default_factory=list)
    )
    """Regular expressions for the names of the parameters that are frozen."""

    param_groups: BendsCurve[list[ParamGroup]] = Field(default_factory=list)
    """Groups of parameters that have settings of their own."""

    @property
    def moments(self) -> int:
        """How many values of state the optimizer keeps for a weight, unless Muon updates it."""
        return 1 if self.name == "decoupled_lionw" else 2 + bool(self.amsgrad)

    @property
    def is_decoupled(self) -> bool:
        return self.name.startswith("decoupled_")


class SchedulerConfig(NamedSection):
    """Every schedule starts with a linear warm-up. The `alpha` keys are multiples of `optimizer.lr`."""

    KEYS: ClassVar = {
        "cosine": {"t_warmup": Duration(0.03, "dur"), "t_max": _WHOLE_RUN, "alpha_f": 0.1},
        "cosine_with_warmup": {"t_warmup": REQUIRED, "t_max": _WHOLE_RUN, "alpha_f": 0.0},
        "linear_decay_with_warmup": {"t_warmup": REQUIRED, "t_max": _WHOLE_RUN, "alpha_i": 1.0, "alpha_f": 0.0},
        "constant_with_warmup": {"t_warmup": REQUIRED, "t_max": _WHOLE_RUN, "alpha": 1.0},
        "inv_sqrt_with_warmup": {
            "t_warmup": REQUIRED,
            "t_max": _WHOLE_RUN,
            "t_scale": REQUIRED,
            "t_cooldown": REQUIRED,
            "alpha_f_decay": 0.0,
            "alpha_f_cooldown": 0.0,
        },
    }

    name: Annotated[
        Literal[
            "cosine", "cosine_with_warmup", "linear_decay_with_warmup", "constant_with_warmup", "inv_sqrt_with_warmup"
        ],
        AnyCase,
    ] = "cosine"
    """The curve after the warm-up. Those that end in `_with_warmup` lag behind the step count as llm-foundry's do, so
    with a warm-up their first two steps have a learning rate of 0."""

    t_warmup: Span | None = None
    """The length of the warm-up."""

    t_max: PositiveSpan | None = None
    """Where the schedule ends. That may not be before the run does."""

    t_scale: PositiveSpan | None = None
    """The time scale of the inverse square root."""

    t_cooldown: Span | None = None
    """The length of the linear decay that follows the inverse square root."""

    alpha: _Factor | None = None
    """The constant learning rate."""

    alpha_i: _Factor | None = None
    """Where the linear decay starts."""

    alpha_f: _Factor | None = None
    """Where the cosine or linear decay ends."""

    alpha_f_decay: _Factor | None = None
    """What the inverse square root decays towards."""

    alpha_f_cooldown: _Factor | None = None
    """Where the cooldown ends."""


class StepSchedule(Section):
    """A learning-rate schedule that depends on the step's number alone, and not on the length of the run.

    `noam` is the schedule of Vaswani et al. (2017). `halving` halves the learning rate at step 50,000 and every 10,000
    after.
    """

    name: Literal["noam", "halving"]
    warmup_steps: int
    model_width: int


class WeightAverage(Section):
    """An exponential moving average of the weights. The average is what is evaluated and written to final/."""

    enabled: Fixed[bool] = False
    decay: BendsCurve[float] = 0.0
    """The weight that the newest values get in each update of the average."""

    every: BendsCurve[int] = 1


class ClippingConfig(Section):
    clipping_type: Annotated[Literal["norm", "value"], refusing(adaptive="clip by norm or by value"), AnyCase] = "norm"
    """What is limited: the norm of the whole gradient, or each of its values."""

    clipping_threshold: _Rate = 1.0
    """The limit."""


class AlgorithmsConfig(Section):
    gradient_clipping: ClippingConfig | None = None
    """Clips the gradient before each update. If `algorithms` is given without it, nothing is clipped."""
