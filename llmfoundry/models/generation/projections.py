"""Linear layers with their adapters, for many calls on a few tokens. Their weights are cast and joined only once.

oneDNN rearranges a weight in every product, which for a few rows takes half as long as the product. So for a long
reply on a CPU the weights are packed into its layout. They are moved, not copied, and come back afterwards bit for bit.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from llmfoundry.models.fused import matmul
from llmfoundry.models.fused.lora import ADAPTER, bases_and_adapted

Projection = Callable[[Tensor], Tensor]
"""From [rows, features] to the layers' outputs, side by side."""


class Packing(NamedTuple):
    rows: int
    """How many rows the layout is chosen for."""

    unpacking: ExitStack | None
    """Puts the weights back. Without it they stay, and only those that take no memory of their own are packed."""


def projection(layers: Sequence[Any], dtype: torch.dtype, packing: Packing | None = None) -> Projection:
    """The layers read one input. Those of another kind, such as DoRA's, are called as they are."""
    if not (parts := bases_and_adapted(layers)):
        return (
            partial(_side_by_side, [projection([each], dtype, packing) for each in layers]) if layers[1:] else layers[0]
        )
    bases, adapted = parts
    adapter = _Adapter.of(adapted, dtype) if adapted else None
    if packing and all(_can_pack(each, dtype, packing) for each in bases):
        return _Packed(bases, adapter, dtype, packing)
    return partial(_plain, [_product(each, dtype) for each in bases], adapter, dtype)


class _Adapter(NamedTuple):
    """Several layers' adapters as one."""

    down: Tensor
    up: Tensor

    @classmethod
    def of(cls, layers: Sequence[Any], dtype: torch.dtype) -> "_Adapter":
        down = torch.cat([each.lora_A[ADAPTER].weight * each.scaling[ADAPTER] for each in layers])
        return cls(down.to(dtype), torch.block_diag(*(each.lora_B[ADAPTER].weight.to(dtype) for each in layers)))


def _product(base: Any, dtype: torch.dtype) -> Projection:
    if type(base) is not torch.nn.Linear:
        return base
    return partial(matmul.linear, weight=base.weight.to(dtype), bias=None if base.bias is None else base.bias.to(dtype))


def _plain(products: Sequence[Projection], adapter: _Adapter | None, dtype: torch.dtype, rows: Tensor) -> Tensor:
    output = _side_by_side(products, rows := rows.to(dtype))
    return matmul.add_linear(output, matmul.linear(rows, adapter.down), adapter.up) if adapter else output


def _side_by_side(projections: Sequence[Projection], rows: Tensor) -> Tensor:
    return torch.cat([each(rows) for each in projections], 1) if projections[1:] else projections[0](rows)


def _can_pack(base: Any, dtype: torch.dtype, packing: Packing) -> bool:
    if type(base) is not torch.nn.Linear or not base.weight.is_cpu or dtype == torch.float16:
        return False
    # The optimizer may hold views of a trained weight.
    can_move = packing.unpacking is not None and not base.weight.requires_grad
    return matmul.prefers_onednn() and (can_move or not _must_move(base.weight, dtype))


def _must_move(weight: Tensor, dtype: torch.dtype) -> bool:
    """One of another type has to be copied in any case, and a frozen one may be mapped from its file."""
    return weight.dtype == dtype and (weight.requires_grad or weight.untyped_storage().resizable())


class _Packed:
    """The layers' weights and the adapters' first matrices are one matrix."""

    def __init__(self, bases: Sequence[Any], adapter: _Adapter | None, dtype: torch.dtype, packing: Packing) -> None:
        pack = torch.ops.mkldnn._reorder_linear_weight
        self._dtype, self._widths = dtype, [len(each.weight) for each in bases]
        downs = [adapter.down] if adapter else []
        self._weight = pack(torch.cat([*(each.weight.to(dtype) for each in bases), *downs]), packing.rows)
        self._up = pack(adapter.up, packing.rows) if adapter else None
        self._bias, self._sizes = None, (sum(self._widths), sum(map(len, downs)))
        if any(each.bias is not None for each in bases):
            biases = [each.weight.new_zeros(len(each.weight)) if each.bias is None else each.bias for each in bases]
            self._bias = F.pad(torch.cat(biases), (0, self._sizes[1])).to(dtype)
        if moved := {place: each.weight for place, each in enumerate(bases) if _must_move(each.weight, dtype)}:
            assert packing.unpacking
            packing.unpacking.callback(self._unpack, moved)
            for weight in moved.values():
                weight.data = weight.new_empty(0)

    def __call__(self, rows: Tensor) -> Tensor:
        product = torch.ops.mkldnn._linear_pointwise
        output = product.default(rows.to(self._dtype), self._weight, self._bias, "none", [], "")
        if self._up is None:
            return output
        output, narrow = output.split_with_sizes(self._sizes, 1)
        return product.binary(narrow, output, self._up, None, "add")

    def _unpack(self, moved: dict[int, Tensor]) -> None:
        parts = self._weight.to_dense()[: self._sizes[0]].split(self._widths)
        del self._weight
        for place, weight in moved.items():
            weight.data = parts[place].clone()
