"""Steps that change nothing, taken before step 1 to create the optimizer's state and to size the micro-batches."""

import os
from collections.abc import Sequence

import numpy as np
import psutil
import torch
from accelerate.utils.memory import clear_device_cache

from llmfoundry.data.layout import MicroBatch, cut
from llmfoundry.data.steps import Example, TokenSequence
from llmfoundry.engines.engine import WEIGHT, Engine
from llmfoundry.preflight.work import ample_budget, microbatch_limit
from llmfoundry.training import tuning
from llmfoundry.training.out_of_memory import if_out_of_memory, is_out_of_memory
from llmfoundry.utils.exceptions import OutOfMemoryError
from llmfoundry.utils.terminal import log

# The rest is for what backward allocates in passing, and for fragmentation.
_USABLE_SHARE = 0.6
_PROBE_TOKENS = 16


def rehearse(engine: Engine, costliest: Example, compiles: bool) -> int:
    """Fail now if `costliest` does not fit. Returns the token budget of a micro-batch, the same on every rank."""
    config, layout = engine.setup.config, engine.setup.task.layout
    engine.set_training(True)
    engine.set_rate_factor(0)
    tuning.choose_kernels(engine)
    failure = OutOfMemoryError(
        f"The model, its optimizer and this example of {costliest.tokens:,} tokens do not fit in memory. Lower "
        "max_seq_len, or set activation_checkpointing: true, model.peft_config, fsdp_config or deepspeed_config."
    )
    with if_out_of_memory(failure.at(costliest.file, costliest.line)):
        _empty_step(engine, layout.collate([]))
        batch = max(cut([costliest], layout, microbatch_limit(config, 1)), key=lambda each: each.computed_tokens)
        bytes_per_token = _bytes_per_token(engine, costliest.sequences)
        affordable = _affordable_tokens(engine, bytes_per_token)
        setting = engine.module.model.supports_gradient_checkpointing and config.activation_checkpointing
        if setting is False:
            _empty_step(engine, batch)
        elif setting is True or affordable < batch.computed_tokens or not _fits(engine, batch):
            if setting == "auto":
                log.info(f"Activation checkpointing is on, to fit an example of {batch.computed_tokens:,} tokens.")
            engine.checkpoint_activations()
            # What is kept for each layer is small now, but one layer at a time is whole again during backward.
            layers = getattr(engine.module.model.config.get_text_config(), "num_hidden_layers", 1)
            kept = _bytes_per_token(engine, costliest.sequences)
            affordable = _affordable_tokens(engine, kept + 2 * bytes_per_token / layers)
            _empty_step(engine, batch)
        if compiles:
            tuning.compile_kernels(engine)
    return max(batch.computed_tokens, min(affordable, ample_budget(engine.world, batch.computed_tokens)))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _fits(engine: Engine, batch: MicroBatch) -> bool:
    """The estimate is linear in tokens, and misses attention that writes out its scores."""
    try:
        _empty_step(engine, batch)
        return True
    except (RuntimeError, MemoryError) as error:
        if not (is_out_of_memory(error) and engine.can_abandon_a_step):
            raise
    engine.optimizer.zero_grad()
    clear_device_cache(garbage_collection=True)
    return False


def _empty_step(engine: Engine, batch: MicroBatch) -> int:
    """A zero gradient at rate zero leaves weights and moments as they are. Returns the bytes kept for backward."""
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        # Gathered weights come and go, and their addresses are used again.
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        engine.backward(batch, 0.0, is_last=True)
    engine.update(1.0)
    return sum(storages.values())


def _bytes_per_token(engine: Engine, sequences: Sequence[TokenSequence]) -> float:
    """From two short sequences, whose difference leaves the weights out."""
    longest = max((sequence.ids for sequence in sequences), key=len)
    lengths = 2, min(2 + _PROBE_TOKENS, len(longest))
    # The lowest id is one that both sides of a translator have.
    probes = [TokenSequence(np.full(length, longest.min()), np.arange(length) > 0) for length in lengths]
    short, long = (_empty_step(engine, engine.setup.task.layout.collate([probe])) for probe in probes)
    return max(long - short, 1) / max(lengths[1] - lengths[0], 1)


def _affordable_tokens(engine: Engine, bytes_per_token: float) -> int:
    gradients = sum(piece.values.nbytes for piece in engine.pieces() if piece.kind == WEIGHT)
    tokens = _USABLE_SHARE * (free_bytes(engine.world.device) - gradients) / bytes_per_token
    return -int(engine.world.max([-tokens])[0])
