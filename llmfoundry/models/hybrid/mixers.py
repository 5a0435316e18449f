"""The forwards of the layers that mix tokens outside attention: short convolutions, gated delta nets and Mamba-2.

They read the model's own weights, and run once for each token. Only the convolution and the recurrence look at earlier
tokens, and those go through a `MixerPlan`, as attention goes through its plan.
"""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from llmfoundry.models.attention.forest import FOREST_ATTENTION
from llmfoundry.models.families import family_of
from llmfoundry.models.forwards import replace_forward
from llmfoundry.models.hybrid.plan import MixerPlan
from llmfoundry.models.hybrid.recurrences import DeltaRule, SelectiveScan
from llmfoundry.utils.exceptions import ConfigError


def mixers_in(model: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each mixer after the layer that it is in. Other models than hybrids have none."""
    family = family_of(model.config)
    ending = family and (family.recurrent_layer or family.convolution_layer)
    for layer in model.modules() if ending else ():
        yield from ((layer, each) for each in layer.children() if type(each).__name__.endswith(str(ending)))


def use_mixer_plans(decoder: Any) -> None:
    """From now on the decoder takes a `mixer_plan`, unless it has its stock attention."""
    for layer, mixer in [*mixers_in(decoder)]:
        replace_forward(mixer, _forward)
        mixer.config, mixer.project = decoder.config, _one_by_one
        layer.register_forward_pre_hook(_hand_over, with_kwargs=True)


def state_shape(mixer: Any) -> tuple[int, int, int]:
    """Returns the heads of a mixer's recurrent state, the size of its keys and that of its values."""
    if hasattr(mixer, "num_v_heads"):
        return mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim
    return (mixer.num_heads, mixer.ssm_state_size, mixer.head_dim) if hasattr(mixer, "A_log") else (0, 0, 0)


def _hand_over(layer: Any, arguments: Any, named: dict[str, Any]) -> None:
    """In transformers 5.17 some layers do not hand their arguments on to the mixer."""
    for mixer in layer.children():
        if type(mixer).forward is _forward and "mixer_plan" in named:
            mixer.handed_plan = named["mixer_plan"]
            # A kernel from the hub may have replaced the whole forward, and would read the forest as one sequence.
            vars(mixer).pop("forward", None)


def _forward(mixer: Any, hidden_states: Tensor, *arguments: Any, **named: Any) -> Tensor:
    plan = vars(mixer).pop("handed_plan", named.get("mixer_plan"))
    if plan is None and mixer.config._attn_implementation == FOREST_ATTENTION:
        raise ConfigError("fast_path", "this transformers gives these layers no forest. Set it to false.")
    if plan is None:
        return mixer.stock_forward(hidden_states, *arguments, **named)
    forward = _delta_net if hasattr(mixer, "num_v_heads") else _mamba if hasattr(mixer, "A_log") else _short_convolution
    return forward(mixer, hidden_states.squeeze(0), plan)[None]


def _short_convolution(mixer: Any, states: Tensor, plan: MixerPlan) -> Tensor:
    before, after, values = mixer.in_proj(states).chunk(3, -1)
    return mixer.out_proj(after * _convolved(mixer, mixer.conv, before * values, plan))


def _delta_net(mixer: Any, states: Tensor, plan: MixerPlan) -> Tensor:
    mixed, gate, strength, time = _delta_projections(mixer, states)
    heads, key_size, value_size = state_shape(mixer)
    query, key, value = _convolved(mixer, mixer.conv1d, mixed, plan).split([*[mixer.key_dim] * 2, mixer.value_dim], -1)
    query, key = (
        each.unflatten(1, (-1, 1, key_size)).expand(-1, -1, heads // mixer.num_k_heads, -1) for each in (query, key)
    )
    log_decay = -mixer.A_log.float().exp() * F.softplus(time.float() + mixer.dt_bias)
    beta = strength.sigmoid() * (2 if getattr(mixer, "allow_neg_eigval", False) else 1)
    values = query.flatten(1, 2), key.flatten(1, 2), value.unflatten(1, (heads, value_size))
    output = plan.scan(DeltaRule(_code_of(mixer)), values, (log_decay, beta))
    norm, last = (mixer.o_norm, mixer.o_proj) if hasattr(mixer, "o_proj") else (mixer.norm, mixer.out_proj)
    return mixer.project(norm(output, gate.unflatten(1, (heads, -1))).flatten(1), last)[0]


def _delta_projections(mixer: Any, states: Tensor) -> Sequence[Tensor]:
    """Returns the queries, keys and values side by side, the output's gate, and the inputs of beta and of the decay."""
    if hasattr(mixer, "in_proj_qkv"):
        return mixer.project(states, mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a)
    if hasattr(mixer, "in_proj_qkvz"):
        joined = mixer.project(states[None], mixer.in_proj_qkvz, mixer.in_proj_ba)
        parts = [each.squeeze(0).flatten(1) for each in mixer.fix_query_key_value_ordering(*joined)]
    else:
        parts = [getattr(mixer, f"{name}_proj")(states) for name in "qkvgba"]
    return torch.cat(parts[:3], -1), *parts[3:]


def _mamba(mixer: Any, states: Tensor, plan: MixerPlan) -> Tensor:
    if hasattr(mixer, "mup_vector"):
        projected = mixer.in_proj(states * mixer.ssm_in_multiplier) * mixer.mup_vector.flatten()
    else:
        projected = mixer.in_proj(states)
    heads, state_size, head_size = state_shape(mixer)
    gate, mixed, times = projected.split([heads * head_size, mixer.conv_dim, heads], -1)
    sizes = [heads * head_size, *[mixer.n_groups * state_size] * 2]
    values, *writes_and_reads = _convolved(mixer, mixer.conv1d, mixed, plan).split(sizes, -1)
    inputs = values.unflatten(1, (heads, -1)), *(each.unflatten(1, (-1, state_size)) for each in writes_and_reads)
    times = F.softplus(times.float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    scan = SelectiveScan(_code_of(mixer), -mixer.A_log.float().exp(), mixer.D, mixer.chunk_size)
    output, gate = plan.scan(scan, inputs, [times]).flatten(1)[None], gate[None]
    output = mixer.norm(output, gate) if getattr(mixer, "mamba_rms_norm", True) else output * F.silu(gate)
    return mixer.out_proj(output.squeeze(0).to(states.dtype))


def _one_by_one(inputs: Tensor, *layers: Any) -> list[Tensor]:
    """Fused layers put their own function in its place."""
    return [each(inputs) for each in layers]


def _convolved(mixer: Any, layer: Any, values: Tensor, plan: MixerPlan) -> Tensor:
    convolution = partial(_convolution, mixer, layer.weight, layer.bias)
    return plan.convolve(convolution, layer.weight.shape[-1] - 1, values)


def _convolution(mixer: Any, weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    activation = getattr(mixer, "activation", None)
    if not rows.is_cpu:
        output = _code_of(mixer).causal_conv1d_fn(rows.mT, weight.squeeze(1), bias, activation=activation)
        return output.mT[:, weight.shape[-1] - 1 :]
    # As an image with its channels last, it is not transposed.
    output = F.conv2d(rows.mT[:, :, None].to(weight.dtype), weight[:, :, None], bias, groups=len(weight)).squeeze(2).mT
    return (ACT2FN[activation](output) if activation else output).to(rows.dtype)


def _code_of(mixer: Any) -> Any:
    return sys.modules[mixer.stock_forward.__module__]
