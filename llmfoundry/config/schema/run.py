"""The top level of the schema."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator

from llmfoundry.config.duration import Duration
from llmfoundry.config.origin import Origin
from llmfoundry.config.resume import BendsCurve, Digested, Fixed, Free
from llmfoundry.config.schema.callbacks import CallbacksConfig, LoggersConfig
from llmfoundry.config.schema.data import TEST_LABEL, EvalLoaderConfig, LoaderConfig, SourceConfig, TestLoaderConfig
from llmfoundry.config.schema.engines import DeepSpeedConfig, FsdpConfig
from llmfoundry.config.schema.model import ModelConfig, ModelSpec, ProcessorConfig, TokenizerConfig
from llmfoundry.config.schema.objective import AnyObjective, SFTConfig
from llmfoundry.config.schema.optimization import (
    AlgorithmsConfig,
    ClippingConfig,
    OptimizerConfig,
    SchedulerConfig,
    StepSchedule,
    WeightAverage,
)
from llmfoundry.config.schema.section import (
    MOST_RANKS,
    AnyCase,
    Count,
    CountOrAll,
    EmptyIsUnset,
    Interval,
    Name,
    Positive,
    PositiveSpan,
    Section,
    Seed,
    only,
    refusing,
)
from llmfoundry.config.schema.task import TEXT_TO_TEXT, TaskConfig
from llmfoundry.config.schema.translator import TranslatorSettings
from llmfoundry.config.user_code import UserCode

_OneOrMore = BeforeValidator(lambda written: [written] if isinstance(written, str) else written)
_BETTER_IF_LOWER = "loss", "perplexity", "cross_entropy", "kl_divergence", "reward_rejected", "cut_off"

PRECISION_ALIASES = {"16": "amp_fp16", "fp16": "amp_fp16", "bf16": "amp_bf16", "32": "fp32"}
_NO_ICL = "in-context-learning evaluation is not offered; run an evaluation harness on final/"
_OWN_LAYOUT = "checkpoints are checkpoints/step-N, and always whole"
_MEAN_OF_TOKENS = "the loss is always the mean over the labelled tokens of the step"
_ALLOCATOR = "set PYTORCH_ALLOC_CONF in the environment"


def _absolute(duration: Duration) -> Duration:
    if duration.unit == "dur":
        raise ValueError("cannot be a share of itself; use ba, ep, sp or tok")
    return duration


Precision = Annotated[
    Literal["auto", "fp32", "amp", "amp_bf16", "amp_fp16", "fp8"],
    BeforeValidator(lambda written: PRECISION_ALIASES.get(str(written), written)),
    refusing(amp_fp8="use amp_bf16, or fp8, which needs no Transformer Engine"),
    AnyCase,
]


class UserConfig(Section):
    """The keys of our own YAML. They are public, so none is ever removed."""

    task: TaskConfig = Field(default_factory=TaskConfig)
    """What is learned. A name alone stands for `{name: ...}`."""

    objective: AnyObjective = Field(default_factory=SFTConfig)
    """The loss of text generation. A name alone stands for `{name: ...}`. By default the training rows decide."""

    model: ModelConfig
    """The model that is trained."""

    tokenizer: Digested[TokenizerConfig] = Field(default_factory=TokenizerConfig)
    """The tokenizer and its chat template, where they are not the model's own."""

    processor: Fixed[ProcessorConfig] = Field(default_factory=ProcessorConfig)
    """How images are resized and cut into tokens, where that is not the model's own way."""

    train_loader: LoaderConfig
    """The training data."""

    eval_loader: Free[EvalLoaderConfig | list[EvalLoaderConfig] | None] = None
    """The data that is evaluated at each `eval_interval`. For several sets, give a list and a label for each."""

    test_loader: Free[TestLoaderConfig | None] = None
    """The data that is evaluated once, at the end. Its predictions go to `predictions.jsonl`."""

    max_seq_len: Digested[Count | None] = None
    """The longest sequence, in tokens. By default it is the context of the model, and of a teacher or reference. That
    is 8,192 for a model that states none, and at most 2,048 for chunks."""

    code_paths: Digested[list[UserCode]] = Field(default_factory=list)
    """Python files to run first, which may register a `preprocessing_fn`."""

    max_duration: BendsCurve[Annotated[PositiveSpan, AfterValidator(_absolute)]] = Duration(1, "ep")
    """The run ends at the first step that reaches it."""

    global_train_batch_size: Fixed[Count] = 16
    """Examples per optimizer step, over all ranks. It need not be divisible by the number of ranks."""

    global_train_batch_tokens: Free[Count | None] = None
    """In place of `global_train_batch_size`: a step gets as many examples as hold this many tokens on average. The plan
    and `config.yaml` show that number, which may not change on a resume."""

    device_train_microbatch_size: Free[Count | Annotated[Literal["auto"], AnyCase]] = "auto"
    """A number caps the examples in one forward pass. `auto` caps the tokens instead, according to the free memory.
    Neither changes the result."""

    train_subset_num_batches: Fixed[CountOrAll] = -1
    """Limits each epoch to this many steps. -1 is no limit."""

    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    """The optimizer, its learning rate, and the parameters that it trains."""

    scheduler: BendsCurve[SchedulerConfig] = Field(default_factory=SchedulerConfig)
    """The learning-rate schedule."""

    algorithms: BendsCurve[AlgorithmsConfig | None] = None
    """Gradient clipping. By default the norm is clipped at 1.0, and `{}` turns that off. A file with the `finetuning`
    loader that names `adamw` or a decoupled optimizer is not clipped by default, as in llm-foundry."""

    neftune_noise_alpha: BendsCurve[Annotated[Positive, Field(le=1e6)] | None] = None
    """NEFTune: supervised training adds uniform noise of up to `alpha / sqrt(length * width)` to each embedding."""

    accumulate_train_batch_on_tokens: Free[Annotated[bool, only(True, reason=_MEAN_OF_TOKENS)]] = True
    """Only `true` is accepted: the loss is the mean over the labelled tokens of the step."""

    seed: Fixed[Seed] = 17
    """Seeds shuffling, newly initialized weights and dropout."""

    precision: BendsCurve[Precision] = "auto"
    """The type that is computed in. `amp` is bf16 where there are instructions for it, and otherwise fp16. `auto` is
    the same, but takes fp32 in place of fp16 on a CPU. `bf16`, `fp16`, `16` and `32` work too. `fp8` is
    bf16 with the layers' products in FP8 while training. It changes more than rounding, so `auto` never takes it."""

    fast_path: Free[bool] = True
    """Skips padding, shared prefixes and unused logits. `false` runs the padded forward pass of transformers."""

    activation_checkpointing: Free[bool | Annotated[Literal["auto"], AnyCase]] = "auto"
    """Computes activations again in backward, to save memory. `auto` does so for as many layers as it takes to fit the
    longest example, or a micro-batch of the size that you set."""

    activation_offloading: Free[bool | Annotated[Literal["auto"], AnyCase]] = "auto"
    """Keeps the inputs of checkpointed layers in host memory. `auto` does so when nothing else is enough."""

    compile: Free[bool | Annotated[Literal["auto", "pointwise"], AnyCase]] = "auto"
    """Uses `torch.compile` and FlexAttention. `auto` does so where that saves time. `pointwise` keeps the fused layers,
    and compiles only their rotary embedding, their SwiGLU and the loss, which is done sooner."""

    cuda_graphs: Free[bool | Annotated[Literal["auto"], AnyCase]] = "auto"
    """Replays training passes and decoding steps as CUDA graphs. `auto` is off: no real GPU has run them yet."""

    fsdp_config: Free[FsdpConfig | None] = None
    """Shards the model with FSDP2. `{}` takes the defaults."""

    deepspeed_config: Free[DeepSpeedConfig | None] = None
    """Shards the model with DeepSpeed ZeRO. This is DeepSpeed's own JSON, inline or as the path of a file."""

    context_parallel_size: Free[Annotated[Count, Field(le=MOST_RANKS)]] = 1
    """This many ranks split the tokens of each micro-batch."""

    ort: Free[bool] = False
    """Runs the model's forward and backward in ONNX Runtime."""

    max_feature_cache_gb: Free[Annotated[float, Field(ge=0, le=1e6)]] = 100.0
    """The most gigabytes of images' features in the cache, which never takes over half of its disk's free space.
    Images that do not fit go through the frozen tower whenever they are needed. 0 keeps none."""

    dist_timeout: Free[Annotated[Positive, Field(le=1e6)]] = 600.0
    """The seconds that a rank waits in a collective of a training step."""

    eval_interval: Free[Interval] = Duration(1, "ep")
    """How often `eval_loader` and the held-out rows are evaluated."""

    eval_first: Free[bool] = False
    """Evaluates before step 1 too."""

    eval_samples: Free[Annotated[int, Field(ge=0)]] = 0
    """How many evaluation prompts are answered at each evaluation, in `samples.jsonl`."""

    eval_subset_num_batches: Free[CountOrAll] = -1
    """Limits each validation set to this many batches on each rank. -1 is no limit."""

    device_eval_batch_size: Free[Count | None] = None
    """The examples in one forward pass of an evaluation. By default they are limited as in training."""

    metrics: Free[Annotated[list[UserCode], _OneOrMore]] = Field(default_factory=list)
    """Scorers whose means are logged at each evaluation, for which replies are then generated: `exact_match`,
    `number_match`, `json_match`, `tool_call_match`, `rougeL`, `f1`, your own as `file.py:name`, or a classifier."""

    best_metric: Free[Name | None] = None
    """The figure of the first evaluation set that `keep_best` and early stopping follow, such as `accuracy`, `bleu` or
    a scorer's name. By default it is the loss, or under `grpo` the reward."""

    greater_is_better: Free[bool | None] = None
    """Whether a higher `best_metric` is better. By default it is, except for losses and the like."""

    keep_best: Free[bool] = False
    """Makes `final/` from the checkpoint that is best by `best_metric`, and never removes that one.
    `early_stopping_patience` changes the default to `true`."""

    early_stopping_patience: Free[Count | None] = None
    """Ends the run after this many evaluations in a row without a better `best_metric`."""

    run_name: Free[Name | None] = None
    """The run's name in trackers. By default it is `$RUN_NAME`, or the name of `save_folder`, or else the model's name
    and the time."""

    save_folder: Free[Name | None] = None
    """The run folder, on a disk or in an object store. By default it is `runs/{run_name}`."""

    save_interval: Free[Interval] = Duration(30, "min")
    """How often a checkpoint is saved."""

    save_num_checkpoints_to_keep: Free[Annotated[int, Field(ge=-1)] | None] = None
    """A count, or -1 for all. By default the newest two are kept, and the best, which is saved whenever the first
    evaluation set's loss is the lowest so far."""

    save_overwrite: Free[bool] = False
    """Replaces a run that `save_folder` already holds."""

    autoresume: Free[bool] = False
    """Resumes a run that `save_folder` already holds, from its newest complete checkpoint."""

    load_path: Free[Annotated[Name | None, EmptyIsUnset]] = None
    """A checkpoint to continue from, or another run's folder, which stands for its newest checkpoint."""

    load_weights_only: Free[bool] = False
    """Takes only the weights from `load_path`, and starts at step 1."""

    ledger: Free[bool] = False
    """Writes which example each rank trained at each step to `ledger/` in the run folder."""

    progress_bar: Free[bool] = True
    """Shows progress as a bar, where standard error is a terminal."""

    log_to_console: Free[bool] = True
    """Shows progress as log lines on standard error, where there is no bar."""

    console_log_interval: Free[Interval] = Duration(1, "ba")
    """How often such a line is written."""

    callbacks: Free[CallbacksConfig | None] = None
    """What is done during training, apart from its steps."""

    loggers: Free[Annotated[LoggersConfig | None, EmptyIsUnset]] = None
    """The experiment trackers that get each line of `metrics.jsonl`. A tracker's key with no value turns it on."""

    metadata: Free[dict[str, Any] | None] = None
    """Anything you like. It is kept in the run's `config.yaml`."""

    NO_EFFECT: ClassVar = {
        **dict.fromkeys(
            ("save_filename", "save_latest_filename", "save_weights_only", "save_ignore_keys"), _OWN_LAYOUT
        ),
        **dict.fromkeys(("expandable_segments", "max_split_size_mb"), _ALLOCATOR),
        **dict.fromkeys(
            ("load_strict_model_weights", "load_ignore_keys"), "all is loaded, or with load_weights_only all weights"
        ),
        **dict.fromkeys(("icl_seq_len", "icl_subset_num_batches"), "there is no in-context-learning evaluation"),
        "compile_config": "compile: true or false decides that",
        "cuda_load_lazy": "CUDA loads lazily by itself",
        "flatten_metadata": "metadata is kept as written in config.yaml",
        "log_config": "the run folder always has config.yaml",
        "python_log_level": "use the logging module's 'llmfoundry' logger",
        "spin_dataloaders": "a resume goes straight to its step",
    }
    REFUSED: ClassVar = {
        "eval_gauntlet": _NO_ICL,
        "icl_tasks": _NO_ICL,
        "only_composer_checkpoint": "Composer's checkpoints are not written",
        "only_hf_checkpoint": "`llmfoundry export` writes a Hugging Face model from any checkpoint",
        "profiler": "profile with py-spy or nsys from outside",
        "tp_config": "tensor parallelism is not offered",
    }

    @model_validator(mode="before")
    @classmethod
    def _take_the_task_from_the_model(cls, written: Any) -> Any:
        model = written.get("model") if isinstance(written, dict) else None
        is_t5 = isinstance(model, dict) and model.get("name") == "hf_t5"
        return {**written, "task": written.get("task") or TEXT_TO_TEXT} if is_t5 else written

    @model_validator(mode="after")
    def _fill_defaults(self) -> Self:
        self.optimizer._fill_in(lr=self.objective.default_lr(self.model.has_adapter))
        self.train_loader.dataset._fill_in(shuffle_seed=self.seed)
        if not self.algorithms:
            algorithms = AlgorithmsConfig()
            algorithms._fill_in(gradient_clipping=None if self.is_llm_foundrys else ClippingConfig())
            self._overwrite(algorithms=algorithms)
        if self.early_stopping_patience and "keep_best" not in self.model_fields_set:
            self._overwrite(keep_best=True)
        for loader in self.loaders.values():
            loader._fill_for_task(self.task.default_columns)
        return self

    @property
    def judged_by(self) -> str:
        return self.best_metric or ("reward" if self.objective.rewards else "loss")

    def is_greater_better(self, figure: str) -> bool:
        if figure == self.judged_by and self.greater_is_better is not None:
            return self.greater_is_better
        return figure not in _BETTER_IF_LOWER and not figure.endswith("_loss")

    @property
    def is_llm_foundrys(self) -> bool:
        """Whether llm-foundry could run this file, which takes its loader and one of its optimizers, by name."""
        is_named = "name" in self.optimizer.model_fields_set and self.optimizer.name not in ("adamw_8bit", "muon")
        return is_named and self.train_loader.name == "finetuning"

    @property
    def clipping(self) -> ClippingConfig | None:
        return self.algorithms.gradient_clipping if self.algorithms else None

    @property
    def models(self) -> dict[str, ModelConfig]:
        """The model in training and any teacher or named reference, by their key in the file."""
        return {"model": self.model} | {key: each.as_model for key, each in self.objective.frozen_models.items()}

    @property
    def classifiers(self) -> list[UserCode]:
        """The rewards and metrics that are models."""
        return [each for each in dict.fromkeys((*self.objective.rewards, *self.metrics)) if each.model]

    @property
    def eval_loaders(self) -> dict[str, EvalLoaderConfig]:
        """The evaluation loaders and the test loader, by their key in the file."""
        test = {"test_loader": self.test_loader} if self.test_loader else {}
        if isinstance(self.eval_loader, list):
            return {f"eval_loader.{index}": loader for index, loader in enumerate(self.eval_loader)} | test
        return ({"eval_loader": self.eval_loader} if self.eval_loader else {}) | test

    @property
    def test_label(self) -> str | None:
        """The label of the test data, which is evaluated once at the end, and whose predictions are written."""
        if self.test_loader:
            return self.test_loader.label
        return TEST_LABEL if TEST_LABEL in self.train_loader.dataset.carve else None

    @property
    def loaders(self) -> dict[str, LoaderConfig]:
        return {"train_loader": self.train_loader, **self.eval_loaders}

    @property
    def datasets(self) -> dict[str, SourceConfig]:
        return {name: each for key, loader in self.loaders.items() for name, each in loader.sources(key).items()}

    @property
    def first_dataset(self) -> SourceConfig:
        """The first training data set. Prompts for generation are formatted as its rows are."""
        return next(iter(self.datasets.values()))

    @property
    def is_chunked(self) -> bool:
        return self.train_loader.name == "chunked"


class Config(UserConfig):
    """A whole run: the public keys, and internal settings that only a front end can give."""

    translator: TranslatorSettings | None = None
    step_schedule: BendsCurve[StepSchedule | None] = None
    """If this is set, it replaces `scheduler`."""

    weight_average: WeightAverage = Field(default_factory=WeightAverage)
    stays_on_cpu: Free[bool] = False
    batch_size_per_rank: Free[int | float | None] = None
    """If it is set, a new run's `global_train_batch_size` is this times the data-parallel ranks, rounded up."""

    batch_tokens_per_rank: Free[int | None] = None
    """The same for `global_train_batch_tokens`."""

    device_eval_batch_tokens: Free[int | None] = None
    """If it is set, it limits a micro-batch of an evaluation, in place of `device_eval_batch_size`."""

    is_stock_model: Free[bool] = False
    """Whether the model stays as `AutoModelForCausalLM` and peft build it, since its stored weights were made so."""

    keeps_padding: Free[bool] = False
    """Whether the model reads padded rows, since the run began with the dropout masks of those."""

    keeps_stock_layers: Free[bool] = False
    """Whether the layers are not fused, since the run began with the dropout masks of the stock ones."""

    stored_weights: Free[frozenset[str]] = Field(default=frozenset(), exclude=True)
    """The weights in the checkpoint that is read, by name. Those that the model's class freezes are trained too."""

    starting_checkpoint: Free[str | None] = None
    """The checkpoint whose weights step 1 started from. For DPO and KTO, those weights are the reference."""

    defaults_version: Free[int] = 2
    """The defaults under which the run began. Only `checkpoints/upgrade.py` reads it."""

    _origin: Origin = PrivateAttr(default_factory=Origin)

    @property
    def origin(self) -> Origin:
        return self._origin

    def with_origin(self, origin: Origin) -> Self:
        copy = self.model_copy()
        copy._origin = origin
        return copy

    @property
    def idle_keys(self) -> list[str]:
        """The keys that were written and have no effect, each with the reason."""
        return list(self.origin.idle_keys)

    @property
    def model_spec(self) -> ModelSpec:
        switches = self.fast_path, self.ort, self.is_stock_model, self.stored_weights
        return ModelSpec(self.model, self.task.name, self.seed, self.optimizer.disable_grad, *switches)

    @property
    def loader_kind(self) -> Literal["indexed", "chunked", "pairs"]:
        return "pairs" if self.translator else "chunked" if self.is_chunked else "indexed"

    @property
    def saves_adapter(self) -> bool:
        """Whether `final/` is an adapter and not a merged model.

        Only text generation saves one, because an adapter cannot hold a head's labels or a translation's language.
        """
        return bool(self.model.peft_config) and self.task.is_causal

    @property
    def start_path(self) -> str | None:
        """The checkpoint, run folder or folder of weights that this run starts from."""
        return self.load_path or (self.translator.weights_folder if self.translator else None)

    @property
    def input_paths(self) -> list[str]:
        """The files and folders that the run reads, and so must not replace."""
        models = self.model.pretrained_model_name_or_path, self.model.pretrained_lora_id_or_path, self.start_path
        frozen = (each.pretrained_model_name_or_path for each in self.objective.frozen_models.values())
        data = (path for each in self.datasets.values() for path in each.paths)
        return [*filter(None, models), *frozen, *(each.model for each in self.classifiers), *data]
