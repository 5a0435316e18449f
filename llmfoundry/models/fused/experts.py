"""What transformers' grouped products of fused experts lack: LoRA, autocast, and matrices of any size.

LoRA is computed on the tokens that each expert gets. peft adds the adapters to all experts' weights in each forward.
That keeps a second copy of those weights for backward, and computes their whole gradient, as full finetuning would.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import _grouped_linear

from llmfoundry.models.forwards import replace_forward
from llmfoundry.models.fused.lora import ADAPTER, applies_its_adapter
from llmfoundry.models.fused.matmul import compute_dtype

# A grouped product needs rows of a multiple of 16 bytes.
_SIZE_MULTIPLE = 8
# With more rows than this for each expert, a loop over the experts keeps a GPU busy.
_FEW_ROWS = 512
_ROWS_PER_BLOCK = 64


def ungroup_odd_experts(model: torch.nn.Module) -> None:
    """Has transformers loop over the experts if their sizes suit no grouped product."""
    for experts in _grouped_experts(model):
        if any(size % _SIZE_MULTIPLE for each in _matrices(experts).values() for size in each.shape[1:]):
            experts.config._experts_implementation = "eager"


def autocast_experts(model: torch.nn.Module) -> None:
    for experts in _grouped_experts(model):
        if any(each.requires_grad for each in _matrices(experts).values()):
            replace_forward(experts, _with_autocast)


def _grouped_experts(model: torch.nn.Module) -> list[Any]:
    return [each for each in model.modules() if "has_gate" in vars(each)]


def _with_autocast(experts: Any, *arguments: Any, **named: Any) -> Tensor:
    """Autocast leaves a grouped product alone, and transformers would widen its input to the weights' fp32."""
    cast = copy.copy(experts)
    vars(cast).update({name: each.to(compute_dtype(each)) for name, each in _matrices(experts).items()})
    return cast.stock_forward(*arguments, **named)


def _matrices(experts: torch.nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in experts.named_parameters(recurse=False) if each.dim() == 3}


def outermost_wrappers(model: torch.nn.Module) -> list[Any]:
    """peft wraps a module once for each of its parameters that is adapted."""
    wrappers: list[Any] = [each for each in model.modules() if type(each) is ParamWrapper]
    inner = {each.base_layer for each in wrappers}
    return [each for each in wrappers if each not in inner]


def fuse_expert_adapters(model: torch.nn.Module) -> None:
    """Replace peft's forward of adapted experts, unless transformers does not group their products, as in Llama 4."""
    for wrapper in outermost_wrappers(model):
        experts = wrapper.get_base_layer()
        is_grouped = hasattr(experts, "has_gate") and experts.config._experts_implementation in ("auto", "grouped_mm")
        adapts_matrices = all(each.get_param().dim() == 3 for each in _by_parameter(wrapper).values())
        if is_grouped and adapts_matrices and not getattr(experts, "has_post_expert_norm", False):
            wrapper.__class__ = FusedLoraExperts


class FusedLoraExperts(ParamWrapper):
    """The outermost of the wrappers that peft puts around the experts."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not applies_its_adapter(self):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        experts: Any = self.get_base_layer()
        owners, order = top_k_index.flatten().sort(stable=True)
        every_expert = torch.arange(experts.num_experts, device=owners.device)
        ends = torch.searchsorted(owners, every_expert, right=True, out_int32=True)
        rows = hidden_states.index_select(0, order // top_k_index.shape[1])  # [tokens * top_k, width], by expert
        if experts.has_gate:
            inner = experts._apply_gate(self._project("gate_up_proj", rows, owners, ends))
        else:
            inner = experts.act_fn(self._project("up_proj", rows, owners, ends))
        outputs = self._project("down_proj", inner, owners, ends).index_select(0, order.argsort())
        return (outputs.view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _project(self, name: str, rows: Tensor, owners: Tensor, ends: Tensor) -> Tensor:
        experts: Any = self.get_base_layer()
        weight = getattr(experts, name)
        rows = rows.to(weight.dtype)
        outputs = _grouped_linear(rows, weight, offs=ends, is_transposed=experts.is_transposed)
        if experts.has_bias:
            outputs = outputs + getattr(experts, f"{name}_bias")[owners]
        if not (wrapper := _by_parameter(self).get(name)):
            return outputs
        rank = wrapper.r[ADAPTER]
        down = wrapper.lora_A[ADAPTER].weight.view(len(weight), rank, -1)  # [experts, rank, inputs]
        up = wrapper.lora_B[ADAPTER].weight.view(-1, rank, len(weight)).permute(2, 0, 1)  # [experts, outputs, rank]
        if waits_for_groups(rows) and len(rows) <= _FEW_ROWS * len(weight):
            # Backward lays the blocks out again, so no more is kept than for grouped products.
            options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
            return outputs + checkpoint(_in_blocks, rows, down, up, wrapper.scaling[ADAPTER], owners, ends, **options)
        padding = -rank % _SIZE_MULTIPLE
        down = F.pad(down.to(weight.dtype), (0, 0, 0, padding))
        up = F.pad(up.to(weight.dtype), (0, padding)).contiguous()
        narrow = _grouped_linear(rows, down, offs=ends) * wrapper.scaling[ADAPTER]
        return outputs + _grouped_linear(narrow, up, offs=ends)


def waits_for_groups(rows: Tensor) -> bool:
    """Whether torch's grouped product reads the groups' sizes from the GPU, and then multiplies once for each."""
    return rows.is_cuda and not (rows.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10))


def _in_blocks(rows: Tensor, down: Tensor, up: Tensor, scale: float, owners: Tensor, ends: Tensor) -> Tensor:
    """Returns the adapters' output by two batched products. Each expert's rows are padded to whole blocks.

    There are as many blocks as any routing could need, so no size has to be read from the device.
    """
    size = min(_ROWS_PER_BLOCK, max(1, len(rows) // len(ends)))
    blocks = torch.arange(len(rows) // size + len(ends), device=rows.device)
    padding = -ends.diff(prepend=ends.new_zeros(1)) % size
    padded_so_far = padding.cumsum(0)
    places = torch.arange(len(rows), device=rows.device) + (padded_so_far - padding).index_select(0, owners)
    experts = torch.searchsorted(ends + padded_so_far, blocks * size, right=True).clamp(max=len(ends) - 1)
    down, up = (each.index_select(0, experts).to(rows.dtype) for each in (down, up))
    padded = rows.new_zeros(len(blocks) * size, rows.shape[1]).index_copy(0, places, rows)
    narrow = padded.view(len(blocks), size, -1) @ down.mT * scale
    return (narrow @ up.mT).flatten(0, 1).index_select(0, places)


def _by_parameter(outermost: Any) -> dict[str, Any]:
    return {each.parameter_name: each for each in outermost.modules() if isinstance(each, ParamWrapper)}
