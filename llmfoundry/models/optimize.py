"""All changes to a loaded model: a record of what is chosen, and one ordered list of converters that carry it out.

Training, evaluation, generation, teachers and references all go through this list. A new optimization is a field of
`Optimizations`, an entry in `CONVERTERS`, and a line in `choose_optimizations` of `engines/choice.py`, which decides
them all.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from llmfoundry.distributed.world import ContextRanks
from llmfoundry.models import activations
from llmfoundry.models.activations import ActivationSavings
from llmfoundry.models.attention.choice import FLASH_ATTENTION, KERNELS, SDPA, first_that_works
from llmfoundry.models.attention.context_parallel import EveryNthToken
from llmfoundry.models.dropout import disable_dropout
from llmfoundry.models.families import FAMILIES
from llmfoundry.models.fused.experts import autocast_experts, fuse_expert_adapters
from llmfoundry.models.fused.fp8 import Fp8Products, multiply_in_fp8, rounded
from llmfoundry.models.fused.head import SlicedHead
from llmfoundry.models.fused.layers import POINTWISE, Pointwise, fuse_layers, fuse_norms
from llmfoundry.models.fused.lora import fuse_adapters
from llmfoundry.models.fused.matmul import multiply_in_onednn
from llmfoundry.models.graphs import GraphPool, ReplayedDecoder
from llmfoundry.models.hybrid.layers import fuse_hybrid_layers
from llmfoundry.models.lora.token_rows import fuse_token_rows
from llmfoundry.models.neftune import EmbeddingNoise
from llmfoundry.models.packing import unpad_layers
from llmfoundry.models.runner import ForestRunner, ModelRunner
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.memory import keep_freed_memory, keep_large_blocks, limit_cached_kernels
from llmfoundry.utils.process_state import end_of_the_call
from llmfoundry.utils.terminal import log


@dataclass(frozen=True)
class Optimizations:
    """How a model runs. The memory estimate and the converters both read it. The defaults are the stock model."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    """The type that it computes in."""

    disables_dropout: bool = False
    noise: EmbeddingNoise | None = None
    slices_head: bool = False
    fuses_head: bool = True
    reads_forests: bool = False
    decodes_on_forests: bool = True
    unpads: bool = False
    attention: tuple[str, ...] = (SDPA,)
    """The kernels that may compute forest attention, fastest first. `probed` leaves the first that can run."""

    context: ContextRanks = field(default_factory=ContextRanks)
    uses_ort: bool = False
    uses_hub_kernels: bool = False
    fuses_lora: bool = False
    fuses_packed_layers: bool = False
    may_fuse_layers: bool = False
    multiplies_in_fp8: bool = False
    compiles: bool = False
    may_compile_layers: bool = False
    compiles_pointwise: bool = False
    may_replay_training: bool = False
    replays_decoding: bool = False
    keeps_freed_memory: bool = False

    # The dry run settles these two.
    savings: ActivationSavings = field(default_factory=ActivationSavings)
    labels_per_slice: int | None = None

    @property
    def compiles_layers(self) -> bool:
        return self.compiles and self.may_compile_layers

    @property
    def fuses_layers(self) -> bool:
        """The compiler fuses the stock layers by itself."""
        return self.may_fuse_layers and not self.compiles_layers

    def replays_training(self, savings: ActivationSavings) -> bool:
        """A checkpoint restores the generator's state, which a graph cannot be relied on to do."""
        return self.may_replay_training and not savings.checkpointed_layers


class Stage(Enum):
    BEFORE_SHARDING = auto()
    """The weights may have no values yet, and may be on the host. What an engine has to see belongs here."""

    AFTER_SHARDING = auto()
    """The weights are on the device, and the engine's hooks are in place."""

    AFTER_MEASURING = auto()
    """In training only, once the dry run has measured the memory and predicted the savings."""


@dataclass(frozen=True)
class Converter:
    convert: Callable[[ModelRunner, Optimizations], object]
    when: Callable[[Optimizations], object]
    """Returns its setting. It runs if that is true or not zero, and again whenever a later record has another."""

    stage: Stage


def optimize(runner: ModelRunner, chosen: Optimizations, *stages: Stage) -> None:
    """Runs the converters of these stages. A later record may add to an earlier one, but nothing is undone."""
    for converter in CONVERTERS:
        setting = converter.when(chosen)
        if converter.stage in stages and setting and setting != runner.conversions.get(converter):
            converter.convert(runner, chosen)
            runner.conversions[converter] = setting


def optimize_for_use(runner: ModelRunner, chosen: Optimizations) -> None:
    """For a model that is on its device, and that no engine will hold."""
    optimize(runner, probed(chosen, runner.model.config), Stage.BEFORE_SHARDING, Stage.AFTER_SHARDING)


def probed(chosen: Optimizations, architecture: Any) -> Optimizations:
    """Tries the compiler and FlexAttention on this very device. Returns the record without those that fail."""
    has_compiler = (chosen.compiles or chosen.compiles_pointwise) and _start_compiler(chosen.device)
    compiles, pointwise = chosen.compiles and has_compiler, chosen.compiles_pointwise and has_compiler
    kernel = first_that_works(chosen.attention, architecture, chosen.dtype, chosen.device, compiles)
    return replace(chosen, compiles=compiles, compiles_pointwise=pointwise, attention=(kernel,))


def _disable_dropout(runner: ModelRunner, chosen: Optimizations) -> None:
    disable_dropout(runner.model)


def _add_noise(runner: ModelRunner, chosen: Optimizations) -> None:
    runner.noise = chosen.noise


def _autocast_experts(runner: ModelRunner, chosen: Optimizations) -> None:
    autocast_experts(runner.model)


def _fuse_token_rows(runner: ModelRunner, chosen: Optimizations) -> None:
    fuse_token_rows(runner.model)


def _slice_head(runner: ModelRunner, chosen: Optimizations) -> None:
    # A translator brings its own, which smooths the labels.
    runner.head = runner.head or SlicedHead.of(runner.model.config)
    runner.head.is_fused = chosen.fuses_head


def _read_forests(runner: ModelRunner, chosen: Optimizations) -> None:
    runner.forest, runner.decodes_on_forests = ForestRunner(runner.model), chosen.decodes_on_forests


def _unpad_layers(runner: ModelRunner, chosen: Optimizations) -> None:
    unpad_layers(runner.model)
    runner.searches_beams = runner.model.config.is_encoder_decoder


def _tune_allocators(runner: ModelRunner, chosen: Optimizations) -> None:
    limit_cached_kernels()
    if chosen.keeps_freed_memory:
        keep_freed_memory()
    if chosen.keeps_freed_memory and chosen.unpads:
        keep_large_blocks()


def _run_in_ort(runner: ModelRunner, chosen: Optimizations) -> None:
    from llmfoundry.models.ort import OrtLogits

    runner.logits_in_training = OrtLogits(runner)


def _fetch_hub_kernels(runner: ModelRunner, chosen: Optimizations) -> None:
    try:
        runner.model.set_use_kernels(True)
    except Exception as error:
        reason = f"the hub's kernels cannot be had ({' '.join(str(error).split())[:300]}). Set it to false."
        raise ConfigError("model.use_kernels", reason) from None


def _fuse_lora(runner: ModelRunner, chosen: Optimizations) -> None:
    fuse_adapters(runner.model, for_compiling=chosen.compiles_layers)
    fuse_expert_adapters(runner.model)


def _fuse_packed_layers(runner: ModelRunner, chosen: Optimizations) -> None:
    fuse_norms(runner.model)
    if chosen.device.type == "cpu" and chosen.dtype == torch.float32:
        multiply_in_onednn(activations.checkpointable_layers(runner.model))


def _fuse_layers(runner: ModelRunner, chosen: Optimizations) -> None:
    assert runner.forest
    fuse = fuse_hybrid_layers if FAMILIES[runner.forest.decoder.config.model_type].recurrent_layer else fuse_layers
    runner.forest.has_fused_layers = fuse(runner.forest.decoder)


def _speed_up_tower(runner: ModelRunner, chosen: Optimizations) -> None:
    if runner.vision:
        runner.vision.speeds_up_tower = True


def _multiply_in_fp8(runner: ModelRunner, chosen: Optimizations) -> None:
    assert runner.forest
    multiply_in_fp8(runner.forest.decoder.layers, Fp8Products())


def _use_attention_kernel(runner: ModelRunner, chosen: Optimizations) -> None:
    assert runner.forest
    runner.forest.make_attention_plan = KERNELS[chosen.attention[0]]


def _split_tokens(runner: ModelRunner, chosen: Optimizations) -> None:
    runner.own_tokens = EveryNthToken(chosen.context)


def _size_slices(runner: ModelRunner, chosen: Optimizations) -> None:
    assert runner.head
    runner.head.labels_per_slice = chosen.labels_per_slice


def _checkpoint_layers(runner: ModelRunner, chosen: Optimizations) -> None:
    activations.checkpoint_first_layers(runner.model, chosen.savings.checkpointed_layers, chosen.device)
    if runner.forest:
        runner.forest.replayed_decoder = None


def _run_in_tiles(runner: ModelRunner, chosen: Optimizations) -> None:
    assert runner.forest
    activations.run_in_tiles(runner.forest.decoder)


def _offload_inputs(runner: ModelRunner, chosen: Optimizations) -> None:
    activations.offload_inputs(runner.model, chosen.device)


def _compile_loss(runner: ModelRunner, chosen: Optimizations) -> None:
    assert runner.head
    runner.head.score = _compiled_for_one_width(runner.head.score)


def _compile_pointwise(runner: ModelRunner, chosen: Optimizations) -> None:
    """Each function becomes one kernel, for any number of tokens. It is compiled at the first call."""
    compiled = Pointwise(
        _compiled_for_one_width(POINTWISE.turned),
        torch.compile(POINTWISE.gated, dynamic=True),
        torch.compile(POINTWISE.gradients_of_gated, dynamic=True),
    )
    for module in runner.model.modules():
        if hasattr(module, "q_proj") or hasattr(module, "gate_proj"):
            module.pointwise = compiled
    if chosen.multiplies_in_fp8:
        assert runner.forest
        multiply_in_fp8(runner.forest.decoder.layers, Fp8Products(_compiled_for_one_width(rounded)))


def _compiled_for_one_width(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel is faster if it knows the last size of the first argument, such as that of the vocabulary or a head."""
    compiled = torch.compile(function, dynamic=True)

    def with_a_fixed_width(first: Tensor, *others: Any) -> Any:
        torch._dynamo.mark_static(first, first.dim() - 1)
        return compiled(first, *others)

    return with_a_fixed_width


def _replay_decoding(runner: ModelRunner, chosen: Optimizations) -> None:
    assert runner.forest
    runner.forest.graphs_of_decoding = GraphPool()


def _replay_training(runner: ModelRunner, chosen: Optimizations) -> None:
    assert runner.forest
    runner.forest.replayed_decoder = ReplayedDecoder(runner.forest.decoder, chosen.attention[0] == FLASH_ATTENTION)


def _compile_layers(runner: ModelRunner, chosen: Optimizations) -> None:
    """The layers share their compiled code, for any number of tokens. It is compiled at the first call."""
    # Behind frozen embeddings the first layer's input needs no gradient, and it would be compiled apart from the rest.
    runner.model.get_input_embeddings().register_forward_hook(_require_grad)
    for layer in activations.checkpointable_layers(runner.model):
        # A graph break inside a checkpoint, as SDPA's blocks cause, would leave the whole layer uncompiled.
        for part in layer.children() if layer.gradient_checkpointing else [layer]:
            # Only the forward is compiled, which leaves the engines' hooks outside.
            part.forward = torch.compile(part.forward, dynamic=True)


_BEFORE_SHARDING, _AFTER_SHARDING, _AFTER_MEASURING = Stage

CONVERTERS = (
    # Dropout comes first, because how LoRA is fused depends on whether it has any.
    Converter(_disable_dropout, lambda chosen: chosen.disables_dropout, _BEFORE_SHARDING),
    Converter(_add_noise, lambda chosen: chosen.noise, _BEFORE_SHARDING),
    Converter(_autocast_experts, lambda chosen: True, _BEFORE_SHARDING),
    Converter(_fuse_token_rows, lambda chosen: chosen.slices_head or chosen.uses_ort, _BEFORE_SHARDING),
    # ZeRO-3 must know that the head's weights are read without calling it.
    Converter(_slice_head, lambda chosen: chosen.slices_head, _BEFORE_SHARDING),
    # The layers that mix tokens outside attention get their hooks here, before the engine adds its own.
    Converter(_read_forests, lambda chosen: chosen.reads_forests, _BEFORE_SHARDING),
    Converter(_unpad_layers, lambda chosen: chosen.unpads, _BEFORE_SHARDING),
    # Memory that loading has freed should go back to the system, so this waits until the weights are in place.
    Converter(_tune_allocators, lambda chosen: True, _AFTER_SHARDING),
    Converter(_run_in_ort, lambda chosen: chosen.uses_ort, _AFTER_SHARDING),
    # Which kernels the hub has depends on the device that the weights are on.
    Converter(_fetch_hub_kernels, lambda chosen: chosen.uses_hub_kernels, _AFTER_SHARDING),
    # Fusing looks at each linear layer's class, so whatever replaces such layers has to come before it.
    Converter(_fuse_lora, lambda chosen: chosen.fuses_lora, _AFTER_SHARDING),
    Converter(_fuse_packed_layers, lambda chosen: chosen.fuses_packed_layers, _AFTER_SHARDING),
    Converter(_fuse_layers, lambda chosen: chosen.fuses_layers, _AFTER_SHARDING),
    Converter(_speed_up_tower, lambda chosen: chosen.reads_forests, _AFTER_SHARDING),
    Converter(_multiply_in_fp8, lambda chosen: chosen.multiplies_in_fp8, _AFTER_SHARDING),
    Converter(_use_attention_kernel, lambda chosen: chosen.reads_forests and chosen.attention, _AFTER_SHARDING),
    Converter(_split_tokens, lambda chosen: chosen.context.size > 1, _AFTER_SHARDING),
    Converter(_replay_decoding, lambda chosen: chosen.replays_decoding, _AFTER_SHARDING),
    # The dry run comes back to these four as it climbs the ladder. Tiles wrap the fused forwards, and offloading wraps
    # the checkpoints.
    Converter(_size_slices, lambda chosen: chosen.slices_head and chosen.labels_per_slice, _AFTER_SHARDING),
    Converter(_checkpoint_layers, lambda chosen: chosen.savings.checkpointed_layers, _AFTER_SHARDING),
    Converter(_run_in_tiles, lambda chosen: chosen.savings.is_tiled, _AFTER_SHARDING),
    Converter(_offload_inputs, lambda chosen: chosen.savings.is_offloaded, _AFTER_SHARDING),
    # Compiling and graphs are last. They capture the forwards as they are now, checkpointed or not.
    Converter(_compile_loss, lambda chosen: chosen.compiles or chosen.compiles_pointwise, _AFTER_MEASURING),
    Converter(_compile_pointwise, lambda chosen: chosen.compiles_pointwise and chosen.fuses_layers, _AFTER_MEASURING),
    Converter(_compile_layers, lambda chosen: chosen.compiles_layers, _AFTER_MEASURING),
    Converter(_replay_training, lambda chosen: chosen.replays_training(chosen.savings), _AFTER_MEASURING),
)


def _start_compiler(device: torch.device) -> bool:
    try:
        torch.compile(lambda values: values.sin() + 1, fullgraph=True)(torch.zeros(8, device=device))
    except Exception as error:
        # torch.compile needs a C compiler, and on a GPU also Triton.
        log.warning(f"Nothing is compiled, because torch.compile does not work here: {repr(error)[:300]}")
        return False
    configure_compiler()
    return True


def configure_compiler() -> None:
    """Sets the compiler's options, which apply to the whole process until the call ends."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch
    from torch.fx.experimental import _config as shapes

    apply = end_of_the_call().enter_context
    # Code that fails to compile runs eagerly, with a warning. Backward is compiled with its forward, so that it can
    # fall back too.
    apply(dynamo.patch(suppress_errors=True))
    apply(functorch.patch(force_non_lazy_backward_lowering=True))
    # Sizes that are equal in the first micro-batch need not be in the next, but scales and epsilons never change.
    apply(shapes.patch(use_duck_shape=False))  # type: ignore[attr-defined]
    apply(dynamo.patch(specialize_float=True))
    # FlexAttention has a kernel for each bucket of lengths, in training and in evaluation.
    apply(dynamo.patch(recompile_limit=64))
    # A layer is small enough already for DDP to overlap its reductions.
    apply(dynamo.patch(optimize_ddp=False))


def _require_grad(module: torch.nn.Module, inputs: Any, output: Tensor) -> None:
    if output.is_leaf:
        output.requires_grad_(torch.is_grad_enabled())
