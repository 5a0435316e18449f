"""Chooses the engine for a config and the optimizations for its model, and checks that they can run here.

An engine is imported only when it is built.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from llmfoundry.config import Config
from llmfoundry.config.schema.engines import DeepSpeedConfig, FsdpConfig, Zero
from llmfoundry.distributed.world import World, ranks_on_this_node
from llmfoundry.engines.engine import Engine, Setup
from llmfoundry.engines.precision import COMPUTE_DTYPES
from llmfoundry.engines.replicated import DDPEngine, SingleEngine
from llmfoundry.models.attention.choice import FLASH_ATTENTION, SDPA, suitable_kernels
from llmfoundry.models.families import attention_cap, family_of, has_changing_rope, head_shape, is_dense
from llmfoundry.models.fused import fp8
from llmfoundry.models.neftune import EmbeddingNoise
from llmfoundry.models.optimize import Optimizations, Stage
from llmfoundry.tasks.task import Task
from llmfoundry.utils.compat import can_shard_integers
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.extras import require
from llmfoundry.utils.key_names import user_key

_NEEDS_SEPARATE_TENSORS = {"muon": "updates each matrix as a whole", "adamw_8bit": "scales each tensor by itself"}


@dataclass(frozen=True)
class ShardFractions:
    """The fraction of the weights, the gradients and the optimizer's moments that one device holds."""

    weights: float = 1.0
    gradients: float = 1.0
    moments: float = 1.0
    master_weights: float = 0.0
    """A second copy of the trained weights, which the optimizer updates."""


@dataclass(frozen=True)
class EngineChoice:
    name: str
    build: Callable[[Setup], Engine]
    fractions: ShardFractions = ShardFractions()
    is_sharded: bool = False
    gathers_for_each_module: bool = False
    """Whether a sharded weight is gathered only during the call of the module that owns it, as under ZeRO-3."""


ONE_PROCESS = EngineChoice("one process", SingleEngine)


def choose_engine(config: Config, world: World) -> EngineChoice:
    choice = _engine_for(config, world)
    _check_optimizer(config, world)
    if choice.is_sharded:
        _check_quantized_weights(config, choice.name, world)
    return choice


def choose_optimizations(
    task: Task, world: World, precision: str, engine: EngineChoice = ONE_PROCESS, may_compile: bool = False
) -> Optimizations:
    """Decides how the task's model runs. Later, only the compiler's probe and the dry run change that."""
    config, architecture, capabilities = task.config, task.architecture, task.capabilities
    dtype, family = COMPUTE_DTYPES[precision], family_of(architecture)
    # ZeRO-3 gathers a weight in its module's hooks, which fused operations skip and a compiled layer would contain.
    has_whole_layers = not engine.gathers_for_each_module
    has_fused_layers = capabilities.packs and capabilities.fuses_layers and bool(family and family.has_fused_layers)
    kernels = suitable_kernels(architecture, dtype, world) if capabilities.packs else (SDPA,)
    has_graphs = config.cuda_graphs is True and world.device.type == "cuda" and not why_no_graphs(task, world, engine)
    has_fp8 = precision == "fp8" and has_fused_layers and capabilities.fuses_lora and capabilities.multiplies_in_fp8
    # Uncompiled, rounding to FP8 takes several passes.
    wants_pointwise = config.compile == "pointwise" or (has_fp8 and config.compile == "auto")
    return Optimizations(
        device=world.device,
        dtype=dtype,
        disables_dropout=bool(task.objective and not task.objective.allows_dropout),
        noise=EmbeddingNoise(config.neftune_noise_alpha, config.seed) if config.neftune_noise_alpha else None,
        slices_head=capabilities.slices_head,
        fuses_head=capabilities.fuses_head,
        reads_forests=capabilities.packs,
        decodes_on_forests=capabilities.decodes_on_forests,
        unpads=capabilities.unpads,
        attention=tuple(each for each in kernels if each != FLASH_ATTENTION or capabilities.uses_flash),
        context=world.context,
        uses_ort=config.ort,
        uses_hub_kernels=config.model.use_kernels,
        may_fuse_layers=has_fused_layers and has_whole_layers and not config.model.use_kernels,
        fuses_lora=capabilities.fuses_lora and (capabilities.slices_head or capabilities.unpads) and has_whole_layers,
        fuses_packed_layers=capabilities.fuses_layers and capabilities.unpads and has_whole_layers,
        multiplies_in_fp8=has_fp8,
        compiles=capabilities.packs and may_compile and not (has_graphs or has_fp8),
        may_compile_layers=is_dense(architecture) and has_whole_layers,
        compiles_pointwise=wants_pointwise and capabilities.slices_head and capabilities.compiles_pointwise,
        may_replay_training=has_graphs and capabilities.replays_training and not task.is_frozen,
        replays_decoding=has_graphs and capabilities.replays_decoding,
        keeps_freed_memory=world.device.type == "cpu" and not engine.is_sharded,
    )


def why_no_graphs(task: Task, world: World, engine: EngineChoice) -> str | None:
    """Returns why the task cannot have CUDA graphs on any device."""
    config, architecture = task.config, task.architecture
    if not config.task.is_causal:
        return "they are only for causal language models"
    reasons = {
        f"the model does not run on a forest ({task.capabilities.limited_because})": not task.capabilities.packs,
        "the model has experts, towers or recurrent layers, whose work depends on the data": not is_dense(architecture),
        "the model's attention has a soft-cap": attention_cap(architecture),
        "the model's rotary frequencies change with the length": has_changing_rope(architecture),
        f"{engine.name} gathers weights or reduces gradients during a pass": engine.is_sharded,
        "under context parallelism the ranks exchange tokens in every layer": world.context.size > 1,
        "a graph cannot hold activation checkpointing": config.activation_checkpointing is True,
        "a graph cannot hold activation offloading": config.activation_offloading is True,
        "NEFTune's noise changes with the step": config.neftune_noise_alpha,
        "they do not go with compiled layers, but with compile: pointwise": config.compile is True,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def why_no_fp8(task: Task, engine: EngineChoice) -> str | None:
    """Returns why the task cannot be trained in FP8 on any device."""
    config, architecture, family = task.config, task.architecture, family_of(task.architecture)
    if not (config.task.is_causal and family and family.has_fused_layers and is_dense(architecture)):
        return "it is only for generating text with dense models that have fused layers, such as Llama and Qwen3"
    heads, key_heads, size = head_shape(architecture)
    widths = architecture.hidden_size, architecture.intermediate_size, heads * size, key_heads * size
    compares = config.objective.samples_replies or (task.objective and task.objective.uses_reference)
    reasons = {
        f"the model does not run on a forest ({task.capabilities.limited_because})": not task.capabilities.packs,
        f"the model's widths must be multiples of {fp8.SIZE_MULTIPLE}": any(
            each % fp8.SIZE_MULTIPLE for each in widths
        ),
        "quantized weights would be rounded a second time": config.model.quantization,
        "DoRA runs in peft's own layers": config.model.peft_config and config.model.peft_config.use_dora,
        "it needs the fused layers, which model.use_kernels replaces": config.model.use_kernels,
        "it needs the fused layers, which compile: true replaces": config.compile is True,
        f"it needs the fused layers, which {engine.name} cannot run": engine.gathers_for_each_module,
        f"{config.objective.name} would take FP8's rounding for a difference from its reference or sampler": compares,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def build_frozen_engine(task: Task, world: World, precision: str, is_run_sharded: bool) -> Engine:
    """Builds the engine of a teacher or a reference. It is sharded if the run's own model is."""
    choice = ONE_PROCESS
    if is_run_sharded and world.size > 1:
        choice = EngineChoice("FSDP2", partial(_build_fsdp, config=FsdpConfig(), shards=world.size), is_sharded=True)
    return build_for_evaluation(task, world, precision, choice)


def build_for_evaluation(task: Task, world: World, precision: str, choice: EngineChoice) -> Engine:
    """Builds an engine that cannot train, because its optimizer has no parameters."""
    optimizations = choose_optimizations(task, world, precision, choice)
    engine = choice.build(Setup(task, world, optimizations, lambda _: torch.optim.Optimizer([{"params": []}], {})))
    engine.optimize(Stage.AFTER_SHARDING)
    return engine


def check_experts(config: Config, module: torch.nn.Module, world: World) -> None:
    """Experts that are modules of their own are called only by the ranks whose tokens are routed to them."""
    if not config.deepspeed_config or world.size == 1:
        return
    gathers_all = config.deepspeed_config.zero_optimization.stage == 3
    for name, each in module.named_modules():
        is_separate = name.endswith(".experts") and isinstance(each, torch.nn.ModuleList | torch.nn.ModuleDict)
        if is_separate and any(gathers_all or weight.requires_grad for weight in each.parameters()):
            reason = "DeepSpeed needs all ranks to use the same weights, and here each rank calls only some experts."
            raise ConfigError("deepspeed_config", f"{reason} Use fsdp_config: {{}} instead.")


def _check_quantized_weights(config: Config, engine: str, world: World) -> None:
    if (size := config.model.quantization) and config.deepspeed_config:
        reason = f"{engine} cannot shard {size.bits}-bit weights."
        raise ConfigError(f"model.{size.key}", f"{reason} Use fsdp_config: {{}} instead.")
    if size and (lora := config.model.peft_config) and lora.use_dora:
        reason = f"DoRA cannot read {size.bits}-bit weights that are sharded."
        raise ConfigError("model.peft_config.use_dora", f"{reason} Set it to false, or remove fsdp_config.")
    for key, model in (config.models if world.size > 1 else {"model": config.model}).items():
        if (size := model.quantization) and not (world.is_planned or can_shard_integers()):
            raise ConfigError(f"{key}.{size.key}", f"sharding {size.bits}-bit weights needs torch 2.13 or later.")


def _check_optimizer(config: Config, world: World) -> None:
    name = config.optimizer.name
    if config.deepspeed_config and name in _NEEDS_SEPARATE_TENSORS:
        reason = f"DeepSpeed joins all weights in one flat tensor, and {name} {_NEEDS_SEPARATE_TENSORS[name]}."
        raise ConfigError("optimizer.name", f"{reason} Use fsdp_config: {{}} instead.")
    if name == "adamw_8bit" and world.device.type == "mps":
        raise ConfigError("optimizer.name", "adamw_8bit has no kernel for Apple's GPU. Use adamw.")
    if name == "muon" and config.fsdp_config and config.fsdp_config.cpu_offload and world.device.type != "cpu":
        raise ConfigError("fsdp_config.cpu_offload", "muon needs whole matrices, which only the GPUs can gather.")


def _engine_for(config: Config, world: World) -> EngineChoice:
    if deepspeed := config.deepspeed_config:
        _refuse_apple_gpu("deepspeed_config", world)
        require("deepspeed", "deepspeed_config")
        _check_accumulation(config, deepspeed, world.data_parallel)
        zero = deepspeed.zero_optimization
        weights, moments = (
            _share(world, world.size, each is not None and each.device == "cpu")
            for each in (zero.offload_param, zero.offload_optimizer)
        )
        if zero.stage == 3:
            fractions = ShardFractions(weights, moments, moments)
        else:
            fractions = ShardFractions(1, moments if zero.stage == 2 else 1, moments, master_weights=moments)
        name, build = f"DeepSpeed ZeRO-{zero.stage}", partial(_build_zero, config=zero)
        return EngineChoice(name, build, fractions, is_sharded=True, gathers_for_each_module=zero.stage == 3)
    if (fsdp := config.fsdp_config) and fsdp.sharding_strategy != "NO_SHARD":
        _refuse_apple_gpu("fsdp_config", world)
        shards = _shard_count(fsdp, world)
        name = "FSDP2" if shards == world.size else f"FSDP2 ({world.size // shards} replicas of {shards} shards)"
        share = _share(world, shards, fsdp.cpu_offload)
        fractions = ShardFractions(share + (fsdp.sharding_strategy == "SHARD_GRAD_OP"), share, share)
        return EngineChoice(name, lambda setup: _build_fsdp(setup, fsdp, shards), fractions, is_sharded=True)
    if fsdp and fsdp.cpu_offload:
        raise ConfigError("fsdp_config.cpu_offload", "NO_SHARD is DDP, which cannot offload.")
    return EngineChoice("DDP", DDPEngine) if world.size > 1 else ONE_PROCESS


def _share(world: World, shards: int, is_offloaded: bool) -> float:
    return 0 if is_offloaded and world.device.type != "cpu" else 1 / shards


def _build_zero(setup: Setup, config: Zero) -> Engine:
    from llmfoundry.engines.zero import Zero3Engine, ZeroEngine

    return (Zero3Engine if config.stage == 3 else ZeroEngine)(setup, config)


def _build_fsdp(setup: Setup, config: FsdpConfig, shards: int) -> Engine:
    from llmfoundry.engines.fsdp import FSDPEngine

    return FSDPEngine(setup, config, shards)


def _refuse_apple_gpu(key: str, world: World) -> None:
    if world.device.type == "mps":
        raise ConfigError(key, f"Apple's GPU has no collectives to shard with. Pass {key}=null.")


def _shard_count(config: FsdpConfig, world: World) -> int:
    shards, replicas = config.data_parallel_shard_degree, config.data_parallel_replicate_degree
    if shards == -1 and replicas:
        shards = max(1, world.size // replicas)
    elif shards == -1:
        shards = ranks_on_this_node(world) if config.sharding_strategy == "HYBRID_SHARD" else world.size
    if shards * (replicas or world.size // shards) != world.size:
        raise ConfigError(
            "fsdp_config",
            f"data_parallel_shard_degree ({shards}) times data_parallel_replicate_degree ({replicas or 'any'}) cannot "
            f"make the {world.size} ranks that were started.",
        )
    return shards


def _check_accumulation(config: Config, deepspeed: DeepSpeedConfig, world: World) -> None:
    if not (steps := deepspeed.gradient_accumulation_steps):
        return
    batch, microbatch = config.global_train_batch_size, config.device_train_microbatch_size
    if microbatch != "auto" and steps * microbatch * world.size != batch:
        raise ConfigError(
            "deepspeed_config.gradient_accumulation_steps",
            f"{steps} micro-batches of {microbatch} on {world.size} ranks do not make "
            f"{user_key('global_train_batch_size')} "
            f'({batch}). Write "auto" here.',
        )
