"""The keys of an axolotl YAML, with axolotl's defaults."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from llmfoundry.config.front_ends import axolotl_keys
from llmfoundry.config.schema.section import (
    AnyCase,
    Count,
    Name,
    NonNegative,
    Positive,
    Section,
    Seed,
    Share,
    UpperCase,
    only,
)

_ADAMW = "adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "optimi_adamw", "paged_adamw_32bit"
QUANTIZED_ADAMW = (
    "adamw_bnb_8bit", "adamw_8bit", "adamw_torch_8bit", "adamw_torch_4bit", "paged_adamw_8bit", "ao_adamw_4bit",
    "ao_adamw_8bit", "ao_adamw_fp8",
)  # fmt: skip
_PLUGINS_WITHOUT_EFFECT = (
    "CutCrossEntropyPlugin", "LigerPlugin", "KernelsPlugin", "ExpertParallelPlugin", "SwanLabPlugin",
)  # fmt: skip
_FSDP1 = "FSDP2 shards each layer, reads the weights on one rank and writes whole checkpoints"


def _harmless_plugin(name: str) -> str:
    if name.rpartition(".")[2] not in _PLUGINS_WITHOUT_EFFECT:
        raise ValueError(f"{name} is not supported; only plugins that leave the result as it is are accepted")
    return name


def _as_list(written: Any) -> Any:
    return [written] if isinstance(written, str) else written


Names = Annotated[list[Name], BeforeValidator(_as_list)]
Strategy = Annotated[Literal["no", "epoch", "steps", "best"], BeforeValidator(lambda name: name or "no")]


class _Section(Section):
    @classmethod
    def _is_left_out(cls, key: str, value: Any) -> bool:
        """axolotl's files list many keys without a value, among them keys of other versions."""
        return value is None or super()._is_left_out(key, value)


class CustomType(_Section):
    """A data set's `type` as a mapping, which names its columns and gives the text around them."""

    system_prompt: str = ""
    system_format: str = "{system}"
    field_system: Name = "system"
    field_instruction: Name = "instruction"
    field_input: Name = "input"
    field_output: Name = "output"
    format: str = "{instruction} {input} "
    no_input_format: str = "{instruction} "

    field_prompt: Name = "prompt"
    field_chosen: Name = "chosen"
    field_rejected: Name = "rejected"
    field_completion: Name = "completion"
    field_label: Name = "label"
    prompt_format: str = "{prompt}"
    chosen_format: Annotated[str, only("{chosen}", reason="EOS is added to each reply")] = "{chosen}"
    rejected_format: Annotated[str, only("{rejected}", reason="EOS is added to each reply")] = "{rejected}"
    completion_format: Annotated[str, only("{completion}", reason="EOS is added to each reply")] = "{completion}"


class Dataset(_Section):
    path: Name
    type: Name | CustomType | None = None
    name: Name | None = None
    split: Name | None = None
    revision: Name | None = None
    data_files: Names | None = None
    ds_type: Name | None = None

    field: Name = "text"
    text_column: Name | None = None
    field_messages: Name = "messages"
    field_system: Name = "system"
    field_tools: Name = "tools"
    field_chosen: Name = "chosen"
    field_rejected: Name = "rejected"
    field_thinking: Name | None = None
    message_field_role: Name | None = None
    message_field_content: Name | None = None
    message_field_training: Name | None = None
    message_property_mappings: dict[Name, Name] = Field(default_factory=dict)
    roles: dict[Literal["system", "user", "assistant", "tool"], Names] = Field(default_factory=dict)
    roles_to_train: Names | None = None
    train_on_eos: Name = "turn"
    train_on_eot: Name | None = None
    drop_system_message: bool = False
    chat_template: Name | None = None
    chat_template_jinja: Name | None = None

    NO_EFFECT: ClassVar = {
        "template_thinking_key": "the template gets the reasoning as both reasoning_content and thinking",
        "preprocess_shards": "rows are tokenized once, into a cache of our own",
        "trust_remote_code": "no code in a data set is ever run",
    }
    REFUSED: ClassVar = {
        **dict.fromkeys(("shards", "shards_idx", "skip"), "take a part with split, as in train[:10%]"),
        "message_field_training_detail": "a reply is trained whole, or not; for parts of one, use type: input_output",
        "split_thinking": "put the reasoning in each message's reasoning_content",
        "conversation": "use type: chat_template",
        "weight": "set repeat in train_loader.dataset.parts",
    }


class Fsdp(_Section):
    """`fsdp_config`. Each key may also have the prefix `fsdp_`."""

    sharding_strategy: (
        Annotated[Literal["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD"], UpperCase] | None
    ) = None
    reshard_after_forward: bool = True
    offload_params: bool = False
    activation_checkpointing: bool = False

    NO_EFFECT: ClassVar = dict.fromkeys(
        (
            "auto_wrap_policy", "backward_prefetch", "backward_prefetch_policy", "cpu_offload_pin_memory",
            "cpu_ram_efficient_loading", "final_state_dict_type", "forward_prefetch", "limit_all_gathers",
            "min_num_params", "mixed_precision_policy", "state_dict_type", "sync_module_states",
            "transformer_layer_cls_to_wrap", "use_orig_params", "version",
        ),
        _FSDP1,
    )  # fmt: skip


class SpecialTokens(_Section):
    bos_token: Name | None = None
    eos_token: Name | None = None
    pad_token: Name | None = None
    unk_token: Name | None = None
    additional_special_tokens: Names = Field(default_factory=list)


class Bitsandbytes(_Section):
    bnb_4bit_quant_type: Annotated[str, only("nf4", reason="4-bit weights are NF4")] = "nf4"

    NO_EFFECT: ClassVar = dict.fromkeys(
        ("bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "bnb_4bit_use_double_quant", "llm_int8_has_fp16_weight"),
        "each size has one format, and computes in the run's precision",
    ) | {"llm_int8_threshold": "only the weights are quantized, and never the activations"}


class LrGroup(_Section):
    name: Name | None = None
    modules: Names
    lr: Positive


class ContextParallel(_Section):
    size: Count = 1

    NO_EFFECT: ClassVar = dict.fromkeys(("backend", "load_balance", "ring_impl"), "sequences are not split")


class Trl(_Section):
    """`trl`. All of it but `beta` is for GRPO."""

    beta: NonNegative | None = None
    reward_funcs: Names | None = None
    reward_weights: list[float] | None = None
    multi_objective_aggregation: Annotated[
        str, only("sum_then_normalize", reason="the rewards are summed, and then normalized")
    ] = "sum_then_normalize"
    scale_rewards: bool | Name | None = None
    num_generations: Count = 8
    max_completion_length: Count | None = None
    temperature: Positive | None = None
    top_p: Positive | None = None
    top_k: Annotated[int, AfterValidator(lambda count: max(count, 0))] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, only(1, reason="repetition is not penalized")] = 1
    chat_template_kwargs: dict[str, Any] | None = None
    loss_type: Name | None = None
    importance_sampling_level: Name | None = None
    epsilon: Positive | None = None
    epsilon_high: Positive | None = None
    num_iterations: Count | None = None
    mask_truncated_completions: bool | None = None
    reroll_start_fraction: Annotated[float, only(1, reason="each prompt is used once an epoch")] = 1

    NO_EFFECT: ClassVar = axolotl_keys.NO_EFFECT_UNDER_TRL
    REFUSED: ClassVar = axolotl_keys.REFUSED_UNDER_TRL


class OptimizerArguments(_Section):
    NO_EFFECT: ClassVar = {"bf16_stochastic_round": "trained weights are always fp32"}


class AxolotlFile(_Section):
    base_model: Name
    base_model_config: Name | None = None
    revision_of_model: Name | None = None
    model_revision: Name | None = None
    overrides_of_model_config: dict[str, Any] | None = None
    trust_remote_code: bool = False
    reinit_weights: bool = False
    plugins: list[Annotated[Name, AfterValidator(_harmless_plugin)]] = Field(default_factory=list)

    tokenizer_config: Name | None = None
    tokenizer_legacy: bool | None = None
    special_tokens: SpecialTokens = Field(default_factory=SpecialTokens)
    tokens: Names = Field(default_factory=list)
    chat_template: Name | None = None
    chat_template_jinja: Name | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    processor_type: Name | None = None
    processor_kwargs: dict[str, Any] | None = None
    image_size: Count | Annotated[list[Count], Field(min_length=2, max_length=2)] | None = None
    freeze_mm_modules: bool = False

    adapter: Literal["lora", "qlora"] | None = None
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    bnb_config_kwargs: Bitsandbytes | None = None
    lora_model_dir: Name | None = None
    lora_r: Count | None = None
    lora_alpha: Count | Positive | None = None
    lora_dropout: Share | None = None
    lora_target_linear: bool = False
    lora_target_modules: Name | list[Name] | None = None
    lora_target_parameters: Names | None = None
    lora_modules_to_save: Names | None = None
    lora_rank_pattern: dict[str, Count] | None = None
    lora_alpha_pattern: dict[str, Count] | None = None
    peft_use_dora: bool | None = None
    peft_use_rslora: bool | None = None
    peft_init_lora_weights: bool | Literal["gaussian"] | None = None
    peft_layers_to_transform: int | list[int] | None = None
    peft_layers_pattern: Names | None = None
    peft_trainable_token_indices: list[int] | None = None
    peft_ensure_weight_tying: bool | None = None
    fix_untrained_tokens: bool = False
    loraplus_lr_ratio: Positive | None = None
    loraplus_lr_embedding: Positive = 1e-6
    unfrozen_parameters: Names | None = None

    datasets: list[Dataset] = Field(default_factory=list)
    pretraining_dataset: Annotated[
        list[Dataset], BeforeValidator(lambda written: [{"path": written}] if isinstance(written, str) else written)
    ] = Field(default_factory=list)
    test_datasets: list[Dataset] = Field(default_factory=list)
    val_set_size: NonNegative = 0
    sequence_len: Count = 512
    min_sample_len: Count | None = None
    streaming: bool = False
    eval_sequence_len: Count | None = None
    excess_length_strategy: Literal["drop", "truncate", "raise"] = "drop"
    train_on_inputs: bool = False
    curriculum_sampling: bool = False
    dataloader_drop_last: bool = False

    rl: Annotated[
        str | None,
        only("dpo", "ipo", "kto", "orpo", "simpo", "grpo", reason="choose dpo, ipo, kto, orpo, simpo or grpo"),
    ] = None
    rl_beta: NonNegative | None = None
    dpo_beta: Positive | None = None
    trl: Trl = Field(default_factory=Trl)
    dpo_loss_type: Annotated[Names, only(["sigmoid"], ["ipo"], reason="choose sigmoid or ipo")] | None = None
    dpo_label_smoothing: Share | None = None
    rpo_alpha: NonNegative | None = None
    orpo_alpha: Positive | None = None
    cpo_alpha: NonNegative = 1.0
    simpo_gamma: NonNegative | None = None
    kto_desirable_weight: Positive | None = None
    kto_undesirable_weight: Positive | None = None
    neftune_noise_alpha: NonNegative | None = None

    micro_batch_size: Count = 1
    gradient_accumulation_steps: Count | None = None
    batch_size: Count | None = None
    sample_packing: bool = False
    num_epochs: Positive = 1
    max_steps: Annotated[int, Field(ge=-1)] = -1
    seed: Seed = 42

    optimizer: Annotated[str, only(*_ADAMW, *QUANTIZED_ADAMW, "muon", reason="use adamw_torch")] = "adamw_torch_fused"
    optim_args: OptimizerArguments | None = None
    learning_rate: Positive | None = None
    adam_beta1: Share = 0.9
    adam_beta2: Share = 0.999
    adam_epsilon: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    max_grad_norm: NonNegative = 1.0
    embedding_lr: Positive | None = None
    embedding_lr_scale: Positive | None = None
    lr_groups: list[LrGroup] = Field(default_factory=list)
    lr_scheduler: Literal["cosine", "linear", "constant", "constant_with_warmup"] = "cosine"
    cosine_min_lr_ratio: NonNegative | None = None
    warmup_steps: NonNegative | None = None
    warmup_ratio: Annotated[NonNegative, Field(le=1)] = 0.03

    bf16: bool | Annotated[Literal["auto"], AnyCase] = "auto"
    bfloat16: bool = False
    fp16: bool = False
    float16: bool = False
    float32: bool = False
    gradient_checkpointing: bool | Literal["offload", "offload_disk", "unsloth"] = False
    activation_offloading: bool | Literal["legacy", "disk", "hidden_states"] = False
    torch_compile: bool | Literal["auto"] = "auto"
    deepspeed: Name | dict[str, Any] | None = None
    fsdp: (
        Annotated[
            list[Literal["full_shard", "shard_grad_op", "hybrid_shard", "no_shard", "offload", "auto_wrap"]],
            BeforeValidator(lambda written: written.split() if isinstance(written, str) else written),
        ]
        | None
    ) = None
    fsdp_config: Fsdp | None = None
    dp_shard_size: Count = 1
    dp_replicate_size: Count = 1
    context_parallel_size: Count = 1
    context_parallel: ContextParallel = Field(default_factory=ContextParallel)
    sequence_parallel_degree: Count = 1
    tensor_parallel_size: Annotated[Count, only(1, reason="shard the model with fsdp_config or deepspeed")] = 1
    ddp_timeout: Positive | None = None

    eval_batch_size: Count | None = None
    evals_per_epoch: Annotated[int, Field(ge=0)] | None = None
    eval_steps: NonNegative | None = None
    eval_strategy: Strategy | None = None
    evaluation_strategy: Strategy | None = None
    eval_on_start: bool | None = None
    eval_table_size: Annotated[int, Field(ge=0)] = 0
    eval_max_new_tokens: Count | None = None
    generate_samples: bool = False
    num_generation_samples: Count = 3
    generation_max_new_tokens: Count = 50
    early_stopping_patience: Annotated[int, Field(ge=0)] = 0
    load_best_model_at_end: bool = False
    metric_for_best_model: Annotated[str, only("loss", "eval_loss", reason="the loss decides")] = "eval_loss"
    greater_is_better: Annotated[bool, only(False, reason="the lowest loss is the best")] = False

    output_dir: Name = "./model-out"
    saves_per_epoch: Annotated[int, Field(ge=0)] | None = None
    save_steps: NonNegative | None = None
    save_strategy: Strategy | None = None
    save_total_limit: Count = 4
    resume_from_checkpoint: Name | None = None
    auto_resume_from_checkpoints: bool = False

    logging_steps: Positive | None = None
    use_tensorboard: bool = False
    use_mlflow: bool | None = None
    mlflow_tracking_uri: Name | None = None
    mlflow_experiment_name: Name | None = None
    mlflow_run_name: Name | None = None
    use_wandb: bool | None = None
    wandb_project: Name | None = None
    wandb_entity: Name | None = None
    wandb_name: Name | None = None
    wandb_run_id: Name | None = None
    wandb_mode: Name | None = None

    NO_EFFECT: ClassVar = axolotl_keys.NO_EFFECT
    REFUSED: ClassVar = axolotl_keys.REFUSED
    UNKNOWN_KEY: ClassVar = "this key is misspelt, or is one of axolotl's that is not supported"

    @property
    def is_quantized(self) -> bool:
        return self.load_in_4bit or self.load_in_8bit or self.adapter == "qlora"

    @property
    def reads_images(self) -> bool:
        return bool(self.processor_type or self.image_size)

    @property
    def is_grpo(self) -> bool:
        return self.rl == "grpo"

    @property
    def named_lora_targets(self) -> list[str]:
        return _as_list(self.lora_target_modules or [])

    @property
    def context_ranks(self) -> int:
        """How many ranks share one micro-batch under context parallelism."""
        return max(self.context_parallel_size, self.context_parallel.size, self.sequence_parallel_degree)

    @property
    def batch_size_per_rank(self) -> int:
        if self.batch_size and not self.gradient_accumulation_steps:
            return self.batch_size
        return self.micro_batch_size * (self.gradient_accumulation_steps or 1)
