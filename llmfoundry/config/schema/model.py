"""The `model` and `tokenizer` sections."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from llmfoundry.config.resume import BendsCurve, Digested, Fixed, Free
from llmfoundry.config.schema.section import (
    Count,
    EmptyIsUnset,
    Name,
    Positive,
    Regex,
    Section,
    Share,
    UpperCase,
    refusing,
)

NO_MODEL = "(none)"
"""The model name of a job that has no model yet. Such a job can only be validated."""

_NO_MPT = "MPT's own architecture is not offered. Use hf_causal_lm, with a model that transformers knows"

TokenIndices = list[int] | dict[str, list[int]]
"""Token ids for the embeddings and a head that is tied to them, or for each of those two layers by its name."""

TrainVision = bool | Literal["projector"]

_Pattern = Annotated[Regex, Field(min_length=1)]
_Alpha = Annotated[Count, Field(le=10**6)] | Annotated[Positive, Field(le=10**6)]
_Rank = Annotated[Count, Field(le=10**6)]


class LoraConfig(Section):
    """These are arguments of `peft.LoraConfig`."""

    peft_type: Annotated[Literal["LORA"], UpperCase] = "LORA"
    """The only kind of adapter."""

    task_type: (
        Annotated[Literal["CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"], UpperCase] | None
    ) = None
    """It follows from `task`. If it is given, it must agree."""

    r: _Rank = 16
    """The rank of each adapter."""

    lora_alpha: _Alpha = 32
    """An adapter's output is scaled by `lora_alpha / r`."""

    lora_dropout: Share = 0.0
    """Dropout on each adapter's input. With it, fused experts get no adapter."""

    target_modules: _Pattern | list[Name] = "all-linear"
    """The layers that get an adapter: a list of the endings of their names, or a regular expression for whole names.
    `all-linear` is every linear layer but the head and the routers, and `usual` is peft's choice for the model type."""

    target_parameters: list[Name] | None = None
    """Parameters that get an adapter though they are in no linear layer, such as those of fused experts."""

    exclude_modules: _Pattern | list[Name] | None = None
    """The layers that get no adapter, written as in `target_modules`."""

    modules_to_save: list[Name] | None = None
    """The layers that are trained whole, and saved with the adapter."""

    trainable_token_indices: TokenIndices | None = None
    """The tokens whose rows of the embeddings and the head are trained: a list of ids, or a list for each layer. By
    default they are the tokens in the data that the base has not learned. `[]` trains none."""

    ensure_weight_tying: bool = False
    """If the head is tied to the embeddings and one of them is in `modules_to_save`, they stay tied."""

    layers_to_transform: int | list[int] | None = None
    """The numbers of the layers that get adapters. By default all do."""

    layers_pattern: _Pattern | list[_Pattern] | None = None
    """The name of the model's list of layers, such as `layers`, for `layers_to_transform`."""

    rank_pattern: dict[_Pattern, _Rank] = Field(default_factory=dict)
    """Another `r` for the layers whose names end in each of these regular expressions."""

    alpha_pattern: dict[_Pattern, _Alpha] = Field(default_factory=dict)
    """The same for `lora_alpha`."""

    bias: Literal["none", "all", "lora_only"] = "none"
    """Which biases are trained too: none, all, or those of the layers that have an adapter."""

    init_lora_weights: bool | Literal["gaussian"] = True
    """`true` and `gaussian` draw A from a uniform and a normal distribution, and start B at zero. `false` draws B too,
    so the adapter changes the model from the start."""

    use_rslora: bool = False
    """Scales an adapter's output by `lora_alpha / sqrt(r)` instead."""

    use_dora: bool = False
    """DoRA, which learns the magnitude of each row apart from its direction. With it, fused experts get no adapter."""

    NO_EFFECT: ClassVar = {
        "fan_in_fan_out": "it follows from each layer's type",
        "inference_mode": "adapters are trained",
    }

    @property
    def trained_tokens(self) -> list[int]:
        """The tokens of `trainable_token_indices`, in whichever layer."""
        indices = self.trainable_token_indices or []
        return sorted(set().union(*indices.values()) if isinstance(indices, dict) else indices)


@dataclass(frozen=True)
class Quantization:
    """One of the sizes in which bitsandbytes holds the linear layers of a frozen model."""

    bits: int
    bytes_per_weight: float

    @property
    def key(self) -> str:
        return f"load_in_{self.bits}bit"

    @property
    def name(self) -> str:
        return f"bitsandbytes {self.bits}-bit"


# A byte, and four for the scale of each row, which usually has thousands of values.
INT8 = Quantization(8, 1 + 4 / 4096)
# Four bits, a byte for the scale of each 64 values, and four bytes for that of each 256 scales.
NF4 = Quantization(4, 0.5 + 1 / 64 + 4 / (64 * 256))
QUANTIZATIONS = INT8, NF4
"""From the largest to the smallest."""


class ModelConfig(Section):
    name: Free[Annotated[Literal["hf_causal_lm", "hf_t5"], refusing(mpt_causal_lm=_NO_MPT)]] = "hf_causal_lm"
    """`hf_t5` makes `text-to-text` the default task."""

    pretrained_model_name_or_path: Digested[Name]
    """A name on the hub, or a folder."""

    revision: Digested[Name | None] = None
    """A branch, tag or commit on the hub, by default the newest. The run's first start records the commit, and a resume
    keeps it."""

    config_path: Digested[Name | None] = None
    """A folder with the model's `config.json`, if that is not beside the weights."""

    pretrained: Digested[bool] = True
    """`false` starts from random weights."""

    ignore_mismatched_sizes: Free[bool] = True
    """Replaces a classification head that has another size than the task needs."""

    config_overrides: Fixed[dict[str, Any]] = Field(default_factory=dict)
    """Keys that act as they would in the model's `config.json`."""

    trust_remote_code: Free[bool] = False
    """Runs the Python code that comes with the model."""

    use_safetensors: Digested[bool] = True
    """`false` allows loading pickled weights."""

    use_kernels: Free[bool] = False
    """Lets transformers fetch native kernels from the hub and run them, in training, `eval` and `generate`."""

    peft_config: Fixed[LoraConfig | None] = None
    """Trains a LoRA adapter in place of the whole model. `{}` takes the defaults."""

    pretrained_lora_id_or_path: Free[Annotated[Name | None, EmptyIsUnset]] = None
    """A LoRA adapter in safetensors, to train further. The run takes its `peft_config` and added embedding rows, and
    its tokenizer and chat template unless `tokenizer` names others. For a classifier, give its `final/adapter`, which
    also sets the order of the labels."""

    allow_other_base: Free[bool] = False
    """Trains that adapter further on another base than its own, if the shapes fit."""

    load_in_4bit: Fixed[bool] = False
    """Quantizes the frozen base of an adapter to 4 bits (QLoRA)."""

    load_in_8bit: Fixed[bool] = False
    """Quantizes it to 8 bits instead, which saves less memory and changes the model less."""

    train_vision: Fixed[TrainVision] = False
    """What is trained of the part that reads images. `projector` is the layers between the vision tower and the text
    model, and `true` is the tower too. With LoRA the projector is trained whole, and the tower gets adapters. The tower
    then runs in every step, without the cache of features."""

    allow_embedding_resizing: BendsCurve[bool | Literal["auto"]] = False
    """Adds embedding rows for the tokens that the tokenizer has and the model lacks, near the mean of the other rows.
    `auto` is `true` only if there are such tokens."""

    NO_EFFECT: ClassVar = {
        "attn_implementation": "attention follows fast_path",
        "use_flash_attention_2": "attention follows fast_path",
        "init_device": "the engine places the weights",
        "master_weights_dtype": "trained weights are always fp32",
        "should_save_peft_only": "a LoRA run always saves the adapter alone",
        "use_auth_token": "a token from `hf auth login` or HF_TOKEN is always used",
        "use_train_metrics": "training steps report the loss",
    }
    REFUSED: ClassVar = {
        "additional_eval_metrics": "evaluation reports loss, perplexity and token accuracy",
        "additional_train_metrics": "training steps report the loss",
    }

    @model_validator(mode="after")
    def _can_be_quantized(self) -> Self:
        if (size := self.quantization) and not (self.has_adapter and self.pretrained):
            needed = "model.peft_config and pretrained weights"
            raise ValueError(f"{size.bits}-bit weights are frozen, so {size.key} needs {needed}")
        return self

    @property
    def has_adapter(self) -> bool:
        return bool(self.peft_config or self.pretrained_lora_id_or_path)

    @property
    def quantization(self) -> Quantization | None:
        return next((each for each in QUANTIZATIONS if getattr(self, each.key)), None)

    def with_quantization(self, wanted: Quantization | None) -> Self:
        return self.with_changes({each.key: each == wanted for each in QUANTIZATIONS})

    @property
    def plain(self) -> Self:
        """The same model, unquantized and without an adapter."""
        return self.with_quantization(None).with_changes({"peft_config": None, "pretrained_lora_id_or_path": None})


@dataclass(frozen=True)
class ModelSpec:
    """The settings of a run that `models/` needs in order to build the model."""

    model: ModelConfig
    task_name: str
    seed: int
    """New weights are initialized from this seed and their parameter names."""

    frozen_patterns: Sequence[str]
    """Regular expressions for the names of parameters that are not trained."""

    fast_path: bool
    ort: bool
    is_stock: bool = False
    """Whether the model stays as `AutoModelForCausalLM` and peft build it: in that class, with its towers, and with the
    layers that peft chooses to adapt."""

    stored_weights: frozenset[str] = frozenset()
    """The names of parameters that are trained even if the model's class freezes them."""


class TokenizerConfig(Section):
    name: Name | None = None
    """A name on the hub, or a folder. By default it is the model's."""

    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments of `AutoTokenizer.from_pretrained`."""

    added_tokens: list[Name] = Field(default_factory=list)
    """Words that become ordinary tokens. They need `model.allow_embedding_resizing`."""

    chat_template: Name | None = None
    """A Jinja template in place of the tokenizer's, the path of a file that holds one, or `chatml`, which has tools and
    reasoning, and adds its two markers to a model that lacks them."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`. They become the defaults of the template that is saved
    with the model."""

    chat_template_date: datetime.date | None = None
    """The date that the template gets as today's. By default it is the day of the run's first start, so that a resume
    on another day has the same tokens."""


class ProcessorConfig(Section):
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments of `AutoProcessor.from_pretrained`, such as `do_image_splitting` or `max_pixels`. They are saved with
    the model."""

    image_size: Annotated[Count, Field(le=8192)] | None = None
    """A size limit in pixels, which becomes the processor's own setting: the longest edge, or for Qwen the area of such
    a square. It has no effect where every image takes the same tokens, as in Gemma."""

    @property
    def changes_images(self) -> bool:
        return bool(self.kwargs or self.image_size)
