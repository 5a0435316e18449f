"""Estimates the memory that each device will need, from the model's shapes and the run's optimizations alone."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch

from llmfoundry.data.batch.forest import CHUNK_TOKENS, MOST_CHUNK_EXPANSION
from llmfoundry.data.batch.layout import MicroBatchLimit
from llmfoundry.distributed.world import World
from llmfoundry.engines.choice import choose_engine
from llmfoundry.engines.engine import sharded_layers
from llmfoundry.models.activations import FEWEST_TOKENS_PER_TILE, TILES, ActivationSavings
from llmfoundry.models.attention.blocks import BLOCK_TOKENS
from llmfoundry.models.attention.choice import FLASH_ATTENTION
from llmfoundry.models.attention.flash import KEYS_PER_CALL, REPEATED_KEYS_IN_A_GRAPH
from llmfoundry.models.families import family_of, head_shape, untied_embeddings
from llmfoundry.models.fused.head import LABELS_PER_SLICE, logit_cap
from llmfoundry.models.graphs import LENGTHS_PER_DOUBLING
from llmfoundry.models.hybrid.mixers import mixers_in, state_shape
from llmfoundry.models.lora.targets import fused_experts
from llmfoundry.models.optimize import Optimizations
from llmfoundry.models.quantization import saved_bytes
from llmfoundry.preflight.memory import ladder
from llmfoundry.preflight.memory.tower import TowerActivations, frozen_tower_bytes
from llmfoundry.preflight.plan import Plan
from llmfoundry.utils.memory import total_host_bytes

# Python, torch and the tokenizer on a CPU; the context and kernels on a GPU.
RUNTIME_BYTES = 600_000_000
# The share of the free memory that micro-batches may use. The rest is for fragmentation and, outside CUDA, for other
# programs.
USABLE_SHARE = {"cuda": 0.85, "mps": 0.6, "cpu": 0.6}
# Resident bytes for each byte of activations, measured with glibc, which cannot reuse all the freed memory it keeps.
_FRAGMENTATION = 1.35
# Those of the layer at work, and of the one that is being fetched.
_INPUTS_UNDER_OFFLOAD = 2
# The outputs of the two norms, the sum between them, and the gradients that reach the layer and leave its MLP.
_UNTILED_STATES = 5

_Parameters = Collection[torch.nn.Parameter]


@dataclass(frozen=True)
class Memory:
    """The estimated memory of one device, in bytes."""

    weights: int
    gradients: int
    optimizer: int
    buffers: int
    """The weights that a sharding engine has gathered."""

    activations: int = 0
    sampling: int = 0
    """What sampling needs beyond the memory that the activations take after it."""

    runtime: int = RUNTIME_BYTES

    @property
    def total(self) -> int:
        return sum(vars(self).values())

    @property
    def model(self) -> int:
        """The bytes of the weights, the gradients and the optimizer's state."""
        return self.weights + self.gradients + self.optimizer


@dataclass(frozen=True)
class Load:
    """The size of a micro-batch, on all the ranks that split it."""

    tokens: int
    labels: int
    unshared_tokens: int
    sequences: int

    @classmethod
    def of(cls, plan: Plan, limit: MicroBatchLimit) -> Self:
        """Returns the largest one that the run's first steps or its longest example have under this limit."""
        examples, tokens = plan.work.largest_microbatch(limit)
        labels, unshared = sum(each.labelled_tokens for each in examples), sum(each.tokens for each in examples)
        return cls(tokens, labels, unshared, sum(len(each.sequences) for each in examples))

    @classmethod
    def of_one_row(cls, tokens: int) -> Self:
        return cls(tokens, tokens, tokens, sequences=1)


@dataclass(frozen=True)
class Fit:
    """The first rung of the ladder on which a micro-batch is expected to fit, or else the last one."""

    savings: ActivationSavings
    activations: int
    room: int
    """The bytes that the device has left for activations."""

    usable_room: float

    @property
    def is_safe(self) -> bool:
        return self.activations <= self.usable_room


def estimate_memory(plan: Plan) -> Memory:
    fit, device = fit_of(plan), plan.world.device
    ample = Activations(plan).peak(fit.savings, Load.of(plan, plan.ample_limit), LABELS_PER_SLICE[device.type])
    if device.type == "cuda":
        # The micro-batches and the head's slice shrink to fit the GPU's remaining memory.
        ample = min(ample, max(fit.activations, int(fit.usable_room)))
    return replace(memory_of_model(plan), activations=ample)


def memory_of_model(plan: Plan) -> Memory:
    config, fractions, trained = plan.config, plan.engine.fractions, plan.trained_count
    width = plan.optimizations.dtype.itemsize
    weights = 4 * trained + (width if config.model.peft_config else 4) * (plan.parameter_count - trained)
    weights -= saved_bytes(plan.quantized_count, config.model.quantization, width)
    # A named reference is unloaded before the model loads, but a teacher stays in memory.
    frozen = plan.frozen_bytes if config.objective.has_teacher else 0
    if plan.copies_reference:
        # The copy of the starting weights is sharded and offloaded as the moments are.
        frozen += int(fractions.moments * 4 * trained)
    frozen += frozen_tower_bytes(plan.task, plan.skeleton.model, width)
    return Memory(
        weights=int(fractions.weights * weights) + plan.classifier_bytes + frozen,
        gradients=int(fractions.gradients * 4 * trained),
        optimizer=int(fractions.moments * plan.optimizer_bytes + fractions.master_weights * 4 * trained),
        buffers=_engine_buffers(plan).gathered,
    )


def fit_of(plan: Plan, load: Load | None = None, capacity: int | None = None) -> Fit:
    """`load` is by default the smallest micro-batch that the run must be able to compute."""
    load, memory, activations = load or Load.of(plan, plan.least_limit), memory_of_model(plan), Activations(plan)
    room = (device_capacity(plan.world) if capacity is None else capacity) - memory.model - memory.buffers
    usable = USABLE_SHARE[plan.world.device.type] * room
    for savings in ladder.rungs(plan):
        for_tokens = activations.peak(savings, load, labels_per_slice=0)
        labels = ladder.labels_per_slice(usable, for_tokens, activations.per_label, plan.world.device)
        if (fit := Fit(savings, activations.peak(savings, load, labels), room, usable)).is_safe:
            break
    return fit


def offloaded_bytes(plan: Plan) -> int:
    """Returns the bytes of weights, gradients, optimizer state and activations that a rank keeps in host memory."""
    if plan.world.device.type != "cuda":
        return 0
    on_the_host = choose_engine(plan.config, replace(plan.world, device=torch.device("cpu")))
    of_model = memory_of_model(replace(plan, engine=on_the_host)).model - memory_of_model(plan).model
    if not fit_of(plan).savings.is_offloaded:
        return of_model
    # A run that is told to offload may have room for more than its smallest micro-batch.
    ample = Load.of(plan, plan.ample_limit)
    load = ample if fit_of(plan, ample).is_safe else Load.of(plan, plan.least_limit)
    return of_model + Activations(plan).of_layer_inputs(load)


def device_capacity(world: World) -> int:
    if world.planned_gpu_bytes:
        return world.planned_gpu_bytes - RUNTIME_BYTES
    if (device := world.device).type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return int(total * torch.cuda.get_per_process_memory_fraction(device))
    return total_host_bytes()


class Activations:
    """The bytes that one micro-batch takes on one rank, assuming Llama-like layers."""

    def __init__(self, plan: Plan, chosen: Optimizations | None = None) -> None:
        """`chosen` is by default the plan's record. The dry run has the one that the device has confirmed."""
        self._plan, self._chosen = plan, chosen or plan.optimizations
        self._shape, self._lora = plan.task.architecture.get_text_config(), plan.config.model.peft_config
        self._width, self._ranks = self._chosen.dtype.itemsize, plan.world.context.size
        self._hidden = getattr(self._shape, "hidden_size", 0)
        self._layers = getattr(self._shape, "num_hidden_layers", 1)
        self._has_flash = self._chosen.attention[0] == FLASH_ATTENTION
        # A token of the residual stream, which has the dtype of the embeddings.
        self._residual = self._hidden * (self._width if self._lora else 4)
        self._buffers, self._tower = _engine_buffers(plan), TowerActivations(plan)

    def peak(self, savings: ActivationSavings, load: Load, labels_per_slice: int) -> int:
        """The peak comes at the output head, or in a layer's backward while the earlier layers' are still kept."""
        of_tower, savings = self._tower.per_token(savings) * load.tokens, self._tower.of_text(savings)
        tokens, (kept, passing) = load.tokens / self._ranks, self._of_a_layer(load)
        of_layers = self._layers * (1 - savings.checkpointed_share) * kept + self._of_checkpoints(savings)
        if savings.checkpointed_share == 1:
            passing = (kept + passing) * self._share_of_a_layer(savings, load)
        logits = self.per_label * min(load.labels, labels_per_slice) + self._of_full_logits * load.tokens
        if self._chosen.compiles or self._chosen.compiles_pointwise:
            # The compiled loss does not materialize the logits in fp32.
            logits = logits * self._width // 4
        # The last norm, the states that the head reads, and their gradient in fp32.
        outside = (8 + 2 * self._width) * self._hidden * tokens
        at_head = outside + logits + self._of_head_gradient
        in_layer = (0 if savings.is_tiled else outside) + passing * tokens
        in_layer += self.of_gathered_keys(load, savings) + self._buffers.in_a_layer
        peak = of_tower + of_layers * tokens + self._of_weight_copies(savings) + max(at_head, in_layer)
        peak += (self._copies_of_a_pass(savings) - 1) * (of_layers + passing) * tokens + self.fixed_in_graphs(savings)
        peak = max(peak, self._buffers.at_the_ends, self._tower.at_work * load.tokens)
        return int(peak * (_FRAGMENTATION if self._chosen.keeps_freed_memory else 1))

    def kept_per_token(self, load: Load) -> float:
        """Returns what all layers keep without checkpointing, for each token of the micro-batch."""
        return self._layers * self._of_a_layer(load)[0] / self._ranks

    def per_token(self, savings: ActivationSavings, load: Load, kept: float) -> float:
        """Returns what a token takes under `savings`, given a measurement in place of `kept_per_token`."""
        of_tower, savings = self._tower.per_token(savings), self._tower.of_text(savings)
        # Backward holds one layer's gradients at a time and, under checkpointing, that layer's recomputed activations.
        at_work = 2 * kept / self._layers * self._share_of_a_layer(savings, load)
        of_layers = (1 - savings.checkpointed_share) * kept + self._of_checkpoints(savings) / self._ranks
        of_text = (of_layers + at_work) * self._copies_of_a_pass(savings) + self._of_full_logits
        return max(of_text + of_tower, self._tower.at_work)

    def fixed(self, savings: ActivationSavings) -> int:
        """Returns what a micro-batch takes regardless of its number of tokens."""
        return self._of_head_gradient + self._of_weight_copies(savings)

    def fixed_in_graphs(self, savings: ActivationSavings) -> int:
        """CUDA graphs have their own copies of the weights, and their own gradient, which autograd gets a copy of."""
        if not self._chosen.replays_training(savings):
            return 0
        return self._of_weight_copies(savings) + 2 * 4 * self._plan.trained_count

    @cached_property
    def per_label(self) -> int:
        """A label in a slice of the head has logits in the compute dtype and in fp32, and their gradient."""
        if not self._chosen.slices_head:
            return 0
        if self._chosen.device.type == "cpu":
            # The loss takes a small piece at a time, and puts its gradient in the logits' place.
            return self._shape.vocab_size * self._width
        slope_of_the_cap = 8 if logit_cap(self._plan.task.architecture) else 0
        return self._shape.vocab_size * (slope_of_the_cap + (4 if self._width == 4 else 2 * self._width + 4))

    def of_layer_inputs(self, load: Load) -> int:
        return self._layers * self._residual * load.tokens // self._ranks

    def of_gathered_keys(self, load: Load, savings: ActivationSavings) -> int:
        """FlashAttention's backward copies a shared prefix's keys for each branch, and has a gradient for each head."""
        if not self._has_flash:
            return 0
        heads, key_heads, size = head_shape(self._plan.task.architecture)
        in_a_graph = load.tokens + REPEATED_KEYS_IN_A_GRAPH if self._chosen.replays_training(savings) else 0
        repeated = min(load.unshared_tokens, max(KEYS_PER_CALL, load.tokens, in_a_graph)) - load.tokens
        of_a_pass = repeated * size * self._width * (2 * heads + 4 * key_heads) // self._ranks
        return int(of_a_pass * self._copies_of_a_pass(savings))

    def _copies_of_a_pass(self, savings: ActivationSavings) -> float:
        """CUDA graphs hold on to the memory of a padded pass, and the first pass of each shape runs beside it."""
        return 2 * (1 + 1 / LENGTHS_PER_DOUBLING) if self._chosen.replays_training(savings) else 1

    def _of_checkpoints(self, savings: ActivationSavings) -> float:
        """Returns what the checkpointed layers keep on the device, for each token."""
        inputs = _INPUTS_UNDER_OFFLOAD if savings.is_offloaded else savings.checkpointed_share * self._layers
        return inputs * self._residual

    def _share_of_a_layer(self, savings: ActivationSavings, load: Load) -> float:
        """Returns how much of the memory of a layer's backward is needed. Tiles leave attention, and what it reads."""
        if not savings.is_tiled:
            return 1
        tiles = min(TILES, max(1, load.tokens // self._ranks // FEWEST_TOKENS_PER_TILE))
        untiled = self._width * self._attention_values(load) + _UNTILED_STATES * self._residual
        return min(1, untiled / sum(self._of_a_layer(load)) + 1 / tiles)

    def _of_a_layer(self, load: Load) -> tuple[float, float]:
        """Returns, for each token, what one layer saves for backward and what its backward allocates temporarily."""
        width, hidden, inner, lora = self._width, self._hidden, mlp_width(self._shape), self._lora
        kept, passing = width * (2 * hidden + self._attention_values(load) + 3 * inner), 2 * width * inner
        kept += self._of_recurrences(load) // self._layers
        if self._chosen.compiles_layers:
            # Norms and the activation function are computed again in backward.
            return kept + 2 * self._residual, passing
        queries, keys = self._queries_and_keys
        of_head_norms = queries + keys if self._shape.model_type.startswith(("qwen3", "gemma3")) else 0
        masks = 5 * hidden + inner + queries if lora and lora.lora_dropout else 0
        # Experts are not fused, so a mixture of experts counts as having stock layers.
        family = family_of(self._plan.task.architecture)
        if self._chosen.fuses_layers and family and family.is_dense:
            # A norm keeps its input as it is, and SwiGLU does not keep its activation.
            return kept + 2 * self._residual + width * of_head_norms + masks, passing
        # A norm keeps its input in fp32, and if it is trained the normalized values too.
        of_norms = (4 if lora else 8) * (2 * hidden + of_head_norms)
        # Each linear layer keeps a copy of its input if it has to cast it, or if peft applies dropout to it.
        has_copies = lora.lora_dropout and self._plan.engine.gathers_for_each_module if lora else width < 4
        return kept + of_norms + width * (inner + (3 * hidden if has_copies else 0)) + masks, passing

    def _of_recurrences(self, load: Load) -> int:
        """Returns what a hybrid's recurrences keep for each token, in fp32. Each branch adds about one chunk."""
        expansion = min(MOST_CHUNK_EXPANSION, 1 + CHUNK_TOKENS * load.sequences / max(1, load.tokens))
        return int(4 * expansion * self._values_of_recurrences)

    @cached_property
    def _values_of_recurrences(self) -> int:
        """A head keeps its inputs and outputs, a few scores for each pair in a chunk, and a state for each chunk."""
        shapes = (state_shape(mixer) for _, mixer in mixers_in(self._plan.skeleton.model))
        return sum(
            heads * (3 * (key + value) + 4 * CHUNK_TOKENS + key * value // CHUNK_TOKENS) for heads, key, value in shapes
        )

    def _attention_values(self, load: Load) -> int:
        device, (queries, keys) = self._chosen.device.type, self._queries_and_keys
        if self._has_flash or not self._chosen.reads_forests:
            return 2 * queries + 2 * keys
        # On a GPU, SDPA's blocks repeat the keys for each head. Several also keep their joined output, and masks.
        of_blocks = 0 if load.sequences == 1 else queries + min(load.tokens, BLOCK_TOKENS[device])
        return 2 * queries + 2 * (keys if device == "cpu" else queries) + of_blocks

    @cached_property
    def _queries_and_keys(self) -> tuple[int, int]:
        """Their widths, over all heads."""
        if not self._chosen.reads_forests:
            return self._hidden, self._hidden
        heads, key_heads, size = head_shape(self._plan.task.architecture)
        return heads * size, key_heads * size

    @cached_property
    def _of_full_logits(self) -> int:
        """Without the sliced head, each token has the log-probabilities and two gradients, all in fp32."""
        return 0 if self._chosen.slices_head or self._plan.task.KIND.has_new_head else 3 * 4 * self._shape.vocab_size

    @cached_property
    def _of_head_gradient(self) -> int:
        """In half precision, a trained head also has a 16-bit copy of its weight, and the gradient from one slice."""
        plan = self._plan
        if plan.task.KIND.has_new_head or all(len(each) != self._shape.vocab_size for each in plan.trained.values()):
            return 0
        return self._shape.vocab_size * self._hidden * (4 if self._width == 4 else 4 + 2 * self._width)

    def _of_weight_copies(self, savings: ActivationSavings) -> int:
        """They are kept until backward in each layer that is not checkpointed, and in the one that is at work."""
        kept_share = max(1 - savings.checkpointed_share, 1 / self._layers)
        return self._width * int(kept_share * self._copied_weights)

    @cached_property
    def _copied_weights(self) -> int:
        """Autocast copies the matrices that are in fp32, and the experts that ZeRO-3 has gathered stay too."""
        plan, vocabulary = self._plan, self._shape.vocab_size
        matrices = set(fused_experts(plan.skeleton).values()) if plan.engine.gathers_for_each_module else set()
        if self._width < 4 and not (plan.config.fsdp_config and plan.engine.is_sharded):
            matrices.update(each for each in plan.trained.values() if each.dim() > 1 and len(each) != vocabulary)
        return _count(matrices)


def mlp_width(shape: Any) -> int:
    """Returns the MLP's intermediate size, summed over the experts that a token is routed to."""
    width = getattr(shape, "moe_intermediate_size", None) or getattr(shape, "intermediate_size", None)
    width = width or 4 * getattr(shape, "hidden_size", 0)
    experts = getattr(shape, "num_experts_per_tok", None) or getattr(shape, "top_k_experts", None) or 1
    return (width if isinstance(width, int) else max(width)) * experts


@dataclass(frozen=True)
class _Buffers:
    """The bytes that a sharding engine holds beside its shards: gathered weights, and gradients on their way out.

    The last two come and go, so they count against the activations of their moment.
    """

    gathered: int = 0
    in_a_layer: int = 0
    at_the_ends: int = 0
    """Before the first layer's forward and after its backward, when no activations are kept."""


def _engine_buffers(plan: Plan) -> _Buffers:
    if not plan.engine.is_sharded:
        return _Buffers()
    layers = [set(each.parameters()) for each in sharded_layers(plan.skeleton)]
    embeddings = set(module.parameters()) if (module := untied_embeddings(plan.skeleton.model)) else set()
    outer = set(plan.skeleton.parameters()).difference(*layers, embeddings)
    layer = max(layers, key=_count, default=set())
    # A whole gradient is copied to be reduced.
    layer_gradients, outer_gradients = (8 * _trained_count(each) for each in (layer, outer))
    if plan.config.deepspeed_config and not plan.engine.gathers_for_each_module:
        return _Buffers(0, layer_gradients, outer_gradients)
    outer_weights = gathered_bytes(plan, outer)
    layer_weights = gathered_bytes(plan, layer, plan.quantized_count // max(1, len(layers)))
    return _Buffers(
        # The head stays gathered through a micro-batch. While one layer works, the next one is arriving.
        gathered=outer_weights + 2 * layer_weights,
        in_a_layer=layer_gradients,
        # Weights arrive in one buffer, and are copied to another.
        at_the_ends=max(outer_gradients, outer_weights, 2 * gathered_bytes(plan, embeddings)),
    )


def gathered_bytes(plan: Plan, parameters: _Parameters, quantized: int = 0) -> int:
    config, width = plan.config, plan.optimizations.dtype.itemsize
    # ZeRO-3 sends trained weights in the compute type, and then widens them again.
    is_widened = config.deepspeed_config or (config.fsdp_config and config.fsdp_config.mixed_precision == "FULL")
    widened = _trained_count(parameters) if is_widened else 0
    return width * _count(parameters) + (4 - width) * widened - saved_bytes(quantized, config.model.quantization, width)


def _count(parameters: _Parameters) -> int:
    return sum(each.numel() for each in parameters)


def _trained_count(parameters: _Parameters) -> int:
    return _count([each for each in parameters if each.requires_grad])
