"""Estimates the memory that one micro-batch takes from the model's shapes, assuming Llama-like layers."""

from typing import Any

from llmfoundry.engines.precision import COMPUTE_DTYPES
from llmfoundry.models import architectures
from llmfoundry.models.attention_blocks import BLOCK_TOKENS
from llmfoundry.models.attention_choice import can_use_flash
from llmfoundry.models.attention_flash import KEYS_PER_CALL
from llmfoundry.models.head import LABELS_PER_SLICE
from llmfoundry.models.head_inputs import logit_cap
from llmfoundry.preflight.plan import Plan


def estimate_activations(plan: Plan) -> float:
    """Returns the peak bytes of the largest micro-batch.

    The peak comes at the output head or in the last layer's backward, while the other layers' activations are kept.
    """
    shape, (examples, tokens) = plan.task.architecture.get_text_config(), plan.work.largest_microbatch(plan.ample_limit)
    layers, (kept, passing) = getattr(shape, "num_hidden_layers", 1), _layer_bytes(plan, tokens)
    if is_checkpointed := plan.config.activation_checkpointing is True:
        kept, passing = _residual_width(plan) * getattr(shape, "hidden_size", 0), kept + passing
    labels = min(sum(each.labelled_tokens for each in examples), LABELS_PER_SLICE[plan.world.device.type])
    logits = (
        bytes_per_label(plan) * labels if plan.task.capabilities.slices_head else logit_bytes_per_token(plan) * tokens
    )
    if plan.compiles:
        # The compiled loss does not materialize the logits in fp32.
        logits = logits * _width(plan) // 4
    casts = _weight_cast_bytes(plan, is_checkpointed)
    # The last norm, the states that the head reads, and their gradient in fp32.
    outside = (8 + 2 * _width(plan)) * getattr(shape, "hidden_size", 0)
    return (
        (layers * kept + outside) * tokens
        + casts
        + max(logits + _head_gradient_bytes(plan), passing * tokens + gather_bytes(plan))
    )


def fixed_bytes(plan: Plan, is_checkpointed: bool) -> int:
    """Returns the bytes that a micro-batch takes regardless of its number of tokens."""
    return _head_gradient_bytes(plan) + _weight_cast_bytes(plan, is_checkpointed)


def gather_bytes(plan: Plan) -> int:
    """Returns the extra bytes of FlashAttention's backward.

    It copies a shared prefix's keys for each branch of the forest, and holds their gradient for each head.
    """
    if not plan.task.capabilities.packs or not _has_flash(plan):
        return 0
    examples, tokens = plan.work.largest_microbatch(plan.ample_limit)
    heads, key_heads, size = architectures.head_shape(plan.task.architecture)
    repeated = min(sum(each.tokens for each in examples), max(KEYS_PER_CALL, tokens)) - tokens
    return repeated * size * _width(plan) * (2 * heads + 4 * key_heads)


def bytes_per_label(plan: Plan) -> int:
    """Returns the bytes that one label takes in a slice of the head.

    They hold the logits in the compute dtype and in fp32, their gradient, and the derivative of any soft-cap.
    """
    shape, width = plan.task.architecture.get_text_config(), _width(plan)
    slope = 8 if logit_cap(plan.task.architecture) else 0
    return shape.vocab_size * (slope + (4 if width == 4 else 2 * width + 4))


def logit_bytes_per_token(plan: Plan) -> int:
    """Returns the bytes per token of full logits: the log-probabilities and two gradients, all in fp32."""
    if plan.task.capabilities.slices_head or plan.task.KIND.has_new_head:
        return 0
    return 3 * 4 * plan.task.architecture.get_text_config().vocab_size


def _head_gradient_bytes(plan: Plan) -> int:
    """Returns the bytes of a trained head's gradient for one micro-batch.

    In half precision that includes a 16-bit copy of the weight, and the gradient from one slice.
    """
    shape, width = plan.task.architecture.get_text_config(), _width(plan)
    if plan.task.KIND.has_new_head or not any(len(each) == shape.vocab_size for each in plan.trained.values()):
        return 0
    return shape.vocab_size * getattr(shape, "hidden_size", 0) * (4 if width == 4 else 4 + 2 * width)


def _layer_bytes(plan: Plan, tokens: int) -> tuple[float, float]:
    """Returns, in bytes per token, what one layer saves for backward and what its backward allocates temporarily."""
    shape, width, lora = plan.task.architecture.get_text_config(), _width(plan), plan.config.model.peft_config
    hidden = getattr(shape, "hidden_size", 0)
    inner = _mlp_width(shape)
    if not plan.task.capabilities.packs:
        queries = keys = hidden
        attention = 4 * hidden
    else:
        heads, key_heads, size = architectures.head_shape(plan.task.architecture)
        queries, keys = heads * size, key_heads * size
        attention = _attention_values(plan, queries, keys, tokens)
    if plan.compiles:
        # Norms and the activation function are computed again in backward.
        return width * (2 * hidden + attention + 3 * inner) + 2 * _residual_width(plan) * hidden, 2 * width * inner
    # A norm keeps its input in fp32, and if it is trained the normalized values too.
    normed = 2 * hidden + (queries + keys) * shape.model_type.startswith(("qwen3", "gemma3"))
    # Each linear layer keeps a copy of its input if it has to cast it, or applies dropout to it.
    has_copies = lora.lora_dropout if lora else width < 4
    inputs = (5 if has_copies else 2) * hidden + inner
    masks = inputs + queries if lora and lora.lora_dropout else 0
    return (4 if lora else 8) * normed + width * (inputs + attention + 3 * inner) + masks, 2 * width * inner


def _mlp_width(shape: Any) -> int:
    """Returns the MLP's intermediate size, summed over the experts that a token is routed to."""
    width = getattr(shape, "moe_intermediate_size", None) or getattr(shape, "intermediate_size", None)
    width = width or 4 * getattr(shape, "hidden_size", 0)
    experts = getattr(shape, "num_experts_per_tok", None) or getattr(shape, "top_k_experts", None) or 1
    return (width if isinstance(width, int) else max(width)) * experts


def _attention_values(plan: Plan, queries: int, keys: int, tokens: int) -> int:
    device = plan.world.device
    if _has_flash(plan):
        return 2 * queries + 2 * keys
    # SDPA's blocks keep their outputs, the joined output and a mask. On a GPU they repeat the keys for each head.
    return 3 * queries + 2 * (keys if device.type == "cpu" else queries) + min(tokens, BLOCK_TOKENS[device.type])


def _has_flash(plan: Plan) -> bool:
    return can_use_flash(plan.task.architecture, COMPUTE_DTYPES[plan.precision], plan.world.device)


def _weight_cast_bytes(plan: Plan, is_checkpointed: bool) -> int:
    """Returns the bytes of the 16-bit copies of fp32 matrices that autocast keeps until backward.

    It keeps those of all layers, or of one layer under activation checkpointing.
    """
    shape = plan.task.architecture.get_text_config()
    if _width(plan) == 4 or (plan.config.fsdp_config and plan.engine.is_sharded):
        return 0
    matrices = sum(each.numel() for each in plan.trained.values() if each.dim() > 1 and len(each) != shape.vocab_size)
    return _width(plan) * matrices // (getattr(shape, "num_hidden_layers", 1) if is_checkpointed else 1)


def _width(plan: Plan) -> int:
    return COMPUTE_DTYPES[plan.precision].itemsize


def _residual_width(plan: Plan) -> int:
    """Returns the bytes per value of the residual stream, which has the dtype of the embeddings."""
    return _width(plan) if plan.config.model.peft_config else 4
